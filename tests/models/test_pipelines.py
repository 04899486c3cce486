"""Pipelines of column-wise steps are read exactly, on the raw columns."""

import category_encoders
import joblib
import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import skops.io
import xgboost as xgb
from catboost import CatBoostClassifier
from sklearn import ensemble, preprocessing
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.compose import ColumnTransformer, make_column_transformer
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.pipeline import make_pipeline

from swift_airflow import SWIFTMonitor
from tests.models.flight_data import (
    CATBOOST_OPTIONS,
    CATEGORICAL_COLUMNS,
    NUMERIC_COLUMNS,
    assert_exact,
    build_preprocessor,
    inject_edge_cases,
    load_flights,
)
from tests.support import fit_from_files, get_features_by_name, raises_code, run_cli

pytestmark = pytest.mark.filterwarnings("ignore:X does not have valid feature names")

X, DELAY = load_flights("train")
LATE = (DELAY > 15).astype(int)
REFERENCE = load_flights("reference")[0]
DAY = load_flights("day")[0]
HUBS = {"ATL": 3, "ORD": 2, "absent hub": 3}


def build_xgboost(**options):
    return xgb.XGBClassifier(n_estimators=20, max_depth=4, n_jobs=1, **options)


def build_lightgbm(**options):
    return lgb.LGBMClassifier(n_estimators=20, verbose=-1, n_jobs=1, **options)


def build_forest():
    return ensemble.RandomForestClassifier(5, max_depth=7, random_state=0)


def map_hub_size(frame):
    return frame.dest.map(HUBS).fillna(0).to_frame()


def build_ordinal_encoder():
    return preprocessing.OrdinalEncoder(handle_unknown="use_encoded_value", unknown_value=-1)


PIPELINES = {
    "sparse one-hot, whose zeros are missing to XGBoost": lambda: [
        make_column_transformer(
            (preprocessing.OneHotEncoder(handle_unknown="ignore"), CATEGORICAL_COLUMNS),
            remainder="passthrough",
        ),
        build_xgboost(),
    ],
    "imputers, scaler and one-hot": lambda: [build_preprocessor(), build_lightgbm()],
    "rare categories, then a selector": lambda: [
        build_preprocessor(
            preprocessing.OneHotEncoder(handle_unknown="infrequent_if_exist", min_frequency=40)
        ),
        SelectKBest(k=20),
        build_forest(),
    ],
    "target encoder": lambda: [
        build_preprocessor(preprocessing.TargetEncoder()),
        CatBoostClassifier(20, **CATBOOST_OPTIONS),
    ],
    "ordinal codes as native categories": lambda: [
        build_preprocessor(build_ordinal_encoder()).set_output(transform="pandas"),
        ensemble.HistGradientBoostingClassifier(max_iter=10, categorical_features=[3, 4]),
    ],
    "third-party encoders": lambda: [
        category_encoders.BinaryEncoder(cols=["dest"]),
        category_encoders.WOEEncoder(cols=["carrier", "origin"]),
        build_xgboost(),
    ],
    "bins, a logarithm, an indicator, and numeric categories": lambda: [
        make_column_transformer(
            (SimpleImputer(add_indicator=True), ["dep_delay"]),
            (
                preprocessing.FunctionTransformer(lambda x: np.log(x + 2.5)),
                ["dep_delay", "distance"],
            ),
            (make_pipeline(SimpleImputer(), preprocessing.KBinsDiscretizer(4)), ["distance"]),
            (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["hour"]),
            sparse_threshold=0,
        ),
        build_xgboost(),
    ],
    "quantiles, powers, a decreasing function and a dictionary": lambda: [
        make_column_transformer(
            (preprocessing.QuantileTransformer(n_quantiles=50), ["hour"]),
            (preprocessing.PowerTransformer(), ["dep_delay"]),
            (preprocessing.FunctionTransformer(np.reciprocal), ["distance"]),
            (preprocessing.FunctionTransformer(map_hub_size), ["dest"]),
        ),
        build_lightgbm(),
    ],
}


@pytest.fixture(scope="module")
def fitted_pair():
    pipeline = make_pipeline(build_preprocessor(), build_xgboost()).fit(X, LATE)
    return pipeline, SWIFTMonitor(pipeline).fit(REFERENCE)


