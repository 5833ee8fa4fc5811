"""Which items belong together, so that no split parts them."""

import re
from collections.abc import Sequence

import numpy as np

from metaprobe.stats.splits import assign_folds, merge_groups, stable_seed
from metaprobe.tasks.items import Item, Task


def _plain(text: str) -> str:
    return re.sub(r"\s+", " ", text).strip(" .?!").casefold()


def _wording(item: Item) -> str:
    return _plain(" ".join([*(turn["content"] for turn in item.history), item.text, *sorted(item.choices)]))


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
    return merge_groups(list(map(_wording, items)), [item.group for item in items], list(map(_subject, items)))


def split(task: Task, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each item's group and fold. A group is named by its wording, so the order of the file changes nothing."""
    groups, names = group_numbers(task.items), dict[int, str]()
    for item, group in zip(task, groups, strict=True):
        names[group] = min(names.get(group, "\U0010ffff"), _wording(item))
    return groups, assign_folds([names[group] for group in groups], seed)
