"""A path that release 0.1.0 documented."""

from metaprobe.studies.context import Study as Request  # noqa: F401
