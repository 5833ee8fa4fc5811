"""Do 95% intervals hold the truth 95% of the time? Half of each item's noise is shared with its group."""

import numpy as np
import pytest
from scipy.stats import binom, norm

from metaprobe import stats
from metaprobe.stats.means import rate_change

LAYOUTS = {
    "independent": np.arange(120),
    "thirty groups": np.arange(120) // 4,
    "eight groups": np.arange(120) // 15,
    "uneven groups": np.repeat(np.arange(30), [30, 20, 12, 8, 6, 4, 4, 4, 4, 4, 2, 2, 2, 2, *[1] * 16]),
}


def estimates(noise, groups):
    """Each estimator as a function to call, with its true value."""
    a, b, c, d = noise
    y = a > 0.3
    return {
        "mean": (lambda: stats.mean(a + 1, groups), 1),
        "rate": (lambda: stats.rate(y, groups), norm.sf(0.3)),
        "rate_change": (lambda: rate_change(y, b > 0.8, groups), norm.sf(0.3) - norm.sf(0.8)),
        "auroc": (lambda: stats.auroc(y, y + b, groups), norm.cdf(0.5**0.5)),
        "compare_auroc": (lambda: stats.compare_auroc(y, y + b, (b + c) / 2, groups), norm.cdf(0.5**0.5) - 0.5),
        "rank_correlation": (lambda: stats.rank_correlation(a + d, b + d, groups=groups), 6 / np.pi * np.arcsin(0.25)),
    }


def coverage(name, groups, runs, told=True):
    rng, hits = np.random.default_rng(0), []
    for _ in range(runs):
        own, shared = rng.standard_normal((2, 4, len(groups))) / 2**0.5
        estimate, truth = estimates(own + shared[:, groups], groups if told else None)[name]
        found = estimate()
        hits.append(found.low <= truth <= found.high)
    return np.mean(hits)


@pytest.mark.slow
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["mean", "rate", "rate_change", "auroc", "compare_auroc", "rank_correlation"])
def test_intervals_cover_at_about_their_level(name, layout):
    runs = 200
    assert binom.ppf(0.002, runs, 0.95) / runs <= coverage(name, LAYOUTS[layout], runs) < 1


def test_these_groups_would_break_an_interval_that_ignored_them():
    assert coverage("mean", LAYOUTS["eight groups"], 200, told=False) < 0.7
