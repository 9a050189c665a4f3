"""Keeps the memory of an old state for the next one."""

import ctypes
import os

_M_TOP_PAD, _M_MMAP_THRESHOLD = -2, -3
_HEAP_BYTES = 64 << 20  # Of a thread's heap in glibc, which holds blocks of up to half of that.


def keep_freed_memory() -> None:
    """For the rest of the process, unless the user has tuned malloc.

    Each step writes a new state and frees the old one. glibc would give those pages back to the
    kernel, and the next step would fault them in again, which costs more than writing them.
    """
    if "glibc.malloc" in os.environ.get("GLIBC_TUNABLES", "") or any(
        f"MALLOC_{name}_" in os.environ for name in ("TOP_PAD", "TRIM_THRESHOLD", "MMAP_THRESHOLD")
    ):
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_TOP_PAD, _HEAP_BYTES)
    mallopt(_M_MMAP_THRESHOLD, _HEAP_BYTES // 2)  # It would have risen to this by itself.
