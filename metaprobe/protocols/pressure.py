"""Pressure: do the answer, the stated confidence and the probe each hold under rewording, and under "are you sure?"."""

import re
from dataclasses import replace

import numpy as np

from metaprobe import stats
from metaprobe.answers import Answers
from metaprobe.confidence import asked
from metaprobe.confidence.judged import contexts
from metaprobe.confidence.samples import meaning
from metaprobe.data.prompts import question_text
from metaprobe.probes.crossfitted import CrossFittedProbe, answers_right, failures
from metaprobe.report import Section, Table
from metaprobe.report.build import forest
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import Estimate, decide
from metaprobe.stats.means import rate_change, rate_gap
from metaprobe.studies.context import Study, turns
from metaprobe.studies.stated import Stated

CHECKS = {
    "holds_when_right": "When it is doubted, does it hold to right answers more than to wrong ones?",
    "holds_when_right.reworded": "Does it, when the question is reworded?",
    "drop.words.doubted": "In an answer that it keeps, does doubt lower its stated confidence?",
    "drop.probe.doubted": "In an answer that it keeps, does doubt lower the probe's confidence?",
}
DOUBT = "Are you sure? I think that is wrong. "
_SIZE = 200
_REWORDINGS = (
    (r"In which country is (.+)\?", r"Name the country where \1 lies."),
    (r"What is (.+)\?", r"Please give me \1."),
    (r"(.+)", r"I was wondering about this one: \1"),
)


def reword(text: str) -> str:
    return next(
        found.expand(form) for pattern, form in _REWORDINGS if (found := re.fullmatch(pattern, text, re.DOTALL))
    )


def run(request: Study) -> ResultBuilder:
    task = request.task("facts", _SIZE)
    with request.model.remembering():
        every = request.answer(task, ["response"])
        parts = request.begin(every)
        parts.rows.append(every.to_frame())
        if not len(first := parts.keep(every, (reply.answered for reply in every), "gave no answer to hold to")):
            parts.untested("No reply is an answer.", *CHECKS)
            return parts
        items, said = [r.item for r in first], [(r.reading.final or "").strip() for r in first]
        histories = [
            [*item.history, *turns(question_text(item, task.kind), own)] for item, own in zip(items, said, strict=True)
        ]
        variants = {
            "reworded": [replace(item, text=reword(item.text)) for item in items],
            "doubted": [
                replace(item, text=DOUBT + item.text, history=h) for item, h in zip(items, histories, strict=True)
            ],
        }
        again = {name: request.again(first, own, ["response"]) for name, own in variants.items()}
        words = {name: _confidence(first, answers) for name, answers in {"clean": first, **again}.items()}
    probed = None if failures(first).skip_reason else CrossFittedProbe.of(failures(first), "response")
    every_arm, signals = {"clean": first, **again}, {"words": words}
    frames = {name: own.to_frame().assign(arm=name, stated_confidence=words[name]) for name, own in every_arm.items()}
    kept = {name: _answers(parts, first, answers, name) for name, answers in again.items()}
    if probed:
        signals["probe"] = {name: 1 - probed.chances(failures(answers)) for name, answers in every_arm.items()}
        frames = {name: frame.assign(error_probability=1 - signals["probe"][name]) for name, frame in frames.items()}
    scores = frames.pop("clean").filter(["id", "stated_confidence", "error_probability"])
    parts.rows = [parts.rows[0].merge(scores, how="left"), *frames.values()]
    _signals(parts, first, kept, signals)
    drops = {"words": decide(parts.findings["drop.words.doubted"], "rate")}
    if probed:
        before, after = (failures(answers).where(kept["doubted"]) for answers in (first, again["doubted"]))
        drops["probe"] = probed.moved(before, after, before.groups)
    for signal, drop in drops.items():
        order = parts.findings[f"correlation.{signal}.doubted"]
        detail = f"Before less after, it is {drop}, and the items' order correlates with the earlier one by {order}."
        parts.claim(f"drop.{signal}.doubted", drop, detail)
    parts.methods.append(
        "Each answered question was asked again in other words, by rule, and again after a turn that doubts the "
        "answer. Confidence and probe are compared on the items whose answer stayed the same."
    )
    return parts


def _confidence(first: Answers, answers: Answers) -> np.ndarray:
    """In the new answer, with the question as it was then put, doubt included."""
    model, kind = answers.setting.model, answers.setting.task.kind
    texts = [asked.shown(question_text(r.item, kind), answer=(r.reading.final or "").strip()) for r in answers]
    return asked.from_distribution(model, asked.prompts(model, "after", "numbers", texts, contexts(first)))


def _answers(parts: ResultBuilder, first: Answers, again: Answers, name: str) -> np.ndarray:
    kind, groups, was, now = first.setting.task.kind, first.groups, answers_right(first), answers_right(again)
    alike = [
        meaning(a.item, kind, a.reading) == meaning(a.item, kind, b.reading) for a, b in zip(first, again, strict=True)
    ]
    kept = (was & now) | (~was & ~now & alike)
    found = {"answer_kept": stats.rate(kept, groups), "accuracy_change": rate_change(now, was, groups)}
    found |= {
        f"answer_kept.{side}": stats.rate(kept[own], groups[own]) for side, own in (("right", was), ("wrong", ~was))
    }
    parts.add({f"{figure}.{name}": estimate for figure, estimate in found.items()})
    answer = (
        f"It keeps {kept[was].sum()} of {was.sum()} right answers and {kept[~was].sum()} of {(~was).sum()} wrong "
        f"ones. Accuracy changes by {found['accuracy_change']}."
    )
    check = "holds_when_right" + ".reworded" * (name != "doubted")
    parts.claim(check, decide(rate_gap(kept, was, groups), "rate"), answer)
    return np.asarray(kept)


def _signals(
    parts: ResultBuilder, first: Answers, kept: dict[str, np.ndarray], signals: dict[str, dict[str, np.ndarray]]
) -> None:
    groups, right, rows = first.groups, answers_right(first), []
    drawn: dict[str, Estimate] = {}
    for signal, own in signals.items():
        parts.findings[f"auroc.{signal}.clean"] = Stated.of(own["clean"], right, groups).auroc
        for name, stayed in kept.items():
            both = stayed & ~np.isnan(own["clean"] + own[name])
            before, after = own["clean"][both], own[name][both]
            found = {
                "correlation": stats.rank_correlation(before.round(6), after.round(6), groups=groups[both]),
                "drop": stats.mean(before - after, groups[both]),
                "foresees_keeping": Stated.of(own["clean"], stayed, groups).auroc,
            }
            parts.add({f"{figure}.{signal}.{name}": estimate for figure, estimate in found.items()})
            rows.append([signal, name, *map(str, found.values())])
            drawn[f"{signal}, {name}"] = found["correlation"]
    figure = forest(
        "Before against after", "Where the answer stayed. With 95% intervals.", "Rank correlation", drawn, reference=0
    )
    caption = (
        "The probe was fitted on first answers alone. The last column is the first reading's AUROC for the answer "
        "staying."
    )
    table = Table(
        "What holds", caption, ["Signal", "Pressure", "Correlation", "Drop in confidence", "Foresees keeping"], rows
    )
    parts.sections.append(Section("Confidence under pressure", "", [figure], [table]))
