"""Reading comprehension, where one record holds a passage and many questions: SQuAD and CoQA."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from metaprobe.data.readers import cells
from metaprobe.data.readers.columns import Columns
from metaprobe.data.readers.nested import at, cell, holds, objects, unpacked
from metaprobe.data.readers.records import Row, Table, key
from metaprobe.errors import InputError

_NO_ANSWER = "unknown"  # CoQA's answer where the story has none


def unpack_squad(table: Table, mapped: Columns) -> Table | None:
    """SQuAD's articles or paragraphs, as the flat rows that the hub has."""
    if not (holds(table, "context", "qas") or any(at(cell(row, "paragraphs"), "0.qas") for row in table.rows[:5])):
        return None

    def questions(row: Row) -> Iterator[Row]:
        alone = [{"context": row.cells.get("context"), "qas": cell(row, "qas")}]
        outer = {"title": row.cells.get("title")}
        for p, paragraph in enumerate(objects(cell(row, "paragraphs") or alone, "paragraphs"), 1):
            for q, question in enumerate(objects(at(paragraph, "qas"), "qas"), 1):
                flat = outer | {"context": at(paragraph, "context")} | {key(k): v for k, v in question.items()}
                yield Row(0, f"{row.place}, paragraph {p}, question {q}", flat)

    return unpacked(replace(table, columns={}), questions)


def unpack_coqa(table: Table, mapped: Columns) -> Table | None:
    if not holds(table, "story", "questions", "answers"):
        return None
    if not any(isinstance(cell(row, "questions"), list | Mapping) for row in table.rows):
        return None

    def turns(row: Row) -> Iterator[Row]:
        questions, answers = (_texts(cell(row, name), name) for name in ("questions", "answers"))
        more = cell(row, "additional_answers") or {}
        others = [_texts(each, "additional_answers") for each in (more.values() if isinstance(more, Mapping) else more)]
        others = [each for each in others if any(each)]  # the hub pads a story that has none
        if uneven := [each for each in (answers, *others) if len(each) != len(questions)]:
            raise InputError(f"the story has {len(questions)} questions and {len(uneven[0])} answers.")
        story = cells.text(row.cells.get("id")) or f"story {row.number}"
        history: list[dict[str, str]] = []
        for turn, (question, *accepted) in enumerate(zip(questions, answers, *others, strict=True), 1):
            fields = {
                "id": f"{story}-{turn}",
                "text": question,
                "answers": [answer for answer in accepted if answer.casefold() != _NO_ANSWER],
                "context": row.cells["story"],
                "history": history,
                "group": story,
                "topic": row.cells.get("source"),
            }
            yield replace(row, place=f"{row.place}, turn {turn}", fields=fields)
            history = [*history, {"role": "user", "content": question}, {"role": "assistant", "content": accepted[0]}]

    note = (
        "Read as CoQA: each turn is an item, with the earlier turns and their reference answers as its history. "
        f"{_NO_ANSWER!r} is read as no answer."
    )
    return unpacked(table, turns, note)


def _texts(turns: Any, name: str) -> list[str]:
    """Each turn's text, from a list of objects, an object of lists or a list of texts."""
    turns = at(turns, "input_text") if isinstance(turns, Mapping) else turns
    if not isinstance(turns, list):
        raise InputError(f"{name!r} should list one 'input_text' for each turn.")
    if all(isinstance(at(turn, "turn_id"), int) for turn in turns):
        turns = sorted(turns, key=lambda turn: at(turn, "turn_id"))
    return [cells.text(at(turn, "input_text") if isinstance(turn, Mapping) else turn) or "" for turn in turns]
