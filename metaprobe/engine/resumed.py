"""The resumed path: the model's own attention and cache, copied where rows part.

Rows that agree so far, in tokens and edits, are one lane. A pass feeds a stretch of tokens to all lanes, and before it
each lane gets a copy of its parent's cache. Nothing is padded on the left or cropped, so recurrent states work too.

As in the tree, arms are one lane in the layers below their edits, so each phase of layers has lanes of its own.
"""

from bisect import bisect_right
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
from metaprobe.engine.states import map_states, state_tensors

# In tokens through the model: what a pass costs however small it is, and what each of its lanes adds for its cache.
PASS_COST = {"cpu": 32, "accelerator": 512}
_LANE_COST = 2


@dataclass(frozen=True)
class Resumption:
    """How a model goes on from its cache."""

    argument: str  # the name under which it returns the cache, and takes it
    positions: bool = False  # it must be told the new tokens' positions
    stepwise: bool = False  # it uses all of its cache only when it is given one token
    layered: bool = False  # each layer's cache stands alone, and can have another number of rows than the next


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
        self._splits = self.splits() if how.layered else []
        self._lanes = np.zeros((len(self._splits) + 1, len(rows)), dtype=np.int64)  # by phase, each row's
        self._leads = [np.zeros(1, dtype=np.int64) for _ in self._lanes]  # by phase, a row in each lane
        self._start, self._length, self._continues = 0, 0, False

    def _branch(self, feeds: Feeds) -> Branches:
        every_edit = self.edits.before(2 * len(self.layout.blocks))
        return branch(feeds, self.lengths, self._lanes[-1, list(feeds)], self.edits.lists, every_edit)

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
        self._start, self._length = self.lengths[tree.rows[0]], tree.tokens.shape[1]
        before = [len(leads) for leads in self._leads]
        parents = [self._part(phase, tree) for phase in range(len(self._lanes))]
        if self.cache is not None:
            self._fork(parents, before)
        tokens, end = tree.tokens[_leaves(tree)], self._start + self._length
        self._continues = self.job.max_new_tokens > 1 or any(self.rows[r].needed > end for r in feeds)
        # The model is given the finest phase, which is what must come out of its last block.
        arguments = {
            "input_ids": upload(np.where(tokens < 0, tokens[:, :1], tokens), device),
            "use_cache": self._continues or self.cache is not None,
        } | self._scans.arguments(self._length)
        if self._how.positions:
            arguments["position_ids"] = upload(np.tile(np.arange(self._start, end), (len(tokens), 1)), device)
        return arguments | ({} if self.cache is None else {self._how.argument: self.cache})

    def _part(self, phase: int, tree: Branches) -> Int[np.ndarray, " lane"]:
        """Give the rows their new lanes in one phase, and return each lane's parent."""
        leaves = _leaves(tree)
        rows, until = tree.rows[leaves], (*self._splits, 2 * len(self.layout.blocks))[phase]
        edits = self.edits.before(until)[self.edits.lists[rows, self._start : self._start + self._length]]
        pasts = self._lanes[phase, rows]
        # Numbered in the finest phase's order, so that two phases with as many lanes have the same ones.
        numbers: dict[bytes, int] = {}
        keys = np.column_stack([pasts, tree.tokens[leaves], edits])
        lanes = np.array([numbers.setdefault(key.tobytes(), len(numbers)) for key in keys])
        first = np.unique(lanes, return_index=True)[1]
        self._lanes[phase, tree.rows], self._leads[phase] = lanes[leaves.cumsum() - leaves], rows[first]
        return np.asarray(pasts[first])

    def _fork(self, parents: Sequence[np.ndarray], before: Sequence[int]) -> None:
        """Give each lane a copy of its parent's states. `before` is how many lanes each phase had."""
        kept = [np.array_equal(chosen, np.arange(n)) for chosen, n in zip(parents, before, strict=True)]
        own = self.cache is not self._opening.cache  # a model changes its states in place
        if own and all(kept):
            return
        layers = enumerate(self.cache.layers) if self._splits else ()
        phases = {id(state): self._phase(2 * i) for i, layer in layers for _, state in state_tensors(layer)}

        def copy(_: str, state: Tensor) -> Tensor:
            phase = phases[id(state)] if self._splits else 0
            return state if own and kept[phase] else _select(state, before[phase], parents[phase])

        self.cache = map_states(self.cache, copy)

    def _phase(self, at_stage: int) -> int:
        return bisect_right(self._splits, at_stage)

    def locate(self, at_stage: int, places: Places) -> np.ndarray:
        return np.asarray(self._lanes[self._phase(at_stage), places[:, 0]] * self._length + places[:, 1] - self._start)

    def grid(self, at_stage: int) -> tuple[int, int]:
        return len(self._leads[self._phase(at_stage)]), self._length

    def _regroup(self, tensor: Tensor, source: int, target: int) -> Tensor:
        """A tensor with a row for each lane of one phase, as one with a row for each lane of another."""
        lanes, leads = len(self._leads[source]), self._leads[target]
        return tensor if lanes == len(leads) else _select(tensor, lanes, self._lanes[source, leads])

    def cross(self, at_stage: int, hidden: Tensor) -> Tensor:
        return self._regroup(hidden, self._phase(at_stage - 1) if at_stage else -1, self._phase(at_stage))

    def beside(self, at_stage: int, argument: Any) -> Any:
        """Masks, positions and rotary tables come with a row for each lane of the finest phase."""
        if not self._splits:
            return argument
        if type(argument) is tuple:
            return tuple(self.beside(at_stage, part) for part in argument)
        if not isinstance(argument, Tensor) or argument.ndim < 2 or len(argument) == 1:
            return argument
        # The self-check meets this. Otherwise a row for each head, say, would be misread when the two numbers agree.
        if len(argument) != len(self._leads[-1]):
            raise NotImplementedError("its blocks take a tensor whose rows are not sequences")
        return self._regroup(argument, -1, self._phase(at_stage))

    @contextmanager
    def active(self, used: Places) -> Iterator[None]:
        with fastest_products(self.layout.module), self._scans.sized(self._length):
            yield

    def stops_early(self, reading: bool) -> bool:
        return not reading and not self._continues

    def finish(self, output: Any) -> None:
        self.cache = getattr(output, self._how.argument) if self._continues else None
        if self._continues and self.cache is None:
            raise NotImplementedError("it returns no cache")
        if self._start == 0 and self._opening.tokens:
            self._opening.cache = self.cache


def _select(tensor: Tensor, lanes: int, chosen: Int[np.ndarray, " lane"]) -> Tensor:
    if len(tensor) != lanes:  # on CUDA an index out of range ends the process
        raise NotImplementedError("it does not keep a row for each sequence")
    return tensor.index_select(0, upload(chosen, tensor.device))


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
