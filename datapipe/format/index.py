"""`<split>.index.npy`: one row for each record, in stored order."""

import weakref
from functools import cached_property
from typing import Any

import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.errors import DataError
from datapipe.format.framing import Framing
from datapipe.format.manifest import REMEDY, Split
from datapipe.format.schema import MAX_RECORD_BYTES, Schema
from datapipe.storage import join, store_for


def _columns(schema: Schema) -> list[tuple[Any, ...]]:
    """`checksum` is the whole frame's; `file` and `row` say where in the source the record came from."""
    numbers = [(name, "<u4") for name in ("id", "checksum", "file", "row")]
    return [("offset", "<u8"), *numbers, ("lengths", "<u4", (len(schema.variable_fields),))]


def row_dtype(schema: Schema) -> np.dtype:
    return np.dtype(_columns(schema))


def header(schema: Schema, records: int) -> bytes:
    """The `.npy` header, spelt out here so that its bytes cannot change with NumPy."""
    text = (
        f"{{'descr': {_columns(schema)}, 'fortran_order': False, 'shape': ({records},), }}".ljust(245) + "\n"
    )
    return b"\x93NUMPY\x01\x00" + len(text).to_bytes(2, "little") + text.encode()


class Index:
    """A split's index, checked against the manifest: no offset or length in it points outside a shard.

    Attributes:
        rows: by stored position; see `row_dtype`.
        positions: the stored position of each record id.
        shard_starts: the stored position at which each shard begins, and the record count.
    """

    def __init__(self, folder: str, split: Split, framing: Framing) -> None:
        self._schema = schema = framing.schema
        damaged = DataError(
            f"{join(folder, split.index.name)} does not describe this split's shards. {REMEDY}"
        )
        data = split.index.read(folder)
        head, dtype = header(schema, split.records), row_dtype(schema)
        if not data.startswith(head) or len(data) != len(head) + split.records * dtype.itemsize:
            raise damaged
        if framing.empty_size > MAX_RECORD_BYTES or any(f.unit_bytes > MAX_RECORD_BYTES for f in schema):
            raise damaged
        self.rows = np.frombuffer(data, dtype, offset=len(head))
        self.shard_starts = offsets_of(np.array([shard.records for shard in split.shards]))
        unset = split.records
        self.positions = np.full(split.records, unset, np.uint32)
        for shard, start in zip(split.shards, self.shard_starts.tolist()):
            rows = self.rows[start : start + shard.records]
            if rows["id"].max() >= split.records or rows["lengths"].max(initial=0) > MAX_RECORD_BYTES:
                raise damaged
            sizes = framing.sizes(rows["lengths"])
            offsets = offsets_of(sizes)
            within_limit = sizes.min() > 0 and sizes.max() <= MAX_RECORD_BYTES
            if not within_limit or offsets[-1] != shard.size or (offsets[:-1] != rows["offset"]).any():
                raise damaged
            self.positions[rows["id"]] = np.arange(start, start + shard.records)
        if self.positions.max() == unset:
            raise damaged

    def shard_of(self, positions: np.ndarray) -> np.ndarray:
        return self.shard_starts.searchsorted(positions, side="right") - 1

    def lengths_of(self, name: str) -> np.ndarray:
        """By record id, as int32."""
        field = self._schema[name]
        if not field.variable:
            return np.full(len(self.rows), field.shape[0] if field.shape else 1, np.int32)
        column = self.rows["lengths"][:, self._schema.variable_fields.index(field)]
        return column[self.positions].view(np.int32)

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of the length field. Without one, of the first DNA field, or else all ones."""
        name = self._schema.length_field or next((f.name for f in self._schema if f.kind == "dna"), None)
        lengths = self.lengths_of(name) if name else np.ones(len(self.rows), np.int32)
        lengths.flags.writeable = False
        return lengths


_in_use: weakref.WeakValueDictionary[object, Index] = weakref.WeakValueDictionary()


def shared_index(folder: str, split: Split, framing: Framing) -> Index:
    """Programs open a split to fit buckets, and again for each reader. They then hold its index only once."""
    path = join(folder, split.index.name)
    key = path, store_for(path).stat(path), split, repr(framing.schema)
    return _in_use.get(key) or _in_use.setdefault(key, Index(folder, split, framing))
