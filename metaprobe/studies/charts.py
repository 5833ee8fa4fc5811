"""Charts of estimates, each with the reference line to read it against, and tables of them."""

from collections.abc import Mapping, Sequence

import numpy as np

from metaprobe.report import Chart, Forest, Series, estimate_series, forest, level_line
from metaprobe.report.builder import ResultBuilder
from metaprobe.stats import Estimate, positive_mean, rate

Axis = Sequence[float]


def trend_chart(
    title: str, ylabel: str, lines: Mapping[str, Sequence[Estimate]], level: tuple[str, float], *, xlabel: str, x: Axis
) -> Chart:
    """A line over `x` for each label in `lines`, and a reference line with the label and height in `level`."""
    series = [estimate_series(label, x, estimates) for label, estimates in lines.items()]
    return Chart(title, "With 95% intervals.", xlabel, ylabel, [*series, level_line(level[0], x, level[1])])


def calibration_chart(points: str, series: Sequence[Series]) -> Chart:
    """Accuracy against stated confidence, beside the diagonal. `points` tells the reader what each point is."""
    diagonal = Series("calibrated", [0, 1], [0, 1], role="reference")
    caption = f"{points}, with 95% intervals."
    return Chart("Predicted against true success", caption, "Stated confidence", "Accuracy", [*series, diagonal])


def auroc_forest(title: str, aurocs: Mapping[str, Estimate], controls: Sequence[str]) -> Forest:
    """Held-out AUROCs by their findings' names, against chance. The `controls` are drawn in grey."""
    rows = {name.replace("_", " "): auroc for name, auroc in aurocs.items()}
    grey = [name.replace("_", " ") for name in controls]
    return forest(title, "Held out, with 95% intervals.", "AUROC", rows, controls=grey, reference=0.5)


def binned_series(label: str, x: np.ndarray, y: np.ndarray, groups: np.ndarray, *, bins: np.ndarray) -> Series:
    """A point for each value in `bins`: the mean of `y`, which is flags or never negative, at the mean of `x`."""
    masks = [bins == name for name in np.unique(bins)]
    estimate = rate if y.dtype == bool else positive_mean
    return estimate_series(label, [x[mask].mean() for mask in masks], [estimate(y[m], groups[m]) for m in masks])


def tabulate(study: ResultBuilder, title: str, caption: str, measures: Mapping[str, Mapping[str, Estimate]]) -> None:
    """Record `measures[MEASURE][ARM]` as the finding `MEASURE.ARM`, and add a table with a row for each arm."""
    for measure, by_arm in measures.items():
        study.add({f"{measure}.{arm}": estimate for arm, estimate in by_arm.items()})
    arms = dict.fromkeys(arm for by_arm in measures.values() for arm in by_arm)
    headings = [name.replace("_", " ").capitalize().replace("Auroc.", "AUROC, ") for name in measures]
    rows = [[arm.replace("_", " "), *(by_arm.get(arm, "") for by_arm in measures.values())] for arm in arms]
    study.table(title, caption, ["Arm", *headings], rows)
