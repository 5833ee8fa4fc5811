"""Which items belong together, so that no split parts them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from itertools import takewhile

import numpy as np

from metaprobe.data.items import Item, Task
from metaprobe.stats.splits import FOLDS, assign_folds, merge_groups, stable_seed

_TYPED_AS = {"'": "‘’‚‛‹›′ʹʻʼʽ´＇", '"': "“”„‟«»″ʺ「」", "-": "−⁃", "/": "⁄∕", ".": "。"}
_INVISIBLE = re.compile("[\u034f\u115f\u1160\u180b-\u180f\u3164\ufe00-\ufe0f\uffa0\U000e0100-\U000e01ef]")


@cache
def _typed(character: str) -> str:
    """What stands for a character on a plain keyboard. For an invisible one, nothing does."""
    category = unicodedata.category(character)
    if category == "Cf" or _INVISIBLE.match(character):
        return ""
    usual = "-" if category == "Pd" else character
    return next((typed for typed, forms in _TYPED_AS.items() if character in forms), usual)


def _untypeset(text: str) -> str:
    """The same under any typography or Unicode form. ASCII stays as it is."""
    if text.isascii():
        return text
    # Before, since NFKC takes some marks apart and composes nothing across an invisible one; after, for those it makes.
    return "".join(map(_typed, unicodedata.normalize("NFKC", "".join(map(_typed, text)))))


def _plain(text: str, as_written: bool = False) -> str:
    """Without case, spacing or closing marks, and unless `as_written` without typography.

    Stored hashes and the order of the folds rest on the text as written, so that form must never change.
    """
    return re.sub(r"\s+", " ", text if as_written else _untypeset(text)).strip(" .?!").casefold()


def _wording(item: Item, as_written: bool = False) -> str:
    """An item's passage, text and choices. The order of the choices does not count."""
    choices = sorted(item.choices, key=None if as_written else _untypeset)
    return _plain(" ".join([*filter(None, [item.context]), item.text, *choices]), as_written)


def _subject(item: Item, as_written: bool = False) -> str | None:
    return f"subject:{_plain(item.subject, as_written)}" if item.subject else None


def _passage(item: Item) -> str | None:
    return f"passage:{_plain(item.context)}" if item.context and item.context.strip() else None


def passages(items: Sequence[Item]) -> list[str | None]:
    """A key for each item's passage. One that all the items share sets none apart, and counts as none."""
    keys = [_passage(item) for item in items]
    return keys if len(set(keys)) > 1 else [None] * len(items)


def own_histories(items: Sequence[Item]) -> list[Sequence[dict[str, str]]]:
    """Each item's history, without the turns that open every item's: a system line and demonstrations."""
    columns = zip(*(item.history for item in items), strict=False)
    shared = sum(1 for _ in takewhile(lambda turns: turns.count(turns[0]) == len(turns), columns))
    shared -= shared > 0 and items[0].history[shared - 1]["role"] == "user"  # its replies differ, and need it
    return [item.history[shared:] for item in items]


def _with_histories(items: Sequence[Item], as_written: bool = False) -> list[str]:
    pairs = zip(own_histories(items), items, strict=True)
    parts = ([*(turn["content"] for turn in history), _wording(item, as_written)] for history, item in pairs)
    return [_plain(" ".join(texts), as_written) for texts in parts]


def _hashes(item: Item, passage: str | None) -> set[str]:
    """Release 0.1.0 stored those of the text as it is written, so both forms are hashed."""
    keys = {key(item, as_written) for key in (_wording, _subject) for as_written in (True, False)}
    return {f"{stable_seed(key):016x}" for key in (*keys, passage) if key}


def fingerprints(items: Sequence[Item]) -> list[str]:
    """Hashes by which a fitted thing knows these items again. Group names are left out: other files reuse "1"."""
    return sorted(set().union(*map(_hashes, items, passages(items))))


def unseen(items: Sequence[Item], fitted_on: Sequence[str]) -> list[bool]:
    """For each item, whether nothing in its group was fitted on. A question fitted on with no passage counts too."""
    seen, groups = set(fitted_on), group_numbers(items)
    hashes = [_hashes(item, _passage(item)) | _hashes(replace(item, context=None), None) for item in items]
    used = {group for known_by, group in zip(hashes, groups, strict=True) if not seen.isdisjoint(known_by)}
    return [group not in used for group in groups]


def group_numbers(items: Sequence[Item]) -> np.ndarray:
    """Duplicates share a number, as do the items of a group, those about one subject, and those on one passage."""
    names = [item.group for item in items]
    return merge_groups(_with_histories(items), names, list(map(_subject, items)), passages(items))


def split(task: Task, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Each item's group and fold. A group is named by its wording, so the order of the file changes nothing."""
    groups = group_numbers(task.items)
    names: dict[int, str] = {}
    for wording, group in zip(_with_histories(task.items, as_written=True), groups, strict=True):
        names[group] = min(names.get(group, "\U0010ffff"), wording)
    return groups, assign_folds([names[group] for group in groups], seed)


def passage_warnings(task: Task) -> list[str]:
    """A warning if one passage has too many of the items for even folds."""
    most = max(Counter(filter(None, passages(task.items))).values(), default=0)
    if most <= FOLDS or most < len(task) / (FOLDS - 1):
        return []
    return [
        f"{most:,} of {len(task):,} items share one passage and so one fold, which leaves the {FOLDS} folds uneven or "
        "empty. Add passages or, to split by question, make the passage part of the text: "
        "--columns text=PASSAGE+QUESTION,context=."
    ]


def folds_of_kin(items: Sequence[Item], known: Sequence[Item], folds: Sequence[int]) -> list[int | None]:
    """For each item, the fold of a known item with its wording, else its passage, subject or group's name."""

    def keys(item: Item, passage: str | None) -> list[str]:
        return [key for key in (_wording(item), passage, _subject(item), item.group and f"group:{item.group}") if key]

    rows = zip(known, passages(known), folds, strict=True)
    fold_of = {key: fold for item, passage, fold in rows for key in keys(item, passage)}
    return [next((fold_of[key] for key in keys(item, _passage(item)) if key in fold_of), None) for item in items]
