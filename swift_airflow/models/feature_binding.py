"""Resolve a tree model's feature names, category names and missing-value sentinel."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import pyarrow as pa

from swift_airflow.core.settings import FitSettings
from swift_airflow.core.trees.buckets import Category
from swift_airflow.exceptions import InputError, ModelError
from swift_airflow.models.readers.trees import TreeModel, compute_missing_range, to_category
from swift_airflow.models.reference_sampling import ReferenceData
from swift_airflow.parsing.arrays import ArrowColumn
from swift_airflow.parsing.names import match_names
from swift_airflow.parsing.numbers import parse_numbers

FEATURES_ADVICE = "Pass features=[...] (--feature) with the columns in training order."


@dataclass(frozen=True)
class ResolvedFeatures:
    """The model's raw columns."""

    names: list[str]  # In training order.
    head: pa.Table  # The reference's first rows.
    # The order is that of the reference's named columns, and no logged prediction can verify it.
    is_order_unverified: bool = False


def resolve_features(
    model_names: list[str] | None, feature_count: int | None, data: ReferenceData
) -> ResolvedFeatures:
    """Take the names from `features`, the model, its signature, or else the reference's columns.

    :param model_names: The names that the model stores, if any.
    :param feature_count: The number of columns that the model accepts, if it stores that.
    """
    settings = data.settings
    if (features := settings.features) is not None:
        distinct_count = len(set(features))
        if distinct_count != len(features) or feature_count not in (None, len(features)):
            raise InputError(
                f"features must list the model's {feature_count or distinct_count} features once "
                f"each, in training order; got {len(features)} names, {distinct_count} distinct.",
                code="feature_count_mismatch",
            )
        return ResolvedFeatures(features, data.read_head(features))
    names = _apply_signature(model_names, feature_count, data.signature.names)
    head = data.read_head(names or [])
    column_names = head.column_names
    if names is not None:
        # LightGBM replaces spaces with underscores, and the user knows the column's name.
        original_names = {name.replace(" ", "_"): name for name in column_names}
        names = [name if name in column_names else original_names.get(name, name) for name in names]
        return ResolvedFeatures(names, head)
    without_segments = [name for name in column_names if name not in settings.segment_by]
    for candidates in (column_names, without_segments):
        if feature_count in (None, len(candidates)):
            is_array = candidates == [f"f{index}" for index in range(len(candidates))]
            is_order_unverified = not (is_array or settings.prediction_columns)
            return ResolvedFeatures(candidates, head, is_order_unverified)
    raise InputError(
        f"The model was trained on {feature_count} unnamed features, and the reference has "
        f"{len(column_names)} columns. {FEATURES_ADVICE}",
        code="feature_count_mismatch",
    )


def _apply_signature(
    model_names: list[str] | None, feature_count: int | None, signature_names: list[str]
) -> list[str] | None:
    """Return the signature's names if the model has none, or only others, such as f0 and f1."""
    is_same_count = feature_count in (None, len(signature_names))
    if model_names is not None:
        is_renamed = is_same_count and not match_names(model_names, signature_names)
        return signature_names if signature_names and is_renamed else model_names
    if signature_names and not is_same_count:
        raise InputError(
            f"The model was trained on {feature_count} unnamed features, and its MLflow signature "
            f"has {len(signature_names)} columns. {FEATURES_ADVICE}",
            code="feature_count_mismatch",
        )
    return signature_names or None


def validate_signature_order(trees: TreeModel, data: ReferenceData) -> None:
    """Reject a signature that reorders the named features of a model that binds by position."""
    if not trees.binds_by_position or not trees.feature_names or data.settings.features:
        return
    matched = list(match_names(trees.feature_names, data.signature.names).values())
    if len(matched) == trees.feature_count and matched != data.signature.names[: len(matched)]:
        raise ModelError(
            "The MLflow signature lists the model's features in another order than they had in "
            "training, and LightGBM takes columns by position. So MLflow serves this model the "
            "wrong columns. Log it again with a signature in training order, or pass "
            "features=[...] (--feature) in the order in which serving passes them.",
            code="features_required",
        )


