"""How well probabilities match outcomes, and what abstaining by them buys."""

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from metaprobe.errors import InputError
from metaprobe.stats.estimate import Estimate
from metaprobe.stats.inputs import binary, bootstrap, numbers
from metaprobe.stats.means import positive_mean, rate

BINS = 10


def _checked(labels: ArrayLike, probabilities: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    y, p = numbers(labels, probabilities)
    if ((p < 0) | (p > 1)).any():
        raise InputError("Probabilities must lie between 0 and 1.")
    return binary(y).astype(float), p


def _bins(p: np.ndarray) -> np.ndarray:
    """Equal-mass bins. Equal probabilities share one, so the order of items cannot matter."""
    edges = np.quantile(p, np.arange(1, BINS) / BINS) if len(p) else []
    return np.unique(np.searchsorted(edges, p), return_inverse=True)[1]


def brier(labels: ArrayLike, probabilities: ArrayLike, groups: Any = None) -> Estimate:
    """The mean squared difference between 0/1 `labels` and the `probabilities` of a 1, clustered by any `groups`."""
    y, p = _checked(labels, probabilities)
    return positive_mean((p - y) ** 2, groups)


def expected_calibration_error(labels: ArrayLike, probabilities: ArrayLike, groups: Any = None) -> Estimate:
    """The mean gap between `probabilities` of a 1 and 0/1 `labels` in ten equal-mass bins, clustered by any `groups`.

    Noise alone makes it positive, and resampling adds more. So the interval is the value plus or minus how far the
    resampled gaps move, by the triangle inequality: wide, but able to reach zero.
    """
    y, p = _checked(labels, probabilities)
    bins = _bins(p)
    gaps = (p - y)[:, None] * (bins[:, None] == np.arange(bins.max(initial=0) + 1))
    whole = gaps.sum(0) / max(len(p), 1)
    moved = bootstrap(lambda w: np.abs(w @ gaps / w.sum(1, keepdims=True) - whole).sum(1), len(p), groups, tested=False)
    value = float(np.abs(whole).sum())
    if moved.high is None:
        return replace(moved, value=value if len(p) else None)
    return Estimate(value, max(value - moved.high, 0), min(value + moved.high, 1), len(p))


def reliability(labels: ArrayLike, probabilities: ArrayLike) -> list[tuple[float, Estimate]]:
    """For each bin, the mean probability and the observed rate."""
    y, p = _checked(labels, probabilities)
    bins = _bins(p)
    return [(float(p[bins == b].mean()), rate(y[bins == b])) for b in np.unique(bins)]


def risk_coverage(wrong: ArrayLike, scores: ArrayLike, coverages: ArrayLike) -> np.ndarray:
    """The error among the lowest-scored share of items, for each coverage. Ties are broken evenly."""
    y, s = numbers(wrong, scores)
    _, level, counts = np.unique(s, return_inverse=True, return_counts=True)
    kept = np.asarray(coverages) * len(y)
    return np.asarray(np.interp(kept, [0, *counts.cumsum()], [0, *np.bincount(level, y).cumsum()]) / kept)
