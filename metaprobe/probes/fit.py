"""`mp.fit_probe`: choose, fit and assess a probe, beside its baselines."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import numpy as np
import pandas as pd
import xxhash

from metaprobe import provenance, stats
from metaprobe.answers import Answers, Place, prompt_places
from metaprobe.data.items import Item, Task
from metaprobe.engine.model import Model, Scores
from metaprobe.errors import InputError
from metaprobe.grading.reading import Status
from metaprobe.guesses import error_direction
from metaprobe.probes import checks, views
from metaprobe.probes.baselines import read_errors, read_truth
from metaprobe.probes.calibrate import calibrated
from metaprobe.probes.contract import Classifier, try_estimator
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.examples import Examples, check_probe_data, check_statements, of_errors, of_statements
from metaprobe.probes.probe import Probe
from metaprobe.probes.select import layers_to_probe
from metaprobe.report import Result
from metaprobe.report.builder import ResultBuilder
from metaprobe.report.calls import reproducible
from metaprobe.stats.estimate import Estimate, not_tested, undefined
from metaprobe.stats.splits import stable_seed

_MAIN = ("predicts_errors", "auroc.probe", "auroc.sequence_probability", "auroc.baselines", "auroc.combined")
_KEPT = 8
_FITTED: dict[int, Probe] = {}  # the latest fits, so that a notebook's cell runs again at once


@reproducible
def fit_probe(
    model: Model,
    data: Answers | Task,
    at: Place | Sequence[Place] | None = None,
    *,
    layers: int | Sequence[int] | None = None,
    site: str = "resid_post",
    seed: int = 0,
    estimator: Classifier = None,
) -> Probe:
    """Fit an error probe on the model's answers, or a truth probe on statements.

    Position, layer, method and penalty are chosen by cross-validation outside the test split, on which the probe is not
    fitted. `probe.result` holds cross-fitted figures beside the baselines.

    Args:
        model: From `mp.load`.
        data: All of its answers to a task, from `mp.answer`, or a task of statements.
        at: The token positions to choose from. By default a statement's last token, or several in prompt and reply.
        layers: The layers to choose from. By default all, or with an `estimator` six.
        site: What to read in each layer, such as "mlp_out".
        seed: Splits statements, and seeds an estimator for them. Answers bring their own seed.
        estimator: A scikit-learn classifier or pipeline, to fit in place of the built-in linear probes.
    """
    check_probe_data(model, data)
    try_estimator(estimator, len(data), model.width)
    layers = layers_to_probe(model, layers, site, estimator)
    places: Any = [at] if isinstance(at, str | int) else at
    remembers = model.caches and estimator is None  # nothing tells two estimators apart for certain
    with model.stage("Fitting a probe"):
        if isinstance(data, Task):
            places = places or ["last"]
            check_statements(data, seed)
            examples, scores = of_statements(model, data, places, site, seed)
            fit = partial(_fit_truth, data, replace(examples, estimator=estimator), scores, places, layers)
            inputs: list[Any] = [data.notes, scores, provenance.of_task(model, data, seed)]
        else:
            examples = error_examples(data, site, estimator)
            edit_places = places or prompt_places(data.setting.task)
            places = places or [*edit_places, "last", "response"]
            fit = partial(_fit_errors, data, examples, places, edit_places, layers)
            replies = [(r.generation, r.generation.logprobs, r.reading, r.group, r.fold) for r in data]
            inputs = [data.index, replies, data.warnings, data.notes, edit_places, provenance.of_answers(data)]
        return _once(fit, examples, places, layers, inputs) if remembers else fit()


def error_examples(answers: Answers, site: str, estimator: Classifier) -> Examples:
    """Wrong against right answers, or an InputError if they are too few."""
    examples = of_errors(answers, site, estimator)
    if examples.skip_reason:
        raise InputError(f"{examples.skip_reason} Pass all the answers: the test split is held out for you.")
    return examples


def _fit_truth(
    task: Task, examples: Examples, scores: Sequence[Scores], places: Sequence[Place], layers: Sequence[int]
) -> Probe:
    signal, findings = read_truth(examples, scores, places, layers)
    probe = signal.final(places)
    return replace(probe, result=truth_result(task, signal, findings, probe))


def _fit_errors(
    answers: Answers, examples: Examples, places: Sequence[Place], edit_places: Sequence[Place], layers: Sequence[int]
) -> Probe:
    signal, findings = read_errors(answers, places, layers, examples.site, None, examples.estimator)
    probe = with_refused_items(signal.final(edit_places), answers)
    return replace(probe, result=error_result(answers, signal, findings, probe))


def with_refused_items(probe: Probe, answers: Answers) -> Probe:
    """The probe with its direction fitted again on the model's best guesses, if it refused any of its own items."""
    direction = probe.direction
    if direction is None or answers.setting.task[0].response is not None or not answers.counts.get("refused"):
        return probe
    refitted = error_direction(answers, direction.at, direction.layer, direction.site)
    return replace(probe, direction=refitted or direction)


