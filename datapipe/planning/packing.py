"""Packing pieces of records into rows.

It is the histogram of sizes that is packed, into patterns that many rows share. The work thus grows with the
number of distinct sizes and not of records, and every epoch can deal other records into the same patterns.
A *size* is what a piece takes of a row in each packed field.
"""

import math
import operator
from bisect import bisect_left, bisect_right
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np

from datapipe._core.hashing import derive, permutation
from datapipe._core.ragged import Ragged, offsets_of, round_up, stable_order
from datapipe.planning.shapes import Shapes

_VARIANT_ATTEMPTS = 3
_MOST_PROBES = 16
_MOST_SIZES = 1 << 15
_SIGNIFICANT_BITS = (8, 7, 6)


class Sizes:
    """Numbers the sizes of pieces of these lengths, so that a size that fits in another has a lower number.

    Attributes:
        of_piece: the number of each piece's size.
        table: `[fields, sizes]`.
        capacities: of a row, in each field.
    """

    def __init__(self, lengths: np.ndarray, shapes: Shapes) -> None:
        self.capacities = shapes.row_capacities
        sizes = list(map(shapes.packed_sizes, lengths, shapes.alignments))
        self.of_piece, self.table = _numbered(sizes)
        # Several lengths can make nearly every size another. Rounded up a little, they share patterns.
        for bits in _SIGNIFICANT_BITS:
            if len(sizes) > 1 and len(self) > _MOST_SIZES:
                steps = 1 << np.maximum(np.frexp(self.table)[1] - bits, 0)
                rounded = np.minimum(round_up(self.table, steps), np.array(self.capacities)[:, None])
                numbers, self.table = _numbered(list(rounded))
                self.of_piece = numbers[self.of_piece]

    def __len__(self) -> int:
        return self.table.shape[1]

    @cached_property
    def chains(self) -> np.ndarray:
        """A number for each size. Within a *chain*, each size fits in all later ones. One field has one chain."""
        chains, left = np.zeros(len(self), np.int64), np.arange(len(self))
        while len(left):
            sizes = self.table[:, left]
            left = left[(sizes < np.maximum.accumulate(sizes, axis=1)).any(axis=0)]
            chains[left] += 1
        return chains


