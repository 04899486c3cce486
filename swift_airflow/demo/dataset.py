"""Generate synthetic loan applications by day, and train a model of default on them."""

import io
from collections.abc import Callable
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta

import numpy as np
import pandas as pd

from swift_airflow.core.periods import Period
from swift_airflow.storage.filesystem import FileSystem

LABEL_COLUMN = "defaulted"
ID_COLUMN = "application_id"
SEGMENT_COLUMN = "channel"
SEASONAL_DRIFT_DESCRIPTION = "loan_amount grows a little each day, as the season turns"

_REFERENCE_DAYS = 42
_MONITORED_DAYS = 28
_HOUR_COUNT = 7 * 24
_WEEKDAY_ROW_COUNT = 2500
_DAILY_GROWTH = 0.008  # Of the log loan amount, on the monitored days.
_PURPOSES = ["car", "debt consolidation", "education", "home repair", "medical", "small business"]
_CHANNELS = ["branch", "broker", "mobile", "web"]


@dataclass(frozen=True)
class DemoDay:
    """A monitored day, and a description of its injected fault."""

    name: str
    fault: str | None


def _inject_segment_default(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.assign(
        years_employed=frame["years_employed"].mask(frame[SEGMENT_COLUMN] == "broker", 0)
    )


def _inject_wrong_join(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.assign(credit_score=np.random.default_rng(0).permutation(frame["credit_score"]))


def _inject_unit_change(frame: pd.DataFrame) -> pd.DataFrame:
    return frame.assign(annual_income=frame["annual_income"] / 1000)


# By age in days.
_FAULTS: dict[int, tuple[str, Callable[[pd.DataFrame], pd.DataFrame]]] = {
    6: ("years_employed is 0 in all that brokers send", _inject_segment_default),
    4: ("credit_score is joined to the wrong rows", _inject_wrong_join),
    1: ("annual_income arrives in thousands", _inject_unit_change),
}


def list_monitored_days() -> list[DemoDay]:
    """List the days after the reference's, which end yesterday."""
    today = datetime.now(UTC).date()
    return [
        DemoDay(str(today - timedelta(age)), _FAULTS[age][0] if age in _FAULTS else None)
        for age in range(_MONITORED_DAYS, 0, -1)
    ]


def write_dataset(
    filesystem: FileSystem, root: str, serves_reference: bool = False
) -> list[DemoDay]:
    """Write the model, the reference days, and the monitored days, which it returns.

    :param serves_reference: Whether data/ and labels/ also hold the reference days.
    """

    def write_day(directory: str, frame: pd.DataFrame) -> None:
        in_branch = frame[SEGMENT_COLUMN] == "branch"
        for name, rows in (("branch", frame[in_branch]), ("online", frame[~in_branch])):
            _write_file(filesystem, f"{directory}/{name}.parquet", rows.to_parquet(index=False))
        _write_file(filesystem, f"{directory}/_SUCCESS", b"")

    def write_served_day(day: object, frame: pd.DataFrame) -> None:
        write_day(f"{root}/data/dt={day}", frame.drop(columns=LABEL_COLUMN))
        labels = frame[[ID_COLUMN, LABEL_COLUMN]].to_parquet()
        _write_file(filesystem, f"{root}/labels/dt={day}/part-0.parquet", labels)

    _write_file(filesystem, f"{root}/models/credit.json", _train_model())
    days = list_monitored_days()
    first_day = date.fromisoformat(days[0].name) - timedelta(_REFERENCE_DAYS)
    for index in range(_REFERENCE_DAYS):
        frame = generate_applications(index)
        write_day(f"{root}/reference_data/dt={first_day + timedelta(index)}", frame)
        if serves_reference:
            write_served_day(first_day + timedelta(index), frame)
    for index, day in enumerate(days):
        growth = _DAILY_GROWTH * index
        frame = generate_applications(_REFERENCE_DAYS + index, log_loan_growth=growth)
        if day.fault:
            _, inject_fault = _FAULTS[_MONITORED_DAYS - index]
            frame = inject_fault(frame)
        write_served_day(day.name, frame)
    return days


def write_hourly_dataset(filesystem: FileSystem, root: str) -> list[Period]:
    """Write the complete hours of the last week, and return them. The latest has a unit change."""
    current_hour = Period.containing(datetime.now(UTC), "hourly")
    hours = [current_hour.shift(-age) for age in range(_HOUR_COUNT, 0, -1)]
    for index, hour in enumerate(hours):
        row_count = int(400 - 150 * np.cos(2 * np.pi * hour.start.hour / 24))
        # The seeds are multiples of 7, so that no hour has a weekend's rows.
        frame = generate_applications(7 * (1000 + index), row_count).drop(columns=LABEL_COLUMN)
        if hour == hours[-1]:
            frame = _inject_unit_change(frame)
        directory = f"{root}/hourly/dt={hour.day}/hour={hour.start:%H}"
        _write_file(filesystem, f"{directory}/part-0.parquet", frame.to_parquet(index=False))
        _write_file(filesystem, f"{directory}/_SUCCESS", b"")
    return hours


def _write_file(filesystem: FileSystem, path: str, content: bytes) -> None:
    filesystem.get_backend(path).write_atomic(path, io.BytesIO(content))


def _train_model() -> bytes:
    import xgboost

    training = pd.concat([generate_applications(index) for index in range(100, 116)])
    model = xgboost.XGBClassifier(
        n_estimators=120, max_depth=4, learning_rate=0.08, enable_categorical=True, random_state=0
    )
    model.fit(training.drop(columns=[LABEL_COLUMN, ID_COLUMN]), training[LABEL_COLUMN])
    return bytes(model.get_booster().save_raw("json"))


def generate_applications(
    day_index: int, weekday_row_count: int = _WEEKDAY_ROW_COUNT, log_loan_growth: float = 0.0
) -> pd.DataFrame:
    """Generate one day. As in real data, the weekday and a random day effect shift all its rows.

    :param day_index: The day's number, which seeds its rows.
    :param log_loan_growth: How much larger loans are than in the reference, as a logarithm.
    """
    rng = np.random.default_rng([7, day_index])
    is_weekend = day_index % 7 in (5, 6)
    day_effect = rng.normal(size=3)
    row_count = int(weekday_row_count * (0.7 if is_weekend else 1) * np.exp(0.05 * day_effect[0]))
    # A latent factor correlates the columns. A wrong join removes that correlation.
    wealth = rng.normal(size=row_count)

    def draw_correlated(correlation: float) -> np.ndarray:
        return correlation * wealth + np.sqrt(1 - correlation**2) * rng.normal(size=row_count)

    income = np.exp(
        10.9 + 0.03 * day_effect[1] - 0.05 * is_weekend + 0.5 * draw_correlated(0.6)
    ).round(-2)
    years_employed = (rng.gamma(2, 3, row_count) * np.exp(0.25 * wealth)).round()
    channel_fractions = [0.08, 0.07, 0.5, 0.35] if is_weekend else [0.2, 0.2, 0.3, 0.3]
    frame = pd.DataFrame(
        {
            ID_COLUMN: day_index * 100_000 + np.arange(row_count),
            "credit_score": (690 + 3 * day_effect[2] + 60 * draw_correlated(0.8))
            .clip(300, 850)
            .round(),
            "annual_income": income,
            "loan_amount": np.exp(9.3 + log_loan_growth + 0.6 * draw_correlated(0.3)).round(-2),
            "age": (21 + rng.gamma(4, 5, row_count)).round(),
            "years_employed": np.where(rng.random(row_count) < 0.07, np.nan, years_employed),
            "late_payments": rng.poisson(0.4 * np.exp(-0.6 * wealth)),
            "purpose": pd.Categorical(rng.choice(_PURPOSES, row_count), _PURPOSES),
            SEGMENT_COLUMN: pd.Categorical(
                rng.choice(_CHANNELS, row_count, p=channel_fractions), _CHANNELS
            ),
        }
    )
    log_odds = (
        -2.2
        - (frame["credit_score"] - 690) / 50
        + 0.9 * np.log(frame["loan_amount"] / income * 5)
        + 0.45 * frame["late_payments"]
        - 0.06 * frame["years_employed"].fillna(0)
        - 0.012 * (frame["age"] - 40)
        + 0.7 * (frame["purpose"] == "small business")
        + 0.4 * (frame[SEGMENT_COLUMN] == "broker")
    )
    frame[LABEL_COLUMN] = (log_odds + rng.logistic(size=row_count) > 0).astype(int)
    return frame
