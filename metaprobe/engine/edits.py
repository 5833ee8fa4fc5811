"""Edits as frozen values, and their binding to one row's absolute positions."""

from collections.abc import Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
import xxhash
from jaxtyping import Float
from torch import Tensor

from metaprobe.engine.prompts import OPEN_ENDED, At, Encoded
from metaprobe.engine.sites import ModelLayout, stage
from metaprobe.errors import InputError

Layers = int | Sequence[int] | None


@dataclass(frozen=True, eq=False)
class Steer:
    """Add a vector to the activation.

    Args:
        vector: `[width]`, or `[item, width]` for one a prompt. It is added at the length given.
        layer, at, site: Where to edit: one layer or several, a token position, and a part of the block.
    """

    vector: Any = field(repr=False)
    layer: Layers
    at: At = "all"
    _: KW_ONLY
    site: str = "resid_post"


@dataclass(frozen=True, eq=False)
class Ablate:
    """Set the activation's projection on a direction to zero, or to a mean.

    Args:
        direction: A vector of any length.
        layer, at, site: Where to edit, as for `Steer`. With no `layer`, at every layer.
        mean: The projection to set, or an activation to take it from.
    """

    direction: Any = field(repr=False)
    layer: Layers = None
    at: At = "all"
    _: KW_ONLY
    mean: Any = field(default=None, repr=False)
    site: str = "resid_post"


@dataclass(frozen=True, eq=False)
class Patch:
    """Replace the activation, or one component of it.

    Args:
        source: `[width]`, `[item, width]`, or for each prompt `[token, width]`, as `capture` gives for one layer.
        layer, at, site: Where to edit, as for `Steer`, but at one layer.
        direction: A vector, to replace only the component along it.
    """

    source: Any = field(repr=False)
    layer: int
    at: At = "last"
    _: KW_ONLY
    direction: Any = field(default=None, repr=False)
    site: str = "resid_post"


Edit = Steer | Ablate | Patch
Edits = Sequence[Edit] | Sequence[Sequence[Edit]]  # for every prompt, or a list for each


@dataclass(frozen=True, eq=False)
class Change:
    """Every edit is this map: drop the activation or its part along `unit`, then add a vector."""

    add: Float[Tensor, "*token width"]
    unit: Float[Tensor, "*token width"] | None = None
    keep: bool = True

    def __call__(self, x: Float[Tensor, "token width"]) -> Float[Tensor, "token width"]:
        kept = x.float() if self.keep else torch.zeros_like(x, dtype=torch.float32)
        if self.unit is not None:
            kept = kept - torch.linalg.vecdot(kept, self.unit)[:, None] * self.unit
        return (kept + self.add).to(x.dtype)

    @cached_property
    def digest(self) -> int:
        unit = b"" if self.unit is None else self.unit.numpy().tobytes()
        return xxhash.xxh3_128_intdigest(bytes([self.keep]) + self.add.numpy().tobytes() + unit)


@dataclass(frozen=True)
class Bound:
    """A change at one site of one row: at `positions`, and at every position from `onward` on."""

    site: str
    layer: int
    change: Change
    positions: tuple[int, ...]
    onward: int | None = None

    @property
    def stage(self) -> int:
        return stage(self.site, self.layer)

    @property
    def first(self) -> int:
        return min(self.positions) if self.onward is None else self.onward

    @property
    def key(self) -> tuple[Any, ...]:
        return (self.site, self.layer, self.change.digest, self.positions, self.onward)

    def within(self, start: int, stop: int) -> Sequence[int]:
        if self.onward is not None:
            return range(max(start, self.onward), stop)
        return [p for p in self.positions if start <= p < stop]


def bind(edits: Edits, prompts: Sequence[Encoded], layout: ModelLayout) -> list[tuple[Bound, ...]]:
    """Check the edits and resolve them for each prompt."""
    if isinstance(edits, Edit):
        edits = [edits]
    each: Any = [edits] * len(prompts) if all(isinstance(e, Edit) for e in edits) else edits
    if len(each) != len(prompts) or not all(
        isinstance(row, Sequence) and all(isinstance(e, Edit) for e in row) for row in each
    ):
        raise InputError(f"Give a list of edits, or one such list for each of the {len(prompts)} prompts.")
    changes = {id(e): e for row in each for e in row}
    made = {key: _changes(edit, len(prompts), layout.width) for key, edit in changes.items()}
    return [
        tuple(bound for edit in row for bound in _place(edit, made[id(edit)][i], prompt, layout))
        for i, (row, prompt) in enumerate(zip(each, prompts, strict=True))
    ]


def _place(edit: Edit, changes: Sequence[Change], prompt: Encoded, layout: ModelLayout) -> Iterator[Bound]:
    positions = prompt.positions(edit.at)
    open_ended = isinstance(edit.at, str) and edit.at in OPEN_ENDED
    if len(changes) not in (1, len(positions)):
        raise InputError(f"A patch holds {len(changes)} tokens, but {edit.at!r} names {len(positions)}.")
    for layer in layout.layers(edit.layer, edit.site):
        if len(changes) > 1:
            yield from (Bound(edit.site, layer, c, (p,)) for c, p in zip(changes, positions, strict=True))
        elif open_ended:
            yield Bound(edit.site, layer, changes[0], (), positions[0])
        elif positions:
            yield Bound(edit.site, layer, changes[0], tuple(sorted(set(positions))))


def _changes(edit: Edit, n: int, width: int) -> list[list[Change]]:
    """For each prompt, one change for all its positions or one for each."""
    if isinstance(edit, Ablate):
        unit = _unit(edit.direction, width)
        mean = torch.as_tensor(0.0 if edit.mean is None else edit.mean)
        level = float(mean) if mean.ndim == 0 else _vectors(mean, width, most=1)[0] @ unit
        return [[Change(level * unit, unit)]] * n
    along = _unit(edit.direction, width) if isinstance(edit, Patch) and edit.direction is not None else None

    def change(vector: Tensor) -> Change:
        if along is not None:
            return Change((vector @ along) * along, along)
        return Change(vector, keep=isinstance(edit, Steer))

    values = edit.vector if isinstance(edit, Steer) else edit.source
    if not hasattr(values, "__len__"):
        raise InputError(f"An edit takes a vector of {width} numbers; for a Direction, give its `.vector`.")
    if len(values) == 0 or not hasattr(values[0], "__len__") or getattr(values[0], "ndim", 1) == 0:
        return [[change(_vectors(values, width, most=1)[0])]] * n
    if len(values) not in (1, n):
        raise InputError(f"An edit holds vectors for {len(values)} prompts, but there are {n}.")
    return [[change(v) for v in _vectors(value, width)] for value in values] * (n if len(values) == 1 else 1)


def _vectors(value: Any, width: int, most: int | None = None) -> Float[Tensor, "token width"]:
    tensor = torch.as_tensor(value).detach().to("cpu", torch.float32, copy=True)
    if tensor.ndim == 0 or tensor.shape[-1] != width or (most and tensor.numel() > most * width):
        raise InputError(f"A vector has shape {tuple(tensor.shape)}, but the model's width is {width}.")
    if not np.isfinite(tensor.numpy()).all():
        raise InputError("An edit's vector holds a NaN or an infinity.")
    return tensor.reshape(-1, width)


def _unit(direction: Any, width: int) -> Float[Tensor, " width"]:
    vector = _vectors(direction, width, most=1)[0]
    if not vector.any():
        raise InputError("A direction of length zero has no projection.")
    return vector / vector.norm()
