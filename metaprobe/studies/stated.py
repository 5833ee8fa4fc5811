"""Stated confidence against outcomes, and against the probe. NaN is a reply with no confidence in it."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logit

from metaprobe import stats
from metaprobe.probes.calibrate import fit_calibrator
from metaprobe.report import Series
from metaprobe.report.build import estimate_series
from metaprobe.stats.calibration import reliability
from metaprobe.stats.estimate import Estimate, undefined, widen


@dataclass(frozen=True, eq=False)
class Stated:
    """The items on which a confidence was stated."""

    confidence: np.ndarray
    right: np.ndarray
    groups: np.ndarray
    given: np.ndarray  # which of all the items those are

    @classmethod
    def of(cls, confidence: np.ndarray, right: np.ndarray, groups: np.ndarray) -> "Stated":
        given = ~np.isnan(confidence)
        return cls(confidence[given], right[given], groups[given], given)

    @property
    def skip_reason(self) -> str | None:
        """Why it cannot tell items apart, if so."""
        if not self.given.any():
            return f"None of the {len(self.given):,} replies states a confidence."
        return f"It always states {self.confidence[0]:.0%}." if np.ptp(self.confidence) < 1e-6 else None

    @property
    def auroc(self) -> Estimate:
        return (
            undefined(self.skip_reason, len(self.right))
            if self.skip_reason
            else stats.auroc(self.right, self.confidence, self.groups)
        )

    @property
    def overconfidence(self) -> Estimate:
        return stats.mean(self.confidence - self.right, self.groups)

    @property
    def mean(self) -> Estimate:
        return replace(stats.mean(self.confidence, self.groups), p=None)

    def calibration(self, folds: np.ndarray) -> dict[str, Estimate]:
        """As stated, with a temperature, and a constant. The last two are fitted on the other folds."""
        forecasts, folds = {"": self.confidence}, folds[self.given]
        if len(set(folds)) > 1:
            logits, scaled, constant = logit(np.clip(self.confidence, 0.005, 0.995)), *np.empty((2, len(folds)))
            for k in set(folds):
                scaled[folds == k] = fit_calibrator(logits[folds != k], self.right[folds != k], "temperature")(
                    logits[folds == k]
                )
                constant[folds == k] = self.right[folds != k].mean()
            forecasts |= {".temperature": scaled, ".constant": constant}
        found = {f"brier{name}": stats.brier(self.right, p, self.groups) for name, p in forecasts.items()}
        return found | {
            f"ece{name}": stats.expected_calibration_error(self.right, p, self.groups)
            for name, p in forecasts.items()
            if name != ".constant"
        }

    def reliability(self, label: str) -> Series:
        bins = reliability(self.right, self.confidence)
        return estimate_series(label, [x for x, _ in bins], [rate for _, rate in bins])

    def against(self, chances: np.ndarray, inflation: float) -> dict[str, Estimate]:
        """`chances` are the probe's, of error. The two part where one is above its own median and the other is not."""
        if self.skip_reason:
            return dict.fromkeys(
                ("probe_minus_words", "parted", "probe_right_when_parted"), undefined(self.skip_reason)
            )
        probe = -chances[self.given]
        words = self.confidence > np.median(self.confidence)
        words = words if words.any() else self.confidence >= np.median(self.confidence)
        sure = probe > np.quantile(probe, 1 - words.mean())
        parted = sure != words
        return {
            "probe_minus_words": widen(stats.compare_auroc(self.right, probe, self.confidence, self.groups), inflation),
            "parted": stats.rate(parted, self.groups),
            "probe_right_when_parted": stats.rate((sure == self.right)[parted], self.groups[parted]),
        }
