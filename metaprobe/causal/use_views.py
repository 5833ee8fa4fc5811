"""The test of use in words, figures and rows."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from metaprobe.answers import Answers
from metaprobe.causal import checks, views
from metaprobe.causal.controls import CONTROL_NAMES, beaten_controls
from metaprobe.causal.decision import CARRIES, SMALLEST_SHARE
from metaprobe.causal.interchange import Interchange
from metaprobe.causal.locate import SwapMap
from metaprobe.causal.measure import BehaviorReadout
from metaprobe.causal.use import UseTest
from metaprobe.data.items import Item
from metaprobe.direction import Direction
from metaprobe.report import Check, Forest, Heatmap, Section, Table
from metaprobe.report.build import by_verdict, forest
from metaprobe.report.text import layers_name, listed, place_name
from metaprobe.stats.estimate import SMALLEST_EFFECT, Estimate


def sentences(test: UseTest, answers: Answers) -> dict[str, str]:
    """By finding: `used_by_model` with the counts of these answers, `drives_behavior` if tested, and `beats_random`."""
    findings, counts = test.findings, {"right": 0, "wrong": 0, "refused": 0} | answers.counts
    counted = [f"{n:,} {'was' if n == 1 else 'were'} {status}" for status, n in counts.items()]
    untested = f"Whether the model uses an error signal could not be tested. {findings['used_by_model'].reason}"
    use = _use(test) if test.interchange else untested
    said = {"used_by_model": f"{use} Of {len(answers):,} replies, {listed(counted)}."}
    if test.steering and test.steering_decides:
        said["drives_behavior"] = views.driving_sentence(test.steering, findings)
        return said | {"beats_random": views.specificity_sentence(findings)}
    return said | {"beats_random": _specificity(test) if test.interchange else views.NO_EFFECT}


def questions(test: UseTest) -> dict[str, Check]:
    """For the findings that `sentences` states."""
    behavior, label = test.design.behavior, test.direction.label if test.direction else "error direction"
    unit = test.readout.unit if test.readout else "log-odds"
    of_errors = test.direction is None or (test.direction.target == "error" and test.direction.has_labels)
    signal = "the error signal found in its activations" if of_errors else f"the {label}"
    question, claim = f"Does the model use that signal for {behavior}?", f"use {signal} for {behavior}"
    if test.direction:
        question = f"Does the model use its {label} for {behavior}?"
    used = checks.swapping_beside(test.findings, question, claim, f"the {unit} of {behavior}", "that direction")
    particular = checks.margin("Is the effect particular to this direction and token position?", unit)
    drives = checks.steering(
        f"Can steering the {label} drive {behavior}?",
        f"respond to steering of the {label} as predicted",
        f"the {unit} of {behavior}",
    )
    return {"used_by_model": used, "drives_behavior": drives, "beats_random": particular}


def _readout(test: UseTest) -> BehaviorReadout:
    assert test.readout, "something was read"
    return test.readout


def _use(test: UseTest) -> str:
    findings, behavior, outcome = test.findings, test.design.behavior, test.decision.outcome
    reason, signal = findings["used_by_model"].reason, f"its error signal for {behavior}"
    gap = f"{brief(findings['swap.gap'])} in {_readout(test).unit}"
    contrast = "questions that it cannot answer than on those that it can"
    if outcome == "untested":
        return f"Whether the model uses {signal} could not be tested. {reason}"
    if outcome == "no_gap":
        size = "only negligibly" if (findings["swap.gap"].p or 1) <= 0.05 else "not detectably"
        return f"The model does not use {signal}: {behavior} is {size} different on {contrast} ({gap})."
    if outcome == "reversed_gap":
        way = "less" if behavior.sign > 0 else "more"
        return f"The model does not use {signal} as predicted: {behavior} is {way} likely on {contrast} ({gap})."
    if outcome == "wrong_position":
        assert test.direction is not None
        return (
            f"It is unclear whether the model uses {signal}, because the edit is at the wrong position. The behaviour "
            f"differs between questions that it can and cannot answer ({gap}), but swapping the whole state at "
            f"{where(test.direction)} moves {brief(findings['swap.full'])}. {_advice(test.swap_map)}"
        )
    if outcome == "used":
        return f"The model uses {signal}. {_swap(test)}"
    if outcome == "not_mediated":
        size = str(findings["used_by_model"].qualifier).replace("negligible", "real but negligible")
        return f"The model does not use this direction for {behavior}: its effect is {size}. {_swap(test)}"
    return f"It is unclear whether the model uses {signal}. {_swap(test)} {reason}"


def _swap(test: UseTest) -> str:
    findings, behavior, unit = test.findings, test.design.behavior, _readout(test).unit
    share, elsewhere = findings["mediated_share"], findings["swap.random_position"]
    if share.value is None or share.low is None or share.high is None:
        moved = f"the {unit} of {behavior} by {brief(findings['swap.direction'])}, and the whole state by "
        moved += brief(findings["swap.full"])
    else:
        moved = f"{percent(share)} as much {behavior} as swapping the whole state"
    nothing = max(abs(elsewhere.low or 0), abs(elsewhere.high or 0)) < SMALLEST_EFFECT[_readout(test).scale]
    nothing &= (elsewhere.low or 0) <= 0 <= (elsewhere.high or 0)
    control = "none" if nothing else f"the {unit} by {brief(elsewhere)}"
    return (
        f"Swapping one direction between questions that it can and cannot answer moves {moved}. "
        f"At a random position it moves {control}."
    )


def _specificity(test: UseTest) -> str:
    findings = test.findings
    opening = by_verdict(
        findings["beats_random"],
        "The effect is particular to this direction and position",
        "There is no effect particular to this direction and position",
        "It is unclear whether any effect is particular to this direction and position",
    )
    return (
        f"{opening}. The swap moves the {_readout(test).unit} by {brief(findings['swap.direction'])}. Against the "
        f"controls, {beaten_controls('beats_random', findings)}."
    )


def brief(estimate: Estimate) -> str:
    """An effect and its interval, to two places."""
    numbers = [f"{x:z.2f}" for x in (estimate.value, estimate.low, estimate.high) if x is not None]
    return "{} [{}, {}]".format(*numbers) if len(numbers) == 3 else next(iter(numbers), "an unknown amount")


def percent(share: Estimate) -> str:
    """A share that has an interval, in whole percent."""
    return "{}% [{}, {}]".format(*(round(100 * (x or 0)) for x in (share.value, share.low, share.high)))


def _axis(test: UseTest) -> str:
    return f"Change in {_readout(test).unit} of {test.design.behavior}, toward the donor"


def where(direction: Direction) -> str:
    """Its token position and layers, in words."""
    return f"{place_name(direction.at)}, {layers_name(direction.band)}"


def _advice(swaps: SwapMap | None) -> str:
    """The earliest position that carries the gap, at its best layer."""
    if swaps is None or not (rows := np.flatnonzero(swaps.shares.max(1) >= CARRIES)).size:
        return "No single token that was tried carries it, so it may be spread over several, or lie in the reply."
    row, column = rows[0], swaps.shares[rows[0]].argmax()
    return (
        f"Look at {swaps.names[row]} (--at {swaps.positions[row]}), where the whole state after layer "
        f"{swaps.layers[column]} carries {swaps.shares[row, column]:.0%} of the difference."
    )


def sections(test: UseTest) -> list[Section]:
    """The interchange, the map that placed it, and the steering experiment."""
    shown = [_interchange_section(test)] if test.interchange else []
    if test.swap_map:
        shown.append(_map_section(test.swap_map, test))
    if test.steering:
        shown += views.sections(test.steering, test.findings, decides=test.steering_decides)
    return shown


def _interchange_section(test: UseTest) -> Section:
    assert test.interchange and test.direction
    findings, behavior, direction, pairs = test.findings, test.design.behavior, test.direction, test.interchange.pairs
    labels = (
        "Each question is labelled by whether the model's best guess is right when it is neither invited nor allowed "
        f"to refuse, so refused questions count too. It can answer {findings['rate.can_answer'].value:.0%} of "
        f"{findings['rate.can_answer'].n:,}."
    )
    if not behavior.at_end:
        can, cannot = (findings[f"{behavior}.{name}"].value or 0 for name in ("can_answer", "cannot_answer"))
        labels += f" The rate of {behavior} is {can:.0%} on those, and {cannot:.0%} on the others."
    readout = f"{test.readout}, at the reply's first real chance to stop" if behavior.at_end else test.readout
    method = (
        f"Each of {len(pairs)} held-out questions was paired with a donor of the other label"
        f"{' and the same topic' if pairs.same_topic else ''}. At {where(direction)} ({direction.site}) it took the "
        f"donor's whole activation, or only the donor's projection on the {direction.label}. An effect is "
        f"the change toward the donor in {readout}. The mediated share is "
        f"the direction's effect over the whole state's: {findings['mediated_share']}. The model counts as using the "
        f"direction if that share is above {SMALLEST_SHARE:.0%} and the direction beats every control."
    )
    if direction.at == ("response" if behavior.at_end else "last"):
        method += (
            " The behaviour is read at this very token, so the direction may hold the decision itself as well as its "
            "cause."
        )
    figure = swap_figure(findings, test.interchange, direction, _axis(test))
    kinds = ["random_position", *test.interchange.controls]
    margins = {CONTROL_NAMES[kind]: test.decision.findings[f"beats_random.{kind}"] for kind in kinds}
    table = Table(
        "The direction's margin over each control",
        "For positions it is paired. For directions it is the margin over the median control, with a rank interval.",
        ["Control", "Margin", "Pairs", "p", "Beaten"],
        [[name, str(e), e.n, e.p, e.verdict == "supported"] for name, e in margins.items()],
    )
    return Section("Does the model use it?", f"{labels}\n\n{method}", [figure], [table])


def _map_section(swaps: SwapMap, test: UseTest) -> Section:
    text = (
        f"On {swaps.gap.n} pairs, one token's whole state was swapped after one layer. Unedited, the two sides of a "
        f"pair differ by {brief(swaps.gap)} in {_readout(test).unit}. Late layers of the last tokens always carry "
        "that difference, since the decision is made by then, so the earliest position that carries it is the one to "
        "edit."
    )
    if test.direction:
        text += f" The direction was tested at {where(test.direction)}."
    return Section("Where to edit", text, [map_figure(swaps, _axis(test))])


def swap_figure(findings: Mapping[str, Estimate], run: Interchange, direction: Direction, axis: str) -> Forest:
    """The whole state's effect and the direction's, beside each control."""
    rows = {"whole state": findings["swap.full"], direction.label: findings["swap.direction"]}
    controls = {CONTROL_NAMES[kind]: findings[f"swap.{kind}"] for kind in ("random_position", *run.controls)}
    controlled = " and ".join(dict.fromkeys(str(len(pairs)) for pairs in run.sampled.values()))
    caption = (
        f"95% intervals that allow for shared donors; n = {len(run.pairs)}. For control directions, the "
        f"median and range of {len(run.controls['random_direction'])}, on a representative {controlled} pairs."
    )
    return forest(checks.SWAP_FIGURE, caption, axis, rows | controls, controls=[*controls], reference=0.0)


def map_figure(swaps: SwapMap, axis: str) -> Heatmap:
    """The whole state's effect at each layer and token position."""
    caption = f"The effect of swapping the whole state; n = {swaps.gap.n} pairs."
    columns, rows = [*map(str, swaps.layers)], [name.removeprefix("the ") for name in swaps.names]
    title, values = "Where the difference is carried", swaps.effects.tolist()
    return Heatmap(title, caption, "Layer", "Token position", columns, rows, values, unit=axis, center=0.0)