@pytest.mark.parametrize("name", PIPELINES)
def test_pipeline_is_exact_and_drift_names_raw_column(name):
    pipeline = make_pipeline(*PIPELINES[name]()).fit(X.astype({"distance": float}), LATE)
    # Only the function `map_hub_size` holds HUBS.
    categories = {"dest": list(HUBS)} if "dictionary" in name else {}
    monitor = SWIFTMonitor(pipeline, categories=categories)
    monitor.fit(REFERENCE.astype({"distance": float}))
    assert list(monitor.feature_names_in_) == list(X)
    assert_exact(monitor, pipeline, inject_edge_cases(DAY))
    assert_exact(monitor, pipeline, X.assign(dest="absent hub", distance=500.0))
    assert monitor.test(DAY).status == "ok"
    assert monitor.test(DAY.assign(dep_delay=DAY.dep_delay + 40)).drifted_features == ["dep_delay"]


@pytest.mark.parametrize("name", ["dep_delay", "carrier"])
def test_imputer_does_not_hide_null_column(fitted_pair, name):
    result = fitted_pair[1].test(DAY.assign(**{name: np.nan}))
    assert result.drifted_features == [name]
    assert "null" in get_features_by_name(result)[name].cause


def test_training_only_category_is_known_and_new_one_is_unseen(fitted_pair):
    pipeline, _ = fitted_pair
    monitor = SWIFTMonitor(pipeline).fit(REFERENCE[REFERENCE.origin != "JFK"])
    assert monitor.bucket_sets_["origin"].categories == ["EWR", "JFK", "LGA"]
    assert_exact(monitor, pipeline, DAY)
    assert get_features_by_name(monitor.test(DAY.assign(origin="ATL")))["origin"].unseen_share == 1


def test_reordered_categoricals_with_overlapping_values():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "home": pd.Categorical(rng.choice(["b", "c", "d"], 2000)),
            "away": pd.Categorical(rng.choice(["a", "b", "c", "d"], 2000)),
        }
    )
    wins = (frame.home == "b") ^ (frame.away == "c")
    reorder = ColumnTransformer([("reordered", "passthrough", ["away", "home"])])
    pipeline = make_pipeline(reorder.set_output(transform="pandas"), build_lightgbm()).fit(
        frame, wins
    )
    for reference in (frame, frame.astype(object)):
        assert_exact(SWIFTMonitor(pipeline).fit(reference), pipeline, frame)


def test_steps_that_reject_unseen_values():
    columns = ["origin", "hour", "distance"]
    transformer = make_column_transformer(
        (preprocessing.OneHotEncoder(drop="first"), ["origin", "hour"]),
        (preprocessing.PowerTransformer("box-cox"), ["distance"]),
    )
    pipeline = make_pipeline(transformer, build_forest()).fit(
        REFERENCE[columns], REFERENCE.dep_delay > 5
    )
    monitor = SWIFTMonitor(pipeline).fit(REFERENCE)
    assert_exact(monitor, pipeline, REFERENCE[columns].assign(distance=REFERENCE.distance / 1.7))
    result = monitor.test(DAY.assign(hour=DAY.hour * 100))
    assert get_features_by_name(result)["hour"].unseen_share == 1


def test_narrow_dtypes_booleans_and_none_are_preserved():
    def downcast(rows):
        rows = rows.astype({"dep_delay": "float32", "distance": "float32", "hour": "int8"})
        return rows.assign(
            carrier=rows.carrier.where(rows.carrier.notna(), None), am=rows.hour < 12
        )

    transformer = make_column_transformer(
        (preprocessing.StandardScaler(), NUMERIC_COLUMNS),
        (preprocessing.TargetEncoder(), ["carrier", "am"]),
    )
    pipeline = make_pipeline(transformer, build_xgboost()).fit(
        downcast(X), X.carrier.isna() | (LATE == 1)
    )
    assert_exact(SWIFTMonitor(pipeline).fit(downcast(REFERENCE)), pipeline, downcast(DAY))


