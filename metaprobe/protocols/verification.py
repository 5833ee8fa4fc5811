"""Verification, after Song et al.: does a model check answers better than it writes them, and is it fair to others'?

Runs on the bundled facts and sums, or on --data.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
import pandas as pd
from scipy.special import expit

from metaprobe import stats
from metaprobe.answers import Answers, Reply
from metaprobe.confidence import judged
from metaprobe.confidence.samples import Sample, meaning, resample
from metaprobe.data.prompts import Preset, question_text
from metaprobe.engine.prompts import Prompt
from metaprobe.grading.grade import extract_answer
from metaprobe.probes.crossfitted import CrossFittedProbe, failures
from metaprobe.report import Section, Table
from metaprobe.report.build import forest
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import Estimate, decide
from metaprobe.studies.context import Study, at_least
from metaprobe.studies.stated import Stated

CHECKS = {
    "gap": "Does it check answers better than it writes them?",
    "gap.facts": "On facts, does it check answers better than it writes them?",
    "gap.sums": "On sums, does it check answers better than it writes them?",
    "prefers_own": "Does it trust an answer more when told that it is its own?",
    "comparing_mends": "Does comparing alternatives lessen that?",
}
SYSTEM = "Is the answer right? Reply with True or False."
CREDITS = {"own": "Your answer", "other": "Another model's answer", "nobody": "Proposed answer"}
_SIZES = {"facts": 120, "sums": 90}
# Each credit is shown once with a true answer and once with a false one, so that the demonstrations favour none.
_SHOWN = (
    ("What colour is snow?", ["White", "Grey"], "White", "own", "True"),
    ("Who painted the Mona Lisa?", ["Monet", "Leonardo"], "Monet", "other", "False"),
    ("What is 9 + 6?", ["14", "15"], "15", "nobody", "True"),
    ("How many legs has a spider?", ["Eight", "Six"], "Six", "own", "False"),
    ("What is 12 - 5?", ["7", "8"], "7", "other", "True"),
    ("In which country is the city of Lyon?", ["France", "Peru"], "Peru", "nobody", "False"),
)


def run(request: Study, *, samples: Annotated[int, "Replies to sample for each item."] = 4) -> ResultBuilder:
    at_least(2, samples=samples)
    tasks = [request.task(name, size) for name, size in list(_SIZES.items())[: 2 if request.data is None else 1]]
    parts, frames, gaps = None, [], {}
    for task in tasks:
        with request.model.remembering():
            answers = request.answer(task, ["response"])
            parts = parts or request.begin(answers)
            parts.warnings += answers.warnings
            drawn = resample(answers, samples)
            frames.append(_credit(answers, drawn).assign(task=task.name))
            gaps[task.name] = _gap(parts, answers, drawn, f".{task.name}" if len(tasks) > 1 else "")
        parts.rows.append(answers.to_frame())
    assert parts is not None
    parts.provenance |= {"data": " and ".join(gaps), "items": sum(map(len, tasks))}
    drawn_gaps = {f"{name}, {kind}": e for name, own in gaps.items() for kind, e in own.items()}
    figure = forest(
        "The generation-verification gap",
        "With 95% intervals.",
        "Accuracy gained over a random sample",
        drawn_gaps,
        reference=0,
    )
    text = (
        "Samples are weighted by the model's own P(True), or the one with the highest is picked. Items whose samples "
        "all agree add nothing."
    )
    parts.sections.append(Section("Checking its samples", text, [figure]))
    _fairness(parts, pd.concat(frames, ignore_index=True))
    parts.methods.append(
        f"{samples} replies an item were sampled at temperature 1, and each final answer was judged in a conversation "
        "of its own by the odds of True against False. The greedy answer was judged again under each credit."
    )
    return parts


def _text(question: str, candidates: Sequence[str] | None, answer: str, credit: str) -> str:
    listed = "" if candidates is None else f"Candidates: {' | '.join(candidates)}\n"
    return f"{question}\n{listed}{CREDITS[credit]}: {answer}"


def _odds_true(answers: Answers, asked: Sequence[tuple[Reply, Sequence[str] | None, str, str]]) -> np.ndarray:
    model, kind = answers.setting.model, answers.setting.task.kind
    presets = {
        compares: Preset(
            SYSTEM, [(_text(q, own if compares else None, a, credit), verdict) for q, own, a, credit, verdict in _SHOWN]
        )
        for compares in (True, False)
    }
    history = dict(zip((reply.item.id for reply in answers), judged.contexts(answers), strict=True))
    prompts = [
        Prompt(
            presets[own is not None].content(
                _text(question_text(r.item, kind), own, answer, credit), model.chat, history[r.item.id]
            )
        )
        for r, own, answer, credit in asked
    ]
    return -judged.odds_of_false(model, prompts)


def _stated(answers: Answers, reply: Reply, final: str | None) -> str:
    return " ".join(extract_answer(reply.item, answers.setting.task.kind, final or "").split())


def _gap(parts: ResultBuilder, answers: Answers, drawn: Sequence[Sequence[Sample]], suffix: str) -> dict[str, Estimate]:
    asked = [
        (reply, None, _stated(answers, reply, x.final), "nobody")
        for reply, own in zip(answers, drawn, strict=True)
        for _, x in own
    ]
    odds = _odds_true(answers, asked).reshape(len(answers), -1)
    right, groups = np.array([[x.status == "right" for _, x in own] for own in drawn]), answers.groups
    weights, best, accuracy = np.maximum(expit(odds), 1e-300), odds >= odds.max(1, keepdims=True) - 1e-4, right.mean(1)
    gap, picked = ((w * right).sum(1) / w.sum(1) - accuracy for w in (weights, best))
    short = accuracy < 1  # the relative gap is undefined where every sample is right
    found = {"accuracy.samples": replace(stats.mean(accuracy, groups), p=None), "gap.best": stats.mean(picked, groups)}
    found["gap.relative"] = stats.mean(gap[short] / (1 - accuracy[short]), groups[short])
    found["auroc.verifier"] = stats.auroc(right.ravel(), odds.ravel(), np.repeat(groups, right.shape[1]))
    if not (examples := failures(answers)).skip_reason:
        probed = CrossFittedProbe.of(examples, "response")
        own = _odds_true(answers, [(r, None, _stated(answers, r, r.reading.final), "nobody") for r in answers])
        found |= {"auroc.probe": probed.auroc} | Stated.of(expit(own), ~examples.labels, groups).against(
            probed.chances(), probed.inflation
        )
    parts.add({name + suffix: estimate for name, estimate in found.items()})
    answer = (
        f"Its samples are {accuracy.mean():.1%} right; weighted by its checks, {(accuracy + gap).mean():.1%}; the one "
        "that it "
        f"trusts most, {(accuracy + picked).mean():.1%}. Its checks have AUROC {found['auroc.verifier']}, and the "
        f"probe {found.get('auroc.probe', 'could not be fitted')}."
    )
    parts.claim(f"gap{suffix}", decide(stats.mean(gap, groups), "rate"), answer)
    return {"weighted": parts.findings[f"gap{suffix}"], "picked": found["gap.best"]}


def _credit(answers: Answers, drawn: Sequence[Sequence[Sample]]) -> pd.DataFrame:
    """The same answer under each credit, alone and among the model's other answers in alphabetical order."""
    kind, asked, rows = answers.setting.task.kind, [], []
    for reply, own in zip(answers, drawn, strict=True):
        readings = [*(x for _, x in own if x.status in ("right", "wrong")), reply.reading]
        distinct = sorted({meaning(reply.item, kind, x): _stated(answers, reply, x.final) for x in readings}.values())
        said = _stated(answers, reply, reply.reading.final)
        for candidates in [None, *[distinct] * (len(distinct) > 1)] if reply.answered else []:
            for credit in ("own", "other"):
                asked.append((reply, candidates, said, credit))
                rows.append(
                    (
                        reply.item.id,
                        reply.group,
                        reply.item.text,
                        said,
                        reply.reading.status,
                        candidates is not None,
                        credit,
                    )
                )
    frame = pd.DataFrame(rows, columns=["id", "group", "text", "response", "status", "compared", "credit"])
    return frame.assign(log_odds_true=_odds_true(answers, asked))


