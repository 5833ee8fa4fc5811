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
import torch
from jaxtyping import Int
from torch import Tensor

from metaprobe.engine.attention import Ancestry, Memory, attending
from metaprobe.engine.forward import Feeds, Runner
from metaprobe.engine.job import Job, Place, Row
from metaprobe.engine.kernels import fastest_products
from metaprobe.engine.sites import ModelLayout, stage

# New tokens in one forward pass. On a CPU, more would push a block's activations out of the processor's cache.
PASS_TOKENS = {"cpu": 1024, "accelerator": 8192}
_EDITED = 1 << 32  # above any token id: a code is a token plus this times the number of its edit list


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
        first = min((*row.reads[:1], *map(min, row.taps), *(edit.first for edit in row.edits)))
        path = [-1]
        for token in row.ids[:first]:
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
        self.places = np.empty((0, 2), dtype=np.int64)  # a row and position for each of them
        self.tokens = np.empty(0, dtype=np.int64)


class Tree(Runner):
    def __init__(self, layout: ModelLayout, job: Job, rows: Sequence[Row], past: Past | None = None) -> None:
        super().__init__(layout, job, rows)
        last = stage(*self.deepest)
        self._splits = sorted({s for row in rows if (s := min((e.stage for e in row.edits), default=last + 1)) <= last})
        length = max(row.needed for row in rows) + job.max_new_tokens
        self._phases = [_Phase(len(rows), length, until) for until in (*self._splits, last + 1)]
        self._ancestry: list[Ancestry] = []
        self._past = past
        self.memory = past.memory if past else Memory()
        for r, row in enumerate(rows if past else ()):
            known = past.nodes(row)  # type: ignore[union-attr]
            self.lengths[r] = len(known)
            for phase in self._phases:
                phase.paths[r, : len(known)], phase.size = known, past.size  # type: ignore[union-attr]

    def remember(self, written: Sequence[Sequence[int]]) -> None:
        whole = any(row.reads for row in self.rows) and not any(row.edits for row in self.rows)
        if self._past and whole and self._phases[0].size <= self._past.most:
            (phase,) = self._phases
            for r, (row, said) in enumerate(zip(self.rows, written, strict=True)):
                self._past.add([*row.ids, *said], phase.paths[r, : self.lengths[r]].tolist(), phase.size)

    def fit(self, feeds: Feeds) -> int:
        fresh = self._branch(self._phases[-1], feeds)[2]
        budget = PASS_TOKENS["cpu" if self.layout.device.type == "cpu" else "accelerator"]
        total = fresh.sum(0).cumsum()
        passes = -(-total[-1] // budget)  # even passes: a small remainder would run at a poor rate
        return min(len(total), int(np.searchsorted(total, total[-1] / passes)) + 1)

    def _branch(self, phase: _Phase, feeds: Feeds) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows in tree order, their coded tokens, and which of those are not the row above's."""
        rows = np.fromiter(feeds, dtype=np.int64)
        codes = np.full((len(rows), 1 + max(map(len, feeds.values()))), -1, dtype=np.int64)
        lists: dict[tuple[Any, ...], int] = {}
        for i, (row, tokens) in enumerate(feeds.items()):
            start = self.lengths[row]
            codes[i, 0] = phase.paths[row, start - 1] if start else -1
            codes[i, 1 : 1 + len(tokens)] = tokens
            edited: dict[int, tuple[Any, ...]] = {}
            for edit in self.rows[row].edits:
                if edit.stage < phase.until:
                    for position in edit.within(start, start + len(tokens)):
                        edited[position] = (*edited.get(position, ()), edit.site, edit.layer, edit.change.digest)
            for position, applied in edited.items():
                codes[i, 1 + position - start] += _EDITED * lists.setdefault(applied, len(lists) + 1)
        order = np.lexsort(codes.T[::-1])
        rows, codes = rows[order], codes[order]
        differs = np.ones(codes.shape, dtype=bool)
        differs[1:] = codes[1:] != codes[:-1]
        return rows, codes[:, 1:], np.logical_or.accumulate(differs, axis=1)[:, 1:] & (codes[:, 1:] >= 0)

    def lay_out(self, feeds: Feeds) -> dict[str, Any]:
        self._ancestry = []
        whole = not any(self.lengths) and all(len(feeds.get(r, ())) >= row.needed for r, row in enumerate(self.rows))
        self.memory.only_pass = whole and self.job.max_new_tokens <= 1 and not self._past
        for phase in self._phases:
            rows, codes, fresh = self._branch(phase, feeds)
            numbers = phase.size - 1 + fresh.cumsum().reshape(fresh.shape)
            nodes = np.maximum.accumulate(np.where(fresh, numbers, -1), axis=0)
            i, j = np.nonzero(codes >= 0)
            places = np.stack([rows[i], np.array(self.lengths)[rows[i]] + j], axis=1)
            phase.paths[places[:, 0], places[:, 1]] = nodes[i, j]
            phase.places, phase.tokens = places[fresh[i, j]], codes[fresh] % _EDITED
            phase.start, phase.size = phase.size, phase.size + len(phase.places)
            self._ancestry.append(Ancestry(phase.paths, phase.places, phase.start))
        # The model is given the finest phase, which is what must come out of its last block.
        finest, device = self._phases[-1], self.layout.device
        return {
            "input_ids": torch.from_numpy(finest.tokens)[None].to(device),
            "position_ids": torch.from_numpy(finest.places[:, 1].copy())[None].to(device),
            "use_cache": False,
        }

    def locate(self, at_stage: int, places: Sequence[Place]) -> np.ndarray:
        return self._nodes(bisect_right(self._splits, at_stage), np.asarray(places, dtype=np.int64).reshape(-1, 2))

    def _nodes(self, number: int, places: Int[np.ndarray, "place 2"]) -> Int[np.ndarray, " place"]:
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
        index = torch.from_numpy(self._nodes(source, self._phases[target].places))
        return tensor.index_select(axis, index.to(tensor.device))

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
    def active(self) -> Iterator[None]:
        with attending(self.layout.config, self.memory), fastest_products(self.layout.module):
            yield
