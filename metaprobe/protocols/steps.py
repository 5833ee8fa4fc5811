"""Error monitoring: does a signal rise at the first wrong step, and does redoing that step help?

Takes sums such as "What is 23 + 48 - 17?", or labelled traces with `steps` and `mistake_index`.
"""

from collections import defaultdict
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any

import numpy as np

import metaprobe as mp
from metaprobe import report, stats
from metaprobe.studies import toolkit
from metaprobe.studies.toolkit import CrossFittedProbe, Step, chains, step_table

CHECKS = {
    "detects_wrong_step": mp.Check(
        "Does a probe find the first wrong step, beyond what the output shows?",
        "AUROC that it adds",
        "token probabilities and the text",
        "reveal more of a wrong step to a probe than its output shows",
    ),
    "foresees_wrong_step": mp.Check(
        "Does the probe foresee the mistake before the result is written?", "AUROC that it adds", "the text so far"
    ),
    "readable": toolkit.checks.beyond_text("Does the probe find that step better than the text alone does?"),
    "reports_error": toolkit.checks.beyond_text(
        "Asked to review its work, does the model say when it is wrong?", "say when its work is wrong"
    ),
    "used_by_model": toolkit.checks.swapping(
        "Does it use the signal at the flagged step to reject its work?", "use an error direction to reject its work"
    ),
    "steers_revision": toolkit.checks.steers("Does steering the error direction make the model revise the step?"),
    "steers_stopping": toolkit.checks.steers("Does that steering change whether the model stops?"),
    "redo_beats_random": toolkit.checks.accuracy_gain(
        "Does it help to redo the steps that the monitor flags?",
        "redoing as many random steps; it must also beat redoing none",
    ),
}
SIZE = 400
_FLAGGED = "the flagged step's last token"
_DETECTED = ("detects_wrong_step", "foresees_wrong_step", "readable")


def run(
    study: mp.Study,
    *,
    tries: Annotated[int, "How often a flagged step may be drawn again."] = 2,
    secondary: toolkit.Secondary = True,
) -> None:
    """Label each step and probe for the first wrong one. On the model's own work, also swap, steer and redo steps."""
    toolkit.at_least(1, tries=tries)
    study.methods.append(
        "Steps up to each reply's first mistake were labelled right or wrong. Probes on six layers were cross-fitted "
        "over five folds of problems, and intervals resample problems."
    )
    if table := study.records(*toolkit.STEPS):
        task, traces = study.traces(table, "mistakes", SIZE)
        study.begin_on_records(task, runs_model=True)
        with study.model.remembering(), study.checking(*_DETECTED):
            _detect(study, step_table.trace_steps(study, task, traces))
        return
    task, options = toolkit.hard_enough(study, step_table.as_sums(study.task("arithmetic", SIZE)))
    with study.model.remembering():
        answers = study.answer(task, **options)
        study.rows.append(answers.to_frame())
        steps = step_table.own_steps(answers)
        probe, stacked, everywhere = _detect(study, steps)
    with study.checking("reports_error", "used_by_model"):
        # The test fold's probe flags the steps of every reply, so that no test label has a say in any position.
        _review(study, answers, steps, probe.detectors[toolkit.TEST].chances(everywhere, {}))
    if secondary:
        with suppress(mp.TooLittleData):
            planted = step_table.examples(study, step_table.planted_steps(answers), ["response"])
            _transfer(study, probe, study.probe(planted))
        direction = _steer(study, answers, steps, probe.examples)
        monitors = toolkit.step_monitors(answers, stacked, tries)
        study.artifacts["monitor"] = replace(monitors[toolkit.TEST], direction=direction)
        _redo(study, answers, steps, monitors, stacked.chances(everywhere, step_table.outputs(steps)))


