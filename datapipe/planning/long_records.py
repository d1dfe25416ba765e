"""What becomes of records above the longest shape."""

from typing import Any

import numpy as np

from datapipe._core.hashing import derive, draw
from datapipe._core.ragged import offsets_of
from datapipe._core.ragged import round_up as round_up
from datapipe.errors import UsageError

MODES = ("error", "drop", "truncate", "crop", "split")


def check_mode(too_long: str) -> None:
    if too_long not in MODES:
        raise UsageError(f"too_long must be one of {', '.join(MODES)}, not {too_long!r}.")


def crop_starts(record_ids: Any, excess: Any, epoch: Any, seed: int, alignment: int) -> Any:
    """Where each record's window starts in this epoch. Takes int64 arrays or tensors."""
    return draw(record_ids, epoch, derive(seed, "crop")) % (excess // alignment + 1) * alignment


class Pieces:
    """The stretches of records that go into batches: whole records, unless some are above `limit`.

    Attributes:
        lengths: of each piece.
        long_records: how many records are above the limit.
        lost_positions: how many of their positions an epoch leaves out.
    """

    def __init__(self, record_lengths: np.ndarray, limit: int, mode: str) -> None:
        self.limit, self.mode = limit, mode
        self.lengths = record_lengths
        self._records: np.ndarray | None = None
        self._starts: np.ndarray | None = None
        long = np.flatnonzero(record_lengths > limit)
        self.long_records, self.lost_positions = len(long), 0
        if not len(long):
            return
        if mode == "error":
            raise UsageError(
                f"{len(long):,} records are longer than {limit:,}: record {long[0]} has "
                f"{record_lengths[long[0]]:,} positions, and the longest {record_lengths.max():,}. Allow a "
                "greater length (fit buckets on all splits), or set too_long to drop, truncate, crop or split."
            )
        if mode == "drop":
            self._records = np.flatnonzero(record_lengths <= limit)
            self.lengths = record_lengths[self._records]
            if not len(self.lengths):
                raise UsageError(f"Every record is longer than {limit:,}. Raise the limit, or cut them.")
        elif mode == "split":
            windows = np.maximum(-(-record_lengths.astype(np.int64) // limit), 1)
            self._records = np.repeat(np.arange(len(windows)), windows)
            self._starts = (np.arange(len(self._records)) - offsets_of(windows)[self._records]) * limit
            self.lengths = np.minimum(record_lengths[self._records] - self._starts, limit)
        else:
            self.lengths = np.minimum(record_lengths, limit)
        self.lost_positions = int(record_lengths.sum(dtype=np.int64) - self.lengths.sum(dtype=np.int64))

    def __len__(self) -> int:
        return len(self.lengths)

    def records(self, pieces: np.ndarray) -> np.ndarray:
        """The id of the record that each piece comes from."""
        return pieces if self._records is None else self._records[pieces]

    def starts(self, pieces: np.ndarray) -> np.ndarray:
        """Where each piece starts in its record, before any random crop."""
        return np.zeros(len(pieces), np.int64) if self._starts is None else self._starts[pieces]

    def by_piece(self, by_record: np.ndarray) -> np.ndarray:
        """Repeats or leaves out per-record values, so that there is one for each piece."""
        return by_record if self._records is None else by_record[self._records]

    def describe_loss(self) -> str | None:
        """A sentence on what each epoch leaves out, if anything."""
        if not self.lost_positions:
            return None
        fate = {"drop": "dropped", "truncate": "truncated", "crop": "cropped"}[self.mode]
        return (
            f"{self.long_records:,} records longer than {self.limit:,} are {fate}: "
            f"each epoch leaves out {self.lost_positions:,} positions."
        )
