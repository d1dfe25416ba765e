"""The keys, shapes and dtypes of a batch, on which all readers agree."""

import contextlib
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from datapipe._core.hashing import REPEAT_KEY, digest
from datapipe._core.notices import warn
from datapipe._core.ragged import round_up
from datapipe.batching import Buckets, Packing, planned_lengths, shapes_for
from datapipe.dataset.record_set import RecordSet
from datapipe.dataset.split import StoredSplit
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import Field, Schema
from datapipe.planning.pieces import Pieces
from datapipe.planning.shapes import Quotas, Shapes, exceeds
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
        shapes, read = shapes_for(schema, options.batching, longest), tuple(fields_to_read(schema, options))
        indexed = frozenset(target for name, target in shapes.indexes if schema[name] in read)
        spec = BatchSpec(schema, read, shapes.packed, shapes.fields, indexed, options=options, shapes=shapes)
        spec._check()
        return spec

    def pieces_of(self, records: RecordSet) -> Pieces:
        return Pieces(planned_lengths(records, self.planned), self.shapes, records.name_of)

    def measured(self, records: RecordSet, pieces: Pieces, slots: int | None) -> "BatchSpec":
        """The spec of batches that hold these pieces of these records."""
        if pieces.long_records:
            longest = zip(self.planned, pieces.record_lengths.max(axis=1), self.shapes.limits)
            self.check_labels_are_cut([name for name, length, limit in longest if length > limit])
        has_dataset_id = records.dataset_ids is not None
        if has_dataset_id and "dataset_id" in self.by_name:
            raise UsageError(
                "The records have a field dataset_id, and batches of a mixture or of several splits have such a "
                "key of their own. Leave the field out with fields=[...], or convert it under another name."
            )
        binned = [f for f in self.read if f.follows and f.variable and f.bin > 1]
        partial = [f.name for f in binned if (_covered(f, records.lengths_of(f.follows or "")) % f.bin).any()]
        return replace(
            self,
            independent_widths=_independent_widths(self, records, pieces),
            slots=slots,
            partial_bins=frozenset(partial),
            unlike_lengths=self._unlike_lengths(records),
            has_dataset_id=has_dataset_id,
            has_repeats=records.has_repeats,
        )

    def _unlike_lengths(self, records: RecordSet) -> frozenset[tuple[str, str]]:
        """Only transforms and weights ask."""
        arrays = [f for f in self.read if f.variable and f.kind != "text"]
        names = {name for f in arrays for name in (f.name, f.follows or f.name)}
        if len(names) < 2 or not (self.options.transforms or self.options.weight):
            return frozenset()
        digests = {name: digest(records.lengths_of(name).tobytes()) for name in names}
        return frozenset((a, b) for a, b in itertools.permutations(names, 2) if digests[a] != digests[b])

    def _check(self) -> None:
        hosts = self.options.host_count
        sizes = list(self.shapes.batch_sizes)
        if any(size % hosts for size in sizes):
            raise UsageError(
                f"The batch sizes {sizes} are global, and host_count={hosts} does not divide them all. "
                f"Fit buckets with batch_multiple={hosts}, or choose such sizes."
            )
        cuts = self.shapes.packed or self.shapes.cuts
        if cuts and not self.planned:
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
        for name, limit, alignment in zip(self.planned, self.shapes.limits, self.shapes.alignments):
            if cuts and limit % alignment:
                raise UsageError(
                    f"For {name}, a length of {limit} would cut through bins of {alignment} positions. Use a "
                    f"multiple of {alignment}, also as the length_multiple of Buckets.fit."
                )
        for name in self.planned[1:] if self.packed else ():
            for key in self.segment_keys(name):
                if key in self.by_name:
                    raise UsageError(
                        f"Packing adds {key} for {name}, and a field has that name. Leave it out of fields, or name "
                        f"{name} first."
                    )

    def check_labels_are_cut(self, cut: Sequence[str]) -> None:
        """Given the fields that are too long in some record. A transcript does not go with a window of its signal."""
        labels = [f for f in self.read if f.name in self.options.labels and f.variable and f.kind != "text"]
        for label, name in itertools.product(labels, cut):
            if self.shapes.cuts and (label.follows or label.name) != name:
                raise UsageError(
                    f"too_long={self.shapes.too_long!r} cuts {name}, and the label {label.name} has a length of its "
                    "own, so it would not belong to what is left of its record. Allow a greater length, pass "
                    f'too_long="drop", or if the two are aligned, convert it with follows={name}.'
                )

    @cached_property
    def independent(self) -> list[Field]:
        """The padded fields whose lengths the batching does not fix."""
        return [f for f in self.read if f.variable and f.kind != "text" and not self.is_aligned(f)]

    @cached_property
    def lengths(self) -> list[int]:
        """The padded length of each bucket. Of several it is the greatest, which `tokens_per_batch` counts."""
        return [max(shape) for shape in zip(*self.shapes.lengths)]

    @cached_property
    def rows(self) -> list[int]:
        """The rows of one host's batch, for each bucket."""
        return [rows // self.options.host_count for rows in self.shapes.batch_sizes]

    def limit_of(self, field: Field) -> int:
        """The most positions of its leader that a row has of an aligned field."""
        return self.shapes.limits[self.planned_place(field)]

    @property
    def has_offsets(self) -> bool:
        """Whether batches say where in its record each row starts."""
        return self.shapes.too_long in ("crop", "split")

    @cached_property
    def widths(self) -> dict[str, list[int]]:
        """Each variable-length field's padded length, for each bucket."""
        widths = dict(self.independent_widths)
        for aligned in filter(self.is_aligned, self.read):
            lengths = self.shapes.lengths[self.planned_place(aligned)]
            widths[aligned.name] = _bins_beside(aligned, np.array(lengths))
        return widths

    def width_varies(self, field: Field) -> bool:
        return len(set(self.widths[field.name])) > 1

    def widths_meet(self, one: Field, other: Field) -> bool:
        return any(map(int.__eq__, self.widths[one.name], self.widths[other.name]))

    @cached_property
    def indexes(self) -> dict[str, int]:
        """For each field that is read and holds positions, the place in `planned` of the field that they are in."""
        return {name: self.planned.index(of) for name, of in self.shapes.indexes if name in self.by_name}

    def dtype_of(self, field: Field) -> str:
        """In a batch. Indexes count through a whole row."""
        if field.name not in self.indexes:
            return field.dtype
        (length,) = self.shapes.lengths[self.indexes[field.name]]
        return field.dtype if length - 1 <= np.iinfo(field.dtype).max else "int32"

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
                arrays[read.name] = ArraySpec((*outer, width, *read.unit_shape), self.dtype_of(read))
            else:
                arrays[read.name] = ArraySpec((*per_record, *read.unit_shape), self.dtype_of(read))
            if read.variable:
                arrays[f"{read.name}_length"] = ArraySpec(per_record, "int32")
        arrays["record_id"] = ArraySpec(per_record, "int64")
        arrays["row_mask"] = ArraySpec(per_row, "bool")
        if self.has_offsets:
            arrays["record_offset"] = ArraySpec(per_record, "int32")
        if self.slots is not None:
            for name, (length,) in zip(self.planned, self.shapes.lengths):
                arrays |= dict.fromkeys(self.segment_keys(name), ArraySpec((*per_row, length), "int32"))
        if self.has_dataset_id:
            arrays["dataset_id"] = ArraySpec(per_record, "int32")
        if self.has_repeats:
            arrays[REPEAT_KEY] = ArraySpec(per_record, "int32")
        return arrays


def _independent_widths(spec: BatchSpec, records: RecordSet, pieces: Pieces) -> dict[str, list[int]]:
    """Such a field is padded to the longest value that each bucket can get."""
    if not spec.independent:
        return {}
    shapes, is_shared = spec.shapes, isinstance(spec.options.batching, Buckets | Packing)
    longest = np.ones((len(spec.independent), len(spec.rows)), np.int64)
    for some, their_pieces in [(records, pieces), *(_other_splits(spec, records) if is_shared else ())]:
        lengths = [their_pieces.by_piece(some.lengths_of(f.follows or f.name)) for f in spec.independent]
        buckets = shapes.bucket_of(their_pieces.lengths)
        for bucket, shape in enumerate(zip(*shapes.lengths)):
            coming = ~exceeds(their_pieces.lengths, shape) if shapes.top_up else buckets == bucket
            found = [of_field[coming].max(initial=1) for of_field in lengths]
            longest[:, bucket] = np.maximum(longest[:, bucket], found)
    rounded = round_up(longest, _WIDTH_MULTIPLE if is_shared else 1)
    return {f.name: _bins_beside(f, widths) for f, widths in zip(spec.independent, rounded)}


def _other_splits(spec: BatchSpec, records: RecordSet) -> Iterator[tuple[RecordSet, Pieces]]:
    """Of whole splits, the others of their datasets. All get the same shapes, so that one compiled step serves them."""
    if records.rows is not None:
        return
    stored = [part for part in records.parts if isinstance(part, StoredSplit)]
    read = {(part.folder, part.name) for part in stored}
    for folder, manifest in {part.folder: part.manifest for part in stored}.items():
        for name in manifest.splits:
            # A split that was not copied along, or that these shapes cannot hold, has no batches to agree with.
            with contextlib.suppress(DataError, UsageError):
                if (folder, name) not in read:
                    split = RecordSet((StoredSplit(folder, name, manifest),))
                    yield split, spec.pieces_of(split)


def _covered(follower: Field, lengths: np.ndarray) -> np.ndarray:
    """How many positions a field covers of leaders of these lengths."""
    return np.maximum(lengths - 2 * follower.crop, 0)


def _bins_beside(follower: Field, lengths: np.ndarray) -> list[int]:
    """The padded length of a field, for each padded length of its leader. No array is left without width."""
    bins = round_up(_covered(follower, lengths), follower.bin) // follower.bin
    return list(np.maximum(bins, 1).tolist())


def check_losses(pieces: Pieces, quotas: Quotas) -> None:
    """Refuses to leave out what was not asked to be, and counts what was."""
    pieces.check_losses_were_asked()
    if quotas.starved_rows:
        raise UsageError(
            f"With drop_remainder=True, {quotas.starved_rows:,} records would never come: their buckets do not fill "
            "one batch. Keep the remainder, or use smaller batches or fewer shapes."
        )
    if loss := pieces.describe_loss():
        warn(loss)
    if quotas.uneven_rows > _NOTABLE_LOSS * len(pieces):
        warn(
            f"With drop_remainder=True, each epoch leaves out {quotas.uneven_rows:,} rows besides each bucket's "
            "last, partial batch. Each host streams its own stretch of the shards, and a bucket ends with the "
            "stretch that has least of it. Keep the remainder, or use load."
        )
