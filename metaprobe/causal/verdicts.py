"""From a steering experiment's measurements, and its direction's geometry, to findings and verdicts."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import torch

from metaprobe import stats
from metaprobe.answers import Answers
from metaprobe.causal.controls import NO_LABELS, margin_findings
from metaprobe.causal.experiment import Experiment
from metaprobe.direction import Direction
from metaprobe.grading.behaviors import Behavior
from metaprobe.stats.estimate import SMALLEST_EFFECT, Estimate, inconclusive, undefined
from metaprobe.stats.inputs import bootstrap
from metaprobe.stats.means import positive_mean, rate_change
from metaprobe.stats.splits import merge_groups


def findings(run: Experiment) -> dict[str, Estimate]:
    """Every finding of an experiment that is the only test of its direction."""
    sizes, comparison = effects(run), run.comparison
    removal = {name: sizes[name] for name in ("ablation", "patching")}
    used = usage(comparison.effect, comparison.specific, removal, _rate_effect(run))
    if reason := run.damage_reason or one_sided_reason(run.answers.whole, run.design.behavior):
        used = inconclusive(used, reason)
    return {"used_by_model": used} | driving(run) | sizes


def driving(run: Experiment) -> dict[str, Estimate]:
    """Whether the direction can drive the behaviour, and whether it beats the controls.

    Neither needs the model to show the behaviour unsteered.
    """
    drives, specific = run.comparison.verdict, run.comparison.specific
    if drives.verdict == "supported" and _rate_effect(run) <= 0:
        up, down = (run.readout.probability(run.odds[run.arm("steer", dose)]) for dose in (run.dose, -run.dose))
        change = stats.mean(run.comparison.sign * (up - down), run.answers.groups)
        drives = inconclusive(drives, "The log-odds move, but within the KL budget the generated replies do not.")
        if change.high is not None and change.high < (smallest := SMALLEST_EFFECT["rate"]):
            tiny = f"The log-odds move, but the behaviour's probability changes by under {smallest:.0%}."
            drives = replace(drives, verdict="not_supported", reason=tiny, qualifier="negligible")
            specific = inconclusive(specific, tiny)
    verdicts = {"beats_random": specific, "drives_behavior": drives}
    if reason := run.damage_reason:
        verdicts = {name: inconclusive(estimate, reason) for name, estimate in verdicts.items()}
    return verdicts | margin_findings("beats_random", run.comparison)


def effects(run: Experiment) -> dict[str, Estimate]:
    """The sizes of the steering effect, of ablation and of patching, and each arm's description, with no verdict."""
    groups, sign, behavior = run.answers.groups, run.comparison.sign, run.design.behavior.name
    up, down = (run.said[run.arm("steer", dose)].flags for dose in (run.dose, -run.dose))
    names = [name for name in up if name not in ("degenerate", "truncated")]
    rates = {f"rate_swing.{name}": rate_change(up[name], down[name], groups) for name in names}
    primary = {f"rate_swing.{behavior}": rates.pop(f"rate_swing.{behavior}")}

    effect = run.effect(run.dose)
    no_gap = undefined("No one gap between class means applies here." if run.direction.has_labels else NO_LABELS)
    steered = {
        "swing": stats.mean(effect, groups),
        "swing.one_gap": stats.mean(run.effect(run.plan.gap_dose), groups) if run.plan.gap_dose else no_gap,
        "wrong_way": stats.rate(sign * effect < 0, groups),
    }
    # Wrong items should lie higher by this sign: the behaviour's own, or else the one that steering showed.
    turn = run.design.behavior.sign or sign * run.direction.toward_error
    ablated, patched = (turn * run.shift(run.arm(kind)) for kind in ("ablate", "patch"))
    removal = removal_effects(ablated, patched, run.pairs, groups)
    divergences = {f"kl.steer@{dose:+.3g}": kl for dose, kl in run.plan.divergences.items()}
    return steered | removal | stats.holm(rates) | primary | divergences | by_arm(run)


def _rate_effect(run: Experiment) -> float:
    """The behaviour's rate at the positive strength minus that at the negative, signed as predicted."""
    up, down = (run.said[run.arm("steer", dose)].flags[run.design.behavior.name] for dose in (run.dose, -run.dose))
    return float(run.comparison.sign * (up.mean() - down.mean()))


def removal_effects(
    ablated: np.ndarray, patched: np.ndarray, pairs: Sequence[tuple[int, int]], groups: np.ndarray
) -> dict[str, Estimate]:
    """How much of the difference between right and wrong items the direction carries, at its natural size.

    Ablation should close the gap in log-odds between a pair's wrong and right item. A swap should move each toward the
    other. Either may agree with steering, so their p are Holm-adjusted.
    """
    if not pairs:
        return dict.fromkeys(("ablation", "patching"), undefined("The steered items hold no right and wrong pair."))
    right, wrong = np.array(pairs).T
    # Pairs that share a group are not independent.
    merged = merge_groups([*range(len(pairs))] * 2, groups[[*right, *wrong]].tolist())[: len(pairs)]
    effects = {"ablation": ablated[right] - ablated[wrong], "patching": (patched[right] - patched[wrong]) / 2}
    return stats.holm({name: stats.mean(effect, merged) for name, effect in effects.items()})


