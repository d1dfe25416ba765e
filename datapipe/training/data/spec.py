"""What a built-in model must know of the data that it learns, which is stored with the run."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from datapipe.training.data.columns import Column, column_names
from datapipe.training.layers.blocks import ImageGrid

MAX_CONDITION_SIZE = 1024
# How much of the training conditions a run keeps, for samples that are given none.
_KEPT_RECORDS = 1000
_KEPT_VALUES = 1 << 15
VECTOR, SEQUENCE, IMAGE = "vector", "sequence", "image"
_MAX_LEVELS = 256
# Padding, A, C, G, T and N, in the colours of sequence logos.
_BASE_COLOURS = np.array(
    [[1, 1, 1], [0.06, 0.59, 0.28], [0.15, 0.36, 0.6], [0.97, 0.7, 0.17], [0.84, 0.16, 0.22], [0.5, 0.5, 0.5]]
)


@dataclass(frozen=True)
class ConditionSpec:
    """A field of real numbers that a model is given, and does not learn.

    Attributes:
        field: Its name.
        shape: Of one record's condition.
        knees: For each value `x`, the `k` of `asinh(x / k)`, which is a logarithm well above `k` and is defined
            for every `x`. It is 0 for a value that is left linear.
        means: Of each value after that.
        deviations: Their standard deviations.
        examples: The flat conditions of some training records, in the order of their classes.
        example_counts: How many of those each class has. Without a label there is one count.
    """

    field: str
    shape: list[int]
    knees: list[float]
    means: list[float]
    deviations: list[float]
    examples: list[list[float]]
    example_counts: list[int]

    @classmethod
    def fit(cls, field: str, values: np.ndarray, classes: np.ndarray) -> "ConditionSpec":
        """`values` are the conditions of records in random order, and `classes` their places among the classes."""
        flat = values.reshape(len(values), -1).astype(np.float64)
        knees = [_knee(column) for column in flat.T]
        compressed = np.stack([np.arcsinh(x / knee) if knee else x for x, knee in zip(flat.T, knees)], 1)
        deviations = np.where(np.ptp(compressed, axis=0) > 0, compressed.std(0), 1.0)
        class_count = int(classes.max()) + 1
        for_each = max(min(_KEPT_RECORDS, _KEPT_VALUES // flat.shape[1]) // class_count, 1)
        kept = [flat[classes == place][:for_each] for place in range(class_count)]
        return cls(
            field=field,
            shape=list(values.shape[1:]),
            knees=knees,
            means=compressed.mean(0).tolist(),
            deviations=deviations.tolist(),
            examples=np.concatenate(kept).tolist(),
            example_counts=[len(part) for part in kept],
        )

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def scaled(self, conditions: tf.Tensor) -> tf.Tensor:
        """`float32 [rows, size]`, with mean 0 and standard deviation 1 over the training records."""
        values = tf.reshape(tf.cast(conditions, tf.float32), [-1, self.size])
        knees = np.array(self.knees, np.float32)
        if knees.any():
            values = tf.where(knees > 0, tf.asinh(values / np.where(knees > 0, knees, 1)), values)
        return (values - self.means) / self.deviations

    def describe(self) -> str:
        logarithmic = np.count_nonzero(self.knees)
        if logarithmic in (0, self.size):
            return f"{self.field} on a {'logarithmic' if logarithmic else 'linear'} scale"
        return f"{self.field} with {logarithmic} of its {self.size} values on a logarithmic scale"


def _knee(values: np.ndarray) -> float:
    """Where the logarithm starts, or 0 unless it makes the values clearly more even."""
    if np.ptp(values) == 0:
        return 0.0
    knee = float(np.quantile(np.abs(values[values != 0]), 0.01)) / 2
    return knee if _skewness(np.arcsinh(values / knee)) < _skewness(values) - 0.3 else 0.0


def _skewness(values: np.ndarray) -> float:
    return abs(float(np.mean(((values - values.mean()) / values.std()) ** 3)))


def layout_by_shape(shape: list[int | None]) -> str:
    """Of numbers with a fixed shape."""
    return IMAGE if len(shape) in (2, 3) else VECTOR


@dataclass(frozen=True)
class DataSpec:
    """A field of a dataset, with its label and its condition if it has them.

    Attributes:
        field: Its name.
        dna: Whether it holds base ids.
        dtype: The NumPy name of its stored type.
        shape: Of one record. The first size is None if the length varies.
        layout: How the networks see a record: as a "vector", a "sequence" or an "image".
        low: The smallest value found.
        high: The largest value found.
        base_counts: For DNA, how often A, C, G, T and N were found.
        lengths: For a sequence, evenly spaced quantiles of the records' lengths, which samples take theirs from.
        label: The name of the label field.
        classes: The label's values that were found, in ascending order; a class is a place in this list. A
            one-hot vector's value is the place of its 1.
        condition: The continuous condition.
        columns: The preprocessing of each value of a vector, or else of each channel. None if there is none.
        names: Of the places along the last axis, if the field has any.
    """

    field: str
    dna: bool
    dtype: str
    shape: list[int | None]
    layout: str
    low: float
    high: float
    base_counts: list[int]
    lengths: list[int]
    label: str | None
    classes: list[int]
    condition: ConditionSpec | None = None
    columns: list[Column] | None = None
    names: list[str] | None = None

    def names_for(self, count: int) -> list[str] | None:
        """The field's names, if they are those of so many columns."""
        return self.names if self.names and len(self.names) == count and not self.channels_first else None

    def column_names(self, count: int) -> list[str]:
        return column_names(self.field, self.names_for(count), count)

    @property
    def condition_field(self) -> str | None:
        return None if self.condition is None else self.condition.field

    @property
    def fields(self) -> list[str]:
        """The fields that a batch must hold."""
        return [name for name in (self.field, self.label, self.condition_field) if name is not None]

    @property
    def context_size(self) -> int:
        """The size of the vector that holds a record's one-hot class and its scaled condition."""
        return len(self.classes) + (0 if self.condition is None else self.condition.size)

    @property
    def variable(self) -> bool:
        return self.shape[:1] == [None]

    @property
    def has_lengths(self) -> bool:
        """Whether samples can be of any length."""
        return self.dna or self.variable

    @property
    def sizes(self) -> list[int]:
        """The shape of a record, or of one position if the length varies."""
        return [size for size in self.shape if size is not None]

    @property
    def network_shape(self) -> list[Any]:
        """Numbers as the networks see them: `[values]`, `[None, channels]` or `[height, width, channels]`."""
        if self.layout == SEQUENCE:
            return [None, math.prod(self.sizes if self.variable else self.sizes[1:])]
        if self.layout == IMAGE and self.image_shape is not None:
            return self.image_shape
        return [math.prod(self.sizes)]

    @property
    def is_table(self) -> bool:
        """Whether a record is a row of values that have no order in space or time."""
        return self.layout != SEQUENCE and self.image_shape is None

    @property
    def whole_numbers(self) -> bool:
        return "float" not in self.dtype

    @property
    def few_levels(self) -> bool:
        """Whether the values are whole numbers of a narrow range, as pixels are."""
        return self.whole_numbers and self.high - self.low < _MAX_LEVELS

    @property
    def image_shape(self) -> list[int] | None:
        """`[height, width, channels]`, or None if a record cannot be shown as an image."""
        if self.layout == SEQUENCE or len(self.shape) not in (2, 3):
            return None
        return [*self.sizes[1:], self.sizes[0]] if self.channels_first else [*self.sizes, 1][:3]

    @property
    def channels_first(self) -> bool:
        """Whether the field has three axes, of which the first, and not the last, is short enough for colours."""
        return len(self.sizes) == len(self.shape) == 3 and self.sizes[0] <= 4 < self.sizes[2]


def picture(samples: np.ndarray, spec: DataSpec, columns: int | None = None) -> np.ndarray:
    """`float32 [height, width, 1 or 3]` from 0 to 1: a grid of images, or one line for each other record."""
    if spec.dna:
        return _BASE_COLOURS[samples.astype(int)].astype(np.float32)
    unit = (samples.astype(np.float32) - spec.low) / ((spec.high - spec.low) or 1)
    unit = np.clip(np.nan_to_num(unit), 0, 1)
    if spec.image_shape is None:
        if spec.layout == SEQUENCE:
            unit = unit.reshape(*unit.shape[:2], -1).mean(-1)
        return unit.reshape(len(unit), -1, 1)
    images = np.moveaxis(unit, 1, -1) if spec.channels_first else unit.reshape(-1, *spec.image_shape)
    shown = images[..., :3] if images.shape[-1] in (3, 4) else images.mean(-1, keepdims=True)
    return ImageGrid(columns, fill=0.5, dtype="float32")(shown).numpy()