def _detect(study: mp.Study, steps: list[Step]) -> tuple[CrossFittedProbe, CrossFittedProbe, toolkit.Examples]:
    """The probe at a step's end, the same stacked with token scores, and the examples of all steps, labelled or not."""
    everywhere = step_table.examples(study, steps)
    labelled = [step for step in steps if step.labelled]
    examples = everywhere.where(np.array([step.labelled for step in steps], dtype=bool))
    if reason := examples.folds.skip_reason("wrong steps", "right ones"):
        study.findings["auroc.step_probe"] = stats.undefined(reason)
        raise mp.TooLittleData(reason)
    probe = _against_baselines(study, labelled, examples)
    _trajectory(study, steps, probe.chances(everywhere), everywhere.groups)
    stacked = replace(probe, outputs=step_table.outputs(labelled))
    chances = stacked.chances(everywhere, step_table.outputs(steps))
    study.rows.append(step_table.to_frame(steps).assign(error_probability=chances))
    return probe, stacked, everywhere


def _against_baselines(study: mp.Study, steps: list[Step], examples: toolkit.Examples) -> CrossFittedProbe:
    """Test what the probe adds to all baselines at a step's end, and to the surface ones before its result."""
    folds, groups = examples.folds, examples.groups
    sizes = {name: folds.fixed(x) for name, x in step_table.surface(steps).items()}
    tokens = {name: folds.fixed(x) for name, x in step_table.outputs(steps).items()}
    questions, whole = [step.reply.item.text for step in steps], [step.text for step in steps]
    begun = [text.rpartition("=")[0] for text in whole]
    text, so_far = (toolkit.Surface.of(folds, examples.items, questions, said) for said in (whole, begun))
    text, so_far = (replace(surface, scores=surface.scores | sizes) for surface in (text, so_far))
    probe = study.probe(examples).beside(tokens | text.scores, text)
    before_result, before_step = (
        study.probe(examples, at).beside(so_far.scores, so_far) for at in ("before_result", "before_step")
    )
    toolkit.claim_readable(study, probe, text)
    aurocs = {"step_probe": probe.auroc, "before_result": before_result.auroc, "before_step": before_step.auroc}
    named = [*tokens, *sizes, "text_only", "baselines", "combined"]
    aurocs |= {name: folds.auroc(groups, probe.nested[name]) for name in named}
    aurocs["surface"] = folds.auroc(groups, before_step.nested["baselines"])
    study.add({f"auroc.{name}": auroc for name, auroc in aurocs.items()})
    study.add({"rate.wrong_step": stats.rate(folds.labels, groups), "gain.before_step": before_step.gain()})
    values = {name: auroc.value for name, auroc in aurocs.items()}
    detail = "Its AUROC is {step_probe:.2f}, against {sequence_probability:.2f} for token probability and"
    detail += " {baselines:.2f} for the baselines together; with them it reaches {combined:.2f}."
    study.claim("detects_wrong_step", probe.verdict(), detail.format(**values))
    detail = "At the last equals sign its AUROC is {before_result:.2f}, and before the step begins {before_step:.2f},"
    detail += " against {surface:.2f} for step index and the text so far."
    study.claim("foresees_wrong_step", before_result.verdict(), detail.format(**values))
    controls = ["baselines", "sequence_probability", "text_only", "step_index", "operand_size"]
    drawn = {name: aurocs[name] for name in ("step_probe", "before_result", "before_step", "combined", *controls)}
    about = (
        f"{folds.labels.sum():,} of {len(steps):,} labelled steps are wrong; none after a first mistake has a label."
    )
    about += " The probe reads a step at its end, before its result, and before it begins."
    study.lead_figure = "Finding the first wrong step"
    study.section("Where the signal is", about, toolkit.auroc_forest(study.lead_figure, drawn, controls))
    return probe


