"""One estimate from the same analysis at several seeds."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance, stdev

from metaprobe.stats.estimate import Estimate, undefined


def pool(estimates: Sequence[Estimate]) -> Estimate:
    """The mean over seeds, with no verdict. Its squared error is the seeds' mean one plus their variance.

    Seeds reuse the same items, so they are not independent samples and the interval does not shrink with their
    number (Chernozhukov et al., 2018, on repeated sample splitting). `n` is that of the smallest run.
    """
    values = [estimate.value for estimate in estimates if estimate.value is not None]
    if len(values) < len(estimates):  # the seeds at which it exists are no fair sample
        return undefined(f"It is undefined at {len(estimates) - len(values)} of {len(estimates)} seeds.")
    mean, n, level = fmean(values), min(estimate.n for estimate in estimates), min(e.level for e in estimates)
    ends = [(e.low, e.high) for e in estimates if e.low is not None and e.high is not None]
    if len(ends) < len(estimates):
        return Estimate(mean, n=n, reason="At some seeds it has no interval.")
    between = NormalDist().inv_cdf((1 + level) / 2) ** 2 * pvariance(values)
    lows, highs = zip(*ends, strict=True)
    below, above = (
        math.sqrt(fmean((end - value) ** 2 for end, value in zip(side, values, strict=True)) + between)
        for side in (lows, highs)
    )
    # Held within the seeds' own intervals, which keeps a rate or an AUROC within 0 to 1.
    return Estimate(mean, max(mean - below, min(lows)), min(mean + above, max(highs)), n, level=level)


def spread(estimates: Sequence[Estimate]) -> Estimate:
    """The standard deviation of the seeds' values. Its `n` counts seeds."""
    values = [estimate.value for estimate in estimates if estimate.value is not None]
    if len(values) < max(len(estimates), 2):
        return undefined("It needs a value at every seed, and two seeds or more.")
    return Estimate(stdev(values), n=len(values))
