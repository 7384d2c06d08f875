"""When glibc hands freed host memory back to the system. With another C library, these do nothing."""

import ctypes
import os
import platform
from functools import cache

SMALL_BYTES = 2**20
_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# The most that glibc accepts for the second.
_LARGEST_HEAP_BLOCK = 32 * 2**20
_glibc = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def release(freed_bytes: int) -> None:
    """glibc keeps the hole that each whole tensor leaves between pieces, and the holes add up to the whole model."""
    if _glibc is not None and freed_bytes >= SMALL_BYTES:
        _glibc.malloc_trim(0)


@cache
def keep_freed_memory() -> None:
    """A program frees each tensor at its last use. glibc would give the pages back, to fault them in on each step."""
    if _glibc is not None and not any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ):
        _glibc.mallopt(_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        _glibc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
