"""Finished rows in the disk cache, found whichever batch they were computed in."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor

from metaprobe.engine.job import Job, Row
from metaprobe.store.shards import ShardError, read_shard

KEYS = "keys"  # a shard's tensor of its rows' keys
_KEY_BYTES = 16

Stored = tuple[Path, Mapping[str, Tensor], dict[int, int]]  # a shard, its tensors, and each wanted row's place in it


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


def key_tensor(keys: Sequence[bytes]) -> Tensor:
    return torch.from_numpy(np.frombuffer(b"".join(keys), dtype=np.uint8).reshape(-1, _KEY_BYTES).copy())


class RowIndex:
    """Where each row of the shards seen so far is. A shard's name is made from its keys, so they never change."""

    def __init__(self) -> None:
        self._seen: set[Path] = set()
        self._places: dict[bytes, list[tuple[Path, int]]] = defaultdict(list)

    def find(self, folder: Path, family: str, keys: Sequence[bytes]) -> Iterator[Stored]:
        """Each sound shard that has some of these rows."""
        present = set(folder.glob(f"{family}*.safetensors"))
        for path in present - self._seen:
            with suppress(ShardError):
                for place, key in enumerate(read_shard(path, [KEYS])[KEYS].numpy()):
                    self._places[key.tobytes()].append((path, place))
                self._seen.add(path)
        held: dict[Path, dict[int, int]] = defaultdict(dict)
        for row, key in enumerate(keys):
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
                yield path, tensors, places
