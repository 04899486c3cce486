"""Match, suggest and sort column and file names."""

import difflib
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import lru_cache

from swift_airflow.exceptions import InputError

# A difflib ratio. A typo of one or two letters is above it; unrelated names are below it.
_MIN_SIMILARITY = 0.8
_IDENTIFIER = re.compile(r"[\w.]{1,60}")


@lru_cache(maxsize=1 << 14)  # The files of a partition repeat the same names.
def normalize_name(name: str) -> str:
    """Case-fold and strip a column name, and replace whitespace with underscores."""
    return re.sub(r"\s+", "_", name.strip().casefold())


def match_names(requested: Iterable[str], available: Sequence[str]) -> dict[str, str]:
    """Map each requested name to its exact match, or else to its only normalized match.

    Requested names without a match are omitted.
    """
    requested = dict.fromkeys(requested)
    by_normalized_name = defaultdict(list)
    for name in available:
        by_normalized_name[normalize_name(name)].append(name)
    matches = {}
    for name in requested:
        candidates = by_normalized_name.get(normalize_name(name), [])
        exact = [candidate for candidate in candidates if candidate == name]
        candidates = exact or [candidate for candidate in candidates if candidate not in requested]
        if len(candidates) > 1:
            raise InputError(
                f"more than one column matches {name!r}: {candidates[:5]}", code="ambiguous_column"
            )
        if candidates:
            matches[name] = candidates[0]
    return matches


def format_name_suggestion(name: str, available: Iterable[str]) -> str:
    """Return a sentence that suggests a name differing by a typo or by added words, or ""."""
    name = normalize_name(name)
    candidates = {normalize_name(candidate): candidate for candidate in available}
    similar = difflib.get_close_matches(name, candidates, n=1, cutoff=_MIN_SIMILARITY)
    similar = similar or [other for other in candidates if _has_word_subset(name, other)]
    return f" The nearest name is {candidates[min(similar, key=len)][:80]!r}." if similar else ""


def natural_sort_key(text: str) -> list[tuple[int, str]]:
    """Return a key that compares digit sequences numerically: "day2" sorts before "day10"."""
    parts = re.split(r"(\d{1,30})", text)
    return [(int(part), "") if index % 2 else (-1, part) for index, part in enumerate(parts)]


def _has_word_subset(name: str, candidate: str) -> bool:
    """Return whether one name has all words of the other, as annual_income and income do."""
    if not _IDENTIFIER.fullmatch(candidate):
        return False
    name_words = set(re.split(r"[._]", name))
    candidate_words = set(re.split(r"[._]", candidate))
    return name_words <= candidate_words or candidate_words <= name_words
