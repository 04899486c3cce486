"""Retrain the credit model after a week of gradual drift, or when triggered by hand.

The candidate replaces the served file only if it beats that model on the latest days, which it was
not trained on. The next run of swift_credit then fits its reference, and evaluates it with the same
history. Failed days are left out, because the model would learn their faults.
"""

import io
import json
from datetime import date
from typing import Any

from airflow.sdk import DAG, XComArg, task

from swift_airflow.operators import CompareModelsOperator, build_result_asset

ROOT = "{{ var.value.swift_root }}"
CANDIDATE = ROOT + "/candidates/{{ dag_run.run_after.strftime('%Y%m%dT%H%M%S') }}"
DRIFT_RESULTS = build_result_asset("credit")
HOLDOUT_DAY_COUNT = 10

with DAG("swift_retrain", schedule=[DRIFT_RESULTS], max_active_runs=1, doc_md=__doc__):

    @task.short_circuit
    def should_retrain(triggering_asset_events: Any = None) -> bool:
        """Require 7 days of gradual drift, as one day can be noise. Ignore backfills and reruns."""
        results = [event.extra for event in triggering_asset_events[DRIFT_RESULTS]]
        return not results or any(
            (date.fromisoformat(result["day"]) - date.fromisoformat(result["moved_since"])).days
            >= 7
            for result in results
            if result["is_latest"] and not result["is_backfill"] and result["moved_since"]
            if result["status"] == "ok" and result["replaced_status"] != "ok"
        )

    @task
    def list_valid_days(root: str) -> list[str]:
        """List the days that have labels, except those that failed for drift or loss."""
        from airflow.providers.amazon.aws.hooks.s3 import S3Hook

        hook = S3Hook()
        bucket, prefix = hook.parse_s3_url(f"{root}/labels/dt=")
        days = {key.removeprefix(prefix)[:10] for key in hook.list_keys(bucket, prefix)}
        for kind in ("drift", "loss"):
            bucket, prefix = hook.parse_s3_url(f"{root}/monitor/credit/{kind}/dt=")
            for key in hook.list_keys(bucket, prefix):
                if key.endswith("/result.json") and "/_runs/" not in key:
                    result = json.loads(hook.read_key(key, bucket))
                    if result["status"] != "ok":
                        days.discard(result["day"])
        return sorted(days)

    @task
    def train_candidate(root: str, directory: str, days: Any) -> None:
        """Write a model and its held-out rows. Replace this with your training code."""
        import pandas as pd
        import xgboost
        from airflow.providers.amazon.aws.hooks.s3 import S3Hook

        hook = S3Hook()

        def read_table(path: str) -> pd.DataFrame:
            bucket, prefix = hook.parse_s3_url(path)
            keys = [key for key in hook.list_keys(bucket, prefix) if key.endswith(".parquet")]
            contents = [hook.get_key(key, bucket).get()["Body"].read() for key in keys]
            return pd.concat(pd.read_parquet(io.BytesIO(content)) for content in contents)

        def read_day(day: str) -> pd.DataFrame:
            rows, labels = (read_table(f"{root}/{name}/dt={day}/") for name in ("data", "labels"))
            return rows.merge(labels).assign(day=day)

        rows = pd.concat(map(read_day, days[:-HOLDOUT_DAY_COUNT]))
        model = xgboost.XGBClassifier(n_estimators=300, max_depth=1, enable_categorical=True)
        model.fit(rows.drop(columns=["application_id", "defaulted", "day"]), rows["defaulted"])
        content = bytes(model.get_booster().save_raw("json"))
        hook.load_bytes(content, f"{directory}/candidate.json", replace=True)
        holdout = pd.concat(map(read_day, days[-HOLDOUT_DAY_COUNT:])).to_parquet(index=False)
        hook.load_bytes(holdout, f"{directory}/holdout.parquet", replace=True)

    compare = CompareModelsOperator(
        task_id="compare",
        reference_path=ROOT + "/monitor/credit/reference",
        model_path=CANDIDATE + "/candidate.json",
        data_path=CANDIDATE + "/holdout.parquet",
        label_column="defaulted",
        period_column="day",
        output_path=CANDIDATE + "/comparison",
    )

    @task.short_circuit
    def should_deploy(winner: Any) -> bool:
        return bool(winner == "challenger")

    @task
    def deploy_candidate(root: str, directory: str) -> None:
        from airflow.providers.amazon.aws.hooks.s3 import S3Hook

        S3Hook().copy_object(f"{directory}/candidate.json", f"{root}/models/credit.json")

    valid_days = list_valid_days(ROOT)
    should_retrain() >> valid_days
    train_candidate(ROOT, CANDIDATE, valid_days) >> compare
    should_deploy(XComArg(compare, key="winner")) >> deploy_candidate(ROOT, CANDIDATE)
