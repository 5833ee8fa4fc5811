"""`metaprobe probe`: where is truth or error readable, does that beat cheaper signals, and does it transfer?"""

from contextlib import suppress
from typing import Any

from metaprobe.commands.options import ProbeOptions
from metaprobe.commands.probe.errors import probe_errors
from metaprobe.commands.probe.parts import Plan
from metaprobe.commands.probe.truth import probe_truth
from metaprobe.data.items import Task
from metaprobe.data.readers.read import read_task
from metaprobe.engine.entailment import Entailment
from metaprobe.errors import InputError
from metaprobe.grading.graders import resolve
from metaprobe.probes.contract import check_estimator, try_estimator
from metaprobe.probes.select import layers_to_probe
from metaprobe.report import Result
from metaprobe.stats.risk import check_max_error
from metaprobe.studies import selection
from metaprobe.studies.runner import answer_options, command, load_model, load_other


@command(ProbeOptions)
def probe(options: ProbeOptions) -> Result:
    """Fit truth probes on statements, or error probes on questions or given replies, beside every baseline."""
    check_max_error(options.max_error)
    estimator = options.estimator
    if isinstance(estimator, str) and ":" in estimator:
        estimator = resolve(estimator)
    check_estimator(estimator)
    task = _sampled(read_task(options.data, **options.reading, seed=options.seed), options)
    test = None if options.test_data is None else _sampled(_read_test_data(options), options)
    _check_kinds(task, test, options)
    asking = answer_options(options) | {"behavior": options.behavior, "seed": options.seed}
    model = load_model(options, options.model)
    try_estimator(estimator, len(task), model.width)
    other = None if options.other_model is None else load_other(options, options.other_model)
    places = [options.at] if isinstance(options.at, str | int) else list(dict.fromkeys(options.at or ()))
    layers = layers_to_probe(model, options.layers, options.site, estimator)
    plan = Plan(model, task, test, places, layers, options.site, options.seed, other, estimator, options.skip_long)
    with model.stage("Probing"):
        if task.kind == "statements":
            return probe_truth(plan)
        entails = Entailment(options.nli, model.describe()["device"]) if options.nli else None
        return probe_errors(plan, options.samples, entails, options.max_error, asking)


def _sampled(task: Task, options: ProbeOptions) -> Task:
    return read_task(selection.usable(task), limit=options.limit, seed=options.seed)


def _read_test_data(options: ProbeOptions) -> Task:
    """Read like the main data. Nothing is split here, so the column that groups the main data may be absent."""
    columns = options.columns if options.test_columns is None else options.test_columns
    reading: dict[str, Any] = options.reading | {"columns": columns, "seed": options.seed}
    with suppress(InputError):
        return read_task(options.test_data, **reading)
    del reading["group"]
    return read_task(options.test_data, **reading)


def _check_kinds(task: Task, test: Task | None, options: ProbeOptions) -> None:
    statements = task.kind == "statements"
    if test is not None and (test.kind == "statements") != statements:
        raise InputError(
            f"{task.name} holds {task.kind} and {test.name} holds {test.kind}. A truth probe is tested on statements, "
            "and an error probe on questions or replies."
        )
    if statements and (options.samples or options.other_model is not None or options.max_error):
        raise InputError(
            f"--samples, --other-model and --max-error are about a model's errors, and {task.name} holds statements."
        )
