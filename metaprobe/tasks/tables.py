"""A path that release 0.1.0 documented."""

from metaprobe.data.bundled.tables import country_names, read_table  # noqa: F401
