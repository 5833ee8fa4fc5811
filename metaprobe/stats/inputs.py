"""Checks that every estimator shares, and the bootstrap."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from metaprobe.errors import InputError
from metaprobe.stats.estimate import Estimate, undefined

RESAMPLES = 1000
FEWEST_GROUPS = 5


def numbers(*columns: ArrayLike) -> list[np.ndarray]:
    arrays = [np.asarray(column, dtype=np.float64) for column in columns]
    if any(a.ndim != 1 or len(a) != len(arrays[0]) for a in arrays):
        raise InputError(f"Give one number for each item; the shapes are {[a.shape for a in arrays]}.")
    if not all(np.isfinite(a).all() for a in arrays):
        raise InputError("A value is missing or not finite. Leave those items out, and count them.")
    return arrays


def binary(labels: np.ndarray) -> np.ndarray:
    if not np.isin(labels, (0, 1)).all():
        raise InputError("Labels must be 0 and 1, or False and True.")
    return labels.astype(bool)


def clusters(groups: Any, n: int) -> np.ndarray | None:
    """A number for each item's group, or None where every item stands alone."""
    if groups is None:
        return None
    if len(groups) != n:
        raise InputError(f"There are {n} items but {len(groups)} group names.")
    names, codes = np.unique(np.asarray(groups), return_inverse=True)
    return codes if len(names) < n else None


def bootstrap(
    statistic: Callable[[np.ndarray], np.ndarray], n: int, groups: Any = None, tested: bool = True
) -> Estimate:
    """A percentile interval over resampled groups. `statistic` maps item weights `[resample, item]` to values."""
    codes = clusters(groups, n)
    codes = np.arange(n) if codes is None else codes
    count = int(codes.max(initial=-1)) + 1
    with np.errstate(invalid="ignore", divide="ignore"):
        value = statistic(np.ones((1, n)))[0] if n else np.nan
        if not np.isfinite(value):
            return undefined("It is not defined on these items.", n)
        if count < FEWEST_GROUPS:
            return Estimate(value, n=n, reason=f"An interval needs {FEWEST_GROUPS} groups or more; there are {count}.")
        rng = np.random.default_rng(0)
        chunks = (rng.multinomial(count, np.full(count, 1 / count), RESAMPLES // 10) for _ in range(10))
        draws = np.concatenate([statistic(chunk[:, codes].astype(float)) for chunk in chunks])
    draws = draws[np.isfinite(draws)]
    if len(draws) < RESAMPLES / 2:
        return Estimate(value, n=n, reason="Too few resamples define it for an interval.")
    low, high = np.quantile(draws, [0.025, 0.975])
    p = min(1.0, 2 * (1 + min((draws <= 0).sum(), (draws >= 0).sum())) / (1 + len(draws)))
    return Estimate(value, low, high, n, p if tested else None)
