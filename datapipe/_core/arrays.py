"""The few array operations with which one function serves both NumPy arrays and TensorFlow tensors.

Large NumPy arrays get aligned memory that has been used before. malloc hands large blocks back to the system, which
must then map and clear their pages again, and for a one-hot batch that costs more than making it. So the memory of such
an array is kept when its last view is gone.
"""

import contextlib
import functools
import math
import sys
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from datapipe.errors import UsageError

_ALIGNMENT = 64  # TensorFlow takes over an array without copying it only if it is aligned so
_SMALLEST_KEPT = 256 << 10
_LARGEST_KEPT = 64 << 20
_MOST_KEPT_BYTES = 256 << 20
# Only single calls touch it. These are safe in any thread, and inside the garbage collector.
_spare: deque[memoryview] = deque(maxlen=64)
Array: TypeAlias = Any
"""A NumPy array or a TensorFlow tensor. TensorFlow is optional, so its type cannot be named."""


@functools.cache
def load_kernel() -> Any:
    """The module of compiled loops, for code that must not load Numba by being imported."""
    from datapipe._core import kernel

    return kernel


def aligned_bytes(size: int) -> np.ndarray:
    """Like `np.empty(size, np.uint8)`."""
    if not _SMALLEST_KEPT <= size <= _LARGEST_KEPT:
        return _allocate(size)
    # The batches of other buckets differ a little in size.
    block = _spare_block(size) or _allocate(size + size // 16).data
    # Views of an array over a memoryview refer to that array, and not to the memory's owner.
    array = np.frombuffer(block, np.uint8, size)
    weakref.finalize(array, _keep, block).atexit = False
    return array


def _keep(block: memoryview) -> None:
    _spare.append(block)
    with contextlib.suppress(IndexError):  # other threads have taken them all
        while sum(map(len, _spare.copy())) > _MOST_KEPT_BYTES:
            _spare.popleft()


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


def aligned_empty(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """Like `np.empty`, at an address that lets TensorFlow use the array as it is."""
    return np.ndarray(shape, dtype, aligned_bytes(math.prod(shape) * np.dtype(dtype).itemsize))


def aligned_copy(array: np.ndarray) -> np.ndarray:
    copy = aligned_empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def numpy_dtype(dtype: Any) -> np.dtype:
    """Of NumPy's or TensorFlow's dtype, or of a dtype's name."""
    return np.dtype(getattr(dtype, "as_numpy_dtype", dtype))


def _exactly(value: float, dtype: np.dtype) -> Any:
    with np.errstate(all="ignore"):
        number = np.array(value).astype(dtype)
    if dtype.kind in "biu" and number.item() != value:
        raise UsageError(
            f"{value!r} is not a value of {dtype.name}. Choose another, or convert with a wider dtype."
        )
    return number[()]


class _NumPy:
    where = staticmethod(np.where)
    clip = staticmethod(np.clip)
    pad = staticmethod(np.pad)
    equal = staticmethod(np.equal)
    ones_like = staticmethod(np.ones_like)
    count_nonzero = staticmethod(np.count_nonzero)
    argmax = staticmethod(np.argmax)

    def cond(self, holds: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]) -> Any:
        return if_true() if holds else if_false()

    def array(self, x: Any) -> Array:
        return np.asarray(x)

    def cast(self, x: Any, dtype: Any) -> Array:
        return np.asarray(x).astype(numpy_dtype(dtype), copy=False)

    def scalar(self, value: float, like: Array) -> Array:
        """`value` in the dtype of `like`. It refuses a value that an integer dtype would change."""
        return _exactly(value, like.dtype)

    def size(self, x: Array, axis: int) -> Any:
        return x.shape[axis]

    def arange(self, count: Any) -> Array:
        return np.arange(count, dtype=np.int32)

    def take(self, x: Any, indices: Any, axis: int = 0) -> Array:
        return np.take(x, indices, axis=axis)

    def take_in_rows(self, x: Array, indices: Array) -> Array:
        """`result[i, j] = x[i, indices[i, j]]`."""
        return x[np.arange(len(x))[:, None], indices]


class _TensorFlow:
    def __init__(self, tf: Any) -> None:
        self.tf = tf
        self.where = tf.where
        self.clip = tf.clip_by_value
        self.pad = tf.pad
        self.equal = tf.equal  # in an estimator's graph, `==` compares tensors by identity
        self.ones_like = tf.ones_like
        self.count_nonzero = tf.math.count_nonzero
        self.argmax = tf.argmax
        self.cond = tf.cond
        self.cast = tf.cast
        self.array = tf.convert_to_tensor

    def scalar(self, value: float, like: Array) -> Array:
        return self.tf.constant(_exactly(value, numpy_dtype(like.dtype)))

    def size(self, x: Array, axis: int) -> Any:
        return self.tf.shape(x)[axis] if x.shape[axis] is None else x.shape[axis]

    def arange(self, count: Any) -> Array:
        return self.tf.range(count, dtype="int32")

    def take(self, x: Any, indices: Any, axis: int = 0) -> Array:
        return self.tf.gather(x, self.tf.cast(indices, "int32"), axis=axis)

    def take_in_rows(self, x: Array, indices: Array) -> Array:
        return self.tf.gather(x, indices, batch_dims=1)


def is_tensor(x: Any) -> bool:
    """Whether `x` is a TensorFlow tensor. Never imports TensorFlow."""
    if isinstance(x, np.ndarray):
        return False
    tf = sys.modules.get("tensorflow")
    return tf is not None and tf.is_tensor(x)


def backend_of(x: Any) -> Any:
    """The operations that suit `x`."""
    return _TensorFlow(sys.modules["tensorflow"]) if is_tensor(x) else _NumPy()


def spread(mask: Array, over: Array) -> Array:
    """Adds trailing axes to `mask` until it broadcasts against `over`."""
    missing = len(over.shape) - len(mask.shape)
    return mask[(..., *[None] * missing)]
