"""What the built-in transforms have in common."""

import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Protocol, TypeAlias

import numpy as np

from datapipe._core.arrays import Array
from datapipe._core.hashing import derive, draw
from datapipe.errors import UsageError
from datapipe.format.schema import Schema
from datapipe.transforms.batch_fields import Batch, BatchFields, entry, guess_fields

Transform: TypeAlias = Callable[[Batch], Batch]
"""A function from a batch's dict to a dict. The built-in transforms are such functions too."""

Draw: TypeAlias = Callable[[], Array]
"""Gives a number below 2**32 for each record of the batch, as int64."""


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
    """

    fields: BatchFields
    earlier: tuple[Transform, ...] = ()
    statistics: TrainingStatistics = no_statistics
    folds: Callable[[], list[str]] = list


class BuiltIn:
    """A transform that is written for both NumPy and TensorFlow, and is told the fields and the draws."""

    # It calls no code of the user's and treats each row by itself, so it may run on several batches at once.
    _rowwise: ClassVar[bool] = True
    # Its result is many times the size of its input.
    _expands: ClassVar[bool] = False
    # It moves positions, in all the fields that the schema says belong together.
    _moves: ClassVar[bool] = False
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
            read = tuple(field for field in schema if field.name in batch)
            return BatchFields(schema, read, packed="segment_ids" in batch)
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
        """The new batch. It leaves the old one as it is, and its arrays too unless `fields.in_place`."""
        raise NotImplementedError


def check_probability(probability: float) -> None:
    if not isinstance(probability, numbers.Real) or not 0 <= probability <= 1:
        raise UsageError(f"probability must be from 0 to 1, not {probability!r}.")


def is_below(draws: Array, probability: float) -> Array:
    """True for that share of the draws."""
    return draws < int(probability * 2**32)
