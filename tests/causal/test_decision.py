import numpy as np
import pytest

from metaprobe.causal.controls import beaten_controls
from metaprobe.causal.decision import Gap, decide_use
from metaprobe.causal.interchange import Interchange
from metaprobe.causal.pairs import Pairs
from metaprobe.stats import Estimate

N = 40
PAIRS = Pairs(np.arange(N), np.arange(N, 2 * N), np.arange(2 * N) >= N, np.arange(2 * N))
NOISE, OTHER_NOISE = np.resize([-1.0, 1.0], N), np.resize([-1.0, -1.0, 1.0, 1.0], N)
WEAK = np.linspace(-0.1, 0.1, 19)


def decided(gap=(2, 0.5), full=2.0, direction=1.0, noise=0.1, elsewhere=0.0, random=WEAK, sign=1, turn=1, void=None):
    """`gap` is a value and its margin. `turn` multiplies every log-odds."""
    arms = {"full": full + 0.1 * NOISE, "direction": direction + noise * OTHER_NOISE, "random_position": elsewhere}
    controls = {"random_direction": random, "shuffled_label": WEAK}
    run = Interchange(
        PAIRS,
        np.zeros(2 * N),
        {name: turn * odds * np.ones(N) for name, odds in arms.items()},
        dict.fromkeys(controls, np.arange(N)),
        {name: turn * np.outer(effects, np.ones(N)) for name, effects in controls.items()},
    )
    value, margin = turn * gap[0], gap[1]
    return decide_use(run, Gap(Estimate(value, value - margin, value + margin, N), spread=2.0), sign, void)


@pytest.mark.parametrize(
    ("options", "outcome", "verdict"),
    [
        ({}, "used", "supported"),
        ({"direction": 0.0}, "not_mediated", "not_supported"),
        ({"direction": 0.15}, "not_mediated", "not_supported"),  # it beats every control, but is 7% of the whole
        ({"direction": -1.0}, "not_mediated", "not_supported"),
        ({"direction": 0.3, "noise": 1.0}, "unclear_share", "inconclusive"),
        ({"elsewhere": 1.0}, "controls_not_beaten", "inconclusive"),
        ({"random": [*WEAK[1:], 1.5]}, "controls_not_beaten", "inconclusive"),
        ({"full": 0.0, "direction": 0.0}, "wrong_position", "inconclusive"),
        ({"gap": (0.0, 0.1)}, "no_gap", "not_supported"),
        ({"gap": (0.1, 0.5), "direction": 0.0}, "no_gap", "not_supported"),
        ({"gap": (0.1, 0.5)}, "unclear_gap", "inconclusive"),
        ({"gap": (0.5, 1.0), "direction": 0.0}, "unclear_gap", "inconclusive"),
        ({"turn": -1}, "reversed_gap", "not_supported"),
        ({"void": "It never refuses."}, "untested", "inconclusive"),
    ],
)
def test_each_step_of_the_rule(options, outcome, verdict):
    decision = decided(**options)
    used = decision.findings["used_by_model"]
    assert (decision.outcome, used.verdict) == (outcome, verdict)
    assert used.reason or verdict != "inconclusive"


def test_an_effect_is_called_real_only_if_the_swap_shows_one():
    kinds = [decided(gap=(0.1, 0.05), direction=size).findings["used_by_model"].qualifier for size in (0.0, 0.08)]
    assert kinds == ["absent", "negligible"]


def test_a_small_lead_over_a_control_is_not_called_none():
    clause = beaten_controls("beats_random", decided(elsewhere=0.9).findings)
    assert clause.endswith("shuffled-label directions; its lead over random positions is real but negligible")


def test_with_no_predicted_sign_the_gap_gives_it():
    up, down = (decided(sign=0, turn=turn).findings for turn in (1, -1))
    assert up["used_by_model"] == down["used_by_model"] and up["mediated_share"].value == pytest.approx(0.5)
    assert (up["swap.gap"].value, down["swap.gap"].value) == (2, -2)
    assert decided(sign=0, turn=-1, direction=-1.0).outcome == "not_mediated"


def test_no_number_of_items_is_promised_where_the_whole_state_may_move_nothing():
    unclear_whole = decided(gap=(0.14, 0.1), full=0.02, direction=0.0).findings
    unclear_part = decided(direction=0.3, noise=1.0).findings
    assert "no share of it can be measured" in unclear_whole["used_by_model"].reason
    assert "held-out items would settle it" in unclear_part["used_by_model"].reason
