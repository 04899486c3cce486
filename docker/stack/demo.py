"""Run the example DAGs in real Airflow against a local S3 server."""

import tempfile
from pathlib import Path

from stack.instance import BUCKET, AirflowInstance
from stack.seed import CREDIT_DAG
from stack.servers import Servers
from swift_airflow.demo.runner import TABLE_HEADER, format_day_line


def run_demo(airflow: AirflowInstance) -> None:
    """Run the credit DAG for every demo day, print the results, and download the artifacts."""
    print("Setting up Airflow, and seeding S3 with a credit model and its data...", flush=True)
    days = airflow.set_up()
    print(f"Running {CREDIT_DAG} for {len(days)} days...", flush=True)
    airflow.run_dags([{"dag_id": CREDIT_DAG, "conf": {"day": day.name}} for day in days])
    print(f"\n{TABLE_HEADER}")
    for day in days:
        drift, loss = (
            airflow.read_result(f"credit/{kind}/dt={day.name}") for kind in ("drift", "loss")
        )
        print(format_day_line(day, drift["status"], drift["moved_features"], loss["status"]))
    print("\nThe failed score tasks sent these emails:")
    for message in airflow.read_emails():
        print(f"  {message['Subject']}")

    artifact_directory = airflow.servers.directory / "artifacts"
    for s3_object in airflow.s3.list_objects_v2(Bucket=BUCKET, Prefix="monitor/")["Contents"]:
        path = artifact_directory / s3_object["Key"].removeprefix("monitor/")
        path.parent.mkdir(parents=True, exist_ok=True)
        airflow.s3.download_file(BUCKET, s3_object["Key"], str(path))
    print(f"\nThe artifacts in s3://{BUCKET}/monitor are copied to {artifact_directory}")
    print(f"Open {artifact_directory}/credit/drift/dt={days[-1].name}/report.html", flush=True)


def main() -> None:
    Path(".stack").mkdir(exist_ok=True)
    with Servers(tempfile.mkdtemp(prefix="demo-", dir=".stack")) as servers:
        run_demo(AirflowInstance(servers, servers.start_moto()))


if __name__ == "__main__":
    main()
