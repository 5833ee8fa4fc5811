"""Figures and tables about reading a signal."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.metrics import roc_curve

from metaprobe.answers import Answers
from metaprobe.confidence.outputs import LABELS
from metaprobe.probes.calibrate import calibrated
from metaprobe.probes.crossfit import Nested, Sweep
from metaprobe.probes.probe import Probe
from metaprobe.probes.signal import Signal
from metaprobe.report import Chart, Figure, Heatmap, Section, Series, Table
from metaprobe.report.build import by_verdict, estimate_series, forest, level_line
from metaprobe.report.text import place_name
from metaprobe.stats.calibration import reliability
from metaprobe.stats.estimate import Estimate
from metaprobe.stats.ranks import point_auroc

NAMES = LABELS | {
    "base_rate": "base rate (a constant)",
    "text_only": "text-only classifier",
    "baselines": "baselines together",
    "combined": "probe plus baselines",
    "letter_probability": "answer-letter probability",
    "p_true": "P(True)",
    "p_true_samples": "P(True) with samples",
    "self_consistency": "self-consistency",
    "semantic_entropy": "semantic entropy",
}


def _by_layer(swept: Sweep) -> dict[str | int, dict[int, Nested]]:
    """Scores at each place and layer, with the method and penalty still chosen inside the folds."""
    found: dict[str | int, dict[int, Nested]] = {}
    for at, layer in dict.fromkeys((c.at, c.layer) for c in swept.candidates):
        found.setdefault(at, {})[layer] = swept.nested(lambda c: (c.at, c.layer) == (at, layer))  # noqa: B023
    return found


def layer_curve(swept: Sweep, groups: np.ndarray, references: Mapping[str, Estimate]) -> Chart:
    layers = sorted({c.layer for c in swept.candidates})
    series = [
        estimate_series(place_name(at), list(own), [swept.folds.auroc(groups, s) for s in own.values()])
        for at, own in _by_layer(swept).items()
    ]
    series += [level_line(name, layers, e.value, "control") for name, e in references.items()]
    caption = (
        f"Held-out AUROC with 95% intervals; n = {len(groups):,}. The headline probe's layer is chosen inside each "
        "fold, not off this curve."
    )
    return Chart("Probe by layer", caption, "Layer", "AUROC", [*series, level_line("chance", layers, 0.5)])


def layer_map(swept: Sweep) -> Heatmap:
    found, folds = _by_layer(swept), swept.folds
    values = [[float(point_auroc(folds.labels, folds.held_out(s))) for s in own.values()] for own in found.values()]
    layers = [str(layer) for layer in next(iter(found.values()))]
    return Heatmap("Layer and position", "Held-out AUROC.", "Layer", "Position", layers, list(map(str, found)), values)


def roc(labels: np.ndarray, scores: Mapping[str, np.ndarray], controls: Sequence[str] = ()) -> Chart:
    series = []
    for name, own in scores.items():
        x, y, _ = roc_curve(labels, own)
        keep = np.unique(np.linspace(0, len(x) - 1, 400).astype(int))
        series.append(Series(NAMES.get(name, name), x[keep], y[keep], role="control" if name in controls else "main"))
    series.append(Series("chance", [0, 1], [0, 1], role="reference"))
    return Chart("ROC", "Held-out scores.", "False positive rate", "True positive rate", series)


def reliability_chart(labels: np.ndarray, probabilities: Mapping[str, np.ndarray], outcome: str) -> Chart:
    series = []
    for name, p in probabilities.items():
        bins = reliability(labels, p)
        # Tied probabilities can leave a bin with an item or two, whose share would be drawn as a spike.
        kept = [(x, share) for x, share in bins if share.n >= len(labels) / 50]
        series.append(estimate_series(name, *zip(*kept, strict=True)))
    series.append(Series("perfect", [0, 1], [0, 1], role="reference"))
    caption = "Up to ten bins of equal mass, with Wilson intervals. Calibration is fitted away from the scored items."
    return Chart("Reliability", caption, f"Predicted chance of {outcome}", "Observed share", series)


def choices_table(swept: Sweep) -> Table:
    rows: list[list[Any]] = []
    for fold, best in enumerate(swept.best()):
        c = swept.candidates[best]
        rows.append([fold, str(c.at), c.layer, c.method, c.c, round(float(swept.validation[best, fold]), 3)])
    caption = (
        "Each fold's probe was chosen on the other four. Fold 0 is the test split, and its probe is the one saved."
    )
    return Table("Chosen probes", caption, ["Fold", "Position", "Layer", "Method", "C", "Validation AUROC"], rows)


def standing(difference: Estimate) -> str:
    if difference.value is None or difference.p is None:
        return "unknown"
    return "tie" if difference.p > 0.05 else "probe better" if difference.value > 0 else "probe worse"


def describe(probe: Probe) -> dict[str, Any]:
    return {"probe": {name: getattr(probe, name) for name in ("target", "site", "layer", "at", "method")}}


def probe_sentence(found: Mapping[str, Estimate], probe: Probe) -> str:
    return (
        f"The probe's held-out AUROC is {found['auroc.probe'].value:.2f}; the saved one reads "
        f"{place_name(probe.at)} at layer {probe.layer}."
    )


def signal_sentence(found: Mapping[str, Estimate], target: str = "error", external: bool = False) -> str:
    """`external` marks replies that another model wrote."""
    check = found["predicts_errors" if target == "error" else "predicts_truth"]
    claim = "predicts errors" if target == "error" else "tells true statements from false"
    claim += " beyond what the output shows"
    what = "external detector" if external else "internal signal"
    if check.value is None:
        return f"Whether an {what} {claim} could not be tested. {check.reason}"
    opening = by_verdict(
        check,
        f"An {what} {claim}",
        f"No {what} was found that {claim}",
        f"It is unclear whether an {what} {claim}",
    )
    verbs = {"probe better": "beats", "probe worse": "trails"}
    verb = verbs.get(standing(found["probe_minus.sequence_probability"]), "only ties with")
    value = {
        name: f"{found[f'auroc.{name}'].value:.2f}"
        for name in ("baselines", "combined", "probe", "sequence_probability")
    }
    return (
        f"{opening}: the probe takes the baselines' AUROC from {value['baselines']} to {value['combined']}, and alone "
        f"({value['probe']}) it {verb} sequence probability ({value['sequence_probability']})."
    )


def signal_section(signal: Signal, found: Mapping[str, Estimate], target: str = "error") -> Section:
    """Where the findings hold `cost.*`, the table of baselines shows it."""
    classes = "wrong against right answers" if target == "error" else "true against false statements"
    costed = any(name.startswith("cost.") for name in found)
    labels, shown = signal.folds.labels, ("combined", "probe", "baselines", "sequence_probability")
    order = ["combined", "probe", "baselines", *signal.baselines]
    chances = {NAMES.get(n, n): calibrated(signal.folds, signal.nested[n]) for n in shown[:2]}
    figures: list[Figure] = [
        layer_curve(signal.sweep, signal.groups, {NAMES["sequence_probability"]: found["auroc.sequence_probability"]}),
        forest(
            "Probe and baselines",
            f"Held-out AUROC for {classes}, with 95% intervals; n = {len(labels):,}.",
            "AUROC",
            {NAMES.get(name, name): found[f"auroc.{name}"] for name in order},
            controls=[NAMES[name] for name in order[2:]],
            reference=0.5,
        ),
        roc(labels, {name: signal.scores(name) for name in shown}, controls=shown[2:]),
        reliability_chart(labels, chances, target),
    ]
    rows = [
        [NAMES[name], str(found[f"auroc.{name}"]), str(difference), difference.p, standing(difference)]
        + [_cost(found, name, signal.baselines)] * costed
        for name in order[2:]
        for difference in [found[f"probe_minus.{name}"]]
    ]
    columns = ["Baseline", "AUROC", "Probe less baseline", "p", "Standing", *["Extra tokens an item"] * costed]
    tables = [
        Table("The probe alone against each baseline", "Paired on the same items; p is Holm-adjusted.", columns, rows)
    ]
    nouns = ("answered items", "wrong") if target == "error" else ("statements", "true")
    text = f"Scores are cross-fitted over five group folds on {len(labels):,} {nouns[0]}, "
    text += f"{labels.sum():,} of them {nouns[1]}."
    if (gain := found.get("by_answer.gain")) and gain.value is not None:
        text += (
            " A probe can also learn which answers are usually right. With each correct answer kept within one fold, "
            f"its AUROC is {found['by_answer.auroc.probe']}, and it adds {gain} to the baselines."
        )
    if len(signal.sweep.candidates) == 1:
        return Section("Is there a signal?", text, figures[1:], tables)
    if len({c.at for c in signal.sweep.candidates}) > 1:
        figures.insert(1, layer_map(signal.sweep))
    return Section("Is there a signal?", text, figures, [*tables, choices_table(signal.sweep)])


def _cost(found: Mapping[str, Estimate], name: str, baselines: Sequence[str]) -> str:
    if name == "baselines":
        return "all of those below" if any(f"cost.{n}" in found for n in baselines) else "0"
    return f"{found.get(f'cost.{name}', Estimate(0)).value:.0f}"


def replies_section(answers: Answers, found: Mapping[str, Estimate]) -> Section:
    rows: list[list[Any]] = []
    for status, count in answers.counts.items():
        first = next(reply for reply in answers if reply.reading.status == status)
        rows.append([status, count, str(found[f"rate.{status}"]), first.item.text[:300], first.generation.text[:300]])
    columns = ["Outcome", "Replies", "Share", "A question", "Its reply"]
    caption = f"Only right and wrong answers enter the probes. The share that hedge is {found['rate.hedged']}."
    grader = answers.setting.graders.describe()["grader"]
    return Section("The replies", f"Graded by {grader}.", (), [Table("Outcomes", caption, columns, rows)])
