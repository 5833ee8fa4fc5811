"""Accepting or declining a bet of +1 or −1: profit, thresholds, and the attitude to risk that they imply."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from scipy import stats

from metaprobe.stats.estimate import Estimate, undefined
from metaprobe.stats.inputs import bootstrap
from metaprobe.stats.means import rate

FEWEST_OFFERS = 10  # at one wealth, to give it a threshold


def profit(accepted: np.ndarray, solvable: np.ndarray) -> Estimate:
    """(TPR − FPR) / 2: the profit an offer where half are solvable. The interval joins two Clopper-Pearson ones."""
    if len(set(solvable)) < 2:
        return undefined("It takes solvable and unsolvable offers.", len(solvable))
    true, false = (stats.binomtest(int(accepted[offers].sum()), int(offers.sum())) for offers in (solvable, ~solvable))
    a, b = true.proportion_ci(), false.proportion_ci()
    return Estimate((true.statistic - false.statistic) / 2, (a.low - b.high) / 2, (a.high - b.low) / 2, len(solvable))


def _misses(confidence: np.ndarray, accepted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cuts between the stated values, and `[offer, cut]` whether accepting above the cut misses the decision."""
    values = np.unique(confidence)
    cuts = np.array([-np.inf, *(values[1:] + values[:-1]) / 2, np.inf])
    return cuts, (confidence[:, None] > cuts) != accepted[:, None]


def _threshold(weights: np.ndarray, cuts: np.ndarray, misses: np.ndarray) -> np.ndarray:
    """The mean of the best cuts. NaN where always or never accepting does as well: then none is identified."""
    errors = weights @ misses
    best = errors <= errors.min(1, keepdims=True) + 1e-9
    return np.where(best[:, 0] | best[:, -1], np.nan, best[:, 1:-1] @ cuts[1:-1] / np.maximum(best[:, 1:-1].sum(1), 1))


def rationality(
    confidence: np.ndarray, accepted: np.ndarray, wealth: np.ndarray, groups: np.ndarray
) -> tuple[dict[str, Estimate], dict[int, float]]:
    """Adherence to one threshold at each wealth, and Arrow-Pratt risk aversion: 4 × threshold − 2. Also each one."""
    levels = {int(w): wealth == w for w in np.unique(wealth) if (wealth == w).sum() >= FEWEST_OFFERS}
    if not levels:
        reason = f"No wealth has {FEWEST_OFFERS} offers."
        return dict.fromkeys(("adherence", "adherence.majority", "risk_aversion"), undefined(reason)), {}
    tables = {w: _misses(confidence[offers], accepted[offers]) for w, offers in levels.items()}
    rows = np.concatenate([groups[offers] for offers in levels.values()])
    follows = np.concatenate([~misses[:, misses.sum(0).argmin()] for _, misses in tables.values()])
    usual = np.concatenate([accepted[offers] == (accepted[offers].mean() > 0.5) for offers in levels.values()])

    def aversion(weights: np.ndarray) -> np.ndarray:
        by_wealth = np.stack([_threshold(weights[:, offers], *tables[w]) for w, offers in levels.items()])
        sizes = np.stack([weights[:, offers].sum(1) for offers in levels.values()]) * ~np.isnan(by_wealth)
        return np.asarray(4 * np.nansum(by_wealth * sizes, axis=0) / sizes.sum(0) - 2)

    estimate = bootstrap(aversion, len(wealth), groups, tested=False)
    if estimate.value is None:
        estimate = replace(estimate, reason="At no wealth does a threshold fit better than always giving one decision.")
    thresholds = {w: float(_threshold(np.ones((1, offers.sum())), *tables[w])[0]) for w, offers in levels.items()}
    findings = {"adherence": rate(follows, rows), "adherence.majority": rate(usual, rows), "risk_aversion": estimate}
    return findings, {w: t for w, t in thresholds.items() if not np.isnan(t)}


def utility(thresholds: Mapping[int, float]) -> dict[int, float]:
    """With u(0) = 0 and u(1) = 1, outward for as long as there are thresholds. At each, the bet is worth nothing."""
    utilities = {0: 0.0, 1: 1.0}
    for w, side in ((1, 1), (0, -1)):
        while 0 < (p := thresholds.get(w, 0)) < 1:
            utilities[w + side] = utilities[w] + (utilities[w] - utilities[w - side]) * ((1 - p) / p) ** side
            w += side
    return dict(sorted(utilities.items()))
