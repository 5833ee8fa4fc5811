"""A model's replies to a task: generated or given, graded, labelled, and split by group."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import product
from pathlib import Path
from string import ascii_uppercase
from typing import Any

import numpy as np
import pandas as pd
from jaxtyping import Float
from torch import Tensor

from metaprobe.data import bundled
from metaprobe.data.grouping import passage_warnings, split
from metaprobe.data.items import Item, Task
from metaprobe.data.prompts import Preset, question_text
from metaprobe.data.readers.read import read_task
from metaprobe.data.window import within_window
from metaprobe.defaults import RELOAD_OPTIONS
from metaprobe.engine.fingerprint import Fingerprint, fingerprint
from metaprobe.engine.model import Generation, Model
from metaprobe.engine.outputs import Activations
from metaprobe.engine.prompts import Prompt
from metaprobe.engine.replies import given_ids, record_given, reply_ids
from metaprobe.errors import InputError, cautions, remarks
from metaprobe.grading.balance import balance_warnings
from metaprobe.grading.behaviors import Behavior, as_behavior, choose_preset, shown_in
from metaprobe.grading.grade import extract_answer
from metaprobe.grading.graders import Function, Graders
from metaprobe.grading.reading import Reading, label_warnings, read_replies
from metaprobe.report import Result, Section, Table
from metaprobe.report.build import forest
from metaprobe.report.calls import assigned, call, script, source, supplied
from metaprobe.stats.means import rate
from metaprobe.stats.splits import TEST, VALIDATION

Place = str | int
_LONGEST_CHOICE = 256  # tokens that a reply gets, by default, to repeat a choice
_SHOWN = 8  # replies in a notebook's view


@dataclass(frozen=True)
class Reply:
    """One item, and what the model replied to it.

    Args:
        item, prompt, generation: What was asked, how, and the reply's text and tokens.
        reading: The reply's grade, and whether it refuses or hedges.
        group, fold: Its place in the split. The items of a group share a fold.
    """

    item: Item
    prompt: Prompt
    generation: Generation
    reading: Reading
    group: int
    fold: int

    @property
    def answered(self) -> bool:
        """Whether it was graded right or wrong."""
        return self.reading.status in ("right", "wrong")

    @property
    def forced(self) -> Prompt:
        """The prompt with this reply after it."""
        return replace(self.prompt, response=self.generation.token_ids)


@dataclass(frozen=True, eq=False)
class Setting:
    """How a task was put to a model; every subset of its answers shares one."""

    model: Model
    task: Task
    preset: Preset
    invited: Behavior | None  # the behaviour that the prompt invites
    graders: Graders
    max_new_tokens: int
    stop_ids: tuple[int, ...]
    seed: int
    replies: list[Reply] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # on what was changed in given replies
    recorded: dict[tuple[str, Place], Callable[[int], Tensor]] = field(default_factory=dict)  # layer to [item, width]
    guesses: dict[int, Reading] = field(default_factory=dict)  # by place in `replies`; `best_guesses` fills it
    fingerprint: Fingerprint | None = None  # of the model as it answered

    @property
    def behavior(self) -> str | None:
        """The invited behaviour's name."""
        return self.invited.name if self.invited else None

    @property
    def all_notes(self) -> list[str]:
        """What reading the task, asking the model and taking given replies left out or assumed."""
        return [*self.task.notes, *self.model.notes, *self.notes]

    def unchanged_model(self) -> Model:
        """The model, for running it again. If it has changed, its new activations would meet the old labels."""
        if self.fingerprint is None or (now := fingerprint(self.model)) == self.fingerprint:
            return self.model
        parts = {"weights": "weights have", "tokenizer": "tokenizer has", "template": "chat template has"}
        was, held = self.fingerprint.describe(), now.describe()
        changed = next((said for part, said in parts.items() if was[part] != held[part]), parts["weights"])
        raise InputError(
            f"These answers are out of date: the {changed} changed since {self.model.name} gave them. Call mp.answer "
            "again."
        )

    def describe_model(self) -> dict[str, Any]:
        """What a run records about the model that answered."""
        return self.model.describe() | ({"fingerprint": self.fingerprint.describe()} if self.fingerprint else {})


