"""Decoding under a callback that answers, for each row and token: continue, edit, stop or rewind."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from jaxtyping import Float
from torch import Tensor

from metaprobe.engine.branching import in_common
from metaprobe.engine.decode import Decoder
from metaprobe.engine.edits import Edit, bind
from metaprobe.engine.forward import Runner
from metaprobe.engine.prompts import Encoded
from metaprobe.engine.sites import inference


@dataclass(frozen=True)
class Draft:
    """A reply so far. Each token has its log-probability, the entropy and the log-odds of stopping."""

    token_ids: list[int]
    scores: list[list[float]]

    def head(self, tokens: int) -> "Draft":
        return Draft(self.token_ids[:tokens], self.scores[:tokens])


@dataclass(frozen=True)
class Step:
    row: int
    continued: Draft  # with the token that comes next, unless the callback says otherwise
    draft: Draft  # without it; but a reply that the cap ends keeps its last token
    ending: Literal["eos", "length"] | None

    @property
    def following(self) -> int:
        return self.continued.token_ids[-1]


@dataclass(frozen=True)
class Order:
    """Stop, or go on from `draft`: a head of the reply, or one that was set aside earlier.

    `edits` join the row's for good. One at "generated" acts from here on, and one in the prompt has it read again.
    """

    stop: bool = False
    draft: Draft | None = None
    edits: Sequence[Edit] = ()
    temperature: float | None = None


Decide = Callable[[Sequence[Step], Float[Tensor, "row layer width"]], Mapping[int, Order]]


def watch_batch(
    runner: Runner, numbers: Sequence[int], prompts: Sequence[Encoded], cap: int, decide: Decide
) -> Iterator[None]:
    """Yields after each pass. `numbers` are the rows' names for `decide`, which gets each row's one tap."""
    decoder, module = Decoder(runner), runner.layout.module
    with inference(module):  # never held across a yield, where it would turn off the caller's gradients
        decoder.prefill()
    live = list(range(len(numbers)))
    while live:
        steps = [_step(decoder, r, numbers[r], cap) for r in live]
        orders, feeds = decide(steps, decoder.taps[live]), {}
        for r, step in zip(live, steps, strict=True):
            order = orders.get(step.row, Order())
            if order.temperature is not None:
                decoder.temperatures[r] = order.temperature
            if order.draft is not None:
                feeds[r] = _resume(decoder, r, prompts[r], order.draft, order.edits)
            elif not order.stop and not step.ending:
                feeds[r] = [step.following]
        yield
        if live := list(feeds):
            with inference(module):
                decoder.feed(feeds, decoding=True)


def _step(decoder: Decoder, r: int, number: int, cap: int) -> Step:
    continued = Draft(decoder.tokens[r][:], decoder.scores[r][:])
    if continued.token_ids[-1] in decoder.stop_ids:
        return Step(number, continued, continued.head(-1), "eos")
    if len(continued.token_ids) >= cap:
        return Step(number, continued, continued, "length")
    return Step(number, continued, continued.head(-1), None)


def _resume(decoder: Decoder, r: int, prompt: Encoded, draft: Draft, edits: Sequence[Edit]) -> list[int]:
    """Take the row back to where it parts from `draft`, and return the tokens to feed from there."""
    runner, row = decoder.runner, decoder.runner.rows[r]
    ids = [*row.ids, *draft.token_ids]
    (bound,) = bind(edits, [prompt], runner.layout)
    added = tuple(b if b.onward is None else replace(b, onward=len(ids) - 1) for b in bound)
    runner.add_edits(r, added)
    agreed = len(row.ids) + in_common(decoder.tokens[r][:-1], draft.token_ids)
    start = min(agreed, len(ids) - 1, *(b.first for b in added))
    runner.rewind(r, start)
    decoder.tokens[r], decoder.scores[r] = draft.token_ids[:], draft.scores[:]
    return ids[start:]
