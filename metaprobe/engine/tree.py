"""The shared path: a batch is a tree of tokens, and each node is computed once.

Two rows share a token for as long as their tokens and edits up to it agree. Below an edit's layer all arms agree, so
the tree is coarse in early layers and splits at each layer where some row's first edit acts. The layers between two
splits are a phase. The nodes of a phase go through the model as one unpadded sequence, and `attention` lets each see
its own ancestors only.
"""

from bisect import bisect_right
from collections import UserDict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
from jaxtyping import Int
from torch import Tensor

from metaprobe.engine.ancestry import Ancestry
from metaprobe.engine.attention import Memory, attending
from metaprobe.engine.branching import Branches, branch
from metaprobe.engine.devices import kind, upload
from metaprobe.engine.forward import Feeds, Places, Runner
from metaprobe.engine.job import Job, Row
from metaprobe.engine.kernels import fastest_products
from metaprobe.engine.sites import Hooks, ModelLayout, stage

# New tokens in one forward pass. On a CPU, more would push a block's activations out of the processor's cache.
PASS_TOKENS = {"cpu": 1024, "accelerator": 8192}


class Past:
    """Unedited tokens that went through every layer, kept between calls as a tree. Once full, the earliest stay."""

    def __init__(self, most: int) -> None:
        self.most = most
        self.clear()

    def clear(self) -> None:
        self.memory, self.size = Memory(), 0
        self._children: dict[tuple[int, int], int] = {}

    def nodes(self, row: Row) -> list[int]:
        """Those of the row's opening, short of any token that it taps, reads or edits."""
        path = [-1]
        for token in row.opening:
            if (path[-1], token) not in self._children:
                break
            path.append(self._children[path[-1], token])
        return path[1:]

    def add(self, tokens: Sequence[int], nodes: Sequence[int], size: int) -> None:
        """`size` is the number of nodes that the memory now holds."""
        parent, self.size = -1, size
        for token, node in zip(tokens, nodes, strict=False):
            parent = self._children.setdefault((parent, token), node)


class _Phase:
    """The tree as the layers before stage `until` see it."""

    def __init__(self, rows: int, length: int, until: int) -> None:
        self.until = until
        self.paths = np.full((rows, length), -1, dtype=np.int32)  # the node at each row and position
        self.start = self.size = 0  # the newest nodes are start to size
        self.capacity = self.most = 0  # the nodes that its pools have room for, and that its rows could come to need
        self.places = np.empty((0, 2), dtype=np.int64)  # a row and position for each of them
        self.tokens = np.empty(0, dtype=np.int64)


