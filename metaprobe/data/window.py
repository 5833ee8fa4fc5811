"""Items that are too long for the model's context window: naming them, and leaving them out."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from metaprobe.data.items import Task
from metaprobe.data.prompts import item_name
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import Prompt, TooLong
from metaprobe.errors import Caution, InputError
from metaprobe.report.text import listed

_NAMED = 3  # items in a warning


def within_window(model: Model, task: Task, prompts: Sequence[Prompt], new_tokens: int, skip_long: bool) -> Task:
    """The task, if each item's prompt fits with `new_tokens` after it. With `skip_long`, the items that do fit."""
    try:
        model.encode(prompts, new_tokens)
    except TooLong as error:
        if len(error.names) == len(task):
            # The cap on a reply may have been set by one item that does not fit by itself.
            if new_tokens and (fitting := within_window(model, task, prompts, 0, skip_long)) is not task:
                return fitting
            shorter = "Shorten the demonstrations, lower --max-new-tokens, or use a model with a longer window."
            raise InputError(f"{error} No item fits. {shorter}") from None
        if not skip_long:
            advice = "To leave such items out, pass --skip-long (in Python, skip_long=True)."
            raise TooLong(f"{error} {advice}", error.names) from None
        return without_long(task, error.names)
    return task


def without_long(task: Task, names: Collection[str | None]) -> Task:
    """The task without the items whose prompts have these `names`, and with a warning that counts them."""
    names = set(names)
    long = [item.id for item in task if item_name(item) in names]
    if not long:
        return task
    if len(long) == len(task):
        raise InputError(f"No item of {task.name} fits in the model's context window.")
    ids = [*map(repr, long[:_NAMED]), *([f"{len(long) - _NAMED:,} more"] if len(long) > _NAMED else [])]
    note = Caution(f"Left out {len(long):,} of {len(task):,} items as too long for the context window: {listed(ids)}.")
    items = tuple(item for item in task if item_name(item) not in names)
    return replace(task, items=items, notes=(*task.notes, note))