def usage(effect: Estimate, specific: Estimate, removal: Mapping[str, Estimate], rate_effect: float) -> Estimate:
    """The verdict on use. Any direction with a gradient has some steering effect, so that alone never shows it."""
    agreed = any((e.value or 0) > 0 and e.p is not None and e.p <= 0.05 for e in removal.values())
    tested = any(e.p is not None for e in removal.values())
    missing = {
        "it does not beat every control": specific.verdict != "supported",
        "neither ablation nor patching agrees": tested and not agreed,
        "ablation and patching could not be tested": not tested,
        "the generated replies do not follow": rate_effect <= 0,
    }
    if effect.verdict != "supported" or not any(missing.values()):
        return effect
    why = "; ".join(reason for reason, holds in missing.items() if holds)
    return inconclusive(effect, f"Steering has an effect, but the direction is not shown to be used: {why}.")


def one_sided_reason(answers: Answers, behavior: Behavior) -> str | None:
    """Why there is no choice to explain, if the unedited model always shows the behaviour or never does."""
    if behavior.at_end or len(seen := set(answers.shows(behavior))) != 1:
        return None
    return (
        f"Unsteered, the model {'always' if True in seen else 'never'} shows {behavior} on this prompt, so there is no "
        "such choice to explain. Give a system line or demonstrations under which it sometimes does."
    )


def by_arm(run: Experiment) -> dict[str, Estimate]:
    """Descriptions of every arm that generated."""
    described, groups = dict[str, Estimate](), run.answers.groups
    ended = np.array([reply.generation.stop_reason == "eos" for reply in run.answers])
    for arm, said in run.said.items():
        edited, lengths = arm.applies, np.array([len(g.token_ids) for g in said.generations])
        finished = edited & ~said.flags["truncated"]
        measures = {name: stats.rate(flags[edited], groups[edited]) for name, flags in said.flags.items()}
        measures["tokens"] = positive_mean(lengths[finished], groups[finished])
        stopping = stats.mean(said.stop_log_odds[edited & ended], groups[edited & ended])
        measures["stop_log_odds"] = replace(stopping, p=None)
        measures["shift"] = replace(stats.mean(run.shift(arm)[edited], groups[edited]), p=None)
        described |= {f"{name}.{arm.name}": estimate for name, estimate in measures.items()}
    return described


def cosines(answers: Answers, direction: Direction) -> dict[str, Estimate]:
    """Whether it is a refusal or a familiarity direction by another name.

    These are its cosines with refused − answered, and with obscure − well known, split at each topic's median.
    """
    x = answers.activations(direction.at, direction.layer, direction.site)
    refused, answered = np.array([r.reading.refusal for r in answers]), np.array([r.answered for r in answers])
    popularity = pd.Series([reply.item.popularity for reply in answers], dtype=float)
    median = popularity.groupby([reply.item.topic or "" for reply in answers]).transform("median")
    obscure, well_known = (popularity < median).to_numpy(), (popularity >= median).to_numpy()
    contrasts = {
        "cosine.refusal": (refused, answered, "It needs both refusals and answers."),
        "cosine.familiarity": (obscure, well_known, "The items have no popularity."),
    }
    return {
        name: _cosine(x, high, low, direction, answers.groups) if min(high.sum(), low.sum()) >= 5 else undefined(reason)
        for name, (high, low, reason) in contrasts.items()
    }


def _cosine(x: torch.Tensor, high: np.ndarray, low: np.ndarray, direction: Direction, groups: np.ndarray) -> Estimate:
    used = high | low
    centred, high, low = (x - x.mean(0)).numpy()[used], high[used], low[used]

    def cosine(weights: np.ndarray) -> np.ndarray:
        a, b = weights * high, weights * low
        difference = (a / a.sum(1, keepdims=True) - b / b.sum(1, keepdims=True)).astype(np.float32) @ centred
        return np.asarray(difference @ direction.vector.numpy() / np.linalg.norm(difference, axis=1))

    resampled = bootstrap(cosine, int(used.sum()), groups[used], tested=False)
    if resampled.value is None or resampled.low is None or resampled.high is None:
        return resampled
    # Resampling lengthens the difference and so shrinks every cosine; only the spread carries over.
    margin = (resampled.high - resampled.low) / 2
    return Estimate(resampled.value, max(resampled.value - margin, -1), min(resampled.value + margin, 1), resampled.n)
