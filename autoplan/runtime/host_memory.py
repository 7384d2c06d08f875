"""Hands freed host memory back to the system."""

import ctypes
import sys

SMALL_BYTES = 2**20
_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release(freed_bytes: int) -> None:
    """glibc keeps the hole that each whole tensor leaves between pieces, and the holes add up to the whole model."""
    if _trim is not None and freed_bytes >= SMALL_BYTES:
        _trim(0)
