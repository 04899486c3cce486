"""Send a result's gauges through Airflow's metrics backend. See docs/reference/alerts.md."""

import re
from typing import TYPE_CHECKING

from airflow.sdk import conf
from airflow.sdk.observability import stats

from swift_airflow.parsing.periods import parse_period

if TYPE_CHECKING:
    from swift_airflow.results.base import DailyResultData

_STATUSES = ("ok", "drift", "degraded", "insufficient_data")
_MAX_TAG_LENGTH = 80
_TAG_BY_GAUGE = {"status": "status", "metric": "metric", "loss": "statistic"}  # Else "feature".


def emit_gauges(result: DailyResultData) -> None:
    """Emit the gauges of a result, unless a later period has one: a gauge is the present value."""
    from swift_airflow.core.drift.partition_checks import PARTITION_CHECKS

    if not result.is_latest:
        return
    kind = "loss" if result.is_loss else "drift"
    tags = {"model": _sanitize_tag(result.model), "kind": kind}
    period = parse_period(result.period, result.frequency, result.timezone)
    totals: dict[str, float] = {
        "rows": result.rows,
        "silenced": int(result.silence is not None),
        "dismissed": int(result.dismissal is not None),
    }
    if period:
        totals["period_end"] = period.end.timestamp()
    # A backend keeps a gauge's last value, so each status and each check is sent every time.
    gauges = result.get_gauges()
    gauges["status"] = {status: int(status == result.status) for status in _STATUSES}
    if not result.is_loss:
        gauges["ratio"] = dict.fromkeys(PARTITION_CHECKS, 0.0) | gauges["ratio"]
    # Plain StatsD drops tags, so Airflow can also send each metric with its tags in its name.
    has_legacy_names = conf.getboolean("metrics", "legacy_names_on", fallback=True)

    def emit(gauge: str, value: float, **item_tags: str) -> None:
        stats.gauge(f"swift.{gauge}", value, tags=tags | item_tags)
        if has_legacy_names:
            is_shared = gauge in (*totals, "status", "ratio")  # Both kinds of result have these.
            name = f"{kind}_{gauge}" if is_shared else gauge
            stats.gauge(".".join(["swift", tags["model"], name, *item_tags.values()]), value)

    for gauge, value in totals.items():
        emit(gauge, value)
    for gauge, value_by_name in gauges.items():
        for tag, value in _sanitize_keys(value_by_name).items():
            emit(gauge, value, **{_TAG_BY_GAUGE.get(gauge, "feature"): tag})


def _sanitize_keys(value_by_name: dict[str, float]) -> dict[str, float]:
    """Sanitize the names. Those that collide get the highest value, so no failure is hidden."""
    ascending = sorted(value_by_name.items(), key=lambda item: item[1])
    return {_sanitize_tag(name): value for name, value in ascending}


def _sanitize_tag(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)[:_MAX_TAG_LENGTH]
