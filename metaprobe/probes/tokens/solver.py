"""Many logistic probes at once, in passes over activations that stay on disk."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float
from scipy.optimize import minimize
from scipy.special import expit

from metaprobe.probes.tokens.states import TokenStates
from metaprobe.probes.tokens.table import first_rows
from metaprobe.stats.splits import FOLDS

Solution = Float[np.ndarray, "width_and_bias column"]
_CURVATURE = 0.15  # of the logistic loss, about, in a fit that has learnt something
_CORRELATED_TOKENS = 8192  # enough for the correlations, which only speed up the search
_PASSES, _SPAN_PASSES = 60, 20
_TOLERANCE = 1e-5  # the relative fall in the loss at which the search stops


@dataclass(frozen=True, eq=False)
class LayerSolver:
    """Fits probes of one layer. Each column has its training folds and its penalty.

    A column minimises the mean loss, in which both classes weigh the same, plus half its penalty times the squared
    length of its weights. Features are standardised over all the tokens, which takes no label.
    """

    states: TokenStates
    layer: int

    @cached_property
    def _moments(self) -> tuple[np.ndarray, np.ndarray]:
        n = len(self.states.table)
        mean = sum(x.sum(0, dtype=float) for _, x in self.states.chunks(self.layer)) / n
        squares = sum(np.square(x - mean).sum(0) for _, x in self.states.chunks(self.layer))
        scale = np.sqrt(squares / n)
        return np.asarray(mean), np.where(scale > 1e-6 * scale.max(), scale, np.inf)

    @cached_property
    def _principal(self) -> tuple[np.ndarray, np.ndarray]:
        (mean, scale), step = self._moments, -(-len(self.states.table) // _CORRELATED_TOKENS)
        sample = np.concatenate(
            [((x[::step] - mean) / scale).astype(np.float32) for _, x in self.states.chunks(self.layer)]
        )
        variances, axes = np.linalg.eigh((sample.T @ sample).astype(float) / len(sample))
        return variances.clip(0), axes

    def raw(self, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
        """Weights on the activations as they are, and the biases that give the mean token a score of 0."""
        mean, scale = self._moments
        weights = solution[:-1] / scale[:, None]
        return weights, -mean @ weights

    def scores(self, solution: Solution) -> Float[np.ndarray, "token column"]:
        weights, biases = self.raw(solution)
        return np.asarray(self.states.project(self.layer, weights) + biases.astype(np.float32))

    def fit(
        self, trains_on: Bool[np.ndarray, "fold column"], penalties: np.ndarray, span_max_from: Solution | None = None
    ) -> Solution:
        """Under a loss on each token. From such a fit as `span_max_from`, half the loss is on each span's maximum."""
        table, (mean, scale), (variances, axes) = self.states.table, self._moments, self._principal
        centre, folds, wrong = mean.astype(np.float32), table.folds[table.reply], table.wrong
        firsts = first_rows(table.span)
        token_shares = _class_shares(folds, wrong, table.weights, trains_on)
        span_shares = _class_shares(folds[firsts], wrong[firsts], table.weights[firsts], trains_on)
        # In these coordinates the loss curves about equally in every direction, so a few passes reach its floor.
        stretch = np.vstack([_CURVATURE * variances[:, None] + penalties, np.full(len(penalties), _CURVATURE)]) ** -0.5

        def solution_at(point: np.ndarray) -> Solution:
            stretched = point.reshape(stretch.shape) * stretch
            return np.vstack([axes @ stretched[:-1], stretched[-1]])

        def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
            solution = solution_at(point)
            weights, bias = (solution[:-1] / scale[:, None]).astype(np.float32), solution[-1].astype(np.float32)
            total, gradient = float((penalties * np.square(solution[:-1])).sum() / 2), np.zeros_like(solution)
            for rows, x in self.states.chunks(self.layer):
                x -= centre
                z, labels, mass = x @ weights + bias, wrong[rows].astype(int), table.weights[rows, None]
                loss, slope = _logistic(z, labels, token_shares[folds[rows], labels] * mass)
                if span_max_from is not None:
                    span_loss, span_slope = _span_max(
                        z, labels, span_shares[folds[rows], labels] * mass, table.span[rows]
                    )
                    loss, slope = (loss + span_loss) / 2, (slope + span_slope) / 2
                total += loss
                gradient += np.vstack([x.T @ slope, slope.sum(0)])
            along_axes = axes.T @ (gradient[:-1] / scale[:, None] + penalties * solution[:-1])
            return total, (np.vstack([along_axes, gradient[-1]]) * stretch).ravel()

        start, passes = np.zeros_like(stretch), _PASSES
        if span_max_from is not None:
            start, passes = np.vstack([axes.T @ span_max_from[:-1], span_max_from[-1]]) / stretch, _SPAN_PASSES
        options = {"maxfun": passes, "ftol": _TOLERANCE, "maxcor": 6}
        return solution_at(minimize(objective, start.ravel(), jac=True, method="L-BFGS-B", options=options).x)


def _class_shares(
    folds: np.ndarray, wrong: np.ndarray, weights: np.ndarray, trains_on: np.ndarray
) -> Float[np.ndarray, "fold class column"]:
    """What a row of weight 1 counts for in each column, so that each class has half of the whole."""
    totals = np.bincount(2 * folds + wrong, weights, 2 * FOLDS).reshape(FOLDS, 2)
    return np.asarray(trains_on[:, None] / (2 * totals.T @ trains_on), dtype=np.float32)


def _logistic(z: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> tuple[float, np.ndarray]:
    """The weighted loss of these log-odds, and its slope in each."""
    y = labels[:, None].astype(np.float32)
    losses = np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z))) - y * z
    return float((weights * losses).sum(dtype=float)), weights * (expit(z) - y)


def _span_max(z: np.ndarray, labels: np.ndarray, weights: np.ndarray, spans: np.ndarray) -> tuple[float, np.ndarray]:
    """As `_logistic`, of each span's highest token alone. A wrong name may show only at its last piece."""
    firsts, own = first_rows(spans), spans - spans[0]
    highest = np.maximum.reduceat(z, firsts)
    loss, slope = _logistic(highest, labels[firsts], weights[firsts])
    is_highest = (z == highest[own]).astype(np.float32)
    return loss, is_highest * (slope / np.add.reduceat(is_highest, firsts))[own]
