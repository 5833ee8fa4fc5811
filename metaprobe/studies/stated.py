"""Verbalised confidence against outcomes, and against the probe. NaN is a reply with no confidence in it."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logit

from metaprobe import stats
from metaprobe.probes.calibrate import fit_calibrator
from metaprobe.report import Series, estimate_series
from metaprobe.stats import Estimate
from metaprobe.stats.calibration import reliability
from metaprobe.studies.context import Study


@dataclass(frozen=True, eq=False)
class Stated:
    """The items on which a confidence was stated."""

    confidence: np.ndarray
    right: np.ndarray
    groups: np.ndarray
    given: np.ndarray  # which of all the items those are

    @classmethod
    def of(cls, confidence: np.ndarray, right: np.ndarray, groups: np.ndarray) -> "Stated":
        """From every item's confidence, outcome and group."""
        given = ~np.isnan(confidence)
        return cls(confidence[given], right[given], groups[given], given)

    @property
    def skip_reason(self) -> str | None:
        """Why it cannot tell items apart, if so."""
        if not self.given.any():
            return f"None of the {len(self.given):,} replies states a confidence."
        return f"It always states {self.confidence[0]:.0%}." if np.ptp(self.confidence) < 1e-6 else None

    def require_spread(self, study: Study, name: str) -> None:
        """End the `study`'s block unless it states confidences that differ. `name` tells this ability from others."""
        study.require(f"states_confidence.{name}", stats.rate(self.given), not self.skip_reason, self.skip_reason or "")

    @property
    def auroc(self) -> Estimate:
        if self.skip_reason:
            return stats.undefined(self.skip_reason, len(self.right))
        return stats.auroc(self.right, self.confidence, self.groups)

    @property
    def overconfidence(self) -> Estimate:
        return stats.mean(self.confidence - self.right, self.groups)

    @property
    def mean(self) -> Estimate:
        return replace(stats.mean(self.confidence, self.groups), p=None)

    def calibration(self, folds: np.ndarray | None = None) -> dict[str, Estimate]:
        """Brier score and ECE. With `folds`, also of temperature scaling and a constant, fitted on the other folds."""
        forecasts = {"": self.confidence}
        if folds is not None and len(set(folds := folds[self.given])) > 1:
            logits = logit(np.clip(self.confidence, 0.005, 0.995))
            scaled, constant = np.empty((2, len(folds)))
            for fold in set(folds):
                train = folds != fold
                scaled[~train] = fit_calibrator(logits[train], self.right[train], "temperature")(logits[~train])
                constant[~train] = self.right[train].mean()
            forecasts |= {".temperature": scaled, ".constant": constant}
        findings = {f"brier{name}": stats.brier(self.right, p, self.groups) for name, p in forecasts.items()}
        forecasts.pop(".constant", None)
        for name, p in forecasts.items():
            findings[f"ece{name}"] = stats.expected_calibration_error(self.right, p, self.groups)
        return findings

    def reliability(self, label: str) -> Series:
        """The reliability diagram's line."""
        bins = reliability(self.right, self.confidence)
        return estimate_series(label, [x for x, _ in bins], [rate for _, rate in bins])

    def against(self, chances: np.ndarray, inflation: float) -> dict[str, Estimate]:
        """Compare with a probe's `chances` of error. The two part where only one of them is above its median."""
        if reason := self.skip_reason:
            return dict.fromkeys(("probe_minus_words", "parted", "probe_right_when_parted"), stats.undefined(reason))
        probe, median = -chances[self.given], np.median(self.confidence)
        says_sure = self.confidence > median if self.confidence.max() > median else self.confidence >= median
        probe_sure = probe > np.quantile(probe, 1 - says_sure.mean())
        parted = probe_sure != says_sure
        lead = stats.compare_auroc(self.right, probe, self.confidence, self.groups)
        return {
            "probe_minus_words": stats.widen(lead, inflation),
            "parted": stats.rate(parted, self.groups),
            "probe_right_when_parted": stats.rate((probe_sure == self.right)[parted], self.groups[parted]),
        }


def probe_beats_words(lead: Estimate, probe: Estimate) -> Estimate:
    """The verdict on a probe's `lead` in AUROC. Chance beats words that run backwards, so `probe` must beat it."""
    return stats.provided(stats.decide(lead, "auroc"), stats.above_chance(probe), "The probe is not above chance.")
