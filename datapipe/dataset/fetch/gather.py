"""Copying thousands of small pieces out of mapped files, in a few system calls and outside the GIL.

A `pread` for each piece costs four times as much. Copying them ourselves would be as fast, but a file that is
truncated meanwhile, or a failing disk, would end the process with SIGBUS. So the kernel copies: `pwritev` joins
the pieces in a file in memory, and reports such trouble as an error.
"""

import ctypes
import functools
import os
from typing import IO, Any

import numpy as np

AVAILABLE = hasattr(os, "memfd_create") and ctypes.sizeof(ctypes.c_void_p) == 8
_MOST_PIECES = 1024  # IOV_MAX
_FEWEST_PIECES = 32
_LARGEST_MEAN_PIECE = 8192  # the second copy of a larger piece costs more than a call of its own

_spare_files: list[IO[bytes]] = []
os.register_at_fork(after_in_child=_spare_files.clear)


@functools.cache
def _pwritev() -> Any:
    """`os.pwritev` wants a Python object for each piece."""
    function = ctypes.CDLL(None).pwritev
    function.argtypes = [ctypes.c_int, ctypes.c_void_p, ctypes.c_int, ctypes.c_int64]
    function.restype = ctypes.c_ssize_t
    return function


def pays(offsets: np.ndarray) -> bool:
    """Whether `gather` is available, and faster for these pieces than a call for each."""
    count = len(offsets) - 1
    return AVAILABLE and count >= _FEWEST_PIECES and offsets[-1] <= _LARGEST_MEAN_PIECE * count


def gather(addresses: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Bytes in which the piece at `addresses[i]` fills `offsets[i]` to `offsets[i + 1]`. Raises OSError."""
    pieces = np.stack([addresses, np.diff(offsets)], axis=1, dtype=np.int64)
    joined = np.empty(offsets[-1], np.uint8)
    try:
        file = _spare_files.pop()
    except IndexError:
        file = open(os.memfd_create("datapipe"), "rb", buffering=0)  # noqa: SIM115 (kept for the next call)
    try:
        for start in range(0, len(pieces), _MOST_PIECES):
            part = pieces[start : start + _MOST_PIECES]
            target = joined[offsets[start] : offsets[start + len(part)]]
            if _pwritev()(file.fileno(), part.ctypes.data, len(part), 0) != len(target):
                raise OSError("A mapped file could not be read.")
            os.preadv(file.fileno(), [target.data], 0)
        return joined
    finally:
        _spare_files.append(file)
