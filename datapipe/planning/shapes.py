"""The static shapes of a batching, and how many batches each of them has in an epoch."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from datapipe._core.ragged import round_up
from datapipe.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Shapes:
    """What `Buckets`, `Packing` or a plain batch size asks for. `datapipe.batching.shapes_of` makes it.

    Attributes:
        lengths: the padded length of each bucket, rising. Packing has one bucket.
        batch_sizes: the rows in a global batch of each bucket.
        limit: the length above which `too_long` applies.
        asked_limit: the greater limit that `Buckets.fit` was given, if the lengths that it saw ended below it.
        too_long: one of `long_records.MODES`.
        top_up: whether shorter records fill each bucket's last batch.
        packed: whether a row holds several records.
        gap: the least padding between two packed records.
        slots: the most records in a packed row, or None for as many as the data needs.
    """

    lengths: tuple[int, ...]
    batch_sizes: tuple[int, ...]
    limit: int
    asked_limit: int | None = field(default=None, compare=False)
    too_long: str = "error"
    top_up: bool = False
    packed: bool = False
    gap: int = 0
    slots: int | None = None

    @property
    def cuts(self) -> bool:
        """Whether a row may hold only a part of a long record."""
        return self.too_long in ("truncate", "crop", "split")

    def bucket_of(self, lengths: np.ndarray) -> np.ndarray:
        """The shortest bucket that holds each length."""
        buckets = np.zeros(len(lengths), np.min_scalar_type(len(self.lengths)))
        for length in self.lengths:  # for so few, many times faster than a binary search
            buckets += lengths > length
        return buckets

    def packed_sizes(self, lengths: np.ndarray, alignment: int) -> np.ndarray:
        """The positions that pieces of these lengths take in a packed row, with the gap after each."""
        return round_up(np.maximum(lengths, 1), alignment) + round_up(self.gap, alignment)

    def row_capacity(self, alignment: int) -> int:
        """What the `packed_sizes` of one row may add up to. The last piece needs no gap."""
        return self.lengths[0] + round_up(self.gap, alignment)


class RowCounts(NamedTuple):
    """The fewest and the most rows that an epoch has for each bucket: `[lanes, buckets]`."""

    fewest: np.ndarray
    most: np.ndarray


class Quotas(NamedTuple):
    """What every epoch gives to each bucket.

    Attributes:
        batches: the number of batches of each bucket.
        starved_rows: the rows that no epoch has, since their buckets do not fill a batch.
        uneven_rows: the rows that each epoch loses, besides the remainder, because some lane ends early.
    """

    batches: np.ndarray
    starved_rows: int = 0
    uneven_rows: int = 0


def quotas_for(counts: RowCounts, shapes: Shapes, drop_remainder: bool) -> Quotas:
    """Enough batches for any epoch; or with `drop_remainder`, no more than any epoch can fill."""
    sizes = np.array(shapes.batch_sizes)
    rows = counts.most.sum(axis=0)
    if shapes.top_up:
        batches = topped_up_batches(rows, sizes)
        if drop_remainder:
            return _without_remainder(batches, sizes, rows, int(counts.fewest.sum()))
        return Quotas(batches)
    lane_rows = sizes // len(counts.most)
    if not drop_remainder:
        return Quotas(batches_for(counts.most, lane_rows, drop_remainder))
    batches = batches_for(counts.fewest, lane_rows, drop_remainder)
    lost_batches = counts.fewest.sum(axis=0) // sizes - batches
    return Quotas(batches, int(rows[batches == 0].sum()), int((lost_batches * sizes)[batches > 0].sum()))


def batches_for(counts: np.ndarray, rows: np.ndarray, drop_remainder: bool) -> np.ndarray:
    """Batches of each bucket, when reader `r` has `counts[r, bucket]` rows and fills `rows[bucket]` a batch."""
    if not drop_remainder:
        return round_up(counts.max(axis=0), rows) // rows
    return _checked(counts.min(axis=0) // rows)


def topped_up_batches(rows: np.ndarray, batch_sizes: np.ndarray) -> np.ndarray:
    """Batches of each bucket, when each fills its last from the shorter ones. Buckets are the first axis."""
    batches = np.zeros_like(rows)
    spare = 0  # the rows that longer buckets have left to fill
    for bucket in reversed(range(len(rows))):
        size = batch_sizes[bucket]
        batches[bucket] = round_up(np.maximum(rows[bucket] - spare, 0), size) // size
        spare = spare + batches[bucket] * size - rows[bucket]
    return batches


def _without_remainder(batches: np.ndarray, sizes: np.ndarray, rows: np.ndarray, sure_rows: int) -> Quotas:
    """Topped-up batches, less the shortest ones for which an epoch may not have the rows."""
    while batches @ sizes > sure_rows:
        batches[np.flatnonzero(batches)[0]] -= 1
    longer_rows = rows.sum() - np.cumsum(rows)
    return Quotas(_checked(batches), int(rows[longer_rows >= batches @ sizes].sum()))


def _checked(batches: np.ndarray) -> np.ndarray:
    if not batches.any():
        raise UsageError(
            "With drop_remainder=True no bucket fills a single batch. Use smaller batches, or keep the remainder."
        )
    return batches
