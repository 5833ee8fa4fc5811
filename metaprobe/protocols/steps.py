"""Error monitoring: does a signal rise at the first wrong step, and does redoing that step help?

Takes sums such as "What is 23 + 48 - 17?", or labelled traces with `steps` and `mistake_index`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
import pandas as pd

from metaprobe import stats
from metaprobe.answers import Answers
from metaprobe.causal.swing import Arms, Readout
from metaprobe.data.bundled.arithmetic import terms_in
from metaprobe.data.grouping import fingerprints
from metaprobe.data.items import Task
from metaprobe.data.prompts import Preset
from metaprobe.data.readers.traces import STEPS
from metaprobe.direction import Direction
from metaprobe.engine.model import Generation, Model
from metaprobe.errors import InputError
from metaprobe.grading.reading import read_replies
from metaprobe.monitor.monitor import Monitor, generate_each
from metaprobe.monitor.policy import Policy
from metaprobe.probes.crossfitted import CrossFittedProbe, answers_right
from metaprobe.probes.examples import Examples
from metaprobe.probes.signal import Signal
from metaprobe.report import Chart, Section, Table
from metaprobe.report.build import estimate_series, forest, level_line
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import decide
from metaprobe.stats.means import positive_mean, rate_change
from metaprobe.stats.splits import TEST, stable_seed
from metaprobe.studies import chains, step_table
from metaprobe.studies.context import Study
from metaprobe.studies.steering import direction_within, steer, targets, to_steer
from metaprobe.studies.step_table import Step

CHECKS = {
    "detects_wrong_step": "Does the probe find the first wrong step, beyond token scores, step index and operand size?",
    "foresees_wrong_step": "Does it foresee the mistake, beyond step index and operand size?",
    "steers_revision": "Does steering the error direction make the model revise the step?",
    "steers_stopping": "Does it change whether the model stops?",
    "redo_beats_random": "Does redoing flagged steps beat redoing as many random ones?",
}
_SIZE = 400
_PLACES = ("response", "before_result", "before_step")


def run(request: Study, *, tries: Annotated[int, "How often a flagged step may be drawn again."] = 2) -> ResultBuilder:
    policy = Policy(1.0, "redo", tries)
    if table := request.records(*STEPS):
        task, traces = request.traces(table, "mistakes", _SIZE)
        parts, preset = request.begin_on_records(task, runs_model=True), Preset(request.asking.get("system") or "")
        with request.model.remembering():
            steps = step_table.trace_steps(request.model, task, traces, preset, request.seed)
            _study(parts, request.model, steps, None, policy, request.seed)
    else:
        task = _sums(request.task("arithmetic", _SIZE))
        with request.model.remembering():
            answers = request.answer(task, max_new_tokens=request.model.room(3 * max(len(item.text) for item in task)))
            parts = request.begin(answers)
            parts.rows.append(answers.to_frame())
            _study(parts, request.model, step_table.own_steps(answers), answers, policy, request.seed)
    parts.methods.append(
        "Steps up to each reply's first mistake were labelled right or wrong. Probes on six layers were cross-fitted "
        "over five folds of problems, and intervals resample problems."
    )
    return parts


def _sums(task: Task) -> Task:
    if odd := [item for item in task if not terms_in(item.text)]:
        raise InputError(
            f"Item {odd[0].id} of {task.name} is no plain sum, so its steps cannot be checked. Give sums such as "
            "'What is 23 + 48 - 17?', or traces with the columns 'steps' and 'mistake_index'."
        )
    return replace(task, kind="numeric", items=[replace(item, topic="arithmetic") for item in task])


def _study(
    parts: ResultBuilder, model: Model, steps: list[Step], answers: Answers | None, policy: Policy, seed: int
) -> None:
    counted = np.array([step.counted for step in steps], dtype=bool)
    every = step_table.examples(model, steps, _PLACES, seed)
    labelled, examples = [step for step in steps if step.counted], every.where(counted)
    if skip_reason := examples.skip_reason:
        parts.untested(skip_reason.replace("answers", "steps"), *CHECKS)
        parts.findings["auroc.step_probe"] = replace(parts.findings["detects_wrong_step"], verdict=None)
        return
    probed = _signal(parts, labelled, examples)
    stacked = CrossFittedProbe.of(examples, "response", step_table.outputs(labelled))
    chances = stacked.chances(every, step_table.outputs(steps))
    parts.sections.append(_trajectory(steps, probed.chances(every)))
    rows = [
        (s.item.id, "step", s.item.text, s.index, s.text, s.index != s.mistake if s.counted else None) for s in steps
    ]
    frame = pd.DataFrame(rows, columns=["id", "arm", "text", "step", "response", "label"])
    parts.rows.append(frame.assign(error_probability=chances))
    if answers:
        _planted(parts, answers, probed)
        # A reply that does the whole sum in one line is often wrong, so an early end gets a stratum of its own.
        strata = np.array([2 * step.index + (step.span.stop == len(step.reply)) for step in labelled])
        direction = direction_within(examples, "response", strata)
        _steer(parts, answers, steps, direction)
        monitors = _monitors(answers, stacked, policy)
        parts.artifacts["monitor"] = replace(monitors[TEST], direction=direction)
        _redo(parts, answers, steps, monitors, chances)


def _signal(parts: ResultBuilder, steps: Sequence[Step], examples: Examples) -> CrossFittedProbe:
    folds, groups = examples.folds, examples.groups
    surface = {name: folds.fixed(x) for name, x in step_table.surface(steps).items()}
    tokens = {name: folds.fixed(x) for name, x in step_table.outputs(steps).items()}
    probes = {at: CrossFittedProbe.of(examples, at) for at in _PLACES}
    at_step = Signal.of(probes["response"].swept, groups, tokens | surface)
    found = {f"auroc.{name}": folds.auroc(groups, own) for name, own in at_step.nested.items()}
    found = (
        {"auroc.step_probe": found.pop("auroc.probe")} | found | {"rate.wrong_step": stats.rate(folds.labels, groups)}
    )
    gains = {at: Signal.of(probes[at].swept, groups, surface).gain() for at in _PLACES[1:]}
    found |= {f"auroc.{at}": probes[at].auroc for at in gains} | {"gain.before_step": gains["before_step"]}
    found["auroc.surface"] = folds.auroc(groups, folds.combine([*surface.values()]))
    value = {name: f"{estimate.value:.2f}" for name, estimate in found.items() if estimate.value is not None}
    said = (
        f"Its AUROC is {value['auroc.step_probe']}, against {value['auroc.sequence_probability']} for token "
        f"probability and {value['auroc.baselines']} for the baselines together; with them it reaches "
        f"{value['auroc.combined']}."
    )
    parts.claim("detects_wrong_step", decide(at_step.gain(), "auroc"), said)
    said = (
        f"At the last equals sign its AUROC is {value['auroc.before_result']}, and before the step begins "
        f"{value['auroc.before_step']}, against {value['auroc.surface']} for step index and operand size."
    )
    parts.claim("foresees_wrong_step", decide(gains["before_result"], "auroc"), said)
    names = {"step_probe": "probe at the step's end", "before_result": "probe before its result"}
    names |= {
        "before_step": "probe before the step",
        "combined": "probe plus baselines",
        "baselines": "baselines together",
    }
    names |= {name: name.replace("_", " ") for name in ("sequence_probability", "step_index", "operand_size")}
    drawn = {label: found[f"auroc.{name}"] for name, label in names.items()}
    figure = forest(
        "Finding the first wrong step",
        "Held out, with 95% intervals.",
        "AUROC",
        drawn,
        controls=[*drawn][4:],
        reference=0.5,
    )
    text = (
        f"{int(folds.labels.sum()):,} of {len(steps):,} labelled steps are wrong. Steps after a first mistake get no "
        "label."
    )
    parts.add(found, [Section("Where the signal is", text, [figure])])
    return probes["response"]


def _trajectory(steps: Sequence[Step], chances: np.ndarray) -> Section:
    offsets = np.array([np.nan if s.mistake is None else s.index - s.mistake for s in steps])
    groups, clean = np.array([s.group for s in steps]), np.isnan(offsets)
    x = [d for d in range(-3, 3) if (offsets == d).sum() >= 5] or [0]
    series = [
        estimate_series(
            "replies with a mistake", x, [positive_mean(chances[offsets == d], groups[offsets == d]) for d in x]
        )
    ]
    series += (
        [level_line("steps of replies with none", x, float(chances[clean].mean()), "control")] if clean.any() else []
    )
    caption = "The probe alone, at each step's end. Means with 95% intervals."
    chart = Chart("Around the first mistake", caption, "Steps after the first wrong one", "Chance of error", series)
    return Section("When it rises", "", [chart])


def _planted(parts: ResultBuilder, answers: Answers, own: CrossFittedProbe) -> None:
    setting = answers.setting
    planted = step_table.examples(setting.model, step_table.planted_steps(answers), ["response"], setting.seed)
    if planted.skip_reason:
        return
    taught = CrossFittedProbe.of(planted, "response")
    found = {"auroc.planted": taught.auroc}
    for name, probed, tested in (("planted_to_own", taught, own.examples), ("own_to_planted", own, planted)):
        found[f"auroc.{name}"] = stats.auroc(tested.labels, probed.chances(tested), tested.groups)
    rows = [["its own", str(own.auroc), str(found["auroc.own_to_planted"])]]
    rows.append(["planted ones", str(found["auroc.planted_to_own"]), str(found["auroc.planted"])])
    table = Table(
        "Transfer", "AUROC on held-out problems.", ["Fitted on", "Tested on its own", "Tested on planted ones"], rows
    )
    text = "A planted mistake is a true step whose result was moved by 1, 2 or 10."
    parts.add(found, [Section("Own and planted mistakes", text, tables=[table])])


def _steer(parts: ResultBuilder, answers: Answers, steps: Sequence[Step], direction: Direction | None) -> None:
    """At the end of one step of each reply. To offer a revision, the step's left side is written again."""
    model, seed = answers.setting.model, answers.setting.seed
    equations = [s for s in steps if s.span.start < s.ends(model)["before_result"]]
    chosen = {s.row: s for s in sorted(equations, key=lambda s: stable_seed(seed, s.item.id, s.index))}
    rows = to_steer(answers, [row in chosen for row in range(len(answers))])
    steered, heads, offers, results = answers.take(rows), [], [], []
    for step in map(chosen.__getitem__, rows):
        head, cut = step.reply[: step.span.stop], step.ends(model)["before_result"]
        heads.append(replace(step.prompt, response=head))
        offers.append(replace(step.prompt, response=[*head, *chains.next_line(model), *head[step.span.start : cut]]))
        results.append(list(head[cut:]))

    def act(arms: Arms) -> dict[str, list[list[bool]]]:
        free = chains.continued(steered, heads, arms)
        again = model.sweep(offers, arms, max(map(len, results)) + 1, stop_ids=model.line_end_ids)
        revises = [[g.token_ids[: len(ids)] != ids for g, ids in zip(arm, results, strict=True)] for arm in again]
        return {"stops": [[not g.token_ids for g, _ in arm] for arm in free], "revises": revises} | chains.outcomes(
            free
        )

    readouts = {
        "steers_revision": Readout("a new result", lambda arms: -chains.odds_of_saying(model, offers, results, arms)),
        "steers_stopping": Readout("stopping", lambda arms: chains.odds_of_ending(steered, heads, arms), sign=0),
    }
    steer(parts, steered, direction, targets(steered, heads, "response"), readouts, act)


