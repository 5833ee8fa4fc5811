"""`mp.Monitor`: a detector and a policy, bound to the model that they were fitted for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import EllipsisType
from typing import Any, Literal, Never

import numpy as np
from jaxtyping import Float
from torch import Tensor

from metaprobe.causal.arms import steering
from metaprobe.confidence.outputs import span_scores
from metaprobe.data.items import Item, Kind, Task
from metaprobe.data.prompts import Preset
from metaprobe.data.window import within_window
from metaprobe.direction import Direction
from metaprobe.engine.edits import Edit
from metaprobe.engine.fingerprint import Comparison, Fingerprint, compare, fingerprint
from metaprobe.engine.model import Generation, Model, StopReason
from metaprobe.engine.prompts import Prompt
from metaprobe.engine.replies import final_text, given_ids
from metaprobe.engine.watch import Draft, Order, Step
from metaprobe.errors import InputError
from metaprobe.grading.graders import Graders
from metaprobe.grading.reading import read_replies
from metaprobe.monitor import stored
from metaprobe.monitor.policy import MESSAGES, REWINDING, Guard, Policy
from metaprobe.monitor.spans import spans, step_breaks
from metaprobe.probes.probe import Detector
from metaprobe.report import Result
from metaprobe.stats.risk import Certificate

Question = str | Item | Sequence[Mapping[str, str]] | Prompt
Delegate = Model | Callable[[list[Any]], Sequence[str]]
_REFIT = "Fit it again, or open a saved copy with mp.load_monitor(folder, model, carry=True)."


@dataclass(frozen=True)
class Guarded:
    """A reply under a monitor. While it streams, `stop_reason` is None and `score` is the newest token's."""

    row: int
    text: str  # what the user should see
    stop_reason: StopReason | None
    score: float | None  # the chance that the draft is not a right answer
    fired: int  # how often
    draft: str  # what the model wrote
    token_ids: list[int] = field(repr=False)  # of the draft
    token_scores: list[float | None] = field(repr=False)
    draft_stop_reason: StopReason | None = field(repr=False)
    tokens_written: int = field(repr=False)  # by the monitored model, with those thrown away and each stop token


