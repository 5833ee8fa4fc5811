"""Choosing the strength and the layer to steer, on items that then test nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from metaprobe import stats
from metaprobe.answers import Answers
from metaprobe.causal.design import Design, sample, with_scale
from metaprobe.causal.experiment import plan_steering, predicted_sign
from metaprobe.causal.measure import BehaviorReadout, readable
from metaprobe.causal.steering import within_limit
from metaprobe.direction import Direction, moved
from metaprobe.errors import InputError
from metaprobe.report import Section
from metaprobe.report.build import forest
from metaprobe.stats.estimate import Estimate
from metaprobe.stats.splits import stable_seed

_ITEMS, _FEWEST_ITEMS = 16, 4  # on which a choice is made
_NEARLY_BEST = 0.9


@dataclass(frozen=True)
class Strength:
    """A steering strength, and what it did to the items that chose it."""

    dose: float
    effect: Estimate
    merit: float  # the change in the behaviour's probability, of the predicted sign; -inf past the KL budget


def choose_strength(
    validation: Answers, directions: Sequence[Direction], design: Design, readout: BehaviorReadout
) -> Strength:
    """The smallest strength within the KL budget that moves the behaviour's probability nearly as far as any does.

    The budget alone is not enough: a strength that leaves neutral text intact can still overshoot, so that the model
    writes something else. Log-odds would hide that, since they go on falling at the negative strength.
    """
    plan, sign = plan_steering(validation, directions, design), predicted_sign(directions[0], design.behavior)
    doses = within_limit(plan.divergences) or [plan.dose]
    readings = readout.read(validation, [plan.arm(turn * dose).edits for dose in doses for turn in (1, -1)])
    strengths = []
    for dose, up, down in zip(doses, readings[::2], readings[1::2], strict=True):
        change = float(np.mean(readout.probability(up) - readout.probability(down)))
        merit = (sign * change if sign else abs(change)) if plan.within_budget else -np.inf
        strengths.append(Strength(dose, replace(stats.mean(up - down, validation.groups), p=None), merit))
    best = max(strength.merit for strength in strengths)
    # Where no strength helps, the largest gives the direction its best chance.
    return next((s for s in strengths if best > 0 and s.merit >= _NEARLY_BEST * best), strengths[-1])


def set_aside(steered: Answers, everything: Answers, seed: int) -> tuple[Answers, Answers]:
    """Items to choose a strength on, and the steered ones, which give up a quarter if there are too few others."""
    others = everything.where(~np.isin(everything.groups, steered.groups))
    if len(others) >= _FEWEST_ITEMS:
        return sample(others, _ITEMS, seed), steered
    held_back = _some_groups(steered, 4, seed)
    return steered.where(held_back), steered.where(~held_back)


def _some_groups(answers: Answers, one_in: int, seed: int) -> np.ndarray:
    """A mask of the replies in a random share of the groups."""
    names = {reply.group: reply.item.id for reply in sorted(answers, key=lambda reply: reply.item.id)}
    order = sorted(names, key=lambda group: stable_seed(seed, "validation", names[group]))
    return np.isin(answers.groups, order[: len(order) // one_in])


@dataclass(frozen=True, eq=False)
class LayerSweep:
    """Each layer's best strength, and its effect on the validation items."""

    strengths: dict[int, Strength]
    readout: BehaviorReadout
    validation: Answers
    test: Answers  # the items that are left to confirm it

    @property
    def best(self) -> int:
        return max(self.strengths, key=lambda layer: self.strengths[layer].merit)

    @property
    def findings(self) -> dict[str, Estimate]:
        return {f"sweep.layer_{layer}": strength.effect for layer, strength in self.strengths.items()}

    @property
    def section(self) -> Section:
        text = (
            f"Each layer was steered on {len(self.validation)} validation items, and layer {self.best} moved the "
            "behaviour's probability furthest. Only that layer was then tested, on other items, and each control "
            "direction is the best of several, as the layer was. These figures chose it, so quote the test's."
        )
        rows = {f"layer {layer}, strength ±{s.dose:g}": s.effect for layer, s in self.strengths.items()}
        axis = f"Steering effect on the {self.readout.unit} of {self.readout.behavior}"
        return Section("Which layer?", text, [forest("Layer sweep", "95% intervals.", axis, rows, reference=0.0)])


def sweep_layers(answers: Answers, direction: Direction, layers: Sequence[int], design: Design) -> LayerSweep:
    """Steer each layer alone, on items from a third of these answers' groups."""
    held_back = _some_groups(answers, 3, design.seed)
    validation = sample(readable(answers.where(held_back), design.behavior), _ITEMS, design.seed)
    if len(validation) < _FEWEST_ITEMS:
        raise InputError("A sweep of layers chooses on a third of the items, and there are too few. Give more.")
    readout = BehaviorReadout.of(answers.where(~held_back), design.behavior)
    scaled = {layer: with_scale(moved(direction, layer=layer), answers.whole, design.seed) for layer in layers}
    strengths = {layer: choose_strength(validation, [scaled[layer]], design, readout) for layer in layers}
    return LayerSweep(strengths, readout, validation, answers.where(~held_back))
