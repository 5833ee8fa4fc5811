"""Estimates with intervals, and tests. Where items cluster, pass `groups`."""

from metaprobe.stats.calibration import brier, expected_calibration_error
from metaprobe.stats.estimate import Estimate
from metaprobe.stats.means import holm, mean, rank_test, rate
from metaprobe.stats.ranks import auroc, compare_auroc, rank_correlation

__all__ = [
    "Estimate",
    "auroc",
    "brier",
    "compare_auroc",
    "expected_calibration_error",
    "holm",
    "mean",
    "rank_correlation",
    "rank_test",
    "rate",
]