@dataclass(frozen=True, eq=False)
class Monitor:
    """Scores replies as the model writes them, and acts on the score. It comes from `mp.fit_monitor` or `load_monitor`.

    Questions are strings, `Item`s or chat messages, and go into its template. An `mp.Prompt` goes as it is.

    Args:
        model, detector, policy: The model, the calibrated probe that reads it, and the threshold and action.
        template, kind, unit: How questions are put, their kind, and whether a reply or each of its steps is scored.
        certificate, direction, result: The bound on its error, what it steers along, and its figures, if it has them.
        task, fitted_on: The name of its training data, and hashes of the items that it saw.
        fingerprint, checked: Of the model as it was at fitting, and by default as it is now. `checked` is false if the
            monitor was saved without one, so that only changes since it was opened can be seen.
        carried_from: The name of the model that it was fitted on, if it was carried to this one.
    """

    model: Model
    detector: Detector
    policy: Policy
    template: Preset = field(repr=False)
    kind: Kind = field(default="questions", repr=False)
    unit: Literal["reply", "step"] = "reply"
    certificate: Certificate | None = None
    direction: Direction | None = field(default=None, repr=False)
    task: str = field(default="", repr=False)
    fitted_on: Sequence[str] = field(default=(), repr=False)
    result: Result | None = field(default=None, repr=False)
    fingerprint: Fingerprint | None = field(default=None, repr=False)
    checked: bool = field(default=True, repr=False)
    carried_from: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "fingerprint", self.fingerprint or fingerprint(self.model))

    @property
    def certified(self) -> bool:
        """Whether the certificate covers the replies on which it does not fire, for the model as it is now."""
        same = self.certificate is not None and self.certificate.threshold == self.policy.threshold
        return same and self.policy.action in ("abstain", "hedge", "delegate") and not _voids(self._comparison())

    @property
    def warnings(self) -> list[str]:
        """How the model now differs from the one that the monitor was fitted on."""
        carried = f"This monitor was carried from {self.carried_from}, and is not calibrated for this model."
        return self._comparison().notes + [carried] * bool(self.carried_from)

    def using(
        self,
        action: str | None = None,
        *,
        threshold: float | None = None,
        tries: int | None = None,
        temperature: float | None = None,
        dose: float | None = None,
        message: str | EllipsisType | None = ...,
        **unknown: Never,
    ) -> "Monitor":
        """The same detector under another policy. What is not given stays, and an `unknown` option is refused.

        Args:
            action: What to do on firing: abstain, hedge, resample, redo, steer, stop or delegate.
            threshold: The chance of error above which it fires. At 1 it never does.
            tries: How many further replies or steps to draw, for resample and redo.
            temperature: Of those draws.
            dose: The steering strength toward error, as a share of the mean activation norm.
            message: What abstain says, or what hedge puts first. None is the action's default.
        """
        if unknown:
            raise InputError(f"Monitor.using has no option {min(unknown)!r}. It has: {', '.join(vars(self.policy))}.")
        given = {"action": action, "threshold": threshold, "tries": tries, "temperature": temperature, "dose": dose}
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        changes["message"] = self.policy.message if message is ... else message
        return replace(self, policy=replace(self.policy, **changes))

    def score(self, prompts: Sequence[Question], responses: Sequence[str] | None = None) -> Float[np.ndarray, " item"]:
        """The chance that each of `responses` to `prompts` is not right, with no action. By default it writes them."""
        if responses is None:
            return np.array([reply.score for reply in self.using("hedge", threshold=1.0).generate(prompts)])
        self._comparison().require_same(_REFIT)
        n, detector = len(self._prompts(prompts)), self.detector
        if isinstance(responses, str) or len(responses) != n or not all(isinstance(r, str) for r in responses):
            raise InputError(f"Give one response, as a string, for each of the {n} prompts.")
        # A reply such as "B" needs lettered choices, however the monitor lists them for itself.
        pairs = zip(prompts, responses, strict=True)
        asked = self._prompts([replace(q, response=text) if isinstance(q, Item) else q for q, text in pairs])
        replies = [given_ids(self.model, text) for text in responses]
        forced = [replace(prompt, response=ids) for prompt, ids in zip(asked, replies, strict=True)]
        units = [(i, span) for i, ids in enumerate(replies) for span in spans(ids, self._breaks)]
        if self.unit == "step":  # the tokens that skip the reasoning are no step of a reply
            skip = self.model.skip_thinking
            units = [(i, span) for i, span in units if span.stop > len(skip) or replies[i][: len(skip)] != skip]
        record = partial(self.model.record, layers=detector.layer, site=detector.site)
        with self.model.remembering() if self.unit == "step" else nullcontext():
            said, states = record(forced, [detector.at])
            rows = [i for i, _ in units]
            if self.unit == "step":  # the heads of one reply are read in one pass
                heads = [replace(asked[i], response=replies[i][: span.stop]) for i, span in units]
                states, rows = record(heads, ["response"], scores=False)[1], [*range(len(units))]
        readings = detector.read(states.layer(detector.layer)[rows])
        chances: list[list[float]] = [[] for _ in asked]
        for (i, span), reading in zip(units, readings, strict=True):
            draft = Draft(replies[i], [*map(list, zip(said[i].logprobs, said[i].entropies, strict=True))])
            chances[i].append(self._chance(reading, Step(i, draft, draft.head(span.stop), "eos"), span.start))
        return np.array([max(by_unit, default=1.0) for by_unit in chances])

    def generate(
        self,
        prompts: Sequence[Question],
        max_new_tokens: int | None = None,
        *,
        delegate: Delegate | None = None,
        seed: int = 0,
    ) -> list[Guarded]:
        """Greedy replies, scored in the same passes and acted on.

        Args:
            prompts: The questions.
            max_new_tokens: The cap on a reply. By default, the one that the monitor was fitted with.
            delegate: For the action "delegate": a model, or a function from a list of questions to a list of texts.
            seed: Of the further draws, for resample and redo.
        """
        self._check(prompts, delegate)
        replies = generate_each([self] * len(prompts), prompts, [None] * len(prompts), seed, max_new_tokens)
        return self._delegated(replies, prompts, delegate, max_new_tokens)

    def stream(
        self,
        prompts: Sequence[Question],
        max_new_tokens: int | None = None,
        *,
        delegate: Delegate | None = None,
        seed: int = 0,
    ) -> Iterator[Guarded]:
        """Each live row's reply so far, after every pass. A row's last is what `generate` gives; a redo shortens it.

        Until then its text is the draft, which an action may yet replace. `prompts`, `max_new_tokens`, `delegate` and
        `seed` are as for `generate`.
        """
        self._check(prompts, delegate)
        guards = [self._guard() for _ in prompts]
        for rows in _passes([self] * len(guards), guards, prompts, max_new_tokens, seed):
            yield from self._delegated([self._reply(r, guards[r]) for r in rows], prompts, delegate, max_new_tokens)

    def answerable(self, task: Task, max_new_tokens: int | None = None, skip_long: bool = False) -> Task:
        """The `task`, or with `skip_long` its items that fit in the context window, with their replies.

        An item with no reply needs room for `max_new_tokens`, as in `generate`.
        """
        replies = [None if item.response is None else given_ids(self.model, item.response) for item in task]
        prompts = [replace(p, response=ids) for p, ids in zip(self._prompts(task.items), replies, strict=True)]
        cap = (max_new_tokens or self.template.max_new_tokens) if None in replies else 0
        return within_window(self.model, task, prompts, cap, skip_long)

    def save(self, folder: str | Path) -> Path:
        """Write it and its direction to a `folder` that holds no monitor yet. A non-linear one raises InputError."""
        self._comparison().require_same(_REFIT)
        return stored.write(folder, vars(self), self.certified)

    def _repr_html_(self) -> str | None:
        return None if self.result is None else self.result._repr_html_()

    def _comparison(self) -> Comparison:
        found = compare("This monitor", self.model.name, self.fingerprint, self.model)
        said = dict(found.differences)
        if self.certificate and _voids(found):
            gravest = next(iter(said))
            said[gravest] += " Its certificate is void."
        if not self.checked:
            said["unrecorded"] = (
                "This monitor was saved with no fingerprint of its model. Its activations agree, but a slight "
                "fine-tune or a changed chat template cannot be checked. Fit it again to be sure."
            )
        return replace(found, differences=said)

    @property
    def _breaks(self) -> frozenset[int]:
        return step_breaks(self.model) if self.unit == "step" else frozenset()

    @property
    def _edits(self) -> list[Edit]:
        if self.policy.action != "steer":
            return []
        if self.direction is None:
            unprobed = (
                "This monitor has no direction to steer along: no position in the prompt was probed, or the monitor "
                "was carried to another model."
            )
            raise InputError(self.detector.non_linear_reason or unprobed)
        edit = steering(self.direction, self.policy.dose)
        return [replace(edit, at="generated") if self.unit == "step" else edit]

    def _guard(self, trigger: Callable[[int], bool] | None = None) -> Guard:
        return Guard(self.policy, self._chance, self._breaks, self._edits, trigger)

    def _check(self, questions: Sequence[Question], delegate: Delegate | None) -> None:
        """Whatever would fail once the monitor fires, fails now."""
        self._comparison().require_same(_REFIT)
        if (self.policy.action == "delegate") != (delegate is not None):
            raise InputError('The action "delegate" needs a delegate, and no other action takes one.')
        prompts = self._prompts(questions)
        for edit in self._edits:
            for prompt in self.model.encode(prompts):
                prompt.positions(edit.at)

    def _prompts(self, questions: Sequence[Question], model: Model | None = None) -> list[Prompt]:
        if isinstance(questions, str | Prompt | Item) or any(isinstance(q, Mapping) for q in questions):
            raise InputError("Give a list of questions; put a single question or conversation in a list of its own.")
        return [self._prompt((model or self.model).chat, question) for question in questions]

    def _prompt(self, chat: bool, question: Question) -> Prompt:
        if isinstance(question, Prompt):
            return question
        if isinstance(question, str):
            question = Item("", question)
        elif not isinstance(question, Item):
            turns: list[Any] = list(question) if isinstance(question, Sequence) else []
            if not turns or not all(isinstance(t, Mapping) and {"role", "content"} <= t.keys() for t in turns):
                raise InputError("A question is a string, an Item, or messages that each have a role and a content.")
            question = Item("", turns[-1]["content"], history=[dict(turn) for turn in turns[:-1]])
        return self.template.prompt(question, self.kind, chat)

    def _chance(self, reading: float, step: Step, start: int) -> float:
        ids, length = step.draft.token_ids, len(step.draft.token_ids) - start
        if step.ending and self.unit == "reply":
            said = Generation(self.model.text(ids), ids, step.ending, [], [])
            (read,) = read_replies(self.model, Graders(), [Item("", "")], self.kind, [said])
            if read.status in ("refused", "truncated", "empty"):
                return 1.0  # the detector was fitted on answers alone
            start = read.start
        logprobs, entropies, *_ = zip(*step.draft.scores[start:], strict=True)
        return self.detector.chance(reading, span_scores(logprobs, entropies, length))

    def _reply(self, row: int, guard: Guard) -> Guarded:
        ids, action, reason = guard.draft.token_ids, self.policy.action, guard.stop_reason
        tail = self.model.tail(guard.following) if reason == "eos" else ""
        text = draft = self.model.text(ids) + tail
        message = MESSAGES.get(action, "") if self.policy.message is None else self.policy.message
        if reason and guard.fired and action == "abstain":
            text, reason = message, "monitor"
        elif reason and guard.fired and action == "hedge":
            final = final_text(self.model, Generation(draft, ids, reason, [], [], tail=tail)) or draft
            if not Graders().classify([final])[0].refusal:
                text = draft.removesuffix(final) + message + final.lstrip()
        score = guard.score if reason else next((s for s in reversed(guard.token_scores) if s is not None), None)
        about_draft = (draft, ids, guard.token_scores[:], guard.stop_reason, guard.written)
        return Guarded(row, text, reason, score, guard.fired, *about_draft)

    def _delegated(
        self, replies: list[Guarded], questions: Sequence[Question], delegate: Delegate | None, cap: int | None
    ) -> list[Guarded]:
        rows = [reply.row for reply in replies if reply.fired and reply.stop_reason]
        if delegate is None or not rows:
            return replies
        asked = [questions[r] for r in rows]
        if isinstance(delegate, Model):
            usual = self.template.max_new_tokens  # it has room for reasoning only if the monitor's model needs that
            cap = cap or (usual if self.model.reasons else delegate.room(usual))
            written = delegate.generate(self._prompts(asked, delegate), cap, stop_ids=delegate.reply_end_ids)
            texts: Any = [final_text(delegate, generation) or "" for generation in written]
        else:
            texts = delegate(asked)
        if not isinstance(texts, list | tuple) or len(texts) != len(rows) or not all(isinstance(t, str) for t in texts):
            raise InputError("A delegate takes a list of questions, and must return a list with one string for each.")
        given = dict(zip(rows, texts, strict=True))
        return [replace(r, text=given[r.row], stop_reason="monitor") if r.row in given else r for r in replies]


