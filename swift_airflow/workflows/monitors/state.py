"""Read and write a monitor's own files: its config, its deployments and its label states."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from swift_airflow.artifacts.documents import encode_document, read_document, write_artifact
from swift_airflow.artifacts.history import read_summaries
from swift_airflow.artifacts.series import MonitorLocation
from swift_airflow.config import MODEL_URI_SCHEMES, PATH_FIELDS, MonitorConfig
from swift_airflow.core.periods import Period
from swift_airflow.exceptions import ArtifactError, InputError
from swift_airflow.parsing.periods import get_label_sort_key
from swift_airflow.report.drift.result import DriftResult
from swift_airflow.report.loss.result import LossResult
from swift_airflow.results.summary import ResultSummary
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.paths import PathLike, get_parent_directory, normalize_path

CONFIG_FILENAME = "monitor.json"
_DEPLOYMENTS_DIRECTORY = "deployments"
_LABEL_STATES_DIRECTORY = "_labels"


@dataclass(frozen=True)
class Deployment:
    """A model version and its reference, which apply from `period` until the next deployment.

    :param period: The label of the first period that the monitor evaluated with this model.
    :param settings_hash: The hash of the config's fields that affect the fit.
    :param data_hash: The hash of the reference's files, or None if they are not checked again.
    :param reference_path: Relative to the monitor's directory.
    """

    period: str
    model_fingerprint: str
    model_version: str | None
    settings_hash: str
    data_hash: str | None
    reference_path: str


@dataclass(frozen=True)
class LabelState:
    """The latest loss evaluation of a period.

    :param labels_hash: The hash of the label files that it read, or None if there were none.
    :param status: The result's status, or "error" for invalid input.
    :param run_period: The label of the period of the run that made it.
    """

    labels_hash: str | None
    status: str
    is_due: bool
    run_period: str


@dataclass(frozen=True)
class MonitorStore:
    """The directory of one monitor. The paths of `config` are normalized."""

    filesystem: FileSystem
    config: MonitorConfig

    @classmethod
    def from_config(cls, filesystem: FileSystem, config: MonitorConfig) -> MonitorStore:
        """Open the directory of a config whose Jinja expressions are rendered."""
        paths: dict[str, Any] = {
            name: path if path.startswith(MODEL_URI_SCHEMES) else normalize_path(path)
            for name in PATH_FIELDS
            if (path := getattr(config, name))
        }
        return cls(filesystem, replace(config, **paths))

    @classmethod
    def from_directory(cls, filesystem: FileSystem, directory: PathLike) -> MonitorStore:
        """Open a monitor by the config that its fit stored."""
        directory = normalize_path(directory)
        document = read_document(filesystem, f"{directory}/{CONFIG_FILENAME}", "monitor")
        if document is None:
            raise ArtifactError(
                f"{directory} has no {CONFIG_FILENAME}. --monitor must be <output_path>/<name> of "
                "a monitor whose fit task has run.",
                code="artifact_not_found",
            )
        # A copy of the directory is a monitor of its own.
        fields = document.fields["config"] | {"output_path": get_parent_directory(directory) or "/"}
        config = MonitorConfig(**fields)
        if config.directory != directory:
            message = f"The directory of the monitor {config.name!r} must have that name."
            raise InputError(message, code="invalid_path")
        return cls(filesystem, config)

    def save_config(self) -> None:
        """Store the config if it changed. The frequency of a fitted monitor must not change."""
        config = self.config
        document = encode_document("monitor", {"config": config})
        stored = None
        with suppress(ArtifactError):
            stored = read_document(self.filesystem, f"{config.directory}/{CONFIG_FILENAME}")
        if stored and stored.checksum == document.checksum:
            return
        frequency = stored and stored.fields.get("config", {}).get("frequency")
        if frequency not in (None, config.frequency) and self.list_deployment_labels():
            raise InputError(
                f"frequency is {config.frequency!r}, but {config.directory} holds a monitor with "
                f"frequency={frequency!r}. Choose another name.",
                code="frequency_mismatch",
            )
        write_artifact(self.filesystem, config.directory, CONFIG_FILENAME, document)

    def list_deployment_labels(self) -> list[str]:
        """List the first period of each deployment, oldest first."""
        prefix = f"{self.config.directory}/{_DEPLOYMENTS_DIRECTORY}/"
        entries = self.filesystem.get_backend(prefix).list_files(prefix)
        names = [entry.path.removeprefix(prefix) for entry in entries]
        labels = [name.removesuffix(".json") for name in names if name.endswith(".json")]
        return sorted(labels, key=get_label_sort_key)

    def find_deployment(self, period: Period, labels: list[str]) -> Deployment | None:
        """Return the deployment that applies to `period`, or None if all are later.

        :param labels: From `list_deployment_labels`.
        """
        key = get_label_sort_key(period.label)
        earlier = [label for label in labels if get_label_sort_key(label) <= key]
        return self._read(_DEPLOYMENTS_DIRECTORY, earlier[-1], Deployment) if earlier else None

    def save_deployment(self, deployment: Deployment) -> None:
        self._write(_DEPLOYMENTS_DIRECTORY, deployment.period, "deployment", deployment)

    def get_reference_path(self, deployment: Deployment) -> str:
        return f"{self.config.directory}/{deployment.reference_path}"

    def resolve_reference_path(self, period: Period) -> str:
        """Return the path of the reference that applies to `period`, or raise an error."""
        deployment = self.find_deployment(period, self.list_deployment_labels())
        if deployment is None:
            raise ArtifactError(
                f"The monitor has no reference for {period.label} or any earlier period. Run: "
                f"swift-airflow fit --monitor {self.config.directory} --period {period.label}",
                code="artifact_not_found",
            )
        return self.get_reference_path(deployment)

    def read_label_state(self, period: Period) -> LabelState | None:
        with suppress(ArtifactError):  # The period is evaluated again.
            return self._read(_LABEL_STATES_DIRECTORY, period.label, LabelState)
        return None

    def save_label_state(self, period: Period, state: LabelState) -> None:
        self._write(_LABEL_STATES_DIRECTORY, period.label, "label-state", state)

    def read_summaries(self, kind: str) -> list[ResultSummary]:
        """Read the summaries of the "drift" or "loss" results, oldest first."""
        return read_summaries(self.filesystem, self.get_location(kind))

    def get_location(self, kind: str) -> MonitorLocation:
        """Return the location of the state of the "drift" or "loss" results."""
        result_type = DriftResult if kind == "drift" else LossResult
        return MonitorLocation(self.config.get_history_path(kind), result_type, self.config.name)

    def list_locations(self) -> list[MonitorLocation]:
        kinds = ["drift", "loss"] if self.config.label_column else ["drift"]
        return [self.get_location(kind) for kind in kinds]

    def _read[T](self, subdirectory: str, label: str, value_type: type[T]) -> T | None:
        path = f"{self.config.directory}/{subdirectory}/{label}.json"
        document = read_document(self.filesystem, path)
        return msgspec.convert(document.fields, value_type) if document else None

    def _write(self, subdirectory: str, label: str, kind: str, value: object) -> None:
        directory = f"{self.config.directory}/{subdirectory}"
        write_artifact(self.filesystem, directory, f"{label}.json", encode_document(kind, value))
