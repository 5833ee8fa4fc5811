"""What a probe is fitted on: a model's answers, labelled by error, or statements, labelled by truth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from jaxtyping import Float
from torch import Tensor

from metaprobe.answers import Answers, Place, recorded_at
from metaprobe.data.grouping import split
from metaprobe.data.items import Item, Task
from metaprobe.engine.model import Model, Scores
from metaprobe.engine.prompts import Prompt
from metaprobe.probes.crossfit import Folds
from metaprobe.stats.splits import TEST

_CLASSES = {"error": ("wrong answers", "right ones"), "truth": ("true statements", "false ones")}


@dataclass(frozen=True, eq=False)
class Examples:
    model: Model
    items: Sequence[Item]
    folds: Folds
    groups: np.ndarray
    read: Callable[[Place, int], Float[Tensor, "item width"]]
    target: str  # what a positive label means: "error" or "truth"
    site: str
    seed: int
    set_aside: Sequence[Item] = ()  # refused or ungraded, outside the test fold

    @property
    def labels(self) -> np.ndarray:
        return self.folds.labels

    @property
    def skip_reason(self) -> str | None:
        return self.folds.skip_reason(*_CLASSES[self.target])

    def where(self, mask: np.ndarray) -> "Examples":
        return replace(
            self,
            items=[item for item, kept in zip(self.items, mask, strict=True) if kept],
            folds=Folds(self.labels[mask], self.folds.folds[mask]),
            groups=self.groups[mask],
            read=lambda at, layer: self.read(at, layer)[mask],
        )


def of_errors(answers: Answers, site: str = "resid_post") -> Examples:
    """Wrong against right answers. Refusals and ungraded replies are set aside."""
    answered = answers.answered

    def read(at: Place, layer: int) -> Tensor:
        return answered.activations(at, layer, site)

    items, folds, setting = [r.item for r in answered], Folds(answered.wrong, answered.folds), answers.setting
    aside = [r.item for r in answers if not r.answered and r.fold != TEST]
    return Examples(setting.model, items, folds, answered.groups, read, "error", site, setting.seed, aside)


def of_statements(
    model: Model, task: Task, places: Sequence[Place], site: str = "resid_post", seed: int = 0
) -> tuple[Examples, list[Scores]]:
    """The bare statements, as in the papers: no chat template and no instruction. Also their tokens' scores."""
    prompts = [Prompt(item.text, item.subject) for item in task]
    with model.stage("Reading statements"):
        scores, recorded = model.record(prompts, places, site=site, scores="all")

    def read(at: Place, layer: int) -> Tensor:
        return recorded_at(recorded, places.index(at), len(places), layer)

    groups, folds = split(task, seed)
    return Examples(model, task.items, Folds(truth_labels(task), folds), groups, read, "truth", site, seed), scores


def truth_labels(task: Task) -> np.ndarray:
    return np.array([bool(item.label) for item in task])


def statements_skip_reason(task: Task, seed: int) -> str | None:
    """Known before any model runs."""
    return Folds(truth_labels(task), split(task, seed)[1]).skip_reason(*_CLASSES["truth"])
