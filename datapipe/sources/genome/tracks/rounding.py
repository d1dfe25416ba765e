"""From the values that a track gives to those that are binned: float32, with 0 where there is no data.

Baskerville rounds a bigWig's values to float16 first. NumPy's cast would take longer than all other steps
together, so the rounding is done in float32: adding a number whose last bit is worth one float16 step, and taking
it away again, rounds to that step.
"""

import numpy as np

_EXPONENT_BITS = np.int32(0x7F800000)
_TIMES_12288 = np.int32(
    13 << 23 | 1 << 22
)  # added to the bits of a power of two, multiplies it by 1.5 * 2**13
# A chunk stays in the processor's cache. `maximum` is several times faster with an array than with a scalar.
_CHUNK = 1 << 15
_SMALLEST_NORMAL = np.full(_CHUNK, 2.0**-14, np.float32).view(np.int32)


def clean_bases(as_read: np.ndarray, is_bigwig: bool) -> np.ndarray:
    """A float32 copy of a track's values, in which NaN marked the bases without data."""
    bases = as_read.astype(np.float32, order="C")
    np.copyto(bases, 0, where=np.isnan(bases))
    if is_bigwig:
        round_like_float16(bases)
    return bases


def round_like_float16(values: np.ndarray) -> None:
    """Rounds contiguous float32 in place to the precision of float16, but not to its range.

    A value that Baskerville would turn into infinity may well fit once it is scaled.
    """
    for start in range(0, values.size, _CHUNK):
        chunk = values.reshape(-1)[start : start + _CHUNK]
        bits = chunk.view(np.int32) & _EXPONENT_BITS
        np.maximum(bits, _SMALLEST_NORMAL[: len(bits)], out=bits)
        bits += _TIMES_12288
        chunk += bits.view(np.float32)
        chunk -= bits.view(np.float32)
