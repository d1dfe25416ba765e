"""How records of different lengths share static shapes: in buckets, or packed into rows."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from datapipe._core.checks import check_int
from datapipe._core.ragged import round_up
from datapipe.errors import UsageError
from datapipe.planning.fit import (
    USUAL_TOKENS,
    cheapest_buckets,
    filler_share,
    least_tokens,
    refit_for_top_up,
    tokens_for_few_records,
)
from datapipe.planning.pieces import Pieces, check_mode
from datapipe.planning.shapes import Shapes

__all__ = ["Buckets", "Packing", "bucket_boundaries"]


def bucket_boundaries(max_length: int, min_length: int = 8, step: float = 1.1) -> list[int]:
    """Tensor2Tensor's geometric boundaries. `Buckets.geometric` makes buckets of them.

    Args:
        max_length: all boundaries are below this.
        min_length: the first boundary.
        step: each boundary is this many times the one before, rounded down, and at least one more.

    Example:
        bucket_boundaries(100, min_length=16, step=2)  # [16, 32, 64]
    """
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

    `Buckets.fit` chooses the shapes for you.

    Args:
        lengths: the padded length of each bucket, rising and inclusive.
        batch_sizes: the rows in a global batch of each bucket.
        max_length: the longest record allowed, by default the last of `lengths`.
        too_long: what happens to a longer one: "error", "drop", "truncate" (keep its start), "crop" (another
            seeded window each epoch) or "split" (one row for each window of `max_length`).
        top_up: whether shorter records fill each bucket's last batch, in place of filler rows. That saves steps
            when buckets have few batches each.

    Example:
        buckets = datapipe.Buckets(lengths=[512, 4096], batch_sizes=[128, 16], too_long="crop")
    """

    lengths: Sequence[int]
    batch_sizes: Sequence[int]
    _: KW_ONLY
    max_length: int | None = None
    too_long: str = "error"
    top_up: bool = False

    _asked_max_length = None  # no field: it only lets a warning say why records are cut below it

    def __post_init__(self) -> None:
        if not isinstance(self.lengths, Iterable) or not isinstance(self.batch_sizes, Iterable):
            raise UsageError(
                "Buckets takes a list of lengths and a list of batch sizes, as in Buckets([512], [8])."
            )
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
        object.__setattr__(self, "top_up", bool(self.top_up))

    def __hash__(self) -> int:
        return hash(shapes_of(self))

    @classmethod
    def fit(
        cls,
        lengths: ArrayLike,
        max_shapes: int = 8,
        tokens_per_batch: int | None = None,
        batch_multiple: int = 1,
        length_multiple: int = 8,
        max_length: int | None = None,
        too_long: str = "error",
        *,
        top_up: bool = True,
        quadratic_length: int | None = None,
    ) -> "Buckets":
        """The buckets that pad these lengths to the fewest positions.

        Args:
            lengths: of the records, such as `records.lengths`. Join those of all splits that share the buckets.
            max_shapes: the most buckets. Each costs one XLA compilation.
            tokens_per_batch: the most positions in a global batch. It sets each bucket's batch size. By default
                65,536, or less if the records are so few that over a quarter of an epoch would be filler.
            batch_multiple: batch sizes are multiples of this, such as the number of replicas.
            length_multiple: bucket lengths are multiples of this.
            max_length: records above this are treated as `too_long` says. It does not add a bucket: if all of
                `lengths` are shorter, the last bucket fits the longest of them, and other records are cut there.
            too_long: "error", "drop", "truncate", "crop" or "split"; see `Buckets`.
            top_up: fill each bucket's last batch with shorter records. The boundaries then move to where whole
                batches have fewer positions. Without it they are exactly those that pad least.
            quadratic_length: for attention. A row of length `n` counts as `n + n * n / quadratic_length`
                positions, in the fit and against `tokens_per_batch`. Give the length at which attention costs as
                much as the rest of the model.

        Example:
            records = datapipe.open_records("reads")
            buckets = datapipe.Buckets.fit(records.lengths, max_shapes=4)
        """
        check_int("max_shapes", max_shapes)
        check_int("batch_multiple", batch_multiple)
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
        counts = np.add.reduceat(counts, firsts)
        row_costs = candidates
        if quadratic_length is not None:
            quadratic_length = check_int("quadratic_length, unless it is None,", quadratic_length)
            row_costs = candidates + candidates * (candidates / quadratic_length)
        exact = cheapest_buckets(row_costs, counts, max_shapes)

        def fitted(tokens: int) -> tuple[list[int], np.ndarray]:
            sizes = np.array(_batch_sizes(candidates.tolist(), tokens, batch_multiple, quadratic_length))
            return refit_for_top_up(exact, row_costs, counts, sizes) if top_up else exact, sizes

        def filler_at(tokens: int) -> float:
            chosen, sizes = fitted(tokens)
            return filler_share(chosen, candidates, counts, sizes, top_up)

        if tokens_per_batch is None:
            least = least_tokens(int(candidates[-1]), batch_multiple, quadratic_length)
            tokens_per_batch = tokens_for_few_records(USUAL_TOKENS, least, filler_at)
        chosen, sizes = fitted(tokens_per_batch)
        longest = int(candidates[-1])
        buckets = cls(
            lengths=candidates[chosen].tolist(),
            batch_sizes=sizes[chosen].tolist(),
            max_length=min(max_length or longest, longest),
            too_long=too_long,
            top_up=top_up,
        )
        if max_length is not None and max_length > longest:
            object.__setattr__(buckets, "_asked_max_length", max_length)
        return buckets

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
        """Buckets at `bucket_boundaries` and at `max_length`, for records whose lengths are not known.

        Args:
            max_length: the length of the last bucket.
            tokens_per_batch: the most positions in a global batch. It sets each bucket's batch size.
            min_length: the length of the first bucket.
            step: about the ratio of each length to the one before. A larger one gives fewer shapes.
            batch_multiple: batch sizes are multiples of this, such as the number of replicas.
            length_multiple: the lengths below `max_length` are rounded up to multiples of this.
            too_long: what happens to a record above `max_length`; see `Buckets`.

        Example:
            buckets = datapipe.Buckets.geometric(8192, step=1.5)
        """
        check_int("length_multiple", length_multiple)
        boundaries = bucket_boundaries(max_length, min_length, step)
        rounded = {round_up(boundary, length_multiple) for boundary in boundaries}
        lengths = [*sorted(length for length in rounded if length < max_length), max_length]
        return cls(lengths, _batch_sizes(lengths, tokens_per_batch, batch_multiple), too_long=too_long)


