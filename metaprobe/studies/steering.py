"""The controlled steering test, for a study's own prompts and readouts."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit
from torch import Tensor

from metaprobe import stats
from metaprobe.answers import Answers, Place
from metaprobe.causal.arms import Arm, Targets, draw_positions
from metaprobe.causal.controls import CONTROL_NAMES, beaten_controls, compare, grouped_mean, margin_findings
from metaprobe.causal.steering import Steering
from metaprobe.defaults import N_CONTROLS
from metaprobe.direction import Direction
from metaprobe.engine.edits import Edit
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.examples import Examples
from metaprobe.report import Table
from metaprobe.report.build import forest
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import inconclusive
from metaprobe.stats.splits import TEST, stable_seed

Arms = list[list[list[Edit]]]  # for each arm, for each item
STEERED = 24


@dataclass(frozen=True)
class Target:
    """The token of an item to edit, and the others of its own text that come before the readout."""

    at: int
    others: Sequence[int]
    group: int


@dataclass(frozen=True)
class Readout:
    """`read` gives log-odds `[arm, item]`. `sign` is what more of the direction should do; 0 for either."""

    label: str
    read: Callable[[Arms], np.ndarray]
    sign: int = 1


def direction_within(examples: Examples, at: Place, strata: np.ndarray) -> Direction | None:
    """The error direction with the strata's own means taken out.

    Where errors gather in last steps, a plain difference of means also says "this is the last step", and ends replies.
    """
    train = examples.folds.folds != TEST

    def read(place: Place, layer: int) -> Tensor:
        x = examples.read(place, layer).clone()
        overall = x[train].mean(0)
        for stratum in (strata == name for name in np.unique(strata[train])):
            x[stratum] += overall - x[stratum & train].mean(0)
        return x

    return CrossFittedProbe.of(replace(examples, read=read), at).direction


def to_steer(answers: Answers, usable: Sequence[bool] | None = None) -> list[int]:
    """The rows in `answers` of a few test items, drawn by id alone."""
    rows = [i for i, reply in enumerate(answers) if reply.fold == TEST and (usable is None or usable[i])]
    return sorted(sorted(rows, key=lambda i: stable_seed(answers.setting.seed, answers.replies[i].item.id))[:STEERED])


def targets(steered: Answers, prompts: Sequence[Prompt], at: str) -> list[Target]:
    """The edit goes at `at`, and its control on another token of the question or the reply, off the subject."""
    each = []
    for prompt, reply in zip(steered.setting.model.encode(prompts), steered, strict=True):
        (position,) = prompt.positions(at)
        text = (*prompt.spans["question"], *prompt.spans["response"])
        taken = {0, position, *prompt.spans.get("subject", ())}
        each.append(Target(position, [p for p in text if p not in taken], reply.group))
    return each


def claim_by_steering(
    builder: ResultBuilder,
    model: Model,
    direction: Direction | None,
    targets: Sequence[Target],
    readouts: Mapping[str, Readout],
    act: Callable[[Arms], Mapping[str, ArrayLike]],
    seed: int,
    variant: str,
) -> None:
    """Steer under every control, and claim each readout by its name. `Study.test` describes the arguments."""
    if direction is None or not targets:
        return builder.untested("There is no direction, or no held-out item to steer.", *readouts)
    groups = np.array([target.group for target in targets])
    rng = np.random.default_rng([seed, 5])
    elsewhere = [draw_positions(target.others, 1, rng) for target in targets]
    plan = Steering.plan(model, [direction], Targets([[t.at] for t in targets], elsewhere))
    dose, suffix, note = plan.dose, *((f".{variant}", f" ({variant})") if variant else ("", ""))
    arms = [plan.arm(0.0), plan.arm(-dose), plan.arm(dose), *plan.control_arms(seed, own_length=True)]
    builder.add({f"steering.kl@{d:+g}{suffix}": plan.divergences[d] for d in (-dose, dose)})

    generating = [arm for arm in arms if not arm.control or (arm.draw, arm.dose) == (0, dose)]
    with model.stage("Steered replies"):
        flags = {name: np.asarray(values) for name, values in act(_edits(generating)).items()}
    rows = []
    for i, arm in enumerate(generating):
        name = f"{arm.control or arm.kind}@{arm.dose:+g}"
        rates = {f"{flag}.{name}{suffix}": stats.rate(values[i], groups) for flag, values in flags.items()}
        builder.add(rates)
        rows.append([name.replace("_", " "), *map(str, rates.values())])
    void_reason = plan.damage_reason(dict(zip(generating, flags["degenerate"], strict=True)))

    figures = []
    for name, readout in readouts.items():
        with model.stage("Steering and its controls"):
            odds = readout.read(_edits(arms))
        effects, (unsteered, down, up) = plan.effects(dict(zip(arms, odds, strict=True))), expit(odds[:3]).mean(1)
        comparison, effect = compare(effects, readout.sign, grouped_mean(groups)), stats.mean(effects.real, groups)
        own_size = "It beats the controls, but its own effect is not shown to matter."
        verdict = stats.provided(comparison.specific, comparison.effect, own_size)
        wrong_way = stats.rate(comparison.sign * effects.real < 0, groups)
        builder.add({f"{name}.swing": effect, f"{name}.wrong_way": wrong_way} | margin_findings(name, comparison))
        sentence = (
            f"The chance of {readout.label} is {down:.0%} at strength {-dose:+g}, {unsteered:.0%} unsteered and "
            f"{up:.0%} at {dose:+g}. Between those two strengths the log-odds change by {effect}"
        )
        builder.claim(
            name,
            inconclusive(verdict, void_reason) if void_reason else verdict,
            f"{sentence}: {beaten_controls(name, builder.findings)}.",
        )
        unturned = compare(effects, 1, grouped_mean(groups)).controls
        controls = {CONTROL_NAMES[kind]: estimate for kind, estimate in unturned.items()}
        title, axis = f"Steering effect on {readout.label}{note}", f"Log-odds at {dose:+g} − log-odds at {-dose:+g}"
        caption = f"95% intervals over items; for control directions, the median and range of {N_CONTROLS}."
        figures.append(
            forest(title, caption, axis, {direction.label: effect} | controls, controls=[*controls], reference=0)
        )
    budget = "the largest within the KL budget" if plan.within_budget else "the smallest tried, and past the KL budget"
    text = (
        f"The {direction.label}, at layer {direction.layer}, was fitted without the {len(targets)} steered items. The "
        f"steering strength, {dose:g} mean activation norms, is {budget}: on neutral text its KL is "
        f"{plan.divergences[dose]}. Beating the controls shows that the direction can drive the behaviour, not that "
        "the model uses it."
    )
    table = Table("Generated under each arm", "Shares of the steered items.", ["Arm", *flags], rows)
    builder.section(f"Steering the {direction.label}{note}", text, *figures, table)


def _edits(arms: Sequence[Arm]) -> Arms:
    return [[list(edits) for edits in arm.edits] for arm in arms]
