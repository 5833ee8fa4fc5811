"""The cache's key for a model: all that decides its outputs, but for how threads and batches round them."""

import torch

from metaprobe import __version__
from metaprobe.engine.checksums import checksum, digest, held, present
from metaprobe.engine.decode import run_batch
from metaprobe.engine.job import Job, Row
from metaprobe.engine.plain import Plain
from metaprobe.engine.sites import ModelLayout

_IDS = (3, 4, 5, 6)  # any vocabulary has these


def identity(layout: ModelLayout) -> str:
    """A hash of the weights, then of all else that decides the model's outputs.

    The weights are read in full, adapters included. Adapter switches and scales are not weights, so they are hashed
    beside the configuration, and a short forward pass answers for any state that both miss.
    """
    import transformers

    module = layout.module
    # The pass comes first: bitsandbytes may repack its weights on first use.
    logits = _trial(layout)
    weights = []
    for path, layer in module.named_modules():
        with present(layer):
            weights += [(path, name, t.dtype, tuple(t.shape), checksum(t)) for name, t in held(layer, derived=True)]
    switches = ("scaling", "_active_adapter", "_disable_adapters", "merged_adapters")
    adapters = [[vars(m).get(name) for name in switches] for m in module.modules() if "_active_adapter" in vars(m)]
    versions = (__version__, torch.__version__, transformers.__version__)
    rest = (type(module).__name__, module.config.to_json_string(), adapters, checksum(logits), versions)
    return f"{digest(weights)} {layout.device.type} {digest(rest)}"


def _trial(layout: ModelLayout) -> torch.Tensor:
    """On one thread, since a product's last bit depends on how it is divided among them."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        return run_batch(Plain(layout, Job(keep_logits=True), [Row(_IDS, reads=(3,))]))["logits"]
    finally:
        torch.set_num_threads(threads)
