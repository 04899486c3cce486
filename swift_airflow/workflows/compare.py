"""Compare a challenger model with a reference's champion, on the same labelled rows."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from swift_airflow.artifacts.references import load_reference
from swift_airflow.artifacts.results import write_result
from swift_airflow.core.loss.accumulator import (
    LabelledRows,
    LossAccumulator,
    compute_scores_and_losses,
)
from swift_airflow.core.loss.paired import PairedRows, ServedRows
from swift_airflow.core.loss.policy import MIN_SEGMENT_ROWS
from swift_airflow.core.loss.statistics import MAX_SEGMENTS
from swift_airflow.core.loss.training_data import is_training_sample
from swift_airflow.core.reference import Reference
from swift_airflow.core.rows import Grouping, Segment
from swift_airflow.core.settings import EvaluationSettings, FitSettings
from swift_airflow.core.stats.metrics import get_task_type
from swift_airflow.core.stats.sampling import BottomKSample
from swift_airflow.core.trees.model import Model
from swift_airflow.core.trees.objective import compute_prediction_losses, get_loss_name
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.settings import SettingOverrides
from swift_airflow.report.loss.comparison import ComparisonResult, select_winner
from swift_airflow.results.comparison import GroupComparison
from swift_airflow.sources.periods import resolve_periods_or_none
from swift_airflow.sources.stream import RowStream
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.paths import PathLike, normalize_path
from swift_airflow.workflows.arguments import resolve_settings
from swift_airflow.workflows.evaluate_loss import validate_model_has_loss
from swift_airflow.workflows.fit import convert_model_source, resolve_model_source
from swift_airflow.workflows.labels import LabelConfig, build_labelled_stream, with_default_label
from swift_airflow.workflows.output import OutputConfig
from swift_airflow.workflows.periods import get_frequency
from swift_airflow.workflows.workspace import Workspace

MAX_COMPARED_VALUES = 1_000_000  # Rows times outputs. More rows are sampled.
_STATUS_BY_WINNER = {"challenger": "ok", "champion": "degraded", None: "insufficient_data"}


class Challenger(NamedTuple):
    """The second model of a comparison.

    :param model: Anything that a fit takes, a converted model, or None with `prediction_column`.
    :param settings: How to read the model. With `prediction_column`, the model is not read.
    """

    model: object
    settings: FitSettings


@dataclass(frozen=True, eq=False)
class _ScoredRows:
    """A sample of the labelled rows, with one model's output. Each array has the rows first."""

    labels: np.ndarray
    scores: np.ndarray
    losses: np.ndarray  # NaN without a prediction.
    periods: Grouping[str] | None
    segments: list[Grouping[Segment]]
    labelled_row_count: int
    sample: LabelledRows | None  # With bucket indices. None for logged predictions.


def run_comparison(
    workspace: Workspace,
    reference_path: PathLike,
    challenger: Challenger,
    data_path: PathLike,
    labels: LabelConfig,
    period_column: str | None,
    output_path: PathLike | None,
    overrides: SettingOverrides | None = None,
) -> ComparisonResult:
    """Compare the models on files, and write the result if there is an `output_path`."""
    data_path = normalize_path(data_path)
    output = OutputConfig(output_path)
    output.validate_no_overlap([data_path, *filter(None, [labels.path])])
    stored = load_reference(workspace.filesystem, normalize_path(reference_path))
    reference = stored.reference
    settings = resolve_settings(reference, overrides or {})
    files = workspace.open_files(data_path, reference.timezone)
    stream = build_labelled_stream(workspace, reference, files, period_column, labels, settings)
    result = compare_models(workspace.filesystem, reference, challenger, stream, settings)
    result = replace(result, reference_id=stored.id)
    if output.output_directory is None:
        return result
    directory = output.output_directory
    return write_result(workspace.filesystem, result, ComparisonResult.to_html, directory)


