"""AUROC over very many items in far fewer groups, such as the tokens of replies."""

import numpy as np
from scipy.special import expit, logit, stdtr, stdtrit

from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.inputs import FEWEST_GROUPS, effective_groups


def jackknife_auroc(
    labels: np.ndarray,
    scores: np.ndarray,
    groups: np.ndarray,
    less: np.ndarray | None = None,
    within: np.ndarray | None = None,
) -> Estimate:
    """The AUROC, with an interval from leaving out one group at a time. It takes a few sorts, where a bootstrap would
    hold a weight for every item in every resample.

    Args:
        labels, scores, groups: Each item's boolean class, its score and its group.
        less: Other scores, whose AUROC is subtracted. The difference has a two-sided p.
        within: Each item's stratum, such as its reply, which lies in one group. Only pairs in a stratum then count.
    """
    n, codes = len(labels), np.unique(groups, return_inverse=True)[1]
    strata = np.zeros(n, dtype=int) if within is None else np.unique(within, return_inverse=True)[1]
    pairs, their_pairs = _wins(labels, None, strata, codes)
    if not pairs:
        return undefined(f"AUROC needs both classes{'' if within is None else ' within a reply'}.", n)
    wins, their_wins = _wins(labels, scores, strata, codes)
    if less is not None:
        rival = _wins(labels, less, strata, codes)
        wins, their_wins = wins - rival[0], their_wins - rival[1]
    value, counted = wins / pairs, their_pairs > 0
    holding = [codes[counted[codes] & (labels == label)] for label in (True, False)]
    if min(len(np.unique(members)) for members in holding) < FEWEST_GROUPS:
        return Estimate(value, n=n, reason=f"An interval needs {FEWEST_GROUPS} groups or more with each class.")
    left_out = (wins - their_wins[counted]) / (pairs - their_pairs[counted])
    error = np.sqrt((len(left_out) - 1) * left_out.var())
    freedom = min(map(effective_groups, holding)) - 1
    margin = stdtrit(freedom, 0.975) * error
    if less is not None:
        p = 2 * stdtr(freedom, -abs(value) / error) if error else float(value == 0)
        return Estimate(value, max(value - margin, -1), min(value + margin, 1), n, p)
    if value in (0, 1):  # no variance to estimate, but this many independent pairs are in order
        bound = 0.025 ** (1 / min(len(np.unique(members)) for members in holding))
        return Estimate(value, bound, 1, n) if value else Estimate(value, 0, 1 - bound, n)
    low, high = expit(logit(value) + np.array([-1, 1]) * margin / (value * (1 - value)))
    return Estimate(value, low, high, n)


def _wins(
    labels: np.ndarray, scores: np.ndarray | None, strata: np.ndarray, codes: np.ndarray
) -> tuple[float, np.ndarray]:
    """How many pairs are in order: in all, and among those that each group has a part in. With no scores, all are."""

    def by_item(strata: np.ndarray) -> np.ndarray:
        """For a positive, the negatives of its stratum that it beats; for a negative, the positives that beat it."""
        size = len(labels)
        if scores is None:
            positives, negatives = (np.bincount(strata, labels == label)[strata] for label in (True, False))
            return np.where(labels, negatives, positives)
        keys, wins = strata * size + np.unique(scores, return_inverse=True)[1], np.empty(size)
        for label, edge in ((True, strata * size), (False, (strata + 1) * size)):
            own, others = keys[labels == label], np.sort(keys[labels != label])
            middle = (others.searchsorted(own, "left") + others.searchsorted(own, "right")) / 2
            wins[labels == label] = np.abs(middle - others.searchsorted(edge[labels == label]))
        return wins

    anywhere = by_item(strata)
    at_home = by_item(np.unique(strata * len(labels) + codes, return_inverse=True)[1])
    return float(anywhere[labels].sum()), np.bincount(codes, anywhere - at_home * labels)
