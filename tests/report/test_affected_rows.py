"""The affected rows of injected faults, compared with the injection and with DuckDB."""

import html
from dataclasses import replace

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from swift_airflow import SWIFTMonitor
from swift_airflow.core.diagnosis.selection import Condition
from swift_airflow.core.rows import SourceColumn
from swift_airflow.core.trees.buckets import BucketSet, TimePart
from swift_airflow.parsing.features import encode_feature
from swift_airflow.report.drift.sql import PredicateWriter
from swift_airflow.report.formatting import sanitize_name
from swift_airflow.report.profiles import format_bucket_label
from tests.report.conftest import make_orders
from tests.support import get_features_by_name, make_customers, raises_code, train_classifier

DAY, _ = make_orders(1000, 1)
CHANNEL = DAY.channel.astype(str)
FIFTH = DAY.index % 5 == 0
SPECIAL_TEXT = ["o'x", 'q"; DROP TABLE t; --', "back\\", "new\nline", "%_", "é漢\u202e", "NA", " "]


def select_in_duckdb(table, predicate):
    """Return the mask of a predicate, which must combine with AND as it is."""
    if isinstance(table, pd.DataFrame):
        table = pa.Table.from_pandas(table, preserve_index=False)
    connection = duckdb.connect()
    connection.register("t", table.append_column("row_index", pa.array(range(len(table)))))
    assert not connection.sql(f"SELECT 1 FROM t WHERE FALSE AND {predicate}").fetchall()
    indices = connection.sql(f"SELECT row_index FROM t WHERE {predicate}").fetchnumpy()
    return np.isin(np.arange(len(table)), indices["row_index"])


def compute_f1(selected, expected):
    return 2 * (selected & expected).sum() / (selected.sum() + expected.sum())


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"age": DAY.age.mask(FIFTH)}, FIFTH),
        ({"age": DAY.age.mask(FIFTH, -999)}, FIFTH),
        ({"age": DAY.age.mask(FIFTH, np.inf)}, FIFTH),
        ({"age": DAY.age.mask(DAY.index % 2 == 0, 48.37)}, DAY.index % 2 == 0),
        ({"price": DAY.price.mask(FIFTH, DAY.price / 1000)}, FIFTH),
        ({"price": DAY.price.mask(FIFTH, DAY.price * 100).astype(str)}, FIFTH),
        ({"change": DAY.change.mask(FIFTH, DAY.change * 1e4)}, FIFTH),
        ({"price": DAY.price.mask(FIFTH, DAY.price + 90)}, FIFTH),
        ({"price": DAY.price * 1.609}, DAY.index >= 0),
        ({"age": DAY.age.mask(DAY.index == 7, 1e9)}, DAY.index == 7),
        ({"age": DAY.age.mask(DAY.index % 300 == 0, -3e4)}, DAY.index % 300 == 0),
        ({"age": DAY.age.clip(upper=55.5)}, DAY.age > 55.5),
        ({"channel": CHANNEL.mask(FIFTH, "kiosk")}, FIFTH),
        ({"channel": CHANNEL.mask(FIFTH, DAY.index.astype(str))}, FIFTH),
        ({"channel": CHANNEL.mask(FIFTH, "N/A")}, FIFTH),
        ({"age": DAY.age.mask(DAY.region == "west", DAY.age + 30)}, DAY.region == "west"),
        ({"age": DAY.age.mask(FIFTH), "change": DAY.change.mask(FIFTH)}, FIFTH),
        (
            {"age": DAY.age.mask(FIFTH), "change": DAY.change.mask(DAY.index < 300)},
            FIFTH | (DAY.index < 300),
        ),
    ],
)
def test_rows_match_injection_and_predicate(shop, changes, expected):
    rows = DAY.assign(**changes)
    result = shop.evaluate(rows)
    selected = shop.monitor.find_affected_rows(rows, result)
    assert compute_f1(selected, np.asarray(expected)) > 0.98
    assert np.array_equal(select_in_duckdb(rows, result.affected_rows_sql), selected)
    assert result.affected_fraction == pytest.approx(selected.mean(), abs=0.005)
    assert result.alert()["affected_rows_sql"] == result.affected_rows_sql


def test_passing_result_affects_no_rows(shop):
    result = shop.evaluate(DAY)
    assert (result.affected_fraction, result.affected_rows_sql) == (None, None)
    assert shop.monitor.find_affected_rows(DAY, result).tolist() == [False] * len(DAY)


