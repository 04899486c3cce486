"""Score a large partition in shards on Celery, kill a worker, and compare with a single task."""

import argparse
import io
import os
import sys
import tempfile
import time
from collections.abc import Iterable
from contextlib import suppress

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from stack.instance import BUCKET, AirflowInstance
from stack.servers import Servers, kill_process_tree, list_process_tree, wait_until
from swift_airflow.demo.dataset import LABEL_COLUMN, generate_applications

DAY = "2020-01-01"
ROW_GROUP_SIZE = 1_000_000


def write_partition(airflow: AirflowInstance, row_count: int) -> None:
    """Write one large file with 40% of the row groups, and one file per remaining row group."""

    def generate_row_group(index: int) -> pa.Table:
        frame = generate_applications(7000 + 7 * index, int(ROW_GROUP_SIZE * 1.3))[:ROW_GROUP_SIZE]
        return pa.Table.from_pandas(frame.drop(columns=LABEL_COLUMN), preserve_index=False)

    def upload_file(name: str, group_indexes: Iterable[int]) -> None:
        file = io.BytesIO()
        tables = map(generate_row_group, group_indexes)
        first = next(tables)
        with pq.ParquetWriter(file, first.schema) as writer:
            writer.write_table(first)
            for table in tables:
                writer.write_table(table)
        file.seek(0)
        airflow.s3.upload_fileobj(file, BUCKET, f"data/dt={DAY}/{name}.parquet")

    group_count = row_count // ROW_GROUP_SIZE
    large_group_count = max(group_count * 2 // 5, 1)
    upload_file("large", range(large_group_count))
    for index in range(large_group_count, group_count):
        upload_file(f"part-{index}", [index])
    airflow.s3.put_object(Bucket=BUCKET, Key=f"data/dt={DAY}/_SUCCESS")


def wait_for_run(
    airflow: AirflowInstance,
    run: str,
    workers: list[psutil.Popen],
    worker_to_kill: psutil.Popen | None = None,
) -> int:
    """Return the peak RSS of any process, in bytes. Kill `worker_to_kill` during a shard."""
    peak_rss = 0
    last_poll_time = 0.0
    deadline = time.monotonic() + 3600
    while time.monotonic() < deadline:
        for worker in workers:
            for process in list_process_tree(worker):
                with suppress(psutil.Error, OSError):
                    peak_rss = max(peak_rss, process.memory_info().rss)
                    if worker is worker_to_kill and _is_writing_rows(process):
                        kill_process_tree(worker)
                        worker_to_kill = None
                        print("Killed a worker in the middle of a shard.", flush=True)
        if time.monotonic() - last_poll_time > 2:
            if airflow.get_final_state(run):
                return peak_rss
            last_poll_time = time.monotonic()
        time.sleep(0.1)
    raise TimeoutError(run)


def _is_writing_rows(process: psutil.Process) -> bool:
    """Return whether the process has spooled transformed rows to its unlinked temporary file."""
    links = (f"/proc/{process.pid}/fd/{fd}" for fd in os.listdir(f"/proc/{process.pid}/fd"))
    return any("(deleted)" in os.readlink(link) and os.stat(link).st_size > 1e6 for link in links)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000_000)
    row_count = parser.parse_args().rows
    with (
        tempfile.TemporaryDirectory(prefix="swift-cluster-") as directory,
        Servers(directory) as servers,
    ):
        os.chmod(directory, 0o755)  # PostgreSQL may run as another user.
        database = servers.start_postgres()
        airflow = AirflowInstance(
            servers,
            servers.start_seaweedfs(),
            AIRFLOW__CORE__EXECUTOR="CeleryExecutor",
            AIRFLOW__CORE__DAGS_ARE_PAUSED_AT_CREATION="true",
            AIRFLOW__CORE__PARALLELISM="8",
            AIRFLOW__DATABASE__SQL_ALCHEMY_CONN=f"postgresql+psycopg2://{database}",
            AIRFLOW__CELERY__BROKER_URL=servers.start_redis(),
            AIRFLOW__CELERY__RESULT_BACKEND=f"db+postgresql+psycopg2://{database}",
            AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT="30",
        )
        days = airflow.set_up()
        print(f"Writing {row_count:,} rows to SeaweedFS...", flush=True)
        write_partition(airflow, row_count)
        airflow.start_services()
        workers = [
            airflow.start_service(
                name, "celery", "worker", "--skip-serve-logs", "--concurrency=1",
                f"--celery-hostname={name}", f"--pid={directory}/{name}.pid",
            )
            for name in ("worker-1", "worker-2")
        ]  # fmt: skip
        # This also fits the reference, which the timed runs then share.
        fit = airflow.trigger_dag("swift_operators", day=days[0].name)
        wait_until(lambda: airflow.get_final_state(fit), "the fit", 600)

        start_time = time.monotonic()
        run = airflow.trigger_dag("swift_sharded", day=DAY, shards=8)
        sharded_peak = wait_for_run(airflow, run, workers, worker_to_kill=workers[0])
        seconds = time.monotonic() - start_time
        tasks = airflow.call_api("GET", f"{run}/taskInstances")["task_instances"]
        retried_count = sum(task["try_number"] > 1 for task in tasks)
        run = airflow.trigger_dag("swift_operators", day=DAY)
        single_peak = wait_for_run(airflow, run, workers[1:])
        sharded = airflow.read_result(f"sharded/drift/dt={DAY}")
        single = airflow.read_result(f"operators/drift/dt={DAY}")

    keys = ("status", "rows", "features", "prediction")
    is_equal = all(sharded[key] == single[key] for key in keys)
    print(f"Sharded: {sharded['rows']:,} rows in {seconds:.0f} s, {retried_count} retried")
    print(f"Largest task: {sharded_peak / 1e6:.0f} MB sharded, {single_peak / 1e6:.0f} MB single")
    print(f"Scores and p-values equal the single task's: {is_equal}")
    sys.exit(not (is_equal and retried_count and max(sharded_peak, single_peak) < 1e9))


if __name__ == "__main__":
    main()