def test_high_cardinality_columns_with_unseen_values():
    train, reference, day = (
        load_flights(split, ["dep_delay", "tailnum", "flight"])[0]
        for split in ("train", "reference", "day")
    )
    transformer = make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["tailnum"]),
        (preprocessing.TargetEncoder(), ["flight"]),
        remainder="passthrough",
    )
    pipeline = make_pipeline(transformer, build_xgboost()).fit(train, LATE)
    assert_exact(SWIFTMonitor(pipeline).fit(reference), pipeline, inject_edge_cases(day))


def test_imputer_sentinel_is_exact():
    frame = X[NUMERIC_COLUMNS].fillna(-999)
    pipeline = make_pipeline(SimpleImputer(missing_values=-999), build_xgboost()).fit(frame, LATE)
    assert_exact(SWIFTMonitor(pipeline).fit(frame[frame.dep_delay != -999]), pipeline, frame)
    with_missing = SWIFTMonitor(pipeline, missing=-999).fit(frame)
    assert_exact(with_missing, pipeline, frame)
    assert (
        "null"
        in get_features_by_name(with_missing.test(frame.assign(dep_delay=-999)))["dep_delay"].cause
    )


class DummyEncoder(TransformerMixin, BaseEstimator):
    def fit(self, rows, labels=None):
        self.columns_ = pd.get_dummies(rows).columns
        return self

    def transform(self, rows):
        dummies = pd.get_dummies(rows, columns=CATEGORICAL_COLUMNS)
        return dummies.reindex(columns=self.columns_, fill_value=0).astype(float)


def test_custom_step_without_feature_names():
    pipeline = make_pipeline(DummyEncoder(), build_xgboost()).fit(X, LATE)
    assert_exact(SWIFTMonitor(pipeline).fit(REFERENCE[:200]), pipeline, inject_edge_cases(DAY))


def build_lookup_pipeline(name, table):
    """Build a pipeline whose lookup table is held only by a function."""
    lookup = preprocessing.FunctionTransformer(
        lambda rows: rows[name].map(table).fillna(0).to_frame()
    )
    return make_pipeline(make_column_transformer((lookup, [name])), build_xgboost())


def test_function_lookup_uses_reference_categories_with_note():
    pipeline = build_lookup_pipeline("dest", HUBS).fit(X, X.dest.isin(HUBS))
    with pytest.warns(UserWarning, match="categories={'dest'"):
        assert_exact(SWIFTMonitor(pipeline).fit(REFERENCE), pipeline, DAY)
    monitor = SWIFTMonitor(pipeline, categories={"dest": list(HUBS)}).fit(REFERENCE)
    assert monitor.reference_.notes == []
    assert_exact(monitor, pipeline, DAY.assign(dest="absent hub"))
    with raises_code("unknown_feature", mentions=["hub"]):
        SWIFTMonitor(pipeline, categories={"hub": list(HUBS)}).fit(REFERENCE)


@pytest.mark.parametrize(("code", "categories"), [(30, {}), (-999, {}), (777, {"hour": [777]})])
def test_function_lookup_of_number_absent_from_reference(code, categories):
    pipeline = build_lookup_pipeline("hour", {8: 1, code: 1}).fit(X, X.hour == 8)
    monitor = SWIFTMonitor(pipeline, categories=categories).fit(REFERENCE)
    assert_exact(monitor, pipeline, DAY.assign(hour=np.resize([8, 9, code, code + 1], len(DAY))))


def test_passthrough_category_absent_from_reference_is_known():
    rows = X[["origin"]].astype("category")
    passthrough = ColumnTransformer([("origin", "passthrough", ["origin"])])
    pipeline = make_pipeline(passthrough.set_output(transform="pandas"), build_lightgbm())
    pipeline.fit(rows, rows.origin == "JFK")
    monitor = SWIFTMonitor(pipeline).fit(X.loc[X.origin != "JFK", ["origin"]])
    assert monitor.reference_.notes == []
    assert_exact(monitor, pipeline, rows)


def test_cyclic_step_is_exact_within_noted_range():
    def compute_sine(hours):
        return np.sin(hours * np.pi / 12)

    transformer = make_column_transformer(
        (preprocessing.FunctionTransformer(compute_sine), ["hour"])
    )
    pipeline = make_pipeline(transformer, build_forest()).fit(X, LATE)
    with pytest.warns(UserWarning, match="'hour' from -13 to 41"):
        monitor = SWIFTMonitor(pipeline).fit(REFERENCE)
    assert_exact(monitor, pipeline, DAY.assign(hour=np.linspace(-12, 40, len(DAY))))


