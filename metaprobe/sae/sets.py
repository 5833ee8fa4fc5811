"""Ranking latents for a set that tells two classes apart, and the sets that serve as its controls."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool, Float, Int
from scipy import sparse

from metaprobe.sae.search import FIRES
from metaprobe.sae.traits import Traits, contrast_within, tracking

LEAST_Z = 2.0
LARGEST_SET = 128
_FEWEST_FIRINGS = 3
_NEAREST = 10  # latents, in frequency, among which a control's member is drawn


@dataclass(frozen=True, eq=False)
class SetRanking:
    """The latents that fire on some training items. Every array but `order` has an entry for each."""

    latents: Int[np.ndarray, " active"]
    frequency: Float[np.ndarray, " active"]
    difference: Float[np.ndarray, " active"]  # the positive class's mean minus the other's, within types
    z: Float[np.ndarray, " active"]
    shuffled: Float[np.ndarray, "control active"]  # z, under each shuffle of the labels
    tracks: Mapping[str, Bool[np.ndarray, " active"]]  # by trait: it separates the classes, but mostly through that
    order: Int[np.ndarray, " eligible"]  # places in `latents`, the best first

    @property
    def idle(self) -> np.ndarray:
        """The places of the latents that do not separate the classes."""
        return np.flatnonzero(np.abs(self.z) < LEAST_Z)

    @property
    def tracking(self) -> np.ndarray:
        """The places of those that separate them through some trait, the best first."""
        places = np.flatnonzero(np.any([*self.tracks.values()], axis=0))
        return places[np.argsort(-np.abs(self.z[places]), kind="stable")]

    @property
    def sizes(self) -> list[int]:
        """The sizes to try. Its controls need twice as many idle latents as a set holds."""
        most = min(len(self.order), len(self.idle) // 2, LARGEST_SET)
        return sorted({min(2**power, most) for power in range(LARGEST_SET.bit_length())} - {0})

    def top(self, k: int) -> list[int]:
        """The `k` best latents."""
        return self.latents[self.order[:k]].tolist()  # type: ignore[no-any-return]

    def score(self, latents: sparse.csr_array, k: int) -> np.ndarray:
        """Each item's projection, within the best `k` latents, on the difference of the class means."""
        return np.asarray(latents[:, self.top(k)] @ self.difference[self.order[:k]])

    def controls(self, k: int, seed: int) -> dict[str, list[list[int]]]:
        """Sets of `k` other latents: each member like one of the best in frequency, or the best under a shuffle.

        The first kind is drawn from the idle latents. Few latents fire often, so its draws would otherwise be all the
        remaining ones that separate the classes, which hold the same signal and are no control for it.
        """
        rng, others = np.random.default_rng([seed, 9]), np.setdiff1d(np.arange(len(self.latents)), self.order[:k])
        alike = []
        for _ in self.shuffled:
            free, drawn = rng.permutation(self.idle), []
            for member in rng.permutation(self.order[:k]):
                distances = np.abs(np.log(self.frequency[free] / self.frequency[member]))
                pick = rng.choice(np.argsort(distances, kind="stable")[:_NEAREST])
                drawn.append(free[pick])
                free = np.delete(free, pick)
            alike.append(drawn)
        by_chance = others[np.argsort(-np.abs(self.shuffled[:, others]), axis=1, kind="stable")[:, :k]]
        return {"random_latents": self.latents[alike].tolist(), "shuffled_label": self.latents[by_chance].tolist()}


def rank(
    latents: sparse.csr_array, labels: np.ndarray, types: np.ndarray, traits: Traits, n_controls: int, seed: int
) -> SetRanking:
    """By the size of z, in either direction, leaving out the latents that separate the classes through a trait.

    Where all do, they stay, so that the held-out check of the set can say so with an interval.
    """
    firings = np.asarray((latents > FIRES).sum(0))
    active = np.flatnonzero(firings >= _FEWEST_FIRINGS)
    x, kinds = latents[:, active].toarray().astype(float), np.unique(types, return_inverse=True)[1]
    difference, z = contrast_within(x, labels, kinds)

    rng, shuffled = np.random.default_rng([seed, 8]), []
    for _ in range(n_controls):
        permuted = labels.copy()
        for kind in np.unique(kinds):
            permuted[kinds == kind] = rng.permutation(labels[kinds == kind])
        shuffled.append(contrast_within(x, permuted, kinds)[1])

    separates = np.abs(z) >= LEAST_Z
    tracks = {trait: separates & mostly for trait, mostly in tracking(x, labels, types, traits).items()}
    beyond = separates & ~np.any([*tracks.values()], axis=0)
    eligible = np.flatnonzero(beyond if beyond.any() else separates)
    order = eligible[np.argsort(-np.abs(z[eligible]), kind="stable")]
    return SetRanking(active, firings[active] / len(labels), difference, z, np.array(shuffled), tracks, order)
