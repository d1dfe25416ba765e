"""Writes a trained model as a TensorFlow SavedModel, which draws samples without datapipe or Keras."""

import tempfile
from pathlib import Path

import tensorflow as tf

from datapipe.errors import UsageError
from datapipe.storage import join, store_for
from datapipe.training.builtin.models.model import Model
from datapipe.training.builtin.models.sample_drawer import SampleDrawer

_GRAPH = "saved_model.pb"


def write_saved_model(model: Model, folder: str) -> list[str]:
    """Returns the files. `Run.export` describes the functions."""
    store = store_for(folder)
    names = store.names(folder)
    if (names and _GRAPH not in names) or Path(folder).is_file():
        raise UsageError(f"{folder} exists and is no SavedModel. Name a new or an empty folder with -o.")
    module = _module_of(model)
    signatures = {"serving_default": module.sample, "sample_given": module.sample_given}
    with tempfile.TemporaryDirectory() as scratch:
        tf.saved_model.save(module, scratch, signatures)
        files = [file.relative_to(scratch).as_posix() for file in Path(scratch).rglob("*") if file.is_file()]
        # The graph goes first and comes last, so that it is never found beside other weights than its own.
        store.delete(join(folder, _GRAPH))
        for name in sorted(files, key=lambda name: name == _GRAPH):
            store.write(join(folder, name), Path(scratch, name).read_bytes())
    return sorted(join(folder, name) for name in files)


def _module_of(model: Model) -> tf.Module:
    spec, drawer = model.spec, SampleDrawer(model)
    input_specs = {}
    if spec.label is not None:
        input_specs["labels"] = tf.TensorSpec([None], tf.int64, "labels")
    if spec.condition is not None:
        input_specs["conditions"] = tf.TensorSpec([None, *spec.condition.shape], tf.float32, "conditions")
    if spec.has_lengths:
        input_specs["lengths"] = tf.TensorSpec([None], tf.int32, "lengths")
    seed_spec = tf.TensorSpec([], tf.int64, "seed")

    def draw(numbers: tf.Tensor, seed: tf.Tensor, inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return {"samples": drawer.draw(numbers, seed, inputs), **inputs}

    traced_draw = tf.function(
        draw, input_signature=[tf.TensorSpec([None], tf.int32), seed_spec, input_specs], autograph=False
    )

    def sample(count: tf.Tensor, seed: tf.Tensor = 0) -> dict[str, tf.Tensor]:
        numbers = tf.range(count)
        return traced_draw(numbers, seed, drawer.complete(numbers, seed, {}))

    def sample_given(
        numbers: tf.Tensor, seed: tf.Tensor, inputs: dict[str, tf.Tensor]
    ) -> dict[str, tf.Tensor]:
        checks = []
        if spec.label is not None:
            known = tf.reduce_any(inputs["labels"][:, None] == tf.constant(spec.classes, tf.int64), 1)
            checks.append(tf.debugging.Assert(tf.reduce_all(known), [f"The classes are {spec.classes}."]))
        with tf.control_dependencies(checks):
            return traced_draw(numbers, seed, inputs)

    module = tf.Module()
    module.weights = [weight.value for weight in model.generator.weights]
    module.sample = tf.function(
        sample, input_signature=[tf.TensorSpec([], tf.int32, "count"), seed_spec], autograph=False
    )
    module.sample_given = tf.function(
        sample_given,
        input_signature=[tf.TensorSpec([None], tf.int32, "numbers"), seed_spec, input_specs],
        autograph=False,
    )
    return module
