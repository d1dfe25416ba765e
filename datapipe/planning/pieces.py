"""What becomes of records above the longest shape."""

from collections.abc import Callable
from typing import Any

import numpy as np

from datapipe._core.hashing import derive, draw
from datapipe._core.ragged import ranks_in_runs, round_up
from datapipe.errors import UsageError

MODES = ("error", "drop", "truncate", "crop", "split")


def check_mode(too_long: str) -> None:
    if too_long not in MODES:
        raise UsageError(f"too_long must be one of {', '.join(MODES)}, not {too_long!r}.")


def crop_starts(
    record_ids: Any, excess: Any, epoch: Any, seed: int, alignment: int, repeat: Any = None
) -> Any:
    """Where the window starts of records that are `excess` too long. Takes int64 arrays or tensors."""
    choices = excess // alignment + 1
    return draw(record_ids, epoch, derive(seed, "crop"), repeat=repeat) % choices * alignment


class Pieces:
    """The stretches of records that go into batches: whole records, unless some are above `limit`.

    Args:
        record_lengths: the length of each record.
        mode: one of `MODES`.
        name_of: what an error calls a record, given its place in `record_lengths`.

    Attributes:
        lengths: of each piece. Pieces are in the order of their records.
        long_records: how many records are above the limit.
        lost_positions: how many of their positions are in no piece.
    """

    def __init__(
        self, record_lengths: np.ndarray, limit: int, mode: str, name_of: Callable[[int], str] = str
    ) -> None:
        self.limit = limit
        self.mode = mode
        self.record_lengths = record_lengths
        self.lengths = record_lengths
        self.lost_positions = 0
        self._records: np.ndarray | None = None
        self._starts: np.ndarray | None = None
        long = np.flatnonzero(record_lengths > limit)
        self.long_records = len(long)
        if not self.long_records:
            return
        if mode == "error":
            raise UsageError(
                f"{len(long):,} records are longer than {limit:,}: record {name_of(long[0])} has "
                f"{record_lengths[long[0]]:,} positions, and the longest {record_lengths.max():,}. Allow a "
                "greater length (fit buckets on all splits), or set too_long to drop, truncate, crop or split."
            )
        if mode == "drop":
            self._records = np.flatnonzero(record_lengths <= limit)
            self.lengths = record_lengths[self._records]
            if not len(self.lengths):
                raise UsageError(f"Every record is longer than {limit:,}. Raise the limit, or cut them.")
        elif mode == "split":
            windows = self.per_record()
            self._records = np.repeat(np.arange(len(windows)), windows)
            self._starts = ranks_in_runs(windows) * limit
            self.lengths = np.minimum(record_lengths[self._records] - self._starts, limit)
        else:
            self.lengths = np.minimum(record_lengths, limit)
        self.lost_positions = int(record_lengths.sum(dtype=np.int64) - self.lengths.sum(dtype=np.int64))

    def __len__(self) -> int:
        return len(self.lengths)

    @property
    def splits_records(self) -> bool:
        """Whether some record gives several pieces."""
        return self._starts is not None

    def per_record(self) -> np.ndarray:
        """How many pieces each record gives."""
        if self.mode == "split":
            return np.maximum(round_up(self.record_lengths.astype(np.int64), self.limit) // self.limit, 1)
        if self.mode == "drop":
            return (self.record_lengths <= self.limit).view(np.uint8)
        return np.ones(len(self.record_lengths), np.uint8)

    def records(self, pieces: np.ndarray) -> np.ndarray:
        """The record that each of these pieces comes from."""
        return pieces if self._records is None else self._records[pieces]

    def starts(self, pieces: np.ndarray) -> np.ndarray:
        """Where each of these pieces starts in its record, before any random crop."""
        return np.zeros(len(pieces), np.int64) if self._starts is None else self._starts[pieces]

    def by_piece(self, by_record: np.ndarray) -> np.ndarray:
        """Repeats or leaves out per-record values, so that there is one for each piece."""
        return by_record if self._records is None else by_record[self._records]

    def of_last_piece(self, by_piece: np.ndarray, missing: int) -> np.ndarray:
        """For each record, the value of its last piece, or `missing` if it is dropped."""
        if self._records is None:
            return by_piece
        counts = self.per_record()
        return np.where(counts > 0, by_piece[np.cumsum(counts, dtype=np.int64) - 1], missing)

    def describe_loss(self) -> str | None:
        """A sentence on what each epoch leaves out, if anything."""
        if not self.lost_positions:
            return None
        fate = {"drop": "dropped", "truncate": "truncated", "crop": "cropped"}[self.mode]
        return (
            f"{self.long_records:,} records longer than {self.limit:,} are {fate}: "
            f"each epoch leaves out {self.lost_positions:,} positions."
        )
