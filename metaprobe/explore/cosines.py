"""Cosines between differences of class means, with the noise in those differences accounted for.

Two directions fitted on the same items share their noise, which alone gives them a cosine. So every cosine here is
between directions from different halves of the items. A direction's cosine with itself is then its reliability, and
two directions that are one signal have a cosine at their ceiling: the geometric mean of their reliabilities.
"""

from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import stats

from metaprobe.direction import SHUFFLES, shuffle_labels
from metaprobe.stats.estimate import Estimate
from metaprobe.stats.inputs import clusters

BLOCKS = 20  # of whole groups. Even ones are one half, and the jackknife leaves out each in turn
FEWEST_BLOCKS = 3  # that hold a class, in each half
Fits = Float[np.ndarray, "half fit width"]  # unit vectors: the estimate, one for each block left out, the shuffles


@dataclass(frozen=True, eq=False)
class Classes:
    labels: Bool[np.ndarray, " item"]
    groups: Int[np.ndarray, " item"]
    blocks: Int[np.ndarray, " item"]

    @property
    def enough(self) -> bool:
        cells = [(self.blocks % 2 == half) & (self.labels == label) for half in (0, 1) for label in (False, True)]
        return all(len(set(self.blocks[cell])) >= FEWEST_BLOCKS for cell in cells)

    def weights(self, seed: int) -> Float[np.ndarray, "half fit item"]:
        """Each row, applied to the activations, gives a difference of class means."""
        rng = np.random.default_rng([seed, 5])
        halves = []
        for half in (self.blocks % 2 == 0, self.blocks % 2 == 1):
            used = np.stack([half, *(half & (self.blocks != b) for b in range(BLOCKS)), *[half] * SHUFFLES])
            labels, codes = np.tile(self.labels, (len(used), 1)), clusters(self.groups[half], int(half.sum()))
            labels[-SHUFFLES:, half] = [shuffle_labels(self.labels[half], codes, rng) for _ in range(SHUFFLES)]
            high, low = used & labels, used & ~labels
            halves.append(high / high.sum(1, keepdims=True) - low / low.sum(1, keepdims=True))
        return np.stack(halves).astype(np.float32)


def fits(weights: Float[np.ndarray, "half fit item"], x: Float[np.ndarray, "item width"]) -> Fits:
    """Zero where every item has the same activation."""
    differences = weights @ (x - x[0])
    return np.asarray(differences / np.maximum(np.linalg.norm(differences, axis=2, keepdims=True), 1e-30))


def _across(a: Fits, b: Fits) -> np.ndarray:
    return np.asarray((a * b[::-1]).sum(2, dtype=float).mean(0))


def _replicates(a: Fits, b: Fits) -> np.ndarray:
    return _across(a[:, : BLOCKS + 1], b[:, : BLOCKS + 1])


def _jackknife(replicates: np.ndarray, n: int) -> Estimate:
    value, error = replicates[0], np.sqrt((BLOCKS - 1) * replicates[1:].var())
    margin = stats.t.ppf(0.975, BLOCKS - 1) * error
    p = 2 * stats.t.sf(abs(value) / error, BLOCKS - 1) if error else float(value == 0)
    return Estimate(value, max(value - margin, -1), min(value + margin, 1), n, p)


def cosine(a: Fits, b: Fits, n: int) -> Estimate:
    return _jackknife(_replicates(a, b), n)


def ceiling(a: Fits, b: Fits) -> np.ndarray:
    return np.asarray(np.sqrt(np.maximum(_replicates(a, a), 0) * np.maximum(_replicates(b, b), 0)))


def apart(a: Fits, b: Fits, n: int) -> Estimate:
    """Ceiling − |cosine|: zero if they are one signal, in either sign."""
    across = _replicates(a, b)
    return _jackknife(ceiling(a, b) - np.sign(across[0]) * across, n)


def chance(a: Fits, b: Fits) -> float:
    """The size that 95% of cosines stay within when either direction's labels are shuffled.

    Activations vary far more along some axes than others, so this is well above what random vectors would give.
    """
    nulls = [_across(a[:, -SHUFFLES:], b[:, :1]), _across(a[:, :1], b[:, -SHUFFLES:])]
    if a is b:
        nulls = [_across(a[:, -SHUFFLES:], a[:, -SHUFFLES:])]
    return float(max(np.quantile(np.abs(null), 0.95, method="higher") for null in nulls))
