"""Runs of the example DAGs on real flights in Delta tables on S3, and their checks."""

from functools import cache

import deltalake
import pyarrow as pa
import pytest

from benchmarks import flights
from tests.support import score_files

BUCKET = "swift-delta"
ROOT = f"s3://{BUCKET}"
DAYS = ["2013-03-01", "2013-03-02", "2013-03-03"]
_, REPAIRED_DAY, FAULTY_DAY = DAYS


def inject_fault(rows, days):
    column, fault = flights.FAULTS["departure time as hours"]
    return rows.assign(**{column: rows[column].mask(rows.dt.isin(days), fault(rows[column]))})


@cache
def load_flight_rows():
    """A year of flights, with the DAGs' column names for the label, the ID and the segment."""
    loaded = flights.load_flights()
    return loaded[flights.FEATURES].assign(
        channel=loaded.origin,
        defaulted=loaded.late,
        application_id=loaded.index,
        dt=loaded.date.dt.strftime("%Y-%m-%d"),
    )


def create_delta_runs(airflow):
    """Write the tables, and return the runs to request, by name."""
    airflow.s3.create_bucket(Bucket=BUCKET)
    fill_bucket(airflow, load_flight_rows())
    requests = {day: make_run("swift_credit", day) for day in DAYS}
    requests["delta_sharded"] = make_run("swift_sharded", REPAIRED_DAY, shards=2)
    return requests


def fill_bucket(airflow, flight_rows):
    storage = {name: value for name, value in airflow.s3_settings.items() if name != "region_name"}
    storage |= {"region": "us-east-1", "allow_http": "true"}

    def write_table(table, rows, **options):
        rows = pa.Table.from_pandas(rows, preserve_index=False)
        root = f"{ROOT}/{table}"
        deltalake.write_deltalake(
            root, rows, partition_by=["dt"], storage_options=storage, **options
        )

    january = flight_rows[flight_rows.dt < "2013-02"]
    model = flights.build_classifier().fit(january[flights.FEATURES], january.defaulted)
    model.save_model(airflow.servers.directory / "model.json")
    airflow.s3.upload_file(airflow.servers.directory / "model.json", BUCKET, "models/credit.json")
    write_table("reference_data", flight_rows[flight_rows.dt.between("2013-02", "2013-03")])
    rows = flight_rows[flight_rows.dt.between("2013-02", DAYS[-1])]
    write_table("labels", rows[["application_id", "defaulted", "dt"]][::-1])
    served = rows.drop(columns="defaulted")
    write_table("data", inject_fault(served, [REPAIRED_DAY, FAULTY_DAY]))
    write_table(
        "data",
        served[served.dt == REPAIRED_DAY],
        mode="overwrite",
        predicate=f"dt = '{REPAIRED_DAY}'",
    )


def make_run(dag_id, day, **params):
    return {
        "dag_id": dag_id,
        "conf": {"day": day, **params},
        "env": {"AIRFLOW_VAR_SWIFT_ROOT": ROOT},
    }


def check_delta_scores(airflow, runs, tmp_path):
    flight_rows = load_flight_rows()
    assert [runs[day]["tasks"]["score"] for day in DAYS] == [["success", 1]] * 2 + [["failed", 1]]
    subject = f"Drift: credit on {FAULTY_DAY}"
    (message,) = [email for email in airflow.read_emails() if email["Subject"].startswith(subject)]
    assert "sched_dep_time" in message.get_body().get_content()

    for day in DAYS:
        rows = inject_fault(flight_rows[flight_rows.dt == day], [FAULTY_DAY])
        result = airflow.read_result(f"credit/drift/dt={day}", BUCKET)
        assert (result["day"], result["rows"]) == (day, len(rows))
        assert ("sched_dep_time" in result["drifted_features"]) == (day == FAULTY_DAY)
        rows.to_parquet(tmp_path / "rows.parquet")
        expected = score_files(f"{ROOT}/monitor/credit/reference", tmp_path / "rows.parquet")
        scores = {feature["name"]: feature["score"] for feature in result["features"]}
        assert scores == pytest.approx({item.name: item.score for item in expected.features})


def check_delta_shards_and_labels(airflow):
    row_count = (load_flight_rows().dt == REPAIRED_DAY).sum()
    assert airflow.read_result(f"sharded/drift/dt={REPAIRED_DAY}", BUCKET)["rows"] == row_count
    loss = airflow.read_result(f"credit/loss/dt={REPAIRED_DAY}", BUCKET)
    assert loss["labelled_rows"] == row_count
