"""Keeping the host's memory steady from one batch to the next."""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from eventcap.core.precision import without_onednn
from eventcap.core.types import Precision

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h
_ONEDNN_CACHE_VARIABLES = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "DNNL_PRIMITIVE_CACHE_CAPACITY")
_CACHED_KERNELS = 256  # the default, 1,024, takes about 1 GB


def keep_freed_memory() -> None:
    """Have glibc keep freed buffers for reuse, in this process and in those that it forks.

    It would return them to the system after each batch. Faulting them in again takes a tenth of the time
    of a narrow network's step, or of an image model's pass.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)  # the most that it allows
        mallopt(_M_TRIM_THRESHOLD, 2**29)


def steady_memory(precision: Precision) -> AbstractContextManager[None]:
    """Keep memory from creeping while a CPU trains on batches of ever new shapes.

    oneDNN caches a kernel for each shape, and these small, lasting allocations fragment the heap. So float32
    switches oneDNN off. Half precision is too slow without it, and gets smaller caches instead. Nothing is
    changed if the user has set the cache's size.
    """
    if any(name in os.environ for name in _ONEDNN_CACHE_VARIABLES):
        return nullcontext()
    return without_onednn() if precision == "float32" else _with_small_caches()


@contextmanager
def _with_small_caches() -> Iterator[None]:
    """Size oneDNN's cache and torch's own in front of it. Each reads its variable once, at its first use."""
    names = [name for name in (_ONEDNN_CACHE_VARIABLES[0], "LRU_CACHE_CAPACITY") if name not in os.environ]
    os.environ.update(dict.fromkeys(names, str(_CACHED_KERNELS)))
    try:
        yield
    finally:
        for name in names:
            del os.environ[name]
