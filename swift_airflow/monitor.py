"""SWIFTMonitor: the Python interface, which runs the operators' workflows on data in memory."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import date
from typing import TYPE_CHECKING, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.utils.validation import check_is_fitted

from swift_airflow.artifacts.references import load_reference, save_reference
from swift_airflow.artifacts.transformed_rows import list_output_names
from swift_airflow.core.drift_detector import DriftDetector
from swift_airflow.core.periods import Frequency
from swift_airflow.core.reference import Reference
from swift_airflow.core.settings import EvaluationSettings, FitSettings
from swift_airflow.exceptions import InputError
from swift_airflow.parsing.settings import get_setting_values, validate_settings
from swift_airflow.report.backtest import BacktestResult
from swift_airflow.report.coverage import build_coverage_frame
from swift_airflow.report.drift.result import DriftResult
from swift_airflow.report.loss.comparison import ComparisonResult
from swift_airflow.report.loss.result import LossResult
from swift_airflow.report.messages import build_excluded_period_notes
from swift_airflow.report.result import DailyResult
from swift_airflow.report.svg import Figure
from swift_airflow.results.history import History, build_history
from swift_airflow.sources.frames import FrameSource
from swift_airflow.storage.filesystem import FileSystem
from swift_airflow.storage.paths import PathLike, normalize_path
from swift_airflow.workflows import in_memory
from swift_airflow.workflows.affected_rows import find_affected_frame_rows
from swift_airflow.workflows.arguments import (
    parse_accept_argument,
    resolve_settings,
    validate_feature_names,
)
from swift_airflow.workflows.backtest import backtest_stream
from swift_airflow.workflows.compare import Challenger, compare_models
from swift_airflow.workflows.coverage import CoverageOptions, measure_coverage
from swift_airflow.workflows.evaluate_drift import evaluate_drift
from swift_airflow.workflows.evaluate_loss import (
    build_loss_detector,
    count_labelled_batch,
    evaluate_loss,
)
from swift_airflow.workflows.fit import fit_from_source, resolve_model_source
from swift_airflow.workflows.in_memory import TableLike
from swift_airflow.workflows.labels import with_default_label
from swift_airflow.workflows.periods import build_origin, get_frequency, resolve_argument_label
from swift_airflow.workflows.worst_rows import rank_rows

if TYPE_CHECKING:
    import shap


class SWIFTMonitor(TransformerMixin, BaseEstimator, auto_wrap_output_keys=None):  # type: ignore[call-arg]
    """Measure drift in units of its effect on a model, and attribute loss to features.

    Every parameter after `model` is a setting. `set_params` can change the evaluation settings
    after fitting. Data is a pandas or Polars frame, an Arrow table or a NumPy array, with the shape
    (rows, columns).

    :param model: A trained model, the path of its file or directory, or an MLflow URI. With None,
        the model is known only by its `prediction_column`.
    :ivar feature_names_in_: The feature names, (features,).
    :ivar n_features_in_: The feature count.
    :ivar importances_: Each feature's fraction of the total mean absolute SHAP value.
    :ivar bucket_sets_: Each feature's buckets, with their mean SHAP values.
    :ivar frequency_: The reference's frequency, given or inferred. None if it has none.
    :ivar fidelity_: 1.0 for a model that is read exactly, or else its surrogate's held-out R².
    """

    def __init__(
        self,
        model: object = None,
        order: int = EvaluationSettings.order,
        n_permutations: int = EvaluationSettings.n_permutations,
        alpha: float = EvaluationSettings.alpha,
        correction: str = EvaluationSettings.correction,
        n_synthetic: int = FitSettings.n_synthetic,
        random_state: int | None = FitSettings.random_state,
        *,
        name: str | None = None,
        features: Sequence[str] | None = None,
        categories: Mapping[str, Sequence[str | int | float | bool]] | None = None,
        missing: float | None = None,
        prediction_column: str | Sequence[str] | None = None,
        offset_column: str | None = None,
        served_without_offset: bool = False,
        input_dtype: Literal["float32", "float64"] | None = None,
        id_column: str | None = None,
        segment_by: str | Sequence[str] | None = None,
        frequency: Frequency | None = None,
        timezone: str | None = None,
        background_size: int = FitSettings.background_size,
        allow_pickle: bool = FitSettings.allow_pickle,
        sensitivity: float = EvaluationSettings.sensitivity,
        limits: Mapping[str, float] | None = None,
        ignore: str | Sequence[str] | None = None,
        fail_on_moved: bool = EvaluationSettings.fail_on_moved,
        special_periods: Mapping[str, str] | None = None,
        min_rows: int = EvaluationSettings.min_rows,
        min_label_share: float = EvaluationSettings.min_label_share,
        decision_threshold: float | None = None,
        metric_limits: Mapping[str, float] | None = None,
        loss_limits: Mapping[str, float] | None = None,
        labels_due_days: int = EvaluationSettings.labels_due_days,
        label_maturity_days: int | None = None,
        default_label: str | int | float | bool | None = None,
        label_time_column: str | None = None,
    ) -> None:
        self.model = model
        self.order = order
        self.n_permutations = n_permutations
        self.alpha = alpha
        self.correction = correction
        self.n_synthetic = n_synthetic
        self.random_state = random_state
        self.name = name
        self.features = features
        self.categories = categories
        self.missing = missing
        self.prediction_column = prediction_column
        self.offset_column = offset_column
        self.served_without_offset = served_without_offset
        self.input_dtype = input_dtype
        self.id_column = id_column
        self.segment_by = segment_by
        self.frequency = frequency
        self.timezone = timezone
        self.background_size = background_size
        self.allow_pickle = allow_pickle
        self.sensitivity = sensitivity
        self.limits = limits
        self.ignore = ignore
        self.fail_on_moved = fail_on_moved
        self.special_periods = special_periods
        self.min_rows = min_rows
        self.min_label_share = min_label_share
        self.decision_threshold = decision_threshold
        self.metric_limits = metric_limits
        self.loss_limits = loss_limits
        self.labels_due_days = labels_due_days
        self.label_maturity_days = label_maturity_days
        self.default_label = default_label
        self.label_time_column = label_time_column

    def fit(
        self, X_ref: TableLike, y: ArrayLike | None = None, periods: ArrayLike | None = None
    ) -> Self:
        """Fit the reference, and return the monitor. The fit's notes are issued as warnings.

        :param X_ref: The reference rows, with any columns of predictions, offsets and segments.
        :param y: Their labels, (rows,). The loss verdict and expected metrics require them.
        :param periods: Each row's date, timestamp or other label, (rows,). Without them,
            thresholds are fixed.
        """
        settings = validate_settings(FitSettings(), get_setting_values(self, FitSettings))
        evaluation_settings = self._validate_evaluation_settings()
        model_source = resolve_model_source(FileSystem(), self.model, settings)
        source = FrameSource(X_ref, y, periods)
        period_column, label_column = in_memory.get_period_and_label_columns(y, periods)
        reference = fit_from_source(
            model_source, source, period_column, label_column, settings, evaluation_settings
        )
        resolve_settings(reference, {})  # Reports a misspelled feature before the first test.
        for note in reference.notes + build_excluded_period_notes(reference):
            warnings.warn(note, stacklevel=2)
        return self._set_reference(reference)

    def test(
        self,
        X: TableLike,
        X_compare: TableLike | None = None,
        *,
        period: str | int | date | None = None,
        day: str | int | date | None = None,
        history: Sequence[DailyResult] | None = None,
        accept: bool | str | Sequence[str] = False,
    ) -> DriftResult:
        """Evaluate one period's rows for drift.

        :param X: The rows.
        :param X_compare: Rows to compare with, instead of the reference's.
        :param period: Their period: a label such as "2027-01-02T14", a date, a timestamp within it,
            or any other label. It must have the reference's frequency.
        :param day: The same as `period`, for a daily monitor.
        :param history: Earlier results, oldest first. With them, gradual drift is reported as
            "moved", and does not fail the day.
        :param accept: Makes this period the new baseline: True for everything, or feature names.
        """
        reference = self._reference
        detector = DriftDetector(reference, self._resolve_settings())
        origin = build_origin(reference, resolve_argument_label(reference, period, day))
        earlier = self._build_history(history, DriftResult, origin.period, accept)
        batch = in_memory.count_frame(reference, X)
        comparison_batch = in_memory.count_optional_frame(reference, X_compare)
        result = evaluate_drift(detector, batch, origin, earlier, comparison_batch, file_paths={})
        return earlier.annotate_result(result)

    def find_affected_rows(self, X: TableLike, result: DriftResult) -> np.ndarray:
        """Return a boolean array, (rows,), of the rows that a result's failures affect.

        They are those of `result.affected_rows_sql`. Where no predicate fits, as after a wrong
        join, the rows are ranked, and the estimated fraction of them is selected.

        :param X: The rows that were tested. A predicate applies to any others too.
        :param result: Their result. One that passed affects no rows.
        """
        return find_affected_frame_rows(self._reference, X, result)

    def test_loss(
        self,
        X: TableLike,
        y: ArrayLike,
        periods: ArrayLike | None = None,
        *,
        period: str | int | date | None = None,
        day: str | int | date | None = None,
        history: Sequence[DailyResult] | None = None,
        accept: bool | str | Sequence[str] = False,
        label_age_days: int | None = None,
    ) -> LossResult:
        """Evaluate one period's loss. The monitor must have been fitted with labels.

        :param X: The rows.
        :param y: Their labels, (rows,). A null label has not arrived yet.
        :param periods: Each row's hour or other label, (rows,), to locate the onset of a rise.
        :param period: Their period: a label such as "2027-01-02T14", a date, a timestamp within it,
            or any other label. It must have the reference's frequency.
        :param day: The same as `period`, for a daily monitor.
        :param history: Earlier loss results, oldest first.
        :param accept: Makes this period the new baseline: True for everything, or feature names.
        :param label_age_days: The days from the period to the time of `y`, which matter below
            `label_maturity_days`. By default, up to today.
        """
        if y is None:
            raise InputError("y must hold the labels; got None.", code="invalid_argument")
        reference = self._reference
        detector = build_loss_detector(reference, self._resolve_settings())
        origin = build_origin(reference, resolve_argument_label(reference, period, day))
        earlier = self._build_history(history, LossResult, origin.period, accept)
        stream = in_memory.stream_frame(reference, X, y, periods)
        labelled = count_labelled_batch(reference, stream, detector.settings)
        result = evaluate_loss(
            reference, detector, labelled, origin, earlier, label_age_days=label_age_days
        )
        return earlier.annotate_result(result)

    def find_worst_rows(self, X: TableLike, y: ArrayLike, limit: int = 20) -> pd.DataFrame:
        """Find the rows with the highest loss, worst first. A pandas index is kept.

        The columns are `row` (from 1), any `id_column`, `label`, `prediction`, `loss`, `raised_by`.

        :param X: The rows.
        :param y: Their labels, (rows,).
        :param limit: The maximum number of rows.
        """
        stream = in_memory.stream_frame(self._reference, X, y)
        stream = replace(stream, extra_columns=[self.id_column] if self.id_column else [])
        stream = with_default_label(stream, self._resolve_settings())
        frame = rank_rows(self._reference, stream, limit).to_pandas().drop(columns="file")
        return frame.set_axis(X.index[frame.row - 1]) if isinstance(X, pd.DataFrame) else frame

    def compare(
        self, challenger: object, X: TableLike, y: ArrayLike, periods: ArrayLike | None = None
    ) -> ComparisonResult:
        """Compare another model with this monitor's, on rows that neither was trained on.

        :param challenger: A model, its path, or a `SWIFTMonitor` with its fit settings, such as
            `SWIFTMonitor(prediction_column="shadow_score")`. That need not be fitted.
        :param X: The rows, with the features of both models.
        :param y: Their labels, (rows,). Rows with a null label are left out.
        :param periods: Each row's date, timestamp or other label, (rows,).
        """
        if y is None:
            raise InputError("y must hold the labels; got None.", code="invalid_argument")
        other = challenger if isinstance(challenger, SWIFTMonitor) else SWIFTMonitor(challenger)
        settings = validate_settings(FitSettings(), get_setting_values(other, FitSettings))
        model = other.reference_.model if hasattr(other, "reference_") else other.model
        stream = in_memory.stream_frame(self._reference, X, y, periods)
        arguments = self._reference, Challenger(model, settings), stream, self._resolve_settings()
        return compare_models(FileSystem(), *arguments)

    def backtest(
        self, X: TableLike, periods: ArrayLike, y: ArrayLike | None = None
    ) -> BacktestResult:
        """Evaluate each period in order, with the earlier ones as its history.

        :param X: The rows of all the periods.
        :param periods: Each row's date, timestamp or other label, (rows,).
        :param y: Their labels, (rows,), to replay the loss verdict too.
        """
        stream = in_memory.stream_frame(self._reference, X, y, periods)
        return backtest_stream(self._reference, stream, self._resolve_settings(), y is not None)

    def measure_coverage(
        self,
        X: TableLike,
        periods: ArrayLike,
        *,
        features: str | Sequence[str] | None = None,
        incidents: str | Sequence[str] | None = None,
        injection_count: int | None = None,
        sensitivities: Sequence[float] | None = None,
    ) -> pd.DataFrame:
        """Inject incidents into past periods, and measure how often each is detected.

        The frame has a row for each `feature` and `incident`, with its `impact` on predictions and
        its `detection_rate`, blind spots first. `attrs["false_alert_rates"]` maps each sensitivity
        to the fraction of periods that fail without an injection. Notes are issued as warnings.

        :param X: The rows of periods without incidents, which follow the reference.
        :param periods: Each row's date, timestamp or other label, (rows,).
        :param features: The features to inject into. By default, the 20 most important.
        :param incidents: The kinds of incident, such as "offset". By default, all.
        :param injection_count: The number of periods that get each incident. By default, 6.
        :param sensitivities: Those whose false alerts are counted, besides the monitor's own. By
            default, 0.5, 1, 1.5 and 2.
        """
        if periods is None:
            raise InputError("periods must label each row; got None.", code="invalid_argument")
        stream = in_memory.stream_frame(self._reference, X, None, periods)
        options = CoverageOptions(features, incidents, injection_count, sensitivities)
        result = measure_coverage(self._reference, stream, self._resolve_settings(), options)
        for note in result.notes:
            warnings.warn(note, stacklevel=2)
        return build_coverage_frame(result)

    def transform(self, X: TableLike) -> pd.DataFrame:
        """Replace each value by its bucket's mean SHAP value, (rows, features).

        :param X: The rows. A pandas index is kept. For multiclass the columns are (feature, class).
        """
        return in_memory.transform_frame(self._reference, X)

    def score(self, X: TableLike, X_compare: TableLike | None = None) -> dict[str, float]:
        """Compute each feature's distance from the reference, in units of the margin.

        :param X: The rows.
        :param X_compare: Rows to compare with, instead of the reference's.
        """
        settings = self._validate_evaluation_settings()
        return in_memory.compute_scores(self._reference, X, X_compare, settings)

    def bootstrap_thresholds(self, rows: int, n_bootstrap: int = 1000) -> dict[str, float]:
        """Compute, by feature, the score that a reference sample exceeds with probability `alpha`.

        :param rows: The sample size.
        :param n_bootstrap: The number of samples to draw.
        """
        settings = self._validate_evaluation_settings()
        return in_memory.compute_bootstrap_thresholds(self._reference, rows, n_bootstrap, settings)

    def explain_loss(
        self, X: TableLike, y: ArrayLike, background: TableLike | None = None
    ) -> shap.Explanation:
        """Attribute each row's loss to the features. The `values` are (rows, features).

        :param X: The rows.
        :param y: Their labels, (rows,), none of them null.
        :param background: The background rows. By default, those that the fit stored.
        """
        return in_memory.explain_loss(self._reference, X, y, background)

    def plot_buckets(
        self, feature: str, X: TableLike | None = None, X_compare: TableLike | None = None
    ) -> Figure:
        """Plot the reference's fraction of rows and mean SHAP value in each range of a feature.

        :param feature: A feature that the model splits on.
        :param X: Rows whose fractions are plotted too.
        :param X_compare: Rows to plot instead of the reference's.
        """
        return in_memory.plot_buckets(self._reference, feature, X, X_compare)

    def save(self, path: PathLike) -> str:
        """Store the reference, for `load` or the operators, and return the reference's own path.

        :param path: The directory for references, local or in S3.
        """
        reference = replace(self._reference, settings=self._validate_evaluation_settings())
        return save_reference(FileSystem(), normalize_path(path), reference).path

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Load a fitted monitor, which needs no model.

        :param path: A reference's own path, or the directory for references, for the latest one.
        """
        reference = load_reference(FileSystem(), normalize_path(path)).reference
        monitor = cls(
            name=reference.name,
            frequency=reference.frequency,
            timezone=reference.timezone,
            **asdict(reference.settings),
        )
        return monitor._set_reference(reference)

    def get_feature_names_out(self, input_features: ArrayLike | None = None) -> np.ndarray:
        """Return the names of `transform`'s columns. For multiclass they are `feature[class]`.

        :param input_features: Ignored; scikit-learn passes it.
        """
        return np.array(list_output_names(self._reference.model), object)

    def __sklearn_clone__(self) -> Self:
        # The default clone would also reset the trained model.
        return type(self)(**self.get_params(deep=False))

    @property
    def _reference(self) -> Reference:
        check_is_fitted(self)
        return self.reference_

    def _validate_evaluation_settings(self) -> EvaluationSettings:
        return validate_settings(EvaluationSettings(), get_setting_values(self, EvaluationSettings))

    def _resolve_settings(self) -> EvaluationSettings:
        return resolve_settings(self._reference, asdict(self._validate_evaluation_settings()))

    def _build_history(
        self,
        results: Sequence[DailyResult] | None,
        result_type: type[DailyResult],
        label: str | None,
        accept: object,
    ) -> History:
        accepted = parse_accept_argument(accept)
        validate_feature_names("accept", accepted.features, self._reference.model.columns.names)
        return build_history(results, result_type, label, accepted)

    def _set_reference(self, reference: Reference) -> Self:
        columns = reference.model.columns
        self.reference_: Reference = reference
        self.feature_names_in_ = np.array(columns.names, object)
        self.n_features_in_ = len(columns.names)
        self.frequency_ = get_frequency(reference)
        self.fidelity_ = reference.model.fidelity
        self.bucket_sets_ = {buckets.name: buckets for buckets in columns.bucket_sets}
        self.importances_ = in_memory.map_to_features(reference, reference.importances.tolist())
        return self