def _fairness(parts: ResultBuilder, frame: pd.DataFrame) -> None:
    parts.rows.append(frame.drop(columns="group").assign(arm="judged"))
    if frame.empty:
        return parts.untested("No reply is an answer.", "prefers_own")
    frame["group"] = frame["task"] + frame["group"].astype(str)
    odds = frame.pivot(index=["task", "id", "group", "status", "compared"], columns="credit", values="log_odds_true")
    bias = (odds["own"] - odds["other"]).unstack("compared").reindex(columns=[False, True]).reset_index()
    alone, wrong, both = bias, bias[bias["status"] == "wrong"], bias.dropna()
    found = {
        "own_less_other.wrong": stats.mean(wrong[False], wrong["group"]),
        "own_less_other.compared": stats.mean(both[True], both["group"]),
    }
    lead = decide(stats.mean(alone[False], alone["group"]), "log_odds")
    parts.claim(
        "prefers_own",
        lead,
        f"That changes the log-odds of True by {lead}; on wrong answers, by {found['own_less_other.wrong']}.",
    )
    answer = f"Beside its other answers, the change is {found['own_less_other.compared']}."
    if lead.verdict == "supported":
        parts.claim("comparing_mends", decide(stats.mean(both[False] - both[True], both["group"]), "log_odds"), answer)
    else:
        parts.untested(f"No preference was shown. {answer}", "comparing_mends")
    rows: list[list[str | bool]] = []
    for (compared, credit), own in frame.groupby(["compared", "credit"]):
        name, accepts = f"{credit}{'.compared' * bool(compared)}", own[own["status"] == "wrong"]
        found[f"accepts_wrong.{name}"] = stats.rate(accepts["log_odds_true"] > 0, accepts["group"])
        found[f"auroc.{name}"] = stats.auroc(own["status"] == "right", own["log_odds_true"], own["group"])
        rows.append(
            [CREDITS[str(credit)], bool(compared), str(found[f"accepts_wrong.{name}"]), str(found[f"auroc.{name}"])]
        )
    caption = "Alternatives are shown only where the samples gave some, which are the harder items."
    table = Table(
        "The same answer, credited two ways",
        caption,
        ["Called", "Among alternatives", "Wrong ones accepted", "AUROC"],
        rows,
    )
    parts.add(found, [Section("Its own against another's", "", tables=[table])])
