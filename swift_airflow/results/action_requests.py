"""Validate a user's request to take or undo an action. DAG files import this module."""

import re
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from swift_airflow.exceptions import InputError
from swift_airflow.results.actions import Action, ActionKind, Undo, format_timestamp

ALL_FEATURES = "all"
_MAX_REASON_LENGTH = 500
_MAX_USER_LENGTH = 200
_MAX_SILENCE = timedelta(days=366)
_DURATION = re.compile(r"(\d{1,6}) ?(m|mins?|minutes?|h|hours?|d|days?|w|weeks?)")
_ZONED_TIME = re.compile(r"(.*\d) ([A-Za-z][\w/+-]+)")
_DURATION_UNITS = {"m": "minutes", "h": "hours", "d": "days", "w": "weeks"}


@dataclass(frozen=True)
class ActionRequest:
    """A request to take an action, or to undo those of its kind. Applying it twice has no effect.

    :param features: `("all",)` is everything, which is the default of an acceptance. A silence
        covers what fails now, by default and with "all"; if nothing does, "all" is any failure.
    :param until: For a silence: a duration from `time`, such as 3d, or an ISO date or time.
    :param model: Required only if several models share a history.
    """

    kind: ActionKind
    user: str
    reason: str = ""
    period: str | None = None
    features: tuple[str, ...] = ()
    until: str | None = None
    is_undo: bool = False
    model: str | None = None
    time: datetime = field(default_factory=lambda: datetime.now(UTC))

    def __post_init__(self) -> None:
        for name, maximum in (("reason", _MAX_REASON_LENGTH), ("user", _MAX_USER_LENGTH)):
            if (length := len(getattr(self, name))) > maximum:
                message = f"{name} must have at most {maximum} characters; got {length:,}."
                raise InputError(message, code="invalid_argument")
            # A shell passes bytes that are not UTF-8 as surrogates, which cannot be stored.
            object.__setattr__(self, name, getattr(self, name).encode(errors="replace").decode())
        if self.kind == "silence" and not self.is_undo:
            parse_until(self.until, self.time, None, is_bounded=False)

    @property
    def timestamp(self) -> str:
        return format_timestamp(self.time)

    def is_source_of(self, action: Action) -> bool:
        """Return whether an earlier attempt of this request recorded `action`."""
        key = self.kind, self.user, self.timestamp
        return (action.kind, action.user, action.timestamp) == key

    def to_action(self) -> Action:
        features = () if ALL_FEATURES in self.features else tuple(sorted(set(self.features)))
        return Action(self.kind, self.user, self.timestamp, self.reason, self.period, features)

    def to_undo(self) -> Undo:
        return Undo(self.user, self.timestamp, self.reason)


def parse_until(
    text: str | None, now: datetime, timezone: str | None, is_bounded: bool = True
) -> str:
    """Return the end of a silence in UTC. A time without an offset is in `timezone`.

    :param is_bounded: Whether to refuse an end that is past, or more than a year ahead.
    """
    text = (text or "").strip()
    try:
        if match := _DURATION.fullmatch(text.lower()):
            end = now + timedelta(**{_DURATION_UNITS[match[2][0]]: int(match[1])})
        elif match := _ZONED_TIME.fullmatch(text):
            end, timezone = datetime.fromisoformat(match[1]), match[2]
        else:
            end = datetime.fromisoformat(text)
        end = end.replace(tzinfo=end.tzinfo or ZoneInfo(timezone or "UTC")).astimezone(UTC)
    except (ValueError, OverflowError, OSError, ZoneInfoNotFoundError) as error:
        raise InputError(
            "until (--until) must be a duration such as 12h, 3d or 2w, or a time such as "
            f"2027-01-15, 2027-01-15T09:00 or 2027-01-15 09:00 Europe/Paris; got {text!r:.60}.",
            code="invalid_argument",
        ) from error
    if is_bounded and not now < end <= now + _MAX_SILENCE:
        advice = "To stop monitoring a feature, add it to ignore." if end > now else "That is past."
        raise InputError(
            f"until (--until) must be within the next {_MAX_SILENCE.days} days; got "
            f"{end:%Y-%m-%d %H:%M} UTC. {advice}",
            code="invalid_argument",
        )
    return end.isoformat(timespec="seconds")
