"""`metaprobe probe`: where is truth or error readable, does that beat cheaper signals, and does it transfer?"""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from metaprobe.commands.options import ProbeOptions
from metaprobe.commands.probe.errors import probe_errors
from metaprobe.commands.probe.long_replies import is_long, with_spans
from metaprobe.commands.probe.parts import Plan
from metaprobe.commands.probe.tokens import TokenPlan, probe_tokens, with_reply_probe
from metaprobe.commands.probe.truth import probe_truth
from metaprobe.data.items import Task
from metaprobe.data.readers.read import read_task
from metaprobe.engine.entailment import Entailment
from metaprobe.errors import InputError
from metaprobe.grading.graders import resolve
from metaprobe.probes.contract import check_estimator, try_estimator
from metaprobe.probes.select import layers_to_probe, some_layers
from metaprobe.report import Result
from metaprobe.stats.risk import check_max_error
from metaprobe.studies import selection
from metaprobe.studies.options import flag
from metaprobe.studies.runner import answer_options, command, load_model, load_other

_ABOUT_WHOLE_REPLIES = ("at", "behavior", "samples", "other_model", "estimator", "max_error", "grader", "grader_model")


@command(ProbeOptions)
def probe(options: ProbeOptions) -> Result:
    """Fit truth probes on statements, error probes on questions or replies, or token probes on labelled spans.

    Each is reported beside every baseline.
    """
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
        if not is_long(task):
            return _whole_replies(plan, options, asking)
        few = some_layers(model) if options.layers is None else layers
        planned = TokenPlan.of(replace(plan, layers=few), asking)
        if not task.gradable:
            return probe_tokens(planned)
        whole = _whole_replies(replace(plan, test=test if test and test.gradable else None), options, asking)
        return with_reply_probe(probe_tokens(planned), whole, certifying=options.max_error is not None)


def _whole_replies(plan: Plan, options: ProbeOptions, asking: Mapping[str, Any]) -> Result:
    entails = Entailment(options.nli, plan.model.describe()["device"]) if options.nli else None
    return probe_errors(plan, options.samples, entails, options.max_error, asking)


def _sampled(task: Task, options: ProbeOptions) -> Task:
    usable = with_spans(task) if is_long(task) and not task.gradable else selection.usable(task)
    return read_task(usable, limit=options.limit, seed=options.seed)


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
    if test is not None and not (is_long(task) and is_long(test)) and not (task.gradable and test.gradable):
        spans, whole = (task, test) if is_long(task) and not task.gradable else (test, task)
        raise InputError(
            f"{spans.name} has labelled spans alone, and {whole.name} has none. A token probe is tested on spans, and "
            "a probe of whole replies on labelled or graded ones."
        )
    given = [flag(name) for name in _ABOUT_WHOLE_REPLIES if getattr(options, name) not in (None, 0)]
    if given and is_long(task) and not task.gradable:
        raise InputError(f"{given[0]} is for probes of whole replies, and {task.name} is labelled span by span.")
