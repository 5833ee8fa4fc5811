"""Which items belong together, so that no split parts them."""

import re
from collections.abc import Sequence
from itertools import takewhile

import numpy as np

from metaprobe.data.items import Item, Task
from metaprobe.stats.splits import assign_folds, merge_groups, stable_seed


def _plain(text: str) -> str:
    return re.sub(r"\s+", " ", text).strip(" .?!").casefold()


def _wording(item: Item) -> str:
    return _plain(" ".join([item.text, *sorted(item.choices)]))


def own_histories(items: Sequence[Item]) -> list[Sequence[dict[str, str]]]:
    """Each item's history, without the turns that open every item's: a system line and demonstrations."""
    columns = zip(*(item.history for item in items), strict=False)
    shared = sum(1 for _ in takewhile(lambda turns: turns.count(turns[0]) == len(turns), columns))
    shared -= shared > 0 and items[0].history[shared - 1]["role"] == "user"  # its replies differ, and need it
    return [item.history[shared:] for item in items]


def _in_context(items: Sequence[Item]) -> list[str]:
    pairs = zip(own_histories(items), items, strict=True)
    return [_plain(" ".join([*(turn["content"] for turn in history), _wording(item)])) for history, item in pairs]


def _subject(item: Item) -> str | None:
    return f"subject:{_plain(item.subject)}" if item.subject else None


def fingerprints(items: Sequence[Item]) -> list[str]:
    """Hashes by which a fitted thing knows these items again. Group names are left out: other files reuse "1"."""
    return sorted({f"{stable_seed(key):016x}" for item in items for key in (_wording(item), _subject(item)) if key})


def unseen(items: Sequence[Item], fitted_on: Sequence[str]) -> list[bool]:
    """For each item, whether nothing in its group was fitted on."""
    seen, groups = set(fitted_on), group_numbers(items)
    used = {g for item, g in zip(items, groups, strict=True) if not seen.isdisjoint(fingerprints([item]))}
    return [g not in used for g in groups]


def group_numbers(items: Sequence[Item]) -> np.ndarray:
    """Duplicates share a number, as do the items of a group, and those about one subject."""
    return merge_groups(_in_context(items), [item.group for item in items], list(map(_subject, items)))


def split(task: Task, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each item's group and fold. A group is named by its wording, so the order of the file changes nothing."""
    groups = group_numbers(task.items)
    names: dict[int, str] = {}
    for wording, group in zip(_in_context(task.items), groups, strict=True):
        names[group] = min(names.get(group, "\U0010ffff"), wording)
    return groups, assign_folds([names[group] for group in groups], seed)


def folds_of_kin(items: Sequence[Item], known: Sequence[Item], folds: Sequence[int]) -> list[int | None]:
    """For each item, the fold of a known item with its wording, else its subject, else its group's name."""

    def keys(item: Item) -> list[str]:
        return [key for key in (_wording(item), _subject(item), item.group and f"group:{item.group}") if key]

    fold_of = {key: fold for item, fold in zip(known, folds, strict=True) for key in keys(item)}
    return [next((fold_of[key] for key in keys(item) if key in fold_of), None) for item in items]