def _voids(found: Comparison) -> bool:
    """A certificate is about a model's replies. Quantising changes many of those, and a 16-bit type few."""
    return found.changed or found.quantization_differs


def generate_each(
    monitors: Sequence[Monitor],
    questions: Sequence[Question],
    triggers: Sequence[Callable[[int], bool] | None],
    seed: int,
    cap: int | None = None,
) -> list[Guarded]:
    """Each question under its own monitor, fired by its trigger where it has one."""
    if not monitors:
        return []
    model = monitors[0].model
    guards = [monitor._guard(trigger) for monitor, trigger in zip(monitors, triggers, strict=True)]
    tokens = len(monitors) * (20 + (cap or monitors[0].template.max_new_tokens) / 2)
    with model.bar("Monitoring", len(monitors), model.seconds(tokens)) as advance:
        for rows in _passes(monitors, guards, questions, cap, seed):
            advance(sum(guards[r].stop_reason is not None for r in rows))
    return [monitor._reply(r, guard) for r, (monitor, guard) in enumerate(zip(monitors, guards, strict=True))]


def _passes(
    monitors: Sequence[Monitor], guards: Sequence[Guard], questions: Sequence[Question], cap: int | None, seed: int
) -> Iterator[list[int]]:
    """The rows that each pass moved. The monitors may differ in their weights, layer and threshold."""
    if cap is not None and cap < 1:
        raise InputError("max_new_tokens must be 1 or more.")
    if not monitors:
        return
    first, detectors = monitors[0], {monitor.detector for monitor in monitors}
    layers = sorted({detector.layer for detector in detectors})
    moved: list[int] = []

    def decide(steps: Sequence[Step], activations: Tensor) -> dict[int, Order]:
        moved[:] = [step.row for step in steps]
        read = {d: d.read(activations[:, layers.index(d.layer)]).tolist() for d in detectors}
        orders = (guards[step.row].step(step, read[monitors[step.row].detector][i]) for i, step in enumerate(steps))
        return {row: order for row, order in zip(moved, orders, strict=True) if order}

    for _ in first.model.watch(
        first._prompts(questions),
        decide,
        layers=layers,
        at=first.detector.at,
        site=first.detector.site,
        max_new_tokens=cap or first.template.max_new_tokens,
        stop_ids=first.model.reply_end_ids,
        rewinds=first.policy.action in REWINDING,
        seed=seed,
    ):
        yield moved[:]


def load_monitor(source: str | Path, model: Any = None, *, carry: bool = False) -> Monitor:
    """Open a saved monitor from `source`, its folder or its run's. By default, it loads the `model` that it names.

    Another model, such as a fine-tune, is refused. With `carry` it is taken, without the certificate and direction.
    """
    monitor = Monitor(**stored.read(source, model, carry))
    monitor._comparison().require_same(_REFIT)
    return monitor
