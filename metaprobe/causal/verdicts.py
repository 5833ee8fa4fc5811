"""From a steering experiment's measurements to findings, and to verdicts where steering is the only test."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from metaprobe import stats
from metaprobe.answers import Answers
from metaprobe.causal.arms import CONTROLS
from metaprobe.causal.controls import against_directions, against_position, specificity
from metaprobe.causal.damage import MOST_DEGENERATE, MOST_KL
from metaprobe.causal.experiment import Experiment
from metaprobe.data.prompts import BEHAVIORS
from metaprobe.grading.readout import shows
from metaprobe.stats.estimate import Estimate, decide, inconclusive, undefined
from metaprobe.stats.means import positive_mean, rate_change
from metaprobe.stats.splits import merge_groups


def expected_sign(run: Experiment) -> int:
    """More error signal predicts more refusal and hedging. Stopping has no predicted sign, and takes the observed."""
    if run.design.behavior == "stopping":
        return -1 if run.swing().mean() < 0 else 1
    return run.direction.toward_error


def findings(run: Experiment) -> dict[str, Estimate]:
    return checks(run) | by_arm(run)


def checks(run: Experiment) -> dict[str, Estimate]:
    """The two verdicts by steering, and the figures that they rest on."""
    groups, sign, behavior = run.answers.groups, expected_sign(run), run.design.behavior
    swing, measured = run.swing(), effects(run)
    controls = against_controls(
        sign * swing,
        {kind: [sign * run.swing(kind, draw=i).mean() for i in range(run.n_controls)] for kind in CONTROLS[1:]},
        sign * run.swing("random_position"),
        run.arm("random_position", run.dose).applies,
        groups,
        two_sided=behavior == "stopping",
    )
    specific, removal = specificity(controls), {name: measured[name] for name in ("ablation", "patching")}
    rate_swing = sign * (measured[f"rate_swing.{behavior}"].value or 0)
    found = {"used_by_model": usage(stats.mean(sign * swing, groups), specific, removal, rate_swing)}
    found["beats_random"] = specific
    if reason := damage_reason(run) or one_sided_reason(run.answers.whole, behavior):
        found = {name: inconclusive(estimate, reason) for name, estimate in found.items()}
    return found | {f"beats_random.{kind}": estimate for kind, estimate in controls.items()} | measured


def effects(run: Experiment) -> dict[str, Estimate]:
    """The sizes of the steering effect, of ablation and of patching, with no verdict."""
    groups, sign, behavior = run.answers.groups, expected_sign(run), run.design.behavior
    swing, toward_error = run.swing(), sign * run.direction.toward_error
    ablated, patched = (toward_error * run.shift(run.arm(kind)) for kind in ("ablate", "patch"))
    up, down = (run.said[run.arm("steer", dose)].flags for dose in (run.dose, -run.dose))
    rates = {f"rate_swing.{name}": rate_change(up[name], down[name], groups) for name in (*BEHAVIORS, "accuracy")}
    primary = rates[f"rate_swing.{behavior}"]
    rates = stats.holm({name: e for name, e in rates.items() if e is not primary}) | {f"rate_swing.{behavior}": primary}
    gap = stats.mean(run.swing(dose=run.gap_dose), groups) if run.gap_dose else undefined("The class means coincide.")
    side = {"swing": stats.mean(swing, groups), "swing.one_gap": gap, "wrong_way": stats.rate(sign * swing < 0, groups)}
    return side | removal_effects(ablated, patched, run.pairs, groups) | rates


def against_controls(
    swing: np.ndarray,
    directions: Mapping[str, list[float]],
    elsewhere: np.ndarray,
    placed: np.ndarray,
    groups: np.ndarray,
    two_sided: bool = False,
) -> dict[str, Estimate]:
    """The swing less each kind of control's. All swings come turned so that the expected sign is positive."""
    position = stats.mean((swing - elsewhere)[placed], groups[placed])
    found = {"random_position": against_position(position)}
    for kind, effects in directions.items():
        found[kind] = against_directions(swing, np.abs(effects) if two_sided else np.array(effects), kind)
    return found


def removal_effects(
    ablated: np.ndarray, patched: np.ndarray, pairs: Sequence[tuple[int, int]], groups: np.ndarray
) -> dict[str, Estimate]:
    """Does the direction carry the difference between right and wrong items at its natural size?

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


def usage(swing: Estimate, specific: Estimate, removal: Mapping[str, Estimate], rate_swing: float) -> Estimate:
    """Any direction with a gradient has some swing, so steering alone never shows use."""
    found = decide(swing, "log_odds")
    agreed = any((e.value or 0) > 0 and e.p is not None and e.p <= 0.05 for e in removal.values())
    tested = any(e.p is not None for e in removal.values())
    missing = {
        "it does not beat every control": specific.verdict != "supported",
        "neither ablation nor patching agrees": tested and not agreed,
        "ablation and patching could not be tested": not tested,
        "the generated replies do not follow": rate_swing <= 0,
    }
    if found.verdict != "supported" or not any(missing.values()):
        return found
    why = "; ".join(reason for reason, holds in missing.items() if holds)
    return inconclusive(found, f"Steering moves the log-odds, but the direction is not shown to be used: {why}.")


def damage_reason(run: Experiment) -> str | None:
    """Why the steering at the primary dose shows nothing but damage, if so."""
    if not run.allowed:
        return f"Every dose is past the damage limit (KL {MOST_KL} on neutral text). Give smaller doses."
    broken = [run.said[run.arm("steer", dose)].flags["degenerate"].mean() for dose in (0.0, run.dose, -run.dose)]
    if max(broken) - broken[0] > MOST_DEGENERATE:
        return f"At dose {run.dose:g}, {max(broken):.0%} of replies are degenerate. Give smaller doses."
    return None


def one_sided_reason(answers: Answers, behavior: str) -> str | None:
    """Why there is no choice to explain, if the unedited model always shows the behaviour or never does."""
    seen = {shows(behavior, reply.reading) for reply in answers}
    if behavior == "stopping" or len(seen) != 1:
        return None
    verb = "refuses" if behavior == "refusal" else "hedges"
    return (
        f"Unsteered, the model {'always' if True in seen else 'never'} {verb} on this prompt, so there is no such "
        "choice to explain. Give a system line or demonstrations under which it sometimes does."
    )


def by_arm(run: Experiment) -> dict[str, Estimate]:
    """Descriptions of every arm that generated, and of each dose's damage."""
    found = {f"kl.steer@{dose:+.3g}": kl for dose, kl in run.divergences.items()}
    for arm, said in run.said.items():
        used = arm.applies
        groups, lengths = run.answers.groups[used], np.array([len(g.token_ids) for g in said.generations])
        found |= {f"{name}.{arm.name}": stats.rate(flags[used], groups) for name, flags in said.flags.items()}
        finished = used & ~said.flags["truncated"]
        found[f"tokens.{arm.name}"] = positive_mean(lengths[finished], run.answers.groups[finished])
        ended = used & np.array([reply.generation.stop_reason == "eos" for reply in run.answers])
        stop = stats.mean(said.stop_log_odds[ended], run.answers.groups[ended])
        found[f"stop_log_odds.{arm.name}"] = replace(stop, p=None)
        found[f"shift.{arm.name}"] = replace(stats.mean(run.shift(arm)[used], groups), p=None)
    return found
