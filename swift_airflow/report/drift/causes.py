"""Identify the cause of a feature's change, and the rows that it affects.

A cause is stated only if the period's sample confirms it. Otherwise the text says what changed.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from swift_airflow.core.diagnosis.distributions import NumericBaseline, compute_spread
from swift_airflow.core.diagnosis.regions import (
    PointMass,
    detect_point_mass,
    find_excess_range,
    find_impossible_bound,
)
from swift_airflow.core.diagnosis.scaling import Scaling, detect_scaling
from swift_airflow.core.diagnosis.selection import Condition, match_conditions
from swift_airflow.core.drift.bins import BIN_COUNT, NULL_BIN, UNSEEN_BIN, VALUE_BIN_COUNT
from swift_airflow.core.drift.redaction import SENTINELS
from swift_airflow.core.stats.counts import INFINITE
from swift_airflow.core.stats.thresholds import CheckResult
from swift_airflow.report.drift.changes import FeatureChange
from swift_airflow.report.formatting import format_list
from swift_airflow.results.codes import Cause, CauseCode
from swift_airflow.results.formatting import (
    format_percent,
    format_rounded,
    format_value,
)

_MIN_MEAN_SHIFT = 0.03  # As a fraction of the baseline range's width.
_MIN_SPREAD_RATIO = 1.15  # Beyond the spread of every baseline period.
_MIN_GAIN_FRACTION = 0.7  # Of the rows that changed category, those that went to one.
_MIN_CATEGORY_PRECISION = 0.5  # Of that category's rows, those that are in excess.
_MIN_NULL_GROWTH = 0.05  # It is the cause if no other is found.
_EXTREME_ERROR = 0.04  # An extreme is rounded outward by at most this fraction.
_MAX_EXAMPLES = 3


@dataclass(frozen=True)
class Explanation:
    """A cause, and the conditions that the affected rows meet.

    :param ranked_fraction: If other rows meet them too, the fraction of rows that is affected.
    :param is_specific: False if the conditions only follow a change whose cause is unknown.
    :param fill_bin: The bin of the null, default or unseen category that replaced some values.
    """

    cause: Cause
    conditions: tuple[Condition, ...] = ()
    ranked_fraction: float | None = None
    is_specific: bool = True
    fill_bin: int | None = None


def explain_change(
    change: FeatureChange, checks: Sequence[CheckResult], is_fault: bool
) -> Explanation:
    """Return the simplest cause that explains the change.

    :param checks: Those that exceed their thresholds.
    :param is_fault: Whether the feature broke. If not, no default or unit change is suggested.
    """
    kinds = {check.kind for check in checks}
    name = change.buckets.name
    deltas = change.fraction_deltas
    is_constant = change.current.minimum == change.current.maximum
    null_delta = deltas[NULL_BIN] if change.is_significant(NULL_BIN) else 0.0
    is_null_change = "null" in kinds or abs(null_delta) > change.total_variation / 2
    nulls = Cause("nulls", f"null {_format_fractions(change, NULL_BIN)}")
    null_rows = Explanation(nulls, (Condition(name, "null"),), fill_bin=NULL_BIN)
    if is_null_change and deltas[NULL_BIN] > 0:
        return null_rows
    if "unseen" in kinds or deltas[UNSEEN_BIN] > change.total_variation / 2:
        return _explain_unseen_categories(change)
    if is_constant:
        return _explain_constant(change, is_fault)
    if change.buckets.categories is not None:
        explanation = _explain_category_shift(change)
    else:
        extremes = [check for check in checks if check.kind == "extreme"]
        extremes = extremes or (change.list_far_extremes() if "range" in kinds else [])
        explanation = _explain_numbers(change, extremes, is_fault)
        baseline = change.numeric_baseline
        if extremes and baseline and not _selects_extreme(explanation, extremes[0]):
            explanation = _explain_extremes(change, extremes, baseline)
    # If nulls disappear because a default replaced them, that value is the cause.
    if is_null_change and not explanation.is_specific:
        return replace(explanation, cause=nulls)
    if null_delta > _MIN_NULL_GROWTH and not explanation.is_specific:
        return null_rows
    return explanation


def describe_shift(change: FeatureChange) -> Cause:
    """Describe what changed, without a reason for it."""
    if change.buckets.categories is not None:
        return Cause("distribution_shift", _format_largest_bin_change(change))
    means = _format_means(change)
    width = change.baseline.maximum - change.baseline.minimum
    if abs(change.current.mean - change.baseline.mean) > _MIN_MEAN_SHIFT * width:
        return Cause("mean_shift", means)
    spreads = _format_spreads(change)
    return Cause("distribution_shift", f"{spreads or _format_largest_bin_change(change)}; {means}")


def explain_disagreement(
    change: FeatureChange, partners: Sequence[str], fraction: float
) -> Explanation:
    """Explain a feature that lost its correlation with `partners` in a `fraction` of the rows."""
    text = f"no longer agrees with {format_list(partners[:2])}"
    baseline = change.numeric_baseline
    # A join permutes the values, so it cannot change their distribution.
    if baseline and (_format_spreads(change) or not baseline.matches(change.finite_values)):
        shift = describe_shift(change)
        cause = Cause(shift.code, f"{shift.text}; agrees less with {format_list(partners[:2])}")
        return Explanation(cause, ranked_fraction=1.0, is_specific=False)
    cause = Cause("wrong_join", f"{text}: a wrong join?")
    return Explanation(cause, ranked_fraction=max(fraction, change.total_variation))


def explain_swap(change: FeatureChange, other: FeatureChange) -> Explanation | None:
    """Explain two features of which each has the other's distribution, and not its own."""
    pair = change, other
    for current, expected in (pair, pair[::-1]):
        own, swapped = current.numeric_baseline, expected.numeric_baseline
        if not own or not swapped or own.matches(current.finite_values):
            return None
        distance = swapped.compute_distance(current.finite_values)
        is_nearer = distance < own.compute_distance(current.finite_values) / 2
        if not is_nearer or not swapped.matches(current.finite_values):
            return None
    text = f"has the usual values of {other.buckets.name}, and the reverse: swapped columns?"
    return Explanation(Cause("swapped_columns", text))


