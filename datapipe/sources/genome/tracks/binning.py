"""The values of bins, with Baskerville's float16 result but without its arithmetic on every base.

Coverage is constant over runs of bases, so a bin's sum is a short sum over its runs. That is not quite Baskerville's
sum, which adds base by base in float32. But n float32 additions, in any order, stay within n * 2**-24 of the sum
of the magnitudes, and every formula is monotonic. So where both ends of that range give the same float16, it is
the result. The other bins, a few in a hundred, are added base by base.
"""

import numpy as np

from datapipe.sources.genome.tracks.rounding import clean_bases, round_like_float16
from datapipe.sources.genome.tracks.scaling import Formula

_LEAST_MEAN_RUN = 4  # with shorter runs, or narrower bins, adding every base is as quick


def bin_values(as_read: np.ndarray, formula: Formula) -> np.ndarray:
    """A float32 for each bin of float64 `[bins, width]`, in which NaN marks a base without data."""
    is_bigwig = formula.track.format == "bigWig"
    starts = _run_starts(as_read) if formula.starts_from_sum and formula.width > _LEAST_MEAN_RUN else None
    if starts is None:
        return formula.of_bases(clean_bases(as_read, is_bigwig))
    runs = clean_bases(as_read.take(starts[:-1]), is_bigwig)
    formula.scale_bases(runs)
    ends = formula.of_pooled(_range_of_sums(runs, starts, formula.width))
    round_like_float16(ends)
    values, other_end = ends
    unsure = np.flatnonzero(values != other_end)
    values[unsure] = formula.of_bases(clean_bases(as_read[unsure], is_bigwig))
    return values


def _run_starts(as_read: np.ndarray) -> np.ndarray | None:
    """Where each run of equal values in one bin starts, and then the end. None if there are too many."""
    bits = as_read.reshape(-1).view(np.int64)  # as bits, NaN equals NaN
    is_start = np.empty(len(bits) + 1, bool)
    np.not_equal(bits[1:], bits[:-1], out=is_start[1:-1])
    is_start[:: as_read.shape[1]] = True
    if np.count_nonzero(is_start) * _LEAST_MEAN_RUN > len(bits):
        return None
    return np.flatnonzero(is_start)


def _range_of_sums(runs: np.ndarray, starts: np.ndarray, width: int) -> np.ndarray:
    """float32 `[2, bins]`: the least and the greatest that the float32 sum of each bin's bases can be."""
    areas = np.multiply(runs, starts[1:] - starts[:-1], dtype=np.float64)
    bins = starts[:-1] // width
    sums = np.bincount(bins, areas)
    magnitudes = np.bincount(bins, np.abs(areas)) if runs.min() < 0 else sums
    error = magnitudes * (width * 2.0**-24)
    return np.array([sums - error, sums + error], np.float32)
