"""`mp.Study`: a model, its data, and the steps that all studies take."""

import inspect
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from metaprobe import provenance
from metaprobe.answers import Answers, Place, answer
from metaprobe.causal.cases import Cases, swap_cases
from metaprobe.data.items import Item, Task
from metaprobe.data.readers.read import read_task, sources_of
from metaprobe.data.readers.records import Table
from metaprobe.data.readers.traces import Trace, marked_table, read_traces
from metaprobe.data.window import without_long
from metaprobe.defaults import LARGER
from metaprobe.direction import Direction, against
from metaprobe.engine.model import Model
from metaprobe.errors import InputError, MissingAbility, TooLittleData
from metaprobe.grading import code
from metaprobe.grading.execute import check_platform
from metaprobe.probes.crossfitted import CrossFittedProbe, failures, some_layers
from metaprobe.probes.examples import Examples
from metaprobe.report import Check, Result
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats import Estimate
from metaprobe.studies import selection, swapping
from metaprobe.studies.options import StudyInputs, check_known
from metaprobe.studies.runner import answer_options, constructor, load_model, load_other
from metaprobe.studies.steering import Arms, Readout, Target, claim_by_steering

_ANSWER_OPTIONS = [name for name in inspect.signature(answer).parameters if name not in ("task", "record")]


def turns(*texts: str) -> list[dict[str, str]]:
    """The user and the assistant in turn."""
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


