"""Measure the affected rows and the stated causes, on real data with partial faults.

    python -m benchmarks.affected_rows [--directory PANEL] [--held-out] [--kinds KIND,...] [SET ...]

Each kind of fault is injected into each of the model's most important features, in one period after
its clean history. A row counts as affected if its value changed. The figures cover the injections
that fail the period. F1 compares `find_affected_rows` with those rows. A cause is specific unless
it only says what changed, and is true if it names the injected kind with the right numbers.
"""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import duckdb
import numpy as np
import pandas as pd

from benchmarks.forward import SEGMENT_COLUMNS
from benchmarks.panel import Panel, load_panel
from benchmarks.set_options import build_parser, run_on_all_sets, select_sets
from swift_airflow import DriftResult, SWIFTMonitor

NUMERIC_KINDS = ("default", "median", "unit", "outliers", "cap")
KINDS = ("null", *NUMERIC_KINDS, "unseen", "segment", "wrong join", "join in a run")
_TRUE_CODES = {
    "null": ("nulls",),
    "default": ("default_value",),
    "median": ("default_value",),
    "unit": ("unit_change",),
    "outliers": ("unit_change",),
    "cap": ("capped_values",),
    "unseen": ("unseen_categories",),
    "segment": ("unit_change", "nulls"),
    "wrong join": ("wrong_join",),
    "join in a run": ("wrong_join",),
}
_DESCRIPTIVE_CODES = ("mean_shift", "distribution_shift", "out_of_range", None)
_FRACTIONS = (0.1, 0.2, 0.3, 0.5)
_FACTORS = (1000.0, 0.001, 100.0, 0.01, 60.0, 1 / 60)
_FEATURE_COUNT = 4
_HISTORY_PERIODS = 8
_MAX_FACTOR_ERROR = 1.3
_MAX_FRACTION_ERROR = 0.05


@dataclass(frozen=True, eq=False)
class Injection:
    kind: str
    column: str
    rows: pd.DataFrame
    is_changed: np.ndarray
    parameter: float | None  # The factor, the default or the cap.


def inject_partial_fault(
    panel: Panel, rows: pd.DataFrame, column: str, kind: str, rng: np.random.Generator
) -> Injection | None:
    """Inject one fault. Return None if the kind does not apply to the column or the set."""
    is_categorical = rows[column].dtype == "category"
    segment_column = SEGMENT_COLUMNS.get(panel.name)
    if (kind in NUMERIC_KINDS and is_categorical) or (kind == "unseen" and not is_categorical):
        return None
    if kind == "segment" and segment_column in (None, column):
        return None
    clean = rows[column].astype(object if is_categorical else float)
    is_selected = rng.random(len(rows)) < (0.03 if kind == "outliers" else rng.choice(_FRACTIONS))
    reference = panel.reference[column]
    get_parameter: dict[str, Callable[[], float]] = {
        "default": lambda: float(rng.choice([0.0, -1.0, -999.0])),
        "median": reference.median,
        "unit": lambda: rng.choice(_FACTORS),
        "outliers": lambda: 100.0,
        "cap": lambda: reference.quantile(rng.choice([0.6, 0.8]), interpolation="lower"),
        "segment": lambda: rng.choice(_FACTORS),
    }
    parameter = (
        None if is_categorical or kind not in get_parameter else float(get_parameter[kind]())
    )
    faulty: object = parameter
    if kind == "segment":
        counts = rows[segment_column].value_counts()
        is_selected = (rows[segment_column] == counts.index[1]).to_numpy()
    if kind in ("unit", "outliers", "segment") and parameter:
        faulty = clean * parameter
    elif kind == "cap":
        is_selected = (clean > parameter).to_numpy()
    elif kind == "unseen":
        faulty = rng.choice(["new 1", "new 2"], len(rows))
    elif "join" in kind:
        faulty = rng.permutation(clean.to_numpy())
        is_selected = np.sort(is_selected) if kind == "join in a run" else is_selected
    values = clean.mask(is_selected, np.nan if faulty is None else faulty)
    is_changed = ((values != clean) & ~(values.isna() & clean.isna())).to_numpy()
    return Injection(kind, column, rows.assign(**{column: values}), is_changed, parameter)


