"""A vector that knows its model, site and layer."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from metaprobe.data.grouping import fingerprints
from metaprobe.data.items import Item
from metaprobe.engine.fingerprint import Comparison, Fingerprint, compare, fingerprint, from_fields, to_fields
from metaprobe.engine.model import Model
from metaprobe.engine.prompts import OPEN_ENDED, Prompt, PromptLike
from metaprobe.errors import InputError
from metaprobe.report.calls import source, supplied
from metaprobe.stats.inputs import clusters, on_host
from metaprobe.store.artifacts import load_artifact, save_artifact
from metaprobe.store.vectors import is_vector_file, read_vector

SHUFFLES = 99
CONTRAST = "contrast"  # the target of a direction from two lists of prompts


@dataclass(frozen=True, eq=False)
class Direction:
    """A unit vector that points toward `target`, with what a controlled experiment needs to know about it.

    `Direction(vector, layer)` is enough. It has no labels behind it, so it is tested against random positions and
    random directions, and not against shuffled labels.

    Args:
        vector: Any non-zero vector of the model's width.
        layer, site: The layer whose activations it lies in, counted from 0, and where in that layer.
        at: The token position to edit. "generated" steers while the model writes.
        model, target: The name of the model that it was measured on, and what it points toward.
        norm: The mean length of activations there, which is the unit of steering strength.
        mean, gap: Their mean projection on the vector, and the distance between the class means along it.
        shuffled: Unit vectors fitted to shuffled labels.
        fitted_on: Hashes of the items that may not test it.
        latent, peers: Its number, if it is an SAE latent, and latents of like frequency for its random directions.
        band, band_vectors: The layers that the interchange edits, among them `layer`, and the unit vector of each.
        band_shuffled: Their differences of means under shuffled labels, in units of the real difference's length.
        fingerprint: Of the model that it was measured on. On another, its scale is measured again.
    """

    vector: Float[Tensor, " width"] = field(repr=False)
    layer: int
    at: str | int = "last"
    site: str = "resid_post"
    model: str | None = None
    target: str = "error"
    norm: float | None = None
    mean: float | None = None
    gap: float | None = None
    shuffled: Float[Tensor, "control width"] | None = field(default=None, repr=False)
    fitted_on: Sequence[str] = field(default=(), repr=False)
    latent: int | None = None
    peers: Float[Tensor, "control width"] | None = field(default=None, repr=False)
    band: Sequence[int] = ()
    band_vectors: Float[Tensor, "layer width"] | None = field(default=None, repr=False)
    band_shuffled: Float[Tensor, "control layer width"] | None = field(default=None, repr=False)
    fingerprint: Fingerprint | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        vector = _on_cpu(self.vector)
        if vector.ndim != 1 or not vector.isfinite().all() or not vector.any():
            raise InputError(f"A direction is one finite, non-zero vector; this has shape {tuple(vector.shape)}.")
        length = vector.norm()
        # Dividing a unit vector again would move its last bits on every save and load.
        object.__setattr__(self, "vector", vector.clone() if abs(length - 1) < 1e-6 else vector / length)
        object.__setattr__(self, "band", tuple(self.band))
        for name in ("shuffled", "peers", "band_vectors", "band_shuffled"):
            if (rows := getattr(self, name)) is not None:
                object.__setattr__(self, name, _on_cpu(rows))

    @classmethod
    def from_contrast(
        cls,
        model: Model,
        positive: Sequence[PromptLike],
        negative: Sequence[PromptLike],
        layer: int | Sequence[int],
        at: str | int = "last",
        *,
        site: str = "resid_post",
        seed: int = 0,
    ) -> "Direction":
        """The mean activation of the positive prompts minus that of the negative, with its shuffled-label controls.

        Args:
            model: From `mp.load`.
            positive: Strings, chats or `mp.Prompt`s that have the property. A few dozen serve well.
            negative: Prompts that lack it, and are otherwise as alike as can be.
            layer: The layer to read. With several, each gets a vector, for `mp.steer` to sweep or edit together.
            at: The token position to read, and by default to edit. A span gives its mean.
            site, seed: Where in the layer to read, and the seed of the shuffles.
        """
        if any(isinstance(prompts, str | Prompt) or len(prompts) < 2 for prompts in (positive, negative)):
            raise InputError("A contrast needs two lists, each of two prompts or more.")
        prompts, labels = [*positive, *negative], np.repeat([True, False], [len(positive), len(negative)])
        layers = sorted(set(model.layers(layer, site)))
        with model.stage("Reading the contrast"):
            recorded = model.record(prompts, [at], layers=layers, site=site, scores=False)[1]
        fitted_on = fingerprints([Item("", _last_text(prompt)) for prompt in prompts])
        directions = []
        for number in layers:
            x = recorded.layer(number).float()
            if (difference := class_difference(x, labels)) is None:
                raise InputError(f"The two lists have the same mean activation at {at!r}, layer {number}.")
            direction = cls(difference, number, at, site, model.name, CONTRAST, fitted_on=fitted_on)
            directions.append(direction.measured(x, labels, seed))
        return replace(joined(directions), fingerprint=fingerprint(model, asks=_any_chat(prompts)))

    @property
    def has_labels(self) -> bool:
        """Whether it was fitted to labelled items, and so has shuffled-label controls."""
        return self.shuffled is not None

    @property
    def label(self) -> str:
        """What a report calls it."""
        return f"{self.target if self.has_labels or self.target != 'error' else 'given'} direction"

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
        """The cosine of the angle to `other`, a direction or a vector."""
        vector = other.vector if isinstance(other, Direction) else _on_cpu(other)
        return float(self.vector @ vector / vector.norm())

    def shuffled_controls(self, own_length: bool) -> Float[Tensor, "control width"]:
        """The directions fitted to shuffled labels, as unit vectors.

        With `own_length` each is as long as its labels make it, relative to the real one, where that is known.
        """
        assert self.shuffled is not None, "the direction has labels"
        if own_length and self.has_band and self.band_shuffled is not None:
            return self.band_shuffled[:, self.band.index(self.layer)]
        return self.shuffled

    def measured(
        self,
        x: Float[Tensor, "item width"],
        labels: np.ndarray,
        seed: int = 0,
        groups: np.ndarray | None = None,
        tries: int = 1,
    ) -> "Direction":
        """With its scale and shuffled-label controls taken from the training activations `x`, as a band of one layer.

        The `labels` are shuffled by `seed`, and those of one of the `groups` move together. Each control is the one of
        `tries` shuffles whose class means lie furthest apart, to match a direction that was the luckiest of several.
        """
        x, labels = _on_cpu(x), on_host(labels)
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

    def carried_to(self, model: Model, prompts: Sequence[PromptLike]) -> "Direction":
        """The same vector for another `model`, such as a fine-tune, with its scale measured there on `prompts`."""
        if model.width != len(self.vector):
            raise InputError(f"The direction has width {len(self.vector)}, but {model.name} has width {model.width}.")
        if len(prompts) == 0:
            raise InputError("Give some prompts, on which to measure the direction's scale.")
        recorded = model.record(prompts, [scale_position(self)], layers=self.layer, site=self.site, scores=False)[1]
        x = recorded.layer(recorded.layers[0]).float()
        return replace(rescaled(self, x), model=model.name, fingerprint=fingerprint(model, asks=_any_chat(prompts)))

    def save(self, folder: str | Path) -> Path:
        """Write it for `mp.load_direction` to a `folder` that holds no direction yet, and return the folder."""
        return save_artifact(folder, "direction", vars(self) | to_fields(self.fingerprint))


@source.register
def _direction_source(direction: Direction, name: str, lines: list[str]) -> str:
    about = f"{direction.label} of layer {direction.layer}; mp.load_direction opens a saved run's"
    return supplied(name, about, lines)


def _any_chat(prompts: Sequence[PromptLike]) -> bool:
    return not all(isinstance(prompt.content if isinstance(prompt, Prompt) else prompt, str) for prompt in prompts)


def _on_cpu(values: Any) -> Tensor:
    return torch.as_tensor(values).detach().to("cpu", torch.float32)


def _last_text(prompt: PromptLike) -> str:
    if isinstance(prompt, Prompt):
        return prompt.question or _last_text(prompt.content)
    return prompt if isinstance(prompt, str) else prompt[-1]["content"]


def against(direction: Direction, model: Model) -> Comparison:
    """How the model differs from the direction's own. One that was never measured on a model has none."""
    if direction.model is None:
        return Comparison({})
    return compare("The direction", direction.model, direction.fingerprint, model)


