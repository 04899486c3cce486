"""Count a partition into a batch, either whole or in shards of about equal size."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from swift_airflow.artifacts.arrays import pack_value
from swift_airflow.artifacts.batches import (
    BATCH_FILENAME,
    ROWS_FILENAME,
    Shard,
    ShardPlan,
    StoredBatch,
    get_shard_path,
    load_plan,
    remove_stale_shards,
)
from swift_airflow.artifacts.documents import (
    Document,
    encode_document,
    read_checksum,
    read_document,
    validate_no_overlap,
    validate_overwrite,
    write_artifact,
)
from swift_airflow.artifacts.references import StoredReference, load_reference
from swift_airflow.artifacts.transformed_rows import (
    RowWriter,
    infer_passthrough_schema,
    open_temporary_rows_file,
)
from swift_airflow.concurrency import thread_imap
from swift_airflow.core.drift.batch import Batch, redact_batch
from swift_airflow.exceptions import DataNotFoundError, FileChangedError, InputError
from swift_airflow.sources.files import FileSource, split_by_row_group
from swift_airflow.sources.listing import list_data_files
from swift_airflow.sources.slices import FileSlice, deduplicate_table_columns
from swift_airflow.storage.filesystem import MAX_CONCURRENT_REQUESTS, FileSystem
from swift_airflow.storage.paths import PathLike, normalize_path
from swift_airflow.workflows.workspace import Workspace, build_row_stream, count_batch

MAX_SHARDS = 512  # Airflow maps a task at most 1,024 times by default.
_DEFAULT_SHARD_BYTES = 1 << 30
_MIN_SPLIT_FRACTION = 1 / 8  # Of a shard. Splitting a smaller file hardly improves the balance.

# Counts one shard of a plan, and writes its batch to the given path.
type ShardCallback = Callable[[ShardPlan, Shard, str], None]


def transform_partition(
    workspace: Workspace,
    reference_path: PathLike,
    data_path: PathLike,
    output_path: PathLike,
    write_rows: bool = True,
    keep_columns: Sequence[str] = (),
) -> str:
    """Count a whole partition into a batch, and return the batch's path."""
    data_path = normalize_path(data_path)
    output_path = normalize_path(output_path)
    validate_no_overlap(output_path, data_path)
    stored = load_reference(workspace.filesystem, normalize_path(reference_path))
    files = workspace.open_files(data_path, stored.reference.timezone)
    _write_batch(workspace, stored, files, data_path, None, output_path, write_rows, keep_columns)
    remove_stale_shards(workspace.filesystem, output_path, shard_count=0)
    return output_path


def plan_shards(
    workspace: Workspace,
    reference_path: PathLike,
    data_path: PathLike,
    output_path: PathLike,
    shards: int | None = None,
) -> list[str]:
    """Write a plan that pins the reference and the files, and return each shard's path.

    :param shards: The maximum shard count. By default, one shard for each GB of files.
    """
    data_path = normalize_path(data_path)
    output_path = normalize_path(output_path)
    filesystem = workspace.filesystem
    if shards is not None and not 1 <= shards <= MAX_SHARDS:
        raise InputError(
            f"shards must be an integer in [1, {MAX_SHARDS}]; got {shards}.",
            code="invalid_argument",
        )
    validate_no_overlap(output_path, data_path)
    stored = load_reference(filesystem, normalize_path(reference_path))
    slices = _split_partition(filesystem, data_path, stored.reference.timezone, shards)
    plan = ShardPlan(stored.path, data_path, slices)
    _write_plan(filesystem, output_path, plan)
    remove_stale_shards(filesystem, output_path, shard_count=len(plan.shards))
    return [get_shard_path(output_path, index) for index in range(len(plan.shards))]


def transform_shard(
    workspace: Workspace, shard_path: str, write_rows: bool = True, keep_columns: Sequence[str] = ()
) -> str:
    """Count the shard at one of the paths that `plan_shards` returned, and return that path.

    A retry succeeds even if the partition was replaced. A scheduler retries only the failed task,
    so a shard that detects a changed file writes a new plan before it raises FileChangedError. Its
    retry then also counts the shards that finished under the old plan.
    """
    filesystem = workspace.filesystem

    def count_shard(plan: ShardPlan, shard: Shard, path: str) -> None:
        stored = load_reference(filesystem, plan.reference_path)
        files = workspace.open_files(plan.shards[shard.index])
        _write_batch(
            workspace, stored, files, plan.data_path, shard, path, write_rows, keep_columns
        )

    plan, shard = _count_with_current_plan(filesystem, shard_path, count_shard)
    if not any(file_slice.is_replanned for file_slice in plan.shards[0]):
        return shard_path
    plan_directory = shard_path.rpartition("/shards/")[0]
    # Starting after its own index spreads the work among shards that retry concurrently.
    for offset in range(1, shard.count):
        other_path = get_shard_path(plan_directory, (shard.index + offset) % shard.count)
        document = read_document(filesystem, f"{other_path}/{BATCH_FILENAME}")
        if document and document.fields["shard"]["plan_checksum"] != shard.plan_checksum:
            _count_with_current_plan(filesystem, other_path, count_shard)
    return shard_path


def get_file_paths(files: FileSource) -> dict[int, str]:
    """Return each file's path, by the file index in its rows' positions."""
    return {file_slice.file_index: file_slice.entry.path for file_slice in files.slices}


