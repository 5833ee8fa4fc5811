"""`metaprobe audit`: the five checks."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from metaprobe import provenance
from metaprobe.answers import Answers, Place, answer, answerable, prompt_places
from metaprobe.causal import use_views
from metaprobe.causal.checks import SWAP_FIGURE
from metaprobe.causal.decision import untested
from metaprobe.causal.design import Design, check_direction, check_origin, check_position, sample
from metaprobe.causal.intervene import origin, placed
from metaprobe.causal.use import CONTROL_PAIRS, UseTest, locate_and_test, run_use_test, with_steering
from metaprobe.commands import self_report
from metaprobe.commands.options import AuditOptions
from metaprobe.commands.screening import Screening, as_fitted, screen
from metaprobe.commands.self_report import SelfReport
from metaprobe.confidence.prompt import DIGIT
from metaprobe.data.items import Task
from metaprobe.direction import Direction, moved
from metaprobe.engine.choices import too_long
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.grading.behaviors import as_behavior
from metaprobe.guesses import not_demonstrated
from metaprobe.monitor import abstain
from metaprobe.monitor.fit import add_monitor
from metaprobe.probes import checks as probe_checks
from metaprobe.probes import views
from metaprobe.probes.baselines import read_direction, read_errors
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.examples import of_errors
from metaprobe.probes.fit import reply_findings, scored_frame, unfitted, with_refused_items
from metaprobe.probes.tracking import gain_over
from metaprobe.report import Check, Result
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import Estimate, not_tested
from metaprobe.stats.risk import check_max_error
from metaprobe.studies import selection
from metaprobe.studies.runner import answer_options, command, load_model

CHECKS = ("predicts_errors", "used_by_model", "beats_random", "helps_without_oracle", "self_report_agrees")


@command(AuditOptions)
def audit(options: AuditOptions) -> Result:
    """Run the five checks: does the model carry a signal of its own errors, and does it use it?

    With a `direction`, that one is audited in place of one that is fitted here. The layers to edit are chosen among
    those that are probed. The data is by default the bundled facts, or for stopping the bundled arithmetic.
    """
    behavior, at, seed = as_behavior(options.behavior), options.at, options.seed
    check_max_error(options.max_error)
    if options.direction is not None and options.max_error is not None:
        raise InputError("An audit of a given direction fits no monitor, so --max-error has nothing to certify.")
    if options.direction is None and options.layer is not None:
        raise InputError("--layer places a given --direction. To choose the layers to probe, use --layers.")
    design = Design(behavior, options.doses, options.n_controls, options.n_items, seed)
    check_position(at, behavior)
    given = None if options.direction is None else placed(options.direction, at, options.layer)
    task = selection.to_test(design.default_data if options.data is None else options.data, given, options)
    asking = as_fitted(options.direction, task, behavior) | answer_options(options)
    model = load_model(options, selection.model_for(options.model, given))
    if given and options.model is None:
        check_origin(given, model)
    given = given and check_direction(model, given, behavior)
    if given and options.layer is not None:
        given = moved(given, layer=model.layers(options.layer, given.site)[0])
    layers = model.layers(options.layers)
    edit_places = [given.at] if given else prompt_places(task) if at is None else [at]
    places = edit_places if given else list(dict.fromkeys([*edit_places, "last", "response"]))
    task = answerable(model, task, places, asking | {"behavior": behavior}, options.skip_long)

    with model.stage("Auditing"):
        trial = screen(model, task, behavior, seed, asking)
        if trial.hopeless_reason:
            return _stopped(trial, trial.hopeless_reason, task, design)
        _announce(model, task, design, len(places))
        answers = answer(model, task, behavior=behavior, seed=seed, record=places, **asking | trial.options)
        answers = not_demonstrated(answers)
        use = run_use_test(answers, given, design) if given else locate_and_test(answers, design, layers, at)
        use = with_steering(use, answers)
        builder = ResultBuilder(findings=reply_findings(answers))
        signal = _read(builder, answers, given, places, edit_places, layers, options.max_error)
        rated = _act(builder, signal, answers.answered, use) if signal else None
    builder.add(use.findings)
    result = builder.to(_result(builder.findings, use, answers, signal, rated), after=-1)
    warnings = [*answers.warnings, *trial.warnings, *(origin(given, model) if given else []), *result.warnings]
    notes = [*answers.notes, *result.notes]
    return replace(result, provenance=result.provenance | trial.describe(), warnings=warnings, notes=notes)


def _stopped(trial: Screening, reason: str, task: Task, design: Design) -> Result:
    """The report of an audit that went no further than its trial."""
    answers, use = trial.trial, UseTest(design, untested(reason))
    model, rates = answers.setting.model, reply_findings(answers)
    about = provenance.of_answers(answers) | provenance.of_data(task, design.seed) | use.describe() | trial.describe()
    findings = _unread(reason) | use.findings | rates
    return Result(
        command="audit",
        title=f"Audit of {model.name} on {task.name}",
        provenance=about,
        findings=findings,
        summary=[f"The audit stopped early. {reason}"],
        sections=[views.replies_section(answers, rates)],
        items=answers.to_frame(),
        warnings=answers.warnings,
        notes=answers.notes,
        headline=CHECKS,
        checks=_questions(findings, use),
    )


def _questions(findings: dict[str, Estimate], use: UseTest) -> dict[str, Check]:
    """The use of the signal comes first in the opening sentence."""
    asked = {name: check for name, check in use_views.questions(use).items() if name in CHECKS}
    asked |= {"predicts_errors": probe_checks.signal(findings), "helps_without_oracle": abstain.question(findings)}
    return asked | {"self_report_agrees": self_report.QUESTION}


def _unread(reason: str) -> dict[str, Estimate]:
    return dict.fromkeys(CHECKS, not_tested(reason)) | unfitted(reason)


def _announce(model: Model, task: Task, design: Design, places: int) -> None:
    """A rough count of the tokens that the audit will put through the model."""
    reply = 32 if task.kind == "numeric" else 3
    item = np.mean([len(item.context or "") + len(item.text) + sum(map(len, item.choices)) for item in task]) / 4 + 5
    held_out = min(design.n_items or len(task), len(task) / 5)
    edited = 4 * held_out + (2 * design.n_controls + 30) * min(design.n_items or CONTROL_PAIRS, held_out)
    rated = min(len(task), self_report.ASKED_ITEMS)
    tokens = 2 * len(task) * (item + reply) + 0.7 * edited * (8 + reply) + rated * (item + reply + 8)
    model.announce(
        f"Auditing {len(task):,} items, if nothing is cached",
        tokens,
        4 * len(task) * places * model.n_layers * model.width,
    )


def _read(
    builder: ResultBuilder,
    answers: Answers,
    given: Direction | None,
    places: Sequence[Place],
    edit_places: Sequence[Place],
    layers: Sequence[int],
    max_error: float | None,
) -> CrossFittedProbe | None:
    """Check 1, by the given direction or by a probe, of which a monitor is also made."""
    if reason := of_errors(answers).skip_reason:
        counts = ", ".join(f"{n} {status}" for status, n in answers.counts.items())
        builder.add(_unread(f"{reason} The replies: {counts}."))
        return None
    if given:
        signal = read_direction(answers, given)
        builder.add(signal.findings() | _readable(signal))
        return signal
    signal, findings = read_errors(answers, places, layers)
    builder.add(findings | _readable(signal))
    builder.artifacts["probe"] = probe = with_refused_items(signal.final(edit_places), answers)
    add_monitor(builder, answers, signal, probe.direction, max_error)
    return signal


def _readable(signal: CrossFittedProbe) -> dict[str, Estimate]:
    """What the probe adds to the baselines that need no model, as the scorecard asks of every mechanism."""
    assert signal.surface, "the probe has its baselines"
    probe = signal.nested["probe"]
    gain = gain_over(signal.folds, signal.groups, probe, signal.surface.against(probe))
    return {"readable": gain.check} | gain.findings("readable")


def _act(builder: ResultBuilder, signal: CrossFittedProbe, answered: Answers, use: UseTest) -> SelfReport | None:
    """Checks 4 and 5."""
    flagged = answered.where(~abstain.keeps(signal.folds, signal.nested["combined"]))
    retried = sample(flagged, abstain.RETRIED_ITEMS, answered.setting.seed)
    builder.add(abstain.findings(signal) | {"retry_gain": abstain.retry_gain(retried)})
    if reason := too_long(answered.setting.model, DIGIT.about(answered)):
        reason = f"The model cannot be asked to rate its answers. {reason}"
        builder.findings["self_report_agrees"] = not_tested(reason)
        return None
    rated = self_report.measure(answered, signal, use.steering)
    builder.add(rated.findings)
    return rated


def _result(
    findings: dict[str, Estimate],
    use: UseTest,
    answers: Answers,
    signal: CrossFittedProbe | None,
    rated: SelfReport | None,
) -> Result:
    frame = scored_frame(answers, signal)
    sections = use_views.sections(use)
    if signal:
        sections = [views.signal_section(signal, findings), *sections, abstain.section(signal, findings)]
    if rated:
        sections.append(self_report.section(rated))
        frame["stated_confidence"] = frame["id"].map(pd.Series(rated.stated, [r.item.id for r in rated.asked]))
    used, *controlled = use_views.sentences(use, answers).values()
    summary = [views.signal_sentence(findings), used, " ".join(controlled), abstain.sentence(findings)]
    return Result(
        command="audit",
        title=f"Audit of {answers.setting.model.name} on {answers.setting.task.name}",
        provenance=provenance.of_answers(answers) | use.describe(),
        findings={name: findings[name] for name in CHECKS} | findings,
        summary=[*summary, self_report.sentence(findings)],
        sections=[*sections, views.replies_section(answers, findings)],
        items=pd.concat([use_views.with_best_guesses(frame, answers), *use_views.item_rows(use)], ignore_index=True),
        warnings=use.warnings,
        headline=CHECKS,
        checks=_questions(findings, use),
        lead_figure=SWAP_FIGURE if use.interchange else probe_checks.BASELINES_FIGURE,
        artifacts={"direction": use.direction} if use.direction else {},
    )
