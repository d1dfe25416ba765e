"""From the bases of a track to the binned and scaled values of windows.

The scaling `exact` has the formulas of `baskerville`, in float64. The other two repeat Baskerville's arithmetic, in
float32. With S the sum of a bin, M its mean and c the track's `clip_soft`:

                 baskerville                          borzoi
    sum_sqrt     sqrt(1 + S) - 1                      S ** 0.75
    mean_sqrt    sqrt(1 + M) - 1                      M ** 0.75
    sum_exp75    (1 + S) ** 0.75 - 1                  refused
    peak         min(1, sqrt(4 M))                    the same
    x above c    c - 1 + sqrt(x - c + 1)              c + sqrt(x - c)
    order        scale, statistic, soft clip, clip    statistic, soft clip, clip, scale
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from datapipe.errors import UsageError
from datapipe.format.assembly import Locus
from datapipe.format.genomes import describe_scaling
from datapipe.sources.genome.tracks import Track

SCALINGS = ("exact", "baskerville", "borzoi")

_EXPONENT_BITS = np.int32(0x7F800000)
# Added to the bits of a power of two, this multiplies it by 1.5 * 2**13.
_TIMES_12288 = np.int32(13 << 23 | 1 << 22)
# A chunk stays in the processor's cache. `maximum` is several times faster with an array than with a scalar.
_CHUNK = 1 << 15
_SMALLEST_NORMAL = np.full(_CHUNK, 2.0**-14, np.float32).view(np.int32)
# Small enough for the processor's cache, and large enough that the calls of NumPy cost little.
_GROUP_BASES = 1 << 18
_MAX_OVERLAP = 8
_LEAST_MEAN_RUN = 8  # with shorter runs, or narrower bins, adding every base is as quick
# Every float16 is a multiple of 2**-24, so a float64 holds their sums exactly up to here.
_EXACT_IN_FLOAT64 = 2.0**29


def _clean_bases(as_read: np.ndarray, is_bigwig: bool) -> np.ndarray:
    """A float32 copy of a track's values, with 0 for NaN. Baskerville rounds a bigWig's to float16 first."""
    bases = as_read.astype(np.float32, order="C")
    np.copyto(bases, 0, where=np.isnan(bases))
    if is_bigwig:
        round_like_float16(bases)
    return bases


def round_like_float16(values: np.ndarray) -> None:
    """Rounds contiguous float32 in place to the precision of float16, but not to its range.

    A value that Baskerville would turn into infinity may well fit once it is scaled.

    NumPy's cast would take longer than all other steps together, so the rounding is done in float32: adding a
    number whose last bit is worth one float16 step, and taking it away again, rounds to that step.
    """
    for start in range(0, values.size, _CHUNK):
        chunk = values.reshape(-1)[start : start + _CHUNK]
        bits = chunk.view(np.int32) & _EXPONENT_BITS
        np.maximum(bits, _SMALLEST_NORMAL[: len(bits)], out=bits)
        bits += _TIMES_12288
        chunk += bits.view(np.float32)
        chunk -= bits.view(np.float32)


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
        return _clean_bases(as_read, self.track.format == "bigWig")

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


@dataclass(frozen=True)
class WindowGroup:
    """Neighbouring windows, and the loci that hold them. Laid end to end, those have `size` bases.

    Attributes:
        members: each window's place among those that were grouped.
        offsets: where each window starts in the loci.
    """

    members: np.ndarray
    offsets: np.ndarray
    loci: list[Locus]
    size: int
    width: int

    def parts_of(self, bases: np.ndarray) -> Iterator[tuple[Locus, np.ndarray]]:
        """Each locus, with its part of an array of `size` values."""
        offset = 0
        for locus in self.loci:
            stop = offset + locus.end - locus.start
            yield locus, bases[offset:stop]
            offset = stop

    def windows_of(self, bases: np.ndarray) -> np.ndarray:
        """`[windows, width]` from an array of `size` values."""
        if self.size == len(self.members) * self.width:
            return bases.reshape(-1, self.width)
        return sliding_window_view(bases, self.width)[self.offsets]


def group_windows(chromosomes: np.ndarray, starts: np.ndarray, width: int) -> list[WindowGroup]:
    """Sorts windows along the genome, and cuts them into groups."""
    most_bases = max(_GROUP_BASES, 2 * width - 1)
    groups = []
    members: list[int] = []
    offsets: list[int] = []
    loci: list[Locus] = []
    size = 0
    order = np.lexsort((starts, chromosomes))
    for member, chromosome, start in zip(order.tolist(), chromosomes[order].tolist(), starts[order].tolist()):
        joins = bool(loci) and loci[-1].chromosome == chromosome and start <= loci[-1].end
        added = start + width - loci[-1].end if joins else width
        if size + added > most_bases or len(members) * width >= _MAX_OVERLAP * most_bases:
            groups.append(WindowGroup(np.array(members), np.array(offsets), loci, size, width))
            members, offsets, loci = [], [], []
            size, added, joins = 0, width, False
        first_base = loci.pop().start if joins else start
        loci.append(Locus(chromosome, first_base, start + width))
        size += added
        members.append(member)
        offsets.append(size - width)
    if members:
        groups.append(WindowGroup(np.array(members), np.array(offsets), loci, size, width))
    return groups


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
    """Baskerville's float16 result without its arithmetic on every base.

    Coverage is constant over runs of bases, and a bin's sum is the difference of a running sum over the runs at
    its two edges. That is not quite Baskerville's sum, which adds base by base in float32. But n such
    additions, in any order, stay within n * 2**-24 of the sum of the magnitudes, and every formula is
    monotonic. So where both ends of that range give the same float16, it is the result. The other bins, a few
    in a thousand, are added base by base.

    None if the runs are too short to gain by, or the values too great for exact sums.
    """
    bits = as_read.view(np.int64)  # as bits, NaN equals NaN
    is_edge = np.empty(len(bits) + 1, bool)
    np.not_equal(bits[1:], bits[:-1], out=is_edge[1:-1])
    is_edge[0] = is_edge[-1] = True
    run_edges = np.flatnonzero(is_edge)
    if len(run_edges) * _LEAST_MEAN_RUN > len(bits):
        return None
    values = _clean_bases(as_read[run_edges[:-1]], is_bigwig=True)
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
    result[unsure] = formula.of_bases(_clean_bases(as_read[places], is_bigwig=True))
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
