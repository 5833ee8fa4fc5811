"""The test of a set of latents in words and figures."""

from collections.abc import Mapping, Sequence

from metaprobe.causal import checks
from metaprobe.causal.controls import beaten_controls
from metaprobe.causal.decision import SMALLEST_SHARE
from metaprobe.causal.latent_sets import ENOUGH, Labelled, SetTest
from metaprobe.causal.locate import SwapMap
from metaprobe.causal.use_views import brief, percent
from metaprobe.data.readers.records import counted
from metaprobe.engine.model import Model
from metaprobe.report import Chart, Check, Section, Series, Table
from metaprobe.report.build import by_verdict, estimate_series, forest, level_line
from metaprobe.report.text import listed, place_name
from metaprobe.sae.views import traits_table
from metaprobe.stats.estimate import Estimate

Findings = Mapping[str, Estimate]
_CONTROLS = {
    "random_position": "random positions",
    "random_latents": "sets of like frequency",
    "shuffled_label": "sets ranked on shuffled labels",
}
_BESIDE = {
    "tracking": "latents that track a trait",
    "dense": "dense direction",
    "dictionary": "whole dictionary",
    "error": "reconstruction error",
}


def _beside(test: SetTest) -> dict[str, str]:
    return {arm: label for arm, label in _BESIDE.items() if f"swap.{arm}" in test.findings}


def sentences(test: SetTest, findings: Findings, items: Labelled, chat_model: Model | None) -> dict[str, str]:
    """For `used_by_model`, for the share if it has an interval, and for each link of the chain that was tested."""
    said = {"used_by_model": _use(test, items, "the chat model" if chat_model else "the model")}
    if findings["mediated_share"].low is not None:
        said["mediated_share"] = _share(test)
    links = {
        "attention": ("draw attention to a known entity", "moves the last token's attention to the name by"),
        "recall": ("govern the recall of attributes", "lowers a right answer's log-probability by"),
    }
    for name, (does, moves) in links.items():
        if name in findings and (check := findings[name]).value is not None:
            denied = f"These latents do not {does}{'' if check.qualifier else ' more than their controls do'}"
            opening = by_verdict(check, f"These latents {does}", denied, f"It is unclear whether these latents {does}")
            controls = f"{brief(findings[f'{name}.random_latents'])} for other latents"
            if name == "recall":
                controls += f" and {brief(findings['recall.known_donor'])} for another known entity's"
            said[name] = f"{opening}: the swap {moves} {brief(check)}, against {controls}."
    return said


def questions(findings: Findings, items: Labelled) -> dict[str, Check]:
    """For the findings that `sentences` states."""
    behavior, others = items.readout.behavior, "other latents that fire as often"
    use, unit = f"use a set of latents for {behavior}", f"the {items.readout.unit} of {behavior}"
    return {
        "used_by_model": checks.swapping_beside(findings, f"Does the model {use}?", use, unit, "the set"),
        "mediated_share": Check("How much of the effect does the set carry?", "of the whole activation's effect"),
        "attention": Check("Do these latents draw attention to a known entity?", "change in attention", others),
        "recall": Check("Do they govern the recall of attributes?", "fall in an answer's log-probability", others),
    }


def _classes(items: Labelled) -> str:
    return "known and unknown entities" if items.at == "subject" else "questions that it can and cannot answer"


def _use(test: SetTest, items: Labelled, model: str) -> str:
    findings, outcome, behavior = test.findings, test.decision.outcome, items.readout.behavior
    used, kind = findings["used_by_model"], "known-entity latents" if items.at == "subject" else "error latents"
    if outcome == "untested":
        return f"Whether {model} uses {kind} could not be tested. {used.reason}"
    opening = by_verdict(
        used,
        f"{model.capitalize()} uses {kind} for {behavior}",
        f"{model.capitalize()} does not use this SAE's {kind} for {behavior}",
        f"It is unclear whether {model} uses {kind} for {behavior}",
    )
    if outcome in ("no_gap", "reversed_gap"):
        return f"{opening}. {used.reason} The gap is {brief(findings['swap.gap'])} in {items.readout.unit}."
    swapped = (
        f"Swapping {counted(test.k, 'latent')} of layer {test.swap.sae.layer} between {_classes(items)} moves the "
        f"{items.readout.unit} by {brief(findings['swap.direction'])}"
    )
    return f"{opening}. {swapped}; {beaten_controls('beats_random', findings, _CONTROLS)}. {used.reason or ''}".strip()


def _share(test: SetTest) -> str:
    findings, others = test.findings, {"top1": "best latent alone"} | _beside(test)
    beside = [f"{round(100 * (findings[f'share.{arm}'].value or 0))}% for the {label}" for arm, label in others.items()]
    share = percent(findings["mediated_share"])
    return f"The set carries {share} of the whole state's effect, against {listed(beside)}."


def sections(
    test: SetTest, findings: Findings, items: Labelled, swaps: SwapMap | None, heads: Sequence[str]
) -> list[Section]:
    """The swap, the map that chose its layer, and the chain."""
    axis = f"Change in {items.readout.unit} of {items.readout.behavior}, toward the donor"
    shown = [_swap_section(test, items, axis)] if test.run else []
    if swaps:
        shown.append(_map_section(swaps, test.swap.sae.layer, axis))
    if "attention" in findings:
        shown.append(_chain_section(findings, heads))
    return shown


