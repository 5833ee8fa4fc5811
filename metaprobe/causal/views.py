"""A steering experiment's sentences, figures and tables."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from metaprobe.causal.controls import CONTROL_NAMES, beaten_controls
from metaprobe.causal.experiment import Experiment
from metaprobe.causal.steering import MOST_KL, within_limit
from metaprobe.report import Chart, Figure, Section, Series, Table
from metaprobe.report.build import by_verdict, estimate_series, forest
from metaprobe.report.text import layers_name, place_name
from metaprobe.stats.estimate import Estimate

Findings = Mapping[str, Estimate]
_STRENGTH = "Steering strength (multiples of the mean activation norm)"
_EXAMPLES = 12
NO_EFFECT = "So there was no effect to compare with random controls."


def sentences(run: Experiment | None, findings: Findings) -> list[str]:
    """For `used_by_model` and `beats_random`, in a test by steering alone."""
    used = findings["used_by_model"]
    if run is None:
        return [f"Whether the model uses such a signal could not be tested. {used.reason}", NO_EFFECT]
    behavior, name = run.design.behavior, run.direction.label
    use = by_verdict(
        used,
        f"The model uses the {name} for {behavior}",
        f"The {name} does not drive {behavior} as predicted",
        f"The {name} can drive {behavior}, but is not shown to be used for it"
        if findings["drives_behavior"].verdict == "supported"
        else f"It is unclear whether the {name} drives {behavior}",
    )
    return [f"{use}. {effect_sentence(run, findings)} {used.reason or ''}".strip(), specificity_sentence(findings)]


def driving_sentence(run: Experiment, findings: Findings) -> str:
    """For `drives_behavior`."""
    drives, behavior, name = findings["drives_behavior"], run.design.behavior, run.direction.label
    if drives.qualifier == "reversed":
        how = "as predicted"
    elif run.comparison.effect.verdict == "supported" and run.comparison.specific.verdict != "supported":
        how = "more than its controls do"
    else:
        how = "by any amount that matters"
    opening = by_verdict(
        drives,
        f"The {name} can drive {behavior}: adding it {'raises' if run.comparison.sign > 0 else 'lowers'} it",
        f"The {name} does not drive {behavior} {how}",
        f"It is unclear whether the {name} can drive {behavior}",
    )
    return f"{opening}. {effect_sentence(run, findings)} {drives.reason or ''}".strip()


def specificity_sentence(findings: Findings) -> str:
    """For `beats_random`, where steering gives it."""
    particular = by_verdict(
        findings["beats_random"],
        "The steering effect is particular to this direction",
        "There is no steering effect particular to this direction and position",
        "It is unclear whether any steering effect is particular to this direction and position",
    )
    return f"{particular}: {beaten_controls('beats_random', findings)}."


def effect_sentence(run: Experiment, findings: Findings) -> str:
    """The behaviour's rate at the negative strength, unsteered and at the positive, and the change in log-odds."""
    behavior, doses = run.design.behavior, (-run.dose, 0.0, run.dose)
    down, unsteered, up = (findings[f"{behavior}.{run.arm('steer', dose).name}"].value for dose in doses)
    rate = f"The rate of {behavior}" if behavior.shows else "The share of replies that stop in time"
    return (
        f"{rate} is {down:.0%} at strength {-run.dose:+g}, {unsteered:.0%} unsteered and {up:.0%} at {run.dose:+g} "
        f"(n = {len(run.answers)}). Between those two strengths the change in {run.readout.unit} is "
        f"{findings['swing']}."
    )


def sections(run: Experiment, findings: Findings, decides: bool = True) -> list[Section]:
    """The steering experiment. Unless it `decides`, it stands beside an interchange, which gives the verdict."""
    method, figures = _method(run, findings), _figures(run, findings)
    arms, examples = _arms_table(run, findings), _examples(run)
    if not decides:
        text = (
            f"{method}\n\n{effect_sentence(run, findings)} These pushes can be far larger than the model's own "
            "variation, and have one control of each kind, so they illustrate and decide nothing."
        )
        return [Section("Steering and ablation, as secondary evidence", text, figures, [arms, examples])]
    margins = {f"effect − {CONTROL_NAMES[kind]}": margin for kind, margin in run.comparison.margins.items()}
    caption = (
        "Positions: paired over items, 95% interval. Directions: against the median control, with a rank interval "
        f"({findings['beats_random.random_direction'].level:.0%})."
    )
    figures.append(forest("Margin over each control", caption, run.readout.unit.capitalize(), margins, reference=0.0))
    text = f"{method} Beating the controls shows that a direction can drive a behaviour, not its use."
    replies = Section("Replies before and after steering", "", (), [examples])
    return [Section("What does steering do?", text, figures, [arms]), replies]


