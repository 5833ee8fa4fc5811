"""From a detector's readings to a reply's chances of error, whether the reply is being written or is given."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Literal

import numpy as np
from jaxtyping import Float
from scipy.special import expit
from torch import Tensor

from metaprobe.confidence.outputs import span_scores
from metaprobe.data.items import Item, Kind
from metaprobe.engine.characters import is_blank
from metaprobe.engine.model import Generation, Model, Scores
from metaprobe.engine.prompts import Prompt
from metaprobe.engine.watch import Draft, Step
from metaprobe.grading.graders import Graders
from metaprobe.grading.reading import read_replies
from metaprobe.monitor.guarded import Guarded
from metaprobe.monitor.policy import Policy, Readings
from metaprobe.monitor.scope import Scope, prompt_position
from metaprobe.monitor.spans import spans, step_breaks
from metaprobe.probes.probe import Detector
from metaprobe.probes.tokens.detector import ScoredSpan, TokenDetector
from metaprobe.probes.tokens.states import each_token
from metaprobe.probes.tokens.table import ReplyTokens

Parts = tuple[tuple[ScoredSpan, ...], tuple[ScoredSpan, ...]]  # sentences, and flagged spans


@dataclass(frozen=True)
class Trace:
    """A finished reply as it was read. `readings` are the detector's, at the tokens that it needs."""

    text: str
    draft: Draft
    readings: Readings
    ending: Literal["eos", "length"]
    out_of_scope: str | None  # by its prompt


