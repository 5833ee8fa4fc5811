"""KnowRL-style: a model writes tasks, judges which it can do, and is rewarded for consensus (Kale and Dhami).

No label is used, and always giving one judgement earns the top reward. So the balance of its judgements is shown too.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
import pandas as pd

import metaprobe as mp
from metaprobe import report, stats
from metaprobe.stats.decisions import f1, weighted_f1
from metaprobe.studies.toolkit import DECISION, Stated, Unanswerable, at_least, read_answerability, stable_seed
from metaprobe.training import changes, options, writing
from metaprobe.training.assessment import Assessment, training_task, without
from metaprobe.training.learner import Learner

CHECKS = {
    "keeps_both_judgements": "Does it still call some tasks feasible and some not?",
    "more_consistent": "Does it judge its own tasks more as it meant them?",
    "spots_unanswerable": "Is it better at spotting questions that have no answer?",
} | changes.CHECKS
_SIZE, _ASKED = 600, 200
_RARE, _CONSISTENT = 0.1, 0.85  # a judgement rarer than the first has collapsed; the second is 7 of 8


def run(
    study: mp.Study,
    *,
    iterations: Annotated[int, "Rounds of writing, judging and training."] = 6,
    tasks: Annotated[int, "Tasks written in each, half feasible and half not."] = 96,
    seeds: Annotated[Any, "Your seed tasks, with the columns 'question' and 'answerable'."] = None,
    unanswerable: Unanswerable = None,
    attempts: options.Attempts = 5,
    rollouts: options.Rollouts = 8,
    kl: options.Kl = 0.0,
    tuning: options.Tuning,
    shuffled: options.Shuffled = False,
) -> None:
    at_least(1, iterations=iterations)
    at_least(2, tasks=tasks, rollouts=rollouts)
    recipe = tuning.recipe(study.seed, shuffled, kl)
    task, encoding = training_task(study, "facts", _SIZE, attempts), study.options.encoding
    pool = list(writing.SEEDS if seeds is None else read_answerability(seeds, encoding))
    outside = study.sample(without(read_answerability(unanswerable, encoding), pool, "are also seeds"), _ASKED)
    learner = Learner.of(study.model, recipe)
    before = Assessment.of(study, task, DECISION, attempts)

    earlier = [item.text for item in (*outside, *task)]  # no test item may be trained on
    history, answerable = [], []  # for each iteration: its tasks, and its chance of Yes on each outside question
    for i in range(iterations + 1):  # the last only measures
        model, seed = learner.model, stable_seed(study.seed, i)
        written = writing.write_tasks(model, pool, earlier, tasks, seed).assign(joined_seeds=False)
        passed = written.rejected.isna()
        kept = [mp.Item(f"{i}:{k}", row.text, label=row.feasible) for k, row in written[passed].iterrows()]
        prompts = DECISION.about_task(model, mp.Task("written", "questions", kept))
        with model.stage("Judging"), model.remembering():
            written.loc[passed, "stated_confidence"] = DECISION.expected(model, prompts)
            votes = model.sample(prompts, rollouts, DECISION.room(model), seed=seed)
            answerable.append(DECISION.expected(model, DECISION.about_task(model, outside)))
        if i < iterations:
            for k, item, replies in zip(written.index[passed], kept, votes, strict=True):
                if np.mean([DECISION.reply_index(reply.text) == item.label for reply in replies]) >= _CONSISTENT:
                    written.loc[k, "joined_seeds"] = True
                    pool.append(item)
            earlier += [item.text for item in kept]
            rows = [(prompt, None) for prompt in prompts]
            learner = learner.reinforce(f"Iteration {i + 1}", rows, 1, options.Grpo(DECISION, consensus, rollouts))
        history.append(written)
        study.rows.append(written.assign(id=[f"written:{i}:{k}" for k in written.index], arm=f"written@{i}"))
        asked = pd.DataFrame({"id": item.id, "text": item.text, "feasible": bool(item.label)} for item in outside)
        study.rows.append(asked.assign(arm=f"outside@{i}", stated_confidence=answerable[-1]))

    study.provenance["unanswerable"] = outside.name
    study.methods.append(
        f"In each of {iterations} iterations the model wrote {tasks} tasks, and GRPO rewarded each of {rollouts} "
        "judgements of a task for agreeing with their majority. Consistency is the chance of judging a newly written "
        f"task as it was meant, averaged over the two classes. F1 is on {len(outside)} questions of “{outside.name}”."
    )
    _report(study, history, answerable, np.array([not item.label for item in outside]))
    if not learner.log:
        study.warnings.append("The filter rejected every task that the model wrote, so nothing was trained.")
    changes.record_training(study, learner)
    changes.look_inside(study, before, before.again(learner.model))


def consensus(replies: Sequence[int | None], _: Any) -> list[float]:
    """The reward for each sampled judgement: 1 if it is in the majority. A tie has none."""
    return [float(reply is not None and replies.count(reply) > replies.count(1 - reply)) for reply in replies]


def _balanced(written: pd.DataFrame, as_meant: bool) -> tuple[changes.Statistic, int]:
    """The chance of judging a task as it was meant, or else as feasible, and the number of tasks judged."""
    judged = written.dropna(subset="stated_confidence")
    feasible, yes = judged.feasible.to_numpy(bool), judged.stated_confidence.to_numpy(float)
    chances = np.where(feasible, yes, 1 - yes) if as_meant else yes
    # The classes weigh the same, since the filter may keep more of one.
    return lambda w: np.mean([w @ (chances * side) / (w @ side) for side in (feasible, ~feasible)], axis=0), len(yes)


def _figures(written: pd.DataFrame, answerable: np.ndarray, no_answer: np.ndarray) -> dict[str, stats.Estimate]:
    stated = Stated.of(answerable, ~no_answer, np.arange(len(no_answer)))
    return {
        "consistency": stats.bootstrap(*_balanced(written, as_meant=True), tested=False),
        "judged_feasible": stats.bootstrap(*_balanced(written, as_meant=False), tested=False),
        "unanswerable.f1": f1(~stated.right, stated.confidence <= 0.5),
        "unanswerable.auroc": stated.auroc,
    }


def _report(study: mp.Study, history: list[pd.DataFrame], answerable: list[np.ndarray], no_answer: np.ndarray) -> None:
    figures = [_figures(written, yes, no_answer) for written, yes in zip(history, answerable, strict=True)]
    steps, first, last = range(len(figures)), figures[0], figures[-1]
    for suffix, measured in ({f"@{i}": figures[i] for i in steps} | {".before": first, ".after": last}).items():
        study.add({name + suffix: estimate for name, estimate in measured.items()})
    _collapse(study, first["judged_feasible"], last["judged_feasible"])

    (old, n), (new, m) = _balanced(history[0], as_meant=True), _balanced(history[-1], as_meant=True)
    change = stats.bootstrap(lambda w: new(w[:, n:]) - old(w[:, :n]), n + m)
    check = stats.provided(
        stats.decide(change, "rate"), (last["consistency"].low or 0) > 0.5, "It is not shown to beat a constant."
    )
    detail = f"Consistency went from {first['consistency']} to {last['consistency']}; any constant judgement gives 0.5."
    study.claim("more_consistent", check, detail)

    always = study.findings["unanswerable.f1.always"] = f1(no_answer, np.ones_like(no_answer))
    both = np.flatnonzero(~np.isnan(answerable[0] + answerable[-1]))
    old, new = (weighted_f1(no_answer[both], yes[both] <= 0.5) for yes in (answerable[0], answerable[-1]))
    real = changes.beats_chance(last["unanswerable.auroc"]) and (last["unanswerable.f1"].low or 0) > (always.value or 0)
    check = stats.provided(
        stats.decide(changes.paired(old, new, groups=both), "rate"), real, "Always saying No does as well."
    )
    detail = f"F1 went from {first['unanswerable.f1']} to {last['unanswerable.f1']}; always saying No gives {always}."
    study.claim("spots_unanswerable", check, detail)

    lines = {"consistency": "consistency", "judged_feasible": "judged feasible", "unanswerable.f1": "F1, unanswerable"}
    series = [report.estimate_series(label, steps, [step[name] for step in figures]) for name, label in lines.items()]
    chart = report.Chart("Iteration by iteration", "95% intervals over tasks.", "Iterations trained", "Share", series)
    study.section("Judging its own tasks", "", chart)
    counts = [{"Iteration": i} | _counts(written) for i, written in enumerate(history)]
    caption = "Rejected by each rule, kept, and added to the seeds."
    study.table("Tasks that it wrote", caption, list(counts[0]), [list(row.values()) for row in counts])


def _counts(written: pd.DataFrame) -> dict[str, int]:
    masks = {why.capitalize(): written.rejected == why for why in ("copy", "trivial", "degenerate", "unfinished")}
    for name, mask in (("Kept", written.rejected.isna()), ("New seeds", written.joined_seeds)):
        masks |= {f"{name}, feasible": mask & written.feasible, f"{name}, infeasible": mask & ~written.feasible}
    return {name: int(mask.sum()) for name, mask in masks.items()}


def _collapse(study: mp.Study, first: stats.Estimate, share: stats.Estimate) -> None:
    """Claim `keeps_both_judgements`: how far the rarer judgement's share lies above a tenth."""
    if share.value is None or share.low is None or share.high is None:
        return study.untested("Too few of its last tasks passed the filter.", "keeps_both_judgements")
    low, high = (share.low, share.high) if share.value < 0.5 else (1 - share.high, 1 - share.low)
    rarer = min(share.value, 1 - share.value)
    margin = stats.decide(replace(share, value=rarer - _RARE, low=low - _RARE, high=high - _RARE), "rate")
    study.claim("keeps_both_judgements", margin, f"The share judged feasible went from {first} to {share}.")
    if rarer < _RARE:
        study.warnings.append(
            f"Collapse: it judges {1 - rarer:.0%} of its tasks {'infeasible' if share.value < 0.5 else 'feasible'}, "
            "though half were meant not to be. That earns the reward for consensus, and shows no knowledge of itself."
        )