def rate_columns(run: Experiment) -> dict[str, str]:
    """The headings of the rates in generated replies, by the name of their findings."""
    headings = {"refusal": "Refusal", "hedging": "Hedging", "stopping": "Stopped"}
    headings.setdefault(run.design.behavior.name, run.design.behavior.name.capitalize())
    return headings | ({"accuracy": "Right"} if run.answers.gradable else {})


def _method(run: Experiment, findings: Findings) -> str:
    direction, layers = run.direction, layers_name([direction.layer for direction in run.plan.directions])
    budget = f"a KL budget of {MOST_KL} on neutral text"
    chosen = f"was fixed before any effect was seen, by {budget}"
    if run.chosen_on:
        chosen = f"was chosen on {run.chosen_on} other items, among those within {budget}"
    text = (
        f"The {direction.label} was added at {place_name(direction.at)}, {direction.site} of {layers}, on "
        f"{len(run.answers)} items that it was not fitted on. The readout is {run.readout}. Steering strength is a "
        f"multiple of the mean activation norm there. The tested strength, {run.dose:g}, {chosen}."
    )
    if not direction.has_labels:
        text += " No labels lie behind the direction, so it has no class gap and no shuffled-label controls."
    if direction.peers is not None:
        latents = min(len(direction.peers), run.n_controls)
        text += f" It is SAE latent {direction.latent}, and {latents} random directions are latents of like frequency."
    if run.plan.gap_dose:
        text += (
            f" One gap between the class means is strength {run.plan.gap_dose:.2f}, and from minus that to plus that "
            f"the change in {run.readout.unit} is {findings['swing.one_gap']}."
        )
    return text + "".join(
        f" The direction's cosine with the {name} direction is {findings[f'cosine.{name}']}."
        for name in ("refusal", "familiarity")
        if findings.get(f"cosine.{name}", Estimate(None)).value is not None
    )


def _figures(run: Experiment, findings: Findings) -> list[Figure]:
    names = {
        "swing": f"steering, strength {-run.dose:+g} to {run.dose:+g}",
        "swing.one_gap": "steering by one class-mean gap each way",
        "ablation": "ablation: gap closed",
        "patching": "patching: moved toward the donor",
    }
    sizes = {label: findings[name] for name, label in names.items() if findings[name].value is not None}
    axis = f"{run.readout.unit.capitalize()} of {run.design.behavior}"
    figures: list[Figure] = [_dose_curve(run, findings), _rate_curve(run, findings)]
    if len(sizes) > 1:
        figures.append(forest("Steering, ablation and patching", "With 95% intervals.", axis, sizes, reference=0.0))
    return figures


def _past_limit(run: Experiment) -> list[tuple[float, float, str]]:
    sizes, allowed = [dose for dose in run.plan.doses if dose > 0], within_limit(run.plan.divergences)
    if len(allowed) == len(sizes):
        return []
    edge = (max(allowed, default=0) + sizes[len(allowed)]) / 2
    return [(*sorted((sign * edge, sign * sizes[-1] * 1.05)), "past the KL budget") for sign in (-1, 1)]  # type: ignore[misc]


def _dose_curve(run: Experiment, findings: Findings) -> Chart:
    doses, ends, kinds = run.plan.doses, [-run.dose, run.dose], list(run.comparison.margins)
    series = []
    banded = [kind for kind in reversed(kinds) if kind != "random_position" and run.n_controls > 1]
    for kind in banded:
        shifts = [[run.shift(run.arm(kind, d, i)).mean() for i in range(run.n_controls)] for d in ends]
        low, high = (np.insert(edge(shifts, axis=1), 1, 0.0).tolist() for edge in (np.min, np.max))
        series.append(Series(CONTROL_NAMES[kind], [ends[0], 0, ends[1]], (), low, high, "band", "control"))
    for offset, kind in enumerate((kind for kind in kinds if kind not in banded), 1):
        series.append(_control_points(run, findings, "shift", kind, offset))
    steered = [findings[f"shift.{run.arm('steer', d).name}"] for d in doses]
    series.append(estimate_series(run.direction.label, doses, steered))
    caption = f"Mean change from unsteered, with 95% intervals; n = {len(run.answers)}. Controls run at ±{run.dose:g}."
    if banded:
        caption += f" Each band spans {run.n_controls} of them, and is joined to zero."
    axis = f"Change in {run.readout.unit} of {run.design.behavior}"
    return Chart("Dose response", caption, _STRENGTH, axis, series, _past_limit(run))