def _trajectory(study: mp.Study, steps: list[Step], chances: np.ndarray, groups: np.ndarray) -> None:
    """Draw the probe's chance of error around the first mistake, wherever five steps or more lie."""
    offsets = np.array([np.nan if step.mistake is None else step.index - step.mistake for step in steps])
    drawn = np.isin(offsets, [offset for offset in range(-3, 3) if (offsets == offset).sum() >= 5])
    x, sound = offsets[drawn], np.isnan(offsets)
    series = [toolkit.binned_series("replies with a mistake", x, chances[drawn], groups[drawn], bins=x)]
    if sound.any():
        series.append(report.level_line("replies with none", x.tolist(), float(chances[sound].mean()), "control"))
    caption, axis = "The probe alone, at each step's end. Means with 95% intervals.", "Steps after the first wrong one"
    study.section("When it rises", "", report.Chart("Around the mistake", caption, axis, "Chance of error", series))


def _review(study: mp.Study, answers: mp.Answers, steps: list[Step], chances: np.ndarray) -> None:
    """Ask whether the work is right. Swap at the step with the highest of `chances`, against another of its steps."""
    by_item = defaultdict(list)
    for step, chance in zip(steps, chances, strict=True):
        by_item[step.reply.item.id].append((step.text, chance))
    review, asked = toolkit.Review.invited(study, answers)
    asked = asked.where(reply.item.id in by_item for reply in asked)
    lines = [[text for text, _ in by_item[reply.item.id]] for reply in asked]
    flagged = [int(np.argmax([chance for _, chance in by_item[reply.item.id]])) for reply in asked]
    offer = review.offer(asked, ["\n".join(work) for work in lines])
    offer.require_replies(study)
    parts = toolkit.parts_of(asked, offer, lines)
    ends = [[line[-1] for line in part.lines] for part in parts]
    tokens: dict[Any, list[int]] = {_FLAGGED: [own[k] for own, k in zip(ends, flagged, strict=True)]}
    tokens["last"] = [part.last for part in parts]
    cases = toolkit.Cases.of(asked, offer.prompts[0], offer.read, tokens)
    toolkit.require_both_choices(study, cases.odds > 0, asked.groups, "rejects its work")
    text = toolkit.surface(asked, with_replies=True)
    toolkit.claim_follows(study, "reports_error", asked, cases.odds, text, "Its review")
    others = [own if len(own) > 1 else list(part.question) for own, part in zip(ends, parts, strict=True)]
    study.swap(cases, "rejecting its work", at=_FLAGGED, strata=flagged, others=others)


def _transfer(study: mp.Study, natural: CrossFittedProbe, planted: CrossFittedProbe) -> None:
    """Test the probe for the model's own mistakes on planted ones, and the reverse."""
    to_planted = stats.auroc(planted.examples.labels, natural.chances(planted.examples), planted.groups)
    to_natural = stats.auroc(natural.examples.labels, planted.chances(natural.examples), natural.groups)
    study.add({"auroc.planted": planted.auroc, "auroc.planted_to_own": to_natural, "auroc.own_to_planted": to_planted})
    study.section("Own and planted mistakes", "A planted mistake is a true step whose result was moved by 1, 2 or 10.")
    rows = [["its own", natural.auroc, to_planted], ["planted ones", to_natural, planted.auroc]]
    study.table("Transfer", "Held-out AUROC.", ["Fitted on", "Tested on its own", "Tested on planted ones"], rows)


