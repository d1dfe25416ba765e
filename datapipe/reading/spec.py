"""The keys, shapes and dtypes of a batch, on which all readers agree."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from datapipe._core.checks import check_int
from datapipe.batching import Buckets, Packing
from datapipe.dataset.records import Records
from datapipe.errors import UsageError
from datapipe.format.schema import Field, Schema
from datapipe.planning.long_records import Pieces, round_up
from datapipe.planning.plan import shapes_of

Batching = Buckets | Packing | int
Transforms = Sequence[Callable[..., Any]]

_WIDTH_MULTIPLE = 8


@dataclass(frozen=True)
class ReadOptions:
    """The keywords that all readers take; see `datapipe.load`."""

    batching: Batching
    fields: Sequence[str] | None = None
    label: str | None = None
    transforms: Transforms = ()
    shuffle: bool = True
    shuffle_window: int | None = None
    seed: int = 0
    epochs: int | None = 1
    start_step: int = 0
    drop_remainder: bool = False
    host_index: int = 0
    host_count: int = 1

    @classmethod
    def of(cls, arguments: dict[str, Any]) -> "ReadOptions":
        """From the `locals()` of a reader, which spells its keywords out for its users' sake."""
        return cls(**{name: arguments[name] for name in cls.__dataclass_fields__})

    def __post_init__(self) -> None:
        if not isinstance(self.batching, Buckets | Packing):
            check_int("batching, unless it is Buckets or Packing,", self.batching)
        for name, minimum in (("seed", 0), ("start_step", 0), ("host_index", 0), ("host_count", 1)):
            object.__setattr__(self, name, check_int(name, getattr(self, name), minimum))
        for name in ("epochs", "shuffle_window"):
            if getattr(self, name) is not None:
                check_int(f"{name}, unless it is None,", getattr(self, name))
        if self.host_index >= self.host_count:
            raise UsageError(f"host_index={self.host_index} must be below host_count={self.host_count}.")
        if not isinstance(self.label, str | None):
            raise UsageError(
                f"label names one field, not {self.label!r}. For several, map over the batches' dicts."
            )
        transforms = (
            self.transforms if isinstance(self.transforms, Sequence) else filter(None, [self.transforms])
        )
        object.__setattr__(self, "transforms", tuple(transforms))

    def steps(self, per_epoch: int) -> range | None:
        """None if there is no end."""
        if self.epochs is None:
            return None
        if self.start_step > self.epochs * per_epoch:
            raise UsageError(
                f"start_step={self.start_step} lies beyond the {self.epochs * per_epoch:,} steps of "
                f"epochs={self.epochs}, which count from step 0. Raise epochs, or pass epochs=None."
            )
        return range(self.start_step, self.epochs * per_epoch)


class ArraySpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: str  # NumPy's name, or "string"

    @property
    def nbytes(self) -> int:
        """Of strings, only their number."""
        return math.prod(self.shape) * (1 if self.dtype == "string" else np.dtype(self.dtype).itemsize)


