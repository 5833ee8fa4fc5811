"""The probe that a study reads beside the model's behaviour."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from metaprobe import stats
from metaprobe.answers import Answers, Place
from metaprobe.data.items import Item
from metaprobe.direction import Direction
from metaprobe.engine.model import Model
from metaprobe.engine.outputs import Activations
from metaprobe.probes.crossfit import Folds, Sweep
from metaprobe.probes.detector import CrossFit
from metaprobe.probes.examples import Examples
from metaprobe.probes.select import choose_direction, sweep_examples
from metaprobe.stats.estimate import Estimate, decide, inconclusive

_DEPTHS = (0.25, 0.375, 0.5, 0.625, 0.75, 0.875)


def some_layers(model: Model) -> list[int]:
    """Studies probe six layers. Neighbours read much alike, and all of them would take longer than the model does."""
    return sorted({int(depth * model.n_layers) for depth in _DEPTHS})


def failures(answers: Answers, failed: np.ndarray | None = None) -> Examples:
    """By default every reply that is not right counts, since a refusal or an unfinished reply fails the task too."""
    setting, folds = answers.setting, Folds(~answers_right(answers) if failed is None else failed, answers.folds)
    items = [reply.item for reply in answers]
    return Examples(
        setting.model, items, folds, answers.groups, answers.activations, "error", "resid_post", setting.seed
    )


def answers_right(answers: Answers) -> np.ndarray:
    return np.array([reply.reading.status == "right" for reply in answers], dtype=bool)


def inside(
    model: Model,
    states: Activations,
    rows: Mapping[Place, Sequence[int]],
    items: Sequence[Item],
    folds: Folds,
    groups: np.ndarray,
    seed: int,
) -> Examples:
    """Examples from within replies. `rows` gives, for each named place, each example's row in `states`."""
    return Examples(
        model, items, folds, groups, lambda at, n: states.layer(n)[list(rows[at])], "error", states.site, seed
    )


@dataclass(frozen=True, eq=False)
class CrossFittedProbe:
    """A cross-fitted probe at one place. No item's score depends on a label from its own fold."""

    examples: Examples
    at: Place
    swept: Sweep
    cross: CrossFit

    @classmethod
    def of(cls, examples: Examples, at: Place, outputs: Mapping[str, np.ndarray] | None = None) -> "CrossFittedProbe":
        """With `outputs`, the probe is stacked with those token scores, as in a monitor."""
        (swept,) = sweep_examples(examples, [at], some_layers(examples.model))
        return cls(examples, at, swept, CrossFit.of(examples, swept, outputs or {}, [at]))

    def chances(self, others: Examples | None = None, outputs: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        """Of error: for the items that it was fitted across, or for others in the same folds."""
        return self.cross.chances(others or self.examples, outputs or {})

    def fires(self, share: float, outputs: Mapping[str, np.ndarray] | None = None) -> np.ndarray:
        return np.asarray(self.chances(None, outputs) > self.cross.thresholds(share)[self.examples.folds.folds])

    def moved(self, before: Examples, after: Examples, groups: np.ndarray) -> Estimate:
        """How far the chance of error rises from one context to another, on the same items.

        Any new context shifts activations, and every linear reading with them. So a clear change gets a verdict only if
        the error direction moves the same way, and further than shuffled-label directions do, each in its own spread.
        """
        found = decide(stats.mean(self.chances(after) - self.chances(before), groups), "rate")
        if found.value is None or found.low is None or found.high is None or found.low <= 0 <= found.high:
            return found
        if (d := self.direction) is not None and d.shuffled is not None:
            axes = torch.cat([d.vector[None], d.shuffled]).T
            shift = (after.read(d.at, d.layer) - before.read(d.at, d.layer)).mean(0)
            own, *others = (shift @ axes / (self.examples.read(d.at, d.layer) @ axes).std(0)).tolist()
            if (stats.rank_test(np.sign(found.value) * own, np.abs(others), found.n).p or 1) <= 0.05:
                return found
        return inconclusive(found, "The new context moves shuffled-label directions as far as the error direction.")

    @property
    def auroc(self) -> Estimate:
        return self.examples.folds.auroc(self.examples.groups, self.swept.nested())

    @property
    def inflation(self) -> float:
        return self.examples.folds.inflation(self.examples.groups, self.swept.nested())

    @cached_property
    def direction(self) -> Direction | None:
        return choose_direction(self.examples, self.swept, [self.at])
