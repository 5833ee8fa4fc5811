"""`python -m metaprobe`, which is also how `torchrun -m` starts it."""

from metaprobe.cli import main

main()
