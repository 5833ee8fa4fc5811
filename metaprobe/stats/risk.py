"""A threshold with a bound on the error among the answers that it keeps, by Learn-then-Test (Angelopoulos et al.)."""

from dataclasses import dataclass

import numpy as np
from scipy import stats

from metaprobe.errors import InputError
from metaprobe.stats.estimate import Estimate
from metaprobe.stats.inputs import bootstrap

CONFIDENCE = 0.95
_COVERAGES = np.linspace(0.02, 1, 50)
_POWER = 0.8


@dataclass(frozen=True)
class Certificate:
    """Of `n` calibration answers `kept` scored at most `threshold`, and `wrong` of those were wrong."""

    max_error: float
    threshold: float
    n: int
    kept: int
    wrong: int
    confidence: float = CONFIDENCE


def check_max_error(max_error: float | None) -> None:
    if max_error is not None and not 0.001 <= max_error < 1:
        raise InputError(f"--max-error is a share from 0.001 to below 1, such as 0.1, not {max_error:g}.")


def fewest_kept(max_error: float) -> int:
    """The smallest test that can pass with two errors in it: 61 answers at 10%."""
    sizes = np.arange(3, int(10 / max_error) + 3)
    return int(sizes[stats.binom.cdf(2, sizes, max_error) <= 1 - CONFIDENCE][0])


@dataclass(frozen=True, eq=False)
class RiskCurve:
    """Rising thresholds and the error to expect under each. They are fixed before any calibration item is seen."""

    thresholds: np.ndarray
    errors: np.ndarray

    @classmethod
    def of(cls, chances: np.ndarray, wrong: np.ndarray) -> "RiskCurve":
        """From out-of-fold chances of error on the fitting items. The chances smooth the few errors among the best."""
        thresholds = np.quantile(chances, _COVERAGES, method="higher")
        kept = chances <= thresholds[:, None]
        return cls(thresholds, kept @ ((chances + wrong) / 2) / kept.sum(1))

    def sequence(self, max_error: float, n: int) -> np.ndarray:
        """The first failure ends the tests, so they start where a pass is likeliest."""
        lead = (max_error - self.errors) * np.sqrt(_COVERAGES)
        large = _COVERAGES * n >= fewest_kept(max_error)
        return self.thresholds[np.where(large, lead, -np.inf).argmax() if large.any() else -1 :]

    def needed(self, max_error: float) -> int | None:
        """About how many calibration answers give four chances in five; None if no threshold looks good enough."""
        good = self.errors < max_error
        errors, z = self.errors[good], stats.norm.ppf([CONFIDENCE, _POWER])
        spread = z[0] * np.sqrt(max_error * (1 - max_error)) + z[1] * np.sqrt(errors * (1 - errors))
        kept = np.maximum((spread / (max_error - errors)) ** 2, fewest_kept(max_error))
        return int((kept / _COVERAGES[good]).min()) if good.any() else None


def certify(curve: RiskCurve, chances: np.ndarray, wrong: np.ndarray, max_error: float) -> Certificate | None:
    """The last threshold of a fixed sequence whose exact binomial test rejects "the error is above `max_error`".

    The items must be independent draws, and have had no part in the scores' fit or in `curve`.
    """
    certificate = None
    for threshold in curve.sequence(max_error, len(chances)):
        kept = wrong[chances <= threshold]
        if stats.binom.cdf(kept.sum(), len(kept), max_error) > 1 - CONFIDENCE:
            break
        certificate = Certificate(max_error, float(threshold), len(chances), len(kept), int(kept.sum()))
    return certificate


def coverage_at(wrong: np.ndarray, scores: np.ndarray, error: float, groups: np.ndarray | None = None) -> Estimate:
    """The largest share of answers, lowest scores first, with at most this error. It is read off in hindsight."""
    order = np.argsort(scores)
    cuts = np.append(np.diff(scores[order]) > 0, True)  # a threshold cannot part equal scores

    def largest(weights: np.ndarray) -> np.ndarray:
        kept, errors = (w.cumsum(1)[:, cuts] for w in (weights[:, order], weights[:, order] * wrong[order]))
        return np.asarray(np.where(errors <= error * kept + 1e-9, kept, 0).max(1) / kept[:, -1])

    return bootstrap(largest, len(wrong), groups, tested=False)
