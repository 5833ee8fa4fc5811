"""Tensors to and from a device with as few waits as can be, and how much memory it has free."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
import psutil
import torch
from torch import Tensor


def kind(device: torch.device) -> Literal["cpu", "accelerator"]:
    """The key of every table of sizes that differ between a CPU and the rest."""
    return "cpu" if device.type == "cpu" else "accelerator"


def upload(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """`values` on `device`. The copy joins its queue, and the host does not wait for the work ahead of it."""
    # MPS may read the source after it has been freed.
    return torch.as_tensor(values).to(device, non_blocking=device.type not in ("cpu", "mps"))


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Small tensors as float32 on the CPU, in one wait. Integers are exact up to 2**24."""
    joined = torch.cat([tensor.to(tensors[-1].device, torch.float32).flatten() for tensor in tensors]).cpu()
    return [part.view(t.shape) for part, t in zip(joined.split([t.numel() for t in tensors]), tensors, strict=True)]


def free_bytes(device: torch.device) -> float:
    """What could be allocated now, counting what torch holds for reuse. Infinite if the device does not say."""
    if device.type == "cpu":
        return float(psutil.virtual_memory().available)
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    backend = torch.get_device_module(device)
    if not hasattr(backend, "mem_get_info"):
        return float("inf")
    return float(backend.mem_get_info(device)[0] + backend.memory_reserved(device) - backend.memory_allocated(device))