def test_pipeline_trained_on_array():
    rows = X[NUMERIC_COLUMNS].to_numpy()
    first_two = preprocessing.FunctionTransformer(lambda array: array[:, :2])
    pipeline = make_pipeline(first_two, SimpleImputer(), build_forest()).fit(rows, LATE)
    assert_exact(SWIFTMonitor(pipeline).fit(rows), pipeline, DAY[NUMERIC_COLUMNS].to_numpy())


@pytest.mark.slow
def test_only_used_columns_are_required():
    wide = load_flights("train", [*X, "tailnum", "time_hour"])[0]
    wide = wide.assign(time_hour=pd.to_datetime(wide.time_hour), tags=[["a", "b"]] * len(wide))
    pipeline = make_pipeline(build_preprocessor(), build_xgboost()).fit(wide, LATE)
    for reference in (wide, REFERENCE):
        monitor = SWIFTMonitor(pipeline).fit(reference)
        assert monitor.reference_.model.columns.used_names == list(X)
    with raises_code("column_not_found", mentions=["dest"]):
        SWIFTMonitor(pipeline).fit(REFERENCE.drop(columns="dest"))


def test_reference_without_known_categories_is_rejected(fitted_pair):
    with raises_code("no_known_categories", mentions=["origin"]):
        SWIFTMonitor(fitted_pair[0]).fit(REFERENCE.assign(origin=REFERENCE.origin.str.lower()))


def test_prediction_error_is_redacted(fitted_pair):
    with raises_code("prediction_failed") as caught:
        SWIFTMonitor(fitted_pair[0]).fit(REFERENCE.assign(distance="Ada Example"))
    assert "Ada" not in str(caught.value)


@pytest.mark.slow
def test_text_files_get_training_types(tmp_path):
    def add_typed_columns(rows):
        zone = (rows.distance // 400).astype(int).map("{:02}".format).astype(object)
        return rows.assign(zone=zone, am=rows.hour < 12, distance=rows.distance * 1.609)

    transformer = make_column_transformer(
        (preprocessing.OneHotEncoder(handle_unknown="ignore"), ["zone", "hour", "am", "carrier"]),
        (preprocessing.StandardScaler(), ["dep_delay", "distance"]),
    )
    pipeline = make_pipeline(transformer, build_xgboost()).fit(add_typed_columns(X), LATE)
    joblib.dump(pipeline, tmp_path / "model.joblib")
    add_typed_columns(REFERENCE).to_csv(
        tmp_path / "a.csv", index=False, sep=";", decimal=",", na_rep="NA"
    )
    add_typed_columns(REFERENCE).to_json(tmp_path / "b.jsonl", orient="records", lines=True)
    grouped = add_typed_columns(REFERENCE).assign(
        distance=lambda rows: rows.distance.map("{:,.2f}".format)
    )
    grouped.to_csv(tmp_path / "c.csv", index=False)
    for name in ("a.csv", "b.jsonl", "c.csv"):
        arguments = tmp_path / "model.joblib", tmp_path / name, tmp_path / f"from {name}"
        monitor = SWIFTMonitor.load(fit_from_files(*arguments, allow_pickle=True))
        assert_exact(monitor, pipeline, add_typed_columns(DAY))


@pytest.mark.integration
def test_skops_pipeline_is_scored_from_command_line(fitted_pair, tmp_path):
    skops.io.dump(fitted_pair[0], tmp_path / "late.skops")
    REFERENCE.to_parquet(tmp_path / "reference.parquet")
    DAY.assign(dep_delay=np.nan).to_csv(tmp_path / "day.csv", index=False)
    reference = fit_from_files(
        tmp_path / "late.skops", tmp_path / "reference.parquet", tmp_path / "fit"
    )
    result = run_cli("score", "--reference", reference, "--data", tmp_path / "day.csv", "--json")
    assert result.json["drifted_features"] == ["dep_delay"]
