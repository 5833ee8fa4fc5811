"""Tensors on disk, each with a checksum, so that damage is never read as data."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

import torch
import xxhash
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from metaprobe.errors import InputError
from metaprobe.store.atomic import atomic_path

FORMAT = "1"


class ShardError(InputError):
    """A shard is missing or damaged, or cannot be written."""


def checksum(tensor: Tensor) -> str:
    return xxhash.xxh3_128_hexdigest(tensor.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data)


def _seal(path: Path, tensor: Tensor) -> str:
    """Covers the file's name too: a shard copied over another must not pass."""
    return f"{path.name} {tensor.dtype} {tuple(tensor.shape)} {checksum(tensor)}"


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None) -> None:
    """With the permissions of any new file; safetensors alone would let only its owner read it."""
    path.touch()
    mode = path.stat().st_mode
    save_file(dict(tensors), path, metadata)
    with suppress(OSError):  # some network file systems have no modes
        path.chmod(mode)


def write_shard(path: Path, tensors: Mapping[str, Tensor]) -> None:
    metadata = {name: _seal(path, tensor) for name, tensor in tensors.items()} | {"format": FORMAT}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_path(path) as temporary:
            save_tensors(temporary, tensors, metadata)
    except (OSError, SafetensorError) as error:
        raise ShardError(f"Cannot write to {path.parent}: {error}") from error


def read_shard(path: Path, names: Iterable[str] | None = None) -> dict[str, Tensor]:
    """The named tensors, or all. The file is memory-mapped, so only those are read."""
    try:
        with safe_open(path, "pt") as file:
            seals = dict(file.metadata() or {})
            if seals.pop("format", None) != FORMAT:
                raise ShardError(f"{path} is damaged, or was written by a newer metaprobe.")
            tensors = {name: file.get_tensor(name).clone() for name in (seals if names is None else names)}
    except (OSError, SafetensorError) as error:
        raise ShardError(f"{path} is missing or damaged. Run the same call again to recompute it.") from error
    if not tensors or any(_seal(path, tensor) != seals.get(name) for name, tensor in tensors.items()):
        raise ShardError(f"{path} is damaged. Run the same call again to recompute it.")
    return tensors
