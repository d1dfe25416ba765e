"""The mean, spread and range of a field, for each channel and without padding, in one pass over the records."""

from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass

import numpy as np

from datapipe._core.ragged import Ragged
from datapipe.dataset.frames import Values
from datapipe.dataset.record_set import RecordSet
from datapipe.errors import UsageError
from datapipe.format.schema import Field, Schema

_CHUNK_VALUES = 1 << 18  # as float64, they stay in the processor's cache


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
    sizes = np.repeat(sizes_by_record, fetched[field.name].lengths, axis=0)
    real = np.ones(values.shape, bool)
    grids: tuple[np.ndarray, ...] = np.indices(values.shape[-sizes.shape[1] :], sparse=True)
    for axis, places in enumerate(grids):
        real &= places < sizes[:, axis].reshape(-1, *[1] * (values.ndim - 1))
    return values, real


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
    moments = Moments(channel_shapes[0])
    for part, _, ids in records.by_part():
        stored = part.schema[name]
        sizes = part.schema.sizes_of(stored)
        for _, found in part.scan([name] if sizes is None else [name, sizes.name], ids):
            values, real = values_and_mask(stored, part.schema, found)
            moments.add(np.moveaxis(values, axis, -1), None if real is None else np.moveaxis(real, axis, -1))
    return moments.result()


class Moments:
    """Chunks are joined by their own means and squared deviations, which stays exact far from zero."""

    def __init__(self, channel_shape: tuple[int, ...]) -> None:
        self._shape = channel_shape
        self._channels = channel_shape[0] if channel_shape else 1
        self._count = np.zeros(self._channels, np.int64)
        self._non_finite = np.zeros(self._channels, np.int64)
        self._mean = np.zeros(self._channels)
        self._squares = np.zeros(self._channels)
        self._min = np.full(self._channels, np.inf)
        self._max = np.full(self._channels, -np.inf)

    def add(self, values: np.ndarray, real: np.ndarray | None) -> None:
        values = values.reshape(-1, self._channels)
        real = None if real is None else real.reshape(values.shape)
        step = max(_CHUNK_VALUES // self._channels, 1)
        for start in range(0, len(values), step):
            # With channels first, NumPy reduces along contiguous rows, which is many times faster.
            chunk = values[start : start + step].T.astype(np.float64, order="C")
            counted = np.isfinite(chunk)
            self._non_finite += chunk.shape[1] - counted.sum(axis=1)
            if real is not None:
                counted &= real[start : start + step].T
            self._add_chunk(chunk, counted)

    def _add_chunk(self, chunk: np.ndarray, counted: np.ndarray) -> None:
        count = counted.sum(axis=1)
        where = True if counted.all() else counted
        self._min = np.minimum(self._min, chunk.min(axis=1, where=where, initial=np.inf))
        self._max = np.maximum(self._max, chunk.max(axis=1, where=where, initial=-np.inf))
        mean = chunk.sum(axis=1, where=where) / np.maximum(count, 1)
        chunk -= mean[:, None]
        squares = np.square(chunk, out=chunk).sum(axis=1, where=where)
        share = count / np.maximum(self._count + count, 1)
        shift = mean - self._mean
        self._squares += squares + shift * shift * self._count * share
        self._mean += shift * share
        self._count += count

    def result(self) -> Statistics:
        def shaped(values: np.ndarray) -> np.ndarray:
            return np.where(self._count > 0, values, np.nan).reshape(self._shape)[()]

        return Statistics(
            mean=shaped(self._mean),
            std=shaped(np.sqrt(self._squares / np.maximum(self._count, 1))),
            min=shaped(self._min),
            max=shaped(self._max),
            non_finite=self._non_finite.reshape(self._shape)[()],
        )
