"""Activations and token scores from a call of `generate` that the user makes, at no further pass."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from metaprobe.engine.sampling import likeliest, summarise
from metaprobe.engine.sites import Hooks, ModelLayout
from metaprobe.engine.watch import Draft
from metaprobe.errors import InputError

_ENDS = ("eos_token_id", "pad_token_id")  # a row that a stopping rule ended is padded from there
_ONE_AT_A_TIME = (
    "A monitor can follow generate() only while it writes one token at a time from token ids, with its cache on: no "
    "beam search, and no assistant. Score such replies afterwards, with monitor.assess(prompts, replies)."
)


@dataclass(frozen=True)
class Overheard:
    """One row of a call. `states` has the prompt's tokens that were asked for, then each reply token that was fed."""

    prompt_ids: list[int]
    draft: Draft
    stop_id: int | None
    states: Float[Tensor, "token layer width"]


@dataclass(eq=False)
class _Call:
    """What the passes of one call show. All stays on the device until the call ends."""

    closing: int
    fed: list[Tensor] = field(default_factory=list)
    states: dict[int, list[Tensor]] = field(default_factory=dict)  # by layer, `[row, token, width]` for each pass
    scores: list[Tensor] = field(default_factory=list)
    last: tuple[Tensor, Tensor] | None = None  # the newest logits, and their summary

    def feed(self, _: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        ids = kwargs.get("input_ids", args[0] if args else None)
        if ids is None or (self.fed and ids.shape != (len(self.fed[0]), 1)):
            raise InputError(_ONE_AT_A_TIME)
        self.fed.append(ids.clone())
        self.chose(ids[:, -1])

    def keep(self, layer: int, hidden: Tensor) -> Tensor:
        self.states.setdefault(layer, []).append(hidden[:, -self.closing :].detach().to(torch.float32, copy=True))
        return hidden

    def predict(self, _: Any, __: Any, output: Any) -> None:
        logits = output.logits[:, -1].detach().float()
        self.last = logits, summarise(logits, likeliest(logits), logits.new_zeros(1, dtype=torch.long))

    def chose(self, tokens: Tensor) -> None:
        if self.last:
            logits, summary = self.last
            chosen = logits.gather(1, tokens[:, None].to(logits.device))[:, 0]
            self.scores.append(torch.stack([chosen - summary[:, 0], summary[:, 1]], dim=1))


@contextmanager
def overhearing(
    layout: ModelLayout,
    layers: Sequence[int],
    site: str,
    closing: int,
    stop_ids: Sequence[int],
    heard: Callable[[list[Overheard]], None],
) -> Iterator[None]:
    """Within the block, each call of the model's `generate` ends by giving its rows to `heard`.

    `closing` is how many of the prompt's last tokens to keep the activations of.
    """
    module, generate, own = layout.module, layout.module.generate, vars(layout.module).get("generate")

    @wraps(generate)
    def overheard(*args: Any, **kwargs: Any) -> Any:
        configs = [config for config in (kwargs.get("generation_config"), module.generation_config) if config]

        def setting(name: str) -> Any:
            given = [kwargs.get(name), *(getattr(config, name, None) for config in configs)]
            return next((value for value in given if value is not None), None)

        if (setting("num_beams") or 1) > 1 or setting("assistant_model") or setting("prompt_lookup_num_tokens"):
            raise InputError(_ONE_AT_A_TIME)
        call = _Call(closing)
        with Hooks() as hook:
            hook.enter_context(module.register_forward_pre_hook(call.feed, with_kwargs=True))
            hook.enter_context(module.register_forward_hook(call.predict))
            for layer in layers:
                part = layout.blocks[layer] if site.startswith("resid") else layout.branch(site, layer)
                (hook.before if site == "resid_pre" else hook.after)(part, partial(call.keep, layer))
            output = generate(*args, **kwargs)
        sequences = getattr(output, "sequences", output)
        ends = [torch.as_tensor(ids).reshape(-1).tolist() for ids in map(setting, _ENDS) if ids is not None]
        stops = {*stop_ids, *(token for ids in ends for token in ids)}
        heard(_rows(call, layers, sequences, kwargs.get("attention_mask"), stops, setting("pad_token_id")))
        return output

    module.generate = overheard
    try:
        yield
    finally:
        del module.generate
        if own is not None:
            module.generate = own


def _rows(
    call: _Call, layers: Sequence[int], sequences: Tensor, mask: Tensor | None, stops: set[int], pad: int | None
) -> list[Overheard]:
    fed, passes = torch.cat(call.fed, dim=1), len(call.fed)
    # With a cache from an earlier turn, only the prompt's end is fed.
    if sequences.shape[1] <= fed.shape[1] or not torch.equal(sequences[:, -1 - fed.shape[1] : -1].cpu(), fed.cpu()):
        raise InputError(_ONE_AT_A_TIME)
    call.chose(sequences[:, -1])
    states = torch.stack([torch.cat(call.states[layer], dim=1).cpu() for layer in layers], dim=2)
    scores, prompts = torch.stack(call.scores, dim=1).cpu().tolist(), sequences[:, :-passes].cpu()
    if mask is None:
        kept = (prompts != (-1 if pad is None else pad)).cumsum(1) > 0
    else:
        kept = mask.cpu().bool().repeat_interleave(len(prompts) // len(mask), dim=0)
    rows = []
    for row, written in enumerate(sequences[:, -passes:].tolist()):
        n = next((i for i, token in enumerate(written) if token in stops), passes)
        stop_id, seen = written[n] if n < passes else None, states.shape[1] - max(passes - 1 - n, 0)
        draft = Draft(written[:n], scores[row][:n])
        rows.append(Overheard(prompts[row, kept[row]].tolist(), draft, stop_id, states[row, :seen]))
    return rows
