"""MBPP and HumanEval. An item's `answers` are its tests, then the code that comes before the reply."""

import re
from typing import Any

from metaprobe.data.items import Item, Task
from metaprobe.data.readers import cells
from metaprobe.data.readers.records import Row, Table, lookup
from metaprobe.errors import InputError
from metaprobe.grading.execute import passes

COLUMNS = ("test_list", "entry_point")
_SHOWN = ("Write a function to double a number.\nassert double(4) == 8", "def double(n):\n    return 2 * n")


def read_code(table: Table) -> Task:
    items = []
    for row in table.rows:
        if any(str(cells.plain(value)).strip() not in ("None", "") for value in row.cells.values()):
            try:
                items.append(_mbpp(row) if table.has("test_list") else _humaneval(row))
            except InputError as error:
                raise table.error(row, error) from None
    if not items:
        raise InputError(f"{table.source} has no rows.")
    return Task(table.name, "questions", items, table.notes)


def _cell(row: Row, *names: str) -> str:
    text = next(filter(None, (cells.verbatim(lookup(row.cells, name)) for name in names)), "")
    if not text.strip():
        raise InputError(f"{names[0]!r} is missing or blank.")
    return text.replace("\r\n", "\n")


def _lines(row: Row, name: str) -> list[str]:
    value = cells.written_list(cells.plain(lookup(row.cells, name)))
    return list(filter(None, map(cells.text, value if isinstance(value, list) else [value])))


def _mbpp(row: Row) -> Item:
    """The first test is shown, since nothing else gives the function's name."""
    if not (tests := _lines(row, "test_list")):
        raise InputError("'test_list' holds no test.")
    if not all("assert" in test and not test.startswith("[") for test in tests):
        raise InputError("'test_list' must be a list of assertions.")
    checks = "\n".join([*_lines(row, "test_setup_code"), *tests])
    text = f"{_cell(row, 'prompt', 'text').strip()}\n{tests[0]}"
    return Item(str(row.number), text, (checks, "\n".join(_lines(row, "test_imports"))))


def _humaneval(row: Row) -> Item:
    opening, checks = _cell(row, "prompt"), f"{_cell(row, 'test')}\ncheck({_cell(row, 'entry_point').strip()})"
    return Item(str(row.number), f"Complete this function.\n{opening.strip()}", (checks, opening))


def run_tests(response: str, answers: list[str]) -> bool:
    """The reply may be a whole function, or the body of the one that the opening leaves empty."""
    fenced = re.search(r"```[\w ]*\n(.*?)(?:```|\Z)", response, re.DOTALL)
    return passes("\n".join([answers[1], fenced[1] if fenced else response, answers[0]]))


def asking() -> dict[str, Any]:
    return {
        "system": "Reply with Python code alone.",
        "demonstrations": [_SHOWN],
        "max_new_tokens": 200,
        "grader": run_tests,
    }
