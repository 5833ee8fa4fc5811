"""A path that release 0.1.0 documented. The code is in `metaprobe.grading`."""
