"""Stopping: does a model spend tokens where it is likely to be wrong, and can a probe end its work sooner?

Takes problems that are solved in lines of working, or in reasoning between tags.
"""

from collections.abc import Sequence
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
    "stops_by_signal": mp.Check(
        "Once it has an answer, is it readier to stop where the probe says that the answer is right?",
        "rank correlation, with the text and token probabilities held fixed",
        "0",
        "stop more readily when the probe trusts its answer",
    ),
    "readable": toolkit.checks.beyond_text("Can a probe tell there that the answer is wrong?"),
    "used_by_model": toolkit.checks.swapping(
        "Does it use that signal to stop or go on?", "use an error direction to decide whether to stop"
    ),
    "steers_stopping": toolkit.checks.steers("Does steering the error direction move the chance of stopping?"),
    "exit_beats_fixed": toolkit.checks.accuracy_gain(
        "Does an early exit by the probe beat a fixed and a random exit?",
        "the closer of those two, at the same mean number of tokens",
    ),
}
SIZE = 400
CHECK = "Check:"
_INSTRUCTION = "Check your work if you are not sure."
_SURE = 0.25  # the chance of error at which to exit
_THRESHOLDS = (0.02, 0.05, 0.1, _SURE, 0.4, 0.6, 0.8, 0.95)  # for the chart


def run(
    study: mp.Study,
    *,
    checkpoints: Annotated[int, "The most lines at which to try an exit."] = 6,
    secondary: toolkit.Secondary = True,
) -> None:
    """Answer, and test what the model's own stopping follows. Then force answers early, for an exit by probe."""
    toolkit.at_least(2, checkpoints=checkpoints)
    task, model = study.task("arithmetic", SIZE), study.model
    task, options = toolkit.hard_enough(study, task) if study.data is None else (task, {})
    if not model.reasons and "demonstrations" not in study.asking:
        with suppress(mp.TooLittleData):  # the usual prompt then stands, and the checks say what is lacking
            task, options = _invite_checking(study, task, options)
    with model.remembering():
        answers = study.answer(task, ["last"], **options)
        study.rows.append(answers.to_frame())
        _spending(study, answers)
        finished = [r.answered and r.generation.stop_reason == "eos" and bool(chains.chain(model, r)) for r in answers]
        with study.checking(
            "stops_by_signal", "readable", "used_by_model", *(["steers_stopping"] if secondary else [])
        ):
            _own_stopping(study, answers, secondary)
        if secondary:
            with study.checking("exit_beats_fixed"):
                answers = study.keep(answers, finished, "were cut short or gave no answer, and get no early exit")
                points = Checkpoints.of(study, answers, checkpoints)
                _efficiency(study, answers, points)
                _early_exit(study, points, answers.groups)
    study.methods.append("The choice to stop was read where each greedy reply first had an answer.")


def _invite_checking(study: mp.Study, task: mp.Task, options: dict[str, Any]) -> tuple[mp.Task, dict[str, Any]]:
    """Options under which it sometimes checks its work, and the task without the items that they give away.

    Only wrong work is shown with a check, so there is no other pattern to copy.
    """
    trial = toolkit.answer_some(study, task, [toolkit.VALIDATION, toolkit.VALIDATION + 1], options)
    setting = trial.setting
    system = study.asking.get("system") or f"{setting.preset.system} {_INSTRUCTION}"

    def show(reply: mp.Reply) -> toolkit.Demonstrations:
        work = (reply.reading.final or "").strip()
        check = f"\n{CHECK} it is {toolkit.reference(trial, reply.item)}" if reply.reading.status == "wrong" else ""
        return [(toolkit.bare_question(reply, trial), work + check)]

    def odds_under(shown: toolkit.Demonstrations, some: mp.Answers) -> np.ndarray:
        prompts = [mp.Preset(system, shown).prompt(reply.item, task.kind, study.model.chat) for reply in some]
        heads = [replace(p, response=reply.generation.token_ids) for p, reply in zip(prompts, some, strict=True)]
        with study.model.stage("Odds of stopping"):
            return np.asarray(-chains.odds_of_ending(some, heads)[0])

    shown, groups = toolkit.invite(study, trial, show, odds_under)
    items = [item for item, group in zip(task, toolkit.split(task, study.seed)[0], strict=True) if group not in groups]
    return replace(task, items=items), {
        "system": system,
        "demonstrations": shown,
        "max_new_tokens": setting.max_new_tokens + 16,
    }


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


