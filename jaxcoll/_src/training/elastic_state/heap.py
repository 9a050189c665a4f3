"""Keeps the memory of an old state for the next one."""

import numpy as np

_LARGEST_LEARNT_BYTES = 31 << 20  # glibc learns from no block of 32 MiB or more.


def keep_freed_memory() -> None:
    """Lets glibc keep up to 62 MiB in each arena: twice the largest block that it has unmapped.

    Each step writes a new state and frees the old one. If those pages went back to the kernel, the
    next step would fault them in again, which costs more than writing them. Unlike `mallopt`, this
    leaves a malloc alone that the user has tuned or replaced.
    """
    np.empty(_LARGEST_LEARNT_BYTES, np.uint8)
