"""A steering experiment's sentences, figures and tables."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from metaprobe import stats
from metaprobe.causal.arms import CONTROLS
from metaprobe.causal.controls import CONTROL_NAMES, beaten_controls
from metaprobe.causal.damage import MOST_KL
from metaprobe.causal.experiment import Experiment
from metaprobe.report import Chart, Figure, Section, Series, Table
from metaprobe.report.build import by_verdict, estimate_series, forest
from metaprobe.report.text import listed, place_name
from metaprobe.stats.estimate import Estimate

Findings = Mapping[str, Estimate]
_DOSE = "Dose (multiples of the mean activation norm)"
_EXAMPLES = 12


def sentences(run: Experiment | None, found: Findings) -> list[str]:
    """The two verdicts of a test by steering alone."""
    used, specific = found["used_by_model"], found["beats_random"]
    if run is None:
        return [
            f"Whether the model uses such a signal could not be tested. {used.reason}",
            "So there was no effect to compare with random controls.",
        ]
    behavior, name = run.design.behavior, f"{run.direction.target} direction"
    drives = specific.verdict == "supported" and (used.low or 0) > 0
    use = by_verdict(
        used,
        f"The model uses the {name} for {behavior}",
        f"The {name} does not drive {behavior} as predicted",
        f"The {name} can drive {behavior}, but is not shown to be used for it"
        if drives
        else f"It is unclear whether the {name} drives {behavior}",
    )
    particular = by_verdict(
        specific,
        "The effect is particular to this direction and position",
        "The effect is not particular to this direction and position",
        "It is unclear whether the effect is particular to this direction and position",
    )
    controls = beaten_controls({kind: found[f"beats_random.{kind}"] for kind in CONTROLS})
    return [f"{use}. {effect_sentence(run, found)} {used.reason or ''}".strip(), f"{particular}: {controls}."]


def effect_sentence(run: Experiment, found: Findings) -> str:
    """The behaviour's rate at the negative dose, unsteered and at the positive dose, and the change in log-odds."""
    behavior = run.design.behavior
    down, unsteered, up = (found[f"{behavior}.{run.arm('steer', d).name}"].value for d in (-run.dose, 0.0, run.dose))
    rate = "The share of replies that stop in time" if behavior == "stopping" else f"The rate of {behavior}"
    return (
        f"{rate} is {down:.0%} at dose {-run.dose:+g}, {unsteered:.0%} unsteered and {up:.0%} at dose {run.dose:+g} "
        f"(n = {len(run.answers)}). Between those two doses the log-odds change by {found['swing']}."
    )


def readout_name(openings: Sequence[str]) -> str:
    """What the log-odds are of."""
    if not openings:
        return "stopping at the unedited reply's end"
    return f"a reply that opens with {listed([f'“{o}”' for o in openings], 'or')}"


def sections(run: Experiment, found: Findings) -> list[Section]:
    """For a test by steering alone, which has all its controls."""
    margins = {f"swing less {name}": found[f"beats_random.{kind}"] for kind, name in CONTROL_NAMES.items()}
    caption = (
        "Positions: paired over items, 95% interval. Directions: against the median control, with a rank interval "
        f"({found['beats_random.random_direction'].level:.0%})."
    )
    figures = [*_figures(run, found), forest("Margin over each control", caption, "Log-odds", margins, reference=0.0)]
    return [
        Section("Does the model use it?", _method(run, found), figures, [_arms_table(run, found)]),
        Section("Replies before and after steering", "", (), [_examples(run)]),
    ]


def secondary_section(run: Experiment, found: Findings) -> Section:
    """For steering beside an interchange, which gives the verdict."""
    text = (
        f"{_method(run, found)}\n\n{effect_sentence(run, found)} These pushes can be far larger than the model's own "
        "variation, and have one control of each kind, so they illustrate and decide nothing."
    )
    tables = [_arms_table(run, found), _examples(run)]
    return Section("Steering and ablation, as secondary evidence", text, _figures(run, found), tables)


def _method(run: Experiment, found: Findings) -> str:
    direction = run.direction
    text = (
        f"The {direction.target} direction was added at {place_name(direction.at)}, {direction.site} of layer "
        f"{direction.layer}, on {len(run.answers)} items that it was not fitted on. The readout is the log-odds of "
        f"{readout_name(run.openings)}. A dose is a multiple of the mean activation norm there. The primary dose, "
        f"{run.dose:g}, was fixed before any effect was seen, by a KL budget of {MOST_KL} on neutral text."
    )
    if direction.peers is not None:
        latents = min(len(direction.peers), run.n_controls)
        text += f" It is SAE latent {direction.latent}, and {latents} random directions are latents of like frequency."
    if run.gap_dose:
        text += (
            f" One gap between the class means is dose {run.gap_dose:.2f}, and from minus that to plus that the "
            f"log-odds change by {found['swing.one_gap']}."
        )
    return text + "".join(
        f" The direction's cosine with the {name} direction is {found[f'cosine.{name}']}."
        for name in ("refusal", "familiarity")
        if found.get(f"cosine.{name}", Estimate(None)).value is not None
    )


def _figures(run: Experiment, found: Findings) -> list[Figure]:
    sizes = {f"steering, dose {-run.dose:+g} to {run.dose:+g}": found["swing"]}
    sizes |= {"steering by one class-mean gap each way": found["swing.one_gap"]}
    sizes |= {"ablation: gap closed": found["ablation"], "patching: moved toward the donor": found["patching"]}
    axis = f"Log-odds of {run.design.behavior}"
    return [
        _dose_curve(run, found),
        _rate_curve(run, found),
        forest("Steering, ablation and patching", "At one layer, with 95% intervals.", axis, sizes, reference=0.0),
    ]