def compare_models(
    filesystem: FileSystem,
    reference: Reference,
    challenger: Challenger,
    stream: RowStream,
    settings: EvaluationSettings,
) -> ComparisonResult:
    """Compare the models on the champion's `stream` of labelled rows."""
    model = reference.model
    validate_model_has_loss(reference)
    stream = with_default_label(stream, settings)
    name, challenger_stream = _build_challenger_stream(filesystem, challenger, stream)
    if names := challenger.settings.segment_by:
        segments = {name: stream.auxiliary_columns.segments.get(name, []) for name in names}
        stream = replace(
            stream, auxiliary_columns=replace(stream.auxiliary_columns, segments=segments)
        )
    stream = stream.with_period_scheme(get_frequency(reference), reference.timezone)
    first, second = (_score_rows(item, reference.seed) for item in (stream, challenger_stream))
    other = challenger_stream.model
    losses = second.losses
    if (
        get_loss_name(other.objective) != get_loss_name(model.objective)
        or other.objective.parameter != model.objective.parameter
    ):
        with np.errstate(invalid="ignore", divide="ignore"):
            losses = compute_prediction_losses(model.objective, second.scores, second.labels)
    threshold = settings.decision_threshold
    own_threshold = None if other is model else other.decision_threshold
    labels, period_ranks = _rank_periods(first, stream)
    rows = PairedRows(
        get_task_type(model.objective, model.output_count),
        first.labels,
        period_ranks,
        ServedRows(first.scores, first.losses, threshold),
        ServedRows(second.scores, losses, threshold if own_threshold is None else own_threshold),
    )
    is_paired = np.isfinite(first.losses + losses)
    if is_paired.sum() < settings.min_rows:
        raise InputError(
            f"A comparison needs min_rows={settings.min_rows} rows with a label and both models' "
            f"predictions; got {is_paired.sum()}.",
            code="too_few_labels",
        )

    def compare_group(name: str, indices: np.ndarray, alpha: float) -> GroupComparison:
        return GroupComparison(name, len(indices), rows.compare_metrics(indices, alpha))

    paired = np.flatnonzero(is_paired)
    overall = compare_group("all", paired, settings.alpha)
    periods = [
        compare_group(label, paired[indices], settings.alpha)
        for label, indices in Grouping(labels, period_ranks[paired]).iter_groups()
        if len(labels) > 1 and len(indices) >= settings.min_rows
    ]
    members = _list_segments(first.segments, paired)
    by_segment = [compare_group(*item, settings.alpha / len(members)) for item in members]
    by_segment.sort(key=lambda group: -group.metrics[0].difference)
    loss = overall.metrics[0]
    winning_model, sample = (model, first.sample) if loss.difference > 0 else (other, second.sample)
    lead = abs(loss.difference) / max(loss.champion, loss.challenger, 1e-300)
    is_memorized = bool(loss.winner and sample and is_training_sample(winning_model, sample, lead))
    loss_name = get_loss_name(model.objective)
    winner, reason = select_winner(overall, loss_name, is_memorized)
    return ComparisonResult(
        status=_STATUS_BY_WINNER[winner],
        model=reference.name,
        model_version=model.version,
        challenger=name,
        challenger_version=None if other is model else other.version,
        winner=winner,
        reason=reason,
        loss_name=loss_name,
        alpha=settings.alpha,
        overall=overall,
        periods=periods,
        segments=by_segment,
        worse_segments=[
            group.name for group in by_segment if group.metrics[0].winner == "champion"
        ],
        notes=stream.notes + _build_notes(first, len(paired)),
    )


def _build_challenger_stream(
    filesystem: FileSystem, challenger: Challenger, stream: RowStream
) -> tuple[str, RowStream]:
    """Return the challenger's name, and its stream of the same rows and labels."""
    settings, model, champion = challenger.settings, challenger.model, stream.model
    columns = replace(
        stream.auxiliary_columns, predictions=settings.prediction_columns, segments={}
    )
    stream = replace(stream, period_column=None, auxiliary_columns=columns)
    if settings.prediction_columns:
        if len(settings.prediction_columns) < champion.output_count:
            message = f"prediction_column must name {champion.output_count} columns, one per class."
            raise InputError(message, code="invalid_setting")
        return settings.name or settings.prediction_columns[-1], stream
    if model is None:
        raise InputError(
            "The challenger needs a model or a prediction_column.", code="invalid_argument"
        )
    name = "challenger"
    if not isinstance(model, Model):
        source = resolve_model_source(filesystem, model, settings)
        name = source.name if source.fingerprint else name
        model = convert_model_source(source, stream.source, None, None, settings).model
    if not model.is_exact:
        raise InputError(
            "The challenger cannot be read exactly. Add its predictions to the data, and name them "
            "as its prediction_column.",
            code="surrogate_needs_predictions",
        )
    _validate_same_task(champion, model)
    columns = replace(columns, offset=settings.offset_column)
    return settings.name or name, replace(stream, model=model, auxiliary_columns=columns)