def _explain_numbers(
    change: FeatureChange, extremes: Sequence[CheckResult], is_fault: bool
) -> Explanation:
    name = change.buckets.name
    fraction = change.out_of_range_fractions[INFINITE]
    if fraction and (fraction > change.total_variation / 2 or _is_otherwise_intact(change)):
        cause = Cause("infinite_values", f"{format_percent(fraction)} of rows are infinite")
        return Explanation(cause, (Condition.select_infinite(name),))
    baseline, values = change.numeric_baseline, change.finite_values
    if baseline is None or not is_fault:
        return _explain_unknown(change)
    mass = detect_point_mass(values, change.shared_values, baseline)
    if mass and (mass.value in SENTINELS or mass.kind != "default"):
        return _explain_point_mass(change, mass)
    scaling = detect_scaling(values, baseline)
    if scaling and scaling.is_verified and not (mass and _is_one_value(change, scaling, mass)):
        return _explain_scaling(change, scaling)
    if mass:
        return _explain_point_mass(change, mass)
    if scaling and not scaling.threshold:
        return Explanation(describe_shift(change), _select_scaled_rows(change, scaling))
    if scaling and scaling.is_separate:
        return _explain_range(change, *_select_scaled_rows(change, scaling))
    # A shift of all values moves the extremes too.
    centred = values - np.median(values) + np.median(baseline.values)
    is_offset = baseline.compute_distance(centred) < baseline.compute_distance(values) / 3
    if is_offset and not (extremes and baseline.matches(values)):
        return Explanation(describe_shift(change), (Condition(name, "range"),), is_specific=False)
    if extremes and baseline.matches(values):
        return _explain_extremes(change, extremes, baseline)
    if excess := find_excess_range(values, baseline):
        condition = Condition(name, "range", excess.lower, excess.upper, [], excess.is_negated)
        return _explain_range(change, condition)
    return _explain_unknown(change)


