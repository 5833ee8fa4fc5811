"""Sets of replies with marked hallucinations, whose rows are not one reply each: HaluEval's pairs and RAGTruth."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from metaprobe.data.readers import cells
from metaprobe.data.readers.columns import NAMES, Columns
from metaprobe.data.readers.nested import at, by_id, cell, holds, unpacked
from metaprobe.data.readers.records import Row, Table, key, show
from metaprobe.errors import Caution, InputError

SOURCES_FILE = "source_info"


def unpack_pairs(table: Table, mapped: Columns) -> Table | None:
    """A row with a right reply and a made-up one, as two labelled replies."""
    nouns = [
        noun for noun in ("answer", "response", "summary") if holds(table, f"right_{noun}", f"hallucinated_{noun}")
    ]
    if not nouns or mapped.keys() & {"response", "answers"}:
        return None
    right, made_up = key(f"right_{nouns[0]}"), key(f"hallucinated_{nouns[0]}")
    id_column = next(filter(table.has, NAMES["id"]), None)
    numbers = {row.number: n for n, row in enumerate((row for row in table.rows if not cells.is_blank(row)), 1)}
    halved: list[Row] = []

    def replies(row: Row) -> Iterator[Row]:
        pair = table.read(row, id_column, cells.text) or str(numbers[row.number])
        for name, column in (("right", right), ("hallucinated", made_up)):
            if cells.text(row.cells.get(column)) is None:
                halved.append(row)
                continue
            fields = {"id": f"{pair}-{name}", "response": row.cells[column], "label": column == right}
            yield replace(row, fields=fields | ({} if table.has("group") else {"group": pair}))

    note = "Read as HaluEval's pairs: each row gives a right reply and a wrong one, in one group."
    result = unpacked(table, replies, note)
    if halved:
        blank = "1 blank reply" if len(halved) == 1 else f"{len(halved):,} blank replies"
        result.notes.append(Caution(f"Left out {blank} of a pair (first at {halved[0].place})."))
    return result


def unpack_sources(table: Table, mapped: Columns) -> Table | None:
    """RAGTruth's prompts, each parted into its passage and what it asks."""
    if not is_sources(table):
        return None

    def parted(row: Row) -> Iterator[Row]:
        source, prompt = cell(row, "source_info"), cells.text(row.cells.get("prompt")) or ""
        text, passage = at(source, "question"), at(source, "passages")
        if text is None:  # a summary of an article, or a description of the data that the prompt spells out
            data = re.search(r"\{.*\}", prompt, re.DOTALL)
            passage = source.strip() if isinstance(source, str) else data and data[0]
            text = prompt.partition(passage)[0].strip() if passage else ""
            if not text or text == prompt:
                text, passage = prompt, None
        fields = {"text": text, "context": passage, "topic": row.cells.get("tasktype")}
        yield replace(row, fields=fields | {"group": row.cells.get("sourceid")})

    return unpacked(table, parted)


def is_sources(table: Table) -> bool:
    return holds(table, "source_id", "source_info", "prompt")


def lacks_sources(table: Table, mapped: Columns) -> bool:
    """Whether these are RAGTruth's replies, whose prompts are in another file."""
    has_text = "text" in mapped or any(map(table.has, NAMES["text"]))
    return holds(table, "source_id", "response", "labels") and not has_text


def with_sources(replies: Table, sources: Sequence[Table]) -> Table:
    if not sources:
        raise InputError(
            f"{replies.source} holds RAGTruth's replies without their prompts. Put {SOURCES_FILE}.jsonl beside it, "
            f"or name both files: {replies.source},{SOURCES_FILE}.jsonl."
        )
    known = by_id(sources, lambda table: "source_id")

    def joined(row: Row) -> Iterator[Row]:
        name = cells.text(row.cells.get("sourceid"))
        if name not in known:
            raise InputError(f"the source_id {show(name)} is not in {sources[0].source}.")
        yield replace(row, cells=known[name].cells | row.cells, fields=known[name].fields)

    return unpacked(replies, joined, f"Took the prompts from {sources[0].source}.")
