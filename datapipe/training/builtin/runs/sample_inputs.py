"""The labels, conditions and lengths that samples are asked for with: given by hand, or those of a split."""

import numpy as np
from numpy.typing import ArrayLike

from datapipe._core.checks import check_int
from datapipe.dataset.records import Records
from datapipe.errors import UsageError
from datapipe.training.builtin.data.conditions import ConditionSpec
from datapipe.training.builtin.data.data_spec import DataSpec
from datapipe.training.builtin.data.split_reader import class_values, place_of
from datapipe.training.builtin.evaluation.scoring import check_context


def given_inputs(
    spec: DataSpec, count: int, label: int | None, length: int | None, condition: ArrayLike | None
) -> dict[str, np.ndarray]:
    """A row for each sample, of those arguments of `Run.sample` that are not None."""
    inputs = {}
    if label is not None:
        if label not in spec.classes:
            known = f"The classes are {spec.classes}." if spec.label else "It was trained without a label."
            raise UsageError(f"The model has no class {label!r}. {known}")
        inputs["labels"] = np.full(count, label, np.int64)
    if length is not None:
        if not spec.has_lengths:
            raise UsageError(f"{spec.field} has a fixed shape, so its samples take no length. Leave it out.")
        inputs["lengths"] = np.full(count, check_int("length", length), np.int32)
    if condition is not None:
        if spec.condition is None:
            raise UsageError("The model was trained without a condition. Leave it out.")
        inputs["conditions"] = _conditions(spec.condition, count, condition)
    return inputs


def inputs_like(spec: DataSpec, records: Records) -> dict[str, np.ndarray]:
    """Those of each record, in the order of their ids."""
    rows = {name: records.column(name) for name in ("record_id", *spec.fields[1:])}
    check_context(rows, spec, place_of(records))
    inputs = {}
    if spec.label is not None:
        inputs["labels"] = class_values(rows, spec.label, place_of(records))
    if spec.condition is not None:
        inputs["conditions"] = rows[spec.condition.field].astype(np.float32)
    if spec.has_lengths:
        inputs["lengths"] = records.lengths_of(spec.field).astype(np.int32)
    return inputs


def _conditions(spec: ConditionSpec, count: int, condition: ArrayLike) -> np.ndarray:
    try:
        values = np.asarray(condition, np.float32)
    except (TypeError, ValueError):
        values = np.array([np.nan], np.float32)
    if not np.isfinite(values).all():
        raise UsageError(f"The condition must be finite numbers, not {condition!r}.")
    if values.size == spec.size:
        return np.repeat(values.reshape(1, *spec.shape), count, 0)
    if values.shape[:1] == (count,) and values.size == count * spec.size:
        return values.reshape(count, *spec.shape)
    raise UsageError(
        f"The condition {spec.field} has {spec.size} value(s), and {values.size} were given. Give one condition "
        f"for all samples, or from Python one for each of the {count:,}."
    )
