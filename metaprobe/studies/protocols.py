"""A path that release 0.1.0 documented. Its modules are those of `metaprobe.protocols`."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[1] / "protocols")]