class Tree(Runner):
    def __init__(self, layout: ModelLayout, job: Job, rows: Sequence[Row], past: Past | None = None) -> None:
        super().__init__(layout, job, rows)
        self._splits = self.splits()
        self._phases = [_Phase(len(rows), self.longest, until) for until in (*self._splits, stage(*self.deepest) + 1)]
        self._ancestry: list[Ancestry] = []
        self._past = past
        self.memory = past.memory if past else Memory()
        for r, row in enumerate(rows if past else ()):
            known = past.nodes(row)  # type: ignore[union-attr]
            self.lengths[r] = len(known)
            for phase in self._phases:
                phase.paths[r, : len(known)], phase.size = known, past.size  # type: ignore[union-attr]
        self._size_pools()

    def _size_pools(self) -> None:
        waiting = {r: row.ids[self.lengths[r] : row.needed] for r, row in enumerate(self.rows)}
        steps = max(self.job.max_new_tokens - 1, 0)
        for phase in self._phases:
            fresh = self._branch(phase, waiting).fresh
            prompts, leaves = phase.size + int(fresh.sum()), int(fresh.any(1).sum())
            phase.most = prompts + len(self.rows) * steps
            # Rows that are still one here part only where their replies do, and most arms change few replies.
            phase.capacity = min(phase.most, prompts + 4 * leaves * steps)
            if self._past:  # later calls will add to the same pools
                phase.most = phase.capacity = max(phase.most, min(2 * phase.most, self._past.most))

    def held(self) -> tuple[float, int]:
        layers = range(self.deepest[1] + 1)
        nodes = sum(self._phases[bisect_right(self._splits, 2 * layer)].most for layer in layers)
        return nodes / len(self.layout.blocks), 0

    def pass_tokens(self) -> int:
        finest = self._phases[-1]
        return min(finest.most - finest.size, PASS_TOKENS[kind(self.layout.device)] + len(self.rows))

    def remember(self, written: Sequence[Sequence[int]]) -> None:
        whole = self.reading and not any(row.edits for row in self.rows)
        if self._past and whole and self._phases[0].size <= self._past.most:
            (phase,) = self._phases
            for r, (row, said) in enumerate(zip(self.rows, written, strict=True)):
                self._past.add([*row.ids, *said], phase.paths[r, : self.lengths[r]].tolist(), phase.size)

    def fit(self, feeds: Feeds) -> int:
        total = self._branch(self._phases[-1], feeds).fresh.sum(0).cumsum()
        # Even passes: a small remainder would run at a poor rate.
        passes = -(-total[-1] // PASS_TOKENS[kind(self.layout.device)])
        return min(len(total), int(np.searchsorted(total, total[-1] / passes)) + 1)

    def _branch(self, phase: _Phase, feeds: Feeds) -> Branches:
        rows = np.fromiter(feeds, dtype=np.int64)
        starts = np.array(self.lengths)[rows]
        parents = np.where(starts > 0, phase.paths[rows, starts - 1], -1)
        return branch(feeds, self.lengths, parents, self.edits.lists, self.edits.before(phase.until))

    def lay_out(self, feeds: Feeds) -> dict[str, Any]:
        self._ancestry = []
        whole = not any(self.lengths) and all(len(feeds.get(r, ())) >= row.needed for r, row in enumerate(self.rows))
        self.memory.only_pass = whole and self.job.max_new_tokens <= 1 and not self._past
        for phase in self._phases:
            tree = self._branch(phase, feeds)
            numbers = phase.size - 1 + tree.fresh.cumsum().reshape(tree.fresh.shape)
            nodes = np.maximum.accumulate(np.where(tree.fresh, numbers, -1), axis=0)
            i, j = np.nonzero(tree.tokens >= 0)
            places = np.stack([tree.rows[i], np.array(self.lengths)[tree.rows[i]] + j], axis=1)
            phase.paths[places[:, 0], places[:, 1]] = nodes[i, j]
            phase.places, phase.tokens = places[tree.fresh[i, j]], tree.tokens[tree.fresh]
            phase.start, phase.size = phase.size, phase.size + len(phase.places)
            if phase.size > phase.capacity:  # only rows that go back can pass `most`
                phase.capacity = 2 * phase.size if phase.size > phase.most else min(2 * phase.size, phase.most)
            self._ancestry.append(Ancestry(phase.paths, phase.places, phase.start, phase.capacity))
        # The model is given the finest phase, which is what must come out of its last block.
        finest = self._phases[-1]
        ids, positions = upload(np.stack([finest.tokens, finest.places[:, 1]])[:, None], self.layout.device)
        return {"input_ids": ids, "position_ids": positions, "use_cache": False}

    def locate(self, at_stage: int, places: Places) -> np.ndarray:
        return self._nodes(bisect_right(self._splits, at_stage), places)

    def _nodes(self, number: int, places: Places) -> Int[np.ndarray, " place"]:
        phase = self._phases[number]
        return np.asarray(phase.paths[places[:, 0], places[:, 1]].astype(np.int64) - phase.start)

    def grid(self, at_stage: int) -> tuple[int, int]:
        return 1, len(self._phases[bisect_right(self._splits, at_stage)].places)

    def _regroup(self, tensor: Tensor, source: int, target: int, axis: int = -2) -> Tensor:
        """A tensor with an entry for each node of one phase, as one with an entry for each node of another."""
        if source == target:
            return tensor
        if tensor.shape[axis] != len(self._phases[source].places):  # on CUDA an index out of range ends the process
            raise NotImplementedError("it keeps tokens in a layout of its own")
        return tensor.index_select(axis, upload(self._nodes(source, self._phases[target].places), tensor.device))

    def cross(self, at_stage: int, hidden: Tensor) -> Tensor:
        source = bisect_right(self._splits, at_stage - 1) if at_stage else len(self._splits)
        target = bisect_right(self._splits, at_stage)
        self.memory.ancestry, self.memory.layer = self._ancestry[target], at_stage // 2
        return self._regroup(hidden, source, target)

    def beside(self, at_stage: int, argument: Any) -> Any:
        """Position ids and rotary tables come with an entry for each token of the finest phase."""
        target = bisect_right(self._splits, at_stage)
        if isinstance(argument, tuple):
            return tuple(self.beside(at_stage, part) for part in argument)
        if isinstance(argument, Tensor) and argument.shape[:2] == (1, len(self._phases[-1].places)):
            return self._regroup(argument, len(self._splits), target, axis=1)
        if isinstance(argument, UserDict):  # keys and values that blocks hand on, as the block before laid them out
            source = bisect_right(self._splits, at_stage - 2)
            for name, tensors in argument.items():
                argument[name] = tuple(self._regroup(tensor, source, target) for tensor in tensors)
        return argument

    @contextmanager
    def active(self, used: Places) -> Iterator[None]:
        with attending(self.layout.config, self.memory), fastest_products(self.layout.module), Hooks() as hook:
            self._spare_last_mlp(hook, used)
            yield

    def _spare_last_mlp(self, hook: Hooks, used: Places) -> None:
        """No key depends on the deepest block's MLP, so it runs only on the tokens that are tapped or read."""
        layer = self.deepest[1]
        mlp, grid = getattr(self.layout.blocks[layer], "mlp", None), self.grid(2 * layer)
        nodes = np.union1d(self.locate(2 * layer, used), [0])  # a mixture of experts may need one token
        if mlp is None or 4 * len(nodes) > 3 * grid[1]:
            return
        narrowed = False

        def narrow(hidden: Tensor) -> Tensor:
            nonlocal narrowed
            narrowed = hidden.shape[:-1] == grid
            return hidden.index_select(1, upload(nodes, hidden.device)) if narrowed else hidden

        def widen(out: Tensor) -> Tensor:
            if not narrowed:
                return out
            whole = out.new_zeros(*grid, out.shape[-1])
            return whole.index_copy_(1, upload(nodes, out.device), out.reshape(1, len(nodes), -1))

        hook.before(mlp, narrow)
        hook.after(mlp, widen, first=True)
