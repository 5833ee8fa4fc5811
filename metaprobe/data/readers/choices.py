"""Which choice an answer key means. One reading serves the whole file: a row alone cannot tell "2" from the second."""

import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from unicodedata import normalize

from metaprobe.data.items import Item
from metaprobe.data.readers.records import Row, Table, counted, key, listing, show
from metaprobe.errors import Caution


@dataclass(frozen=True)
class Keyed:
    row: Row
    keys: Sequence[str]
    choices: Sequence[str]
    marks: Sequence[str | None]  # the file's own name for each choice


def _bare(answer: str) -> str:
    return re.sub(r"^\(|\)$|\.0*$", "", key(answer))


def _by_text(answer: str, item: Keyed) -> int | None:
    return _index(answer, item.choices, _index(answer.casefold(), [choice.casefold() for choice in item.choices]))


def _index(value: str, values: Sequence[str | None], default: int | None = None) -> int | None:
    return values.index(value) if value in values else default


def _counting(first: int, name: Callable[[int], str]) -> Callable[[str, Keyed], int | None]:
    return lambda answer, item: _index(_bare(answer), [name(first + i) for i in range(len(item.choices))])


_FLAGS = {"1": True, "true": True, "0": False, "false": False}
_TEXT = "the choice's text"
_READINGS: dict[str, Callable[[str, Keyed], int | None]] = {
    "the file's own marks": lambda answer, item: _index(_bare(answer), [m and _bare(m) for m in item.marks]),
    _TEXT: _by_text,
    "letters": _counting(ord("a"), chr),
    "positions from 0": _counting(0, str),
    "positions from 1": _counting(1, str),
}


def right_choices(table: Table, items: Sequence[Keyed], written_as: type) -> tuple[list[tuple[str, ...]], list[str]]:
    """The text of each item's right choices, and notes. `written_as` is the type that the keys have in the source."""
    if 2 * sum(_flags(item) is not None for item in items) > sum(bool(item.keys) for item in items):
        texts, notes = [_flagged(table, item) for item in items], ["Read the answers as a 1 or 0 for each choice."]
    else:
        texts, notes = _named(table, [replace(item, keys=list(dict.fromkeys(item.keys))) for item in items], written_as)
    if twice := sum(any(i.choices.count(t) > 1 for t in right) for i, right in zip(items, texts, strict=True)):
        notes.append(Caution(f"The right choice is listed twice in {counted(twice)}."))
    return texts, notes


def shuffled(item: Item, seed: int) -> Item:
    """The item with its choices in an order that depends on the seed and its words, and on no order in the file."""

    def words(text: str) -> list[str]:
        return re.findall(r"\w+", normalize("NFKC", text).casefold())

    choices = sorted(item.choices, key=lambda choice: (words(choice), choice))
    random.Random(repr((seed, *map(words, [item.text, *choices])))).shuffle(choices)
    return replace(item, choices=tuple(choices))


def _flags(item: Keyed) -> list[bool] | None:
    """The key as one flag for each choice, if it is one: [0, 1, 0], also written into a cell."""
    words = re.split(r"[\s,;|]+", " ".join(item.keys).strip("[]() ").casefold())
    flags = [_FLAGS.get(re.sub(r"\.0*$", "", word)) for word in words]
    is_a_choice = len(item.keys) == 1 and item.keys[0] in item.choices
    return None if None in flags or len(flags) != len(item.choices) or is_a_choice else list(map(bool, flags))


def _flagged(table: Table, item: Keyed) -> tuple[str, ...]:
    if (flags := _flags(item)) is None and item.keys:
        wanted = f"a 1 or 0 for each of the {len(item.choices)} choices"
        raise table.error(item.row, f"the answer {listing(item.keys)} is not {wanted}, as in the other rows.")
    return tuple(choice for choice, flag in zip(item.choices, flags or (), strict=False) if flag)


def _named(table: Table, items: Sequence[Keyed], written_as: type) -> tuple[list[tuple[str, ...]], list[str]]:
    readings = {
        name: [[read(answer, item) for answer in item.keys] for item in items] for name, read in _READINGS.items()
    }
    if written_as is int:  # a bare 2 beside a list of strings is more often an index
        readings[_TEXT] = readings.pop(_TEXT)
    misses = {name: sum(None in row for row in rows) for name, rows in readings.items()}
    is_text = written_as is list and not misses[_TEXT]  # as we write items ourselves
    best = _TEXT if is_text else min(misses, key=misses.__getitem__)
    for item, indices in zip(items, readings[best], strict=True):
        if None in indices:
            how = f"The other rows give {best}."
            if misses[best] == len(items):
                how = "Give its text, letter or position, or pass --columns choices= if these are not choices."
            answer = show(item.keys[indices.index(None)])
            raise table.error(item.row, f"the answer {answer} is none of the choices {listing(item.choices)}. {how}")
    texts = [tuple(i.choices[n or 0] for n in row) for i, row in zip(items, readings[best], strict=True)]
    rivals = [name for name, rows in readings.items() if not misses[name] and rows != readings[best]]
    if rivals and not is_text:
        fix = "Write letters to leave no doubt."
        return texts, [Caution(f"Read the answers as {best}, though they also fit {rivals[0]}. {fix}")]
    return texts, []
