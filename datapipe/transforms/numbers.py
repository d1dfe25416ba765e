"""`Normalize` and `PadValues`: other values for a field, and for its padding."""

from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from datapipe._core.arrays import Array, backend_of, numpy_dtype
from datapipe.errors import UsageError
from datapipe.format.schema import Field
from datapipe.transforms.base import Batch, BatchFields, BuiltIn, Draw, Setting, entry
from datapipe.transforms.positions import Positions, fill_padding

_REMEDY = "Pass mean= and std= to Normalize; records.statistics(name) gives both for any records."


@dataclass(frozen=True, eq=False)
class Normalize(BuiltIn):
    """Replaces a field by `(values - mean) / std`, as float32. Padding and filler rows stay zero.

    By default `mean` and `std` are those of each channel in the split named train, whichever split or view is
    read, so that evaluation sees what training saw. In a mixture each dataset has its own. Converting has stored
    them, or else the field is read once when the reader is made. A constant channel is only centred. float64
    stays float64.

    A view of only a part of that split needs `mean` and `std`, since the rest may be a held-out fold.

    Args:
        field: the name of a field of numbers.
        mean: one number, or one for each channel. Give it with `std` for folds,
            and after a transform of your own has changed the field.
        std: likewise.
        axis: that of the channels, counted within one record: 0 for `[channels, height, width]`. By default the
            last. It is needed if the first fixed axis is the shorter one, unless the schema names the tracks.
            The steps of a window do not count.

    Example:
        batches = datapipe.numpy_batches("jets", "test", batching=32, transforms=[Normalize("particles")])
    """

    field: str
    _: KW_ONLY
    mean: ArrayLike | None = None
    std: ArrayLike | None = None
    axis: int | None = None

    def __post_init__(self) -> None:
        if self.mean is not None and not np.isfinite(self.mean).all():
            raise UsageError(f"The mean of {self.field} must be finite, not {self.mean!r}.")
        if self.std is not None and not (np.isfinite(self.std) & (np.asarray(self.std) >= 0)).all():
            raise UsageError(f"The std of {self.field} must be finite and not negative, not {self.std!r}.")

    def _prepare(self, setting: Setting) -> BuiltIn:
        fields = setting.fields
        is_given = self.mean is not None and self.std is not None
        if is_given and self.field not in fields.schema:
            return _Standardize(self.field, [self.mean], [self.std], -1 if self.axis is None else self.axis)
        field = fields.array(self.field)
        if field.kind == "dna" or field.alphabet or field.dtype.startswith("complex"):
            raise UsageError(f"Normalize needs real numbers, and {field.name} is {field.describe()}.")
        sizes = fields.schema.sizes_of(field)
        if sizes is not None and sizes not in fields.read:
            raise UsageError(
                f"Normalize needs {sizes.name} to find the padding of {field.name}. List it in fields."
            )
        axis = self._axis_of(field, field.name in setting.windowed)
        means, stds = [self.mean], [self.std]
        if not is_given:
            if folds := setting.folds():
                raise UsageError(
                    f"Normalize would take the statistics of {field.name} from the whole training split of {folds[0]}, "
                    "which may hold records that this view holds out. Pass mean= and std=, from "
                    f'view.statistics("{field.name}") of the records that you train on.'
                )
            by_id = setting.statistics(field.name, axis, _REMEDY)
            if any(len(of_id) > 1 for of_id in by_id):
                raise UsageError(
                    f"Normalize scales {field.name} by each dataset's own statistics, and in this mixture of "
                    "mixtures several datasets have one dataset_id. List them all in one mix, or pass mean= and std=."
                )
            # A dataset with other channels shares no batch with these rows, so its numbers only hold its place.
            # Windows of single numbers have one mean for all their steps.
            channels = field.unit_shape[axis:][:1] if any(np.ndim(found.mean) for (found,) in by_id) else ()
            means = [
                np.resize(found.mean, channels) if self.mean is None else self.mean for (found,) in by_id
            ]
            stds = [np.resize(found.std, channels) if self.std is None else self.std for (found,) in by_id]
        step = _Standardize(field.name, means, stds, axis)
        step._measured = None if is_given else field.name
        return step

    def _axis_of(self, field: Field, is_window: bool) -> int:
        if self.axis is not None:
            return field.channel_axis(self.axis)
        sizes = field.unit_shape[1:] if is_window else field.unit_shape
        is_by_channel = any(
            given is None or (np.ndim(given) == 1 and np.size(given) > 1) for given in (self.mean, self.std)
        )
        if is_by_channel and len(sizes) > 1 and sizes[0] < sizes[-1] and not field.tracks:
            first = int(field.variable or is_window)
            raise UsageError(
                f"{field.name} is {field.describe()}, so its channels may come first. Pass axis={first} "
                f"to Normalize if it has {sizes[0]:,} channels, or axis=-1 if it has {sizes[-1]:,}."
            )
        return -1


