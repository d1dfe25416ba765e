"""The static shapes of a batching, in the one form that planning and reading work with."""

from dataclasses import dataclass, field

import numpy as np

from datapipe._core.ragged import round_up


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
