"""Delimited text and spreadsheets: find the header among the rows, as a person would."""

import csv
import io
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

from metaprobe.data.readers import records as limits
from metaprobe.data.readers.columns import NAMES, Columns, header_names, placeholders
from metaprobe.data.readers.commas import Line, cut_lines
from metaprobe.data.readers.records import Table, check_bytes, check_rows, counted, key, listing, show, tabulate
from metaprobe.errors import Caution, InputError

_HEAD = 30  # rows searched for the header
_LETTERS = "ABCDEFGHIJ"


def read_delimited(source: str, name: str, text: str, mapped: Columns, tabs: bool) -> Table:
    def fit(delimiter: str) -> tuple[int, int]:
        rows = csv.reader(io.StringIO(text[:100_000]), delimiter=delimiter, skipinitialspace=True)
        head = [(0, _trimmed(row)) for row in islice((row for row in rows if any(row)), _HEAD)]
        return _find_header(head, mapped)[0], min((len(cells) for _, cells in head[-3:]), default=0)

    text, notes = text.replace("\r\n", "\n").replace("\r", "\n"), []
    previous = csv.field_size_limit(limits.MAX_CELL)
    try:
        delimiter = max("\t,;|" if tabs else ",;\t|", key=fit)
        try:
            lines = list(_split(source, text, delimiter, csv.QUOTE_MINIMAL))
        except _Quotes:
            if delimiter != "\t":
                raise
            lines = list(_split(source, text, delimiter, csv.QUOTE_NONE))
            notes.append("Kept quotation marks as text, since they do not enclose whole cells.")
    finally:
        csv.field_size_limit(previous)
    table = _table(source, name, lines, mapped, "line")
    if delimiter in ",;" and (cut := cut_lines(text, delimiter, *_body(lines, mapped))):
        where = f"line {cut[0]}" + (f" and {counted(len(cut) - 1, 'more line')}" if cut[1:] else "")
        fix = "If so, the cells after it are in the wrong columns: put the whole cell in quotes."
        notes.append(Caution(f"A cell seems to be cut at a {delimiter!r} of its own in {where}. {fix}"))
    table.notes += notes
    return table


def _body(lines: Sequence[Line], mapped: Columns) -> tuple[Sequence[Line], list[int]]:
    """The rows under the header, and the positions of the columns that hold replies."""
    if not lines:
        return [], []
    _, start, assumed = _find_header(lines[:_HEAD], mapped)
    replies = set(map(key, mapped.get("response", NAMES["response"])))
    return lines[start:], [i for i, name in enumerate(assumed or lines[start - 1][1]) if key(name or "") in replies]


class _Quotes(InputError):
    """A quotation mark that does not follow CSV's rules."""


def _split(source: str, text: str, delimiter: str, quoting: Any) -> Iterator[Line]:
    # A reply's leading space is a token of its own, so spaces go only where the first line shows them to be padding.
    padded = bool(re.match(rf'\s*(?:"[^"\r\n]*"|[^"\r\n{delimiter}]*)[{delimiter}] ', text[:1000]))
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=padded, strict=True)
    start = 1
    try:
        for count, row in enumerate(reader):
            check_rows(source, count)
            if len(row) > limits.MAX_COLUMNS:
                raise InputError(f"{source}, line {start}: more than {limits.MAX_COLUMNS:,} columns, the limit.")
            if any(cell.strip() for cell in row):
                yield start, [cell if cell.strip() else None for cell in row]
            start = reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            problem = f"a cell is past the limit of {limits.MAX_CELL:,} characters, or its quotation mark never closes."
            raise InputError(f"{source}, line {start}: {problem}") from None
        raise _Quotes(
            f"{source}, line {start}: a quotation mark does not close where its cell ends. "
            'Put the whole cell in quotes, and write each " inside it as "".'
        ) from None


def read_workbook(source: str, name: str, data: bytes, mapped: Columns) -> Table:
    """The first visible sheet that has a header."""
    import openpyxl

    try:
        check_bytes(source, sum(member.file_size for member in zipfile.ZipFile(io.BytesIO(data)).infolist()))
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which hold no data
            written, computed = (
                openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=only) for only in (False, True)
            )
            titles = [sheet.title for sheet in written.worksheets if sheet.sheet_state == "visible"]

            def rows(title: str) -> Iterator[Line]:
                return _sheet(source, written[title], computed[title])

            title = max(titles, key=lambda title: _find_header(list(islice(rows(title), _HEAD)), mapped)[0] > 0)
            lines = list(rows(title))
    except InputError:
        raise
    except Exception as error:  # openpyxl passes on whatever zipfile and the XML parser raise
        raise InputError(f"{source} is not a readable workbook ({error}). Save it again as .xlsx or CSV.") from None
    table = _table(source, name, lines, mapped, "row")
    if len(titles) > 1:
        table.notes.append(f"Read the sheet {show(title)}, and not {listing([t for t in titles if t != title])}.")
    return table


