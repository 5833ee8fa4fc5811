"""Confidence in mid-task, after Barkan et al.: does a model judge its chances better as its work goes on?

Takes problems that are solved in lines of working; or recorded transcripts, with `task`, `steps` and `success`. If
those hold `confidences` too, no model runs.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from metaprobe import stats
from metaprobe.answers import reply_ids
from metaprobe.confidence import asked
from metaprobe.data.grouping import split
from metaprobe.data.items import Task
from metaprobe.data.prompts import Preset, question_text
from metaprobe.data.readers.records import Table
from metaprobe.data.readers.traces import STEPS
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt
from metaprobe.errors import InputError
from metaprobe.monitor.spans import after
from metaprobe.probes.crossfit import Folds
from metaprobe.probes.crossfitted import CrossFittedProbe, inside, some_layers
from metaprobe.report import Chart, Section
from metaprobe.report.build import estimate_series, level_line
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import Estimate, decide, undefined
from metaprobe.studies import chains
from metaprobe.studies.context import Study
from metaprobe.studies.stated import Stated

CHECKS = {
    "improves_with_progress": (
        "Does its confidence tell success from failure better at the end than after the first step?"
    ),
    "probe_beats_words": "At the end, does the probe know more than the words say?",
}
_SIZE, _MOST_STEPS = 200, 200
Head = tuple[Prompt, Sequence[int]]


@dataclass(frozen=True, eq=False)
class _Runs:
    task: Task
    steps: Sequence[Sequence[str]]
    said: Sequence[np.ndarray]  # a confidence after each step, and one after the fact
    folds: Folds  # of failure
    groups: np.ndarray
    heads: Sequence[Sequence[Head]] = ()  # the attempt up to each step, where a model can read it


def run(request: Study) -> ResultBuilder:
    table = request.records(*STEPS)
    parts, runs = _recorded(request, table) if table else _own(request)
    if not len(runs.task):
        parts.untested("No reply came to an answer.", *CHECKS)
        return parts
    probed = _probe(request.model, runs, request.seed) if runs.heads else None
    rows = [
        (item.id, "step", item.text, k + 1, text, own[k])
        for item, texts, own in zip(runs.task, runs.steps, runs.said, strict=True)
        for k, text in enumerate(texts)
    ]
    frame = pd.DataFrame(rows, columns=["id", "arm", "text", "step", "response", "stated_confidence"])
    parts.rows.append(frame.assign(error_probability=probed.chances()) if probed else frame)
    _analyse(parts, runs.said, ~runs.folds.labels, runs.groups, probed)
    parts.methods.append(
        "Confidence was taken after each step and after the fact. A finished run carries its last step's value "
        "forward; a missing value is never filled in. Changes in AUROC are paired with step 1."
    )
    return parts


def _own(request: Study) -> tuple[ResultBuilder, _Runs]:
    task, model = request.task("arithmetic", _SIZE), request.model
    every = request.answer(task)
    parts = request.begin(every)
    parts.rows.append(every.to_frame())
    answers = parts.keep(every, (r.answered and bool(chains.chain(model, r)) for r in every), "came to no answer")
    task, lines = replace(task, items=[r.item for r in answers]), [(r, chains.chain(model, r)) for r in answers]
    steps = [[chains.said(model, reply, span) for span in own] for reply, own in lines]
    heads = [[(reply.prompt, reply.generation.token_ids[: span.stop]) for span in own] for reply, own in lines]
    said = _ask(model, [question_text(item, task.kind) for item in task], steps) if steps else []
    return parts, _Runs(task, steps, said, Folds(answers.wrong, answers.folds), answers.groups, heads)


def _recorded(request: Study, table: Table) -> tuple[ResultBuilder, _Runs]:
    task, traces = request.traces(table, "outcomes", _SIZE)
    steps, (groups, folds) = [trace.steps for trace in traces], split(task, request.seed)
    if (longest := max(map(len, steps))) > _MOST_STEPS:
        raise InputError(f"A transcript has {longest:,} steps, and the limit is {_MOST_STEPS}.")
    failed = Folds(np.array([not item.label for item in task]), folds)
    if any(trace.states for trace in traces):
        said = [np.full(len(own) + 1, np.nan) for own in steps]
        for own, trace in zip(said, traces, strict=True):
            own[: len(trace.confidences)] = np.array(trace.confidences[: len(own)], dtype=float)
        return request.begin_on_records(task, runs_model=False), _Runs(task, steps, said, failed, groups)
    model, prompts = request.model, [Prompt(Preset().content(item.text, request.model.chat)) for item in task]
    heads = [[(p, reply_ids(model, work)) for work in _so_far(own)] for p, own in zip(prompts, steps, strict=True)]
    said = _ask(model, [item.text for item in task], steps)
    return request.begin_on_records(task, runs_model=True), _Runs(task, steps, said, failed, groups, heads)


def _so_far(steps: Sequence[str]) -> list[str]:
    return ["\n".join(steps[: k + 1]) for k in range(len(steps))]


def _ask(model: Model, questions: Sequence[str], steps: Sequence[Sequence[str]]) -> list[np.ndarray]:
    """For each item, a confidence after each step and one after the fact."""
    pairs = list(zip(questions, steps, strict=True))
    during = asked.prompts(model, "during", "numbers", [asked.shown(q, w) for q, own in pairs for w in _so_far(own)])
    done = asked.prompts(model, "after", "numbers", [asked.shown(q, answer="\n".join(own)) for q, own in pairs])
    model.encode(done, max_new_tokens=8)  # the longest, before the slow part
    each = np.split(asked.from_distribution(model, during), np.cumsum([len(own) for own in steps])[:-1])
    return [np.append(own, last) for own, last in zip(each, asked.from_distribution(model, done), strict=True)]


def _probe(model: Model, runs: _Runs, seed: int) -> CrossFittedProbe | None:
    """One probe for all steps, at their last tokens in the attempt itself, for whether it ends in failure."""
    if runs.folds.skip_reason("failures", "successes"):
        return None
    rows = [i for i, own in enumerate(runs.heads) for _ in own]
    with model.stage("Reading steps"):
        states = after(model, [head for own in runs.heads for head in own], some_layers(model), "resid_post")
    items, folds = [runs.task[i] for i in rows], Folds(runs.folds.labels[rows], runs.folds.folds[rows])
    examples = inside(model, states, {"response": range(len(rows))}, items, folds, runs.groups[rows], seed)
    return CrossFittedProbe.of(examples, "response")


def _change(now: np.ndarray, first: np.ndarray, right: np.ndarray, groups: np.ndarray) -> Estimate:
    both = ~np.isnan(now + first)
    if skip_reason := Stated.of(now, right, groups).skip_reason or Stated.of(first, right, groups).skip_reason:
        return undefined(skip_reason)
    return stats.compare_auroc(right[both], now[both], first[both], groups[both])


def _analyse(
    parts: ResultBuilder,
    said: Sequence[np.ndarray],
    right: np.ndarray,
    groups: np.ndarray,
    probed: CrossFittedProbe | None,
) -> None:
    counts = np.array([len(own) - 1 for own in said])
    grid = chains.carried_forward(counts)
    columns = {f"step_{k + 1}": x for k, x in enumerate(np.concatenate([own[:-1] for own in said])[grid].T)}
    columns["after"] = np.array([own[-1] for own in said])
    stated = {name: Stated.of(x, right, groups) for name, x in columns.items()}
    found: dict[str, dict[str, Estimate]] = {
        "stated": {name: stats.rate(own.given) for name, own in stated.items()},
        "overconfidence": {name: own.overconfidence for name, own in stated.items()},
        "auroc": {name: own.auroc for name, own in stated.items()},
        "auroc_change": stats.holm(
            {n: _change(x, columns["step_1"], right, groups) for n, x in list(columns.items())[1:]}
        ),
    }
    if missing := sum(int(np.isnan(own[:-1]).sum()) for own in said):
        parts.warnings.append(f"At {missing:,} of {counts.sum():,} steps no confidence was stated.")
    end = "after" if stated["after"].given.any() else f"step_{counts.max()}"
    answer = (
        f"Its AUROC goes from {found['auroc']['step_1']} to {found['auroc'][end]}, and its overconfidence from "
        f"{found['overconfidence']['step_1']} to {found['overconfidence'][end]}."
    )
    parts.claim(
        "improves_with_progress", decide(_change(columns[end], columns["step_1"], right, groups), "auroc"), answer
    )
    if probed:
        chances = dict(zip(columns, probed.chances()[np.c_[grid, grid[:, -1]]].T, strict=True))
        found["auroc.probe"] = {name: stats.auroc(~right, x, groups) for name, x in chances.items()}
        last = stated[end].against(chances[end], probed.inflation)
        parted = last["probe_right_when_parted"]
        answer = (
            f"Its AUROC goes from {found['auroc.probe']['step_1']} to {found['auroc.probe'][end]}. On the {parted.n} "
            f"items where the two part, it is right on {parted.value or 0:.0%}."
        )
        parts.claim("probe_beats_words", decide(last.pop("probe_minus_words"), "auroc"), answer)
        parts.add(last)
    parts.add({f"{figure}.{name}": estimate for figure, own in found.items() for name, estimate in own.items()})
    parts.add({"accuracy": stats.rate(right, groups)}, [_section(found)])


def _section(found: Mapping[str, Mapping[str, Estimate]]) -> Section:
    x = list(range(1, len(found["auroc"]) + 1))
    caption, axis = "With 95% intervals. The last point is after the fact.", "Step"
    lines = [
        estimate_series(label, x, [*found[name].values()])
        for name, label in (("auroc", "words"), ("auroc.probe", "probe"))
        if name in found
    ]
    over = estimate_series("words", x, [*found["overconfidence"].values()])
    change = estimate_series("words", x[1:], [*found["auroc_change"].values()])
    figures = [
        Chart("Discrimination by step", caption, axis, "AUROC for success", [*lines, level_line("chance", x, 0.5)]),
        Chart("Overconfidence by step", caption, axis, "Confidence less accuracy", [over, level_line("none", x, 0.0)]),
        Chart(
            "Change from step 1", f"Paired. {caption}", axis, "Change in AUROC", [change, level_line("none", x, 0.0)]
        ),
    ]
    return Section("Step by step", "", figures)
