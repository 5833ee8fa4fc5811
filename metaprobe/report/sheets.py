"""Tables as CSV and Excel files, in which no spreadsheet runs a cell and `mp.read_task` finds the text unchanged."""

import csv
import io
import json
from pathlib import Path
from typing import Any

import pandas as pd
from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from metaprobe.report.codec import plain
from metaprobe.store.escapes import CONTINUED, ESCAPED, escape, is_formula, is_fragile

SHEET_ROWS = 1_048_576  # Excel's limit
_CELL_LENGTH = 32_767  # Excel's limit, in UTF-16 units, of which an emoji takes two


def write_csv(frame: pd.DataFrame, path: Path) -> None:
    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel reads UTF-8 only after a byte-order mark
        csv.writer(file).writerows(_rows(frame, typed=False))


def write_workbook(frame: pd.DataFrame, path: Path) -> None:
    book = Workbook(write_only=True)
    sheet = book.create_sheet("items")

    def text(value: str) -> Any:
        cell = WriteOnlyCell(sheet, value)
        if cell.data_type != "s" or is_formula(value):  # openpyxl takes "=…" for a formula and "#N/A" for an error
            cell.data_type, cell.quotePrefix = "s", True
        return cell

    for row in _rows(frame, typed=True):
        sheet.append([text(value) if isinstance(value, str) else value for value in row])
    book.save(buffer := io.BytesIO())  # on a full disk, a zip file that is left open prints a traceback
    path.write_bytes(buffer.getvalue())


def _rows(frame: pd.DataFrame, typed: bool) -> list[list[Any]]:
    """The header, then the rows, as numbers, text and None. A `typed` file marks its text as text, as Excel's does."""
    columns, rows, added = list(map(str, frame.columns)), [], dict[str, None]()
    for values in frame.itertuples(index=False, name=None):
        row, escaped = [], []
        more: dict[str, str] = {}  # the cells of the columns that this row adds
        for column, value in zip(columns, map(_flat, values), strict=True):
            if isinstance(value, str) and _needs_escape(value, typed):
                value, *rest = escape(value, _CELL_LENGTH // 2 if typed else None)
                continued = {f"{column}{CONTINUED}{number}": piece for number, piece in enumerate(rest, 2)}
                more |= continued
                escaped += [column, *continued]
            row.append(value)
        if escaped:
            more[ESCAPED] = _heading(",".join(escaped), typed)
        added |= dict.fromkeys(more)
        rows.append((row, more))
    header = [_heading(column, typed) for column in (*columns, *added)]
    return [header, *([*row, *map(more.get, added)] for row, more in rows)]


def _flat(value: Any) -> Any:
    value = plain(value)
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict) else value


def _needs_escape(text: str, typed: bool) -> bool:
    return is_fragile(text) or (len(text.encode("utf-16-le")) > 2 * _CELL_LENGTH if typed else is_formula(text))


def _heading(name: str, typed: bool) -> str:
    return escape(name)[0] if _needs_escape(name, typed) else name