def bind_features(
    trees: TreeModel, names: list[str], head: pa.Table, settings: FitSettings
) -> TreeModel:
    """Return the trees with their category names, and with `missing` and `input_dtype` applied.

    :param names: From `resolve_features`.
    :param head: The reference's first rows.
    """
    matched = match_names(names, head.column_names)
    columns = {index: head[matched[name]] for index, name in enumerate(names) if name in matched}
    validate_category_keys(settings, names)
    declared = {names.index(name): values for name, values in settings.categories.items()}
    trees = resolve_category_names(trees, names, columns, declared)
    if settings.input_dtype == "float32" and trees.uses_float64:
        trees = trees.round_inputs()
    if settings.missing is None:
        return trees
    _validate_missing_setting(trees, settings.missing)
    bounds = compute_missing_range(settings.missing)
    ranges = dict.fromkeys(range(trees.feature_count), bounds) if bounds else {}
    return replace(trees, missing_ranges=ranges, is_sentinel_unknown=False)


def validate_category_keys(settings: FitSettings, names: list[str]) -> None:
    """Raise an InputError if the `categories` setting has a key that is not a feature name."""
    if unknown := set(settings.categories) - set(names):
        raise InputError(
            f"The keys of categories must be features of the model; got {sorted(unknown)}.",
            code="unknown_feature",
        )


def resolve_category_names(
    trees: TreeModel,
    names: list[str],
    columns: Mapping[int, ArrowColumn],
    declared: dict[int, list[Category]],
) -> TreeModel:
    """Return the trees with the category names of every categorical feature that has names.

    :param columns: Sample values by feature index, as the trees receive them.
    :param declared: The `categories` setting, by feature index.
    """
    categories = {index: values for index, values in trees.category_names.items() if values}
    if len(declared) < len(trees.unassigned_categories):
        categories |= _assign_category_lists(trees, columns)
    categories |= declared
    inferred = []
    for index in sorted(set(trees.category_codes) & set(columns) - set(categories)):
        dictionary = _get_dictionary_values(columns[index])
        if len(dictionary) > max(trees.category_codes[index], default=0):
            categories[index] = dictionary  # The library would also use this column's codes.
            inferred.append(index)
        elif _has_category_names(columns[index]):
            raise ModelError(
                f"The model stores the categories of {names[index]!r} only as codes. Pass "
                "categories={feature: [names in training order]}.",
                code="categories_required",
            )
    return replace(trees, category_names=categories, inferred_order_features=tuple(inferred))


def _assign_category_lists(
    trees: TreeModel, columns: Mapping[int, ArrowColumn]
) -> dict[int, list[Category]]:
    named = {index for index, column in columns.items() if _has_category_names(column)}
    coded = set(trees.category_codes)
    for candidates in (named, coded, named | coded):
        if len(candidates) == len(trees.unassigned_categories):
            return dict(zip(sorted(candidates), trees.unassigned_categories, strict=True))
    raise ModelError(
        "The model does not store which features its category lists belong to. Pass "
        "categories={feature: [names in training order]} for all of them.",
        code="categories_required",
    )


def _get_dictionary_values(column: ArrowColumn) -> list[Category]:
    chunks = column.chunks if isinstance(column, pa.ChunkedArray) else [column]
    if not pa.types.is_dictionary(column.type) or not chunks:
        return []
    return [to_category(value) for value in chunks[0].dictionary.to_pylist()]


def _has_category_names(column: ArrowColumn) -> bool:
    try:
        parse_numbers(column)
    except InputError:
        return True
    return bool(pa.types.is_dictionary(column.type))


def _validate_missing_setting(trees: TreeModel, missing: float) -> None:
    # The model would still treat its stored sentinel as missing, and the monitor would not.
    for minimum, maximum in set(trees.missing_ranges.values()):
        if not minimum <= missing <= maximum:
            sentinel = 0 if minimum <= 0 <= maximum else minimum
            raise InputError(
                f"missing must equal the model's stored sentinel, {sentinel:g}; got {missing:g}. "
                "Omit missing.",
                code="sentinel_conflict",
            )
