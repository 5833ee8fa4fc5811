"""The output layer, for the tokens that are read and a few at a time: all of a pass's logits could fill the device."""

from collections.abc import Iterator

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from metaprobe.engine.devices import kind, upload
from metaprobe.engine.kernels import fastest_products
from metaprobe.engine.sites import Hooks, ModelLayout

# Logits in a piece. glibc reuses blocks of up to 32 MiB, and maps larger ones afresh, which halves the layer's rate.
PIECE = {"cpu": 2**23 - 2**12, "accelerator": 2**26}
FEWEST_TOKENS = 128  # in a piece. With fewer, the time would go to reading the layer's weights


def piece_tokens(layout: ModelLayout) -> int:
    return max(FEWEST_TOKENS, PIECE[kind(layout.device)] // int(layout.config.vocab_size))


class Unembedding:
    """Of one forward pass over a `grid` of tokens. The pass itself unembeds only the first piece of those `wanted`."""

    def __init__(self, layout: ModelLayout, grid: tuple[int, int], wanted: Int[np.ndarray, " token"]) -> None:
        self._layout, self._grid, self._wanted = layout, grid, wanted
        self._layer = layout.module.get_output_embeddings()
        self._pieces: tuple[Tensor, ...] = ()
        self._raw: tuple[Tensor, int] | None = None

    def attach(self, hook: Hooks) -> None:
        # Not `logits_to_keep`: with it some models drop tokens in their late blocks, and accelerate moves its index
        # to the first device.
        hook.before(self._layer, self._narrow, first=True)
        hook.after(self._layer, self._note)

    def _narrow(self, hidden: Tensor) -> Tensor:
        if hidden.shape[:-1] != self._grid:
            return hidden
        read = hidden.flatten(0, 1)[upload(self._wanted, hidden.device)][None]
        self._pieces = read.tensor_split(max(1, -(-len(self._wanted) // piece_tokens(self._layout))), dim=1)
        return self._pieces[0]

    def _note(self, logits: Tensor) -> Tensor:
        self._raw = None if logits.is_inference() else (logits, logits._version)  # which counts changes in place
        return logits

    def pieces(self, logits: Float[Tensor, "row token vocabulary"]) -> Iterator[Float[Tensor, "token vocabulary"]]:
        """The float32 logits of the wanted tokens, in order, given what the pass returned."""
        # Some models scale or cap what the layer gives, or choose part of it.
        as_it_is = self._raw is not None and self._raw[0] is logits and self._raw[1] == logits._version
        self._raw = None
        logits = logits.flatten(0, 1)
        yield (logits if self._pieces else logits[upload(self._wanted, logits.device)]).float()
        del logits
        for piece in self._pieces[1:]:
            yield self._unembed(piece, as_it_is)[0].float()

    def _unembed(self, piece: Tensor, as_it_is: bool) -> Tensor:
        module = self._layout.module
        with Hooks() as hook, fastest_products(module):
            if as_it_is:
                return torch.as_tensor(self._layer(piece))
            # A pass over one token takes the piece through whatever follows the layer.
            hook.before(self._layer, lambda _: piece, first=True)
            token = torch.full((1, 1), 3, device=self._layout.device)
            return torch.as_tensor(module(input_ids=token, use_cache=False).logits)
