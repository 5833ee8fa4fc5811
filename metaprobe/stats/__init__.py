"""Estimates with intervals, and tests. Where items are not independent, pass each one's group as `groups`."""

from metaprobe.stats.calibration import brier, expected_calibration_error
from metaprobe.stats.estimate import Estimate, above_chance, decide, inconclusive, provided, undefined, widen
from metaprobe.stats.inputs import bootstrap
from metaprobe.stats.means import adjusted_gap, holm, mean, positive_mean, rank_test, rate, rate_change, rate_gap
from metaprobe.stats.ranks import auroc, auroc_within, compare_auroc, rank_correlation

__all__ = [
    "Estimate",
    "above_chance",
    "adjusted_gap",
    "auroc",
    "auroc_within",
    "bootstrap",
    "brier",
    "compare_auroc",
    "decide",
    "expected_calibration_error",
    "holm",
    "inconclusive",
    "mean",
    "positive_mean",
    "provided",
    "rank_correlation",
    "rank_test",
    "rate",
    "rate_change",
    "rate_gap",
    "undefined",
    "widen",
]
