"""Trying compression on a few records, to choose the fields for `--compress` or to suggest the flag."""

import numpy as np

from datapipe._core.ragged import Column, Ragged
from datapipe.format.compression import choose_compressed, compressed_share
from datapipe.format.schema import Schema
from datapipe.sources.slab import Slab
from datapipe.sources.source import Source

_SAMPLED_TASKS = 8
_SAMPLE_BYTES, _SAMPLE_RECORDS = 512 << 10, 120  # from each slab


def share_if_compressed(slab: Slab) -> float:
    """About what `--compress` would leave of the size of these records."""
    return compressed_share(slab.schema, _sample_of(slab).columns)


def compressed_where_it_gains(source: Source) -> Schema:
    """Decides from a few records of each of several tasks, which are the same on every runner."""
    count = min(source.task_count, _SAMPLED_TASKS)
    samples = []
    for number in range(count):
        slabs = source.read(source.task_count * number // count, skip_bad_records=True)
        slab = next(filter(len, slabs), None)
        if slab is not None:
            samples.append(_sample_of(slab))
    if not samples:
        return source.schema
    columns = {name: _joined([slab.columns[name] for slab in samples]) for name in source.schema.names}
    return choose_compressed(source.schema, columns)


def _sample_of(slab: Slab) -> Slab:
    """The records at evenly spaced bytes, since long records decide a dataset's size."""
    ends = np.cumsum(slab.record_sizes())
    count = int(np.clip(_SAMPLE_BYTES * len(slab) // ends[-1], 1, _SAMPLE_RECORDS))
    places = (2 * np.arange(count) + 1) * ends[-1] // (2 * count)
    return slab.select(np.unique(ends.searchsorted(places, side="right")))


def _joined(columns: list[Column]) -> Column:
    ragged = [column for column in columns if isinstance(column, Ragged)]
    if ragged:
        return Ragged.of_arrays([row for column in ragged for row in column.rows()])
    return np.concatenate([column for column in columns if isinstance(column, np.ndarray)])
