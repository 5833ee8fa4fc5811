"""Folds by group. No label is ever looked at."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

FOLDS = 5
TEST, VALIDATION = 0, 1  # the folds that `Answers.test` and `.validation` hold


def stable_seed(*parts: object) -> int:
    """The same on every platform and in every process."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) >> 1


def merge_groups(*keys: Sequence[Hashable | None]) -> np.ndarray:
    """A group number for each item, such that items that agree on any key share one."""
    n = len(keys[0])
    links = [(i, i) for i in range(n)]
    for column in keys:
        first: dict[Hashable, int] = {}
        links += [(first.setdefault(key, i), i) for i, key in enumerate(column) if key is not None]
    graph = coo_array((np.ones(len(links)), tuple(np.array(links).T)), shape=(n, n))
    return np.asarray(connected_components(graph, directed=False)[1])


def assign_folds(groups: Sequence[Hashable] | np.ndarray, seed: int, folds: int = FOLDS) -> np.ndarray:
    """Each group whole into the smallest fold so far: large groups first, and otherwise in a seeded order."""
    names = [str(group) for group in groups]
    counts = Counter(names)
    sizes, fold_of = [0] * folds, {}
    for name in sorted(counts, key=lambda name: (counts[name] < len(names) / (4 * folds), stable_seed(seed, name))):
        fold_of[name] = sizes.index(min(sizes))
        sizes[fold_of[name]] += counts[name]
    return np.array([fold_of[name] for name in names], dtype=int)
