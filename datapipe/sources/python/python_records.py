"""The three forms that `datapipe.write` takes: an iterable of dicts, a dict of arrays, and stored records."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from datapipe.dataset.mixed_fields import batch_layout
from datapipe.dataset.records import Records, record_set_of
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import Schema
from datapipe.planning.sampler import Sampler
from datapipe.sources.python.spool import SpoolWriter
from datapipe.sources.source import SLAB_BYTES

PythonRecords = Iterable[Mapping[str, Any]] | Mapping[str, Any] | Records

_MOST_ROWS_AT_ONCE = 4096
_FORMS = "Give an iterable of dicts, a dict that has an array for each field, or records from open_records."


def check_form(records: object) -> None:
    """Raises for what can hold no records, without reading any."""
    if isinstance(records, str | bytes | os.PathLike):
        raise UsageError(f"write takes records, and not a path. For files, use datapipe.convert. {_FORMS}")
    if isinstance(records, np.ndarray) and records.dtype != object:
        raise UsageError('An array needs a name to become a field. Give a dict, as in {"x": array}.')
    if not isinstance(records, Iterable) and not hasattr(records, "__getitem__"):
        raise UsageError(f"A {type(records).__name__} holds no records. {_FORMS}")


def schema_of_view(records: Records, say: Callable[[str], None]) -> Schema:
    """Raises for a mixture whose parts no one schema describes."""
    parts, schema = record_set_of(records).used_parts, records.schema
    for part in parts[1:]:
        for name in schema.names:
            if batch_layout(part, [name]) != batch_layout(parts[0], [name]):
                raise UsageError(
                    f"{name} has another shape, alignment or strand pairs in {part} than in {parts[0]}, and a "
                    "dataset has one of each. Write each part as a dataset of its own."
                )
    left_out = {name for part in parts for name in part.schema.names} - set(schema.names)
    if left_out:
        say(f"Left out, since not all parts have them alike: {', '.join(sorted(left_out))}.")
    return schema


def has_repeats(records: PythonRecords) -> bool:
    """Whether the records are a view in which some come more than once."""
    weights = record_set_of(records).weights if isinstance(records, Records) else None
    return weights is not None and bool(weights.times.max() > 1)


def feed(writer: SpoolWriter, records: PythonRecords, seed: int) -> None:
    """Hands the writer all records, in their order."""
    if isinstance(records, Mapping):
        for columns in _slices(dict(records)):
            writer.add_columns(columns)
        return
    if isinstance(records, Records):
        records = _one_epoch(records, seed)
    for record in records:
        writer.add(record)


def _one_epoch(records: Records, seed: int) -> Iterator[Mapping[str, Any]]:
    """Each record as often as its weight says, with the fields that all parts of a mixture have."""
    times, weights = np.ones(len(records), np.int32), record_set_of(records).weights
    if weights is not None:
        alike = np.zeros(len(records), np.int64)
        times = Sampler(weights, alike, alike, seed).times(epoch=0)
    if not times.any():
        return
    names = records.schema.names
    for record, count in zip(records.select(times > 0), times[times > 0]):
        for _ in range(count):
            yield {name: record[name] for name in names}


def _slices(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A few MB at a time, since an array on disk is slow to read row by row and may not fit in memory."""
    count = _count_rows(columns)
    if not count:
        return
    first = {name: values[:1] for name, values in columns.items()}
    yield first
    row_bytes = sum(getattr(values, "nbytes", 1) for values in first.values())
    rows = min(max(SLAB_BYTES // max(row_bytes, 1), 1), _MOST_ROWS_AT_ONCE)
    for start in range(1, count, rows):
        yield {name: values[start : start + rows] for name, values in columns.items()}


def _count_rows(columns: Mapping[str, Any]) -> int:
    counts = {}
    for name, values in columns.items():
        is_column = hasattr(values, "__getitem__") and not isinstance(values, str | bytes | Mapping)
        if not is_column or getattr(values, "ndim", 1) == 0:
            raise UsageError(
                f"{name} is a single {type(values).__name__}, and not an array or a list with a value for each "
                "record. To write one record, put its dict in a list."
            )
        if hasattr(values, "toarray"):
            raise UsageError(
                f"{name} is a sparse matrix. Give {name}.toarray(), or a dict for each row with its data and indices."
            )
        counts[name] = len(values)
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
        raise DataError(
            f"The arrays differ in their number of records: {listed}. Give each one value for a record."
        )
    return max(counts.values(), default=0)
