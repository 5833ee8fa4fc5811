"""Ranking latents on training items, and testing the winner on held-out ones and against a permutation null."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from jaxtyping import Bool, Float
from scipy import sparse
from scipy.stats import norm

from metaprobe import stats
from metaprobe.stats.estimate import Estimate, decide, inconclusive, independent_difference, undefined

PERMUTATIONS = 199
FEWEST_PER_CLASS = 10  # training items of a type
FIRES, MOST_FREQUENT = 1e-6, 0.02
Statistic = Callable[[sparse.csr_array, np.ndarray], np.ndarray]


@dataclass(frozen=True, eq=False)
class Contrast:
    """Two classes of items, within each of several types."""

    labels: Bool[np.ndarray, " item"]
    types: np.ndarray
    train: Bool[np.ndarray, " item"]
    groups: np.ndarray
    seed: int

    @cached_property
    def used_types(self) -> list[str]:
        """Those with enough of both classes to rank on. Held-out labels have no say."""
        labels = {str(kind): self.labels[self.train & (self.types == kind)] for kind in sorted(set(self.types))}
        return [kind for kind, y in labels.items() if np.bincount(y, minlength=2).min() >= FEWEST_PER_CLASS]

    @property
    def test(self) -> Bool[np.ndarray, " item"]:
        return np.asarray(~self.train & np.isin(self.types, self.used_types))

    def scores(self, latents: sparse.csr_array, statistic: Statistic) -> Float[np.ndarray, "sign labelling latent"]:
        """The minimum over types, for the positive class and for the negative. Labelling 0 is the true one, and the
        others are shuffled within types, alike for every SAE."""
        rng = np.random.default_rng([self.seed, 6])
        worst = np.full((2, 1 + PERMUTATIONS, latents.shape[1]), np.inf, "f4")
        for kind in self.used_types:
            rows = np.flatnonzero(self.train & (self.types == kind))
            shuffles = [rng.permutation(self.labels[rows]) for _ in range(PERMUTATIONS)]
            scores = statistic(latents[rows], np.stack([self.labels[rows], *shuffles]))
            np.minimum(worst, np.stack([scores, -scores]), out=worst)
        return worst


def _class_means(x: sparse.csr_array, labellings: np.ndarray) -> list[np.ndarray]:
    return [(x.T @ (members / members.sum(1, keepdims=True)).T).T for members in (labellings, ~labellings)]


def separation(latents: sparse.csr_array, labellings: np.ndarray) -> np.ndarray:
    """How often each latent fires on positives − how often it fires on negatives."""
    positive, negative = _class_means((latents > FIRES).astype(float), labellings)
    return np.asarray(positive - negative)


def welch_t(latents: sparse.csr_array, labellings: np.ndarray) -> np.ndarray:
    x, counts = latents.astype(float), (labellings[0].sum(), (~labellings[0]).sum())
    means, squares = _class_means(x, labellings), _class_means(x.power(2), labellings)
    error = sum(np.maximum(s - m**2, 0) / (n - 1) for m, s, n in zip(means, squares, counts, strict=True))
    # The floor keeps a constant latent's rounding error from scoring.
    return np.asarray((means[0] - means[1]) / np.sqrt(error + 1e-12 * (squares[0] + squares[1]) + 1e-300))


def held_out_separation(contrast: Contrast, fires: np.ndarray, positive: bool) -> dict[str, Estimate]:
    """By type, and under "" their minimum. That is above zero only if all are, so its lower end is their lowest."""
    by_type = {}
    for kind in contrast.used_types:
        among = ~contrast.train & (contrast.types == kind)
        rates = (stats.rate(fires[among & (contrast.labels == label)]) for label in (positive, not positive))
        by_type[kind] = independent_difference(*rates)
    known = [(e.value, e.low, e.high) for e in by_type.values() if e.value is not None and e.high is not None]
    if len(known) < len(by_type):
        return by_type | {"": undefined("A type has no held-out entities of one class.")}
    value, low, _ = np.min(np.array(known), axis=0)
    # Any type's upper end bounds the minimum, so the choice among them is paid for (Bonferroni).
    widening = norm.ppf(1 - 0.025 / len(known)) / norm.ppf(0.975)
    high = min(1.0, *(v + widening * (h - v) for v, _, h in known))
    return by_type | {"": Estimate(value, low, high, int(contrast.test.sum()))}


def together(contrast: Contrast, fires: Bool[np.ndarray, "item candidate"], positive: bool) -> list[int]:
    """Candidates are added while "any of them fires" separates the training items better, by 0.02 or more."""

    def score(chosen: Sequence[int]) -> float:
        any_fires, in_class = fires[:, chosen].max(1), contrast.labels == positive
        rows = (contrast.train & (contrast.types == kind) for kind in contrast.used_types)
        return min(float(any_fires[r & in_class].mean() - any_fires[r & ~in_class].mean()) for r in rows)

    chosen = [0]
    while score(best := max(([*chosen, i] for i in range(fires.shape[1])), key=score)) >= score(chosen) + 0.02:
        chosen = best
    return chosen


def verdict(held_out: Estimate, null: Estimate, scale: str, chance: float = 0.0) -> Estimate:
    """A latent is claimed only if it holds on new items and beat the best latent under shuffled labels."""
    moved = {name: x - chance for name in ("value", "low", "high") if (x := getattr(held_out, name)) is not None}
    decided = decide(replace(held_out, **moved), scale)
    estimate = replace(held_out, verdict=decided.verdict, reason=decided.reason, qualifier=decided.qualifier, p=null.p)
    if estimate.verdict == "supported" and (null.p is None or null.p > 0.05):
        reason = "It holds on held-out items, but the best latent under shuffled labels ranks as well."
        return inconclusive(estimate, reason)
    return estimate


def like_frequency(frequency: np.ndarray, latent: int, eligible: np.ndarray, count: int, seed: int) -> list[int]:
    """Latents that fire about as often. The nearest 40 come in a random order, then the rest by nearness."""
    rng = np.random.default_rng([seed, 7, latent])
    pool = rng.permutation(np.flatnonzero(eligible & (frequency > 0) & (np.arange(len(frequency)) != latent)))
    nearest = pool[np.argsort(np.abs(np.log(frequency[pool] / max(frequency[latent], 1e-9))), kind="stable")]
    return [*rng.permutation(nearest[:40]).tolist(), *nearest[40:].tolist()][:count]
