"""Surrogates, for models without an exact forest and for logged predictions alone."""

import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from catboost import CatBoostClassifier
from scipy.special import expit, logit, softmax
from sklearn import ensemble, linear_model
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import make_column_transformer
from sklearn.decomposition import PCA
from sklearn.feature_extraction import FeatureHasher
from sklearn.impute import KNNImputer, SimpleImputer
from sklearn.metrics import log_loss, r2_score
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder

from swift_airflow import SWIFTMonitor
from tests.models.flight_data import (
    CATBOOST_OPTIONS,
    CATEGORICAL_COLUMNS,
    NUMERIC_COLUMNS,
    build_preprocessor,
    load_flights,
    predict_with_estimator,
    predict_with_monitor,
)
from tests.support import (
    compute_margins,
    fit_from_files,
    get_features_by_name,
    raises_code,
    score_files,
)

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*(surrogate|Maximum iterations)"),
    pytest.mark.usefixtures("small_surrogates"),
]

X, DELAY = load_flights("train")
LATE = (DELAY > 15).astype(int)
REFERENCE, REFERENCE_DELAY = load_flights("reference")
DAY, DAY_DELAY = load_flights("day")


def build_xgboost():
    return xgb.XGBClassifier(n_estimators=15, max_depth=3, n_jobs=1)


def add_delay_per_mile(frame):
    return frame[NUMERIC_COLUMNS].assign(delay_by_mile=frame.dep_delay / frame.distance)


def hash_categories(frame):
    return FeatureHasher(8, input_type="string").transform(frame.to_numpy()).toarray()


def compute_served_scores(rows):
    """Simulate a served model that is not available to the monitor."""
    return expit(rows.dep_delay.fillna(0).clip(-20, 60) / 12 + (rows.origin == "EWR") - 2)


PIPELINE_STEPS = {
    "linear": lambda: [build_preprocessor(), linear_model.LogisticRegression()],
    "a ratio of two columns": lambda: [FunctionTransformer(add_delay_per_mile), build_xgboost()],
    "principal components": lambda: [
        build_preprocessor(sparse_threshold=0),
        PCA(3),
        build_xgboost(),
    ],
    "hashed categories": lambda: [
        make_column_transformer(
            (FunctionTransformer(hash_categories), ["dest"]), ("passthrough", NUMERIC_COLUMNS)
        ),
        xgb.XGBClassifier(n_estimators=30, max_depth=4, n_jobs=1),
    ],
    "calibrated folds": lambda: [
        build_preprocessor(),
        CalibratedClassifierCV(build_xgboost(), cv=2),
    ],
    "soft voting": lambda: [
        build_preprocessor(),
        ensemble.VotingClassifier(
            [("trees", build_xgboost()), ("linear", linear_model.LogisticRegression())],
            voting="soft",
        ),
    ],
}


@pytest.mark.parametrize("name", PIPELINE_STEPS)
@pytest.mark.slow
def test_fidelity_generalizes_and_drift_names_raw_column(name):
    model = make_pipeline(*PIPELINE_STEPS[name]()).fit(X, LATE)
    with pytest.warns(UserWarning, match="surrogate"):
        monitor = SWIFTMonitor(model).fit(REFERENCE)
    expected = logit(predict_with_estimator(model, DAY).astype(float).clip(1e-6, 1 - 1e-6))
    fidelity = monitor.fidelity_
    assert 0.9 < fidelity < 1
    assert r2_score(expected, compute_margins(monitor, DAY)) == pytest.approx(fidelity, abs=0.03)
    assert monitor.test(DAY).status == "ok"
    result = monitor.test(DAY.assign(dep_delay=np.nan))
    assert (result.drifted_features, result.fidelity) == (["dep_delay"], fidelity)


def test_categorical_catboost_from_model_file_and_csv(tmp_path):
    def fill_carrier(rows):
        return rows.assign(carrier=rows.carrier.fillna("NA"))

    model = CatBoostClassifier(40, cat_features=[*CATEGORICAL_COLUMNS, "hour"], **CATBOOST_OPTIONS)
    model.fit(fill_carrier(X), LATE).save_model(tmp_path / "late.cbm")
    fill_carrier(REFERENCE).to_csv(tmp_path / "reference.csv", index=False)
    reference = fit_from_files(tmp_path / "late.cbm", tmp_path / "reference.csv", tmp_path / "fit")
    monitor = SWIFTMonitor.load(reference)
    assert "NA" in monitor.bucket_sets_["carrier"].categories
    expected = model.predict(fill_carrier(DAY), prediction_type="RawFormulaVal")
    assert r2_score(expected, compute_margins(monitor, fill_carrier(DAY))) > 0.97
    fill_carrier(DAY).assign(dep_delay=DAY.dep_delay * 60).to_csv(tmp_path / "day.csv", index=False)
    assert score_files(reference, tmp_path / "day.csv").drifted_features == ["dep_delay"]


