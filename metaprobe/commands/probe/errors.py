"""`metaprobe probe` on questions, or on replies that the user already has."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import logit

from metaprobe.answers import Answers, Place, answer, answerable
from metaprobe.commands.probe.parts import Plan, add_robustness
from metaprobe.confidence.baselines import further_baselines
from metaprobe.confidence.outputs import output_scores
from metaprobe.engine.entailment import Entailment
from metaprobe.monitor.abstain import risk_chart
from metaprobe.monitor.fit import add_monitor
from metaprobe.probes import checks, privilege
from metaprobe.probes.baselines import read_errors
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.examples import of_errors
from metaprobe.probes.fit import error_result, other_authors, unfitted
from metaprobe.probes.probe import Probe
from metaprobe.probes.sampled import sampled_probes
from metaprobe.probes.select import REPLY_PLACES
from metaprobe.probes.transfer import add_transfer, of_method
from metaprobe.report import Result
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import undefined
from metaprobe.stats.means import positive_mean


def probe_errors(
    plan: Plan, samples: int, nli: Entailment | None, max_error: float | None, asking: Mapping[str, Any]
) -> Result:
    tasks = [plan.task, *([plan.test] if plan.test else [])]
    first = "subject" if all(item.subject for task in tasks for item in task) else "question_end"
    places = list(plan.places or [first, "last", *REPLY_PLACES])
    recording: Any = {"record": places, "site": plan.site}
    plan = _answerable(plan, places, asking)
    answers = answer(plan.model, plan.task, **recording, **asking)
    more = ResultBuilder()
    if reason := of_errors(answers).skip_reason:
        more.findings = {"auroc.transfer": undefined(reason)} if plan.test else {}
        return more.to(error_result(answers, None, unfitted(reason), None))

    answered = answers.answered
    extra = further_baselines(answered, samples, nli)
    signal, findings = read_errors(answers, places, plan.layers, plan.site, extra.scores, plan.estimator)
    findings |= {f"cost.{name}": positive_mean(tokens, signal.groups) for name, tokens in extra.tokens.items()}
    probe = signal.final([at for at in places if at != "last"] or places)
    columns: dict[str, np.ndarray] = {}
    more.warnings += extra.warnings
    more.provenance = {"samples": samples, "nli": nli and nli.name, "other_model": plan.other and plan.other.name}
    controls = {"auroc.shuffled_label": privilege.shuffled_probe(signal)}
    if plan.other:
        theirs = privilege.other_sweep(plan.other, answered, signal)
        controls |= privilege.against_other(signal, theirs, privilege.disagreements(plan.other, answered, asking))
        more.say(privilege.CHECK, privilege.QUESTION, privilege.sentence(controls, plan.other.name))
    external = bool(other_authors(answered))
    more.add(controls, [privilege.section(findings | controls, more.provenance["other_model"], external)])
    if samples:
        sampled, columns, section = sampled_probes(signal, extra, samples)
        more.add(sampled, [section])
    if plan.test:
        _transfer(more, answer(plan.model, plan.test, **recording, **asking), signal)
    add_robustness(more, signal, _claimed_logits(answered, extra.scores))
    more.section("What would abstaining buy?", "", risk_chart(signal))
    add_monitor(more, answers, signal, probe.direction, max_error)
    result = error_result(answers, signal, findings, probe)
    return more.to(replace(result, items=_with_scores(result.items, answers, probe, columns)))


def _answerable(plan: Plan, places: Sequence[Place], asking: Mapping[str, Any]) -> Plan:
    """The test data and the other model run late, and must not fail late."""
    task = answerable(plan.model, plan.task, places, asking, plan.skip_long)
    if plan.other:
        task = answerable(plan.other, task, places, asking, plan.skip_long)
    return replace(
        plan, task=task, test=plan.test and answerable(plan.model, plan.test, places, asking, plan.skip_long)
    )


def _transfer(more: ResultBuilder, test: Answers, signal: CrossFittedProbe) -> None:
    name = test.setting.task.name
    more.warnings += [f"{name}: {warning}" for warning in test.warnings]
    more.notes += [f"{name}: {note}" for note in test.notes]
    more.provenance["test_replies"] = test.counts
    if len(set(test.answered.wrong)) < 2:
        reason = f"It needs right and wrong answers, and has {', '.join(f'{n} {s}' for s, n in test.counts.items())}."
        more.findings["auroc.transfer"] = undefined(reason)
        more.say("auroc.transfer", checks.transfer(name), f"Transfer to {name} could not be tested. {reason}")
        return
    methods = {method: of_method(signal, method) for method in ("logistic", "mass_mean")}
    target, baselines = of_errors(test, signal.examples.site), output_scores(test.answered)
    add_transfer(more, signal, target, methods=methods, baselines=baselines, name=name, frame=test.to_frame())


def _claimed_logits(answered: Answers, scores: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The log-odds of error, for the baselines that are probabilities as they stand."""
    chance = np.exp([sum(reply.generation.logprobs[reply.reading.start :]) for reply in answered])
    claimed = {"sequence_probability": -logit(np.clip(chance, 1e-30, 1 - 1e-6))}
    return claimed | {name: scores[name] for name in ("p_true",) if name in scores}


def _with_scores(
    frame: pd.DataFrame, answers: Answers, probe: Probe, columns: Mapping[str, np.ndarray]
) -> pd.DataFrame:
    """Replies with no label cannot be cross-fitted, and get the saved probe's chance of error."""
    for name, scores in columns.items():
        frame[f"score.{name}"] = frame["id"].map(dict(zip((r.item.id for r in answers.answered), scores, strict=True)))
    unlabelled = answers.where(reply.reading.status in ("unlabelled", "doubtful") for reply in answers)
    if len(unlabelled):
        chances = probe.predict(unlabelled.activations(probe.at, probe.layer, probe.site))
        by_id = dict(zip((reply.item.id for reply in unlabelled), chances, strict=True))
        frame["error_probability"] = frame["error_probability"].fillna(frame["id"].map(by_id))
    return frame
