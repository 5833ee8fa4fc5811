"""Which stored keys each new node of a tree may see, as a few dense pieces of attention.

New nodes come in tree order, as runs of one row's consecutive tokens. So a node's descendants are neighbours, and
neighbours share most of their ancestors.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from metaprobe.engine.devices import kind, upload

# A run this long gets a causal call of its own. On an accelerator, a call costs as much as a great deal of work.
CHAIN = {"cpu": 128, "accelerator": 512}
TRUNK = 16  # shared ancestors go in a call of their own in multiples of this many, which kernels take fastest
BOUGH = 2**13  # the fewest pairs of a query and a key by which a group with a longer trunk is worth its own calls
_CHUNKS = (1, 2, 4, 8, 16, 32, 64, 128, 256)
_GATHER_COST = 8  # fetching a key and its value costs about as much as this many queries attending to it
_CHUNK_COST = 256  # of each chunk, in pairs of a query and a key


@dataclass(frozen=True)
class Kernel:
    """What a layer's attention needs, and what its kernel can do."""

    window: int | None
    heads_a_key: int
    device: torch.device
    dtype: torch.dtype
    merges: bool  # it gives each softmax's normaliser, so that attention to two sets of keys can be joined
    causal: bool  # it can skip later tokens without a mask


@dataclass(frozen=True)
class Group:
    """Neighbouring queries. All of them see the `trunk`, which is read once and needs no mask.

    For their other ancestors they go in chunks, each with its `keys` and `mask`. With no mask, they are one run, and
    those ancestors are the earlier queries.
    """

    queries: slice
    trunk: slice | Int[Tensor, " key"] | None
    keys: Int[Tensor, "chunk key"] | None = None
    mask: Float[Tensor, "chunk 1 query_and_head key"] | None = None


class Ancestry:
    """The nodes from `start` on, at `places`, in a tree that will hold `capacity` nodes."""

    def __init__(
        self, paths: Int[np.ndarray, "row position"], places: Int[np.ndarray, "node 2"], start: int, capacity: int
    ) -> None:
        self.places, self.start, self.capacity = places, start, capacity
        rows, positions = places.T
        self._bounds = np.flatnonzero(np.diff(rows, prepend=-1, append=-1))  # where each run begins, and the last ends
        self._firsts, lasts = positions[self._bounds[:-1]], positions[self._bounds[1:] - 1]
        columns = np.arange(lasts.max() + 1)
        self._lines = np.where(columns <= lasts[:, None], paths[rows[self._bounds[:-1]], : len(columns)], -1)
        # How many ancestors each run has in common with the next.
        self._common = ((self._lines[1:] == self._lines[:-1]) & (self._lines[1:] >= 0)).sum(1)
        self._groups: dict[Kernel, list[Group]] = {}

    def groups(self, kernel: Kernel) -> list[Group]:
        if kernel not in self._groups:
            window = kernel.window if kernel.window and kernel.window < self._lines.shape[1] else None
            chains = self._chains(kernel) if kernel.causal and not window else np.zeros(len(self._firsts), dtype=bool)
            shares = kernel.merges and not window
            cuts = {0, len(chains), *np.flatnonzero(chains), *(np.flatnonzero(chains) + 1)}
            cuts |= self._boughs() if shares else set()
            self._groups[kernel] = [
                self._group(a, b, chains[a], shares, window, kernel) for a, b in pairwise(sorted(cuts))
            ]
        return self._groups[kernel]

    def _chains(self, kernel: Kernel) -> Bool[np.ndarray, " run"]:
        long = np.diff(self._bounds) >= CHAIN[kind(kernel.device)]
        if not kernel.merges:
            return np.asarray(long & (self._firsts == 0))
        # A run that holds the trunk of those after it is set apart, so that they have all of it in common.
        leading = np.append(self._common, 0) - self._firsts >= 2 * TRUNK
        return np.asarray(long | leading | (len(long) == 1))

    def _boughs(self) -> set[int]:
        """The bounds of stretches of runs that share far more than all do, as the questions on one passage do."""
        least = min(self._common, default=0)
        deep = np.flatnonzero(np.diff(self._common >= least + 2 * TRUNK, prepend=False, append=False))
        cuts = set()
        for a, b in deep.reshape(-1, 2).tolist():
            if (self._common[a:b].min() - least) * (self._bounds[b + 1] - self._bounds[a]) >= BOUGH:
                cuts |= {a, b + 1}
        return cuts

    def _group(self, a: int, b: int, chain: bool, shares: bool, window: int | None, kernel: Kernel) -> Group:
        """Of the runs from `a` up to `b`."""
        queries = slice(int(self._bounds[a]), int(self._bounds[b]))
        shared = int(self._common[a : b - 1].min(initial=self._firsts[a:b].min()))
        if not chain:
            shared = shared // TRUNK * TRUNK if shares else 0
        trunk: slice | Tensor | None = None
        if shared:
            nodes = self._lines[a, :shared].astype(np.int64)
            adjacent = nodes[-1] - nodes[0] == shared - 1
            trunk = slice(int(nodes[0]), int(nodes[-1]) + 1) if adjacent else upload(nodes, kernel.device)
        if chain:
            return Group(queries, trunk)
        seen = self._seen(a, b, shared, window)
        return Group(queries, trunk, *_chunked(seen, self.places[queries, 1], window, kernel))

    def _seen(self, a: int, b: int, skipped: int, window: int | None) -> Int[np.ndarray, "4 key"]:
        """Each ancestor past the trunk: its node, its position, its first query, and the query after its last."""
        lines, firsts = self._lines[a:b, skipped:].T, self._firsts[a:b]
        if window:
            lines = np.where(np.arange(skipped, skipped + len(lines))[:, None] > firsts - window, lines, -1)
        changes = np.diff(lines, axis=1, prepend=-1, append=-1) != 0
        column, first_run = np.nonzero(changes[:, :-1] & (lines >= 0))
        last_run = np.nonzero(changes[:, 1:] & (lines >= 0))[1]
        bounds, position = self._bounds[a : b + 1] - self._bounds[a], column + skipped
        first = bounds[first_run] + np.maximum(position - firsts[first_run], 0)
        stop = bounds[last_run + 1]
        if window:
            stop = np.minimum(stop, bounds[last_run] + position + window - firsts[last_run])
        return np.stack([lines[column, first_run], position, first, stop])


