"""Add the fields that drift and loss results of format 1 lack."""

from swift_airflow.artifacts.arrays import Fields
from swift_airflow.core.stats.thresholds import compute_threshold_ratio

_MAX_PASSING_RATIO = 0.99


def migrate_format_1_result(kind: str, fields: Fields) -> Fields:
    """Return the fields of a result in format 2, and those of any other document unchanged."""
    if kind == "drift-result":
        prediction = fields["prediction"]
        return fields | {
            "features": [_add_ratio(feature) for feature in fields["features"]],
            "prediction": prediction and _add_ratio(prediction),
        }
    if kind == "loss-result":
        return _migrate_loss_result(fields)
    return fields


def _add_ratio(column: Fields) -> Fields:
    """Add the threshold ratio, which charts draw, and the distance of each check."""
    checks = [
        check | {"distance": abs(check["value"] - check["usual"])}
        for check in column.get("checks", [])
    ]
    ratio = compute_threshold_ratio(column["score"], column["limit"])
    for check in checks:
        if check["failed"]:
            ratio = max(ratio, compute_threshold_ratio(check["distance"], check["limit"]))
    if not (column["drifted"] or column["ignored"]):
        ratio = min(ratio, _MAX_PASSING_RATIO)
    return column | {"ratio": ratio, "checks": checks}


def _migrate_loss_result(fields: Fields) -> Fields:
    """Format 1 evaluated the added loss, and named features on days that passed too."""
    is_degraded = fields["status"] == "degraded"
    features = [
        feature | {"damage": feature["added_loss"], "degraded": feature["degraded"] and is_degraded}
        for feature in fields["features"]
    ]
    return fields | {
        "features": features,
        "degraded_features": fields["degraded_features"] if is_degraded else [],
        "degraded_metrics": ["loss"] if is_degraded else [],
        "usual_loss": fields["reference_loss"],
    }
