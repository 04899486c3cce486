"""Run the warehouse guide's export from SQLite to S3, and read what it wrote."""

import json
import re
import sqlite3
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

from tests.operators.monitor_runs import build_context
from tests.support import make_customers, score_files, summarize_result

GUIDE = Path(__file__).parents[2] / "docs/guides/warehouse-tables.md"


def test_exported_day_is_scored_like_its_rows(fitted, bucket, tmp_path, monkeypatch):
    rows = make_customers(600, 1)[0].astype({"city": str})
    with closing(sqlite3.connect(tmp_path / "warehouse.db")) as database:
        days = ["2027-01-01"] * 200 + ["2027-01-02"] * 400
        rows.assign(event_date=days).to_sql("churn_features", database, index=False)
    connection = {"conn_type": "sqlite", "host": str(tmp_path / "warehouse.db")}
    monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", json.dumps(connection))
    monkeypatch.setenv("AIRFLOW_CONN_AWS_DEFAULT", "aws://")
    code = re.search(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)[1]
    example = {}
    exec(code.replace("ml-data", bucket.name).replace("FROM ml.", "FROM "), example)

    export = example["export"]
    context = build_context(export.dag, datetime(2027, 1, 3, 3, tzinfo=UTC))
    export.render_template_fields(context)
    export.execute(context)
    result = score_files(fitted.reference_path, bucket / "exports/churn/dt=2027-01-02")
    assert summarize_result(result) == summarize_result(fitted.monitor.test(rows[200:]))
