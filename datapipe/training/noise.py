"""Random values that depend on the seed and the row, and not on replicas, padding or XLA."""

import contextlib
import contextvars
import math
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

_active: contextvars.ContextVar["Noise | None"] = contextvars.ContextVar("noise", default=None)
_KEY, _NUMBER = tf.TensorSpec([2], tf.uint32), tf.TensorSpec([], tf.int64)


class Noise:
    """A source of random `float32` tensors with one row for each row of a batch.

    A value is a hash of the seed, the number of draws before it, its row's number and its place in the row.
    So a row gets the same values on whichever replica it lands and however far its first axis is padded.
    TensorFlow's stateless generators cannot give that without drawing the whole global batch on every
    replica, and their streams change under XLA.

    Args:
        seed: Integers or integer scalar tensors, such as (seed, step, substep).
        rows: Integer `[rows]`: a number for each row, such as its place in the global batch.

    Example:
        noise = Noise([0], rows=tf.range(8))
        latent = noise.normal([32])  # float32 [8, 32]
    """

    def __init__(self, seed: Sequence[Any], rows: Any) -> None:
        self._key = tf.constant([0x243F6A88, 0x85A308D3], tf.uint32)
        for part in seed:
            self._key = _next_key(
                self._key, tf.cast(part, tf.int64) if tf.is_tensor(part) else as_int64(part)
            )
        self._rows = tf.convert_to_tensor(rows)
        self._draws = 0

    def __repr__(self) -> str:
        return f"<Noise for {self._rows.shape[0]} rows, after {self._draws} draws>"

    def uniform(self, shape: Sequence[Any] = (), low: float = 0.0, high: float = 1.0) -> tf.Tensor:
        """Draws `[rows, *shape]` uniform values.

        Args:
            shape: Of one row's values.
            low: The lower bound. At the default bounds, neither 0 nor 1 occurs.
            high: The upper bound.
        """
        self._draws += 1
        rows, places = tf.cast(self._rows, tf.int64), tf.range(math.prod(shape), dtype=tf.int32)
        unit = _hashed(self._key, as_int64(self._draws), rows, places)
        return tf.reshape(low + (high - low) * unit, [tf.size(self._rows), *shape])

    def normal(self, shape: Sequence[Any] = ()) -> tf.Tensor:
        """Draws `[rows, *shape]` standard normal values.

        Args:
            shape: Of one row's values.
        """
        return tf.math.ndtri(self.uniform(shape))


def normal_log_density(z: tf.Tensor) -> tf.Tensor:
    """Of each value under a standard normal, in nats."""
    return -0.5 * (tf.square(z) + math.log(2 * math.pi))


def active_noise(rows: int | None) -> Noise | None:
    """The noise of the substep being traced, if there is one and it has this many rows."""
    noise = _active.get()
    if noise is None or rows is None or noise._rows.shape[0] != rows:
        return None
    return noise


@contextlib.contextmanager
def activate(noise: Noise) -> Iterator[None]:
    """Lets the dropout layers called in this block draw from `noise`."""
    token = _active.set(noise)
    try:
        yield
    finally:
        _active.reset(token)


def as_int64(number: int) -> tf.Tensor:
    """The lowest 64 bits of any whole number."""
    return tf.constant((int(number) + 2**63) % 2**64 - 2**63, tf.int64)


# A hash has a hundred ops. These two functions trace them once, and not again for each draw of each step.
@tf.function(input_signature=[_KEY, _NUMBER], autograph=False)
def _next_key(key: tf.Tensor, part: tf.Tensor) -> tf.Tensor:
    return tf.stack(_fold(tf.unstack(key), part))


@tf.function(
    input_signature=[_KEY, _NUMBER, tf.TensorSpec([None], tf.int64), tf.TensorSpec([None], tf.int32)],
    autograph=False,
)
def _hashed(key: tf.Tensor, draw: tf.Tensor, rows: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    """`float32 [rows, places]` between 0 and 1."""
    first, second = _fold(_fold(tf.unstack(key), draw), rows)
    bits = _mix(_mix(tf.cast(places, tf.uint32)[None] + first[:, None]) ^ second[:, None])
    # 23 bits, so that the middle of each interval is exact in float32.
    return (tf.cast(tf.cast(_shift(bits, 9), tf.int32), tf.float32) + 0.5) * 2.0**-23


def _word(value: int) -> tf.Tensor:
    return tf.constant(value, tf.uint32)


def _shift(words: tf.Tensor, bits: int) -> tf.Tensor:
    return tf.bitwise.right_shift(words, _word(bits))


def _mix(words: tf.Tensor) -> tf.Tensor:
    """MurmurHash3's finaliser: a permutation of the 32-bit words in which each bit affects all."""
    words = (words ^ _shift(words, 16)) * _word(0x85EBCA6B)
    words = (words ^ _shift(words, 13)) * _word(0xC2B2AE35)
    return words ^ _shift(words, 16)


def _fold(key: Sequence[tf.Tensor], value: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """A new 64-bit key from an old one and an int64."""
    low = tf.cast(tf.bitwise.bitwise_and(value, 0xFFFFFFFF), tf.uint32)
    high = tf.cast(tf.bitwise.bitwise_and(tf.bitwise.right_shift(value, 32), 0xFFFFFFFF), tf.uint32)
    first = _mix(key[0] + low) ^ key[1]
    return first, _mix(first + high + _word(0x9E3779B9)) ^ key[0]
