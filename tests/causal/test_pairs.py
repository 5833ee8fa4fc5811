import numpy as np
import pytest
from scipy import stats

from metaprobe.causal.pairs import Pairs, pair_up


def paired(seed, n=120, share=0.5, group_size=1, topics=1):
    rng = np.random.default_rng(seed)
    return pair_up(rng.random(n) < share, np.arange(n) // group_size, list(np.arange(n) % topics), seed), rng


@pytest.mark.parametrize("seed", range(10))
def test_every_item_gets_a_donor_of_the_other_label_and_its_own_topic(seed):
    pairs, _ = paired(seed, share=0.25, topics=3)
    assert sorted(pairs.targets) == list(range(120)) and pairs.same_topic
    assert (pairs.labels[pairs.targets] != pairs.labels[pairs.donors]).all()
    assert (pairs.targets % 3 == pairs.donors % 3).all()
    for topic in range(3):
        uses = np.bincount(pairs.donors, minlength=120)[pairs.labels & (np.arange(120) % 3 == topic)]
        assert uses.max() - uses.min() <= 1


def test_topics_that_hold_one_label_are_left_out_unless_most_do():
    labels, groups = np.array([True, False] * 4 + [True] * 4), np.arange(12)
    assert sorted(pair_up(labels, groups, ["a"] * 8 + ["b"] * 4, 0).targets) == list(range(8))
    mixed = pair_up(labels, groups, list(labels), 0)
    assert len(mixed) == 12 and not mixed.same_topic


def test_pairs_that_share_nothing_have_students_interval():
    pairs = Pairs(np.arange(20), np.arange(20, 40), np.arange(40) < 20, np.arange(40))
    values = np.random.default_rng(0).normal(1, 2, 20)
    found, expected = pairs.mean(values), stats.ttest_1samp(values, 0)
    assert (found.low, found.high, found.p) == pytest.approx((*expected.confidence_interval(), expected.pvalue))


def test_the_ends_of_a_share_are_where_the_rest_is_just_significant():
    pairs = Pairs(np.arange(30), np.arange(30, 60), np.arange(60) < 30, np.arange(60))
    whole, noise = np.random.default_rng(0).normal([[2], [0]], 1, (2, 30))
    share = pairs.ratio(0.4 * whole + noise, whole)
    for end in (share.low, share.high):
        assert stats.ttest_1samp(0.4 * whole + noise - end * whole, 0).pvalue == pytest.approx(0.05)


def test_a_share_of_a_whole_that_may_be_zero_has_no_interval():
    pairs, rng = paired(0)
    whole = rng.standard_normal(120)
    whole += 0.01 - whole.mean()
    assert pairs.ratio(whole / 2, whole).low is None and pairs.ratio(whole, -whole).value is None


@pytest.mark.slow
@pytest.mark.parametrize(("share", "group_size"), [(0.5, 1), (0.15, 1), (0.3, 3)])
def test_intervals_cover_when_donors_are_shared(share, group_size):
    """An effect is the distance between the two items, so a donor's luck enters every pair that it serves."""
    covered = []
    for seed in range(300):
        pairs, rng = paired(seed, share=share, group_size=group_size)
        own, other = (pairs.labels + rng.standard_normal(120) + rng.standard_normal(120)[pairs.groups] for _ in "ab")
        part, rest = (pairs.toward_donor * (x[pairs.donors] - x[pairs.targets]) for x in (own, other))
        mean, ratio = pairs.mean(part), pairs.ratio(part + 1, part + rest + 6)
        naive = abs(part.mean() - 1) < 1.98 * part.std(ddof=1) / len(part) ** 0.5
        covered.append((mean.low <= 1 <= mean.high, ratio.low <= 0.25 <= ratio.high, naive))
    of_mean, of_ratio, of_naive = np.mean(covered, axis=0)
    assert 0.9 < of_mean < 0.99 and 0.9 < of_ratio < 0.99 and of_naive < 0.88
