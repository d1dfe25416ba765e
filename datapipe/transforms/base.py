"""What the built-in transforms have in common: what they know of a batch, and where its positions lie."""

import dataclasses
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Protocol, TypeAlias

import numpy as np

from datapipe._core.arrays import Array, numpy_dtype
from datapipe._core.checks import did_you_mean
from datapipe._core.hashing import derive, draw
from datapipe.errors import UsageError
from datapipe.format.schema import BATCH_KEYS, DTYPES, Field, Schema

Batch: TypeAlias = dict[str, Array]
# The keys that `MaskTokens` and `NextToken` add.
LABELS = "labels"
LABEL_MASK = "label_mask"
# The key that `ReverseComplement` adds.
FLIPPED = "record_flipped"
Transform: TypeAlias = Callable[[Batch], Batch]
"""A function from a batch's dict to a dict. The built-in transforms are such functions too."""
Draw: TypeAlias = Callable[[], Array]
"""Gives a number below 2**32 for each record of the batch, as int64."""


def is_real_key(name: str) -> str:
    """The key that `Shift` adds for a field. It is false on what was filled in, and on padding."""
    return f"{name}_is_real"


@dataclass(frozen=True)
class BatchFields:
    """The stored fields in some batches. A reader gives its `BatchSpec`, which also knows their shapes.

    Attributes:
        read: the fields of `schema` that batches hold.
        packed: whether a row holds several records.
        planned: the fields whose lengths the batching fixes. When packing, they and their followers share rows.
        indexed: the packed fields that another field in the batch holds positions in.
        partial_bins: the binned fields whose last bin is not always whole.
        unlike_lengths: the pairs of variable-length fields whose lengths are known to differ in some record.
        made_by_position: for each array that a transform has made, whether it was as wide as a padded field.
    """

    schema: Schema
    read: tuple[Field, ...]
    packed: bool = False
    planned: tuple[str, ...] = ()
    indexed: frozenset[str] = frozenset()
    partial_bins: frozenset[str] = frozenset()
    unlike_lengths: frozenset[tuple[str, str]] = frozenset()
    made_by_position: dict[str, bool] = dataclasses.field(default_factory=dict, compare=False)

    @cached_property
    def by_name(self) -> dict[str, Field]:
        return {field.name: field for field in self.read}

    @property
    def record_axes(self) -> int:
        """How many leading axes count records: rows, or rows and slots."""
        return 2 if self.packed else 1

    def is_aligned(self, field: Field) -> bool:
        """Whether a field runs along a length by which batches are planned."""
        return field.variable and (field.follows or field.name) in self.planned

    def planned_place(self, field: Field) -> int:
        """Which of `planned` an aligned field runs along."""
        return self.planned.index(field.follows or field.name)

    def segment_keys(self, name: str) -> tuple[str, str]:
        """The keys of the segment ids and of the positions of a packed field."""
        prefix = "" if name == self.planned[0] else f"{name}_"
        return f"{prefix}segment_ids", f"{prefix}positions"

    def width_varies(self, field: Field) -> bool:
        """Whether buckets are known to pad a variable-length field to different lengths."""
        return False

    def widths_meet(self, one: Field, other: Field) -> bool:
        """Whether some batch is known to pad two variable-length fields to the same length."""
        return False

    def differ_in_length(self, one: Field, other: Field) -> bool:
        """Whether two variable-length fields run along lengths that are known to differ in some record."""
        return (one.follows or one.name, other.follows or other.name) in self.unlike_lengths

    def check_not_indexed(self, user: object, moved: Sequence[Field]) -> None:
        """Refuses to move positions from under the indexes that point at them."""
        for field in moved:
            if field.name in self.indexed:
                raise UsageError(
                    f"{type(user).__name__} would move the positions of {field.name}, and the indexes that point at "
                    "them would stay. Leave those out of fields, or move both in a transform of your own."
                )

    def followers(self, leader: Field) -> list[Field]:
        return [field for field in self.read if field.follows == leader.name]

    def array(self, name: str, batch: Batch | None = None) -> Field:
        """A field that is read and is not text. With `batch`, no earlier transform may have removed it."""
        field = self.schema[name]
        if name not in (self.by_name if batch is None else batch) or field.kind == "text":
            raise UsageError(f"{name} is not among the batch's arrays. List it in fields.")
        return field

    def check_free(self, user: object, *keys: str) -> None:
        """Refuses to let a transform put these keys in the place of fields."""
        for key in keys:
            if key in self.by_name:
                raise UsageError(
                    f"{type(user).__name__} adds {key}, and a field has that name. Leave it out of fields."
                )

    def dna(self, user: object, name: str | None) -> Field:
        """The DNA field of that name. Without one: the length field if it is DNA, or else the first that is."""
        candidates = [field for field in self.read if field.kind == "dna" and name in (None, field.name)]
        if not candidates:
            named = f" named {name}" if name else ""
            raise UsageError(
                f"{type(user).__name__} needs a DNA field{named}, and the batch has none. "
                'Convert with ",dna", and list the field in fields.'
            )
        along = [f for f in candidates if (f.follows or f.name) == self.schema.length_field and f.variable]
        return (along or candidates)[0]

    def base_ids(self, user: object, name: str | None, batch: Batch) -> Field:
        """Like `dna`, for a field that must still be rows of base ids in this batch."""
        field = self.dna(user, name)
        ids = entry(batch, field.name, type(user).__name__)
        is_by_slot = self.packed and not self.is_aligned(field)
        if is_by_slot or len(ids.shape) != 2 or numpy_dtype(ids.dtype) != np.uint8:
            raise UsageError(
                f"{type(user).__name__} needs {field.name} as rows of base ids. Put it before OneHot and Kmers; "
                "in packed batches, use it on a packed field."
            )
        return field


