"""Any scikit-learn classifier as a probe: check it, fit a seeded copy, and read its scores."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
from jaxtyping import Float
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.pipeline import Pipeline
from sklearn.utils import get_tags

from metaprobe.errors import InputError

Classifier = Any  # scikit-learn has a contract for these, and no type
_SMOOTHING = 1e-3  # a forest's probabilities reach 0 and 1, whose log-odds are infinite
_TIE_BREAK = 1e-6


def estimator_name(estimator: Classifier) -> str:
    """Its class, or that of a pipeline's last step."""
    return estimator_name(estimator[-1]) if isinstance(estimator, Pipeline) else type(estimator).__name__


def check_estimator(estimator: Classifier) -> None:
    """Raise InputError unless this is None or a classifier that can be fitted afresh in each fold."""
    if estimator is None:
        return
    try:
        # A frozen estimator ignores `fit`, even inside another. It would score the items that it was fitted on.
        frozen = any(isinstance(part, FrozenEstimator) for part in (estimator, *clone(estimator).get_params().values()))
        usable = not frozen and get_tags(estimator).estimator_type in ("classifier", None)
    except (TypeError, AttributeError, RuntimeError):
        usable = False
    if not usable or not hasattr(estimator, "fit"):
        raise InputError(
            "estimator= takes an instance of a scikit-learn classifier that can be cloned and fitted again, such as "
            f"RandomForestClassifier(), not {estimator!r}. As a flag, give the MODULE:NAME of one."
        )


def try_estimator(estimator: Classifier, items: int, width: int) -> None:
    """Fit and score once on made-up data of a training split's shape, so that a bad parameter fails at once."""
    check_estimator(estimator)
    if estimator is not None and estimator_name(estimator) != "TTPDProbe":  # which needs real statements
        labels = np.arange(max(items * 3 // 5, 30)) % 2
        x = np.random.default_rng(0).standard_normal((len(labels), width)) + labels[:, None]
        with warnings.catch_warnings(action="ignore"):
            estimator_scores(fit_copy(estimator, x, labels, seed=0), x)


def fit_copy(estimator: Classifier, x: np.ndarray, labels: np.ndarray, seed: int, **fit_params: Any) -> Classifier:
    """A fitted clone. Every `random_state` that was left at None, in a pipeline's steps too, takes the seed."""
    copy = clone(estimator)
    unseeded = [name for name, value in copy.get_params().items() if name.endswith("random_state") and value is None]
    with _as_input_error(estimator):
        copy.set_params(**dict.fromkeys(unseeded, seed % 2**32))
        copy.fit(x.astype(float), labels.astype(int), **fit_params)
    return copy


def estimator_scores(fitted: Classifier, x: Any) -> Float[np.ndarray, " item"]:
    """Its decision function, or else the log-odds of its probabilities."""
    x = np.asarray(x, dtype=float)
    with _as_input_error(fitted):
        if hasattr(fitted, "decision_function"):
            scores = fitted.decision_function(x)
        elif hasattr(fitted, "predict_proba"):
            # Smoothing alone would tie all very sure predictions, which for naive Bayes are most of them.
            chances = np.asarray(fitted.predict_proba(x), dtype=float)
            scores = np.diff(np.log(chances + _SMOOTHING) + _TIE_BREAK * np.log(chances + np.finfo(float).tiny))
        else:
            raise TypeError("It has neither predict_proba nor decision_function, and an AUROC needs scores.")
        return np.asarray_chkfinite(scores, dtype=float).reshape(len(x))


def linear_form(fitted: Classifier, x: Float[np.ndarray, "item width"]) -> tuple[np.ndarray, float] | None:
    """Weights and a bias that give its scores from raw activations, or None if it is not linear.

    They are measured and not read off `coef_`, so they take in a pipeline's scaling and projections.
    """
    scores = estimator_scores(fitted, x)
    with suppress(InputError):  # a linear estimator takes any input
        # Only a linear score extrapolates exactly, along the line from each item through the next.
        extrapolated = estimator_scores(fitted, 3 * x - 2 * np.roll(x, 1, axis=0))
        if np.abs(extrapolated - (3 * scores - 2 * np.roll(scores, 1))).max() <= 1e-6 * np.abs(scores).max():
            weights = estimator_scores(fitted, x[0] + np.eye(x.shape[1])) - scores[0]
            return weights, float(np.mean(scores - x @ weights))
    return None


@contextmanager
def _as_input_error(estimator: Classifier) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError) as error:
        raise InputError(f"{estimator_name(estimator)} cannot serve as a probe here. {error}") from error
