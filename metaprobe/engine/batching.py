"""Rows into batches, by token budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import xxhash

from metaprobe.engine.job import Job, Row
from metaprobe.engine.sites import ModelLayout

# Distinct prompt tokens in a batch, and the bytes that its keys, values and results may reach.
BUDGETS = {"cpu": (4096, 2**30), "accelerator": (65536, 8 * 2**30)}
_PREFIX_REUSE = 32  # a capture's batch may end where repeating the prefix adds under one token in this many


@dataclass(frozen=True)
class Batch:
    rows: list[int]
    tokens: float  # the work, in tokens through the whole model
    shared: bool


def bytes_a_token(layout: ModelLayout) -> int:
    """Of keys and values, over all layers."""
    total = 0
    for config in layout.config.per_layer_config if layout.config.is_heterogeneous else [layout.config]:
        heads = getattr(config, "num_attention_heads", 1)
        head_width = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or layout.width // heads
        total += head_width * (getattr(config, "num_key_value_heads", None) or heads)
    repeats = 1 if layout.config.is_heterogeneous else len(layout.blocks)
    return int(2 * total * repeats * layout.module.dtype.itemsize)


def plan(
    layout: ModelLayout, job: Job, rows: Sequence[Row], chosen: Sequence[int], shared: bool, most_rows: int | None
) -> list[Batch]:
    """Batches of the rows whose numbers are `chosen`, for one path.

    The plan depends on the request alone, so a resumed or sharded run computes the very same batches.
    """
    config, depth = layout.config, len(layout.blocks)
    token_bytes = bytes_a_token(layout)
    most_tokens, most_bytes = BUDGETS["cpu" if layout.device.type == "cpu" else "accelerator"]
    if not shared:
        most_tokens //= 2  # all in one pass
    keys = [_sort_key(row) if shared else (row.needed,) for row in rows]
    reading = any(row.reads for row in rows)
    through = 1.0 if reading else (max(job.layers) + 1) / depth

    batches: list[Batch] = []
    members: list[int] = []
    tokens = size = work = 0.0
    for r in sorted(chosen, key=keys.__getitem__):
        row = rows[r]
        common = in_common(keys[members[-1]], keys[r]) if members and shared else 0
        # Below its first edit an arm costs nothing new.
        above = 1 - min((e.layer for e in row.edits), default=0) / depth if common else 1.0
        fresh = max(row.needed - common, 0) * above
        results = 4 * (len(row.taps) * len(job.layers) * layout.width + len(row.reads) * config.vocab_size)
        need = (fresh + job.max_new_tokens) * token_bytes + results
        # A capture gains nothing from a batch of several passes but their shared prefix, and holds all their keys.
        enough = shared and not reading and work / through + fresh > max(most_tokens / 4, _PREFIX_REUSE * common)
        if members and (
            tokens + fresh > most_tokens
            or enough
            or size + need > most_bytes
            or len(members) == most_rows
            or (not shared and keys[r] != keys[members[-1]])
        ):
            batches.append(Batch(members, work, shared))
            members, fresh = [], row.needed
            need = (fresh + job.max_new_tokens) * token_bytes + results
            tokens = size = work = 0.0
        # A long shared prefix must not crowd out the rows that share it.
        tokens += fresh if members or not shared else 0
        size += need
        work += fresh * through + job.max_new_tokens / 3  # a guess at the reply's length, for progress bars
        members.append(r)
    return [*batches, Batch(members, work, shared)] if members else batches


def in_common(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def _sort_key(row: Row) -> tuple[int, ...]:
    """The row's tokens, with a stand-in for its edits before the first edited one."""
    ids = row.ids[: row.needed]
    if not row.edits:
        return ids
    first = min(edit.first for edit in row.edits)
    return (*ids[:first], -1 - xxhash.xxh3_64_intdigest(repr([e.key for e in row.edits]).encode()), *ids[first:])


def digest(identity: Any, job: Job, rows: Sequence[Row]) -> str:
    """Names a batch by everything that its result depends on."""
    hashed = xxhash.xxh3_128(repr((identity, job)).encode())
    for row in rows:
        hashed.update(repr((row.ids, [e.key for e in row.edits], row.taps, tuple(row.reads), row.seed)).encode())
    return hashed.hexdigest()
