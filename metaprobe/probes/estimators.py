"""Probes as scikit-learn estimators. Scaling lives inside each, and `coef_` is in raw activation coordinates."""

import warnings
from typing import Any, Self

import numpy as np
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.covariance import ledoit_wolf
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from metaprobe.probes.solver import fit_one
from metaprobe.stats.inputs import on_host


class _Binary(ClassifierMixin, BaseEstimator):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _training(self, X: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
        X, y = validate_data(self, on_host(X), on_host(y), dtype=np.float64)
        check_classification_targets(y)
        self.classes_ = np.unique(y)
        if len(self.classes_) != 2:
            raise ValueError(
                f"Only binary classification is supported. The labels hold {len(self.classes_)} class(es)."
            )
        return X, y == self.classes_[1]

    def _checked(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return np.asarray(validate_data(self, on_host(X), dtype=np.float64, reset=False))

    def predict_proba(self, X: Any) -> np.ndarray:
        """The chance of each of `classes_`, for each row of `X`."""
        z = self.decision_function(X)
        return np.stack([expit(-z), expit(z)], axis=1)

    def predict(self, X: Any) -> np.ndarray:
        """The likelier class, for each row of `X`."""
        positive = self.decision_function(X) > 0
        return np.asarray(self.classes_[positive.astype(int)])


class _Linear(_Binary):
    def _set(self, weights: np.ndarray, bias: float) -> Self:
        self.coef_, self.intercept_ = weights[None], np.array([bias])
        return self

    @property
    def direction_(self) -> np.ndarray:
        """The unit vector, in raw activation coordinates, along which the positive class's score rises."""
        return np.asarray(self.coef_[0] / np.linalg.norm(self.coef_))

    def decision_function(self, X: Any) -> np.ndarray:
        """The log-odds of the positive class, for each row of `X`."""
        return np.asarray(self._checked(X) @ self.coef_[0] + self.intercept_[0])


class LogisticProbe(_Linear):
    """L2 logistic regression on standardised activations. `C` is the inverse of the penalty's strength."""

    def __init__(self, C: float = 0.01) -> None:
        self.C = C

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to the activations `X` and the binary labels `y`."""
        return self._set(*fit_one(*self._training(X, y), self.C))


class MassMeanProbe(_Linear):
    """The difference of class means, with the threshold midway between them (Marks and Tegmark).

    `whiten` multiplies it by the inverse within-class covariance. That is shrunk (Ledoit-Wolf), since activations are
    usually wider than the data are long.
    """

    def __init__(self, whiten: bool = False) -> None:
        self.whiten = whiten

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to the activations `X` and the binary labels `y`."""
        X, y = self._training(X, y)
        high, low = X[y].mean(0), X[~y].mean(0)
        weights, within = high - low, X - np.where(y[:, None], high, low)
        if self.whiten:
            scale = np.maximum(within.std(0), 1e-12)
            covariance = ledoit_wolf(within / scale, assume_centered=True)[0] + 1e-9 * np.eye(len(scale))
            weights = np.linalg.solve(covariance, weights / scale) / scale
        # Scaled so that the score is a log-odds ratio if projections are normal with one variance.
        weights = weights * (weights @ (high - low)) / max(np.var(within @ weights), 1e-24)
        return self._set(weights, float(-weights @ (high + low) / 2))


class TTPDProbe(_Linear):
    """Truth and polarity directions (Bürger et al.), for statements that come both affirmed and negated."""

    def fit(self, X: Any, y: Any, negated: Any = None, datasets: Any = None) -> Self:
        """Fit to the activations `X` of statements, and their truth `y`.

        `negated` marks the negated statements, and both kinds are needed. `datasets` names each statement's dataset.
        Each kind is centred apart, within each dataset.
        """
        X, y = self._training(X, y)
        negated = np.zeros(len(y), dtype=bool) if negated is None else np.asarray(on_host(negated), dtype=bool)
        if negated.all() or not negated.any():
            raise ValueError("TTPD needs both affirmed and negated statements: pass negated= to fit.")
        sets = (
            2 * np.unique(np.zeros(len(y)) if datasets is None else on_host(datasets), return_inverse=True)[1] + negated
        )
        centred = X.copy()
        for number in np.unique(sets):
            centred[sets == number] -= X[sets == number].mean(0)
        truth, polarity = np.where(y, 1.0, -1.0), np.where(negated, -1.0, 1.0)
        self.general_, self.polarity_sensitive_ = np.linalg.lstsq(np.stack([truth, truth * polarity], 1), centred)[0]
        # Polarity is separable, where an unpenalised fit has no optimum; a light penalty gives it one.
        self.polarity_ = fit_one(X, ~negated, 1.0)[0]
        plane = np.stack([self.general_, self.polarity_], axis=1)
        weights, bias = fit_one(X @ plane, y, 100.0)
        return self._set(plane @ weights, bias)


class MLPProbe(_Binary):
    """The non-linear reference of Azaria and Mitchell. It has no direction.

    It has layers of the widths in `hidden`, and trains for `epochs`. `random_state` seeds its weights and batches.
    """

    def __init__(self, hidden: tuple[int, ...] = (256, 128, 64), epochs: int = 5, random_state: int = 0) -> None:
        self.hidden, self.epochs, self.random_state = hidden, epochs, random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Fit to the activations `X` and the binary labels `y`."""
        X, y = self._training(X, y)
        self.scaler_ = StandardScaler().fit(X)
        network = MLPClassifier(
            self.hidden, batch_size=min(32, len(y)), max_iter=self.epochs, random_state=self.random_state
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # the epochs are fixed on purpose
            self.network_ = network.fit(self.scaler_.transform(X).astype(np.float32), y)
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The logit for each row of `X`. The network's float32 probabilities would tie at 0 and 1."""
        checked = self._checked(X)
        hidden = self.scaler_.transform(checked)
        for i, (weights, bias) in enumerate(zip(self.network_.coefs_, self.network_.intercepts_, strict=True)):
            hidden = (np.maximum(hidden, 0) if i else hidden) @ weights + bias
        return np.asarray(hidden[:, 0])
