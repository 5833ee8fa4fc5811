"""Finished batches, and activations that are read from them a layer at a time."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from jaxtyping import Float
from torch import Tensor

from metaprobe.errors import InputError
from metaprobe.store.atomic import atomic_path
from metaprobe.store.runs import writing_to
from metaprobe.store.shards import read_shard

MANIFEST, FORMAT = "activations.json", 1


@dataclass(frozen=True)
class Part:
    """One batch's results. With a `path`, its activations are on disk only.

    A stored batch may hold other rows too, or these in another order. `places` then says where each of `rows` is.
    """

    rows: Sequence[int]
    tensors: Mapping[str, Tensor]
    path: Path | None = None
    places: Sequence[int] | None = None

    @property
    def tap_counts(self) -> list[int]:
        return self._chosen(self.tensors["counts"][:, 0].tolist())

    def layer(self, layer: int) -> Float[Tensor, "tap width"]:
        name = f"layer.{layer}"
        taps = self.tensors[name] if self.path is None else read_shard(self.path, [name])[name]
        return taps if self.places is None else torch.cat(self._split(taps, 0))

    def reads(self, name: str) -> list[Tensor]:
        """A per-read tensor, split by row."""
        return self._split(self.tensors[name], 1)

    def _split(self, tensor: Tensor, column: int) -> list[Tensor]:
        return self._chosen(tensor.split(self.tensors["counts"][:, column].tolist()))

    def _chosen(self, by_place: Sequence[Any]) -> list[Any]:
        return list(by_place) if self.places is None else [by_place[place] for place in self.places]


def by_row(parts: Sequence[Part], name: str) -> list[Tensor]:
    """A per-read tensor, split by row, in the order that the rows were asked for."""
    split = {row: reads for part in parts for row, reads in zip(part.rows, part.reads(name), strict=True)}
    return [split[row] for row in range(len(split))]


class Activations:
    """Captured activations, one row for each token or pooled span, in prompt order."""

    def __init__(self, parts: Sequence[Part], layers: Sequence[int], site: str, width: int) -> None:
        self._parts, self.layers, self.site, self.width = parts, tuple(layers), site, width

    @cached_property
    def counts(self) -> list[int]:
        """How many rows each prompt has."""
        by_prompt = {r: n for p in self._parts for r, n in zip(p.rows, p.tap_counts, strict=True)}
        return [by_prompt[row] for row in range(len(by_prompt))]

    @property
    def shape(self) -> tuple[int, int, int]:
        return sum(self.counts), len(self.layers), self.width

    @cached_property
    def _targets(self) -> list[Tensor]:
        starts = np.cumsum([0, *self.counts])
        return [torch.from_numpy(np.concatenate([np.arange(*starts[r : r + 2]) for r in p.rows])) for p in self._parts]

    def layer(self, layer: int) -> Float[Tensor, "row width"]:
        """The activations at `layer`, in memory."""
        if layer not in self.layers:
            raise InputError(f"Layer {layer} was not captured; these were: {', '.join(map(str, self.layers))}.")
        out = torch.empty(self.shape[0], self.width)
        for part, target in zip(self._parts, self._targets, strict=True):
            out[target] = part.layer(layer)
        return out

    def load(self) -> Float[Tensor, "row layer width"]:
        """All layers, in memory."""
        out = torch.empty(self.shape)
        for i, layer in enumerate(self.layers):
            out[:, i] = self.layer(layer)
        return out

    def __iter__(self) -> Iterator[Tensor]:
        return map(self.layer, self.layers)

    def __repr__(self) -> str:
        return f"Activations(shape={self.shape}, site={self.site!r})"

    def write_manifest(self, folder: Path) -> None:
        """Mark the capture in `folder` as finished, so that `mp.load_activations` opens it."""
        shards = [{"file": part.path.name, "rows": list(part.rows)} for part in self._parts if part.path]
        about = {"format": FORMAT, "site": self.site, "layers": self.layers, "width": self.width, "shards": shards}
        with writing_to(folder), atomic_path(folder / MANIFEST) as temporary:
            temporary.write_text(json.dumps(about | {"checksum": _seal(about)}))


def _seal(about: Mapping[str, Any]) -> str:
    """The manifest says which prompt each row belongs to, so damage to it would mislabel sound data."""
    return xxhash.xxh3_128_hexdigest(json.dumps(about, sort_keys=True).encode())


def _read_manifest(folder: Path) -> dict[str, Any] | None:
    """None if it is missing or damaged."""
    try:
        about: dict[str, Any] = json.loads((folder / MANIFEST).read_bytes())
        if about["format"] > FORMAT:
            raise InputError(f"{folder} was written by a newer metaprobe (format {about['format']}).")
        return about if about.pop("checksum") == _seal(about) else None
    except (OSError, json.JSONDecodeError, UnicodeError, KeyError, TypeError):
        return None


def holds_another(folder: Path, shards: Sequence[tuple[str, Sequence[int]]]) -> bool:
    """Whether `folder` has a finished capture that is not made of these files, each with these prompts."""
    about = _read_manifest(folder)
    return about is not None and [(shard["file"], shard["rows"]) for shard in about["shards"]] != shards


def load_activations(folder: str | Path) -> Activations:
    """Open the activations that `Model.capture` saved in `folder`. No model is needed."""
    folder = Path(folder).expanduser()
    if (about := _read_manifest(folder)) is None:
        raise InputError(f"{folder} holds no finished capture: {MANIFEST} is missing or damaged.")
    paths = [(shard["rows"], folder / Path(shard["file"]).name) for shard in about["shards"]]
    parts = [Part(rows, read_shard(path, ["counts"]), path) for rows, path in paths]
    return Activations(parts, about["layers"], about["site"], about["width"])