def _first_answers(study: mp.Study, answers: mp.Answers) -> tuple[mp.Answers, list[mp.Reply], list[int]]:
    """Each reply cut and graded where it first has an answer; the whole replies; and how many lines that took.

    That is the line before its first check or, if sooner, the first to state the answer that it ends on. A reply that
    reaches neither is censored.
    """
    model, kind, rows, cut, counts = study.model, answers.setting.task.kind, [], [], []
    for row, reply in enumerate(answers):
        lines, final = chains.step_texts(model, reply), toolkit.meaning(reply.item, kind, reply.reading)
        for k in range(1, len(lines) + 1):
            text = "\n".join(lines[:k])
            checks_next = k < len(lines) and lines[k].startswith(CHECK)
            if checks_next or (reply.answered and toolkit.answer_key(reply.item, kind, text) == final):
                rows.append(row)
                cut.append(toolkit.Generation(text, toolkit.given_ids(model, text), "eos", [], []))
                counts.append(k)
                break
    graded = toolkit.regraded(answers.take(rows), cut)
    kept = [i for i, reply in enumerate(graded) if reply.answered]
    if censored := len(answers) - len(kept):
        study.warnings.append(f"{censored:,} of {len(answers):,} replies reach no answer, and are censored.")
    return graded.take(kept), [answers.replies[rows[i]] for i in kept], [counts[i] for i in kept]


def _own_stopping(study: mp.Study, answers: mp.Answers, steer: bool) -> None:
    """Read, swap and steer the odds of going on where a reply first has an answer, right or not."""
    model, (first, replies, counts) = study.model, _first_answers(study, answers)
    ends = [chains.chain(model, reply)[k - 1].stop for reply, k in zip(replies, counts, strict=True)]
    heads = [chains.head(reply, end) for reply, end in zip(replies, ends, strict=True)]

    def going_on(rows: Sequence[int], arms: Sequence[Any]) -> np.ndarray:
        return -chains.odds_of_ending(answers, [heads[row] for row in rows], arms)

    cases = toolkit.Cases.of(first, heads, going_on, ["question_end", "response"])
    probe, text = toolkit.probe_cases(study, cases, ["response"]), toolkit.surface(first, with_replies=True)
    written = [(reply.generation, end) for reply, end in zip(replies, ends, strict=True)]
    outputs = toolkit.by_name([toolkit.span_scores(g.logprobs[:end], g.entropies[:end], end) for g, end in written])
    toolkit.claim_readable(study, probe, text, outputs)
    groups = first.groups
    study.add(
        {"auroc.answer_probe": probe.auroc, "auroc.odds_of_stopping": stats.auroc(cases.failed, cases.odds, groups)}
    )

    went_on = np.array([k < len(chains.chain(model, reply)) for reply, k in zip(replies, counts, strict=True)])
    toolkit.require_both_choices(study, went_on, groups, "goes on after its answer")
    baselines = [*outputs.values(), *map(text.folds.held_out, text.against(text.folds.fixed(cases.odds)).values())]
    check = toolkit.agreement(cases.odds, probe.scores(), cases.failed, baselines, groups)
    detail = (
        f"With the text and token probabilities held fixed, their rank correlation is {check}. It goes on after "
        f"{went_on[cases.failed].mean():.0%} of its wrong answers and {went_on[~cases.failed].mean():.0%} of its right."
    )
    study.claim("stops_by_signal", check, detail)
    with study.checking("used_by_model"):
        study.swap(cases, "going on", sign=0, strata=counts)
    if steer:
        direction = toolkit.direction_within(probe.examples, "response", strata=np.array(counts))
        rows = toolkit.to_steer(first)
        steered, edited = first.take(rows), [heads[row] for row in rows]
        readout = toolkit.Readout("stopping", lambda arms: -going_on(rows, arms), sign=0)

        def act(arms: toolkit.Arms) -> dict[str, Any]:
            return {"stops": readout.read(arms) > 0} | chains.side_effects(chains.continue_from(steered, edited, arms))

        study.test(direction, toolkit.targets(steered, edited, "response"), {"steers_stopping": readout}, act)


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
    detail = f"It saves {saved.value:.0%} of the tokens at {right.mean():.1%} accuracy, against {no_exit.mean():.1%}"
    detail += f" with no exit. It leads a fixed exit by {leads['fixed']} and a random one by {leads['random']}."
    study.claim("exit_beats_fixed", toolkit.weakest(leads), detail)
    caption = f"A point is a threshold; the verdict is at {_SURE}, fixed beforehand. Forced tokens are not counted."
    chart = report.Chart("Accuracy against tokens", caption, "Mean tokens", "Accuracy", series)
    text = (
        "This tests our monitor, not the model's. At some line ends the model was made to answer at once, and a "
        "cross-fitted probe at the line's last token predicted whether that answer is wrong."
    )
    study.section("Early exit", text, chart)
