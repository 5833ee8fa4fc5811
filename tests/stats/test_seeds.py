import numpy as np
import pytest

from metaprobe import stats
from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.seeds import pool, spread


def test_the_error_is_the_mean_one_and_the_variance_between_seeds():
    values, errors = np.array([1.0, 1.2, 1.7]), np.array([0.3, 0.4, 0.5])
    seeds = [Estimate(v, v - 1.959964 * e, v + 1.959964 * e, 50) for v, e in zip(values, errors, strict=True)]
    half = 1.959964 * np.sqrt(np.mean(errors**2 + (values - values.mean()) ** 2))
    pooled = pool(seeds)
    assert (pooled.value, pooled.high, pooled.n) == (pytest.approx(1.3), pytest.approx(1.3 + half), 50)
    assert pooled.low == pytest.approx(max(1.3 - half, seeds[0].low))
    assert (spread(seeds).value, spread(seeds).n) == (pytest.approx(values.std(ddof=1)), 3)


def test_repeating_a_run_narrows_nothing_and_a_rate_stays_a_rate():
    once = stats.rate([True] * 9 + [False])
    again = pool([once] * 20)
    assert (again.low, again.high) == pytest.approx((once.low, once.high))
    apart = pool([stats.rate([False] * 50), stats.rate([True] * 50)])
    assert 0 <= apart.low < apart.value == 0.5 < apart.high <= 1


def test_seeds_that_share_their_items_keep_the_intervals_coverage():
    rng, covered = np.random.default_rng(0), []
    for _ in range(400):
        items = rng.standard_normal(120)
        pooled = pool([stats.mean(rng.choice(items, 100, replace=False)) for _ in range(5)])
        covered.append(pooled.low <= 0 <= pooled.high)
    assert np.mean(covered) >= 0.94


def test_a_seed_without_a_value_is_not_dropped():
    assert pool([Estimate(1.0, 0.0, 2.0), undefined("No.")]).reason == "It is undefined at 1 of 2 seeds."
    assert spread([Estimate(1.0), Estimate(2.0), undefined("No.")]).value is None
