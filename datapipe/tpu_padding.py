"""Static shapes, masks and infeed dtypes, for datapipe's batches or any other tensors."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from datapipe._core.checks import check_int
from datapipe._core.extras import require
from datapipe.errors import UsageError

__all__ = ["Folding", "pad_to_batch_multiple", "pad_to_shape", "position_mask", "to_infeed_dtypes"]

_tf: Any = require("tensorflow", "tf")

_BUCKET = "batch_bucket"
_WIDENED = {"int16": "int32", "uint16": "int32", "float16": "float32"}
_NARROWED = {"uint64": "int64", "float64": "float32", "complex128": "complex64"}


def pad_to_shape(tensor: Any, shape: Sequence[int | None], value: Any = None) -> Any:
    """Pads at the end of each axis, with zeros by default, and makes the shape static.

    None leaves an axis as it is. A tensor that is larger is an error, never cut.
    """
    tensor = _tf.convert_to_tensor(tensor)
    shape = _tf.TensorShape(shape).as_list()
    known = [None] * len(shape) if tensor.shape.rank is None else tensor.shape.as_list()
    message = (
        f"A tensor of shape {tensor.shape} does not fit into {shape}. Choose a larger shape of its rank."
    )
    if len(known) != len(shape) or any(
        have and want is not None and have > want for have, want in zip(known, shape)
    ):
        raise UsageError(message)
    sizes = _tf.shape(tensor)
    missing = _tf.stack([0 if want is None else want - sizes[axis] for axis, want in enumerate(shape)])
    missing = _tf.cast(missing, _tf.int32)
    with _tf.control_dependencies([_tf.debugging.assert_non_negative(missing, message)]):
        padded = _pad_ends(tensor, missing, value)
    return _tf.ensure_shape(padded, [have if want is None else want for have, want in zip(known, shape)])


def _pad_ends(tensor: Any, missing: Any, value: Any) -> Any:
    filler = _tf.zeros([], tensor.dtype) if value is None else _tf.constant(value, tensor.dtype)
    return _tf.pad(tensor, _tf.stack([_tf.zeros_like(missing), missing], axis=1), constant_values=filler)


def pad_to_batch_multiple(features: Mapping[str, Any], multiple: int) -> dict[str, Any]:
    """Adds filler rows until their number is a multiple, and adds or extends `row_mask`, false on them.

    Fillers are zeros, and their `record_id` is -1. Values may be nested.
    """
    check_int("multiple", multiple)
    if not isinstance(features, Mapping) or not features:
        raise UsageError("features must be a dict of tensors, to which row_mask can be added.")
    features = _as_tensors(features)
    tensors = _tf.nest.flatten(features)
    known = {tensor.shape[0] if tensor.shape.rank else -1 for tensor in tensors} - {None}
    if len(known) > 1 or -1 in known:
        shapes = _tf.nest.map_structure(lambda tensor: tensor.shape.as_list(), features)
        raise UsageError(f"All features must have the same number of rows, and these do not: {shapes}.")
    static = next(iter(known), None)
    rows = _tf.shape(tensors[0])[0] if static is None else static
    features.setdefault("row_mask", _tf.ones([rows], _tf.bool))

    def pad(tensor: Any, value: Any) -> Any:
        if tensor.shape[0] is None:
            same = _tf.debugging.assert_equal(_tf.shape(tensor)[0], rows, "Features differ in their rows.")
            with _tf.control_dependencies([same]):
                tensor = _tf.identity(tensor)
        missing = _tf.stack([-rows % multiple, *[0] * (tensor.shape.rank - 1)])
        total = None if static is None else static + -static % multiple
        return _tf.ensure_shape(_pad_ends(tensor, missing, value), [total, *tensor.shape[1:]])

    return {
        key: pad(value, -1) if key == "record_id" else _tf.nest.map_structure(lambda t: pad(t, None), value)
        for key, value in features.items()
    }


def _as_tensors(value: Any) -> Any:
    """Unlike in `tf.nest`, a list of numbers is one tensor."""
    if isinstance(value, Mapping):
        return {key: _as_tensors(item) for key, item in value.items()}
    return tuple(map(_as_tensors, value)) if isinstance(value, tuple) else _tf.convert_to_tensor(value)


def position_mask(lengths: Any, length: Any, dtype: Any = "bool") -> Any:
    """`[..., length]`, true at the first `lengths[...]` positions."""
    return _tf.sequence_mask(lengths, length, _tf.as_dtype(dtype))


def to_infeed_dtypes(value: Any) -> Any:
    """Casts a tensor, or a nest of them, to dtypes that TPU infeed takes.

    16-bit types are widened. With a warning, float64 and complex128 are rounded and strings are left out of
    dicts. uint64 becomes int64, and a value too large for that is an error.
    """
    if isinstance(value, Mapping):
        text = [key for key, item in value.items() if getattr(item, "dtype", None) == _tf.string]
        if text:
            warnings.warn(f"TPU infeed takes no strings, so {', '.join(text)} is left out.", stacklevel=2)
        return {key: to_infeed_dtypes(item) for key, item in value.items() if key not in text}
    if isinstance(value, tuple):
        return tuple(map(to_infeed_dtypes, value))
    tensor = _tf.convert_to_tensor(value)
    name = tensor.dtype.name
    if name == "string":
        raise UsageError("TPU infeed takes no strings. Convert the text to numbers, or leave it out.")
    result = _tf.cast(tensor, (_WIDENED | _NARROWED).get(name, name))
    if name == "uint64":
        check = _tf.debugging.assert_non_negative(
            result, "A uint64 value is too large for TPU infeed's int64."
        )
        with _tf.control_dependencies([check]):
            return _tf.identity(result)
    if name in _NARROWED:
        warnings.warn(f"TPU infeed takes no {name}, so it is rounded to {_NARROWED[name]}.", stacklevel=2)
    return result


class Folding:
    """Lets one static shape carry the batches of all buckets, so that one XLA program serves them all.

    `fold` flattens each tensor into a buffer that fits every bucket, and adds the bucket's number as
    `batch_bucket`. `run` restores the shapes in the branches of a switch.

    Args:
        specs: for each bucket, its batch as fully static `tf.TensorSpec`s: a dict, or a tuple that starts
            with one. For a dataset of `load` or `stream`, use `Folding.of`.
    """

    def __init__(self, specs: Sequence[Any]) -> None:
        self._specs = list(specs)
        self._shapes = [[spec.shape for spec in _tf.nest.flatten(batch)] for batch in self._specs]
        if not self._shapes or not all(
            s.is_fully_defined() and s.rank for shapes in self._shapes for s in shapes
        ):
            raise UsageError(
                "Folding needs fully static shapes, each with an axis of rows, for every bucket."
            )
        self._rows = [shapes[0][0] for shapes in self._shapes]
        self._sizes = [max(shape.num_elements() for shape in shapes) for shapes in zip(*self._shapes)]

    @classmethod
    def of(cls, dataset: Any) -> "Folding":
        """For a dataset just as `load` or `stream` returned it."""
        if not hasattr(dataset, "_datapipe_bucket_specs"):
            raise UsageError(
                "Folding.of takes a dataset straight from load or stream. Give steps as transforms."
            )
        return cls(dataset._datapipe_bucket_specs())

    def fold(self, batch: Any, pieces: int = 1) -> Any:
        """Every tensor as `[pieces, size]`. Each piece holds whole rows, so pieces can go to different replicas."""
        if any(rows % check_int("pieces", pieces) for rows in self._rows):
            raise UsageError(
                f"Batches of {self._rows} rows cannot be folded into {pieces} equal pieces. Fit buckets with a "
                f"batch_multiple of {pieces} times the number of hosts."
            )
        tensors = _tf.nest.flatten(batch)
        table = [[size for shape in shapes for size in shape] for shapes in self._shapes]
        matches = _tf.reduce_all(_tf.equal(table, _tf.concat([_tf.shape(t) for t in tensors], 0)), axis=1)
        check = _tf.Assert(_tf.reduce_any(matches), ["This batch has the shape of none of the buckets."])
        with _tf.control_dependencies([check]):
            bucket = _tf.fill([pieces], _tf.argmax(_tf.cast(matches, _tf.int32), output_type=_tf.int32))
        flat = [
            pad_to_shape(_tf.reshape(t, [pieces, -1]), [pieces, n // pieces])
            for t, n in zip(tensors, self._sizes)
        ]
        folded = _tf.nest.pack_sequence_as(batch, flat)
        if isinstance(folded, tuple):
            return ({**folded[0], _BUCKET: bucket}, *folded[1:])
        return {**folded, _BUCKET: bucket}

    def run(self, function: Callable[[Any], Any], folded: Any) -> Any:
        """Calls `function` on the batch that `folded`, or some of its pieces, holds.

        Its results must have the same shapes for every bucket: a loss and gradients, say. Make variables
        before, and update them after; an update inside a branch fails on several replicas.
        """
        features = dict(folded[0] if isinstance(folded, tuple) else folded)
        bucket = features.pop(_BUCKET)[0]
        batch = (features, *folded[1:]) if isinstance(folded, tuple) else features
        tensors = _tf.nest.flatten(batch)
        if len(tensors) != len(self._sizes):
            raise UsageError("Folding.run needs the whole folded batch, such as (features, labels).")
        pieces = self._sizes[0] // tensors[0].shape[1]

        def branch(shapes: list[Any]) -> Callable[[], Any]:
            def unfolded(tensor: Any, shape: Any) -> Any:
                rows = -1 if tensor.shape[0] is None else tensor.shape[0] * shape[0] // pieces
                return _tf.reshape(tensor[:, : shape.num_elements() // pieces], [rows, *shape[1:]])

            return lambda: function(_tf.nest.pack_sequence_as(batch, list(map(unfolded, tensors, shapes))))

        return _tf.switch_case(bucket, [branch(shapes) for shapes in self._shapes])
