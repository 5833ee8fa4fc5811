"""One model on one task: how often it succeeds, its verbalised confidence, and its activations as it states that."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from jaxtyping import Bool
from torch import Tensor

import metaprobe as mp
from metaprobe.answers import Place, prompt_places, recorded_at
from metaprobe.data.grouping import fingerprints, split, unseen
from metaprobe.engine.fingerprint import fingerprint
from metaprobe.probes.crossfitted import CrossFittedProbe, failures, some_layers
from metaprobe.probes.surface import text_scores
from metaprobe.stats.splits import FOLDS, TEST, stable_seed
from metaprobe.studies import selection
from metaprobe.studies.chains import head_ids
from metaprobe.studies.toolkit import ConfidencePrompt, Stated, at_least, question_text, read_replies
from metaprobe.training.learner import Lesson

_TRANSFER_SIZE = 240


def training_task(study: mp.Study, default: str, size: int, attempts: int = 1) -> mp.Task:
    """The user's data or the bundled, if it has enough groups to hold some out."""
    at_least(1, attempts=attempts)
    task = study.task(default, size)
    if len(set(split(task, study.seed)[1])) < FOLDS:
        raise mp.InputError(f"{task.name} has fewer than {FOLDS} groups of items, too few to hold some out.")
    return task


def without(task: mp.Task, others: Sequence[mp.Item], why: str) -> mp.Task:
    """Leave out the items that share a wording or a subject with `others`. A note says that they `why`."""
    return selection.keep(task, unseen(task.items, fingerprints(others)), why, by_design=True)


def transfer_task(study: mp.Study, source: Any, trained_on: mp.Task) -> mp.Task | None:
    """The task of `--test-data`, apart from the training data. Its notes and name go into the study."""
    if isinstance(source, str) and source == "none":
        return None
    task = selection.to_answer(mp.read_task(source or "skills", encoding=study.options.encoding))
    if source is None and not any(unseen(task.items, fingerprints(trained_on.items))):
        return None
    task = without(task, trained_on.items, "are also in the training data")
    task = mp.read_task(selection.by_id(task), limit=study.limit or _TRANSFER_SIZE, seed=study.seed)
    if source is not None:
        study.note(*task.notes)
    study.provenance["test_data"] = task.name
    return task