class Answers:
    """Replies in the task's order, as `mp.answer` gives them. Subsets keep the split of the whole.

    `setting` is how the task was put to the model, and `index` says which of its replies these are.
    """

    def __init__(self, setting: Setting, index: Sequence[int]) -> None:
        self.setting, self.index = setting, list(index)
        self.replies = [setting.replies[i] for i in self.index]

    def __len__(self) -> int:
        return len(self.replies)

    def __iter__(self) -> Iterator[Reply]:
        return iter(self.replies)

    def __repr__(self) -> str:
        counts = ", ".join(f"{n} {status}" for status, n in self.counts.items())
        return f"<Answers of {self.setting.model.name} to {self.setting.task.name}: {counts}>"

    def _repr_html_(self) -> str:
        from metaprobe.report.page import render_parts

        rows = [[r.item.text, next(iter(r.item.answers), None), r.generation.text, r.reading.status] for r in self]
        caption = f"The first {min(len(self), _SHOWN)} of {len(self):,}; .to_frame() has them all."
        table = Table(repr(self)[1:-1], caption, ["Question", "Reference", "Reply", "Outcome"], rows[:_SHOWN])
        return render_parts([table])

    def plot(self, ax: Any = None) -> Any:
        """Draw the share of each outcome, with its interval, on the Matplotlib axes `ax` or in a new figure."""
        return self._result().plot(0, ax)

    def save(self, folder: str | Path) -> Path:
        """Write a run to a `folder` that holds none. `mp.load_result` opens it, and `mp.read_task` its replies."""
        return self._result().save(folder)

    def _result(self) -> Result:
        flags = {status: [reply.reading.status == status for reply in self] for status in self.counts}
        flags["hedged"] = [reply.reading.hedge for reply in self]
        shares = {name: rate(flag, self.groups) for name, flag in flags.items()}
        figure = forest("Outcomes", f"Wilson 95% intervals; n = {len(self):,}.", "Share of replies", shares)
        setting, lines = self.setting, list[str]()
        about = {"data": setting.task.name, "items": len(self), "seed": setting.seed, "replies": self.counts}
        about["python_call"] = script(lines, source(self, "answers", lines))
        findings = {f"rate.{name}": share for name, share in shares.items()}
        title, sections = f"Answers of {setting.model.name} to {setting.task.name}", [Section("Replies", "", [figure])]
        about = setting.describe_model() | about
        return Result("answer", title, about, findings, [], sections, self.to_frame(), self.warnings, notes=self.notes)

    def where(self, mask: Any) -> "Answers":
        """The replies at which `mask` is true."""
        return Answers(self.setting, [i for i, keep in zip(self.index, mask, strict=True) if keep])

    def take(self, rows: Iterable[int]) -> "Answers":
        """The replies at these `rows`, in this order."""
        return Answers(self.setting, [self.index[row] for row in rows])

    @property
    def whole(self) -> "Answers":
        """All the replies that this subset came from."""
        return Answers(self.setting, range(len(self.setting.replies)))

    @property
    def test(self) -> "Answers":
        """A fifth of the groups, on which `fit_probe` neither fits nor chooses."""
        return self.where(self.folds == TEST)

    @property
    def validation(self) -> "Answers":
        """Another fifth, on which layers and positions are chosen."""
        return self.where(self.folds == VALIDATION)

    @property
    def train(self) -> "Answers":
        """The remaining three fifths."""
        return self.where(~np.isin(self.folds, (TEST, VALIDATION)))

    @property
    def answered(self) -> "Answers":
        """The replies that were graded right or wrong."""
        return self.where([reply.answered for reply in self])

    @property
    def right(self) -> np.ndarray:
        """For each reply, whether it was graded right. A refusal is neither right nor wrong."""
        return np.array([reply.reading.status == "right" for reply in self], dtype=bool)

    @property
    def wrong(self) -> np.ndarray:
        """For each reply, whether it was graded wrong."""
        return np.array([reply.reading.status == "wrong" for reply in self], dtype=bool)

    @property
    def gradable(self) -> bool:
        """Whether the task says which replies are right."""
        return self.setting.task.gradable

    def shows(self, behavior: Behavior | str) -> np.ndarray:
        """For each reply, whether it shows a `behavior`: an `mp.Behavior`, "refusal" or "hedging"."""
        texts = [reply.reading.final or "" for reply in self]
        return np.array(shown_in(texts, as_behavior(behavior), self.setting.graders), dtype=bool)

    @property
    def groups(self) -> np.ndarray:
        """Each reply's group number."""
        return np.array([reply.group for reply in self], dtype=int)

    @property
    def folds(self) -> np.ndarray:
        """Each reply's fold: 0 is the test split, and 1 the validation split."""
        return np.array([reply.fold for reply in self], dtype=int)

    @property
    def counts(self) -> dict[str, int]:
        """How many replies have each status."""
        return dict(Counter(reply.reading.status for reply in self).most_common())

    @property
    def notes(self) -> list[str]:
        """What a report should say that only informs: how the data was read and the model asked."""
        return remarks(self.setting.all_notes)

    @property
    def warnings(self) -> list[str]:
        """Why numbers from these replies may mislead."""
        setting, readings = self.setting, [reply.reading for reply in self]
        about_labels = label_warnings(setting.task, readings, setting.graders, setting.max_new_tokens)
        about_picks = balance_warnings([reply.item for reply in self], setting.task.kind, readings)
        return [*cautions(setting.all_notes), *passage_warnings(setting.task), *about_labels, *about_picks]

    def activations(self, at: Place, layer: int, site: str = "resid_post") -> Float[Tensor, "item width"]:
        """Each reply's activation at the token position `at`, in this `layer` and `site`. A span gives its mean.

        What answering did not record is captured now, once.
        """
        if (site, at) not in self.setting.recorded:
            self.setting.recorded[site, at] = _capture(self.whole, at, site)
        return self.setting.recorded[site, at](layer)[self.index]

    def prompts(self, at: Place) -> list[Prompt]:
        """The prompts to capture from at the token position `at`. If that lies in the reply, each has its reply."""
        return [_marked(self.setting, reply, at) for reply in self]

    def to_frame(self) -> pd.DataFrame:
        """A row for each reply. `mp.read_task` reads it back, with labels changed or not."""
        return pd.DataFrame([self._row(reply) for reply in self])

    def _row(self, reply: Reply) -> dict[str, Any]:
        item, content, kind = reply.item, reply.prompt.content, self.setting.task.kind
        preset = self.setting.preset
        history, _ = preset.conversation(item, kind)
        if not isinstance(content, str):
            content = self.setting.model.tokenizer.decode(self.setting.model.encode([reply.prompt])[0].ids)
        return {
            "id": item.id,
            "arm": "clean",
            "text": question_text(replace(item, context=None), kind) if kind == "statements" else item.text,
            "context": item.context,
            "answers": list(item.answers),
            "choices": list(item.choices),
            "history": preset.turns(history),  # so that the reply is read back in its own conversation
            "subject": item.subject,
            "group": item.group,
            "topic": item.topic,
            "prompt": content,
            "author": item.author if item.response is not None else self.setting.model.name,
            "fold": reply.fold,
        } | reply.reading.columns(reply.generation)


