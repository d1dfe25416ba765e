"""The keys, shapes and dtypes of a batch, on which all readers agree."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from datapipe._core.notices import warn
from datapipe.batching import Buckets, Packing
from datapipe.dataset.stored_split import StoredSplit
from datapipe.errors import UsageError
from datapipe.format.schema import Field, Schema
from datapipe.planning.long_records import Pieces, round_up
from datapipe.planning.plan import shapes_of
from datapipe.reading.options import ReadOptions

_WIDTH_MULTIPLE = 8


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # NumPy's name, or "string"

    @property
    def nbytes(self) -> int:
        """Of strings, only their number."""
        item_bytes = 1 if self.dtype == "string" else np.dtype(self.dtype).itemsize
        return math.prod(self.shape) * item_bytes


@dataclass(frozen=True)
class BatchRules:
    """What follows from a schema and a reader's options alone. Making one checks that the two go together."""

    schema: Schema
    options: ReadOptions
    batching: Buckets | Packing

    @staticmethod
    def of(stored: StoredSplit, options: ReadOptions) -> "BatchRules":
        """A plain batch size becomes one bucket that fits the longest record."""
        batching = options.batching
        if not isinstance(batching, Buckets | Packing):
            batching = Buckets([max(int(stored.lengths.max()), 1)], [batching])
        return BatchRules(stored.schema, options, batching)

    def __post_init__(self) -> None:
        hosts = self.options.host_count
        sizes = [rows for rows, _ in shapes_of(self.batching)]
        if any(size % hosts for size in sizes):
            raise UsageError(
                f"The batch sizes {sizes} are global, and host_count={hosts} does not divide them all. "
                f"Fit buckets with batch_multiple={hosts}, or choose such sizes."
            )
        cuts = isinstance(self.batching, Packing) or self.batching.too_long in ("truncate", "crop", "split")
        if cuts and self.schema.length_field is None:
            raise UsageError(
                "Packing and cutting need a variable-length field, and all of this dataset's are of fixed size. "
                "Pass a batch size as batching."
            )
        if cuts and self.limit % self.alignment:
            raise UsageError(
                f"A length of {self.limit} would cut through bins of {self.alignment} positions. "
                f"Use a multiple of {self.alignment}."
            )

    @cached_property
    def fields(self) -> list[Field]:
        """Those that are read."""
        names = list(self.schema.names if self.options.fields is None else self.options.fields)
        if self.options.label:
            names.append(self.options.label)
        return [self.schema[name] for name in dict.fromkeys(names) if name not in ("record_id", "row_mask")]

    @cached_property
    def independent(self) -> list[Field]:
        """The padded fields that have lengths of their own."""
        return [f for f in self.fields if f.variable and f.kind != "text" and not self.is_aligned(f)]

    @cached_property
    def lengths(self) -> list[int]:
        """The padded length of each bucket."""
        return [length for _, length in shapes_of(self.batching)]

    @cached_property
    def rows(self) -> list[int]:
        """The rows of one host's batch, for each bucket."""
        return [rows // self.options.host_count for rows, _ in shapes_of(self.batching)]

    @cached_property
    def limit(self) -> int:
        """The longest record that is not cut."""
        if isinstance(self.batching, Packing):
            return self.batching.length
        return self.batching.max_length or 0

    @cached_property
    def alignment(self) -> int:
        """Cuts and packed records start at multiples of this, so that binned fields stay aligned."""
        return math.lcm(*(f.bin for f in self.schema if self.is_aligned(f)))

    @property
    def has_offsets(self) -> bool:
        """Whether batches say where in its record each row starts."""
        return self.batching.too_long in ("crop", "split")

    def is_aligned(self, field: Field) -> bool:
        """Whether a field runs along the length by which batches are planned."""
        return field.variable and (field.follows or field.name) == self.schema.length_field


@dataclass(frozen=True)
class BatchSpec(BatchRules):
    """The rules, with the sizes that only the records can tell. It gives every array of every bucket.

    Attributes:
        independent_widths: the padded length of each of the `independent` fields, for each bucket.
        slots: the most records in a packed row, or None if nothing is packed.
        partial_bins: the binned fields whose last bin is not always whole.
    """

    independent_widths: Mapping[str, list[int]] = field(default_factory=dict)
    slots: int | None = None
    partial_bins: frozenset[str] = frozenset()

    @staticmethod
    def measure(
        rules: BatchRules,
        stored: StoredSplit,
        pieces: Pieces,
        members: Sequence[np.ndarray],
        slots: int | None,
    ) -> "BatchSpec":
        """`members` has the pieces of each bucket."""
        multiple = _WIDTH_MULTIPLE if isinstance(rules.options.batching, Buckets | Packing) else 1
        widths = {}
        for padded in rules.independent:
            lengths = pieces.by_piece(stored.lengths_of(padded.follows or padded.name))
            longest = [round_up(int(lengths[bucket].max(initial=1)), multiple) for bucket in members]
            widths[padded.name] = [math.ceil(length / padded.bin) for length in longest]
        partial_bins = frozenset(
            f.name
            for f in rules.fields
            if f.follows and f.variable and f.bin > 1 and (stored.lengths_of(f.follows) % f.bin).any()
        )
        return BatchSpec(rules.schema, rules.options, rules.batching, widths, slots, partial_bins)

    def for_all_hosts(self) -> "BatchSpec":
        """The spec of the global batch."""
        return replace(self, options=replace(self.options, host_index=0, host_count=1))

    @cached_property
    def widths(self) -> dict[str, list[int]]:
        """Each variable-length field's padded length, for each bucket."""
        widths = dict(self.independent_widths)
        for aligned in filter(self.is_aligned, self.fields):
            widths[aligned.name] = [math.ceil(length / aligned.bin) for length in self.lengths]
        return widths

    def arrays(self, bucket: int) -> dict[str, ArraySpec]:
        """The keys of one host's batch, before transforms."""
        per_row = (self.rows[bucket],)
        per_record = per_row if self.slots is None else (*per_row, self.slots)
        arrays = {}
        for read in self.fields:
            if read.kind == "text":
                arrays[read.name] = ArraySpec(per_record, "string")
            elif read.variable:
                outer = per_row if self.is_aligned(read) else per_record
                width = self.widths[read.name][bucket]
                arrays[read.name] = ArraySpec((*outer, width, *read.unit_shape), read.dtype)
            else:
                arrays[read.name] = ArraySpec((*per_record, *read.unit_shape), read.dtype)
            if read.variable:
                arrays[f"{read.name}_length"] = ArraySpec(per_record, "int32")
        arrays["record_id"] = ArraySpec(per_record, "int64")
        arrays["row_mask"] = ArraySpec(per_row, "bool")
        if self.has_offsets:
            arrays["record_offset"] = ArraySpec(per_record, "int32")
        if self.slots is not None:
            per_position = ArraySpec((*per_row, self.lengths[0]), "int32")
            arrays["segment_ids"] = per_position
            arrays["positions"] = per_position
        return arrays


def warn_of_losses(pieces: Pieces, items: np.ndarray, batches: np.ndarray) -> None:
    """Says what epochs leave out, given the rows and the batches of each bucket."""
    loss = pieces.describe_loss()
    if loss:
        warn(loss)
    # A remainder is other records in each epoch, unless it is all that a bucket has.
    starved = int(items[batches == 0].sum())
    if starved:
        warn(
            f"With drop_remainder=True, {starved:,} records never come: their buckets do not fill one batch. "
            "Use smaller batches or fewer shapes."
        )
