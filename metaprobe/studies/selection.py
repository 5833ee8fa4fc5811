"""Which items of a task a command can use."""

from dataclasses import replace
from typing import Any

from metaprobe.data.grouping import unseen
from metaprobe.data.items import Task
from metaprobe.data.readers.read import read_task
from metaprobe.data.subjects import find_subjects
from metaprobe.defaults import DEFAULT_MODEL
from metaprobe.direction import Direction
from metaprobe.engine.fingerprint import located
from metaprobe.errors import Caution, InputError
from metaprobe.studies.options import Reading

_MOSTLY = 0.8


def keep(task: Task, mask: list[bool], why: str, *, by_design: bool = False) -> Task:
    """Leave items out, and warn that the rest may not be typical. Holding items out `by_design` gets only a note."""
    if all(mask):
        return task
    if not any(mask):
        raise InputError(f"No item of {task.name} can be used: all {len(task):,} {why}.")
    items = [item for item, kept in zip(task, mask, strict=True) if kept]
    note = f"Left out {len(task) - len(items):,} items that {why}."
    return replace(task, items=items, notes=[*task.notes, note if by_design else Caution(note)])


def usable(task: Task, need_answers: bool = True) -> Task:
    """The items that can be graded or, being replies, scored; with subjects for all or for none."""
    if task.kind != "statements":
        if any(item.response is not None for item in task):
            task = keep(task, [item.response is not None for item in task], "have no reply")
            if not task.gradable:
                raise InputError(
                    f"The replies in {task.name} have no labels and no reference answers, so nothing says which are "
                    "wrong. Add a column 'label' or 'answers' for some of them."
                )
        elif need_answers or any(item.answers for item in task):
            task = keep(task, [bool(item.answers) for item in task], "have no reference answer")
    marked = [bool(item.subject) for item in task]
    if sum(marked) >= _MOSTLY * len(task):
        return keep(task, marked, "have no subject")
    note = f"Only {sum(marked):,} of {len(task):,} items have a subject, so no probe or edit uses it."
    return replace(task, notes=[*task.notes, note]) if any(marked) else task


def to_answer(task: Task, need_answers: bool = True) -> Task:
    """For studies that steer, and so must have the model write its own replies."""
    if any(item.response is not None for item in task):
        items = [replace(item, response=None, author=None, label=None) for item in task]
        task = replace(
            task, items=items, notes=[*task.notes, "The replies in the data are not used; the model answers."]
        )
    return usable(task, need_answers)


def to_test(data: Any, direction: Direction | None, options: Reading, need_answers: bool = True) -> Task:
    """The items for a causal test: with subjects where those can be found, and unseen by a given direction."""
    task = read_task(data, **options.reading, seed=options.seed)
    if need_answers or any(item.answers for item in task) or (direction and direction.at == "subject"):
        task = find_subjects(task)
    task = to_answer(task, need_answers)
    if direction:
        if direction.at == "subject" and not all(item.subject for item in task):
            raise InputError(
                f"The direction is at the subject, and none was found in the questions of {task.name}. Give a subject "
                "column, or move the direction: --at question_end."
            )
        task = keep(task, unseen(task.items, direction.fitted_on), "were used to fit the direction", by_design=True)
    return by_id(read_task(task, limit=options.limit, seed=options.seed))


def model_for(model: Any, direction: Direction | None) -> Any:
    """The model that the user gave, or else the one that the direction names."""
    if model is not None:
        return model
    return located(direction.model, direction.fingerprint) if direction and direction.model else DEFAULT_MODEL


def by_id(task: Task) -> Task:
    """Resamples, shuffles and pairings go by position, so the file's order must not set it. Row 9 stays before 10."""
    return replace(task, items=sorted(task, key=lambda item: (len(item.id), item.id)))
