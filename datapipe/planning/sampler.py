"""Which records come in an epoch, and how often, when they have weights.

A record of weight `w` comes `floor(w)` times in every epoch, and once more in a share `w - floor(w)` of them.
Drawing that last time at random would give each epoch another size. So it is sampled systematically:

    |--a--|-b-|----c----|--d--|-e-|--f--|      the records lie along a line, each as long as its fraction
      ^             ^             ^            marks, one unit apart, pick the records under them

The marks move on from epoch to epoch, so the records come in turn. Any stretch of the line holds the same
number of marks in every epoch, give or take one. Records that compete for the same rows (a *stratum*, such as a
bucket) lie together, ordered by size, which bounds what any epoch can ask of the plan: see `most` and `fewest`.

The records that this module picks are part of the interface, since checkpoints resume on them.
"""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from datapipe._core.hashing import derive, permutation
from datapipe._core.ragged import offsets_of, stable_order

_BITS = 30  # of a weight's fraction
_UNIT = 1 << _BITS
_GOLDEN_STRIDE = 663_608_943  # _UNIT / 1.618...: moving by it spreads the marks evenly for any weight

# Records of one group and weight get a line to themselves, on which they take exact turns. Each line can cost a
# filler row in every stratum, so when there are many, only those that give each stratum many records get one.
_FEW_LINES = 16
_LEAST_PICKS_PER_STRATUM = 16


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


@dataclass(frozen=True)
class _Line:
    """Record `records[i]` covers `widths[i]` from `starts[i]`. Each epoch moves the marks by `stride`."""

    records: np.ndarray
    starts: np.ndarray
    widths: np.ndarray
    unit: int
    stride: int

    def picked(self, mark: np.ndarray | int) -> np.ndarray:
        """The records under the marks, given where any one mark is."""
        return self.records[(mark - self.starts) % self.unit < self.widths]


class Sampler:
    """Gives how many times each record comes in any epoch, without going through the earlier ones.

    Args:
        strata: for each record, a number from 0 for the rows that it competes for.
        sizes: for each record, below 2**32. It must fit wherever a record of its stratum and a greater size does.

    Attributes:
        most: times for each record, such that any epoch's records fit in the rows of these.
        fewest: times for each record, such that these fit in the rows of any epoch's records.
    """

    def __init__(self, weights: Weights, strata: np.ndarray, sizes: np.ndarray, seed: int) -> None:
        self._seed = seed
        scaled = np.rint(weights.times * _UNIT).astype(np.int64)
        self._whole = (scaled >> _BITS).astype(np.int32)
        fractions = (scaled & (_UNIT - 1)).astype(np.int32)
        del scaled
        self.most = self._whole.copy()
        self.fewest = self._whole.copy()
        self._lines: list[_Line] = []

        records = np.flatnonzero(fractions).astype(np.uint32)
        if not len(records):
            return
        records = records[permutation(len(records), derive(seed, "sample"))]
        stratum_count = np.count_nonzero(np.bincount(strata))
        lines, shared_line = _assign_lines(fractions, weights.groups, stratum_count)
        for labels in (weights.groups, sizes, strata, lines):
            if labels.min() < labels.max():
                records = records[stable_order(labels[records])]
        ends = np.cumsum(np.bincount(lines[records]))
        for number, members in enumerate(np.split(records, ends[:-1])):
            if number == shared_line:
                self._add_line(members, fractions[members], _UNIT, _GOLDEN_STRIDE, strata[members])
            else:
                # As a ratio, a weight of 0.1 is exactly one epoch in ten.
                ratio = Fraction(weights.times[members[0]] % 1).limit_denominator(_UNIT)
                widths = np.broadcast_to(ratio.numerator, len(members))
                self._add_line(members, widths, ratio.denominator, ratio.numerator, strata[members])

    def _add_line(
        self, records: np.ndarray, widths: np.ndarray, unit: int, stride: int, strata: np.ndarray
    ) -> None:
        edges = offsets_of(widths)
        line = _Line(records, edges[:-1], widths, unit, stride)
        self._lines.append(line)
        # A mark on a stratum's last point picks its largest records, and one just beyond it the smallest.
        counts = np.bincount(strata)
        stratum_ends = np.repeat(edges[np.cumsum(counts)], counts)
        self.most[line.picked(stratum_ends - 1)] += 1
        self.fewest[line.picked(stratum_ends)] += 1

    def times(self, epoch: int) -> np.ndarray:
        """How many times each record comes in an epoch, as int32."""
        times = self._whole.copy()
        for number, line in enumerate(self._lines):
            mark = (derive(self._seed, "mark", number) + epoch * line.stride) % line.unit
            times[line.picked(mark)] += 1
        return times


def _assign_lines(fractions: np.ndarray, groups: np.ndarray, stratum_count: int) -> tuple[np.ndarray, int]:
    """The line of each record, and the number of the last line, which all rare weights share."""
    keys = (groups.astype(np.int64) << _BITS) | fractions
    distinct, counts = np.unique(keys[fractions > 0], return_counts=True)
    if len(distinct) > _FEW_LINES:
        picks = counts * ((distinct & (_UNIT - 1)) / _UNIT)
        distinct = distinct[picks >= _LEAST_PICKS_PER_STRATUM * stratum_count]
    shared_line = len(distinct)
    lines = np.searchsorted(distinct, keys)
    lines[np.append(distinct, -1)[lines] != keys] = shared_line
    return lines.astype(np.min_scalar_type(shared_line)), shared_line
