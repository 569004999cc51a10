"""Reusing the memory of one batch for the next."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Have glibc keep freed buffers for reuse, in this process and in those that it forks.

    It would return them to the system after each batch. Faulting them in again takes a tenth of the time
    of a narrow network's step, or of an image model's pass.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it allows
        mallopt(_M_TRIM_THRESHOLD, 2**29)
