"""Records as a source holds them, before they are understood, and the limits on their size."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeVar

from metaprobe.errors import InputError

MAX_BYTES = 512 * 2**20  # of one file, after decompression
MAX_ROWS = 1_000_000
MAX_COLUMNS = 16_384
MAX_CELL = 1_000_000  # characters
MAX_DEPTH = 64  # lists and objects inside one another

ABSENT: Any = object()  # the record lacks the column, which is not the same as a blank cell
T = TypeVar("T")


@dataclass(frozen=True)
class Row:
    number: int  # among the source's records, from 1
    place: str  # where the user finds it: "line 7"
    cells: dict[str, Any]  # by `key` of the column's name
    fields: dict[str, Any] = field(default_factory=dict)  # of the item, where unpacking has found them already


@dataclass
class Table:
    source: str  # as messages name it
    name: str
    columns: dict[str, str] = field(default_factory=dict)  # `key` -> the name as written
    rows: list[Row] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    repeated: set[str] = field(default_factory=set)  # keys that two columns share
    fields: set[str] = field(default_factory=set)  # those that any row has

    def has(self, column: str) -> bool:
        if key(column) in self.columns:
            return True
        nested = key(column.partition(".")[0]) in self.columns
        return nested and any(lookup(row.cells, column) is not ABSENT for row in self.rows)

    def read(self, row: Row, column: str | None, parse: Callable[[Any], T]) -> T:
        """One cell, parsed. With no column, a blank one."""
        try:
            return parse(lookup(row.cells, column) if column else None)
        except InputError as error:
            raise self.error(row, f"in {show(column)}, {error}") from None

    def no_column(self, wanted: str, fix: str = "") -> InputError:
        names = listing(list(self.columns.values()), most=20)
        return InputError(f"{self.source} has no column {wanted}. Its columns are {names}. {fix}".strip())

    def error(self, row: Row, problem: object) -> InputError:
        return InputError(f"{self.source}, {row.place}: {problem}")


@lru_cache(maxsize=4096)
def key(name: str) -> str:
    """A column's name without case or separators, so "Answer Key" is "answerKey"."""
    return re.sub(r"[\s_\-\ufeff\u200b]", "", name).casefold()


def lookup(cells: Mapping[str, Any], column: str) -> Any:
    """The value of a column, or of a dotted path into nested objects and lists."""
    if key(column) in cells:
        return cells[key(column)]
    value: Any = cells
    for step in column.split("."):
        if isinstance(value, Mapping):
            value = next((inner for name, inner in value.items() if key(str(name)) == key(step)), ABSENT)
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return ABSENT
    return value


def tabulate(source: str, name: str, records: Iterable[tuple[str, Any]]) -> Table:
    """A table of (place, record) pairs."""
    table = Table(source, name)
    for number, (place, record) in enumerate(records, 1):
        check_rows(source, number)
        if not isinstance(record, Mapping):
            raise InputError(
                f'{source}, {place}: expected a record such as {{"question": ..., "answer": ...}}, not {show(record)}.'
            )
        cells: dict[str, Any] = {}
        for column, value in record.items():
            short = key(str(column))
            table.columns.setdefault(short, str(column).strip())
            if short in cells:
                table.repeated.add(short)
            cells[short] = value
        table.rows.append(Row(number, place, cells))
    return table


def numbered(records: Iterable[Any], unit: str = "record") -> Iterable[tuple[str, Any]]:
    return ((f"{unit} {number}", record) for number, record in enumerate(records, 1))


def check_rows(source: str, count: int) -> None:
    if count > MAX_ROWS:
        raise InputError(f"{source} has more than {MAX_ROWS:,} rows, the limit. Save a part of it and read that.")


def check_bytes(source: str, count: int) -> None:
    if count > MAX_BYTES:
        raise InputError(
            f"{source} holds more than {MAX_BYTES / 2**20:g} MiB of data, the limit. Save a part of it and read that."
        )


def show(value: object) -> str:
    """A user's value in a message: short, quoted and free of control characters."""
    if isinstance(value, list | tuple | Mapping):
        return "an object" if isinstance(value, Mapping) else "a list"
    return repr(value[:60] + "…" if isinstance(value, str) and len(value) > 60 else value)


def listing(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(map(show, names[:most])) + (f" and {len(names) - most} more" if len(names) > most else "")


def counted(count: int, noun: str = "row") -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"
