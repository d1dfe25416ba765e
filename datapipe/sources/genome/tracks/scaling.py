"""From a bin's bases to its value, in the two ways that Baskerville has. All arithmetic is in float32.

With S the sum of a bin, M its mean and c the track's `clip_soft`:

                 baskerville                          borzoi
    sum_sqrt     sqrt(1 + S) - 1                      S ** 0.75
    mean_sqrt    sqrt(1 + M) - 1                      M ** 0.75
    sum_exp75    (1 + S) ** 0.75 - 1                  refused
    peak         min(1, sqrt(4 M))                    the same
    x above c    c - 1 + sqrt(x - c + 1)              c + sqrt(x - c)
    order        scale, statistic, soft clip, clip    statistic, soft clip, clip, scale
"""

import numpy as np

from datapipe.errors import UsageError
from datapipe.sources.genome.tracks.track_list import Track

SCALINGS = ("baskerville", "borzoi")


def check_scaling(track: Track, scaling: str) -> None:
    if scaling == "borzoi" and track.sum_stat == "sum_exp75":
        raise UsageError(
            f"The track {track.identifier} has the sum_stat sum_exp75, which --scaling borzoi lacks. Use "
            "sum_sqrt, which is the power of 0.75 there, or --scaling baskerville."
        )


def scaled_bins(bases: np.ndarray, track: Track, scaling: str) -> np.ndarray:
    """A value for each bin of float32 `[bins, bases]`, which is overwritten. A negative's root is NaN."""
    with np.errstate(invalid="ignore", over="ignore"):
        return _baskerville(bases, track) if scaling == "baskerville" else _borzoi(bases, track)


def _baskerville(bases: np.ndarray, track: Track) -> np.ndarray:
    if track.scale != 1:
        bases *= track.scale
    values = _pool(bases, track.sum_stat)
    if track.sum_stat.endswith("_sqrt"):
        values = np.sqrt(1 + values) - 1
    elif track.sum_stat == "sum_exp75":
        values = (1 + values) ** 0.75 - 1
    elif track.sum_stat == "peak":
        values = _peak(values)
    if track.clip_soft is not None:
        high = values > track.clip_soft
        values[high] = track.clip_soft - 1 + np.sqrt(values[high] - track.clip_soft + 1)
    return _clip(values, track)


def _borzoi(bases: np.ndarray, track: Track) -> np.ndarray:
    values = _pool(bases, track.sum_stat)
    if track.sum_stat.endswith("_sqrt"):
        values = values**0.75
    elif track.sum_stat == "peak":
        values = _peak(values)
    if track.clip_soft is not None:
        high = values > track.clip_soft
        values[high] = track.clip_soft + np.sqrt(values[high] - track.clip_soft)
    return _clip(values, track) * track.scale


def _pool(bases: np.ndarray, statistic: str) -> np.ndarray:
    """Sums must be NumPy's along the last axis: the order of the additions decides the last bit."""
    if statistic == "max":
        return np.maximum.reduceat(bases.reshape(-1), np.arange(0, bases.size, bases.shape[1]))
    if statistic == "median":
        return np.median(bases, axis=1)
    sums = bases.sum(axis=1)
    return sums if statistic.startswith("sum") else sums / np.float32(bases.shape[1])


def _peak(means: np.ndarray) -> np.ndarray:
    return np.minimum(np.sqrt(4 * means), 1)


def _clip(values: np.ndarray, track: Track) -> np.ndarray:
    return values if track.clip is None else values.clip(-track.clip, track.clip)
