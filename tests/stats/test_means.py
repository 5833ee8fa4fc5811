import numpy as np
import pytest
from scipy import stats as reference

from metaprobe import stats
from metaprobe.stats import Estimate
from metaprobe.stats.means import positive_mean, rate_change


@pytest.mark.parametrize(("hits", "n"), [(0, 10), (1, 7), (30, 100), (48, 48)])
def test_rate_has_wilsons_interval(hits, n):
    found = stats.rate(np.arange(n) < hits)
    wilson = reference.binomtest(hits, n).proportion_ci(method="wilson")
    assert (found.value, found.low, found.high, found.n) == pytest.approx((hits / n, *wilson, n))


@pytest.mark.parametrize("hits", [0, 20])
def test_a_rate_over_copies_is_as_uncertain_as_over_the_originals(hits):
    flags = np.arange(60) < hits
    once, copied = stats.rate(flags), stats.rate(flags.repeat(4), np.arange(60).repeat(4))
    assert (copied.low, copied.high) == pytest.approx((once.low, once.high), abs=0.005)


def test_mean_is_the_t_test_and_over_equal_groups_that_of_their_means():
    x = np.random.default_rng(0).normal(0.3, 1, (12, 4))
    for found, units in [(stats.mean(x.ravel()), x.ravel()), (stats.mean(x.ravel(), np.arange(48) // 4), x.mean(1))]:
        test = reference.ttest_1samp(units, 0)
        assert (found.low, found.high, found.p) == pytest.approx((*test.confidence_interval(), test.pvalue))
        assert (found.value, found.n) == pytest.approx((x.mean(), 48))


def test_no_change_is_no_evidence():
    assert stats.mean(np.zeros(10)) == Estimate(0, 0, 0, 10, p=1)
    same = rate_change([True] * 20, [True] * 20)
    assert (same.value, same.p) == (0, 1) and same.low < -0.1 and same.high > 0.1


def test_rate_change_is_mcnemars_exact_test_with_bonett_and_prices_interval():
    before = [0] * 9 + [1] * 2 + [1] * 17
    after = [1] * 9 + [0] * 2 + [1] * 17
    found, up, down = rate_change(after, before), 10 / 30, 3 / 30
    margin = 1.959964 * np.sqrt((up + down - (up - down) ** 2) / 30)
    assert (found.value, found.low, found.high) == pytest.approx((7 / 28, up - down - margin, up - down + margin))
    assert found.p == pytest.approx(2 * (1 + 11 + 55) / 2**11)


def test_a_positive_mean_stays_positive_and_is_not_tested():
    found = positive_mean([0, 0, 0, 0, 9])
    assert (found.value, found.low, found.p) == (1.8, 0, None)


def test_too_few_items_give_a_reason():
    for found in (stats.rate([]), stats.mean([]), rate_change([], []), stats.rank_test(9, range(18), 48)):
        assert found.value is None and found.reason
    found = stats.mean(np.arange(40), np.arange(40) // 10)
    assert found.value == 19.5 and found.low is None and found.reason


def test_rank_test_on_a_worked_example():
    assert stats.rank_test(20, range(19), 48) == Estimate(11, 2, 20, 48, p=0.05, level=0.9)
    assert stats.rank_test(18, range(19), 48).p == 0.1  # a tie counts against


@pytest.mark.parametrize("k", [19, 30, 39, 99])
def test_rank_test_is_exact_over_every_rank(k):
    found = [stats.rank_test(rank - 0.5, np.arange(k), 48) for rank in range(k + 1)]
    assert [e.low > 0 for e in found] == [e.p <= 0.05 for e in found]
    assert 0 < np.mean([e.p <= 0.05 for e in found]) <= 0.05
    assert np.mean([e.low <= 0 <= e.high for e in found]) == pytest.approx(found[0].level)


def test_holm_on_a_worked_example():
    raw = {"a": 0.01, "b": 0.04, "c": 0.03, "d": 0.005, "e": 0.6, "untested": None}
    adjusted = stats.holm({name: Estimate(1, 0, 2, p=p) for name, p in raw.items()})
    assert [e.p for e in adjusted.values()] == pytest.approx([0.04, 0.09, 0.09, 0.025, 0.6, None])
    assert stats.holm({"a": Estimate(1, p=0.7), "b": Estimate(1, p=0.8)})["b"].p == 1
    assert stats.holm({}) == {}
