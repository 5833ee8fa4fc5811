"""What a trigger adds over acting as often at random."""

import numpy as np

from metaprobe.stats.estimate import Estimate, decide, inconclusive, undefined, widen
from metaprobe.stats.inputs import bootstrap

_DRAWS, _FEW = 20000, 30


def against_random(
    fired: np.ndarray, gain: np.ndarray, groups: np.ndarray, cost: np.ndarray | None = None, inflation: float = 1.0
) -> Estimate:
    """The accuracy that acting where it fires gains, minus what a random trigger of equal cost is expected to gain.

    `gain` is each item's outcome when acted on, minus its outcome when left. `inflation` allows for a fitted trigger.
    """
    if fired.all() or not fired.any():
        reason = f"The trigger fired on {'every' if fired.any() else 'no'} item."
        return inconclusive(undefined(reason, len(fired)), reason)
    spent = np.ones(len(fired)) if cost is None else cost.astype(float)

    def lead(w: np.ndarray) -> np.ndarray:
        return np.asarray((w @ (fired * gain) - w @ (fired * spent) / (w @ spent) * (w @ gain)) / w.sum(1))

    estimate = decide(widen(bootstrap(lead, len(fired), groups), inflation), "rate")
    # A bootstrap is too sure of a handful of changed outcomes, so the trigger must also beat nearly all random ones.
    if estimate.verdict == "supported" and len(changed := gain[gain != 0]) < _FEW:
        lucky = np.random.default_rng(0).random((_DRAWS, len(changed))) < fired.mean()
        if (lucky @ changed >= fired @ gain).mean() > 0.025:
            return inconclusive(estimate, f"Acting changed only {len(changed)} outcomes, too few to rule out luck.")
    return estimate
