"""What the engine establishes about a model before it trusts a shortcut."""

import torch

from metaprobe.engine.decode import run_batch
from metaprobe.engine.edits import Bound, Change
from metaprobe.engine.job import Job, Row
from metaprobe.engine.plain import Plain
from metaprobe.engine.sites import ModelLayout
from metaprobe.engine.tree import Tree

_IDS = (3, 4, 5, 6)  # any vocabulary has these


def why_not_shared(layout: ModelLayout) -> str | None:
    """None if the shared path reproduces the plain one on a small tree of edited rows."""
    config, depth = layout.config, len(layout.blocks)
    kinds = set(getattr(config, "layer_types", None) or ())
    if not getattr(layout.module, "_supports_attention_backend", False):
        return "its attention does not go through transformers' attention interface"
    if other := kinds - {"full_attention", "sliding_attention"}:
        return f"it has {', '.join(sorted(other))} layers"
    nudge = Change(torch.linspace(-0.1, 0.1, layout.width))
    edits = [(Bound("resid_post", layer, nudge, (2,)),) for layer in (0, depth // 2, depth - 1)]
    # Ordinary tokens: the first few are often untrained, and on those a model can magnify rounding a hundredfold.
    a, b, c, d = (i + min(config.vocab_size - 7, 1000) for i in _IDS)
    rows = [Row((a, b, c, d), e, reads=(3,)) for e in edits]
    rows += [Row(ids, reads=(3,)) for ids in ((a, d, b, c), (d, c, b, a))]
    job = Job(keep_logits=True)
    plain = run_batch(Plain(layout, job, rows))["logits"]
    tree = Tree(layout, job, rows)
    try:
        shared = run_batch(tree)["logits"]
    except Exception as error:  # whatever an unfamiliar architecture raises, the plain path still serves it
        return f"it cannot run as a tree ({type(error).__name__}: {error})"
    window = getattr(config, "sliding_window", None)
    if window and (not kinds or "sliding_attention" in kinds) and window not in tree.memory.windows:
        return "it applies its sliding window by a mask of its own"
    tolerance = max(1e-3, 8 * torch.finfo(layout.module.dtype).eps)
    if not ((shared - plain).norm(dim=1) <= tolerance * plain.norm(dim=1)).all():
        return "its logits depend on how tokens are laid out"
    return None