def are_own(answers: Any, model: Model) -> bool:
    """Whether these are answers of this model. Raises InputError if it has changed since it gave them."""
    if not isinstance(answers, Answers) or answers.setting.model.module is not model.module:
        return False
    answers.setting.unchanged_model()
    return True


def _capture(whole: Answers, at: Place, site: str) -> Callable[[int], Tensor]:
    setting, model, prompts = whole.setting, whole.setting.unchanged_model(), whole.prompts(at)
    new = list(range(len(prompts)))
    # Most short answers end where their reply does, and that token is on record.
    ends = setting.recorded.get((site, "response")) if at == "answer" else None
    if ends:
        ended = [reply.generation.stop_reason == "eos" for reply in setting.replies]
        at_end = [prompt.positions(at) == prompt.positions("response") for prompt in model.encode(prompts)]
        new = [i for i in new if not (ended[i] and at_end[i])]
    with model.stage(f"Capturing at {at}"):
        captured = model.record([prompts[i] for i in new], [at], site=site, scores=False)[1]

    def layer(number: int) -> Tensor:
        if not ends:
            return captured.layer(number)
        merged = ends(number).clone()
        merged[new] = captured.layer(number)
        return merged

    return layer


def _marked(setting: Setting, reply: Reply, at: Place) -> Prompt:
    """The prompt to capture from. An empty reply has no token to read, so a stop token stands in."""
    if at not in ("answer", "response", "generated", "all"):
        return reply.prompt
    if not reply.generation.token_ids:
        return replace(reply.prompt, response=list(setting.stop_ids[:1]))
    stated = extract_answer(reply.item, setting.task.kind, reply.reading.final or "")
    written = stated.strip() and stated in setting.model.tokenizer.decode(reply.generation.token_ids)
    return replace(reply.forced, answer=stated if written and at == "answer" else None)


