"""Looks at a split before training: the range, classes, condition and layout of its field."""

from dataclasses import dataclass, replace

import numpy as np

from datapipe.dataset.records import Records
from datapipe.errors import DataError, UsageError
from datapipe.training.builtin.data.conditions import ConditionSpec
from datapipe.training.builtin.data.data_spec import SEQUENCE, DataSpec, layout_by_shape
from datapipe.training.builtin.data.split_reader import (
    Rows,
    check_finite,
    class_values,
    lengths_in,
    place_of,
    read_rows,
)

# Ranges and base frequencies come from a random part of a large split. Labels and conditions are read in full.
_SURVEYED_VALUES = 1 << 27
_EXAMPLE_VALUES = 1 << 23
_LENGTH_QUANTILES = 256
_MAX_CLASSES = 1000
_SHORTEST_SIGNAL = 32


@dataclass(frozen=True)
class Examples:
    """Some of the records of a field of numbers, chosen at random.

    Attributes:
        values: `[records, *shape]`; or, if the length varies, the records end to end along the first axis.
        lengths: Of each record's first axis, if that varies.
    """

    values: np.ndarray
    lengths: np.ndarray | None = None


def survey(
    records: Records, field: str, label: str | None, condition: str | None, max_length: int | None
) -> tuple[DataSpec, Examples | None]:
    """Returns the field's spec, still without preprocessing, and examples unless it is DNA."""
    place, found = place_of(records), records.schema[field]
    values = _ValueSurvey(field, found.kind == "dna", found.variable, place)
    contexts = _ContextSurvey(label, condition, place)
    names = [name for name in (field, label, condition) if name is not None]
    for rows in read_rows(records, names, max_length):
        contexts.add(rows)
        if values.seen <= _SURVEYED_VALUES:
            values.add(rows)
        elif names == [field]:
            break
    values.check()

    spec = DataSpec(
        field=field,
        dna=found.kind == "dna",
        dtype=found.dtype,
        shape=list(found.shape),
        layout=SEQUENCE if found.kind == "dna" or found.variable else layout_by_shape(list(found.shape)),
        low=values.low,
        high=values.high,
        base_counts=values.id_counts[1:].tolist() if found.kind == "dna" else [],
        lengths=[],
        label=label,
        classes=sorted(contexts.classes),
        condition=contexts.condition_spec(),
    )
    if spec.has_lengths:
        spec = replace(spec, lengths=_length_quantiles(records.lengths_of(field), max_length))
    return spec, None if spec.dna else values.examples()


def looks_like_signal(records: np.ndarray) -> bool:
    """Whether `[records, length]` or `[records, length, channels]` are windows cut from a longer signal.

    Neighbours are then alike, and no position differs from the others in its mean or its spread.
    """
    if records.ndim not in (2, 3) or len(records) < 2:
        return False
    x = records.reshape(*records.shape[:2], -1).astype(np.float64)
    if x.shape[1] < max(_SHORTEST_SIGNAL, 8 * x.shape[2]) or not x.std((0, 1)).all():
        return False
    x = (x - x.mean((0, 1))) / x.std((0, 1))
    allowed = 0.25 + 1 / np.sqrt(len(x))
    alike = np.mean(x[:, 1:] * x[:, :-1]) > 0.3
    return bool(alike and x.mean(0).std() < allowed and x.std(0).std() < allowed)


class _ValueSurvey:
    """Gathers what is needed of the field that is learnt."""

    def __init__(self, field: str, dna: bool, variable: bool, place: str) -> None:
        self._field, self._dna, self._variable, self._place = field, dna, variable, place
        self.low, self.high, self.seen = np.inf, -np.inf, 0
        self.id_counts = np.zeros(6, np.int64)
        self._examples: list[np.ndarray] = []
        self._lengths: list[np.ndarray] = []

    def add(self, rows: Rows) -> None:
        values = rows[self._field]
        if self._variable:
            lengths = lengths_in(rows, self._field)
            values = values[np.arange(values.shape[1]) < lengths[:, None]]
        if not values.size:
            return
        if self._dna:
            self.id_counts += np.bincount(values.ravel(), minlength=6)
        else:
            check_finite(rows, self._field, self._place)
            if self.seen < _EXAMPLE_VALUES:
                self._examples.append(values)
                if self._variable:
                    self._lengths.append(lengths)
        self.low, self.high = min(self.low, float(values.min())), max(self.high, float(values.max()))
        self.seen += values.size

    def check(self) -> None:
        if not self.seen or (self._dna and not self.id_counts[1:].any()):
            raise DataError(f"{self._place}: {self._field} is empty in every record. Choose another field.")
        _check_resolution(self.low, self.high, self._field, self._place)

    def examples(self) -> Examples:
        return Examples(
            np.concatenate(self._examples), np.concatenate(self._lengths) if self._variable else None
        )


class _ContextSurvey:
    """Gathers the classes, and some conditions of each class."""

    def __init__(self, label: str | None, condition: str | None, place: str) -> None:
        self._label, self._condition, self._place = label, condition, place
        self.classes: set[int] = set()
        self._conditions: list[np.ndarray] = []
        self._labels: list[np.ndarray] = []
        self._kept_values = 0

    def add(self, rows: Rows) -> None:
        labels = np.zeros(len(rows["record_id"]), np.int64)
        new = np.zeros(len(labels), bool)
        if self._label is not None:
            labels = class_values(rows, self._label, self._place)
            new = ~np.isin(labels, list(self.classes))
            self.classes.update(labels[new].tolist())
            if len(self.classes) > _MAX_CLASSES:
                raise UsageError(
                    f"{self._label} has over {_MAX_CLASSES:,} different values, too many for classes. If it is a "
                    f"quantity, pass --condition {self._label} in place of --label."
                )
        if self._condition is not None:
            check_finite(rows, self._condition, self._place)
            kept = new | (self._kept_values < _EXAMPLE_VALUES)
            self._conditions.append(rows[self._condition][kept])
            self._labels.append(labels[kept])
            self._kept_values += self._conditions[-1].size

    def condition_spec(self) -> ConditionSpec | None:
        if self._condition is None:
            return None
        values = np.concatenate(self._conditions)
        for column in values.reshape(len(values), -1).T:
            _check_resolution(float(column.min()), float(column.max()), self._condition, self._place)
        places = np.unique(np.concatenate(self._labels), return_inverse=True)[1]
        # Rows come bucket by bucket, and a condition may depend on the length.
        order = np.random.default_rng(0).permutation(len(values))
        return ConditionSpec.fit(self._condition, values[order], places[order])


def _check_resolution(low: float, high: float, field: str, place: str) -> None:
    if 0 < high - low < 16 * np.spacing(np.float32(max(abs(low), abs(high)))):
        raise DataError(
            f"{place}: {field} runs from {low!r} to {high!r}, which float32 can hardly tell apart. Subtract the "
            "offset in the source, and convert it again."
        )


def _length_quantiles(lengths: np.ndarray, max_length: int | None) -> list[int]:
    lengths = np.minimum(lengths[lengths > 0], max_length or lengths.max())
    places = (np.arange(_LENGTH_QUANTILES) + 0.5) / _LENGTH_QUANTILES
    return np.quantile(lengths, places, method="inverted_cdf").astype(int).tolist()
