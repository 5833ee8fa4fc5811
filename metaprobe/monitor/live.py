"""Replies while they are written: the passes that move them on, and what each shows so far."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from rapidfuzz.distance import Prefix
from torch import Tensor

from metaprobe.engine.model import Generation
from metaprobe.engine.prompts import Prompt
from metaprobe.engine.replies import final_text
from metaprobe.engine.watch import Order, Step
from metaprobe.grading.graders import Graders
from metaprobe.monitor.guarded import Guarded
from metaprobe.monitor.policy import MESSAGES, REWINDING, Guard
from metaprobe.monitor.scoring import Parts, Scoring, token_chances

_MAY_END_A_SENTENCE = re.compile("[.!?\n。！？।]")


@dataclass(eq=False)
class LiveReply:
    """One row. `certified` says whether the certificate covers it, should it be in scope and pass."""

    row: int
    scoring: Scoring
    guard: Guard
    certified: bool = False
    _parts: Parts = ((), ())
    _parted: str = ""  # the text of which those are the finished parts
    _sent: str = ""

    def reply(self) -> Guarded:
        """As it stands now."""
        guard, model = self.guard, self.scoring.model
        ids, action, reason = guard.draft.token_ids, guard.policy.action, guard.stop_reason
        tail = model.tail(guard.following) if reason == "eos" else ""
        text = draft = model.text(ids) + tail
        message = MESSAGES.get(action, "") if guard.policy.message is None else guard.policy.message
        if reason and guard.fired and action == "abstain":
            text, reason = message, "monitor"
        elif reason and guard.fired and action == "hedge":
            final = final_text(model, Generation(draft, ids, reason, [], [], tail=tail)) or draft
            if not Graders().classify([final])[0].refusal:
                text = draft.removesuffix(final) + message + final.lstrip()
        sentences, spans = self._finished_parts(draft)
        return Guarded(
            row=self.row,
            text=text,
            stop_reason=reason,
            score=guard.score if reason else next((s for s in reversed(guard.token_scores) if s is not None), None),
            fired=guard.fired,
            draft=draft,
            token_ids=ids,
            token_scores=token_chances(guard.readings) if self.scoring.by_token else guard.token_scores[:],
            draft_stop_reason=guard.stop_reason,
            tokens_written=guard.written,
            out_of_scope=guard.out_of_scope,
            certified=self.certified and bool(reason) and not guard.fired and not guard.out_of_scope,
            sentences=sentences,
            spans=spans,
        )

    def with_delta(self, reply: Guarded) -> Guarded:
        """The `reply`, with the text that has become final since the last call."""
        settled, ids = reply.text, reply.token_ids
        if not reply.stop_reason:
            whole = self.guard.settled == len(ids)
            # The last character may still lack a byte.
            settled = (reply.draft if whole else self.scoring.model.text(ids[: self.guard.settled])).rstrip("\ufffd")
        delta = settled[Prefix.similarity(self._sent, settled) :]
        self._sent += delta
        return replace(reply, delta=delta)

    def _finished_parts(self, draft: str) -> Parts:
        """A sentence is known to have ended once the next begins, so most tokens call for no new look."""
        guard = self.guard
        if guard.stop_reason or not self.scoring.by_token:
            return self.scoring.parts(guard.draft.token_ids, draft, guard.readings)
        since = draft[len(self._parted.rstrip().rstrip("\"'”’)]*")) - 1 :] if self._parted else draft
        if not draft.startswith(self._parted) or _MAY_END_A_SENTENCE.search(since):
            sentences, spans = self.scoring.parts(guard.draft.token_ids, draft, guard.readings)
            self._parts = sentences[:-1], tuple(span for span in spans if span.start < sentences[-1].start)
        self._parted = draft
        return self._parts


def passes(
    replies: Sequence[LiveReply], prompts: Sequence[Prompt], cap: int, seed: int, top_p: float = 1.0
) -> Iterator[list[int]]:
    """The rows that each pass moved. Their monitors may differ in their weights, layer and threshold."""
    first, detectors = replies[0].scoring, {reply.scoring.detector for reply in replies}
    model, layers = first.model, sorted({layer for reply in replies for layer in reply.scoring.layers})
    lengths = [prompt.n_prompt for prompt in model.encode(prompts)]
    moved: list[int] = []

    def decide(steps: Sequence[Step], activations: Tensor) -> dict[int, Order]:
        moved[:] = [step.row for step in steps]
        read = {d: d.read(activations[:, layers.index(d.layer)]).tolist() for d in detectors}
        orders = {}
        for i, step in enumerate(steps):
            scoring, guard = replies[step.row].scoring, replies[step.row].guard
            if not guard.written:  # the activations are still the prompt's
                state = activations[i, layers.index(scoring.layers[-1])]
                guard.unlike_prompt = scoring.out_of_scope(prompts[step.row], lengths[step.row], state)
            if scoring.by_token and len(step.continued.token_ids) > cap:
                step = Step(step.row, step.continued, step.continued.head(-1), "length")
            if order := guard.step(step, scoring.reading(read[scoring.detector][i], step.draft)):
                orders[step.row] = order
        return orders

    for _ in model.watch(
        prompts,
        decide,
        layers=layers,
        at=first.detector.at,
        site=first.detector.site,
        max_new_tokens=cap + first.by_token,  # a token has no activation until the next is chosen
        stop_ids=model.reply_end_ids,
        rewinds=replies[0].guard.policy.action in REWINDING,
        seed=seed,
        temperature=replies[0].guard.temperature,
        top_p=top_p,
    ):
        yield moved[:]
