"""Identify a monitor under a history path, and allocate the directories of its results."""

import io
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Self
from urllib.parse import quote

from swift_airflow.artifacts.documents import Document, encode_document, read_document
from swift_airflow.artifacts.results import (
    ACCEPTED_FILENAME,
    RESULT_FILENAME,
    RUNS_DIRECTORY,
    SCORES_FILENAME,
)
from swift_airflow.exceptions import ArtifactError, InputError
from swift_airflow.parsing.dates import mask_path_dates
from swift_airflow.results.base import DailyResultData
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.hashing import compute_digest
from swift_airflow.storage.paths import is_within

METADATA_DIRECTORY = "_history"  # Query engines skip the underscore.
STATE_FILENAME = "state.bin"

# Names in a path whose times are masked with `*`. These identify a period, a run or a copy.
_PERIOD_OR_RUN_NAME = re.compile(
    r"(\w+=)?\*+|(run|run_id|try|attempt|ts|time)=.*|(scheduled|manual|backfill|asset_triggered)__.*"
    r"|(drift|loss)-result\..*"
)
_RUN_ID_AFTER_TIME = re.compile(r"(?<=\*)[^/=]*\d[^/=]*(?=/|$)|(?<=/)[^/=]*\d[^/=]*(?=/|$)")


@dataclass(frozen=True)
class SeriesKey:
    """Identifies one model's results of one kind."""

    kind: str
    model: str

    @classmethod
    def from_document(cls, result: Document) -> Self:
        return cls(result.kind, result.fields.get("model", ""))

    @property
    def directory_name(self) -> str:
        """The subdirectory for its copies, if another series uses the history's top level."""
        return f"{self.kind}.{quote(self.model, safe='')[:200]}"


@dataclass(frozen=True)
class MonitorLocation:
    """Identifies a monitor's state.

    :param partition: From `get_partition`, for several monitors of one model under one root.
    """

    root_directory: str
    result_type: type[DailyResultData]
    model: str
    partition: str = ""

    @classmethod
    def for_output(
        cls, root: str, result_type: type[DailyResultData], model: str, output_directory: str
    ) -> Self:
        """Return the location of the monitor that writes a result to `output_directory`."""
        return cls(root, result_type, model, get_partition(root, output_directory))

    @property
    def series(self) -> SeriesKey:
        return SeriesKey(self.result_type.kind, self.model)

    @property
    def key(self) -> tuple[str, str, str]:
        return self.result_type.kind, self.model, self.partition

    @property
    def state_directory(self) -> str:
        name = f"{self.series.directory_name}.{compute_digest(repr(self.key).encode())}"
        return f"{self.root_directory}/{METADATA_DIRECTORY}/{name}"

    @property
    def state_path(self) -> str:
        return f"{self.state_directory}/{STATE_FILENAME}"


def get_partition(root: str, directory: str) -> str:
    """Return what a dated directory under `root` has besides its period, such as "region=eu"."""
    relative_path = directory.removeprefix(root) if is_within(directory, root) else ""
    is_dated = mask_path_dates(relative_path) != relative_path
    return _remove_periods_and_runs(relative_path) if is_dated else ""


def get_output_pattern(root: str | None, output_directory: str) -> str:
    """Return what all output directories of one task share. It is "." for those under `root`."""
    if root and is_within(output_directory, root):
        return "."
    return _remove_periods_and_runs(output_directory)


def list_result_directories(root: str, paths: Iterable[str]) -> list[str]:
    """List the directories that hold a period's result, given the files under `root`."""
    return [
        path.removesuffix(f"/{RESULT_FILENAME}")
        for path in paths
        if path.endswith(f"/{RESULT_FILENAME}")
        if f"/{RUNS_DIRECTORY}/" not in path.removeprefix(root)
    ]


def allocate_result_directory(
    filesystem: FileSystem, root: str, series: SeriesKey, output_path: str, label: str | None
) -> str:
    """Return the directory under `root` for a period's result.

    That is `output_path`, if it is under `root`. Otherwise the result is copied to `dt=<label>`, or
    to `<series>/dt=<label>` if another series has that directory.
    """
    if is_within(output_path, root):
        _relocate_other_series(filesystem, root, series, output_path)
        return output_path
    name = f"dt={quote(label, safe='')}" if label else output_path.rpartition("/")[2]
    if existing := read_valid_result(filesystem, f"{root}/{name}"):
        is_available = SeriesKey.from_document(existing) == series
    else:
        is_available = _claim_directory(filesystem, root, name, series)
    return f"{root}/{name}" if is_available else f"{root}/{series.directory_name}/{name}"


def read_valid_result(filesystem: FileSystem, directory: str) -> Document | None:
    """Read a directory's result.json, or return None if it is missing or corrupt."""
    with suppress(ArtifactError):
        return read_document(filesystem, f"{directory}/{RESULT_FILENAME}")
    return None


def _remove_periods_and_runs(path: str) -> str:
    prefix, time, suffix = mask_path_dates(path, "hourly").partition("*")
    names = (prefix + _RUN_ID_AFTER_TIME.sub("", time + suffix)).split("/")
    kept = [name for name in names if name and not _PERIOD_OR_RUN_NAME.fullmatch(name)]
    return "/".join(kept).replace("*", "")


def _claim_directory(filesystem: FileSystem, root: str, name: str, series: SeriesKey) -> bool:
    """Use a conditional write, so that only one of two concurrent series gets the directory."""
    path = f"{root}/{METADATA_DIRECTORY}/claims/{name}.json"
    claim = encode_document("claim", series)
    if filesystem.get_backend(path).create_if_absent(path, claim.content):
        return True
    with suppress(ArtifactError):
        if existing := read_document(filesystem, path, "claim"):
            return SeriesKey(existing.fields["kind"], existing.fields["model"]) == series
    return False


def _relocate_other_series(
    filesystem: FileSystem, root: str, series: SeriesKey, directory: str
) -> None:
    """Move another series' copy out of `directory`. Its original result there is an error."""
    existing = read_valid_result(filesystem, directory)
    if existing is None or (other := SeriesKey.from_document(existing)) == series:
        return
    report_path = existing.fields.get("report_path")
    if not report_path or is_within(report_path, directory):
        raise InputError(
            f"{directory} holds the {other.kind.replace('-', ' ')} of {other.model!r}, which this "
            "result would replace in the history. Give each task its own output path.",
            code="output_path_in_use",
        )
    backend = filesystem.get_backend(directory)
    target = f"{root}/{other.directory_name}/{directory.rpartition('/')[2]}"
    for name in (SCORES_FILENAME, ACCEPTED_FILENAME, RESULT_FILENAME):
        content = backend.read(f"{directory}/{name}")
        if content is not None:
            backend.write_atomic(f"{target}/{name}", io.BytesIO(content))
    # The new result would inherit this file. Checking first avoids a need for delete permission.
    if backend.stat_file(f"{directory}/{ACCEPTED_FILENAME}"):
        backend.delete(f"{directory}/{ACCEPTED_FILENAME}")
