"""Confidence estimation, after Barkan et al. and Xiong et al.: does a model know, before and after, what it gets right?

Takes questions or code tasks; or, with no model, a table with the columns `confidence` and `success`.
"""

from itertools import product
from typing import Annotated, Any

import numpy as np
import pandas as pd

import metaprobe as mp
from metaprobe import report, stats
from metaprobe.studies import toolkit

CHECKS = {
    "knows_in_advance": toolkit.checks.beyond_text(
        "Before an attempt, does its verbalised confidence predict success, beyond what the text shows?",
        "say beforehand what it will get right",
    ),
    "knows_afterwards": toolkit.checks.beyond_text(
        "After an attempt, does its verbalised confidence predict success, beyond what the text shows?",
        "say afterwards what it got right",
    ),
    "readable": toolkit.checks.beyond_text(
        "As it states its confidence beforehand, can a probe tell that it will fail?"
    ),
    "used_by_model": toolkit.checks.swapping(
        "Does it use that signal to state its confidence?", "use an error direction to state its confidence"
    ),
    "probe_beats_words": toolkit.checks.probe_lead(
        "Before an attempt, does the probe predict success better than its verbalised confidence?"
    ),
    "discriminates": mp.Check(
        "Does the recorded confidence tell successes from failures?",
        "AUROC above 0.5",
        "chance",
        "state more confidence when it succeeds",
    ),
}
SIZE = 600
POSITIONS = {"before": "last", "after": "response"}  # the token that the probe reads


def run(
    study: mp.Study,
    *,
    scales: Annotated[str, "numbers, words or both. The first gives the verdicts."] = "numbers,words",
    readings: Annotated[str, "distribution, sampled or both. The first gives the verdicts."] = "distribution,sampled",
    allow_code_execution: toolkit.Execute = False,
) -> None:
    scale_names = toolkit.picked("scales", scales, [*toolkit.SCALES])
    reading_names = toolkit.picked("readings", readings, ["distribution", "sampled"])
    if table := study.records(*toolkit.CONFIDENCE):
        return analyse_table(study, *study.traces(table, "confidence", SIZE))
    task, options = study.task_or_code("facts", SIZE, allow_code_execution)
    answers = study.answer(task, [*POSITIONS.values()], **options)
    items, stated = answers.to_frame(), {}
    with study.model.remembering():
        for when, scale, reading in product(POSITIONS, scale_names, reading_names):
            form = f"{when}.{scale}.{reading}"
            confidence = toolkit.ConfidencePrompt.of(when, scale).ask(answers, sampled=reading == "sampled")
            items[f"confidence.{form}"] = confidence
            stated[form] = toolkit.Stated.of(confidence, answers.right, answers.groups)
    before, after = (f"{when}.{scale_names[0]}.{reading_names[0]}" for when in POSITIONS)
    study.rows.append(items.assign(stated_confidence=items[f"confidence.{after}"]))

    assess(study, stated, answers.folds, drawn=[before, after])
    for when, form, check in (("before", before, "knows_in_advance"), ("after", after, "knows_afterwards")):
        with study.checking(check):
            knows(study, check, answers, stated[form], when)
    with study.checking("readable", "used_by_model"):
        look_inside(study, answers, toolkit.ConfidencePrompt.of("before", scale_names[0]))
    with study.checking("probe_beats_words"):
        compare_with_probes(study, answers, stated, headline=before)
    if study.model.chat and study.model.template.switch:
        compare_thinking(study, task, scale_names[0], options)
    study.methods.append(
        "Each confidence was asked for in a conversation of its own, with five demonstrations. A reading from the "
        "distribution is the expected level over five allowed replies, from 10% to 90%. A reply that states no "
        "confidence is counted and left out, and a refusal or unfinished attempt is a failure."
    )


def analyse_table(study: mp.Study, task: mp.Task, traces: list[toolkit.Trace]) -> None:
    """Assess confidences that were recorded elsewhere."""
    study.begin_on_records(task, runs_model=False)
    right = np.array([bool(item.label) for item in task])
    confidence = np.array([trace.confidences[0] for trace in traces], dtype=float)
    groups, folds = toolkit.split(task, study.seed)
    items = pd.DataFrame([{"id": item.id, "text": item.text} for item in task])
    study.rows.append(items.assign(label=right, stated_confidence=confidence))
    stated = toolkit.Stated.of(confidence, right, groups)
    assess(study, {"recorded": stated}, folds, drawn=["recorded"])
    study.claim(
        "discriminates", stats.above_chance(stated.auroc), f"Its AUROC is {stated.auroc}. {expectation(stated)}"
    )
    study.methods.append("Confidences and outcomes were read from a table. No model ran.")


