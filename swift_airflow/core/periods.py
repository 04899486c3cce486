"""The period type: an hour, a day, a week or a month in a time zone.

Airflow imports this module whenever it parses a DAG file, so it must load no numerical library.
"""

from calendar import monthrange
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, tzinfo
from typing import Literal, Self
from zoneinfo import ZoneInfo

from swift_airflow.exceptions import InputError

Frequency = Literal["hourly", "daily", "weekly", "monthly"]

UNIT_NAMES: dict[Frequency, str] = {
    "hourly": "hour",
    "daily": "day",
    "weekly": "week",
    "monthly": "month",
}
MEAN_DURATIONS: dict[Frequency, timedelta] = {
    "hourly": timedelta(hours=1),
    "daily": timedelta(days=1),
    "weekly": timedelta(days=7),
    "monthly": timedelta(days=365.25 / 12),
}
# Ends the label of the second of two hours with one wall-clock time: T01 < T01b < T02.
REPEATED_HOUR_SUFFIX = "b"


@dataclass(frozen=True, order=True)
class Period:
    """A span of time that holds one batch. Periods are compared by their first instant.

    A week or a month can start on any date, because a partition keeps the date that labels it.

    :param start: Its first instant, aware, in the monitor's time zone.
    """

    # Datetimes of one time zone are compared by wall-clock time, so a repeated hour would be equal
    # to the hour before it.
    timestamp: float = field(init=False, repr=False)
    start: datetime = field(compare=False)
    frequency: Frequency

    def __post_init__(self) -> None:
        object.__setattr__(self, "timestamp", self.start.timestamp())

    @classmethod
    def containing(
        cls, instant: datetime, frequency: Frequency, timezone: str | tzinfo | None = None
    ) -> Self:
        """Return the hour, day, ISO week or calendar month that contains `instant`.

        :param instant: If naive, a wall-clock time in `timezone`. A repeated one means its first
            occurrence unless `fold` is 1, and a skipped one is moved forward.
        :param timezone: None is UTC.
        """
        zone = load_timezone(timezone)
        local = _normalize(instant if instant.tzinfo else instant.replace(tzinfo=zone), zone)
        if frequency == "hourly":
            return cls(_normalize(local.replace(minute=0, second=0, microsecond=0), zone), "hourly")
        days_since_start = {"daily": 0, "weekly": local.weekday(), "monthly": local.day - 1}
        return cls.from_day(local.date() - timedelta(days_since_start[frequency]), frequency, zone)

    @classmethod
    def from_day(
        cls, day: date, frequency: Frequency = "daily", timezone: str | tzinfo | None = None
    ) -> Self:
        """Return the period that starts with the first instant of `day`."""
        zone = load_timezone(timezone)
        return cls(_normalize(datetime.combine(day, time(), zone), zone), frequency)

    @property
    def day(self) -> date:
        """The calendar date on which it starts."""
        return self.start.date()

    @property
    def label(self) -> str:
        """Its name in results: "2027-01-02T14" for an hour, and otherwise its first day."""
        if self.frequency != "hourly":
            return self.day.isoformat()
        suffix = REPEATED_HOUR_SUFFIX if self.start.fold else ""
        return f"{self.day.isoformat()}T{self.start.hour:02}{suffix}"

    @property
    def end(self) -> datetime:
        """The first instant of the next period."""
        return self.shift(1).start

    @property
    def duration(self) -> timedelta:
        """The elapsed time, such as 23 or 25 hours for a day with a clock change."""
        return timedelta(seconds=self.shift(1).timestamp - self.timestamp)

    def shift(self, count: int) -> Self:
        """Return the period that is `count` periods later, or earlier if `count` is negative."""
        zone = self.start.tzinfo
        if self.frequency == "hourly":
            # A clock change of 30 minutes makes an hour that is 30 or 90 minutes long.
            seconds = 3600 * count + (3599 if count < 0 else 0)
            instant = datetime.fromtimestamp(self.timestamp + seconds, UTC)
            if count and self.containing(instant, "hourly", zone) == self:
                instant += timedelta(minutes=30)
            return self.containing(instant, "hourly", zone)
        if self.frequency == "monthly":
            return self.from_day(_add_months(self.day, count), "monthly", zone)
        return self.from_day(
            self.day + count * MEAN_DURATIONS[self.frequency], self.frequency, zone
        )

    def count_periods_since(self, earlier: Period) -> int:
        """Return the elapsed time since the start of `earlier`, rounded to whole periods."""
        seconds = MEAN_DURATIONS[self.frequency].total_seconds()
        return round((self.timestamp - earlier.timestamp) / seconds)


def load_timezone(timezone: str | tzinfo | None) -> tzinfo:
    """Return the time zone with an IANA name, or UTC for None."""
    if not isinstance(timezone, str):
        return timezone or UTC
    try:
        return UTC if timezone.upper() == "UTC" else ZoneInfo(timezone)
    except KeyError, ValueError, OSError:
        raise InputError(
            f"timezone must be an IANA name, such as 'Europe/London'; got {timezone!r:.60}.",
            code="invalid_setting",
        ) from None


def _normalize(instant: datetime, zone: tzinfo) -> datetime:
    """Convert to `zone` through UTC, which moves a skipped time forward and recomputes `fold`."""
    # A subclass, such as pandas' or pendulum's, has its own rules for skipped and repeated times.
    return datetime.fromtimestamp(datetime.timestamp(instant), zone)


def _add_months(day: date, count: int) -> date:
    """Add calendar months. The last day of a month gives the last day of the other month."""
    year, month_index = divmod(day.year * 12 + day.month - 1 + count, 12)
    day_count = monthrange(year, month_index + 1)[1]
    is_last_day = day.day == monthrange(day.year, day.month)[1]
    return date(year, month_index + 1, day_count if is_last_day else min(day.day, day_count))