def test_result_of_another_kind_or_model_is_rejected(shop, fitted):
    with raises_code("invalid_argument", mentions=["str"]):
        shop.monitor.find_affected_rows(DAY, "result")
    result = shop.evaluate(DAY.assign(price=np.nan))
    with raises_code("reference_mismatch", mentions=["price"]):
        SWIFTMonitor.load(fitted.reference_path).find_affected_rows(DAY, result)


def test_category_is_selected_after_a_refit_learned_it(shop):
    rows = DAY.assign(channel=CHANNEL.mask(FIFTH, "kiosk"))
    X = rows.drop(columns="region").astype({"channel": "category"})
    model = train_classifier(X, FIFTH, n_estimators=2)
    refitted = SWIFTMonitor(model, n_synthetic=2).fit(X)
    assert np.array_equal(refitted.find_affected_rows(rows, shop.evaluate(rows)), FIFTH)

    numeric = X.assign(channel=X.channel.cat.codes)
    refitted = SWIFTMonitor(train_classifier(numeric, FIFTH), n_synthetic=2).fit(numeric)
    with raises_code("reference_mismatch", mentions=["channel"]):
        refitted.find_affected_rows(numeric, shop.evaluate(rows))


def test_wrong_join_is_ranked_in_any_row_order(shop):
    is_wrong = DAY.index % 2 == 0
    rows = DAY.assign(price=DAY.price.mask(is_wrong, DAY.price.to_numpy()[::-1]))
    result = shop.evaluate(rows)
    assert result.affected_rows_sql is None
    assert result.affected_fraction == pytest.approx(0.5, abs=0.1)
    selected = shop.monitor.find_affected_rows(rows, result)
    assert compute_f1(selected, is_wrong) > 0.72  # Chance gives 0.5.
    assert np.array_equal(shop.monitor.find_affected_rows(rows[::-1], result), selected[::-1])


@pytest.mark.parametrize("is_wrong", [DAY.index >= 550, (DAY.region == "west").to_numpy()])
def test_wrong_join_in_a_run_or_a_segment_selects_all_of_it(shop, is_wrong):
    rows = DAY.assign(price=DAY.price.mask(is_wrong, DAY.price.to_numpy()[::-1]))
    result = shop.evaluate(rows)
    assert result.affected_locations
    assert compute_f1(shop.monitor.find_affected_rows(rows, result), is_wrong) > 0.95


def test_repeated_rows_are_the_later_copies(shop):
    rows = pd.concat([DAY[:700], DAY[:300]])
    result = shop.evaluate(rows)
    assert (result.reason_code, result.affected_rows_sql) == ("repeated_rows", None)
    assert np.array_equal(shop.monitor.find_affected_rows(rows, result), np.arange(1000) >= 700)


