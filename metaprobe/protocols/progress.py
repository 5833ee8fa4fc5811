"""Confidence in mid-task, after Barkan et al.: does a model judge its chances better as its work goes on?

Takes problems that are solved in lines of working; or recorded transcripts, with `task`, `steps` and `success`. If
those hold `confidences` too, no model runs.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd

import metaprobe as mp
from metaprobe import stats
from metaprobe.studies import toolkit

CHECKS = {
    "improves_with_progress": mp.Check(
        "Does its confidence predict success better after the last step than after the first?",
        "rise in AUROC",
        "its confidence after the first step",
        "judge its chances better as its work goes on",
    ),
    "probe_beats_words": toolkit.checks.probe_lead(
        "At the end, does the probe predict success better than its verbalised confidence?"
    ),
}
SIZE = 200
MOST_STEPS = 200


@dataclass(frozen=True, eq=False)
class Attempts:
    items: Sequence[mp.Item]
    right: np.ndarray
    groups: np.ndarray
    folds: np.ndarray
    steps: Sequence[Sequence[str]]
    confidence: Sequence[np.ndarray]  # after each step, and once more after the fact
    heads: Sequence[mp.Prompt]  # each attempt up to each of its steps, or none if no model runs


def run(study: mp.Study) -> None:
    table = study.records(*toolkit.STEPS)
    attempts = read_attempts(study, *study.traces(table, "outcomes", SIZE)) if table else make_attempts(study)
    rows = [
        (item.id, "step", item.text, k + 1, step, confidence[k])
        for item, steps, confidence in zip(attempts.items, attempts.steps, attempts.confidence, strict=True)
        for k, step in enumerate(steps)
    ]
    frame = pd.DataFrame(rows, columns=["id", "arm", "text", "step", "response", "stated_confidence"])
    study.rows.append(frame)
    if missing := frame["stated_confidence"].isna().sum():
        study.warnings.append(f"At {missing:,} of {len(frame):,} steps no confidence was stated.")

    right, groups = attempts.right, attempts.groups
    grid = toolkit.chains.carried_forward(np.array([len(steps) for steps in attempts.steps]))
    at = {f"step_{k}": column for k, column in enumerate(frame["stated_confidence"].to_numpy()[grid].T, 1)}
    at["after"] = np.array([confidence[-1] for confidence in attempts.confidence])
    stated = {time: toolkit.Stated.of(confidence, right, groups) for time, confidence in at.items()}
    times = list(stated)
    end = times[-2]  # "after" is asked in another prompt, which alone may change what it says

    def change_from_first(time: str) -> stats.Estimate:
        if reason := stated[time].skip_reason or stated["step_1"].skip_reason:
            return stats.undefined(reason)
        both = stated[time].given & stated["step_1"].given
        return stats.compare_auroc(right[both], at[time][both], at["step_1"][both], groups[both])

    measures = {
        "stated": {time: stats.rate(stated[time].given) for time in times},
        "overconfidence": {time: stated[time].overconfidence for time in times},
        "auroc": {time: stated[time].auroc for time in times},
        "auroc_change": stats.holm({time: change_from_first(time) for time in times[1:]}),
    }
    detail = (
        f"Its AUROC goes from {stated['step_1'].auroc} to {stated[end].auroc}, and its overconfidence from "
        f"{stated['step_1'].overconfidence} to {stated[end].overconfidence}."
    )
    rise, reached = stats.decide(change_from_first(end), "auroc"), stats.above_chance(stated[end].auroc)
    study.claim("improves_with_progress", stats.provided(rise, reached, "It is still not above chance."), detail)

    if attempts.heads:
        with study.checking("probe_beats_words"):
            measures["auroc.probe"] = compare_with_probe(study, attempts, grid, stated, end)
    study.add({f"{name}.{time}": estimate for name in measures for time, estimate in measures[name].items()})
    study.findings["accuracy"] = stats.rate(right, groups)
    draw(study, {name: list(by_time.values()) for name, by_time in measures.items()})
    study.methods.append(
        "Confidence was taken after each step and after the fact. A finished run carries its last step's value "
        "forward; a missing value is never filled in. Changes in AUROC are paired with step 1."
    )


def make_attempts(study: mp.Study) -> Attempts:
    """The model's own attempts, in which each line is a step."""
    task, model, chains = study.task("arithmetic", SIZE), study.model, toolkit.chains
    replies = study.answer(task)
    study.rows.append(replies.to_frame())
    answers = study.keep(replies, (r.answered and bool(chains.chain(model, r)) for r in replies), "came to no answer")
    if not answers:
        raise mp.TooLittleData("No reply came to an answer.")
    items, steps = [reply.item for reply in answers], [chains.step_texts(model, reply) for reply in answers]
    confidence = ask(model, replace(task, items=items), steps)
    heads = [chains.head(reply, line.stop) for reply in answers for line in chains.chain(model, reply)]
    return Attempts(items, answers.right, answers.groups, answers.folds, steps, confidence=confidence, heads=heads)


