"""`mp.fit_probe`: choose, fit and assess a probe, beside its baselines."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, get_args

import pandas as pd

from metaprobe import provenance, stats
from metaprobe.answers import Answers, Place, prompt_places
from metaprobe.behavior.reading import Status
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.probes import truth, views
from metaprobe.probes.calibrate import calibrated
from metaprobe.probes.errors import read_errors
from metaprobe.probes.examples import of_errors, of_statements
from metaprobe.probes.probe import Probe
from metaprobe.probes.select import final_probe
from metaprobe.probes.signal import Signal
from metaprobe.report import Result
from metaprobe.stats.estimate import Estimate, inconclusive, undefined
from metaprobe.tasks.items import Task

HEADLINE = ("predicts_errors", "auroc.probe", "auroc.sequence_probability", "auroc.baselines", "auroc.combined")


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
        examples = of_statements(model, data, site, seed)
        if examples.obstacle:
            raise InputError(examples.obstacle)
        with model.stage("Fitting a probe"):
            signal = truth.read_truth(examples, places or ["last"], layers)
            probe = final_probe(examples, signal.sweep, places or ["last"])
        return replace(probe, result=truth.result(data, signal, probe))
    if not isinstance(data, Answers) or data.setting.model.module is not model.module:
        raise InputError("Give this model's answers, from mp.answer(model, task), or a task of statements.")
    if obstacle := of_errors(data).obstacle:
        raise InputError(f"{obstacle} Pass all the answers: the test split is held out for you.")
    edit_places = places or prompt_places(data.setting.task)
    with model.stage("Fitting a probe"):
        examples, errors, found = read_errors(data, places or [*edit_places, "last", "response"], layers, site)
        probe = final_probe(examples, errors.sweep, edit_places)
    return replace(probe, result=error_result(data, errors, found, probe))


def error_result(
    answers: Answers,
    signal: Signal | None,
    findings: dict[str, Estimate],
    probe: Probe | None,
    costs: dict[str, str] | None = None,
) -> Result:
    found = findings | reply_findings(answers)
    return Result(
        "probe",
        f"Error probe of {answers.setting.model.name} on {answers.setting.task.name}",
        provenance.of_answers(answers),
        found,
        [views.error_sentence(found)],
        [*([views.error_section(signal, found, costs)] if signal else []), views.replies_section(answers, found)],
        scored_frame(answers, signal),
        answers.warnings,
        HEADLINE,
        {"probe": probe} if probe else {},
    )


def unfitted(reason: str) -> dict[str, Estimate]:
    return dict.fromkeys(HEADLINE, undefined(reason)) | {"predicts_errors": inconclusive(undefined(reason), reason)}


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