class _Standardize(BuiltIn):
    """`Normalize` once its numbers are known. They have a first axis for the datasets of a mixture."""

    def __init__(self, name: str, means: Sequence[Any], stds: Sequence[Any], axis: int) -> None:
        self._name = name
        self._axis = axis
        # A channel without one finite value has no statistics.
        self._means = np.nan_to_num(np.array(means, np.float64))
        self._stds = np.where(np.array(stds) > 0, stds, 1).astype(np.float64)

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        values = entry(batch, self._name, "Normalize")
        xp = backend_of(values)
        stored = numpy_dtype(values.dtype)
        # Large integers, such as times, would lose their differences as float32.
        dtype = "float32" if np.can_cast(stored, np.float32) else "float64"
        means = self._for_each_value(self._means.astype(dtype), batch, fields)
        stds = self._for_each_value(self._stds.astype(dtype), batch, fields)
        scaled = xp.cast(
            (xp.cast(values, dtype) - means) / stds, "float64" if stored == "float64" else "float32"
        )
        return batch | {self._name: fill_padding(batch, self._name, fields, scaled, 0)}

    def _for_each_value(self, numbers: np.ndarray, batch: Batch, fields: BatchFields) -> Array:
        """The numbers in a shape that broadcasts against the field."""
        values = batch[self._name]
        field = fields.by_name.get(self._name)
        outer_axes = 2 if field is not None and field.variable else fields.record_axes
        inner_shape = tuple(values.shape[outer_axes:])
        if numbers.ndim == 2:  # one for each channel
            later_axes = -self._axis - 1 if self._axis < 0 else len(inner_shape) - self._axis - 1
            numbers = numbers[(..., *[None] * later_axes)]
        channels = numbers.shape[1:]
        if numbers[0].size == 1:
            numbers, channels = numbers.reshape(len(numbers)), ()
        pairs = zip(reversed(channels), reversed(inner_shape))
        if len(channels) > len(inner_shape) or any(size not in (1, wanted) for size, wanted in pairs):
            raise UsageError(
                f"Normalize has a mean or std of shape {list(channels)}, and the values of {self._name} have "
                f"the shape {list(inner_shape)}. Give one number, or one for each channel, and name their axis."
            )
        if len(numbers) == 1:
            return numbers[0]
        xp = backend_of(values)
        datasets = xp.clip(entry(batch, "dataset_id", "Normalize"), 0, len(numbers) - 1)
        if field is not None and fields.packed and fields.is_aligned(field):
            datasets = Positions(batch, field, fields).of_record(datasets)
        between = len(values.shape) - len(datasets.shape) - len(channels)
        return xp.take(numbers, datasets[(..., *[None] * between)])


@dataclass(frozen=True)
class PadValues(BuiltIn):
    """Pads with other values than 0. Filler rows get them too.

    Args:
        values: the value for each field, which its dtype must be able to hold. After `MaskTokens` or `NextToken`,
            `labels` gets its value wherever `label_mask` is false.

    Example:
        transforms = [NextToken(), PadValues({"labels": -100})]  # what PyTorch's cross entropy ignores
    """

    values: Mapping[str, float]

    def _apply(self, batch: Batch, fields: BatchFields, draw: Draw) -> Batch:
        changed = {}
        for name, value in self.values.items():
            is_made = name in batch and name not in fields.by_name
            if not is_made:
                fields.array(name, batch)
            changed[name] = fill_padding(batch, name, fields, batch[name], value)
        return batch | changed
