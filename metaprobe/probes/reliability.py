"""Temperature, Platt and isotonic calibration, compared on held-out items."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.special import expit

from metaprobe import stats
from metaprobe.probes.calibrate import METHODS, fit_calibrator
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.select import scores_at
from metaprobe.probes.views import NAMES, reliability_chart
from metaprobe.report import Section, Table
from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.splits import FOLDS

_METHODS = {"none": "none", "temperature": "temperature", "platt": "Platt", "isotonic": "isotonic"}


def calibrations(probe: CrossFittedProbe, logits: Mapping[str, np.ndarray]) -> dict[tuple[str, str], np.ndarray]:
    """Each item's probability, by score and method. `logits` are baselines that claim to be probabilities.

    For each fold, the next is its validation split: the probe is fitted on the other three, the calibrator on that.
    """
    folds, labels = probe.folds.folds, probe.folds.labels
    chances = {(name, method): np.empty(len(labels)) for name in ("probe", *logits) for method in _METHODS}
    constant = np.empty(len(labels))
    for k, candidate in enumerate(probe.swept.chosen):
        test, validation = folds == k, folds == (k + 1) % FOLDS
        for name, z in {"probe": scores_at(probe.examples, candidate, ~test & ~validation), **logits}.items():
            chances[name, "none"][test] = expit(z[test])
            for method in METHODS:
                chances[name, method][test] = fit_calibrator(z[validation], labels[validation], method)(z[test])
        constant[test] = labels[~test].mean()
    return chances | {("base_rate", "none"): constant}


def compare(probe: CrossFittedProbe, logits: Mapping[str, np.ndarray]) -> tuple[dict[str, Estimate], list[Section]]:
    """The ECE and Brier score of each of `calibrations`."""
    labels, groups = probe.folds.labels, probe.groups
    if any(len(set(labels[probe.folds.folds == k])) < 2 for k in range(FOLDS)):
        return {"ece.probe.platt": undefined("A validation split holds only one class.")}, []
    chances = calibrations(probe, logits)
    findings, rows = {}, []
    for (name, method), p in chances.items():
        ece = findings[f"ece.{name}.{method}"] = stats.expected_calibration_error(labels, p, groups)
        brier = findings[f"brier.{name}.{method}"] = stats.brier(labels, p, groups)
        rows.append([NAMES.get(name, name), _METHODS[method], str(ece), str(brier)])
    curves = {_METHODS[method]: p for (name, method), p in chances.items() if name == "probe"}
    chart = replace(reliability_chart(labels, curves, probe.examples.target), title="Reliability by method")
    caption = "Lower is better. A constant has a low ECE and says nothing, so read the Brier score beside it."
    table = Table("Calibration", caption, ["Score", "Calibration", "ECE", "Brier"], rows)
    text = "Each fold's probe is fitted on three folds, calibrated on a fourth, and tested on the fifth."
    return findings, [Section("Are its probabilities right?", text, [chart], [table])]
