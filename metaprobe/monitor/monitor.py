"""`mp.Monitor`: a detector and a policy, bound to the model that they were fitted for."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from types import EllipsisType
from typing import Any, Literal, Never

import numpy as np
from jaxtyping import Float

from metaprobe.causal.arms import steering
from metaprobe.data.items import Item, Kind, Task
from metaprobe.data.prompts import Preset
from metaprobe.data.window import within_window
from metaprobe.direction import Direction
from metaprobe.engine.edits import Edit
from metaprobe.engine.fingerprint import Comparison, Fingerprint, compare, fingerprint
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.engine.replies import final_text, given_ids, without_stop
from metaprobe.errors import InputError, ScopeWarning
from metaprobe.monitor import stored
from metaprobe.monitor.guarded import Guarded
from metaprobe.monitor.live import LiveReply, passes
from metaprobe.monitor.policy import Guard, Policy
from metaprobe.monitor.scope import MANY_OUT_OF_SCOPE, Scope
from metaprobe.monitor.scoring import Scoring
from metaprobe.monitor.watching import watching
from metaprobe.probes.probe import Detector
from metaprobe.probes.tokens.detector import TokenDetector
from metaprobe.report import Result
from metaprobe.stats.risk import Certificate

Question = str | Item | Sequence[Mapping[str, str]] | Prompt
Delegate = Model | Callable[[list[Any]], Sequence[str]]
_REFIT = "Fit it again, or open a saved copy with mp.load_monitor(folder, model, carry=True)."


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
        scope: What its fitting inputs were like. Without one, no input is marked as out of scope.
    """

    model: Model
    detector: Detector | TokenDetector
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
    scope: Scope | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "fingerprint", self.fingerprint or fingerprint(self.model))
        if self.policy.out_of_scope == "pass" and self.scope is None:
            raise InputError(
                "This monitor does not know its scope: it is an old or a carried one, or one of steps. Fit it again "
                "with metaprobe probe or mp.fit_monitor."
            )

    @property
    def certified(self) -> bool:
        """Whether the certificate covers the replies on which it does not fire, for the model as it is now."""
        return self.certificate is not None and self._certified(self._comparison())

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
        out_of_scope: str | None = None,
        **unknown: Never,
    ) -> "Monitor":
        """The same detector under another policy. What is not given stays, and an `unknown` option is refused.

        Args:
            action: What to do on firing: abstain, hedge, resample, redo, steer, stop, delegate, or only flag.
            threshold: The chance of error above which it fires. At 1 it never does.
            tries: How many further replies or steps to draw, for resample and redo.
            temperature: Of those draws.
            dose: The steering strength toward error, as a share of the mean activation norm.
            message: What abstain says, or what hedge puts first. None is the action's default.
            out_of_scope: "pass" lets input unlike the fitting data through untouched, and "act" treats it as any other.
        """
        if unknown:
            raise InputError(f"Monitor.using has no option {min(unknown)!r}. It has: {', '.join(vars(self.policy))}.")
        given = {"action": action, "threshold": threshold, "tries": tries, "temperature": temperature, "dose": dose}
        given["out_of_scope"] = out_of_scope
        changes: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        changes["message"] = self.policy.message if message is ... else message
        return replace(self, policy=replace(self.policy, **changes))

    def score(self, prompts: Sequence[Question], responses: Sequence[str] | None = None) -> Float[np.ndarray, " item"]:
        """The chance that each of `responses` to `prompts` is not right, with no action. By default it writes them.

        It warns if more of them are out of scope than chance explains. `assess` says which.
        """
        replies = self.using("flag").generate(prompts) if responses is None else self.assess(prompts, responses)
        reasons = [reply.out_of_scope for reply in replies if reply.out_of_scope]
        if len(reasons) > MANY_OUT_OF_SCOPE * len(replies):
            counted = f"{len(reasons):,} of {len(replies):,} inputs are out of this monitor's scope"
            message = f"{counted}, so their scores are not calibrated. The first: {reasons[0]}"
            warnings.warn(message, ScopeWarning, stacklevel=2)
        return np.array([reply.score for reply in replies])

    def assess(self, prompts: Sequence[Question], responses: Sequence[str]) -> list[Guarded]:
        """All that it says of each of `responses` to `prompts`: score, scope, sentences and spans. It does not act."""
        certified, n = self._check_model(), len(self._prompts(prompts))
        if isinstance(responses, str) or len(responses) != n or not all(isinstance(r, str) for r in responses):
            raise InputError(f"Give one response, as a string, for each of the {n} prompts.")
        # A reply such as "B" needs lettered choices, however the monitor lists them for itself.
        pairs = zip(prompts, responses, strict=True)
        asked = self._prompts([replace(q, response=text) if isinstance(q, Item) else q for q, text in pairs])
        texts = [without_stop(self.model, text) for text in responses]
        traces = self._scoring.read(asked, [given_ids(self.model, text) for text in texts], texts)
        return [self._scoring.assess(row, trace, self.policy, certified) for row, trace in enumerate(traces)]

    def generate(
        self,
        prompts: Sequence[Question],
        max_new_tokens: int | None = None,
        *,
        delegate: Delegate | None = None,
        seed: int = 0,
        temperature: float = 0.0,
        top_p: float = 1.0,
    ) -> list[Guarded]:
        """Replies, scored in the same passes and acted on.

        Args:
            prompts: The questions.
            max_new_tokens: The cap on a reply. By default, the one that the monitor was fitted with.
            delegate: For the action "delegate": a model, or a function from a list of questions to a list of texts.
            seed: Of sampling, and of the further draws for resample and redo.
            temperature, top_p: Of sampling. By default replies are greedy, and a certificate covers only those.
        """
        live = self._start(prompts, delegate, temperature)
        replies = _to_the_end(live, self._prompts(prompts), self._cap(max_new_tokens), seed, top_p)
        return self._delegated(replies, prompts, delegate, max_new_tokens)

    def stream(
        self,
        prompts: Sequence[Question],
        max_new_tokens: int | None = None,
        *,
        delegate: Delegate | None = None,
        seed: int = 0,
        temperature: float = 0.0,
        top_p: float = 1.0,
    ) -> Iterator[Guarded]:
        """Each live row's reply so far, after every pass. A row's last is what `generate` gives; a redo shortens it.

        Until then its `text` is the draft, which an action may yet replace. Its `delta` is safe to show at once: a
        row's deltas add up to its last text. `prompts`, `max_new_tokens`, `delegate`, `seed`, `temperature` and `top_p`
        are as for `generate`.
        """
        live, cap = self._start(prompts, delegate, temperature), self._cap(max_new_tokens)
        for rows in passes(live, self._prompts(prompts), cap, seed, top_p) if live else ():
            for reply in self._delegated([live[row].reply() for row in rows], prompts, delegate, max_new_tokens):
                yield live[reply.row].with_delta(reply)

    def watch(self) -> AbstractContextManager[list[Guarded]]:
        """A context that scores your own calls of `monitor.model.module.generate`, and yields a list of their replies.

        It reads the passes that the call makes anyway. It changes no token, so `fired` only says that it would act.
        """
        self._check_model()
        return watching(self._scoring, self.policy, self._prompts(["Is it so?"])[0])

    def answerable(self, task: Task, max_new_tokens: int | None = None, skip_long: bool = False) -> Task:
        """The `task`, or with `skip_long` its items that fit in the context window, with their replies.

        An item with no reply needs room for `max_new_tokens`, as in `generate`.
        """
        replies = [None if item.response is None else given_ids(self.model, item.response) for item in task]
        prompts = [replace(p, response=ids) for p, ids in zip(self._prompts(task.items), replies, strict=True)]
        cap = self._cap(max_new_tokens) + self._scoring.by_token if None in replies else 0
        return within_window(self.model, task, prompts, cap, skip_long)

    def save(self, folder: str | Path) -> Path:
        """Write it and its direction to a `folder` that holds no monitor yet. A non-linear one raises InputError."""
        return stored.write(folder, vars(self), self._check_model())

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

    def _certified(self, comparison: Comparison) -> bool:
        same = self.certificate is not None and self.certificate.threshold == self.policy.threshold
        return same and self.policy.action in ("abstain", "hedge", "delegate", "flag") and not _voids(comparison)

    def _check_model(self) -> bool:
        """Refuse a model that has changed. Returns whether the monitor is certified."""
        comparison = self._comparison()
        comparison.require_same(_REFIT)
        return self._certified(comparison)

    @cached_property
    def _scoring(self) -> Scoring:
        return Scoring(self.model, self.detector, self.kind, self.unit, self.scope)

    def _cap(self, max_new_tokens: int | None) -> int:
        if max_new_tokens is not None and max_new_tokens < 1:
            raise InputError("max_new_tokens must be 1 or more.")
        return max_new_tokens or self.template.max_new_tokens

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

    def _guard(self, trigger: Callable[[int], bool] | None = None, temperature: float = 0.0) -> Guard:
        scoring = self._scoring
        return Guard(self.policy, scoring.chance, scoring.breaks, self._edits, trigger, self.scope, temperature)

    def _start(self, questions: Sequence[Question], delegate: Delegate | None, temperature: float) -> list[LiveReply]:
        """A row for each question. Whatever would fail once the monitor fires, fails now."""
        certified = self._check_model() and not temperature
        if (self.policy.action == "delegate") != (delegate is not None):
            raise InputError('The action "delegate" needs a delegate, and no other action takes one.')
        prompts = self._prompts(questions)
        for edit in self._edits:
            for prompt in self.model.encode(prompts):
                prompt.positions(edit.at)
        return [LiveReply(row, self._scoring, self._guard(None, temperature), certified) for row in range(len(prompts))]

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
) -> list[Guarded]:
    """Each question under its own monitor, fired by its trigger where it has one."""
    if not monitors:
        return []
    rows = enumerate(zip(monitors, triggers, strict=True))
    live = [LiveReply(row, monitor._scoring, monitor._guard(trigger)) for row, (monitor, trigger) in rows]
    return _to_the_end(live, monitors[0]._prompts(questions), monitors[0]._cap(None), seed)


def _to_the_end(
    live: Sequence[LiveReply], prompts: Sequence[Prompt], cap: int, seed: int, top_p: float = 1.0
) -> list[Guarded]:
    if not live:
        return []
    model = live[0].scoring.model
    with model.bar("Monitoring", len(live), model.seconds(len(live) * (20 + cap / 2))) as advance:
        for rows in passes(live, prompts, cap, seed, top_p):
            advance(sum(live[row].guard.stop_reason is not None for row in rows))
    return [each.reply() for each in live]


def load_monitor(source: str | Path, model: Any = None, *, carry: bool = False) -> Monitor:
    """Open a saved monitor from `source`, its folder or its run's. By default, it loads the `model` that it names.

    Another model, such as a fine-tune, is refused. With `carry` it is taken, without the certificate and direction.
    """
    monitor = Monitor(**stored.read(source, model, carry))
    monitor._comparison().require_same(_REFIT)
    return monitor
