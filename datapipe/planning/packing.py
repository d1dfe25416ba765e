"""Packing records into rows.

It is the histogram of sizes that is packed, into patterns that many rows share. The work thus grows with the
number of distinct sizes and not of records, and every epoch can deal other records into the same patterns.
"""

from bisect import bisect_right
from collections import Counter
from dataclasses import dataclass

import numpy as np

from datapipe._core.hashing import derive, permutation
from datapipe._core.ragged import Ragged, offsets_of

Patterns = list[tuple[list[int], int]]
"""The sizes in one row, and how many rows look like that."""

_VARIANT_ATTEMPTS = 3


def _find_patterns(histogram: dict[int, int], capacity: int, slots: int, key: int | None) -> Patterns:
    """First-fit decreasing. With a `key`, the second record of each pattern is drawn at random."""
    left = dict(histogram)
    sizes = sorted(left)
    patterns: Patterns = []
    while sizes:
        row: list[int] = []
        room = capacity
        while len(row) < slots and (fitting := bisect_right(sizes, room)):
            if key is not None and len(row) == 1:
                key = (key * 6364136223846793005 + 1442695040888963407) % 2**64
                fitting = (key >> 32) % fitting + 1
            size = sizes[fitting - 1]
            row.append(size)
            room -= size
            left[size] -= 1
            if not left[size]:
                del sizes[fitting - 1]
        uses = Counter(row)
        repeats = min(left[size] // used for size, used in uses.items())
        for size, used in uses.items() if repeats else ():
            left[size] -= repeats * used
            if not left[size]:
                del sizes[bisect_right(sizes, size) - 1]
        patterns.append((row, repeats + 1))
    return patterns


def _row_count(patterns: Patterns) -> int:
    return sum(rows for _, rows in patterns)


@dataclass
class Packer:
    """Packs one group of pieces, `members`, which take `sizes` of a row's `capacity` each."""

    members: np.ndarray
    sizes: np.ndarray
    capacity: int

    def __post_init__(self) -> None:
        distinct, counts = np.unique(self.sizes, return_counts=True)
        self._histogram = dict(zip(distinct.tolist(), counts.tolist()))
        self._patterns = _find_patterns(self._histogram, self.capacity, self.capacity, None)
        self.row_count = _row_count(self._patterns)
        self.slots = max((len(row) for row, _ in self._patterns), default=0)

    def rows(self, key: int | None, allowed_rows: range | None = None) -> Ragged:
        """The pieces in each row. A `key` deals them at random among the slots of their size.

        With `allowed_rows`, other patterns are tried too, and kept if they need that many rows.
        """
        patterns = self._patterns
        if not patterns:
            return Ragged(self.members, np.zeros(1, np.int64))
        for attempt in range(_VARIANT_ATTEMPTS if key is not None and allowed_rows else 0):
            variant = _find_patterns(self._histogram, self.capacity, self.slots, derive(key or 0, attempt))
            if _row_count(variant) in (allowed_rows or ()):
                patterns = variant
                break
        small = np.min_scalar_type(self.capacity)  # up to 16 bits, a stable sort is a radix sort
        order = np.arange(len(self.members)) if key is None else permutation(len(self.members), key)
        by_size = self.members[order[np.argsort(self.sizes.astype(small)[order], kind="stable")]]
        del order
        slot_sizes = np.concatenate([np.tile(np.array(row, small), rows) for row, rows in patterns])
        pieces = np.empty_like(by_size)
        pieces[np.argsort(slot_sizes, kind="stable")] = by_size
        widths = np.repeat([len(row) for row, _ in patterns], [rows for _, rows in patterns])
        return Ragged(pieces, offsets_of(widths))
