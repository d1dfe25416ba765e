"""`<split>.index.npy`: one row for each record, in stored order."""

import io
import weakref
from collections.abc import Iterator
from functools import cached_property
from tokenize import TokenError

import numpy as np
from numpy.lib import format as npy

from datapipe._core.ragged import offsets_of
from datapipe.format.framing import Framing
from datapipe.format.manifest import DamageError, Split, StoredFile
from datapipe.format.schema import MAX_RECORD_BYTES, Schema
from datapipe.storage import join, store_for

_MOST_HEADER_BYTES = 1 << 17


def row_dtype(schema: Schema) -> np.dtype:
    """`checksum` is the whole frame's; `file` and `row` say where in the source the record came from."""
    numbers = [(name, "<u4") for name in ("id", "checksum", "file", "row")]
    return np.dtype([("offset", "<u8"), *numbers, ("lengths", "<u4", (Framing(schema).length_columns,))])


def header(schema: Schema, records: int) -> bytes:
    """What comes before the rows, which are written a shard at a time."""
    head = io.BytesIO()
    described = {"descr": row_dtype(schema).descr, "fortran_order": False, "shape": (records,)}
    npy.write_array_header_1_0(head, described)
    return head.getvalue()


def runs_within(sizes: np.ndarray, limit: int) -> Iterator[slice]:
    """Cuts records of these sizes into runs of at most `limit` bytes, or of one larger record."""
    edges = offsets_of(sizes)
    first = 0
    while first < len(sizes):
        end = max(int(edges.searchsorted(edges[first] + limit, side="right")) - 1, first + 1)
        yield slice(first, end)
        first = end


def _mismatch(folder: str, index: StoredFile) -> DamageError:
    return DamageError(f"{join(folder, index.name)} does not describe this split's shards")


def _read_rows(folder: str, index: StoredFile, schema: Schema) -> np.ndarray:
    data, dtype = index.read_array(folder), row_dtype(schema)
    file = io.BytesIO(data[:_MOST_HEADER_BYTES].tobytes())
    try:
        npy.read_magic(file)
        shape, _, stored_dtype = npy.read_array_header_1_0(file)
    except (ValueError, TypeError, SyntaxError, TokenError):  # NumPy parses the header as Python
        raise _mismatch(folder, index) from None
    size = len(data) - file.tell()
    if (shape, stored_dtype, size) != ((index.records,), dtype, index.records * dtype.itemsize):
        raise _mismatch(folder, index)
    data.flags.writeable = False
    return np.frombuffer(data, dtype, offset=file.tell())


def _describes(rows: np.ndarray, shard: StoredFile, framing: Framing) -> bool:
    """Whether the rows' frames fill the shard exactly, and no record is above the limit."""
    lengths = rows["lengths"]
    if lengths.max(initial=0) > MAX_RECORD_BYTES:
        return False
    plain_sizes = framing.plain_sizes(lengths)
    if plain_sizes.min() <= 0 or plain_sizes.max() > MAX_RECORD_BYTES:
        return False
    offsets = offsets_of(framing.sizes(lengths))
    return bool(offsets[-1] == shard.size and (offsets[:-1] == rows["offset"]).all())


class Index:
    """A split's index, checked against the manifest: no offset or length in it points outside a shard.

    It joins the index files of all parts.

    Attributes:
        rows: by stored position; see `row_dtype`.
        positions: the stored position of each record id.
        shard_starts: the stored position at which each shard begins, and the record count.
    """

    def __init__(self, folder: str, split: Split, framing: Framing) -> None:
        self._framing = framing
        self._schema = framing.schema
        if framing.empty_size > MAX_RECORD_BYTES:
            raise _mismatch(folder, split.indexes[0])
        parts = store_for(folder).map(lambda index: _read_rows(folder, index, self._schema), split.indexes)
        self.rows = np.concatenate(parts) if len(parts) > 1 else parts[0]
        self.shard_starts = offsets_of(np.array([shard.records for shard in split.shards]))

        def mismatch_at(position: int) -> DamageError:
            ends = np.cumsum([index.records for index in split.indexes])
            return _mismatch(folder, split.indexes[int(ends.searchsorted(position, side="right"))])

        unset = split.records
        self.positions = np.full(split.records, unset, np.uint32)
        for shard, start in zip(split.shards, self.shard_starts.tolist()):
            rows = self.rows[start : start + shard.records]
            if rows["id"].max() >= split.records or not _describes(rows, shard, framing):
                raise mismatch_at(start)
            self.positions[rows["id"]] = np.arange(start, start + shard.records)
        if self.positions.max() == unset:
            # A part's ids span the same range as its positions.
            raise mismatch_at(int(self.positions.argmax()))

    def shard_of(self, positions: np.ndarray) -> np.ndarray:
        return self.shard_starts.searchsorted(positions, side="right") - 1

    def lengths_of(self, name: str) -> np.ndarray:
        """By record id, as int32."""
        field = self._schema[name]
        if not field.variable:
            return np.full(len(self.rows), field.shape[0] if field.shape else 1, np.int32)
        column = self.rows["lengths"][:, self._schema.variable_fields.index(field)]
        # A compact copy first, since gathering across whole rows misses the processor's cache far more often.
        return np.ascontiguousarray(column).take(self.positions).view(np.int32)

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of the length field. Without one, of the first DNA field, or else all ones."""
        dna_fields = [field.name for field in self._schema if field.kind == "dna"]
        if self._schema.length_field:
            lengths = self.lengths_of(self._schema.length_field)
        elif dna_fields:
            lengths = self.lengths_of(dna_fields[0])
        else:
            lengths = np.ones(len(self.rows), np.int32)
        lengths.flags.writeable = False
        return lengths

    @cached_property
    def plain_bytes(self) -> int:
        """The size that the split's shards would have without compression."""
        shards = np.split(self.rows["lengths"], self.shard_starts[1:-1])
        return sum(int(self._framing.plain_sizes(lengths).sum()) for lengths in shards)


_in_use: weakref.WeakValueDictionary[object, Index] = weakref.WeakValueDictionary()


def shared_index(folder: str, split: Split, framing: Framing) -> Index:
    """Programs open a split to fit buckets, and again for each reader. They then hold its index only once."""
    store = store_for(folder)
    stats = store.map(store.stat, [join(folder, index.name) for index in split.indexes])
    key = (folder, tuple(stats), split, framing.schema)
    index = _in_use.get(key)
    if index is None:
        index = _in_use[key] = Index(folder, split, framing)
    return index