def _count_with_current_plan(
    filesystem: FileSystem, shard_path: str, count_shard: ShardCallback
) -> tuple[ShardPlan, Shard]:
    plan_directory = shard_path.rpartition("/shards/")[0]
    plan_path = f"{plan_directory}/{BATCH_FILENAME}"
    while True:
        plan, shard = load_plan(filesystem, shard_path)
        try:
            count_shard(plan, shard, shard_path)
        except FileChangedError:
            if read_checksum(filesystem, plan_path) == shard.plan_checksum:
                _replan_shards(filesystem, plan_directory, plan)
            raise
        # The writer of a new plan cannot see a shard that is still running, so each shard checks.
        if read_checksum(filesystem, plan_path) == shard.plan_checksum:
            return plan, shard


def _replan_shards(filesystem: FileSystem, directory: str, plan: ShardPlan) -> None:
    """Plan the current files, with the same shard count, because the tasks already exist."""
    timezone = load_reference(filesystem, plan.reference_path).reference.timezone
    try:
        shards = _split_partition(filesystem, plan.data_path, timezone, len(plan.shards))
    except DataNotFoundError:
        return  # The old files are deleted, and the new ones are not yet written.
    if all(file_slice.skip_reason for file_slice in shards[0]):
        return
    shards[0][0] = replace(shards[0][0], is_replanned=True)
    shards += [[] for _ in range(len(plan.shards) - len(shards))]
    _write_plan(filesystem, directory, replace(plan, shards=shards))


def _write_plan(filesystem: FileSystem, directory: str, plan: ShardPlan) -> None:
    document = encode_document("plan", plan)
    write_artifact(filesystem, directory, BATCH_FILENAME, document, {ROWS_FILENAME: None})


def _split_partition(
    filesystem: FileSystem, data_path: str, timezone: str | None, max_shard_count: int | None
) -> list[list[FileSlice]]:
    """Return the file slices of at least one shard."""
    listed = list_data_files(filesystem, data_path, timezone).to_slices()
    files = [file for file in listed if file.entry.size and not file.skip_reason]
    shards = [shard for shard in _balance_shards(filesystem, files, max_shard_count) if shard]
    for shard in shards:
        shard[0] = replace(shard[0], data_path=data_path)
    shards = [deduplicate_table_columns(shard) for shard in shards] or [[]]
    # The first shard's notes name the skipped files of the whole partition.
    shards[0] += [file for file in listed if file.skip_reason]
    return shards


def _balance_shards(
    filesystem: FileSystem, files: list[FileSlice], shard_count: int | None
) -> list[list[FileSlice]]:
    """Assign consecutive rows to shards of about equal bytes. Some shards may be empty."""
    total_bytes = max(sum(file.entry.size for file in files), 1)
    shard_count = shard_count or min(math.ceil(total_bytes / _DEFAULT_SHARD_BYTES), MAX_SHARDS)
    shards: list[list[FileSlice]] = [[] for _ in range(shard_count)]
    shard_bytes = total_bytes / shard_count

    def split_large_file(file: FileSlice) -> list[FileSlice]:
        if shard_count > 1 and file.entry.size > shard_bytes * _MIN_SPLIT_FRACTION:
            return split_by_row_group(filesystem, file)
        return [file]

    assigned_bytes = 0.0
    for slices in thread_imap(split_large_file, files, MAX_CONCURRENT_REQUESTS):
        file_row_count = slices[-1].stop_row
        for file_slice in slices:
            size = float(file_slice.entry.size)
            if file_slice.stop_row and file_row_count:
                size *= (file_slice.stop_row - file_slice.first_row) / file_row_count
            midpoint = assigned_bytes + size / 2
            shard = shards[min(int(midpoint / shard_bytes), shard_count - 1)]
            assigned_bytes += size
            if shard and shard[-1].file_index == file_slice.file_index:
                shard[-1] = replace(shard[-1], stop_row=file_slice.stop_row)
            else:
                shard.append(file_slice)
    return shards


def _write_batch(
    workspace: Workspace,
    stored: StoredReference,
    files: FileSource,
    data_path: str,
    shard: Shard | None,
    directory: str,
    write_rows: bool,
    keep_columns: Sequence[str],
) -> None:
    filesystem = workspace.filesystem
    reference = stored.reference

    def encode_batch(batch: Batch) -> Document:
        batch = redact_batch(batch, reference.drift.binning.quantizer)
        paths = get_file_paths(files)
        value = StoredBatch(
            stored.id, data_path, files.fingerprint, shard, files.notes, batch, paths
        )
        return encode_document("batch", pack_value(value))

    if not write_rows:
        validate_overwrite(filesystem, directory, [BATCH_FILENAME])
        document = encode_batch(count_batch(reference, files))
        write_artifact(filesystem, directory, BATCH_FILENAME, document, {ROWS_FILENAME: None})
        return
    validate_overwrite(filesystem, directory, [BATCH_FILENAME, ROWS_FILENAME])
    names = list(dict.fromkeys(keep_columns))
    schema = infer_passthrough_schema(files, names, reference.auxiliary_columns.headerless_names)
    stream = replace(build_row_stream(reference, files), extra_columns=names)
    accumulator = reference.create_accumulator()
    with open_temporary_rows_file() as file:
        with RowWriter(file, reference.model, schema) as writer:
            for chunk, raw_chunk in stream.iter_with_raw_chunks():
                writer.write(accumulator.add(chunk), raw_chunk)
            document = encode_batch(accumulator.build_batch())
            writer.write_checksum(document.checksum)
        write_artifact(filesystem, directory, BATCH_FILENAME, document, {ROWS_FILENAME: file})
