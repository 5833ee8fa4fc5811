"""Rates, means of paired differences, and tests against controls."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats
from scipy.special import ndtri, stdtr, stdtrit

from metaprobe.stats.estimate import Estimate, independent_difference, undefined
from metaprobe.stats.inputs import (
    FEWEST_GROUPS,
    binary,
    bootstrap,
    clusters,
    columns,
    effective_groups,
    numbers,
    on_host,
)


def rate(flags: ArrayLike, groups: Any = None) -> Estimate:
    """The share of `flags` that are true, with Wilson's interval. Items in the same `groups` count for fewer."""
    x = binary(numbers(flags)[0]).astype(float)
    if not len(x):
        return undefined("There are no items.")
    share, n, z = x.mean(), float(len(x)), ndtri(0.975)
    if clusters(groups, len(x)) is not None:
        error, count, freedom = _error(x, groups)
        # Korn and Graubard: an error that rests on few groups counts for fewer items still.
        n = min(n, share * (1 - share) / error**2) * (z / stdtrit(freedom, 0.975)) ** 2 if error else count
    centre, margin = share + z**2 / (2 * n), z * np.sqrt(share * (1 - share) / n + z**2 / (4 * n**2))
    low, high = ((centre + sign * margin) / (1 + z**2 / n) for sign in (-1, 1))
    return Estimate(share, min(max(low, 0), share), max(min(high, 1), share), len(x))


def mean(values: ArrayLike, groups: Any = None) -> Estimate:
    """The mean of `values` or paired differences, with a t interval and two-sided p, clustered by any `groups`."""
    (x,) = numbers(values)
    if not len(x):
        return undefined("There are no items.")
    error, count, freedom = _error(x, groups)
    if count < FEWEST_GROUPS:
        return Estimate(x.mean(), n=len(x), reason=f"An interval needs {FEWEST_GROUPS} independent items or more.")
    margin = stdtrit(freedom, 0.975) * error
    p = 2 * stdtr(freedom, -abs(x.mean()) / error) if error else float(x.mean() == 0)
    return Estimate(x.mean(), x.mean() - margin, x.mean() + margin, len(x), p)


def positive_mean(values: ArrayLike, groups: Any = None) -> Estimate:
    """The mean of `values` that cannot be negative, clustered by any `groups`, with no test against zero."""
    estimate = mean(values, groups)
    return replace(estimate, p=None, low=None if estimate.low is None else max(estimate.low, 0.0))


def rate_change(after: ArrayLike, before: ArrayLike, groups: Any = None) -> Estimate:
    """The share of flags true `after` − that `before`, on the same items, clustered by any `groups`.

    Unlike a t interval, its interval keeps a width when no item changed.
    """
    a, b = (binary(x).astype(float) for x in numbers(after, before))
    if not len(a):
        return undefined("There are no items.")
    up, down, n = int((a > b).sum()), int((a < b).sum()), len(a)
    # Bonett and Price: one more item changed each way.
    centre = (up - down) / (n + 2)
    error = np.sqrt(((up + down + 2) / (n + 2) - centre**2) / (n + 2))
    p = stats.binomtest(up, up + down).pvalue if up + down else 1.0
    margin, value = ndtri(0.975) * error, (up - down) / n
    if clusters(groups, n) is not None:
        error, _, freedom = _error(a - b, groups)
        margin, p = max(margin, stdtrit(freedom, 0.975) * error), max(p, mean(a - b, groups).p or 0.0)
    return Estimate(value, min(max(centre - margin, -1), value), max(min(centre + margin, 1), value), n, p)


def rate_gap(flags: ArrayLike, first: ArrayLike, groups: Any = None) -> Estimate:
    """The share of true `flags` where `first` is true − that elsewhere. Newcombe's interval, clustered by `groups`."""
    x, in_first = (binary(column) for column in numbers(flags, first))
    names = np.asarray(on_host(groups))
    a, b = (rate(x[side], None if groups is None else names[side]) for side in (in_first, ~in_first))
    return independent_difference(a, b)


def adjusted_gap(values: ArrayLike, first: ArrayLike, control: Any, groups: Any = None) -> Estimate:
    """The mean of `values` where `first` is true − that elsewhere, among items that are alike in `control`.

    `control` is one number for each item, or a list of such columns. It is a regression on `first` and on a bent line
    through each control's ranks, with an interval that resamples `groups`.
    """
    y, in_first, *controls = numbers(values, first, *columns(control))
    if len(set(binary(in_first))) < 2:
        return undefined("One of the two sets has no items.", len(y))
    ranks = [stats.rankdata(column) / len(y) for column in controls]
    bends = [np.maximum(rank - knot, 0) for rank in ranks for knot in (0, 0.2, 0.4, 0.6, 0.8)]
    x = np.stack([in_first, np.ones(len(y)), *bends], axis=1)

    def gap(weights: np.ndarray) -> np.ndarray:
        weighted = x.T * weights[:, None]
        # A pseudo-inverse, since a control may be constant or repeat another.
        return np.asarray((np.linalg.pinv(weighted @ x, 1e-10, hermitian=True)[:, 0] * (weighted @ y)).sum(1))

    return bootstrap(lambda weights: gap(weights).round(6), len(y), groups)


def _error(x: np.ndarray, groups: Any) -> tuple[float, int, float]:
    """The mean's cluster-robust standard error, the number of clusters, and the degrees of freedom."""
    codes = clusters(groups, len(x))
    codes = np.arange(len(x)) if codes is None else codes
    sums, worth = np.bincount(codes, x - x.mean()), effective_groups(codes)
    error = float(np.sqrt((sums**2).sum() * worth / (worth - 1)) / len(x)) if len(sums) > 1 else 0.0
    return error, len(sums), worth - 1


def rank_test(observed: float, controls: ArrayLike, n: int) -> Estimate:
    """How far an `observed` effect on `n` items lies above the median of its 19 or more `controls`, with a rank p.

    The test is one-sided, and the interval lies above zero exactly when p ≤ 0.05. Below 39 controls its ends come
    from the extreme ones.
    """
    observed, ordered = float(observed), np.sort(numbers(controls)[0])
    k = len(ordered)
    if k < 19:
        return undefined(f"A rank test needs 19 controls to reach p = 0.05; there are {k}.", n)
    depth = (k + 1) // 20
    p = (1 + (ordered >= observed).sum()) / (k + 1)
    level = 1 - 2 * depth / (k + 1)
    low, high = observed - ordered[-depth], observed - ordered[depth - 1]
    return Estimate(observed - np.median(ordered), low, high, n, p, level)


def holm(family: Mapping[str, Estimate]) -> dict[str, Estimate]:
    """`family` with Holm-adjusted p-values. Intervals stay unadjusted, and estimates with no p-value do not count."""
    tested = sorted((e.p, name) for name, e in family.items() if e.p is not None)
    adjusted = np.maximum.accumulate([min(1.0, p * (len(tested) - i)) for i, (p, _) in enumerate(tested)])
    return dict(family) | {name: replace(family[name], p=p) for (_, name), p in zip(tested, adjusted, strict=True)}
