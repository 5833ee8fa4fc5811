"""What a study was asked to do, and the steps that all studies take."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any

import numpy as np
from numpy.typing import ArrayLike

from metaprobe import provenance
from metaprobe.answers import Answers, Place, answer
from metaprobe.data.items import Item, Task
from metaprobe.data.readers.read import read_task, sources_of
from metaprobe.data.readers.records import Table
from metaprobe.data.readers.traces import Trace, marked_table, read_traces
from metaprobe.defaults import LARGER
from metaprobe.direction import Direction
from metaprobe.engine.model import Model
from metaprobe.errors import InputError, TooLittleData
from metaprobe.grading import code
from metaprobe.grading.execute import check_platform
from metaprobe.probes.crossfitted import CrossFittedProbe, failures, some_layers
from metaprobe.probes.examples import Examples
from metaprobe.report.builder import ResultBuilder
from metaprobe.studies import selection
from metaprobe.studies.steering import Arms, Readout, Target, claim_by_steering

Execute = Annotated[bool, "Grade MBPP or HumanEval by running the model's programs on this machine."]
LargerModel = Annotated[Any, "The model to route to, or 'none'. For a SmolLM2 chat model, by default the next size."]
Unanswerable = Annotated[Any, "Questions with a column 'answerable', such as SelfAware. By default, bundled ones."]


def turns(*texts: str) -> list[dict[str, str]]:
    """The user and the assistant in turn."""
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


def picked(flag: str, given: str, known: Sequence[str]) -> list[str]:
    names = [name.strip() for name in given.split(",")]
    if not set(names) <= set(known):
        raise InputError(f"--{flag} takes {' or '.join(known)}, or several joined by commas, not {given!r}.")
    return list(dict.fromkeys(names))


def one_of(flag: str, given: str, known: Sequence[str]) -> None:
    if given not in known:
        raise InputError(f"--{flag} is {' or '.join(known)}, not {given!r}.")


def at_least(least: int, **values: int) -> None:
    for name, value in values.items():
        if value < least:
            raise InputError(f"--{name.replace('_', '-')} must be {least} or more, not {value}.")


@dataclass(eq=False, kw_only=True)
class Study(ResultBuilder):
    """The model loads on first use, so that bad data is refused before it, and a table is analysed without it."""

    load: Callable[[Any], Model]  # the model under study for None, or another by its name
    data: Any
    limit: int | None
    seed: int
    reading: Mapping[str, Any]
    asking: Mapping[str, Any]
    stages: ExitStack = field(default_factory=ExitStack)
    rank: int = 0

    @cached_property
    def model(self) -> Model:
        model = self.other(None)
        self.rank = model.rank
        return model

    def other(self, name: Any) -> Model:
        """Its calls use the disk cache until the study ends."""
        model = self.load(name)
        self.stages.enter_context(model.stage("Studying"))
        return model

    def larger(self, name: Any) -> Model | None:
        name = name or LARGER.get(self.model.name, "none")
        return None if name == "none" else self.other(name)

    def task(self, default: Any, size: int, kinds: Sequence[str] | None = None) -> Task:
        """The user's data or the bundled, for the model to answer: `size` items, unless a limit says otherwise."""
        task = selection.to_answer(read_task(default if self.data is None else self.data, **self.reading))
        if kinds and task.kind not in kinds:
            raise InputError(f"This study needs data of kind {' or '.join(kinds)}, and {task.name} is {task.kind}.")
        return self.sample(task, size)

    def task_or_code(self, default: Any, size: int, execute: bool) -> tuple[Task, dict[str, Any]]:
        """Also the options under which to answer it, which for a code task run the model's programs."""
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
        """The user's data as it stands, if it is one table with any of these columns."""
        sources = [] if self.data is None else sources_of(self.data)
        return marked_table(sources[0], columns, self.reading) if len(sources) == 1 else None

    def traces(self, table: Table, need: str, size: int) -> tuple[Task, list[Trace]]:
        """Those that bring their own confidences cost nothing, and are all used."""
        found = {trace.item.id: trace for trace in read_traces(table, need, self.reading.get("group"))}
        task = Task(table.name, "questions", [trace.item for trace in found.values()], table.notes)
        task = self.sample(task, len(task) if need == "confidence" or any(t.states for t in found.values()) else size)
        return task, [found[item.id] for item in task]

    def sample(self, task: Task, size: int) -> Task:
        sampled = read_task(selection.by_id(task), limit=size if self.limit is None else self.limit, seed=self.seed)
        return replace(sampled, notes=task.notes) if self.data is None else sampled  # a default size is no news

    def answer(self, task: Task, record: Sequence[Place] = (), **own: Any) -> Answers:
        """Plain answers. The user's prompt and rules come before the study's `own`."""
        model: Model = own.pop("model", None) or self.model
        asked = {name: value for name, value in self.asking.items() if value is not None}
        options: dict[str, Any] = {"behavior": None, "record": record, "layers": some_layers(model), "seed": self.seed}
        answers = answer(model, task, **options | own | asked)
        if "model" not in self.provenance:
            self.begin(answers)
        return answers

    def again(self, answers: Answers, items: Sequence[Item], record: Sequence[Place] = (), **own: Any) -> Answers:
        """The answers to a variant of each item, in its original's group and fold and by default in its prompt."""
        setting = answers.setting
        model, preset, graders = own.pop("model", setting.model), setting.preset, setting.graders
        options: dict[str, Any] = {"behavior": None, "grader": graders.grader, "classifier": graders.classifier}
        options |= vars(preset) | {"max_new_tokens": setting.max_new_tokens}
        task = replace(setting.task, items=items, notes=(), kind=own.pop("kind", setting.task.kind))
        found = answer(model, task, record=record, layers=some_layers(model), **options | own)
        replies = [replace(new, group=old.group, fold=old.fold) for new, old in zip(found, answers, strict=True)]
        found.setting.replies[:] = replies
        return Answers(found.setting, found.index)

    def begin(self, answers: Answers) -> "Study":
        """Record the model, prompt and data of these answers as the study's own, with their warnings."""
        self.provenance |= provenance.of_answers(answers)
        self.warnings += answers.warnings
        return self

    def begin_on_records(self, task: Task, runs_model: bool) -> "Study":
        """The same, for a study of work that was recorded elsewhere."""
        self.warnings += task.notes
        if runs_model:
            self.provenance |= provenance.of_task(self.model, task, self.seed)
            self.warnings.append(f"The work is another's, so {self.model.name} and its probe judge it from outside.")
        else:
            self.provenance |= {"model": "recorded replies"} | provenance.of_data(task, self.seed)
        return self

    def keep(self, answers: Answers, mask: Iterable[bool], why: str) -> Answers:
        """The replies that `mask` marks. A warning counts the others, "which `why`"."""
        kept = answers.where(mask)
        if len(kept) < len(answers):
            self.warnings.append(f"Left out {len(answers) - len(kept):,} of {len(answers):,} replies, which {why}.")
        return kept

    @contextmanager
    def checking(self, *checks: str) -> Iterator[None]:
        """If the block meets `TooLittleData`, those of these checks that it has not claimed are marked untested."""
        try:
            yield
        except TooLittleData as shortage:
            self.untested(str(shortage), *(check for check in checks if check not in self.sentences))

    def probe(
        self, data: Answers | Examples, at: Place = "response", outputs: Mapping[str, np.ndarray] | None = None
    ) -> CrossFittedProbe:
        """Cross-fit a probe for failure. With too few failures or successes, raise `TooLittleData`.

        Args:
            data: Answers, of which every one that is not right counts as a failure, or examples with other labels.
            at: The token position to read.
            outputs: Token-probability scores to stack the probe with, as a monitor does.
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
        claim_by_steering(self, model or self.model, direction, targets, readouts, act, self.seed, variant)
