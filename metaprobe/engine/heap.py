"""Keeping freed memory for reuse while batches run on a CPU."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's names for them
_LARGE, _SETTLED = 2**30, 2**25  # glibc's own threshold rises to the second once such blocks have been freed


@contextmanager
def reusing_memory() -> Iterator[None]:
    """Each batch frees its keys and values, and a recurrent layer frees a dozen copies of its state for each token.

    glibc would return them to the system and fault them in again, which can take half of a hybrid model's time. It
    cannot report its settings, so they are left alone if the user has chosen any.
    """
    chosen = any(name.startswith("MALLOC_") for name in os.environ) or "malloc" in os.environ.get("GLIBC_TUNABLES", "")
    if chosen or platform.libc_ver()[0] != "glibc":
        yield
        return
    _keep(_LARGE, _LARGE)
    try:
        yield
    finally:
        _keep(_SETTLED, 2 * _SETTLED)


def _keep(largest_block: int, most_free: int) -> None:
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_MMAP_THRESHOLD, largest_block)
    mallopt(_TRIM_THRESHOLD, most_free)
