"""Seeded order from integer arithmetic alone.

Stored shards and the order of batches depend on these functions, so their results may never change. That
is why NumPy's generators, whose streams can differ between versions, are not used.
"""

import hashlib
from typing import Any

import numpy as np

from datapipe._core.arrays import backend_of, is_tensor

REPEAT_KEY = "record/repeat"
"""Under this key a view's batch carries the `repeat` of `draw` to the transforms. No field can have the name."""

_LOW_BITS = 0xFFFFFFFF


def derive(*parts: int | str) -> int:
    """A 64-bit key from a seed and whatever tells its uses apart."""
    return digest("\0".join(map(str, parts)).encode(errors="surrogateescape"))


def digest(data: bytes | memoryview) -> int:
    """A 64-bit hash of bytes."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little")


def scramble(values: np.ndarray, key: int) -> np.ndarray:
    """SplitMix64 of `values` under `key`. A bijection: distinct values give distinct results."""
    x = values.astype(np.uint64)
    x *= np.uint64(0x9E3779B97F4A7C15)
    x += np.uint64(key)
    x ^= x >> np.uint64(30)
    x *= np.uint64(0xBF58476D1CE4E5B9)
    x ^= x >> np.uint64(27)
    x *= np.uint64(0x94D049BB133111EB)
    x ^= x >> np.uint64(31)
    return x


def permutation(count: int, key: int) -> np.ndarray:
    """A seeded permutation of `range(count)`, as int64."""
    # Each number rides in the low bits of its own hash: one plain sort, and no ties.
    low = np.uint64((1 << count.bit_length()) - 1)
    packed = np.arange(count, dtype=np.uint64)
    for start in range(0, count, 1 << 16):
        block = packed[start : start + (1 << 16)]
        block |= scramble(block, key) & ~low
    packed.sort()
    packed &= low
    return packed.view(np.int64)


def shuffled(places: np.ndarray, counts: np.ndarray, key: int, groups: np.ndarray) -> np.ndarray:
    """Where a seeded permutation of `range(counts[i])` takes `places[i]`, without listing it. Counts are below 2**32.

    Each group has a permutation of its own. It is a Feistel network on the rows and columns of a rectangle that holds
    the numbers. The few that come out beyond their count go through it again.
    """
    columns = np.ceil(np.sqrt(counts)).astype(np.uint64)
    rows = (counts.astype(np.uint64) + columns - np.uint64(1)) // columns
    salt = groups.astype(np.uint64) << np.uint64(32)
    row, column = np.divmod(places.astype(np.uint64), columns)
    for turn in range(3):
        row = (row + (scramble(column | salt, derive(key, "row", turn)) >> np.uint64(1))) % rows
        column = (column + (scramble(row | salt, derive(key, "column", turn)) >> np.uint64(1))) % columns
    result = (row * columns + column).astype(np.int64)
    beyond = np.flatnonzero(result >= counts)
    if len(beyond):
        result[beyond] = shuffled(result[beyond], counts[beyond], key, groups[beyond])
    return result


def draw(record_ids: Any, epoch: Any, key: int, window: Any = None, repeat: Any = None) -> Any:
    """A uniform 32-bit number for each record, as int64, equal in NumPy and in TensorFlow.

    Args:
        record_ids: an int64 array or tensor.
        epoch: a number or a scalar tensor.
        key: from `derive`. It tells the uses of one seed apart.
        window: for each record, what tells its windows apart, such as their offsets. None is like 0.
        repeat: for each record, what tells its repeats within an epoch apart. None is like 0.
    """
    xp = backend_of(record_ids)
    # A part that is 0 leaves the salt 0, so a record has the same draws whether or not others repeat or are split.
    salt = _mix(_word(record_ids // 2**32, xp))
    for part in (window, repeat):
        if part is not None:
            salt = _mix(salt ^ _word(part, xp))
    x = _word(record_ids, xp) ^ salt
    for word in (key & _LOW_BITS, _word(epoch, xp), key >> 32):
        x = _mix(x ^ word)
    return xp.cast(_fold(x, 15), "int64")


def _word(x: Any, xp: Any) -> Any:
    """The low 32 bits. NumPy is quickest with them as uint32, and TensorFlow has more operations for int64."""
    x = xp.cast(x, "int64")
    return x & _LOW_BITS if is_tensor(x) else x.astype(np.uint32)


def _mix(x: Any) -> Any:
    """A bijection of 32-bit words that keeps 0. Its multipliers are small enough for int64."""
    for bits, multiplier in ((16, 0x21F0AAAD), (15, 0x735A2D97)):
        x = _fold(x, bits) * multiplier
        if is_tensor(x):
            x &= _LOW_BITS
    return x


def _fold(x: Any, bits: int) -> Any:
    return x ^ (x // 2**bits if is_tensor(x) else x >> bits)
