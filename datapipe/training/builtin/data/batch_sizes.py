"""The shapes of the batches that the built-in models read."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from datapipe.batching import Buckets
from datapipe.dataset.records import Records
from datapipe.errors import UsageError
from datapipe.format.schema import Field

_VALUES_PER_READ = 1 << 16
_SHAPES_PER_READ = 8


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
    for length, count in zip(shapes.lengths, _counts(lengths, shapes)):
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
    sizes = [min(max(positions // length, 1), rows) for length in shapes.lengths]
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
    buckets = np.searchsorted(shapes.lengths[:-1], lengths)
    return np.maximum(np.bincount(buckets, minlength=len(shapes.lengths)), 1).tolist()


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