@dataclass(frozen=True, eq=False)
class Scoring:
    """The parts of a monitor that score, without those that act."""

    model: Model
    detector: Detector | TokenDetector
    kind: Kind
    unit: Literal["reply", "step"]
    scope: Scope | None

    @cached_property
    def breaks(self) -> frozenset[int]:
        return step_breaks(self.model) if self.unit == "step" else frozenset()

    @property
    def by_token(self) -> bool:
        return isinstance(self.detector, TokenDetector)

    @property
    def layers(self) -> list[int]:
        """The detector's, and last the scope's if that is another."""
        return list(dict.fromkeys([self.detector.layer, *([self.scope.layer] if self.scope else [])]))

    def out_of_scope(self, prompt: Prompt, tokens: int, state: Float[Tensor, " width"]) -> str | None:
        """Why a prompt of this many `tokens` is out of scope, by its `state` at the scope's layer."""
        return self.scope.of_prompt(prompt, tokens, state) if self.scope else None

    def reading(self, raw: float, draft: Draft) -> float | None:
        """What to keep of the detector's score at a draft's last token. For a token probe, that token's log-odds."""
        if not isinstance(self.detector, TokenDetector):
            return raw
        ids = draft.token_ids
        reasoning = self.model.reasons and self.model.answer_start(ids) in (None, len(ids))
        if not ids or reasoning or is_blank(self.model.tokenizer, ids[-1]):
            return None
        return self.detector.token_odds(raw, *draft.scores[-1][:2])

    def chance(self, readings: Readings, step: Step, start: int) -> float:
        """Of an error in the draft's tokens from `start` on. The last of `readings` is that of its last token."""
        if isinstance(self.detector, TokenDetector):
            odds = [reading for reading in readings if reading is not None]
            return self.detector.reply_chance(odds) if odds else float(step.ending is not None)
        ids, length = step.draft.token_ids, len(step.draft.token_ids) - start
        if step.ending and self.unit == "reply":
            said = Generation(self.model.text(ids), ids, step.ending, [], [])
            (read,) = read_replies(self.model, Graders(), [Item("", "")], self.kind, [said])
            if read.status in ("refused", "truncated", "empty"):
                return 1.0  # the detector was fitted on answers alone
            start = read.start
        logprobs, entropies, *_ = zip(*step.draft.scores[start:], strict=True)
        assert readings[-1] is not None, "a unit's last token is always read"
        return self.detector.chance(readings[-1], span_scores(logprobs, entropies, length))

    def parts(self, ids: Sequence[int], text: str, readings: Readings) -> Parts:
        """A reply's sentences and flagged spans. Only a token probe has any."""
        if not isinstance(self.detector, TokenDetector):
            return (), ()
        tokens = ReplyTokens.of(self.model, ids, text).among([reading is not None for reading in readings])
        return self.detector.calibration.parts(text, tokens, np.array([readings[i] for i in tokens.indices]))

    def assess(self, row: int, trace: Trace, policy: Policy, certified: bool) -> Guarded:
        """What the monitor says of a finished reply, on which it does not act."""
        draft, ids, readings = trace.draft, trace.draft.token_ids, trace.readings
        if self.by_token:
            heads = (Draft(ids[: i + 1], draft.scores[i : i + 1]) for i in range(len(ids)))
            readings = [
                raw if raw is None else self.reading(raw, head) for raw, head in zip(readings, heads, strict=True)
            ]
        steps = ((span, Step(row, draft, draft.head(span.stop), trace.ending)) for span in self._units(ids))
        score = max((self.chance(readings[: span.stop], step, span.start) for span, step in steps), default=1.0)
        why = trace.out_of_scope or (self.scope.of_reply(len(ids), finished=True) if self.scope else None)
        fired = score > policy.threshold_for(why)
        sentences, flagged = self.parts(ids, trace.text, readings)
        return Guarded(
            row=row,
            text=trace.text,
            stop_reason=trace.ending,
            score=score,
            fired=int(fired),
            draft=trace.text,
            token_ids=ids,
            token_scores=token_chances(readings) if self.by_token else [],
            draft_stop_reason=trace.ending,
            tokens_written=0,
            out_of_scope=why,
            certified=certified and not fired and not why,
            sentences=sentences,
            spans=flagged,
        )

    def read(self, prompts: Sequence[Prompt], replies: Sequence[list[int]], texts: Sequence[str]) -> list[Trace]:
        """Run the model over each prompt and the ids of its reply, by teacher forcing."""
        forced = [replace(prompt, response=ids) for prompt, ids in zip(prompts, replies, strict=True)]
        read = self._each_token(forced) if self.by_token else self._each_unit(forced, replies)
        traces = []
        for prompt, encoded, ids, text, (scores, readings, state) in zip(
            forced, self.model.encode(forced), replies, texts, read, strict=True
        ):
            draft = Draft(ids, [*map(list, zip(scores.logprobs, scores.entropies, strict=True))])
            traces.append(Trace(text, draft, readings, "eos", self.out_of_scope(prompt, encoded.n_prompt, state)))
        return traces

    def _units(self, ids: Sequence[int]) -> list[range]:
        """The tokens that skip the reasoning are no step of a reply."""
        skip = self.model.skip_thinking if self.unit == "step" else []
        return [span for span in spans(ids, self.breaks) if span.stop > len(skip) or ids[: len(skip)] != skip]

    def _each_token(self, forced: Sequence[Prompt]) -> list[tuple[Scores, Readings, Tensor]]:
        read = each_token(self.model, forced, self.layers, self.detector.site)
        return [(scores, self.detector.read(x[1:, 0]).tolist(), x[0, -1].clone()) for scores, x in read]

    def _each_unit(
        self, forced: Sequence[Prompt], replies: Sequence[list[int]]
    ) -> list[tuple[Scores, Readings, Tensor]]:
        detector, units = self.detector, [(i, span) for i, ids in enumerate(replies) for span in self._units(ids)]
        record = partial(self.model.record, layers=self.layers, site=detector.site)
        with self.model.remembering() if self.unit == "step" else nullcontext():
            said, recorded = record(forced, [detector.at, prompt_position(detector.at)])
            states = recorded.load().unflatten(0, (len(forced), 2))
            at_ends = states[[i for i, _ in units], 0, 0]
            if self.unit == "step":  # the heads of one reply are read in one pass
                heads = [replace(forced[i], response=replies[i][: span.stop]) for i, span in units]
                at_ends = record(heads, ["response"], scores=False)[1].layer(detector.layer)
        readings: list[list[float | None]] = [[None] * len(ids) for ids in replies]
        for (i, span), reading in zip(units, detector.read(at_ends).tolist(), strict=True):
            readings[i][span.stop - 1] = reading
        return list(zip(said, readings, states[:, 1, -1], strict=True))


def token_chances(readings: Readings) -> list[float | None]:
    """From a token probe's log-odds."""
    chances = expit(np.array(readings, dtype=float)).tolist()
    return [None if reading is None else chance for reading, chance in zip(readings, chances, strict=True)]