def _numbered(sizes: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """The number of each of these sizes, which are given by field, and the table of sizes by their number."""
    numbers, *further = sizes
    table = np.arange(numbers.max(initial=0) + 1)[None]
    for of_field in further:
        span = int(of_field.max(initial=0)) + 1
        pairs, numbers = np.unique(numbers.astype(np.int64) * span + of_field, return_inverse=True)
        table = np.vstack([table[:, pairs // span], pairs % span])
    return numbers.astype(np.min_scalar_type(table.shape[1])), table


class _Pattern(NamedTuple):
    sizes: list[int]  # the numbers of those in one row
    rows: int  # how many rows look like that


class Packer:
    """Patterns of rows that hold pieces whose sizes have the given `numbers`.

    Args:
        slots: the most pieces in a row, or None for no limit.

    Attributes:
        row_count: how many rows the pieces need.
        slots: as given, or else the most pieces that a row has.
    """

    def __init__(self, sizes: Sizes, numbers: np.ndarray, slots: int | None = None) -> None:
        self._sizes = sizes
        self._histogram = np.unique(numbers, return_counts=True)
        self._patterns = self._find_patterns(slots or min(sizes.capacities), None)
        self.row_count = _row_count(self._patterns)
        self.slots = slots or max((len(pattern.sizes) for pattern in self._patterns), default=0)

    def rows(self, numbers: np.ndarray, key: int | None = None, allowed_rows: range | None = None) -> Ragged:
        """The indices into `numbers` of the pieces in each row.

        Args:
            numbers: those that the packer was made for, or fewer and smaller ones: in each chain, the k-th largest
                must be no larger than the k-th largest of those. Each chain's smallest slots then stay empty.
            key: deals the pieces at random among the slots of their size.
            allowed_rows: with a key, other patterns are tried too, and kept if they have that many rows.
        """
        if not len(numbers):
            return Ragged(np.zeros(0, np.int32), np.zeros(1, np.int64))
        patterns = self._patterns
        if key is not None and allowed_rows:
            patterns = self._variant(key, allowed_rows)
        order: np.ndarray = np.arange(len(numbers)) if key is None else permutation(len(numbers), key)
        order = order.astype(np.int32 if len(numbers) < 2**31 else np.int64)
        by_size = order[stable_order(numbers[order])]
        del order
        slots = _slots_of(patterns, self._sizes.of_piece.dtype)
        slots_by_size = stable_order(slots.values)
        pieces = np.full(len(slots_by_size), -1, by_size.dtype)
        if np.array_equal(numbers[by_size], slots.values[slots_by_size]):
            pieces[slots_by_size] = by_size
            return Ragged(pieces, slots.offsets)
        chains = self._sizes.chains
        of_pieces, of_slots = chains[numbers[by_size]], chains[slots.values[slots_by_size]]
        slot_counts = np.bincount(of_slots)
        counts = np.bincount(of_pieces, minlength=len(slot_counts))
        places = np.arange(len(numbers)) + np.repeat(np.cumsum(slot_counts - counts), counts)
        pieces[slots_by_size[stable_order(of_slots)[places]]] = by_size[stable_order(of_pieces)]
        widths = np.add.reduceat(pieces >= 0, slots.offsets[:-1], dtype=np.int64)
        return Ragged(pieces[pieces >= 0], offsets_of(widths[widths > 0]))

    def _variant(self, key: int, allowed_rows: range) -> list[_Pattern]:
        for attempt in range(_VARIANT_ATTEMPTS):
            variant = self._find_patterns(self.slots, derive(key, attempt))
            if _row_count(variant) in allowed_rows:
                return variant
        return self._patterns

    def _find_patterns(self, slots: int, key: int | None) -> list[_Pattern]:
        """First-fit decreasing. With a `key`, the second piece of each pattern is drawn at random."""
        stock = _Stock(self._sizes, *self._histogram)
        patterns = []
        while stock.left:
            row: list[int] = []
            uses: dict[int, int] = {}
            room = stock.whole_row
            while len(row) < slots:
                draw = None
                if key is not None and len(row) == 1:
                    key = (key * 6364136223846793005 + 1442695040888963407) % 2**64
                    draw = key >> 32
                number = stock.choose(room, draw)
                if number is None:
                    break
                size = stock.shares[number]
                taken = 1
                if key is None or len(row) > 1:
                    taken = min(_times_that_suit(size, room), stock.left[number], slots - len(row))
                row += [number] * taken
                uses[number] = uses.get(number, 0) + taken
                room = [free - taken * share for free, share in zip(room, size)]
                stock.take(number, taken)
            copies = min([stock.left.get(number, 0) // used for number, used in uses.items()])
            if copies:
                for number, used in uses.items():
                    stock.take(number, copies * used)
            patterns.append(_Pattern(row, copies + 1))
        return patterns


class _Stock:
    """The pieces that are not yet in a row.

    Sizes are in shares of a row, so that fields compare. Each size queues in the field of which it takes most.

    Attributes:
        left: how many pieces there are of each size that has any, by its number.
        shares: each size, by its number.
        whole_row: the shares of an empty row.
    """

    def __init__(self, sizes: Sizes, numbers: np.ndarray, counts: np.ndarray) -> None:
        whole = math.lcm(*sizes.capacities)
        scales = np.array([whole // capacity for capacity in sizes.capacities], object)
        shares = (sizes.table[:, numbers].T * scales).tolist()
        self.whole_row = [whole] * len(scales)
        self.left = dict(zip(numbers.tolist(), counts.tolist()))
        self.shares: dict[int, list[int]] = dict(zip(self.left, shares))
        # Rising pairs of a size's largest share and its number.
        self._queues: list[list[tuple[int, int]]] = [[] for _ in scales]
        for largest, number in sorted(zip(map(max, shares), self.left)):
            self._queues[self.shares[number].index(largest)].append((largest, number))

    def choose(self, room: list[int], draw: int | None) -> int | None:
        """The largest size that fits, from the queue of the field with most room. With a `draw`, any of that queue."""
        best: tuple[int, tuple[int, int]] | None = None
        tightest = (min(room) + 1,)
        for free, queue in zip(room, self._queues):
            # Those before `sure` fit in every field. Those from there to `end` fit in this one.
            sure = end = bisect_left(queue, tightest)
            if free >= tightest[0]:
                end = bisect_left(queue, (free + 1,))
            place = sure - 1
            if draw is not None and sure:
                place = draw % sure
            elif end > sure:
                probes = range(end - 1, place, -1 - (end - sure) // _MOST_PROBES)
                place = next(
                    (p for p in probes if all(map(operator.le, self.shares[queue[p][1]], room))), place
                )
            if place >= 0 and (best is None or (free, queue[place]) > best):
                best = (free, queue[place])
        return None if best is None else best[1][1]

    def take(self, number: int, count: int) -> None:
        self.left[number] -= count
        if not self.left[number]:
            del self.left[number]
            largest = max(self.shares[number])
            queue = self._queues[self.shares[number].index(largest)]
            del queue[bisect_right(queue, (largest, number)) - 1]


def _times_that_suit(size: list[int], room: list[int]) -> int:
    """How often a size fits in the room before the field of which it takes most has less room than another."""
    times = min(map(operator.floordiv, room, size))
    if times > 1:
        largest = max(size)
        own_room = room[size.index(largest)]
        for share, free in zip(size, room):
            if share < largest:
                times = min(times, max((own_room - free) // (largest - share), 1))
    return times


def _slots_of(patterns: list[_Pattern], dtype: np.dtype) -> Ragged:
    """The number of the size of each slot of each row."""
    sizes, rows = zip(*patterns)
    distinct_rows = Ragged(
        np.fromiter(chain.from_iterable(sizes), dtype), offsets_of(np.fromiter(map(len, sizes), int))
    )
    return distinct_rows[np.repeat(np.arange(len(patterns)), rows)]


def _row_count(patterns: list[_Pattern]) -> int:
    return sum(pattern.rows for pattern in patterns)
