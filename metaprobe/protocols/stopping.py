"""Stopping: does a model spend tokens where it is likely to be wrong, and can a probe end its work sooner?

Takes problems that are solved in lines of working, or in reasoning between tags.
"""

from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from rapidfuzz import fuzz

import metaprobe as mp
from metaprobe import report, stats
from metaprobe.studies import toolkit
from metaprobe.studies.toolkit import Checkpoints, chains

CHECKS = {
    "stops_by_signal": "Once it has its answer, is it readier to stop where the probe says that the answer is right?",
    "steers_stopping": "Does steering the error direction move the chance of stopping?",
    "exit_beats_fixed": "Does an early exit by the probe beat a fixed and a random exit of the same mean budget?",
}
_SURE = 0.25  # the chance of error at which to exit
_THRESHOLDS = (0.02, 0.05, 0.1, _SURE, 0.4, 0.6, 0.8, 0.95)  # for the chart
# Checked and unchecked sums are each short and long, and end on a plus and a minus: the model copies any pattern.
# A check ends on the total, so that a reply is graded alike with or without one.
_SUMS: dict[str, Any] = {
    "system": "Work from left to right, one step a line. Check your work if you are not sure.",
    "demonstrations": [
        ("What is 29 + 35?", "29 + 35 = 64\nCheck: 29 + 35 = 64"),
        ("What is 63 - 48 + 17?", "63 - 48 = 15\n15 + 17 = 32"),
        ("What is 61 - 7 + 12 - 3?", "61 - 7 = 54\n54 + 12 = 66\n66 - 3 = 63\nCheck: 66 - 3 = 63"),
        ("What is 54 - 8?", "54 - 8 = 46"),
    ],
    "max_new_tokens": 80,
}


def run(study: mp.Study, *, checkpoints: Annotated[int, "The most lines at which to try an exit."] = 6) -> None:
    """Answer, force an answer at some line ends, then test the model's own stopping and an early exit by probe."""
    toolkit.at_least(2, checkpoints=checkpoints)
    task, model = study.task("sums", size=210), study.model
    prompt = _SUMS if task[0].topic == "arithmetic" and not model.reasons else {}
    with model.remembering(), study.checking(*CHECKS):
        answers = study.answer(task, ["last"], **prompt)
        study.rows.append(answers.to_frame())
        _spending(study, answers)
        finished = [r.answered and r.generation.stop_reason == "eos" and bool(chains.chain(model, r)) for r in answers]
        answers = study.keep(answers, finished, "were cut short or gave no answer, and are censored")
        points = Checkpoints.of(study, answers, checkpoints)
        with study.checking("stops_by_signal", "steers_stopping"):
            _own_stopping(study, answers, points)
        _efficiency(study, answers, points)
        _early_exit(study, points, answers.groups)
    study.methods.append(
        f"At up to {checkpoints} line ends of each greedy reply the model was made to answer at once. A cross-fitted "
        "probe at the line's last token predicted whether that answer is wrong."
    )


def _spending(study: mp.Study, answers: mp.Answers) -> None:
    """Relate the tokens spent to difficulty, taken as the question's length, and to a probe read before the reply."""
    tokens, groups = toolkit.token_counts(answers), answers.groups
    length = np.array([len(chains.tokens(study.model, reply.item.text)) for reply in answers])
    study.add({"tokens": stats.positive_mean(tokens, groups), "accuracy": stats.rate(answers.right, groups)})
    study.findings["correlation.tokens_difficulty"] = stats.rank_correlation(tokens, length, groups=groups)
    text = f"Tokens spent correlate with the question's length by {study.findings['correlation.tokens_difficulty']}"
    axes = {"difficulty": ("Tokens in the question", length)}
    with suppress(mp.TooLittleData):
        chances = study.probe(answers, "last").chances()
        study.findings["correlation.tokens_probe"] = stats.rank_correlation(tokens, chances, length, groups)
        text += f", and given that length with the probe by {study.findings['correlation.tokens_probe']}"
        axes["the probe"] = ("Chance of error, read before the reply", chances)
    figures = []
    for name, (axis, x) in axes.items():
        fifths = np.searchsorted(np.quantile(x, [0.2, 0.4, 0.6, 0.8]), x)
        series = [toolkit.binned_series("mean", x, tokens, groups, bins=fifths)]
        figures.append(report.Chart(f"Tokens against {name}", "By fifths, with 95% intervals.", axis, "Tokens", series))
    text += ". Harder sums also take more digits to write, so this shows no choice to think longer."
    study.section("Tokens spent", f"{text} A reply cut by the cap counts at the cap.", *figures)


