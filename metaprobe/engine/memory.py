"""Whether a batch fits in the memory that is free now."""

from collections import Counter

import torch

from metaprobe.engine.attention import MOST_SCORES
from metaprobe.engine.devices import free_bytes, kind
from metaprobe.engine.forward import Runner
from metaprobe.engine.logits import piece_tokens
from metaprobe.engine.route import Route
from metaprobe.engine.sampling import BLOCK
from metaprobe.engine.sites import ModelLayout

# Of what is free. The rest is for fragments on an accelerator, and for other programs on a CPU.
_USABLE = {"cpu": 0.5, "accelerator": 0.85}


def state_bytes(runner: Runner, route: Route) -> float:
    """The most that the batch's keys, values and recurrent states take."""
    tokens, rows = runner.held()
    return tokens * route.token_bytes + rows * route.row_bytes


def working_bytes(runner: Runner, route: Route) -> float:
    """Roughly, the most that one pass takes beside those: a block's activations, attention, taps and logits."""
    layout, job, rows = runner.layout, runner.job, runner.rows
    size, tokens = layout.module.dtype.itemsize, runner.pass_tokens()
    block = tokens * (3 * layout.widest * size + 8 * layout.width * 4)
    # A layer's keys and values are fetched or repeated, and masked.
    attention = 4 * state_bytes(runner, route) / len(layout.blocks) + min(tokens * runner.longest * 16, 8 * MOST_SCORES)
    tapped = sum(len(tap) for row in rows for tap in row.taps)
    taps = 2 * min(tapped, max(tokens, len(rows))) * len(job.layers) * layout.width * size
    logits = min(sum(len(row.reads) for row in rows), piece_tokens(layout)) * layout.config.vocab_size
    reading = logits * (2 * size + 4) + 32 * min(logits, BLOCK[kind(layout.device)])
    return float(taps + max(block + attention, reading))


def usable_bytes(layout: ModelLayout, working: float = 0) -> float:
    """The states that fit beside so many `working` bytes, where each device holds those of its own blocks."""
    own = (next(block.parameters(), torch.empty(0, device="meta")).device for block in layout.blocks)
    blocks = Counter(layout.device if device.type == "meta" else device for device in own)
    return min(
        (_USABLE[kind(device)] * free_bytes(device) - working) * len(layout.blocks) / n for device, n in blocks.items()
    )


def fits(runner: Runner, route: Route) -> bool:
    return state_bytes(runner, route) <= usable_bytes(runner.layout, working_bytes(runner, route))


def is_exhaustion(error: Exception) -> bool:
    """The CPU and MPS allocators have no exception class for this."""
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory", "not enough memory"))
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError)
