"""Looks at a dataset before training: whether a model can learn a field, and its range and classes."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

import datapipe
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import Field, Schema
from datapipe.training.builtin.data.batch_sizes import reading_batches
from datapipe.training.builtin.data.data_spec import DataSpec
from datapipe.training.builtin.model_options import schedule_of

# Ranges and base frequencies come from a random part of a large split. Labels are always read in full.
_SURVEYED_VALUES = 1 << 27
_EXAMPLE_VALUES = 1 << 23
_LENGTH_QUANTILES = 256
_MAX_CLASSES = 1000


def check_fields(model: str, schema: Schema, field: str, label: str | None) -> None:
    """Raises unless `model` can learn `field`, given `label`."""
    found = schema[field]
    numbers = found.kind == "array" and not found.variable and "complex" not in found.dtype
    fits, wanted = {
        "acgan": (
            numbers and len(found.shape) in (2, 3),
            "images, [height, width] or [height, width, channels]",
        ),
        "wgan": (found.kind == "dna", "DNA"),
        "flow": (numbers or found.kind == "dna", "DNA or real numbers of a fixed shape"),
    }[model]
    if not fits:
        remedy = '",dna"' if model == "wgan" or found.kind == "text" else '",shape=..."'
        raise UsageError(
            f"{model} learns {wanted}, and {field} is {found.describe()}. Choose another field or model, or "
            f"convert it with {remedy}."
        )
    if label is None:
        if model == "acgan":
            candidates = [other.name for other in schema if _may_label(other) and "float" not in other.dtype]
            hint = f", such as {' or '.join(candidates)}" if candidates else ""
            raise UsageError(f"acgan learns images by class. Pass --label with a field of classes{hint}.")
    elif label == field or not _may_label(schema[label]):
        raise UsageError(
            f"{label} ({schema[label].describe()}) cannot label {field}. A label is another field that holds "
            "one whole number or one one-hot vector for each record."
        )


def check_enough(model: str, records: int, options: Mapping[str, Any], place: str) -> None:
    """Raises if some substep would never get the rows that it needs to learn."""
    substeps = len(schedule_of(options).substeps)
    # Batch norm turns a single row into a constant.
    rows = 2 if model == "acgan" else 1
    if (options["batch_size"] or rows) < rows:
        raise UsageError(f"The batch norm of {model} needs {rows} rows. Raise --batch-size.")
    if records < rows * substeps:
        raise DataError(
            f"{place} has too few records, {records}: a step of {model} needs {rows * substeps}, as each "
            "substep takes its own. Train on a larger split."
        )


def survey(
    path: str, split: str, field: str, label: str | None, options: Mapping[str, Any]
) -> tuple[DataSpec, np.ndarray]:
    """Returns the subject and, unless it is DNA, some of its records."""
    records = datapipe.open_records(path, split)
    found = records.schema[field]
    dna = found.kind == "dna"
    low, high, seen = np.inf, -np.inf, 0
    counts = np.zeros(6, np.int64)
    examples, classes = [], set()
    for batch in _real_rows(path, split, field, label, options):
        if label is not None:
            classes |= set(class_values(batch, label, f"{path}: {split}").tolist())
            if len(classes) > _MAX_CLASSES:
                raise UsageError(
                    f"{label} has over {_MAX_CLASSES:,} different values. Name a field of classes."
                )
        if seen > _SURVEYED_VALUES:
            if label is None:
                break
            continue
        values = batch[field]
        if dna:
            counts += np.bincount(values.ravel(), minlength=6)
        else:
            # What float32 cannot hold would be infinite in the model.
            finite = (np.abs(values.astype(np.float64)) <= np.finfo(np.float32).max).reshape(len(values), -1)
            _refuse(
                batch,
                ~finite.all(1),
                f"{path}: {split}",
                f"{field} holds a non-finite value (NaN or infinite)",
            )
            if seen < _EXAMPLE_VALUES:
                examples.append(values)
        low, high, seen = min(low, float(values.min())), max(high, float(values.max())), seen + values.size

    if 0 < high - low < 16 * np.spacing(np.float32(max(abs(low), abs(high)))):
        raise DataError(
            f"{path}: {field} runs from {low!r} to {high!r}, which float32 can hardly tell apart. Subtract "
            "the offset in the source, and convert it again."
        )
    lengths = []
    if dna:
        if not counts[1:].any():
            raise DataError(f"{path}: {field} is empty in every record of {split}. Choose another field.")
        known = records.lengths_of(field)
        known = np.minimum(known[known > 0], options["max_length"] or known.max())
        places = (np.arange(_LENGTH_QUANTILES) + 0.5) / _LENGTH_QUANTILES
        lengths = np.quantile(known, places, method="inverted_cdf").astype(int).tolist()
    subject = DataSpec(
        field=field,
        dna=dna,
        dtype=found.dtype,
        shape=list(found.shape),
        low=low,
        high=high,
        base_counts=counts[1:].tolist() if dna else [],
        lengths=lengths,
        label=label,
        classes=sorted(classes),
    )
    return subject, np.concatenate(examples) if examples else np.zeros(0)


def class_values(batch: Mapping[str, np.ndarray], label: str, place: str) -> np.ndarray:
    """`int64 [rows]`: each label as a number, or as the place of the 1 in a one-hot vector."""
    values = batch[label].reshape(len(batch[label]), -1)
    if values.shape[1] > 1:
        one_hot = ((values == 0) | (values == 1)).all(1) & ((values == 1).sum(1) == 1)
        _refuse(batch, ~one_hot, place, f"{label} is not a one-hot vector, so it names no class")
        return values.argmax(1)
    whole = np.isfinite(values[:, 0]) & (values[:, 0] == np.round(values[:, 0].astype(np.float64)))
    _refuse(batch, ~whole, place, f"{label} is not a whole number, so it names no class")
    return values[:, 0].astype(np.int64)


def _may_label(field: Field) -> bool:
    return (
        field.kind == "array"
        and not field.variable
        and len(field.shape) <= 1
        and "complex" not in field.dtype
    )


def _refuse(batch: Mapping[str, np.ndarray], bad: Any, place: str, cause: str) -> None:
    if bad.any():
        raise DataError(
            f"{place} record {batch['record_id'][bad].min()}: {cause}. Choose another field, or correct the "
            "source and convert it again."
        )


def _real_rows(
    path: str, split: str, field: str, label: str | None, options: Mapping[str, Any]
) -> Iterator[dict[str, np.ndarray]]:
    batching = reading_batches(datapipe.open_records(path, split), field, options)
    fields = [field] if label is None else [field, label]
    for batch in datapipe.numpy_batches(path, split, batching=batching, fields=fields):
        yield {key: value[batch["row_mask"]] for key, value in batch.items()}
