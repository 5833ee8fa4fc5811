"""Sharing batches among the processes that `torchrun` or `accelerate launch` started."""

import atexit
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch import Tensor

from metaprobe.engine.storage import Stored
from metaprobe.errors import InputError


def launched() -> tuple[int, int]:
    """This process's rank and the number of processes, as the launcher set them."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@cache
def _group() -> Any:
    """Results travel as CPU bytes, so gloo serves whatever device computed them."""
    if dist.is_initialized():
        return dist.new_group(backend="gloo")
    if missing := [name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ]:
        world = launched()[1]
        raise InputError(f"WORLD_SIZE is {world}, but {missing[0]} is not set. Unset it, or launch with torchrun.")
    dist.init_process_group("gloo")
    atexit.register(dist.destroy_process_group)
    return dist.group.WORLD


def broadcast(data: bytes, source: int) -> bytes:
    group, mine = _group(), launched()[0] == source
    size = torch.tensor([len(data)])
    dist.broadcast(size, source, group=group)
    buffer = torch.frombuffer(bytearray(data), dtype=torch.uint8) if mine else torch.empty(int(size), dtype=torch.uint8)
    dist.broadcast(buffer, source, group=group)
    return buffer.numpy().tobytes()


def share(tensors: Mapping[str, Tensor] | None, source: int) -> dict[str, Tensor]:
    """The tensors that process `source` holds, on every process."""
    return load(broadcast(b"" if tensors is None else save(dict(tensors)), source))


def relay(shards: Iterable[Stored]) -> Iterator[Stored]:
    """The first process's `shards`, on every process."""
    if launched()[0] == 0:
        for name, tensors, places in shards:
            broadcast(json.dumps([name, list(places.items())]).encode(), 0)
            yield name, share(tensors, 0), places
        broadcast(b"null", 0)
        return
    while about := json.loads(broadcast(b"", 0)):
        yield about[0], share(None, 0), dict(about[1])


def agree(request: str) -> None:
    """Mixing the batches of different requests would give wrong numbers silently."""
    if len({broadcast(request.encode(), rank) for rank in range(launched()[1])}) > 1:
        raise InputError("The processes were given different models, data or options; each must make the same calls.")
