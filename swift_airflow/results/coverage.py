"""The result of a coverage measurement: which injected incidents a monitor detects."""

from dataclasses import dataclass, field

MIN_BLIND_SPOT_IMPACT = 0.05  # The benchmarks count an incident from the same impact.
MAX_BLIND_SPOT_DETECTION_RATE = 0.5


@dataclass(frozen=True)
class IncidentCoverage:
    """The outcome of one kind of incident in one feature. Rates are fractions of the injections."""

    feature: str
    incident: str
    impact: float  # The mean absolute change of the margin / the margin's standard deviation.
    detection_rate: float  # The period fails and names the feature, or the other one of a swap.
    alert_rate: float  # The period fails, whatever it names.
    wrong_blame_rate: float  # The period names a feature that was not changed.
    is_blind_spot: bool
    injection_count: int  # The periods in which the incident changed a value.
    swapped_with: str | None = None


@dataclass(frozen=True)
class FalseAlertRate:
    """The periods that fail without an injection, at one sensitivity."""

    sensitivity: float
    alert_count: int
    rate: float


@dataclass(frozen=True)
class CoverageResult:
    """The incidents, with the blind spots first, and the false-alert rates."""

    model: str
    sensitivity: float  # At which the incidents were evaluated.
    period_count: int
    injected_periods: list[str]
    incidents: list[IncidentCoverage]
    false_alerts: list[FalseAlertRate]
    omitted_features: list[str] = field(default_factory=list)  # Used, but over the default limit.
    notes: list[str] = field(default_factory=list)


def is_blind_spot(impact: float, detection_rate: float) -> bool:
    """Return whether an incident changes predictions, and is missed at least half the time."""
    return impact >= MIN_BLIND_SPOT_IMPACT and detection_rate <= MAX_BLIND_SPOT_DETECTION_RATE


def get_priority_key(item: IncidentCoverage) -> tuple[bool, float, float]:
    """Return a sort key: blind spots first, then by descending undetected impact and impact."""
    return not item.is_blind_spot, -item.impact * (1 - item.detection_rate), -item.impact
