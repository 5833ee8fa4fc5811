"""A probe on other data than it was fitted on."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from metaprobe import stats
from metaprobe.data.grouping import folds_of_kin
from metaprobe.probes.examples import Examples
from metaprobe.probes.family import METHODS, Fitted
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
    source: Examples,
    target: Examples,
    name: str,
    fitted: Mapping[str, Fitted | str],
    baselines: Mapping[str, np.ndarray],
) -> Transfer:
    """`fitted` holds "probe" and each method, or the reason that it is missing.

    An item with kin in the training data is scored by the fold that left its kin out, and any other by the test fold's.
    """
    kin = folds_of_kin(target.items, source.items, source.folds.folds.tolist())
    folds = np.array([TEST if fold is None else fold for fold in kin])
    found, scores = {}, {}
    for method, own in fitted.items():
        key = "transfer" if method == "probe" else f"transfer.{method}"
        if isinstance(own, str):
            found[f"auroc.{key}"] = undefined(own)
        else:
            scores[method], found[f"auroc.{key}"], found[f"accuracy.{key}"] = own.assess(target, folds)
    labels, groups, probe = target.labels, target.groups, scores["probe"]
    found |= {f"auroc.transfer.{n}": stats.auroc(labels, own, groups) for n, own in baselines.items()}
    found |= stats.holm(
        {f"transfer_minus.{n}": stats.compare_auroc(labels, probe, b, groups) for n, b in baselines.items()}
    )
    return Transfer(name, target, probe, sum(fold is not None for fold in kin), found)


def sentence(moved: Transfer) -> str:
    found, (high, low) = moved.findings["auroc.transfer"], _CLASSES[moved.target.target]
    if found.value is None or found.low is None or found.high is None:
        return f"Transfer to {moved.name} could not be tested. {found.reason}"
    if found.high < 0.5:
        return (
            f"The probe reverses on {moved.name}: its AUROC is {found.value:.2f}, so there it takes {low} for {high} "
            f"and {high} for {low}. What it reads is not {moved.target.target} itself."
        )
    verb = "transfers" if found.low > 0.5 else "is not shown to transfer"
    return f"The probe {verb} to {moved.name}, with AUROC {found.value:.2f}."


def section(moved: Transfer, home: Mapping[str, Estimate]) -> Section:
    found, labels = moved.findings, moved.target.labels
    rows = {"probe, on its own data": home["auroc.probe"], "probe": found["auroc.transfer"]}
    rows |= {label: found[key] for n, label in (METHODS | NAMES).items() if (key := f"auroc.transfer.{n}") in found}
    text = f"{sentence(moved)} Nothing was fitted or chosen on it."
    if moved.shared:
        text += (
            f" {moved.shared:,} of its {len(labels):,} items share their wording, subject or group with training "
            "items; each is scored by the fold's probe that left those out."
        )
    text += "".join(f" {reason}" for reason in dict.fromkeys(e.reason for e in rows.values() if e.value is None))
    edges = np.histogram_bin_edges(moved.scores, 24)
    shapes = [
        Series(name, (edges[1:] + edges[:-1]) / 2, np.histogram(moved.scores[own], edges)[0])  # type: ignore[arg-type]
        for name, own in zip(_CLASSES[moved.target.target], (labels, ~labels), strict=True)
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
