"""The files beside a monitor's state.bin: pages of the periods that left its window, and seeds."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime

from swift_airflow.artifacts.period_state import (
    PackedPeriod,
    PeriodMetadata,
    join_records,
    split_records,
)
from swift_airflow.artifacts.state_files import (
    iter_update_attempts,
    pack_record,
    read_state_file,
    read_state_header,
    unpack_record,
    write_state_file,
)
from swift_airflow.parsing.periods import get_label_sort_key, is_hour_label, parse_label
from swift_airflow.results.history import Record, merge_seeds
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.hashing import compute_digest

_PERIODS_PER_PAGE = 32  # For labels that are not times.
_LAST_NUMBER = re.compile(r"\d{1,18}(?=\D*$)")


@dataclass(frozen=True)
class PageMetadata:
    """What a reader must know of a page to decide whether it needs it."""

    first_label: str
    last_label: str
    has_baseline: bool  # Whether a record passed or is accepted.


def get_page_name(label: str) -> str:
    """Return the name of a period's page, which holds a day of hours or a month of days."""
    if period := parse_label(label):
        return f"{period.day}" if is_hour_label(label) else f"{period.day:%Y-%m}"
    group = _LAST_NUMBER.sub(lambda number: str(int(number[0]) // _PERIODS_PER_PAGE), label)
    return compute_digest(group.encode())


@dataclass(frozen=True)
class Archive:
    """The pages of one monitor. A missing page has expired, and is read as empty."""

    filesystem: FileSystem
    state_directory: str

    def list_page_names(self) -> list[str]:
        prefix = f"{self.state_directory}/archive/"
        files = self.filesystem.get_backend(prefix).list_files(prefix)
        names = [file.path.removeprefix(prefix) for file in files]
        return [name.removesuffix(".bin") for name in names if name.endswith(".bin")]

    def read_page(self, name: str) -> list[PackedPeriod]:
        file = read_state_file(self.filesystem, self._get_path(name), list[PeriodMetadata])
        return split_records(file.header, file.packed_records) if file else []

    def read_page_metadata(self, name: str) -> list[PeriodMetadata]:
        return read_state_header(self.filesystem, self._get_path(name), list[PeriodMetadata]) or []

    def add_periods(self, name: str, periods: list[PackedPeriod]) -> list[str]:
        """Merge periods into a page, and return all its labels. The higher revision is kept."""
        path = self._get_path(name)
        for _ in iter_update_attempts(path):
            file = read_state_file(self.filesystem, path, list[PeriodMetadata])
            stored = split_records(file.header, file.packed_records) if file else []
            by_revision = sorted([*periods, *stored], key=lambda period: period[0].revision)
            by_label = {period[0].label: period for period in by_revision}
            labels = sorted(by_label, key=get_label_sort_key)
            merged = [by_label[label] for label in labels]
            version = file.version if file else None
            if merged == stored or write_state_file(
                self.filesystem, path, *join_records(merged), version
            ):
                break
        return labels

    def _get_path(self, name: str) -> str:
        return f"{self.state_directory}/archive/{name}.bin"


class SeedStore:
    """The seeds of one monitor.

    Unchanged seeds are written once a week, so that a rule which deletes old files spares them.
    """

    def __init__(self, filesystem: FileSystem, state_directory: str, record_type: type) -> None:
        self._filesystem = filesystem
        self._path = f"{state_directory}/seeds.bin"
        self._record_type = record_type
        self._read_seeds()

    def add_seeds(self, new_seeds: list[Record], label: str) -> None:
        """Merge the seeds of the run of the period `label`."""
        period = parse_label(label)
        days = [datetime.now(UTC).toordinal(), period.day.toordinal() if period else 0]
        for attempt in iter_update_attempts(self._path):
            if attempt:
                self._read_seeds()
            seeds = merge_seeds(self.seeds, new_seeds)
            weeks = [max(day // 7, week) for day, week in zip(days, self._weeks, strict=True)]
            if not seeds or (seeds == self.seeds and weeks == self._weeks):
                return
            packed_records = list(map(pack_record, seeds))
            if write_state_file(self._filesystem, self._path, weeks, packed_records, self._version):
                return

    def _read_seeds(self) -> None:
        file = read_state_file(self._filesystem, self._path, list[int])
        packed_records = file.packed_records if file else []
        self.seeds: list[Record] = [
            unpack_record(self._record_type, item) for item in packed_records
        ]
        self._weeks = file.header if file else [0, 0]  # Of the last write: by clock and by label.
        self._version = file.version if file else None