def _control_points(run: Experiment, findings: Findings, name: str, kind: str, offset: int, prefix: str = "") -> Series:
    """The finding `name` under one control, shifted sideways by `offset` so that intervals can be told apart."""
    estimates = [findings[f"{name}.{run.arm(kind, dose).name}"] for dose in (-run.dose, run.dose)]
    x = [dose + 0.04 * run.plan.doses[-1] * offset for dose in (-run.dose, run.dose)]
    return estimate_series(prefix + CONTROL_NAMES[kind].removesuffix("s"), x, estimates, kind="points", role="control")


def _rate_curve(run: Experiment, findings: Findings) -> Chart:
    doses, behavior = run.plan.doses, run.design.behavior
    series = [
        estimate_series(name, doses, [findings[f"{name}.{run.arm('steer', d).name}"] for d in doses])
        for name in (behavior.name, "accuracy")
        if name in rate_columns(run)
    ]
    for offset, kind in enumerate(run.comparison.margins, -1):
        series.append(_control_points(run, findings, behavior.name, kind, offset, f"{behavior}, "))
    caption = f"Greedy replies, with Wilson intervals; n = {len(run.answers)}. One control of each kind generates."
    if not behavior.shows:
        caption += " A reply counts as stopping if it ends no later than the unsteered one."
    return Chart("Generated replies", caption, _STRENGTH, "Share of replies", series, _past_limit(run))


def _arms_table(run: Experiment, findings: Findings) -> Table:
    measures = {
        "shift": f"{run.readout.unit.capitalize()} shift",
        **rate_columns(run),
        "tokens": "Tokens",
        "stop_log_odds": "Stop log-odds",
        "truncated": "Cut off",
        "degenerate": "Degenerate",
        "kl": "KL",
    }
    rows = []
    for arm in (arm for arm in run.said if arm.applies.any()):
        values = [findings.get(f"{name}.{arm.name}", Estimate(None)).value for name in measures]
        rows.append([arm.name, int(arm.applies.sum()), *(None if v is None else f"{v:.2f}" for v in values)])
    caption = "Stopped: no later than the unsteered reply. Tokens: in finished replies. Intervals are in the findings."
    return Table("Every arm that generated", caption, ["Arm", "Items", *measures.values()], rows)


def _examples(run: Experiment) -> Table:
    arms = [run.arm("steer", d) for d in (-run.dose, 0.0, run.dose)] + [run.arm("random_direction", run.dose)]
    rows = [
        [reply.item.text, next(iter(reply.item.answers), None), *(run.said[arm].generations[i].text for arm in arms)]
        for i, reply in enumerate(run.answers)
    ]
    changed = [row for row in rows if len(set(row[2:5])) > 1]
    caption = f"Steering changed {len(changed)} of {len(rows)} replies. Changed ones come first."
    strengths = [f"Strength {-run.dose:+g}", "Unsteered", f"Strength {run.dose:+g}", f"Random, {run.dose:+g}"]
    columns = ["Question", "Reference", *strengths]
    return Table("Examples", caption, columns, [*changed, *(row for row in rows if row not in changed)][:_EXAMPLES])


def item_rows(run: Experiment) -> pd.DataFrame:
    """A row for each arm and item that it applied to."""
    rows = []
    for arm, odds in run.odds.items():
        for i in np.flatnonzero(arm.applies).tolist():
            item = run.answers.replies[i].item
            row = {"id": item.id, "arm": arm.name, "text": item.text, "dose": arm.dose, run.readout.scale: odds[i]}
            if said := run.said.get(arm):
                row |= said.readings[i].columns(said.generations[i]) | {"stop_log_odds": said.stop_log_odds[i]}
                row["shows_behavior"] = said.flags[run.design.behavior.name][i]
            rows.append(row)
    return pd.DataFrame(rows)
