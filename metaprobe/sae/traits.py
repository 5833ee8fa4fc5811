"""Whether a latent only tracks a name's length, its rarity or its region, all of which go with being known."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np
import pandas as pd
from jaxtyping import Float

from metaprobe import stats
from metaprobe.report.text import listed
from metaprobe.stats.estimate import Estimate, inconclusive, not_tested, provided, undefined

TRAITS = ("length", "rarity", "region")
KEPT = 1 / 3  # of its difference between the classes, which a latent must keep among entities that share a trait
FEWEST_MATCHED = 10  # of each class
_RUN = 10  # entities of adjacent rarity that count as alike

Traits = Mapping[str, np.ndarray]  # by name, a value for each item. A region that is not given is ""


def strata(trait: str, values: np.ndarray, types: np.ndarray) -> np.ndarray:
    """A number that items of one type share if they are alike in the trait, or -1 for an item that lacks it."""
    frame = pd.DataFrame({"type": types, "value": values})
    if trait == "rarity":
        frame["value"] = (frame.groupby("type").value.rank(method="min") - 1) // _RUN
    return np.where(frame.value == "", -1, frame.groupby(["type", "value"]).ngroup())


def matched(labels: np.ndarray, stratum: np.ndarray) -> np.ndarray:
    """The items whose stratum holds both classes."""
    return np.isin(stratum, np.intersect1d(stratum[labels], stratum[~labels])) & (stratum >= 0)


def contrast_within(
    x: Float[np.ndarray, "item latent"], labels: np.ndarray, stratum: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The difference of class means within strata, and its z under permutation of the labels within them."""
    total, variance, weight = np.zeros(x.shape[1]), np.zeros(x.shape[1]), 0.0
    for rows in (stratum == one for one in np.unique(stratum[matched(labels, stratum)])):
        centred = labels[rows] - labels[rows].mean()
        total += centred @ x[rows]
        variance += (centred @ centred) * x[rows].var(0, ddof=1)
        weight += centred @ centred
    # The floor keeps a constant latent's rounding error from scoring.
    return total / (weight or 1), total / np.sqrt(variance + 1e-12 * weight * np.square(x).mean(0) + 1e-300)


def tracking(
    x: Float[np.ndarray, "item latent"], labels: np.ndarray, types: np.ndarray, traits: Traits
) -> dict[str, np.ndarray]:
    """For each trait that enough items share, the latents that separate the classes mostly through it."""
    kinds, tracks = np.unique(types, return_inverse=True)[1], {}
    sign = np.sign(contrast_within(x, labels, kinds)[0])
    for trait, values in traits.items():
        stratum = strata(trait, values, types)
        if np.bincount(labels[matched(labels, stratum)], minlength=2).min() >= FEWEST_MATCHED:
            plain = contrast_within(x, labels, np.where(stratum < 0, -1, kinds))[0]
            tracks[trait] = sign * contrast_within(x, labels, stratum)[0] < KEPT * np.abs(plain)
    return tracks


def beyond_traits(
    scores: np.ndarray, labels: np.ndarray, types: np.ndarray, groups: np.ndarray, traits: Traits
) -> dict[str, Estimate]:
    """For each trait, the AUROC of the scores among items that are alike in it, with a verdict on whether it lasts."""
    checks = {}
    for trait, values in traits.items():
        stratum = strata(trait, values, types)
        rows, has_trait = matched(labels, stratum), stratum >= 0
        if not has_trait.any():
            checks[trait] = undefined(f"The entities have no {trait}.")
        elif np.bincount(labels[rows], minlength=2).min() < FEWEST_MATCHED:
            checks[trait] = not_tested(f"Too few known and unknown entities are alike in {trait}.", int(rows.sum()))
        else:
            plain = stats.auroc_within(labels[has_trait], scores[has_trait], types[has_trait], groups[has_trait])
            within = stats.auroc_within(labels[rows], scores[rows], stratum[rows], groups[rows])
            checks[trait] = _lasts(within, (plain.value or 0.5) - 0.5, trait)
    return checks


def _lasts(within: Estimate, lead: float, trait: str) -> Estimate:
    if within.value is None or within.low is None or within.high is None:
        return inconclusive(within, within.reason or "There is no interval.")
    if within.low > 0.5 and within.value - 0.5 >= KEPT * lead:
        return replace(within, verdict="supported")
    if within.high - 0.5 < lead / 2:
        return replace(within, verdict="not_supported", reason=f"Most of its separation is that of {trait}.")
    return inconclusive(within, f"It is unclear whether it separates entities that are alike in {trait}.")


def unless_a_trait(check: Estimate, beyond: Mapping[str, Estimate]) -> Estimate:
    """The check, which stays supported only if the separation lasts among entities that are alike in each trait."""
    reasons = {
        "not_supported": "It mostly tracks the names' {}, so it does not count as marking what the model knows.",
        "inconclusive": "It is not shown to track more than the names' {}.",
    }
    for verdict, reason in reasons.items():
        if failed := [trait for trait, estimate in beyond.items() if estimate.verdict == verdict]:
            return provided(check, beyond[failed[0]], reason.format(listed(failed)))
    return check
