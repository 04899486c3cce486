"""The cost of one day of a large table that is not partitioned: `python -m benchmarks.tables`."""

import tempfile
import time
from collections.abc import Iterator
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import xgboost
from deltalake import WriterProperties, write_deltalake
from pyiceberg.catalog.sql import SqlCatalog

from swift_airflow import SWIFTMonitor
from swift_airflow.workflows.evaluate_drift import score_partition
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.workspace import Workspace

DAY_COUNT = 100
ROWS_PER_DAY = 100_000
FEATURES = [f"x{index}" for index in range(10)]
SCORED_INDEX = 50
FIRST_DAY = date(2027, 1, 1)
SCORED_DAY = FIRST_DAY + timedelta(SCORED_INDEX)
ROW_GROUP_SIZE = 1 << 17
REPEAT_COUNT = 3


def generate_day(index: int) -> pa.Table:
    rng = np.random.default_rng(index)
    offsets = np.sort(rng.integers(86_400 * 10**6, size=ROWS_PER_DAY)).astype("timedelta64[us]")
    times = np.datetime64(FIRST_DAY + timedelta(index), "us") + offsets
    columns = {name: rng.normal(size=ROWS_PER_DAY).astype(np.float32) for name in FEATURES}
    return pa.table(columns | {"event_time": pa.array(times, pa.timestamp("us", "UTC"))})


def write_layouts(root: Path) -> Iterator[tuple[str, str]]:
    """Write each layout, and yield its description and the data path of the scored day."""
    days = list(map(generate_day, range(DAY_COUNT)))
    day_filter = f"event_time={SCORED_DAY}"
    pq.write_table(days[SCORED_INDEX], root / "day.parquet")
    yield "the day alone, as Parquet", f"{root}/day.parquet"

    for day in days:
        write_deltalake(root / "daily", day, mode="append")
    yield "Delta Lake, a commit each day", f"{root}/daily/{day_filter}"

    rows = pa.concat_tables(days)
    properties = WriterProperties(max_row_group_size=ROW_GROUP_SIZE)
    write_deltalake(root / "compacted", rows, writer_properties=properties)
    yield "Delta Lake, compacted in order of time", f"{root}/compacted/{day_filter}"

    shuffled = rows.take(np.random.default_rng(0).permutation(len(rows)))
    write_deltalake(root / "shuffled", shuffled, writer_properties=properties)
    yield "Delta Lake, rows in random order", f"{root}/shuffled/{day_filter}"

    catalog = SqlCatalog("benchmark", uri="sqlite:///:memory:", warehouse=str(root))
    catalog.create_namespace("db")
    table = catalog.create_table("db.daily", rows.schema)
    for day in days:
        table.append(day)
    yield "Iceberg, a commit each day", f"{table.metadata_location}/{day_filter}"


def measure_score(reference_path: str, data_path: str) -> tuple[float, int]:
    """Return the CPU seconds and the bytes read of one evaluation."""
    process = psutil.Process()
    start_bytes = process.io_counters().read_chars
    start_time = time.process_time()
    result = score_partition(Workspace(), reference_path, data_path, OutputConfig(), {})
    assert result.rows == ROWS_PER_DAY
    return time.process_time() - start_time, process.io_counters().read_chars - start_bytes


def main() -> None:
    X = generate_day(DAY_COUNT).select(FEATURES).to_pandas()[:20_000]
    model = xgboost.XGBRegressor(n_estimators=50, max_depth=4).fit(X, X.sum(axis=1))
    with tempfile.TemporaryDirectory() as directory:
        reference_path = SWIFTMonitor(model).fit(X).save(f"{directory}/reference")
        for description, path in write_layouts(Path(directory)):
            seconds, byte_count = min(
                measure_score(reference_path, path) for _ in range(REPEAT_COUNT)
            )
            print(f"{description}: {seconds:.2f} CPU seconds, {byte_count / 1e6:.1f} MB read")


if __name__ == "__main__":
    main()
