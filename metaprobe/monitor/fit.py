"""`mp.fit_monitor`: from graded replies to a monitor, with a certificate if one is asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from metaprobe import provenance, stats
from metaprobe.answers import Answers, Place, prompt_places
from metaprobe.confidence.outputs import output_scores
from metaprobe.data.grouping import fingerprints
from metaprobe.direction import Direction
from metaprobe.engine.model import Model
from metaprobe.errors import InputError
from metaprobe.monitor import views
from metaprobe.monitor.abstain import COVERAGE
from metaprobe.monitor.monitor import Monitor
from metaprobe.monitor.policy import Policy
from metaprobe.probes.calibrate import fit_calibrator
from metaprobe.probes.crossfit import Folds, Sweep
from metaprobe.probes.detector import CrossFit, Detector, fit_detector
from metaprobe.probes.examples import Examples, of_errors
from metaprobe.probes.select import choose_direction, sweep_examples
from metaprobe.report import Result, Section
from metaprobe.report.builder import ResultBuilder
from metaprobe.report.calls import reproducible
from metaprobe.stats import risk
from metaprobe.stats.estimate import Estimate, undefined, widen
from metaprobe.stats.splits import FOLDS, TEST, assign_folds, stable_seed

CALIBRATION = (1, 2)  # the folds that certify; the two that remain beside the test fold fit
_NOT_LIVE = ("answer", "generated", "all")  # known only once the reply is written


@dataclass(frozen=True, eq=False)
class Fit:
    monitor: Monitor
    findings: dict[str, Estimate]
    sentences: dict[str, str]
    section: Section
    warnings: list[str]

    def add_to(self, builder: ResultBuilder, headline: bool) -> None:
        """Put the monitor and its figures in another result, and with `headline` among its checks."""
        builder.add(self.findings, [self.section])
        builder.warnings += self.warnings
        builder.artifacts["monitor"] = self.monitor
        builder.sentences |= self.sentences if headline else {}


@reproducible
def fit_monitor(
    model: Model,
    answers: Answers,
    at: Place = "response",
    *,
    layers: int | Sequence[int] | None = None,
    site: str = "resid_post",
    max_error: float | None = None,
) -> Monitor:
    """A monitor from all of a task's answers. It never sees `answers.test`; `monitor.result` holds its figures.

    With `max_error`, its threshold is certified to leave at most that share wrong among the answers that pass, at 95%
    confidence. Where the items cannot show that, it stays uncertified and `result` says how many it would take.
    """
    risk.check_max_error(max_error)
    if not isinstance(answers, Answers) or answers.setting.model.module is not model.module:
        raise InputError("Give this model's answers, from mp.answer(model, task).")
    if at in _NOT_LIVE:
        raise InputError(f"A monitor cannot read at {at!r} while the reply is being written. Use 'response'.")
    examples = of_errors(answers, site)
    if skip_reason := examples.skip_reason:
        raise InputError(f"{skip_reason} Pass all the answers: the test split is held out for you.")
    steerable = prompt_places(answers.setting.task)[:1] * (answers.setting.task[0].response is None)
    with model.stage("Fitting a monitor"):
        (swept,) = sweep_examples(examples, list(dict.fromkeys([at, *steerable])), model.layers(layers, site))
        fit = from_sweep(answers, examples, swept, choose_direction(examples, swept, steerable), max_error, [at])
    title, about = f"Monitor of {model.name} on {answers.setting.task.name}", provenance.of_answers(answers)
    texts = (list(fit.sentences.values()), [fit.section], answers.to_frame(), [*answers.warnings, *fit.warnings])
    result = Result("monitor", title, about, fit.findings, *texts, list(fit.sentences), {"monitor": fit.monitor})
    return replace(fit.monitor, result=result)


def from_sweep(
    answers: Answers,
    examples: Examples,
    swept: Sweep,
    direction: Direction | None,
    max_error: float | None,
    places: Sequence[Place] | None = None,
) -> Fit:
    """Reuses a study's sweep, at the places that any new question has."""
    layers = sorted({c.layer for c in swept.candidates})
    places = places or [at for at in dict.fromkeys(c.at for c in swept.candidates) if at not in (*_NOT_LIVE, "subject")]
    if not places:
        (swept,) = sweep_examples(examples, places := ["response"], layers)
    setting, outputs = answers.setting, output_scores(answers.answered)
    cross = CrossFit.of(examples, swept, outputs, places)
    detector, threshold = cross.detectors[TEST], float(cross.thresholds(1 - COVERAGE)[TEST])
    nested, rival = cross.nested(examples, outputs), outputs["sequence_probability"]
    inflation = examples.folds.inflation(examples.groups, swept.nested(lambda c: c.at in places))
    found = _cross_fitted(examples, examples.folds.held_out(nested), rival, inflation)

    certificate, warnings = None, []
    if max_error is not None:
        certified, certificate, more = _certified(examples, outputs, places, layers, max_error)
        found |= more
        if certified and certificate:
            detector, threshold = certified, certificate.threshold
        else:
            warnings.append(f"The monitor is uncertified. {more['certified.coverage'].reason}")
    test = examples.folds.folds == TEST
    found |= _tested("monitor", examples, detector.chances(examples, outputs) <= threshold)
    monitor = Monitor(
        setting.model,
        detector,
        Policy(threshold),
        replace(setting.preset, max_new_tokens=setting.max_new_tokens),
        setting.task.kind,
        certificate=certificate,
        direction=direction,
        task=setting.task.name,
        fitted_on=fingerprints([*examples.set_aside, *(i for i, t in zip(examples.items, test, strict=True) if not t)]),
    )
    curves = {"monitor": examples.folds.held_out(nested), "token probability": rival}
    section = views.section(monitor, found, examples.labels, curves)
    return Fit(monitor, found, views.sentences(monitor, found, max_error), section, warnings)


