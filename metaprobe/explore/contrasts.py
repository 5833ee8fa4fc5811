"""The labelled activations that each named direction is fitted on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor

from metaprobe.answers import Answers, Place, are_own
from metaprobe.data.items import Item, Task
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.probes.examples import of_statements
from metaprobe.sae import subjects
from metaprobe.sae.entities import Entities

# The two classes, and where they come from. A direction points toward the first.
KINDS = {
    "truth": ("true", "false", "statements"),
    "error": ("wrong", "right", "answers"),
    "known": ("known", "unknown", "entities"),
    "refusal": ("refused", "answered", 'answers with behavior="refusal"'),
    "hedging": ("hedged", "plain", 'answers with behavior="hedging"'),
}


@dataclass(frozen=True, eq=False)
class Contrast:
    name: str
    data: str
    at: Place
    items: Sequence[Item]
    labels: np.ndarray
    folds: np.ndarray
    read: Callable[[int], Float[Tensor, "item width"]]


def check(model: Model, data: Any) -> None:
    answered = are_own(data, model) and len(data) > 0
    if not (answered or isinstance(data, Entities) or (isinstance(data, Task) and data.kind == "statements")):
        kinds = "this model's answers, a task of statements, entities from mp.read_entities, or directions"
        raise InputError(f"Give {kinds}.")


def contrasts(model: Model, data: Any, at: Place | None, layers: Sequence[int], seed: int) -> Iterator[Contrast]:
    if isinstance(data, Answers):
        yield from _of_answers(data, at)
    elif isinstance(data, Entities):
        yield _of_entities(model, data, layers, seed)
    else:  # only a whole statement is true or false
        examples = of_statements(model, data, ["last"], seed=seed)[0]
        read = partial(examples.read, "last")
        yield Contrast("truth", data.name, "last", examples.items, examples.labels, examples.folds.folds, read)


def _of_entities(model: Model, entities: Entities, layers: Sequence[int], seed: int) -> Contrast:
    labels = subjects.label_entities(entities, subjects.quiz(model, entities, "resid_post", layers[:1], seed, None))
    named = subjects.of_entities(model, entities, labels, "resid_post", layers, lead="", seed=seed)
    rows = np.flatnonzero(labels.status != "neither").tolist()
    items = [named.items[row] for row in rows]
    known, folds = named.contrast.labels[rows], labels.fold.to_numpy()[rows]
    return Contrast("known", entities.name, "subject", items, known, folds, read=lambda n: named.read(n)[rows])


def _of_answers(answers: Answers, at: Place | None) -> Iterator[Contrast]:
    task, graded = answers.setting.task, answers.answered
    position = at if at is not None else "subject" if all(item.subject for item in task) else "last"
    spoken = answers.where(reply.answered or reply.reading.refusal for reply in answers)
    for name, replies, labels in (
        ("error", graded, graded.wrong),
        ("refusal", spoken, [reply.reading.refusal for reply in spoken]),
        ("hedging", graded, [reply.reading.hedge for reply in graded]),
    ):
        items, read = [reply.item for reply in replies], partial(replies.activations, position)
        yield Contrast(name, task.name, position, items, np.array(labels, dtype=bool), replies.folds, read)