def _selects_extreme(explanation: Explanation, check: CheckResult) -> bool:
    """Return whether an explanation accounts for the impossible value that failed the feature."""
    if explanation.ranked_fraction is not None or explanation.cause.code == "infinite_values":
        return explanation.is_specific
    bounds = [
        condition.lower
        for condition in explanation.conditions
        if condition.lower and not condition.is_negated
    ]
    is_at_bound = any(abs(bound - check.value) <= _EXTREME_ERROR * abs(bound) for bound in bounds)
    return is_at_bound or bool(match_conditions(explanation.conditions, np.array([check.value]))[0])


def _is_one_value(change: FeatureChange, scaling: Scaling, mass: PointMass) -> bool:
    """Return whether the rows that seem scaled all have one value, which is then a default."""
    scaled = change.values[match_conditions(_select_scaled_rows(change, scaling), change.values)]
    return bool(np.mean(scaled == mass.value) > 0.95)


def _is_otherwise_intact(change: FeatureChange) -> bool:
    baseline = change.numeric_baseline
    return baseline is None or baseline.matches(change.finite_values)


def _explain_unknown(change: FeatureChange) -> Explanation:
    """Say only what changed. A change of the whole distribution is taken to affect every row."""
    cause = describe_shift(change)
    if _is_otherwise_intact(change):
        return Explanation(cause, ranked_fraction=change.total_variation, is_specific=False)
    return Explanation(cause, ranked_fraction=1.0, is_specific=False)


def _explain_point_mass(change: FeatureChange, mass: PointMass) -> Explanation:
    value = format_value(mass.value)
    known_fraction = len(change.finite_values) / len(change.values)
    rows = f"about {format_percent(mass.fraction * known_fraction)} of rows"
    if mass.baseline_fraction >= 0.03:
        rows += f" (usually {format_percent(mass.baseline_fraction * known_fraction)})"
    conditions = (Condition(change.buckets.name, "range", mass.value, mass.value),)
    if mass.kind != "default":
        verb, side = ("capped", "above") if mass.kind == "cap" else ("floored", "below")
        text = f"{verb} at {value}: {rows} have that value, and none is {side} it"
        return Explanation(Cause("capped_values", text), conditions)
    text = f"now the default {value} in {rows}"
    return Explanation(
        Cause("default_value", text), conditions, fill_bin=change.find_bin(mass.value)
    )


def _explain_scaling(change: FeatureChange, scaling: Scaling) -> Explanation:
    conditions = _select_scaled_rows(change, scaling)
    size = format_rounded(max(scaling.factor, 1 / scaling.factor), 3 if scaling.factor > 1e4 else 2)
    text = f"{size} times {'larger' if scaling.factor > 1 else 'smaller'}: a change of unit?"
    if scaling.threshold is not None:
        fraction = match_conditions(conditions, change.values).mean()
        text = f"{format_percent(fraction)} of rows are {text}"
    return Explanation(Cause("unit_change", f"about {text} ({_format_means(change)})"), conditions)


def _select_scaled_rows(change: FeatureChange, scaling: Scaling) -> tuple[Condition, ...]:
    """Select the rows beyond the threshold's magnitude, without zeros, which no factor changes."""
    name = change.buckets.name
    has_zeros = bool((change.values == 0).any())
    nonzero = (Condition(name, "range", 0.0, 0.0, is_negated=True),) if has_zeros else ()
    if scaling.threshold is None:
        return nonzero or (Condition(name, "range"),)
    lower = -scaling.threshold if change.current.minimum < 0 else None
    if scaling.factor > 1:
        upper = scaling.threshold if change.current.maximum > scaling.threshold else None
        lower = lower if change.current.minimum < -scaling.threshold else None
        return (Condition(name, "range", lower, upper, is_negated=True),)
    return (Condition(name, "range", lower, scaling.threshold), *nonzero)


def _explain_range(change: FeatureChange, *conditions: Condition) -> Explanation:
    """Describe a range that has far more rows than it usually does."""
    assert change.numeric_baseline is not None
    fraction, baseline_fraction = change.compute_matching_fractions(conditions)
    bounds = _format_range(conditions[0]) + (" but not 0" if len(conditions) > 1 else "")
    comparison = format_percent(baseline_fraction) if baseline_fraction >= 0.01 else "under 1%"
    text = f"about {format_percent(fraction)} of rows are {bounds} (usually {comparison})"
    selected = change.values[match_conditions(conditions, change.values)]
    is_outside = change.numeric_baseline.is_outside(selected)
    code: CauseCode = "out_of_range" if is_outside else "distribution_shift"
    return Explanation(
        Cause(code, f"{text}; {_format_means(change)}"), conditions, is_specific=is_outside
    )


