"""Generate reference/api.md from the docstrings. `make docs` runs this script."""

import dataclasses
import inspect
import re
from annotationlib import Format, type_repr
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

from swift_airflow import (
    DriftResult,
    InputError,
    LossResult,
    MonitorConfig,
    StorageError,
    SwiftError,
    SWIFTMonitor,
    operators,
)
from swift_airflow.core import normalization
from swift_airflow.core.impact import Impact
from swift_airflow.core.loss.evaluation import FeatureLoss, SegmentLoss
from swift_airflow.core.loss.paired import MetricDifference
from swift_airflow.core.settings import EvaluationSettings, FitSettings
from swift_airflow.core.stats.thresholds import CheckResult
from swift_airflow.report import figures
from swift_airflow.report.backtest import BacktestResult
from swift_airflow.report.loss.comparison import ComparisonResult
from swift_airflow.report.result import DailyResult, Result
from swift_airflow.report.svg import Figure
from swift_airflow.results.comparison import GroupComparison
from swift_airflow.results.drift import ColumnDrift, FeatureDrift, PredictionDrift, SegmentDrift
from swift_airflow.results.summary import ResultSummary

PAGE_PATH = Path(__file__).parent / "reference" / "api.md"
INTRODUCTION = """\
# API

`make docs` generates this page from the docstrings. [Python](python.md) and
[operators](operators.md) show these names in use. The arguments that they share are omitted here,
and described in [settings](settings.md)."""

SETTING_NAMES = {
    field.name for cls in (FitSettings, EvaluationSettings) for field in dataclasses.fields(cls)
}
# Each class with its public methods. The other methods serve the reports and the operators.
RESULT_CLASSES: dict[type, list[str]] = {
    Result: ["summary", "to_frame", "to_html", "to_dict"],
    DailyResult: ["alert"],
    DriftResult: [],
    ColumnDrift: [],
    FeatureDrift: [],
    PredictionDrift: [],
    SegmentDrift: [],
    Impact: [],
    LossResult: [],
    FeatureLoss: [],
    SegmentLoss: [],
    ComparisonResult: [],
    GroupComparison: ["get_metric"],
    MetricDifference: [],
    CheckResult: [],
    BacktestResult: [],
    ResultSummary: [],
}


def render_page() -> str:
    """Render the page as Markdown. An undocumented public name or parameter raises an error."""
    exports = [getattr(operators, name) for name in operators.__all__]
    classes = [export for export in exports if inspect.isclass(export)]
    exception_classes = [cls for cls in classes if issubclass(cls, Exception)]
    blocks = [
        INTRODUCTION,
        "## Monitor",
        "`from swift_airflow import SWIFTMonitor`",
        render_constructor(SWIFTMonitor),
        *(render_function(method, "SWIFTMonitor.") for method in list_functions(SWIFTMonitor)),
        "## Config",
        "`from swift_airflow import MonitorConfig`",
        render_constructor(MonitorConfig),
        "## Results",
        "Results are immutable, and their fields are the keys of `result.json`.",
        *(render_dataclass(cls, method_names) for cls, method_names in RESULT_CLASSES.items()),
        "## Operators",
        "These are in `swift_airflow.operators`. Each operator also takes Airflow's own arguments.",
        *(render_constructor(cls) for cls in classes if cls not in exception_classes),
        *(render_function(export) for export in exports if export not in classes),
        "## Figures",
        "These are in `swift_airflow.report.figures`.",
        *map(render_function, list_functions(figures)),
        render_dataclass(Figure, ["save"]),
        "## Mean SHAP values",
        "These are in `swift_airflow.core.normalization`.",
        *map(render_function, list_functions(normalization)),
        "## Errors",
        "The first three are in `swift_airflow`, and the others in `swift_airflow.operators`.\n"
        "[Errors and codes](errors.md) lists the values of `code`.",
        render_exception_table([SwiftError, InputError, StorageError, *exception_classes]),
    ]
    return join_blocks(*blocks) + "\n"


def list_functions(owner: ModuleType | type) -> list[Callable[..., Any]]:
    """List the public functions that a module or class defines, in source order."""
    module_name = owner.__name__ if inspect.ismodule(owner) else owner.__module__
    members = [getattr(owner, name) for name in vars(owner) if not name.startswith("_")]
    return [
        member
        for member in members
        if inspect.isroutine(member) and member.__module__ == module_name
    ]