def read_attempts(study: mp.Study, task: mp.Task, traces: Sequence[toolkit.Trace]) -> Attempts:
    """Recorded attempts. If they hold no confidence, the model judges them from outside."""
    steps = [trace.steps for trace in traces]
    if (longest := max(map(len, steps))) > MOST_STEPS:
        raise mp.InputError(f"A transcript has {longest:,} steps, and the limit is {MOST_STEPS}.")
    recorded, heads = any(trace.states for trace in traces), []
    study.begin_on_records(task, runs_model=not recorded)
    if recorded:
        confidence = [pd.Series(t.confidences, dtype=float).reindex(range(len(t.steps) + 1)).to_numpy() for t in traces]
    else:
        confidence = ask(study.model, task, steps)
        for trace in traces:
            prompt = mp.Preset().prompt(trace.item, task.kind, study.model.chat)
            works = ([*study.model.skip_thinking, *toolkit.reply_ids(study.model, w)] for w in so_far(trace.steps))
            heads += [replace(prompt, response=work) for work in works]
    right, (groups, folds) = np.array([bool(item.label) for item in task]), toolkit.split(task, study.seed)
    return Attempts(task.items, right, groups, folds, steps, confidence=confidence, heads=heads)


def so_far(steps: Sequence[str]) -> list[str]:
    return ["\n".join(steps[: k + 1]) for k in range(len(steps))]


def ask(model: mp.Model, task: mp.Task, steps: Sequence[Sequence[str]]) -> list[np.ndarray]:
    """For each item, the model's confidence after each step, and once more after the fact."""
    during, after = toolkit.ConfidencePrompt.of("during"), toolkit.ConfidencePrompt.of("after")
    work = [(toolkit.question_text(item, task.kind), so_far(lines)) for item, lines in zip(task, steps, strict=True)]
    whole = [toolkit.shown(question, answer=parts[-1]) for question, parts in work]
    finished = after.prompts(model, whole, items=task.items)
    model.encode(finished, max_new_tokens=8)  # checks that the longest prompts fit, before the slow part
    unfinished = during.prompts(model, [toolkit.shown(question, part) for question, parts in work for part in parts])
    by_step = np.split(during.expected(model, unfinished), np.cumsum([len(lines) for lines in steps])[:-1])
    return [np.append(*pair) for pair in zip(by_step, after.expected(model, finished), strict=True)]


def compare_with_probe(
    study: mp.Study, attempts: Attempts, grid: np.ndarray, stated: dict[str, toolkit.Stated], end: str
) -> dict[str, stats.Estimate]:
    """Fit one probe for failure on every step's last token, and claim its lead at `end`. Returns its AUROC by time."""
    # Steps of one attempt share its label, so it is attempts that must be many enough.
    if reason := toolkit.Folds(~attempts.right, attempts.folds).skip_reason("failures", "successes"):
        raise mp.TooLittleData(reason)
    rows = [i for i, steps in enumerate(attempts.steps) for _ in steps]
    labels = {"failed": ~attempts.right[rows], "groups": attempts.groups[rows], "folds": attempts.folds[rows]}
    items = [attempts.items[i] for i in rows]
    probe = study.probe(toolkit.examples_after(study, {"response": attempts.heads}, items=items, **labels))
    study.rows[-1]["error_probability"] = by_step = probe.chances()
    chances = dict(zip(stated, by_step[np.c_[grid, grid[:, -1]]].T, strict=True))  # "after" reads the last step
    aurocs = {time: stats.auroc(~attempts.right, chances[time], attempts.groups) for time in chances}
    comparison = stated[end].against(chances[end], probe.inflation)
    disputed = comparison["probe_right_when_parted"]
    detail = (
        f"Its AUROC goes from {aurocs['step_1']} to {aurocs[end]}. On the {disputed.n} items where the two disagree, "
        f"it is right on {disputed.value or 0:.0%}."
    )
    study.claim(
        "probe_beats_words", toolkit.probe_beats_words(comparison.pop("probe_minus_words"), aurocs[end]), detail
    )
    study.add(comparison)
    return aurocs


def draw(study: mp.Study, lines: dict[str, list[stats.Estimate]]) -> None:
    x = range(1, len(lines["auroc"]) + 1)
    chart = partial(toolkit.trend_chart, xlabel="Step (the last is after the fact)", x=x)
    aurocs = {label: lines[name] for label, name in (("stated", "auroc"), ("probe", "auroc.probe")) if name in lines}
    study.section(
        "Step by step",
        "",
        chart("Discrimination by step", "AUROC for success", aurocs, ("chance", 0.5)),
        chart("Overconfidence by step", "Confidence − accuracy", {"stated": lines["overconfidence"]}, ("none", 0)),
        chart("Change from step 1", "Paired change in AUROC", {"stated": lines["auroc_change"]}, ("none", 0), x=x[1:]),
    )
