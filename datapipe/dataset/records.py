"""Random access to the records of a split."""

import operator
import os
from collections.abc import Iterator
from typing import Any

import numpy as np

from datapipe.dataset.fetch.fetcher import Frames
from datapipe.dataset.stored_split import StoredSplit
from datapipe.format.schema import Schema
from datapipe.storage import locate

# Iterating fetches about this much at a time.
_FETCH_BYTES = 4 << 20
_MOST_FETCHED_RECORDS = 1024


def open_records(path: str | os.PathLike[str], split: str = "train") -> "Records":
    """Opens one split of a dataset, and reads its index. Records are read only when you ask for them.

    Args:
        path: the dataset's folder: local, `gs://` or `s3://`.
        split: the name of the split.

    Example:
        records = datapipe.open_records("reads")
        print(len(records), records.lengths.max(), records[0]["sequence"])
    """
    return Records(StoredSplit(locate(path), split))


class Records:
    """The records of a split by id, which is their order in the source. `open_records` gives them.

    `records[i]` is a dict of NumPy values: arrays unpadded, DNA as uint8 base ids and text as bytes.
    """

    def __init__(self, stored: StoredSplit) -> None:
        self._stored = stored

    def __repr__(self) -> str:
        fields = ", ".join(self.schema.names)
        return f"<{len(self):,} records of {fields} in {self._stored.folder}, {self._stored.name}>"

    @property
    def schema(self) -> Schema:
        """The fields of each record."""
        return self._stored.schema

    @property
    def lengths(self) -> np.ndarray:
        """int32 by record id, of the length field. Without one: the size of the first DNA field, or 1."""
        return self._stored.lengths

    def lengths_of(self, field: str) -> np.ndarray:
        """The size of a field's first axis in each record, as int32.

        Args:
            field: the name of any field.
        """
        return self._stored.lengths_of(field)

    @property
    def fingerprint(self) -> str:
        """A short text that changes whenever the split's stored records do."""
        return self._stored.fingerprint

    def source(self, index: int) -> dict[str, Any]:
        """Where a record came from: its `file`, its `row` there from 0, and its `group` if it has one.

        Args:
            index: the record's place among these records.
        """
        return self._stored.source(self._checked(index))

    def __len__(self) -> int:
        return len(self._stored)

    def __getitem__(self, index: int) -> dict[str, Any]:
        frames = self._stored.fetcher.fetch(np.array([self._checked(index)]))
        return next(self._decode(frames))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        fitting = _FETCH_BYTES * len(self) // self._stored.files.size
        count = min(max(fitting, 1), _MOST_FETCHED_RECORDS)
        for start in range(0, len(self), count):
            ids = np.arange(start, min(start + count, len(self)))
            yield from self._decode(self._stored.fetcher.fetch(ids))

    def _checked(self, index: int) -> int:
        number = operator.index(index)
        if not -len(self) <= number < len(self):
            raise IndexError(f"There is no record {number}: {self._stored.name} has {len(self):,}.")
        return number % len(self)

    def _decode(self, frames: Frames) -> Iterator[dict[str, Any]]:
        framing = self._stored.framing
        places = framing.variable_at(frames.starts, frames.lengths)
        for row, start in enumerate(frames.starts):
            lengths = iter(frames.lengths[row])
            record: dict[str, Any] = {}
            for field in self.schema:
                if field.variable:
                    at, count = places[field.name][row], next(lengths)
                    shape = (count, *field.unit_shape)
                else:
                    at, count = start + framing.fixed_at[field.name], 1
                    shape = field.unit_shape
                raw = frames.buffer[at : at + count * field.unit_bytes].copy()
                if field.kind == "text":
                    record[field.name] = raw.tobytes()
                else:
                    record[field.name] = raw.view(field.dtype).reshape(shape)[()]
            yield record


PathOrRecords = str | os.PathLike[str] | Records


def as_records(path: PathOrRecords, split: str) -> Records:
    """For the functions that take either a dataset's path and a split, or records that are already open."""
    return path if isinstance(path, Records) else open_records(path, split)


def stored_split_of(records: Records) -> StoredSplit:
    """What the readers need of records, and users do not."""
    return records._stored
