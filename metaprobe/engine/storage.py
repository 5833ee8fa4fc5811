"""Finished rows on disk. The cache finds a row whichever batch it was computed in; a capture's folder keeps batches."""

import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from metaprobe.engine.job import Job, Row
from metaprobe.engine.outputs import Part
from metaprobe.store.shards import ShardError, read_shard, write_shard

_KEYS = "keys"  # a cached shard's tensor of its rows' keys

Stored = tuple[str, Mapping[str, Tensor], dict[int, int]]  # a shard's name and tensors, and each wanted row's place


def row_keys(identity: Any, job: Job, rows: Sequence[Row]) -> tuple[str, list[bytes]]:
    """A name for the model with the job, and one for each row from everything that its result depends on."""
    family = xxhash.xxh3_128(repr((identity, job)).encode())
    keys = []
    for row in rows:
        hashed = family.copy()
        about = (row.ids, [edit.key for edit in row.edits], row.taps, tuple(row.reads), row.seed)
        hashed.update(repr(about).encode())
        keys.append(hashed.digest())
    return family.hexdigest()[:12], keys


def shard_name(family: str, keys: Sequence[bytes]) -> str:
    """It starts with the family's, so that a search opens no other model's or job's files."""
    return f"{family}{xxhash.xxh3_128_hexdigest(b''.join(keys))[:20]}.safetensors"


@dataclass(frozen=True)
class Storage:
    """Where one call's rows go: the cache's `folder`, or that of a `capture`, which must be written or fail."""

    folder: Path
    family: str
    keys: Sequence[bytes]
    capture: bool

    def path(self, rows: Sequence[int]) -> Path:
        return self.folder / shard_name(self.family, [self.keys[r] for r in rows])

    def captured(self, rows: Sequence[int]) -> dict[str, Tensor] | None:
        """A batch that an earlier run of this capture finished, unless it is missing or damaged."""
        with suppress(ShardError):
            return read_shard(self.path(rows)) if self.capture else None
        return None

    def add(self, rows: Sequence[int], tensors: Mapping[str, Tensor], written: bool) -> Part:
        if not self.capture:
            tensors = {**tensors, _KEYS: torch.from_numpy(np.array([list(self.keys[r]) for r in rows], np.uint8))}
        return self.keep(Part(rows, tensors), self.path(rows).name, written)

    def keep(self, part: Part, name: str, written: bool) -> Part:
        """The part with its activations on disk only, in the file `name`, which may be `written` already."""
        try:
            if not written:
                write_shard(self.folder / name, part.tensors)
        except ShardError as error:
            if self.capture:
                raise
            warnings.warn(f"{error}. Going on without the cache; this run cannot be resumed.", stacklevel=1)
            return part
        small = {key: tensor for key, tensor in part.tensors.items() if not key.startswith("layer.")}
        return replace(part, tensors=small, path=self.folder / name)


class RowIndex:
    """Where each row of the shards seen so far is. A shard's name is made from its keys, so they never change."""

    def __init__(self) -> None:
        self._seen: set[Path] = set()
        self._places: dict[bytes, list[tuple[Path, int]]] = defaultdict(list)

    def find(self, storage: Storage) -> Iterator[Stored]:
        """Each sound shard that has some of the call's rows."""
        present = set(storage.folder.glob(f"{storage.family}*.safetensors"))
        for path in present - self._seen:
            with suppress(ShardError):
                for place, key in enumerate(read_shard(path, [_KEYS])[_KEYS].numpy()):
                    self._places[key.tobytes()].append((path, place))
                self._seen.add(path)
        held: dict[Path, dict[int, int]] = defaultdict(dict)
        for row, key in enumerate(storage.keys):
            for path, place in self._places.get(key, ()):
                held[path][row] = place
        found: set[int] = set()
        # The fullest first: rows that were computed together share their rounding.
        for path in sorted(present & held.keys(), key=lambda path: (-len(held[path]), path)):
            if places := {row: place for row, place in held[path].items() if row not in found}:
                try:
                    tensors = read_shard(path)
                except ShardError:  # its rows are computed again
                    continue
                found |= places.keys()
                yield path.name, tensors, places
