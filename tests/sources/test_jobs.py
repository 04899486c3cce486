"""The notes and errors of the sources reach the results of the workflows."""

import pandas as pd
import pytest

from swift_airflow.exceptions import InputError, StorageError
from swift_airflow.workflows.transform import transform_partition
from swift_airflow.workflows.workspace import Workspace
from tests.support import (
    fit_from_files,
    make_customers,
    make_normal_frame,
    raises_code,
    run_cli,
    score_files,
    summarize_result,
    train_classifier,
)

DAY, LABELS = make_customers(500, 1)


def test_features_name_the_columns_of_headerless_files(tmp_path):
    frame = make_normal_frame(1500, 3)
    train_classifier(frame.to_numpy(), frame.x0 + frame.x2 > 0).save_model(tmp_path / "model.json")
    results = []
    for directory, header in ((tmp_path / "headerless", False), (tmp_path / "named", True)):
        for day in range(3):
            partition = directory / f"dt=2027-01-0{day + 1}"
            partition.mkdir(parents=True)
            frame[day::3].to_csv(partition / "a.csv", index=False, header=header)
        output_path = f"{directory}-reference"
        reference = fit_from_files(
            tmp_path / "model.json", directory, output_path, features=list(frame)
        )
        first_day = directory / "dt=2027-01-01"
        results.append(summarize_result(score_files(reference, first_day)))
        transform_partition(
            Workspace(), reference, first_day, tmp_path / "batch", keep_columns=["dt"]
        )
        assert pd.read_parquet(tmp_path / "batch/rows.parquet").dt.tolist() == ["2027-01-01"] * 500
    assert results[0] == results[1]
    with raises_code("header_not_found", InputError):
        fit_from_files(tmp_path / "model.json", tmp_path / "headerless", tmp_path / "rejected")


def test_totals_row_and_encoding_are_noted_with_their_file(fitted, tmp_path):
    text = DAY.assign(city=DAY.city.cat.rename_categories({"Bern": "Zürich"})).to_csv()
    (tmp_path / "day.csv").write_bytes(f"{text}Total,{DAY.income.sum()},,,,,\n".encode("cp1252"))
    result = score_files(fitted.reference_path, tmp_path)
    assert result.rows == len(DAY)
    file_notes = [note for note in result.notes if "day.csv: " in note]
    assert any("total" in note for note in file_notes)
    assert any("UTF-8" in note for note in file_notes)


def test_full_temporary_directory_raises_storage_error(fitted, tmp_path, monkeypatch):
    DAY.to_parquet(tmp_path / "day.parquet")
    monkeypatch.setattr("tempfile.TemporaryFile", lambda: open("/dev/full", "w+b"))  # noqa: SIM115
    with pytest.raises(StorageError, match="TMPDIR"):
        transform_partition(
            Workspace(), fitted.reference_path, tmp_path / "day.parquet", tmp_path / "batch"
        )


@pytest.fixture
def run_loss(fitted, tmp_path):
    """A function that runs `loss` on DAY, with a label file that has the given ids."""
    DAY.assign(id=DAY.index).to_parquet(tmp_path / "day.parquet")
    (tmp_path / "labels").mkdir()
    (tmp_path / "labels" / "_notes.txt").write_text("exported on Monday")

    def run_command(ids):
        labels = pd.DataFrame({"id": ids, "y": LABELS.map({0: "N", 1: "Y"})})
        labels[::-1].to_csv(tmp_path / "labels" / "a.csv", sep=";", encoding="utf-16")
        data = ["--data", tmp_path / "day.parquet", "--labels", tmp_path / "labels"]
        columns = ["--label-column", "y", "--id-column", "id"]
        return run_cli("loss", "--reference", fitted.reference_path, *data, *columns, "--json")

    return run_command


@pytest.mark.integration
def test_joined_labels_give_the_loss_and_report_skipped_files(fitted, run_loss):
    result = run_loss([f"{index:06}" for index in DAY.index]).json
    assert result["loss"] == pytest.approx(fitted.monitor.test_loss(DAY, LABELS).loss)
    assert any("_notes.txt" in note for note in result["notes"])


@pytest.mark.integration
def test_empty_join_prints_the_id_format_of_each_side(run_loss):
    result = run_loss([f"A-{index}" for index in DAY.index])
    assert result.exit_code != 0
    assert "'9'" in result.stderr
    assert "'X-999'" in result.stderr
