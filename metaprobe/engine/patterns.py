"""Attention weights, which the fused kernels never hold, from the model's own eager attention."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from metaprobe.engine.prompts import Encoded
from metaprobe.engine.sites import Hooks, ModelLayout, inference

_BATCH = 16


def attention_to(
    layout: ModelLayout, prompts: Sequence[Encoded], at: str, pushes: Float[Tensor, "item width"], layer: int, site: str
) -> Float[Tensor, "item layer head"]:
    """How much each prompt's last token attends to its token `at`, once its push is added to that token.

    Raises InputError if some block gives no weights.
    """
    keys, ends = (torch.tensor([prompt.positions(place)[0] for prompt in prompts]) for place in (at, "last"))
    shared = next((i for i in range(keys.min()) if len({prompt.ids[i] for prompt in prompts}) > 1), int(keys.min()))
    decoder, weights = layout.module.base_model, []
    with inference(layout.module), _eager(layout.config):
        opening = torch.tensor([prompts[0].ids[:shared]], device=layout.device)
        remembered = getattr(decoder(opening, use_cache=True), "past_key_values", None) if shared else None
        if remembered is None:
            shared = 0
        for batch in torch.arange(len(prompts)).split(_BATCH):
            # Padding follows the last token, which therefore cannot see it.
            rest = [torch.tensor(prompts[i].ids[shared : prompts[i].n_prompt]) for i in batch.tolist()]
            ids, rows = torch.nn.utils.rnn.pad_sequence(rest, batch_first=True), torch.arange(len(batch))
            added = torch.zeros(*ids.shape, layout.width)
            added[rows, keys[batch] - shared] = pushes[batch]
            if (past := copy.deepcopy(remembered)) is not None:
                past.reorder_cache(torch.zeros_like(rows))
            with _adding(layout, added, layer, site):
                output = decoder(ids.to(layout.device), past_key_values=past, output_attentions=True)
            patterns = [pattern for pattern in getattr(output, "attentions", None) or () if pattern is not None]
            if len(patterns) != len(layout.blocks) or len({pattern.shape[1] for pattern in patterns}) != 1:
                raise layout.refusal("its blocks do not all give attention weights for as many heads")
            # Keys count from the end, since a sliding window drops the first ones.
            queries, back = ends[batch] - shared, keys[batch] - shared - ids.shape[1]
            weights.append(torch.stack([p.cpu()[rows, :, queries, back].float() for p in patterns], dim=1))
    return torch.cat(weights)


@contextmanager
def _adding(layout: ModelLayout, added: Tensor, layer: int, site: str) -> Iterator[None]:
    part = layout.blocks[layer] if site.startswith("resid") else layout.branch(site, layer)
    with Hooks() as hook:
        (hook.before if site == "resid_pre" else hook.after)(part, lambda x: x + added.to(x).view_as(x))
        yield


@contextmanager
def _eager(config: Any) -> Iterator[None]:
    before = config._attn_implementation
    try:
        config._attn_implementation = {"": "eager"}
        yield
    finally:
        config._attn_implementation = {"": before}