def _monitors(answers: Answers, probed: CrossFittedProbe, policy: Policy) -> list[Monitor]:
    """Each fold's monitor flags as large a share of steps as was wrong in the other folds."""
    setting, folds, found = answers.setting, probed.examples.folds, []
    template = replace(setting.preset, max_new_tokens=setting.max_new_tokens)
    for k, detector in enumerate(probed.cross.detectors):
        own = replace(policy, threshold=float(probed.cross.thresholds(folds.labels[folds.folds != k].mean())[k]))
        seen = fingerprints([reply.item for reply in answers if reply.fold != k])
        found.append(
            Monitor(setting.model, detector, own, template, "numeric", "step", task=setting.task.name, fitted_on=seen)
        )
    return found


def _redo(
    parts: ResultBuilder, answers: Answers, steps: Sequence[Step], monitors: Sequence[Monitor], chances: np.ndarray
) -> None:
    setting, groups, policy = answers.setting, answers.groups, monitors[0].policy

    def arm(name: str, triggers: dict[int, set[int] | None]) -> tuple[np.ndarray, np.ndarray, int]:
        """Only replies with a trigger run again: where a monitor never fires it changes no token."""
        replies = [answers.replies[row] for row in triggers]
        fire = [None if own is None else own.__contains__ for own in triggers.values()]
        redone = generate_each([monitors[r.fold] for r in replies], [r.prompt for r in replies], fire, setting.seed)
        said = [Generation(g.draft, g.token_ids, g.draft_stop_reason or "eos", [], []) for g in redone]
        read = read_replies(setting.model, setting.graders, [r.item for r in replies], "numeric", said)
        right, extra = answers_right(answers), np.zeros(len(answers))
        right[[*triggers]] = [reading.status == "right" for reading in read]
        clean = [len(r.generation.token_ids) + (r.generation.stop_reason == "eos") for r in replies]
        extra[[*triggers]] = [g.tokens_written - n for g, n in zip(redone, clean, strict=True)]
        shown = zip(replies, said, read, strict=True)
        parts.rows.append(
            pd.DataFrame([{"id": r.item.id, "arm": name, "text": r.item.text} | x.columns(g) for r, g, x in shown])
        )
        return right, extra, sum(g.fired for g in redone)

    flagged = [s.row for s, chance in zip(steps, chances, strict=True) if chance > monitors[s.fold].policy.threshold]
    arms = {"monitor": arm("redo_flagged", dict.fromkeys(flagged))}
    drawn: dict[int, set[int] | None] = {}
    for i in np.random.default_rng([setting.seed, 6]).permutation(len(steps))[: arms["monitor"][2]]:
        drawn[steps[i].row] = {*(drawn.get(steps[i].row) or ()), steps[i].index}
    arms["random"] = arm("redo_random", dict(sorted(drawn.items())))
    found = {"accuracy.clean": stats.rate(answers_right(answers), groups)}
    rows: list[list[str | int]] = [["none", 0, str(found["accuracy.clean"]), "", ""]]
    for name, (right, extra, count) in arms.items():
        own = {"accuracy": stats.rate(right, groups), "gain": rate_change(right, answers_right(answers), groups)}
        own["tokens"] = replace(stats.mean(extra, groups), p=None)
        found |= {f"{figure}.redo_{name}": estimate for figure, estimate in own.items()}
        rows.append([name, count, *map(str, own.values())])
    said = (
        f"Accuracy goes from {found['accuracy.clean'].value:.1%} to {arms['monitor'][0].mean():.1%}, and with random "
        f"steps to {arms['random'][0].mean():.1%}, for {arms['monitor'][1].mean():.1f} and "
        f"{arms['random'][1].mean():.1f} more tokens a problem."
    )
    lead = decide(rate_change(arms["monitor"][0], arms["random"][0], groups), "rate")
    parts.claim("redo_beats_random", lead, said)
    text = (
        f"This tests our monitor, not the model's. In both arms a step is drawn again up to {policy.tries} times at "
        f"temperature {policy.temperature:g}, and the attempt that the monitor scores lowest stays. Only the trigger "
        "differs."
    )
    table = Table(
        "Redoing steps", "Over all problems.", ["Trigger", "Steps redone", "Accuracy", "Gain", "More tokens"], rows
    )
    parts.add(found, [Section("Acting in time", text, tables=[table])])
