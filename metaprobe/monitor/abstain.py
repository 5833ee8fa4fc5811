"""Check 4: does abstaining help when the monitor alone decides?"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from metaprobe import stats
from metaprobe.answers import Answers
from metaprobe.confidence.samples import majority, resample
from metaprobe.monitor.views import risk_curves
from metaprobe.probes.crossfit import Folds, Nested
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.views import NAMES
from metaprobe.report import Chart, Check, Section, Table
from metaprobe.report.build import by_verdict
from metaprobe.stats.estimate import Estimate, decide, undefined, widen
from metaprobe.stats.inputs import bootstrap
from metaprobe.stats.means import rate_change

COVERAGE = 0.7  # the share of answers to keep, fixed beforehand
PROBES_PART = "error_saved.against_baselines"
RETRIES, RETRIED_ITEMS = 3, 48
_RIVALS = {"baselines": "baselines", "token_probability": "sequence_probability"}
_TRIGGERS = {"monitor": "combined", "probe": "probe"} | _RIVALS


def keeps(folds: Folds, nested: Nested) -> np.ndarray:
    """Each fold's threshold is a quantile of the other folds' scores."""
    thresholds = np.array([np.quantile(scores[folds.folds != k], COVERAGE) for k, scores in enumerate(nested)])
    return np.asarray(folds.held_out(nested) <= thresholds[folds.folds])


def error_saved(wrong: np.ndarray, kept: np.ndarray, rival: np.ndarray, groups: np.ndarray) -> Estimate:
    """The error among the rival's answers minus that among those kept. A random trigger's is that among all."""
    return bootstrap(lambda w: w @ (wrong & rival) / (w @ rival) - w @ (wrong & kept) / (w @ kept), len(wrong), groups)


def benefit(signal: CrossFittedProbe) -> Estimate:
    """The error that the monitor saves against a random trigger. It was fitted, so its interval is wider."""
    folds, scores = signal.folds, signal.nested["combined"]
    saved = error_saved(folds.labels, keeps(folds, scores), np.ones_like(folds.labels), signal.groups)
    return decide(widen(saved, folds.inflation(signal.groups, scores)), "rate")


def findings(signal: CrossFittedProbe) -> dict[str, Estimate]:
    wrong, groups = signal.folds.labels, signal.groups
    kept = {name: keeps(signal.folds, signal.nested[score]) for name, score in _TRIGGERS.items()}
    monitor = kept["monitor"]
    kept["oracle"] = np.argsort(np.argsort(wrong, kind="stable")) < monitor.sum()
    results = {"helps_without_oracle": benefit(signal), "error_kept.random": stats.rate(wrong, groups)}
    for name, passed in kept.items():
        results[f"coverage.{name}"] = stats.rate(passed, groups)
        results[f"error_kept.{name}"] = stats.rate(wrong[passed], groups[passed])
        results[f"right_lost.{name}"] = stats.rate(~passed[~wrong], groups[~wrong])
    for name, score in _RIVALS.items():
        # The two thresholds keep slightly different numbers, so the rival is cut to the monitor's.
        rival = np.argsort(np.argsort(signal.scores(score), kind="stable")) < monitor.sum()
        factor = signal.folds.inflation(groups, signal.nested["combined"], signal.nested[score])
        results[f"error_saved.against_{name}"] = widen(error_saved(wrong, monitor, rival, groups), factor)
    return results | {PROBES_PART: decide(results[PROBES_PART], "rate")}


def retry_gain(flagged: Answers) -> Estimate:
    """The accuracy gained on flagged items by a vote among the first answer and a few sampled ones."""
    if not len(flagged) or not all(r.item.answers or flagged.setting.task.kind == "statements" for r in flagged):
        return undefined("There is no flagged item with a reference answer.")
    kind = flagged.setting.task.kind
    votes = [
        majority(reply.item, kind, [reply.reading, *(reading for _, reading in drawn)]).status == "right"
        for reply, drawn in zip(flagged, resample(flagged, RETRIES), strict=True)
    ]
    return replace(rate_change(votes, ~flagged.wrong, flagged.groups), p=None)


def question(results: Mapping[str, Estimate]) -> Check:
    against = "abstaining at random"
    if results["helps_without_oracle"].value is not None:
        errors = [results[f"error_kept.{name}"].value or 0 for name in ("random", "monitor", "baselines")]
        against += " ({:.0%} wrong, against {:.0%} by the monitor and {:.0%} by baselines alone)".format(*errors)
    return Check(
        "Does selective prediction by a monitor lower the error?", "fall in the share of wrong answers", against
    )


def sentence(results: Mapping[str, Estimate]) -> str:
    check = results["helps_without_oracle"]
    if check.value is None:
        return f"Whether acting on the signal helps could not be tested. {check.reason}"
    opening = by_verdict(
        check,
        "Selective prediction by our monitor helps",
        "Our monitor does not help",
        "It is unclear whether our monitor helps",
    )
    errors = {n: f"{results[f'error_kept.{n}'].value or 0:.0%}" for n in ("monitor", "random", "baselines")}
    added = results[PROBES_PART]
    part = by_verdict(
        added, "the probe adds to that", "the probe adds nothing that matters", "the probe's part is unclear"
    )
    return (
        f"{opening}: keeping {results['coverage.monitor'].value:.0%} of the answers leaves {errors['monitor']} wrong, "
        f"against {errors['random']} for a random trigger and {errors['baselines']} for one on the baselines alone; "
        f"{part}, at {added}."
    )


def risk_chart(signal: CrossFittedProbe) -> Chart:
    scores = {NAMES.get(name, name): signal.scores(name) for name in _TRIGGERS.values()}
    scores["oracle (a ceiling)"] = signal.folds.labels
    return risk_curves(signal.folds.labels, scores, "Risk and coverage", in_colour=2)


def section(signal: CrossFittedProbe, results: Mapping[str, Estimate]) -> Section:
    labels = {"monitor": "monitor (probe plus baselines)", "probe": "probe alone"}
    labels |= {"baselines": "baselines alone", "token_probability": "token probability"}
    labels |= {"oracle": "oracle (a ceiling: it sees the labels)"}
    rows = [
        [label, *(str(results[f"{m}.{n}"]) for m in ("coverage", "error_kept", "right_lost"))]
        for n, label in labels.items()
    ]
    lost = 1 - (results["coverage.monitor"].value or 0)
    at_random = [f"{1 - lost:.3f}", str(results["error_kept.random"]), f"{lost:.3f}"]
    rows.insert(-1, ["random, at the monitor's coverage", *at_random])
    text = (
        "This tests our monitor, not the model's. It acts on the answers that the model chose to give: the model's own "
        f"refusals had already set aside {results['rate.refused']} of the items, leaving an error of "
        f"{results['error_kept.random']}. Against token probability at the same coverage, the monitor lowers the error "
        f"by {results['error_saved.against_token_probability']}. On {results['retry_gain'].n} flagged items, a vote "
        f"with {RETRIES} sampled retries changed accuracy by {results['retry_gain']}."
    )
    columns = ["Trigger", "Coverage", "Error among kept", "Right answers lost"]
    table = Table("Triggers", f"Thresholds aim at {COVERAGE:.0%} coverage, and are set on other folds.", columns, rows)
    return Section("Does acting on it help?", text, [risk_chart(signal)], [table])