def render_function(function: Callable[..., Any], prefix: str = "") -> str:
    """Render a function's summary, parameters and return type."""
    summary, descriptions = parse_docstring(function)
    # As strings, because some annotations name modules that are imported only for type checking.
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [value for name, value in signature.parameters.items() if name != "self"]
    return_type = format_annotation(signature.return_annotation)
    return join_blocks(
        f"### {prefix}{function.__name__}",
        summary,
        render_parameter_table(parameters, descriptions),
        "" if return_type == "None" else f"Returns `{return_type}`.",
    )


def render_constructor(cls: type) -> str:
    """Render a class with the parameters that it and its bases in this package take."""
    parameters: dict[str, inspect.Parameter] = {}
    descriptions: dict[str, str] = {}
    for base in cls.__mro__:
        if base.__module__.startswith("swift_airflow"):
            descriptions = parse_docstring(base)[1] | descriptions
            signature = inspect.signature(vars(base)["__init__"], annotation_format=Format.STRING)
            for name, parameter in signature.parameters.items():
                if name in descriptions or name not in {"self", "kwargs", *SETTING_NAMES}:
                    parameters.setdefault(name, parameter)
    summary, attributes = parse_docstring(cls, "ivar")
    attribute_rows = [(f"`{name}`", description) for name, description in attributes.items()]
    return join_blocks(
        f"### {cls.__name__}",
        summary,
        render_parameter_table(parameters.values(), descriptions),
        render_table(["after a fit", "meaning"], attribute_rows),
    )


def render_dataclass(cls: type, method_names: Sequence[str]) -> str:
    """Render a data class with the fields that no documented base class has.

    A public result class inherits its fields from a data class in `swift_airflow.results`.
    """
    parent = next((base for base in cls.__mro__[1:] if base in RESULT_CLASSES), None)
    inherited_names = {field.name for field in dataclasses.fields(parent)} if parent else set()
    descriptions: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        descriptions |= parse_docstring(base)[1]
    rows = [
        (f"`{field.name}`", f"`{format_annotation(field.type)}`", descriptions[field.name])
        for field in dataclasses.fields(cls)
        if field.compare and field.name not in {"record", *inherited_names}
    ]
    parent_link = parent and f"[{parent.__name__}](#{parent.__name__.lower()})"
    return join_blocks(
        f"### {cls.__name__}",
        parse_docstring(cls)[0],
        f"It extends {parent_link} with these fields:" if parent else "",
        render_table(["field", "type", "meaning"], rows),
        *(render_function(getattr(cls, name), f"{cls.__name__}.") for name in method_names),
    )


def render_parameter_table(
    parameters: Iterable[inspect.Parameter], descriptions: Mapping[str, str]
) -> str:
    rows = []
    for parameter in parameters:
        prefix = "**" if parameter.kind is parameter.VAR_KEYWORD else ""
        has_default = parameter.default is not parameter.empty
        rows.append(
            (
                f"`{prefix}{parameter.name}`",
                f"`{format_annotation(parameter.annotation)}`",
                f"`{format_default(parameter.default)}`" if has_default else "",
                descriptions[parameter.name],
            )
        )
    return render_table(["argument", "type", "default", "meaning"], rows)


def render_exception_table(classes: Iterable[type]) -> str:
    rows = [
        (f"`{cls.__name__}`", f"`{cls.__bases__[0].__name__}`", parse_docstring(cls)[0])
        for cls in classes
    ]
    return render_table(["error", "base class", "meaning"], rows)


def render_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Render a Markdown table, or an empty string if there are no rows."""
    lines = [header, ["---"] * len(header), *rows] if rows else []
    escaped_lines = [[cell.replace("|", r"\|") for cell in line] for line in lines]
    return "\n".join(f"| {' | '.join(line)} |" for line in escaped_lines)


def join_blocks(*blocks: str) -> str:
    return "\n\n".join(filter(None, blocks))


def parse_docstring(target: object, tag: str = "param") -> tuple[str, dict[str, str]]:
    """Return a docstring's summary, and the text of each `:<tag> <name>:` entry by name."""
    if target.__doc__ is None:
        raise ValueError(f"{target!r} has no docstring.")
    summary, *entries = re.split(r"^:(?=\w+ \w+:)", inspect.cleandoc(target.__doc__), flags=re.M)
    matches = [re.fullmatch(rf"{tag} (\w+): (.*)", " ".join(entry.split())) for entry in entries]
    return summary.strip(), {match[1]: match[2] for match in matches if match}


def format_annotation(annotation: object) -> str:
    """Format a type annotation without module prefixes."""
    text = annotation if isinstance(annotation, str) else type_repr(annotation)
    return re.sub(r"\b(\w+\.)+", "", text)


def format_default(value: object) -> str:
    return "a function" if callable(value) else repr(value).replace("datetime.", "")


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page())
