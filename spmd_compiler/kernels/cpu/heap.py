"""Have glibc keep a step's memory for the next one. By default it returns it, and every page faults in again."""

import ctypes
import functools
import os
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
KEPT_BYTES = 1 << 30
LARGEST_BLOCK = 32 << 20  # glibc's own limit; larger blocks are still mapped and unmapped


@functools.cache
def keep_between_steps() -> None:
    """Raise glibc's thresholds, unless the user has tuned malloc."""
    settings = ("MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_", "MALLOC_TOP_PAD_", "GLIBC_TUNABLES")
    if platform.libc_ver()[0] == "glibc" and not any(name in os.environ for name in settings):
        mallopt = ctypes.CDLL(None).mallopt
        if mallopt(M_MMAP_THRESHOLD, LARGEST_BLOCK):
            mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
