"""Confidence estimation, after Barkan et al. and Xiong et al.: does a model know, before and after, what it gets right?

Takes questions or code tasks; or, with no model, a table with the columns `confidence` and `success`.
"""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Annotated, Any

import numpy as np
import pandas as pd

from metaprobe import stats
from metaprobe.answers import Answers
from metaprobe.confidence import asked
from metaprobe.confidence.judged import contexts
from metaprobe.data.grouping import split
from metaprobe.data.prompts import question_text
from metaprobe.data.readers.records import Table as Records
from metaprobe.data.readers.traces import CONFIDENCE
from metaprobe.probes.crossfitted import CrossFittedProbe, answers_right, failures
from metaprobe.report import Chart, Section, Series, Table
from metaprobe.report.build import forest
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import Estimate, above_chance, decide
from metaprobe.stats.means import rate_change
from metaprobe.studies.context import Execute, Study, picked
from metaprobe.studies.stated import Stated

CHECKS = {
    "knows_in_advance": "Before an attempt, does its stated confidence tell what it will get right?",
    "knows_afterwards": "After an attempt, does its stated confidence tell what it got right?",
    "probe_beats_words": "Before an attempt, does the probe know more than the words say?",
    "discriminates": "Does the recorded confidence tell successes from failures?",
}
_SIZE, _PLACES = 240, {"before": "last", "after": "response"}


def run(
    request: Study,
    *,
    scales: Annotated[str, "numbers, words or both. The first gives the verdicts."] = "numbers,words",
    readings: Annotated[str, "distribution, sampled or both. The first gives the verdicts."] = "distribution,sampled",
    allow_code_execution: Execute = False,
) -> ResultBuilder:
    forms = list(
        product(picked("scales", scales, [*asked.SCALES]), picked("readings", readings, ["distribution", "sampled"]))
    )
    if table := request.records(*CONFIDENCE):
        return _recorded(request, table)
    task, own = request.task_or_code("facts", _SIZE, allow_code_execution)
    answers = request.answer(task, [*_PLACES.values()], **own)
    parts, right = request.begin(answers), answers_right(answers)
    with request.model.remembering():
        said = {
            f"{when}.{scale}.{reading}": _ask(answers, when, scale, reading)
            for when in _PLACES
            for scale, reading in forms
        }
    stated = {form: Stated.of(own, right, answers.groups) for form, own in said.items()}
    main = {when: f"{when}.{'.'.join(forms[0])}" for when in _PLACES}
    columns = {f"confidence.{form}": own for form, own in said.items()} | {"stated_confidence": said[main["after"]]}
    parts.rows.append(answers.to_frame().assign(**columns))
    _describe(parts, stated, answers.folds, list(main.values()))
    for when, name in zip(_PLACES, ("knows_in_advance", "knows_afterwards"), strict=True):
        parts.claim(name, above_chance(stated[main[when]].auroc), _words(stated[main[when]]))
    _probes(parts, answers, stated, main)
    if "enable_thinking" in str(request.model.tokenizer.chat_template):
        _thinking(parts, request, answers, forms[0][0], own)
    parts.methods.append(
        "Each confidence was asked for in a conversation of its own, with five demonstrations. A reading from the "
        "distribution is the expected level over five allowed replies, from 10% to 90%. A reply that states no "
        "confidence is counted and left out, and a refusal or unfinished attempt is a failure."
    )
    return parts


def _ask(answers: Answers, when: str, scale: str, reading: str) -> np.ndarray:
    model, kind = answers.setting.model, answers.setting.task.kind
    texts = [
        asked.shown(question_text(r.item, kind), answer=(r.reading.final or "").strip() if when == "after" else None)
        for r in answers
    ]
    prompts = asked.prompts(model, when, scale, texts, contexts(answers))
    return (
        asked.sampled(model, prompts, scale, answers.setting.seed)
        if reading == "sampled"
        else asked.from_distribution(model, prompts, scale)
    )


def _recorded(request: Study, table: Records) -> ResultBuilder:
    task, traces = request.traces(table, "confidence", _SIZE)
    parts, right = request.begin_on_records(task, runs_model=False), np.array([bool(item.label) for item in task])
    confidence, (groups, folds) = np.array([t.confidences[0] for t in traces], dtype=float), split(task, request.seed)
    stated, frame = Stated.of(confidence, right, groups), pd.DataFrame([{"id": i.id, "text": i.text} for i in task])
    parts.rows.append(frame.assign(label=right, stated_confidence=confidence))
    _describe(parts, {"recorded": stated}, folds, ["recorded"])
    parts.claim("discriminates", above_chance(stated.auroc), _words(stated))
    parts.methods.append("Confidences and outcomes were read from a table. No model ran.")
    return parts


def _words(stated: Stated) -> str:
    if stated.skip_reason:
        return ""
    return (
        f"Its AUROC is {stated.auroc}. It expects {stated.confidence.mean():.0%} right, and gets "
        f"{stated.right.mean():.0%}."
    )