def _explain_extremes(
    change: FeatureChange, extremes: Sequence[CheckResult], baseline: NumericBaseline
) -> Explanation:
    """Describe impossible values, which may be too few to be in the sample."""
    bounds = {
        check.value > check.usual: find_impossible_bound(check.usual, check.value, baseline)
        for check in extremes
    }
    condition = Condition(
        change.buckets.name, "range", bounds.get(False), bounds.get(True), is_negated=True
    )
    value, bound = format_value(extremes[0].value, 3), format_value(extremes[0].usual, 4)
    level, side = ("high", "above") if extremes[0].value > extremes[0].usual else ("low", "below")
    text = f"has values as {level} as about {value}, and had none {side} {bound}"
    return Explanation(Cause("out_of_range", text), (condition,))


def _explain_category_shift(change: FeatureChange) -> Explanation:
    """Select the category that gained the rows, if one did."""
    cause = describe_shift(change)
    bin_index = int(change.fraction_deltas[:VALUE_BIN_COUNT].argmax())
    gain = float(change.fraction_deltas[bin_index])
    categories = change.buckets.categories or []
    codes = change.finite_values[change.finite_values < len(categories)].astype(int)
    codes = codes[change.bucket_to_bin[codes] == bin_index]
    precision = gain / max(change.current.fractions[bin_index], 1e-300)
    is_single_gain = gain >= _MIN_GAIN_FRACTION * change.total_variation
    if not len(codes) or not is_single_gain:
        return Explanation(cause, ranked_fraction=change.total_variation, is_specific=False)
    category = categories[np.bincount(codes).argmax()]
    conditions = (Condition(change.buckets.name, "categories", values=[category]),)
    gain_text = (
        f"share of {_format_bin_label(change, bin_index)} {_format_fractions(change, bin_index)}"
    )
    if gain_text != cause.text:
        cause = Cause(cause.code, f"{cause.text}; {gain_text}")
    if precision < _MIN_CATEGORY_PRECISION:
        return Explanation(cause, conditions, gain, is_specific=False)
    return Explanation(cause, conditions)


def _explain_unseen_categories(change: FeatureChange) -> Explanation:
    names = list(change.unseen_counts)
    text = f"unseen categories {_format_fractions(change, UNSEEN_BIN)}"
    if names:
        text += f", such as {', '.join(f'{name!r:.60}' for name in names[:_MAX_EXAMPLES])}"
    elif change.current.fractions[UNSEEN_BIN]:
        text += ", of which each is too rare to be shown"
    unseen_count = round(change.current.fractions[UNSEEN_BIN] * change.row_count)
    are_all_named = sum(change.unseen_counts.values()) == unseen_count
    condition = Condition(change.buckets.name, "unseen", values=[*names] if are_all_named else [])
    cause = _describe_respelling(change) or Cause("unseen_categories", text)
    return Explanation(cause, (condition,), fill_bin=UNSEEN_BIN)


def _explain_constant(change: FeatureChange, is_fault: bool) -> Explanation:
    name, value = change.buckets.name, change.current.minimum
    if (categories := change.buckets.categories) is not None:
        if value >= len(categories):
            return _explain_unseen_categories(change)
        category = categories[int(value)]
        cause = Cause("constant_value", f"stuck at {category!r:.60}")
        return Explanation(cause, (Condition(name, "categories", values=[category]),))
    cause = Cause("constant_value", f"stuck at {format_value(value)}")
    if is_fault and value in SENTINELS:
        baseline_mean = format_value(change.baseline.mean, 4)
        cause = Cause("default_value", f"now the default {value:g} (the mean was {baseline_mean})")
    return Explanation(cause, (Condition(name, "range"),))