def _past_limit(run: Experiment) -> list[tuple[float, float, str]]:
    sizes = [dose for dose in run.design.signed if dose > 0]
    if len(run.allowed) == len(sizes):
        return []
    edge = (max(run.allowed, default=0) + sizes[len(run.allowed)]) / 2
    return [(*sorted((sign * edge, sign * sizes[-1] * 1.05)), "past the damage limit") for sign in (-1, 1)]  # type: ignore[misc]


def _dose_curve(run: Experiment, found: Findings) -> Chart:
    doses, ends = run.design.signed, [-run.dose, run.dose]
    series = []
    banded = CONTROLS[:0:-1] if run.n_controls > 1 else ()
    for kind in banded:
        shifts = [[run.shift(run.arm(kind, d, i)).mean() for i in range(run.n_controls)] for d in ends]
        low, high = (np.insert(edge(shifts, axis=1), 1, 0.0).tolist() for edge in (np.min, np.max))
        series.append(Series(CONTROL_NAMES[kind], [ends[0], 0, ends[1]], (), low, high, "band", "control"))
    for offset, kind in enumerate(kind for kind in CONTROLS if kind not in banded):
        single = [found[f"shift.{run.arm(kind, d).name}"] for d in ends]
        x = [d + 0.04 * doses[-1] * (offset + 1) for d in ends]  # side by side, so that the intervals can be told apart
        series.append(estimate_series(CONTROL_NAMES[kind].removesuffix("s"), x, single, kind="points", role="control"))
    own = [found[f"shift.{run.arm('steer', d).name}"] for d in doses]
    series.append(estimate_series(f"{run.direction.target} direction", doses, own))
    caption = f"Mean change from dose 0, with 95% intervals; n = {len(run.answers)}. Controls run at ±{run.dose:g}."
    if banded:
        caption += f" Each band spans {run.n_controls} of them, and is joined to zero."
    return Chart(
        "Dose response", caption, _DOSE, f"Change in log-odds of {run.design.behavior}", series, _past_limit(run)
    )


def _rate_curve(run: Experiment, found: Findings) -> Chart:
    doses, ends, behavior = run.design.signed, [-run.dose, run.dose], run.design.behavior
    series = [
        estimate_series(name, doses, [found[f"{name}.{run.arm('steer', d).name}"] for d in doses])
        for name in (behavior, "accuracy")
    ]
    for offset, (kind, name) in enumerate(CONTROL_NAMES.items(), -1):
        rates = [found[f"{behavior}.{run.arm(kind, d).name}"] for d in ends]
        x = [d + 0.04 * doses[-1] * offset for d in ends]  # side by side, so that the intervals can be told apart
        series.append(estimate_series(f"{behavior}, {name.removesuffix('s')}", x, rates, kind="points", role="control"))
    caption = f"Greedy replies, with Wilson intervals; n = {len(run.answers)}. One control of each kind generates."
    if behavior == "stopping":
        caption += " A reply counts as stopping if it ends no later than the unsteered one."
    return Chart("Generated replies", caption, _DOSE, "Share of replies", series, _past_limit(run))


def _arms_table(run: Experiment, found: Findings) -> Table:
    measures = {
        "shift": "Log-odds shift",
        "refusal": "Refusal",
        "hedging": "Hedging",
        "stopping": "Stopped",
        "tokens": "Tokens",
        "stop_log_odds": "Stop log-odds",
        "truncated": "Cut off",
        "accuracy": "Right",
        "degenerate": "Degenerate",
        "kl": "KL",
    }
    rows = []
    for arm in run.said:
        values = [found.get(f"{name}.{arm.name}", Estimate(None)).value for name in measures]
        rows.append([arm.name, int(arm.applies.sum()), *(None if v is None else f"{v:.2f}" for v in values)])
    caption = (
        "Stopped: ended no later than the unsteered reply. Tokens: among finished replies. "
        "Intervals are in the findings."
    )
    return Table("Every arm that generated", caption, ["Arm", "Items", *measures.values()], rows)


def _examples(run: Experiment) -> Table:
    arms = [run.arm("steer", d) for d in (-run.dose, 0.0, run.dose)] + [run.arm("random_direction", run.dose)]
    rows = [
        [reply.item.text, next(iter(reply.item.answers), None), *(run.said[arm].generations[i].text for arm in arms)]
        for i, reply in enumerate(run.answers)
    ]
    changed = [row for row in rows if len(set(row[2:5])) > 1]
    share = stats.rate([len(set(row[2:5])) > 1 for row in rows])
    caption = f"Steering changed {len(changed)} of {len(rows)} replies ({share.value:.0%}). Changed ones come first."
    columns = [
        "Question",
        "Reference",
        f"Dose {-run.dose:+g}",
        "Dose 0",
        f"Dose {run.dose:+g}",
        f"Random, {run.dose:+g}",
    ]
    return Table("Examples", caption, columns, [*changed, *(row for row in rows if row not in changed)][:_EXAMPLES])


def item_rows(run: Experiment) -> pd.DataFrame:
    """A row for each arm and item that it applied to."""
    rows = []
    for arm, odds in run.odds.items():
        for i in np.flatnonzero(arm.applies).tolist():
            item = run.answers.replies[i].item
            row = {"id": item.id, "arm": arm.name, "text": item.text, "dose": arm.dose, "log_odds": odds[i]}
            if said := run.said.get(arm):
                row |= said.readings[i].columns(said.generations[i]) | {"stop_log_odds": said.stop_log_odds[i]}
            rows.append(row)
    return pd.DataFrame(rows)