def _sheet(source: str, written: Any, computed: Any) -> Iterator[Line]:
    for sheet in (written, computed):
        sheet.reset_dimensions()  # writers often state them wrongly
    for number, (formulas, results) in enumerate(zip(written.iter_rows(), computed.iter_rows(), strict=True), 1):
        check_rows(source, number - 1)
        if cells := _trimmed(map(_shown, formulas, results)):
            yield number, cells


def _shown(formula: Any, result: Any) -> Any:
    """A cell's value, with the zeros or per cent sign that its format shows."""
    value = result.value
    if value is None and formula.data_type == "f" and result.data_type == "n":
        return formula.value  # never computed: text that starts with "=", as pandas writes it
    if isinstance(value, int | float) and not isinstance(value, bool):
        if re.fullmatch("00+", result.number_format) and value % 1 == 0:
            return str(int(value)).zfill(len(result.number_format))
        if re.fullmatch(r"0\.00+", result.number_format) and value % 1:
            shown = f"{value:.{len(result.number_format) - 2}f}"
            return shown if float(shown) == value else value  # 3.10, but nothing rounded away
        if result.number_format.endswith("%"):
            return f"{value * 100:.12g}%"
    return value


def _trimmed(row: Iterable[Any]) -> list[Any]:
    cells = [None if isinstance(cell, str) and not cell.strip() else cell for cell in row]
    while cells and cells[-1] is None:
        cells.pop()
    return cells


def _find_header(head: Sequence[Line], mapped: Columns) -> tuple[int, int, Sequence[Any] | None]:
    """How many columns are recognised, the index of the first row of data, and the names where the file has none."""
    rows = [_trimmed(cells) for _, cells in head]
    widths = [len(row) - row.count(None) for row in rows]
    usual = max(widths, key=lambda width: (widths.count(width), width), default=0)
    first = next((index for index, width in enumerate(widths) if width >= usual), 0)
    keys = [{key(cell) for cell in row if isinstance(cell, str)} for row in rows]
    if _by_position(mapped.get("text", ()), set().union(*keys)):
        return usual - 1, first, [str(column + 1) for column in range(max(map(len, rows), default=0))]
    letters = list(_LETTERS[: max(usual - 2, 0)])
    keyed = [len(row) == usual and str(row[-1]).strip() in letters for row in rows[first:]]
    if len(letters) > 1 and keyed[0] and sum(keyed) > len(keyed) / 2:  # MMLU
        return usual, first, ["question", *letters, "answer"]
    texts, known = header_names(mapped)
    scores = [len(row & known) if row & texts else 0 for row in keys]
    if not any(scores):
        return 0, first + 1, None
    # A title may be a column's name too, but a header is wider.
    best = max(range(len(rows)), key=lambda index: (scores[index], widths[index] > 1))
    return scores[best], best + 1, None


def _by_position(names: Sequence[str], cell_keys: set[str]) -> bool:
    """Whether the text's columns are given as numbers: "1", or "Who directed {1}?" where no cell is named so."""
    slots = [() if cell_keys.issuperset(map(key, name.split("+"))) else placeholders(name) for name in names]
    columns = [column for name, in_name in zip(names, slots, strict=True) for column in in_name or [name]]
    return bool(columns) and all(column.isdecimal() for column in columns)


def _table(source: str, name: str, lines: Sequence[Line], mapped: Columns, unit: str) -> Table:
    if lines and _trimmed(lines[-1][1]) == ["```"]:  # copied from a chat; the opening fence is skipped as a title
        lines = lines[:-1]
    if not lines:
        return Table(source, name)
    _, start, assumed = _find_header(lines[:_HEAD], mapped)
    header = assumed or _trimmed(lines[start - 1][1])
    names = ["" if cell is None else str(cell) for cell in header]
    body = [(number, cells) for number, cells in lines[start:] if assumed or _trimmed(cells) != header]
    texts, _ = header_names(mapped)
    is_task = any(key(column) in texts for column in names)  # otherwise the missing column is the better message

    def records() -> Iterator[tuple[str, dict[str, Any]]]:
        for number, cells in body:
            if is_task and (width := len(_trimmed(cells))) > len(names):
                fix = "Put quotes around a cell that holds the separator" if unit == "line" else "Name every column"
                raise InputError(f"{source}, {unit} {number}: {width} cells under {len(names)} columns. {fix}.")
            row = chain(cells, [None] * len(names)) if unit == "row" else cells  # a sheet stores no trailing blanks
            yield f"{unit} {number}", {column: cell for column, cell in zip(names, row, strict=False) if column}

    table = tabulate(source, name, records())
    table.columns = {key(column): column.strip() for column in names if column}
    table.repeated = {short for short, count in Counter(map(key, names)).items() if count > 1}
    if above := start - (assumed is None):
        table.notes.append(f"Skipped {counted(above, unit)} above the table, which starts at {unit} {lines[above][0]}.")
    if assumed and not assumed[0].isdecimal():
        table.notes.append(f"No header: read each row as a question, {len(assumed) - 2} choices and the right letter.")
    if repeats := len(lines) - start - len(body):
        table.notes.append(f"Skipped {counted(repeats, 'repeat')} of the header.")
    return table
