"""The mean, spread and range of a field, for each channel and without padding."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from datapipe._core.moments import Sums, joined, real_values
from datapipe._core.ragged import Ragged
from datapipe.dataset.frames import Values
from datapipe.dataset.record_set import RecordSet
from datapipe.errors import UsageError
from datapipe.format.schema import Field, Schema


def values_and_mask(
    field: Field, schema: Schema, fetched: Mapping[str, Values]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Some records' values of a field, end to end, and which of them are not padding; None if all are real."""
    column = fetched[field.name].to_column(field)
    values = column.values if isinstance(column, Ragged) else column
    true_sizes = schema.sizes_of(field)
    if true_sizes is None:
        return values, None
    sizes_by_record = np.asarray(fetched[true_sizes.name].to_column(true_sizes))
    return values, real_values(values.shape, sizes_by_record.repeat(fetched[field.name].lengths, axis=0))


@dataclass(frozen=True)
class Statistics:
    """What `records.statistics` gives. Each value is `[channels]`, or one number if the field has no channels.

    Attributes:
        mean: float64, of the finite values. Like the next three, it is NaN for a channel that has none.
        std: their standard deviation, as NumPy's `std` gives it.
        min: the smallest of them.
        max: the largest of them.
        non_finite: int64, how many values are NaN or infinite.

    Example:
        statistics = datapipe.open_records("jets").statistics("particles")
        print(statistics.mean, statistics.std, statistics.non_finite.sum())
    """

    mean: np.ndarray
    std: np.ndarray
    min: np.ndarray
    max: np.ndarray
    non_finite: np.ndarray


def side_by_side(found: Sequence[Statistics]) -> Statistics:
    """Of fields that are joined along their channels."""
    return found[0] if len(found) == 1 else Statistics(*map(np.concatenate, zip(*map(astuple, found))))


def statistics_of(records: RecordSet, name: str, axis: int = -1) -> Statistics:
    """Each record counts once, whatever its weight."""
    records.check_field(name)
    field = records.schema[name]
    if field.kind == "text" or np.dtype(field.dtype).kind == "c":
        raise UsageError(
            f"{name} is {field.describe()}, and statistics need real numbers. Work on the values that "
            f'records.column("{name}") gives.'
        )
    axis = field.channel_axis(axis)
    channel_shapes = sorted({part.schema[name].unit_shape[axis:][:1] for part in records.used_parts})
    if len(channel_shapes) > 1:
        raise UsageError(
            f"{name} has {channel_shapes[0][0]} channels in one part and {channel_shapes[1][0]} in another. "
            "Take the statistics of each part by itself."
        )
    sums, known = Sums(channel_shapes[0]), []
    for part, _, ids in records.by_part():
        stored = part.schema[name]
        sizes = part.schema.sizes_of(stored)
        of_part, ids = part.known_moments(ids, name, axis)
        known += of_part
        for _, found in part.scan([name] if sizes is None else [name, sizes.name], ids):
            values, real = values_and_mask(stored, part.schema, found)
            sums.add(np.moveaxis(values, axis, -1), None if real is None else np.moveaxis(real, axis, -1))
    return as_statistics(joined(np.stack([*known, sums.moments()])).reshape(channel_shapes[0]))


def as_statistics(moments: np.ndarray) -> Statistics:
    def of_finite(values: np.ndarray) -> np.ndarray:
        return np.where(moments["count"] > 0, values, np.nan)[()]

    return Statistics(
        mean=of_finite(moments["mean"]),
        std=of_finite(np.sqrt(moments["squares"] / np.maximum(moments["count"], 1))),
        min=of_finite(moments["min"]),
        max=of_finite(moments["max"]),
        non_finite=moments["non_finite"].copy()[()],
    )
