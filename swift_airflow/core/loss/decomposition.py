"""Decompose the mean loss into feature attributions and the effect of the label mix."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from swift_airflow.core.loss.accumulator import LabelledRows, LossAccumulator


@dataclass(frozen=True, eq=False)
class LossDecomposition:
    """Mean loss of all rows = sum(mean_attributions) + mean_base_value + unexplained_loss."""

    row_count: int  # Of the explained rows.
    loss_variance: float  # Over the rows.
    mean_attributions: np.ndarray  # (used features,)
    attribution_variances: np.ndarray  # Over the rows.
    positive_attributions: np.ndarray  # The mean of max(attribution, 0).
    mean_base_value: float  # The background's loss under these labels.
    unexplained_loss: float  # The logged predictions' loss minus the model's.


@dataclass(frozen=True, eq=False)
class ExplainedSample:
    """Labelled rows with attributions: a uniform sample, then extra rows of small segments."""

    rows: LabelledRows
    attributions: np.ndarray  # (rows, used features)
    label_covariates: np.ndarray  # (rows, covariates): their mean defines the label mix
    decomposition: LossDecomposition
    uniform_row_count: int

    def get_uniform_sample(self) -> Self:
        indices = np.arange(self.uniform_row_count)
        return replace(
            self,
            rows=self.rows.take(indices),
            attributions=self.attributions[indices],
            label_covariates=self.label_covariates[indices],
        )


@dataclass(frozen=True, eq=False)
class LabelMoments:
    """A label mix: the mean and variance of each label covariate."""

    means: np.ndarray
    variances: np.ndarray

    @classmethod
    def from_covariates(cls, covariates: np.ndarray) -> Self:
        return cls(covariates.mean(axis=0), covariates.var(axis=0))

    def compute_weights(self, covariates: np.ndarray) -> np.ndarray:
        """Compute minimum-variance row weights that sum to 1 and give `covariates` these means.

        For classes, weight = (the class's fraction here) / (its row count in `covariates`).

        :param covariates: (rows, covariates)
        """
        is_varying = self.variances > 0
        scales = np.sqrt(self.variances[is_varying])
        standardized = (covariates - self.means)[:, is_varying] / scales
        offsets = standardized.mean(axis=0)
        centered = standardized - offsets
        # A ridge term of one row's variance keeps it solvable if all rows have one class.
        gram = centered.T @ centered + np.eye(len(offsets))
        return 1 / len(covariates) - centered @ np.linalg.lstsq(gram, offsets, rcond=None)[0]


def decompose_loss(accumulator: LossAccumulator, background: np.ndarray) -> ExplainedSample:
    """Decompose the loss of the accumulated rows. Requires at least one labelled row.

    :param background: Bucket indices, (used features, rows).
    """
    worst = accumulator.worst_rows
    assert worst is not None
    uniform = accumulator.get_sample()
    sample = accumulator.oversample_segments(uniform)
    rows = sample + worst.take(~np.isin(worst.positions, uniform.positions))
    attributions, base_values = compute_row_attributions(accumulator, rows, background)
    unexplained = rows.losses - base_values - attributions.sum(axis=1)
    weighted = np.r_[: len(uniform), len(sample) : len(rows)]  # Without the extra segment rows.
    weights = np.zeros(len(rows))
    weights[weighted] = _calibrate_weights(accumulator, rows.take(weighted), worst)
    decomposition = LossDecomposition(
        row_count=len(weighted),
        loss_variance=float(uniform.losses.var()),
        mean_attributions=weights @ attributions,
        attribution_variances=attributions[: len(uniform)].var(axis=0),
        positive_attributions=weights @ attributions.clip(min=0),
        mean_base_value=float(weights @ base_values),
        unexplained_loss=float(weights @ unexplained),
    )
    size = len(sample)
    covariates = _build_label_covariates(accumulator, sample.labels, base_values[:size])
    return ExplainedSample(sample, attributions[:size], covariates, decomposition, len(uniform))


def compute_row_attributions(
    accumulator: LossAccumulator, rows: LabelledRows, background: np.ndarray, exact: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the rows' attributions, (rows, used features), and base values."""
    explainer = accumulator.explainer
    explain = explainer.compute_attributions if exact else explainer.estimate_attributions
    result = explain(rows.bucket_indices.T, rows.labels, background, rows.offsets)
    if accumulator.model.is_exact:
        return result.values, result.base_values
    # A surrogate gives only the proportions. The attributions must sum to the served loss.
    magnitudes = np.abs(result.values) + 1e-300
    proportions = magnitudes / magnitudes.sum(axis=1, keepdims=True)
    return result.values + (rows.losses - result.losses)[:, None] * proportions, result.base_values


def _calibrate_weights(
    accumulator: LossAccumulator, rows: LabelledRows, worst: LabelledRows
) -> np.ndarray:
    """Compute weights under which `rows` have exactly the mean loss of all labelled rows."""
    total_count = accumulator.labelled_row_count
    weights = np.full(len(rows), 1 / total_count)
    if len(rows) == total_count:
        return weights
    # The worst rows represent only themselves. The other rows represent the remainder.
    is_worst = np.isin(rows.positions, worst.positions)
    losses = rows.losses[~is_worst]
    remaining_count = total_count - is_worst.sum()
    remaining_loss = accumulator.total_loss - rows.losses[is_worst].sum()
    error = remaining_loss / remaining_count - losses.mean()
    is_varying = losses.std() > 1e-9 * losses.mean()
    adjustment = error * (losses - losses.mean()) / losses.var() if is_varying else 0
    weights[~is_worst] = (1 + adjustment) / len(losses) * remaining_count / total_count
    return weights


def _build_label_covariates(
    accumulator: LossAccumulator, labels: np.ndarray, base_values: np.ndarray
) -> np.ndarray:
    if accumulator.task == "regression":  # The base value measures how extreme a label is.
        return np.column_stack([labels, base_values])
    if accumulator.task == "binary":
        return labels[:, None]
    return 1.0 * (labels[:, None] == np.arange(len(accumulator.class_counts)))
