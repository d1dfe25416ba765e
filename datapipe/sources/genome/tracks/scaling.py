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

from dataclasses import dataclass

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


@dataclass(frozen=True)
class Formula:
    """The value of a track's bin of `width` bases, under one of the `SCALINGS`. A negative's root is NaN."""

    track: Track
    scaling: str
    width: int

    @property
    def starts_from_sum(self) -> bool:
        return self.track.sum_stat not in ("max", "median")

    @property
    def base_scale(self) -> float:
        """The float32 by which each base is multiplied before pooling."""
        return float(np.float32(self.track.scale)) if self.scaling == "baskerville" else 1.0

    def of_bases(self, bases: np.ndarray) -> np.ndarray:
        """A value for each bin of float32 `[bins, width]`, which is overwritten."""
        if self.base_scale != 1:
            bases *= self.base_scale
        return self.of_pooled(self._pool(bases))

    def _pool(self, bases: np.ndarray) -> np.ndarray:
        """Sums must be NumPy's along the last axis: the order of the additions decides the last bit."""
        if self.width == 1:
            return bases[:, 0]
        if self.starts_from_sum:
            return bases.sum(axis=1)
        if self.track.sum_stat == "max":
            return np.maximum.reduceat(bases.reshape(-1), np.arange(0, bases.size, self.width))
        return np.median(bases, axis=1)

    def of_pooled(self, values: np.ndarray) -> np.ndarray:
        """The steps after pooling, from each bin's sum, maximum or median. `values` is overwritten."""
        track, is_borzoi = self.track, self.scaling == "borzoi"
        if track.sum_stat in ("mean", "mean_sqrt", "peak"):
            values /= self.width
        if track.sum_stat.endswith("_sqrt"):
            values = values**0.75 if is_borzoi else np.sqrt(1 + values) - 1
        elif track.sum_stat == "sum_exp75":
            values = (1 + values) ** 0.75 - 1
        elif track.sum_stat == "peak":
            values = np.minimum(np.sqrt(4 * values), 1)
        if track.clip_soft is not None:
            high = values > track.clip_soft
            excess = values[high] - track.clip_soft
            if is_borzoi:
                values[high] = track.clip_soft + np.sqrt(excess)
            else:
                values[high] = track.clip_soft - 1 + np.sqrt(excess + 1)
        if track.clip is not None:
            values = values.clip(-track.clip, track.clip)
        return values * track.scale if is_borzoi else values
