"""What a trigger adds over acting as often at random, and over never acting."""

import numpy as np

from metaprobe.stats.estimate import Estimate, decide, not_tested, provided, widen
from metaprobe.stats.inputs import bootstrap
from metaprobe.stats.means import rate_change

_DRAWS, _FEW = 20000, 30


def against_random(
    fired: np.ndarray, gain: np.ndarray, groups: np.ndarray, cost: np.ndarray | None = None, inflation: float = 1.0
) -> Estimate:
    """The accuracy that acting where it fires gains, minus what a random trigger of equal cost is expected to gain.

    `gain` is each item's outcome when acted on, minus its outcome when left. `inflation` allows for a fitted trigger.
    It is supported only if the trigger also beats never acting.
    """
    if fired.all() or not fired.any():
        return not_tested(f"The trigger fired on {'every' if fired.any() else 'no'} item.", len(fired))
    spent = np.ones(len(fired)) if cost is None else cost.astype(float)

    def lead(w: np.ndarray) -> np.ndarray:
        return np.asarray((w @ (fired * gain) - w @ (fired * spent) / (w @ spent) * (w @ gain)) / w.sum(1))

    check = decide(widen(bootstrap(lead, len(fired), groups), inflation), "rate")
    # A bootstrap is too sure of a handful of changed outcomes, so the trigger must also beat nearly all random ones.
    if len(changed := gain[gain != 0]) < _FEW:
        lucky = np.random.default_rng(0).random((_DRAWS, len(changed))) < fired.mean()
        beyond_luck = bool((lucky @ changed >= fired @ gain).mean() <= 0.025)
        check = provided(check, beyond_luck, f"Acting changed only {len(changed)} outcomes, too few to rule out luck.")
    return against_never(check, fired * gain, groups)


def against_never(check: Estimate, gain: np.ndarray, groups: np.ndarray) -> Estimate:
    """`check`, provided that acting gains accuracy at all. An action that only harms is best spent on lost items."""
    over_never = decide(rate_change(gain > 0, gain < 0, groups), "rate")
    return provided(check, over_never, f"It beats a random trigger, but against never acting it gains {over_never}.")
