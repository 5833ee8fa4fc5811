"""A steering experiment on a direction, with ablation and patching: what is run, and what came back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from metaprobe.answers import Answers
from metaprobe.causal import measure
from metaprobe.causal.arms import Arm, ablation_arm, control_arms, dose_arms, patch_arm
from metaprobe.causal.damage import damage, within_limit
from metaprobe.data.prompts import BEHAVIORS
from metaprobe.direction import SHUFFLES, Direction
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.grading.reading import Reading
from metaprobe.stats.estimate import Estimate
from metaprobe.stats.splits import stable_seed

DOSES: Sequence[float] = (-1.0, -0.5, -0.25, 0.25, 0.5, 1.0)


@dataclass(frozen=True)
class Design:
    """Fixed before any test item runs."""

    behavior: str = "refusal"
    doses: Sequence[float] = DOSES
    n_controls: int = 19
    n_items: int | None = None  # None is every held-out item
    seed: int = 0

    def __post_init__(self) -> None:
        if self.behavior not in BEHAVIORS:
            raise InputError(f"Unknown behavior {self.behavior!r}. Use one of: {', '.join(BEHAVIORS)}.")
        if not np.isfinite(self.doses).all() or not any(self.doses):
            raise InputError("Give at least one dose that is a finite number other than zero.")
        if not 19 <= self.n_controls <= SHUFFLES:
            raise InputError(f"Use 19 to {SHUFFLES} controls of each kind; with fewer, none can reach p = 0.05.")
        if self.n_items is not None and self.n_items < 1:
            raise InputError("At least one item must be steered.")

    @property
    def signed(self) -> list[float]:
        """Every dose in both signs, since the outcome is a swing, and zero as the noise floor."""
        return sorted({0.0, *(sign * float(dose) for dose in self.doses if dose for sign in (-1, 1))})


@dataclass(frozen=True, eq=False)
class Experiment:
    design: Design
    direction: Direction
    answers: Answers
    openings: Sequence[str]
    divergences: Mapping[float, Estimate]
    allowed: Sequence[float]  # the sizes of dose within the damage limit
    dose: float  # the primary one
    gap_dose: float | None  # the dose that is one class-mean gap
    pairs: Sequence[tuple[int, int]]  # right and wrong items that swapped components
    odds: Mapping[Arm, np.ndarray]
    said: Mapping[Arm, measure.ArmOutputs]
    n_controls: int  # directions of each control kind

    def arm(self, kind: str, dose: float | None = None, draw: int = 0) -> Arm:
        return next(arm for arm in self.odds if (arm.kind, arm.dose, arm.draw) == (kind, dose, draw))

    def shift(self, arm: Arm) -> np.ndarray:
        """Each item's log-odds, less its own at the zero dose."""
        return np.asarray(self.odds[arm] - self.odds[self.arm("steer", 0.0)])

    def swing(self, kind: str = "steer", dose: float | None = None, draw: int = 0) -> np.ndarray:
        dose = dose or self.dose
        return np.asarray(self.odds[self.arm(kind, dose, draw)] - self.odds[self.arm(kind, -dose, draw)])


def check_direction(model: Model, direction: Direction, behavior: str | None = None) -> Direction:
    """Refuse one that cannot be applied to this model; return it with its layer counted from 0."""
    if len(direction.vector) != model.width:
        raise InputError(f"The direction has width {len(direction.vector)}, but {model.name} has width {model.width}.")
    check_position(direction.at, behavior)
    model.layers(direction.band if direction.has_band else None, direction.site)
    return replace(direction, layer=model.layers(direction.layer, direction.site)[0])


def check_position(at: str | int | None, behavior: str | None) -> None:
    """Refuse a position in the reply, unless the behaviour is stopping, which is decided after the reply's end."""
    if at == "answer" or (at == "response" and behavior != "stopping"):
        raise InputError(
            f"An edit at {at!r} cannot steer a reply that is not yet written. Choose a position in the prompt."
        )


def readable(answers: Answers, behavior: str) -> Answers:
    """The replies that have the token at which the behaviour is read."""
    return answers.where(
        r.generation.stop_reason == "eos" if behavior == "stopping" else r.reading.final is not None for r in answers
    )


def sample(answers: Answers, n: int | None, seed: int) -> Answers:
    chosen = set(sorted((reply.item.id for reply in answers), key=lambda name: stable_seed(seed, name))[:n])
    return answers.where(reply.item.id in chosen for reply in answers)


def run_experiment(
    answers: Answers,
    direction: Direction,
    design: Design,
    graded: Sequence[Reading],
    openings: Sequence[str],
    n_controls: int,
) -> Experiment:
    """Steer, ablate and patch every one of the answers. Patching pairs those that `graded` marks right and wrong."""
    model, n = answers.setting.model, len(answers)
    prompts = model.encode(answers.prompts(direction.at))
    tokens = int(np.median([len(prompt.positions(direction.at)) for prompt in prompts]))
    divergences = damage(model, direction, [dose for dose in design.signed if dose], tokens)
    allowed = within_limit(divergences)
    # The largest dose that does no damage. If there is none the smallest still runs, for the figures alone.
    dose = allowed[-1] if allowed else min(d for d in design.signed if d > 0)
    gap_dose = abs(direction.gap) / direction.norm if direction.gap and direction.norm else None

    patch, pairs = patch_arm(direction, answers, graded, design.seed)
    controls = control_arms(direction, dose, prompts, n_controls, design.seed)
    speaking = [*dose_arms(direction, design.signed, n), ablation_arm(direction, n), patch]
    speaking += [arm for arm in controls if arm.draw == 0]
    silent = [arm for arm in controls if arm.draw]
    silent += dose_arms(direction, [gap_dose, -gap_dose], n) if gap_dose and gap_dose not in design.signed else []

    odds = measure.read_log_odds(answers, speaking + silent, openings)
    said = measure.generate(answers, speaking, None if openings else odds[: len(speaking)], direction.at)
    return Experiment(
        design=design,
        direction=direction,
        answers=answers,
        openings=openings,
        divergences=divergences,
        allowed=allowed,
        dose=dose,
        gap_dose=gap_dose,
        pairs=pairs,
        odds=dict(zip(speaking + silent, odds, strict=True)),
        said=dict(zip(speaking, said, strict=True)),
        n_controls=n_controls,
    )


def describe(run: Experiment | None, design: Design) -> dict[str, Any]:
    """What a result's provenance records of the experiment."""
    about: dict[str, Any] = {"behavior": design.behavior, "doses": design.signed, "controls": design.n_controls}
    if run is None:
        return about
    direction = describe_direction(run.direction)
    return about | {"direction": direction, "primary_dose": run.dose, "openings": list(run.openings)}


def describe_direction(direction: Direction) -> dict[str, Any]:
    """What a result's provenance records of a direction."""
    shown = ("model", "target", "site", "layer", "at", "norm", "gap", "latent")
    return {name: getattr(direction, name) for name in shown}
