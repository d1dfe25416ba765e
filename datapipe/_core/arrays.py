"""The few array operations with which one function serves both NumPy arrays and TensorFlow tensors."""

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from datapipe.errors import UsageError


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

    def array(self, x: Any) -> Any:
        return np.asarray(x)

    def cast(self, x: Any, dtype: Any) -> Any:
        return np.asarray(x).astype(dtype, copy=False)

    def scalar(self, value: float, like: Any) -> Any:
        return _exactly(value, like.dtype)

    def size(self, x: Any, axis: int) -> Any:
        return x.shape[axis]

    def arange(self, count: Any) -> Any:
        return np.arange(count, dtype=np.int32)

    def take(self, x: Any, indices: Any, axis: int = 0) -> Any:
        return np.take(x, indices, axis=axis)

    def take_in_rows(self, x: Any, indices: Any) -> Any:
        """`result[i, j] = x[i, indices[i, j]]`."""
        return x[np.arange(len(x))[:, None], indices]


class _TensorFlow:
    def __init__(self, tf: Any) -> None:
        self.tf = tf
        self.where = tf.where
        self.clip = tf.clip_by_value
        self.pad = tf.pad
        self.cast = tf.cast
        self.array = tf.convert_to_tensor

    def scalar(self, value: float, like: Any) -> Any:
        return self.tf.constant(_exactly(value, np.dtype(like.dtype.as_numpy_dtype)))

    def size(self, x: Any, axis: int) -> Any:
        return self.tf.shape(x)[axis] if x.shape[axis] is None else x.shape[axis]

    def arange(self, count: Any) -> Any:
        return self.tf.range(count, dtype="int32")

    def take(self, x: Any, indices: Any, axis: int = 0) -> Any:
        return self.tf.gather(x, self.tf.cast(indices, "int32"), axis=axis)

    def take_in_rows(self, x: Any, indices: Any) -> Any:
        return self.tf.gather(x, indices, batch_dims=1)


def is_tensor(x: Any) -> bool:
    """Whether `x` is a TensorFlow tensor. Never imports TensorFlow."""
    tf = sys.modules.get("tensorflow")
    return tf is not None and tf.is_tensor(x)


def backend_of(x: Any) -> Any:
    """The operations that suit `x`."""
    return _TensorFlow(sys.modules["tensorflow"]) if is_tensor(x) else _NumPy()


def spread(mask: Any, over: Any) -> Any:
    """Adds trailing axes to `mask` until it broadcasts against `over`."""
    index: Sequence[Any] = (..., *[None] * (len(over.shape) - len(mask.shape)))
    return mask[index]
