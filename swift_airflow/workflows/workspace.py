"""Open a workflow's input files, and stream or count their rows."""

from dataclasses import dataclass, field, replace

import pyarrow as pa

from swift_airflow.concurrency import get_thread_count
from swift_airflow.core.drift.batch import Batch
from swift_airflow.core.reference import Reference
from swift_airflow.sources.base import Source
from swift_airflow.sources.files import FileSource, ProgressCallback
from swift_airflow.sources.lakes.snapshots import SnapshotCache
from swift_airflow.sources.listing import list_data_files
from swift_airflow.sources.periods import PeriodScheme
from swift_airflow.sources.slices import FileSlice
from swift_airflow.sources.stream import RowStream
from swift_airflow.storage.filesystem import FileSystem


@dataclass
class Workspace:
    """The resources that the caller of a workflow provides.

    :param progress_callback: Called with the row count of each chunk that is read.
    :param snapshots: See `pin_tables`.
    """

    filesystem: FileSystem = field(default_factory=FileSystem)
    progress_callback: ProgressCallback | None = None
    snapshots: SnapshotCache | None = None

    def pin_tables(self) -> Workspace:
        """Return a workspace that loads each table once, and opens all paths in that version."""
        return replace(self, snapshots=self.snapshots or SnapshotCache(self.filesystem))

    def open_files(self, data: str | list[FileSlice], timezone: str | None = None) -> FileSource:
        """Open the current files of a normalized data path, or the planned slices of a shard.

        :param timezone: That of a period by which the path selects a table's rows. None is UTC.
        """
        pa.set_cpu_count(get_thread_count())  # Arrow's default ignores a container's CPU quota.
        if isinstance(data, str):
            data = list_data_files(self.filesystem, data, timezone, self.snapshots).to_slices()
        return FileSource(self.filesystem, data, self.progress_callback)


def build_row_stream(
    reference: Reference,
    source: Source,
    period_column: str | None = None,
    label_column: str | None = None,
) -> RowStream:
    """Stream the features and the auxiliary columns that the reference was fitted with."""
    # Rows of a longer period are grouped by day, to locate a change within it.
    scheme = PeriodScheme("hourly" if reference.frequency == "hourly" else None, reference.timezone)
    return RowStream(
        source,
        reference.model,
        period_column,
        label_column,
        reference.auxiliary_columns,
        period_scheme=scheme,
    )


def count_batch(reference: Reference, source: Source) -> Batch:
    """Count all the rows of a source into one batch."""
    accumulator = reference.create_accumulator()
    for chunk in build_row_stream(reference, source):
        accumulator.add(chunk)
    return accumulator.build_batch()
