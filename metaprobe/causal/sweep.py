"""Choosing the layer to steer, on items that then test nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from metaprobe import stats
from metaprobe.answers import Answers
from metaprobe.causal.design import Design, sample
from metaprobe.causal.experiment import plan_steering, predicted_sign
from metaprobe.causal.measure import BehaviorReadout, readable
from metaprobe.causal.scale import with_scale
from metaprobe.direction import Direction, moved
from metaprobe.errors import InputError
from metaprobe.report import Section
from metaprobe.report.build import forest
from metaprobe.stats.estimate import Estimate
from metaprobe.stats.splits import stable_seed

_ITEMS = 24  # unless `n_items` is given


@dataclass(frozen=True, eq=False)
class LayerSweep:
    """Each layer's steering effect on the validation items, at the strength that the KL budget allows there."""

    effects: dict[int, Estimate]
    doses: dict[int, float]
    best: int
    readout: BehaviorReadout
    validation: Answers
    test: Answers  # the items that are left to confirm it

    @property
    def findings(self) -> dict[str, Estimate]:
        return {f"sweep.layer_{layer}": effect for layer, effect in self.effects.items()}

    @property
    def section(self) -> Section:
        text = (
            f"Each layer was steered on {len(self.validation)} validation items, and layer {self.best} had the largest "
            "effect of the predicted sign, if there is one. Layers with no strength within the KL budget rank last. "
            "Only that layer was then tested, on other items. These figures chose it, so quote the test's."
        )
        rows = {f"layer {layer}, strength ±{self.doses[layer]:g}": effect for layer, effect in self.effects.items()}
        axis = f"Steering effect on the {self.readout.unit} of {self.readout.behavior}"
        return Section("Which layer?", text, [forest("Layer sweep", "95% intervals.", axis, rows, reference=0.0)])


def sweep_layers(answers: Answers, direction: Direction, layers: Sequence[int], design: Design) -> LayerSweep:
    """Steer each layer alone on a third of these answers' groups, and choose the one with the largest effect."""
    names = {reply.group: reply.item.id for reply in sorted(answers, key=lambda reply: reply.item.id)}
    choosing = sorted(names, key=lambda group: stable_seed(design.seed, "sweep", names[group]))[: len(names) // 3]
    held_back = np.isin(answers.groups, choosing)
    validation = sample(readable(answers.where(held_back), design.behavior), design.n_items or _ITEMS, design.seed)
    if len(validation) < 2:
        raise InputError("A sweep of layers chooses on a third of the items, and there are too few. Give more.")
    readout = BehaviorReadout.of(answers, design.behavior)
    effects, doses, within_budget = {}, {}, {}
    for layer in layers:
        scaled = with_scale(moved(direction, layer=layer), answers.whole, design.seed)
        plan = plan_steering(validation, [scaled], design)
        up, down = readout.read(validation, [plan.arm(plan.dose).edits, plan.arm(-plan.dose).edits])
        effects[layer] = replace(stats.mean(up - down, validation.groups), p=None)
        doses[layer], within_budget[layer] = plan.dose, plan.within_budget

    def merit(layer: int) -> tuple[bool, float]:
        effect, sign = effects[layer].value or 0.0, predicted_sign(direction, design.behavior)
        return within_budget[layer], sign * effect if sign else abs(effect)

    return LayerSweep(effects, doses, max(layers, key=merit), readout, validation, answers.where(~held_back))
