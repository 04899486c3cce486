"""Read the rows that a stored result affects from the user's data, for the `rows` command."""

import io
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet as pq

from swift_airflow.artifacts.documents import read_document, validate_no_overlap
from swift_airflow.artifacts.references import load_reference
from swift_airflow.artifacts.results import RESULT_FILENAME, decode_result
from swift_airflow.artifacts.transformed_rows import infer_common_schema
from swift_airflow.core.diagnosis.finder import RowMatches, find_affected_rows
from swift_airflow.core.drift.batch import pool_batches
from swift_airflow.core.reference import Reference
from swift_airflow.core.rows import ROW_INDEX_BITS
from swift_airflow.exceptions import ArtifactError, InputError
from swift_airflow.parsing.arrays import ArrowColumn, decode_column, is_text_type
from swift_airflow.parsing.names import match_names
from swift_airflow.report.drift.locations import (
    format_location,
    get_file_names,
    locate_in_columns,
    locate_in_files,
    select_location_columns,
)
from swift_airflow.report.drift.result import DriftResult
from swift_airflow.report.loss.result import LossResult
from swift_airflow.sources.base import ReadRequest
from swift_airflow.sources.files import FileSource
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.paths import normalize_path, parse_hive_partitions
from swift_airflow.workflows.transform import get_file_paths
from swift_airflow.workflows.workspace import Workspace, build_row_stream, count_batch

MAX_CELLS = 200_000_000  # The selected rows are sorted in memory.
OUTPUT_SUFFIXES = (".parquet", ".csv")

_LOCATION_SAMPLE_SIZE = 50_000
_FORMULA_PATTERN = r"^([=@\t\r]|[+-].*[^0-9.,eE+-])"  # A signed number is not one.


@dataclass
class AffectedTable:
    """Some affected rows, most certain first, after the columns `file` and `row`."""

    table: pa.Table
    affected_count: int = 0
    row_count: int = 0  # Of the data as it is now.
    locations: list[str] = field(default_factory=list)
    has_changed: bool = False  # Whether the rows differ from those that the result evaluated.


def load_result(filesystem: FileSystem, path: str) -> DriftResult | LossResult:
    """Load the drift or loss result in a directory, or beside a result.json or report.html."""
    directory = normalize_path(path).removesuffix("/result.json").removesuffix("/report.html")
    kinds = DriftResult.kind, LossResult.kind
    document = read_document(filesystem, f"{directory}/{RESULT_FILENAME}", *kinds)
    if document is None:
        raise ArtifactError(f"There is no result at {directory}.", code="artifact_not_found")
    if document.kind == LossResult.kind:
        return decode_result(document.fields, LossResult)
    return decode_result(document.fields, DriftResult)


def load_result_reference(
    filesystem: FileSystem, result: DriftResult | LossResult, path: str | None
) -> Reference:
    """Load the reference that evaluated `result`, from `path` or else from where it was then."""
    words = shlex.split(result.command or "")
    if path is None and "--reference" not in words:
        raise InputError(
            "The result names no reference. Pass --reference.", code="invalid_argument"
        )
    path = normalize_path(path or words[words.index("--reference") + 1])
    stored = load_reference(filesystem, path, result.reference_id)
    if result.reference_id not in (None, stored.id):
        raise ArtifactError(
            f"The result was made with the reference {result.reference_id}, but {path} has "
            f"{stored.id}. Pass that reference, or run the period again.",
            code="reference_mismatch",
        )
    return stored.reference


