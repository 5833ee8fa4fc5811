"""Attention weights, which the fused kernels never hold, from the model's own eager attention."""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from metaprobe.engine.attention import implementation
from metaprobe.engine.prompts import Encoded
from metaprobe.engine.sites import Hooks, ModelLayout, inference
from metaprobe.errors import InputError, first_line

_BATCH = 16


def attention_to(
    layout: ModelLayout, prompts: Sequence[Encoded], at: str, pushes: Float[Tensor, "item width"], layer: int, site: str
) -> Float[Tensor, "item layer head"]:
    """How much each prompt's last token attends to its token `at`, once its push is added to that token.

    Raises InputError if some block gives no weights.
    """
    keys, ends = (torch.tensor([prompt.positions(place)[0] for prompt in prompts]) for place in (at, "last"))
    shared = next((i for i in range(keys.min()) if len({prompt.ids[i] for prompt in prompts}) > 1), int(keys.min()))
    decoder, batches = layout.module.base_model, torch.arange(len(prompts)).split(_BATCH)

    def weights(batch: Tensor, skipped: int = 0, opening: Any = None) -> Tensor:
        """`opening` is the cache of the `skipped` tokens. Padding follows the last token, which cannot see it."""
        rest = [torch.tensor(prompts[i].ids[skipped : prompts[i].n_prompt]) for i in batch.tolist()]
        ids, rows = torch.nn.utils.rnn.pad_sequence(rest, batch_first=True), torch.arange(len(batch))
        added = torch.zeros(*ids.shape, layout.width)
        added[rows, keys[batch] - skipped] = pushes[batch]
        if (past := copy.deepcopy(opening)) is not None:
            past.reorder_cache(torch.zeros_like(rows))
        with _adding(layout, added, layer, site):
            output = decoder(ids.to(layout.device), past_key_values=past, use_cache=skipped > 0, output_attentions=True)
        patterns = [pattern for pattern in getattr(output, "attentions", None) or () if pattern is not None]
        shapes = {pattern.shape[:-1] for pattern in patterns}
        if len(patterns) != len(layout.blocks) or [shape[::2] for shape in shapes] != [ids.shape]:
            raise ValueError("its blocks do not all give them, for as many heads")
        # Keys count from the end, since a sliding window drops the first ones.
        queries, back = ends[batch] - skipped, keys[batch] - skipped - ids.shape[1]
        return torch.stack([pattern.cpu()[rows, :, queries, back].float() for pattern in patterns], dim=1)

    with inference(layout.module), implementation(layout.config, "eager"):
        try:
            alone = weights(batches[0][:1])
        except Exception as error:  # architectures fail in many ways
            raise InputError(f"This model's attention weights cannot be read: {first_line(error)}") from error
        with suppress(Exception):  # some have no cache, or a wrong one, and are read whole
            ids = torch.tensor([prompts[0].ids[:shared]], device=layout.device)
            opening = decoder(ids, use_cache=True).past_key_values
            cached = torch.cat([weights(batch, shared, opening) for batch in batches])
            if torch.allclose(cached[:1], alone, atol=max(1e-3, 8 * torch.finfo(layout.module.dtype).eps)):
                return cached
        return torch.cat([weights(batch) for batch in batches])


@contextmanager
def _adding(layout: ModelLayout, added: Tensor, layer: int, site: str) -> Iterator[None]:
    part = layout.blocks[layer] if site.startswith("resid") else layout.branch(site, layer)
    with Hooks() as hook:
        (hook.before if site == "resid_pre" else hook.after)(part, lambda x: x + added.to(x).view_as(x))
        yield