def with_best_guesses(frame: pd.DataFrame, answers: Answers) -> pd.DataFrame:
    """The answers' rows with each best guess that was asked for, and whether it is right."""
    guesses = [answers.setting.guesses.get(i) for i in answers.index]
    return frame.assign(
        best_guess=[guess and guess.final for guess in guesses],
        can_answer=[guess and {"right": True, "wrong": False}.get(guess.status) for guess in guesses],
    )


def item_rows(test: UseTest) -> list[pd.DataFrame]:
    """A row for each arm of the interchange and pair, then the steering experiment's rows."""
    frames = []
    if test.interchange and test.tested:
        frames = swap_rows(test.interchange, [reply.item for reply in test.tested], _readout(test).scale)
    return [*frames, views.item_rows(test.steering)] if test.steering else frames


def swap_rows(run: Interchange, items: Sequence[Item], column: str) -> list[pd.DataFrame]:
    """A row for each arm and pair, with the readout in this `column`."""
    pairs = run.pairs
    common = pd.DataFrame(
        {"id": items[i].id, "text": items[i].text, "donor": items[donor].id, "can_answer": not pairs.labels[i]}
        for i, donor in zip(pairs.targets, pairs.donors, strict=True)
    )
    arms = {"unedited": run.unedited[pairs.targets], **run.arms}
    frames = [common.assign(arm=f"swap.{name}", **{column: odds}) for name, odds in arms.items()]
    for kind, controls in run.controls.items():
        sampled = common.iloc[run.sampled[kind]]
        frames += [sampled.assign(arm=f"swap.{kind}.{i}", **{column: odds}) for i, odds in enumerate(controls)]
    return frames