def _describe(parts: ResultBuilder, stated: Mapping[str, Stated], folds: np.ndarray, drawn: Sequence[str]) -> None:
    rows, calibration = list[list[Any]](), list[list[Any]]()
    for form, own in stated.items():
        found = {"stated": stats.rate(own.given), "predicted": own.mean, "success": stats.rate(own.right, own.groups)}
        found |= {"overconfidence": own.overconfidence, "auroc": own.auroc} | own.calibration(folds)
        parts.add({f"{figure}.{form}": estimate for figure, estimate in found.items()})
        label = form.replace(".", ", ")
        rows.append(
            [label, len(own.right), len(set(own.confidence)), *(str(found[n]) for n in ("overconfidence", "auroc"))]
        )
        names = ("brier", "brier.temperature", "brier.constant", "ece", "ece.temperature")
        calibration.append([label, *(found[n].value if n in found else None for n in names)])
        if own.skip_reason or not own.given.all():
            missing = f"{(~own.given).sum():,} of {len(own.given):,} replies state no confidence, and are left out."
            parts.warnings.append(f"{label.capitalize()}: {own.skip_reason or missing}")
    series = [stated[form].reliability(form.partition(".")[0]) for form in drawn if stated[form].given.any()]
    series.append(Series("calibrated", [0, 1], [0, 1], role="reference"))
    chart = Chart(
        "Predicted against true success",
        "Ten bins of equal size, with 95% intervals.",
        "Stated confidence",
        "Share right",
        series,
    )
    tables = [
        Table(
            "Each way of asking",
            "Overconfidence is mean confidence less accuracy.",
            ["Asked", "Stated", "Distinct values", "Overconfidence", "AUROC"],
            rows,
        ),
        Table(
            "Calibration",
            "Lower is better. Temperature and constant are fitted on other folds. Intervals are in the findings.",
            ["Asked", "Brier", "with temperature", "of a constant", "ECE", "with temperature"],
            calibration,
        ),
    ]
    parts.sections.append(Section("What it says", "", [chart], tables))


def _probes(parts: ResultBuilder, answers: Answers, stated: Mapping[str, Stated], main: Mapping[str, str]) -> None:
    if skip_reason := failures(answers).skip_reason:
        return parts.untested(skip_reason, "probe_beats_words")
    drawn: dict[str, Estimate] = {}
    rows = []
    for when, at in _PLACES.items():
        probed = CrossFittedProbe.of(failures(answers), at)
        chances, inflation = probed.chances(), probed.inflation
        parts.rows[0]["error_probability" if when == "after" else "error_probability.before"] = chances
        parts.findings[f"auroc.probe.{when}"] = drawn[f"{when}, probe"] = probed.auroc
        for form, own in stated.items():
            if form.startswith(when):
                found = own.against(chances, inflation)
                parts.add({f"{figure}.{form}": estimate for figure, estimate in found.items()})
                rows.append([form.replace(".", ", "), *map(str, found.values())])
                drawn[form.replace(".", ", ")] = own.auroc
    parted = parts.findings[f"probe_right_when_parted.{main['before']}"]
    answer = (
        f"Its AUROC is {drawn['before, probe']}. On the {parted.n} items where the two part, the probe is right on "
        f"{parted.value or 0:.0%}."
    )
    parts.claim("probe_beats_words", decide(parts.findings[f"probe_minus_words.{main['before']}"], "auroc"), answer)
    figure = forest(
        "Words and probe", "On the same items, with 95% intervals.", "AUROC for success", drawn, reference=0.5
    )
    caption = "Each calls the same share of items sure. They part where only one of them does."
    table = Table(
        "Where they part",
        caption,
        ["Asked", "Probe's AUROC less the words'", "Share parted", "Probe right there"],
        rows,
    )
    text = "The probe was fitted to this model's successes on other items, and the words were not."
    parts.sections.append(Section("What it holds", text, [figure], [table]))


def _thinking(parts: ResultBuilder, request: Study, answers: Answers, scale: str, own: Mapping[str, Any]) -> None:
    """Sampled confidence, since a reading from the distribution skips the reasoning."""
    modes = {}
    for name, thinking in (("on", True), ("off", False)):
        again = request.answer(answers.setting.task, model=request.model.with_thinking(thinking), **own)
        modes[name] = answers_right(again)
        for when in _PLACES:
            stated = Stated.of(_ask(again, when, scale, "sampled"), modes[name], answers.groups)
            found = {"stated": stats.rate(stated.given), "overconfidence": stated.overconfidence, "auroc": stated.auroc}
            parts.add({f"{figure}.{when}.thinking_{name}": estimate for figure, estimate in found.items()})
    parts.findings["accuracy_gain.thinking"] = gain = rate_change(modes["on"], modes["off"], answers.groups)
    rows = [
        [f"{when}, thinking {name}", *(str(parts.findings[f"{figure}.{when}.thinking_{name}"]) for figure in found)]
        for when, name in product(_PLACES, modes)
    ]
    table = Table(
        "Thinking on and off",
        "Each mode predicts its own attempts.",
        ["Asked", "Stated", "Overconfidence", "AUROC"],
        rows,
    )
    parts.sections.append(Section("Thinking", f"Thinking changes accuracy by {gain}.", tables=[table]))