def entry(batch: Batch, key: str, user: str) -> Array:
    """`batch[key]`, or an error that says who needs it."""
    if key not in batch:
        raise UsageError(
            f"{user} needs {key!r}, and the batch has only {', '.join(batch)}.{did_you_mean(key, batch)} "
            "A field must be listed in fields, and each transform must return the keys that later ones use."
        )
    return batch[key]


def guess_fields(batch: Batch) -> BatchFields:
    """For a batch that comes without its schema. Rows of uint8 count as DNA, and no field follows another."""
    packed = "segment_ids" in batch
    record_axes = 2 if packed else 1
    further = _further_packed(batch)
    fields = []
    for name, values in batch.items():
        dtype = numpy_dtype(values.dtype).name
        is_length = name.endswith("_length") and name.removesuffix("_length") in batch
        is_added = name == FLIPPED or name in map(is_real_key, batch)
        is_added |= any(name in (f"{other}_segment_ids", f"{other}_positions") for other in further)
        if name in BATCH_KEYS or is_added or is_length or dtype not in DTYPES:
            continue
        if f"{name}_length" in batch:
            is_aligned = not packed or name in further or values.shape[1] == batch["segment_ids"].shape[1]
            shape = (None, *values.shape[2 if is_aligned else 3 :])
        else:
            shape = tuple(values.shape[record_axes:])
        if None not in shape[1:]:
            kind = "dna" if dtype == "uint8" and len(shape) == 1 else "array"
            fields.append(Field(name, kind, dtype, shape))
    return fields_in(batch, Schema.of(fields))


def fields_in(batch: Batch, schema: Schema) -> BatchFields:
    """For a batch that comes without its reader. Its keys and shapes tell which fields are packed."""
    read = tuple(field for field in schema if field.name in batch)
    if "segment_ids" not in batch:
        return BatchFields(schema, read, planned=(schema.length_field,) if schema.length_field else ())
    further = _further_packed(batch)
    others = [f for f in read if f.variable and f.kind != "text" and (f.follows or f.name) not in further]
    # A field that is not packed has an axis of slots more than it is stored with.
    first = [f.follows or f.name for f in others if len(batch[f.name].shape) == len(f.shape) + 1]
    planned = (first[0] if first else schema.length_field or "", *further)
    return BatchFields(schema, read, packed=True, planned=planned)


