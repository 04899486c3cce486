"""The type, default and description of every setting.

Airflow imports this module whenever it parses a DAG file, so it must load no numerical library.
"""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from msgspec import Meta

from swift_airflow.core.periods import Frequency, load_timezone

Seed = Annotated[int, Meta(ge=0, lt=2**32)]
# How a setting is written as a flag: `--alpha 0.1`, `--allow-pickle`, `--ignore a --ignore b`,
# `--limit a=1 --limit b=2`, or as JSON.
FlagStyle = Literal["value", "switch", "list", "pairs", "json"]


def declare_setting[Value](
    default: Value,
    description: str,
    flag_style: FlagStyle = "value",
    flag: str | None = None,
    templated: bool = True,
) -> Value:
    """Declare a field of a settings class.

    :param description: Shown by `--help`.
    :param flag: The flag, if it is not the field's name with hyphens.
    :param templated: Whether Airflow renders it as a template.
    """
    metadata = dict(description=description, flag_style=flag_style, flag=flag, templated=templated)
    if isinstance(default, list | dict):
        return field(default_factory=type(default), metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass(frozen=True)
class FitSettings:
    """The settings of a fit."""

    name: str | None = declare_setting(
        None, "The model's name in alerts. By default, its file's name."
    )
    features: list[str] | None = declare_setting(
        None, "For a model without names: the columns, in training order.", "list", "--feature"
    )
    categories: dict[str, list[str | int | float | bool]] = declare_setting(
        {},
        "Category names by feature: in training order for a model that stores only codes, or the "
        "values that a pipeline's function looks up.",
        "json",
        templated=False,
    )
    missing: float | None = declare_setting(
        None, "The sentinel value that the model treats as missing."
    )
    prediction_column: str | list[str] | None = declare_setting(
        None, "The column of logged predictions; for multiclass, one per class.", "list"
    )
    offset_column: str | None = declare_setting(
        None, "The column that holds base_margin or init_score."
    )
    served_without_offset: bool = declare_setting(
        False,
        "Confirm that serving adds no offset, if the fit suspects one.",
        "switch",
        templated=False,
    )
    input_dtype: Literal["float32", "float64"] | None = declare_setting(
        None, "The type in which serving passes numbers to a pipeline: float32 or float64."
    )
    id_column: str | None = declare_setting(
        None, "The column that identifies each row's entity, which shows stale features."
    )
    segment_by: list[str] = declare_setting([], "Columns whose values define segments.", "list")
    frequency: Frequency | None = declare_setting(
        None, "The length of a period: hourly, daily, weekly or monthly. By default, inferred."
    )
    timezone: str | None = declare_setting(
        None, "The IANA time zone of periods, paths and naive timestamps. By default, UTC."
    )
    n_synthetic: Annotated[int, Meta(ge=1, le=10_000)] = declare_setting(
        10, "The number of synthetic rows for an empty bucket's mean SHAP value."
    )
    background_size: Annotated[int, Meta(ge=1, le=10_000)] = declare_setting(
        1000, "The number of background rows for loss attributions."
    )
    random_state: Seed = declare_setting(42, "The seed of all sampling.")
    allow_pickle: bool = declare_setting(
        False,
        "Allow a pickled model, although loading it can run any code.",
        "switch",
        templated=False,
    )

    def __post_init__(self) -> None:
        load_timezone(self.timezone)  # Raises an error for an unknown name.

    @property
    def prediction_columns(self) -> list[str]:
        if isinstance(self.prediction_column, str):
            return [self.prediction_column]
        return self.prediction_column or []


@dataclass(frozen=True)
class EvaluationSettings:
    """The settings of an evaluation. They need no refit; a reference stores them as defaults."""

    order: Annotated[int, Meta(ge=1, le=2)] = declare_setting(1, "The Wasserstein order: 1 or 2.")
    n_permutations: Annotated[int, Meta(ge=1, le=10_000_000)] = declare_setting(
        1000, "The minimum number of permutations."
    )
    alpha: Annotated[float, Meta(ge=1e-6, lt=1)] = declare_setting(0.05, "The significance level.")
    correction: Literal["benjamini-hochberg", "bonferroni"] = declare_setting(
        "benjamini-hochberg", "The multiple testing correction: benjamini-hochberg or bonferroni."
    )
    sensitivity: Annotated[float, Meta(ge=1e-6, le=1e6)] = declare_setting(
        1.0, "Divides every learned threshold: 2 alerts sooner, 0.5 later."
    )
    limits: dict[str, Annotated[float, Meta(ge=0, le=1e300)]] = declare_setting(
        {},
        "Score threshold by feature name. It replaces the learned threshold.",
        "pairs",
        "--limit",
    )
    ignore: list[str] = declare_setting(
        [], "Features that are scored but never fail the day.", "list"
    )
    fail_on_moved: bool = declare_setting(
        False, "Also fail a day for gradual drift from the reference.", "switch"
    )
    special_periods: dict[str, Annotated[str, Meta(min_length=1)]] = declare_setting(
        {},
        "Event name by period label or date, such as 2027-11-26=black_friday.",
        "pairs",
        "--special-period",
    )
    min_rows: Annotated[int, Meta(ge=2)] = declare_setting(
        30, "The minimum row count for a verdict."
    )
    min_label_share: Annotated[float, Meta(ge=0, le=1)] = declare_setting(
        0.05, "The minimum fraction of labelled rows for a loss verdict."
    )
    decision_threshold: Annotated[float, Meta(ge=0, le=1)] | None = declare_setting(
        None, "The probability from which a row is classified as positive."
    )
    metric_limits: dict[str, Annotated[float, Meta(ge=0, le=1e300)]] = declare_setting(
        {},
        "Threshold by metric name: a minimum for auc, a maximum for mae.",
        "pairs",
        "--metric-limit",
    )
    loss_limits: dict[str, Annotated[float, Meta(ge=0, le=1e300)]] = declare_setting(
        {}, "Damage threshold by feature name, in units of the loss.", "pairs", "--loss-limit"
    )
    labels_due_days: Annotated[int, Meta(ge=0, le=1000)] = declare_setting(
        14, "The days after which a period without enough labels fails."
    )
    label_maturity_days: Annotated[int, Meta(ge=0, le=1000)] | None = declare_setting(
        None, "The days after which a period's labels are final, and an absent one is negative."
    )
    default_label: str | int | float | bool | None = declare_setting(
        None, "The label of a row that has none. With label_maturity_days, the negative class."
    )
    label_time_column: str | None = declare_setting(
        None, "The column of labels_path with each label's time. An id's latest label counts."
    )
    random_state: Seed = declare_setting(42, "The seed of the permutation test.")
