"""Samples from a seed, in TensorFlow ops alone, so that a SavedModel draws the same ones as `Run.sample`."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from datapipe.training.builtin.data.data_spec import SEQUENCE, DataSpec
from datapipe.training.builtin.models.model import Model
from datapipe.training.noise import Noise

# Keeps these streams of noise apart from each other and from the training steps', which count from 0.
_SAMPLES, _LENGTHS, _CONDITIONS = -4, -5, -9


class SampleDrawer:
    """Sample number `n` depends on the seed, on `n`, and on its own label, condition and length; on no other sample.

    Its methods take `numbers`, an integer for each row, and `seed`, an integer or an integer scalar tensor.
    """

    def __init__(self, model: Model) -> None:
        self._model = model
        self._spec = model.spec

    def complete(self, numbers: tf.Tensor, seed: Any, given: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        """Adds those of `labels`, `conditions` and `lengths` that the model needs and `given` lacks.

        Classes come in turn. Conditions are those of training records of the class, and lengths are like theirs.
        """
        spec, inputs = self._spec, dict(given)
        if spec.label is not None and "labels" not in inputs:
            inputs["labels"] = tf.gather(tf.constant(spec.classes, tf.int64), numbers % len(spec.classes))
        if spec.condition is not None and "conditions" not in inputs:
            inputs["conditions"] = self._conditions(numbers, seed, inputs.get("labels"))
        if spec.has_lengths and "lengths" not in inputs:
            places = Noise([seed, _LENGTHS], numbers).uniform() * len(spec.lengths)
            inputs["lengths"] = tf.gather(tf.constant(spec.lengths, tf.int32), tf.cast(places, tf.int32))
        return inputs

    def draw(self, numbers: tf.Tensor, seed: Any, inputs: dict[str, tf.Tensor]) -> tf.Tensor:
        """Records in the field's dtype, padded with 0 to the longest. `inputs` is from `complete`."""
        spec, rows = self._spec, keras.ops.shape(numbers)[0]
        if spec.has_lengths:
            real = tf.sequence_mask(inputs["lengths"])
        else:
            real = tf.ones([rows, spec.sizes[0]] if spec.layout == SEQUENCE else [rows], tf.bool)
        context = self._model.context(rows, inputs.get("labels"), inputs.get("conditions"))
        return as_stored(self._model.sample(Noise([seed, _SAMPLES], numbers), context, real), spec)

    def _conditions(self, numbers: tf.Tensor, seed: Any, labels: tf.Tensor | None) -> tf.Tensor:
        condition = self._spec.condition
        assert condition is not None
        classes = tf.zeros_like(numbers, tf.int32)
        if labels is not None:
            classes = tf.searchsorted(tf.constant(self._spec.classes, tf.int64), labels)
        counts = np.array(condition.example_counts, np.int32)
        within = Noise([seed, _CONDITIONS], numbers).uniform() * tf.gather(counts.astype(np.float32), classes)
        places = tf.gather((np.cumsum(counts) - counts).astype(np.int32), classes) + tf.cast(within, tf.int32)
        return tf.gather(np.array(condition.examples, np.float32).reshape(-1, *condition.shape), places)


def as_stored(values: tf.Tensor, spec: DataSpec) -> tf.Tensor:
    """`values` in the field's dtype, clipped to what that can hold."""
    dtype = np.dtype(spec.dtype)
    values = tf.cast(values, tf.float64)
    if dtype.kind == "b":
        return values > 0.5
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    # The largest 64-bit integers round up as floats, past the limit.
    top = np.nextafter(float(limits.max), 0) if dtype.itemsize == 8 else float(limits.max)
    return tf.cast(tf.clip_by_value(values, np.float64(limits.min), np.float64(top)), dtype)