def _further_packed(batch: Batch) -> list[str]:
    if "segment_ids" not in batch:
        return []
    names = [key.removesuffix("_segment_ids") for key in batch if key.endswith("_segment_ids")]
    return [name for name in names if f"{name}_positions" in batch]


class ChannelStatistics(Protocol):
    @property
    def mean(self) -> np.ndarray: ...

    @property
    def std(self) -> np.ndarray: ...

    @property
    def max(self) -> np.ndarray: ...


TrainingStatistics: TypeAlias = Callable[[str, int, str], Sequence[Sequence[ChannelStatistics]]]
"""Gives a field's statistics in the training split of each dataset that is read, by `dataset_id`. In a mixture of
mixtures an id has several. It takes the name, the channels' axis, and the remedy to name if there is no such split."""


def no_statistics(name: str, axis: int, remedy: str) -> Sequence[Sequence[ChannelStatistics]]:
    raise UsageError(f"There is no stored training split to take the statistics of {name} from. {remedy}")


@dataclass(frozen=True)
class Setting:
    """Where a transform will run: on which fields, and after which other transforms.

    Attributes:
        folds: gives the datasets whose training split may hold records that are held out from those being read.
        windowed: the fields that are cut from series, whose first axis therefore counts steps.
    """

    fields: BatchFields
    earlier: tuple[Transform, ...] = ()
    statistics: TrainingStatistics = no_statistics
    folds: Callable[[], list[str]] = list
    windowed: frozenset[str] = frozenset()


class BuiltIn:
    """A transform that is written for both NumPy and TensorFlow, and is told the fields and the draws."""

    # It calls no code of the user's and treats each row by itself, so it may run on several batches at once.
    _rowwise: ClassVar[bool] = True
    # It moves positions, in all the fields that the schema says belong together.
    _moves: ClassVar[bool] = False
    # It also takes records that are not padded yet, whose fields are `Runs`.
    _takes_runs: ClassVar[bool] = False
    # The keys that it adds, which can serve as labels.
    _adds: ClassVar[tuple[str, ...]] = ()
    # The field whose stored values it has taken statistics of.
    _measured: str | None = None

    def __call__(
        self, batch: Batch, schema: Schema | None = None, *, epoch: int | None = None, seed: int = 0
    ) -> Batch:
        """Transforms one batch outside a reader, as if this were the reader's first transform.

        Args:
            batch: from any reader, as arrays or tensors. It is not changed.
            schema: `records.schema`. Transforms that move positions need it when several fields have any.
            epoch: for random transforms, which draw differently in each.
            seed: for random transforms.
        """
        record_ids = entry(batch, "record_id", type(self).__name__)
        fields = self._fields_of(batch, schema)

        def draw_records() -> Array:
            if epoch is None:
                raise UsageError(
                    f"{type(self).__name__} draws anew in every epoch. List it in a reader's transforms, or "
                    "call it with epoch=."
                )
            return draw(record_ids, epoch, derive(seed, "transform", 0))

        return self._prepare(Setting(fields))._apply(batch, fields, draw_records)

    def _fields_of(self, batch: Batch, schema: Schema | None) -> BatchFields:
        if schema is not None:
            return fields_in(batch, schema)
        fields = guess_fields(batch)
        with_axes = [field.name for field in fields.read if field.shape]
        if self._moves and len(with_axes) > 1:
            raise UsageError(
                f"{type(self).__name__} cannot tell which of {', '.join(with_axes)} move together. List it in a "
                "reader's transforms, or call it with the records' schema."
            )
        return fields

    def _prepare(self, setting: Setting) -> "BuiltIn":
        """Called once, when the reader is made. Refuses what cannot work, and gives the transform to run."""
        return self

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        """The new batch. It leaves the old one and its arrays as they are."""
        raise NotImplementedError


def check_probability(probability: float) -> None:
    if not isinstance(probability, numbers.Real) or not 0 <= probability <= 1:
        raise UsageError(f"probability must be from 0 to 1, not {probability!r}.")


def is_below(draws: Array, probability: float) -> Array:
    """True for that share of the draws."""
    return draws < int(probability * 2**32)
