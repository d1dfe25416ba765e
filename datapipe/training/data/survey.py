"""Reads a split before training: the shapes of its batches, and the range, classes and layout of its field."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np

from datapipe.batching import Buckets, shapes_of
from datapipe.dataset.records import Records, record_set_of
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import Field
from datapipe.reading.batches import window_for_store
from datapipe.reading.readers import numpy_batches
from datapipe.training.data.spec import SEQUENCE, ConditionSpec, DataSpec, layout_by_shape

_VALUES_PER_READ = 1 << 16
_SHAPES_PER_READ = 8
Rows = Mapping[str, np.ndarray]
# Ranges and base frequencies come from a random part of a large split. Labels and conditions are read in full.
_SURVEYED_VALUES = 1 << 27
_EXAMPLE_VALUES = 1 << 23
_LENGTH_QUANTILES = 256
_MAX_CLASSES = 1000
_SHORTEST_SIGNAL = 32


def has_lengths(field: Field) -> bool:
    """Whether a field's batches are sized by positions, and not by rows."""
    return field.kind == "dna" or field.variable


def training_batches(
    records: Records, field: str, options: Mapping[str, Any], replicas: int, substeps: int, default_rows: int
) -> Buckets | int:
    """Global batches that give each of `substeps` slices the size that the options ask for."""
    rows = options["batch_size"]
    if rows is not None and rows % replicas:
        raise UsageError(
            f"--batch-size {rows} cannot be shared among {replicas} replicas. Use a multiple of that."
        )
    # Even for one replica, so that a run sees the same batches on one and on two, and can move between them.
    multiple = math.lcm(replicas, 2)
    if not has_lengths(records.schema[field]):
        return substeps * (rows or _round_up(default_rows, multiple))

    lengths = records.lengths_of(field)
    # A bucket with fewer records than substeps never reaches the last of them, the generator's. This limit
    # keeps over half of the records in buckets that do.
    most = min(options["max_shapes"], max(len(records) // (2 * substeps), 1))
    shapes = _fit_shapes(records, field, options["max_length"], most, "crop")
    sizes = []
    for length, count in zip(shapes_of(shapes).lengths[0], _counts(lengths, shapes)):
        fitting = max(options["tokens_per_batch"] // length // multiple, 1) * multiple
        # More rows than a bucket has records would only be filler.
        needed = _round_up(count, multiple * substeps) // substeps
        sizes.append(substeps * (rows or min(fitting, needed)))
    return _resized(records, field, shapes, sizes)


def reading_batches(records: Records, field: str, max_length: int | None) -> Buckets | int:
    """Batches of a modest size that hold every value of `field` once."""
    found = records.schema[field]
    if not has_lengths(found):
        return min(max(_VALUES_PER_READ // math.prod(found.unit_shape), 1), len(records))
    shapes = _fit_shapes(records, field, max_length, _SHAPES_PER_READ, "split")
    positions = _VALUES_PER_READ // (math.prod(found.unit_shape) if found.variable else 1)
    rows = len(records) if shapes.too_long == "error" else _VALUES_PER_READ
    sizes = [min(max(positions // length, 1), rows) for length in shapes_of(shapes).lengths[0]]
    return _resized(records, field, shapes, sizes)


def check_max_length(records: Records, field: str, max_length: int | None) -> None:
    """Raises if records would have to be cut, and cannot be."""
    if max_length is None or max_length >= records.lengths_of(field).max():
        return
    if not records.schema[field].variable:
        raise UsageError(f"--max-length cuts variable-length records, and {field} is not. Leave it out.")
    if field != records.schema.length_field:
        raise UsageError(
            f"--max-length cuts the dataset's length field, which {field} is not. Leave it out, or convert "
            f"with --length-field {field}."
        )


def _fit_shapes(records: Records, field: str, limit: int | None, most: int, too_long: str) -> Buckets:
    """The buckets' lengths; their batch sizes are still to be set."""
    lengths = records.lengths_of(field)
    if limit is not None and (limit >= lengths.max() or field != records.schema.length_field):
        limit = None
    return Buckets.fit(
        lengths,
        max_shapes=most if _plans_by(records, field) else 1,
        tokens_per_batch=int(lengths.max()) + 8,
        length_multiple=8 if records.schema[field].variable else 1,
        max_length=limit,
        too_long="error" if limit is None else too_long,
        top_up=False,
    )


def _plans_by(records: Records, field: str) -> bool:
    """Whether the reader sorts records into buckets by the lengths of `field`."""
    schema = records.schema
    return field == (schema.length_field or next(found.name for found in schema if found.kind == "dna"))


def _resized(records: Records, field: str, shapes: Buckets, sizes: list[int]) -> Buckets | int:
    if not _plans_by(records, field):
        return sizes[0]
    return Buckets(shapes.lengths, sizes, max_length=shapes.max_length, too_long=shapes.too_long)


def _counts(lengths: np.ndarray, shapes: Buckets) -> list[int]:
    buckets = np.searchsorted(shapes_of(shapes).lengths[0][:-1], lengths)
    return np.maximum(np.bincount(buckets, minlength=len(shapes.lengths)), 1).tolist()


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def place_of(records: Records) -> str:
    """The dataset and the split, for messages."""
    part = record_set_of(records).parts[0]
    return f"{part.folder}: {part.name}"


def read_rows(records: Records, fields: Sequence[str], max_length: int | None) -> Iterator[Rows]:
    """Every record once, in a fixed random order and without filler rows.

    The first of `fields` is the one that is learnt. Beyond `max_length` it comes as several windows.
    """
    batching = reading_batches(records, fields[0], max_length)
    window = window_for_store(records)
    for batch in numpy_batches(records, batching=batching, fields=fields, shuffle_window=window):
        if batch["row_mask"].any():
            yield {key: value[batch["row_mask"]] for key, value in batch.items()}


def lengths_in(rows: Rows, field: str) -> np.ndarray:
    """The size of the field's first axis in each row, without padding."""
    if f"{field}_length" in rows:
        return rows[f"{field}_length"]
    return np.full(len(rows[field]), rows[field].shape[1], np.int32)


def class_values(rows: Rows, label: str, place: str) -> np.ndarray:
    """`int64 [rows]`: each label as a number, or as the place of the 1 in a one-hot vector."""
    values = rows[label].reshape(len(rows[label]), -1)
    remedy = f"For real numbers, pass --condition {label} in place of --label."
    if values.shape[1] > 1:
        one_hot = ((values == 0) | (values == 1)).all(1) & ((values == 1).sum(1) == 1)
        if not one_hot.all():
            refuse(rows, ~one_hot, place, f"{label} is not a one-hot vector, so it names no class. {remedy}")
        return values.argmax(1)
    check_finite(rows, label, place)
    whole = values[:, 0] == np.round(values[:, 0].astype(np.float64))
    if not whole.all():
        refuse(rows, ~whole, place, f"{label} is not a whole number, so it names no class. {remedy}")
    return values[:, 0].astype(np.int64)


def check_finite(rows: Rows, field: str, place: str) -> None:
    """What float32 cannot hold would be infinite in the model, so it is refused too."""
    values = rows[field].reshape(len(rows[field]), -1)
    finite = np.abs(values.astype(np.float64)).max(1, initial=0) <= np.finfo(np.float32).max
    if not finite.all():
        refuse(
            rows,
            ~finite,
            place,
            f"{field} holds a non-finite value (NaN or infinite). Leave such records out, as with "
            "datapipe.write(records.select(mask), folder), or choose another field.",
        )


def refuse(rows: Rows, bad: np.ndarray, place: str, message: str) -> NoReturn:
    raise DataError(f"{place} record {rows['record_id'][bad].min()}: {message}")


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
        names=None if found.tracks is None else list(found.tracks),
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
