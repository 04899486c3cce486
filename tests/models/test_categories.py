"""Categorical features, in each library."""

import lightgbm as lgb
import numpy as np
import pandas as pd
import pytest
import xgboost as xgb
from sklearn import ensemble, tree

from swift_airflow import SWIFTMonitor
from swift_airflow.exceptions import ModelError
from swift_airflow.models.readers.registry import read_model
from tests.support import compute_margins, get_features_by_name, make_normal_frame, raises_code

NAMES = [f"ç{index:02d}" for index in range(40)]


def make_categorical_data(row_count, seed=0):
    rng = np.random.default_rng(seed)
    codes = rng.integers(0, 40, row_count)
    frame = make_normal_frame(row_count, 1, seed)
    frame["kind"] = pd.Categorical.from_codes(codes, NAMES)
    frame.loc[rng.random(row_count) < 0.05, "kind"] = np.nan
    frame["shop"] = pd.Categorical(rng.choice([5, 70, 11], row_count), [5, 11, 70])
    return frame, frame.x0 + codes % 3 + (frame.shop == 70)


MODEL_FACTORIES = {
    "xgboost": lambda: xgb.XGBRegressor(n_estimators=10, enable_categorical=True),
    "lightgbm": lambda: lgb.LGBMRegressor(n_estimators=10, verbose=-1, min_data_per_group=5),
    "histogram": lambda: ensemble.HistGradientBoostingRegressor(
        max_iter=10, categorical_features="from_dtype"
    ),
}


@pytest.fixture(scope="module", params=MODEL_FACTORIES)
def fitted_pair(request):
    frame, target = make_categorical_data(3000)
    model = MODEL_FACTORIES[request.param]().fit(frame, target)
    return model, SWIFTMonitor(model).fit(frame)


def test_categories_are_matched_by_name(fitted_pair):
    model, monitor = fitted_pair
    batch = make_categorical_data(500, 1)[0]
    reordered = batch.assign(kind=batch.kind.cat.reorder_categories(NAMES[::-1]))
    decoded = batch.astype({"kind": object, "shop": float})
    for variant in (batch, reordered, decoded, batch.astype({"shop": str})):
        np.testing.assert_allclose(
            compute_margins(monitor, variant)[:, 0], model.predict(batch), atol=1e-5
        )


def test_constant_category_is_drift(fitted_pair):
    result = fitted_pair[1].test(make_categorical_data(500, 1)[0].assign(kind=NAMES[2]))
    assert result.drifted_features == ["kind"]
    assert repr(NAMES[2]) in get_features_by_name(result)["kind"].cause


def test_unseen_category_is_scored_and_reported(fitted_pair):
    batch = make_categorical_data(500, 1)[0].astype({"kind": object})
    batch.loc[:199, "kind"] = "new"
    feature = get_features_by_name(fitted_pair[1].test(batch))["kind"]
    assert (feature.unseen_share, feature.drifted) == (0.4, True)
    assert "0% -> 40%" in feature.cause
    assert "'new'" in feature.cause


def test_lightgbm_integer_and_ordered_categories():
    frame, target = make_categorical_data(2000)
    frame = frame.assign(kind=frame.kind.cat.as_ordered(), shop=frame.shop.astype(int))
    model = MODEL_FACTORIES["lightgbm"]().fit(frame, target, categorical_feature=["shop"])
    batch = frame.assign(shop=frame.shop.replace(5, 6))
    margins = compute_margins(SWIFTMonitor(model).fit(frame), batch)[:, 0]
    np.testing.assert_allclose(margins, model.predict(batch))


def test_model_with_only_codes_requires_categories():
    frame, target = make_categorical_data(1000)
    codes = frame.assign(kind=frame.kind.cat.codes.replace(-1, np.nan), shop=frame.shop.cat.codes)
    model = xgb.train(
        {},
        xgb.DMatrix(
            codes.to_numpy(), target, feature_types=["q", "c", "c"], enable_categorical=True
        ),
        5,
    )
    text = frame.astype({"kind": object, "shop": int})
    with raises_code("categories_required", ModelError, mentions=["kind", "categories="]):
        SWIFTMonitor(model).fit(text)
    monitor = SWIFTMonitor(model, categories={"kind": NAMES, "shop": [5, 11, 70]}).fit(text)
    expected = model.inplace_predict(codes.to_numpy())
    np.testing.assert_allclose(compute_margins(monitor, text)[:, 0], expected, atol=1e-5)


def test_reference_of_codes_is_rejected_for_model_with_names():
    frame, target = make_categorical_data(1000)
    model = MODEL_FACTORIES["lightgbm"]().fit(frame, target)
    with raises_code("no_known_categories", mentions=["kind"]):
        SWIFTMonitor(model).fit(frame.assign(kind=frame.kind.cat.codes))


def test_interval_categories_are_stored_as_text(tmp_path):
    age = np.random.default_rng(0).uniform(18, 80, 400)
    frame = pd.DataFrame({"band": pd.cut(age, [0, 30, 50, 99])})
    model = MODEL_FACTORIES["histogram"]().fit(frame, age)
    assert read_model(model).category_names == {0: ["(0, 30]", "(30, 50]", "(50, 99]"]}
    monitor = SWIFTMonitor.load(SWIFTMonitor(model).fit(frame).save(tmp_path / "reference"))
    for variant in (frame, frame.astype(str)):
        np.testing.assert_allclose(compute_margins(monitor, variant)[:, 0], model.predict(frame))


@pytest.mark.parametrize(
    "estimator_class",
    [
        tree.DecisionTreeRegressor,
        tree.ExtraTreeClassifier,
        ensemble.RandomForestClassifier,
        ensemble.ExtraTreesRegressor,
    ],
)
def test_sklearn_categorical_splits_are_exact(estimator_class):
    frame, target = make_categorical_data(1000)
    model = estimator_class(categorical_features="from_dtype", max_depth=6, random_state=0)
    model.fit(frame, target > 1)
    monitor = SWIFTMonitor(model).fit(frame)
    batch = make_categorical_data(500, 1)[0].astype({"kind": object})
    batch.loc[:49, "kind"] = "new"
    is_classifier = hasattr(model, "predict_proba")
    expected = model.predict_proba(batch)[:, 1] if is_classifier else model.predict(batch)
    np.testing.assert_allclose(compute_margins(monitor, batch)[:, 0], expected, atol=1e-12)
