"""Work that was recorded elsewhere: traces of steps, and tables of stated confidence."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from unicodedata import normalize

from metaprobe.data.items import Item
from metaprobe.data.readers import cells
from metaprobe.data.readers.columns import NAMES, column_pairs
from metaprobe.data.readers.labels import label_column
from metaprobe.data.readers.read import read_table
from metaprobe.data.readers.records import Row, Table, key, lookup, show
from metaprobe.errors import InputError

STEPS = ("steps", "transcript", "trajectory")
CONFIDENCE = ("confidence", "stated_confidence", "confidences")
_MISTAKE = ("mistake_index", "first_mistake")
_OUTCOME = ("success", "outcome", "resolved", "solved", "passed", *NAMES["label"])
_STATED = re.compile(r"(\d+(?:[.,]\d+)?(?:e[+-]?\d+)?|[.,]\d+)\s*(%?)", re.IGNORECASE)


@dataclass(frozen=True)
class Trace:
    """`item.label` says whether it succeeded. `mistake` is its first wrong step, counted from 0."""

    item: Item
    steps: Sequence[str] = ()
    mistake: int | None = None
    confidences: Sequence[float | None] = ()  # as fractions; None where no number was stated

    @property
    def states(self) -> bool:
        return any(confidence is not None for confidence in self.confidences)


def marked_table(source: Any, marks: Sequence[str], reading: Mapping[str, Any]) -> Table | None:
    """The source's table, if it has a column named in `marks`, or given that name by `reading["columns"]`."""
    named = {key(name): column for name, column in column_pairs(reading.get("columns")) if isinstance(column, str)}
    try:
        table = read_table(source, {"text": (*marks, *named.values())}, reading.get("encoding", "utf-8"))
    except InputError:
        return None  # the reader of tasks will say what is wrong, if anything
    if not any(table.has(mark) or key(mark) in named for mark in marks):
        return None
    label = label_column(table, named.get("label", ""))
    named |= {"label": label.name} if label.name else {}
    for name, column in named.items():
        if not table.has(column):
            raise table.no_column(f"{show(column)} (--columns {name}=)")
    for row in table.rows:
        row.cells.update({name: lookup(row.cells, column) for name, column in named.items()})
        if label.marks_wrong:
            row.cells["label"] = table.read(row, "label", label.read)
    table.columns |= named
    return table


def read_traces(table: Table, need: str, group: str | None = None) -> list[Trace]:
    """`need` is "mistakes", "outcomes", or "confidence" for a table with no steps."""

    def column(names: Sequence[str], what: str | None = None) -> str | None:
        present = next((name for name in names if table.has(name)), None)
        if present is None and what:
            raise table.no_column(f"of {what}", f"Name it {names[0]!r}.")
        if present and key(present) in table.repeated:
            raise InputError(f"{table.source} has two columns named {show(present)}. Rename one.")
        return present

    tabled, graded = need == "confidence", need != "mistakes"
    text = column(("task", *NAMES["text"][3:]), None if tabled else "questions")
    steps, mistake = column(() if tabled else STEPS), None if graded else column(_MISTAKE, "each first wrong step")
    compared = table.has("answer") and table.has("target")
    outcome = column(_OUTCOME, "outcomes" if graded and not compared else None)
    stated = column(CONFIDENCE if graded else ())
    grouped = column([group or "group"], group and f"groups, {show(group)}")
    rows = [
        row for row in table.rows if any(str(cells.plain(v)).strip() not in ("None", "") for v in row.cells.values())
    ]
    confidences = _fractions(table, rows, [table.read(row, stated, _stated) if stated else [] for row in rows])
    traces = []
    for row, confidence in zip(rows, confidences, strict=True):
        step_texts, at = table.read(row, steps, _steps), table.read(row, mistake, _index)
        label = table.read(row, outcome if graded else None, _outcome)
        if graded and not outcome:
            label = table.read(row, "answer", cells.text) == table.read(row, "target", cells.text)
        question = table.read(row, text, cells.text) or (f"Row {row.number}" if tabled else "")
        in_group, origin = table.read(row, grouped, cells.text), f"{table.source}, {row.place}"
        item = Item(str(row.number), question, label=label, group=in_group, origin=origin)
        traces.append(Trace(item, step_texts, at, confidence))
        if problem := _flaw(traces[-1], need):
            raise table.error(row, problem)
    if not traces:
        raise InputError(f"{table.source} has no rows.")
    return traces


