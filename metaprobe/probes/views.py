"""Figures and tables about reading a signal."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import roc_curve

from metaprobe.answers import Answers
from metaprobe.confidence.outputs import LABELS
from metaprobe.probes import checks
from metaprobe.probes.calibrate import calibrated
from metaprobe.probes.contract import Classifier
from metaprobe.probes.crossfit import Nested, Sweep
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.probe import Probe, Scorer
from metaprobe.report import Chart, Figure, Heatmap, Saveable, Section, Series, Table
from metaprobe.report.build import by_verdict, estimate_series, forest, level_line
from metaprobe.report.builder import ResultBuilder
from metaprobe.report.text import place_name
from metaprobe.stats.calibration import reliability
from metaprobe.stats.estimate import SMALLEST_EFFECT, Estimate
from metaprobe.stats.ranks import point_auroc

NAMES = LABELS | {
    "base_rate": "base rate (a constant)",
    "text_only": "text-only classifier",
    "topic": "the topic's rate",
    "baselines": "baselines together",
    "combined": "probe plus baselines",
    "linear_probe": "built-in linear probe",
    "letter_probability": "answer-letter probability",
    "p_true": "P(True)",
    "p_true_samples": "P(True) with samples",
    "self_consistency": "self-consistency",
    "semantic_entropy": "semantic entropy",
}
_HEADLINE = ("combined", "probe", "baselines", "sequence_probability")


def _by_layer(swept: Sweep) -> dict[str | int, dict[int, Nested]]:
    """Scores at each position and layer, with the method and penalty still chosen inside the folds."""
    by_place = swept.by(lambda c: c.at).items()
    return {at: {layer: one.nested() for layer, one in part.by(lambda c: c.layer).items()} for at, part in by_place}


def layer_curve(swept: Sweep, groups: np.ndarray, references: Mapping[str, Estimate]) -> Chart:
    layers = sorted(swept.layers)
    series = [
        estimate_series(place_name(at), list(row), [swept.folds.auroc(groups, s) for s in row.values()])
        for at, row in _by_layer(swept).items()
    ]
    series += [level_line(name, layers, e.value, "control") for name, e in references.items()]
    caption = (
        f"Held-out AUROC with 95% intervals; n = {len(groups):,}. The headline probe's layer is chosen inside each "
        "fold, not off this curve."
    )
    return Chart("Probe by layer", caption, "Layer", "AUROC", [*series, level_line("chance", layers, 0.5)])


def layer_map(swept: Sweep) -> Heatmap:
    folds, rows = swept.folds, _by_layer(swept).values()
    values = [[float(point_auroc(folds.labels, folds.held_out(s))) for s in row.values()] for row in rows]
    layers, places = list(map(str, swept.layers)), list(map(str, swept.places))
    return Heatmap("Layer and position", "Held-out AUROC.", "Layer", "Position", layers, places, values)


def roc(labels: np.ndarray, scores: Mapping[str, np.ndarray], controls: Sequence[str] = ()) -> Chart:
    series = []
    for name, values in scores.items():
        x, y, _ = roc_curve(labels, values)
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
        series.append(estimate_series(name, [x for x, _ in kept], [share for _, share in kept]))
    series.append(Series("perfect", [0, 1], [0, 1], role="reference"))
    caption = "Up to ten bins of equal mass, with Wilson intervals. Calibration is fitted away from the scored items."
    return Chart("Reliability", caption, f"Predicted chance of {outcome}", "Observed share", series)


def choices_table(swept: Sweep) -> Table:
    rows: list[list[Any]] = []
    for fold, best in enumerate(swept.best()):
        c = swept.candidates[best]
        rows.append([fold, str(c.at), c.layer, c.method, c.c, round(float(swept.validation[best, fold]), 3)])
    caption = (
        "Each fold's probe was chosen on the other four. Fold 0 is the test split, and its probe is the final one."
    )
    return Table("Chosen probes", caption, ["Fold", "Position", "Layer", "Method", "C", "Validation AUROC"], rows)


def standing(difference: Estimate) -> str:
    if difference.value is None or difference.p is None:
        return "unknown"
    if difference.p <= 0.05:
        return "probe better" if difference.value > 0 else "probe worse"
    return "tie" if max(-(difference.low or 0), difference.high or 0) < SMALLEST_EFFECT["auroc"] else "unclear"


def add_probe(report: ResultBuilder, signal: CrossFittedProbe, probe: Probe) -> None:
    """Put a probe in the report that holds its findings: a sentence, a section, its provenance and the artifact."""
    aurocs = {name.removeprefix("auroc."): estimate.value for name, estimate in report.findings.items()}
    sentence = f"The probe's held-out AUROC is {aurocs['probe']:.2f}"
    if probe.estimator is not None:
        sentence += f" with {probe.method}, against {aurocs['linear_probe']:.2f} for the built-in linear probe"
    sentence += f"; the final one reads {place_name(probe.at)} at layer {probe.layer}."
    report.say("auroc.probe", checks.ALONE, sentence)
    report.lead_figure = report.lead_figure or checks.BASELINES_FIGURE
    report.sections.append(signal_section(signal, report.findings, probe.target))
    report.provenance["probe"] = {name: getattr(probe, name) for name in ("target", "site", "layer", "at", "method")}
    add_estimator(report, signal.examples.estimator)
    add_artifact(report, "probe", probe, probe)


def add_estimator(report: ResultBuilder, estimator: Classifier) -> None:
    """Record a user's estimator, with its parameters."""
    if estimator is not None:
        written = estimator.__repr__(N_CHAR_MAX=10_000) if isinstance(estimator, BaseEstimator) else repr(estimator)
        report.provenance["estimator"] = name = " ".join(written.split())
        report.methods.append(f"The reported probe is {name}, cloned for each fit, with its layer chosen in each fold.")


