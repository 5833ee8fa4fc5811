"""The way of running a model that the self-check found exact for it."""

from dataclasses import dataclass
from typing import Literal

from metaprobe.engine.resumed import Resumption
from metaprobe.engine.sites import ModelLayout

PathName = Literal["shared", "resumed", "plain"]


@dataclass(frozen=True)
class Route:
    path: PathName
    reason: str | None  # why it takes no faster path
    token_bytes: int  # of a token's keys and values, over all layers
    row_bytes: int = 0  # of the states that do not grow with a row's length
    resumption: Resumption | None = None

    def __str__(self) -> str:
        return self.path if self.reason is None else f"{self.path}: {self.reason}"


def plain_route(layout: ModelLayout, reason: str) -> Route:
    """The other paths measure their memory. This one goes by the configuration, as if every layer had attention."""
    total = 0
    for config in layout.config.per_layer_config if layout.config.is_heterogeneous else [layout.config]:
        heads = getattr(config, "num_attention_heads", 1)
        head_width = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or layout.width // heads
        total += head_width * (getattr(config, "num_key_value_heads", None) or heads)
    repeats = 1 if layout.config.is_heterogeneous else len(layout.blocks)
    return Route("plain", reason, int(2 * total * repeats * layout.module.dtype.itemsize))