def _swap_section(test: SetTest, items: Labelled, axis: str) -> Section:
    assert test.run
    findings, run, sae = test.findings, test.run, test.swap.sae
    text = (
        f"Each of {len(run.pairs)} held-out items was paired with a donor of the other class"
        f"{' and the same type' if run.pairs.same_topic else ''}. At {place_name(items.at)}, in layer {sae.layer} "
        f"({sae.site}), it took the donor's values of {counted(test.k, 'latent')}, and kept the others and the SAE's "
        f"reconstruction error. An effect is the change toward the donor in {items.readout}. Unedited, "
        f"{_classes(items)} differ by {brief(findings['swap.gap'])}.\n\n"
        f"The set is the smallest with {ENOUGH:.0%} of the best size's effect on validation items. Its mediated share "
        f"is its effect over the whole state's: {findings['mediated_share']}. The model counts as using the set if "
        f"that share is above {SMALLEST_SHARE:.0%} and the set beats every control"
        f"{', and tracks more than the traits below' if items.at == 'subject' else ''}."
    )
    rows = {"whole state": findings["swap.full"], "the set": findings["swap.direction"]}
    rows |= {label: findings[f"swap.{arm}"] for arm, label in _beside(test).items()}
    controls = {label: findings[f"swap.{kind}"] for kind, label in _CONTROLS.items()}
    caption = (
        f"95% intervals that allow for shared donors; n = {len(run.pairs)}. For control sets, the median and range of "
        f"{len(test.controls['random_latents'])}, on a representative sample of the pairs."
    )
    moved = forest(checks.SWAP_FIGURE, caption, axis, rows | controls, controls=[*controls], reference=0.0)
    margins = [
        [label, str(e := findings[f"beats_random.{kind}"]), e.n, e.p, test.lengths[kind], e.verdict == "supported"]
        for kind, label in _CONTROLS.items()
    ]
    caption = (
        "For positions the margin is paired. For sets it is over the median control, with a rank interval. The size of "
        "an edit is its mean length over that of the whole state's; the first is also the set's own."
    )
    columns = ["Control", "Margin", "Pairs", "p", "Size of the edit", "Beaten"]
    tables = [Table("The set's margin over each control", caption, columns, margins)]
    if beyond := {name.removeprefix("beyond."): e for name, e in findings.items() if name.startswith("beyond.")}:
        tables.append(traits_table("set", beyond))
    shares = [_share_figure(test)] if findings["mediated_share"].value is not None else []
    return Section("Does the model use a set of latents?", text, [*shares, moved], tables)


def _share_figure(test: SetTest) -> Chart:
    findings = test.findings
    sizes = sorted(int(name.removeprefix("share.top")) for name in findings if name.startswith("share.top"))
    series = [estimate_series("best k latents", sizes, [findings[f"share.top{k}"] for k in sizes])]
    series.append(estimate_series("the k that was chosen", [test.k], [findings["mediated_share"]], kind="points"))
    ends = [0, max(sizes)]
    for arm, label in _beside(test).items():
        series.append(level_line(label, ends, findings[f"share.{arm}"].value, "control"))
    series.append(level_line("whole state", ends, 1.0))
    caption = "On held-out pairs, with Fieller's 95% intervals. Those of the level lines are in the findings."
    return Chart("The share against k", caption, "Latents swapped, k", "Share of the whole state's effect", series)


def _map_section(swaps: SwapMap, layer: int, axis: str) -> Section:
    text = (
        f"On {swaps.gap.n} validation pairs, the whole state at {swaps.names[0]} was swapped after one layer. Layer "
        f"{layer} is the first in the later half of those that carry the difference, where the classes can be read."
    )
    series = [Series("whole state", list(swaps.layers), swaps.effects[0].tolist())]
    series.append(level_line("unedited difference", swaps.layers, swaps.gap.value))
    return Section("Which layer?", text, [Chart("Where the difference is carried", "", "Layer", axis, series)])


def _chain_section(findings: Findings, heads: Sequence[str]) -> Section:
    labels = {"": "the set", ".random_latents": "a set of like frequency", ".known_donor": "the set, known donor"}
    about = {
        "attention": ("Attention to the name", "Change in attention; up for a known donor, down for an unknown one"),
        "recall": ("Recall of an attribute", "Fall in the right answer's log-probability"),
    }
    figures, said = [], []
    for name, (title, axis) in about.items():
        if findings[name].value is None:
            said.append(f"{title} could not be tested. {findings[name].reason}")
            continue
        rows = {label: findings[name + end] for end, label in labels.items() if name + end in findings}
        figures.append(forest(title, f"95% intervals; n = {findings[name].n}.", axis, rows, [*rows][1:], 0.0))
    if heads:
        said.append(
            f"Attention runs from the prompt's last token to the name's, and is the mean of heads {', '.join(heads)} "
            "(layer.head), which most prefer known names among validation items. Unedited, it is "
            f"{brief(findings['attention.unedited'])}."
        )
    if findings["recall"].value is not None:
        said.append(
            "Recall is read in the quiz, which invites no refusal: a known entity takes an unknown one's latents. Any "
            "donor's latents may overwrite which entity is meant, so the fall must also exceed a known donor's."
        )
    return Section("Attention and recall", "\n\n".join(said), figures)
