"""Join labels from separate files to the data rows by id, with a hash table."""

import re
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial

import numpy as np
import pyarrow as pa

from swift_airflow.core.kernels import kernel
from swift_airflow.core.rows import ROW_INDEX_BITS
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.exceptions import CellParseError, DataNotFoundError, InputError
from swift_airflow.parsing.arrays import (
    ArrowColumn,
    combine_chunks,
    decode_column,
    is_text_type,
    to_mask,
    to_numpy,
)
from swift_airflow.parsing.redaction import mask_text
from swift_airflow.sources.base import ReadRequest, Source
from swift_airflow.sources.ids import MISSING_ID, IdKeys, compute_id_keys, format_ids
from swift_airflow.sources.stream import ColumnParser, parse_column

_SLOTS_PER_LABEL = 1.4
_NO_ROW = -1
_SAMPLE_SIZE = 200
_MAX_MASK_LENGTH = 40
# Rows may share an id, as a customer's orders do. Beyond these thresholds, it is not a row key.
_MAX_MEAN_ROWS_PER_ID = 10
_DOMINANT_ID_FRACTION = 0.1
_DOMINANT_ID_MIN_ROWS = 20
_DEFAULT_SETTINGS = EvaluationSettings()
_SLOT_DTYPE = np.dtype(
    [
        ("key", np.uint64),
        ("label", np.float64),
        ("match_count", np.uint32),  # The number of data rows joined to this label.
        ("format_code", np.uint8),  # MISSING_ID in an empty slot.
        ("matched_format_code", np.uint8),  # That of the joined rows' ids.
    ]
)