@pytest.mark.slow
def test_surrogate_learns_null_handling_absent_from_reference():
    network = MLPRegressor(
        hidden_layer_sizes=[8], max_iter=30, learning_rate_init=0.05, random_state=0
    )
    model = make_pipeline(build_preprocessor(), network).fit(X, DELAY)
    monitor = SWIFTMonitor(model).fit(REFERENCE.dropna())
    all_null = DAY.assign(dep_delay=np.nan)
    assert predict_with_monitor(monitor, all_null).mean() == pytest.approx(
        model.predict(all_null).mean(), abs=3
    )


@pytest.fixture
def constant_reference():
    """Return a monitor and a new period, in which all columns but `amount` are constant."""
    rng = np.random.default_rng(0)
    training = pd.DataFrame(
        {
            "amount": rng.normal(size=2000),
            "discount": rng.integers(2, size=2000),
            "is_member": rng.random(2000) < 0.5,
            "channel": rng.choice(["store", "web"], 2000),
            "unused": rng.normal(size=2000),
        }
    )
    targets = training.amount + training.discount + training.is_member + (training.channel == "web")
    preprocessor = make_column_transformer(
        ("passthrough", ["amount", "discount", "is_member"]), (OneHotEncoder(), ["channel"])
    )
    model = make_pipeline(preprocessor, linear_model.Ridge()).fit(training, targets)
    rows = pd.DataFrame({"amount": rng.normal(size=3000)}).assign(
        discount=0, is_member=False, channel="store", unused=0.0
    )
    days = pd.date_range("2027-01-01", periods=14).repeat(200)
    return SWIFTMonitor(model).fit(rows[:2800], periods=days), rows[2800:]


def test_constant_feature_is_monitored_only_if_model_uses_it(constant_reference):
    monitor, rows = constant_reference

    def evaluate_period(**columns):
        return monitor.test(rows.assign(**columns), day="2027-02-15", history=[])

    is_even = np.arange(len(rows)) % 2 == 0
    faults = {"discount": -999, "is_member": is_even, "channel": np.where(is_even, "web", "store")}
    for name, values in faults.items():
        assert evaluate_period(**{name: values}).drifted_features == [name]
    assert evaluate_period().status == "ok"
    assert evaluate_period(unused=-999.0).status == "ok"


def test_dropped_and_irrelevant_columns_are_not_monitored():
    def extract_numbers_and_month(frame):
        return frame[NUMERIC_COLUMNS].assign(month=pd.to_datetime(frame.time_hour).dt.month)

    columns = [*X, "time_hour"]
    steps = FunctionTransformer(extract_numbers_and_month), SimpleImputer(), linear_model.Ridge()
    model = make_pipeline(*steps).fit(load_flights("train", columns)[0], DELAY)
    with pytest.warns(UserWarning, match=r"\['time_hour'\]"):
        monitor = SWIFTMonitor(model).fit(load_flights("reference", columns)[0])
    assert monitor.reference_.model.columns.used_names == NUMERIC_COLUMNS


def test_subclass_that_changes_predictions_gets_surrogate():
    class ClippedRegressor(xgb.XGBRegressor):
        def predict(self, rows):
            return super().predict(rows).clip(max=30)

    model = ClippedRegressor(n_estimators=10, n_jobs=1).fit(X[NUMERIC_COLUMNS], DELAY)
    monitor = SWIFTMonitor(model).fit(REFERENCE)
    assert not monitor.reference_.model.is_exact
    assert predict_with_monitor(monitor, DAY).max() < 35


def test_knn_imputer_is_detected_without_reference_nulls():
    model = make_pipeline(KNNImputer(), build_xgboost()).fit(X[NUMERIC_COLUMNS][:300], LATE[:300])
    with pytest.warns(UserWarning, match="'dep_delay'"):
        monitor = SWIFTMonitor(model).fit(REFERENCE.dropna())
    assert not monitor.reference_.model.is_exact


def test_model_that_predicts_class_names_is_rejected():
    class LabelPredictor:
        def predict(self, rows):
            return np.where(rows.dep_delay > 15, "late", "on time")

    with raises_code("prediction_failed", mentions=["class names"]):
        SWIFTMonitor(LabelPredictor()).fit(REFERENCE)


@pytest.mark.slow
def test_loss_requires_logged_predictions():
    model = make_pipeline(*PIPELINE_STEPS["linear"]()).fit(X, LATE)
    reference, day = (
        rows.assign(score=model.predict_proba(rows)[:, 1].round(5)) for rows in (REFERENCE, DAY)
    )
    with raises_code("surrogate_needs_predictions", mentions=["prediction_column"]):
        SWIFTMonitor(model).fit(reference, REFERENCE_DELAY > 15).test_loss(day, DAY_DELAY > 15)
    monitor = SWIFTMonitor(model, prediction_column="score").fit(reference, REFERENCE_DELAY > 15)
    loss = monitor.test_loss(day, DAY_DELAY > 15).loss
    assert loss == pytest.approx(log_loss(DAY_DELAY > 15, day.score))