def _cross_fitted(examples: Examples, chances: np.ndarray, rival: np.ndarray, inflation: float) -> dict[str, Estimate]:
    wrong, groups = examples.labels, examples.groups
    found = {
        "monitor.auroc": widen(stats.auroc(wrong, chances, groups), inflation, least=0),
        "monitor.brier": stats.brier(wrong, chances, groups),
    }
    for error in views.ERRORS:
        for name, scores in (("monitor", chances), ("token_probability", rival)):
            found[f"coverage.{name}@{error:g}"] = risk.coverage_at(wrong, scores, error, groups)
    return found


def _tested(name: str, examples: Examples, kept: np.ndarray) -> dict[str, Estimate]:
    test, groups = examples.folds.folds == TEST, examples.groups
    return {
        f"{name}.coverage": stats.rate(kept[test], groups[test]),
        f"{name}.error_kept": stats.rate(examples.labels[test & kept], groups[test & kept]),
    }


def _certified(
    examples: Examples, outputs: Mapping[str, np.ndarray], places: Sequence[Place], layers: list[int], max_error: float
) -> tuple[Detector | None, risk.Certificate | None, dict[str, Estimate]]:
    """A detector that saw only the fitting folds, and its certificate. Token probability gets the same trial."""
    fitting = ~np.isin(examples.folds.folds, (TEST, *CALIBRATION))
    own = examples.where(fitting)
    own = replace(own, folds=Folds(own.labels, assign_folds(own.groups, own.seed)))
    if skip_reason := own.skip_reason:
        least = risk.fewest_kept(max_error) * FOLDS // len(CALIBRATION)
        reason = (
            f"Two fifths of the answers are left to fit on. {skip_reason} It takes {least:,} answers at the very least."
        )
        return None, None, {"certified.coverage": undefined(reason)}
    (swept,) = sweep_examples(own, places, layers)
    detector, seen = fit_detector(own, swept, {name: x[fitting] for name, x in outputs.items()}, places, None)
    rival = outputs["sequence_probability"]
    rival = fit_calibrator(rival[fitting], own.labels)(rival)
    calibration, found, certificates = _one_a_group(examples), dict[str, Estimate](), {}
    trials = {"certified": (detector.chances(examples, outputs), seen)}
    for name, (chances, before) in (trials | {"certified.token_probability": (rival, rival[fitting])}).items():
        curve = risk.RiskCurve.of(before, own.labels)
        certificates[name] = passed = risk.certify(curve, chances[calibration], examples.labels[calibration], max_error)
        if passed:
            found |= _tested(name, examples, chances <= passed.threshold)
        else:
            reason = _shortfall(curve, max_error, len(calibration), len(examples.items))
            found[f"{name}.coverage"] = undefined(reason, len(calibration))
    return detector, certificates["certified"], found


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
    return (
        f"{opening} About {round(total, 1 - int(np.log10(total))):,.0f} answered items would, against {answered:,} now."
    )
