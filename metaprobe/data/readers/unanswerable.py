"""Questions that are marked as having an answer or not, as SelfAware's are."""

from typing import Any

from metaprobe.data.bundled import puzzles
from metaprobe.data.items import Item, Task
from metaprobe.data.readers import cells
from metaprobe.data.readers.columns import NAMES
from metaprobe.data.readers.read import read_table, read_task, sources_of
from metaprobe.errors import InputError


def read_answerability(source: Any, encoding: str = "utf-8") -> Task:
    """`label` says whether an item has an answer. What that answer is goes unread. None gives the bundled ones."""
    if source is None:  # with as many questions that have an answer, which the model may well not know
        none = puzzles.unanswerable()
        facts = [Item(item.id, item.text, label=True) for item in read_task("facts", limit=len(none))]
        return Task("bundled", "questions", [*none, *facts])
    sources = sources_of(source)
    if len(sources) != 1 or isinstance(sources[0], Task):
        raise InputError("Give one file, with the columns 'question' and 'answerable'.")
    table = read_table(sources[0], {}, encoding)
    text = next((name for name in NAMES["text"][3:] if table.has(name)), None)
    if text is None or not table.has("answerable"):
        raise table.no_column("'answerable'" if text else "'question'")
    items = []
    for row in table.rows:
        question, answerable = table.read(row, text, cells.text), table.read(row, "answerable", cells.flag)
        if (question is None) != (answerable is None):
            raise table.error(row, "the question or its mark 'answerable' is blank.")
        items += [Item(str(row.number), question, label=answerable)] if question else []
    if len({item.label for item in items}) < 2:
        raise InputError(f"{table.source} must hold both answerable and unanswerable questions.")
    return Task(table.name, "questions", items)
