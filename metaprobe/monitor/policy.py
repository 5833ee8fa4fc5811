"""What a monitor does about one reply, token by token. Nothing here knows a label or a reference answer."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from math import isfinite

from metaprobe.engine.edits import Edit
from metaprobe.engine.model import StopReason
from metaprobe.engine.watch import Draft, Order, Step
from metaprobe.errors import InputError
from metaprobe.monitor.scope import Scope

ACTIONS = ("abstain", "hedge", "resample", "redo", "steer", "stop", "delegate", "flag")
REWINDING = ("resample", "redo", "steer")
MESSAGES = {"abstain": "I don't know.", "hedge": "I may be wrong, but: "}

Readings = Sequence[float | None]  # the detector's, one for each token of a draft


@dataclass(frozen=True)
class Policy:
    """The monitor fires where the chance of error is above `threshold`; at 1 it never does."""

    threshold: float
    action: str = "abstain"
    tries: int = 2  # further draws, for resample and redo
    temperature: float = 0.7  # of those draws
    dose: float = 0.5  # for steer; a positive one points toward error, which in a model that uses it means caution
    message: str | None = None  # what abstain says, or what hedge puts first
    out_of_scope: str = "act"  # or "pass", with which it never fires on input unlike its fitting data

    def __post_init__(self) -> None:
        if self.action not in ACTIONS:
            raise InputError(f"Unknown action {self.action!r}. Use one of: {', '.join(ACTIONS)}.")
        if not 0 <= self.threshold <= 1:
            raise InputError(f"The threshold is a chance of error, from 0 to 1, not {self.threshold}.")
        if self.tries < 1 or not self.temperature > 0 or not isfinite(self.dose):
            raise InputError("A monitor needs tries ≥ 1, a temperature above 0 and a finite dose.")
        if self.out_of_scope not in ("act", "pass"):
            raise InputError(f"out_of_scope is 'act' or 'pass', not {self.out_of_scope!r}.")

    def threshold_for(self, out_of_scope: str | None) -> float:
        """For an input that is out of scope for this reason, or with None is not."""
        return 1.0 if out_of_scope and self.out_of_scope == "pass" else self.threshold


@dataclass(frozen=True)
class _Attempt:
    score: float
    step: Step
    token_scores: list[float | None]
    readings: list[float | None]
    units: dict[int, float]


@dataclass(eq=False)
class Guard:
    """One row's state. A unit is a run of tokens between `breaks`: a step, or with no breaks the whole reply."""

    policy: Policy
    chance: Callable[[Readings, Step, int], float]  # from the probe's readings, the step and where its unit starts
    breaks: Collection[int]
    edits: Sequence[Edit] = ()
    trigger: Callable[[int], bool] | None = None  # by a unit's number, in place of its first score: a random control
    scope: Scope | None = None
    temperature: float = 0.0  # of the reply itself

    unlike_prompt: str | None = None  # why the prompt is out of scope
    draft: Draft = field(default_factory=lambda: Draft([], []))
    token_scores: list[float | None] = field(default_factory=list)
    readings: list[float | None] = field(default_factory=list)
    units: dict[int, float] = field(default_factory=dict)  # the score of each finished one, by its first token
    stop_reason: StopReason | None = None
    following: int = 0  # the token after a finished draft, which on "eos" is its stop token
    fired: int = 0
    written: int = 0  # tokens, with those that were thrown away
    _start: int = 0
    _ended: bool = False
    _redrawn_from: int = 0
    _attempts: list[_Attempt] = field(default_factory=list)

    @property
    def score(self) -> float:
        """A reply is as doubtful as its worst unit. One with none has given no answer."""
        return max(self.units.values(), default=1.0)

    @property
    def out_of_scope(self) -> str | None:
        """Why the prompt, or the reply so far, is unlike the fitting data."""
        if self.unlike_prompt or not self.scope:
            return self.unlike_prompt
        return self.scope.of_reply(len(self.draft.token_ids), self._ended)

    @property
    def threshold(self) -> float:
        return self.policy.threshold_for(self.out_of_scope)

    @property
    def settled(self) -> int:
        """How many of the draft's tokens no action can still withdraw, or put something before."""
        action, whole = self.policy.action, len(self.draft.token_ids)
        if self._attempts:
            return self._redrawn_from
        if action in ("flag", "stop") or (action == "steer" and self.fired) or (self.threshold == 1 and not self.fired):
            return whole
        return min(self._start, whole) if self.breaks and action in ("redo", "steer") else 0

    def step(self, step: Step, reading: float | None) -> Order | None:
        ids = step.draft.token_ids
        self.draft, self.written, self._ended = step.draft, self.written + 1, step.ending is not None
        self.readings += [reading] * (len(ids) - len(self.readings))
        while self._start < len(ids) and ids[self._start] in self.breaks:
            self._start += 1
        score = self.chance(self.readings, step, self._start) if len(ids) > self._start else None
        self.token_scores += [score] * (len(ids) - len(self.token_scores))
        if score is None and step.ending and self.policy.action == "redo" and self._attempts:
            return self._redraw(step, 1.0, True, self._start)  # the new draw wrote no step at all
        if score is None:
            return self._finish(step) if step.ending else None
        if step.ending or step.following in self.breaks:
            return self._close(step, score)
        if self.policy.action == "stop" and not self.breaks and score > self.threshold:
            self.units[self._start] = score
            return self._halt()
        return None

    def _close(self, step: Step, score: float) -> Order | None:
        action, start = self.policy.action, self._start
        fires = self.trigger(len(self.units)) if self.trigger and not self._attempts else score > self.threshold
        self.units[start], self._start = score, len(step.draft.token_ids)
        if action == "redo" and (fires or self._attempts):
            return self._redraw(step, score, fires, start)
        if fires and action == "steer" and not self.fired:
            self.fired = 1
            return replace(self._rewind(start), edits=self.edits)
        if fires and action in ("abstain", "stop", "delegate") and not step.ending:
            return self._halt()
        self.fired += fires and action not in REWINDING
        return self._finish(step) if step.ending else None

    def _finish(self, step: Step) -> Order:
        fires = self.score > self.threshold
        if self.policy.action == "resample" and (fires or self._attempts):
            return self._redraw(step, self.score, fires, 0)
        self.fired, self.stop_reason, self.following = self.fired or int(fires), step.ending, step.following
        return Order(stop=True)

    def _halt(self) -> Order:
        self.fired, self.stop_reason = self.fired + 1, "monitor"
        return Order(stop=True)

    def _redraw(self, step: Step, score: float, fires: bool, start: int) -> Order:
        """Draw again until one passes or the tries run out. The attempt with the lowest score stays."""
        if not self._attempts:
            self.fired, self._redrawn_from = self.fired + 1, start
        self._attempts.append(_Attempt(score, step, self.token_scores[:], self.readings[:], dict(self.units)))
        if fires and len(self._attempts) <= self.policy.tries:
            return replace(self._rewind(start), temperature=self.policy.temperature)
        best, self._attempts = min(self._attempts, key=lambda attempt: attempt.score), []
        self.draft, self.token_scores, self.units = best.step.draft, best.token_scores, best.units
        self.readings = best.readings
        self._start, self.stop_reason, self.following = len(self.draft.token_ids), best.step.ending, best.step.following
        if best.step.ending:
            return Order(stop=True)
        return Order(draft=None if best.step is step else best.step.continued, temperature=self.temperature)

    def _rewind(self, tokens: int) -> Order:
        self.draft, self._start = self.draft.head(tokens), tokens
        self.token_scores, self.readings, self._ended = self.token_scores[:tokens], self.readings[:tokens], False
        self.units = {start: score for start, score in self.units.items() if start < tokens}
        return Order(draft=self.draft)
