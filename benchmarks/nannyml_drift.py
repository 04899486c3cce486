"""NannyML's univariate drift detection, with its checks for missing and unseen values."""

import copy
import os

import pandas as pd

_TIMESTAMP_COLUMN = "_period"


class NannyMLDetector:
    """NannyML's calculators, with their default thresholds and one chunk for each period.

    :param reference: The features of the reference.
    :param periods: The period of each reference row.
    """

    def __init__(self, reference: pd.DataFrame, periods: pd.Series) -> None:
        os.environ["NML_DISABLE_USAGE_LOGGING"] = "1"
        import nannyml

        frame = _concatenate_as_days([rows for _, rows in reference.groupby(periods)])
        self._calculators = {}
        for name in reference:
            classes = [nannyml.UnivariateDriftCalculator, nannyml.MissingValuesCalculator]
            if reference[name].dtype == "category":
                classes.append(nannyml.UnseenValuesCalculator)
            self._calculators[name] = [
                calculator_class(
                    column_names=[name], timestamp_column_name=_TIMESTAMP_COLUMN, chunk_period="D"
                ).fit(frame[[name, _TIMESTAMP_COLUMN]].copy())
                for calculator_class in classes
            ]

    def find_drifted_columns(
        self, periods: list[pd.DataFrame], columns: list[str] | None = None
    ) -> list[set[str]]:
        """Return the columns that alert in each period.

        :param columns: The columns to check. By default, all.
        """
        frame = _concatenate_as_days(periods)
        drifted_columns: list[set[str]] = [set() for _ in periods]
        for name in columns or self._calculators:
            for fitted_calculator in self._calculators[name]:
                # A calculator accumulates its results, so each call uses a copy.
                calculator = copy.deepcopy(fitted_calculator)
                table = calculator.calculate(frame[[name, _TIMESTAMP_COLUMN]].copy()).to_df()
                alerts = table.xs("alert", axis=1, level=-1).tail(len(periods))
                for names, has_alert in zip(drifted_columns, alerts.any(axis=1), strict=True):
                    if has_alert:
                        names.add(name)
        return drifted_columns


def _concatenate_as_days(periods: list[pd.DataFrame]) -> pd.DataFrame:
    """Concatenate the periods as consecutive days, regardless of their real duration."""
    days = pd.date_range("2000-01-01", periods=len(periods))
    frames = [
        rows.assign(**{_TIMESTAMP_COLUMN: day}) for rows, day in zip(periods, days, strict=True)
    ]
    return pd.concat(frames, ignore_index=True)
