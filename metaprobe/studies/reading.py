"""A path that release 0.1.0 documented."""

from metaprobe.probes.crossfitted import CrossFittedProbe as Probed  # noqa: F401
from metaprobe.probes.crossfitted import failures, inside  # noqa: F401
