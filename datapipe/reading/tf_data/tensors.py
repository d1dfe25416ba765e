"""What the `tf.data` readers share: TensorFlow itself, static shapes, and the end of the pipeline.

Estimators build input in TensorFlow 1 graphs, where `==` and `!=` compare tensors by identity. Use `tf.equal`.
"""

import functools
from typing import Any

from datapipe._core.extras import require
from datapipe.reading.labels import finish
from datapipe.reading.spec import BatchSpec

tf: Any = require("tensorflow", "tf")


def bucket_specs(form: BatchSpec) -> list[dict[str, Any]]:
    return [
        {key: tf.TensorSpec(*spec) for key, spec in form.arrays(bucket).items()}
        for bucket in range(len(form.rows))
    ]


def finished(batch: dict[str, Any], form: BatchSpec, epoch: Any) -> Any:
    """Declares each dimension in which all buckets agree, and applies `finish`."""
    specs = bucket_specs(form)
    for key, tensor in batch.items():
        shapes = (spec[key].shape for spec in specs)
        tensor.set_shape(functools.reduce(tf.TensorShape.most_specific_compatible_shape, shapes))
    return finish(batch, form, epoch)


def traced_specs(function: Any, specs: Any) -> Any:
    """The specs of what `Dataset.map(function)` makes of elements with these specs."""
    arguments = specs if isinstance(specs, tuple) else (specs,)
    outputs = tf.function(function, autograph=False).get_concrete_function(*arguments).structured_outputs
    return tf.nest.map_structure(lambda tensor: tf.TensorSpec(tensor.shape, tensor.dtype), outputs)


def described(dataset: Any, form: BatchSpec, steps_per_epoch: int | None) -> Any:
    """Adds `steps_per_epoch`, and for `Folding.of` the static shapes of each bucket, transforms included."""
    dataset.steps_per_epoch = steps_per_epoch
    dataset._datapipe_bucket_specs = lambda: [
        traced_specs(lambda batch: finish(batch, form, 0), spec) for spec in bucket_specs(form)
    ]
    return dataset


def no_autograph(function: Any) -> Any:
    """Keeps AutoGraph from rewriting a function for `tf.data`, which takes seconds and is not needed."""
    return tf.autograph.experimental.do_not_convert(function)


def counter(start: int, stop: int | None) -> Any:
    if stop is None:
        return tf.data.Dataset.range(start, 2**62).apply(cardinality(None))
    return tf.data.Dataset.range(start, stop)


def cardinality(steps: range | None) -> Any:
    return tf.data.experimental.assert_cardinality(
        tf.data.INFINITE_CARDINALITY if steps is None else len(steps)
    )
