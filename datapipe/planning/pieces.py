"""What becomes of records that no shape holds."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from datapipe._core.hashing import derive, draw
from datapipe._core.ragged import ranks_in_runs, round_up
from datapipe.errors import UsageError
from datapipe.planning.shapes import Shapes, exceeds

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
    """The stretches of records that go into batches: whole records, unless some are too long for the shapes.

    Args:
        record_lengths: `[fields, records]`, of the planned fields.
        name_of: what an error calls a record, given its place in `record_lengths`.

    Attributes:
        lengths: `[fields, pieces]`. Pieces are in the order of their records.
        long_records: how many records are dropped or cut.
        lost_positions: how many of their positions are in no piece.
    """

    def __init__(
        self, record_lengths: np.ndarray, shapes: Shapes, name_of: Callable[[int], str] = str
    ) -> None:
        self.mode = mode = shapes.too_long
        self.record_lengths = record_lengths
        self.lengths = record_lengths
        self.lost_positions = 0
        self._shapes = shapes
        self._name_of = name_of
        self._records: np.ndarray | None = None
        self._starts: np.ndarray | None = None
        self.long_records = 0
        self._long = np.zeros(0, np.int64)
        if _holds_limits(shapes) and (record_lengths.max(axis=1) <= shapes.limits).all():
            return
        is_long = exceeds(record_lengths, shapes.limits)
        is_unfit = _fits_no_shape(record_lengths, shapes)
        is_refused = is_unfit | is_long if mode == "error" else is_unfit
        if mode != "drop" and is_refused.any():
            raise UsageError(self._refusal(is_refused))
        self._long = np.flatnonzero(is_long | is_unfit)
        self.long_records = len(self._long)
        if not self.long_records:
            return
        if mode == "drop":
            self._records = np.flatnonzero(~(is_long | is_unfit))
            self.lengths = record_lengths[:, self._records]
            if not len(self):
                raise UsageError(f"Every record is {self.too_long()}. Raise the limit, or cut them.")
        elif mode == "split":
            (limit,), windows = shapes.limits, self.per_record()
            self._records = np.repeat(np.arange(len(windows)), windows)
            self._starts = ranks_in_runs(windows) * limit
            self.lengths = np.minimum(record_lengths[:, self._records] - self._starts, limit)
        else:
            self.lengths = _cut(record_lengths, shapes.limits)
        self.lost_positions = int(record_lengths.sum(dtype=np.int64) - self.lengths.sum(dtype=np.int64))

    def __len__(self) -> int:
        return self.lengths.shape[1]

    @property
    def splits_records(self) -> bool:
        """Whether some record gives several pieces."""
        return self._starts is not None

    def per_record(self) -> np.ndarray:
        """How many pieces each record gives."""
        if self.mode == "split":
            (limit,), (lengths,) = self._shapes.limits, self.record_lengths
            return np.maximum(round_up(lengths.astype(np.int64), limit) // limit, 1)
        counts = np.ones(self.record_lengths.shape[1], np.uint8)
        if self.mode == "drop":
            counts[self._long] = 0
        return counts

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
            f"{self.long_records:,} records {self.too_long()} are {fate}: "
            f"each epoch leaves out {self.lost_positions:,} positions."
        )

    def check_losses_were_asked(self) -> None:
        """Refuses to drop or cut records only because `Buckets.fit` saw none like them."""
        limits, asked = self._shapes.limits, self._shapes.asked_limits
        if asked is None or not self.lost_positions:
            return
        lengths = self.record_lengths[:, self._long]
        if self.mode == "drop":
            unasked = self._long[~exceeds(lengths, asked)]
        else:
            unasked = self._long[exceeds(_cut(lengths, asked), limits)]
        if len(unasked):
            beyond = f"longer than the last bucket, {limits[0]:,}" if len(limits) == 1 else "in no bucket"
            given = asked[0] if len(set(asked)) == 1 else "..."
            raise UsageError(
                f"{len(unasked):,} records are {beyond}, and would lose positions: {self._describe(unasked[0])}. "
                f"Buckets.fit was given max_length={given}, but it adds no bucket beyond the lengths that it sees. "
                "Fit on these records too."
            )

    def _describe(self, record: int) -> str:
        lengths = self.record_lengths[:, record].tolist()
        sizes = " and ".join(f"{length:,} of {name}" for name, length in zip(self._shapes.fields, lengths))
        return (
            f"record {self._name_of(record)} has {sizes if len(lengths) > 1 else f'{lengths[0]:,} positions'}"
        )

    def too_long(self) -> str:
        """For messages: what the long records are."""
        shapes = self._shapes
        if len(shapes.limits) == 1:
            return f"longer than {shapes.limits[0]:,}"
        limits = " or ".join(f"{limit:,} of {name}" for name, limit in zip(shapes.fields, shapes.limits))
        return f"longer than {limits}" if _holds_limits(shapes) else "too long for every bucket"

    def _refusal(self, is_refused: np.ndarray) -> str:
        shapes, first = self._shapes, int(is_refused.argmax())
        longest = " and ".join(f"{length:,}" for length in self.record_lengths.max(axis=1).tolist())
        message = (
            f"{np.count_nonzero(is_refused):,} records are {self.too_long()}: "
            f"{self._describe(first)}, and the longest {longest}."
        )
        for target in dict.fromkeys(target for _, target in shapes.indexes):
            message += f" A row keeps the end of {target} free, for the padding of indexes to point at."
        modes = "drop, truncate, crop or split" if len(shapes.limits) == 1 else "drop or truncate"
        if shapes.indexes or not _holds_limits(shapes):
            modes = "drop"
        remedy = "" if shapes.packed else " (fit buckets on all splits)"
        return f"{message} Allow a greater length{remedy}, or set too_long to {modes}."


def _cut(lengths: np.ndarray, limits: Sequence[int]) -> np.ndarray:
    limits = [min(limit, np.iinfo(lengths.dtype).max) for limit in limits]
    return np.minimum(lengths, np.array(limits, lengths.dtype)[:, None])


def _holds_limits(shapes: Shapes) -> bool:
    """Whether one bucket holds any record that is within the limits, as the last does if there is one length."""
    return bool(shapes.bucket_of(np.array(shapes.limits)[:, None])[0] < len(shapes.batch_sizes))


def _fits_no_shape(lengths: np.ndarray, shapes: Shapes) -> np.ndarray:
    """Even if each field is cut at its limit."""
    if _holds_limits(shapes):
        return np.zeros(lengths.shape[1], bool)
    return shapes.bucket_of(_cut(lengths, shapes.limits)) == len(shapes.batch_sizes)
