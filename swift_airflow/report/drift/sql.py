"""Render the conditions of the affected rows as a SQL predicate, in DuckDB's dialect.

The predicate selects the rows that `Condition.match_rows` does. So it is never NULL for a row that
it selects, and it reads NaN, the model's sentinel and text such as "NA" as nulls where they occur.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from swift_airflow.core.diagnosis.selection import Condition
from swift_airflow.core.rows import SourceColumn
from swift_airflow.core.trees.buckets import BucketSet, Category
from swift_airflow.parsing.numbers import NULL_LITERALS

MAX_LISTED_CATEGORIES = 2000

# Other engines read a backslash as an escape, and a control character would break the line.
_SPECIAL_CHARACTER = re.compile("([\\\\\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069])")
_MAX_EXACT_DIGITS = 7  # Of a literal that is the same number as a decimal, a float and a double.


@dataclass(frozen=True, eq=False)
class PredicateWriter:
    """Writes predicates for one period's data.

    :param bucket_sets: The used features, by name.
    :param complete_columns: The names of the features that have no nulls.
    """

    bucket_sets: Mapping[str, BucketSet]
    source_columns: Mapping[str, SourceColumn]
    complete_columns: frozenset[str]

    def format_conditions(self, conditions: Sequence[Condition]) -> str | None:
        """Format a conjunction, or return None if a condition has no equivalent in SQL."""
        terms = [self._format_condition(condition) for condition in conditions]
        if None in terms:
            return None
        return " AND ".join(filter(None, terms)) or "TRUE"

    def _format_condition(self, condition: Condition) -> str | None:
        name = condition.column
        buckets = self.bucket_sets.get(name)
        name = buckets.column_name if buckets else name
        source = self.source_columns.get(name, SourceColumn((name,)))
        if not all(source.path) or any("\0" in part for part in source.path):
            return None
        column = ".".join(map(quote_identifier, source.path))
        if condition.kind == "segments":
            return _format_segments(column, condition)
        if buckets and buckets.time_part:  # No column has its values, but its nulls are the time's.
            is_null = _format_null_text(column, NULL_LITERALS, [])
            return is_null if condition.kind == "null" else None
        if buckets is None or buckets.categories is None:
            is_plain = name in self.complete_columns and not source.is_text
            missing_range = buckets.missing_range if buckets else None
            return _format_numbers(column, source, condition, is_plain, missing_range)
        null_literals = NULL_LITERALS if source.is_text else frozenset()
        is_null = _format_null_text(column, null_literals, buckets.categories)
        if condition.kind == "null":
            return is_null
        if condition.values:
            is_parsed = source.is_text and type(condition.values[0]) in (int, float)
            column = f"TRY_CAST({column} AS DOUBLE)" if is_parsed else column
            return _format_membership(column, condition.values)
        if len(buckets.categories) > MAX_LISTED_CATEGORIES:
            return None
        is_unknown = _format_membership(column, buckets.categories, is_negated=True)
        return f"{is_unknown} AND NOT {is_null}" if source.is_text else is_unknown


def join_alternatives(predicates: Sequence[str]) -> str:
    """Join predicates with OR, in parentheses, so that the result can be combined with AND."""
    distinct = list(dict.fromkeys(predicates))
    if "TRUE" in distinct or len(distinct) == 1:
        return "TRUE" if "TRUE" in distinct else distinct[0]
    return f"({' OR '.join(f'({predicate})' for predicate in distinct)})"


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def format_literal(value: Category | None) -> str:
    """Format text, a boolean or a number."""
    if isinstance(value, str):
        parts = [
            f"chr({ord(part)})" if index % 2 else "'" + part.replace("'", "''") + "'"
            for index, part in enumerate(_SPECIAL_CHARACTER.split(value))
        ]
        return parts[0] if len(parts) == 1 else f"({' || '.join(parts)})"
    if value is None or isinstance(value, int):
        return "NULL" if value is None else str(value).upper()
    if not math.isfinite(value):
        return f"CAST('{value}' AS DOUBLE)"
    text = repr(float(value)).removesuffix(".0")
    # A decimal literal would be converted to the type of a FLOAT column, but a double is not.
    if "e" in text or (len(text) <= _MAX_EXACT_DIGITS + 1 and float(np.float32(value)) == value):
        return text
    return f"{text}e0"


def _format_numbers(
    column: str,
    source: SourceColumn,
    condition: Condition,
    is_plain: bool,
    missing_range: tuple[float, float] | None,
) -> str:
    cell = f"replace(CAST({column} AS VARCHAR), ',', '.')" if source.has_decimal_comma else column
    number = column if is_plain else f"TRY_CAST({cell} AS DOUBLE)"
    null_tests = [f"isnan({number})"]
    if source.is_text:  # Text that SQL cannot cast, such as "yes" or "1,000", is not a null.
        null_tests = [_format_null_text(column, NULL_LITERALS, [])]
    if missing_range:
        null_tests.append(_format_bounds(number, *missing_range))
    if condition.kind == "null":
        tests = null_tests if source.is_text else [f"{number} IS NULL", *null_tests]
        return f"({' OR '.join(tests)})" if len(tests) > 1 else tests[0]
    terms = []
    if condition.lower is not None or condition.upper is not None:
        terms.append(_format_bounds(number, condition.lower, condition.upper, condition.is_negated))
    if is_plain:
        return terms[0] if terms else ""
    # NaN compares as the highest number.
    if (condition.upper is None) != condition.is_negated or missing_range:
        terms += [f"NOT {test}" for test in null_tests]
    return " AND ".join(terms)


def _format_bounds(
    number: str, lower: float | None, upper: float | None, is_negated: bool = False
) -> str:
    if lower is None:
        return f"{number} {'>' if is_negated else '<='} {format_literal(upper)}"
    if upper is None:
        return f"{number} {'<' if is_negated else '>='} {format_literal(lower)}"
    if lower == upper:
        return f"{number} {'<>' if is_negated else '='} {format_literal(lower)}"
    operator = "NOT BETWEEN" if is_negated else "BETWEEN"
    return f"{number} {operator} {format_literal(lower)} AND {format_literal(upper)}"


def _format_membership(
    column: str, values: Sequence[Category | None], is_negated: bool = False
) -> str:
    literals = ", ".join(map(format_literal, values))
    if any(isinstance(value, str) for value in values):
        literals = ", ".join(format_literal(str(value)) for value in values)
        # Otherwise the names would be converted to the type of a column that has numbers now.
        column = f"CAST({column} AS VARCHAR)" if is_negated else column
    elif is_negated and not isinstance(values[0], bool):
        # An unseen category can be text, and NaN is a null.
        number = f"TRY_CAST({column} AS DOUBLE)"
        return f"{column} IS NOT NULL AND COALESCE({number} NOT IN ({literals}, 'NaN'), TRUE)"
    if len(values) == 1:
        return f"{column} {'<>' if is_negated else '='} {literals}"
    return f"{column} {'NOT IN' if is_negated else 'IN'} ({literals})"


def _format_null_text(
    column: str, null_literals: frozenset[str], known: Sequence[Category | None]
) -> str:
    """Format the test for a null. Text such as "NA" is one, unless it is a `known` value."""
    if not null_literals:
        return f"{column} IS NULL"
    text = f"CAST({column} AS VARCHAR)"
    test = _format_membership(f"lower(trim({text}))", sorted(null_literals))
    names = [name for name in known if isinstance(name, str)]
    if exceptions := [name for name in names if name.strip().lower() in null_literals]:
        test += f" AND {_format_membership(column, exceptions, is_negated=True)}"
    return f"({column} IS NULL OR {test})"


def _format_segments(column: str, condition: Condition) -> str:
    """Format one value, or the negation of a list, which is a pool. None stands for null."""
    values = [value for value in condition.values if value is not None]
    is_null = _format_null_text(column, NULL_LITERALS, ["NA", *values])
    if not condition.is_negated:
        return _format_membership(column, values) if values else is_null
    is_other = _format_membership(column, values, is_negated=True) if values else "TRUE"
    if None in condition.values:
        return f"{is_other} AND NOT {is_null}"
    return f"({is_other} OR {is_null})"