def _validate_same_task(champion: Model, challenger: Model) -> None:
    first, second = champion.objective, challenger.objective
    tasks = [get_task_type(model.objective, model.output_count) for model in (champion, challenger)]
    has_other_classes = first.classes and second.classes and first.classes != second.classes
    has_other_scale = second.loss is None or (first.loss == "hinge") != (second.loss == "hinge")
    if (
        tasks[0] != tasks[1]
        or champion.output_count != challenger.output_count
        or has_other_classes
        or has_other_scale
    ):
        raise InputError(
            "The two models must predict the same classes or quantity, on the same scale; got the "
            f"objectives {first.name} and {second.name}, with {champion.output_count} and "
            f"{challenger.output_count} outputs.",
            code="incomparable_models",
        )


def _score_rows(stream: RowStream, seed: int) -> _ScoredRows:
    """The sample depends only on the rows' positions, so both models get the same one."""
    model = stream.model
    sample = BottomKSample(MAX_COMPARED_VALUES // model.output_count, seed)
    accumulator = LossAccumulator(model, 1, seed)
    labelled_row_count = 0
    for chunk in stream:
        assert chunk.labels is not None
        labelled = np.flatnonzero(~np.isnan(chunk.labels))
        labelled_row_count += len(labelled)
        rows = chunk.take(labelled[sample.find_candidates(chunk.positions[labelled])])
        bucket_indices = rows.find_buckets(model)
        scores, losses = compute_scores_and_losses(model, rows, bucket_indices)
        groups = [grouping.indices for grouping in filter(None, [rows.periods, *rows.segments])]
        sample.add(rows.positions, np.asarray(rows.labels), scores, losses, *groups)
        if rows.logged_predictions is None:
            accumulator.add(replace(rows, periods=None, segments=[]), bucket_indices)
    if not labelled_row_count:
        raise InputError("No row has a label, so no model has a loss.", code="too_few_labels")
    _, labels, scores, losses, *groups = sample.get_columns()
    periods = chunk.periods and Grouping(chunk.periods.keys, groups.pop(0))
    segments = [
        Grouping(item.keys, indices) for item, indices in zip(chunk.segments, groups, strict=True)
    ]
    explained = accumulator.get_sample() if accumulator.labelled_row_count else None
    return _ScoredRows(labels, scores, losses, periods, segments, labelled_row_count, explained)


def _rank_periods(rows: _ScoredRows, stream: RowStream) -> tuple[list[str], np.ndarray]:
    """Return the periods' labels in order of time, and each row's index into them."""
    if rows.periods is None:
        return [""], np.zeros(len(rows.labels), np.int64)
    scheme = stream.period_scheme
    periods = resolve_periods_or_none(rows.periods.keys, scheme.frequency, scheme.timezone)
    rank_by_key = {key: rank for rank, key in enumerate(periods)}
    ranks = np.array([rank_by_key[key] for key in rows.periods.keys])
    labels = [period.label if period else key for key, period in periods.items()]
    return labels, ranks[rows.periods.indices]


def _list_segments(
    groupings: list[Grouping[Segment]], paired: np.ndarray
) -> list[tuple[str, np.ndarray]]:
    """List the name and the row indices of each column's largest segments."""
    members = []
    for grouping in groupings:
        groups = sorted(grouping.take(paired).iter_groups(), key=lambda item: -len(item[1]))
        members += [
            (segment.name, paired[indices])
            for segment, indices in groups[:MAX_SEGMENTS]
            if len(indices) >= MIN_SEGMENT_ROWS
        ]
    return members


def _build_notes(rows: _ScoredRows, paired_count: int) -> list[str]:
    notes = []
    if len(rows.labels) < rows.labelled_row_count:
        notes.append(f"A sample of the {rows.labelled_row_count:,} labelled rows was compared.")
    if unpaired_count := len(rows.labels) - paired_count:
        notes.append(
            f"{unpaired_count:,} rows lack a valid prediction of one model, and are left out."
        )
    return notes
