"""Checksums of weights, taken where they lie, in one pass at the speed of memory."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from metaprobe.engine.packed import stored_tensors

_CHUNK = 2**26  # values at a time, which bounds the memory that a rounded copy takes
_LANES = 8191  # a prime, so that rows or columns which change places fall into other lanes


def digest(*parts: Any) -> str:
    """A short hash of plain values."""
    return xxhash.xxh3_64_hexdigest(repr(parts).encode())


def checksum(tensor: Tensor, dtype: torch.dtype | None = None) -> str:
    """Of every byte of the tensor, after rounding to `dtype`. Sums of integers are the same on any device."""
    hashed, flat = xxhash.xxh3_64(), tensor.detach().reshape(-1)
    for start in range(0, len(flat), _CHUNK):
        chunk = flat[start : start + _CHUNK]
        chunk = chunk.cpu() if chunk.device.type == "mps" else chunk  # its 64-bit sums are not known to be exact
        data = chunk.to(dtype or chunk.dtype).contiguous().view(torch.uint8)
        if whole := len(data) - len(data) % (8 * _LANES):
            aligned = data.clone() if data.storage_offset() % 8 else data
            lanes = aligned[:whole].view(torch.int64).view(-1, _LANES).sum(0)
            data = torch.cat([lanes.view(torch.uint8), data[whole:]])
        hashed.update(data.cpu().numpy().data)
    return hashed.hexdigest()


def present(layer: nn.Module) -> AbstractContextManager[Any]:
    """A context in which the layer's own weights can be read, even if they are offloaded."""
    if not any(
        tensor is not None and tensor.is_meta for tensor in (*layer._parameters.values(), *layer._buffers.values())
    ):
        return nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(layer, "cpu")  # type: ignore[no-any-return]


def held(layer: nn.Module, derived: bool = False) -> Iterator[tuple[str, Tensor]]:
    """The plain tensors that hold a layer's own weights, with the scales that a quantiser keeps beside them.

    `derived` adds the buffers that no checkpoint stores.
    """
    for name, tensor in (*layer._parameters.items(), *layer._buffers.items()):
        if tensor is not None and (derived or name not in layer._non_persistent_buffers_set):
            yield from ((name, part) for part in _parts(tensor))
    # bitsandbytes moves the scales of int8 weights from the weight to the layer on first use.
    for owner in (layer._parameters.get("weight"), vars(layer).get("state")):
        if (scales := getattr(owner, "SCB", None)) is not None:
            yield "weight", scales


def _parts(tensor: Tensor) -> list[Tensor]:
    state = getattr(tensor, "quant_state", None)  # of bitsandbytes' 4-bit weights
    scales = state.as_dict().values() if state else ()
    return [*stored_tensors(tensor), *(part for part in scales if isinstance(part, Tensor))]
