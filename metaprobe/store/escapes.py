"""Text in a spreadsheet's cell: written so that nothing in it is run or lost, and read back as it was.

Control characters are spelt out, and an apostrophe goes before what would be run or taken for blank. The row's
`ESCAPED` column names the cells so changed, so that a reply that merely looks escaped is left alone.
"""

import re
from collections.abc import Callable
from typing import Any

ESCAPED = "escaped_cells"
CONTINUED = "#"  # the column "response#2" holds more of "response"

# Controls other than tab and newline, bidirectional overrides (they reorder neighbouring numbers), and what XML bans.
UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")
_SPELT = re.compile(r"\\(x[0-9a-f]{2}|u[0-9a-f]{4})")
_EXCEL_ESCAPE = re.compile(r"_(?=x[0-9A-Fa-f]{4}_)")  # Excel reads _x0041_ as A
# A backslash is spelt out only where it would be misread, so LaTeX stays legible.
_TO_SPELL = re.compile(rf"{UNSAFE.pattern}|{_EXCEL_ESCAPE.pattern}|(?={_SPELT.pattern})\\")
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # and their full-width forms
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")


def is_formula(text: str) -> bool:
    """Whether a spreadsheet may run this text, where the file does not say that it is text."""
    return bool(_FORMULA.match(text)) and not _NUMBER.fullmatch(text)


def is_fragile(text: str) -> bool:
    """Whether a cell cannot hold this text as it stands. One with only whitespace would be read as blank."""
    return text.isspace() or bool(UNSAFE.search(text) or _EXCEL_ESCAPE.search(text))


def escape(text: str, length: int | None = None) -> list[str]:
    """The cells that stand for `text`: one, or as many as it takes with `length` characters of it in each."""
    spelt = _TO_SPELL.sub(lambda match: _spelling(ord(match[0])), text)
    pieces = [spelt[start : start + length] for start in range(0, len(spelt), length)] if length else [spelt]
    return [f"'{piece}" if is_formula(piece) or piece.isspace() or piece[:1] == "'" else piece for piece in pieces]


def _spelling(code: int) -> str:
    return f"\\x{code:02x}" if code < 256 else f"\\u{code:04x}"


def restore(row: dict[str, Any], key: Callable[[str], str]) -> None:
    """Give the escaped cells of an exported `row` their own text again. `key` turns a column's name into its key."""
    listed = row.get(key(ESCAPED))
    pieces: dict[str, list[str]] = {}
    for column in listed.split(",") if isinstance(listed, str) else ():
        if isinstance(cell := row.get(key(column)), str):  # its column may have been deleted, or the cell cleared
            pieces.setdefault(key(column.partition(CONTINUED)[0]), []).append(cell.removeprefix("'"))
    for column, parts in pieces.items():
        if column in row:
            row[column] = _SPELT.sub(lambda match: chr(int(match[1][1:], 16)), "".join(parts))
