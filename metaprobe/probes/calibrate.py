"""From scores to probabilities, fitted on validation scores."""

from collections.abc import Callable

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import expit, log_expit
from sklearn.isotonic import IsotonicRegression
from sklearn.linear_model import LogisticRegression

from metaprobe.errors import InputError
from metaprobe.probes.crossfit import Folds, Nested
from metaprobe.stats.inputs import on_host

METHODS = ("temperature", "platt", "isotonic")


def platt(scores: np.ndarray, labels: np.ndarray) -> tuple[float, float]:
    """The slope and intercept of the log-odds. A faint penalty keeps them finite where classes separate."""
    centre, scale = scores.mean(), max(scores.std(), 1e-12)
    fitted = LogisticRegression(C=100.0).fit(((scores - centre) / scale)[:, None], labels)
    slope = float(fitted.coef_[0, 0] / scale)
    return slope, float(fitted.intercept_[0] - slope * centre)


def fit_calibrator(scores: np.ndarray, labels: np.ndarray, method: str = "platt") -> Callable[[np.ndarray], np.ndarray]:
    """Fit a function from scores to probabilities, on `scores` and `labels` of items that the scorer never saw.

    `method` is "platt", "isotonic" or "temperature". The last only rescales, so its scores must be logits.
    """
    scores, labels = np.asarray(on_host(scores), dtype=float), np.asarray(on_host(labels), dtype=bool)
    if method == "isotonic":
        fitted = IsotonicRegression(y_min=0, y_max=1, out_of_bounds="clip").fit(scores, labels)
        return lambda new: fitted.predict(on_host(new))
    if method == "platt":
        slope, intercept = platt(scores, labels)
    elif method == "temperature":
        signed = np.where(labels, scores, -scores)
        best = minimize_scalar(lambda t: -log_expit(signed * np.exp(t)).sum(), bounds=(-6, 6), method="bounded")
        slope, intercept = float(np.exp(best.x)), 0.0
    else:
        raise InputError(f"Unknown calibration {method!r}. Use one of: {', '.join(METHODS)}.")
    return lambda new: expit(slope * np.asarray(on_host(new)) + intercept)


def calibrated(folds: Folds, nested: Nested, method: str = "platt") -> np.ndarray:
    """Each item's probability, from a calibrator fitted on the inner scores of the other folds."""
    rests = folds.folds != np.arange(len(nested))[:, None]
    chances = [fit_calibrator(s[rest], folds.labels[rest], method)(s) for s, rest in zip(nested, rests, strict=True)]
    return folds.held_out(np.stack(chances))