def add_artifact(report: ResultBuilder, name: str, artifact: Saveable, scorer: Scorer) -> None:
    """One that cannot be stored is left out with a warning, so that the rest of the run can be saved."""
    if scorer.non_linear_reason:
        report.warnings.append(
            f"This run holds no {name}: mp.fit_{name} gives it in memory. {scorer.non_linear_reason}"
        )
    else:
        report.artifacts[name] = artifact


def signal_sentence(findings: Mapping[str, Estimate], target: str = "error", external: bool = False) -> str:
    """`external` marks replies that another model wrote."""
    check = findings["predicts_errors" if target == "error" else "predicts_truth"]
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
    verbs = {"probe better": "beats", "probe worse": "trails", "tie": "ties with"}
    verb = verbs.get(standing(findings["probe_minus.sequence_probability"]), "is not shown to differ from")
    value = {name: f"{findings[f'auroc.{name}'].value:.2f}" for name in _HEADLINE}
    return (
        f"{opening}: the probe takes the baselines' AUROC from {value['baselines']} to {value['combined']}, and alone "
        f"({value['probe']}) it {verb} sequence probability ({value['sequence_probability']})."
    )


def signal_section(signal: CrossFittedProbe, findings: Mapping[str, Estimate], target: str = "error") -> Section:
    """The probe by layer and beside its baselines, its ROC and reliability, and each fold's choice."""
    classes = "wrong against right answers" if target == "error" else "true against false statements"
    labels, swept = signal.folds.labels, signal.swept
    rivals = ["baselines", *signal.baselines]
    if signal.examples.estimator is not None:
        rivals.append("linear_probe")
    chances = {NAMES.get(n, n): calibrated(signal.folds, signal.nested[n]) for n in _HEADLINE[:2]}
    figures: list[Figure] = []
    tables = [_baselines_table(findings, rivals)]
    if len(swept.candidates) > 1:
        reference = {NAMES["sequence_probability"]: findings["auroc.sequence_probability"]}
        figures.append(layer_curve(swept, signal.groups, reference))
        tables.append(choices_table(swept))
    if len(swept.places) > 1:
        figures.append(layer_map(swept))
    caption = f"Held-out AUROC for {classes}, with 95% intervals; n = {len(labels):,}."
    aurocs = {NAMES.get(name, name): findings[f"auroc.{name}"] for name in ("combined", "probe", *rivals)}
    figures += [
        forest(checks.BASELINES_FIGURE, caption, "AUROC", aurocs, controls=[NAMES[n] for n in rivals], reference=0.5),
        roc(labels, {name: signal.scores(name) for name in _HEADLINE}, controls=_HEADLINE[2:]),
        reliability_chart(labels, chances, target),
    ]
    nouns = ("answered items", "wrong") if target == "error" else ("statements", "true")
    text = f"Scores are cross-fitted over five group folds on {len(labels):,} {nouns[0]}, "
    text += f"{labels.sum():,} of them {nouns[1]}."
    if (gain := findings.get("by_answer.gain")) and gain.value is not None:
        text += (
            " A probe can also learn which answers are usually right. With each correct answer kept within one fold, "
            f"its AUROC is {findings['by_answer.auroc.probe']}, and it adds {gain} to the baselines."
        )
    return Section("Is there a signal?", text, figures, tables)


def _baselines_table(findings: Mapping[str, Estimate], rivals: Sequence[str]) -> Table:
    columns, rows = ["Baseline", "AUROC", "Probe − baseline", "p", "Standing"], []
    for name in rivals:
        difference = findings[f"probe_minus.{name}"]
        rows.append([NAMES[name], str(findings[f"auroc.{name}"]), str(difference), difference.p, standing(difference)])
    if costs := {name: f"{findings[key].value:.0f}" for name in rivals if (key := f"cost.{name}") in findings}:
        costs["baselines"] = "all of those below"
        columns.append("Extra tokens an item")
        rows = [[*row, costs.get(name, "0")] for name, row in zip(rivals, rows, strict=True)]
    caption = "Paired on the same items; p is Holm-adjusted."
    return Table("The probe alone against each baseline", caption, columns, rows)


def replies_section(answers: Answers, findings: Mapping[str, Estimate]) -> Section:
    rows: list[list[Any]] = []
    for status, count in answers.counts.items():
        first = next(reply for reply in answers if reply.reading.status == status)
        share = str(findings[f"rate.{status}"])
        rows.append([status, count, share, first.item.text[:300], first.generation.text[:300]])
    columns = ["Outcome", "Replies", "Share", "A question", "Its reply"]
    caption = f"Only right and wrong answers enter the probes. The share that hedge is {findings['rate.hedged']}."
    grader = answers.setting.graders.describe()["grader"]
    return Section("The replies", f"Graded by {grader}.", (), [Table("Outcomes", caption, columns, rows)])