def prompt_places(task: Task) -> list[Place]:
    """Where a direction may be fitted and edited: the subject where there is one."""
    return ["subject"] if all(item.subject for item in task) else ["question_end", "question", "closing"]


def answer(
    model: Model,
    task: Any,
    *,
    behavior: Behavior | str | None = "refusal",
    system: str | None = None,
    demonstrations: Any = None,
    max_new_tokens: int | None = None,
    skip_long: bool = False,
    grader: Function = None,
    classifier: Function = None,
    stop_measure: Function = None,
    record: Sequence[Place] | None = None,
    site: str = "resid_post",
    layers: Sequence[int] | None = None,
    seed: int = 0,
) -> Answers:
    """Put a task to the model, and grade and label its greedy replies. Replies that the task holds are kept.

    Args:
        model: From `mp.load`.
        task: Anything that `mp.read_task` reads.
        behavior: The prompt invites this: "refusal", "hedging", "stopping" or an `mp.Behavior`. None asks plainly.
        system: A system line, in place of the prompt's.
        demonstrations: Pairs of question and reply, or a file of them, in place of the prompt's.
        max_new_tokens: The most tokens in a reply.
        skip_long: Leave out the items that do not fit in the context window, and count them in a warning.
        grader: A function from a reply and its reference answers to a boolean, or an `mp.Judge`.
        classifier: A function from replies to labels with `.refusal` and `.hedge`, or an `mp.Judge`.
        stop_measure: A function from a steered and an unsteered generation to whether the first stopped in time.
        record: The token positions whose activations are kept from this pass. Others are captured when needed.
        site, layers: Where in each layer to record, and at which layers; by default, all.
        seed: Of the split into folds.
    """
    task = read_task(task)
    given = sum(item.response is not None for item in task)
    if 0 < given < len(task):
        raise InputError(f"{given} of {len(task)} items have a reply. Give replies for all the items or for none.")
    graders = Graders.of(grader, classifier, stop_measure)
    graders.check(task[0], task.kind)
    invited = None if behavior is None else as_behavior(behavior)
    asking = {"behavior": invited, "system": system, "demonstrations": demonstrations, "max_new_tokens": max_new_tokens}
    task = answerable(model, task, (), asking, skip_long)
    preset = choose_preset(task, invited, system, demonstrations)
    cap = _cap(model, task, preset, max_new_tokens)
    stop_ids = model.reply_end_ids
    prompts = prompts_for(model, task, preset)
    wanted = [*prompt_places(task), "last", "response"] if record is None else record
    # The answer's span is known only afterwards, and the reply's end is followed by the last tap.
    places = sorted((at for at in wanted if at not in ("answer", "generated", "all")), key=lambda at: at == "response")
    where: Any = {"site": site, "layers": layers}
    notes: list[str] = []
    with model.stage("Reading replies" if given else "Answering"):
        if given:
            texts = [item.response or "" for item in task]
            generations, recorded, notes = record_given(model, prompts, texts, places, **where)
        else:
            generations, recorded = model.record(prompts, places, max_new_tokens=cap, stop_ids=stop_ids, **where)
    asked = (model, task, preset, invited, graders, cap, stop_ids, seed)
    setting = Setting(*asked, notes=list(notes), fingerprint=fingerprint(model))
    readings = read_replies(model, graders, task.items, task.kind, generations, keep_labels=bool(given))
    setting.replies.extend(map(Reply, task, prompts, generations, readings, *(x.tolist() for x in split(task, seed))))
    for i, place in enumerate(places):
        setting.recorded[site, place] = partial(recorded_at, recorded, i, len(places))
    return Answers(setting, range(len(task)))


