"""The values of a bigWig's bins, with Baskerville's float16 result but without its arithmetic on every base.

Coverage is constant over runs of bases, and a bin's sum is the difference of a running sum over the runs at its two
edges. That is not quite Baskerville's sum, which adds base by base in float32. But n such additions, in any order,
stay within n * 2**-24 of the sum of the magnitudes, and every formula is monotonic. So where both ends of that range
give the same float16, it is the result. The other bins, a few in a thousand, are added base by base.
"""

import math

import numpy as np

from datapipe.sources.genome.tracks.rounding import clean_bases, round_like_float16
from datapipe.sources.genome.tracks.scaling import Formula
from datapipe.sources.genome.windows.window_groups import WindowGroup

_LEAST_MEAN_RUN = 8  # with shorter runs, or narrower bins, adding every base is as quick
# Every float16 is a multiple of 2**-24, so a float64 holds their sums exactly up to here.
_EXACT_IN_FLOAT64 = 2.0**29


def bin_values(as_read: np.ndarray, group: WindowGroup, formula: Formula) -> np.ndarray:
    """`[windows, bins]` from the float64 of a group's bases, in which NaN marks a base without data."""
    is_rounded = formula.track.format == "bigWig" and formula.scaling != "exact"
    values = None
    if is_rounded and formula.starts_from_sum and formula.width >= _LEAST_MEAN_RUN:
        values = _by_runs(as_read, group, formula)
    if values is None:
        bases = group.windows_of(formula.clean(as_read))
        values = formula.of_bases(bases.reshape(-1, formula.width))
    return values.reshape(len(group.members), -1)


def _by_runs(as_read: np.ndarray, group: WindowGroup, formula: Formula) -> np.ndarray | None:
    """None if the runs are too short to gain by, or the values too great for exact sums."""
    bits = as_read.view(np.int64)  # as bits, NaN equals NaN
    is_edge = np.empty(len(bits) + 1, bool)
    np.not_equal(bits[1:], bits[:-1], out=is_edge[1:-1])
    is_edge[0] = is_edge[-1] = True
    run_edges = np.flatnonzero(is_edge)
    if len(run_edges) * _LEAST_MEAN_RUN > len(bits):
        return None
    values = clean_bases(as_read[run_edges[:-1]], is_bigwig=True)
    run_edges = run_edges.astype(np.float64)
    areas = values * (run_edges[1:] - run_edges[:-1])
    if not np.abs(areas).sum() < _EXACT_IN_FLOAT64:
        return None
    bin_edges = group.offsets[:, None] + np.arange(0.0, group.width + 1, formula.width)
    sums = _sums_between(bin_edges, run_edges, areas)
    magnitudes = _sums_between(bin_edges, run_edges, np.abs(areas)) if values.min() < 0 else sums

    inexact = np.flatnonzero(magnitudes > _exact_in_float32(values, formula.base_scale))
    errors = magnitudes[inexact] * ((formula.width + 1) * 2.0**-24)  # scaling a base is one more rounding
    highest = _values_of_sums(sums[inexact] + errors, formula)
    sums[inexact] -= errors
    result = _values_of_sums(sums, formula)
    lowest = result[inexact]
    round_like_float16(lowest)
    round_like_float16(highest)

    unsure = inexact[lowest != highest]
    windows, bins = np.divmod(unsure, group.width // formula.width)
    places = (group.offsets[windows] + bins * formula.width)[:, None] + np.arange(formula.width)
    result[unsure] = formula.of_bases(clean_bases(as_read[places], is_bigwig=True))
    return result


def _sums_between(bin_edges: np.ndarray, run_edges: np.ndarray, areas: np.ndarray) -> np.ndarray:
    running = np.zeros(len(run_edges))
    np.cumsum(areas, out=running[1:])
    before = np.interp(bin_edges, run_edges, running)
    return (before[:, 1:] - before[:, :-1]).reshape(-1)


def _values_of_sums(sums: np.ndarray, formula: Formula) -> np.ndarray:
    return formula.of_pooled((sums * formula.base_scale).astype(np.float32))


def _exact_in_float32(values: np.ndarray, scale: float) -> float:
    """Up to this sum of magnitudes, scaling and adding these float16 values in float32 rounds nothing."""
    is_power_of_two = abs(math.frexp(scale)[0]) == 0.5
    if not is_power_of_two:
        return 0.0
    return 2.0**13 * float(np.abs(values[values != 0]).min(initial=np.inf))  # float32 has 13 bits more
