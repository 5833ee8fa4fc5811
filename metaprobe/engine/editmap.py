"""The edits of a batch as one number for each token, so that rows are compared and edited together."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metaprobe.engine.devices import upload
from metaprobe.engine.edits import Bound, Change
from metaprobe.engine.sites import SITES

Site = tuple[str, int]  # a part of a block, and its layer


class _Round:
    """Changes of one kind at one site, of which a token takes one at most. They apply in one step."""

    def __init__(self, lists: int) -> None:
        self.changes: list[Change] = []
        self.chosen = np.full(lists, -1)  # for each edit list, its change
        self._stacked: Change | None = None

    def apply(self, flat: Float[Tensor, "token width"], tokens: np.ndarray, lists: np.ndarray) -> None:
        """Edit these `tokens` of `flat` in place, each as its list says."""
        if not (taking := self.chosen[lists] >= 0).any():
            return
        if self._stacked is None:
            adds, units = [c.add for c in self.changes], [c.unit for c in self.changes if c.unit is not None]
            unit = upload(torch.stack(units), flat.device) if units else None
            self._stacked = Change(upload(torch.stack(adds), flat.device), unit, self.changes[0].keep)
        index, which = upload(np.stack([tokens[taking], self.chosen[lists[taking]]]), flat.device)
        table = self._stacked
        change = Change(table.add[which], None if table.unit is None else table.unit[which], table.keep)
        flat.index_copy_(0, index, change(flat[index]))


class EditMap:
    """`lists[row, position]` numbers the edits of that token, in their order. 0 is none.

    Edits past the site `deepest` can change nothing that is read, and are left out.
    """

    def __init__(self, edits: Sequence[Sequence[Bound]], length: int, deepest: Site) -> None:
        self.lists = np.zeros((len(edits), length), dtype=np.int32)
        self._edits: list[tuple[Bound, ...]] = [()]
        numbers: dict[tuple[Any, ...], int] = {}
        like: dict[tuple[Any, ...], int] = {}
        for r, of_row in enumerate(edits):
            acting = [e for e in of_row if (e.layer, SITES.index(e.site)) <= (deepest[1], SITES.index(deepest[0]))]
            if (twin := like.setdefault(tuple(edit.key for edit in acting), r)) < r:
                self.lists[r] = self.lists[twin]
                continue
            row = [0] * length
            for edit in acting:
                for position in edit.within(0, length):
                    key = (row[position], edit.site, edit.layer, edit.change.digest)
                    if key not in numbers:
                        numbers[key] = len(self._edits)
                        self._edits.append((*self._edits[row[position]], edit))
                    row[position] = numbers[key]
            self.lists[r] = row
        self._used = np.unique(self.lists).tolist()
        self._rounds = self._sort_into_rounds()
        self._before: dict[int, np.ndarray] = {}

    def _sort_into_rounds(self) -> dict[Site, list[_Round]]:
        rounds: dict[tuple[int, Site, bool, bool], _Round] = defaultdict(lambda: _Round(len(self._edits)))
        for number in self._used:
            earlier = Counter[Site]()
            for edit in self._edits[number]:
                site = edit.site, edit.layer
                chosen = rounds[earlier[site], site, edit.change.keep, edit.change.unit is None]
                chosen.chosen[number] = len(chosen.changes)
                chosen.changes.append(edit.change)
                earlier[site] += 1
        by_site = defaultdict(list)
        for key in sorted(rounds):
            by_site[key[1]].append(rounds[key])
        return dict(by_site)

    def before(self, until: int) -> Int[np.ndarray, " list"]:
        """For each list, a number that it shares with those whose edits agree before the stage `until`."""
        if until not in self._before:
            numbers: dict[tuple[Any, ...], int] = {(): 0}
            self._before[until] = np.zeros(len(self._edits), dtype=np.int64)
            for number in self._used:
                key = tuple((e.site, e.layer, e.change.digest) for e in self._edits[number] if e.stage < until)
                self._before[until][number] = numbers.setdefault(key, len(numbers))
        return self._before[until]

    def sites(self, lists: Int[np.ndarray, " place"]) -> set[Site]:
        """Those at which any of these lists acts."""
        present = np.unique(lists)
        return {site for site, rounds in self._rounds.items() if any((r.chosen[present] >= 0).any() for r in rounds)}

    def apply(self, site: Site, flat: Float[Tensor, "token width"], tokens: np.ndarray, lists: np.ndarray) -> None:
        """Edit `flat` in place at one site. Rows that share a token share its edits, so each is changed once."""
        tokens, first = np.unique(tokens, return_index=True)
        for each in self._rounds[site]:
            each.apply(flat, tokens, lists[first])
