import numpy as np
import pytest
from scipy.special import expit

from metaprobe.stats import risk


def draw(rng, n, slope, offset, shift=0.0):
    z = rng.standard_normal(n)
    return expit(slope * z + offset), rng.random(n) < expit(slope * z + offset + shift)


def true_error(threshold, slope, offset, shift=0.0):
    z = np.linspace(-7, 7, 20001)
    weights = np.exp(-(z**2) / 2) * (expit(slope * z + offset) <= threshold)
    return weights @ expit(slope * z + offset + shift) / weights.sum()


def calibrations(n, slope, offset, runs=500, shift=0.0):
    """The shares that were certified, and that were certified falsely."""
    rng, certified, failed = np.random.default_rng(0), 0, 0
    for _ in range(runs):
        curve = risk.RiskCurve.of(*draw(rng, 400, slope, offset))
        if passed := risk.certify(curve, *draw(rng, n, slope, offset), 0.1):
            certified, failed = certified + 1, failed + (true_error(passed.threshold, slope, offset, shift) > 0.1)
    return certified / runs, failed / runs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "slope", "offset", "least"),
    [(400, 2.5, -0.5, 0.5), (2000, 1.5, -1.0, 0.8), (1000, 0.01, -2.15, 0.0), (400, 0.3, -1.8, 0.0)],
)
def test_over_500_calibrations_the_guarantee_fails_at_most_one_time_in_twenty(n, slope, offset, least):
    certified, failed = calibrations(n, slope, offset)
    print(f"certified {certified:.3f}, failed {failed:.3f}")
    assert failed <= 0.05
    assert certified >= least


def test_a_shift_of_task_breaks_it():
    assert calibrations(1000, 2.5, -0.5, runs=50, shift=1.0)[1] > 0.8


def test_the_number_of_items_that_it_asks_for_is_enough_and_a_quarter_of_it_is_not():
    needed = risk.RiskCurve.of(*draw(np.random.default_rng(1), 20000, 1.2, -0.8)).needed(0.1)
    assert calibrations(needed, 1.2, -0.8, runs=100)[0] > 0.6 > 0.4 > calibrations(needed // 4, 1.2, -0.8, runs=100)[0]
    assert risk.RiskCurve.of(*draw(np.random.default_rng(1), 500, 0.1, 0.0)).needed(0.1) is None


def test_the_smallest_test_by_hand():
    def tail(n):
        return 0.9**n + n * 0.1 * 0.9 ** (n - 1) + n * (n - 1) / 2 * 0.01 * 0.9 ** (n - 2)

    assert tail(risk.fewest_kept(0.1)) <= 0.05 < tail(risk.fewest_kept(0.1) - 1)


def test_coverage_at_an_error_does_not_part_ties():
    wrong = np.array([0, 0, 0, 0, 1, 0, 1, 1, 1, 1], dtype=bool)
    assert risk.coverage_at(wrong, np.arange(10.0), 0.2).value == 0.6
    assert risk.coverage_at(wrong, np.array([0, 1, 2, 3, 4, 4, 4, 7, 8, 9.0]), 0.2).value == 0.4