def _batch_sizes(lengths: list[int], tokens: int, multiple: int, quadratic: int | None = None) -> list[int]:
    tokens = check_int("tokens_per_batch", tokens)
    multiple = check_int("batch_multiple", multiple)
    # Costs are counted in 1 / scale of a position, so that they are whole numbers.
    scale = quadratic or 1
    costs = lengths if quadratic is None else [length * (quadratic + length) for length in lengths]
    needed = least_tokens(lengths[-1], multiple, quadratic)
    if tokens < needed:
        counted = "" if quadratic is None else f" with quadratic_length={quadratic}"
        raise UsageError(
            f"The smallest batch of the longest bucket, {multiple} x {lengths[-1]:,}{counted}, exceeds "
            f"tokens_per_batch={tokens}. Raise tokens_per_batch to {needed}, lower batch_multiple, or cut "
            "long records with max_length and too_long."
        )
    return [tokens * scale // cost // multiple * multiple for cost in costs]


@dataclass(frozen=True)
class Packing:
    """One static shape, `[batch_size, length]`, with several whole records in each row.

    It wastes less than buckets do, but the model must respect `segment_ids`.

    Args:
        length: the positions in a row.
        batch_size: the rows in a global batch.
        gap: padding positions between neighbours, so that a convolution cannot reach across.
        too_long: what happens to a record above `length`; see `Buckets`.
        slots: the most records in a row. Values of whole records are `[rows, slots]`. By default it is what
            the records need, which differs between splits: fix it so that one compiled step serves them all.

    Example:
        packing = datapipe.Packing(length=4096, batch_size=16, gap=8, slots=48)
    """

    length: int
    batch_size: int
    _: KW_ONLY
    gap: int = 0
    too_long: str = "error"
    slots: int | None = None

    def __post_init__(self) -> None:
        for name, minimum in (("length", 1), ("batch_size", 1), ("gap", 0)):
            object.__setattr__(self, name, check_int(name, getattr(self, name), minimum))
        if self.slots is not None:
            object.__setattr__(self, "slots", check_int("slots, unless it is None,", self.slots))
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
            slots=batching.slots,
        )
    if isinstance(batching, Buckets):
        return Shapes(
            lengths=tuple(batching.lengths),
            batch_sizes=tuple(batching.batch_sizes),
            limit=batching.max_length or batching.lengths[-1],
            asked_limit=batching._asked_max_length,
            too_long=batching.too_long,
            top_up=batching.top_up,
        )
    batch_size = check_int("batching, unless it is Buckets or Packing,", batching)
    length = max(longest, 1)
    return Shapes(lengths=(length,), batch_sizes=(batch_size,), limit=length)
