"""A monitor of one number per period, which uses the real state store, and its in-order oracle."""

from dataclasses import dataclass, field, replace
from datetime import date, datetime, timedelta
from pathlib import Path
from statistics import median

import pyarrow as pa

from swift_airflow.artifacts.history import read_log, read_summaries
from swift_airflow.artifacts.series import MonitorLocation
from swift_airflow.core.history import AcceptedChanges, PeriodRecord, replay_history
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.results.action_requests import ActionRequest
from swift_airflow.results.base import DailyResultData
from swift_airflow.results.history import build_history
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.workflows.action_targets import list_actions, take_history_action
from swift_airflow.workflows.output import OutputConfig

EVERYTHING = AcceptedChanges(everything=True)
NOTHING = AcceptedChanges()
THRESHOLD = 2


@dataclass(frozen=True)
class ToyStatistics:
    value: int
    padding: bytes = b""


@dataclass(frozen=True)
class ToyFailures:
    columns: list[str]
    segments: dict[str, list[str]] = field(default_factory=dict)
    checks: list[str] = field(default_factory=list)

    @property
    def status(self):
        return "drift" if self.columns else "ok"

    def exclude(self, names):
        return ToyFailures([name for name in self.columns if name not in names])

    def __bool__(self):
        return bool(self.columns)


@dataclass(frozen=True)
class ToyFeature:
    name: str


@dataclass(frozen=True, kw_only=True)
class ToyResult(DailyResultData):
    kind = "toy-result"
    record_type = PeriodRecord[ToyStatistics, ToyFailures]

    drifted_features: list[str] = field(default_factory=list)
    features: list[ToyFeature] = field(default_factory=lambda: [ToyFeature("x"), ToyFeature("y")])

    def to_table(self):
        return pa.table({"status": [self.status]})

    def to_html(self):
        return f"<!doctype html>\n{self.status}"

    def get_gauges(self):
        return {}

    def _build_summary(self):
        return replace(super()._build_summary(), drifted_features=self.drifted_features)


@dataclass(frozen=True)
class Observation:
    """What the rule reads of a record."""

    label: str
    value: int
    is_accepted: bool
    failed: bool


def get_day(index, step=1):
    return (date(2027, 1, 1) + timedelta(index * step)).isoformat()


def get_hour(index):
    return f"{datetime(2027, 1, 1) + timedelta(hours=index):%Y-%m-%dT%H}"


def list_observations(records):
    return [
        Observation(item.label, item.statistics.value, bool(item.accepted), item.has_failure)
        for item in records
    ]


def is_failure(value, is_accepted, window):
    """Compare with the median of the periods that passed since the last acceptance, or with 0."""
    start = max((index for index, item in enumerate(window) if item.is_accepted), default=0)
    values = [item.value for item in window[start:] if not item.failed]
    return not is_accepted and abs(value - median(values or [0])) > THRESHOLD


def select_expected_window(observations, retention):
    indices = list(range(len(observations)))
    passed = [index for index in indices if not observations[index].failed]
    selected = {*indices[-retention.recent_count :], *passed[-retention.passed_count :]}
    return [observations[index] for index in sorted(selected)]


def replay_in_order(periods, retention):
    """Evaluate (label, value, is_accepted) tuples with no state, cache or hash."""
    observations = []
    for label, value, is_accepted in periods:
        failed = is_failure(value, is_accepted, select_expected_window(observations, retention))
        observations.append(Observation(label, value, is_accepted, failed))
    return observations


@dataclass
class ToyMonitor:
    """`window` is that of the latest evaluation, and `replayed_labels` lists the stale records."""

    root: Path | str
    filesystem: FileSystem = field(default_factory=FileSystem)
    output_name: str = "history"
    reference_id: str = "first"
    ignore: list[str] = field(default_factory=list)
    seeds: list[PeriodRecord] = field(default_factory=list)
    padding: bytes = b""
    window: list[Observation] = field(default_factory=list)
    replayed_labels: list[str] = field(default_factory=list)

    @property
    def location(self):
        return MonitorLocation(f"{self.root}/history", ToyResult, "toy")

    def compute_failures(self, record, earlier):
        self.replayed_labels.append(record.label)
        failed = is_failure(record.statistics.value, record.accepted, list_observations(earlier))
        return ToyFailures(["x"] * failed)

    def evaluate(self, label, value, history):
        """Evaluate a period. A `value` of None is a period with too few rows."""
        record = None
        failures = ToyFailures([])
        if value is not None:
            statistics = ToyStatistics(value, self.padding)
            window = replay_history(
                history.entries, self.compute_failures, current=(label, statistics)
            )
            self.window = list_observations(window.records)
            accepted = history.accepted | window.accepted
            failures = ToyFailures(["x"] * is_failure(value, accepted, self.window))
            record = window.build_record(label, statistics, accepted, failures, self.ignore)
        failures = failures.exclude(self.ignore)
        return ToyResult(
            status=failures.status if record else "insufficient_data",
            model="toy",
            reference_id=self.reference_id,
            reason="",
            period=label,
            rows=1,
            limits_from="periods",
            settings=EvaluationSettings(ignore=self.ignore),
            history_path=self.location.root_directory,
            history=history.recent_summaries,
            drifted_features=failures.columns,
            accepted=record.accepted if record else NOTHING,
            record=record,
            seeds=self.seeds,
        )

    def open_writer(self, label, accepted=NOTHING, action=None):
        output_path = f"{self.root}/{self.output_name}/dt={label}"
        config = OutputConfig(
            output_path, self.location.root_directory, label, None, accepted, "ada", action
        )
        return config.open_writer(self.filesystem, ToyResult, "toy", label)

    def run(self, label, value, accepted=NOTHING, action=None):
        writer = self.open_writer(label, accepted, action)
        return writer.write(self.evaluate(label, value, writer.history), self.compute_failures)

    def run_in_memory(self, label, value, results, accepted=NOTHING):
        return self.evaluate(label, value, build_history(results, ToyResult, label, accepted))

    def take_action(self, kind, user="ada", **fields):
        request = ActionRequest(kind, user, **fields)
        return take_history_action(self.filesystem, self.location.root_directory, request)

    def accept(self, label, features=(), user="ada"):
        return self.take_action("accept", user, period=label, features=features)

    def revoke(self, label):
        return self.take_action("accept", period=label, is_undo=True)

    def list_actions(self):
        return list_actions(self.filesystem, [self.location])

    def read_log(self):
        return read_log(self.filesystem, self.location)

    def read_statuses(self):
        return {item.label: item.status for item in read_summaries(self.filesystem, self.location)}
