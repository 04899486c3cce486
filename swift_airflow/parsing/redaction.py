"""Redact cell values for error messages.

In a misaligned row, the value of any column can end up in a requested column. So a value is shown
only if it is a well-known placeholder, or a short name that many rows have. Others are masked.
"""

import re

_MAX_MASKED_LENGTH = 40
_PLACEHOLDER = re.compile(
    r"(?i:unknown|missing|undefined|invalid|error|pending|tbd|n\.a\.|not available)"
    r"|#(DIV/0!|VALUE!|REF!|NAME\?|NUM!|NULL!)"  # The errors of a spreadsheet.
    r"|-?\d\d?(\.0)?"  # Such as a class that the model lacks.
)
_CLASS_NAME = re.compile(r"[^\W\d][\w -]{0,30}")


def redact_cell(cell: str, is_common: bool = False) -> str:
    """Return the quoted value if it is safe to show, and otherwise its mask.

    :param is_common: Whether many rows have the value, so that a short name identifies no row.
    """
    if _PLACEHOLDER.fullmatch(cell) or (is_common and _CLASS_NAME.fullmatch(cell)):
        return repr(cell)
    return f"text of the form {mask_text(cell[:_MAX_MASKED_LENGTH])!r}"


def mask_text(text: str) -> str:
    """Replace each digit with 9, and each letter with x or X."""
    return re.sub(r"[^\W_]", _mask_character, text)


def _mask_character(match: re.Match[str]) -> str:
    if match[0].isdigit():
        return "9"
    return "X" if match[0].isupper() else "x"
