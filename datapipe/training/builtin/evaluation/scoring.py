"""Runs a model over the rows of a split."""

import collections
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from datapipe.dataset.records import Records
from datapipe.errors import DataError
from datapipe.training.builtin.data.data_spec import DataSpec
from datapipe.training.builtin.data.split_reader import (
    Rows,
    check_finite,
    class_values,
    place_of,
    read_rows,
    refuse,
)
from datapipe.training.builtin.field_roles import check_fields
from datapipe.training.builtin.models.model import Model
from datapipe.training.noise import Noise
from datapipe.training.objective import row_weights

_METRIC_NOISE, _SCORE_NOISE = -6, -7
_SCORE_DRAWS = 4


def check_like_training(model: str, spec: DataSpec, records: Records) -> None:
    """Raises unless the records have the fields that the model was trained with."""
    place, found = place_of(records), records.schema[spec.field]
    same_shape = found.kind == "array" and list(found.shape) == spec.shape
    same_sort = ("float" not in found.dtype) == spec.whole_numbers
    if not (found.kind == "dna" if spec.dna else same_shape and same_sort):
        learnt = "DNA" if spec.dna else f"{spec.dtype} {spec.shape}"
        raise DataError(
            f"{place}: {found.name} is {found.describe()}, and the model learnt {learnt}. Convert it like the "
            "training data."
        )
    check_fields(model, records.schema, spec.field, spec.label, spec.condition_field)
    if (
        spec.condition is not None
        and list(records.schema[spec.condition.field].shape) != spec.condition.shape
    ):
        raise DataError(
            f"{place}: {spec.condition.field} is {records.schema[spec.condition.field].describe()}, and the "
            f"model's condition has the shape {spec.condition.shape}. Convert it like the training data."
        )


def check_context(rows: Rows, spec: DataSpec, place: str) -> None:
    """Raises for a label or a condition that the model cannot be given."""
    if spec.condition is not None:
        check_finite(rows, spec.condition.field, place)
    if spec.label is not None:
        values = class_values(rows, spec.label, place)
        new = ~np.isin(values, spec.classes)
        if new.any():
            first = values[new][rows["record_id"][new].argmin()]
            remedy = "Train on a split that has every class."
            refuse(rows, new, place, f"{spec.label} is {first}, a class that training never saw. {remedy}")


def checked_rows(records: Records, spec: DataSpec, options: Mapping[str, Any]) -> Iterator[Rows]:
    place = place_of(records)
    for rows in read_rows(records, spec.fields, options.get("max_length")):
        check_context(rows, spec, place)
        if not spec.dna:
            check_finite(rows, spec.field, place)
        yield rows


class MetricMeans:
    """The means of a model's metrics over the positions of all rows that are added."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._totals: dict[str, float] = collections.defaultdict(float)
        self.positions = 0.0

    def add(self, rows: Rows) -> dict[str, np.ndarray]:
        """Returns the metrics of each row, which are 0 for an empty one."""
        batch = as_tensors(rows)
        weights = row_weights(self._model, batch).numpy()
        metrics = self._model.metrics(batch, Noise([0, _METRIC_NOISE], batch["record_id"]))
        by_row = {name: np.where(weights > 0, values, 0.0) for name, values in metrics.items()}
        for name, values in by_row.items():
            self._totals[name] += float(np.sum(values * weights, dtype=np.float64))
        self.positions += float(weights.sum(dtype=np.float64))
        return by_row

    def means(self) -> dict[str, float]:
        return {name: total / self.positions for name, total in self._totals.items()}


def record_scores(model: Model, all_rows: Iterable[Rows], record_count: int) -> np.ndarray:
    """`float32 [records]` by record id: the mean typicality over all windows of each. It is NaN for an empty one."""
    totals, positions = np.zeros(record_count), np.zeros(record_count)
    draws = _SCORE_DRAWS if model.noisy_typicality else 1
    for rows in all_rows:
        batch = as_tensors(rows)
        weights = row_weights(model, batch).numpy()
        # All records get the same noise, so that a score depends on nothing but the record.
        same = np.zeros(len(weights), np.int32)
        scores = [model.typicality(batch, Noise([draw, _SCORE_NOISE], same)) for draw in range(draws)]
        np.add.at(totals, rows["record_id"], np.where(weights > 0, np.mean(scores, 0), 0.0) * weights)
        np.add.at(positions, rows["record_id"], weights)
    return np.divide(totals, positions, out=np.full(record_count, np.nan), where=positions > 0).astype(
        np.float32
    )


def as_tensors(rows: Rows) -> dict[str, tf.Tensor]:
    return {key: tf.constant(value) for key, value in rows.items()}
