"""A path that release 0.1.0 documented."""

from metaprobe.report.builder import ResultBuilder as Additions  # noqa: F401