def verify_cause(injection: Injection, code: str | None, text: str) -> bool:
    """Return whether a specific cause has the injected kind, factor, value and fraction."""
    values = injection.rows[injection.column]
    if code == "calendar_mismatch":  # Any fault of a calendar feature is one.
        match = re.search(r"([\d.]+)% of rows", text)
        fraction = float(match[1]) / 100 if match else 1.0
        return abs(fraction - injection.is_changed.mean()) <= _MAX_FRACTION_ERROR
    if code in ("constant_value", "default_value") and "of rows" not in text:
        return values[injection.is_changed].nunique() == 1
    if code not in _TRUE_CODES[injection.kind]:
        return False
    if match := re.search(r"([\d,.]+) times (larger|smaller)", text):
        factor = float(match[1].replace(",", "")) ** (1 if match[2] == "larger" else -1)
        if abs(np.log(factor / (injection.parameter or 1))) > np.log(_MAX_FACTOR_ERROR):
            return False
    expected_fraction = injection.is_changed.mean()
    if match := re.search(r"(?:default|capped at|floored at) (-?[\d,.]*\d)", text):
        if not np.isclose(float(match[1].replace(",", "")), injection.parameter or 0, rtol=1e-3):
            return False
        expected_fraction = (values == injection.parameter).mean()
    match = re.search(r"about ([\d.]+)% of rows", text)
    if match and not text.startswith("in "):  # A segment's fraction is of its own rows.
        return abs(float(match[1]) / 100 - expected_fraction) <= _MAX_FRACTION_ERROR
    return True


def score_injection(
    monitor: SWIFTMonitor, injection: Injection, result: DriftResult
) -> dict[str, object]:
    """Compare a failing result's rows, predicate and cause with the injection."""
    is_selected = monitor.find_affected_rows(injection.rows, result)
    true_count = (is_selected & injection.is_changed).sum()
    is_sql_equal = np.nan
    if result.affected_rows_sql:
        table = duckdb.from_df(injection.rows.assign(row_index=np.arange(len(injection.rows))))
        indices = table.filter(result.affected_rows_sql).fetchnumpy()["row_index"]
        is_sql_equal = np.array_equal(np.sort(indices), np.flatnonzero(is_selected))
    findings = [item for item in result.build_findings() if item["name"] == injection.column]
    code, text = (findings[0]["cause_code"], findings[0]["cause"]) if findings else (None, "")
    is_specific = code not in _DESCRIPTIVE_CODES
    return {
        "F1": 2 * true_count / (is_selected.sum() + injection.is_changed.sum()),
        "fraction error": abs((result.affected_fraction or 0) - injection.is_changed.mean()),
        "has predicate": result.affected_rows_sql is not None,
        "same in DuckDB": is_sql_equal,
        "specific cause": is_specific,
        "cause is true": verify_cause(injection, code, text) if is_specific else np.nan,
    }


def iter_scores(panel: Panel, kinds: Sequence[str], seed: int) -> Iterator[dict[str, object]]:
    """Yield the scores of each injection. One that passes has only its kind."""
    segment_column = SEGMENT_COLUMNS.get(panel.name)
    monitor = SWIFTMonitor(panel.model, segment_by=segment_column, n_permutations=100)
    monitor.fit(panel.reference[panel.features], periods=panel.reference.period)
    history: list[DriftResult] = []
    clean_periods = []
    for day, rows in panel.periods[:_HISTORY_PERIODS]:
        result = monitor.test(rows[panel.features], day=day, history=history)
        if result.status == "ok":
            clean_periods.append((day, rows[panel.features], list(history)))
        history.append(result)
    rng = np.random.default_rng(seed)
    columns = sorted(panel.features, key=lambda name: -monitor.importances_[name])
    for kind in kinds if clean_periods else ():
        count = 0
        for column in columns:
            day, rows, earlier = clean_periods[rng.integers(len(clean_periods))]
            injection = inject_partial_fault(panel, rows, column, kind, rng)
            if injection is None or not injection.is_changed.any() or count == _FEATURE_COUNT:
                continue
            count += 1
            result = monitor.test(injection.rows, day=day, history=earlier)
            scores = {} if result.status == "ok" else score_injection(monitor, injection, result)
            yield {"kind": kind, "fails": result.status != "ok", **scores}


def measure_all_sets(panel_directory: str | None) -> None:
    run_on_all_sets(main, panel_directory)


def main(arguments: list[str] | None = None) -> None:
    """Print the mean of each score, by kind of fault and over all injections."""
    parser = build_parser(__doc__)
    parser.add_argument("--kinds", default=",".join(KINDS), help="the kinds, separated by commas")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    records = [
        record
        for name in select_sets(options)
        for record in iter_scores(
            load_panel(name, options.directory), options.kinds.split(","), options.seed
        )
    ]
    scores = pd.DataFrame(records).set_index("kind").astype(float)
    groups = pd.concat([scores, scores.rename(index=lambda _: "all")]).groupby("kind", sort=False)
    print(groups.mean().round(3).assign(injections=groups.size()).to_string(na_rep="-"))


if __name__ == "__main__":
    main()
