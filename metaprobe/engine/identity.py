"""What tells one model from another."""

from typing import Any

import torch
import xxhash

from metaprobe import __version__
from metaprobe.engine.decode import run_batch
from metaprobe.engine.job import Job, Row
from metaprobe.engine.plain import Plain
from metaprobe.engine.sites import ModelLayout
from metaprobe.store.shards import checksum

_IDS = (3, 4, 5, 6)  # any vocabulary has these


def identity(layout: ModelLayout) -> str:
    """A hash of the weights, then of all else that decides the model's outputs.

    The weights are read in full, adapters included. Adapter switches and scales are not weights, so they are hashed
    beside the configuration, and a short forward pass answers for any state that both miss.
    """
    import transformers

    module = layout.module
    # The pass comes first: bitsandbytes repacks its weights on first use.
    logits = run_batch(Plain(layout, Job(keep_logits=True), [Row(_IDS, reads=(3,))]))["logits"]
    weights = xxhash.xxh3_128()
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        owner, _, leaf = name.rpartition(".")
        stored = _stored(tensor) if tensor.device.type != "meta" else _offloaded(module.get_submodule(owner), leaf)
        weights.update(f"{name} {tensor.dtype} {tuple(tensor.shape)} {stored}".encode())
    for part in module.modules():  # bitsandbytes moves the scales of int8 weights here
        if (scales := getattr(vars(part).get("state"), "SCB", None)) is not None:
            weights.update(checksum(scales).encode())
    switches = ("scaling", "_active_adapter", "_disable_adapters", "merged_adapters")
    adapters = [[vars(m).get(name) for name in switches] for m in module.modules() if "_active_adapter" in vars(m)]
    versions = (__version__, torch.__version__, transformers.__version__)
    rest = (type(module).__name__, module.config.to_json_string(), adapters, checksum(logits), versions)
    return f"{weights.hexdigest()} {layout.device.type} {xxhash.xxh3_128_hexdigest(repr(rest).encode())}"


def _stored(value: Any) -> str:
    """The checksums of a tensor's bytes, and of the scales and settings that a quantiser keeps with it."""
    if not isinstance(value, torch.Tensor):
        return repr(value)
    if hasattr(value, "__tensor_flatten__"):  # a subclass such as torchao's, which has no bytes of its own
        names, settings = value.__tensor_flatten__()
        return " ".join(_stored(part) for part in (*(getattr(value, name) for name in names), settings))
    state = getattr(value, "quant_state", None)  # of bitsandbytes' 4-bit weights
    return " ".join([checksum(value), *map(_stored, state.as_dict().values() if state else ())])


def _offloaded(owner: torch.nn.Module, name: str) -> str:
    from accelerate.utils import align_module_device

    with align_module_device(owner, "cpu"):
        return _stored(getattr(owner, name))
