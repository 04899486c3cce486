"""Complete a command's arguments from the monitor that `--monitor` names."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING

from swift_airflow.core.periods import Period
from swift_airflow.core.settings import EvaluationSettings
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.path_templates import fill_path
from swift_airflow.parsing.periods import find_partition_period
from swift_airflow.parsing.settings import SettingOverrides, get_setting_values

if TYPE_CHECKING:
    from swift_airflow.config import MonitorConfig
    from swift_airflow.workflows.monitors.state import MonitorStore


@dataclass(frozen=True)
class ScoreArguments:
    """The arguments of `score` and `loss` that a monitor can supply."""

    reference: str | None
    data: str | None
    out: str | None
    history: str | None
    period: str | None
    settings: SettingOverrides
    batches: Sequence[str] = field(default=())
    label_column: str | None = None
    labels: str | None = None
    id_column: str | None = None

    def with_monitor(self, monitor: str | None, kind: str) -> ScoreArguments:
        """Fill the missing arguments for a "drift" or "loss" result.

        If an input or a setting differs from the monitor's, its stored result is not replaced.
        """
        if monitor is None:
            return self
        store = open_monitor(monitor)
        config = store.config
        data_period = self.data and find_partition_period(
            self.data, config.frequency, config.timezone
        )
        period = resolve_period(config, self.period or data_period)
        inputs = [self.reference, self.data, self.batches, self.labels, self.label_column]
        is_trial = any(inputs) or any(value is not None for value in self.settings.values())
        output_path = None if is_trial else fill_path(config.get_output_template(kind), period)
        return replace(
            self,
            reference=self.reference or store.resolve_reference_path(period),
            data=self.data or (None if self.batches else fill_path(config.data_path, period)),
            out=self.out or output_path,
            history=self.history or config.get_history_path(kind),
            period=period.label,
            settings=merge_settings(config, self.settings),
            label_column=self.label_column or config.label_column,
            labels=self.labels or (config.labels_path and fill_path(config.labels_path, period)),
            id_column=self.id_column or config.id_column,
        )


def open_monitor(directory: str) -> MonitorStore:
    from swift_airflow.storage.filesystem import FileSystem
    from swift_airflow.workflows.monitors.state import MonitorStore

    return MonitorStore.from_directory(FileSystem(), directory)


def resolve_period(config: MonitorConfig, value: object) -> Period:
    """Parse `--period`, which defaults to the latest complete period."""
    if value:
        return config.parse_period(value)
    return Period.containing(datetime.now(UTC), config.frequency, config.timezone).shift(-1)


def merge_settings(config: MonitorConfig, overrides: SettingOverrides) -> SettingOverrides:
    """Return the monitor's evaluation settings, with those that flags set replaced."""
    given = {name: value for name, value in overrides.items() if value is not None}
    return get_setting_values(config, EvaluationSettings) | given


def require_option[T](value: T | None, flag: str) -> T:
    """Return the value of an option that only `--monitor` makes optional."""
    if not value:
        raise InputError(f"Pass {flag}, or a --monitor that has it.", code="invalid_argument")
    return value


def reject_options(**values: object) -> None:
    """Raise an error if any of these options, which `--monitor` replaces, is set."""
    if names := [name for name, value in values.items() if value not in (None, ())]:
        flag = "--" + names[0].replace("_", "-")
        raise InputError(f"--monitor cannot be combined with {flag}.", code="invalid_argument")
