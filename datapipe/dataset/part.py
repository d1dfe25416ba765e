"""`Part`: records that are read by id. A stored split is one, and so is whatever is computed from stored splits."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from datapipe._core.ragged import Column, Ragged, bytes_of, copy_runs, offsets_of
from datapipe.dataset.blocks import BlockOrder, BlockReader, Host
from datapipe.dataset.frames import LaterReader, Values, Window
from datapipe.format.manifest import Manifest
from datapipe.format.schema import Schema
from datapipe.format.series import Layout
from datapipe.planning.lanes import StoredPart

_SCAN_BYTES = 8 << 20


class Part(ABC):
    """A new kind needs the abstract methods, and every reader and view then takes it.

    It must be safe in several threads and after a fork, and a pickled copy must have the same records.

    Args:
        folder, name, manifest: of the stored split that it is, or is made from.

    Attributes:
        is_view: whether it is anything but a stored split.
        is_excerpt: whether it is made from only some records of that split.
        holds_pieces: whether the records are pieces of series, from which windows must be cut before they are read.
    """

    is_view = True
    is_excerpt = False
    holds_pieces = False

    def __init__(self, schema: Schema, folder: str, name: str, manifest: Manifest) -> None:
        self.schema = schema
        self.folder = folder
        self.name = name
        self.manifest = manifest

    def __str__(self) -> str:
        return f"{self.folder} ({self.name})"

    def describe(self) -> str:
        """Where the records are, for the `repr` of `Records`."""
        return f"{self.folder}, {self.name}"

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """A short text that changes whenever the records do."""

    @abstractmethod
    def source(self, record_id: int) -> dict[str, Any]:
        """The `file` and `row` that a record came from, and its `group` if it has one."""

    @abstractmethod
    def read(
        self, ids: np.ndarray, names: Sequence[str], windows: Mapping[str, Window] | None = None
    ) -> dict[str, Values]:
        """The named fields of some records, whose ids may repeat. Of some fields only `windows` may be wanted."""

    def later_reader(self, names: Sequence[str]) -> LaterReader | None:
        """Like `read` without windows, if the bytes of these fields can be left to fetch a few records at a time."""
        return None

    def lengths_of(self, name: str) -> np.ndarray:
        """By id, as int32. A part with fields of variable length does better to say without reading them."""
        field = self.schema[name]
        if not field.variable:
            return np.broadcast_to(np.int32(field.unit_shape[0] if field.shape else 1), len(self))
        lengths = np.empty(len(self), np.int32)
        for places, found in self.scan([name]):
            lengths[places] = found[name].lengths
        return lengths

    @cached_property
    def lengths(self) -> np.ndarray:
        """Of the length field. Without one, of the first DNA field, or else all ones."""
        dna = (field.name for field in self.schema if field.kind == "dna")
        name = self.schema.length_field or next(dna, None)
        return self.lengths_of(name) if name else np.broadcast_to(np.int32(1), len(self))

    @property
    def record_bytes(self) -> int:
        """About the mean size of a record, without compression."""
        return sum(field.unit_bytes for field in self.schema)

    @property
    def series(self) -> Layout | None:
        """Of the series, if it holds their pieces."""
        return None

    @property
    def main(self) -> "Part":
        """Itself, without any fields that were joined to it."""
        return self

    @property
    def folders(self) -> list[str]:
        """All datasets that it reads."""
        return [self.folder]

    def folders_of(self, name: str) -> list[str]:
        """The datasets whose training splits have a field's statistics, in the order of its channels; or none."""
        return [self.folder]

    def scan(
        self, names: Sequence[str], ids: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, dict[str, Values]]]:
        """Goes through records, by default all, a few megabytes at a time and in whichever order is fastest.

        Yields:
            the places in `ids` of some records, and their values.
        """
        fields = [self.schema[name] for name in names]
        is_sized = not any(field.variable and field.kind != "text" for field in fields)
        size = sum(field.unit_bytes for field in fields) + 64 if is_sized else self.record_bytes
        count, step = len(self if ids is None else ids), max(_SCAN_BYTES // size, 1)
        for start in range(0, count, step):
            places = np.arange(start, min(start + step, count))
            yield places, self.read(places if ids is None else ids[places], names)

    def known_moments(self, ids: np.ndarray, name: str, axis: int) -> tuple[list[np.ndarray], np.ndarray]:
        """The `MOMENTS` of those among these distinct ids that need not be read for them, and the other ids."""
        return [], ids

    def column(self, ids: np.ndarray, name: str) -> Column:
        """One field of any number of records: `[records, *shape]`, or ragged if it is of variable length."""
        return self.columns(ids, [name])[name]

    def columns(self, ids: np.ndarray, names: Sequence[str]) -> dict[str, Column]:
        """Several such, in one pass."""
        columns: dict[str, Column] = {}
        for name in names:
            field = self.schema[name]
            offsets = offsets_of(self.lengths_of(name)[ids]) if field.variable else None
            rows = np.empty((len(ids) if offsets is None else offsets[-1], *field.unit_shape), field.dtype)
            columns[name] = rows if offsets is None else Ragged(rows, offsets)
        for places, found in self.scan(names, ids):
            for name, column in columns.items():
                values, unit = found[name], self.schema[name].unit_bytes
                if isinstance(column, Ragged):
                    targets = column.offsets[places] * unit
                    copy_runs(
                        values.buffer, values.starts, bytes_of(column.values), targets, values.lengths * unit
                    )
                else:
                    column[places] = values.to_column(self.schema[name])
        return columns

    # For `shuffle_window`. By default the records lie in the order of their ids, and are read one by one.

    @property
    def is_shuffled(self) -> bool:
        """Whether a `shuffle_window` mixes the records well enough to be the default on an object store."""
        return True

    @property
    def positions(self) -> np.ndarray:
        """By id, each record's place in the order in which their bytes are stored."""
        return np.arange(len(self), dtype=np.uint32)

    def ids_at(self, positions: np.ndarray) -> np.ndarray:
        """The reverse of `positions`."""
        return positions

    @property
    def layout(self) -> StoredPart:
        return StoredPart([len(self)], len(self) * self.record_bytes)

    def by_blocks(self, edges: np.ndarray, lane_of_block: np.ndarray, host: Host) -> BlockReader:
        """A `read` that fetches whole blocks ahead of their use. The arguments are those of `BlockFetcher`."""

        def read(
            ids: np.ndarray, names: Sequence[str], windows: Mapping[str, Window] | None, order: BlockOrder
        ) -> dict[str, Values]:
            return self.read(ids, names, windows)

        return read


def values_of(column: Column) -> Values:
    """The reverse of `Values.to_column`, for parts that compute a field. It copies nothing that is contiguous."""
    if isinstance(column, Ragged):
        return Values(bytes_of(column.values), column.offsets[:-1] * column.values[:1].nbytes, column.lengths)
    size = column[:1].nbytes
    return Values(bytes_of(column), np.arange(len(column)) * size, np.ones(len(column), np.int64))


def cut(schema: Schema, found: dict[str, Values], windows: Mapping[str, Window] | None) -> dict[str, Values]:
    """Whole values, narrowed to the `windows` of `Part.read`."""
    for name, window in (windows or {}).items():
        if name in found:
            skipped = window.first * schema[name].unit_bytes
            found[name] = Values(found[name].buffer, found[name].starts + skipped, window.count)
    return found


def merged(members: Sequence[np.ndarray], fetched: Sequence[dict[str, Values]]) -> dict[str, Values]:
    """The values of several parts as one, given the places that each part's records have in the result."""
    places = np.concatenate(members)
    buffers = {id(values.buffer): values.buffer for part in fetched for values in part.values()}
    offsets = dict(zip(buffers, np.cumsum([0, *map(len, buffers.values())]).tolist()))
    buffer = np.concatenate([np.zeros(0, np.uint8), *buffers.values()])
    result = {}
    for name in fetched[0]:
        starts, lengths = np.empty((2, len(places)), np.int64)
        starts[places] = np.concatenate(
            [part[name].starts + offsets[id(part[name].buffer)] for part in fetched]
        )
        lengths[places] = np.concatenate([part[name].lengths for part in fetched])
        result[name] = Values(buffer, starts, lengths)
    return result
