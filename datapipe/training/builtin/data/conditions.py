"""A continuous condition, such as a particle's energy, and its scaling for the networks."""

import math
from dataclasses import dataclass

import numpy as np
import tensorflow as tf

MAX_CONDITION_SIZE = 1024
# How much of the training conditions a run keeps, for samples that are given none.
_KEPT_RECORDS = 1000
_KEPT_VALUES = 1 << 15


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
