"""From logits to tokens and their scores, with no wait for the device."""

from collections.abc import Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metaprobe.engine.devices import kind, upload
from metaprobe.errors import InputError

# Logits that are worked on at once. On a CPU, few enough to stay in the processor's cache.
BLOCK = {"cpu": 2**18, "accelerator": 2**24}

Logits = Float[Tensor, "row vocabulary"]


def check_sampling(max_new_tokens: int, temperature: float, top_p: float) -> None:
    if max_new_tokens < 1 or not temperature >= 0 or not 0 < top_p <= 1:
        raise InputError("Generation needs max_new_tokens ≥ 1, temperature ≥ 0 and 0 < top_p ≤ 1.")


def block_rows(logits: Logits) -> int:
    return max(1, BLOCK[kind(logits.device)] // logits.shape[1])


def likeliest(logits: Logits) -> Int[Tensor, " row"]:
    # NumPy's search is vectorised, and torch's is not.
    return torch.from_numpy(logits.numpy().argmax(-1)) if logits.is_cpu else logits.argmax(-1)


def summarise(logits: Logits, top: Int[Tensor, " row"], stop_ids: Int[Tensor, " id"]) -> Float[Tensor, "row 3"]:
    """The log-normaliser, the entropy and the log-odds of stopping. `top` is each row's likeliest token."""
    largest, sums = logits.gather(1, top[:, None]), []
    for part, most in zip(logits.split(block_rows(logits)), largest.split(block_rows(logits)), strict=True):
        shifted = (part - most).clamp_(min=-1e4)
        mass = shifted.exp()
        weighted = shifted.mul_(mass).sum(-1)
        # Summing the rest apart stays exact where 1 - P(stop) would round to zero.
        sums.append(torch.stack([weighted, mass.index_fill_(1, stop_ids, 0).sum(-1)]))
    weighted, going_on = torch.cat(sums, dim=1)
    log_stopping = (logits[:, stop_ids] - largest).logsumexp(-1)
    total = (going_on + log_stopping.exp()).clamp(min=1)  # below that by rounding, the entropy would be negative
    log_total = total.log()
    odds = (log_stopping - log_total).clamp(min=-1e4) - (going_on / total).clamp(min=1e-37).log()
    return torch.stack([largest[:, 0] + log_total, log_total - weighted / total, odds], dim=1)


def sample(
    logits: Logits, temperatures: Sequence[float], top_p: float, generators: Sequence[torch.Generator]
) -> Int[Tensor, " row"]:
    """A token for each row, drawn with its own temperature and generator."""
    p = (logits / upload(np.array(temperatures, dtype=np.float32)[:, None], logits.device)).softmax(-1)
    if top_p < 1:
        ranked, order = p.sort(descending=True)
        p.scatter_(1, order, ranked.masked_fill(ranked.cumsum(1) - ranked >= top_p, 0))
    # Racing exponential clocks samples exactly, and arms with one seed differ only where their odds do.
    clocks = torch.empty_like(p)
    for row, generator in zip(clocks, generators, strict=True):
        row.exponential_(generator=generator)
    clocks.masked_fill_(clocks == 0, 1)  # MPS can draw -0.0, and 0 / 0 would win for an excluded token
    return likeliest(p.div_(clocks))
