"""Short passes through recurrent layers on a CPU.

transformers fills a pass up to a whole chunk of 64 to 256 tokens before it scans them, so an arm's few tokens would
cost as much as that many. The size of a chunk changes only rounding.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from metaprobe.engine.sites import ModelLayout

_DELTA_CHUNK = 64


class Scans:
    """A model's recurrent layers. On an accelerator none is touched, since each size would compile a kernel."""

    def __init__(self, layout: ModelLayout) -> None:
        layers: list[Any] = [m for m in layout.blocks.modules() if hasattr(m, "A_log") and layout.device.type == "cpu"]
        self._state_spaces = [layer for layer in layers if isinstance(getattr(layer, "chunk_size", None), int)]
        self._delta_rule = any("Delta" in type(layer).__name__ for layer in layers)

    def arguments(self, tokens: int) -> dict[str, int]:
        """For a pass of so many tokens. A delta rule takes the size from the model's arguments."""
        return {"chunk_size": tokens} if self._delta_rule and 1 < tokens < _DELTA_CHUNK else {}

    @contextmanager
    def sized(self, tokens: int) -> Iterator[None]:
        """A state-space layer holds the size itself."""
        sizes = [layer.chunk_size for layer in self._state_spaces]
        try:
            for layer in self._state_spaces:
                layer.chunk_size = min(layer.chunk_size, tokens)
            yield
        finally:
            for layer, size in zip(self._state_spaces, sizes, strict=True):
                layer.chunk_size = size
