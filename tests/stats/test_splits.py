import hashlib

import numpy as np

from metaprobe.stats.splits import assign_folds, merge_groups, stable_seed

GROUPS = np.random.default_rng(0).integers(0, 150, 500)


def test_groups_stay_whole_and_folds_are_even():
    folds = assign_folds(GROUPS, seed=0)
    assert len(set(zip(GROUPS, folds, strict=True))) == len(set(GROUPS))
    assert len(set(folds)) == 5 and np.ptp(np.bincount(folds)) <= np.bincount(GROUPS).max()


def test_large_groups_get_folds_of_their_own():
    groups = [*range(200), *["a"] * 100, *["b"] * 100, *["c"] * 100]
    assert np.bincount(assign_folds(groups, seed=0)).tolist() == [100] * 5


def test_folds_depend_on_the_seed_and_not_on_the_order():
    order = np.random.default_rng(1).permutation(500)
    assert (assign_folds(GROUPS[order], seed=0) == assign_folds(GROUPS, seed=0)[order]).all()
    assert (assign_folds(GROUPS, seed=1) != assign_folds(GROUPS, seed=0)).mean() > 0.5


def test_groups_merge_through_chains_and_never_through_a_missing_key():
    merged = merge_groups(["a", "a", "b", "c", None, None], [None, 1, 1, 2, None, "a"])
    assert merged.tolist() == [0, 0, 0, 1, 2, 3]


def test_seeds_are_a_fixed_function_of_their_parts():
    """Saved directions hold such hashes, so they may never change."""
    assert stable_seed(0, "a") == int(hashlib.sha256(b"(0, 'a')").hexdigest()[:16], 16) // 2
