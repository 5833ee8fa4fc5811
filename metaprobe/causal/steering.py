"""Steering as a controlled test: the strength that the KL budget allows, its arms, and their effects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from metaprobe.causal.arms import Arm, Targets, controlled_arms, random_vectors, steering
from metaprobe.causal.controls import Effects
from metaprobe.causal.damage import MOST_DEGENERATE, MOST_KL, damage, within_limit
from metaprobe.defaults import DOSES, N_CONTROLS
from metaprobe.direction import Direction
from metaprobe.engine.edits import Edit
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import At
from metaprobe.stats.estimate import Estimate

_WEAKER = (4, 16, 64)  # what the default strengths are divided by, until one is within the budget


@dataclass(frozen=True, eq=False)
class Steering:
    """A direction at one layer or several, with the strength fixed before any effect is seen."""

    directions: Sequence[Direction]  # one for each layer
    targets: Targets
    divergences: Mapping[float, Estimate]  # for each strength, in both signs
    dose: float  # the largest within the budget. If none is, the smallest still runs, for the figures alone

    @classmethod
    def plan(
        cls,
        model: Model,
        directions: Sequence[Direction],
        targets: Targets,
        doses: Sequence[float] = DOSES,
        tokens: int = 1,
    ) -> "Steering":
        """Measure each strength on neutral text, of which `tokens` tokens are edited."""
        asked = sorted({abs(float(dose)) for dose in doses if dose})
        for divisor in (1, *_WEAKER) if asked == list(DOSES) else (1,):
            sizes = [size / divisor for size in asked]
            divergences = damage(model, directions, [*(-size for size in reversed(sizes)), *sizes], tokens)
            if within_limit(divergences):
                break
        return cls(directions, targets, divergences, max(within_limit(divergences), default=sizes[0]))

    @property
    def doses(self) -> list[float]:
        """Every strength in both signs, and zero."""
        return sorted([0.0, *self.divergences])

    @property
    def within_budget(self) -> bool:
        return bool(within_limit(self.divergences))

    def arm(self, dose: float) -> Arm:
        """The direction itself, at this strength."""
        edits = [self._edits(dose, self._vectors, item, at) for item, at in enumerate(self.targets.positions)]
        return Arm("steer", edits, dose)

    def control_arms(self, seed: int, n_controls: int = N_CONTROLS, own_length: bool = False) -> list[Arm]:
        """Every control, at both signs of the strength.

        Shuffled-label directions are as long as the real one, or with `own_length` as long as their labels make them.
        """
        first = self.directions[0]
        random = random_vectors(n_controls, len(first.vector), seed)
        if first.peers is not None:
            random[: len(first.peers)] = first.peers[:n_controls]
        controls = {"random_direction": normalize(random, dim=1)[:, None].expand(-1, len(self.directions), -1)}
        if first.shuffled is not None:
            shuffled = [direction.shuffled_controls(own_length)[:n_controls] for direction in self.directions]
            controls["shuffled_label"] = torch.stack(shuffled, dim=1)
        return [
            arm
            for dose in (self.dose, -self.dose)
            for arm in controlled_arms("steer", partial(self._edits, dose), self._vectors, controls, self.targets, dose)
            if arm.control
        ]

    def effects(self, readings: Mapping[Arm, np.ndarray]) -> Effects:
        """For the direction and each control, the readout at the positive strength minus that at the negative."""
        negative = {(arm.control, arm.draw): values for arm, values in readings.items() if arm.dose == -self.dose}
        positive = {arm: values for arm, values in readings.items() if arm.dose == self.dose}
        return Effects.of({arm: values - negative[arm.control, arm.draw] for arm, values in positive.items()})

    def damage_reason(self, degenerate: Mapping[Arm, np.ndarray]) -> str | None:
        """Why the steering shows nothing but damage, if so, given which of each arm's replies are degenerate."""
        if not self.within_budget:
            return f"Every strength is past the KL budget ({MOST_KL} on neutral text). Give smaller --doses."
        shares = {arm.dose: flags.mean() for arm, flags in degenerate.items() if not arm.control}
        worst = max(shares[self.dose], shares[-self.dose])
        if worst - shares[0.0] > MOST_DEGENERATE:
            return f"At strength {self.dose:g}, {worst:.0%} of replies are degenerate. Give smaller --doses."
        return None

    @property
    def _vectors(self) -> Float[Tensor, "layer width"]:
        return torch.stack([direction.vector for direction in self.directions])

    def _edits(self, dose: float, vectors: Float[Tensor, "layer width"], item: int, at: At) -> list[Edit]:
        return [steering(d, dose, vector, at) for d, vector in zip(self.directions, vectors, strict=True)]