@dataclass
class BatchSpec:
    """
    Attributes:
        rows: of one host's batch, for each bucket.
        alignment: cuts and packed records start at multiples of this, so that binned fields stay aligned.
        slots: the most records in a packed row, or None if nothing is packed.
        widths: each variable-length field's static length in each bucket.
        partial_bins: the binned fields whose last bin is not always whole.
    """

    schema: Schema
    options: ReadOptions
    batching: Buckets | Packing
    slots: int | None = None
    partial_bins: set[str] = field(default_factory=set)

    @classmethod
    def of(cls, records: Records, options: ReadOptions) -> "BatchSpec":
        batching = options.batching
        if not isinstance(batching, Buckets | Packing):
            batching = Buckets([max(int(records.lengths.max()), 1)], [batching])
        form = cls(records.schema, options, batching)
        binned = [f for f in form.fields if f.follows and f.variable and f.bin > 1]
        form.partial_bins = {f.name for f in binned if (records.lengths_of(f.follows or "") % f.bin).any()}
        return form

    def __post_init__(self) -> None:
        schema, options, batching = self.schema, self.options, self.batching
        names = [options.fields] if isinstance(options.fields, str) else options.fields
        names = [*(schema.names if names is None else names), *filter(None, [options.label])]
        self.fields = [schema[name] for name in dict.fromkeys(names) if name not in ("record_id", "row_mask")]
        self.lengths = [length for _, length in shapes_of(batching)]
        sizes = [rows for rows, _ in shapes_of(batching)]
        if any(size % options.host_count for size in sizes):
            raise UsageError(
                f"The batch sizes {sizes} are global, and host_count={options.host_count} does not divide them "
                f"all. Fit buckets with batch_multiple={options.host_count}, or choose such sizes."
            )
        self.rows = [size // options.host_count for size in sizes]
        self.limit = batching.length if isinstance(batching, Packing) else batching.max_length or 0
        self.has_offsets = batching.too_long in ("crop", "split")
        self.alignment = math.lcm(*(f.bin for f in schema if self.is_aligned(f)))
        cuts = isinstance(batching, Packing) or batching.too_long in ("truncate", "crop", "split")
        if cuts and schema.length_field is None:
            raise UsageError(
                "Packing and cutting need a variable-length field, and all of this dataset's are of fixed size. "
                "Pass a batch size as batching."
            )
        if cuts and self.limit % self.alignment:
            raise UsageError(
                f"A length of {self.limit} would cut through bins of {self.alignment} positions. "
                f"Use a multiple of {self.alignment}."
            )
        self.widths = {
            f.name: [-(-n // f.bin) for n in self.lengths] for f in self.fields if self.is_aligned(f)
        }

    def is_aligned(self, field: Field) -> bool:
        """Whether a field runs along the length by which batches are planned."""
        return field.variable and (field.follows or field.name) == self.schema.length_field

    @property
    def independent(self) -> list[Field]:
        """The padded fields that have lengths of their own."""
        return [f for f in self.fields if f.variable and f.kind != "text" and not self.is_aligned(f)]

    def measure(self, records: Records, pieces: Pieces, members: Sequence[np.ndarray]) -> None:
        """Gives each independent field the longest length that it has in each bucket, and reports any loss."""
        multiple = _WIDTH_MULTIPLE if isinstance(self.options.batching, Buckets | Packing) else 1
        for own in self.independent:
            lengths = pieces.by_piece(records.lengths_of(own.follows or own.name))
            longest = [round_up(int(lengths[bucket].max(initial=1)), multiple) for bucket in members]
            self.widths[own.name] = [-(-length // own.bin) for length in longest]
        if loss := pieces.describe_loss():
            warnings.warn(loss, stacklevel=5)

    def report_starved(self, items: np.ndarray, batches: np.ndarray) -> None:
        """A remainder is other records in each epoch, unless it is all that a bucket has."""
        if starved := int(items[batches == 0].sum()):
            warnings.warn(
                f"With drop_remainder=True, {starved:,} records never come: their buckets do not fill one batch. "
                "Use smaller batches or fewer shapes.",
                stacklevel=5,
            )

    def arrays(self, bucket: int) -> dict[str, ArraySpec]:
        rows = (self.rows[bucket],)
        per_record = rows if self.slots is None else (*rows, self.slots)
        specs = {}
        for own in self.fields:
            if own.kind == "text":
                specs[own.name] = ArraySpec(per_record, "string")
            elif own.variable:
                outer = rows if self.is_aligned(own) else per_record
                specs[own.name] = ArraySpec(
                    (*outer, self.widths[own.name][bucket], *own.unit_shape), own.dtype
                )
            else:
                specs[own.name] = ArraySpec((*per_record, *own.unit_shape), own.dtype)
            if own.variable:
                specs[f"{own.name}_length"] = ArraySpec(per_record, "int32")
        specs |= {"record_id": ArraySpec(per_record, "int64"), "row_mask": ArraySpec(rows, "bool")}
        if self.has_offsets:
            specs["record_offset"] = ArraySpec(per_record, "int32")
        if self.slots is not None:
            specs |= dict.fromkeys(("segment_ids", "positions"), ArraySpec((*rows, self.lengths[0]), "int32"))
        return specs
