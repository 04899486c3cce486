"""Store batches and shard plans, both as batch.json."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import msgspec

from swift_airflow.artifacts.arrays import unpack_value
from swift_airflow.artifacts.documents import Document, read_checksum, read_document
from swift_airflow.artifacts.migrations.arrays import migrate_batch
from swift_airflow.concurrency import thread_imap
from swift_airflow.core.drift.batch import Batch
from swift_airflow.exceptions import ArtifactError
from swift_airflow.sources.slices import FileSlice
from swift_airflow.storage.filesystem import FileSystem

BATCH_FILENAME = "batch.json"
ROWS_FILENAME = "rows.parquet"
_SHARD_FILE_PATTERN = re.compile(rf"/shards/(\d+)/({BATCH_FILENAME}|{ROWS_FILENAME})")
_READER_COUNT = 4  # Each reader holds a whole batch in memory.


@dataclass(frozen=True)
class Shard:
    """The part of a plan that a batch holds."""

    plan_checksum: str
    index: int
    count: int


@dataclass
class StoredBatch:
    """A batch, with the reference and the files that produced it."""

    reference_id: str
    data_path: str
    input_fingerprint: str
    shard: Shard | None
    notes: list[str]
    batch: Batch
    file_paths: dict[int, str] = field(default_factory=dict)  # By the file index of a position.

    @property
    def partition_key(self) -> tuple[str, str]:
        """A key that is equal for the shards of one partition, and differs between partitions."""
        return self.data_path, self.shard.plan_checksum if self.shard else self.input_fingerprint


@dataclass
class ShardPlan:
    """The file slices of each shard of a partition."""

    reference_path: str
    data_path: str
    shards: list[list[FileSlice]]


def get_shard_path(plan_directory: str, index: int) -> str:
    """Return the directory of a shard's batch."""
    return f"{plan_directory}/shards/{index:04d}"


def load_plan(filesystem: FileSystem, shard_path: str) -> tuple[ShardPlan, Shard]:
    """Load the plan that a shard's path belongs to."""
    plan_directory, _, index = shard_path.rpartition("/shards/")
    document = _read_batch_document(filesystem, plan_directory, "plan")
    plan = msgspec.convert(document.fields, ShardPlan)
    if not index.isdecimal() or int(index) >= len(plan.shards):
        raise ArtifactError(
            f"{shard_path} is not one of the {len(plan.shards)} shards of its plan.",
            code="shard_mismatch",
        )
    return plan, Shard(document.checksum, int(index), len(plan.shards))


def remove_stale_shards(filesystem: FileSystem, directory: str, shard_count: int) -> None:
    """Delete the files that an earlier run with more than `shard_count` shards wrote."""
    backend = filesystem.get_backend(directory)
    for entry in list(backend.list_files(f"{directory}/shards/")):
        match = _SHARD_FILE_PATTERN.fullmatch(entry.path.removeprefix(directory))
        if match and int(match[1]) >= shard_count and read_checksum(filesystem, entry.path):
            backend.delete(entry.path)


def load_batches(filesystem: FileSystem, directories: list[str]) -> Iterator[StoredBatch]:
    """Yield the batches, and the shards of any plans. Each partition must occur exactly once."""
    directory_by_key: dict[object, str] = {}
    shards_by_path: dict[str, list[Shard | None]] = defaultdict(list)
    for directory, stored in _iter_batches(filesystem, directories, plan_checksum=None):
        # Empty batches all have the same fingerprint.
        is_empty = not stored.batch.row_count
        key = (stored.partition_key, stored.shard) if is_empty else stored.input_fingerprint
        if key in directory_by_key:
            raise ArtifactError(
                f"{directory} repeats the rows of {directory_by_key[key]}.", code="duplicate_batch"
            )
        directory_by_key[key] = directory
        shards_by_path[stored.data_path].append(stored.shard)
        yield stored
    for data_path, shards in shards_by_path.items():
        _validate_shards(data_path, shards)


def _validate_shards(data_path: str, batch_shards: list[Shard | None]) -> None:
    shards = [shard for shard in batch_shards if shard]
    if not shards:
        return
    if len({shard and shard.plan_checksum for shard in batch_shards}) > 1:
        raise ArtifactError(
            f"The batches of {data_path} come from different runs.", code="shard_mismatch"
        )
    if missing := set(range(shards[0].count)) - {shard.index for shard in shards}:
        raise ArtifactError(
            f"Shard {min(missing)} of {data_path} is missing; got {len(shards)} of "
            f"{shards[0].count} shards.",
            code="artifact_not_found",
        )


def _iter_batches(
    filesystem: FileSystem, directories: list[str], plan_checksum: str | None
) -> Iterator[tuple[str, StoredBatch]]:
    def read_batch_or_plan(directory: str) -> Document:
        return _read_batch_document(filesystem, directory, "batch", "plan")

    documents = thread_imap(read_batch_or_plan, directories, _READER_COUNT)
    for directory, document in zip(directories, documents, strict=True):
        fields = document.fields
        if document.kind == "plan":
            paths = [get_shard_path(directory, index) for index in range(len(fields["shards"]))]
            yield from _iter_batches(filesystem, paths, document.checksum)
            continue
        stored = unpack_value(StoredBatch, migrate_batch(fields))
        if plan_checksum and (stored.shard is None or stored.shard.plan_checksum != plan_checksum):
            raise ArtifactError(
                f"The shard at {directory} is from another run. Transform it again.",
                code="shard_mismatch",
            )
        yield directory, stored


def _read_batch_document(filesystem: FileSystem, directory: str, *kinds: str) -> Document:
    document = read_document(filesystem, f"{directory}/{BATCH_FILENAME}", *kinds)
    if document is None:
        raise ArtifactError(
            f"The batch at {directory} is missing. Run its transform first.",
            code="artifact_not_found",
        )
    return document
