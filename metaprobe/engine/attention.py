"""Attention over a tree of tokens, plugged into transformers' attention interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from einops import rearrange, repeat
from jaxtyping import Float, Int
from torch import Tensor

NAME = "metaprobe_tree"
_CHUNKS = (4, 8, 16, 32, 64, 128, 256)
_GATHER_COST = 16  # fetching a key and its value costs about as much as this many queries attending to it
_current: ContextVar["Memory"] = ContextVar("memory")


class Ancestry:
    """Which stored keys each new node of a phase may see.

    Neighbours in tree order share most ancestors. So queries go in chunks, each with one list of keys and a mask:
    nearly the work of exact ragged attention, in one dense call.
    """

    def __init__(self, paths: Int[np.ndarray, "row position"], places: Int[np.ndarray, "node 2"], start: int) -> None:
        self.paths, self.places, self.start = paths, places, start
        self._plans: dict[tuple[Any, ...], tuple[Tensor, Tensor]] = {}

    def plan(self, window: int | None, groups: int, like: Tensor) -> tuple[Tensor, Tensor]:
        """Key numbers `[chunk, key]` and an additive mask `[chunk, 1, group × query, key]`."""
        key = (window, groups, like.device, like.dtype)
        if key not in self._plans:
            keys, visible = self._chunk(window)
            mask = torch.zeros(visible.shape, dtype=like.dtype).masked_fill(~torch.from_numpy(visible), -torch.inf)
            mask = repeat(mask.to(like.device), "chunk q k -> chunk 1 (g q) k", g=groups).contiguous()
            self._plans[key] = torch.from_numpy(keys).to(like.device), mask
        return self._plans[key]

    def _chunk(self, window: int | None) -> tuple[np.ndarray, np.ndarray]:
        rows, positions = self.places.T
        n, columns = len(rows), np.arange(positions.max() + 1)
        sees = columns <= positions[:, None]
        if window is not None:
            sees &= columns > positions[:, None] - window
        nodes = np.where(sees, self.paths[rows, : len(columns)], -1)
        fresh = sees.copy()
        fresh[1:] &= nodes[1:] != nodes[:-1]
        n_seen, n_fresh = sees.sum(1), fresh.sum(1)

        def widest(size: int) -> int:
            starts = np.arange(0, n, size)
            return int((np.add.reduceat(n_fresh, starts) - n_fresh[starts] + n_seen[starts]).max())

        size = min((min(c, n) for c in _CHUNKS), key=lambda c: -(-n // c) * widest(c) * (c + _GATHER_COST))
        chunks = -(-n // size)
        fresh[::size] = sees[::size]
        fresh = np.pad(fresh, ((0, chunks * size - n), (0, 0))).reshape(chunks, size, -1)
        slots = fresh.reshape(chunks, -1).cumsum(1, dtype=np.int32).reshape(fresh.shape) - 1
        slots = np.maximum.accumulate(np.where(fresh, slots, -1), axis=1).reshape(chunks * size, -1)[:n]
        query, column = np.nonzero(sees)
        keys = np.zeros((chunks, widest(size)), dtype=np.int64)
        keys[query // size, slots[query, column]] = nodes[query, column]
        visible = np.zeros((chunks * size, keys.shape[1]), dtype=bool)
        visible[query, slots[query, column]] = True
        visible[n:, 0] = True  # filler queries must see something, or their softmax is NaN
        return keys, visible.reshape(chunks, size, -1)


class Memory:
    """The keys and values of every node so far, for each attention call of a pass."""

    def __init__(self) -> None:
        self.ancestry: Ancestry
        self.layer = 0
        self.windows: dict[int, int | None] = {}  # by layer, the sliding window that its attention asked for
        self._stored: dict[int, Tensor] = {}
        self.calls = 0
        self.only_pass = False  # no pass came before this one and none will follow, so nothing need be kept
        self._scratch: dict[tuple[Any, ...], Tensor] = {}

    def gather(self, new: Tensor, index: Int[Tensor, "chunk key"], role: str) -> Float[Tensor, "chunk head key d"]:
        """Store the new nodes, and fetch each chunk's. Every layer fetches into the same, already mapped, memory."""
        pool = rearrange(new, "1 head node d -> node head d").contiguous() if self.only_pass else self._extend(new)
        kind = (role, pool.shape[1:], pool.device, pool.dtype)
        if kind not in self._scratch or len(self._scratch[kind]) < index.numel():
            self._scratch[kind] = pool.new_empty(index.numel() * 3 // 2, *pool.shape[1:])
        fetched = torch.index_select(pool, 0, index.flatten(), out=self._scratch[kind][: index.numel()])
        return rearrange(fetched, "(chunk key) head d -> chunk head key d", chunk=len(index))

    def _extend(self, new: Float[Tensor, "1 head node d"]) -> Float[Tensor, "slot head d"]:
        start, stop = self.ancestry.start, self.ancestry.start + new.shape[2]
        pool = self._stored.get(self.calls)
        if pool is None or len(pool) < stop:
            grown = new.new_empty(2 * stop, new.shape[1], new.shape[3])
            if pool is not None:
                grown[:start] = pool[:start]
            pool = self._stored[self.calls] = grown
        pool[start:stop] = rearrange(new, "1 head node d -> node head d")
        self.calls += 1
        return pool


def _attend(
    module: Any,
    query: Float[Tensor, "1 head node d"],
    key: Float[Tensor, "1 kv node d"],
    value: Float[Tensor, "1 kv node dv"],
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Float[Tensor, " head"] | None = None,
    **others: Any,
) -> tuple[Float[Tensor, "1 node head dv"], None]:
    memory, n = _current.get(), query.shape[2]
    unknown = [name for name, other in others.items() if isinstance(other, Tensor) and name != "position_ids"]
    if attention_mask is not None or unknown:
        raise NotImplementedError(f"its attention takes {', '.join(unknown) or 'a mask'} of its own")
    if {(len(t), t.shape[2]) for t in (query, key, value)} != {(1, len(memory.ancestry.places))}:
        raise NotImplementedError("its attention takes tokens of its own")
    memory.windows[memory.layer] = sliding_window
    groups = query.shape[1] // key.shape[1]
    index, mask = memory.ancestry.plan(sliding_window, groups, query)
    chunks, size = len(index), mask.shape[2] // groups
    k, v = memory.gather(key, index, "keys"), memory.gather(value, index, "values")
    # Heads that share keys are folded into the queries, so that no key is repeated.
    q = rearrange(F.pad(query, (0, 0, 0, chunks * size - n)), "1 (kv g) (c q) d -> c kv (g q) d", g=groups, c=chunks)
    if softcap is None and s_aux is None:
        out = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, scale=scaling)
    else:
        scores = q @ k.mT * (scaling or q.shape[-1] ** -0.5)
        scores = (scores if softcap is None else torch.tanh(scores / softcap) * softcap) + mask
        if s_aux is not None:  # a sink is one more score for each head, with no value
            sinks = repeat(s_aux.to(scores.dtype), "(kv g) -> c kv (g q) 1", g=groups, c=chunks, q=size)
            scores = torch.cat([scores, sinks], dim=-1)
        out = scores.softmax(-1, dtype=torch.float32)[..., : k.shape[2]].to(v.dtype) @ v
    return rearrange(out, "c kv (g q) d -> 1 (c q) (kv g) d", g=groups)[:, :n].contiguous(), None


@contextmanager
def attending(config: Any, memory: Memory) -> Iterator[None]:
    """Route one forward pass through `memory`; the model's own setting is put back afterwards."""
    from transformers import AttentionInterface

    AttentionInterface.register(NAME, _attend)
    before, token = config._attn_implementation, _current.set(memory)
    memory.calls = 0
    try:
        config._attn_implementation = {"": NAME}
        yield
    finally:
        config._attn_implementation = {"": before}
        _current.reset(token)
