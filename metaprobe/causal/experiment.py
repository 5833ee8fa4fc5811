"""A steering experiment on a model's answers, with ablation and patching: what is run, and what came back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from metaprobe.answers import Answers
from metaprobe.causal.arms import Arm, Targets
from metaprobe.causal.controls import Comparison, compare, grouped_mean
from metaprobe.causal.design import Design
from metaprobe.causal.measure import ArmOutputs, BehaviorReadout, run_arms
from metaprobe.causal.steering import Steering
from metaprobe.direction import Direction
from metaprobe.engine.edits import Ablate, Edit, Patch
from metaprobe.grading.behaviors import Behavior
from metaprobe.grading.reading import Reading


@dataclass(frozen=True, eq=False)
class Experiment:
    """Every arm's readout, and the replies of those that generated."""

    design: Design
    plan: Steering
    answers: Answers
    readout: BehaviorReadout
    pairs: Sequence[tuple[int, int]]  # right and wrong items that swapped components
    odds: Mapping[Arm, np.ndarray]
    said: Mapping[Arm, ArmOutputs]
    n_controls: int  # directions of each control kind
    chosen_on: int = 0  # how many other items chose the strength; with none it is the largest within the KL budget

    @property
    def direction(self) -> Direction:
        """That of the first layer, where several are steered."""
        return self.plan.directions[0]

    @property
    def dose(self) -> float:
        return self.plan.dose

    @cached_property
    def comparison(self) -> Comparison:
        """The steering effect beside its controls."""
        sign = predicted_sign(self.direction, self.design.behavior)
        effects, mean = self.plan.effects(self.odds), grouped_mean(self.answers.groups)
        return compare(effects, sign, mean, self.readout.scale, tries=self.design.tries)

    @property
    def damage_reason(self) -> str | None:
        return self.plan.damage_reason({arm: said.flags["degenerate"] for arm, said in self.said.items()})

    def arm(self, kind: str, dose: float | None = None, draw: int = 0) -> Arm:
        """The arm of this kind of edit, or kind of control."""
        return next(arm for arm in self.odds if (arm.control or arm.kind, arm.dose, arm.draw) == (kind, dose, draw))

    def shift(self, arm: Arm) -> np.ndarray:
        """Each item's readout, minus its own when unsteered."""
        return np.asarray(self.odds[arm] - self.odds[self.arm("steer", 0.0)])

    def effect(self, dose: float) -> np.ndarray:
        """Each item's readout at this strength, minus that at the opposite one."""
        return np.asarray(self.odds[self.arm("steer", dose)] - self.odds[self.arm("steer", -dose)])


def predicted_sign(direction: Direction, behavior: Behavior) -> int:
    """What adding the direction should do to the behaviour. With no labels behind it, it may point either way."""
    return behavior.sign * direction.toward_error if direction.has_labels else 0


def plan_steering(answers: Answers, directions: Sequence[Direction], design: Design) -> Steering:
    """The steering of these answers at the directions' position."""
    model, at = answers.setting.model, directions[0].at
    prompts = model.encode(answers.prompts(at))
    tokens = int(np.median([len(prompt.positions(at)) for prompt in prompts]))
    return Steering.plan(model, directions, Targets.at(at, prompts, design.seed), design.doses, tokens)


def run_experiment(
    answers: Answers,
    directions: Sequence[Direction],
    design: Design,
    readout: BehaviorReadout,
    *,
    graded: Sequence[Reading],
    n_controls: int,
    own_length: bool = False,
    dose: float | None = None,
) -> Experiment:
    """Steer, ablate and patch every one of the answers, with a direction for each layer that is edited.

    Patching pairs the items that `graded` marks right and wrong. Of the `n_controls` directions of each kind, the first
    generates replies. `own_length` leaves the shuffled-label ones as long as their labels make them. The
    tested strength is `dose`, or else the largest within the KL budget.
    """
    plan = plan_steering(answers, directions, design)
    plan = replace(plan, dose=dose or plan.dose)
    controls = plan.control_arms(design.seed, n_controls, own_length)
    # Every item gets the mean of the projection, which removes what it said about the item.
    to_mean = [Ablate(d.vector, d.layer, d.at, mean=d.mean, site=d.site) for d in directions]
    ablation = Arm("ablate", [to_mean] * len(answers))
    patch, pairs = _patch_arm(directions, answers, graded, design.seed)
    generating = [*map(plan.arm, plan.doses), ablation, patch, *(arm for arm in controls if not arm.draw)]
    arms = [*generating, *(arm for arm in controls if arm.draw)]
    if plan.gap_dose and plan.gap_dose not in plan.doses:
        arms += [plan.arm(plan.gap_dose), plan.arm(-plan.gap_dose)]
    odds, said = run_arms(answers, readout, arms, generating, directions[0].at)
    return Experiment(design, plan, answers, readout, pairs=pairs, odds=odds, said=said, n_controls=n_controls)


def _patch_arm(
    directions: Sequence[Direction], answers: Answers, graded: Sequence[Reading], seed: int
) -> tuple[Arm, list[tuple[int, int]]]:
    """Right and wrong items are paired off, and swap their components along the direction. Also those pairs."""
    rng, status = np.random.default_rng([seed, 4]), np.array([reading.status for reading in graded], dtype=str)
    right, wrong = (rng.permutation(np.flatnonzero(status == name)).tolist() for name in ("right", "wrong"))
    pairs = list(zip(right, wrong, strict=False))
    edits: list[list[Edit]] = [[] for _ in answers]
    for d in directions if pairs else ():
        x = answers.activations(d.at, d.layer, d.site)
        for target, donor in (*pairs, *(pair[::-1] for pair in pairs)):
            edits[target].append(Patch(x[donor], d.layer, d.at, direction=d.vector, site=d.site))
    return Arm("patch", edits), pairs


def describe(run: Experiment | None, design: Design) -> dict[str, Any]:
    """What a result's provenance records of the experiment."""
    about: dict[str, Any] = {"behavior": design.behavior.name, "controls": design.n_controls}
    if run is None:
        return about
    return about | {
        "doses": run.plan.doses,
        "direction": describe_direction(run.direction),
        "steered_layers": [direction.layer for direction in run.plan.directions],
        "primary_dose": run.dose,
        "dose_chosen_on": run.chosen_on,
        "openings": list(run.readout.openings),
        "readout": run.readout.unit,
    }


def describe_direction(direction: Direction) -> dict[str, Any]:
    """What a result's provenance records of a direction."""
    shown = ("model", "target", "site", "layer", "at", "norm", "gap", "latent")
    return {name: getattr(direction, name) for name in shown} | {"has_labels": direction.has_labels}
