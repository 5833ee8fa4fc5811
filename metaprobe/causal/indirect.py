"""The normalised indirect effect of a truth direction on the model's true-or-false judgement (Marks and Tegmark)."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from torch import Tensor
from torch.nn.functional import normalize

from metaprobe.causal.arms import Arm, Targets, controlled_arms, random_positions, random_vectors
from metaprobe.causal.controls import CONTROL_NAMES, Effects, compare, margin_findings
from metaprobe.confidence.judged import judge_statements, statement_prompts
from metaprobe.data.items import Item
from metaprobe.defaults import N_CONTROLS
from metaprobe.direction import Direction
from metaprobe.engine.edits import Edit, Steer
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import At
from metaprobe.report import Check, Section
from metaprobe.report.build import by_verdict, forest
from metaprobe.stats.estimate import Estimate, not_tested, undefined
from metaprobe.stats.inputs import bootstrap

CHECK = "moves_judgement"
QUESTION = Check(
    "Does steering the truth direction move the model's judgement?",
    "of the gap between its judgements of true and false statements",
    "the controls",
    "change its judgement when the truth direction is steered",
)
ITEMS = 64
_TOKENS = 2  # the statement's last, and the one before


def measure(model: Model, direction: Direction, items: Sequence[Item], seed: int) -> dict[Arm, np.ndarray]:
    """For each arm and item, P(true) − P(false), with every statement pushed one class-mean gap toward its opposite."""
    assert direction.gap is not None and direction.shuffled is not None, "the direction has been measured"
    sizes = [-direction.gap if item.label else direction.gap for item in items]
    prompts = model.encode(statement_prompts(items))
    ends = [list(prompt.spans["question"])[-_TOKENS:] for prompt in prompts]
    elsewhere = [random_positions(prompt, at, seed) or [] for prompt, at in zip(prompts, ends, strict=True)]

    def push(unit: Tensor, item: int, at: At) -> list[Edit]:
        return [Steer(sizes[item] * unit, direction.layer, at, site=direction.site)]

    controls = {
        "random_direction": normalize(random_vectors(N_CONTROLS, model.width, seed), dim=1),
        "shuffled_label": direction.shuffled_controls(own_length=True)[:N_CONTROLS],
    }
    arms = [Arm("unedited", [push(0 * direction.vector, item, at) for item, at in enumerate(ends)])]
    arms += controlled_arms("steer", push, direction.vector, controls, Targets(ends, elsewhere))
    p = judge_statements(model, items, [arm.edits for arm in arms])
    return dict(zip(arms, p[..., 0] - p[..., 1], strict=True))


def findings(judged: Mapping[Arm, np.ndarray], true: np.ndarray, groups: np.ndarray) -> dict[str, Estimate]:
    """The normalised indirect effect, against its controls. At 1, false statements look as true as true ones did."""
    (_, clean), *edited = judged.items()

    def mean(w: np.ndarray, values: np.ndarray, among: np.ndarray) -> np.ndarray:
        return np.asarray(w @ np.where(among, values, 0) / (w @ among))

    def gap(w: np.ndarray) -> np.ndarray:
        return np.asarray(mean(w, clean, true) - mean(w, clean, ~true))

    def normalised(moves: np.ndarray, classes: Sequence[np.ndarray] = (true, ~true)) -> Estimate:
        known = ~np.isnan(moves)
        return bootstrap(lambda w: np.mean([mean(w, moves, c & known) for c in classes], 0) / gap(w), len(true), groups)

    unedited = {"nie.judgement_gap": bootstrap(gap, len(true), groups)}
    if not (unedited["nie.judgement_gap"].low or 0) > 0:
        reason = "Asked directly, the model does not tell these true and false statements apart, so nothing can move."
        return unedited | not_run(reason)
    effects = Effects.of({arm: np.where(true, -1, 1) * (values - clean) for arm, values in edited})
    comparison = compare(effects, 1, normalised, "rate", value=lambda moves: normalised(moves).value or 0.0)
    ways = {"nie": (true, ~true), "nie.false_to_true": [~true], "nie.true_to_false": [true]}
    sizes = {name: normalised(effects.real, classes) for name, classes in ways.items()}
    return unedited | sizes | margin_findings("nie.beats", comparison) | {CHECK: comparison.verdict}


def not_run(reason: str) -> dict[str, Estimate]:
    return {"nie": undefined(reason), CHECK: not_tested(reason)}


def item_rows(judged: Mapping[Arm, np.ndarray], items: Sequence[Item]) -> pd.DataFrame:
    common = pd.DataFrame({"id": [item.id for item in items], "text": [item.text for item in items]})
    frames = [common.assign(arm=arm.name, judgement=values)[arm.applies] for arm, values in judged.items()]
    return pd.concat(frames, ignore_index=True)


def sentence(estimates: Mapping[str, Estimate]) -> str:
    check = estimates[CHECK]
    if check.value is None:
        return f"Whether the truth direction moves the model's judgement could not be tested. {check.reason}"
    opening = by_verdict(
        check,
        "The truth direction moves the model's judgement, more than every control",
        "The truth direction does not move the model's judgement more than its controls do",
        "It is unclear whether the truth direction itself moves the model's judgement",
    )
    return f"{opening}: its normalised indirect effect is {check.value:.2f}, where 1 would swap true for false."


def section(estimates: Mapping[str, Estimate], direction: Direction) -> Section:
    text = (
        f"The model judged {estimates['nie'].n} held-out statements, after four examples. P(true) − P(false) was "
        f"{estimates['nie.judgement_gap']} higher for the true ones. The difference of class means was then added to "
        f"false statements and taken from true ones, at their last two tokens in layer {direction.layer}. The "
        "normalised indirect effect is the share of that gap which the judgement moved."
    )
    rows = {"both ways": estimates["nie"], "false to true": estimates["nie.false_to_true"]}
    rows |= {"true to false": estimates["nie.true_to_false"]}
    margins = {f"minus {name}": estimates[f"nie.beats.{kind}"] for kind, name in CONTROL_NAMES.items()}
    caption = f"95% intervals; against the {N_CONTROLS} control directions of each kind, 90% rank intervals."
    chart = forest("Indirect effect", caption, "Normalised indirect effect", rows | margins, reference=0.0)
    return Section("Does the model use it?", text, [chart])
