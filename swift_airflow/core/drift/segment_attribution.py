"""Decide whether a column failed in some segments only, or in the whole partition."""

from collections.abc import Callable
from functools import partial

import numpy as np

from swift_airflow.core.drift import policy
from swift_airflow.core.drift import statistics as field
from swift_airflow.core.drift.effects import EffectEstimator
from swift_airflow.core.drift.evaluation import GroupChecks


def attribute_failure(
    effects: EffectEstimator, column: int, siblings: list[GroupChecks], overall: GroupChecks
) -> None:
    """Move the failures of one `segment_by` column's values to `overall`, unless others differ."""
    failed = [checks for checks in siblings if checks.failed[column]]
    passed = [checks for checks in siblings if not checks.failed[column]]
    # A segment that never has the column is no evidence that the others differ.
    null_fractions = overall.period.summaries[:, column, field.NULL_FRACTION]
    passed = [checks for checks in passed if null_fractions[checks.group] < 1]
    if not failed:
        return

    def exceeds_others(measure: Callable[[GroupChecks], float], contrast: float) -> bool:
        return _average_rows(failed, measure) > contrast * _average_rows(passed, measure)

    # A column's usual variation can have as large an effect as a fault, but not as high a score.
    if passed and (
        exceeds_others(lambda checks: checks.ratios[column], policy.SEGMENT_CONTRAST**2)
        or exceeds_others(partial(_compute_effect, effects, column), policy.SEGMENT_CONTRAST)
    ):
        return
    # Small segments can have large effects by chance, so they do not overrule `overall`.
    if overall.failed[column] or len(failed) >= len(passed):
        worst_ratio = max(checks.ratios[column] for checks in failed)
        overall.ratios[column] = max(overall.ratios[column], worst_ratio)
        for checks in failed:
            checks.ratios[column] = 0


def _average_rows(groups: list[GroupChecks], measure: Callable[[GroupChecks], float]) -> float:
    weights = [checks.period.row_counts[checks.group] for checks in groups]
    return float(np.average([measure(checks) for checks in groups], weights=weights))


def _compute_effect(effects: EffectEstimator, column: int, checks: GroupChecks) -> float:
    summaries, profiles = checks.select_baseline(column)
    if not len(summaries):
        return 0.0
    summaries = np.vstack([summaries, checks.period.summaries[checks.group, column]])
    profiles = np.vstack([profiles, checks.period.profiles[checks.group, column]])
    return effects.compute_effect(column, summaries, profiles)
