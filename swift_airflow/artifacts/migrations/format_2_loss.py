"""Convert the loss statistics and failures of format 2, whose keys are already renamed."""

from swift_airflow.artifacts.arrays import Fields
from swift_airflow.core.rows import Segment
from swift_airflow.parsing.dates import parse_iso_date


def migrate_format_2_loss(kind: str, fields: Fields) -> None:
    """Convert a reference or a loss result in place."""
    if kind == "reference" and fields.get("loss"):
        for period in fields["loss"].get("periods", []):
            del period["broken"]
    if kind == "loss-result" and fields.get("record"):
        _migrate_record(fields["record"], fields)


def _migrate_record(record: Fields, result: Fields) -> None:
    """Format 2 stored its failures as arrays without names, so the result gives those."""
    statistics = record["statistics"]
    del statistics["broken"]
    statistics["reference_fingerprint"] = record.pop("reference_fingerprint")
    statistics["label"] = record["label"]
    if day := parse_iso_date(record["label"]):
        statistics["start"] = f"{day}T00:00:00"
    accepted = record["accepted"]
    record["failures"] = {
        "columns": result["degraded_features"],
        "segments": {
            Segment(item["column"], item["value"], item["is_pool"]).name: item["degraded_features"]
            for item in result["degraded_segments"]
        },
        "checks": result["degraded_metrics"],
        "skip_reason": result["obstacle"],
        "starts_regime": bool(accepted["everything"] or accepted["features"]),
    }
