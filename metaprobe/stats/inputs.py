"""Checks that every estimator shares, and the bootstrap."""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, stdtr, stdtrit

from metaprobe.errors import InputError
from metaprobe.stats.estimate import Estimate, undefined

RESAMPLES = 1000
FEWEST_GROUPS = 5


def on_host(values: Any) -> Any:
    """A torch tensor of any device and precision as an array, and anything else as it is. This imports no torch."""
    if not hasattr(values, "detach"):
        return values
    values = values.detach().cpu()
    return (values.double() if values.is_floating_point() else values).numpy()


def numbers(*given: ArrayLike) -> list[np.ndarray]:
    arrays = [np.asarray(on_host(column), dtype=np.float64) for column in given]
    if any(a.ndim != 1 or len(a) != len(arrays[0]) for a in arrays):
        raise InputError(f"Give one number for each item; the shapes are {[a.shape for a in arrays]}.")
    if not all(np.isfinite(a).all() for a in arrays):
        raise InputError("A value is missing or not finite. Leave those items out, and count them.")
    return arrays


def columns(values: Any) -> list[ArrayLike]:
    """None, one number for each item, or a list of such columns, as a list of columns."""
    if values is None or not len(values):
        return []
    return list(values) if np.ndim(on_host(next(iter(values)))) else [values]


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
    names, codes = np.unique(np.asarray(on_host(groups)), return_inverse=True)
    return codes if len(names) < n else None


def effective_groups(codes: np.ndarray) -> float:
    """How many equal groups these are worth (Kish), for degrees of freedom. A few large ones count for little."""
    sizes = np.bincount(codes).astype(float)
    return float(max(sizes.sum() ** 2 / (sizes**2).sum(), FEWEST_GROUPS))


def bootstrap(
    statistic: Callable[[np.ndarray], np.ndarray], n: int, groups: Any = None, tested: bool = True
) -> Estimate:
    """A statistic with a percentile interval over resampled groups.

    The percentiles are moved out as far as a t interval's (Hesterberg): with eight groups, plain ones cover 89%.

    Args:
        statistic: Maps item weights `[resample, item]` to a value for each resample.
        n, groups: The number of items, and each one's group if they are not independent.
        tested: Whether to give a two-sided p-value against zero, from the resamples' standard error.
    """
    codes = clusters(groups, n)
    codes = np.arange(n) if codes is None else codes
    count = int(codes.max(initial=-1)) + 1
    with np.errstate(invalid="ignore", divide="ignore"):
        value = statistic(np.ones((1, n)))[0] if n else np.nan
        if not np.isfinite(value):
            return undefined("It is not defined on these items.", n)
        if count < FEWEST_GROUPS:
            return Estimate(value, n=n, reason=f"An interval needs {FEWEST_GROUPS} groups or more; there are {count}.")
        draws = np.concatenate([statistic(times[:, codes].astype(float)) for times in _resamples(count)])
    draws = draws[np.isfinite(draws)]
    if len(draws) < RESAMPLES / 2:
        return Estimate(value, n=n, reason="Too few resamples define it for an interval.")
    freedom = effective_groups(codes) - 1
    narrowness = np.sqrt(freedom / (freedom + 1))
    tail = ndtr(stdtrit(freedom, 0.025) / narrowness)
    low, high = np.quantile(draws, [tail, 1 - tail])
    # A count of resamples could not go below 1 in 1,000, and widening or Holm's correction would multiply that floor.
    error = draws.std(ddof=1) / narrowness
    p = 2 * stdtr(freedom, -abs(value) / error) if error else float(value == 0)
    return Estimate(value, low, high, n, p if tested else None)


@lru_cache(maxsize=4)  # a run's intervals are mostly over the same groups
def _resamples(count: int) -> list[np.ndarray]:
    """In ten parts, `[resample, group]`: how often each group was drawn."""
    rng, rows, parts = np.random.default_rng(0), RESAMPLES // 10, []
    for _ in range(10):
        drawn = rng.integers(count, size=(rows, count)) + count * np.arange(rows)[:, None]
        parts.append(np.bincount(drawn.ravel(), minlength=drawn.size).reshape(drawn.shape).astype(np.uint8))
    return parts
