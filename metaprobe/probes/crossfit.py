"""Nested cross-fitting over five group folds.

For each outer fold, every item gets a score from a fit that saw neither that fold nor the item's own. Choices,
calibration and combiners for the fold use those inner scores, so no label reaches anything that scores its item.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from itertools import combinations_with_replacement, product
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from threadpoolctl import ThreadpoolController
from torch import Tensor

from metaprobe.probes.solver import centred, fit_logistic
from metaprobe.stats.estimate import Estimate, widen
from metaprobe.stats.ranks import auroc, auroc_influence, compare_auroc, point_auroc
from metaprobe.stats.splits import FOLDS

Nested = Float[np.ndarray, "outer item"]
Key = TypeVar("Key", bound=Hashable)
PENALTIES = (0.001, 0.01, 0.1)  # scikit-learn's C, on standardised activations
FEWEST_PER_CLASS = 10
# Leaving out outer fold i and inner fold j is the same fit as the reverse: 15 fits serve for 25.
_LEFT_OUT = list(combinations_with_replacement(range(FOLDS), 2))
_FIT = np.array([[_LEFT_OUT.index((min(i, j), max(i, j))) for j in range(FOLDS)] for i in range(FOLDS)])
_thread_pools = cache(ThreadpoolController)  # making one searches every loaded library


@dataclass(frozen=True)
class Candidate:
    at: str | int
    layer: int
    method: str  # "logistic", "mass_mean", or "direction" for one fitted elsewhere, or an estimator's class
    c: float | None = None


@dataclass(frozen=True, eq=False)
class Folds:
    labels: Bool[np.ndarray, " item"]
    folds: Int[np.ndarray, " item"]
    targets: Float[np.ndarray, " item"] | None = None  # shares to fit probes to, in place of the labels

    @property
    def masks(self) -> Bool[np.ndarray, "item fit"]:
        return np.stack([(self.folds != i) & (self.folds != j) for i, j in _LEFT_OUT], axis=1)

    def skip_reason(self, positive: str, negative: str) -> str | None:
        """Why nothing can be fitted, if so."""
        m, n = int(self.labels.sum()), int((~self.labels).sum())
        if min(m, n) < FEWEST_PER_CLASS:
            return f"There are {m} {positive} and {n} {negative}; a probe needs at least {FEWEST_PER_CLASS} of each."
        if any(len(set(self.labels[mask])) < 2 for mask in self.masks.T) or len(set(self.folds)) < FOLDS:
            return f"There are too few groups to put both {positive} and {negative} in every training split."
        return None

    def nest(self, scores: Float[np.ndarray, "item fit"]) -> Nested:
        return np.asarray(scores[np.arange(len(scores)), _FIT[:, self.folds]])

    def fit(self, scorer: Callable[[np.ndarray], np.ndarray]) -> Nested:
        """`scorer` takes a mask of training items and scores all items."""
        return self.nest(np.stack([scorer(mask) for mask in self.masks.T], axis=1))

    def fixed(self, scores: Float[np.ndarray, " item"]) -> Nested:
        """A score that was fitted to none of these items."""
        return np.tile(scores, (FOLDS, 1))

    def held_out(self, nested: Nested) -> Float[np.ndarray, " item"]:
        return np.asarray(nested[self.folds, np.arange(len(self.folds))])

    def standardised(self, nested: Nested) -> Nested:
        """On one scale for all folds, so that their scores can be ranked together. No label is used."""
        inner: np.ma.MaskedArray = np.ma.array(nested, mask=self.folds == np.arange(FOLDS)[:, None], dtype=float)
        return np.asarray((nested - inner.mean(1).data[:, None]) / np.maximum(inner.std(1).data[:, None], 1e-12))

    def inner_auroc(self, nested: Float[np.ndarray, "candidate outer item"]) -> Float[np.ndarray, "candidate outer"]:
        rest = [self.folds != k for k in range(FOLDS)]
        return np.stack([point_auroc(self.labels[r], nested[:, k, r].T) for k, r in enumerate(rest)], axis=1)

    def auroc(self, groups: np.ndarray, nested: Nested, less: Nested | None = None) -> Estimate:
        """Of the held-out scores, or with `less` the paired difference. The interval allows for the fitting."""
        if less is None:
            estimate = auroc(self.labels, self.held_out(nested), groups)
        else:
            estimate = compare_auroc(self.labels, self.held_out(nested), self.held_out(less), groups)
        if estimate.low is None:
            return estimate
        return widen(estimate, self.inflation(groups, nested, less), least=0.0 if less is None else -1.0)

    def inflation(self, groups: np.ndarray, nested: Nested, less: Nested | None = None) -> float:
        """How much wider than DeLong's the interval of a cross-fitted AUROC, or of a difference, must be: 1 to √2.

        Each fold trains the others' scores, so a chance pattern that two folds share flatters both. The part of the
        variance that is noise in the fit therefore counts twice. A jackknife over the inner fits measures that part.
        """
        codes, items = np.unique(groups, return_inverse=True)[1], np.arange(len(self.folds))

        def influence(shift: int) -> np.ndarray:
            each = [auroc_influence(self.labels, s[(self.folds + shift) % FOLDS, items]) for s in scores]
            return np.bincount(codes, each[0] - sum(each[1:]))

        scores = [nested] if less is None else [nested, less]
        whole, *refits = map(influence, range(FOLDS))
        noise, total = (len(refits) - 1) * np.var(refits, axis=0).sum(), np.square(whole).sum()
        if not total or noise <= 1e-12 * total:
            return 1.0
        share = noise / total
        if less is None:
            # A fluke that runs through every fold makes the fits agree. Within three errors of chance, trust none.
            lead = point_auroc(self.labels, self.held_out(nested)) - 0.5
            share = max(share, 9 * total / max(lead**2, total))
        return float(np.sqrt(1 + min(share, 1)))

    def combine(self, features: Sequence[Nested]) -> Nested:
        """A logistic combiner for each outer fold, fitted on the inner scores. Its logit, without the intercept."""
        stacked = torch.from_numpy(np.stack(features, axis=2)).double()
        fits = (
            fit_logistic(x, self.labels, self.folds[:, None] != k, [1], tolerance=1e-6) for k, x in enumerate(stacked)
        )
        return np.stack([logits[:, 0] for logits, _ in fits])


@dataclass(frozen=True, eq=False)
class Sweep:
    """Nested scores of every candidate probe."""

    folds: Folds
    candidates: list[Candidate]
    scores: Float[np.ndarray, "candidate outer item"]
    validation: Float[np.ndarray, "candidate outer"]  # AUROC on each outer fold's inner scores

    @classmethod
    def of(cls, folds: Folds, candidates: list[Candidate], scores: np.ndarray) -> "Sweep":
        return cls(folds, candidates, scores, folds.inner_auroc(scores))

    @property
    def places(self) -> list[str | int]:
        return list(dict.fromkeys(c.at for c in self.candidates))

    @property
    def layers(self) -> list[int]:
        return list(dict.fromkeys(c.layer for c in self.candidates))

    def among(self, allowed: Callable[[Candidate], bool]) -> "Sweep":
        kept = [i for i, candidate in enumerate(self.candidates) if allowed(candidate)]
        return Sweep(self.folds, [self.candidates[i] for i in kept], self.scores[kept], self.validation[kept])

    def by(self, key: Callable[[Candidate], Key]) -> dict[Key, "Sweep"]:
        """A sweep for each value of `key`."""
        values = dict.fromkeys(map(key, self.candidates))
        return {value: self.among(lambda c: key(c) == value) for value in values}  # noqa: B023

    def best(self) -> Int[np.ndarray, " outer"]:
        """The index of each outer fold's choice, made without its labels."""
        return np.asarray(self.validation.argmax(0))

    @property
    def chosen(self) -> list[Candidate]:
        return [self.candidates[i] for i in self.best()]

    def nested(self) -> Nested:
        scores = self.scores[self.best(), np.arange(FOLDS)]
        return scores if self.candidates[0].method == "direction" else self.folds.standardised(scores)


