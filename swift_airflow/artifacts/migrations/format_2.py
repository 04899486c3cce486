"""Rename the keys of formats 1 and 2 to those of format 3."""

from typing import Any

from swift_airflow.artifacts.arrays import Fields

_COUNTS = {
    "rows": "row_counts",
    "buckets": "bucket_counts",
    "beyond": "out_of_range_counts",
    "lowest": "minimum",
    "highest": "maximum",
    "off_grid": "excess_decimal_counts",
}
_DRIFT_STATISTICS = {
    "repeated_share": "duplicate_fraction",
    "partitions": "partition_count",
}
_LOSS_STATISTICS = {
    "rows": "row_count",
    "labelled_rows": "labelled_row_count",
    "sizes": "effective_sizes",
    "threshold": "decision_threshold",
    "is_lopsided": "has_label_selection_bias",
}
_RECORD = {
    "day": "label",
    "reference": "reference_fingerprint",
    "facts": "statistics",
    "token": "statistics_hash",
    "judgement": "failures",
    "basis": "history_hash",
}
_FOREST = {"left_sets": "left_bitsets", "values": "leaf_values", "base": "intercept"}
_COLUMNS = {"used": "used_indices"}
_FILE_ENTRY = {"modified": "modified_time"}

# New key by old key, for each object. A path is the document's kind and then new keys, where *
# selects every item of a list or a dict. A parent precedes its children.
_RENAMED_KEYS = {
    "reference": {
        "spreads": "shap_std",
        "mean_sizes": "mean_abs_shap",
        "side_columns": "auxiliary_columns",
    },
    "reference.auxiliary_columns": {"headerless": "headerless_names"},
    "reference.forest": _FOREST | _COLUMNS,  # Format 1 only.
    "reference.counts": _COUNTS,  # Format 1 only.
    "reference.model": {"stand_in_fidelity": "surrogate_fidelity"},
    "reference.model.columns": _COLUMNS,
    "reference.model.forest": _FOREST,
    "reference.drift": {
        "pairs": "associations",
        "margin_spread": "margin_std",
        "period_rows": "period_row_counts",
        "score_limits": "score_thresholds",
        "allowances": "in_sample_bias",
        "left_out": "excluded_periods",
    },
    "reference.drift.binning": {
        "of_bucket": "bucket_bins",
        "grids": "decimal_scales",
    },
    "reference.drift.counts": _COUNTS,
    "reference.drift.outputs": {"spread": "std"},
    "reference.drift.calendars.*": {"is_proven": "is_confirmed"},
    "reference.drift.pooled": _DRIFT_STATISTICS,
    "reference.drift.pooled.counts": _COUNTS,
    "reference.drift.periods.*": _DRIFT_STATISTICS,
    "reference.drift.periods.*.counts": _COUNTS,
    "reference.loss": {
        "threshold": "decision_threshold",
        "split": "decomposition",
        "mixes": "label_moments",
        "places": "score_quantiles",
    },
    "reference.loss.decomposition": {
        "rows": "row_count",
        "shares": "mean_attributions",
        "variances": "attribution_variances",
        "raising": "positive_attributions",
        "labels": "mean_base_value",
        "unexplained": "unexplained_loss",
    },
    "reference.loss.periods.*": _LOSS_STATISTICS,
    "reference.loss.label_moments": {"whole": "overall"},
    "reference.loss.outcomes": {"rows": "row_counts"},
    "batch": {"inputs": "input_fingerprint"},
    "batch.shard": {"plan": "plan_checksum"},
    "batch.batch": {"unseen": "unseen_categories"},
    "batch.batch.counts": _COUNTS,
    "batch.batch.segment_counts": _COUNTS,
    "batch.batch.identity": {"copies": "row_counts"},
    "plan.shards.*.*": {
        "index": "file_index",
        "table": "table_metadata",
        "skipped_as": "skip_reason",
        "shard_of": "data_path",
        "replanned": "is_replanned",
    },
    "plan.shards.*.*.entry": _FILE_ENTRY,
    "plan.shards.*.*.table_metadata": {
        "deletes": "delete_files",
        "logged_path": "manifest_file_path",
    },
    "plan.shards.*.*.table_metadata.columns.*": {"stored_name": "physical_name"},
    "plan.shards.*.*.table_metadata.delete_files.*": _FILE_ENTRY,
    "acceptances.acceptances.*": {"by": "user", "at": "timestamp"},
    "drift-result.record": _RECORD,
    "drift-result.record.statistics": _DRIFT_STATISTICS,
    "drift-result.record.statistics.counts": _COUNTS,
    "drift-result.record.failures": {"broken": "failed_columns", "partition": "failed_checks"},
    "loss-result.record": _RECORD,
    "loss-result.record.statistics": _LOSS_STATISTICS,
}


def rename_format_2_keys(kind: str, fields: Fields) -> None:
    """Rename the keys of a document in place."""
    for path, new_names in _RENAMED_KEYS.items():
        for target in _select_objects({kind: fields}, path.split(".")):
            for old_name in new_names.keys() & target.keys():
                target[new_names[old_name]] = target.pop(old_name)


def _select_objects(value: Any, path: list[str]) -> list[Fields]:
    if not value:
        return []
    if not path:
        return [value]
    if path[0] != "*":
        return _select_objects(value.get(path[0]), path[1:])
    items = value.values() if isinstance(value, dict) else value
    return [target for item in items for target in _select_objects(item, path[1:])]