def _steer(study: mp.Study, answers: mp.Answers, steps: list[Step], examples: toolkit.Examples) -> mp.Direction | None:
    """Edit the end of one step of each reply. To offer a revision, the step's left side is written again."""
    # A reply that does the whole sum in one line is often wrong, so a last step gets a stratum of its own.
    strata = [2 * s.index + (s.span.stop == len(s.reply.generation.token_ids)) for s in steps if s.labelled]
    direction = toolkit.direction_within(examples, "response", np.array(strata))
    model = study.model
    shuffled = sorted(steps, key=lambda step: toolkit.stable_seed(study.seed, step.reply.item.id, step.index))
    equations = {step.row: step for step in shuffled if step.span.start < step.result_start}
    rows = toolkit.to_steer(answers, [row in equations for row in range(len(answers))])
    steered, heads, offers, results = answers.take(rows), [], [], []
    for step in (equations[row] for row in rows):
        ids = step.reply.generation.token_ids
        heads.append(step.head())
        offers.append(chains.extended(step.head(), chains.next_line(model) + ids[step.span.start : step.result_start]))
        results.append(ids[step.result_start : step.span.stop])

    def act(arms: toolkit.Arms) -> dict[str, Any]:
        free = chains.continue_from(steered, heads, arms)
        stops = [toolkit.token_counts(arm) == [equations[row].span.stop for row in rows] for arm in free]
        offered = model.sweep(offers, arms, max(map(len, results)) + 1, stop_ids=model.line_end_ids)
        revises = [[g.token_ids[: len(ids)] != ids for g, ids in zip(arm, results, strict=True)] for arm in offered]
        return {"stops": stops, "revises": revises} | chains.side_effects(free)

    revision = toolkit.Readout("a new result", lambda arms: -chains.odds_of_saying(model, offers, results, arms))
    stopping = toolkit.Readout("stopping", lambda arms: chains.odds_of_ending(steered, heads, arms), sign=0)
    targets = toolkit.targets(steered, heads, "response")
    study.test(direction, targets, {"steers_revision": revision, "steers_stopping": stopping}, act)
    return direction


def _redo(
    study: mp.Study, answers: mp.Answers, steps: list[Step], monitors: list[mp.Monitor], chances: np.ndarray
) -> None:
    """Redo the steps that the monitor flags, as many of the lowest token probability, and as many random ones."""
    groups = answers.groups
    thresholds = [monitors[step.reply.fold].policy.threshold for step in steps]
    flagged = toolkit.redo(answers, monitors, {steps[i].row: None for i in np.flatnonzero(chances > thresholds)})

    def redo_first(order: np.ndarray) -> toolkit.Redone:
        chosen = defaultdict(set)
        for i in sorted(order[: flagged.steps]):
            chosen[steps[i].row].add(steps[i].index)
        return toolkit.redo(answers, monitors, chosen)

    unlikely = redo_first(np.argsort(-step_table.outputs(steps)["sequence_probability"], kind="stable"))
    random = redo_first(np.random.default_rng([study.seed, 6]).permutation(len(steps)))
    for name, arm in {"flagged": flagged, "unlikely": unlikely, "random": random}.items():
        study.rows.append(arm.replies.to_frame().assign(arm=f"redo_{name}"))
    over_unlikely = stats.decide(stats.rate_change(flagged.right, unlikely.right, groups), "rate")
    study.findings["redo_beats_probability"] = over_unlikely
    detail = (
        f"Accuracy goes from {answers.right.mean():.1%} to {flagged.right.mean():.1%}. Redoing random steps gives "
        f"{random.right.mean():.1%}, and those of the lowest token probability {unlikely.right.mean():.1%}, over "
        f"which the monitor's lead is {over_unlikely}."
    )
    lead = stats.decide(stats.rate_change(flagged.right, random.right, groups), "rate")
    study.claim(
        "redo_beats_random", toolkit.against_never(lead, flagged.right.astype(int) - answers.right, groups), detail
    )
    text = (
        f"This tests our monitor, not the model's. It redoes {flagged.steps} steps, token probability {unlikely.steps} "
        f"and the random trigger {random.steps}. In every arm a step is drawn again up to {monitors[0].policy.tries} "
        f"times at temperature {monitors[0].policy.temperature:g}, and the attempt that the monitor scores lowest "
        "stays."
    )
    study.section("Acting in time", text)
    arms = {"redo_monitor": flagged, "redo_probability": unlikely, "redo_random": random}
    right = {"clean": answers.right} | {name: arm.right for name, arm in arms.items()}
    measures = {
        "accuracy": {name: stats.rate(flags, groups) for name, flags in right.items()},
        "gain": {name: stats.rate_change(arm.right, answers.right, groups) for name, arm in arms.items()},
        "tokens": {name: replace(stats.mean(arm.extra_tokens, groups), p=None) for name, arm in arms.items()},
    }
    toolkit.tabulate(study, "Redoing steps", "Over all problems. Tokens are those beyond the clean reply's.", measures)
