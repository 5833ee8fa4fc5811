"""Rows into batches. The plan depends on the request and the model alone, so every process makes the same one."""

from collections.abc import Sequence
from dataclasses import dataclass

import xxhash

from metaprobe.engine.branching import in_common
from metaprobe.engine.devices import kind
from metaprobe.engine.job import Job, Row
from metaprobe.engine.route import Route
from metaprobe.engine.sites import ModelLayout

# Distinct prompt tokens in a batch, and rows that decode together. More would raise no rate, and only take memory.
BUDGETS = {"cpu": (4096, 448), "accelerator": (65536, 4096)}
_RESULT_BYTES = 2**30  # of a batch's activations and logits, which the host holds
_PREFIX_REUSE = 32  # a capture's batch may end where repeating the prefix adds under one token in this many


@dataclass(frozen=True)
class Batch:
    rows: list[int]
    tokens: float  # the work of its prompts, in tokens through the whole model
    route: Route


def plan(
    layout: ModelLayout, job: Job, rows: Sequence[Row], chosen: Sequence[int], route: Route, most_rows: int | None
) -> list[Batch]:
    """Batches of the rows whose numbers are `chosen`, for one route."""
    depth, on_cpu, tree = len(layout.blocks), layout.device.type == "cpu", route.path == "shared"
    most_tokens, most_decoding = BUDGETS[kind(layout.device)]
    if not tree:
        most_tokens //= 2  # nearly all in one pass
    if job.max_new_tokens > 1:
        most_rows = min(most_rows or most_decoding, most_decoding)
    # A CPU may not show its container's limit. A step reads all the weights, so past their size little is gained.
    most_states = max(2**30, layout.weight_bytes) if on_cpu else float("inf")
    level = route.path == "plain" or (not tree and job.max_new_tokens > 0)  # a batch's rows must be of one length
    keys = {r: () if route.path == "plain" else _sort_key(rows[r]) for r in chosen}
    reading = any(row.reads for row in rows)
    through = 1.0 if reading else (max(job.layers) + 1) / depth

    def states(row: Row, fresh: float) -> float:
        held = (fresh if tree else row.needed) + job.max_new_tokens
        return (held * route.token_bytes + route.row_bytes) * (1 if tree else 2)  # a cache grows and forks by copies

    batches: list[Batch] = []
    members: list[int] = []
    tokens = held = results = work = 0.0
    for r in sorted(chosen, key=lambda r: (rows[r].needed if level else 0, keys[r])):
        row = rows[r]
        common = _tokens_in_common(keys[members[-1]], keys[r]) if members else 0
        # Below its first edit an arm costs nothing new.
        above = 1 - min((e.layer for e in row.edits), default=0) / depth if tree and common else 1.0
        fresh = (row.needed - common) * above
        logits = len(row.reads) * layout.config.vocab_size if job.keep_logits else 0
        result = 4 * (len(row.taps) * len(job.layers) * layout.width + logits)
        # A capture gains nothing from a batch of several passes but their shared prefix, and holds all their keys.
        enough = tree and not reading and tokens + fresh > max(most_tokens / 4, _PREFIX_REUSE * common)
        if members and (
            tokens + fresh > most_tokens
            or enough
            or held + states(row, fresh) > most_states
            or results + result > _RESULT_BYTES
            or len(members) == most_rows
            or (level and row.needed != rows[members[-1]].needed)
        ):
            batches.append(Batch(members, work, route))
            members, fresh = [], row.needed
            tokens = held = results = work = 0.0
        # A long shared prefix must not crowd out the rows that share it.
        tokens += fresh if members or route.path == "plain" else 0
        held += states(row, fresh)
        results += result
        work += fresh * through * attention_factor(layout, row.needed - fresh / 2)
        members.append(r)
    return [*batches, Batch(members, work, route)] if members else batches


def attention_factor(layout: ModelLayout, position: float) -> float:
    """About how much more a token costs at this position than at the first, for the keys that it attends to."""
    return 1 + position / (3 * layout.width)


def _sort_key(row: Row) -> tuple[int, ...]:
    """The row's tokens, with a negative stand-in for its edits before the first edited one."""
    ids = row.ids[: row.needed]
    if not row.edits:
        return ids
    first = min(edit.first for edit in row.edits)
    return (*ids[:first], -1 - xxhash.xxh32_intdigest(repr([e.key for e in row.edits]).encode()), *ids[first:])


def _tokens_in_common(a: tuple[int, ...], b: tuple[int, ...]) -> int:
    common = in_common(a, b)
    return common - (min(a[:common], default=0) < 0)
