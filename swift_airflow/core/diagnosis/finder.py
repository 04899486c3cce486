"""Find the rows that a result's selectors describe, in a stream of the period's rows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from swift_airflow.core.diagnosis.concentration import find_concentration
from swift_airflow.core.diagnosis.ranking import PROBE_FRACTION, DisagreementScorer
from swift_airflow.core.diagnosis.selection import RowSelector
from swift_airflow.core.drift.batch import SAMPLE_ROW_COUNT
from swift_airflow.core.reference import Reference
from swift_airflow.core.rows import RowChunk
from swift_airflow.core.stats.sampling import BottomKSample, mix_bits


@dataclass(frozen=True, eq=False)
class RowMatches:
    """The outcome for every row of a stream, in its order. Each array is (rows,)."""

    positions: np.ndarray
    is_affected: np.ndarray
    ranks: np.ndarray  # From 0 to 1, for the most certainly affected rows.


def find_affected_rows(
    reference: Reference, selectors: Sequence[RowSelector], chunks: Iterable[RowChunk]
) -> RowMatches:
    """Evaluate `selectors`. A ranking by dependence iterates `chunks` twice."""
    scorers = _fit_scorers(reference, selectors, chunks)
    positions = [np.empty(0, np.int64)]
    exact_masks = [np.empty(0, bool)]
    ranked = [
        selector for selector in selectors if selector.ranking in ("dependence", "duplicates")
    ]
    scores: list[list[np.ndarray]] = [[] for _ in ranked]
    for rows in chunks:
        positions.append(rows.positions)
        is_exact = np.zeros(len(rows), bool)
        for selector in selectors:
            if selector not in ranked:
                is_exact |= _match_rows(reference, selector, rows)
        exact_masks.append(is_exact)
        for selector, parts in zip(ranked, scores, strict=True):
            if selector.ranking == "duplicates":
                parts.append(_hash_rows(rows))
            else:
                values = scorers[selector.name].score_rows(_quantize_rows(reference, rows))
                parts.append(np.where(_match_rows(reference, selector, rows), values, -np.inf))
    is_affected = np.concatenate(exact_masks)
    ranks = is_affected.astype(np.float32)
    for selector, parts in zip(ranked, scores if len(ranks) else [], strict=False):
        is_selected, own_ranks = _select_ranked(selector, np.concatenate(parts))
        is_affected |= is_selected
        ranks = np.maximum(ranks, own_ranks * is_selected)
    return RowMatches(np.concatenate(positions), is_affected, ranks)


def _match_rows(reference: Reference, selector: RowSelector, rows: RowChunk) -> np.ndarray:
    model = reference.model
    is_match = np.ones(len(rows), bool)
    for condition in selector.conditions:
        is_match &= condition.match_rows(rows, model.columns, reference.auxiliary_columns)
    if selector.ranking == "serving" and rows.logged_predictions is not None:
        is_match &= np.isfinite(rows.logged_predictions).all(axis=1)
        margins = rows.compute_margins(model, rows.find_buckets(model))[is_match]
        is_match[is_match] = model.find_mismatches(rows.logged_predictions[is_match], margins)
    return is_match


def _select_ranked(selector: RowSelector, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the selected rows and all rows' ranks, from their scores or hashes."""
    if selector.ranking == "duplicates":
        is_repeat = np.ones(len(scores), bool)
        is_repeat[np.unique(scores, return_index=True)[1]] = False
        return is_repeat, np.ones(len(scores))
    ranks = np.empty(len(scores))
    ranks[np.argsort(scores, kind="stable")] = np.arange(len(scores))
    count = max(round(selector.fraction * len(scores)), 1)
    is_selected = ranks >= len(scores) - count
    # A join often fails for whole files or a span of time. Then a row's neighbours decide.
    is_probe = ranks >= len(scores) - count * PROBE_FRACTION
    run = find_concentration(np.ones(len(scores)), is_probe.astype(float), is_ordered=True)
    if run and run.is_filled_by(selector.fraction):
        is_selected[:] = False
        is_selected[run.groups[0] : run.groups[1] + 1] = True
    return is_selected & (scores > -np.inf), (ranks + 1) / len(scores)


def _fit_scorers(
    reference: Reference, selectors: Sequence[RowSelector], chunks: Iterable[RowChunk]
) -> dict[str, DisagreementScorer]:
    names = [selector.name for selector in selectors if selector.ranking == "dependence"]
    sample = BottomKSample(SAMPLE_ROW_COUNT, reference.seed)
    has_rows = False
    for rows in chunks if names else ():
        candidates = rows.take(sample.find_candidates(rows.positions))
        sample.add(candidates.positions, _quantize_rows(reference, candidates))
        has_rows |= len(rows) > 0
    if not has_rows:
        return {}
    _, codes = sample.get_columns()
    used_names = reference.model.columns.used_names
    return {name: DisagreementScorer(reference, used_names.index(name), codes) for name in names}


def _quantize_rows(reference: Reference, rows: RowChunk) -> np.ndarray:
    return reference.drift.binning.quantizer.encode(np.array(rows.values, float).T)


def _hash_rows(rows: RowChunk) -> np.ndarray:
    hashes = np.zeros(len(rows), np.uint64)
    for values in rows.values:
        # NaN has many bit patterns, and zero has two.
        hashes ^= np.where(np.isnan(values), np.nan, values + 0.0).astype(float).view(np.uint64)
        mix_bits(hashes)
    return hashes
