"""A probe on other data than it was fitted on."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from metaprobe import stats
from metaprobe.data.grouping import folds_of_kin
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.examples import Examples
from metaprobe.probes.family import METHODS
from metaprobe.probes.views import NAMES
from metaprobe.report import Chart, Figure, Section, Series
from metaprobe.report.build import forest
from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.splits import TEST

_CLASSES = {"truth": ("true", "false"), "error": ("wrong", "right")}


@dataclass(frozen=True, eq=False)
class Transfer:
    name: str
    target: Examples
    scores: np.ndarray
    shared: int  # items whose wording, subject or group is in the training data too
    findings: dict[str, Estimate]


def transfer(
    probe: CrossFittedProbe,
    target: Examples,
    name: str,
    methods: Mapping[str, CrossFittedProbe | str],
    baselines: Mapping[str, np.ndarray],
) -> Transfer:
    """Score `target` by the probe, by each of `methods` that is not a reason for its absence, and by the baselines.

    An item with kin in the training data is scored by the fold that left its kin out, and any other by the test fold's.
    """
    kin = folds_of_kin(target.items, probe.examples.items, probe.folds.folds.tolist())
    folds = np.array([TEST if fold is None else fold for fold in kin])
    scores, auroc, accuracy = probe.assess(target, folds)
    findings = {"auroc.transfer": auroc, "accuracy.transfer": accuracy}
    for method, fitted in methods.items():
        if isinstance(fitted, str):
            findings[f"auroc.transfer.{method}"] = undefined(fitted)
        else:
            _, auroc, accuracy = fitted.assess(target, folds)
            findings |= {f"auroc.transfer.{method}": auroc, f"accuracy.transfer.{method}": accuracy}
    labels, groups = target.labels, target.groups
    findings |= {f"auroc.transfer.{n}": stats.auroc(labels, rival, groups) for n, rival in baselines.items()}
    leads = {
        f"transfer_minus.{n}": stats.compare_auroc(labels, scores, rival, groups) for n, rival in baselines.items()
    }
    return Transfer(name, target, scores, sum(fold is not None for fold in kin), findings | stats.holm(leads))


def sentence(moved: Transfer) -> str:
    auroc = moved.findings["auroc.transfer"]
    high, low = _CLASSES[moved.target.target]
    if auroc.value is None or auroc.low is None or auroc.high is None:
        return f"Transfer to {moved.name} could not be tested. {auroc.reason}"
    if auroc.high < 0.5:
        return (
            f"The probe reverses on {moved.name}: its AUROC is {auroc.value:.2f}, so there it takes {low} for {high} "
            f"and {high} for {low}. What it reads is not {moved.target.target} itself."
        )
    verb = "transfers" if auroc.low > 0.5 else "is not shown to transfer"
    return f"The probe {verb} to {moved.name}, with AUROC {auroc.value:.2f}."


def section(moved: Transfer, home: Mapping[str, Estimate]) -> Section:
    findings, labels = moved.findings, moved.target.labels
    rows = {"probe, on its own data": home["auroc.probe"], "probe": findings["auroc.transfer"]}
    rows |= {
        label: findings[key] for n, label in (METHODS | NAMES).items() if (key := f"auroc.transfer.{n}") in findings
    }
    text = f"{sentence(moved)} Nothing was fitted or chosen on it."
    if moved.shared:
        text += (
            f" {moved.shared:,} of its {len(labels):,} items share their wording, subject or group with training "
            "items; each is scored by the fold's probe that left those out."
        )
    text += "".join(f" {reason}" for reason in dict.fromkeys(e.reason for e in rows.values() if e.value is None))
    edges = np.histogram_bin_edges(moved.scores, 24)
    shapes = [
        Series(name, (edges[1:] + edges[:-1]) / 2, np.histogram(moved.scores[among], edges)[0])  # type: ignore[arg-type]
        for name, among in zip(_CLASSES[moved.target.target], (labels, ~labels), strict=True)
    ]
    axis = f"Probe score, standardised (higher means {_CLASSES[moved.target.target][0]})"
    controls = [label for label in rows if label in NAMES.values()]
    figures: list[Figure] = [
        forest(
            "Transfer", f"AUROC on {moved.name}, with 95% intervals.", "AUROC", rows, controls=controls, reference=0.5
        ),
        Chart("Scores after transfer", f"The items of {moved.name}, by label.", axis, "Items", shapes),
    ]
    return Section("Does it transfer?", text, figures)
