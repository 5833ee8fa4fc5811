"""The resumed path: the model's own attention and cache, copied where rows part.

Rows that agree so far, in tokens and edits, are one lane. A pass feeds a stretch of tokens to all lanes, and before it
each lane gets a copy of its parent's cache. Nothing is padded on the left or cropped, so recurrent states work too.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxtyping import Int
from torch import Tensor

from metaprobe.engine.branching import Branches, branch, in_common
from metaprobe.engine.devices import kind, upload
from metaprobe.engine.forward import Feeds, Places, Runner
from metaprobe.engine.job import Job, Row
from metaprobe.engine.kernels import fastest_products
from metaprobe.engine.scans import Scans
from metaprobe.engine.sites import ModelLayout
from metaprobe.engine.states import map_states

# In tokens through the model: what a pass costs however small it is, and what each of its lanes adds for its cache.
PASS_COST = {"cpu": 32, "accelerator": 512}
_LANE_COST = 2


@dataclass(frozen=True)
class Resumption:
    """How a model goes on from its cache."""

    argument: str  # the name under which it returns the cache, and takes it
    positions: bool = False  # it must be told the new tokens' positions
    stepwise: bool = False  # it uses all of its cache only when it is given one token


@dataclass
class Opening:
    """The tokens with which every row of a call starts. The first batch leaves its cache of them for the others."""

    tokens: tuple[int, ...]
    cache: Any = None


def common_opening(layout: ModelLayout, how: Resumption | None, rows: Sequence[Row]) -> Opening | None:
    """None where running it apart would cost more than it saves."""
    if how is None or how.stepwise:
        return None
    openings = [row.opening for row in rows]
    tokens = openings[0][: in_common(min(openings), max(openings))]
    return Opening(tokens) if len(tokens) * (len(rows) - 1) > PASS_COST[kind(layout.device)] else None


class Resumed(Runner):
    """Rows that generate must be of one length. Others are filled on the right, where no token that is read looks."""

    def __init__(
        self, layout: ModelLayout, job: Job, rows: Sequence[Row], how: Resumption, opening: Opening | None = None
    ) -> None:
        super().__init__(layout, job, rows)
        self._how, self._opening = how, opening or Opening(())
        self.cache = self._opening.cache
        if self.cache is not None:
            self.lengths = [len(self._opening.tokens)] * len(rows)
        self._scans = Scans(layout)
        self._lanes = np.zeros(len(rows), dtype=np.int64)
        self._start, self._grid, self._continues = 0, (1, 0), False

    def _branch(self, feeds: Feeds) -> Branches:
        every_edit = self.edits.before(2 * len(self.layout.blocks))
        return branch(feeds, self.lengths, self._lanes[list(feeds)], self.edits.lists, every_edit)

    def pass_tokens(self) -> int:
        waiting = {r: row.ids[self.lengths[r] : row.needed] for r, row in enumerate(self.rows)}
        return 2 * int(self._branch(waiting).fresh.sum())  # with the filling, and what a long pass repeats

    def fit(self, feeds: Feeds) -> int:
        if self.cache is None and self._opening.tokens:
            return len(self._opening.tokens)
        if self.cache is not None and self._how.stepwise:
            return 1
        # Only a pass that no other follows can stop at the deepest layer that is read.
        last_share = 1.0 if self.reading else (self.deepest[1] + 1) / len(self.layout.blocks)
        return _first_cut(self._branch(feeds), PASS_COST[kind(self.layout.device)], last_share, self._how.stepwise)

    def lay_out(self, feeds: Feeds) -> dict[str, Any]:
        tree, device = self._branch(feeds), self.layout.device
        leads = _leaves(tree)
        parents, tokens = self._lanes[tree.rows[leads]], tree.tokens[leads]
        unchanged = np.array_equal(parents, np.arange(self._grid[0])) and self.cache is not self._opening.cache
        if self.cache is not None and not unchanged:
            self.cache = map_states(self.cache, lambda _, state: self._copy(state, parents))
        self._lanes[tree.rows] = leads.cumsum() - leads
        self._start, self._grid = self.lengths[tree.rows[0]], tokens.shape
        end = self._start + tokens.shape[1]
        self._continues = self.job.max_new_tokens > 1 or any(self.rows[r].needed > end for r in feeds)
        arguments = {
            "input_ids": upload(np.where(tokens < 0, tokens[:, :1], tokens), device),
            "use_cache": self._continues or self.cache is not None,
        } | self._scans.arguments(tokens.shape[1])
        if self._how.positions:
            arguments["position_ids"] = upload(np.tile(np.arange(self._start, end), (len(tokens), 1)), device)
        return arguments | ({} if self.cache is None else {self._how.argument: self.cache})

    def _copy(self, state: Tensor, parents: Int[np.ndarray, " lane"]) -> Tensor:
        if len(state) != self._grid[0]:  # on CUDA an index out of range ends the process
            raise NotImplementedError("its cache does not hold a row for each sequence")
        return state.index_select(0, upload(parents, state.device))

    def locate(self, at_stage: int, places: Places) -> np.ndarray:
        return np.asarray(self._lanes[places[:, 0]] * self._grid[1] + places[:, 1] - self._start)

    def grid(self, at_stage: int) -> tuple[int, int]:
        return self._grid

    @contextmanager
    def active(self, used: Places) -> Iterator[None]:
        with fastest_products(self.layout.module), self._scans.sized(self._grid[1]):
            yield

    def stops_early(self, reading: bool) -> bool:
        return not reading and not self._continues

    def finish(self, output: Any) -> None:
        self.cache = getattr(output, self._how.argument) if self._continues else None
        if self._continues and self.cache is None:
            raise NotImplementedError("it returns no cache")
        if self._start == 0 and self._opening.tokens:
            self._opening.cache = self.cache


def _leaves(tree: Branches) -> np.ndarray:
    """The rows that need a lane. Each of the others is the start of the row below it, and rides in that one's."""
    return np.asarray(np.append(tree.common[1:], -1) < tree.counts)


def _first_cut(tree: Branches, pass_cost: int, last_share: float, stepwise: bool) -> int:
    """The length of the first pass, in the cheapest division of these rows into passes.

    A long pass computes shared tokens once for each lane, and fills short rows. Many short ones each have their cost.
    """
    leaves, length = _leaves(tree), tree.tokens.shape[1]
    parts, ends = np.sort(np.append(tree.common[1:], -1)[leaves]), np.sort(tree.counts[leaves])
    cuts = np.arange(length + 1) if stepwise else np.unique([0, *parts[parts > 0], *ends])
    parted, ended = np.searchsorted(parts, cuts), np.searchsorted(ends, cuts, side="right")
    remaining, best = np.zeros(len(cuts)), 0
    for a in reversed(range(len(cuts) - 1)):
        b = np.arange(a + 1, a + 2 if stepwise and a else len(cuts))
        costs = pass_cost + (parted[b] - ended[a]) * (cuts[b] - cuts[a] + _LANE_COST)
        totals = costs * np.where(cuts[b] == length, last_share, 1) + remaining[b]
        remaining[a], best = totals.min(), b[totals.argmin()]
    return int(cuts[best])