def test_invalid_and_mismatched_logged_predictions_are_selected(shop):
    X, _ = make_orders(15_000, 5)
    monitor = SWIFTMonitor(shop.model, prediction_column="p")
    monitor.fit(X.assign(p=shop.predict(X)), periods=X.index // 1000)
    served = pd.Series(shop.predict(DAY), dtype=float)
    for value in (np.nan, 1e9, 0.123):
        rows = DAY.assign(p=served.mask(FIFTH, value))
        result = monitor.test(rows)
        assert np.array_equal(monitor.find_affected_rows(rows, result), FIFTH)
        if value != 0.123:
            assert np.array_equal(select_in_duckdb(rows, result.affected_rows_sql), FIFTH)

    rows = DAY.assign(p=served, age=DAY.age.mask(FIFTH))
    assert np.array_equal(select_in_duckdb(rows, monitor.test(rows).affected_rows_sql), FIFTH)
    rows = rows.assign(p=served.mask(DAY.index < 500, 0.123))
    selected = monitor.find_affected_rows(rows, monitor.test(rows))
    assert np.array_equal(selected, FIFTH | (DAY.index < 500))


def test_swapped_columns_are_not_a_default_or_a_unit(shop):
    result = shop.evaluate(DAY.assign(age=DAY.tax, tax=DAY.age))
    features = get_features_by_name(result)
    assert [features[name].cause_code for name in ("age", "tax")] == ["swapped_columns"] * 2
    assert result.affected_rows_sql == "TRUE"


@pytest.mark.parametrize(
    ("is_affected", "location"),
    [
        (CHANNEL == "web", "channel = web ("),
        ((DAY.index >= 200) & (DAY.index < 400), "rows 201 to 400 ("),
    ],
)
def test_concentration_is_named(shop, is_affected, location):
    result = shop.evaluate(DAY.assign(age=DAY.age.mask(is_affected)))
    assert [text[: len(location)] for text in result.affected_locations] == [location]
    assert location in result.alert()["answers"]["Where"]
    assert not shop.evaluate(DAY.assign(age=DAY.age.mask(FIFTH))).affected_locations


def test_missing_rows_are_not_described_as_changed_rows():
    def make_rows(row_count, seed):
        X, y = make_orders(row_count, seed)
        hour = np.arange(row_count) % 24
        X = X.assign(hour=hour, age=X.age + 40 * (X.region == "west"))
        return X, np.where(hour > 17, 1, y)

    X, y = make_rows(12_000, 2)
    model = train_classifier(X.drop(columns="region"), y)
    monitor = SWIFTMonitor(model, segment_by="region").fit(X, periods=X.index // 1000)
    rows, _ = make_rows(1400, 3)
    for partial, name in ((rows[rows.region != "west"], "age"), (rows[rows.hour < 7], "hour")):
        result = monitor.test(partial, day="2027-01-04", history=[])
        assert get_features_by_name(result)[name].cause_code == "missing_rows"
        assert (result.impact, result.affected_fraction) == (None, None)
        assert "not in one segment" not in result.summary()
        assert ("no rows where region = west" in result.summary()) == (name == "age")


def test_predicate_has_the_source_name_of_a_renamed_column(fitted):
    rows = make_customers(1000, 1)[0].rename(columns={"income": " Income"})
    rows.loc[FIFTH, " Income"] = np.nan
    result = SWIFTMonitor.load(fitted.reference_path).test(rows)
    assert result.drifted_features == ["income"]
    assert np.array_equal(select_in_duckdb(rows, result.affected_rows_sql), FIFTH)


@pytest.mark.parametrize("text", SPECIAL_TEXT[1:4])
def test_segment_with_special_characters_is_selected(shop, text):
    def add_segment(X):
        return X.assign(**{text: np.where(X.region == "west", text, X.region)})

    X = add_segment(make_orders(3000, 4)[0])
    monitor = SWIFTMonitor(shop.model, segment_by=[text], n_synthetic=2).fit(X)
    rows = add_segment(DAY.assign(age=DAY.age.mask(DAY.region == "west")))
    assert np.array_equal(
        select_in_duckdb(rows, monitor.test(rows).affected_rows_sql), DAY.region == "west"
    )


def assert_condition_matches_duckdb(buckets, column, condition):
    encoded, _ = encode_feature(buckets, column)
    has_nulls = np.isnan(encoded).any()
    is_text = buckets.categories is not None and np.isnan(encoded).sum() > column.null_count
    sources = {buckets.name: SourceColumn((buckets.name,), bool(is_text))}
    complete = frozenset([] if has_nulls else [buckets.name])
    predicate = PredicateWriter({buckets.name: buckets}, sources, complete).format_conditions(
        [condition]
    )
    selected = select_in_duckdb(pa.table({buckets.name: column}), predicate)
    assert np.array_equal(selected, condition.match_values(encoded, buckets.categories)), predicate


@pytest.mark.parametrize("seed", range(2))
def test_random_numeric_conditions_match_duckdb(seed):
    rng = np.random.default_rng(seed)
    numbers = [0.0, 0.1, 0.7, -0.7, 1.0, 16_777_217.0, 1e-9, 123456.789012345, -999.0, 1e30]
    for name in SPECIAL_TEXT:
        values = [*numbers, *rng.choice([np.nan, np.inf, -np.inf, None], rng.integers(4))]
        column = pa.array(values, [pa.float32(), pa.float64()][rng.integers(2)])
        buckets = BucketSet(
            name, np.zeros(1), None, (-999.0, -999.0) if rng.random() < 0.3 else None
        )
        lower, upper = sorted(rng.choice([*numbers, *column.to_pylist()[:10]], 2).tolist())
        bounds = [(lower, upper), (lower, None), (None, upper), (upper, upper)][rng.integers(4)]
        is_negated = bool(rng.integers(2))
        for condition in (
            Condition(name, "range", *bounds, is_negated=is_negated),
            Condition(name, "range"),
            Condition(name, "null"),
        ):
            assert_condition_matches_duckdb(buckets, column, condition)


@pytest.mark.parametrize(
    ("known", "values"),
    [
        (SPECIAL_TEXT[:4], [*SPECIAL_TEXT, None, "null"]),
        (SPECIAL_TEXT[3:], [*SPECIAL_TEXT, None, "na"]),
        ([1, 2], [1, 2, 3, None]),
        ([1, 2], [1.0, 2.0, 2.5, np.nan]),
        ([1, 2], ["1", "2", "x", ""]),
        (["1", "a"], [1, 2, None]),
        ([True], [True, False, None]),
    ],
)
def test_category_conditions_match_duckdb(known, values):
    name = SPECIAL_TEXT[1]
    buckets = BucketSet(name, np.empty(0), known)
    column = pa.array(values)
    _, unseen = encode_feature(buckets, column)
    for condition in (
        Condition(name, "null"),
        Condition(name, "unseen"),
        Condition(name, "unseen", values=list(unseen)),
        Condition(name, "categories", values=known[:1]),
    ):
        assert_condition_matches_duckdb(buckets, column, condition)


def test_text_that_sql_cannot_cast_is_not_null():
    buckets = BucketSet("x", np.zeros(1))
    table = pa.table({"x": ["1,5", "yes", "NA", None, "40,25"]})
    writer = PredicateWriter({"x": buckets}, {"x": SourceColumn(("x",), True, True)}, frozenset())
    for condition, expected in [
        (Condition("x", "null"), [2, 3]),
        (Condition("x", "range"), [0, 1, 4]),
        (Condition("x", "range", 40.1), [4]),
    ]:
        selected = select_in_duckdb(table, writer.format_conditions([condition]))
        assert np.flatnonzero(selected).tolist() == expected


def test_null_timestamps_have_a_predicate():
    buckets = BucketSet("time.hour", np.zeros(1), time_part=TimePart("time", "hour"))
    writer = PredicateWriter({buckets.name: buckets}, {}, frozenset())
    predicate = writer.format_conditions([Condition(buckets.name, "null")])
    for values in ([pd.Timestamp("2027-01-02"), None], ["2027-01-02", ""]):
        assert select_in_duckdb(pa.table({"time": values}), predicate).tolist() == [False, True]
    assert writer.format_conditions([Condition(buckets.name, "range", 0.0, 0.0)]) is None


def test_report_shows_the_predicate_as_text(shop):
    result = shop.evaluate(DAY.assign(channel=CHANNEL.mask(FIFTH, "<script>")))
    page = result.to_html()
    assert "<script>" not in page
    assert f"WHERE {result.affected_rows_sql}" in html.unescape(page)


def test_feature_that_fails_in_a_segment_is_not_listed_as_harmless(shop):
    result = shop.evaluate(DAY.assign(age=DAY.age.mask(DAY.region == "west")))
    result = replace(result, drifted_features=[], moved_features=["age"])
    assert "fails nothing" not in result.summary() + result.to_html().partition("</header>")[0]


def test_long_names_stay_distinct_and_years_have_no_separator():
    names = [f"{'a' * 130}{digit}{'a' * 130}" for digit in "12"]
    assert len({sanitize_name(name) for name in names}) == 2
    assert format_bucket_label(BucketSet("year", np.array([1992.0])), 0) == "under 1992"


def test_partial_fault_of_a_calendar_feature_selects_only_its_rows():
    def make_rows(days):
        X, y = make_orders(300 * len(days), len(days))
        return X.assign(weekday=np.repeat(days.day_of_week, 300)).drop(columns="region"), y

    days = pd.date_range("2026-12-01", periods=21)
    X, y = make_rows(days)
    model = train_classifier(X, y | (X.weekday > 4), n_estimators=10)
    monitor = SWIFTMonitor(model).fit(X, periods=np.repeat(days, 300))
    rows, _ = make_rows(pd.DatetimeIndex(["2026-12-22"]))
    rows.loc[FIFTH[:300], "weekday"] = 60
    result = monitor.test(rows, day="2026-12-22")
    assert get_features_by_name(result)["weekday"].cause_code == "calendar_mismatch"
    assert np.array_equal(monitor.find_affected_rows(rows, result), FIFTH[:300])
