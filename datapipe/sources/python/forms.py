"""The forms that `datapipe.write` takes: an iterable of dicts or tables, one table, and stored records.

Each library's values become NumPy's, with their own dtype. A null becomes None or a masked value, so that it
makes a bad record. Only among floats is it NaN.
"""

import math
import operator
import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from datapipe._core.notices import notify
from datapipe._core.ragged import offsets_of
from datapipe.dataset.record_set import batch_layout
from datapipe.dataset.records import Records, as_records, record_set_of
from datapipe.dataset.windows import share_steps
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import MAX_RECORD_BYTES, Schema
from datapipe.planning.sampler import Sampler
from datapipe.sources.hdf5.readable import MissingValues, check_readable
from datapipe.sources.python.checker import check_count
from datapipe.sources.python.spool import SpoolWriter
from datapipe.sources.source import SLAB_BYTES, too_large

_MOST_ROWS_AT_ONCE = 4096
_MOST_CHUNK_BYTES = 256 << 20
PythonRecords = Iterable[Mapping[str, Any]] | Mapping[str, Any] | Records | Any
"""`Any` stands for the tables of other libraries."""
_FORMS = (
    "Give an iterable of dicts, a dict that has an array for each field, a DataFrame, an Arrow table, a Zarr "
    "group, or records from open_records."
)


def check_form(records: object) -> None:
    """Raises for what can hold no records, without reading any."""
    if isinstance(records, Records):
        as_records(records, "train")
    if isinstance(records, str | bytes | os.PathLike):
        raise UsageError(f"write takes records, and not a path. For files, use datapipe.convert. {_FORMS}")
    dtype = getattr(records, "dtype", None)
    if dtype is not None and getattr(dtype, "kind", None) not in ("O", "V"):
        raise UsageError('An array needs a name to become a field. Give a dict, as in {"x": array}.')
    if not isinstance(records, Iterable) and not hasattr(records, "__getitem__"):
        raise UsageError(f"A {type(records).__name__} holds no records. {_FORMS}")


def schema_of_view(records: Records) -> Schema:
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
        notify(f"Left out, since not all parts have them alike: {', '.join(sorted(left_out))}.")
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


def has_overlaps(records: PythonRecords) -> bool:
    """Whether the records are windows that share steps. A holdout keeps those of a genome together itself."""
    return isinstance(records, Records) and share_steps(record_set_of(records))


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
    for piece in _slices_of(columns):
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


def columns_of(table: Any) -> dict[str, Any] | None:
    """A table's columns by name, or None if it is no table. Nothing is read yet."""
    if isinstance(table, Mapping):
        return dict(table)
    if isinstance(table, np.ndarray):
        return {name: table[name] for name in table.dtype.names} if table.dtype.names else None
    if _is_a(table, "pandas", "DataFrame"):
        # An index of unnamed whole numbers only counts the rows. Any other holds values.
        has_values = any(table.index.names) or table.index.dtype.kind not in "iu"
        if has_values and not set(table.index.names) <= set(table.columns):
            table = table.reset_index(allow_duplicates=True)
        return _named(list(table.columns), [_from_pandas(values) for _, values in table.items()])
    if hasattr(table, "__arrow_c_stream__") and hasattr(table, "columns"):
        import pyarrow as pa

        table = pa.table(table)
        while any(map(pa.types.is_struct, table.schema.types)):
            table = table.flatten()
        return _named(table.column_names, table.columns)
    if _is_group(table):
        return {name: table[name] for name in sorted(table.keys())}
    return None


def _is_a(value: object, module: str, *kinds: str) -> bool:
    """Imports nothing: the caller has imported whichever library made the value."""
    return module in sys.modules and isinstance(value, tuple(getattr(sys.modules[module], k) for k in kinds))


def _is_group(value: object) -> bool:
    return hasattr(value, "keys") and not hasattr(value, "shape")


def _named(names: list[str], columns: list[Any]) -> dict[str, Any]:
    for name in names:
        if names.count(name) > 1:
            raise UsageError(f"Two columns are named {name}. Rename one.")
    return dict(zip(names, columns))


