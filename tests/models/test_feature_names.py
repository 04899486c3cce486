"""Matching of a model's features to columns."""

import lightgbm as lgb
import numpy as np
import pytest

from swift_airflow import SWIFTMonitor
from tests.support import (
    compute_margins,
    fit_from_files,
    make_normal_frame,
    raises_code,
    score_files,
    train_classifier,
)

X = make_normal_frame(600, 4)
y = (X.x0 + X.x2 > 0).astype(int)


def test_columns_are_matched_by_name_in_any_order():
    frame = X.set_axis(["f1", "f2", "f3", "f4"], axis=1)
    model = train_classifier(frame, y)
    monitor = SWIFTMonitor(model).fit(frame)
    reversed_monitor = SWIFTMonitor(model).fit(frame.iloc[:, ::-1])
    assert monitor.importances_ == reversed_monitor.importances_
    expected = model.predict(frame, output_margin=True)
    np.testing.assert_allclose(
        compute_margins(reversed_monitor, frame.iloc[:, ::-1])[:, 0], expected, atol=1e-5
    )


def test_names_rewritten_by_lightgbm_are_restored():
    frame = X.rename(columns={"x0": "net income"})
    monitor = SWIFTMonitor(lgb.LGBMClassifier(n_estimators=5, verbose=-1).fit(frame, y)).fit(frame)
    assert monitor.test(frame.assign(**{"net income": 3.0})).drifted_features == ["net income"]


def test_unnamed_features_are_matched_by_position_only_if_counts_agree(tmp_path):
    model = train_classifier(X.to_numpy(), y)
    assert list(SWIFTMonitor(model).fit(X).score(X)) == list(X)
    with raises_code("feature_count_mismatch", mentions=["features="]):
        SWIFTMonitor(model).fit(X.assign(id=1))
    named = SWIFTMonitor(model, features=list(X)).fit(X.assign(id=1).iloc[:, ::-1])
    assert named.test(X.assign(x2=X.x2 + 1)).drifted_features == ["x2"]
    model.save_model(tmp_path / "m.json")
    X.assign(label=y).to_csv(tmp_path / "r.csv", index=False)
    reference = fit_from_files(
        tmp_path / "m.json", tmp_path / "r.csv", tmp_path / "out", None, "label"
    )
    assert score_files(reference, tmp_path / "r.csv").swift_max == 0


@pytest.mark.parametrize("has_ids", [True, False])
def test_id_column_is_no_feature_and_the_reference_may_lack_it(has_ids, tmp_path):
    model = train_classifier(X.to_numpy(), y)
    model.save_model(tmp_path / "m.json")
    rows = X.assign(account=X.index)[["account", *X]] if has_ids else X
    rows.to_json(tmp_path / "r.jsonl", orient="records", lines=True)
    paths = tmp_path / "m.json", tmp_path / "r.jsonl", tmp_path / "out"
    for monitor in (
        SWIFTMonitor(model, id_column="account").fit(rows),
        SWIFTMonitor.load(fit_from_files(*paths, id_column="account")),
    ):
        assert list(monitor.feature_names_in_) == list(X)
        assert monitor.reference_.auxiliary_columns.id == "account"