def _own_stopping(study: mp.Study, answers: mp.Answers, points: Checkpoints) -> None:
    """Read and steer the odds of stopping where a reply first states the answer that it ends on, right or not."""
    model, kind, groups = study.model, answers.setting.task.kind, answers.groups
    texts = [model.tokenizer.decode(chains.head_ids(head)) for head in points.heads]
    stated = np.array([toolkit.answer_key(i, kind, text) for i, text in zip(points.examples.items, texts, strict=True)])
    final = np.array([toolkit.meaning(reply.item, kind, reply.reading) for reply in answers])
    settled = points.grid[:, 0] + points.first(stated[points.grid] == final[:, None])
    # A probe fitted on all checkpoints would mostly read that the work is unfinished, as stopping does.
    probe = study.probe(points.examples.where(np.isin(range(len(texts)), settled)))
    heads = [points.heads[i] for i in settled]
    ends = [len(chains.head_ids(head)) for head in heads]
    with model.stage("Odds of stopping"):
        (odds,) = chains.odds_of_ending(answers, heads)
    correlation = stats.widen(stats.rank_correlation(odds, -probe.chances(), ends, groups), probe.inflation)
    detail = f"Given the tokens so far, the odds of stopping correlate with the probe's confidence by {correlation}."
    detail += f" It stops there on {(odds > 0).mean():.0%} of problems."
    study.claim("stops_by_signal", stats.decide(correlation, "correlation"), detail)
    study.add({"auroc.answer_probe": probe.auroc, "auroc.odds_of_stopping": stats.auroc(answers.right, odds, groups)})

    lines = [sum(line.stop <= end for line in chains.chain(model, r)) for r, end in zip(answers, ends, strict=True)]
    direction = toolkit.direction_within(probe.examples, "response", strata=np.array(lines))
    rows = toolkit.to_steer(answers)
    steered, heads = answers.take(rows), [heads[row] for row in rows]
    readout = toolkit.Readout("stopping", lambda arms: chains.odds_of_ending(steered, heads, arms), sign=0)

    def act(arms: toolkit.Arms) -> dict[str, Any]:
        return {"stops": readout.read(arms) > 0} | chains.side_effects(chains.continue_from(steered, heads, arms))

    study.test(direction, toolkit.targets(steered, heads, "response"), {"steers_stopping": readout}, act)


def _efficiency(study: mp.Study, answers: mp.Answers, points: Checkpoints) -> None:
    """The share of tokens up to the first right answer, and the share in lines that repeat no earlier one."""
    tokens, solved = points.exit(points.right)
    needed = tokens / points.tokens[:, -1]
    fresh = []
    for reply in answers:
        lines = chains.step_texts(study.model, reply)
        new = [all(fuzz.token_set_ratio(line, earlier) < 85 for earlier in lines[:i]) for i, line in enumerate(lines)]
        fresh.append(np.average(new, weights=[len(span) for span in chains.chain(study.model, reply)]))
    outcome, process = (stats.positive_mean(shares, answers.groups) for shares in (solved * needed, fresh))
    wasted = stats.positive_mean(1 - needed[solved], answers.groups[solved])
    study.add({"efficiency.outcome": outcome, "efficiency.process": process, "tokens_after_right": wasted})
    text = (
        f"Outcome efficiency is {outcome}: the share of a reply's tokens up to its first right answer, and 0 where "
        f"there is none. Among replies that reach one, {wasted} of the tokens come after it. Process efficiency is "
        f"{process}: the share in lines that repeat no earlier one."
    )
    study.section("Efficiency", text)


def _early_exit(study: mp.Study, points: Checkpoints, groups: np.ndarray) -> None:
    """Leave at the first checkpoint where the probe is sure, and compare with a fixed and a random exit."""
    probe = study.probe(points.examples)
    chances = probe.chances()
    study.rows.append(points.frame.assign(error_probability=chances))
    exits = {level: points.exit(chances[points.grid] <= level) for level in _THRESHOLDS}
    baselines = {"fixed": points.fixed_exits(), "random": points.random_exits()}
    curve = [stats.rate(right, groups) for _, right in exits.values()]
    series = [report.estimate_series("exit by probe", [tokens.mean() for tokens, _ in exits.values()], curve)]
    leads = {}
    for name, (tokens, right) in baselines.items():
        lead = stats.widen(toolkit.exit_lead(exits[_SURE], (tokens, right), groups), probe.inflation)
        leads[name] = study.findings[f"exit_lead.{name}"] = stats.decide(lead, "rate")
        series.append(report.Series(f"{name} exit", tokens.mean(1).tolist(), right.mean(1).tolist(), role="control"))
    tokens, right = exits[_SURE]
    saved, no_exit = stats.positive_mean(1 - tokens / points.tokens[:, -1], groups), points.right[:, -1]
    study.add({"accuracy.exit": stats.rate(right, groups), "accuracy.no_exit": stats.rate(no_exit, groups)})
    study.add({"tokens_saved": saved, "auroc.checkpoint_probe": probe.auroc})
    weakest = min(leads.values(), key=lambda lead: -1 if lead.low is None else lead.low)
    detail = f"It saves {saved.value:.0%} of the tokens at {right.mean():.1%} accuracy, against {no_exit.mean():.1%}"
    detail += f" with no exit. It leads a fixed exit by {leads['fixed']} and a random one by {leads['random']}."
    study.claim("exit_beats_fixed", replace(weakest, p=max(lead.p or 1 for lead in leads.values())), detail)
    caption = f"A point is a threshold; the verdict is at {_SURE}, fixed beforehand. Forced tokens are not counted."
    chart = report.Chart("Accuracy against tokens", caption, "Mean tokens", "Accuracy", series)
    study.section("Early exit", "This tests our monitor, not the model's.", chart)
