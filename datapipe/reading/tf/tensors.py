"""TensorFlow itself, imported on first use; helpers for `tf.data`; and the dtypes that a TPU takes.

Estimators build input in TensorFlow 1 graphs, where `==` and `!=` compare tensors by identity. Use `tf.equal`.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from datapipe._core.extras import require
from datapipe._core.notices import warn
from datapipe.errors import UsageError

Nest: TypeAlias = Any
"""Tensors or their specs, in dicts and tuples."""
_WIDENED = {"int16": "int32", "uint16": "int32", "float16": "float32"}
_ROUNDED = {"float64": "float32", "complex128": "complex64"}


class _TensorFlowOnDemand:
    """Lets `help(datapipe)` work without TensorFlow. A call that needs it names the extra to install."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(require("tensorflow", "tf"), name)


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = _TensorFlowOnDemand()


def no_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps AutoGraph from rewriting a function for `tf.data`, which takes seconds and is not needed."""
    return tf.autograph.experimental.do_not_convert(function)


def map_batches(dataset: tf.data.Dataset, function: Callable[[Nest], Nest]) -> tf.data.Dataset:
    """Like `Dataset.map`, which would spread a tuple over the function's arguments."""

    def on_parts(*parts: Nest) -> Nest:
        return function(parts if len(parts) > 1 else parts[0])

    return dataset.map(no_autograph(on_parts))


def checked(value: Nest, condition: tf.Tensor, message: list[Any]) -> Nest:
    """`value`, once all of `condition` is known to hold. `message` has strings and tensors."""
    with tf.control_dependencies([tf.Assert(tf.reduce_all(condition), message)]):
        return tf.nest.map_structure(tf.identity, value)


def pad_ends(tensor: tf.Tensor, missing: tf.Tensor | list[Any], value: Any = None) -> tf.Tensor:
    """Adds `missing[axis]` entries at the end of each axis. By default they are zeros, or empty strings."""
    filler = tf.zeros([], tensor.dtype) if value is None else tf.constant(value, tensor.dtype)
    after = tf.cast(missing, tf.int32)
    return tf.pad(tensor, tf.stack([tf.zeros_like(after), after], axis=1), constant_values=filler)


def in_pieces(dataset: tf.data.Dataset, pieces: int) -> tf.data.Dataset:
    """Cuts each batch into consecutive batches. Strategies deal those to replicas, which must share a bucket."""
    if pieces == 1:
        return dataset

    def cut(tensor: tf.Tensor) -> tf.Tensor:
        shape = tf.shape(tensor)
        stacked = tf.reshape(tensor, tf.concat([[pieces, shape[0] // pieces], shape[1:]], 0))
        rows = None if tensor.shape[0] is None else tensor.shape[0] // pieces
        return tf.ensure_shape(stacked, [pieces, rows, *tensor.shape[1:]])

    return map_batches(dataset, lambda batch: tf.nest.map_structure(cut, batch)).unbatch()


def to_infeed_dtypes(value: Nest) -> Nest:
    """Casts tensors to dtypes that TPU infeed takes.

    16-bit types are widened, except bfloat16. With a warning, float64 and complex128 are rounded and strings
    are left out of dicts. uint64 becomes int64, and a value too large for that is an error.

    Args:
        value: a tensor, or dicts and tuples of them.

    Example:
        dataset = datapipe.stream("reads", batching=64).map(to_infeed_dtypes)
    """
    if isinstance(value, Mapping):
        return {key: to_infeed_dtypes(item) for key, item in without_text(value).items()}
    if isinstance(value, tuple):
        return tuple(map(to_infeed_dtypes, value))
    tensor = tf.convert_to_tensor(value)
    name = tensor.dtype.name
    if name == "string":
        raise UsageError("TPU infeed takes no strings. Convert the text to numbers, or leave it out.")
    if name == "uint64":
        signed = tf.cast(tensor, tf.int64)
        return checked(signed, signed >= 0, ["A uint64 value is too large for TPU infeed's int64."])
    if name in _ROUNDED:
        warn(f"TPU infeed takes no {name}, so it is rounded to {_ROUNDED[name]}.")
    return tf.cast(tensor, (_WIDENED | _ROUNDED).get(name, name))


def without_text(features: Mapping[str, Nest]) -> dict[str, Nest]:
    """Leaves out the strings, and says so."""
    text = [key for key, item in features.items() if getattr(item, "dtype", None) == tf.string]
    if text:
        warn(
            f"TPU infeed takes no strings, so {', '.join(text)} is left out. Name the other fields in fields=, "
            "and look text up by record_id."
        )
    return {key: item for key, item in features.items() if key not in text}
