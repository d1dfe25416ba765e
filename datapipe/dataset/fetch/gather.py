"""Copying thousands of small pieces out of mapped files, in a few system calls and outside the GIL.

A `pread` for each piece costs up to eight times as much. Copying them with NumPy would be as fast, but a file
that is truncated meanwhile, or a failing disk, would end the process with SIGBUS. So the kernel copies them
within this process, with Linux's `process_vm_writev`, and reports such trouble as an error.
"""

import ctypes
import functools
import os
from typing import Any

import numpy as np

from datapipe._core.arrays import aligned_bytes

_MOST_PIECES = 1024  # IOV_MAX
_FEWEST_PIECES = 8
_LARGEST_MEAN_PIECE = 64 << 10


@functools.cache
def _system_call() -> Any:
    """None where the system lacks the call, or a sandbox forbids it."""
    function = getattr(ctypes.CDLL(None), "process_vm_writev", None)
    if function is None or ctypes.sizeof(ctypes.c_void_p) != 8:
        return None
    pointer, count = ctypes.c_void_p, ctypes.c_ulong
    function.argtypes = [ctypes.c_int, pointer, count, pointer, count, ctypes.c_ulong]
    function.restype = ctypes.c_ssize_t
    copied_nothing = function(os.getpid(), None, 0, None, 0, 0) == 0
    return function if copied_nothing else None


def pays(offsets: np.ndarray) -> bool:
    """Whether `gather` is available, and faster for these pieces than a call for each."""
    count = len(offsets) - 1
    many_and_small = count >= _FEWEST_PIECES and offsets[-1] <= _LARGEST_MEAN_PIECE * count
    return many_and_small and _system_call() is not None


def gather(addresses: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Bytes in which the piece at `addresses[i]` fills `offsets[i]` to `offsets[i + 1]`. Raises OSError."""
    pieces = np.stack([addresses, np.diff(offsets)], axis=1, dtype=np.int64)
    joined = aligned_bytes(int(offsets[-1]))
    process = os.getpid()
    for first in range(0, len(pieces), _MOST_PIECES):
        sources = pieces[first : first + _MOST_PIECES]
        start, stop = offsets[first], offsets[first + len(sources)]
        target = np.array([joined.ctypes.data + start, stop - start], np.int64)
        copied = _system_call()(process, sources.ctypes.data, len(sources), target.ctypes.data, 1, 0)
        if copied != stop - start:
            raise OSError("A mapped file could not be read.")
    return joined
