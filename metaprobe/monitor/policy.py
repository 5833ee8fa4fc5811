"""What a monitor does about one reply, token by token. Nothing here knows a label or a reference answer."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from math import isfinite

from metaprobe.engine.edits import Edit
from metaprobe.engine.model import StopReason
from metaprobe.engine.watch import Draft, Order, Step
from metaprobe.errors import InputError

ACTIONS = ("abstain", "hedge", "resample", "redo", "steer", "stop", "delegate")
REWINDING = ("resample", "redo", "steer")
MESSAGES = {"abstain": "I don't know.", "hedge": "I may be wrong, but: "}


@dataclass(frozen=True)
class Policy:
    """The monitor fires where the chance of error is above `threshold`; at 1 it never does."""

    threshold: float
    action: str = "abstain"
    tries: int = 2  # further draws, for resample and redo
    temperature: float = 0.7  # of those draws
    dose: float = 0.5  # for steer; a positive one points toward error, which in a model that uses it means caution
    message: str | None = None  # what abstain says, or what hedge puts first

    def __post_init__(self) -> None:
        if self.action not in ACTIONS:
            raise InputError(f"Unknown action {self.action!r}. Use one of: {', '.join(ACTIONS)}.")
        if not 0 <= self.threshold <= 1:
            raise InputError(f"The threshold is a chance of error, from 0 to 1, not {self.threshold}.")
        if self.tries < 1 or not self.temperature > 0 or not isfinite(self.dose):
            raise InputError("A monitor needs tries ≥ 1, a temperature above 0 and a finite dose.")


@dataclass(frozen=True)
class _Attempt:
    score: float
    step: Step
    token_scores: list[float | None]
    units: dict[int, float]


@dataclass(eq=False)
class Guard:
    """One row's state. A unit is a run of tokens between `breaks`: a step, or with no breaks the whole reply."""

    policy: Policy
    chance: Callable[[float, Step, int], float]  # from the probe's reading, the step and where its unit starts
    breaks: Collection[int]
    edits: Sequence[Edit] = ()
    trigger: Callable[[int], bool] | None = None  # by a unit's number, in place of its first score: a random control

    draft: Draft = field(default_factory=lambda: Draft([], []))
    token_scores: list[float | None] = field(default_factory=list)
    units: dict[int, float] = field(default_factory=dict)  # the score of each finished one, by its first token
    stop_reason: StopReason | None = None
    following: int = 0  # the token after a finished draft, which on "eos" is its stop token
    fired: int = 0
    written: int = 0  # tokens, with those that were thrown away
    _start: int = 0
    _attempts: list[_Attempt] = field(default_factory=list)

    @property
    def score(self) -> float:
        """A reply is as doubtful as its worst unit. One with none has given no answer."""
        return max(self.units.values(), default=1.0)

    def step(self, step: Step, reading: float) -> Order | None:
        ids = step.draft.token_ids
        self.draft, self.written = step.draft, self.written + 1
        while self._start < len(ids) and ids[self._start] in self.breaks:
            self._start += 1
        score = self.chance(reading, step, self._start) if len(ids) > self._start else None
        self.token_scores += [score] * (len(ids) - len(self.token_scores))
        if score is None and step.ending and self.policy.action == "redo" and self._attempts:
            return self._redraw(step, 1.0, True, self._start)  # the new draw wrote no step at all
        if score is None:
            return self._finish(step) if step.ending else None
        if step.ending or step.following in self.breaks:
            return self._close(step, score)
        if self.policy.action == "stop" and not self.breaks and score > self.policy.threshold:
            self.units[self._start] = score
            return self._halt()
        return None

    def _close(self, step: Step, score: float) -> Order | None:
        action, start = self.policy.action, self._start
        fires = self.trigger(len(self.units)) if self.trigger and not self._attempts else score > self.policy.threshold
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
        fires = self.score > self.policy.threshold
        if self.policy.action == "resample" and (fires or self._attempts):
            return self._redraw(step, self.score, fires, 0)
        self.fired, self.stop_reason, self.following = self.fired or int(fires), step.ending, step.following
        return Order(stop=True)

    def _halt(self) -> Order:
        self.fired, self.stop_reason = self.fired + 1, "monitor"
        return Order(stop=True)

    def _redraw(self, step: Step, score: float, fires: bool, start: int) -> Order:
        """Draw again until one passes or the tries run out. The attempt with the lowest score stays."""
        self.fired += not self._attempts
        self._attempts.append(_Attempt(score, step, self.token_scores[:], dict(self.units)))
        if fires and len(self._attempts) <= self.policy.tries:
            return replace(self._rewind(start), temperature=self.policy.temperature)
        best, self._attempts = min(self._attempts, key=lambda attempt: attempt.score), []
        self.draft, self.token_scores, self.units = best.step.draft, best.token_scores, best.units
        self._start, self.stop_reason, self.following = len(self.draft.token_ids), best.step.ending, best.step.following
        if best.step.ending:
            return Order(stop=True)
        return Order(draft=None if best.step is step else best.step.continued, temperature=0.0)

    def _rewind(self, tokens: int) -> Order:
        self.draft, self._start = self.draft.head(tokens), tokens
        self.token_scores = self.token_scores[:tokens]
        self.units = {start: score for start, score in self.units.items() if start < tokens}
        return Order(draft=self.draft)
