"""The compact summary of a result, and queries over a sequence of summaries."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import timedelta
from heapq import nlargest
from itertools import pairwise
from math import ceil
from typing import Any

from swift_airflow.core.history import AcceptedChanges
from swift_airflow.core.periods import MEAN_DURATIONS, Frequency, Period
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.periods import (
    compute_median_spacing,
    get_label_day,
    get_unit_name,
    is_hour_label,
    parse_label,
    parse_period,
)

_STATUSES_BY_SEVERITY = ("drift", "degraded", "insufficient_data", "ok", "missing")
_TOP_RATIO_COUNT = 16
_MAX_FILLED_GAP = timedelta(days=14)
_MAX_FILLED_PERIODS = 60  # A gap is filled up to the longer of these two limits.

# A failure continues across a gap of this time, or of this many periods.
_MAX_GAP = timedelta(days=7)
_MAX_GAP_PERIODS = 2.5
# A single interval is its own median, so it is capped: the longest gap is then about a month.
_MAX_SINGLE_INTERVAL = timedelta(days=14)
_SPACING_SAMPLE_SIZE = 45


@dataclass(frozen=True)
class ResultSummary:
    """A result reduced to what a timeline needs. It is small, because a result stores many.

    :param day: The period's calendar date, or its label if that is not a time.
    :param status: The result's status, or "missing".
    :param rows: The row count.
    :param value: For drift, the highest ratio of a check to its threshold. For loss, the mean loss.
    :param limit: The threshold of `value`.
    :param drifted_features: The failing features. For loss, the degraded features.
    :param reason: The reason for a failure.
    :param moved_features: The features that are far from the reference, but did not break.
    :param drifted_segments: The names of the failing segments.
    :param segment_features: The features that broke in those segments.
    :param failed_checks: The other failures, such as "row count".
    :param began: The first period of each failure. Set only on the oldest one that a result keeps.
    :param heat: The 16 highest ratios of a feature's check to its threshold, overall or in a
        segment.
    :param harm: The impact of a failure on the predictions, in English.
    :param metrics: For loss, the realized metrics.
    :param expected_metrics: The metrics estimated from the predictions.
    :param expected_bands: The lower and upper bound of each expected metric.
    :param accepted: The changes that were accepted on this day.
    :param model_version: The model's version.
    :param reference_id: The id of the stored reference.
    :param report_path: The path of the report.
    :param period: The period's label: "2027-01-02T14" for an hour, and otherwise equal to `day`.
    :param frequency: The reference's frequency, if it has one.
    :param timezone: The time zone of `period`. None is UTC.
    :param is_quiet: Whether it passed without an evaluation, as an hour that usually has few rows.
    :param is_silenced: Whether silences covered every failure when it was run.
    :param is_dismissed: Whether its failures are dismissed.
    """

    day: str
    status: str
    rows: int
    value: float | None
    limit: float | None
    drifted_features: list[str]
    reason: str
    moved_features: list[str] = field(default_factory=list)
    drifted_segments: list[str] = field(default_factory=list)
    segment_features: list[str] = field(default_factory=list)
    failed_checks: list[str] = field(default_factory=list)
    began: dict[str, str] = field(default_factory=dict)
    heat: dict[str, float] = field(default_factory=dict)
    harm: str = ""
    metrics: dict[str, float] = field(default_factory=dict)
    expected_metrics: dict[str, float] = field(default_factory=dict)
    expected_bands: dict[str, tuple[float, float]] = field(default_factory=dict)
    accepted: AcceptedChanges = field(default_factory=AcceptedChanges)
    model_version: str | None = None
    reference_id: str | None = None
    report_path: str | None = None
    period: str | None = None
    frequency: Frequency | None = None
    timezone: str | None = None
    is_quiet: bool = False
    is_silenced: bool = False
    is_dismissed: bool = False

    def __post_init__(self) -> None:
        set_period_and_day(self)

    @property
    def label(self) -> str:
        """The label that identifies and orders the result."""
        return self.period or self.day

    @property
    def unit(self) -> str:
        """The noun for its period in messages: "hour", "day", "week" or "month"."""
        return get_unit_name(self.period, self.frequency)

    @property
    def is_evaluated(self) -> bool:
        return self.status != "insufficient_data" and not self.is_quiet

    @property
    def failed(self) -> bool:
        return self.status not in ("ok", "missing")

    @property
    def broken_features(self) -> list[str]:
        """The features that fail overall or in a segment."""
        return list(dict.fromkeys(self.drifted_features + self.segment_features))

    @property
    def failure_names(self) -> list[str]:
        """The failing features and checks, or the status if a failed day has neither."""
        return (self.broken_features + self.failed_checks or [self.status]) if self.failed else []


def set_period_and_day(record: Any) -> None:
    """Derive a frozen record's `day` and `period` from each other.

    `period` counts only if it is an hour of `day` or there is no `day`, so `replace` can set `day`.
    """
    label = record.period if record.day in (None, "", get_label_day(record.period)) else None
    label = label or record.day
    object.__setattr__(record, "period", label or None)
    object.__setattr__(record, "day", get_label_day(label))


def select_worst(summaries: Iterable[ResultSummary]) -> ResultSummary:
    """Select the summary with the most severe status, and among those the highest value."""
    return min(
        summaries,
        key=lambda summary: (_STATUSES_BY_SEVERITY.index(summary.status), -(summary.value or 0)),
    )


def select_top_ratios(ratios: Mapping[str, float]) -> dict[str, float]:
    """Select the highest ratios, rounded up so that a ratio above 1 stays above 1."""
    names = nlargest(_TOP_RATIO_COUNT, ratios, key=ratios.__getitem__)
    return {name: ceil(ratios[name] * 100) / 100 for name in names}


def build_missing_summary(label: str) -> ResultSummary:
    """Build the placeholder for a period that has no result."""
    return ResultSummary(label, "missing", 0, None, None, [], "")


def fill_gaps(summaries: list[ResultSummary]) -> list[ResultSummary]:
    """Insert a "missing" summary for each period without a result, if the labels are increasing."""
    if len(summaries) < 2:
        return summaries
    latest = summaries[-1]
    labels = [summary.label for summary in summaries]
    periods = [period for label in labels if (period := _parse_in_timezone_of(latest, label))]
    if len(periods) < len(labels) or not all(
        a.timestamp < b.timestamp for a, b in pairwise(periods)
    ):
        return summaries
    spacing = get_spacing(labels, latest.frequency)
    max_count = max(_MAX_FILLED_PERIODS, _MAX_FILLED_GAP // spacing)
    filled = summaries[:1]
    for (previous, period), summary in zip(pairwise(periods), summaries[1:], strict=True):
        # Hours that follow a daily history do not fill its days.
        stride = max(round(spacing / MEAN_DURATIONS[previous.frequency]), 1)
        elapsed = replace(period, frequency=previous.frequency).count_periods_since(previous)
        for index in range(1, min(round(elapsed / stride), max_count)):
            filled.append(build_missing_summary(previous.shift(index * stride).label))
        filled.append(summary)
    return filled


def find_start_days(
    history: list[ResultSummary] | None,
    current_label: str | None,
    names: Iterable[str],
    get_names: Callable[[ResultSummary], Iterable[str]] = lambda summary: summary.failure_names,
) -> dict[str, str | None]:
    """Find, for each name, the first of the consecutive periods up to `current_label` that have it.

    :param history: Oldest first. If it is None, so is every start label.
    :param get_names: Returns the names that an earlier period has.
    """
    start_labels: dict[str, str | None] = dict.fromkeys(
        names, None if history is None else current_label
    )
    ongoing = set(start_labels)
    if not ongoing or not history:
        return start_labels
    for summary in iter_back_to_gap(history, current_label):
        if summary.is_dismissed:
            break
        if matching := ongoing.intersection(get_names(summary)):
            start_labels |= {name: summary.began.get(name, summary.label) for name in matching}
            ongoing = matching
        elif not summary.is_evaluated:  # It ends no failure, and can hold the failure's start.
            start_labels |= {name: summary.began[name] for name in ongoing & summary.began.keys()}
        else:
            break
    return start_labels


def truncate_summaries(summaries: list[ResultSummary], count: int) -> list[ResultSummary]:
    """Keep the latest `count` summaries. The oldest gets the start of each failure that is open."""
    if len(summaries) <= count:
        return summaries
    dropped, (oldest, *later) = summaries[:-count], summaries[-count:]
    names = set(oldest.failure_names)
    for summary in reversed([*dropped, oldest]):
        names.update(summary.failure_names, summary.began)
        if summary.is_evaluated:
            break
    starts = find_start_days(dropped, oldest.label, sorted(names))
    began = {
        name: start
        for name, start in starts.items()
        if start and (start != oldest.label or name in oldest.failure_names)
    }
    return [replace(oldest, began=began | oldest.began), *later]


def iter_back_to_gap(
    history: list[ResultSummary], current_label: str | None
) -> Iterator[ResultSummary]:
    """Yield the summaries, latest first, until a long gap, in which a failure may have ended."""
    labels = [summary.label for summary in history[-_SPACING_SAMPLE_SIZE:]]
    frequency = history[-1].frequency
    spacing = get_spacing([*labels, current_label or ""], frequency)
    if len(history) == 1 and not frequency:
        spacing = min(spacing, _MAX_SINGLE_INTERVAL)
    max_gap_seconds = max(_MAX_GAP, _MAX_GAP_PERIODS * spacing).total_seconds()
    later = parse_label(current_label)
    for summary in reversed(history):
        period = parse_label(summary.label)
        if later and period and later.timestamp - period.timestamp > max_gap_seconds:
            return
        yield summary
        later = period


def get_spacing(labels: list[str], frequency: Frequency | None) -> timedelta:
    """Return the interval between periods: that of `frequency`, or else the labels' median."""
    if frequency or is_hour_label(labels[-1]):
        return MEAN_DURATIONS[frequency or "hourly"]
    timestamps = [period.timestamp for label in labels if (period := parse_label(label))]
    return compute_median_spacing(timestamps) or MEAN_DURATIONS["daily"]


def _parse_in_timezone_of(summary: ResultSummary, label: str) -> Period | None:
    try:
        return parse_period(label, summary.frequency, summary.timezone)
    except (
        InputError
    ):  # The hour was labelled in another time zone, and does not exist in this one.
        return None
