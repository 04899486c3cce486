"""The speed of the Python API against its peers, on the standard model."""

import io
import os
from contextlib import redirect_stderr, redirect_stdout
from unittest import mock

import numpy as np
import pandas as pd
import shap
import swift
import woodelf
import xgboost
from sklearn.ensemble import RandomForestRegressor

from benchmarks.synthetic_data import make_data, train_standard_model
from benchmarks.timing import measure_seconds, print_speedup
from swift_airflow import SWIFTMonitor
from swift_airflow.core.trees.treeshap import TreeShap
from swift_airflow.parsing.features import assign_buckets


def measure_drift() -> None:
    booster = train_standard_model().get_booster()
    X = make_data(20_000)[0]
    monitor = SWIFTMonitor(booster).fit(X)
    peer_monitor = swift.SWIFTMonitor(booster)
    peer_monitor.fit(X)
    _measure_shap_values(monitor, X)

    batch = make_data(5000, seed=1)[0]
    drifted_batch = batch.assign(**{name: batch[name] + 0.3 for name in batch.columns[::2]})
    cases = [("test", batch, 300), ("test, half the features drifted", drifted_batch, 100)]
    for label, frame, target in cases:
        seconds = measure_seconds(lambda: monitor.test(frame), repeats=5)
        peer_seconds = measure_seconds(lambda: peer_monitor.test(frame), repeats=1)
        print_speedup(f"{label}, against swift-monitoring", seconds, peer_seconds, target)

    large_batch = make_data(1_000_000, seed=2)[0]
    seconds = measure_seconds(lambda: monitor.transform(large_batch), repeats=5)
    peer_seconds = measure_seconds(lambda: peer_monitor.transform(large_batch))
    print_speedup("transform, against swift-monitoring", seconds, peer_seconds, target=8)


def measure_loss() -> None:
    X, y = make_data(10_000, seed=3)
    classifier = train_standard_model()
    forest = RandomForestRegressor(20, max_depth=25, max_features=0.3, n_jobs=-1, random_state=0)
    forest.fit(*make_data(50_000, seed=4))
    cases = [
        ("explain_loss, 100 background rows", classifier, y > 0, 10_000, 100, 30),
        ("explain_loss, 1,000 background rows", classifier, y > 0, 10_000, 1000, 300),
        ("explain_loss, forest of depth 25", forest, y, 1000, 100, 1),
    ]
    for label, model, case_labels, row_count, background_size, target in cases:
        labels = case_labels.astype(float)
        monitor = SWIFTMonitor(model).fit(X[:100])
        background = make_data(background_size, seed=5)[0]
        masker = shap.maskers.Independent(background, max_samples=background_size)
        explainer = shap.TreeExplainer(
            model, masker, model_output="log_loss", feature_perturbation="interventional"
        )
        explainer.model.objective = explainer.model.objective or "squared_error"
        # shap is linear in the row count and needs minutes for all rows, so it is extrapolated.
        sample_size = 50_000 // background_size
        with redirect_stderr(io.StringIO()):
            sample_seconds = measure_seconds(
                lambda: explainer.shap_values(X[:sample_size], labels[:sample_size]), repeats=1
            )
        peer_seconds = sample_seconds * row_count / sample_size
        seconds = measure_seconds(
            lambda: monitor.explain_loss(X[:row_count], labels[:row_count], background)
        )
        print_speedup(f"{label}, against shap", seconds, peer_seconds, target)


def _measure_shap_values(monitor: SWIFTMonitor, X: pd.DataFrame) -> None:
    classifier = train_standard_model()
    booster = classifier.get_booster()
    model = monitor.reference_.model

    def compute_shap() -> None:
        bucket_sets = model.columns.used_bucket_sets
        bucket_indices = [assign_buckets(buckets, X[buckets.name]) for buckets in bucket_sets]
        TreeShap(model.forest).compute_shap(np.array(bucket_indices))

    def compute_woodelf_shap() -> None:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            explainer = woodelf.WoodelfExplainer(
                classifier, feature_perturbation="tree_path_dependent"
            )
            explainer.shap_values(X)

    peer_seconds = measure_seconds(
        lambda: booster.predict(xgboost.DMatrix(X), pred_contribs=True), repeats=2
    )
    seconds = measure_seconds(compute_shap)
    print_speedup("SHAP values, against pred_contribs", seconds, peer_seconds, target=10)
    with mock.patch.dict(os.environ, SWIFT_AIRFLOW_THREADS="1"):  # woodelf uses one thread.
        seconds = measure_seconds(compute_shap)
    peer_seconds = measure_seconds(compute_woodelf_shap, repeats=2)
    print_speedup("SHAP values, against woodelf, one thread", seconds, peer_seconds, target=4)
