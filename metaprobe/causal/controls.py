"""An effect against the three controls: random positions, random directions and shuffled-label directions."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from metaprobe import stats
from metaprobe.report.text import listed
from metaprobe.stats.estimate import Estimate, decide, inconclusive, undefined

CONTROL_NAMES = {
    "random_position": "random positions",
    "random_direction": "random directions",
    "shuffled_label": "shuffled-label directions",
}


def against_position(margin: Estimate) -> Estimate:
    """The verdict on the effect minus that of the same edit at a random position, paired over items."""
    if margin.value is None:
        margin = undefined("The edit leaves no token for a random position. Set another `at`.")
    elif margin.p is not None and margin.value <= 0:
        margin = replace(margin, p=1.0)  # its two-sided p would count a loss as evidence
    return decide(margin, "log_odds")


def against_directions(effects: np.ndarray, controls: np.ndarray, kind: str) -> Estimate:
    """The verdict by rank, from each item's effect and each control direction's mean effect on those items."""
    test = decide(stats.rank_test(effects.mean(), controls, len(effects)), "log_odds")
    if test.verdict != "inconclusive" or test.p is None:
        return test
    return inconclusive(
        test,
        f"{(controls >= effects.mean()).sum()} of {len(controls)} {kind.replace('_', '-')} controls had as large an "
        "effect. More controls, or more items to fit the direction on, might settle that.",
    )


def specificity(controls: Mapping[str, Estimate]) -> Estimate:
    """Every control must be beaten, so the weakest comparison speaks, with the largest p."""
    order = {"not_supported": 0, "inconclusive": 1, "supported": 2}
    weakest = min(
        controls.values(), key=lambda e: (order[e.verdict or "inconclusive"], np.inf if e.low is None else e.low)
    )
    return replace(weakest, p=max((e.p for e in controls.values() if e.p is not None), default=None))


def beaten_controls(controls: Mapping[str, Estimate]) -> str:
    """A clause that names the controls that were beaten, those that were not, and those that could not be tested."""
    beaten = [CONTROL_NAMES[kind] for kind, e in controls.items() if e.verdict == "supported"]
    untested = [CONTROL_NAMES[kind] for kind, e in controls.items() if e.low is None]
    unbeaten = [CONTROL_NAMES[kind] for kind in controls if CONTROL_NAMES[kind] not in beaten + untested]
    clauses = {
        f"it beats {listed(beaten)}": beaten,
        f"it is not shown to beat {listed(unbeaten, 'or')}": unbeaten,
        f"it could not be tested against {listed(untested, 'or')}": untested,
    }
    return "; ".join(clause for clause, names in clauses.items() if names)
