"""Aligned memory for large arrays, which has been used before if possible.

malloc hands large blocks back to the system, which must then map and clear their pages again. For a one-hot batch
that costs more than making it. So the memory of such an array is kept when its last view is gone.
"""

import weakref
from collections import deque

import numpy as np

_ALIGNMENT = 64  # TensorFlow takes over an array without copying it only if it is aligned so
_SMALLEST_KEPT = 256 << 10
_LARGEST_KEPT = 32 << 20
# Only single calls of `append` and `pop` touch it. These are safe in any thread, and inside the garbage collector.
_spare: deque[memoryview] = deque(maxlen=8)


def aligned_bytes(size: int) -> np.ndarray:
    """Like `np.empty(size, np.uint8)`."""
    if not _SMALLEST_KEPT <= size <= _LARGEST_KEPT:
        return _allocate(size)
    # The batches of other buckets differ a little in size.
    block = _spare_block(size) or _allocate(size + size // 16).data
    # Views of an array over a memoryview refer to that array, and not to the memory's owner.
    array = np.frombuffer(block, np.uint8, size)
    weakref.finalize(array, _spare.append, block).atexit = False
    return array


def _allocate(size: int) -> np.ndarray:
    room = np.empty(size + _ALIGNMENT, np.uint8)
    start = -room.ctypes.data % _ALIGNMENT
    return room[start : start + size]


def _spare_block(size: int) -> memoryview | None:
    """The block that came back last among those that fit, since it may still be in the processor's cache."""
    unfit = []
    try:
        while True:
            block = _spare.pop()
            if size <= len(block) <= 2 * size:
                return block
            unfit.append(block)
    except IndexError:
        return None
    finally:
        while unfit:
            _spare.append(unfit.pop())
