import numpy as np
import pytest

from metaprobe.causal.controls import Effects, compare, grouped_mean
from metaprobe.causal.verdicts import removal_effects, usage
from metaprobe.stats import Estimate

NOISE, ALONE = np.tile([-0.1, 0.1], 10), np.arange(20)
WEAK = list(np.linspace(-1, 1, 19))


def compared(elsewhere=0.0, random=WEAK, shuffled=WEAK, sign=1):
    """An effect of 2 against its controls."""
    directions = {"random_direction": np.outer(random, np.ones(20)), "shuffled_label": np.outer(shuffled, np.ones(20))}
    return compare(Effects(2 + NOISE, np.full(20, elsewhere), directions), sign, grouped_mean(ALONE))


def judged(**options):
    return compared(**options).specific


def test_the_verdict_needs_the_predicted_sign_and_names_a_near_miss():
    assert [compared(sign=sign).verdict.verdict for sign in (1, 0, -1)] == ["supported", "supported", "not_supported"]
    missed = compared(random=[*WEAK[1:], 2.5]).verdict
    assert missed.value == pytest.approx(2) and missed.reason.startswith("1 of 19 random-direction controls")


def test_beating_every_control_reports_the_weakest_margin_and_the_largest_p():
    margin = judged(elsewhere=1.5)
    assert (margin.verdict, margin.value, margin.p) == ("supported", pytest.approx(0.5), 0.05)


@pytest.mark.parametrize(
    ("options", "verdict", "p"),
    [
        ({"elsewhere": 3.0}, "not_supported", 1),
        ({"random": [*WEAK[1:], 2.5]}, "inconclusive", 0.1),
        ({"shuffled": [*WEAK[2:], 2.5, 3]}, "inconclusive", 0.15),
        ({"shuffled": [3.0] * 19}, "not_supported", 1),
        ({"shuffled": [*WEAK[1:], -2.5]}, "supported", 0.05),
        ({"shuffled": [*WEAK[1:], -2.5], "sign": 0}, "inconclusive", 0.1),
    ],
)
def test_any_one_control_can_withhold_support(options, verdict, p):
    margin = judged(**options)
    assert (margin.verdict, margin.p) == (verdict, p)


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
    used = usage(Estimate(2, 1, 3, 48, verdict="supported"), Estimate(1, verdict=specific), removals, rate)
    assert used.verdict == ("inconclusive" if missing else "supported")
    assert missing in used.reason if missing else used.reason is None


def test_removal_effects_on_a_worked_example():
    """Wrong items lie 2 above right ones. Ablation meets in the middle, and a swap goes all the way."""
    toward = np.repeat([1.0, -1.0], 10)
    effects = removal_effects(toward + NOISE, 2 * toward, [(i, 19 - i) for i in range(10)], ALONE)
    assert (effects["ablation"].value, effects["patching"].value, effects["ablation"].n) == pytest.approx((2, 2, 10))
    chained = removal_effects(toward, toward, [(i, 10 + i) for i in range(10)], ALONE // 5)
    assert chained["ablation"].low is None  # ten pairs from four groups are not ten trials


def test_the_best_of_several_random_edits_beats_its_controls_no_more_often_than_chance():
    """Each of three layers gives a random direction an independent effect, and the largest is tested."""
    rng, beaten = np.random.default_rng(0), {1: 0, 3: 0}
    for _ in range(300):
        real = np.full(20, rng.standard_normal(3).max())
        for tries in beaten:
            effects = Effects(real, None, {"random_direction": np.outer(rng.standard_normal(19 * tries), np.ones(20))})
            beaten[tries] += compare(effects, 1, lambda x: Estimate(x.mean()), tries=tries).specific.p <= 0.05
    assert beaten[3] < 0.08 * 300 < beaten[1]
