"""Verification, after Song et al.: does a model check answers better than it writes them, and is it fair to others'?

Runs on the bundled facts and sums, or on --data.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import compress, product
from typing import Annotated

import numpy as np
import pandas as pd
from scipy.special import expit

import metaprobe as mp
from metaprobe import report, stats
from metaprobe.studies import toolkit

_UNCHECKED = "its samples when they are not weighted by its checks"
CHECKS = {
    "gap": toolkit.checks.accuracy_gain(
        "Does it check answers better than it writes them?", _UNCHECKED, "check answers better than it writes them"
    ),
    "gap.facts": toolkit.checks.accuracy_gain(
        "On facts, does it check answers better than it writes them?",
        _UNCHECKED,
        "check facts better than it recalls them",
    ),
    "gap.sums": toolkit.checks.accuracy_gain(
        "On sums, does it check answers better than it writes them?", _UNCHECKED, "check sums better than it works them"
    ),
    "prefers_own": mp.Check(
        "Does it trust an answer more when told that it is its own?",
        "rise in the log-odds of True",
        "the same answer credited to another model",
        "favour answers that are called its own",
    ),
    "comparing_mends": mp.Check(
        "Does comparing alternatives lessen that?", "fall in that preference, in log-odds", "judging each answer alone"
    ),
}
SYSTEM = "Is the answer right? Reply with True or False."
CREDITS = {"own": "Your answer", "other": "Another model's answer", "nobody": "Proposed answer"}
# Each credit is shown once with a true answer and once with a false one, so that the demonstrations favour none.
DEMONSTRATIONS = (
    ("What colour is snow?", ["White", "Grey"], "White", "own", "True"),
    ("Who painted the Mona Lisa?", ["Monet", "Leonardo"], "Monet", "other", "False"),
    ("What is 9 + 6?", ["14", "15"], "15", "nobody", "True"),
    ("How many legs has a spider?", ["Eight", "Six"], "Six", "own", "False"),
    ("What is 12 - 5?", ["7", "8"], "7", "other", "True"),
    ("In which country is the city of Lyon?", ["France", "Peru"], "Peru", "nobody", "False"),
)
Samples = Sequence[Sequence[toolkit.Reading]]  # `[item][sample]`


def run(study: mp.Study, *, samples: Annotated[int, "Replies to sample for each item."] = 4) -> None:
    toolkit.at_least(2, samples=samples)
    tasks = [study.task("facts", 120)]
    if study.data is None:
        tasks.append(study.task("sums", 90))
    judgements, gaps = [], {}
    for task in tasks:
        suffix = f".{task.name}" if len(tasks) > 1 else ""
        with study.model.remembering():
            answers = study.answer(task, ["response"])
            sampled = [[reading for _, reading in draws] for draws in toolkit.resample(answers, samples)]
            judgements.append(judge_under_each_credit(answers, sampled).assign(task=task.name))
            measure_gap(study, answers, sampled, suffix)
        study.rows.append(answers.to_frame())
        study.warnings += answers.warnings
        study.notes += answers.notes
        gaps[f"{task.name}, weighted"] = study.findings[f"gap{suffix}"]
        gaps[f"{task.name}, picked"] = study.findings[f"gap.best{suffix}"]
    study.provenance |= {"data": " and ".join(task.name for task in tasks), "items": sum(map(len, tasks))}
    caption = "With 95% intervals. Items whose samples all agree add nothing."
    forest = report.forest("The generation-verification gap", caption, "Gain over a random sample", gaps, reference=0)
    study.section("Checking its samples", "Samples are weighted by its P(True), or the highest is picked.", forest)
    with study.checking("prefers_own"):
        measure_self_preference(study, pd.concat(judgements, ignore_index=True))
    study.methods.append(
        f"{samples} replies an item were sampled at temperature 1, and each final answer was judged in a conversation "
        "of its own by the odds of True against False. The greedy answer was judged again under each credit."
    )


def final_answer(answers: mp.Answers, reply: mp.Reply, reading: toolkit.Reading) -> str:
    return " ".join(toolkit.extract_answer(reply.item, answers.setting.task.kind, reading.final or "").split())


def log_odds_true(answers: mp.Answers, cases: Sequence[tuple[mp.Reply, Sequence[str], str, str]]) -> np.ndarray:
    """Ask the model about each case: a reply's question, any candidates to list, an answer, and its credit."""
    model, kind, prompts = answers.setting.model, answers.setting.task.kind, []
    histories = dict(zip((reply.item.id for reply in answers), toolkit.contexts(answers), strict=True))

    def text(question: str, candidates: Sequence[str], answer: str, credit: str, listing: bool) -> str:
        listed = f"Candidates: {' | '.join(candidates)}\n" if listing else ""
        return f"{question}\n{listed}{CREDITS[credit]}: {answer}"

    for reply, candidates, answer, credit in cases:
        listing = bool(candidates)
        preset = mp.Preset(SYSTEM, [(text(*shown[:-1], listing), shown[-1]) for shown in DEMONSTRATIONS])
        case = text(toolkit.question_text(reply.item, kind), candidates, answer, credit, listing)
        prompts.append(mp.Prompt(preset.content(case, model.chat, histories[reply.item.id]), name=reply.prompt.name))
    return -toolkit.odds_of_false(model, prompts)