def _once(
    fit: Callable[[], Probe], examples: Examples, places: Sequence[Place], layers: Sequence[int], inputs: list[Any]
) -> Probe:
    """Keyed by what the fit reads, the activations included, so that changed weights are never answered from memory."""
    states = [xxhash.xxh3_128_hexdigest(examples.read(at, n).numpy().tobytes()) for at in places for n in layers]
    key = stable_seed(examples.site, places, layers, states, *inputs)
    _FITTED[key] = _FITTED.pop(key) if key in _FITTED else fit()
    if len(_FITTED) > _KEPT:
        del _FITTED[next(iter(_FITTED))]
    return deepcopy(_FITTED[key])  # its tables and tensors are the caller's to change


def error_result(
    answers: Answers, signal: CrossFittedProbe | None, findings: Mapping[str, Estimate], probe: Probe | None
) -> Result:
    """The report of an error probe, or of why none could be fitted."""
    setting, others = answers.setting, other_authors(answers)
    report = ResultBuilder({**findings, **reply_findings(answers)}, warnings=answers.warnings, notes=answers.notes)
    question = checks.signal(findings, "external" if others else "error")
    report.say("predicts_errors", question, views.signal_sentence(findings, external=bool(others)))
    report.opening = checks.answer(findings, "predicts_errors")
    report.provenance = provenance.of_answers(answers)
    report.provenance |= {"external_detector": bool(others), "given_replies": setting.task[0].response is not None}
    if signal and probe:
        views.add_probe(report, signal, probe)
    report.sections.append(views.replies_section(answers, report.findings))
    report.rows.append(scored_frame(answers, signal))
    if others:
        report.warnings.append(
            f"The replies were written by {others}, so this probe is an external detector. It says nothing of what "
            f"their writer knows about itself. If {setting.model.name} wrote them, name it in an 'author' column."
        )
    kind = "External error detector from" if others else "Error probe of"
    return report.result("probe", f"{kind} {setting.model.name} on {setting.task.name}")


def other_authors(answers: Answers) -> str:
    """Who besides the model wrote the replies, in words; empty if nobody did. An unnamed author may be anyone."""
    return authors_besides(answers.setting.model.name, [reply.item for reply in answers])


def authors_besides(model: str, items: Sequence[Item]) -> str:
    """As `other_authors`, for the model of this name."""
    model = model.casefold().rstrip("/")
    names = {item.author or "an unnamed model" for item in items if item.response is not None}
    others = sorted(name for name in names if name.casefold().rstrip("/") not in (model, model.rpartition("/")[2]))
    return ", ".join(others[:3]) + (" and others" if len(others) > 3 else "")


def unfitted(reason: str) -> dict[str, Estimate]:
    return dict.fromkeys(_MAIN, undefined(reason)) | {"predicts_errors": not_tested(reason)}


def reply_findings(answers: Answers) -> dict[str, Estimate]:
    flags = {status: [reply.reading.status == status for reply in answers] for status in get_args(Status)}
    flags["hedged"] = [reply.reading.hedge for reply in answers]
    return {f"rate.{name}": stats.rate(marked, answers.groups) for name, marked in flags.items()}


def scored_frame(answers: Answers, signal: CrossFittedProbe | None) -> pd.DataFrame:
    """Each reply with its held-out error scores, joined by id."""
    if signal is None:
        return answers.to_frame()
    scored = pd.DataFrame({"id": [reply.item.id for reply in answers.answered]} | _score_columns(signal, "combined"))
    return answers.to_frame().merge(scored, on="id", how="left", validate="one_to_one")


def truth_result(task: Task, signal: CrossFittedProbe, findings: Mapping[str, Estimate], probe: Probe) -> Result:
    """The report of a truth probe."""
    report = ResultBuilder(dict(findings))
    report.say("predicts_truth", checks.signal(findings, "truth"), views.signal_sentence(findings, "truth"))
    report.opening = checks.answer(findings, "predicts_truth")
    report.provenance = provenance.of_task(signal.examples.model, task, signal.examples.seed)
    report.note(*task.notes)
    if "p_true" not in signal.baselines:
        report.warnings.append(findings["auroc.p_true"].reason or "")
    views.add_probe(report, signal, probe)
    report.rows.append(statement_frame(task).assign(fold=signal.folds.folds, **_score_columns(signal, "probe")))
    return report.result("probe", f"Truth probe of {probe.model} on {task.name}")


def statement_frame(task: Task) -> pd.DataFrame:
    fields = ("id", "text", "label", "subject", "group", "topic", "negated")
    return pd.DataFrame([{name: getattr(item, name) for name in fields} | {"arm": "clean"} for item in task])


def _score_columns(signal: CrossFittedProbe, to_calibrate: str) -> dict[str, np.ndarray]:
    scores = {f"score.{name}": signal.scores(name) for name in signal.nested}
    return scores | {f"{signal.examples.target}_probability": calibrated(signal.folds, signal.nested[to_calibrate])}
