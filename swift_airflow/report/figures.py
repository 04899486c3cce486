"""The public plotting functions. A notebook displays a `Figure`, and `save` writes it."""

from collections.abc import Sequence
from dataclasses import replace

from swift_airflow.core.history import AcceptedChanges
from swift_airflow.report.charts import render_score_chart, render_timeline_chart
from swift_airflow.report.drift.result import DriftResult
from swift_airflow.report.loss.result import LossResult
from swift_airflow.report.model_page import LinkResolver, render_model_page
from swift_airflow.report.result import DailyResult, Result
from swift_airflow.report.svg import Figure
from swift_airflow.results.history import build_history


def plot_scores(
    result: DriftResult,
    other: DriftResult | None = None,
    labels: tuple[str, str] | None = None,
    top: int = 10,
) -> Figure:
    """Plot the worst features as multiples of their thresholds.

    :param result: A drift result.
    :param other: A second result to plot beside it.
    :param labels: The legend labels of the two results. By default, their periods.
    :param top: The number of features to plot.
    """
    if other is None:
        return result.render_chart(top)
    labels = labels or (result.period or "first", other.period or "second")
    return render_score_chart(result.build_score_bars(), top, other.build_score_bars(), labels)


def plot_timeline(results: Result | Sequence[DailyResult]) -> Figure:
    """Plot each period's highest ratio to a threshold, or its mean loss.

    :param results: A result with its history, a backtest, or a list of results, oldest first.
    """
    if not isinstance(results, Sequence):
        return results.render_timeline_chart()
    summaries = [
        replace(result.to_summary(), period=result.period or str(number))
        for number, result in enumerate(results, 1)
    ]
    return render_timeline_chart(summaries, any(result.is_loss for result in results))


def model_page(results: Sequence[DailyResult], link: LinkResolver = lambda day: None) -> str:
    """Render the page of all of a model's periods as HTML.

    :param results: Its drift results, its loss results or both; each kind oldest first.
    :param link: Returns the URL of a report, from its summary's `period`, `day`,
        `status` and `report_path`.
    """
    drift = build_history(results, DriftResult, None, AcceptedChanges()).summaries or []
    loss = build_history(results, LossResult, None, AcceptedChanges()).summaries or []
    return render_model_page(drift, loss, results[-1].model if results else "", link)


def plot_loss(result: LossResult, top: int = 10) -> Figure:
    """Plot the loss that each feature and the label distribution added.

    :param result: A loss result.
    :param top: The number of features to plot.
    """
    return result.render_chart(top)


def plot_loss_parts(result: LossResult, top: int = 6) -> Figure:
    """Plot each feature's loss-lowering and loss-raising attributions, beside the reference's.

    :param result: A loss result.
    :param top: The number of features to plot.
    """
    return result.render_parts_chart(top)


def plot_loss_monitoring(result: LossResult, feature: str | None = None) -> Figure:
    """Plot a feature's loss attribution over time, with its change point.

    :param result: A loss result.
    :param feature: The feature's name. By default, the worst feature.
    """
    return result.render_series_chart(feature)
