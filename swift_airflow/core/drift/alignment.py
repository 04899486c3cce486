"""Express a period that another model evaluated in the present model's columns."""

from dataclasses import replace

import numpy as np

from swift_airflow.core.drift.outputs import PREDICTION
from swift_airflow.core.drift.statistics import ColumnLayout, Covariance, PeriodStatistics
from swift_airflow.core.drift.window import FailureFlags


def align_statistics(
    period: PeriodStatistics, layout: ColumnLayout, feature_count: int
) -> PeriodStatistics:
    """Reorder the statistics to `layout`. A column that the period lacks is NaN."""
    entities = period.entities
    if entities:
        # An absent feature gets another's hashes, which no period that has it can match.
        sources = layout.find_columns(period.layout)[:feature_count]
        entities = replace(entities, value_hashes=entities.value_hashes[:, sources])
    targets = period.layout.find_columns(layout)
    return replace(
        period,
        names=list(layout.names),
        is_categorical=layout.is_categorical,
        summaries=np.array([layout.align(group, period.layout) for group in period.summaries]),
        profiles=np.array([layout.align(group, period.layout) for group in period.profiles]),
        covariance=period.covariance and _align_covariance(period.covariance, targets),
        entities=entities,
    )


def restore_absent_failures(
    flags: FailureFlags, former: FailureFlags, layout: ColumnLayout
) -> FailureFlags:
    """Add to `flags` what `former` has for the columns that `layout` lacks."""
    # The outputs' failure ends with that of the features which caused it.
    has_failed_features = set(former.columns) - {PREDICTION}
    absent = former.exclude([*layout.names, *([PREDICTION] if has_failed_features else [])])
    regimes = {name: label for name, label in former.regimes.items() if name not in layout.names}
    return replace(
        flags,
        columns=[*flags.columns, *absent.columns],
        segments={
            name: [*flags.segments.get(name, []), *absent.segments.get(name, [])]
            for name in flags.segments | absent.segments
        },
        regimes=regimes | flags.regimes,
    )


def _align_covariance(covariance: Covariance, targets: np.ndarray) -> Covariance | None:
    """Renumber the columns by `targets`, and drop those whose target is negative."""
    is_kept = targets[covariance.columns] >= 0
    if is_kept.sum() < 2:
        return None
    rows, columns = np.triu_indices(len(is_kept))
    is_compared = targets[covariance.neighbour_columns] >= 0
    return Covariance(
        columns=targets[covariance.columns[is_kept]],
        functions=covariance.functions[is_kept],
        upper_triangle=covariance.upper_triangle[is_kept[rows] & is_kept[columns]],
        neighbour_columns=targets[covariance.neighbour_columns[is_compared]],
        agreements=covariance.agreements[is_compared],
    )