def _chunked(
    seen: Int[np.ndarray, "4 key"], positions: Int[np.ndarray, " query"], window: int | None, kernel: Kernel
) -> tuple[Tensor, Tensor]:
    """Queries in chunks of the cheapest size, each with a list of keys and an additive mask.

    That is nearly the work of exact ragged attention, in one dense call.
    """
    n, first, last = len(positions), seen[2], seen[3] - 1

    def widths(size: int) -> Int[np.ndarray, " chunk"]:
        bins = -(-n // size) + 1
        entering, leaving = np.bincount(first // size, minlength=bins), np.bincount(last // size + 1, minlength=bins)
        return np.asarray((entering - leaving).cumsum()[:-1])

    def slots(size: int) -> int:
        return -(-int(widths(size).max()) // TRUNK) * TRUNK

    def cost(size: int) -> int:
        return -(-n // size) * (slots(size) * (size + _GATHER_COST) + _CHUNK_COST)

    size = min(sorted({min(size, n) for size in _CHUNKS}), key=cost)
    counts, spans = widths(size), last // size - first // size + 1
    key = np.repeat(np.arange(len(first)), spans)
    chunk = np.arange(len(key)) + np.repeat(first // size - (spans.cumsum() - spans), spans)
    table = np.zeros((4, len(counts), slots(size)), dtype=np.int64)  # no query sees a slot that is left empty
    table[:, np.arange(slots(size)) < counts[:, None]] = seen[:, key[np.argsort(chunk, kind="stable")]]
    # The last chunk is filled with copies of the last query, since a softmax over nothing is NaN.
    numbers = np.minimum(np.arange(len(counts) * size), n - 1).repeat(kernel.heads_a_key).reshape(len(counts), -1, 1)
    query, (nodes, position, begins, ends) = upload(numbers, kernel.device), upload(table, kernel.device)
    hidden = (query < begins[:, None]) | (query >= ends[:, None])
    if window:
        hidden |= position[:, None] <= upload(positions[numbers], kernel.device) - window
    return nodes, torch.zeros_like(hidden, dtype=kernel.dtype).masked_fill_(hidden, -torch.inf)[:, None]