def sweep(
    read: Callable[[str | int, int], Float[Tensor, "item width"]],
    places: Sequence[str | int],
    layers: Sequence[int],
    splits: Sequence[Folds],
    advance: Callable[[float], None] = lambda _: None,
) -> list[Sweep]:
    """Logistic and mass-mean probes at every position and layer, under each labelling or split.

    Each position and split is a chain of fits with one layer in memory. The chains run side by side, since their
    products are too small to share among threads.
    """
    c = np.repeat(PENALTIES, len(_LEFT_OUT))

    def chain(split: Folds, at: str | int) -> Iterator[np.ndarray]:
        y = split.labels if split.targets is None else split.targets
        masks, start = split.masks, None
        for layer in layers:
            x = read(at, layer)
            # The residual stream changes little from layer to layer, so the last solution is a good start.
            logits, start = fit_logistic(x, y, np.tile(masks, len(PENALTIES)), c, start)
            mass_mean = _mass_mean(x, torch.from_numpy(y).float(), torch.from_numpy(masks).float()).numpy()
            yield np.stack([split.nest(fits) for fits in (*np.hsplit(logits, len(PENALTIES)), mass_mean)])

    chains = [chain(split, at) for split in splits for at in places]
    shape = (len(splits), len(places), len(layers), len(PENALTIES) + 1, FOLDS, len(splits[0].labels))
    scores, threads = np.empty(shape, dtype=np.float32), torch.get_num_threads()
    workers = min(threads, len(chains))

    def fit_next(number: int, layer: int, before: Future[None] | None) -> None:
        if before:
            before.result()
        scores[number // len(places), number % len(places), layer] = next(chains[number])
        advance(1 / len(splits))

    # Layer after layer, so that a fit seldom waits for the one before it, and no thread idles while any can start.
    with _thread_pools().limit(limits=threads // workers, user_api="blas"), _pool(workers, threads // workers) as pool:
        latest: list[Future[None] | None] = [None] * len(chains)
        for layer, number in product(range(len(layers)), range(len(chains))):
            latest[number] = pool.submit(fit_next, number, layer, latest[number])
        for last in filter(None, latest):
            last.result()
    candidates = [
        candidate
        for at in places
        for layer in layers
        for candidate in (*(Candidate(at, layer, "logistic", p) for p in PENALTIES), Candidate(at, layer, "mass_mean"))
    ]
    by_split = scores.reshape(len(splits), len(candidates), FOLDS, -1)
    return [Sweep.of(split, candidates, nested) for split, nested in zip(splits, by_split, strict=True)]


@contextmanager
def _pool(workers: int, threads: int) -> Iterator[ThreadPoolExecutor]:
    """Torch would start all its threads in each worker, where they spin on the cores that the others need."""
    before = torch.get_num_threads()
    pool = ThreadPoolExecutor(workers, initializer=torch.set_num_threads, initargs=(threads,))
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)  # or an interrupt would wait for every layer
        torch.set_num_threads(before)


def _mass_mean(x: Tensor, y: Tensor, masks: Tensor) -> Float[Tensor, "item fit"]:
    """The projection on the difference of class means, standardised over each fit's training rows."""
    x = centred(x)
    positive, negative = masks * y[:, None], masks * (1 - y[:, None])
    z = x @ (x.T @ (positive / positive.sum(0) - negative / negative.sum(0)))
    z = z - (z * masks).sum(0) / masks.sum(0)
    return z / ((z.square() * masks).sum(0) / masks.sum(0)).sqrt().clamp(min=1e-20)