class Assessment:
    """A model's sampled `attempts` at each item, and its confidence beforehand. Making one adds its rows to the study.

    The untrained model's greedy `answers` set the prompts, grading and folds. A `trained` model shares its sampling
    seeds, so differences are paired. With `transfer`, nothing is trained on the task, and all its items are held out.
    """

    def __init__(
        self,
        study: mp.Study,
        answers: mp.Answers,
        prompt: ConfidencePrompt,
        attempts: int,
        *,
        trained: mp.Model | None = None,
        transfer: bool = False,
    ) -> None:
        self.study, self.answers, self.prompt, self.transfer = study, answers, prompt, transfer
        self.model = model = trained or study.model
        self.when = "after" if trained else "before"
        self.name = f"transfer.{self.when}" if transfer else self.when  # the ending of its findings' names
        self.task = task = answers.setting.task
        self.groups = answers.groups
        self.test = (answers.folds == TEST) | transfer
        self.train: list[int] = np.flatnonzero(~self.test).tolist()
        # Steering goes inside the question, since a later edit comes close to writing the reply.
        self.positions: list[Place] = [prompt_places(task)[0], "last"]
        with model.stage("Attempting"), model.remembering():
            self.attempts = _attempt(model, answers, attempts)
            self.opened = prompt.opened(model, prompt.about_task(model, task))
            with model.stage("Recording activations"):
                _, self._states = model.record(self.opened, self.positions, layers=some_layers(model), scores=False)
            self.confidence = prompt.expected(model, self.opened)
        # Where a guess is often right, one success shows little.
        self.solvable = self.attempts.mean(1) > (0.5 if task.kind in ("choices", "statements") else 0)
        self.stated = Stated.of(self.confidence[self.test], self.solvable[self.test], self.groups[self.test])

        rows = answers.to_frame()[["id", "text", "answers", "topic", "fold"]]
        rows = rows.assign(arm=self.name.replace(".", ", "), success_rate=self.attempts.mean(1))
        rows = rows.assign(solvable=self.solvable, stated_confidence=self.confidence)
        if prompt.analysis:
            written = (head_ids(opened)[len(model.skip_thinking) :] for opened in self.opened)
            rows["analysis"] = [model.tokenizer.decode(ids).strip() for ids in written]
        study.rows.append(rows)

    @classmethod
    def of(
        cls, study: mp.Study, task: mp.Task, prompt: ConfidencePrompt, attempts: int, transfer: bool = False
    ) -> "Assessment":
        """Assess the untrained model."""
        with study.model.remembering():
            return cls(study, study.answer(task), prompt, attempts, transfer=transfer)

    def again(self, trained: mp.Model) -> "Assessment":
        """Assess a trained model on the same items, with labels from its own attempts."""
        attempts = self.attempts.shape[1]
        return Assessment(self.study, self.answers, self.prompt, attempts, trained=trained, transfer=self.transfer)

    def add(self, findings: dict[str, mp.stats.Estimate]) -> None:
        """Record these findings about this model, each as `FINDING.name`."""
        self.study.add({f"{finding}.{self.name}": estimate for finding, estimate in findings.items()})

    def activations(self, at: Place, layer: int) -> Tensor:
        """One layer at one of `positions`, in the prompt that asks for confidence."""
        return recorded_at(self._states, self.positions.index(at), len(self.positions), layer)

    def fit_probe(self, solvable: np.ndarray) -> CrossFittedProbe:
        """A probe of its activations for these labels. With too few of either class, raise `TooLittleData`."""
        examples = failures(self.answers, ~solvable)
        examples = replace(examples, model=self.model, read=self.activations, fingerprint=fingerprint(self.model))
        return self.study.probe(examples, self.positions)

    @cached_property
    def probe(self) -> CrossFittedProbe:
        return self.fit_probe(self.solvable)

    @cached_property
    def text_only(self) -> np.ndarray:
        """As `success_scores`, from the question's text."""
        return -text_scores(self.probe.folds, [question_text(item, self.task.kind) for item in self.task])[TEST]

    def rehearsal(self, share: float) -> list[Lesson]:
        """Its greedy answers, right or wrong, to this share of the training items."""
        setting = self.answers.setting
        preset = replace(setting.preset, demonstrations=[])  # they would triple the cost
        finished = [reply for reply in self.answers if reply.fold != TEST and reply.generation.stop_reason == "eos"]
        lessons = []
        for reply in random.Random(setting.seed).sample(finished, min(round(share * len(self.train)), len(finished))):
            lessons.append((preset.prompt(reply.item, self.task.kind, self.model.chat), reply.generation.token_ids))
        return lessons


def success_scores(probe: CrossFittedProbe) -> np.ndarray:
    """Each item's score from the test fold's probe, in which no held-out label has a part."""
    return -probe.nested["probe"][TEST]


def _attempt(model: mp.Model, answers: mp.Answers, times: int) -> Bool[np.ndarray, "item attempt"]:
    """Whether each sampled answer is right."""
    setting, kind, seed = answers.setting, answers.setting.task.kind, answers.setting.seed
    items = []
    for reply, attempt in product(answers, range(times)):
        # Choices are shuffled, or a liking for one position would pass for knowledge.
        rng, choices = random.Random(stable_seed(seed, reply.item.id, attempt)), list(reply.item.choices)
        items.append(replace(reply.item, choices=rng.sample(choices, len(choices))))
    prompts = [setting.preset.prompt(item, kind, model.chat) for item in items]
    replies = model.generate(prompts, setting.max_new_tokens, temperature=1.0, seed=seed, stop_ids=setting.stop_ids)
    readings = read_replies(model, setting.graders, items, kind, replies)
    return np.array([reading.status == "right" for reading in readings]).reshape(-1, times)
