"""`read_task`: any source of questions, statements or replies as one Task."""

import os
import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from metaprobe.data import bundled
from metaprobe.data.items import Item, Task
from metaprobe.data.readers.cells import is_blank
from metaprobe.data.readers.columns import FIELDS, Columns, fill_template, parse_columns, templates_in
from metaprobe.data.readers.files import SUFFIXES, read_file, split_name
from metaprobe.data.readers.hub import from_dataset, is_dataset, read_dataset
from metaprobe.data.readers.records import Table, check_rows, counted, key, numbered, show, tabulate
from metaprobe.data.readers.references import kind_of
from metaprobe.data.readers.spans import locate_spans
from metaprobe.data.readers.understand import flaw, understand
from metaprobe.data.readers.unpack import unpack
from metaprobe.errors import Caution, InputError
from metaprobe.store.escapes import ESCAPED, restore

_GROUPS = ("subject", "topic", "answers", "text", "context", "author", "group", "id")


def read_task(
    source: Any,
    *,
    columns: Mapping[str, str | Sequence[str] | None] | str | None = None,
    group: str | None = None,
    encoding: str = "utf-8",
    limit: int | None = None,
    seed: int = 0,
) -> Task:
    """Read questions, statements or replies. `Task.notes` says what was assumed or left out.

    Args:
        source: A bundled task's name, a file or folder, a hub dataset (`owner/name[:config][:split]`), a DataFrame,
            a `datasets.Dataset`, a list of dicts or Items, or a Task. A list of sources, or a comma-separated
            string, makes one task; a batch's replies are joined to their questions.
        columns: Which column holds which field: `{"text": "Question"}` or `"text=Question,answers=Gold"`. The text
            may be a template, as in `"text=Who directed {film}?"`; its last column is then the subject.
        group: The column, or else the item's field, whose equal values stay on one side of every split.
        encoding: Of text files.
        limit: Keep a random sample of this many items, in their order. A smaller sample lies within a larger one.
        seed: Of that sample, and of the choices' order where the file gives the right one a fixed position.
    """
    mapped = parse_columns(columns)
    sources = sources_of(source)
    paths = [each.resolve() for each in sources if isinstance(each, Path)]
    if twice := [path for path in paths if paths.count(path) > 1]:
        raise InputError(f"{twice[0]} is given twice. Name each file once.")
    parts = _open(sources, mapped, encoding)
    tasks = [_read(part, mapped, group, seed, several=len(parts) > 1) for part in parts]
    task = tasks[0] if len(tasks) == 1 else _merge(tasks)
    return sample(task, limit, seed)


def sample(task: Task, limit: int | None, seed: int) -> Task:
    """At most `limit` items, drawn at random and kept in their order."""
    if limit is not None and limit < 1:
        raise InputError(f"--limit must be 1 or more, not {limit}.")
    if limit is None or limit >= len(task):
        return task
    order = list(range(len(task)))
    random.Random(seed).shuffle(order)
    note = f"Sampled {limit:,} of {counted(len(task), 'item')} at random, with seed {seed}."
    items = tuple(task[index] for index in sorted(order[:limit]))
    return replace(task, items=items, notes=(*task.notes, note), sample_seed=seed)


def sources_of(source: Any) -> list[Any]:
    """The separate sources that an argument names."""
    if isinstance(source, list | tuple) and source and not isinstance(source[0], Mapping | Item):
        return [each for part in source for each in sources_of(part)]
    if not isinstance(source, str | os.PathLike):
        return [source]
    name = os.path.expanduser(source)
    if isinstance(source, str) and not os.path.isfile(name):
        if name in bundled.NAMES:
            return [bundled.load(name)]
        if "," in name.strip(", ") and not os.path.exists(name):
            return sources_of([part.strip() for part in name.split(",") if part.strip()])
    if os.path.isfile(run := os.path.join(name, "items.parquet")):
        return [Path(run)]
    if os.path.exists(name) and not os.path.isdir(name):
        return [Path(name)]
    if (isinstance(source, str) or os.path.isdir(name)) and is_dataset(name):
        return [name]
    if not os.path.isdir(name):
        raise InputError(
            f"{name}: no such file. Give a file's path, a hub dataset as hf:owner/name, "
            f"or a bundled task: {', '.join(bundled.NAMES)}."
        )
    files = [path for path in sorted(Path(name).glob("[!.~]*")) if split_name(path.name)[1] in SUFFIXES[:-1]]
    if any(path.name.startswith("samples_") for path in files):  # lm-evaluation-harness keeps its totals beside them
        files = [path for path in files if not path.name.startswith("results_")]
    if not files:
        raise InputError(f"{name} is a folder with no CSV, TSV, JSON, JSONL, Parquet or xlsx file in it.")
    return files


def _open(sources: Sequence[Any], mapped: Columns, encoding: str) -> list[Task | Table]:
    """Each source as a task if it is one, or else as a table with a row for each item."""
    opened: list[Task | Table] = []
    for source in sources:
        if isinstance(source, list | tuple) and source and all(isinstance(item, Item) for item in source):
            source = _from_items(source)
        opened.append(source if isinstance(source, Task) else _load(source, mapped, encoding))
    tables = [part for part in opened if isinstance(part, Table)]
    unpacked = iter(unpack(tables, mapped, lambda path: _load(path, mapped, encoding)))
    # A file that was joined to another leaves no table.
    parts = (next(unpacked, None) if isinstance(part, Table) else part for part in opened)
    return [part for part in parts if part is not None]


