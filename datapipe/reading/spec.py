"""The keys, shapes and dtypes of a batch, on which all readers agree."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from datapipe._core.hashing import REPEAT_KEY
from datapipe._core.notices import warn
from datapipe._core.ragged import round_up
from datapipe.batching import Buckets, Packing, shapes_of
from datapipe.dataset.record_set import RecordSet
from datapipe.errors import UsageError
from datapipe.format.schema import Field, Schema
from datapipe.planning.pieces import Pieces
from datapipe.planning.shapes import Quotas, Shapes
from datapipe.reading.labels import fields_to_read
from datapipe.reading.options import ReadOptions
from datapipe.transforms.base import BatchFields

_WIDTH_MULTIPLE = 8
_NOTABLE_LOSS = 0.01


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # NumPy's name, or "string"

    @property
    def nbytes(self) -> int:
        """Of strings, only their number."""
        item_bytes = 1 if self.dtype == "string" else np.dtype(self.dtype).itemsize
        return math.prod(self.shape) * item_bytes


@dataclass(frozen=True, kw_only=True)
class BatchSpec(BatchFields):
    """Every array of every bucket. `of` gives what the schema and the options tell, and `measured` adds the rest.

    Attributes:
        independent_widths: the padded length of each of the `independent` fields, for each bucket.
        slots: the most records in a packed row, or None if nothing is packed.
        has_dataset_id: whether batches say which part each record is of.
        has_repeats: whether batches carry `REPEAT_KEY` to the transforms.
    """

    options: ReadOptions
    shapes: Shapes
    independent_widths: Mapping[str, list[int]] = field(default_factory=dict)
    slots: int | None = None
    has_dataset_id: bool = False
    has_repeats: bool = False

    @staticmethod
    def of(schema: Schema, options: ReadOptions, longest: int = 1) -> "BatchSpec":
        """Checks that the two go together. A plain batch size becomes one bucket that fits the `longest` record."""
        shapes, read = shapes_of(options.batching, longest), tuple(fields_to_read(schema, options))
        spec = BatchSpec(schema, read, shapes.packed, options=options, shapes=shapes)
        spec._check()
        return spec

    def measured(self, records: RecordSet, pieces: Pieces, slots: int | None) -> "BatchSpec":
        """The spec of batches that hold these pieces of these records."""
        if pieces.long_records:
            self.check_labels_are_cut()
        has_dataset_id = records.dataset_ids is not None
        if has_dataset_id and "dataset_id" in self.by_name:
            raise UsageError(
                "The records have a field dataset_id, and batches of a mixture or of several splits have such a "
                "key of their own. Leave the field out with fields=[...], or convert it under another name."
            )
        binned = [f for f in self.read if f.follows and f.variable and f.bin > 1]
        partial = [f.name for f in binned if (_covered(f, records.lengths_of(f.follows or "")) % f.bin).any()]
        dna = [f.name for f in self.read if f.variable and f.kind == "dna"] if self.options.transforms else []
        pairs = itertools.product(dna, [f.name for f in self.read if f.variable and f.kind != "text"])
        unlike = [
            (a, b) for a, b in pairs if a != b and (records.lengths_of(a) != records.lengths_of(b)).any()
        ]
        return replace(
            self,
            independent_widths={f.name: _widths_of(f, self, records, pieces) for f in self.independent},
            slots=slots,
            partial_bins=frozenset(partial),
            unlike_lengths=frozenset(unlike),
            has_dataset_id=has_dataset_id,
            has_repeats=records.has_repeats,
        )

    def _check(self) -> None:
        hosts = self.options.host_count
        sizes = list(self.shapes.batch_sizes)
        if any(size % hosts for size in sizes):
            raise UsageError(
                f"The batch sizes {sizes} are global, and host_count={hosts} does not divide them all. "
                f"Fit buckets with batch_multiple={hosts}, or choose such sizes."
            )
        cuts = self.shapes.packed or self.shapes.cuts
        if cuts and self.schema.length_field is None:
            raise UsageError(
                "Packing and cutting need a variable-length field, and all of this dataset's are of fixed size. "
                "Pass a batch size as batching."
            )
        cropped = [field for field in self.read if field.crop and self.is_aligned(field)]
        if cuts and cropped:
            raise UsageError(
                f"{cropped[0].name} leaves {cropped[0].crop:,} positions uncovered at each end of its record, so "
                'it cannot be packed or cut. Use Buckets with too_long="error" or "drop", or leave it out of fields.'
            )
        if cuts and self.limit % self.alignment:
            raise UsageError(
                f"A length of {self.limit} would cut through bins of {self.alignment} positions. "
                f"Use a multiple of {self.alignment}."
            )

    def check_labels_are_cut(self) -> None:
        """For readers that have long records. A transcript, say, does not belong to a window of its signal."""
        whole = [field.name for field in self.independent if field.name in self.options.labels]
        if self.shapes.cuts and whole:
            raise UsageError(
                f"too_long={self.shapes.too_long!r} cuts {self.schema.length_field}, and the label {whole[0]} has a "
                "length of its own, so it would stay whole beside a part of its record. Allow a greater length, pass "
                f'too_long="drop", or if the two are aligned, convert it with follows={self.schema.length_field}.'
            )

    @cached_property
    def independent(self) -> list[Field]:
        """The padded fields that have lengths of their own."""
        return [f for f in self.read if f.variable and f.kind != "text" and not self.is_aligned(f)]

    @cached_property
    def lengths(self) -> list[int]:
        """The padded length of each bucket."""
        return list(self.shapes.lengths)

    @cached_property
    def rows(self) -> list[int]:
        """The rows of one host's batch, for each bucket."""
        return [rows // self.options.host_count for rows in self.shapes.batch_sizes]

    @cached_property
    def limit(self) -> int:
        """The longest record that is not cut."""
        return self.shapes.limit

    @cached_property
    def alignment(self) -> int:
        """Cuts and packed records start at multiples of this, so that binned fields stay aligned."""
        return math.lcm(*(f.bin for f in self.schema if self.is_aligned(f)))

    @property
    def has_offsets(self) -> bool:
        """Whether batches say where in its record each row starts."""
        return self.shapes.too_long in ("crop", "split")

    @cached_property
    def widths(self) -> dict[str, list[int]]:
        """Each variable-length field's padded length, for each bucket."""
        widths = dict(self.independent_widths)
        for aligned in filter(self.is_aligned, self.read):
            widths[aligned.name] = _bins_beside(aligned, np.array(self.lengths))
        return widths

    def width_varies(self, field: Field) -> bool:
        return len(set(self.widths[field.name])) > 1

    def arrays(self, bucket: int) -> dict[str, ArraySpec]:
        """The keys of one host's batch, before transforms."""
        per_row = (self.rows[bucket],)
        per_record = per_row if self.slots is None else (*per_row, self.slots)
        arrays = {}
        for read in self.read:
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
        if self.has_dataset_id:
            arrays["dataset_id"] = ArraySpec(per_record, "int32")
        if self.has_repeats:
            arrays[REPEAT_KEY] = ArraySpec(per_record, "int32")
        return arrays


def _widths_of(padded: Field, spec: BatchSpec, records: RecordSet, pieces: Pieces) -> list[int]:
    """An independent field is padded to the longest value that each bucket can hold."""
    lengths = pieces.by_piece(records.lengths_of(padded.follows or padded.name))
    buckets = spec.shapes.bucket_of(pieces.lengths)
    longest = np.array([lengths[buckets == bucket].max(initial=1) for bucket in range(len(spec.rows))])
    if spec.shapes.top_up:
        longest = np.maximum.accumulate(longest)
    multiple = _WIDTH_MULTIPLE if isinstance(spec.options.batching, Buckets | Packing) else 1
    return _bins_beside(padded, round_up(longest.astype(np.int64), multiple))


def _covered(follower: Field, lengths: np.ndarray) -> np.ndarray:
    """How many positions a field covers of leaders of these lengths."""
    return np.maximum(lengths - 2 * follower.crop, 0)


def _bins_beside(follower: Field, lengths: np.ndarray) -> list[int]:
    """The padded length of a field, for each padded length of its leader. No array is left without width."""
    bins = round_up(_covered(follower, lengths), follower.bin) // follower.bin
    return list(np.maximum(bins, 1).tolist())


def check_losses(pieces: Pieces, quotas: Quotas, shapes: Shapes) -> None:
    """Refuses to leave out what was not asked to be, and counts what was."""
    loss = pieces.describe_loss()
    if loss and shapes.asked_limit:
        raise UsageError(
            f"{pieces.long_records:,} records are longer than the last bucket, {shapes.limit:,}, and would be cut "
            f"there. Buckets.fit was given max_length={shapes.asked_limit}, but it adds no bucket beyond the lengths "
            "that it sees. Fit on the lengths of these records too."
        )
    if quotas.starved_rows:
        raise UsageError(
            f"With drop_remainder=True, {quotas.starved_rows:,} records would never come: their buckets do not fill "
            "one batch. Keep the remainder, or use smaller batches or fewer shapes."
        )
    if loss:
        warn(loss)
    if quotas.uneven_rows > _NOTABLE_LOSS * len(pieces):
        warn(
            f"With drop_remainder=True, each epoch leaves out {quotas.uneven_rows:,} rows besides each bucket's "
            "last, partial batch. Each host streams its own stretch of the shards, and a bucket ends with the "
            "stretch that has least of it. Keep the remainder, or use load."
        )
