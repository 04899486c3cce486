"""Measure how often the drift verdict names partial incidents that stay in the usual range.

    python -m benchmarks.subtle [--directory PANEL] [--held-out] [--quick] [--kinds KINDS] [SET ...]

A (column, incident) pair counts if it adds 2% to the loss of 12 evenly spaced monitored periods. It
is injected into the periods at 25%, 50%, 75% and 100% of the monitored span, each after the clean
history. An injection counts if it changes the margins by 5% of their standard deviation on average.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from benchmarks.forward import Replay, compute_mean
from benchmarks.panel import Panel, load_panel
from benchmarks.set_options import build_parser, run_on_all_sets, select_sets
from swift_airflow.core.incidents import (
    GROSS_INCIDENTS,
    SUBTLE_INCIDENTS,
    ColumnSummary,
    Corruption,
    corrupt_column,
    inject_incident,
    replace_fraction,
    summarize_columns,
)

MIN_LOSS_INCREASE = 0.02
MIN_IMPACT = 0.05
_LOSS_PERIOD_COUNT = 12
_SPAN_FRACTIONS = (0.25, 0.5, 0.75, 1.0)
_QUICK_PAIR_COUNT = 12
_HEADERS = ("clean fail", "named", "wrong blame", "fail")


def _quantize_values(
    values: np.ndarray, summary: ColumnSummary, _: np.random.Generator
) -> np.ndarray:
    return (values / summary.std).round() * summary.std if summary.std else values


# For numeric columns. The detector is not tuned on these; one that guides a change is not unseen.
UNSEEN_CORRUPTIONS: dict[str, Corruption] = {
    "quantized": _quantize_values,
    "partial_zero": lambda values, _, rng: replace_fraction(values, 0.0, 0.3, rng),
    "spread": lambda values, summary, _: summary.median + (values - summary.median) / 2,
}
INCIDENTS_BY_GROUP = {
    "subtle": SUBTLE_INCIDENTS,
    "gross": GROSS_INCIDENTS,
    "unseen": tuple(UNSEEN_CORRUPTIONS),
}


@dataclass(frozen=True, eq=False)
class Injection:
    """One monitored period's rows, with an incident in `column`."""

    period_index: int
    column: str
    incident: str
    changed_columns: list[str]  # `column`, and the other column of a swap.
    rows: pd.DataFrame


class PanelInjector:
    """Injects incidents into a panel's periods, with the statistics of its reference."""

    def __init__(self, panel: Panel) -> None:
        self.panel = panel
        is_categorical = [panel.reference[name].dtype == "category" for name in panel.features]
        self._summaries = summarize_columns(self._encode_columns(panel.reference), is_categorical)

    def list_harmful_pairs(self, incidents: Sequence[str]) -> list[tuple[str, str]]:
        """List the (column, incident) pairs that add `MIN_LOSS_INCREASE` to the loss."""
        panel = self.panel
        indices = np.linspace(0, len(panel.periods) - 1, _LOSS_PERIOD_COUNT).astype(int)
        clean_loss = panel.compute_loss(pd.concat(panel.periods[index][1] for index in indices))
        pairs = []
        for column, summary in zip(panel.features, self._summaries, strict=True):
            for incident in filter(summary.supports_incident, incidents):
                rows = pd.concat(self.inject(index, column, incident).rows for index in indices)
                if panel.compute_loss(rows) / clean_loss - 1 >= MIN_LOSS_INCREASE:
                    pairs.append((column, incident))
        return pairs

    def iter_injections(self, pairs: Sequence[tuple[str, str]]) -> Iterator[Injection]:
        """Yield the pairs' injections that change the margins by at least `MIN_IMPACT`."""
        panel = self.panel
        min_change = MIN_IMPACT * panel.predict_margins(panel.reference).std()
        for fraction in _SPAN_FRACTIONS:
            index = max(int(len(panel.periods) * fraction) - 1, 0)
            clean_margins = panel.predict_margins(panel.periods[index][1])
            for column, incident in pairs:
                injection = self.inject(index, column, incident)
                changes = np.abs(panel.predict_margins(injection.rows) - clean_margins)
                if changes.mean() >= min_change:
                    yield injection

    def inject(self, period_index: int, column: str, incident: str) -> Injection:
        """Inject one incident. The result depends only on the arguments."""
        rows = self.panel.periods[period_index][1]
        rng = np.random.default_rng(len(rows))
        columns = self._encode_columns(rows)
        index = self.panel.features.index(column)
        summary = self._summaries[index]
        if corruption := UNSEEN_CORRUPTIONS.get(incident):
            replacements = {index: corrupt_column(columns[index], corruption, summary, rng)}
        else:
            replacements = inject_incident(columns, index, incident, summary, rng)
        changed = {self.panel.features[key]: values for key, values in replacements.items()}
        if summary.is_categorical:
            codes = np.nan_to_num(changed[column], nan=-1).astype(int)
            changed[column] = pd.Categorical.from_codes(codes, dtype=rows[column].dtype)
        return Injection(period_index, column, incident, list(changed), rows.assign(**changed))

    def _encode_columns(self, rows: pd.DataFrame) -> list[np.ndarray]:
        return [_encode_column(rows[name]) for name in self.panel.features]


