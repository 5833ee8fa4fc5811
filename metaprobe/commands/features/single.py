"""The tests of single latents in `metaprobe features`: steering, clamping and removing each best one."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from metaprobe.answers import Answers, answer
from metaprobe.causal import checks, latents, verdicts, views
from metaprobe.causal.decision import not_run
from metaprobe.causal.design import Design, sample
from metaprobe.causal.experiment import Experiment, describe, run_experiment
from metaprobe.causal.measure import BehaviorReadout, readable
from metaprobe.causal.verdicts import cosines
from metaprobe.commands.features.search import Search
from metaprobe.data.grouping import unseen
from metaprobe.data.items import Task
from metaprobe.direction import Direction
from metaprobe.engine.model import Model
from metaprobe.report.builder import ResultBuilder
from metaprobe.sae.assess import is_positive
from metaprobe.sae.subjects import Subject
from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.splits import stable_seed

ITEMS = 24  # steered, where only --doses asks for these tests
_MAIN_FINDINGS = ("used_by_model", "beats_random", "swing", "ablation", "patching", "clamp", "zero", "remove")
_FOR_SCALE = 160  # training items, answered to set the dose's scale and to fit the shuffled-label controls


def test(
    builder: ResultBuilder,
    search: Search,
    directions: Mapping[str, Direction],
    model: Model,
    task: Task,
    design: Design,
    asking: Mapping[str, Any],
) -> None:
    """With entities, the known and unknown latents; with questions, the uncertainty latent."""
    names = [name for name in _wanted(search) if name in directions]
    if not names:
        return
    subject = search.subjects["answers" if search.labels is None else "entities"]
    labelled = zip(subject.items, subject.contrast.labels.tolist(), subject.contrast.types, strict=True)
    classes = {item.id: label for item, label, kind in labelled if kind}
    answers = _answers(search, subject, classes, model, task, design, asking)
    for name in names:
        direction, best = directions[name], search.rankings[name].latents[0]
        fresh = answers.where(unseen([reply.item for reply in answers], direction.fitted_on))
        run, findings = _steer(fresh, direction, design)
        used, controlled = views.sentences(run, findings)
        unit = run.readout.unit if run else "log-odds"
        uses = checks.steering(f"Does the model use the {name} latent alone for {design.behavior}?", unit=unit)
        builder.say(f"{name}.used_by_model", uses, used)
        builder.say(f"{name}.beats_random", checks.margin("Is that effect particular to the latent?", unit), controlled)
        if run:
            level = float(best.values[subject.contrast.train].max())
            marked = np.array([classes.get(reply.item.id) == is_positive(best) for reply in run.answers])
            edited, edit_rows = latents.edit_latent(run, search.sae(best.sae, model), best.peers, level, marked)
            findings |= edited
            sections = [*views.sections(run, findings), latents.section(run, findings, level)]
            builder.sections += [
                replace(s, title=f"The {name} latent: {s.title[0].lower()}{s.title[1:]}") for s in sections
            ]
            builder.rows += [rows.assign(arm=f"{name}." + rows.arm) for rows in (views.item_rows(run), edit_rows)]
        builder.findings |= {f"{name}.{key}": estimate for key, estimate in findings.items()}
        builder.provenance[f"steering.{name}"] = describe(run, design)


def left_out(search: Search) -> dict[str, Estimate]:
    """The main findings of these tests, for a run without them."""
    skipped = undefined("Single latents are tested only with --n-items, such as --n-items 24.")
    return {f"{name}.{finding}": skipped for name in _wanted(search) for finding in _MAIN_FINDINGS}


def _wanted(search: Search) -> tuple[str, ...]:
    return ("uncertainty",) if search.labels is None else ("known", "unknown")


def _steer(answers: Answers, latent: Direction, design: Design) -> tuple[Experiment | None, dict[str, Estimate]]:
    """The latent's steering experiment and its findings; or no run, and inconclusive findings that say why."""
    tested = sample(readable(answers, design.behavior), design.n_items, design.seed)
    if not len(tested):
        return None, not_run("No reply to a held-out item finished, so none can be steered.")
    groups = set(tested.groups)
    rest = answers.whole.where(reply.group not in groups for reply in answers.whole).answered
    if min(rest.wrong.sum(), (~rest.wrong).sum()) < 2:
        return None, not_run(
            "The scale of steering and the shuffled-label controls need right and wrong answers besides those steered."
        )
    x = rest.activations(latent.at, latent.layer, latent.site)
    latent = latent.measured(x, ~rest.wrong if latent.toward_error < 0 else rest.wrong, design.seed, rest.groups)
    readout, graded = BehaviorReadout.of(tested, design.behavior), [reply.reading for reply in tested]
    run = run_experiment(tested, [latent], design, readout, graded=graded, n_controls=design.n_controls)
    return run, verdicts.findings(run) | cosines(answers.whole, latent)


def _answers(
    search: Search,
    subject: Subject,
    classes: Mapping[str, bool],
    model: Model,
    task: Task,
    design: Design,
    asking: Mapping[str, Any],
) -> Answers:
    """The steered model's replies to held-out items, half of each class, and to some training items."""
    if search.labels is None and model is search.answers.setting.model:
        return search.answers
    trained, order = {item.id for item in subject.training}, sorted(task, key=lambda i: stable_seed(design.seed, i.id))
    items = [item for item in order if item.id in trained][:_FOR_SCALE]
    half = -(-(design.n_items or len(task)) // 2)
    for label in (True, False):
        items += [i for i in order if i.id not in trained and classes.get(i.id) == label][:half]
    where: Any = {"record": [subject.at], "site": search.sources.site, "layers": search.sources.layers}
    return answer(model, replace(task, items=items), **where, **asking)
