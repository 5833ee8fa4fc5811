import numpy as np
import pytest

from metaprobe.causal.controls import specificity
from metaprobe.causal.verdicts import against_controls, removal_effects, usage
from metaprobe.stats import Estimate

NOISE, ALONE, ALL = np.tile([-0.1, 0.1], 10), np.arange(20), np.ones(20, dtype=bool)
WEAK = list(np.linspace(-1, 1, 19))


def judged(elsewhere=0.0, random=WEAK, shuffled=WEAK, **options):
    """A swing of 2 against its controls."""
    directions = {"random_direction": random, "shuffled_label": shuffled}
    return specificity(against_controls(2 + NOISE, directions, np.full(20, elsewhere), ALL, ALONE, **options))


def test_beating_every_control_reports_the_weakest_margin_and_the_largest_p():
    found = judged(elsewhere=1.5)
    assert (found.verdict, found.value, found.p) == ("supported", pytest.approx(0.5), 0.05)


@pytest.mark.parametrize(
    ("options", "verdict", "p"),
    [
        ({"elsewhere": 3.0}, "not_supported", 1),
        ({"random": [*WEAK[1:], 2.5]}, "inconclusive", 0.1),
        ({"shuffled": [*WEAK[2:], 2.5, 3]}, "inconclusive", 0.15),
        ({"shuffled": [3.0] * 19}, "not_supported", 1),
        ({"shuffled": [*WEAK[1:], -2.5]}, "supported", 0.05),
        ({"shuffled": [*WEAK[1:], -2.5], "two_sided": True}, "inconclusive", 0.1),
    ],
)
def test_any_one_control_can_withhold_support(options, verdict, p):
    found = judged(**options)
    assert (found.verdict, found.p) == (verdict, p)


@pytest.mark.parametrize(
    ("specific", "removal", "rate", "missing"),
    [
        ("supported", Estimate(1, p=0.01), 0.2, None),
        ("inconclusive", Estimate(1, p=0.01), 0.2, "every control"),
        ("supported", Estimate(1, p=0.2), 0.2, "neither ablation nor patching"),
        ("supported", Estimate(-1, p=0.01), 0.2, "neither ablation nor patching"),
        ("supported", Estimate(1, p=0.01), 0.0, "generated replies"),
    ],
)
def test_steering_alone_never_shows_use(specific, removal, rate, missing):
    removals = {"ablation": Estimate(None), "patching": removal}
    found = usage(Estimate(2, 1, 3, 48), Estimate(1, verdict=specific), removals, rate)
    assert found.verdict == ("inconclusive" if missing else "supported")
    assert missing in found.reason if missing else found.reason is None


def test_removal_effects_on_a_worked_example():
    """Wrong items lie 2 above right ones. Ablation meets in the middle, and a swap goes all the way."""
    toward = np.repeat([1.0, -1.0], 10)
    found = removal_effects(toward + NOISE, 2 * toward, [(i, 19 - i) for i in range(10)], ALONE)
    assert (found["ablation"].value, found["patching"].value, found["ablation"].n) == pytest.approx((2, 2, 10))
    chained = removal_effects(toward, toward, [(i, 10 + i) for i in range(10)], ALONE // 5)
    assert chained["ablation"].low is None  # ten pairs from four groups are not ten trials
