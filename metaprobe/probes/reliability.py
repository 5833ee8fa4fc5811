"""Temperature, Platt and isotonic calibration, compared on held-out items."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy.special import expit

from metaprobe import stats
from metaprobe.probes.calibrate import METHODS, fit_calibrator
from metaprobe.probes.crossfit import Sweep
from metaprobe.probes.examples import Examples
from metaprobe.probes.select import fit_at
from metaprobe.probes.views import NAMES, reliability_chart
from metaprobe.report import Section, Table
from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.splits import FOLDS

_METHODS = {"none": "none", "temperature": "temperature", "platt": "Platt", "isotonic": "isotonic"}


def calibrations(
    examples: Examples, swept: Sweep, logits: Mapping[str, np.ndarray]
) -> dict[tuple[str, str], np.ndarray]:
    """Each item's probability, by score and method. `logits` are baselines that claim to be probabilities.

    For each fold, the next is its validation split: the probe is fitted on the other three, the calibrator on that.
    """
    folds, labels = examples.folds.folds, examples.labels
    found = {(name, method): np.empty(len(labels)) for name in ("probe", *logits) for method in _METHODS}
    constant = np.empty(len(labels))
    for k, best in enumerate(swept.best()):
        c, test, validation = swept.candidates[best], folds == k, folds == (k + 1) % FOLDS
        probe = fit_at(examples, c, ~test & ~validation).decision_function(examples.read(c.at, c.layer).numpy())
        for name, own in {"probe": probe, **logits}.items():
            found[name, "none"][test] = expit(own[test])
            for method in METHODS:
                found[name, method][test] = fit_calibrator(own[validation], labels[validation], method)(own[test])
        constant[test] = labels[~test].mean()
    return found | {("base_rate", "none"): constant}


def compare(
    examples: Examples, swept: Sweep, logits: Mapping[str, np.ndarray]
) -> tuple[dict[str, Estimate], list[Section]]:
    labels, groups = examples.labels, examples.groups
    if any(len(set(labels[examples.folds.folds == k])) < 2 for k in range(FOLDS)):
        return {"ece.probe.platt": undefined("A validation split holds only one class.")}, []
    chances = calibrations(examples, swept, logits)
    found, rows = {}, []
    for (name, method), p in chances.items():
        ece = found[f"ece.{name}.{method}"] = stats.expected_calibration_error(labels, p, groups)
        brier = found[f"brier.{name}.{method}"] = stats.brier(labels, p, groups)
        rows.append([NAMES.get(name, name), _METHODS[method], str(ece), str(brier)])
    chart = reliability_chart(
        labels, {_METHODS[m]: p for (n, m), p in chances.items() if n == "probe"}, examples.target
    )
    caption = "Lower is better. A constant has a low ECE and says nothing, so read the Brier score beside it."
    table = Table("Calibration", caption, ["Score", "Calibration", "ECE", "Brier"], rows)
    text = "Each fold's probe is fitted on three folds, calibrated on a fourth, and tested on the fifth."
    return found, [
        Section("Are its probabilities right?", text, [replace(chart, title="Reliability by method")], [table])
    ]
