"""The labelled activations that each named direction is fitted on."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
from jaxtyping import Float
from torch import Tensor

from metaprobe.answers import Answers, Place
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
    own = isinstance(data, Answers) and data.setting.model.module is model.module and len(data) > 0
    if not (own or isinstance(data, Entities) or (isinstance(data, Task) and data.kind == "statements")):
        raise InputError(
            "Give this model's answers, a task of statements, entities from mp.read_entities, or directions."
        )


def contrasts(model: Model, data: Any, at: Place | None, layers: Sequence[int], seed: int) -> Iterator[Contrast]:
    if isinstance(data, Answers):
        yield from _of_answers(data, at)
    elif isinstance(data, Entities):
        labels = subjects.label_entities(data, subjects.quiz(model, data, "resid_post", layers[:1], seed, None))
        named, kept = (
            subjects.of_entities(model, data, labels, "resid_post", layers, "", seed),
            labels.status != "neither",
        )
        items, known, folds = list(compress(named.items, kept)), labels.status[kept] == "known", labels.fold[kept]
        rows = np.flatnonzero(kept).tolist()
        yield Contrast(
            "known", data.name, "subject", items, known.to_numpy(), folds.to_numpy(), lambda n: named.read(n)[rows]
        )
    else:  # only a whole statement is true or false
        found = of_statements(model, data, ["last"], seed=seed)[0]
        read = partial(found.read, "last")
        yield Contrast("truth", data.name, "last", found.items, found.labels, found.folds.folds, read)


def _of_answers(answers: Answers, at: Place | None) -> Iterator[Contrast]:
    task, graded = answers.setting.task, answers.answered
    place = at if at is not None else "subject" if all(item.subject for item in task) else "last"
    spoken = answers.where(reply.answered or reply.reading.refusal for reply in answers)
    for name, own, labels in (
        ("error", graded, graded.wrong),
        ("refusal", spoken, [reply.reading.refusal for reply in spoken]),
        ("hedging", graded, [reply.reading.hedge for reply in graded]),
    ):
        items, read = [reply.item for reply in own], partial(own.activations, place)
        yield Contrast(name, task.name, place, items, np.array(labels, dtype=bool), own.folds, read)
