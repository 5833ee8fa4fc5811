"""A probe on other data than it was fitted on, beside the kinds of probe from the papers on truth."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd

from metaprobe import stats
from metaprobe.data.grouping import folds_of_kin
from metaprobe.probes import checks
from metaprobe.probes.crossfit import FEWEST_PER_CLASS
from metaprobe.probes.crossfitted import CrossFittedProbe
from metaprobe.probes.estimators import MassMeanProbe, MLPProbe, TTPDProbe
from metaprobe.probes.examples import Examples
from metaprobe.probes.views import NAMES
from metaprobe.report import Chart, Series
from metaprobe.report.build import forest
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.splits import TEST

METHODS = {
    "logistic": "logistic",
    "mass_mean": "mass-mean",
    "whitened": "mass-mean, whitened",
    "ttpd": "TTPD",
    "mlp": "MLP (non-linear)",
}
_NO_TTPD = (
    "TTPD learns from true and false statements that are affirmed, and from some that are negated. "
    "Give both kinds, as in --data statements,negations."
)
_CLASSES = {"truth": ("true", "false"), "error": ("wrong", "right")}


def of_method(probe: CrossFittedProbe, method: str) -> CrossFittedProbe | str:
    """One of `METHODS`, to `assess`, or why it cannot be fitted. Those not swept read where the logistic probe does."""
    if method == "ttpd" and not _has_both_polarities(probe.examples):
        return _NO_TTPD
    unswept = {"whitened": MassMeanProbe(True), "ttpd": TTPDProbe(), "mlp": MLPProbe(random_state=probe.examples.seed)}
    swept = probe.built_in.swept.among(lambda c: c.method == ("logistic" if method in unswept else method))
    return CrossFittedProbe(replace(probe.examples, estimator=unswept.get(method)), swept)


def _has_both_polarities(examples: Examples) -> bool:
    negated, folds = examples.negated, examples.folds.folds
    cells = np.bincount(2 * negated + examples.labels, minlength=4)
    return bool(cells.min() >= FEWEST_PER_CLASS) and all(len(set(negated[folds != k])) == 2 for k in set(folds))


def add_transfer(
    report: ResultBuilder,
    probe: CrossFittedProbe,
    target: Examples,
    *,
    methods: Mapping[str, CrossFittedProbe | str],
    baselines: Mapping[str, np.ndarray],
    name: str,
    frame: pd.DataFrame,
) -> None:
    """Test a probe on `target`, beside the baselines and `methods`, where a string says why one is missing.

    An item with kin in the training data is scored by the fold that left its kin out, and any other by the test fold's.
    `frame` has a row for each item of the data called `name`, scored or not.
    """
    kin = folds_of_kin(target.items, probe.examples.items, probe.folds.folds.tolist())
    folds = np.array([TEST if fold is None else fold for fold in kin])
    scores, auroc, accuracy = probe.assess(target, folds)
    findings = {"auroc.transfer": auroc, "accuracy.transfer": accuracy}
    for method, fitted in methods.items():
        if isinstance(fitted, str):
            findings[f"auroc.transfer.{method}"] = undefined(fitted)
        else:
            _, method_auroc, accuracy = fitted.assess(target, folds)
            findings |= {f"auroc.transfer.{method}": method_auroc, f"accuracy.transfer.{method}": accuracy}
    leads = {}
    for baseline, rival in baselines.items():
        findings[f"auroc.transfer.{baseline}"] = stats.auroc(target.labels, rival, target.groups)
        leads[f"transfer_minus.{baseline}"] = stats.compare_auroc(target.labels, scores, rival, target.groups)
    report.add(findings | stats.holm(leads))
    report.provenance["test_data"] = name
    report.say("auroc.transfer", checks.transfer(name), _sentence(auroc, name, target.target))
    by_id = dict(zip((item.id for item in target.items), scores, strict=True))
    report.rows.append(frame.assign(**{"arm": "transfer", "score.probe": frame["id"].map(by_id)}))

    rows = {"probe, on its own data": probe.auroc, "probe": auroc}
    rows |= {(METHODS | NAMES)[rival]: findings[f"auroc.transfer.{rival}"] for rival in (*methods, *baselines)}
    text = f"{report.sentences['auroc.transfer']} Nothing was fitted or chosen on it."
    if shared := sum(fold is not None for fold in kin):
        text += (
            f" {shared:,} of its {len(kin):,} items share their wording, subject or group with training items; each "
            "is scored by the fold's probe that left those out."
        )
    text += "".join(f" {reason}" for reason in dict.fromkeys(e.reason for e in rows.values() if e.value is None))
    caption, controls = f"AUROC on {name}, with 95% intervals.", [label for label in rows if label in NAMES.values()]
    chart = forest("Transfer", caption, "AUROC", rows, controls=controls, reference=0.5)
    report.section("Does it transfer?", text, chart, _histogram(scores, target, name))


def _sentence(auroc: Estimate, name: str, target: str) -> str:
    high, low = _CLASSES[target]
    if auroc.value is None or auroc.low is None or auroc.high is None:
        return f"Transfer to {name} could not be tested. {auroc.reason}"
    if auroc.high < 0.5:
        return (
            f"The probe reverses on {name}: its AUROC is {auroc.value:.2f}, so there it takes {low} for {high} and "
            f"{high} for {low}. What it reads is not {target} itself."
        )
    verb = "transfers" if auroc.low > 0.5 else "is not shown to transfer"
    return f"The probe {verb} to {name}, with AUROC {auroc.value:.2f}."


def _histogram(scores: np.ndarray, target: Examples, name: str) -> Chart:
    edges, classes = np.histogram_bin_edges(scores, 24), _CLASSES[target.target]
    series = [
        Series(label, (edges[1:] + edges[:-1]) / 2, np.histogram(scores[among], edges)[0])  # type: ignore[arg-type]
        for label, among in zip(classes, (target.labels, ~target.labels), strict=True)
    ]
    axis = f"Probe score, standardised (higher means {classes[0]})"
    return Chart("Scores after transfer", f"The items of {name}, by label.", axis, "Items", series)
