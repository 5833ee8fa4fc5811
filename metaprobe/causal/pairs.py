"""Items paired with donors of the other label, and estimates that allow for the items that pairs share."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import sparse
from scipy.special import stdtr, stdtrit

from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.inputs import FEWEST_GROUPS


@dataclass(frozen=True, eq=False)
class Pairs:
    """Each pair is a target, which is edited, and its donor. Both are numbers into the items' `labels` and `groups`."""

    targets: np.ndarray
    donors: np.ndarray
    labels: np.ndarray
    groups: np.ndarray
    same_topic: bool = True

    def __len__(self) -> int:
        return len(self.targets)

    def first(self, n: int | None) -> "Pairs":
        return Pairs(self.targets[:n], self.donors[:n], self.labels, self.groups, self.same_topic)

    def take(self, rows: Sequence[int] | np.ndarray) -> "Pairs":
        return Pairs(self.targets[rows], self.donors[rows], self.labels, self.groups, self.same_topic)

    @property
    def toward_donor(self) -> np.ndarray:
        """+1 where the donor has the positive label, and -1 where the target has it."""
        return np.where(self.labels[self.donors], 1.0, -1.0)

    @cached_property
    def _linked(self) -> sparse.csr_array:
        """`[pair, pair]`: 1 where two pairs have an item, or a group of items, in common."""
        codes = np.unique(self.groups, return_inverse=True)[1]
        rows, columns = np.tile(np.arange(len(self)), 2), codes[np.concatenate([self.targets, self.donors])]
        members = sparse.csr_array((np.ones(len(rows)), (rows, columns)))
        return (members @ members.T).sign()

    @cached_property
    def independent(self) -> float:
        """How many independent pairs these are worth. For clusters it is Kish's effective number."""
        return len(self) ** 2 / float(self._linked.sum()) if len(self) else 0.0

    def _covariance(self, a: np.ndarray, b: np.ndarray) -> float:
        """Of two means over the pairs, by the dyadic cluster-robust formula (Aronow, Samii and Assenova 2015)."""
        correction = self.independent / (self.independent - 1)
        return correction * float((a - a.mean()) @ (self._linked @ (b - b.mean()))) / len(self) ** 2

    @property
    def _quantile(self) -> float:
        return float(stdtrit(self.independent - 1, 0.975))

    def mean(self, values: np.ndarray) -> Estimate:
        """The mean of a value for each pair, with a t interval and a two-sided p."""
        if not len(self):
            return undefined("There is no pair of items with different labels.")
        value = float(values.mean())
        if self.independent < FEWEST_GROUPS:
            return Estimate(value, n=len(self), reason=f"An interval needs {FEWEST_GROUPS} independent pairs or more.")
        # The dyadic estimate can fall to zero or below by chance, so that of independent pairs is its floor.
        error = np.sqrt(max(self._covariance(values, values), values.var(ddof=1) / len(self)))
        p = 2 * stdtr(self.independent - 1, -abs(value) / error) if error else float(value == 0)
        return Estimate(value, value - self._quantile * error, value + self._quantile * error, len(self), p)

    def ratio(self, part: np.ndarray, whole: np.ndarray) -> Estimate:
        """The mean of `part` over that of `whole`, with Fieller's interval: the r at which `part - r * whole` is null.

        Where the whole is not shown to be above zero, the interval has no ends.
        """
        denominator = self.mean(whole)
        if denominator.value is None or denominator.value <= 0:
            return undefined("The whole is not above zero, so no share of it is defined.", len(self))
        value = float(part.mean()) / denominator.value
        if denominator.low is None or denominator.low <= 0:
            return Estimate(value, n=len(self), reason="The whole may be zero, so its share has no bounded interval.")
        # `mean` takes the larger of two variances, so the interval spans the ends that each of them gives.
        ends = [value]
        for covariance in (self._covariance, lambda a, b: np.cov(a, b)[0, 1] / len(self)):
            a, b, c = (
                x.mean() * y.mean() - self._quantile**2 * covariance(x, y)
                for x, y in ((whole, whole), (part, whole), (part, part))
            )
            half_width = np.sqrt(max(b * b - a * c, 0))
            ends += [(b - half_width) / a, (b + half_width) / a]
        return Estimate(value, min(ends), max(ends), len(self))


def pair_up(labels: np.ndarray, groups: np.ndarray, topics: Sequence[Hashable], seed: int) -> Pairs:
    """Give each item a donor of the other label and the same topic, sharing donors as little as the labels allow.

    Items of a topic that holds one label get none. Where that would be most items, topics are ignored. The order is
    random, with items that are each other's donors side by side, so the first few pairs are a fair sample.
    """
    rng = np.random.default_rng([seed, 4])
    by_topic: dict[Hashable, list[int]] = {}
    for i in rng.permutation(len(labels)).tolist():
        by_topic.setdefault(topics[i], []).append(i)
    blocks = [block for members in by_topic.values() for block in _pair_within(members, labels)]
    same_topic = sum(map(len, blocks)) >= len(labels) / 2
    if not same_topic:
        blocks = _pair_within(rng.permutation(len(labels)).tolist(), labels)
    ordered = [pair for i in rng.permutation(len(blocks)) for pair in blocks[i]]
    targets, donors = np.array(ordered, dtype=int).reshape(-1, 2).T
    return Pairs(targets, donors, labels, groups, same_topic)


def _pair_within(members: list[int], labels: np.ndarray) -> list[list[tuple[int, int]]]:
    """Blocks of (target, donor): two items that swap with each other, or a spare one of the commoner label."""
    rarer, commoner = sorted(([i for i in members if labels[i] == label] for label in (False, True)), key=len)
    if not rarer:
        return []
    mutual = [[(a, b), (b, a)] for a, b in zip(rarer, commoner, strict=False)]
    return mutual + [[(target, rarer[i % len(rarer)])] for i, target in enumerate(commoner[len(rarer) :])]
