"""Test which periods a monitor's reference holds, and when it is fitted again."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest

from swift_airflow.artifacts.references import load_reference
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.workflows.monitors import fit
from swift_airflow.workflows.workspace import Workspace
from tests.operators.monitor_runs import (
    make_config,
    make_rows,
    read_result,
    run_monitor,
    write_data,
    write_labels,
    write_periods,
)
from tests.support import make_customers, raises_code, train_classifier


@pytest.fixture
def model_path(fitted, tmp_path):
    return shutil.copy(fitted.model_path, tmp_path)


@pytest.fixture
def config(tmp_path, model_path):
    return make_config(tmp_path, model_path)


@pytest.fixture
def fits(monkeypatch):
    """The period labels that each fit has read."""
    labels_by_fit = []
    fit_from_source = fit.fit_from_source

    def record_fit(model, source, *arguments):
        files = getattr(source, "files", source)
        labels_by_fit.append(sorted(set(files.period_by_path.values())))
        return fit_from_source(model, source, *arguments)

    monkeypatch.setattr(fit, "fit_from_source", record_fit)
    return labels_by_fit


def fit_period(config, period):
    return fit.fit_monitor(Workspace(), config, period)


def replace_model(path):
    train_classifier(*make_customers(2000, 7), n_estimators=20).save_model(path)


def list_labels(periods):
    return [period.label for period in periods]


def test_reference_is_latest_periods_before_first_run_and_stays_pinned(config, fits):
    periods = write_periods(config, "2026-01-01", 64)
    shutil.rmtree(Path(config.data_path).with_name(f"dt={periods[30].label}"))
    first = fit_period(config, periods[60])
    assert fits == [list_labels(periods[3:30] + periods[31:60])]
    shutil.rmtree(Path(config.data_path).parent)
    assert fit_period(replace(config, sensitivity=2), periods[63]).path == first.path
    assert len(fits) == 1


@pytest.mark.parametrize(
    ("frequency", "template", "count"),
    [
        ("hourly", "{period:%F/%H}", 50),
        ("weekly", "w={period:%F}", 28),
        ("monthly", "{period:%Y%m}", 26),
    ],
)
def test_other_frequencies_are_fitted_and_scored(
    tmp_path, model_path, fits, frequency, template, count
):
    arguments = {"frequency": frequency, "timezone": "Europe/London"}
    config = make_config(tmp_path, model_path, data_path=f"{tmp_path}/data/{template}", **arguments)
    periods = write_periods(config, "2024-03-30T12:00", count)
    run = run_monitor(config, periods[-1])
    assert set(run.states.values()) == {"success"}, run.errors
    assert fits == [list_labels(periods[:-1][-fit.REFERENCE_PERIOD_COUNTS[frequency] :])]
    assert read_result(config, "drift", periods[-1])["period"] == periods[-1].label


def test_new_model_is_fitted_without_failed_periods_and_keeps_history(config, fits):
    periods = write_periods(config, "2026-01-01", 34)
    for period in periods[31:]:
        write_data(config, period, income=None)
    runs = [run_monitor(config, period) for period in periods[30:33]]
    replace_model(config.model_path)
    runs.append(run_monitor(config, periods[33]))
    assert [run.states["score"] for run in runs] == ["success", "failed", "failed", "failed"]
    assert fits == [list_labels(periods[:30]), list_labels(periods[:31])]
    assert runs[-1].errors["score"].alert["since"] == periods[31].label
    (event,) = runs[-1].events.values()
    assert (event.extra["status"], event.extra["features"]) == ("drift", ["income"])

    # A rerun of an earlier period uses the model that was live then.
    rerun = run_monitor(config, periods[33], day=periods[30].label)
    assert rerun.xcom["fit", "return_value"] == runs[0].xcom["fit", "return_value"]
    assert len(fits) == 2


def test_new_model_is_fitted_although_old_one_logged_predictions(config, fitted):
    config = replace(config, prediction_column="score")
    periods = [config.parse_period("2026-01-01").shift(offset) for offset in range(17)]
    new_model = train_classifier(*make_customers(2000, 7), n_estimators=20)
    for index, period in enumerate(periods):
        model = new_model if index == 15 else fitted.model
        write_data(
            config, period, score=model.predict_proba(make_rows(period)[0].drop(columns="id"))[:, 1]
        )
    assert run_monitor(config, periods[14]).states["score"] == "success"
    new_model.save_model(config.model_path)
    assert run_monitor(config, periods[15]).errors == {}
    # Serving went back to the old model, which the logged predictions show.
    assert (
        run_monitor(config, periods[16]).errors["score"].alert["reason_code"] == "serving_mismatch"
    )


def test_rerun_of_earlier_period_does_not_deploy_new_model(config, fits):
    periods = write_periods(config, "2026-01-01", 13)
    for period in periods[10:12]:
        run_monitor(config, period)
    replace_model(config.model_path)
    fit_period(config, periods[10])
    assert len(fits) == 1
    fit_period(config, periods[12])
    assert fits[1] == list_labels(periods[:12])


def test_new_mlflow_version_goes_live(config, fits, monkeypatch):
    from swift_airflow.models import locator
    from swift_airflow.models.mlflow import ModelFile, PinnedModel

    versions = iter("112")

    def resolve_model_uri(uri):
        version = next(versions)
        return PinnedModel("churn", version, f"models:/churn/{version}", 0)

    monkeypatch.setattr(locator, "resolve_model_uri", resolve_model_uri)
    model_file = ModelFile(Path(config.model_path).read_bytes())
    monkeypatch.setattr(locator, "download_model", lambda _: model_file)
    periods = write_periods(config, "2026-01-01", 9)
    registered = replace(config, model_path="models:/churn@champion")
    references = [fit_period(registered, period).reference for period in periods[6:]]
    assert [reference.model.version for reference in references] == ["1", "1", "2"]
    assert fits == [list_labels(periods[:6]), list_labels(periods[:8])]


def test_backfill_before_first_run_gets_its_own_reference(config, fits):
    periods = write_periods(config, "2026-01-01", 14)
    live = fit_period(config, periods[12])
    backfill = [fit_period(config, period).id for period in periods[8:12]]
    assert fits == [list_labels(periods[:12]), list_labels(periods[:8])]
    assert len(set(backfill)) == 1
    assert fit_period(config, periods[13]).id == live.id
    assert load_reference(FileSystem(), config.reference_directory).id == live.id


def test_changed_fit_setting_or_deleted_reference_refits_same_periods(config, fits):
    periods = write_periods(config, "2026-01-01", 10)
    fit_period(config, periods[7])
    config = replace(config, segment_by=["city"])
    shutil.rmtree(fit_period(config, periods[8]).path)
    fit_period(config, periods[9])
    assert fits == [list_labels(periods[:7])] * 3


def test_reference_data_path_is_fitted_again_when_its_files_change(config, fits, tmp_path):
    training = replace(config, data_path=f"{tmp_path}/training/{{period}}")
    periods = write_periods(training, "2025-01-01", 6)
    config = replace(config, reference_data_path=tmp_path / "training")
    period = config.parse_period("2026-01-01")
    fit_period(config, period)
    fit_period(config, period.shift(1))
    write_data(training, periods[-1].shift(1))
    fit_period(config, period.shift(2))
    assert list(map(len, fits)) == [6, 7]


@pytest.mark.parametrize("label_type", [int, bool, str])
def test_labels_are_joined_within_each_period(tmp_path, model_path, label_type):
    config = make_config(tmp_path, model_path, with_labels=True)
    periods = write_periods(config, "2026-01-01", 8)
    for period in periods[:6]:
        write_labels(config, period, lambda labels: labels.astype({"y": label_type}))
    joined = fit_period(config, periods[-1]).reference

    inline = replace(config, name="inline", labels_path=None, data_path=f"{tmp_path}/i/{{period}}")
    for index, period in enumerate(periods):
        write_data(inline, period, y=make_rows(period)[1] * 1.0 if index < 6 else float("nan"))
    assert joined.loss.loss == pytest.approx(fit_period(inline, periods[-1]).reference.loss.loss)


def test_reference_without_labels_is_fitted_again_when_they_arrive(tmp_path, model_path, fits):
    config = make_config(tmp_path, model_path, with_labels=True)
    periods = write_periods(config, "2026-01-01", 10)
    assert [fit_period(config, period).reference.loss for period in periods[6:8]] == [None, None]
    for period in periods[:5]:
        write_labels(config, period)
    assert fit_period(config, periods[8]).reference.loss
    write_labels(config, periods[5])
    fit_period(config, periods[9])
    assert fits == [list_labels(periods[:6])] * 2


def test_first_partition_has_no_reference(config):
    (period,) = write_periods(config, "2026-01-01", 1)
    with raises_code("no_reference_periods", mentions=["dt=2025-12-31", "reference_data_path"]):
        fit_period(config, period)


def test_frequency_must_match_partitions_and_stored_monitor(config):
    periods = write_periods(config, "2026-01-05", 15)
    weekly = replace(config, frequency="weekly")
    with raises_code("frequency_mismatch", mentions=["daily partitions"]):
        fit_period(weekly, weekly.parse_period(periods[-1].label))
    fit_period(config, periods[-1])
    with raises_code("frequency_mismatch", mentions=["another name"]):
        fit_period(weekly, weekly.parse_period(periods[-1].label))
