"""Does a signal or a behaviour track errors, beyond what needs no self-knowledge?"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from metaprobe import stats
from metaprobe.probes.crossfit import Folds, Nested
from metaprobe.stats.estimate import Estimate, decide_gain


@dataclass(frozen=True)
class Gain:
    """What a score adds to its baselines in predicting failure. The other three are AUROCs."""

    check: Estimate  # `together` − `baselines`, with a verdict
    alone: Estimate
    baselines: Estimate
    together: Estimate

    def findings(self, name: str) -> dict[str, Estimate]:
        """The three AUROCs, as `NAME.alone`, `NAME.baselines` and `NAME.together`."""
        return {f"{name}.{part}": getattr(self, part) for part in ("alone", "baselines", "together")}

    def sentence(self, score: str, baselines: str = "the text alone") -> str:
        """The three AUROCs in words, given what to call the `score` and the `baselines`."""
        return f"{score} has AUROC {self.alone}, {baselines} {self.baselines}, and both together {self.together}."


def gain_over(folds: Folds, groups: np.ndarray, score: Nested, baselines: Mapping[str, Nested]) -> Gain:
    """The held-out AUROC that `score` adds to the `baselines` together. It should rise with failure."""
    without, together = folds.combine([*baselines.values()]), folds.combine([*baselines.values(), score])
    check = decide_gain(folds.auroc(groups, together, without))
    # The combiner gains as much from a score that runs backwards.
    way = stats.rank_correlation(folds.held_out(score), folds.labels, folds.held_out(without), groups)
    if (way.high or 0) < 0:
        reason = f"The effect is reversed: given the baselines, its rank correlation with failure is {way}."
        check = replace(check, verdict="not_supported", reason=reason, qualifier="reversed")
    check = stats.provided(check, (way.low or 0) > 0, "Given the baselines, it is not shown to rise with failure.")
    return Gain(check, *(folds.auroc(groups, scores) for scores in (score, without, together)))


def agreement(
    doubt: np.ndarray, probe: np.ndarray, failed: np.ndarray, baselines: Iterable[np.ndarray], groups: np.ndarray
) -> Estimate:
    """The rank correlation of a behaviour's `doubt` with a probe's, the `baselines` held fixed, and its verdict."""
    fixed: Sequence[np.ndarray] = list(baselines)
    check = stats.decide(stats.rank_correlation(doubt, probe, fixed, groups), "correlation")
    # A fitted probe gives some chance weight to whatever the behaviour does follow. With no error signal at all, that
    # alone gave a significant agreement in a fifth of simulations. So the behaviour must track the errors too.
    truth = stats.rank_correlation(doubt, failed, fixed, groups)
    reason = (
        f"It follows the probe, but is not shown to follow the errors (partial rank correlation {truth}), so what they "
        "share may be noise in the probe's fit."
    )
    return stats.provided(check, (truth.low or 0) > 0 or stats.decide(truth, "correlation"), reason)
