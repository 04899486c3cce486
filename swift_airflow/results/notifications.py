"""The data types of notifications. DAG files import this module, so it must stay cheap."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Line:
    """A line of plain text. `url` links to the report of the model that it describes."""

    text: str
    url: str | None = None


@dataclass(frozen=True)
class Message:
    """A notification, independent of its channel.

    :param incident_key: Threads the emails of an incident, and deduplicates it in PagerDuty.
    :param links: URLs by title. The first is the main one.
    """

    subject: str
    lines: list[Line]
    incident_key: str
    links: dict[str, str] = field(default_factory=dict)
    is_resolution: bool = False


@dataclass(frozen=True, kw_only=True)
class Failure:
    """What a failed task tells its recipients.

    :param id: Identifies the task's attempt, so that reporting it twice has no effect.
    :param title: The kind of failure, such as "Drift".
    :param period: The label of the period that failed, or an empty string if it is unknown.
    :param since: The first period of the failure.
    :param summary: One sentence about the harm or the error, for a list of models.
    :param lines: The whole alert, without its headline.
    :param findings: What changed, by cause.
    :param changed_decisions: The estimated fraction of decisions that changed.
    :param relative_change: The change in predictions or in loss, relative to their usual size.
    """

    id: str
    model: str
    title: str
    period: str
    since: str
    headline: str
    summary: str
    lines: list[str]
    findings: dict[str, str] = field(default_factory=dict)
    report_url: str | None = None
    log_url: str | None = None
    changed_decisions: float | None = None
    relative_change: float = 0.0
