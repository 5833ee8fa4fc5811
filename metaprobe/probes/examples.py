"""What a probe is fitted on: a model's answers, labelled by error, or statements, labelled by truth."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from jaxtyping import Float
from torch import Tensor

from metaprobe.answers import Answers, Place
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.probes.crossfit import Folds
from metaprobe.tasks.grouping import split
from metaprobe.tasks.items import Item, Task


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

    @property
    def labels(self) -> np.ndarray:
        return self.folds.labels

    @property
    def obstacle(self) -> str | None:
        names = ("wrong answers", "right ones") if self.target == "error" else ("true statements", "false ones")
        return self.folds.obstacle(*names)


def of_errors(answers: Answers, site: str = "resid_post") -> Examples:
    """Wrong against right answers. Refusals and ungraded replies are set aside."""
    answered = answers.answered

    def read(at: Place, layer: int) -> Tensor:
        return answered.activations(at, layer, site)

    items, folds, setting = [r.item for r in answered], Folds(answered.wrong, answered.folds), answers.setting
    return Examples(setting.model, items, folds, answered.groups, read, "error", site, setting.seed)


def statement_prompts(items: Sequence[Item]) -> list[Prompt]:
    """The bare statements, as in the papers: no chat template and no instruction."""
    return [Prompt(item.text, item.subject) for item in items]


def of_statements(model: Model, task: Task, site: str = "resid_post", seed: int = 0) -> Examples:
    @cache
    def captured(at: Place) -> Callable[[int], Tensor]:
        with model.stage("Reading statements"):
            return model.record(statement_prompts(task.items), [at], site=site, scores=False)[1].layer

    groups, folds = split(task, seed)
    labels = np.array([bool(item.label) for item in task])
    return Examples(model, task.items, Folds(labels, folds), groups, lambda at, n: captured(at)(n), "truth", site, seed)
