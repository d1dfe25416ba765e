"""How records of different lengths share static shapes: in buckets, or packed into rows."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from datapipe._core.checks import check_int
from datapipe.errors import UsageError
from datapipe.planning.bucket_fit import fewest_positions
from datapipe.planning.long_records import Pieces, check_mode, round_up
from datapipe.planning.shapes import Shapes

__all__ = ["Buckets", "Packing", "bucket_boundaries"]


def bucket_boundaries(max_length: int, min_length: int = 8, step: float = 1.1) -> list[int]:
    """Tensor2Tensor's geometric boundaries: from `min_length`, while below `max_length`."""
    check_int("max_length", max_length)
    if not step > 1:
        raise UsageError(f"step must be above 1, not {step!r}.")
    boundaries = []
    length = check_int("min_length", min_length)
    while length < max_length:
        boundaries.append(length)
        length = max(length + 1, int(length * step))
    return boundaries


@dataclass(frozen=True)
class Buckets:
    """A few static shapes. A record is padded to the shortest of `lengths` that holds it.

    Attributes:
        lengths: the padded length of each bucket, rising and inclusive.
        batch_sizes: the rows in a global batch of each bucket.
        max_length: the longest record allowed, by default the last of `lengths`.
        too_long: what happens to a longer one: "error", "drop", "truncate" (keep its start), "crop" (another
            seeded window each epoch) or "split" (one row for each window of `max_length`).
    """

    lengths: Sequence[int]
    batch_sizes: Sequence[int]
    _: KW_ONLY
    max_length: int | None = None
    too_long: str = "error"

    def __post_init__(self) -> None:
        lengths = [check_int("Each bucket length", length) for length in self.lengths]
        sizes = [check_int("Each batch size", size) for size in self.batch_sizes]
        if not lengths or len(lengths) != len(sizes):
            raise UsageError(f"Give one batch size for each length: there are {len(sizes)} for {lengths}.")
        if any(shorter >= longer for shorter, longer in pairwise(lengths)):
            raise UsageError(f"Bucket lengths must rise, and {lengths} do not. Sort them and drop repeats.")
        limit = lengths[-1] if self.max_length is None else check_int("max_length", self.max_length)
        if limit > lengths[-1]:
            raise UsageError(f"max_length={limit} is above the last bucket, {lengths[-1]}. Add a bucket.")
        check_mode(self.too_long)
        object.__setattr__(self, "lengths", lengths)
        object.__setattr__(self, "batch_sizes", sizes)
        object.__setattr__(self, "max_length", limit)

    def __hash__(self) -> int:
        return hash((*self.lengths, *self.batch_sizes, self.max_length, self.too_long))

    @classmethod
    def fit(
        cls,
        lengths: ArrayLike,
        max_shapes: int = 8,
        tokens_per_batch: int = 65536,
        batch_multiple: int = 1,
        length_multiple: int = 8,
        max_length: int | None = None,
        too_long: str = "error",
    ) -> "Buckets":
        """The buckets, at most `max_shapes` of them, that pad `lengths` to exactly the fewest positions.

        Each shape costs one XLA compilation. Each batch size is the largest multiple of `batch_multiple`
        (the replica count, say) whose batch has at most `tokens_per_batch` positions.
        """
        check_int("max_shapes", max_shapes)
        check_int("length_multiple", length_multiple)
        check_mode(too_long)
        lengths = np.asarray(lengths)
        if lengths.ndim != 1 or not len(lengths) or lengths.dtype.kind not in "iu" or lengths.min() < 0:
            raise UsageError("lengths must be a non-empty list of whole numbers, such as records.lengths.")
        if max_length is not None:
            lengths = Pieces(lengths, check_int("max_length", max_length), too_long).lengths
        elif too_long != "error":
            raise UsageError(f"too_long={too_long!r} needs a max_length to cut at.")
        distinct, counts = np.unique(lengths, return_counts=True)
        rounded = round_up(np.maximum(distinct.astype(np.int64), 1), length_multiple)
        candidates, firsts = np.unique(rounded, return_index=True)
        best = fewest_positions(candidates, np.add.reduceat(counts, firsts), max_shapes)
        sizes = _batch_sizes(best, tokens_per_batch, batch_multiple)
        return cls(best, sizes, max_length=min(max_length or best[-1], best[-1]), too_long=too_long)

    @classmethod
    def geometric(
        cls,
        max_length: int,
        tokens_per_batch: int = 65536,
        *,
        min_length: int = 8,
        step: float = 1.1,
        batch_multiple: int = 1,
        length_multiple: int = 8,
        too_long: str = "error",
    ) -> "Buckets":
        """`bucket_boundaries` rounded up to `length_multiple`, then `max_length`. For unknown lengths."""
        check_int("length_multiple", length_multiple)
        rounded = {
            round_up(edge, length_multiple) for edge in bucket_boundaries(max_length, min_length, step)
        }
        lengths = [*sorted(length for length in rounded if length < max_length), max_length]
        return cls(lengths, _batch_sizes(lengths, tokens_per_batch, batch_multiple), too_long=too_long)


def _batch_sizes(lengths: list[int], tokens: int, multiple: int) -> list[int]:
    if check_int("tokens_per_batch", tokens) < (
        needed := lengths[-1] * check_int("batch_multiple", multiple)
    ):
        raise UsageError(
            f"The smallest batch of the longest bucket, {multiple} x {lengths[-1]:,}, exceeds "
            f"tokens_per_batch={tokens}. Raise tokens_per_batch to {needed}, lower batch_multiple, or cut "
            "long records with max_length and too_long."
        )
    return [tokens // length // multiple * multiple for length in lengths]


@dataclass(frozen=True)
class Packing:
    """One static shape, `[batch_size, length]`, with several whole records in each row.

    It wastes less than buckets do, but the model must respect `segment_ids`.

    Attributes:
        gap: padding positions between neighbours, so that a convolution cannot reach across.
        too_long: what happens to a record above `length`; see `Buckets`.
    """

    length: int
    batch_size: int
    _: KW_ONLY
    gap: int = 0
    too_long: str = "error"

    def __post_init__(self) -> None:
        for name, minimum in (("length", 1), ("batch_size", 1), ("gap", 0)):
            object.__setattr__(self, name, check_int(name, getattr(self, name), minimum))
        check_mode(self.too_long)


def shapes_of(batching: Buckets | Packing | int, longest: int = 1) -> Shapes:
    """Any batching in one form. A plain batch size is one bucket, of length `longest`."""
    if isinstance(batching, Packing):
        return Shapes(
            lengths=(batching.length,),
            batch_sizes=(batching.batch_size,),
            limit=batching.length,
            too_long=batching.too_long,
            packed=True,
            gap=batching.gap,
        )
    if isinstance(batching, Buckets):
        return Shapes(
            lengths=tuple(batching.lengths),
            batch_sizes=tuple(batching.batch_sizes),
            limit=batching.max_length or batching.lengths[-1],
            too_long=batching.too_long,
        )
    batch_size = check_int("batching, unless it is Buckets or Packing,", batching)
    length = max(longest, 1)
    return Shapes(lengths=(length,), batch_sizes=(batch_size,), limit=length)
