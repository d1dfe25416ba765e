"""Random access to the records of a split."""

import json
import operator
import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

import numpy as np

from datapipe._core.hashing import derive
from datapipe.dataset.fetch.fetcher import Fetcher, Frames
from datapipe.format.framing import Framing
from datapipe.format.index import shared_index
from datapipe.format.manifest import read_manifest
from datapipe.format.schema import Schema
from datapipe.storage import locate


def open_records(path: str | os.PathLike[str], split: str = "train") -> "Records":
    """Opens one split of a dataset, local or on `gs://` or `s3://`, and reads its index."""
    return Records(locate(path), split)


class Records:
    """The records of a split by id, which is their order in the source.

    `records[i]` is a dict of NumPy values: arrays unpadded, DNA as uint8 base ids and text as bytes.
    """

    def __init__(self, folder: str, split: str) -> None:
        self._folder, self._name = folder, split
        self._manifest = read_manifest(folder)
        self._split = self._manifest.split(split)
        self._framing = Framing(self.schema)
        self._index = shared_index(folder, self._split, self._framing)
        self._fetcher = Fetcher(folder, self._split, self._framing, self._index)

    def __reduce__(self) -> tuple[Any, ...]:
        return Records, (self._folder, self._name)

    def __repr__(self) -> str:
        return f"<{len(self):,} records of {', '.join(self.schema.names)} in {self._folder}, {self._name}>"

    @property
    def schema(self) -> Schema:
        return self._manifest.schema

    @property
    def lengths(self) -> np.ndarray:
        """int32 by record id, of the length field. Without one: the size of the first DNA field, or 1."""
        return self._index.lengths

    def lengths_of(self, field: str) -> np.ndarray:
        """int32 by record id, of any field's first axis."""
        return self._index.lengths_of(field)

    @property
    def fingerprint(self) -> str:
        """Changes whenever the split's stored records do."""
        return f"{derive(*(file.crc32c for file in (self._split.index, *self._split.shards))):016x}"

    def __len__(self) -> int:
        return self._split.records

    def _id(self, index: int) -> int:
        if not -len(self) <= (number := operator.index(index)) < len(self):
            raise IndexError(f"There is no record {number}: {self._name} has {len(self):,}.")
        return number % len(self)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return next(self._decode(self._fetcher.fetch(np.array([self._id(index)]))))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        step = min(max((4 << 20) * len(self) // self._split.size, 1), 1024)
        for start in range(0, len(self), step):
            yield from self._decode(self._fetcher.fetch(np.arange(start, min(start + step, len(self)))))

    def _decode(self, frames: Frames) -> Iterator[dict[str, Any]]:
        places = self._framing.variable_at(frames.starts, frames.lengths)
        for row, start in enumerate(frames.starts):
            lengths = iter(frames.lengths[row])
            record: dict[str, Any] = {}
            for field in self.schema:
                if field.variable:
                    at, count = places[field.name][row], next(lengths)
                else:
                    at, count = start + self._framing.fixed_at[field.name], 1
                raw = frames.buffer[at : at + count * field.unit_bytes].copy()
                shape = (count, *field.unit_shape) if field.variable else field.unit_shape
                record[field.name] = (
                    raw.tobytes() if field.kind == "text" else raw.view(field.dtype).reshape(shape)[()]
                )
            yield record

    @cached_property
    def _sources(self) -> list[dict[str, Any]]:
        return json.loads(self._manifest.sources.read(self._folder))

    def source(self, index: int) -> dict[str, Any]:
        """Where a record came from: its `file`, its `row` there from 0, and its `group` if it has one."""
        row = self._index.rows[self._index.positions[self._id(index)]]
        source = self._sources[row["file"]]
        origin = {"file": source["path"], "row": int(row["row"])}
        return {**origin, "group": source["groups"][row["row"]]} if source["groups"] else origin
