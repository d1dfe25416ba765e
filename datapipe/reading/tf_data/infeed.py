"""The dtypes that can be sent to a TPU."""

from __future__ import annotations

from collections.abc import Mapping

from datapipe._core.notices import warn
from datapipe.errors import UsageError
from datapipe.reading.tf_data.tensors import Nest, checked, tf

_WIDENED = {"int16": "int32", "uint16": "int32", "float16": "float32"}
_ROUNDED = {"float64": "float32", "complex128": "complex64"}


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