def test_low_fidelity_is_rejected():
    class NoisePredictor:
        def predict(self, rows):
            return np.sin(rows.distance * rows.hour * 1e3)

    with raises_code("low_surrogate_fidelity", mentions=[0.8]):
        SWIFTMonitor(NoisePredictor()).fit(REFERENCE)


def test_logged_predictions_need_no_model():
    monitor = SWIFTMonitor(None, features=list(X), prediction_column="score")
    logged = compute_served_scores(REFERENCE).round(3).mask(REFERENCE.index < 100)
    monitor.fit(REFERENCE.assign(score=logged, id=REFERENCE.index))
    assert monitor.fidelity_ > 0.99
    assert max(monitor.importances_, key=monitor.importances_.get) == "dep_delay"
    assert monitor.test(DAY.assign(score=compute_served_scores(DAY))).status == "ok"
    constant_origin = DAY.assign(origin="EWR")
    result = monitor.test(constant_origin.assign(score=compute_served_scores(constant_origin)))
    assert result.drifted_features == ["origin"]
    assert "EWR" in get_features_by_name(result)["origin"].cause


@pytest.mark.parametrize("names", [["late", "on time"], ["very late", "fine"]])
def test_positive_class_is_inferred_from_labels(names):
    labels = np.where(REFERENCE_DELAY > 15, *names)
    monitor = SWIFTMonitor(None, prediction_column="score")
    monitor.fit(REFERENCE.assign(score=compute_served_scores(REFERENCE)), labels)
    assert monitor.reference_.model.objective.classes == names[::-1]


@pytest.mark.slow
def test_objective_is_inferred_from_logged_predictions():
    probabilities = softmax(
        np.outer(REFERENCE.dep_delay.fillna(0).clip(-20, 40) / 10, [0, 1, -1]), axis=1
    )
    labels = np.array(["on time", "late", "early"])[probabilities.argmax(axis=1)]
    logged = REFERENCE.assign(a=probabilities[:, 0], b=probabilities[:, 1], c=probabilities[:, 2])
    monitor = SWIFTMonitor(None, prediction_column=["a", "b", "c"]).fit(logged, labels)
    assert monitor.reference_.model.class_labels == ["on time", "late", "early"]
    assert np.abs(predict_with_monitor(monitor, logged) - probabilities).mean() < 0.01
    minutes = REFERENCE.assign(score=REFERENCE.distance / 8 + 20)
    monitor = SWIFTMonitor(None, prediction_column="score").fit(minutes)
    assert monitor.reference_.model.objective.loss == "squared_error"


def test_offset_is_subtracted_from_logged_predictions():
    exposure = np.random.default_rng(0).uniform(0.05, 1, len(REFERENCE))
    logged = REFERENCE.assign(
        score=3 * exposure * compute_served_scores(REFERENCE), offset=np.log(exposure)
    )
    monitor = SWIFTMonitor(None, prediction_column="score", offset_column="offset").fit(logged)
    assert monitor.reference_.model.objective.link == "exp"
    assert monitor.fidelity_ > 0.99


@pytest.mark.parametrize(
    ("prediction_column", "features", "row_count", "code", "mention"),
    [
        (None, None, 4000, "model_required", "prediction_column"),
        ("score", None, 50, "too_few_rows", 100),
        ("flat", None, 4000, "constant_predictions", ""),
        ("score", ["hour"], 4000, "low_surrogate_fidelity", "features"),
        ("score", ["hour", "score"], 4000, "column_role_conflict", "'score'"),
        ("score", ["hour", "delay"], 4000, "column_not_found", "'delay'"),
        ("origin", None, 4000, "invalid_cell", "'origin'"),
        ("score", ["hour", "tags"], 4000, "unsupported_column_type", "'tags'"),
        ("scores", None, 4000, "column_not_found", "'scores'"),
    ],
)
def test_unusable_logged_predictions_are_rejected(
    prediction_column, features, row_count, code, mention
):
    logged = REFERENCE.assign(score=compute_served_scores(REFERENCE), flat=0.5)[:row_count]
    if features:
        logged["tags"] = [["a", "b"]] * row_count
    with raises_code(code, mentions=[mention]):
        SWIFTMonitor(None, prediction_column=prediction_column, features=features).fit(logged)


def test_logged_predictions_are_compared_with_served_model():
    model = make_pipeline(*PIPELINE_STEPS["linear"]()).fit(X, LATE)
    monitor = SWIFTMonitor(model, prediction_column="score")
    with raises_code("logged_prediction_mismatch"):
        monitor.fit(REFERENCE.assign(score=compute_served_scores(REFERENCE)))


def test_categories_setting_is_rejected_without_pipeline_steps():
    model = linear_model.Ridge().fit(X[["hour"]], DELAY)
    with raises_code("categories_not_applicable"):
        SWIFTMonitor(model, categories={"hour": [5, 6]}).fit(REFERENCE)