def read_affected_rows(
    workspace: Workspace,
    reference: Reference,
    result: DriftResult,
    columns: Sequence[str] | None,
    limit: int | None,
    data_path: str | None = None,
) -> AffectedTable:
    """Read the affected rows of each of the result's partitions.

    :param columns: The data's columns to include. None is all of them.
    :param data_path: Replaces the result's own, if the data has moved.
    """
    paths = [normalize_path(data_path)] if data_path else result.data_paths
    if not paths:
        raise InputError("The result names no data. Pass --data.", code="invalid_argument")
    parts = []
    batches = []
    for path in paths:
        files = workspace.open_files(path, reference.timezone)
        stream = build_row_stream(reference, files)
        matches = find_affected_rows(reference, result.row_selectors, stream)
        batches.append(count_batch(reference, files))
        file_paths = get_file_paths(files)
        file_names = file_paths if len(paths) > 1 else get_file_names(file_paths)
        table = _read_ranked_rows(reference, files, matches, columns, limit, file_names)
        locations = _locate_rows(reference, result, files, matches)
        parts.append(
            AffectedTable(table, int(matches.is_affected.sum()), len(matches.positions), locations)
        )
    tables = [part.table for part in parts if len(part.table)] or [parts[0].table]
    return AffectedTable(
        table=_concatenate_tables(tables)[:limit],
        affected_count=sum(part.affected_count for part in parts),
        row_count=sum(part.row_count for part in parts),
        locations=parts[0].locations if len(parts) == 1 else [],
        has_changed=pool_batches(batches).compute_checksum() != result.batch_checksum,
    )


def validate_output_path(path: str, data_paths: Sequence[str]) -> str:
    """Normalize the path of the exported file, which must not become part of the data."""
    if not path.endswith(OUTPUT_SUFFIXES):
        message = f"--out must end in .parquet or .csv; got {path!r:.200}."
        raise InputError(message, code="invalid_argument")
    path = normalize_path(path)
    for data_path in data_paths:
        validate_no_overlap(path, normalize_path(data_path))
    return path


def write_table(filesystem: FileSystem, table: pa.Table, path: str) -> None:
    """Write Parquet, or CSV in which a spreadsheet evaluates no cell as a formula."""
    file = io.BytesIO()
    if path.endswith(".parquet"):
        pq.write_table(table, file)
    else:
        names = _escape_formulas(pa.chunked_array([table.column_names])).to_pylist()
        pyarrow.csv.write_csv(pa.table(list(map(_escape_formulas, table.columns)), names), file)
    file.seek(0)
    filesystem.get_backend(path).write_atomic(path, file)


def _escape_formulas(column: pa.ChunkedArray) -> pa.ChunkedArray:
    if (
        pa.types.is_nested(column.type)
        or isinstance(column.type, pa.BaseExtensionType)
        or "binary" in str(column.type)
    ):
        values = [None if value is None else str(value) for value in column.to_pylist()]
        column = pa.chunked_array([values], pa.string())
    if not is_text_type(column.type):
        return column
    return pc.replace_substring_regex(column.cast(pa.string()), _FORMULA_PATTERN, r"'\1")


def _read_ranked_rows(
    reference: Reference,
    files: FileSource,
    matches: RowMatches,
    columns: Sequence[str] | None,
    limit: int | None,
    file_names: dict[int, str],
) -> pa.Table:
    indices = np.flatnonzero(matches.is_affected)
    indices = indices[np.argsort(-matches.ranks[indices], kind="stable")][:limit]
    positions = matches.positions[indices]
    if columns is None:
        columns = _read_head(reference, files).column_names if len(matches.positions) else []
        columns = [*columns, *_list_partition_columns(files, columns)]
    names = list(dict.fromkeys(columns))
    if len(positions) * len(names) > MAX_CELLS:
        raise InputError(
            f"The rows must have at most {MAX_CELLS:,} cells; got {len(positions):,} rows of "
            f"{len(names):,} columns. Pass --limit or --column, or use the predicate.",
            code="invalid_argument",
        )
    try:
        table = _read_positions(reference, files, names, positions)
    except InputError as error:
        if error.code != "column_not_found":
            raise
        message = f"{error} Use --column to name columns that every file has."
        raise InputError(message, code="column_not_found") from None
    paths = [file_names[index] for index in (positions >> ROW_INDEX_BITS).tolist()]
    origins = [pa.array(paths, pa.string()), pa.array(positions % (1 << ROW_INDEX_BITS) + 1)]
    # The data's own columns keep their names.
    collisions = match_names(["file", "row"], names)
    origin_names = [f"_{name}" if name in collisions else name for name in ("file", "row")]
    return pa.table([*origins, *table.columns], [*origin_names, *names])


