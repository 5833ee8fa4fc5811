"""Attention over a tree of tokens, plugged into transformers' attention interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from metaprobe.engine.ancestry import Ancestry, Group, Kernel

NAME = "metaprobe_tree"
# Where torch's kernel also gives each softmax's normaliser. Elsewhere, all of a query's keys go in one call.
MERGING_DEVICES = {"cpu"}
MOST_SCORES = 2**25  # held at once, where no fused kernel serves
_current: ContextVar["Memory"] = ContextVar("memory")

Pool = Float[Tensor, "slot head d"]
Heads = Float[Tensor, "batch head token d"]


class Memory:
    """The keys and values of every node so far, for each attention call of a pass."""

    def __init__(self) -> None:
        self.ancestry: Ancestry
        self.layer = 0
        self.windows: dict[int, int | None] = {}  # by layer, the sliding window that its attention asked for
        self._stored: dict[int, Pool] = {}
        self.calls = 0
        self.only_pass = False  # no pass came before this one and none will follow, so nothing need be kept
        self._scratch: dict[tuple[Any, ...], Tensor] = {}

    @property
    def token_bytes(self) -> int:
        return sum(pool[0].nbytes for pool in self._stored.values())

    def store(self, new: Float[Tensor, "1 head node d"]) -> Pool:
        """Add the new nodes' keys or values to this call's pool, and return it."""
        nodes, call = new[0].transpose(0, 1), self.calls
        self.calls += 1
        if self.only_pass:
            return nodes.contiguous()
        start, stop = self.ancestry.start, self.ancestry.start + len(nodes)
        pool = self._stored.get(call)
        if pool is None or len(pool) < stop:
            grown = nodes.new_empty(self.ancestry.capacity, *nodes.shape[1:])
            if pool is not None:
                grown[:start] = pool[:start]
            pool = self._stored[call] = grown
        pool[start:stop] = nodes
        return pool

    def fetch(self, pool: Pool, index: slice | Int[Tensor, "..."], role: str) -> Heads:
        """Some nodes of a pool, with a batch for each row of `index`. Every layer fetches into the same memory."""
        if isinstance(index, slice):
            return pool[None, index].transpose(1, 2)
        kind = (role, pool.shape[1:], pool.device, pool.dtype)
        if kind not in self._scratch or len(self._scratch[kind]) < index.numel():
            self._scratch[kind] = pool.new_empty(index.numel() * 5 // 4, *pool.shape[1:])
        fetched = torch.index_select(pool, 0, index.flatten(), out=self._scratch[kind][: index.numel()])
        return fetched.view(-1, index.shape[-1], *pool.shape[1:]).transpose(1, 2)


@dataclass(frozen=True)
class _Call:
    """One layer's attention. Queries and results are `[query, kv, head, d]`, with the heads that share each key."""

    memory: Memory
    keys: Pool
    values: Pool
    kernel: Kernel
    scale: float
    softcap: float | None
    sinks: Float[Tensor, "kv head"] | None

    def attend(self, group: Group, query: Tensor, out: Tensor) -> None:
        n, kv, heads, d = query.shape
        if group.keys is None or group.mask is None:
            own = slice(*(self.memory.ancestry.start + end for end in (group.queries.start, group.queries.stop)))
            # Each key is a batch, and its heads read it through a stride of 0, so that no key is repeated.
            k, v = (t.transpose(0, 1).expand(-1, heads, -1, -1) for t in self._fetch(own))
            result, normaliser = (t.permute(2, 0, 1, 3) for t in self._softmax(query.permute(1, 2, 0, 3), k, v, None))
        else:
            chunks, size = len(group.keys), group.mask.shape[2] // heads
            padded = F.pad(query, (0, 0, 0, 0, 0, 0, 0, chunks * size - n)) if chunks * size > n else query
            # Heads that share a key are folded into its queries, for the same reason.
            folded = padded.transpose(0, 1).reshape(kv, chunks, size * heads, d).transpose(0, 1)
            result, normaliser = (
                t.unflatten(2, (size, heads)).transpose(1, 2).flatten(0, 1)[:n]
                for t in self._softmax(folded, *self._fetch(group.keys), group.mask)
            )
            query = folded.transpose(0, 1).reshape(kv, -1, heads, d)[:, :n].transpose(0, 1)
        if group.trunk is None:
            out.copy_(result)
        else:
            folded = query.transpose(0, 1).reshape(1, kv, n * heads, d)
            early, early_normaliser = (
                t[0].unflatten(1, (n, heads)).transpose(0, 1) for t in self._fused(folded, *self._fetch(group.trunk))
            )
            torch.lerp(result, early, (early_normaliser - normaliser).sigmoid().to(out.dtype), out=out)
            normaliser = normaliser if self.sinks is None else torch.logaddexp(normaliser, early_normaliser)
        if self.sinks is not None:  # a sink is one more score for each head, with no value
            out.mul_((normaliser - self.sinks[..., None]).sigmoid())

    def _fetch(self, index: slice | Tensor) -> tuple[Heads, Heads]:
        return self.memory.fetch(self.keys, index, "keys"), self.memory.fetch(self.values, index, "values")

    def _softmax(self, q: Heads, k: Heads, v: Heads, mask: Tensor | None) -> tuple[Heads, Heads]:
        """Attention under a mask, or else causal; and its log-normaliser, which is empty if nothing needs it."""
        if self.kernel.merges:
            return self._fused(q, k, v, is_causal=mask is None, attn_mask=mask)
        if self.kernel.causal:
            result = F.scaled_dot_product_attention(q, k, v, attn_mask=mask, is_causal=mask is None, scale=self.scale)
            return result, result[..., :0]
        assert mask is not None, "without a causal kernel, every group has a mask"
        step = max(1, MOST_SCORES // (mask[0].numel() * q.shape[1]))
        parts = [self._spelt_out(*(t[i : i + step] for t in (q, k, v, mask))) for i in range(0, len(q), step)]
        return torch.cat([result for result, _ in parts]), torch.cat([normaliser for _, normaliser in parts])

    def _fused(self, q: Heads, k: Heads, v: Heads, **options: Any) -> tuple[Heads, Heads]:
        result, normaliser = torch._scaled_dot_product_flash_attention_for_cpu(q, k, v, scale=self.scale, **options)
        return result, normaliser[..., None]

    def _spelt_out(self, q: Heads, k: Heads, v: Heads, mask: Tensor) -> tuple[Heads, Heads]:
        scores = q @ k.mT * self.scale
        scores = ((scores if self.softcap is None else torch.tanh(scores / self.softcap) * self.softcap) + mask).float()
        normaliser = scores[..., :0] if self.sinks is None else scores.logsumexp(-1, keepdim=True)
        return scores.softmax(-1).to(v.dtype) @ v, normaliser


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
    memory, (_, heads, n, d), kv = _current.get(), query.shape, key.shape[1]
    unknown = [name for name, other in others.items() if isinstance(other, Tensor) and name != "position_ids"]
    if attention_mask is not None or unknown:
        raise NotImplementedError(f"its attention takes {', '.join(unknown) or 'a mask'} of its own")
    if {(len(t), t.shape[2]) for t in (query, key, value)} != {(1, len(memory.ancestry.places))}:
        raise NotImplementedError("its attention takes tokens of its own")
    memory.windows[memory.layer] = sliding_window
    merges = query.device.type in MERGING_DEVICES and softcap is None and value.shape[3] == d
    causal = merges or (softcap is None and s_aux is None)
    kernel = Kernel(sliding_window, heads // kv, query.device, query.dtype, merges, causal)
    sinks = None if s_aux is None else s_aux.view(kv, -1).float()
    call = _Call(memory, memory.store(key), memory.store(value), kernel, scaling or d**-0.5, softcap, sinks)
    queries = query[0].transpose(0, 1).unflatten(1, (kv, -1))
    queries = queries if queries.stride(-1) == 1 else queries.contiguous()  # the fused kernel takes that for granted
    out = value.new_empty(*queries.shape[:3], value.shape[3])
    for group in memory.ancestry.groups(kernel):
        call.attend(group, queries[group.queries], out[group.queries])
    return out.view(1, n, heads, -1), None


@contextmanager
def attending(config: Any, memory: Memory) -> Iterator[None]:
    """Route one forward pass through `memory`; the model's own setting is put back afterwards."""
    from transformers import AttentionInterface

    AttentionInterface.register(NAME, _attend)
    token = _current.set(memory)
    memory.calls = 0
    try:
        with implementation(config, NAME):
            yield
    finally:
        _current.reset(token)


@contextmanager
def implementation(config: Any, name: str) -> Iterator[None]:
    """Use the attention that transformers knows by this name, and then the model's own again."""
    before = config._attn_implementation
    try:
        config._attn_implementation = {"": name}
        yield
    finally:
        config._attn_implementation = {"": before}
