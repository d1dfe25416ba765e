"""The static shapes of a batching, and how many batches each of them has in an epoch.

A batching fixes the lengths of one or several *planned* fields. Arrays of lengths have those as their first axis.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from datapipe._core.ragged import round_up
from datapipe.errors import UsageError


@dataclass(frozen=True, kw_only=True)
class Shapes:
    """What `Buckets`, `Packing` or a plain batch size asks for. `datapipe.batching.shapes_of` makes it.

    Attributes:
        fields: the names of the planned fields. Without any, there is one length: that of `records.lengths`.
        lengths: for each planned field, its padded length in each bucket. Cheaper buckets come first, and packing
            has one.
        batch_sizes: the rows in a global batch of each bucket.
        limits: for each planned field, the length above which `too_long` applies.
        asked_limits: the limits that `Buckets.fit` was given. The lengths that it saw may have ended below them.
        alignments: each planned field is cut and packed at multiples of this, so that binned fields stay aligned.
        too_long: one of `pieces.MODES`.
        top_up: whether records of cheaper buckets fill each bucket's last batch.
        packed: whether a row holds several records.
        gap: the least padding between two packed records.
        slots: the most records in a packed row, or None for as many as the data needs.
        indexes: pairs of a field that holds positions, and the packed field that they are in.
    """

    fields: tuple[str, ...] = ()
    lengths: tuple[tuple[int, ...], ...]
    batch_sizes: tuple[int, ...]
    limits: tuple[int, ...]
    asked_limits: tuple[int, ...] | None = field(default=None, compare=False)
    alignments: tuple[int, ...]
    too_long: str = "error"
    top_up: bool = False
    packed: bool = False
    gap: int = 0
    slots: int | None = None
    indexes: tuple[tuple[str, str], ...] = ()

    @property
    def cuts(self) -> bool:
        """Whether a row may hold only a part of a long record."""
        return self.too_long in ("truncate", "crop", "split")

    def bucket_of(self, lengths: np.ndarray) -> np.ndarray:
        """The first bucket that holds each record, or the number of buckets if none does."""
        buckets = np.zeros(lengths.shape[1], np.min_scalar_type(len(self.batch_sizes)))
        is_unplaced = np.ones(len(buckets), bool)
        for shape in zip(*self.lengths):
            is_unplaced &= exceeds(lengths, shape)
            buckets += is_unplaced
        return buckets

    def packed_sizes(self, lengths: np.ndarray, alignment: int | np.ndarray) -> np.ndarray:
        """The positions that values of these lengths take in a packed row, with the gap after each."""
        return round_up(np.maximum(lengths, 1), alignment) + round_up(self.gap, alignment)

    @property
    def row_capacities(self) -> list[int]:
        """What each field's `packed_sizes` may add up to in one row. The last piece needs no gap."""
        return [limit + round_up(self.gap, step) for limit, step in zip(self.limits, self.alignments)]


def exceeds(lengths: np.ndarray, limits: Any) -> np.ndarray:
    """Whether any length of each record is above the limit of its field."""
    is_above = lengths[0] > limits[0]
    for further, limit in zip(lengths[1:], limits[1:]):
        is_above |= further > limit
    return is_above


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
    """Without topping up: enough batches for any epoch, or with `drop_remainder` no more than any can fill."""
    sizes = np.array(shapes.batch_sizes)
    lane_rows = sizes // len(counts.most)
    if not drop_remainder:
        return Quotas(round_up(counts.most.max(axis=0), lane_rows) // lane_rows)
    batches = check_some_batch(counts.fewest.min(axis=0) // lane_rows)
    rows = counts.most.sum(axis=0)
    lost_batches = counts.fewest.sum(axis=0) // sizes - batches
    return Quotas(batches, int(rows[batches == 0].sum()), int((lost_batches * sizes)[batches > 0].sum()))


def check_some_batch(batches: np.ndarray) -> np.ndarray:
    if not batches.any():
        raise UsageError(
            "With drop_remainder=True no bucket fills a single batch. Use smaller batches, or keep the remainder."
        )
    return batches
