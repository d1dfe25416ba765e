"""The three forms that `datapipe.write` takes: an iterable of dicts or tables, one table, and stored records."""

import operator
import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from datapipe.dataset.mixed_fields import batch_layout
from datapipe.dataset.records import Records, record_set_of
from datapipe.errors import UsageError
from datapipe.format.schema import Schema
from datapipe.planning.sampler import Sampler
from datapipe.sources.python.record_checker import check_count
from datapipe.sources.python.spool import SpoolWriter
from datapipe.sources.python.tables import columns_of, slices_of

PythonRecords = Iterable[Mapping[str, Any]] | Mapping[str, Any] | Records | Any
"""`Any` stands for the tables of other libraries."""

_FORMS = (
    "Give an iterable of dicts, a dict that has an array for each field, a DataFrame, an Arrow table, a Zarr "
    "group, or records from open_records."
)


def check_form(records: object) -> None:
    """Raises for what can hold no records, without reading any."""
    if isinstance(records, str | bytes | os.PathLike):
        raise UsageError(f"write takes records, and not a path. For files, use datapipe.convert. {_FORMS}")
    dtype = getattr(records, "dtype", None)
    if dtype is not None and getattr(dtype, "kind", None) not in ("O", "V"):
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
    if not isinstance(records, Records):
        return False
    record_set = record_set_of(records)
    if record_set.weights is not None and record_set.weights.times.max() > 1:
        return True
    ids_in_split = defaultdict(list)
    for part, _, ids in record_set.by_part():
        ids_in_split[part.fingerprint].append(ids)
    shared = [np.concatenate(ids) for ids in ids_in_split.values() if len(ids) > 1]
    return any(len(np.unique(ids)) < len(ids) for ids in shared)


def feed(writer: SpoolWriter, records: PythonRecords, seed: int) -> None:
    """Hands the writer all records, in their order."""
    if isinstance(records, Records):
        records = _one_epoch(records, seed)
    elif _feed_table(writer, records):
        return
    else:
        check_count(operator.length_hint(records))
    for item in records:
        if isinstance(item, Mapping) or not _feed_table(writer, item):
            writer.add(item)


def _feed_table(writer: SpoolWriter, table: object) -> bool:
    """Returns False if it is no table."""
    columns = columns_of(table)
    if columns is None:
        return False
    for piece in slices_of(columns):
        writer.add_columns(piece)
    return True


def _one_epoch(records: Records, seed: int) -> Iterator[Mapping[str, Any]]:
    """Each record as often as its weight says, with the fields that all parts of a mixture have."""
    record_set = record_set_of(records)
    times = np.ones(len(records), np.int32)
    if record_set.weights is not None:
        alike = np.zeros(len(records), np.int64)
        times = Sampler(record_set.weights, alike, alike, seed).times(epoch=0)
    if not times.any():
        return
    check_count(int(times.sum(dtype=np.int64)))
    names = records.schema.names
    for record, count in zip(Records(record_set.unweighted()).select(times > 0), times[times > 0]):
        for _ in range(count):
            yield {name: record[name] for name in names}
