"""Find the monitors under a history path, and read their periods without their records."""

from collections.abc import Mapping
from dataclasses import replace

from swift_airflow.artifacts.archive import Archive
from swift_airflow.artifacts.series import (
    METADATA_DIRECTORY,
    STATE_FILENAME,
    MonitorLocation,
    SeriesKey,
    get_partition,
    list_result_directories,
    read_valid_result,
)
from swift_airflow.artifacts.state import MonitorState, StateHeader
from swift_airflow.artifacts.state_files import read_state_header
from swift_airflow.concurrency import thread_imap
from swift_airflow.parsing.dates import mask_path_dates
from swift_airflow.parsing.periods import get_label_sort_key
from swift_airflow.results.actions import Action
from swift_airflow.results.base import DailyResultData
from swift_airflow.results.incidents import LoggedPeriod, MonitorLog
from swift_airflow.results.summary import ResultSummary
from swift_airflow.storage.filesystem import MAX_CONCURRENT_REQUESTS, FileSystem

_MAX_SUMMARY_PAGES = 120  # Ten years of days, or four months of hours.

type _MonitorKey = tuple[str, str, str]


def find_monitors(
    filesystem: FileSystem, root: str, result_types: Mapping[str, type[DailyResultData]]
) -> list[MonitorLocation]:
    """Find the monitors that have a state or results under `root`.

    :param result_types: By kind. Monitors of other kinds are left out.
    """
    paths = [file.path for file in filesystem.get_backend(root).list_files(f"{root}/")]
    directories_by_pattern: dict[str, list[str]] = {}
    for directory in sorted(list_result_directories(root, paths), reverse=True):
        directories_by_pattern.setdefault(mask_path_dates(directory), []).append(directory)

    def read_result_key(directories: list[str]) -> _MonitorKey | None:
        for directory in directories:
            if document := read_valid_result(filesystem, directory):
                series = SeriesKey.from_document(document)
                return series.kind, series.model, get_partition(root, directory)
        return None

    keys = {
        *_read_state_keys(filesystem, root, paths),
        *thread_imap(read_result_key, directories_by_pattern.values(), MAX_CONCURRENT_REQUESTS),
    }
    return _build_locations(root, keys, result_types)


def find_state_locations(
    filesystem: FileSystem, root: str, result_types: Mapping[str, type[DailyResultData]]
) -> list[MonitorLocation]:
    """Find the monitors that have a state under `root`, without listing their results."""
    files = filesystem.get_backend(root).list_files(f"{root}/{METADATA_DIRECTORY}/")
    keys = _read_state_keys(filesystem, root, [file.path for file in files])
    return _build_locations(root, keys, result_types)


def read_log(
    filesystem: FileSystem,
    location: MonitorLocation,
    max_page_count: int | None = _MAX_SUMMARY_PAGES,
) -> MonitorLog:
    """Read a monitor's periods, with the verdicts of the latest replay, without any write.

    :param max_page_count: The number of the latest archive pages to read. None reads all.
    """
    header = read_state_header(filesystem, location.state_path, StateHeader)
    if header is None:
        state = MonitorState(filesystem, location)
        header = state.header
        stored = [item.encode(0)[0] for item in state.periods.values()]
    else:
        pages = header.pages
        names = sorted(pages, key=lambda name: get_label_sort_key(pages[name].last_label))
        read_page = Archive(filesystem, location.state_directory).read_page_metadata
        archived = thread_imap(read_page, names[::-1][:max_page_count], MAX_CONCURRENT_REQUESTS)
        stored = [period for page in archived for period in page] + header.periods
    by_label = {period.label: period for period in stored}
    is_loss = location.result_type.is_loss
    periods: list[LoggedPeriod] = []
    pending_acceptances: tuple[Action, ...] = ()
    stale_label = None
    for label in sorted(by_label, key=get_label_sort_key):
        period = by_label[label]
        if period.has_pending_acceptance:
            stale_label = stale_label or label
            pending_acceptances += tuple(period.log.list_active_actions("accept"))
        follows_gap = period.previous_label != (periods[-1].label if periods else None)
        summary = replace(period.summary, began=period.began if follows_gap else {})
        periods.append(LoggedPeriod(summary, is_loss, period.log, pending_acceptances))
    return MonitorLog(periods, is_loss, header.silences, stale_label)


def read_summaries(filesystem: FileSystem, location: MonitorLocation) -> list[ResultSummary]:
    """Read a monitor's summaries, oldest first."""
    return read_log(filesystem, location).summaries


def _read_state_keys(
    filesystem: FileSystem, root: str, paths: list[str]
) -> set[_MonitorKey | None]:
    def read_key(path: str) -> _MonitorKey | None:
        header = read_state_header(filesystem, path, StateHeader)
        return header.monitor if header else None

    state_paths = [
        path
        for path in paths
        if path.startswith(f"{root}/{METADATA_DIRECTORY}/") and path.endswith(f"/{STATE_FILENAME}")
    ]
    return set(thread_imap(read_key, state_paths, MAX_CONCURRENT_REQUESTS))


def _build_locations(
    root: str, keys: set[_MonitorKey | None], result_types: Mapping[str, type[DailyResultData]]
) -> list[MonitorLocation]:
    return [
        MonitorLocation(root, result_types[kind], model, partition)
        for kind, model, partition in sorted(filter(None, keys))
        if kind in result_types
    ]
