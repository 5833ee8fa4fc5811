"""Steering as a controlled test: the strength that the KL budget allows, its arms, and their effects."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from einops import rearrange
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import normalize

from metaprobe.causal.arms import Arm, Targets, controlled_arms, random_vectors, steering
from metaprobe.causal.controls import Effects
from metaprobe.defaults import DOSES, N_CONTROLS
from metaprobe.direction import Direction
from metaprobe.engine.edits import Edit
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import OPEN_ENDED, At, Prompt
from metaprobe.engine.replies import text_ids
from metaprobe.stats.estimate import Estimate
from metaprobe.stats.means import positive_mean

_WEAKER = (4, 16, 64)  # what the default strengths are divided by, until one is within the budget
MOST_KL = 0.5  # the KL budget, in nats a token; a strength past it in either sign is left out of verdicts
MOST_DEGENERATE = 0.2  # the rise in the share of empty or looping replies that voids a verdict
_READS = 4  # the last edited token and those after it

# The edit falls on the last tokens before the bar.
_NEUTRAL = (
    "After lunch we walked along the canal| and sat for a while",
    "Stir the onions in a wide pan| until they turn soft and",
    "The committee met on a wet Tuesday| to talk about the new",
    "She folded the letter into her pocket| before she left the house",
    "Most of the seedlings need more light| than a north window gives",
    "To clean the filter, open the cover| and lift it out with",
    "The second half began with a corner| that came to nothing at",
    "He kept the old bicycle in a shed| behind the row of houses",
)


@dataclass(frozen=True, eq=False)
class Steering:
    """A direction at one layer or several, and the strengths at which to add it."""

    directions: Sequence[Direction]  # one for each layer
    targets: Targets
    divergences: Mapping[float, Estimate]  # for each strength, in both signs
    dose: float  # the one to test. If none is within the budget, the smallest still runs, for the figures alone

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
    def gap_dose(self) -> float | None:
        """The strength that equals the gap between the class means, if one layer is steered and has such a gap."""
        first, *others = self.directions
        return abs(first.gap) / first.norm if first.gap and first.norm and not others else None

    @property
    def within_budget(self) -> bool:
        return bool(within_limit(self.divergences))

    def arm(self, dose: float) -> Arm:
        """The direction itself, at this strength."""
        edits = [[steering(direction, dose, at=at) for direction in self.directions] for at in self.targets.positions]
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
        vectors = torch.stack([direction.vector for direction in self.directions])
        return [
            arm
            for dose in (self.dose, -self.dose)
            for arm in controlled_arms("steer", partial(self._edits, dose), vectors, controls, self.targets, dose)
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

    def _edits(self, dose: float, vectors: Float[Tensor, "layer width"], item: int, at: At) -> list[Edit]:
        return [steering(d, dose, vector, at) for d, vector in zip(self.directions, vectors, strict=True)]


def damage(model: Model, directions: Sequence[Direction], doses: Sequence[float], tokens: int) -> dict[float, Estimate]:
    """For each strength, the mean KL divergence of the edited next-token distribution from the clean one."""
    prompts = []
    for text in _NEUTRAL:
        head, tail = text.split("|")
        ids = text_ids(model, tail)
        prompts += [Prompt(head, response=ids[:n]) for n in range(_READS)]
    at = directions[0].at
    positions = [
        at if at in OPEN_ENDED else range(max(p.n_prompt - tokens, 1), p.n_prompt) for p in model.encode(prompts)
    ]
    edits = [[steering(d, dose, at=at) for d in directions] for dose in (0.0, *doses) for at in positions]
    with model.stage("Measuring damage"):
        logits = model.logits(prompts * (1 + len(doses)), edits)
    clean, *edited = rearrange(logits, "(arm text read) v -> arm text read v", text=len(_NEUTRAL), read=_READS)
    clean = clean.double().log_softmax(-1)
    divergences = {}
    for dose, steered in zip(doses, edited, strict=True):
        by_text = (clean.exp() * (clean - steered.double().log_softmax(-1))).nansum(-1).mean(1)
        divergences[dose] = positive_mean(np.maximum(by_text.numpy(), 0))
    return divergences


def within_limit(divergences: Mapping[float, Estimate]) -> list[float]:
    """The strengths that stay within the budget in both signs, as all smaller ones do."""
    broken = [abs(dose) for dose, kl in divergences.items() if (kl.value or 0) > MOST_KL]
    return sorted({abs(dose) for dose in divergences if 0 < abs(dose) < min(broken, default=np.inf)})
