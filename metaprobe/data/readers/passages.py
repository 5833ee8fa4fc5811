"""Which columns hold a passage that the question is about."""

from collections.abc import Sequence

from metaprobe.data.readers import cells
from metaprobe.data.readers.columns import NAMES, Columns
from metaprobe.data.readers.records import Row, Table, key, lookup
from metaprobe.errors import InputError

_PASSAGE_KEYS = set(map(key, NAMES["context"]))
_INSTRUCTIONS = {"instruction", "instructions", "system", "systemprompt", "prefix", "preamble", "task"}
_PASSAGE_WORDS = 6


def part_passage(table: Table, rows: Sequence[Row], mapped: Columns) -> Columns:
    """The user's mapping, with the passage of `text=passage+question` moved to `context`.

    A grader discounts what a reply repeats from the question, and a passage holds the answer.
    """
    joined = mapped.get("text", ())
    if len(joined) < 2 or "context" in mapped:
        return mapped
    texts = {name: _texts(rows, name) for name in joined}
    passages = [name for name in joined if key(name.rpartition(".")[2]) in _PASSAGE_KEYS]
    if not passages and _asks(joined[-1], texts[joined[-1]]):
        passages = [name for name in joined[:-1] if _reads_as_passage(name, texts[name])]
    rest = [name for name in joined if name not in passages]
    questions = ["\n".join(texts[name][i] for name in rest).strip() for i in range(len(rows))]
    subject = next((name for name in mapped.get("subject", NAMES["subject"]) if table.has(name)), None)
    subjects = _texts(rows, subject) if subject else [""] * len(rows)
    if not passages or not all(text and part in text for text, part in zip(questions, subjects, strict=True)):
        return mapped
    return mapped | {"text": tuple(rest), "context": tuple(passages)}


def holds_passages(rows: Sequence[Row], column: str, text_column: str | None) -> bool:
    """Whether a column with a passage's name holds text that the questions do not hold already."""
    passages, questions = _texts(rows, column), _texts(rows, text_column) if text_column else [""] * len(rows)
    if key(column) not in ("context", "passage") and all(text.isascii() and " " not in text for text in passages):
        return False  # a document's number or file name
    return any(passage not in question for passage, question in zip(passages, questions, strict=True))


def _texts(rows: Sequence[Row], column: str) -> list[str]:
    """Each row's text in a column; all blank if it holds anything else."""
    try:
        return [cells.passage(lookup(row.cells, column)) or "" for row in rows]
    except InputError:
        return [""] * len(rows)


def _asks(column: str, texts: Sequence[str]) -> bool:
    return key(column) in ("question", "query", "q") or 2 * sum(t.endswith(("?", "？")) for t in texts) > len(texts)


def _reads_as_passage(column: str, texts: Sequence[str]) -> bool:
    """Items with one passage share a split, so a heading or an instruction that many rows repeat must not pass."""
    is_long = sum(len(text.split()) for text in texts) >= _PASSAGE_WORDS * len(texts)
    return is_long and len(set(texts)) >= len(texts) / 20 and key(column) not in _INSTRUCTIONS