def _slices_of(columns: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """A few MB at a time, since an array on disk is slow to read row by row and may not fit in memory."""
    count = _common_rows(columns)
    if not count:
        return
    check_count(count)
    sizes = {name: _row_bytes(_from_pandas(values), count) for name, values in columns.items()}
    row_bytes = max(sum(sizes.values()), 1)
    if row_bytes > MAX_RECORD_BYTES:
        raise DataError(f"Record 0, field {max(sizes, key=sizes.__getitem__)}: {too_large(row_bytes)}.")
    columns = readable_columns(columns)
    rows = min(max(SLAB_BYTES // row_bytes, 1), _MOST_ROWS_AT_ONCE)
    read_rows = rows_at_once(columns, row_bytes, least=rows)
    for start in range(0, count, read_rows):
        stop = min(start + read_rows, count)
        block = {name: plain_rows(values, start, stop) for name, values in columns.items()}
        # The first record comes alone. It settles the types, by which the others can be taken in bulk.
        edges = sorted({0, int(start == 0), *range(rows, stop - start, rows), stop - start})
        for low, high in pairwise(edges):
            yield {name: values[low:high] for name, values in block.items()}


def readable_columns(columns: Mapping[str, Any]) -> dict[str, Any]:
    """Columns that can be sliced by position, and that lack no values."""
    for values in columns.values():
        if _is_a(values, "h5py", "Dataset"):
            _check_stored(values)
    return {name: _from_pandas(values) for name, values in columns.items()}


def rows_at_once(columns: Mapping[str, Any], row_bytes: int, least: int) -> int:
    """How many to read together. A chunk is inflated whole, whichever of its rows are read."""
    return max(least, min(max(map(_chunk_rows, columns.values())), _MOST_CHUNK_BYTES // row_bytes))


def count_rows(name: str, values: Any) -> int | None:
    """None if the values are no column."""
    is_column = hasattr(values, "__getitem__") and not isinstance(values, str | bytes)
    if not is_column or _is_group(values) or getattr(values, "ndim", 1) == 0:
        return None
    if hasattr(values, "toarray"):
        raise UsageError(
            f"{name} is a sparse matrix. Give {name}.toarray(), or a dict for each row with its data and indices."
        )
    return values.shape[0] if hasattr(values, "shape") else len(values)


def _common_rows(columns: Mapping[str, Any]) -> int:
    counts = {}
    for name, values in columns.items():
        count = count_rows(name, values)
        if count is None:
            raise UsageError(
                f"{name} is a single {type(values).__name__}, and not an array or a list with a value for each "
                "record. Give a dict of only such arrays; to write one record, put its dict in a list."
            )
        counts[name] = count
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
        raise DataError(
            f"The arrays differ in their number of records: {listed}. Give each one value for a record."
        )
    return max(counts.values(), default=0)


def _check_stored(dataset: Any) -> None:
    """h5py gives zeros for values that its file lacks."""
    try:
        check_readable(dataset, dataset.file.filename)
    except MissingValues as error:
        raise DataError(f"{error} To store the fill value, give dataset[:].") from None


def _row_bytes(values: Any, count: int) -> int:
    if hasattr(values, "shape") and hasattr(getattr(values, "dtype", None), "itemsize"):
        return math.prod(values.shape[1:]) * values.dtype.itemsize
    return getattr(values, "nbytes", 0) // count


def _chunk_rows(values: Any) -> int:
    chunks = getattr(values, "chunks", None)
    return chunks[0] if isinstance(chunks, tuple) and isinstance(chunks[0], int) else 1


def plain_rows(column: Any, start: int, stop: int) -> Any:
    """Some rows of a column, as a NumPy array or a list."""
    values = column[start:stop]
    if _is_a(values, "pyarrow", "ChunkedArray"):
        return _from_arrow(values.combine_chunks())
    if _is_a(values, "pyarrow", "Array"):
        return _from_arrow(values)
    return np.asanyarray(values) if hasattr(values, "__array__") else values


def _from_pandas(values: Any) -> Any:
    """Arrow keeps the dtype of a nullable column, where pandas's own way to NumPy would make floats of it."""
    if not _is_a(values, "pandas", "Series", "Index"):
        return values
    if isinstance(values.dtype, np.dtype) or _is_a(values.dtype, "pandas", "SparseDtype"):
        return values.to_numpy()
    if hasattr(values.dtype, "tz"):
        return values.array.tz_convert(None).to_numpy()  # in UTC
    import pyarrow as pa

    return pa.array(values.array)


def _from_arrow(array: Any) -> Any:
    import pyarrow as pa
    import pyarrow.compute as pc

    if pa.types.is_dictionary(array.type):
        return _from_arrow(array.dictionary_decode())
    if isinstance(array, pa.FixedShapeTensorArray) and not array.null_count:
        return array.to_numpy_ndarray()
    if isinstance(array, pa.ExtensionArray):
        return _from_arrow(array.storage)
    if pa.types.is_map(array.type):
        return [None if pairs is None else dict(pairs) for pairs in array.to_pylist()]
    if isinstance(array, pa.ListArray | pa.LargeListArray | pa.FixedSizeListArray):
        values = _from_arrow(array.flatten())
        if (
            isinstance(array, pa.FixedSizeListArray)
            and isinstance(values, np.ndarray)
            and not array.null_count
        ):
            return values.reshape(len(array), array.type.list_size, *values.shape[1:])
        edges = offsets_of(pc.list_value_length(array).fill_null(0).to_numpy()).tolist()
        nulls = array.is_null().to_pylist()
        return [None if null else values[start:stop] for null, (start, stop) in zip(nulls, pairwise(edges))]
    if array.null_count and (pa.types.is_integer(array.type) or pa.types.is_boolean(array.type)):
        filled = array.fill_null(pa.scalar(0).cast(array.type))
        return np.ma.array(_from_arrow(filled), mask=_from_arrow(array.is_null()))
    return array.to_numpy(zero_copy_only=False)