class Study(ResultBuilder):
    """A model and its data, the steps that a study takes on them, and the report that it builds.

    Make one in a notebook, or get one as the first argument of your `run` under `mp.study`. The model loads on first
    use, so bad data is refused before it. Inside `with study:`, every call of the model uses the disk cache, and the
    weights must stay as they are.
    """

    @constructor(StudyInputs)
    def __init__(self, options: StudyInputs) -> None:
        """Start a study with no findings."""
        super().__init__()
        self.options = options
        self.data, self.limit, self.seed = options.data, options.limit, options.seed
        self.reading = options.reading
        self.asking = answer_options(options)
        self.too_long: set[str] = set()  # the items that did not fit in an earlier attempt at the study, by name
        self._stages: ExitStack | None = None
        self._first_answers: Answers | None = None

    def __enter__(self) -> Self:
        self._stages = ExitStack()
        if "model" in vars(self):
            self._staged(self.model)
        return self

    def __exit__(self, *_: object) -> None:
        if self._stages:
            self._stages.close()
        self._stages = None

    def __repr__(self) -> str:
        return f"<Study of {self.subject}: {len(self.findings)} findings>"

    @property
    def subject(self) -> str:
        """The model and the data in words, as far as they have been used."""
        return " on ".join(self.provenance[key] for key in ("model", "data") if key in self.provenance) or "no answers"

    @cached_property
    def model(self) -> Model:
        """The model under study."""
        return self._staged(load_model(self.options, self.options.model))

    def other(self, name: Any) -> Model:
        """Load a second model on the same device. `name` is whatever `mp.load` takes."""
        return self._staged(load_other(self.options, name))

    def _staged(self, model: Model) -> Model:
        if self._stages:
            self._stages.enter_context(model.stage("Studying"))
        return model

    def larger(self, name: Any) -> Model | None:
        """Load the model `name` to route to, unless it is "none". None means the next size of a SmolLM2 chat model."""
        name = name or LARGER.get(self.model.name, "none")
        return None if name == "none" else self.other(name)

    def task(self, default: Any = "facts", size: int | None = None, kinds: Sequence[str] | None = None) -> Task:
        """Read the user's data, or else `default`, leaving out the items that cannot be graded.

        It is sampled to the user's limit, or else to `size`. With `kinds`, such as ["numeric"], others are refused.
        """
        task = selection.to_answer(
            read_task(default if self.data is None else self.data, **self.reading, seed=self.seed)
        )
        if kinds and task.kind not in kinds:
            raise InputError(f"This study needs data of kind {' or '.join(kinds)}, and {task.name} is {task.kind}.")
        return self.sample(task, size)

    def task_or_code(self, default: Any, size: int, execute: bool) -> tuple[Task, dict[str, Any]]:
        """Like `task` with this `default` and `size`, but also read MBPP or HumanEval, and give options for `answer`.

        Grading those runs the model's programs, so they are refused without `execute`.
        """
        if not (table := self.records(*code.COLUMNS)):
            return self.task(default, size), {}
        task = self.sample(code.read_code(table), size)
        if not execute:
            raise InputError(
                f"{task.name} holds code tasks, which are graded by running what the model writes. That can harm this "
                "machine. To accept the risk, pass --allow-code-execution."
            )
        check_platform()
        if not self.model.chat:
            raise InputError("Code tasks need a chat model: a base model's reply ends at its first line break.")
        return task, code.asking()

    def records(self, *columns: str) -> Table | None:
        """The user's data as it stands, if it is one table with at least one of these `columns`."""
        sources = [] if self.data is None else sources_of(self.data)
        return marked_table(sources[0], columns, self.reading) if len(sources) == 1 else None

    def traces(self, table: Table, need: str, size: int) -> tuple[Task, list[Trace]]:
        """Read recorded work from a `table` that `records` gave. Each trace must have the field `need`.

        They are sampled to `size`, unless they bring their own confidences and so cost nothing.
        """
        by_id = {trace.item.id: trace for trace in read_traces(table, need, self.options.group)}
        task = Task(table.name, "questions", [trace.item for trace in by_id.values()], table.notes)
        free = need == "confidence" or any(trace.states for trace in by_id.values())
        task = self.sample(task, None if free else size)
        return task, [by_id[item.id] for item in task]

    def sample(self, task: Task, size: int | None) -> Task:
        """Draw the user's limit of items from `task`, or else `size` or all, by the seed and not the file's order."""
        sampled = read_task(selection.by_id(task), limit=size if self.limit is None else self.limit, seed=self.seed)
        if self.data is None:  # a default size is no news
            sampled = replace(sampled, notes=task.notes)
        return without_long(sampled, self.too_long)

    def answer(self, task: Task | None = None, record: Sequence[Place] = (), **options: Any) -> Answers:
        """Have the model answer `task`, by default `self.task()`, and grade it. The first call sets the provenance.

        Activations at the positions in `record` are kept from this pass, and others are captured when needed. `options`
        are those of `mp.answer`, or another `model`, and yield to the user's own prompt and graders. With no
        `behavior`, the prompt asks for plain answers.
        """
        check_known("Study.answer", options, _ANSWER_OPTIONS)
        task = self.task() if task is None else task
        model: Model = options.pop("model", None) or self.model
        usual: dict[str, Any] = {"behavior": None, "record": record, "layers": some_layers(model), "seed": self.seed}
        usual["skip_long"] = self.options.skip_long
        answers = answer(model, without_long(read_task(task), self.too_long), **usual | options | self.asking)
        if "model" not in self.provenance:
            self.begin(answers)
        return answers

    def again(self, answers: Answers, items: Sequence[Item], record: Sequence[Place] = (), **options: Any) -> Answers:
        """Have the model answer `items`, a variant of each of `answers`, which keeps its original's group and fold.

        `record` and `options` are as for `answer`, and the latter may name another `kind` of task. The prompt and
        graders are by default those of `answers`.
        """
        check_known("Study.again", options, [*_ANSWER_OPTIONS, "kind"])
        setting = answers.setting
        model = options.pop("model", None) or setting.unchanged_model()
        task = replace(setting.task, items=items, notes=(), kind=options.pop("kind", setting.task.kind))
        graders = setting.graders
        usual: dict[str, Any] = {"behavior": None, "grader": graders.grader, "classifier": graders.classifier}
        usual |= vars(setting.preset) | {"max_new_tokens": setting.max_new_tokens}
        variants = answer(model, task, record=record, layers=some_layers(model), **usual | options)
        pairs = zip(variants, answers, strict=True)
        variants.setting.replies[:] = [replace(new, group=old.group, fold=old.fold) for new, old in pairs]
        return Answers(variants.setting, variants.index)

    def begin(self, answers: Answers) -> "Study":
        """Record the model, prompt and data of `answers` as the study's own, with their warnings and notes."""
        self.provenance |= provenance.of_answers(answers)
        self.warnings += answers.warnings
        self.notes += answers.notes
        self._first_answers = answers
        return self

    def begin_on_records(self, task: Task, runs_model: bool) -> None:
        """Like `begin`, for a `task` recorded elsewhere. `runs_model` says whether the study's model reads it."""
        self.note(*task.notes)
        if runs_model:
            self.provenance |= provenance.of_task(self.model, task, self.seed)
            self.warnings.append(f"The work is another's, so {self.model.name} and its probe judge it from outside.")
        else:
            self.provenance |= {"model": "recorded replies"} | provenance.of_data(task, self.seed)

    def keep(self, answers: Answers, mask: Iterable[bool], why: str) -> Answers:
        """The `answers` where `mask` holds. A warning counts the others, and says `why`, as in "gave no answer"."""
        kept = answers.where(mask)
        if len(kept) < len(answers):
            self.warnings.append(f"Left out {len(answers) - len(kept):,} of {len(answers):,} replies, which {why}.")
        return kept

    @contextmanager
    def checking(self, *checks: str) -> Iterator[None]:
        """On `TooLittleData`, end only the block, and mark as untested those `checks` that are not yet claimed."""
        try:
            yield
        except TooLittleData as shortage:
            unclaimed = [check for check in checks if check not in self.sentences]
            self.untested(str(shortage), *unclaimed, unable=isinstance(shortage, MissingAbility))

    def probe(
        self,
        data: Answers | Examples,
        at: Place | Sequence[Place] = "response",
        outputs: Mapping[str, np.ndarray] | None = None,
    ) -> CrossFittedProbe:
        """Cross-fit a probe for failure. With too few failures or successes, raise `TooLittleData`.

        `data` is answers, of which all but the right ones are failures, or examples with other labels. `at` is a token
        position, or several to choose among. `outputs` are token-probability scores to stack it with, as in a monitor.
        """
        examples = failures(data) if isinstance(data, Answers) else data
        if examples.skip_reason:
            raise TooLittleData(examples.skip_reason)
        return CrossFittedProbe.of(examples, at, outputs)

    def test(
        self,
        direction: Direction | None,
        targets: Sequence[Target],
        readouts: Mapping[str, Readout],
        act: Callable[[Arms], Mapping[str, ArrayLike]],
        *,
        model: Model | None = None,
        variant: str = "",
    ) -> None:
        """Steer a direction under every control, and claim each readout by its name.

        Args:
            direction: Such as `probe.direction`. With None, the readouts are marked untested.
            targets: For each held-out item, the token to edit and those that its random position is drawn from.
            readouts: By check, how to read a behaviour's log-odds under edits.
            act: Generates under some arms, and gives flags `[arm, item]` by name, among them "degenerate".
            model: The model to edit, if it is not the study's.
            variant: A word that tells this test's descriptive findings and figures from those of the study's others.
        """
        model = model or self.model
        if direction is not None and (found := against(direction, model)).other_model:
            self.warnings.append(
                f"{found.notes[0]} Strengths are in that model's activation norms, unless you pass "
                "direction.carried_to(model, prompts)."
            )
        claim_by_steering(self, model, direction, targets, readouts, act, self.seed, variant)

    def swap(
        self,
        cases: Cases,
        behavior: str,
        *,
        sign: int = 1,
        at: Place | None = None,
        strata: Sequence[Hashable] | None = None,
        others: Sequence[Sequence[int]] | None = None,
    ) -> None:
        """Claim `used_by_model` by the interchange, as the audit does. With too few pairs, raise `TooLittleData`.

        Args:
            cases: From `toolkit.Cases.of`: the prompts at which the model chooses, and how to read its choice.
            behavior: What the log-odds are of, such as "revising".
            sign: 1 if failure should raise them, or 0 if it may move them either way.
            at: Which of the cases' tokens to edit. By default it is chosen on the validation split.
            strata: For each case, what its donor must share with it. By default, the topic.
            others: For each case, the tokens to draw its random position from. By default, the question's and reply's.
        """
        strata = [reply.item.topic for reply in cases.answers] if strata is None else strata
        others = swapping.free_tokens(cases) if others is None else others
        swapping.claim_use(self, cases, swap_cases(cases, strata, others, sign, at), behavior)

    def require(self, name: str, measured: Estimate, able: bool, lacking: str) -> None:
        """Record `measured` as the finding `ability.` and its `name`. Unless the model is `able`, end the block.

        `checking` then marks its checks as untested, with the sentence `lacking` as the reason.
        """
        self.findings[f"ability.{name}"] = measured
        if not able:
            raise MissingAbility(lacking)

    def result(
        self, command: str = "study", title: str = "", *, checks: Mapping[str, Check | str] | None = None
    ) -> Result:
        """The findings so far, to show or to save. If the study added no rows, the items are its first answers.

        Comparisons and scorecards tell runs apart by `command`. The default `title` names the model and the data.
        `checks` gives each main claim's question or `mp.Check`, by name; without it, every claim is a main one.
        """
        builder = ResultBuilder(**{part.name: copy(getattr(self, part.name)) for part in fields(ResultBuilder)})
        if not builder.rows and self._first_answers is not None:
            builder.rows.append(self._first_answers.to_frame())
        if checks:
            builder = builder.with_questions(checks)
        return builder.result(command, title or f"A study of {self.subject}")
