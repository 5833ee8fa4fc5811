"""`mp.fit_monitor`: from graded replies to a monitor, with a certificate if one is asked for."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from metaprobe import provenance, stats
from metaprobe.answers import Answers, Place, are_own, prompt_places
from metaprobe.confidence.outputs import output_scores
from metaprobe.direction import Direction
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.monitor import views
from metaprobe.monitor.abstain import COVERAGE
from metaprobe.monitor.monitor import Monitor
from metaprobe.monitor.policy import Policy
from metaprobe.monitor.scope import Scope, prompt_position
from metaprobe.probes.calibrate import fit_calibrator
from metaprobe.probes.contract import Classifier, try_estimator
from metaprobe.probes.crossfit import Folds
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.examples import Examples
from metaprobe.probes.fit import error_examples
from metaprobe.probes.probe import Detector
from metaprobe.probes.select import fit_detector, layers_to_probe, sweep_examples
from metaprobe.probes.views import add_artifact, add_estimator
from metaprobe.report.builder import ResultBuilder
from metaprobe.report.calls import reproducible
from metaprobe.stats import risk
from metaprobe.stats.estimate import Estimate, undefined, widen
from metaprobe.stats.splits import FOLDS, TEST, assign_folds, stable_seed

CALIBRATION = (1, 2)  # the folds that certify; the two that remain beside the test fold fit
_NOT_LIVE = ("answer", "generated", "all")  # known only once the reply is written


@reproducible
def fit_monitor(
    model: Model,
    answers: Answers,
    at: Place = "response",
    *,
    layers: int | Sequence[int] | None = None,
    site: str = "resid_post",
    max_error: float | None = None,
    estimator: Classifier = None,
) -> Monitor:
    """Fit a monitor, which scores replies as the model writes them. `monitor.result` holds its figures.

    Args:
        model: From `mp.load`.
        answers: All of its answers to a task, from `mp.answer`. The monitor never sees `answers.test`.
        at: The token position to read.
        layers: The layers to choose from. By default all, or with an `estimator` six.
        site: What to read in each layer, such as "mlp_out".
        max_error: Certify, at 95% confidence, that at most this share of the answers that pass is wrong. Where the
            items cannot show that, the monitor stays uncertified, and `result` says how many it would take.
        estimator: A scikit-learn classifier or pipeline, to fit in place of the built-in linear probes.
    """
    risk.check_max_error(max_error)
    if not are_own(answers, model):
        raise InputError("Give this model's answers, from mp.answer(model, task).")
    if at in _NOT_LIVE:
        raise InputError(f"A monitor cannot read at {at!r} while the reply is being written. Use 'response'.")
    try_estimator(estimator, len(answers), model.width)
    examples, task = error_examples(answers, site, estimator), answers.setting.task
    layers = layers_to_probe(model, layers, site, estimator)
    steerable = prompt_places(task)[:1] if task[0].response is None else []
    report = ResultBuilder(rows=[answers.to_frame()], warnings=answers.warnings, notes=answers.notes)
    report.provenance = provenance.of_answers(answers)
    add_estimator(report, estimator)
    with model.stage("Fitting a monitor"):
        probe = CrossFittedProbe.of(examples, list(dict.fromkeys([at, *steerable])), layers=layers)
        monitor = add_monitor(report, answers, probe, probe.direction_at(steerable), max_error, at)
    views.add_coverage(report, monitor, max_error)
    return replace(monitor, result=report.result("monitor", f"Monitor of {model.name} on {task.name}"))


def add_monitor(
    report: ResultBuilder,
    answers: Answers,
    probe: CrossFittedProbe,
    direction: Direction | None,
    max_error: float | None,
    at: Place | None = None,
) -> Monitor:
    """Make a monitor of a probe, and put it in the report. It reads `at`, or else a position that any question has."""
    examples, setting = probe.examples, answers.setting
    places = [p for p in probe.swept.places if p not in (*_NOT_LIVE, "subject")] if at is None else [at]
    if places:
        probe = probe.among(lambda c: c.at in places)
    else:
        probe = CrossFittedProbe.of(examples, "response", layers=sorted(probe.swept.layers))
    probe = replace(probe, outputs=output_scores(answers.answered))
    chances, rival = probe.chances(), probe.outputs["sequence_probability"]
    wrong, groups = examples.labels, examples.groups
    findings = {
        "monitor.auroc": widen(stats.auroc(wrong, chances, groups), probe.inflation, least=0),
        "monitor.brier": stats.brier(wrong, chances, groups),
    }
    for error in views.ERRORS:
        findings[f"coverage.monitor@{error:g}"] = risk.coverage_at(wrong, chances, error, groups)
        findings[f"coverage.token_probability@{error:g}"] = risk.coverage_at(wrong, rival, error, groups)

    detector, certificate = probe.detectors[TEST], None
    threshold = float(probe.thresholds(1 - COVERAGE)[TEST])
    if max_error is not None:
        certified, certificate, trial = _certified(probe, max_error)
        findings |= trial
        if certified and certificate:
            detector, threshold = certified, certificate.threshold
        else:
            report.warnings.append(f"The monitor is uncertified. {trial['certified.coverage'].reason}")
    findings |= _tested("monitor", examples, detector.chances(examples, probe.outputs) <= threshold)
    monitor = Monitor(
        setting.model,
        detector,
        Policy(threshold),
        replace(setting.preset, max_new_tokens=setting.max_new_tokens),
        setting.task.kind,
        certificate=certificate,
        direction=direction,
        task=setting.task.name,
        fitted_on=examples.fitted_on,
        fingerprint=setting.fingerprint,
        scope=_scope(answers, detector),
    )
    curves = {"monitor": chances, "token probability": rival}
    report.add(findings, [views.section(monitor, findings, wrong, curves)])
    add_artifact(report, "monitor", monitor, detector)
    if max_error is not None:
        views.add_coverage(report, monitor, max_error)
    return monitor


def _scope(answers: Answers, detector: Detector) -> Scope:
    """Of all the items outside the test fold, since a question that the model refused is in scope too."""
    seen, model = answers.where(answers.folds != TEST), answers.setting.model
    layer = model.n_layers // 2 if detector.site.startswith("resid") else detector.layer
    states = seen.activations(prompt_position(detector.at), layer, detector.site)
    lengths = [len(reply.generation.token_ids) for reply in seen]
    return Scope.of(model, layer, [reply.prompt for reply in seen], states, lengths, seen.folds)


def _tested(name: str, examples: Examples, kept: np.ndarray) -> dict[str, Estimate]:
    test, groups = examples.folds.folds == TEST, examples.groups
    return {
        f"{name}.coverage": stats.rate(kept[test], groups[test]),
        f"{name}.error_kept": stats.rate(examples.labels[test & kept], groups[test & kept]),
    }


def _certified(
    probe: CrossFittedProbe, max_error: float
) -> tuple[Detector | None, risk.Certificate | None, dict[str, Estimate]]:
    """A detector that saw only the fitting folds, and its certificate. Token probability gets the same trial."""
    examples, outputs = probe.examples, probe.outputs
    fitting = ~np.isin(examples.folds.folds, (TEST, *CALIBRATION))
    train = examples.where(fitting)
    train = replace(train, folds=Folds(train.labels, assign_folds(train.groups, train.seed)))
    if skip_reason := train.skip_reason:
        least = risk.fewest_kept(max_error) * FOLDS // len(CALIBRATION)
        reason = (
            f"Two fifths of the answers are left to fit on. {skip_reason} It takes {least:,} answers at the very least."
        )
        return None, None, {"certified.coverage": undefined(reason)}
    (swept,) = sweep_examples(train, probe.swept.places, sorted(probe.swept.layers))
    detector, seen = fit_detector(train, swept, {name: x[fitting] for name, x in outputs.items()}, None)
    rival = outputs["sequence_probability"]
    rival = fit_calibrator(rival[fitting], train.labels)(rival)
    calibration = _one_a_group(examples)
    findings, certificates = dict[str, Estimate](), {}
    trials = {"certified": (detector.chances(examples, outputs), seen)}
    trials["certified.token_probability"] = (rival, rival[fitting])
    for name, (chances, before) in trials.items():
        curve = risk.RiskCurve.of(before, train.labels)
        certificates[name] = passed = risk.certify(curve, chances[calibration], examples.labels[calibration], max_error)
        if passed:
            findings |= _tested(name, examples, chances <= passed.threshold)
        else:
            reason = _shortfall(curve, max_error, len(calibration), len(examples.items))
            findings[f"{name}.coverage"] = undefined(reason, len(calibration))
    return detector, certificates["certified"], findings


def _one_a_group(examples: Examples) -> np.ndarray:
    """The binomial test needs independent items, and those of one group are not."""
    rows = np.flatnonzero(np.isin(examples.folds.folds, CALIBRATION)).tolist()
    rows.sort(key=lambda i: stable_seed(examples.seed, examples.items[i].id))
    return np.array(list({examples.groups[i]: i for i in rows}.values()), dtype=int)


def _shortfall(curve: risk.RiskCurve, max_error: float, calibrating: int, answered: int) -> str:
    opening = f"{calibrating:,} calibration answers cannot certify an error of at most {100 * max_error:g}%."
    if (needed := curve.needed(max_error)) is None:
        return (
            f"{opening} No number of items is likely to: even the surest answers look about "
            f"{curve.errors.min():.0%} wrong. Allow more error, or fit a better detector on more items."
        )
    total = max(needed / max(calibrating, 1), 1.2) * answered
    rounded = round(total, 1 - int(np.log10(total)))
    return f"{opening} About {rounded:,.0f} answered items would, against {answered:,} now."
