"""What the readers of nested records share: reaching into a cell, and making several rows of one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from metaprobe.data.readers import cells
from metaprobe.data.readers.records import Row, Table, check_rows, key, lookup, show
from metaprobe.errors import InputError


def holds(table: Table, *names: str) -> bool:
    """Whether the table has each of these, as one column or flattened into several such as `doc.question`."""
    return {key(name) for name in names} <= {column.partition(".")[0] for column in table.columns}


def cell(row: Row, name: str) -> Any:
    """A cell that holds lists or objects, also where a table has spelt it out or flattened it."""
    if (whole := cells.structure(row.cells.get(key(name)))) is not None:
        return whole
    parts: dict[str, Any] = {}
    for column, value in row.cells.items():
        first, *steps = column.split(".")
        if first == key(name) and steps and cells.plain(value) is not None:
            node = parts
            for step in steps[:-1]:
                if not isinstance(node.get(step), dict):
                    node[step] = {}
                node = node[step]
            node[steps[-1]] = cells.structure(value)
    return parts or None


def at(value: Any, *paths: str) -> Any:
    """What lies at the first of these dotted paths that has anything, or None."""
    found = (cells.plain(lookup({"value": value}, f"value.{path}")) for path in paths)
    return next((part for part in found if part is not None), None)


def objects(value: Any, name: str) -> list[Mapping[str, Any]]:
    """The list of objects that `name` must be."""
    if not isinstance(value, list) or not all(isinstance(part, Mapping) for part in value):
        raise InputError(f"{name!r} should be a list of objects, and is {show(value)}.")
    return value


def unpacked(table: Table, rows_of: Callable[[Row], Iterable[Row]], *notes: str) -> Table:
    """The table with each row replaced by the rows that `rows_of` makes of it."""
    result = replace(table, columns=dict(table.columns), rows=[], notes=[*table.notes, *notes], fields={*table.fields})
    for row in table.rows:
        try:
            made = [] if cells.is_blank(row) else list(rows_of(row))
        except InputError as error:
            raise table.error(row, error) from None
        for each in made:
            result.rows.append(replace(each, number=len(result.rows) + 1))
            result.fields.update(each.fields)
            for column in each.cells:
                result.columns.setdefault(column, column)
        check_rows(table.source, len(result.rows))
    return result


def by_id(tables: Iterable[Table], column: Callable[[Table], str]) -> dict[str, Row]:
    """The rows of these tables by the id in their `column`, on which another file is joined to them."""
    rows: dict[str, Row] = {}
    for table in tables:
        name = column(table)
        for row in table.rows:
            if cells.is_blank(row):
                continue
            value = table.read(row, name, cells.text)
            if value is None or value in rows:
                problem = "is blank" if value is None else f"{show(value)} repeats an earlier row's"
                raise table.error(row, f"the {name} {problem}, so replies cannot be matched to this row.")
            rows[value] = row
    return rows
