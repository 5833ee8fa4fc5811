"""Error rates and coverage of the audit on small samples of synthetic activations, where each claim is false."""

from functools import cache
from itertools import chain

import numpy as np
import pytest
import torch
from scipy.stats import binom

from tests.impostors.synthetic import Synthetic, audit

pytestmark = pytest.mark.slow

RUNS = 30
# Each check's stated rate of false support: a 95% interval lies above the truth 2.5% of the time.
STATED = {
    "predicts_errors": 0.025,
    "used_by_model": 0.05,
    "beats_random": 0.05,
    "helps_without_oracle": 0.025,
    "self_report_agrees": 0.025,
}
TRUTHS = {"predicts_errors": 0, "auroc.probe": 0.5, "helps_without_oracle": 0, "swap.gap": 0, "swap.full": 0}
WORLDS = {
    "no signal": lambda seed: audit(Synthetic(seed, 1, signal=False)),
    "no signal, in groups, two-sided": lambda seed: audit(Synthetic(seed, 2, signal=False), "stopping"),
    "an unused signal that the output shows": lambda seed: audit(Synthetic(seed, 1, signal=True, echoed=True)),
    "errors drive the behaviour, but not by the direction": lambda seed: audit(
        Synthetic(seed, 1, True, reads="product")
    ),
}
CAUSAL = ("used_by_model", "beats_random")
# Where errors follow the doubt a monitor does help, and where the behaviour does too, so do the words.
FALSE_CLAIMS = dict(
    zip(WORLDS, [STATED, STATED, ["predicts_errors", *CAUSAL, "self_report_agrees"], CAUSAL], strict=True)
)


@cache
def simulated(world):
    """Each world has seeds of its own, so that runs pooled over worlds are independent."""
    first = RUNS * list(WORLDS).index(world)
    return [WORLDS[world](seed) for seed in range(first, first + RUNS)]


def at_most(events, rate):
    """Whether so many could be chance at that rate, by a one-sided binomial test at 1%."""
    return sum(events) <= binom.ppf(0.99, len(events), rate)


def misses(runs, name, truth):
    """For each run that has an interval. Too few independent pairs give none."""
    return [not own[name].low <= truth <= own[name].high for own in runs if own[name].low is not None]


@pytest.mark.parametrize("check", STATED)
def test_false_support_is_no_commoner_than_stated_in_each_world_and_over_all(check):
    supported = {
        world: [run[check].verdict == "supported" for run in simulated(world)]
        for world, checks in FALSE_CLAIMS.items()
        if check in checks
    }
    for world, events in (supported | {"all": [*chain(*supported.values())]}).items():
        assert at_most(events, STATED[check]), world


@pytest.mark.parametrize(("name", "truth"), TRUTHS.items())
def test_intervals_cover_at_about_their_level(name, truth):
    alone, in_groups = (misses(simulated(world), name, truth) for world in list(WORLDS)[:2])
    for missed in (alone, in_groups, alone + in_groups):
        assert len(missed) > RUNS / 2 and at_most(missed, 0.05)


def test_some_intervals_do_miss():
    """Or the test of coverage could be passed by intervals of any width."""
    assert any(any(misses(simulated("no signal"), name, truth)) for name, truth in TRUTHS.items())


def test_the_prompt_and_the_place_are_really_chosen():
    adapted, positions, bands = zip(*(own["choices"] for own in simulated("no signal")), strict=True)
    assert np.mean(adapted[1::2]) > 0.9 and not any(adapted[::2])
    assert len(set(positions)) >= 3 and len(set(bands)) >= 3


if __name__ == "__main__":
    torch.set_num_threads(1)
    for world, run in WORLDS.items():
        runs = [run(seed) for seed in range(400)]
        print(
            world,
            {
                check: np.mean([own[check].verdict == "supported" for own in runs]).item()
                for check in FALSE_CLAIMS[world]
            },
        )
        for name, truth in TRUTHS.items() if world.startswith("no signal") else ():
            missed = misses(runs, name, truth)
            print(f"  {name} covers {1 - np.mean(missed):.3f} of {len(missed)}")