def measure_panel(panel: Panel, incidents: Sequence[str], quick: bool) -> tuple[list[float], int]:
    """Return the rates of `_HEADERS` as fractions, and the number of injections."""
    injector = PanelInjector(panel)
    pairs = injector.list_harmful_pairs(incidents)
    if quick:
        indices = np.random.default_rng(0).permutation(len(pairs))[:_QUICK_PAIR_COUNT]
        pairs = [pairs[index] for index in indices]
    replay = Replay(panel)
    is_named, is_wrong_blame, is_failed = [], [], []
    for injection in injector.iter_injections(pairs):
        index = injection.period_index
        result = replay.test_period(index, injection.rows, replay.clean_results[:index])
        named_columns = set(result.drifted_features).intersection(panel.features)
        is_failed.append(result.status != "ok")
        is_named.append(injection.column in named_columns)
        if is_named[-1]:
            is_wrong_blame.append(not named_columns.issubset(injection.changed_columns))
    rates = map(compute_mean, (is_named, is_wrong_blame, is_failed))
    return [replay.compute_clean_failure_rate(), *rates], len(is_named)


def measure_all_sets(panel_directory: str | None) -> None:
    run_on_all_sets(main, panel_directory)


def main(arguments: list[str] | None = None) -> None:
    """Print a row of percentages as each set finishes, and then their mean."""
    parser = build_parser(__doc__)
    parser.add_argument("--quick", action="store_true", help="inject only a sample of the pairs")
    parser.add_argument(
        "--kinds",
        choices=INCIDENTS_BY_GROUP,
        default="subtle",
        help="the group of incidents; the detector is not tuned on the unseen ones",
    )
    options = parser.parse_args(arguments)
    _print_row("", [*_HEADERS, "injections"])
    all_rates = []
    for name in select_sets(options):
        panel = load_panel(name, options.directory)
        rates, count = measure_panel(panel, INCIDENTS_BY_GROUP[options.kinds], options.quick)
        all_rates.append(rates)
        _print_row(name, [*map(_format_rate, rates), str(count)])
    _print_row("mean", list(map(_format_rate, pd.DataFrame(all_rates).mean())))


def _encode_column(column: pd.Series) -> np.ndarray:
    if column.dtype != "category":
        return column.to_numpy(np.float32)
    codes = column.array.codes
    return np.where(codes < 0, np.nan, codes)


def _format_rate(rate: float) -> str:
    return "-" if np.isnan(rate) else f"{100 * rate:.1f}"


def _print_row(name: str, cells: Sequence[str]) -> None:
    print(f"{name:<12}" + "".join(f"{cell:>13}" for cell in cells), flush=True)


if __name__ == "__main__":
    main()