class LabelHashTable:
    """An open-addressing hash table of about 30 bytes per label, whatever the ids' length.

    Call it with each chunk of the data's ids, and then call `validate_join`.

    :param id_column: The name of the id column, in both the labels and the data.
    :param parse_labels: Converts `label_column` to floats, with NaN for a missing label.
    :param settings: With `label_time_column`, an id's latest label counts. With only
        `label_maturity_days` its last one does, in the order of the files and their rows.
    :param cutoff: Labels whose time is at or after it are left out.
    :param allow_no_match: Whether it is valid that no row has a label.
    """

    def __init__(
        self,
        source: Source,
        id_column: str,
        label_column: str,
        parse_labels: ColumnParser,
        settings: EvaluationSettings = _DEFAULT_SETTINGS,
        cutoff: datetime | None = None,
        allow_no_match: bool = False,
    ) -> None:
        self._allow_no_match = allow_no_match
        self._source = source
        self._id_column = id_column
        self._label_id_sample: list[str] = []
        self._data_id_sample: list[str] = []
        self._row_count = 0
        self._compare_formats = False  # If the labels have both 7 and 007, those are distinct ids.
        self._revision_count = 0
        time_column = settings.label_time_column
        allow_revisions = time_column is not None or settings.label_maturity_days is not None
        chunks = self._read_labels(label_column, parse_labels, time_column, cutoff)
        label_count = sum(len(labels) for _, labels in chunks)
        self._slots = np.zeros(int(label_count * _SLOTS_PER_LABEL) + 1, _SLOT_DTYPE)
        self._slots["format_code"] = MISSING_ID
        while chunks:
            ids, labels = chunks.pop(0)
            conflict, conflict_count, has_variants = _insert_labels(
                self._slots, ids.keys, ids.format_codes, labels
            )
            self._compare_formats |= has_variants
            self._revision_count += conflict_count
            if conflict_count and not allow_revisions:
                raise self._build_conflict_error(ids.keys[conflict])

    @property
    def notes(self) -> list[str]:
        """Notes for the user on how the labels were read."""
        revisions = [f"{self._revision_count:,} were revised, and the latest of each counts."]
        notes = self._source.notes + (revisions if self._revision_count else [])
        return [f"In the labels: {note}" for note in notes]

    def __call__(self, ids: ArrowColumn, decimal_mark: str | None) -> np.ndarray:
        """Return the label of each id, or NaN, (rows,)."""
        id_keys = compute_id_keys(ids, decimal_mark)
        self._row_count += len(ids)
        self._data_id_sample = self._data_id_sample or _sample_ids(ids, id_keys)
        labels, ambiguous_row = _look_up_labels(
            self._slots, id_keys.keys, id_keys.format_codes, self._compare_formats
        )
        if ambiguous_row != _NO_ROW:
            raise CellParseError(
                "an id also occurs in another format, as 7 and 007 do, and both match one label. "
                "Use one format for each id",
                ambiguous_row,
                code="ambiguous_id",
            )
        return labels

    def validate_join(self) -> None:
        """Check that rows matched labels and that the ids identify rows, and reset the counts.

        :raises DataNotFoundError: If no row matched, although the ids have the same format.
        """
        match_counts = self._slots["match_count"]
        matched_row_count = int(match_counts.sum(dtype=np.int64))
        id_count = np.count_nonzero(match_counts)
        max_count = int(match_counts.max())
        row_count = self._row_count
        match_counts[:] = 0
        self._row_count = 0
        location = f"The data, column {self._id_column!r}"
        if row_count and self._label_id_sample and not matched_row_count:
            error = self._build_empty_join_error(location)
            if not (self._allow_no_match and isinstance(error, DataNotFoundError)):
                raise error
        has_dominant_id = (
            max_count >= _DOMINANT_ID_MIN_ROWS and max_count > _DOMINANT_ID_FRACTION * row_count
        )
        if has_dominant_id or matched_row_count >= _MAX_MEAN_ROWS_PER_ID * id_count > 0:
            raise InputError(
                f"{location}: the ids are repeated. {matched_row_count:,} rows have {id_count:,} "
                f"distinct ids, and one id occurs {max_count:,} times. Set id_column to a column "
                "that identifies the rows.",
                code="non_unique_ids",
            )

    def _read_labels(
        self,
        label_column: str,
        parse_labels: ColumnParser,
        time_column: str | None,
        cutoff: datetime | None,
    ) -> list[tuple[IdKeys, np.ndarray]]:
        """Read chunks of ids and labels, in the order in which they were recorded."""
        chunks = []
        times = []
        text_columns = [self._id_column, *filter(None, [time_column])]
        # The labels are requested as numeric, so that they help to infer the file's decimal mark.
        for chunk in self._source.iter_chunks(ReadRequest([label_column], text_columns)):
            labels = parse_column(chunk, label_column, parse_labels)
            ids = parse_column(chunk, self._id_column, compute_id_keys)
            has_label = ~np.isnan(labels)
            if time_column:
                seconds = parse_column(chunk, time_column, partial(_parse_times, cutoff, has_label))
                has_label &= (seconds < 0) | (cutoff is None)
                times.append(seconds[has_label])
            labeled_ids = IdKeys(ids.keys[has_label], ids.format_codes[has_label])
            if (labeled_ids.format_codes == MISSING_ID).any():
                raise InputError(
                    f"{chunk.origin}, column {self._id_column!r}: a label has no id.",
                    code="missing_id",
                )
            if has_label.any() and not self._label_id_sample:
                self._label_id_sample = _sample_ids(chunk.table[self._id_column], ids)
            chunks.append((labeled_ids, labels[has_label]))
        if not times:
            return chunks
        order = np.argsort(np.concatenate(times), kind="stable")
        columns = zip(
            *((ids.keys, ids.format_codes, labels) for ids, labels in chunks), strict=True
        )
        keys, format_codes, labels = (np.concatenate(column)[order] for column in columns)
        return [(IdKeys(keys, format_codes), labels)]

    def _build_conflict_error(self, key: np.uint64) -> InputError:
        subject = f"column {self._id_column!r}: an id"
        for chunk in self._source.iter_chunks(ReadRequest([], [self._id_column])):
            ids = chunk.table[self._id_column]
            indices = np.flatnonzero(compute_id_keys(ids, chunk.decimal_mark).keys == key)
            if len(indices):
                row = chunk.positions[indices[0]] % (1 << ROW_INDEX_BITS) + 1
                subject = f"{chunk.origin}, column {self._id_column!r}: the id in row {row:,}"
                break
        return InputError(
            f"{subject} has conflicting duplicate labels. If labels are revised, set "
            "label_time_column or label_maturity_days, so that the latest counts.",
            code="conflicting_labels",
        )

    def _build_empty_join_error(self, location: str) -> InputError:
        label_example = f"Label ids have the form {_mask_id(self._label_id_sample[0])}"
        if not self._data_id_sample:
            return InputError(f"{location}: no row has an id. {label_example}.", code="missing_id")
        message = (
            f"{location}: no row matches a label. {label_example}, and data ids the form "
            f"{_mask_id(self._data_id_sample[0])}."
        )
        data_patterns = set(map(_extract_id_pattern, self._data_id_sample))
        if data_patterns.isdisjoint(map(_extract_id_pattern, self._label_id_sample)):
            return InputError(f"{message} Use the same format in both.", code="id_format_mismatch")
        return DataNotFoundError(f"{message} These rows' labels may not have arrived yet.")