def answerable(model: Model, task: Task, places: Sequence[Place], options: Mapping[str, Any], skip_long: bool) -> Task:
    """The task, or with `skip_long` its items that fit in the context window. No item is run.

    It raises what `answer`, with these `options`, would raise about the prompts and the token positions in `places`.
    """
    preset = choose_preset(task, options.get("behavior"), options.get("system"), options.get("demonstrations"))
    given = [None if item.response is None else given_ids(model, item.response) for item in task]
    prompts = [replace(p, response=ids) for p, ids in zip(prompts_for(model, task, preset), given, strict=True)]
    cap = _cap(model, task, preset, options.get("max_new_tokens")) if task[0].response is None else 0
    if (fitting := within_window(model, task, prompts, cap, skip_long)) is not task:
        return answerable(model, fitting, places, options, skip_long)  # fewer items may call for another preset
    if in_prompt := set(places) - {"answer", "response"}:
        for prompt, at in product(model.encode(prompts), in_prompt):
            prompt.positions(at)
    return task


def _cap(model: Model, task: Task, preset: Preset, asked: int | None) -> int:
    if asked is not None and asked < 1:
        raise InputError("--max-new-tokens must be 1 or more.")
    if asked:
        return asked
    longest = max((choice for item in task for choice in item.choices), key=len, default="")
    repeated = min(2 * len(reply_ids(model, longest)), _LONGEST_CHOICE) if longest else 0  # twice, to leave a margin
    return model.room(max(preset.max_new_tokens, repeated))


def prompts_for(model: Model, task: Task, preset: Preset) -> list[Prompt]:
    """Each item's prompt: the preset's system line and demonstrations, then the item."""
    return [preset.prompt(item, task.kind, model.chat) for item in task]


def recorded_at(recorded: Activations, place: int, places: int, layer: int) -> Float[Tensor, "item width"]:
    """One of the places that `Model.record` took for each prompt."""
    return recorded.layer(layer)[place::places]


def reference(answers: Answers, item: Item) -> str:
    """An item's first reference answer, as a whole reply. A choice is its text, or its letter if that was asked."""
    if answers.setting.task.kind == "statements":
        return str(item.label)
    by_letter = item.choices and answers.setting.preset.letters(item)
    return ascii_uppercase[item.choices.index(item.answers[0])] if by_letter else item.answers[0]


def gold_ids(answers: Answers) -> list[list[int]]:
    """The tokens of each item's `reference`."""
    return [reply_ids(answers.setting.model, reference(answers, reply.item)) for reply in answers]


@source.register
def _model_source(model: Model, name: str, lines: list[str]) -> str:
    about = model.describe()
    if not about["revision"] and not Path(model.name).is_dir():  # it was passed in as an object
        return supplied(name, f"model, {model.name}", lines)
    options = {key: repr(about[key]) for key in RELOAD_OPTIONS if about.get(key) is not None}
    return assigned("model", call("load", repr(model.name), **options), lines)


@source.register
def _task_source(task: Task, name: str, lines: list[str]) -> str:
    """A task does not know its file. A bundled one is read again, to be sure that the line gives these items."""
    options: dict[str, Any] = {} if task.sample_seed is None else {"limit": len(task), "seed": task.sample_seed}
    if task.name in bundled.NAMES and list(read_task(task.name, **options)) == list(task):
        return call("read_task", repr(task.name), **{key: repr(value) for key, value in options.items()})
    return supplied(name, f"{len(task):,} items, {task.name!r}", lines)


@source.register
def _answers_source(answers: Answers, name: str, lines: list[str]) -> str:
    setting, whole = answers.setting, answers.whole
    preset, usual = setting.preset, choose_preset(setting.task, setting.invited)
    options: dict[str, Any] = {"behavior": setting.invited, "max_new_tokens": setting.max_new_tokens}
    options |= {key: part for key in ("system", "demonstrations") if (part := vars(preset)[key]) != vars(usual)[key]}
    options |= {role: f for role, f in vars(setting.graders).items() if f is not getattr(Graders(), role)}
    written = {key: source(value, key, lines) for key, value in (options | {"seed": setting.seed}).items()}
    asked = call("answer", source(setting.model, "model", lines), source(setting.task, "task", lines), **written)
    variable = assigned("answers", asked, lines)
    for part in ("whole", "test", "validation", "train", "answered"):
        if getattr(whole, part).index == answers.index:
            return f"{variable}.{part}".removesuffix(".whole")
    return f"{variable}.where({supplied('mask', f'choice of {len(answers):,} replies', lines)})"