def _flaw(trace: Trace, need: str) -> str | None:
    n, stated = len(trace.steps), len(trace.confidences)
    if need != "mistakes" and trace.item.label is None:
        return "the outcome is blank. Write 1/0, true/false or yes/no."
    if need == "confidence":
        return "a row takes one confidence. For one a step, use `study progress`." if stated > 1 else None
    if not n or not trace.item.text:
        return "the question or the steps are blank."
    if trace.mistake is not None and trace.mistake >= n:
        return f"the first mistake is step {trace.mistake}, but steps count from 0 and there are {n}."
    if trace.states and stated not in (n, n + 1):
        return f"there are {n} steps and {stated} confidences. Give one a step, and if you like one after the fact."
    return None


def _steps(value: Any) -> list[str]:
    """A list of texts, lines of one text, or a chat, where a step is an assistant's turn and what answers it."""
    value = cells.plain(value)
    if cells.is_chat(value):
        steps: list[str] = []
        for turn in cells.messages(value):
            if turn["role"] == "assistant":
                steps.append(turn["content"])
            elif steps:
                steps[-1] += f"\n{turn['content']}"
        return steps
    value = cells.written_list(value)
    if isinstance(value, list) and not any(isinstance(step, Mapping | list) for step in value):
        if not all(texts := [cells.text(step) or "" for step in value]):
            raise InputError("a step is blank.")
        return texts
    return [line.strip() for line in (cells.text(value) or "").splitlines() if line.strip()]


def _index(value: Any) -> int | None:
    number = cells.number(value)
    if number is not None and (number % 1 or number < -1):
        raise InputError(f"{show(value)} is no step's number. Leave it blank for a trace with no mistake.")
    return None if number in (None, -1) else int(number or 0)


def _outcome(value: Any) -> bool | None:
    word = (cells.text(value) or "").casefold()
    known = {"success": True, "pass": True, "passed": True, "failure": False, "fail": False, "failed": False}
    return known[word] if word in known else cells.flag(value)


def _stated(value: Any) -> list[tuple[float, bool] | None]:
    """Each number, and whether it is marked as a percentage. Words are no number, and none is made up for them."""
    value = cells.written_list(cells.plain(value))
    texts = [normalize("NFKC", cells.text(part) or "") for part in (value if isinstance(value, list) else [value])]
    if wrong := [text for text in texts if re.fullmatch(r"[-−]\s*[\d.,]+\s*%?", text)]:
        raise InputError(f"{show(wrong[0])} is below zero.")
    return [(float(m[1].replace(",", ".")), bool(m[2])) if m else None for m in map(_STATED.fullmatch, texts)]


def _fractions(
    table: Table, rows: Sequence[Row], stated: Sequence[Sequence[tuple[float, bool] | None]]
) -> list[list[float | None]]:
    """Bare numbers are fractions if none is above 1, and percentages if one is above 10."""
    bare = [(x[0], row) for row, numbers in zip(rows, stated, strict=True) for x in numbers if x and not x[1]]
    top, highest = max(bare, key=lambda pair: pair[0], default=(0.0, None))
    if highest and top > 1 and (top <= 10 or sum(0 < x < 1 for x, _ in bare) > len(bare) / 4):
        raise table.error(
            highest, f"the scale is unclear: the largest confidence is {top:g}. Write 0.8 or 80% throughout."
        )
    fractions = [[x and x[0] / (100 if x[1] or top > 1 else 1) for x in numbers] for numbers in stated]
    for row, numbers in zip(rows, fractions, strict=True):
        if any(x and x > 1 for x in numbers):
            raise table.error(row, "a confidence is above 100%.")
    return fractions  # type: ignore[return-value]
