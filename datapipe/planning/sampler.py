"""How often each record comes in an epoch.

A record of weight `w` comes `floor(w)` times in every epoch, and once more in a share `w - floor(w)` of them.
Drawing that last time at random would give each epoch another size. So it is sampled systematically:

    |--a--|-b-|----c----|--d--|-e-|--f--|      the records lie along a line, each as long as its fraction
      ^             ^             ^            marks, one unit apart, pick the records under them

The marks move on from epoch to epoch, so the records come in turn. Any stretch of the line holds the same
number of marks in every epoch, give or take one. Records that compete for the same rows (a *stratum*, such as a
bucket) lie together, ordered by size, which bounds what any epoch can ask of the plan: see `most` and `fewest`.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from datapipe._core.hashing import derive, scramble

_SLICE_RECORDS = 1 << 16
_BITS = 30  # of a weight's fraction
_UNIT = 1 << _BITS
_GOLDEN_STRIDE = 663_608_943  # _UNIT / 1.618...: moving by it spreads the marks evenly for any weight
# Records of one group and weight get a line to themselves, on which they take exact turns. Each line can cost a
# filler row in every stratum, so when there are many, only those that give each stratum many records get one.
_FEW_LINES = 16
_LEAST_PICKS_PER_STRATUM = 16


def cache_slices(count: int) -> list[slice]:
    """Slices that together cover `range(count)`."""
    return [slice(start, min(start + _SLICE_RECORDS, count)) for start in range(0, count, _SLICE_RECORDS)]


@dataclass(frozen=True)
class Weights:
    """How often each record is to come.

    Attributes:
        times: float64 for each record: how many times it comes in an epoch, on average.
        groups: for each record, a number from 0. Each group, such as a class, keeps its size in every epoch.
    """

    times: np.ndarray
    groups: np.ndarray

    def take(self, indices: np.ndarray) -> "Weights":
        return Weights(self.times[indices], self.groups[indices])


class Sampler:
    """Gives how many times each record comes in any epoch, without going through the earlier ones.

    Args:
        strata: for each record, a number from 0 for the rows that it competes for.
        sizes: for each record, below 2**31. It must fit wherever a record of its stratum and a greater size does.

    Attributes:
        most: times for each record, such that any epoch's records fit in the rows of these.
        fewest: times for each record, such that these fit in the rows of any epoch's records.
    """

    def __init__(self, weights: Weights, strata: np.ndarray, sizes: np.ndarray, seed: int) -> None:
        self._seed = seed
        self._whole, self._widths = _whole_and_fraction(weights.times)
        stratum_sizes = np.bincount(strata)
        lines, ratios = _assign_lines(weights, self._widths, int(np.count_nonzero(stratum_sizes)))
        # On a line of its own, a weight of 1 / 10 is 1 wide, and the marks are 10 apart and move by 1.
        self._spacings = [*(ratio.denominator for ratio in ratios), _UNIT]
        self._strides = [*(ratio.numerator for ratio in ratios), _GOLDEN_STRIDE]
        np.copyto(self._widths, np.array(self._strides, np.int32)[lines], where=lines < len(ratios))

        # All lines lie end to end, each with its strata in order. A stretch is one stratum of one line.
        self._stratum_count = len(stratum_sizes)
        self._units = np.repeat(np.array(self._spacings, np.int32), self._stratum_count)
        self._stretches = lines.astype(np.min_scalar_type(len(self._units)))
        self._stretches *= self._stratum_count
        self._stretches += strata.astype(self._stretches.dtype)
        order = _seeded_order([self._stretches, sizes, weights.groups], derive(seed, "sample"))
        self._starts, ends = self._lay_end_to_end(order)
        del order
        # A mark on a stretch's last point picks its largest records, and one just beyond it the smallest.
        self.most = self._times_with(ends - 1)
        self.fewest = self._times_with(ends)

    def _lay_end_to_end(self, order: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each record starts and each stretch ends, counted from the last multiple of its unit."""
        counts = np.bincount(self._stretches, minlength=len(self._units))
        edges = np.concatenate([[0], self._widths[order]], dtype=np.int64)
        np.cumsum(edges, out=edges)
        ends = (edges[np.cumsum(counts)] % self._units).astype(np.int32)
        edges[:-1] %= np.repeat(self._units, counts)
        starts = np.empty(len(order), np.int32)
        starts[order] = edges[:-1]
        return starts, ends

    def times(self, epoch: int) -> np.ndarray:
        """How many times each record comes in an epoch, as int32."""
        marks = [
            (derive(self._seed, "mark", line) + epoch * stride) % spacing
            for line, (stride, spacing) in enumerate(zip(self._strides, self._spacings))
        ]
        return self._times_with(np.repeat(np.array(marks, np.int32), self._stratum_count))

    def _times_with(self, marks: np.ndarray) -> np.ndarray:
        """Given for each stretch the place of one mark, from -1 to below its unit."""
        times = self._whole.copy()
        for part in cache_slices(len(times)):
            stretches = self._stretches[part].astype(np.intp)
            to_next_mark = marks.take(stretches) - self._starts[part]
            to_next_mark += self._units.take(stretches) * (to_next_mark < 0)
            times[part] += to_next_mark < self._widths[part]
        return times