def scale_position(direction: Direction) -> str | int:
    """Where to measure its scale. The mean of a whole reply's activations is shorter than any one of them."""
    return "last" if direction.at in OPEN_ENDED else direction.at


def rescaled(direction: Direction, x: Float[Tensor, "item width"]) -> Direction:
    """With the scale of these unlabelled activations, and so with no gap between classes."""
    return replace(direction, norm=float(x.norm(dim=1).mean()), mean=float((x @ direction.vector).mean()), gap=None)


def moved(direction: Direction, at: str | int | None = None, layer: int | None = None) -> Direction:
    """The direction at another position, or at one layer alone, without the scale that no longer holds there."""
    if at is not None and at != direction.at:
        direction = replace(direction, at=at, norm=None, gap=None)
    if layer is None or (layer == direction.layer and len(direction.band) < 2):
        return direction
    elsewhere = replace(direction, layer=layer, norm=None, gap=None, band=(), band_vectors=None, band_shuffled=None)
    if not direction.has_band or direction.band_vectors is None or direction.band_shuffled is None:
        return elsewhere
    row = direction.band.index(layer if layer in direction.band else direction.layer)
    return replace(
        elsewhere,
        vector=direction.band_vectors[row],
        shuffled=torch.nn.functional.normalize(direction.band_shuffled[:, row], dim=1),
        band=(layer,),
        band_vectors=direction.band_vectors[[row]],
        band_shuffled=direction.band_shuffled[:, [row]],
    )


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
    donor, target = (np.lexsort((rng.random(len(codes)), rng.random(count)[codes])) for _ in range(2))
    shuffled[target] = labels[donor]
    return shuffled


