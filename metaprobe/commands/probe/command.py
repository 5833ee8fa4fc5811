"""`metaprobe probe`: where is truth or error readable, does that beat cheaper signals, and does it transfer?"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from metaprobe.answers import Place
from metaprobe.commands.probe.errors import probe_errors
from metaprobe.commands.probe.parts import Plan
from metaprobe.commands.probe.truth import probe_truth
from metaprobe.data.items import Task
from metaprobe.data.readers.read import read_task
from metaprobe.defaults import DEFAULT_MODEL
from metaprobe.engine.entailment import Entailment
from metaprobe.engine.load import load
from metaprobe.errors import InputError
from metaprobe.report import Result
from metaprobe.report.calls import reproducible
from metaprobe.stats.risk import check_max_error
from metaprobe.studies import selection

MOST_SAMPLES = 100


@reproducible
def probe(
    model: Any = DEFAULT_MODEL,
    data: Any = "facts",
    *,
    test_data: Any = None,
    at: Place | Sequence[Place] | None = None,
    layers: int | Sequence[int] | None = None,
    site: str = "resid_post",
    behavior: str | None = None,
    samples: int = 0,
    nli: str | None = None,
    other_model: Any = None,
    max_error: float | None = None,
    limit: int | None = None,
    seed: int = 0,
    out: str | Path | None = None,
    **asking: Any,
) -> Result:
    """Truth probes on statements, or error probes on questions or given replies. With `out`, the run is saved there.

    `samples` adds the methods that sample that many replies an item, and `nli` names a model that clusters them.
    `other_model` gets the same probe on its own states. `max_error` certifies the saved monitor. `limit` applies to
    `data` and to `test_data`. Further options go to `mp.answer`.
    """
    selection.check_out(out)
    task, test = (
        None if source is None else read_task(selection.usable(read_task(source)), limit=limit, seed=seed)
        for source in (data, test_data)
    )
    assert task is not None
    check_options(task, test, samples, nli, other_model, max_error)
    model = load(model)
    other = None if other_model is None else load(other_model)
    places = [at] if isinstance(at, str | int) else list(dict.fromkeys(at or ()))
    plan = Plan(model, task, test, places, model.layers(layers, site), site, seed, other)
    with model.stage("Probing"):
        if task.kind == "statements":
            result = probe_truth(plan)
        else:
            entails = Entailment(nli, model.describe()["device"]) if nli else None
            result = probe_errors(plan, samples, entails, max_error, asking | {"behavior": behavior, "seed": seed})
    return selection.finish(result, model, out)


def check_options(
    task: Task, test: Task | None, samples: int, nli: str | None, other_model: Any, max_error: float | None
) -> None:
    check_max_error(max_error)
    statements = task.kind == "statements"
    if test is not None and (test.kind == "statements") != statements:
        raise InputError(
            f"{task.name} holds {task.kind} and {test.name} holds {test.kind}. A truth probe is tested on statements, "
            "and an error probe on questions or replies."
        )
    if samples and not 2 <= samples <= MOST_SAMPLES:
        raise InputError(f"--samples must be from 2 to {MOST_SAMPLES}.")
    if nli and not samples:
        raise InputError("--nli clusters sampled replies, so give --samples too, such as --samples 10.")
    if statements and (samples or other_model or max_error):
        raise InputError(
            f"--samples, --other-model and --max-error are about a model's errors, and {task.name} holds statements."
        )
