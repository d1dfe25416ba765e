"""From a value for each base to a value for each bin, equal to Baskerville's in every bit.

The arrays here are float32 `[base of the bin, bin]`. With that order each step is a long, plain loop over the
bins, which NumPy runs several times faster than a reduction of many short rows.
"""

import numpy as np

_EXPONENT = 0x7F800000
_SMALLEST_NORMAL = int(np.float32(2.0**-14).view(np.int32))
_LARGEST_ROUNDED = int(np.float32(2.0**100).view(np.int32))
_TIMES_12288 = (13 << 23) | (1 << 22)  # added to the bits of a power of two, multiplies it by 1.5 * 2**13
_LANES = 8
_PAIRWISE_BLOCK = 128


def round_like_float16(values: np.ndarray, spare: np.ndarray) -> None:
    """Rounds in place to the precision of float16, but keeps values that are beyond its range.

    Adding a number whose last bit is worth one float16 step, and taking it away again, rounds to that step.
    This takes a fraction of the time of a cast. `spare` is an array like `values`, to work in.
    """
    bits = spare.view(np.int32)
    np.bitwise_and(values.view(np.int32), _EXPONENT, out=bits)
    np.clip(bits, np.int32(_SMALLEST_NORMAL), np.int32(_LARGEST_ROUNDED), out=bits)
    bits += _TIMES_12288
    values += spare
    values -= spare


def zero_missing(values: np.ndarray, spare: np.ndarray) -> None:
    """Replaces NaN by 0 in place, without a branch for each value."""
    bits = spare.view(np.int32)
    np.equal(values, values, out=bits)
    np.multiply(values.view(np.int32), bits, out=values.view(np.int32))


def sum_bins(values: np.ndarray) -> np.ndarray:
    """Adds the bases of each bin in the order of NumPy's pairwise sum, on which the last bit depends."""
    count = len(values)
    if count > _PAIRWISE_BLOCK:
        half = count // 2 - count // 2 % _LANES
        return sum_bins(values[:half]) + sum_bins(values[half:])
    in_lanes = count - count % _LANES
    if in_lanes:
        lanes = values[:_LANES].copy()
        for start in range(_LANES, in_lanes, _LANES):
            lanes += values[start : start + _LANES]
        while len(lanes) > 1:
            lanes = lanes[::2] + lanes[1::2]
        total = lanes[0]
    else:
        total = np.zeros_like(values[0])
    for row in values[in_lanes:]:
        total += row
    return total


def pool(values: np.ndarray, statistic: str) -> np.ndarray:
    """The sum, mean, maximum or median of each bin, whichever `statistic` starts from."""
    if statistic == "max":
        return values.max(axis=0)
    if statistic == "median":
        return np.median(values, axis=0)
    total = sum_bins(values)
    return total if statistic.startswith("sum") else total / np.float32(len(values))
