"""A vector that knows its model, site and layer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metaprobe.errors import InputError
from metaprobe.stats.inputs import clusters
from metaprobe.store.artifacts import load_artifact, save_artifact

SHUFFLES = 99


@dataclass(frozen=True, eq=False)
class Direction:
    """A unit vector that points toward `target`, with what a controlled experiment needs to know about it.

    `Direction(vector, layer)` is enough: `mp.intervene` measures the rest on items that it does not test.
    """

    vector: Float[Tensor, " width"] = field(repr=False)
    layer: int
    at: str | int = "last"
    site: str = "resid_post"
    model: str | None = None
    target: str = "error"
    norm: float | None = None  # the mean length of activations there, which is the unit of a dose
    mean: float | None = None  # their mean projection on the vector
    gap: float | None = None  # the distance between the class means along it
    shuffled: Float[Tensor, "control width"] | None = field(default=None, repr=False)  # fitted to shuffled labels
    fitted_on: Sequence[str] = field(default=(), repr=False)  # hashes of the items that may not test it
    latent: int | None = None  # its number, if it is an SAE's decoder row
    peers: Float[Tensor, "control width"] | None = field(default=None, repr=False)  # latents of like frequency
    # What the interchange test edits: one layer or several, among them `layer`, with the unit vector of each.
    band: Sequence[int] = ()
    band_vectors: Float[Tensor, "layer width"] | None = field(default=None, repr=False)
    # Differences of means under shuffled labels, in units of the length of the difference under the real ones.
    band_shuffled: Float[Tensor, "control layer width"] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        vector = torch.as_tensor(self.vector).detach().to("cpu", torch.float32)
        if vector.ndim != 1 or not vector.isfinite().all() or not vector.any():
            raise InputError(f"A direction is one finite, non-zero vector; this has shape {tuple(vector.shape)}.")
        length = vector.norm()
        # Dividing a unit vector again would move its last bits on every save and load.
        object.__setattr__(self, "vector", vector.clone() if abs(length - 1) < 1e-6 else vector / length)
        object.__setattr__(self, "band", tuple(self.band))

    @property
    def has_band(self) -> bool:
        """Whether the band is this direction's. After `dataclasses.replace` of the vector or layer it is not."""
        if self.band_vectors is None or self.layer not in self.band:
            return False
        return torch.allclose(self.band_vectors[self.band.index(self.layer)], self.vector, atol=1e-5)

    @property
    def toward_error(self) -> int:
        """-1 if more of it means fewer errors, else 1."""
        return -1 if self.target in ("truth", "known", "correct") else 1

    def cosine(self, other: "Direction | Tensor") -> float:
        vector = other.vector if isinstance(other, Direction) else other
        return float(self.vector @ vector / vector.norm())

    def measured(
        self,
        x: Float[Tensor, "item width"],
        labels: np.ndarray,
        seed: int = 0,
        groups: np.ndarray | None = None,
        tries: int = 1,
    ) -> "Direction":
        """With its scale and shuffled-label controls taken from these training activations, as a band of one layer.

        A direction that was the luckiest of several fits to noise leans toward where the data vary most. To match
        that, each control is the one of `tries` shuffles whose class means lie furthest apart.
        """
        rng, centred, shuffled = np.random.default_rng([seed, 3]), x - x.mean(0), torch.empty(SHUFFLES, x.shape[1])
        codes = clusters(groups, len(labels))
        for i in range(SHUFFLES):
            drawn = np.stack([shuffle_labels(labels, codes, rng) for _ in range(tries)])
            differences = torch.from_numpy(drawn - np.mean(labels)).to(x.dtype) @ centred
            shuffled[i] = differences[differences.norm(dim=1).argmax()]
        difference, positives = mean_difference(x, labels), float(np.sum(labels))
        # The products above are differences of class means, but for this factor.
        to_difference = len(labels) / (positives * (len(labels) - positives))
        return replace(
            self,
            band=(self.layer,),
            band_vectors=self.vector[None].clone(),
            band_shuffled=(to_difference * shuffled / difference.norm().clamp(min=1e-20))[:, None],
            norm=float(x.norm(dim=1).mean()),
            mean=float((x @ self.vector).mean()),
            gap=float(difference @ self.vector),
            shuffled=torch.nn.functional.normalize(shuffled, dim=1),
        )

    def save(self, folder: str | Path) -> Path:
        return save_artifact(folder, "direction", vars(self))


def joined(directions: Sequence[Direction]) -> Direction:
    """The middle one of directions measured at successive layers on the same items and seed, with all as its band."""
    vectors = [direction.vector for direction in directions]
    shuffled = [direction.band_shuffled for direction in directions if direction.band_shuffled is not None]
    return replace(
        directions[len(directions) // 2],
        band=[direction.layer for direction in directions],
        band_vectors=torch.stack(vectors),
        band_shuffled=torch.cat(shuffled, dim=1),
    )


def shuffle_labels(labels: np.ndarray, codes: np.ndarray | None, rng: np.random.Generator) -> np.ndarray:
    """A group's labels move together. Shuffled one by one, they would lose the chance differences between groups."""
    if codes is None:
        return rng.permutation(labels)
    count, shuffled = codes.max() + 1, np.empty_like(labels)
    source, target = (np.lexsort((rng.random(len(codes)), rng.random(count)[codes])) for _ in range(2))
    shuffled[target] = labels[source]
    return shuffled


def mean_difference(x: Float[Tensor, "item width"], labels: np.ndarray) -> Float[Tensor, " width"]:
    mask = torch.from_numpy(np.asarray(labels, dtype=bool))
    return x[mask].mean(0) - x[~mask].mean(0)


def load_direction(source: Any) -> Direction:
    """Open a saved direction, given its folder or that of the run or probe that holds it."""
    if isinstance(source, Direction):
        return source
    if not isinstance(source, str | Path):
        raise InputError(
            "Give a Direction, such as probe.direction or mp.Direction(vector, layer), or a saved one's folder."
        )
    return load_artifact(source, "direction", Direction)