def _whole_and_fraction(times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Both as int32, the fraction in `_UNIT`s."""
    whole, fractions = np.empty((2, len(times)), np.int32)
    for part in cache_slices(len(times)):
        scaled = np.rint(times[part] * _UNIT).astype(np.int64)
        whole[part] = scaled >> _BITS
        fractions[part] = scaled & (_UNIT - 1)
    return whole, fractions


def _assign_lines(
    weights: Weights, fractions: np.ndarray, stratum_count: int
) -> tuple[np.ndarray, list[Fraction]]:
    """The line of each record, and the fraction of each line but the last, which all rare weights share."""
    keys = weights.groups.astype(np.int64)
    keys <<= _BITS
    keys |= fractions
    rising = keys[fractions > 0]
    rising.sort()
    differs = rising[1:] != rising[:-1]
    if np.count_nonzero(differs) < _FEW_LINES:
        distinct = np.append(rising[:1], rising[1:][differs])
    else:
        least_picks = _LEAST_PICKS_PER_STRATUM * stratum_count
        # Leaving out the first `least_picks` of each key rids the count of the millions that may be rare.
        later = rising[least_picks:]
        distinct, counts = np.unique(later[later == rising[: len(later)]], return_counts=True)
        distinct = distinct[(counts + least_picks) * (distinct & (_UNIT - 1)) >= least_picks * _UNIT]
    del rising
    lines = np.empty(len(keys), np.min_scalar_type(len(distinct)))
    padded = np.append(distinct, -1)
    for part in cache_slices(len(keys)):
        found = np.searchsorted(distinct, keys[part])
        lines[part] = np.where(padded[found] == keys[part], found, len(distinct))
    times = np.zeros(len(distinct) + 1)
    np.maximum.at(times, lines, weights.times)
    # As a ratio, a weight of 0.1 is exactly one epoch in ten.
    return lines, [Fraction(weight % 1).limit_denominator(_UNIT) for weight in times[:-1].tolist()]


def _seeded_order(labels: Sequence[np.ndarray], key: int) -> np.ndarray:
    """The indices that sort by the first labels, then by the second and so on, with ties in a seeded order."""
    joined = np.zeros(len(labels[0]), np.int64)
    for label in labels:
        joined *= int(label.max()) + 1
        joined += label
        if joined.max() >= 1 << 31:
            joined = np.unique(joined, return_inverse=True)[1]
    # One plain sort: the labels, then as much of a hash as there is room for, then the index.
    label_bits = np.uint64(max(int(joined.max()).bit_length(), 1))
    index_mask = np.uint64((1 << len(joined).bit_length()) - 1)
    packed = joined.view(np.uint64)
    packed <<= np.uint64(64) - label_bits
    for part in cache_slices(len(packed)):
        indices = np.arange(part.start, part.stop, dtype=np.uint64)
        packed[part] |= scramble(indices, key) >> label_bits & ~index_mask | indices
    packed.sort()
    packed &= index_mask
    return packed.view(np.int64)
