"""Many L2 logistic regressions on one matrix, solved together.

Each column has its own training rows, scaling, penalty and stopping point, and the others touch it only by
rounding. The matrix is shared, so a whole layer's folds and penalties cost a few dozen matrix products.
"""

from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float, Shaped
from numpy.typing import ArrayLike
from scipy.special import expit
from torch import Tensor

_NEWTON_STEPS, _CG_STEPS, _HALVINGS = 40, 60, 20
_RANK = 64
_MANY = 4  # items for each feature


def centred(x: Float[Tensor, "item width"]) -> Float[Tensor, "item width"]:
    """A mere shift, which keeps float32 accurate beside huge activations. One wild test row would drag a mean away."""
    return x - x[:: max(len(x) // 32, 1)].median(0).values


@np.errstate(divide="ignore", invalid="ignore")  # in columns that have stopped, and are masked
def fit_logistic(
    features: Float[Tensor, "item width"],
    labels: Shaped[np.ndarray, " item"],
    masks: Bool[np.ndarray, "item column"],
    penalties: ArrayLike,
    start: Float[np.ndarray, "width_and_bias column"] | None = None,
    tolerance: float = 2e-3,
) -> tuple[Float[np.ndarray, "item column"], Float[np.ndarray, "width_and_bias column"]]:
    """Scikit-learn's objective on features standardised over each column's training rows, by Newton's method.

    Returns every item's logit without the intercept, and the solution, which can `start` the next layer.
    """
    # In numpy, whose products of this shape are as fast as torch's on Intel processors and twice as fast on AMD's.
    x = centred(features).numpy()
    y, masks, c = (np.asarray(given, dtype=x.dtype) for given in (labels[:, None], masks, penalties))
    mean, scale = _standardising(x, masks)
    penalty = np.vstack([np.tile(1 / c, (x.shape[1], 1)), np.full_like(c, 1e-6)])
    leading = _leading(x, scale.min(1))
    forward, backward = partial(_forward, x, mean, scale), partial(_backward, x, mean, scale)

    def loss(w: np.ndarray, z: np.ndarray) -> np.ndarray:
        each = np.maximum(z, 0) + np.log1p(np.exp(-np.abs(z))) - y * z
        return np.asarray((masks * each).sum(0, dtype=float) + (penalty * np.square(w)).sum(0, dtype=float) / 2)

    w, z = np.zeros_like(penalty), np.zeros_like(masks)
    enough = tolerance * np.linalg.norm(backward(masks * (0.5 - y)), axis=0)
    if start is not None:
        w = np.where(loss(start, forward(start)) < loss(w, z), start, w)
        z = forward(w)
    for _ in range(_NEWTON_STEPS):
        p = expit(z)
        gradient = backward(masks * (p - y)) + penalty * w
        size = np.linalg.norm(gradient, axis=0)
        if not (active := size > enough).any():
            break
        curvature = masks * p * (1 - p)
        goal = np.square(np.maximum(0.1 * size, enough / 2))  # only as far as this step deserves
        step = _newton_step(x, leading, -gradient * active, goal, mean, scale, curvature, penalty, c)
        move, length, current = forward(step), np.ones_like(c), loss(w, z)
        for _ in range(_HALVINGS):
            if not (worse := loss(w + length * step, z + length * move) > current * (1 + 1e-6)).any():
                break
            length = np.where(worse, length / 2, length)
        w, z = w + length * step, z + length * move
    return z - w[-1], w


def fit_one(features: Float[np.ndarray, "item width"], labels: np.ndarray, c: float) -> tuple[np.ndarray, float]:
    """One such regression on all rows, to a close tolerance, as weights and a bias for the raw features."""
    if not c > 0:
        raise ValueError(f"C must be above 0, not {c}.")
    x, everything = torch.from_numpy(features.copy()), np.ones((len(features), 1), dtype=bool)
    logits, solution = fit_logistic(x, labels, everything, [c], tolerance=1e-6)
    weights = (solution[:-1] * _standardising(centred(x).numpy(), everything.astype(features.dtype))[1])[:, 0]
    return weights, float(np.mean(logits[:, 0] - features @ weights) + solution[-1, 0])


@np.errstate(divide="ignore", invalid="ignore")
def _standardising(x: np.ndarray, masks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each feature's mean over each column's training rows, and the inverse of its standard deviation."""
    counts = np.maximum(masks.sum(0), 1)
    mean, square = x.T @ masks / counts, np.square(x).T @ masks / counts
    variance = square - np.square(mean)
    # A constant feature gets no weight. Nor does one that only rounding moves, which scaling would make as loud as any.
    varies = (variance > 1e-5 * square) & (variance > 1e-24 * variance.max(0))
    return mean, np.where(varies, variance**-0.5, 0)


def _forward(x: np.ndarray, mean: np.ndarray, scale: np.ndarray, w: np.ndarray) -> np.ndarray:
    raw = w[:-1] * scale
    return np.asarray(x @ raw + (w[-1] - _dot(raw, mean)))


def _backward(x: np.ndarray, mean: np.ndarray, scale: np.ndarray, r: np.ndarray) -> np.ndarray:
    total = r.sum(0)
    return np.vstack([((r.T @ x).T - mean * total) * scale, total])


def _newton_step(
    x: np.ndarray,
    leading: tuple[np.ndarray, np.ndarray],
    residual: np.ndarray,
    goal: np.ndarray,
    *by_column: np.ndarray,
) -> np.ndarray:
    """Conjugate gradients, until each column's squared residual is within its goal.

    A column that is done leaves the products: the strongly penalised ones need a fraction of the others' steps.
    """
    step, columns = np.zeros_like(residual), np.arange(len(goal))
    search, energy = np.zeros_like(residual), np.ones_like(goal)
    for _ in range(_CG_STEPS):
        if not (going := _dot(residual, residual) > goal).any():
            break
        if not going.all():
            columns, goal, residual, search, energy = (a[..., going] for a in (columns, goal, residual, search, energy))
            by_column = tuple(a[..., going] for a in by_column)
        mean, scale, curvature, penalty, c = by_column
        eased = _precondition(*leading, curvature.sum(0), c, residual)
        energy, before = _dot(residual, eased), energy
        search = eased + energy / before * search
        bent = _backward(x, mean, scale, curvature * _forward(x, mean, scale, search)) + penalty * search
        length = energy / _dot(search, bent)
        step[:, columns] += length * search
        residual = residual - length * bent
    return step


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.asarray(np.einsum("ij,ij->j", a, b))


def _leading(x: Float[np.ndarray, "item width"], scale: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Roughly, the directions of most variance and that variance, least first: what slows the solver.

    With many items the penalty is weak beside the data, so that even small directions do. Then all are found.
    """
    x = x * scale
    if len(x) >= _MANY * x.shape[1]:
        lengths = np.sqrt(np.einsum("ij,ij->i", x, x))
        x *= np.fmin(4 * np.median(lengths) / lengths, 1)[:, None]  # beside one wild row, the rest would round away
        spectrum, basis = np.linalg.eigh(x.T @ x / len(x))
        return basis, np.maximum(spectrum, 0)
    basis = np.linalg.qr(x.T @ (x @ x[:: max(len(x) // _RANK, 1)][:_RANK].T))[0]
    projected = x @ basis
    spectrum, rotation = np.linalg.eigh(projected.T @ projected / len(x))
    return basis @ rotation, np.maximum(spectrum, 0)


def _precondition(
    basis: np.ndarray, spectrum: np.ndarray, curvature: np.ndarray, c: np.ndarray, residual: np.ndarray
) -> np.ndarray:
    """An approximate inverse of each column's Hessian. It sets how fast the solution is reached, and not where."""
    along = curvature * spectrum[:, None] + 1 / c
    weights = residual[:-1] / along[0] + basis @ ((basis.T @ residual[:-1]) * (1 / along - 1 / along[0]))
    return np.vstack([weights, residual[-1] / np.maximum(curvature, 1e-6)])
