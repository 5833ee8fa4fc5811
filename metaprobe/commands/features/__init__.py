"""`metaprobe features`."""
