"""The benchmark's other contenders, each used as well as its documentation allows.

All get token ids, so that tokenising is not on their clock, in length-sorted batches. None computes a logit that is
not read. `steer` returns `[arm][prompt][token]`, and `capture` the last token's `[prompt, layer, width]`.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor

from metaprobe.engine.packed import frozen_weights

Ids = Sequence[Sequence[int]]
Replies = list[list[list[int]]]
AT, NEW_TOKENS = -7, 6
# No reply stops early, so every arm is the same work and a few arms scale exactly to all.
GREEDY = {"max_new_tokens": NEW_TOKENS, "do_sample": False, "pad_token_id": 0}


def padded(ids: Ids, left: bool, device: torch.device) -> tuple[Tensor, Tensor]:
    side = "left" if left else "right"
    rows = [torch.tensor(row, dtype=torch.long) for row in ids]
    tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side).to(device)
    return tokens.clamp(min=0), (tokens >= 0).long()


def in_batches(ids: Ids, size: int, run: Callable[[Ids], Any]) -> list[Any]:
    """`run` on batches of similar length; its rows come back in the order of `ids`."""
    order, found = sorted(range(len(ids)), key=lambda i: len(ids[i])), {}
    for start in range(0, len(ids), size):
        rows = order[start : start + size]
        found.update(zip(rows, run([ids[i] for i in rows]), strict=True))
    return [found[i] for i in range(len(ids))]


def adding(vector: Tensor) -> Callable[[Tensor], Tensor]:
    def add(hidden: Tensor) -> Tensor:
        if hidden.shape[1] > 1:  # the prompt's pass
            hidden[:, AT] += vector
        return hidden

    return add


@contextmanager
def after(block: torch.nn.Module, function: Callable[[Tensor], Any]) -> Iterator[None]:
    with block.register_forward_hook(lambda _, __, hidden: function(hidden)):
        yield


class Transformers:
    """Forward hooks around `generate`, and around the model less its unembedding."""

    name = "transformers"

    def __init__(self, module: Any, tokenizer: Any) -> None:
        # The wrappers alter what they are given, but not its weights.
        self.module, self.device = copy.deepcopy(module, frozen_weights(module)), module.device
        self.module.generation_config.eos_token_id = None
        self.n_layers = module.config.num_hidden_layers

    @torch.no_grad()
    def steer(self, ids: Ids, vectors: Tensor, layer: int, batch: int) -> Replies:
        def arm(vector: Tensor) -> list[list[int]]:
            def run(rows: Ids) -> Any:
                return self.generate(*padded(rows, True, self.device), vector, layer)[:, -NEW_TOKENS:].tolist()

            return in_batches(ids, batch, run)

        return [arm(vector) for vector in vectors.to(self.device)]

    @torch.no_grad()
    def capture(self, ids: Ids, batch: int) -> Tensor:
        def run(rows: Ids) -> Tensor:
            # Padding on the right needs no mask, which lets attention use its causal kernel.
            tokens, mask = padded(rows, False, self.device)
            return torch.stack(self.read(tokens, (torch.arange(len(rows)), mask.sum(1) - 1)), 1).cpu()

        return torch.stack(in_batches(ids, batch, run))

    def generate(self, tokens: Tensor, mask: Tensor, vector: Tensor, layer: int) -> Any:
        with after(self.module.model.layers[layer], adding(vector)):
            return self.module.generate(tokens, attention_mask=mask, **GREEDY)

    def read(self, tokens: Tensor, last: tuple[Tensor, Tensor]) -> list[Tensor]:
        found: list[Tensor] = []
        with ExitStack() as stack:
            for block in self.module.model.layers:
                stack.enter_context(after(block, lambda hidden: found.append(hidden[last])))
            self.module.model(tokens, use_cache=False)
        return found


class Lens(Transformers):
    name = "TransformerLens"

    def __init__(self, module: Any, tokenizer: Any) -> None:
        from transformer_lens.model_bridge import TransformerBridge

        super().__init__(module, tokenizer)
        self.bridge = TransformerBridge.boot_transformers(
            module.name_or_path, hf_model=self.module, tokenizer=copy.deepcopy(tokenizer), device=self.device
        )

    def generate(self, tokens: Tensor, mask: Tensor, vector: Tensor, layer: int) -> Any:
        # The bridge's own `generate` would unembed every token of the prompt.
        add = adding(vector)
        with self.bridge.hooks(fwd_hooks=[(f"blocks.{layer}.hook_resid_post", lambda hidden, hook: add(hidden))]):
            return self.bridge.hf_generate(tokens, attention_mask=mask, stop_at_eos=False, **GREEDY)

    def read(self, tokens: Tensor, last: tuple[Tensor, Tensor]) -> list[Tensor]:
        found: list[Tensor] = []
        names = [f"blocks.{layer}.hook_resid_post" for layer in range(self.n_layers)]
        keep = [(name, lambda hidden, hook: found.append(hidden[last])) for name in names]
        self.bridge.run_with_hooks(tokens, fwd_hooks=keep, stop_at_layer=self.n_layers, use_cache=False)
        return found


class Nnsight(Transformers):
    name = "nnsight"

    def __init__(self, module: Any, tokenizer: Any) -> None:
        from nnsight import TransformersModel

        super().__init__(module, tokenizer)
        self.traced = TransformersModel(self.module, tokenizer=copy.deepcopy(tokenizer), task="text-generation")

    def generate(self, tokens: Tensor, mask: Tensor, vector: Tensor, layer: int) -> Any:
        import nnsight

        with self.traced.generate({"input_ids": tokens, "attention_mask": mask}, **GREEDY) as tracer:
            self.traced.model.layers[layer].output[:, AT] += vector
            said = nnsight.save(tracer.result)
        return said

    def read(self, tokens: Tensor, last: tuple[Tensor, Tensor]) -> list[Tensor]:
        import nnsight

        with self.traced.trace({"input_ids": tokens}, use_cache=False) as tracer:
            found = nnsight.save([])
            for block in self.traced.model.layers:
                found.append(block.output[last])
            tracer.stop()
        return found


class ByHand:
    """What a careful person writes: everything before the edited token goes through the model once.

    The tokens that all prompts share are run as one row, and the rest up to the edit as one batch. Each arm then
    starts from those keys and values, with a bare greedy loop.
    """

    name = "hand-written loop"

    def __init__(self, module: Any) -> None:
        self.module = module

    @torch.no_grad()
    def prepare(self, ids: Ids) -> None:
        device, model = self.module.device, self.module.model
        columns = zip(*(row[: AT - 1] for row in ids), strict=False)
        shared = [column[0] for column in takewhile(lambda column: len(set(column)) == 1, columns)]
        self.cache = model(torch.tensor([shared], device=device), use_cache=True).past_key_values
        self.cache.batch_repeat_interleave(len(ids))
        own, mask = padded([row[len(shared) : AT] for row in ids], True, device)
        self.mask = torch.cat([mask.new_ones(len(ids), len(shared)), mask], 1)
        positions = self.mask.cumsum(1)[:, len(shared) :] - 1
        model(own, attention_mask=self.mask, position_ids=positions, past_key_values=self.cache)
        self.tails = torch.tensor([row[AT:] for row in ids], device=device)

    @torch.no_grad()
    def steer(self, vectors: Tensor, layer: int) -> Replies:
        replies = []
        for vector in vectors.to(self.module.device):
            tokens, mask, said = self.tails, self.mask, []
            with after(self.module.model.layers[layer], adding(vector)):
                for _ in range(NEW_TOKENS):
                    mask = torch.cat([mask, torch.ones_like(tokens)], 1)
                    positions = mask.cumsum(1)[:, -tokens.shape[1] :] - 1
                    past = {"attention_mask": mask, "position_ids": positions, "past_key_values": self.cache}
                    tokens = self.module(tokens, logits_to_keep=1, **past).logits.argmax(-1)
                    said.append(tokens)
            self.cache.crop(self.mask.shape[1] - mask.shape[1])
            replies.append(torch.cat(said, 1).tolist())
        return replies