def _read_head(reference: Reference, files: FileSource) -> pa.Table:
    names = reference.auxiliary_columns.headerless_names or reference.model.columns.names
    return files.read_head(names)


def _list_partition_columns(files: FileSource, stored_names: Sequence[str]) -> list[str]:
    """List the columns that every file has in its path or its table's log, and does not store."""
    key_sets = []
    for file_slice in files.slices:
        if metadata := file_slice.table_metadata:  # A hidden partition is not a column.
            key_sets.append(metadata.partition.keys() & {item.name for item in metadata.columns})
        else:
            key_sets.append(set(parse_hive_partitions(file_slice.name)))
    keys = sorted(set.intersection(*key_sets)) if key_sets else []
    stored = match_names(keys, list(stored_names))
    return [key for key in keys if key not in stored]


def _read_positions(
    reference: Reference, files: FileSource, names: list[str], positions: np.ndarray
) -> pa.Table:
    """Read the columns `names` of the rows at `positions`, in that order."""
    # Partition columns alone would not give a file's row count, so a feature is read too.
    requested_names = [*names, reference.model.columns.used_bucket_sets[0].column_name]
    headerless_names = reference.auxiliary_columns.headerless_names
    request = ReadRequest(
        [], list(dict.fromkeys(requested_names)), headerless_names=headerless_names
    )
    tables = []
    remaining = np.sort(positions)
    unmatched_names = set(names)  # Only a whole pass shows that no JSON row has a key.
    for chunk in files.iter_chunks(request):
        is_requested = np.isin(chunk.positions, remaining[: len(chunk.positions)])
        tables.append(
            pa.table([_filter_column(chunk.table[name], is_requested) for name in names], names)
        )
        remaining = remaining[is_requested.sum() :]  # The chunks are in the order of positions.
        unmatched_names -= chunk.source_paths.keys()
        if not len(remaining) and not unmatched_names:
            break
    schema = infer_common_schema(tables, names)
    table = pa.concat_tables([schema.empty_table(), *(part.cast(schema) for part in tables)])
    return table.take(np.argsort(np.argsort(positions)))


def _filter_column(column: ArrowColumn, mask: np.ndarray) -> ArrowColumn:
    is_extension = isinstance(column.type, pa.BaseExtensionType)
    return (column if is_extension else decode_column(column)).filter(mask)


def _locate_rows(
    reference: Reference, result: DriftResult, files: FileSource, matches: RowMatches
) -> list[str]:
    """Find where the rows concentrate, also in the columns that the model does not read."""
    if not 0 < matches.is_affected.sum() < len(matches.positions):
        return []
    rng = np.random.default_rng(reference.seed)
    size = min(len(matches.positions), _LOCATION_SAMPLE_SIZE)
    sample = np.sort(rng.choice(len(matches.positions), size, replace=False))
    positions, is_affected = matches.positions[sample], matches.is_affected[sample]
    head = _read_head(reference, files)
    failing = match_names([selector.name for selector in result.row_selectors], head.column_names)
    names = select_location_columns(head) + _list_partition_columns(files, head.column_names)
    names = [name for name in names if name not in failing.values()]
    locations = []
    if names:
        try:
            locations = locate_in_columns(
                _read_positions(reference, files, names, positions), is_affected
            )
        except InputError as error:  # Only the first file is known to have these columns.
            if error.code != "column_not_found":
                raise
    locations += locate_in_files(positions, is_affected, get_file_paths(files))
    return list(map(format_location, locations))


def _concatenate_tables(tables: list[pa.Table]) -> pa.Table:
    try:
        return pa.concat_tables(tables, promote_options="permissive")
    except pa.ArrowException:
        message = "The partitions have columns of different types. Pass one of them as --data."
        raise InputError(message, code="invalid_argument") from None
