"""Has the C library keep freed memory for the next tensor, as CUDA's allocator does."""

from __future__ import annotations

import ctypes
import os
import platform
from functools import cache

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
# The most that glibc accepts for the second.
_LARGEST_HEAP_BLOCK = 32 * 2**20


@cache
def keep_freed_memory() -> None:
    """A program frees each tensor at its last use. glibc would give the pages back, to fault them in on each step."""
    is_tuned = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_tuned:
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, _LARGEST_HEAP_BLOCK)
        libc.mallopt(_TRIM_THRESHOLD, 2**31 - 1)
