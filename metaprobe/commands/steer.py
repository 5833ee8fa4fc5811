"""`metaprobe steer`: the causal checks alone, on a saved direction."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from metaprobe.answers import answer, check_answerable
from metaprobe.causal.experiment import DOSES, Design, check_direction
from metaprobe.causal.intervene import intervene, moved
from metaprobe.commands.screening import screen
from metaprobe.defaults import DEFAULT_MODEL, default_data
from metaprobe.direction import load_direction
from metaprobe.engine.load import load
from metaprobe.report import Result
from metaprobe.report.calls import reproducible
from metaprobe.studies import selection


@reproducible
def steer(
    model: Any = None,
    direction: Any = None,
    data: Any = None,
    *,
    behavior: str = "refusal",
    at: str | int | None = None,
    layer: int | None = None,
    doses: Sequence[float] = DOSES,
    n_controls: int = 19,
    n_items: int | None = None,
    limit: int | None = 300,
    seed: int = 0,
    out: str | Path | None = None,
    **asking: Any,
) -> Result:
    """Have the model answer up to `limit` items that the direction has not seen, then `intervene` on them.

    With no `model`, the one that the direction names is loaded. `at` moves the edit to another token position, and
    `layer` confines it to one layer. Further options go to `mp.answer`.
    """
    selection.check_out(out)
    Design(behavior, doses, n_controls, n_items, seed)
    direction = moved(load_direction(direction), at, layer)
    task = selection.to_test(default_data(behavior) if data is None else data, direction, limit, seed)
    model = load((direction.model or DEFAULT_MODEL) if model is None else model)
    direction = check_direction(model, direction, behavior)
    check_answerable(model, task, [direction.at], asking | {"behavior": behavior})
    with model.stage("Steering"):
        trial = screen(model, task, behavior, seed, asking)
        answers = answer(model, task, behavior=behavior, seed=seed, record=[direction.at], **asking | trial.options)
        result = intervene(model, answers, direction, doses, n_controls=n_controls, n_items=n_items, seed=seed)
    about, warnings = result.provenance | trial.describe(), [*trial.warnings, *result.warnings]
    return selection.finish(replace(result, provenance=about, warnings=warnings), model, out)
