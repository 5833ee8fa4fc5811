"""Steering under every control, for a study's own prompts and its own readout."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from torch.nn.functional import normalize

from metaprobe import stats
from metaprobe.causal.arms import CONTROLS, random_vectors, steering
from metaprobe.causal.controls import beaten_controls, specificity
from metaprobe.causal.damage import MOST_DEGENERATE, MOST_KL, damage, within_limit
from metaprobe.causal.verdicts import against_controls
from metaprobe.direction import Direction
from metaprobe.engine.edits import Edit
from metaprobe.engine.model import Model
from metaprobe.report import Section, Table
from metaprobe.report.build import forest
from metaprobe.stats.estimate import Estimate, inconclusive

Arms = list[list[list[Edit]]]  # for each arm, for each item
N_CONTROLS = 19
_DOSES = (-1.0, -0.5, -0.25, 0.25, 0.5, 1.0)


@dataclass(frozen=True)
class Target:
    """The token of an item to edit, and the others of its own text that come before the readout."""

    at: int
    others: Sequence[int]
    group: int


@dataclass(frozen=True)
class Readout:
    """`read` gives log-odds `[arm, item]`. `sign` is what more of the error direction should do; 0 for either."""

    label: str
    read: Callable[[Arms], np.ndarray]
    sign: int = 1


def swing_tests(
    model: Model,
    direction: Direction,
    targets: Sequence[Target],
    readouts: Mapping[str, Readout],
    act: Callable[[Arms], Mapping[str, ArrayLike]],
    seed: int,
) -> tuple[dict[str, Estimate], Section]:
    """For each readout NAME: `NAME`, the verdict against all controls, and `NAME.swing`.

    `act` generates under the real arms and one control of each kind, and gives flags `[arm, item]` by name, among
    them "degenerate".
    """
    divergences = damage(model, direction, _DOSES, tokens=1)
    dose = max(within_limit(divergences), default=min(map(abs, _DOSES)))
    groups, placed = np.array([t.group for t in targets]), np.array([bool(t.others) for t in targets])
    arms = _arms(direction, targets, dose, seed)
    found = {f"steering.kl@{d:+g}": divergences[d] for d in (-dose, dose)}
    void = None if within_limit(divergences) else f"Every dose is past the damage limit (KL {MOST_KL})."
    shown = [("steer", 0, sign) for sign in (0, -1, 1)] + [(kind, 0, 1) for kind in CONTROLS]
    with model.stage("Steered replies"):
        flags = {name: np.asarray(own) for name, own in act([arms[key] for key in shown]).items()}
    names = [f"{kind}@{sign * dose:+g}" for kind, _, sign in shown]
    found |= {f"{f}.{n}": stats.rate(own, groups) for f in flags for n, own in zip(names, flags[f], strict=True)}
    rows = [[name.replace("_", " "), *(str(found[f"{f}.{name}"]) for f in flags)] for name in names]
    table = Table("Generated under each arm", "Shares of the steered items.", ["Arm", *flags], rows)
    unsteered, *steered = flags["degenerate"][:3].mean(1)
    if max(steered) - unsteered > MOST_DEGENERATE:
        void = f"At dose {dose:g}, {max(steered):.0%} of replies are degenerate."

    figures = []
    for name, readout in readouts.items():
        with model.stage("Doses and controls"):
            odds = dict(zip(arms, readout.read(list(arms.values())), strict=True))
        swings = {(kind, i): odds[kind, i, 1] - odds[kind, i, -1] for kind, i, sign in odds if sign == 1}
        swing, elsewhere = swings["steer", 0], swings["random_position", 0]
        sign = readout.sign or (-1 if swing.mean() < 0 else 1)
        others = {kind: [sign * swings[kind, i].mean() for i in range(N_CONTROLS)] for kind in CONTROLS[1:]}
        controls = against_controls(sign * swing, others, sign * elsewhere, placed, groups, not readout.sign)
        verdict, own = specificity(controls), stats.mean(swing, groups)
        if verdict.verdict == "supported" and not (stats.mean(sign * swing, groups).low or 0) > 0:
            verdict = inconclusive(verdict, "It beats the controls, but its own swing is not shown to be above zero.")
        found[name] = inconclusive(verdict, void) if void else verdict
        found |= {f"{name}.swing": own, f"{name}.wrong_way": stats.rate(sign * swing < 0, groups)}
        found |= {f"{name}.{kind}": estimate for kind, estimate in controls.items()}
        drawn = {"error direction": own, "random position": stats.mean(elsewhere[placed], groups[placed])}
        drawn |= {f"{kind.replace('_', ' ')}s": _spread(sign * np.array(x)) for kind, x in others.items()}
        caption = "95% intervals over items; for random and shuffled-label directions, the median and range of 19."
        axis = f"Log-odds at dose {dose:+g} less at {-dose:+g}"
        figures.append(
            forest(f"Swing in the odds of {readout.label}", caption, axis, drawn, controls=[*drawn][1:], reference=0)
        )
    text = (
        f"The direction is the difference of class means at layer {direction.layer}, fitted without the {len(targets)} "
        f"steered items. The dose, {dose:g} mean norms, is the largest within the damage limit: on neutral text its KL "
        f"is {divergences[dose]}. Beating the controls shows that the direction can drive the behaviour, not that the "
        "model uses it."
    )
    return found, Section("Steering the error direction", text, figures, [table])


def sentence(name: str, found: Mapping[str, Estimate]) -> str:
    """The steering effect on one readout, beside the controls that it does and does not beat."""
    effect = f"From the negative dose to the positive, the log-odds change by {found[f'{name}.swing']}"
    return f"{effect}: {beaten_controls({kind: found[f'{name}.{kind}'] for kind in CONTROLS})}."


def _arms(
    direction: Direction, targets: Sequence[Target], dose: float, seed: int
) -> dict[tuple[str, int, int], list[list[Edit]]]:
    """By kind, draw and sign."""
    assert direction.shuffled is not None, "the direction has been measured"
    rng = np.random.default_rng([seed, 5])
    places = [[t.at] for t in targets]
    elsewhere = [[int(rng.choice(t.others))] if t.others else [] for t in targets]
    vectors = {"steer": direction.vector[None], "random_position": direction.vector[None]}
    vectors["random_direction"] = normalize(random_vectors(N_CONTROLS, len(direction.vector), seed), dim=1)
    vectors["shuffled_label"] = direction.shuffled[:N_CONTROLS]
    return {
        (kind, i, sign): [
            [steering(direction, sign * dose, vector, at)] if at else []
            for at in (elsewhere if kind == "random_position" else places)
        ]
        for kind, own in vectors.items()
        for i, vector in enumerate(own)
        for sign in ((0, 1, -1) if kind == "steer" else (1, -1))
    }


def _spread(swings: np.ndarray) -> Estimate:
    return Estimate(np.median(swings), swings.min(), swings.max(), len(swings))
