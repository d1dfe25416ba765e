"""Which model learns which field, and what can be its label or its condition."""

import math
from collections.abc import Mapping
from typing import Any

from datapipe.errors import DataError, UsageError
from datapipe.format.schema import Field, Schema
from datapipe.training.builtin.data.conditions import MAX_CONDITION_SIZE
from datapipe.training.builtin.model_options import schedule_of


def check_fields(model: str, schema: Schema, field: str, label: str | None, condition: str | None) -> None:
    """Raises unless `model` can learn `field`, given `label` and `condition`."""
    _check_learnable(model, schema, schema[field])
    if label is not None and (label == field or not _may_label(schema[label])):
        hint = ""
        if label != field and _may_condition(schema[label]):
            hint = f" For real numbers, pass --condition {label} instead."
        raise UsageError(
            f"{label} ({schema[label].describe()}) cannot label {field}. A label is another field that holds "
            f"one whole number or one one-hot vector for each record.{hint}"
        )
    if condition is not None and (condition in (field, label) or not _may_condition(schema[condition])):
        raise UsageError(
            f"{condition} ({schema[condition].describe()}) cannot be the condition of {field}. A condition is "
            f"another field than that and the label, with up to {MAX_CONDITION_SIZE:,} real numbers of a fixed shape."
        )
    if model == "acgan" and label is None and condition is None:
        candidates = [other.name for other in schema if _may_label(other) and "float" not in other.dtype]
        hint = f", such as {' or '.join(candidates)}" if candidates else ""
        raise UsageError(
            f"acgan learns images by class or by condition. Pass --label with a field of classes{hint}. Or pass "
            "--condition with a field of real numbers. For images alone, train wgan or flow."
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


def _check_learnable(model: str, schema: Schema, field: Field) -> None:
    if field.kind != "dna" and not _is_real(field):
        learnable = [other.name for other in schema if other.kind == "dna" or _is_real(other)]
        remedy = f"Choose {' or '.join(learnable)}." if learnable else "Convert a field of that kind."
        if field.kind == "text":
            remedy += f' If {field.name} is DNA, convert it with ",dna".'
        raise UsageError(
            f"The models learn DNA or real numbers, and {field.name} is {field.describe()}. {remedy}"
        )
    if model == "acgan" and (field.variable or len(field.shape) not in (2, 3)):
        raise UsageError(
            f"acgan learns images, [height, width] or [height, width, channels], and {field.name} is "
            f"{field.describe()}. Train wgan or flow, which learn vectors, sequences and DNA."
        )


def _is_real(field: Field) -> bool:
    """Letters of an alphabet are stored as numbers, but have no order."""
    return field.kind == "array" and "complex" not in field.dtype and field.alphabet is None


def _may_label(field: Field) -> bool:
    return _is_real(field) and not field.variable and len(field.shape) <= 1


def _may_condition(field: Field) -> bool:
    return _is_real(field) and not field.variable and math.prod(field.unit_shape) <= MAX_CONDITION_SIZE