def _parse_times(
    cutoff: datetime | None, has_label: np.ndarray, column: ArrowColumn, _: str | None
) -> np.ndarray:
    """Return the seconds since `cutoff`, or since 1970. A naive time is in the cutoff's zone."""
    if not has_label.any():
        return np.zeros(len(has_label))
    times = combine_chunks(decode_column(column))
    for timezone in (None, "UTC"):
        if is_text_type(times.type) or pa.types.is_date(times.type):
            with suppress(pa.ArrowInvalid):
                times = times.cast(pa.timestamp("ns", timezone))
    if not pa.types.is_timestamp(times.type):
        message = "label_time_column must hold dates, timestamps or ISO 8601 text"
        raise InputError(message, code="invalid_label_time")
    if (is_missing := to_mask(times.is_null()) & has_label).any():
        raise CellParseError(
            "a label has no time", int(is_missing.argmax()), code="invalid_label_time"
        )
    ticks = to_numpy(times.cast(pa.int64()), fill_value=0)
    seconds = ticks / (np.timedelta64(1, "s") / np.timedelta64(1, times.type.unit))
    if cutoff is None:
        return seconds
    return seconds - (cutoff if times.type.tz else cutoff.replace(tzinfo=UTC)).timestamp()


def _sample_ids(ids: ArrowColumn, id_keys: IdKeys) -> list[str]:
    indices = np.flatnonzero(id_keys.format_codes != MISSING_ID)
    sample = format_ids(ids[int(indices[0]) :][:_SAMPLE_SIZE]).to_pylist() if len(indices) else []
    return [text for text in sample if text]


def _extract_id_pattern(text: str) -> str:
    """Reduce an id to its pattern, which is the same for A-17 and A-2048."""
    return re.sub("9+", "9", mask_text(re.sub(r"[\da-f]{4,}", "9", text[:200])))


def _mask_id(text: str) -> str:
    return repr(mask_text(text[:_MAX_MASK_LENGTH]))


@kernel
def _compute_slot_index(key: np.uint64, slot_count: int) -> int:
    mixed = (key ^ (key >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15)
    mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
    return np.int64(((mixed >> np.uint64(32)) * np.uint64(slot_count)) >> np.uint64(32))  # type: ignore[return-value]


@kernel
def _insert_labels(
    slots: np.ndarray, keys: np.ndarray, format_codes: np.ndarray, labels: np.ndarray
) -> tuple[int, int, bool]:
    """Return a row that replaced another label, their count, and whether a key has 2 formats."""
    conflict = _NO_ROW
    conflict_count = 0
    has_variants = False
    for row in range(len(keys)):
        index = _compute_slot_index(keys[row], len(slots))
        while slots[index].format_code != MISSING_ID:
            if slots[index].key == keys[row]:
                if slots[index].format_code == format_codes[row]:
                    break
                has_variants = True
            index = index + 1 if index + 1 < len(slots) else 0
        if slots[index].format_code != MISSING_ID and slots[index].label != labels[row]:
            conflict = row
            conflict_count += 1
        slots[index].key = keys[row]
        slots[index].format_code = format_codes[row]
        slots[index].label = labels[row]
    return conflict, conflict_count, has_variants


@kernel
def _look_up_labels(
    slots: np.ndarray, keys: np.ndarray, format_codes: np.ndarray, compare_formats: bool
) -> tuple[np.ndarray, int]:
    """Return the labels, and the first row whose label already matched another format of its id."""
    labels = np.full(len(keys), np.nan)
    for row in range(len(keys)):
        format_code = format_codes[row]
        index = _compute_slot_index(keys[row], len(slots))
        while format_code != MISSING_ID and slots[index].format_code != MISSING_ID:
            slot = slots[index]
            if slot.key == keys[row] and (slot.format_code == format_code or not compare_formats):
                if slot.match_count and slot.matched_format_code != format_code:
                    return labels, row
                slot.match_count += 1
                slot.matched_format_code = format_code
                labels[row] = slot.label
                break
            index = index + 1 if index + 1 < len(slots) else 0
    return labels, _NO_ROW
