"""Models that compute on a timestamp are monitored by the parts of it that they use."""

from typing import get_args

import joblib
import lightgbm as lgb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.compose import make_column_transformer
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from swift_airflow import SWIFTMonitor
from swift_airflow.core.trees.buckets import TimePart, TimePartName
from swift_airflow.parsing.time_parts import extract_time_part
from tests.models.flight_data import assert_exact, predict_with_monitor
from tests.support import fit_from_files, raises_code

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(surrogate|valid feature names)"),
    pytest.mark.usefixtures("small_surrogates"),
]

ZONE = "America/New_York"
PANDAS_PARTS = {
    "hour": lambda times: times.dt.hour,
    "weekday": lambda times: times.dt.day_of_week,
    "month": lambda times: times.dt.month,
    "day": lambda times: times.dt.day,
    "year": lambda times: times.dt.year,
    "minute": lambda times: times.dt.minute,
    "week": lambda times: times.dt.isocalendar().week.astype(float),
    "hour_of_week": lambda times: 24 * times.dt.day_of_week + times.dt.hour,
    "day_of_year": lambda times: times.dt.day_of_year,
    "minute_of_day": lambda times: 60 * times.dt.hour + times.dt.minute,
}


def make_rows(start, day_count, row_count=2000):
    rng = np.random.default_rng(pd.Timestamp(start).toordinal())
    offsets = pd.to_timedelta(rng.integers(day_count * 86_400, size=row_count), unit="s")
    return pd.DataFrame(
        {"created_at": pd.Timestamp(start) + offsets, "amount": rng.normal(size=row_count)}
    )


TRAINING = make_rows("2024-01-01", 730)
REFERENCE = make_rows("2026-01-05", 28, 5600)
LATER = make_rows("2023-06-01", 4000).mask(lambda rows: rows.amount.abs() < 0.02)


def extract_calendar(rows):
    times = rows.created_at
    return pd.DataFrame(
        {"night": np.cos(times.dt.hour * np.pi / 12), "weekday": times.dt.day_of_week}
    )


def train_pipeline(extract, rows=TRAINING, estimator=None):
    """Train on a target that depends on every column that `extract` returns."""
    derived = extract(rows).astype(float)
    target = rows.amount + ((derived - derived.mean()) / derived.std()).sum(axis=1)
    steps = make_column_transformer(
        (FunctionTransformer(extract), ["created_at"]), ("passthrough", ["amount"])
    )
    estimator = estimator or lgb.LGBMRegressor(n_estimators=15, verbose=-1, n_jobs=1)
    return make_pipeline(steps, estimator).fit(rows, target)


def get_used_names(monitor):
    return monitor.reference_.model.columns.used_names


@pytest.mark.parametrize("part", get_args(TimePartName)[:-1])
def test_time_part_matches_pandas(part):
    times = make_rows("1950-01-01", 31_000, 5000).created_at.dt.tz_localize("UTC")
    times = times.mask(times.index == 0)
    actual = extract_time_part(TimePart("time", part, ZONE), pa.array(times))
    np.testing.assert_array_equal(actual, PANDAS_PARTS[part](times.dt.tz_convert(ZONE)))


@pytest.mark.parametrize("parts", [["month", "day", "year"], ["week", "minute_of_day"]])
def test_each_part_is_a_feature(parts):
    def extract_parts(rows):
        return pd.DataFrame({part: PANDAS_PARTS[part](rows.created_at) for part in parts})

    pipeline = train_pipeline(extract_parts)
    monitor = SWIFTMonitor(pipeline).fit(REFERENCE)
    assert get_used_names(monitor) == [*(f"created_at.{part}" for part in parts), "amount"]
    assert_exact(monitor, pipeline, LATER)


def test_elapsed_time_keeps_the_name_of_the_column():
    def extract_age(rows):
        days = (pd.Timestamp("2027-01-01") - rows.created_at).dt.days
        return pd.DataFrame({"days": days, "hour": rows.created_at.dt.hour})

    pipeline = train_pipeline(extract_age)
    monitor = SWIFTMonitor(pipeline).fit(REFERENCE)
    assert get_used_names(monitor) == ["created_at.hour", "created_at", "amount"]
    for rows in (LATER, LATER.assign(created_at=LATER.created_at.dt.floor("D"))):
        assert_exact(monitor, pipeline, rows)


def test_later_days_pass_and_a_clock_fault_is_named(tmp_path):
    monitor = SWIFTMonitor(train_pipeline(extract_calendar))
    monitor.fit(REFERENCE, periods=REFERENCE.created_at.dt.date)
    monitor = SWIFTMonitor.load(monitor.save(tmp_path / "reference"))
    for day in ("2026-02-02", "2026-02-07", "2026-06-03"):
        rows = make_rows(day, 1, 200)
        assert monitor.test(rows, day=day).status == "ok"
    truncated = rows.assign(created_at=rows.created_at.dt.floor("D"))
    assert monitor.test(truncated, day=day).drifted_features == ["created_at.hour"]
    for stored in (rows.created_at.astype(str), rows.created_at.dt.as_unit("ms").astype(int)):
        assert monitor.score(rows.assign(created_at=stored)) == monitor.score(rows)


