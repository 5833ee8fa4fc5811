"""The normalised indirect effect of a truth direction on the model's true-or-false judgement (Marks and Tegmark)."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from metaprobe import stats
from metaprobe.causal.arms import random_vectors
from metaprobe.causal.controls import CONTROL_NAMES, specificity
from metaprobe.confidence.judged import judge_statements, statement_prompts
from metaprobe.data.items import Item
from metaprobe.direction import Direction
from metaprobe.engine.edits import Steer
from metaprobe.engine.model import Model
from metaprobe.report import Section
from metaprobe.report.build import by_verdict, forest
from metaprobe.stats.estimate import Estimate, decide, inconclusive, undefined
from metaprobe.stats.inputs import bootstrap
from metaprobe.stats.splits import stable_seed

CHECK = "moves_judgement"
ITEMS, CONTROLS = 64, 19
_TOKENS = 2  # the statement's last, and the one before


def measure(model: Model, direction: Direction, items: Sequence[Item], seed: int) -> dict[str, np.ndarray]:
    """For each arm and item, P(true) − P(false), with every statement pushed one class-mean gap toward its opposite.

    NaN marks a statement too short for random positions.
    """
    assert direction.gap is not None and direction.shuffled is not None, "the direction has been measured"
    spans = [list(prompt.spans["question"]) for prompt in model.encode(statement_prompts(items))]
    ends, elsewhere = [span[-_TOKENS:] for span in spans], []
    for item, span in zip(items, spans, strict=True):
        drawn = np.random.default_rng(stable_seed(seed, item.text)).permutation(span[:-_TOKENS])[:_TOKENS]
        elsewhere.append(drawn.tolist() if len(drawn) == _TOKENS else [])
    sizes = [-direction.gap if item.label else direction.gap for item in items]

    def arm(unit: torch.Tensor, places: list[list[int]]) -> list[list[Steer]]:
        pairs = zip(sizes, places, strict=True)
        return [[Steer(size * unit, direction.layer, at, site=direction.site)] if at else [] for size, at in pairs]

    random = random_vectors(CONTROLS, model.width, seed)
    arms = {"unedited": arm(0 * direction.vector, ends), "steer": arm(direction.vector, ends)}
    arms["random_position"] = arm(direction.vector, elsewhere)
    arms |= {f"random_direction.{i}": arm(v / v.norm(), ends) for i, v in enumerate(random)}
    arms |= {f"shuffled_label.{i}": arm(v, ends) for i, v in enumerate(direction.shuffled[:CONTROLS])}
    p = judge_statements(model, items, list(arms.values()))
    found = dict(zip(arms, p[..., 0] - p[..., 1], strict=True))
    found["random_position"][[not at for at in elsewhere]] = np.nan
    return found


def findings(judged: Mapping[str, np.ndarray], true: np.ndarray, groups: np.ndarray) -> dict[str, Estimate]:
    """An effect of 1 makes false statements look as true as true ones do, and the reverse."""
    clean = judged["unedited"]

    def mean(w: np.ndarray, values: np.ndarray, among: np.ndarray) -> np.ndarray:
        return np.asarray(w @ np.where(among, values, 0) / (w @ among))

    def gap(w: np.ndarray) -> np.ndarray:
        return np.asarray(mean(w, clean, true) - mean(w, clean, ~true))

    def effect(change: np.ndarray, classes: Sequence[np.ndarray] = (true, ~true)) -> Estimate:
        toward, known = np.where(true, -change, change), ~np.isnan(change)
        return bootstrap(
            lambda w: np.mean([mean(w, toward, c & known) for c in classes], 0) / gap(w), len(true), groups
        )

    found = {"nie.judgement_gap": bootstrap(gap, len(true), groups)}
    if not (found["nie.judgement_gap"].low or 0) > 0:
        reason = (
            "Asked directly, the model does not tell these true and false statements apart, so nothing can be moved."
        )
        return found | not_run(reason)
    change = judged["steer"] - clean
    nie = effect(change)
    found |= {"nie": nie, "nie.false_to_true": effect(change, [~true]), "nie.true_to_false": effect(change, [true])}
    position = effect(judged["steer"] - judged["random_position"])
    controls = {"random_position": position if (position.value or 0) > 0 else replace(position, p=1.0)}
    for kind in list(CONTROL_NAMES)[1:]:
        others = [effect(judged[f"{kind}.{i}"] - clean).value or 0.0 for i in range(CONTROLS)]
        controls[kind] = stats.rank_test(nie.value or 0.0, others, len(true))
    controls = {kind: decide(estimate, "rate") for kind, estimate in controls.items()}
    check, specific = decide(nie, "rate"), specificity(controls)
    if check.verdict == "supported" and specific.verdict != "supported":
        check = inconclusive(check, "The direction moves the judgement, but does not beat every control.")
    check = replace(check, p=max(check.p or 0.0, specific.p or 0.0) or None)
    return found | {f"nie.beats.{kind}": estimate for kind, estimate in controls.items()} | {CHECK: check}


def not_run(reason: str) -> dict[str, Estimate]:
    return {"nie": undefined(reason), CHECK: inconclusive(undefined(reason), reason)}


def item_rows(judged: Mapping[str, np.ndarray], items: Sequence[Item]) -> pd.DataFrame:
    ids, texts = [item.id for item in items], [item.text for item in items]
    frames = [pd.DataFrame({"id": ids, "arm": arm, "text": texts, "judgement": own}) for arm, own in judged.items()]
    return pd.concat(frames, ignore_index=True).dropna()


def sentence(found: Mapping[str, Estimate]) -> str:
    check = found[CHECK]
    if check.value is None:
        return f"Whether the truth direction moves the model's judgement could not be tested. {check.reason}"
    opening = by_verdict(
        check,
        "The truth direction moves the model's judgement, more than every control",
        "The truth direction does not move the model's judgement",
        "It is unclear whether the truth direction itself moves the model's judgement",
    )
    return f"{opening}: its normalised indirect effect is {check.value:.2f}, where 1 would swap true for false."


def section(found: Mapping[str, Estimate], direction: Direction) -> Section:
    text = (
        f"The model judged {found['nie'].n} held-out statements, after four examples. P(true) − P(false) was "
        f"{found['nie.judgement_gap']} higher for the true ones. The difference of class means was then added to false "
        f"statements and taken from true ones, at their last two tokens in layer {direction.layer}. The normalised "
        "indirect effect is the share of that gap which the judgement moved."
    )
    rows = {"both ways": found["nie"], "false to true": found["nie.false_to_true"]}
    rows |= {"true to false": found["nie.true_to_false"]}
    margins = {f"less {name}": found[f"nie.beats.{kind}"] for kind, name in CONTROL_NAMES.items()}
    caption = f"95% intervals; against the {CONTROLS} control directions of each kind, 90% rank intervals."
    chart = forest("Indirect effect", caption, "Normalised indirect effect", rows | margins, reference=0.0)
    return Section("Does the model use it?", text, [chart])
