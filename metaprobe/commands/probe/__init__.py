"""`metaprobe probe`."""
