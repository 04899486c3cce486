"""Estimate each period's accuracy (CBPE) or MAE (DLE) with NannyML, in the peers' environment.

    python nannyml_estimates.py ROWS_PATH OUTPUT_PATH

ROWS_PATH is a Parquet file with the features, `y`, `prediction`, `period` and `role`. OUTPUT_PATH
receives a JSON list.
"""

import json
import os
import sys

import pandas as pd


def main(rows_path: str, output_path: str) -> None:
    os.environ["NML_DISABLE_USAGE_LOGGING"] = "1"
    import nannyml

    rows = pd.read_parquet(rows_path)
    features = [name for name in rows if name not in ("y", "prediction", "period", "role")]
    # Each period becomes one day, and so one chunk, regardless of its real duration.
    day_numbers = rows.period.rank(method="dense")
    rows["time"] = pd.Timestamp("2000-01-01") + pd.to_timedelta(day_numbers, "D")
    options = {"y_true": "y", "timestamp_column_name": "time", "chunk_period": "D"}
    if rows.y.nunique() == 2:
        metric = "accuracy"
        rows = rows.assign(y=rows.y.astype(int), decision=(rows.prediction >= 0.5).astype(int))
        estimator = nannyml.CBPE(
            metrics=[metric],
            y_pred="decision",
            y_pred_proba="prediction",
            problem_type="classification_binary",
            **options,
        )
    else:
        metric = "mae"
        estimator = nannyml.DLE(features, y_pred="prediction", metrics=[metric], **options)
    reference, monitored = (
        rows[rows.role == role].reset_index(drop=True) for role in ("reference", "monitored")
    )
    estimates = estimator.fit(reference).estimate(monitored.drop(columns="y"))
    with open(output_path, "w") as file:
        json.dump(estimates.filter(period="analysis").to_df()[metric, "value"].tolist(), file)


if __name__ == "__main__":
    main(*sys.argv[1:])
