"""What tells one model from another."""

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
    weights = xxhash.xxh3_128()
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        stored = checksum(tensor) if tensor.device.type != "meta" else _offloaded(module, name)
        weights.update(f"{name} {tensor.dtype} {tuple(tensor.shape)} {stored}".encode())
    switches = ("scaling", "_active_adapter", "_disable_adapters", "merged_adapters")
    adapters = [[vars(m).get(name) for name in switches] for m in module.modules() if "_active_adapter" in vars(m)]
    logits = run_batch(Plain(layout, Job(keep_logits=True), [Row(_IDS, reads=(3,))]))["logits"]
    versions = (__version__, torch.__version__, transformers.__version__)
    rest = (type(module).__name__, module.config.to_json_string(), adapters, checksum(logits), versions)
    return f"{weights.hexdigest()} {layout.device.type} {xxhash.xxh3_128_hexdigest(repr(rest).encode())}"


def _offloaded(module: torch.nn.Module, name: str) -> str:
    from accelerate.utils import align_module_device

    owner, _, leaf = name.rpartition(".")
    with align_module_device(module.get_submodule(owner), "cpu"):
        return checksum(getattr(module.get_submodule(owner), leaf))
