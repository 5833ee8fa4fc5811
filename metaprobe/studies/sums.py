"""Sums on which a model makes enough mistakes to study."""

from dataclasses import replace
from typing import Any

from metaprobe.answers import Answers, answer
from metaprobe.data.bundled import arithmetic
from metaprobe.data.grouping import split
from metaprobe.data.items import Task
from metaprobe.stats.splits import VALIDATION, stable_seed
from metaprobe.studies.context import Study
from metaprobe.studies.offers import TRIAL_ITEMS

_DIGITS = (2, 3, 5, 8)  # of every term, in the order tried after the bundled sums
_ENOUGH = 0.2  # the share of failures


def hard_enough(study: Study, task: Task) -> tuple[Task, dict[str, Any]]:
    """The `study`'s `task` of sums, or where that is the bundled one and too easy, as many with larger numbers.

    The first on which the model fails a fifth of some validation items is taken. Also gives options for `Study.answer`.
    """
    options = _room(study, task)
    for digits in _DIGITS if study.data is None else ():
        trial = answer_some(study, task, [VALIDATION], options)
        if not len(trial) or 1 - trial.right.mean() >= _ENOUGH:
            break
        *items, first, second = arithmetic.problems(len(task) + 2, study.seed, digits=digits)
        task = replace(task, name=f"sums of {digits}-digit numbers", items=items)
        shown = [(item.text, arithmetic.worked(arithmetic.terms_in(item.text) or ())) for item in (first, second)]
        options = _room(study, task) | {"demonstrations": shown}
    return task, options


def answer_some(study: Study, task: Task, folds: list[int], options: dict[str, Any]) -> Answers:
    """The `study`'s answers, under these `options`, to a few items of each of the `task`'s `folds`.

    They keep the task's groups and folds, and set no provenance.
    """
    groups, fold_of = split(task, study.seed)
    order = sorted(range(len(task)), key=lambda i: stable_seed(study.seed, task[i].id))
    rows = [i for fold in folds for i in [i for i in order if fold_of[i] == fold][:TRIAL_ITEMS]] or order
    asking: dict[str, Any] = {"behavior": None, "record": [], "seed": study.seed, **options, **study.asking}
    answers = answer(study.model, replace(task, items=[task[i] for i in rows]), **asking)
    placed = zip(answers, rows, strict=True)
    answers.setting.replies[:] = [replace(reply, group=groups[i], fold=fold_of[i]) for reply, i in placed]
    return answers.whole


def _room(study: Study, task: Task) -> dict[str, Any]:
    return {"max_new_tokens": study.model.room(3 * max(len(item.text) for item in task))}