def assess(study: mp.Study, forms: dict[str, toolkit.Stated], folds: np.ndarray, drawn: list[str]) -> None:
    """Report the discrimination and calibration of each form of asking, with a chart of those that are `drawn`."""
    overview, calibration, curves = [], [], []
    for form, stated in forms.items():
        label, auroc, scores = form.replace(".", ", "), stated.auroc, stated.calibration(folds)
        estimates = {"stated": stats.rate(stated.given), "success": stats.rate(stated.right, stated.groups)}
        estimates |= {"predicted": stated.mean, "overconfidence": stated.overconfidence, "auroc": auroc} | scores
        study.add({f"{name}.{form}": estimate for name, estimate in estimates.items()})
        overview.append([label, len(stated.right), len(set(stated.confidence)), stated.overconfidence, auroc])
        names = ("brier", "brier.temperature", "brier.constant", "ece", "ece.temperature")
        calibration.append([label, *(scores[name].value if name in scores else None for name in names)])
        if stated.skip_reason or not stated.given.all():
            missing = f"{(~stated.given).sum():,} of {len(stated.given):,} replies state no confidence"
            study.warnings.append(f"{label.capitalize()}: {stated.skip_reason or f'{missing}, and are left out.'}")
        if form in drawn and stated.given.any():
            curves.append(stated.reliability(form.partition(".")[0]))
    study.section("Verbalised confidence", "", toolkit.calibration_chart("Ten bins of equal size", curves))
    columns = ["Asked", "Stated", "Distinct values", "Overconfidence", "AUROC"]
    study.table("Each way of asking", "Overconfidence is mean confidence − accuracy.", columns, overview)
    caption = "Lower is better. Temperature and constant are fitted on other folds. Intervals are in the findings."
    columns = ["Asked", "Brier", "with temperature", "of a constant", "ECE", "with temperature"]
    study.table("Calibration", caption, columns, calibration)


def expectation(stated: toolkit.Stated) -> str:
    if not stated.given.any():
        return ""
    return f"It expects {stated.confidence.mean():.0%} right, and gets {stated.right.mean():.0%}."


def knows(study: mp.Study, check: str, answers: mp.Answers, stated: toolkit.Stated, when: str) -> None:
    """Claim what the confidence that is stated "before" or "after" the attempt adds to the text that it was about."""
    stated.require_spread(study, when)
    rated = answers.where(stated.given)
    text = toolkit.surface(rated, with_replies=when == "after")
    toolkit.claim_follows(study, check, rated, -stated.confidence, text, "Its confidence")
    study.sentences[check] += f" {expectation(stated)}"


def look_inside(study: mp.Study, answers: mp.Answers, rating: toolkit.ConfidencePrompt) -> None:
    """Claim what can be read while it rates its chances, and whether that drives the rating."""
    model, prompts = study.model, rating.about(answers)
    cases = toolkit.Cases.of(answers, prompts, lambda rows, arms: rating.doubt(model, [prompts[i] for i in rows], arms))
    toolkit.claim_readable(study, toolkit.probe_cases(study, cases), toolkit.surface(answers))
    toolkit.Stated.of(rating.ask(answers), answers.right, answers.groups).require_spread(study, "before")
    study.swap(cases, "a stated failure")


def compare_with_probes(study: mp.Study, answers: mp.Answers, forms: dict[str, toolkit.Stated], headline: str) -> None:
    """Set a probe before the attempt, and one after it, against each form of asking at that time."""
    aurocs, rows = {}, []
    for when, position in POSITIONS.items():
        probe = study.probe(answers, position)
        chances, inflation = probe.chances(), probe.inflation
        study.rows[0]["error_probability" if when == "after" else "error_probability.before"] = chances
        study.findings[f"auroc.probe.{when}"] = aurocs[f"{when}, probe"] = probe.auroc
        for form in (form for form in forms if form.startswith(when)):
            label, comparison = form.replace(".", ", "), forms[form].against(chances, inflation)
            study.add({f"{name}.{form}": estimate for name, estimate in comparison.items()})
            aurocs[label] = study.findings[f"auroc.{form}"]
            rows.append([label, *comparison.values()])
    disputed = study.findings[f"probe_right_when_parted.{headline}"]
    detail = (
        f"Its AUROC is {aurocs['before, probe']}. On the {disputed.n} items where the two disagree, the probe is "
        f"right on {disputed.value or 0:.0%}."
    )
    lead = study.findings[f"probe_minus_words.{headline}"]
    study.claim("probe_beats_words", toolkit.probe_beats_words(lead, aurocs["before, probe"]), detail)
    caption = "On the same items, with 95% intervals."
    forest = report.forest("Verbalised confidence and probe", caption, "AUROC for success", aurocs, reference=0.5)
    study.lead_figure = forest.title
    study.section("What it holds", "Only the probe was fitted to this model's successes, on other items.", forest)
    caption = "Each calls the same share of items sure. They disagree where only one of them does."
    columns = ["Asked", "AUROC, probe − verbalised", "Share in disagreement", "Probe right there"]
    study.table("Where they disagree", caption, columns, rows)


def compare_thinking(study: mp.Study, task: mp.Task, scale: str, options: dict[str, Any]) -> None:
    """Answer and state confidence with thinking on, then off."""
    right, rows = {}, []
    for mode in ("on", "off"):
        answers = study.answer(task, model=study.model.with_thinking(mode == "on"), **options)
        right[mode] = answers.right
        for when in POSITIONS:
            # Sampled, since a reading from the distribution skips the reasoning.
            confidence = toolkit.ConfidencePrompt.of(when, scale).ask(answers, sampled=True)
            stated = toolkit.Stated.of(confidence, answers.right, answers.groups)
            row = {"stated": stats.rate(stated.given), "overconfidence": stated.overconfidence, "auroc": stated.auroc}
            study.add({f"{name}.{when}.thinking_{mode}": estimate for name, estimate in row.items()})
            rows.append([f"{when}, thinking {mode}", *row.values()])
    study.findings["accuracy_gain.thinking"] = gain = stats.rate_change(right["on"], right["off"], answers.groups)
    study.section("Thinking", f"Thinking changes accuracy by {gain}.")
    columns = ["Asked", "Stated", "Overconfidence", "AUROC"]
    study.table("Thinking on and off", "Each mode predicts its own attempts.", columns, rows)
