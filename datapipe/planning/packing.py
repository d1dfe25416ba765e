"""Packing pieces of records into rows.

It is the histogram of sizes that is packed, into patterns that many rows share. The work thus grows with the
number of distinct sizes and not of records, and every epoch can deal other records into the same patterns.
"""

from bisect import bisect_right
from itertools import chain
from typing import NamedTuple

import numpy as np

from datapipe._core.hashing import derive, permutation
from datapipe._core.ragged import Ragged, offsets_of, stable_order

_VARIANT_ATTEMPTS = 3


class _Pattern(NamedTuple):
    sizes: list[int]  # of the pieces in one row
    rows: int  # how many rows look like that


class Packer:
    """Patterns of rows that hold pieces of the given `sizes`, with `capacity` in each row.

    Args:
        slots: the most pieces in a row, or None for no limit.

    Attributes:
        row_count: how many rows the pieces need.
        slots: as given, or else the most pieces that a row has.
    """

    def __init__(self, sizes: np.ndarray, capacity: int, slots: int | None = None) -> None:
        distinct, counts = np.unique(sizes, return_counts=True)
        self._histogram = dict(zip(distinct.tolist(), counts.tolist()))
        self._capacity = capacity
        self._patterns = _find_patterns(self._histogram, capacity, slots or capacity, None)
        self.row_count = _row_count(self._patterns)
        self.slots = slots or max((len(pattern.sizes) for pattern in self._patterns), default=0)

    def rows(self, sizes: np.ndarray, key: int | None = None, allowed_rows: range | None = None) -> Ragged:
        """The indices into `sizes` of the pieces in each row.

        Args:
            sizes: those that the packer was made for, or fewer and smaller ones: the k-th largest must be no
                larger than the k-th largest of those. The smallest slots then stay empty.
            key: deals the pieces at random among the slots of their size.
            allowed_rows: with a key, other patterns are tried too, and kept if they have that many rows.
        """
        if not len(sizes):
            return Ragged(np.zeros(0, np.int32), np.zeros(1, np.int64))
        patterns = self._patterns
        if key is not None and allowed_rows:
            patterns = self._variant(key, allowed_rows)
        small = np.min_scalar_type(self._capacity)
        order: np.ndarray = np.arange(len(sizes)) if key is None else permutation(len(sizes), key)
        order = order.astype(np.int32 if len(sizes) < 2**31 else np.int64)
        by_size = order[stable_order(sizes.astype(small, copy=False)[order])]
        del order
        slots = _slots_of(patterns, small)
        slot_sizes, widths = slots.values, slots.lengths
        empty_slots = len(slot_sizes) - len(by_size)
        pieces = np.full(len(slot_sizes), -1, by_size.dtype)
        pieces[stable_order(slot_sizes)[empty_slots:]] = by_size
        if empty_slots:
            widths = np.add.reduceat(pieces >= 0, slots.offsets[:-1], dtype=np.int64)
            pieces, widths = pieces[pieces >= 0], widths[widths > 0]
        return Ragged(pieces, offsets_of(widths))

    def _variant(self, key: int, allowed_rows: range) -> list[_Pattern]:
        for attempt in range(_VARIANT_ATTEMPTS):
            variant = _find_patterns(self._histogram, self._capacity, self.slots, derive(key, attempt))
            if _row_count(variant) in allowed_rows:
                return variant
        return self._patterns


def _find_patterns(histogram: dict[int, int], capacity: int, slots: int, key: int | None) -> list[_Pattern]:
    """First-fit decreasing. With a `key`, the second piece of each pattern is drawn at random."""
    left = dict(histogram)
    sizes = sorted(left)  # those of which some are left
    patterns = []
    while sizes:
        row: list[int] = []
        uses: dict[int, int] = {}
        room = capacity
        free_slots = slots
        while free_slots:
            choice = bisect_right(sizes, room) - 1
            if choice < 0:
                break
            if key is not None and len(row) == 1:
                key = (key * 6364136223846793005 + 1442695040888963407) % 2**64
                choice = (key >> 32) % (choice + 1)
            size = sizes[choice]
            taken = 1
            if room >= 2 * size and (key is None or len(row) > 1):
                taken = min(room // size, left[size], free_slots)
            row += [size] * taken
            uses[size] = uses.get(size, 0) + taken
            room -= size * taken
            free_slots -= taken
            left[size] -= taken
            if not left[size]:
                del sizes[choice]
        copies = min([left[size] // used for size, used in uses.items()])
        if copies:
            for size, used in uses.items():
                left[size] -= copies * used
                if not left[size]:
                    del sizes[bisect_right(sizes, size) - 1]
        patterns.append(_Pattern(row, copies + 1))
    return patterns


def _slots_of(patterns: list[_Pattern], dtype: np.dtype) -> Ragged:
    """The size of each slot of each row."""
    sizes, rows = zip(*patterns)
    distinct_rows = Ragged(
        np.fromiter(chain.from_iterable(sizes), dtype), offsets_of(np.fromiter(map(len, sizes), int))
    )
    return distinct_rows[np.repeat(np.arange(len(patterns)), rows)]


def _row_count(patterns: list[_Pattern]) -> int:
    return sum(pattern.rows for pattern in patterns)
