"""Returning freed host memory to the system."""

import ctypes
import platform

_TRIM = ctypes.CDLL(None).malloc_trim if platform.libc_ver()[0] == "glibc" else None


def release_freed() -> None:
    """glibc otherwise splits a freed tensor's block for small objects, and takes a new one."""
    if _TRIM:
        _TRIM(0)
