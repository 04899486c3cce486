"""Build a monitor's first state from the results under a history path."""

from dataclasses import dataclass, field, replace

from swift_airflow.artifacts.arrays import unpack_value
from swift_airflow.artifacts.documents import read_document
from swift_airflow.artifacts.migrations.arrays import migrate_record
from swift_airflow.artifacts.period_state import PackedPeriod, PeriodMetadata, RunMetadata
from swift_airflow.artifacts.results import (
    RESULT_FILENAME,
    RUNS_DIRECTORY,
    Acceptance,
    decode_result,
    read_acceptances,
)
from swift_airflow.artifacts.series import (
    MonitorLocation,
    SeriesKey,
    get_output_pattern,
    get_partition,
    list_result_directories,
)
from swift_airflow.artifacts.state_files import pack_record
from swift_airflow.concurrency import thread_imap
from swift_airflow.exceptions import ArtifactError
from swift_airflow.parsing.names import natural_sort_key
from swift_airflow.parsing.periods import find_partition_period
from swift_airflow.results.actions import Action
from swift_airflow.results.base import DailyResultData
from swift_airflow.results.history import Record
from swift_airflow.results.period_log import PeriodLog, Run
from swift_airflow.storage.filesystem import MAX_CONCURRENT_REQUESTS, FileSystem
from swift_airflow.storage.paths import get_basename


@dataclass
class ImportedResults:
    """The periods by label, the names of their features, and a note for each corrupt result."""

    periods: dict[str, PackedPeriod] = field(default_factory=dict)
    feature_names: set[str] = field(default_factory=set)
    notes: list[str] = field(default_factory=list)


def import_results(filesystem: FileSystem, location: MonitorLocation) -> ImportedResults:
    """Read the monitor's results. Of several for one period, the last by path counts."""
    root = location.root_directory
    paths = [file.path for file in filesystem.get_backend(root).list_files(f"{root}/")]
    directories = [
        directory
        for directory in sorted(list_result_directories(root, paths), key=natural_sort_key)
        if get_partition(root, directory) == location.partition
    ]

    def read_directory(directory: str) -> ImportedResults:
        try:
            return _read_result(filesystem, location, directory)
        except ArtifactError as error:
            return ImportedResults(notes=[f"Left out of the history: {error}"])

    imported = ImportedResults()
    for part in thread_imap(read_directory, directories, MAX_CONCURRENT_REQUESTS):
        imported.periods |= part.periods
        imported.feature_names |= part.feature_names
        imported.notes += part.notes
    return imported


def _read_result(
    filesystem: FileSystem, location: MonitorLocation, directory: str
) -> ImportedResults:
    document = read_document(filesystem, f"{directory}/{RESULT_FILENAME}")
    if document is None or SeriesKey.from_document(document) != location.series:
        return ImportedResults()
    fields = document.fields
    result = decode_result(fields | {"history": None, "dismissal": None}, location.result_type)
    label = result.period
    hour = find_partition_period(directory.removeprefix(location.root_directory))
    if hour and not fields.get("period") and hour.day.isoformat() == label:
        label = hour.label  # Formats 1 and 2 label an hour with its day.
    acceptances: list[Acceptance] = []
    if fields.get("record"):
        record: Record = unpack_value(location.result_type.record_type, migrate_record(fields))
        result = replace(result, record=replace(record, label=label))
        if fields["format_version"] == 2:
            acceptances = read_acceptances(filesystem, directory)
        elif record.accepted:
            acceptances = [Acceptance(record.accepted, "", "")]
    output_directory = (result.report_path or "").rpartition(f"/{RUNS_DIRECTORY}/")[0]
    pattern = output_directory and get_output_pattern(result.history_path, output_directory)
    run = RunMetadata.from_result(result, label or get_basename(directory), pattern)
    packed_records = [pack_record(result.record)] if result.record else []
    actions = tuple(_convert_acceptance(item, run.summary.label, result) for item in acceptances)
    incident_start = result.incident.start if result.incident else None
    log = PeriodLog((Run.from_result(result),), actions, incident_start)
    metadata = PeriodMetadata(run, 0, None, [None] * len(packed_records), log)
    feature_names = {feature["name"] for feature in fields["features"]}
    return ImportedResults({metadata.label: (metadata, packed_records)}, feature_names)


def _convert_acceptance(acceptance: Acceptance, label: str, result: DailyResultData) -> Action:
    assert result.record is not None
    return Action(
        kind="accept",
        user=acceptance.user,
        timestamp=acceptance.timestamp,
        period=label,
        features=() if acceptance.accepted.everything else acceptance.accepted.features,
        statistics_hash=result.record.statistics_hash,
    )
