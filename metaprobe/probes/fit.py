"""`mp.fit_probe`: choose, fit and assess a probe, beside its baselines."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import pandas as pd
import xxhash

from metaprobe import provenance, stats
from metaprobe.answers import Answers, Place, prompt_places
from metaprobe.data.items import Task
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.grading.reading import Status
from metaprobe.guesses import error_direction
from metaprobe.probes import truth, views
from metaprobe.probes.calibrate import calibrated
from metaprobe.probes.errors import read_errors
from metaprobe.probes.examples import Examples, of_errors, of_statements, statements_skip_reason
from metaprobe.probes.probe import Probe
from metaprobe.probes.select import final_probe
from metaprobe.probes.signal import Signal
from metaprobe.report import Result
from metaprobe.report.calls import reproducible
from metaprobe.stats.estimate import Estimate, inconclusive, undefined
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
) -> Probe:
    """An error probe from the model's answers, or a truth probe from a task of statements.

    Position, layer, method and penalty are chosen by cross-validation outside the test split, on which the probe is not
    fitted. `probe.result` holds cross-fitted figures beside the baselines. `seed` splits statements; answers are split
    already.
    """
    layers = model.layers(layers, site)
    places: Any = [at] if isinstance(at, str | int) else at
    if isinstance(data, Task) and data.kind == "statements":
        places = places or ["last"]
        if skip_reason := statements_skip_reason(data, seed):
            raise InputError(skip_reason)
        with model.stage("Fitting a probe"):
            fit = partial(_fit_truth, model, data, places, layers, site, seed)
            if not model.caches:
                return fit()
            examples, scores = of_statements(model, data, places, site, seed)
            return _once(fit, examples, places, layers, data.notes, scores, provenance.of_task(model, data, seed))
    if not isinstance(data, Answers) or data.setting.model.module is not model.module:
        raise InputError("Give this model's answers, from mp.answer(model, task), or a task of statements.")
    if skip_reason := of_errors(data).skip_reason:
        raise InputError(f"{skip_reason} Pass all the answers: the test split is held out for you.")
    edit_places = places or prompt_places(data.setting.task)
    places = places or [*edit_places, "last", "response"]
    with model.stage("Fitting a probe"):
        fit = partial(_fit_errors, data, places, edit_places, layers, site)
        if not model.caches:
            return fit()
        said = [(r.generation, r.generation.logprobs, r.reading, r.group, r.fold) for r in data]
        about = (data.index, said, data.warnings, edit_places, provenance.of_answers(data))
        return _once(fit, of_errors(data, site), places, layers, *about)


def _fit_truth(model: Model, task: Task, places: Sequence[Place], layers: Sequence[int], site: str, seed: int) -> Probe:
    examples, signal, found = truth.read_truth(model, task, places, layers, site, seed)
    probe = final_probe(examples, signal.sweep, places)
    return replace(probe, result=truth.result(task, examples, signal, found, probe))


def _fit_errors(
    answers: Answers, places: Sequence[Place], edit_places: Sequence[Place], layers: Sequence[int], site: str
) -> Probe:
    examples, errors, found = read_errors(answers, places, layers, site)
    probe = with_refused_items(final_probe(examples, errors.sweep, edit_places), answers)
    return replace(probe, result=error_result(answers, errors, found, probe))


def with_refused_items(probe: Probe, answers: Answers) -> Probe:
    """The probe with its direction fitted again on the model's best guesses, if it refused any of its own items."""
    direction = probe.direction
    if direction is None or answers.setting.task[0].response is not None or not answers.counts.get("refused"):
        return probe
    refitted = error_direction(answers, direction.at, direction.layer, direction.site)
    return replace(probe, direction=refitted or direction)


def _once(
    fit: Callable[[], Probe], examples: Examples, places: Sequence[Place], layers: Sequence[int], *inputs: Any
) -> Probe:
    """Keyed by what the fit reads, the activations included, so that changed weights are never answered from memory."""
    states = [xxhash.xxh3_128_hexdigest(examples.read(at, n).numpy().tobytes()) for at in places for n in layers]
    key = stable_seed(examples.site, places, layers, states, *inputs)
    _FITTED[key] = _FITTED.pop(key) if key in _FITTED else fit()
    if len(_FITTED) > _KEPT:
        del _FITTED[next(iter(_FITTED))]
    return deepcopy(_FITTED[key])  # its tables and tensors are the caller's to change


def error_result(answers: Answers, signal: Signal | None, findings: dict[str, Estimate], probe: Probe | None) -> Result:
    found, setting, others = findings | reply_findings(answers), answers.setting, other_authors(answers)
    sentences = {"predicts_errors": views.signal_sentence(found, external=bool(others))}
    if probe:
        sentences["auroc.probe"] = views.probe_sentence(found, probe)
    warnings = answers.warnings
    about = {"external_detector": bool(others), "given_replies": setting.task[0].response is not None}
    if others:
        warnings.append(
            f"The replies were written by {others}, so this probe is an external detector. It says nothing of what "
            f"their writer knows about itself. If {setting.model.name} wrote them, name it in an 'author' column."
        )
    return Result(
        "probe",
        f"{'External error detector from' if others else 'Error probe of'} {setting.model.name} on {setting.task.name}",
        provenance.of_answers(answers) | about | (views.describe(probe) if probe else {}),
        found,
        list(sentences.values()),
        [*([views.signal_section(signal, found)] if signal else []), views.replies_section(answers, found)],
        scored_frame(answers, signal),
        warnings,
        list(sentences),
        {"probe": probe} if probe else {},
    )


def other_authors(answers: Answers) -> str:
    """Who besides the model wrote the replies, in words; empty if nobody did. An unnamed author may be anyone."""
    own = answers.setting.model.name.casefold().rstrip("/")
    names = {reply.item.author or "an unnamed model" for reply in answers if reply.item.response is not None}
    others = sorted(name for name in names if name.casefold().rstrip("/") not in (own, own.rpartition("/")[2]))
    return ", ".join(others[:3]) + " and others" * (len(others) > 3)


def unfitted(reason: str) -> dict[str, Estimate]:
    return dict.fromkeys(_MAIN, undefined(reason)) | {"predicts_errors": inconclusive(undefined(reason), reason)}


def reply_findings(answers: Answers) -> dict[str, Estimate]:
    flags = {status: [reply.reading.status == status for reply in answers] for status in get_args(Status)}
    flags["hedged"] = [reply.reading.hedge for reply in answers]
    return {f"rate.{name}": stats.rate(own, answers.groups) for name, own in flags.items()}


def scored_frame(answers: Answers, signal: Signal | None) -> pd.DataFrame:
    """Each reply with its held-out error scores, joined by id."""
    if signal is None:
        return answers.to_frame()
    scores = {f"score.{name}": signal.scores(name) for name in signal.nested}
    scores["error_probability"] = calibrated(signal.folds, signal.nested["combined"])
    scored = pd.DataFrame({"id": [reply.item.id for reply in answers.answered]} | scores)
    return answers.to_frame().merge(scored, on="id", how="left", validate="one_to_one")