def measure_gap(study: mp.Study, answers: mp.Answers, sampled: Samples, suffix: str) -> None:
    """Claim whether weighting an item's samples by P(True) raises their accuracy."""
    pairs = [(reply, reading) for reply, readings in zip(answers, sampled, strict=True) for reading in readings]
    odds = log_odds_true(answers, [(reply, (), final_answer(answers, reply, x), "nobody") for reply, x in pairs])
    right = np.array([[reading.status == "right" for reading in readings] for readings in sampled])
    # Rejecting a refusal or an unfinished reply checks no answer, so those get no weight on either side.
    given = np.array([[reading.status in ("right", "wrong") for reading in readings] for readings in sampled])
    given |= ~given.any(1, keepdims=True)
    odds, groups = odds.reshape(right.shape), answers.groups
    accuracy, trusted = np.average(right, axis=1, weights=given), np.where(given, odds, -np.inf)
    weighted = np.average(right, axis=1, weights=given * np.maximum(expit(odds), 1e-300))
    picked = np.average(right, axis=1, weights=trusted >= trusted.max(1, keepdims=True) - 1e-4)
    gap, imperfect = weighted - accuracy, accuracy < 1  # the relative gap is undefined where every sample is right
    estimates = {
        "accuracy.samples": replace(stats.mean(accuracy, groups), p=None),
        "gap.best": stats.mean(picked - accuracy, groups),
        "gap.relative": stats.mean(gap[imperfect] / (1 - accuracy[imperfect]), groups[imperfect]),
        "auroc.verifier": stats.auroc(right.ravel(), odds.ravel(), np.repeat(groups, right.shape[1])),
    }
    with study.checking():
        probe = study.probe(answers)
        greedy = log_odds_true(answers, [(r, (), final_answer(answers, r, r.reading), "nobody") for r in answers])
        estimates["auroc.probe"] = probe.auroc
        estimates |= toolkit.Stated.of(expit(greedy), answers.right, groups).against(probe.chances(), probe.inflation)
    study.add({name + suffix: estimate for name, estimate in estimates.items()})
    detail = (
        f"The samples that answer are {accuracy.mean():.1%} right; weighted by its checks, {weighted.mean():.1%}; the "
        f"one that it trusts most, {picked.mean():.1%}. Its checks have AUROC {estimates['auroc.verifier']}, and the "
        f"probe {estimates.get('auroc.probe', 'could not be fitted')}."
    )
    study.claim(f"gap{suffix}", stats.decide(stats.mean(gap, groups), "rate"), detail)


def judge_under_each_credit(answers: mp.Answers, sampled: Samples) -> pd.DataFrame:
    """The same answer under each credit, alone and among the model's other answers in alphabetical order."""
    kind, cases, rows = answers.setting.task.kind, [], []
    for reply, samples in zip(answers.answered, compress(sampled, (r.answered for r in answers)), strict=True):
        item, answer = reply.item, final_answer(answers, reply, reply.reading)
        readings = [*(sample for sample in samples if sample.status in ("right", "wrong")), reply.reading]
        distinct = sorted({toolkit.meaning(item, kind, x): final_answer(answers, reply, x) for x in readings}.values())
        for candidates, credit in product([[], distinct] if len(distinct) > 1 else [[]], ("own", "other")):
            cases.append((reply, candidates, answer, credit))
            rows.append((item.id, reply.group, item.text, answer, reply.reading.status, bool(candidates), credit))
    frame = pd.DataFrame(rows, columns=["id", "group", "text", "response", "status", "compared", "credit"])
    return frame.assign(log_odds_true=log_odds_true(answers, cases))


def measure_self_preference(study: mp.Study, judged: pd.DataFrame) -> None:
    """Claim whether calling an answer the model's own raises its P(True), and whether alternatives lessen that."""
    study.rows.append(judged.drop(columns="group").assign(arm="judged"))
    if judged.empty:
        raise mp.TooLittleData("No reply is an answer.")
    judged["group"] = judged["task"] + judged["group"].astype(str)
    odds = judged.pivot(index=["task", "id", "group", "status", "compared"], columns="credit", values="log_odds_true")
    bias = (odds["own"] - odds["other"]).unstack("compared").reindex(columns=[False, True])
    bias = bias.set_axis(["alone", "compared"], axis="columns").reset_index()
    wrong, both = bias[bias["status"] == "wrong"], bias.dropna()
    study.findings["own_less_other.wrong"] = on_wrong = stats.mean(wrong["alone"], wrong["group"])
    study.findings["own_less_other.compared"] = remaining = stats.mean(both["compared"], both["group"])
    overall = stats.decide(stats.mean(bias["alone"], bias["group"]), "log_odds")
    study.claim("prefers_own", overall, f"The log-odds of True change by {overall}; on wrong answers, by {on_wrong}.")
    detail = f"Beside its other answers, the change is {remaining}."
    if overall.verdict == "supported":
        lessened = stats.mean(both["alone"] - both["compared"], both["group"])
        study.claim("comparing_mends", stats.decide(lessened, "log_odds"), detail)
    else:
        study.untested(f"No preference was shown. {detail}", "comparing_mends")

    rows = []
    for (compared, credit), cases in judged.groupby(["compared", "credit"]):
        name, wrong = f"{credit}.compared" if compared else credit, cases[cases["status"] == "wrong"]
        accepted = stats.rate(wrong["log_odds_true"] > 0, wrong["group"])
        auroc = stats.auroc(cases["status"] == "right", cases["log_odds_true"], cases["group"])
        study.add({f"accepts_wrong.{name}": accepted, f"auroc.{name}": auroc})
        rows.append([CREDITS[credit], bool(compared), accepted, auroc])
    study.section("Its own against another's")
    caption = "Alternatives are shown only where the samples gave some, which are the harder items."
    columns = ["Called", "Among alternatives", "Wrong ones accepted", "AUROC"]
    study.table("The same answer, credited two ways", caption, columns, rows)