@pytest.mark.parametrize(
    ("store", "parse"),
    [
        (lambda times: times.astype(str), pd.to_datetime),
        (lambda times: times.dt.strftime("%Y-%m-%dT%H:%M:%SZ"), pd.to_datetime),
        (
            lambda times: times.dt.strftime("%d/%m/%Y %H:%M"),
            lambda texts: pd.to_datetime(texts, dayfirst=True),
        ),
        (lambda times: times.dt.date, pd.to_datetime),
        (
            lambda times: (times - pd.Timestamp(0)) // pd.Timedelta(milliseconds=1),
            lambda numbers: pd.to_datetime(numbers, unit="ms"),
        ),
        (
            lambda times: times.dt.tz_localize("UTC").dt.tz_convert(ZONE),
            lambda times: times,
        ),
    ],
    ids=["text", "utc text", "day first", "dates", "epoch", "zone"],
)
def test_steps_may_take_any_representation(store, parse):
    def extract_parts(rows):
        times = parse(rows.created_at)
        return times.dt.day_of_week.to_frame()

    training, reference, later = (
        rows.assign(created_at=store(rows.created_at)) for rows in (TRAINING, REFERENCE, LATER)
    )
    pipeline = train_pipeline(extract_parts, training)
    monitor = SWIFTMonitor(pipeline).fit(reference)
    assert get_used_names(monitor) == ["created_at.weekday", "amount"]
    assert_exact(monitor, pipeline, later)


def test_conversion_to_a_local_clock_is_exact_with_timezone():
    def extract_local(rows):
        return extract_calendar(rows.assign(created_at=rows.created_at.dt.tz_convert(ZONE)))

    training, reference, later = (
        rows.assign(created_at=rows.created_at.dt.tz_localize("UTC"))
        for rows in (TRAINING, REFERENCE, LATER)
    )
    pipeline = train_pipeline(extract_local, training)
    with pytest.warns(UserWarning, match="timezone"):
        SWIFTMonitor(pipeline).fit(reference)
    assert_exact(SWIFTMonitor(pipeline, timezone=ZONE).fit(reference), pipeline, later)


@pytest.mark.parametrize("filename", ["rows.csv", "rows.jsonl"])
def test_text_and_epoch_files_get_the_datetime_type(filename, tmp_path):
    pipeline = train_pipeline(extract_calendar)
    joblib.dump(pipeline, tmp_path / "model.joblib")
    REFERENCE.to_csv(tmp_path / "rows.csv", index=False)
    milliseconds = REFERENCE.created_at.dt.as_unit("ms").astype(int)
    REFERENCE.assign(created_at=milliseconds).to_json(
        tmp_path / "rows.jsonl", orient="records", lines=True
    )
    paths = tmp_path / "model.joblib", tmp_path / filename, tmp_path / "reference"
    reference = fit_from_files(*paths, "created_at", allow_pickle=True, frequency="daily")
    assert_exact(SWIFTMonitor.load(reference), pipeline, LATER)


def test_text_with_offsets_requires_timezone():
    training, reference, later = (
        rows.assign(created_at=rows.created_at.dt.tz_localize("UTC").dt.tz_convert(ZONE))
        for rows in (TRAINING, REFERENCE, LATER)
    )
    pipeline = train_pipeline(extract_calendar, training)
    text = reference.astype({"created_at": str})
    with raises_code("timezone_required", mentions=["created_at", "timezone="]):
        SWIFTMonitor(pipeline).fit(text)
    assert_exact(SWIFTMonitor(pipeline, timezone=ZONE).fit(text), pipeline, later)


def test_encoded_dates_and_large_amounts_are_not_timestamps():
    rows = REFERENCE.assign(
        created_at=REFERENCE.created_at.dt.date.astype(str), amount=2e9 + 1e8 * REFERENCE.amount
    )
    steps = make_column_transformer(
        (OneHotEncoder(handle_unknown="ignore"), ["created_at"]), remainder="passthrough"
    )
    pipeline = make_pipeline(steps, lgb.LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1))
    pipeline.fit(rows, rows.amount / 1e8 + 3 * (rows.created_at == "2026-01-10"))
    monitor = SWIFTMonitor(pipeline).fit(rows)
    assert [buckets.time_part for buckets in monitor.bucket_sets_.values()] == [None, None]
    assert_exact(monitor, pipeline, rows)


def test_surrogate_keeps_only_the_parts_that_matter():
    pipeline = train_pipeline(extract_calendar, estimator=Ridge())
    monitor = SWIFTMonitor(pipeline).fit(REFERENCE.astype({"created_at": str}))
    assert get_used_names(monitor) == ["created_at.weekday", "created_at.hour", "amount"]
    later = LATER.dropna()
    assert r2_score(pipeline.predict(later), predict_with_monitor(monitor, later)) > 0.97


def test_low_fidelity_advice_works():
    def extract_parity(rows):
        return (rows.created_at.dt.second % 2 * 1.0).to_frame("is_odd")

    pipeline = train_pipeline(extract_parity)
    with raises_code(
        "low_surrogate_fidelity", mentions=["created_at", "without the steps"]
    ) as caught:
        SWIFTMonitor(pipeline).fit(REFERENCE)
    assert "larger" not in str(caught.value)
    inputs = pd.DataFrame(pipeline[:-1].transform(REFERENCE), columns=["is_odd", "amount"])
    assert_exact(SWIFTMonitor(pipeline[-1]).fit(inputs), pipeline[-1], inputs)


@pytest.mark.parametrize("unit", ["s", "ms", "ns"])
def test_trees_trained_on_epoch_numbers_read_timestamps(unit):
    def convert_to_numbers(rows):
        return rows.assign(created_at=rows.created_at.dt.as_unit(unit).astype(int))

    model = lgb.LGBMRegressor(n_estimators=5, verbose=-1, n_jobs=1)
    model.fit(convert_to_numbers(TRAINING), TRAINING.amount + TRAINING.created_at.dt.month)
    expected = model.predict(convert_to_numbers(TRAINING))
    for reference in (TRAINING, TRAINING.astype({"created_at": str})):
        actual = predict_with_monitor(SWIFTMonitor(model).fit(reference), TRAINING)
        np.testing.assert_allclose(actual[:, 0], expected)
