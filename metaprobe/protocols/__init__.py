"""One file for each `metaprobe study NAME`. A file here is listed by its docstring, and run by its `run`."""
