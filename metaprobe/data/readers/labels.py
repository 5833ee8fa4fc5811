"""Which way a label column runs. An item's label is true for a right reply, and many files mark the wrong ones."""

from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from metaprobe.data.readers import cells
from metaprobe.data.readers.records import Table, key
from metaprobe.errors import InputError

NOT = "not:"  # --columns label=not:COLUMN
_WRONG = "hallucination hallucinated hallucinates hallucinations wrong incorrect erroneous unfaithful"
_FRAMES = ("{}", "is_{}", "has_{}", "contains_{}", "{}_label", "{}_flag")
WRONG_NAMES = [frame.format(word) for word in _WRONG.split() for frame in _FRAMES]
WRONG_NAMES += ["is_false", "is_error", "has_error", "is_mistake", "has_mistake"]  # a bare `error` is a failed call
_WRONG_KEYS = set(map(key, WRONG_NAMES))

# Words that judge a reply, and words that also judge a statement. They mean the same under any column's name.
_OF_REPLIES = dict.fromkeys(("pass", "faithful", "factual", "nothallucinated", "nohallucination"), True)
_OF_REPLIES |= dict.fromkeys(("fail", "unfaithful", "nonfactual", "hallucinated", "hallucination"), False)
_VERDICTS = _OF_REPLIES | {"correct": True, "right": True, "incorrect": False, "wrong": False}


@dataclass(frozen=True)
class LabelColumn:
    name: str
    negated: bool = False  # the user wrote "not:" before it

    @property
    def marks_wrong(self) -> bool:
        """Whether a 1, true or yes in it means that the reply is wrong."""
        return self.negated or key(self.name.rpartition(".")[2]) in _WRONG_KEYS

    def read(self, value: Any) -> bool | None:
        if (word := key(cells.text(value) or "")) in _VERDICTS:
            return _VERDICTS[word] != self.negated
        flag = cells.flag(value)
        return None if flag is None else flag != self.marks_wrong

    def read_all(self, values: list[Any]) -> list[bool]:
        """The labels among these values, passing over blanks and anything else."""
        labels = []
        for value in values:
            with suppress(InputError):
                labels.append(self.read(value))
        return [label for label in labels if label is not None]

    def fits(self, values: list[Any]) -> bool:
        """Whether half or more of these values, blanks aside, are labels. If not, they are a category or a text."""
        filled = [value for value in map(cells.plain, values) if value is not None and str(value).strip()]
        return bool(filled) and 2 * len(self.read_all(filled)) >= len(filled)


def label_column(table: Table, written: str) -> LabelColumn:
    """The column that `--columns label=` names."""
    if written.casefold().startswith(NOT) and not table.has(written):
        return LabelColumn(written[len(NOT) :].strip(), negated=True)
    return LabelColumn(written)


def judges_a_reply(value: Any) -> bool:
    """Whether this is a word such as PASS or "hallucinated", which no one says of a reference answer."""
    return isinstance(value, str) and key(value) in _OF_REPLIES
