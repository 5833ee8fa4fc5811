"""A run as files for a paper: figures, tables for a spreadsheet, and the methods paragraph."""

import csv
import json
import re
from pathlib import Path
from typing import Any

import pandas as pd
from openpyxl import Workbook
from openpyxl.cell import WriteOnlyCell

from metaprobe.errors import InputError
from metaprobe.report.codec import plain
from metaprobe.report.methods import paragraph, reproduction
from metaprobe.report.plots import to_bytes
from metaprobe.report.record import Record
from metaprobe.report.text import shortened, visible
from metaprobe.store.runs import writing_to

_FORMULA = re.compile(r"\s*[=+\-@]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?")
_SHEET_ROWS, _CELL_LENGTH = 1_048_576, 32_767  # Excel's limits


def check_export_folder(folder: Path) -> None:
    with writing_to(folder):
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise InputError(f"{folder} is not empty. Export to a new folder.")


def export(result: Record, findings: pd.DataFrame, folder: Path) -> None:
    check_export_folder(folder)
    with writing_to(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for number, figure in enumerate(result.figures, 1):
            for kind in ("svg", "pdf"):
                (folder / f"figure-{number}.{kind}").write_bytes(to_bytes(figure, kind))
        captions = [f"Figure {i}. {figure.title}. {figure.caption}" for i, figure in enumerate(result.figures, 1)]
        text = "\n\n".join(filter(None, [paragraph(result), reproduction(result), *captions]))
        (folder / "methods.txt").write_text(visible(text) + "\n", encoding="utf-8")
        items = _rows(result.items)
        _write_csv(_rows(findings), folder / "findings.csv")
        _write_csv(items, folder / "items.csv")
        if len(items) <= _SHEET_ROWS:
            _write_workbook(items, folder / "items.xlsx")


def _rows(frame: pd.DataFrame) -> list[list[Any]]:
    """The header, then the rows, as numbers, text and None."""

    def cell(value: Any) -> Any:
        value = plain(value)
        if isinstance(value, list | dict):
            value = json.dumps(value, ensure_ascii=False)
        return visible(value) if isinstance(value, str) else value

    return [list(map(cell, row)) for row in (frame.columns, *frame.itertuples(index=False, name=None))]


def _write_csv(rows: list[list[Any]], path: Path) -> None:
    def quoted(cell: Any) -> Any:  # a CSV file has no types, so an apostrophe keeps a spreadsheet from running the cell
        return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) and not _NUMBER.fullmatch(cell) else cell

    with path.open("w", encoding="utf-8-sig", newline="") as file:  # Excel reads UTF-8 only after a byte-order mark
        csv.writer(file).writerows(map(quoted, row) for row in rows)


def _write_workbook(rows: list[list[Any]], path: Path) -> None:
    book = Workbook(write_only=True)
    sheet = book.create_sheet("items")

    def text(value: str) -> Any:
        cell = WriteOnlyCell(sheet, shortened(value, _CELL_LENGTH - 1))
        if cell.data_type != "s":  # openpyxl takes "=…" for a formula and "#N/A" for an error
            cell.data_type, cell.quotePrefix = "s", True
        return cell

    for row in rows:
        sheet.append([text(value) if isinstance(value, str) else value for value in row])
    book.save(path)