def _format_range(condition: Condition) -> str:
    """Format the bounds of a condition, as in "above 100"."""
    bounds = [
        format_value(bound) for bound in (condition.lower, condition.upper) if bound is not None
    ]
    if len(bounds) == 2:
        return f"{'outside' if condition.is_negated else 'from'} {bounds[0]} to {bounds[1]}"
    return (
        f"{'above' if (condition.upper is None) != condition.is_negated else 'below'} {bounds[0]}"
    )


def _format_spreads(change: FeatureChange) -> str:
    """Format the mean deviations, if the spread is outside that of the baseline periods."""
    if (baseline := change.numeric_baseline) is None:
        return ""
    spreads = [compute_spread(profile) for profile in baseline.profiles]
    noise = 0 if len(spreads) > 5 else 2 / np.sqrt(len(change.finite_values))
    ratio = _MIN_SPREAD_RATIO + noise
    if min(spreads) / ratio <= compute_spread(change.finite_values) <= max(spreads) * ratio:
        return ""
    before, after = np.mean(spreads), compute_spread(change.finite_values)
    return f"spread {format_rounded(float(before))} -> {format_rounded(after)}"


def _describe_respelling(change: FeatureChange) -> Cause | None:
    """Describe an unseen category that is a known one in another spelling, if there is one."""
    known = {_normalize_category(str(name)): str(name) for name in change.buckets.categories or []}
    # Prefer examples that start with a letter, because only those show a change of case.
    for example in sorted(change.unseen_counts, key=lambda name: (not name[:1].isalpha(), name)):
        original = known.get(_normalize_category(example))
        if not original or original == example:
            continue
        case_changes = {original.upper(): "upper-cased", original.lower(): "lower-cased"}
        fallback = "padded with spaces" if example.strip() == original else "spelled differently"
        percent = format_percent(change.current.fractions[UNSEEN_BIN])
        return Cause(
            "respelled_categories",
            f"{case_changes.get(example, fallback)}: {example!r:.60} for {original!r:.60}; "
            f"{percent} of rows match no known category",
        )
    return None


def _normalize_category(name: str) -> str:
    """Remove case, separators, leading zeros and a fractional part of zero."""
    name = re.sub(r"(?<=\w)[\s_-]+(?=\w)", "", name.strip().casefold())
    return re.sub(r"^0*(\d+)(\.0+)?$", r"\1", name)


def _format_means(change: FeatureChange) -> str:
    before, after = (format_value(side.mean, 4) for side in (change.baseline, change.current))
    return f"mean {before} -> {after}"


def _format_fractions(change: FeatureChange, bin_index: int) -> str:
    baseline = format_percent(change.baseline.fractions[bin_index])
    return f"{baseline} -> {format_percent(change.current.fractions[bin_index])}"


def _format_largest_bin_change(change: FeatureChange) -> str:
    """Describe the bin whose change in row fraction affects the margin most."""
    bins = change.bucket_to_bin
    sizes = np.maximum(np.bincount(bins, minlength=BIN_COUNT), 1)
    by_output = change.buckets.mean_shap_by_output.T
    mean_shap = np.column_stack([np.bincount(bins, row, BIN_COUNT) / sizes for row in by_output])
    fractions = change.baseline.fractions
    deviations = np.abs(mean_shap - fractions @ mean_shap).max(axis=1)
    effects = np.abs(change.fraction_deltas) * (deviations + deviations @ fractions + 1e-12)
    bin_index = int(effects[:VALUE_BIN_COUNT].argmax())
    return f"share of {_format_bin_label(change, bin_index)} {_format_fractions(change, bin_index)}"


def _format_bin_label(change: FeatureChange, bin_index: int) -> str:
    if (categories := change.buckets.categories) is not None:
        bucket_indices = np.flatnonzero(change.bucket_to_bin == bin_index)
        return format_list([f"{categories[index]!r:.60}" for index in bucket_indices], 2)
    edges = change.bin_edges[max(bin_index - 1, 0) : bin_index + 1]
    bounds = [format_value(edge, 4) for edge in edges]
    if len(bounds) == 2:
        return f"values from {bounds[0]} to {bounds[1]}:"
    if not bounds:
        return "values"
    return f"values from {bounds[0]} up:" if bin_index else f"values under {bounds[0]}:"
