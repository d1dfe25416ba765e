"""HDF5 as a source: fields that lie in rows, fields that lie in groups, or both."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import h5py
import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.errors import DataError
from datapipe.format.schema import MAX_RECORD_BYTES, Schema
from datapipe.sources.file_reader import SLAB_BYTES, SLAB_ROWS, Description, Reading, too_large
from datapipe.sources.hdf5 import conventions
from datapipe.sources.hdf5.access import check_readable, lookup, open_hdf5, stored
from datapipe.sources.hdf5.chunks import RowReader
from datapipe.sources.hdf5.groups import GroupFields
from datapipe.sources.hdf5.rows import RowField
from datapipe.sources.syntax import FieldSpec, unescape
from datapipe.sources.values.findings import Findings


def _is_single(file: h5py.File, path: str, spec: FieldSpec) -> bool:
    """Whether a path without wildcards has one value, which all the groups of the file then share."""
    node = lookup(file, path, unescape(spec.path))
    if node is not None and spec.attribute is not None:
        name = stored(unescape(spec.attribute))
        node = node.attrs.get_id(name) if name in node.attrs else None
    return not spec.offsets and getattr(node, "shape", None) == ()


def _bind(
    file: h5py.File, path: str, specs: Sequence[FieldSpec]
) -> tuple[list[RowField], GroupFields | None]:
    readers: dict[tuple[str, int], RowReader] = {}  # columns of one table share a reader
    grouped = any(spec.wildcards for spec in specs)
    wild = [spec for spec in specs if spec.wildcards or (grouped and _is_single(file, path, spec))]
    rows = [RowField(file, path, spec, readers) for spec in specs if spec not in wild]
    return rows, GroupFields(file, path, wild) if wild else None


def describe(path: str, specs: Sequence[FieldSpec]) -> Description:
    with open_hdf5(path) as file:
        rows, groups = _bind(file, path, specs)
        counts = {field.spec.place: field.count for field in rows}
        if groups:
            counts[next(spec for spec in specs if spec.wildcards).place] = len(groups)
        if len(set(counts.values())) > 1:
            raise DataError(
                f"{path}: the fields have different numbers of records: "
                + ", ".join(f"{place} has {count:,}" for place, count in counts.items())
                + ". Leave out what is not per record, or add axis=-1 where records lie along the last axis."
            )
        description = Description([], next(iter(counts.values())), 0)
        for field in rows:
            field.describe(description)
            data = field.reader.data
            if isinstance(data, h5py.Dataset) and (names := conventions.categories_of(data)) is not None:
                # With their names in the schema, codes that mean different things in two files are refused.
                check_readable(names, path)
                description.fields[-1] = replace(description.fields[-1], enum=conventions.enum_of(names))
        if groups:
            groups.describe(description)
        if rows and groups:
            description.notices.append(
                f"Rows of {rows[0].spec.place} are paired with groups in natural order: "
                f"{', '.join(groups.names(0, 3))}, ..."
            )
        order = [spec.name for spec in specs]
        description.fields.sort(key=lambda field: order.index(field.name))
        _plan_chunks(description, rows)
        return description


def _plan_chunks(description: Description, rows: list[RowField]) -> None:
    """Tasks follow the heaviest chunks, and are long enough that straddling the others costs little."""
    readers = {id(field.reader): field for field in rows}.values()
    heaviest = max(
        (f for f in readers if not f.spec.offsets), key=lambda f: f.reader.band_bytes, default=None
    )
    description.chunk_rows = heaviest.reader.band_rows if heaviest else 1
    straddled = sum(
        field.reader.band_bytes
        for field in readers
        if field.spec.offsets or description.chunk_rows % field.reader.band_rows
    )
    description.least_rows = max(4 * straddled * (description.count or 0) // max(description.size, 1), 1)


def read(
    path: str, specs: Sequence[FieldSpec], schema: Schema, start: int, stop: int | None
) -> Iterator[Reading]:
    assert stop is not None
    with open_hdf5(path) as file:
        rows, groups = _bind(file, path, specs)
        for window in range(start, stop, SLAB_ROWS):
            end = min(window + SLAB_ROWS, stop)
            sizes = [field.sizes(window, end) for field in rows]
            filled = offsets_of(sum(sizes, np.zeros(end - window, np.int64)))
            at = 0
            while window + at < end:
                count = max(int(filled.searchsorted(filled[at] + SLAB_BYTES, side="right")) - 1 - at, 1)
                reading = Reading(window + at, count, {}, {spec.name: Findings() for spec in specs})
                if groups:
                    groups.read(reading, schema)
                for field, size in zip(rows, sizes):
                    if size[at] > MAX_RECORD_BYTES:
                        reading.findings[field.spec.name].reject(0, too_large(int(size[at])))
                    else:
                        field.read(reading, stop)
                yield reading
                at += reading.count
