import numpy as np
import pytest
from sklearn.calibration import calibration_curve
from sklearn.metrics import brier_score_loss

from metaprobe import InputError, stats
from metaprobe.stats.calibration import reliability, risk_coverage


def test_brier_and_the_bins_equal_scikit_learns():
    rng = np.random.default_rng(0)
    p = rng.random(200)
    y = rng.random(200) < p**2
    observed, predicted = calibration_curve(y, p, n_bins=10, strategy="quantile")
    assert stats.brier(y, p).value == pytest.approx(brier_score_loss(y, p))
    assert np.array([(x, e.value) for x, e in reliability(y, p)]) == pytest.approx(np.c_[predicted, observed])
    assert stats.expected_calibration_error(y, p).value == pytest.approx(np.abs(observed - predicted).mean())


def test_equal_probabilities_share_a_bin():
    assert stats.expected_calibration_error(np.arange(100) < 30, np.full(100, 0.3)).value == pytest.approx(0)


def test_calibration_intervals_reach_zero_only_for_a_calibrated_score():
    rng = np.random.default_rng(0)
    p = rng.random(1000)
    y = rng.random(1000) < p
    assert stats.expected_calibration_error(y, p).low == 0
    off = stats.expected_calibration_error(y, p / 2)
    assert 0 < off.low < 0.25 < off.high


def test_risk_coverage_on_a_worked_example_with_a_tie():
    assert risk_coverage([1, 0, 1, 0], [9, 1, 5, 5], [0.25, 0.5, 0.75, 1]) == pytest.approx([0, 1 / 4, 1 / 3, 1 / 2])


def test_no_items_and_impossible_probabilities():
    assert stats.brier([], []).value is None and stats.expected_calibration_error([], []).value is None
    with pytest.raises(InputError, match="between 0 and 1"):
        stats.brier([0, 1], [0.5, 1.5])
