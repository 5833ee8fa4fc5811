import numpy as np
import pytest
from scipy import stats
from scipy.special import expit, logit
from sklearn.metrics import roc_auc_score

from metaprobe.stats.tokens import jackknife_auroc


def replies(rng, n=30):
    """Of uneven length, each with its own rate of error and its own offset in the score."""
    groups = np.repeat(np.arange(n), rng.integers(5, 60, n))
    labels = rng.random(len(groups)) < expit(rng.normal(-1.5, 1, n))[groups]
    return labels, labels + rng.normal(size=len(groups)) + rng.normal(size=n)[groups], groups


def test_it_equals_leaving_out_each_group_in_turn():
    labels, scores, groups = replies(np.random.default_rng(0))
    scores, other = scores.round(1), np.random.default_rng(1).integers(3, size=len(scores))

    def gain(rows):
        return roc_auc_score(labels[rows], scores[rows]) - roc_auc_score(labels[rows], other[rows])

    found = jackknife_auroc(labels, scores, groups, less=other)
    error = np.sqrt(29 * np.var([gain(groups != g) for g in range(30)]))
    sizes = [np.bincount(groups[labels == label]) for label in (True, False)]
    freedom = min(size.sum() ** 2 / (size**2).sum() for size in sizes) - 1
    assert found.value == pytest.approx(gain(slice(None)))
    assert found.high - found.value == pytest.approx(stats.t.ppf(0.975, freedom) * error)
    alone = jackknife_auroc(labels, scores, groups)
    assert alone.value == pytest.approx(roc_auc_score(labels, scores))
    assert logit(alone.high) + logit(alone.low) == pytest.approx(2 * logit(alone.value))


def test_within_replies_only_their_own_pairs_count():
    labels, scores, reply = replies(np.random.default_rng(2))
    signs = np.sign(scores[labels][:, None] - scores[~labels])[reply[labels][:, None] == reply[~labels]]
    assert jackknife_auroc(labels, scores, reply // 2, within=reply).value == pytest.approx((signs.mean() + 1) / 2)
    assert jackknife_auroc(labels, reply * 1.0, reply, within=reply).value == 0.5
    assert jackknife_auroc(reply % 2 == 0, scores, reply, within=reply).value is None


def test_its_interval_covers_the_truth():
    rng, truth = np.random.default_rng(3), stats.norm.cdf(1 / 2)
    found = [jackknife_auroc(*replies(rng)) for _ in range(300)]
    assert 0.93 <= np.mean([e.low <= truth <= e.high for e in found]) <= 0.995
    assert jackknife_auroc(*replies(rng, n=4)).low is None