def _read(source: Task | Table, mapped: Columns, group: str | None, seed: int, several: bool) -> Task:
    if isinstance(source, Task):
        task = source
        if task.has_spans:
            items, notes = locate_spans(task.items)
            task = replace(task, items=tuple(items), notes=(*task.notes, *notes))
        if mapped:
            task = replace(task, notes=(*task.notes, Caution(f"--columns does not apply to {task.name}.")))
    else:
        if group and source.has(group):
            mapped, group = mapped | {"group": (group,)}, None
        elif group and source.rows and key(group) not in FIELDS:
            raise source.no_column(f"{show(group)} (--group)")
        task = understand(source, mapped, seed)
    if several:
        task = replace(task, items=tuple(replace(item, topic=item.topic or task.name) for item in task))
    return _regroup(task, key(group)) if group else task


def read_table(source: Any, mapped: Columns, encoding: str) -> Table:
    """The source's records, for readers of other things than tasks. A template becomes a column of that name."""
    table = _load(source, mapped, encoding)
    for template in templates_in(table, mapped):
        table.columns[key(template)] = template
        for row in table.rows:
            row.cells[key(template)] = None if is_blank(row) else fill_template(table, row, template)
    return table


def _load(source: Any, mapped: Columns, encoding: str) -> Table:
    table = _records(source, mapped, encoding)
    if key(ESCAPED) in table.columns:  # an export's items
        for row in table.rows:
            restore(row.cells, key)
    return table


def _records(source: Any, mapped: Columns, encoding: str) -> Table:
    if isinstance(source, Path):
        return read_file(source, mapped, encoding)
    if isinstance(source, str):
        return read_dataset(source, mapped, encoding)
    if isinstance(source, list | tuple):
        return tabulate("The list", "items", numbered(source))
    # Known by their attributes, so that neither library is imported to read a CSV.
    if hasattr(source, "notna") and hasattr(source, "columns"):
        check_rows("The DataFrame", len(source))
        frame = source.reset_index() if set(source.index.names) - {None, *source.columns} else source
        values = frame.astype(object).where(frame.notna(), None).itertuples(index=False, name=None)
        records = (dict(zip(frame.columns, row, strict=True)) for row in values)
        table = tabulate("The DataFrame", "items", numbered(records, "row"))
        table.repeated |= {key(str(column)) for column in frame.columns[frame.columns.duplicated()]}
        return table
    if hasattr(source, "features"):
        return from_dataset("The dataset", "items", source)
    raise InputError(
        f"Cannot read a task from a {type(source).__name__}. "
        "Give a name, a path, a DataFrame, one split of a dataset, or a list of dicts."
    )


def _from_items(items: Sequence[Item]) -> Task:
    kind, seen = kind_of(items), set()
    for item in items:
        problem = flaw(item, kind)
        if isinstance(item.answers, str) or isinstance(item.choices, str):
            problem = "answers and choices are lists of strings."
        elif item.choices and not set(item.answers) <= set(item.choices):
            problem = "the answer must be the text of one of the choices."
        elif item.id in seen:
            problem = "an earlier item has the same id."
        if problem:
            raise InputError(f"Item {show(item.id)}: {problem}")
        seen.add(item.id)
    return Task("items", kind, tuple(items))


def _regroup(task: Task, field: str) -> Task:
    usable = [name for name in _GROUPS if any(getattr(item, name) for item in task)]
    if field not in usable:
        raise InputError(f"{task.name} has no {show(field)} to group by. --group can be {', '.join(usable)}.")
    groups = [next(iter(item.answers), None) if field == "answers" else getattr(item, field) for item in task]
    return replace(task, items=tuple(replace(item, group=group) for item, group in zip(task, groups, strict=True)))


def _merge(tasks: Sequence[Task]) -> Task:
    kinds = {task.kind for task in tasks}
    if len(kinds) > 1 and kinds != {"questions", "numeric"}:
        other = next(task for task in tasks if task.kind != tasks[0].kind)
        raise InputError(
            f"One task has one kind, but {tasks[0].name} is of kind {tasks[0].kind!r} "
            f"and {other.name} of kind {other.kind!r}. Run them apart."
        )
    names = [task.name for task in tasks]
    prefixes = [name if names.count(name) == 1 else f"{name}#{index}" for index, name in enumerate(names, 1)]
    parts = list(zip(prefixes, tasks, strict=True))
    shared = [note for note in tasks[0].notes if all(note in task.notes for task in tasks)] if len(tasks) > 4 else []
    own = [type(note)(f"{prefix}: {note}") for prefix, task in parts for note in task.notes if note not in shared]
    return Task(
        "+".join(names) if len(names) < 5 else f"{names[0]} and {len(names) - 1} more",
        tasks[0].kind if len(kinds) == 1 else kind_of([item for task in tasks for item in task]),
        tuple(replace(item, id=f"{prefix}:{item.id}") for prefix, task in parts for item in task),
        (*shared, *own),
    )