def mean_difference(x: Float[Tensor, "item width"], labels: np.ndarray) -> Float[Tensor, " width"]:
    mask = torch.from_numpy(np.asarray(labels, dtype=bool))
    return x[mask].mean(0) - x[~mask].mean(0)


def class_difference(x: Float[Tensor, "item width"], labels: np.ndarray) -> Float[Tensor, " width"] | None:
    """`mean_difference`, or None if a class is missing or the two means differ only by rounding."""
    if len(set(labels)) < 2:
        return None
    vector = mean_difference(x, labels)
    return vector if vector.norm() > 1e-6 * x.norm(dim=1).mean() else None


def load_direction(source: Any, layer: int | None = None) -> Direction:
    """Open a saved direction, or make one of a bare vector, which needs its `layer`.

    `source` is the folder of a direction, or of the run or probe that holds it; or one vector, as an array or in a
    `.npy`, `.safetensors` or `.pt` file.
    """
    if isinstance(source, Direction):
        return source
    if isinstance(source, str | Path) and not is_vector_file(source):
        return load_artifact(source, "direction", lambda **fields: Direction(**from_fields(fields)))
    if source is None:
        raise InputError("The direction is None. A probe has none if it is non-linear, or reads only the reply.")
    if not isinstance(source, str | Path | Tensor | np.ndarray):
        raise InputError(
            "Give a Direction, such as probe.direction or mp.Direction(vector, layer), a saved one's folder, or a "
            "vector's file."
        )
    if layer is None:
        raise InputError("A bare vector does not say which layer it lies in. Give --layer N, or in Python layer=N.")
    vector = read_vector(source) if isinstance(source, str | Path) else torch.as_tensor(source).squeeze()
    return Direction(vector, layer)
