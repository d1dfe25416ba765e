"""Getting ready for a TPU: static shapes, masks and infeed dtypes for any tensors, and a dry run of a step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from datapipe._core.checks import check_int
from datapipe.errors import UsageError
from datapipe.reading.tf.shapes import Folding
from datapipe.reading.tf.tensors import Nest, checked, pad_ends, tf, to_infeed_dtypes
from datapipe.tpu.dry_run import dry_run

__all__ = ["Folding", "dry_run", "pad_to_batch_multiple", "pad_to_shape", "position_mask", "to_infeed_dtypes"]


def pad_to_shape(
    tensor: tf.types.experimental.TensorLike, shape: Sequence[int | None], value: Any = None
) -> tf.Tensor:
    """Pads at the end of each axis, and makes the shape static. A tensor that is larger is an error, never cut.

    Args:
        tensor: of any dtype.
        shape: the size of each axis. None leaves an axis as it is.
        value: what to pad with. By default zeros, or empty strings.

    Example:
        pad_to_shape([[1, 2]], [2, 3])  # [[1, 2, 0], [0, 0, 0]]
    """
    tensor = tf.convert_to_tensor(tensor)
    wanted = tf.TensorShape(shape).as_list()
    known = [None] * len(wanted) if tensor.shape.rank is None else tensor.shape.as_list()
    message = (
        f"A tensor of shape {tensor.shape} does not fit into {wanted}. Choose a larger shape of its rank."
    )
    too_large = any(None not in (have, want) and have > want for have, want in zip(known, wanted))
    if len(known) != len(wanted) or too_large:
        raise UsageError(message)
    sizes = tf.shape(tensor)
    missing = tf.stack([0 if want is None else want - sizes[axis] for axis, want in enumerate(wanted)])
    padded = pad_ends(tensor, checked(missing, missing >= 0, [message]), value)
    return tf.ensure_shape(padded, [have if want is None else want for have, want in zip(known, wanted)])


def pad_to_batch_multiple(features: Mapping[str, Nest], multiple: int) -> dict[str, Nest]:
    """Adds filler rows until their number is a multiple, and adds or extends `row_mask`, false on them.

    Filler rows are zeros, and their `record_id` is -1.

    Args:
        features: tensors with the same number of rows. Values may be dicts or tuples of tensors.
        multiple: such as the batch size, or the number of replicas.

    Example:
        dataset = dataset.batch(64).map(lambda batch: pad_to_batch_multiple(batch, 64))
    """
    check_int("multiple", multiple)
    if not isinstance(features, Mapping) or not features:
        raise UsageError("features must be a dict of tensors, to which row_mask can be added.")
    batch = _as_tensors(features)
    static_rows = _static_rows(batch)
    rows = tf.shape(tf.nest.flatten(batch)[0])[0] if static_rows is None else static_rows
    total = None if static_rows is None else static_rows + -static_rows % multiple
    batch.setdefault("row_mask", tf.ones([rows], tf.bool))

    def pad(tensor: tf.Tensor, value: int | None = None) -> tf.Tensor:
        if tensor.shape[0] is None:
            tensor = checked(tensor, tf.equal(tf.shape(tensor)[0], rows), ["Features differ in their rows."])
        missing = [-rows % multiple] + [0] * (tensor.shape.rank - 1)
        return tf.ensure_shape(pad_ends(tensor, missing, value), [total, *tensor.shape[1:]])

    return {
        key: pad(value, -1) if key == "record_id" else tf.nest.map_structure(pad, value)
        for key, value in batch.items()
    }


def _as_tensors(value: Nest) -> Nest:
    """Unlike in `tf.nest`, a list of numbers is one tensor."""
    if isinstance(value, Mapping):
        return {key: _as_tensors(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(_as_tensors, value))
    return tf.convert_to_tensor(value)


def _static_rows(batch: Nest) -> int | None:
    """The number of rows, if any tensor's shape has it."""
    shapes = [tensor.shape for tensor in tf.nest.flatten(batch)]
    known = {shape[0] for shape in shapes if shape.rank} - {None}
    if len(known) > 1 or not all(shape.rank for shape in shapes):
        found = tf.nest.map_structure(lambda tensor: str(tensor.shape), batch)
        raise UsageError(f"All features must have the same number of rows, and these do not: {found}.")
    return known.pop() if known else None


def position_mask(
    lengths: tf.types.experimental.TensorLike, length: int | tf.Tensor, dtype: str | tf.DType = "bool"
) -> tf.Tensor:
    """`[..., length]`, true at the first `lengths[...]` positions.

    Args:
        lengths: the real length of each row, such as a batch's `sequence_length`.
        length: the padded length.
        dtype: of the mask.

    Example:
        position_mask([1, 2], 3)  # [[True, False, False], [True, True, False]]
    """
    return tf.sequence_mask(lengths, length, tf.as_dtype(dtype))
