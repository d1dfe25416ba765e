"""From a bin's bases to its value, in the two ways that Baskerville has.

`exact` has the formulas of `baskerville`, in float64. The other two repeat Baskerville's arithmetic, in float32.

With S the sum of a bin, M its mean and c the track's `clip_soft`:

                 baskerville                          borzoi
    sum_sqrt     sqrt(1 + S) - 1                      S ** 0.75
    mean_sqrt    sqrt(1 + M) - 1                      M ** 0.75
    sum_exp75    (1 + S) ** 0.75 - 1                  refused
    peak         min(1, sqrt(4 M))                    the same
    x above c    c - 1 + sqrt(x - c + 1)              c + sqrt(x - c)
    order        scale, statistic, soft clip, clip    statistic, soft clip, clip, scale
"""

from dataclasses import dataclass, replace

import numpy as np

from datapipe.errors import UsageError
from datapipe.format.targets_table import describe_scaling
from datapipe.sources.genome.tracks.rounding import clean_bases
from datapipe.sources.genome.tracks.track_list import Track

SCALINGS = ("exact", "baskerville", "borzoi")


def under_scaling(track: Track, scaling: str) -> Track:
    """Baskerville hands its numbers on with six decimals, and its values depend on that."""
    if scaling == "borzoi" and track.sum_stat == "sum_exp75":
        raise UsageError(
            f"The track {track.identifier} has the sum_stat sum_exp75, which --scaling borzoi lacks. Use "
            "sum_sqrt, which is the power of 0.75 there, or --scaling exact."
        )
    if scaling == "exact":
        return track
    clip_soft, clip = (number and _six_decimals(number) for number in (track.clip_soft, track.clip))
    return replace(track, scale=_six_decimals(track.scale), clip_soft=clip_soft, clip=clip)


def _six_decimals(number: float) -> float:
    return float(f"{number:f}") or number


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
        """By which each base is multiplied before pooling."""
        if self.scaling == "borzoi":
            return 1.0
        return self.track.scale if self.scaling == "exact" else float(np.float32(self.track.scale))

    def describe(self) -> str:
        track = self.track
        settings = (track.sum_stat, track.scale, track.clip_soft, track.clip)
        return describe_scaling(*settings, is_borzoi=self.scaling == "borzoi", width=self.width)

    def clean(self, as_read: np.ndarray) -> np.ndarray:
        """A copy of a track's float64 values for `of_bases`, with 0 where NaN marked a base without data."""
        if self.scaling == "exact":
            return np.where(np.isnan(as_read), 0, as_read)
        return clean_bases(as_read, self.track.format == "bigWig")

    def of_bases(self, bases: np.ndarray) -> np.ndarray:
        """A value for each bin of cleaned `[bins, width]`, which is overwritten."""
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
