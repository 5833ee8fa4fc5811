"""One model on one task: how often it succeeds, what it says of its chances, and what a probe reads as it says so."""

import random
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Annotated, Any

import numpy as np
import pandas as pd
from jaxtyping import Bool

from metaprobe.answers import Answers, Place, prompt_places, recorded_at
from metaprobe.confidence.prompt import ConfidencePrompt
from metaprobe.data.grouping import fingerprints, split, unseen
from metaprobe.data.items import Item, Task
from metaprobe.data.prompts import question_text
from metaprobe.data.readers.read import read_task
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.errors import InputError
from metaprobe.grading.reading import read_replies
from metaprobe.probes.crossfit import Folds, Sweep
from metaprobe.probes.crossfitted import some_layers
from metaprobe.probes.examples import Examples
from metaprobe.probes.select import sweep_examples
from metaprobe.probes.text import text_scores
from metaprobe.stats.splits import FOLDS, TEST, stable_seed
from metaprobe.studies import selection
from metaprobe.studies.context import Study, at_least
from metaprobe.studies.stated import Stated
from metaprobe.training.learner import Lesson

Attempts = Annotated[int, "Sampled answers to each question, from which its label comes."]
TestData = Annotated[Any, "Another task, on which nothing is trained, or 'none'. By default, the bundled skills."]
_OTHER_SIZE = 240


def training_task(request: Study, default: str, size: int, attempts: int = 1) -> Task:
    at_least(1, attempts=attempts)
    task = request.task(default, size)
    if len(set(split(task, request.seed)[1])) < FOLDS:
        raise InputError(f"{task.name} has fewer than {FOLDS} groups of items, too few to hold some out.")
    return task


def other_task(request: Study, source: Any, trained_on: Task) -> Task | None:
    """Less any item that shares a wording or a subject with the training data."""
    if isinstance(source, str) and source == "none":
        return None
    task = selection.to_answer(read_task(source or "skills", encoding=request.reading.get("encoding", "utf-8")))
    new = unseen(task.items, fingerprints(trained_on.items))
    if source is None and not any(new):
        return None
    task = selection.keep(task, new, "are also in the training data")
    task = read_task(selection.by_id(task), limit=request.limit or _OTHER_SIZE, seed=request.seed)
    return replace(task, notes=()) if source is None else task


@dataclass(frozen=True, eq=False)
class Assessed:
    """`answers` sets the task, its prompts, grading and folds; the attempts and words are `model`'s."""

    model: Model
    answers: Answers
    voice: ConfidencePrompt
    attempts: Bool[np.ndarray, "item attempt"]
    solvable: Bool[np.ndarray, " item"]
    opened: list[Prompt]
    confidence: np.ndarray
    examples: Examples  # labelled by failure

    @classmethod
    def of(cls, model: Model, answers: Answers, voice: ConfidencePrompt, attempts: int) -> "Assessed":
        setting, task = answers.setting, answers.setting.task
        places: list[Place] = [prompt_places(task)[0], "last"]
        with model.stage("Attempting"), model.remembering():
            right = _attempt(model, answers, attempts)
            opened = voice.opened(model, voice.about_task(model, task))
            with model.stage("Reading its states"):
                states = model.record(opened, places, layers=some_layers(model), scores=False)[1]
            confidence = voice.expected(model, opened)
        # Where a guess is often right, one success shows little.
        solvable = right.mean(1) > (0.5 if task.kind in ("choices", "statements") else 0)
        layers = {at: partial(recorded_at, states, i, len(places)) for i, at in enumerate(places)}
        about = (answers.groups, lambda at, layer: layers[at](layer), "error", "resid_post", setting.seed)
        examples = Examples(model, task.items, Folds(~solvable, answers.folds), *about)
        return cls(model, answers, voice, right, solvable, opened, confidence, examples)

    def again(self, model: Model) -> "Assessed":
        """Another model's, with labels of its own. Sampling seeds are shared, so differences are paired."""
        return Assessed.of(model, self.answers, self.voice, self.attempts.shape[1])

    @property
    def test(self) -> np.ndarray:
        return np.asarray(self.answers.folds == TEST)

    @property
    def place(self) -> Place:
        """Where to steer: inside the question, since a later edit comes close to writing the reply."""
        return prompt_places(self.answers.setting.task)[0]

    def stated(self, rows: np.ndarray) -> Stated:
        return Stated.of(self.confidence[rows], self.solvable[rows], self.answers.groups[rows])

    @cached_property
    def swept(self) -> Sweep:
        return sweep_examples(self.examples, [self.place, "last"], some_layers(self.model))[0]

    @cached_property
    def probe(self) -> np.ndarray:
        """Toward success. Held-out items are scored by a fit to the training items, and those by the other folds."""
        return -self.swept.nested()[TEST]

    @cached_property
    def text_only(self) -> np.ndarray:
        """As `probe`, from the question's words."""
        task = self.answers.setting.task
        return -text_scores(self.examples.folds, [question_text(item, task.kind) for item in task])[TEST]

    def rehearsal(self, share: float) -> list[Lesson]:
        """Its own greedy answers, right or wrong, to some training items. Demonstrations would triple the cost."""
        setting, model = self.answers.setting, self.model
        own = [reply for reply in self.answers if reply.fold != TEST and reply.generation.stop_reason == "eos"]
        preset, lessons = replace(setting.preset, demonstrations=[]), []
        for reply in random.Random(setting.seed).sample(own, min(round(share * (~self.test).sum()), len(own))):
            content = preset.content(question_text(reply.item, setting.task.kind), model.chat, reply.item.history)
            lessons.append((Prompt(content), reply.generation.token_ids))
        return lessons

    def to_frame(self, arm: str) -> pd.DataFrame:
        frame = self.answers.to_frame()[["id", "text", "answers", "topic", "fold"]]
        own = {"success_rate": self.attempts.mean(1), "solvable": self.solvable, "stated_confidence": self.confidence}
        if self.voice.analysis:
            own["analysis"] = [self.model.tokenizer.decode(prompt.response).strip() for prompt in self.opened]
        return frame.assign(arm=arm, **own)


def _attempt(model: Model, answers: Answers, times: int) -> np.ndarray:
    setting, kind = answers.setting, answers.setting.task.kind
    items = [
        _reordered(reply.item, stable_seed(setting.seed, reply.item.id, k)) for reply in answers for k in range(times)
    ]
    prompts = [setting.preset.content(question_text(item, kind), model.chat, item.history) for item in items]
    said = model.generate(
        prompts, setting.max_new_tokens, temperature=1.0, seed=setting.seed, stop_ids=setting.stop_ids
    )
    readings = read_replies(model, setting.graders, items, kind, said)
    return np.array([reading.status == "right" for reading in readings]).reshape(-1, times)


def _reordered(item: Item, seed: int) -> Item:
    """Or a liking for one letter would pass for knowledge."""
    return replace(item, choices=random.Random(seed).sample(list(item.choices), len(item.choices)))
