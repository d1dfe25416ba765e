"""The values of chosen records, wherever and however they are stored."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from datapipe._core.ragged import Column, Ragged, bytes_of, copy_runs, offsets_of, stable_order
from datapipe.dataset.fetch.frames import FrameReader
from datapipe.dataset.fetch.long_values import LongRecordReader
from datapipe.dataset.fetch.ranges import LocalReader, RangeReader, RemoteReader
from datapipe.dataset.fetch.values import Values, Window
from datapipe.format.framing import Framing
from datapipe.format.index import Index, shared_index
from datapipe.format.manifest import Split
from datapipe.format.schema import Field, Schema
from datapipe.storage import is_remote


class Fetcher:
    """Reads a split's records by id, and checks all that it reads.

    It can be used in several threads and after a fork. An unpickled copy reads the same files, also when records
    have been appended meanwhile.
    """

    def __init__(self, folder: str, split: Split, framing: Framing, index: Index) -> None:
        self.folder = folder
        self.split = split
        self.framing = framing
        self.index = index
        self.reader = RemoteReader(folder, split) if is_remote(folder) else LocalReader(folder, split)
        self._frames = FrameReader(folder, split, framing, index)
        self._long = LongRecordReader(self._frames)

    @classmethod
    def open(cls, folder: str, split: Split, schema: Schema) -> "Fetcher":
        framing = Framing(schema)
        return cls(folder, split, framing, shared_index(folder, split, framing))

    def __reduce__(self) -> tuple[Any, ...]:
        return Fetcher.open, (self.folder, self.split, self.framing.schema)

    def path(self, shard: int) -> str:
        return self._frames.path(shard)

    def check(self, ids: np.ndarray) -> None:
        """Raises if one of these records is damaged."""
        self.read(ids, [])

    def read(
        self,
        ids: np.ndarray,
        names: Sequence[str],
        windows: Mapping[str, Window] | None = None,
        reader: RangeReader | None = None,
    ) -> dict[str, Values]:
        """The named fields of some records.

        Args:
            ids: of the records, which may repeat.
            names: of the fields.
            windows: for some of those fields, the rows that are wanted. A long record is then read whole only
                the first time.
            reader: where the bytes come from, if not straight from the shards.
        """
        fields = [self.framing.schema[name] for name in names]
        windows = {name: window for name, window in (windows or {}).items() if name in names}
        reader = reader or self.reader
        long = self._long.which_are_long(ids, windows) if windows else np.zeros(0, bool)
        if not long.any():
            return self._read_whole(ids, fields, windows, reader)
        short_values = self._read_whole(ids[~long], fields, _part(windows, ~long), reader)
        long_values = self._long.read(ids[long], fields, _part(windows, long), reader)
        return {
            field.name: _interleave(field, long, long_values[field.name], short_values[field.name])
            for field in fields
        }

    def _read_whole(
        self, ids: np.ndarray, fields: Sequence[Field], windows: Mapping[str, Window], reader: RangeReader
    ) -> dict[str, Values]:
        frames = self._frames.read(self.index.positions.take(ids), reader)
        values = self._frames.values(frames, fields)
        for name, window in windows.items():
            skipped = window.first * self.framing.schema[name].unit_bytes
            values[name] = Values(values[name].buffer, values[name].starts + skipped, window.count)
        return values

    def scan(
        self, names: Sequence[str], ids: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, dict[str, Values]]]:
        """Goes through records in stored order, a few megabytes at a time, which is the fastest way to see many.

        Args:
            names: of the fields.
            ids: of the records; by default, all.

        Yields:
            the places in `ids` of some records, and their values.
        """
        fields = [self.framing.schema[name] for name in names]
        if ids is None:
            places = self.index.rows["id"]
            positions: np.ndarray = np.arange(len(places))
        else:
            positions = self.index.positions.take(ids)
            places = stable_order(positions)
            positions = positions.take(places)
        for chunk in self._frames.chunks(positions, fields):
            frames = self._frames.read(positions[chunk], self.reader)
            yield places[chunk].astype(np.int64), self._frames.values(frames, fields)

    def column(self, ids: np.ndarray, name: str) -> Column:
        """One field of any number of records: `[records, *shape]`, or ragged if it is of variable length.

        No other field is inflated or kept. The records are read whole all the same, since their checksums are.
        """
        field = self.framing.schema[name]
        if not field.variable:
            rows = np.empty((len(ids), *field.unit_shape), field.dtype)
            for places, found in self.scan([name], ids):
                rows[places] = found[name].to_column(field)
            return rows
        unit = field.unit_bytes
        offsets = offsets_of(self.framing.rows(field, self._frames.lengths(self.index.positions.take(ids))))
        rows = np.empty((offsets[-1], *field.unit_shape), field.dtype)
        for places, found in self.scan([name], ids):
            buffer, starts, lengths, _ = found[name]
            copy_runs(buffer, starts, bytes_of(rows), offsets[places] * unit, lengths * unit)
        return Ragged(rows, offsets)


def _part(windows: Mapping[str, Window], records: np.ndarray) -> dict[str, Window]:
    return {name: window.part(records) for name, window in windows.items()}


def _interleave(field: Field, mask: np.ndarray, where_true: Values, where_false: Values) -> Values:
    if mask.all():
        return where_true
    lengths = np.empty(len(mask), np.int64)
    lengths[mask] = where_true.lengths
    lengths[~mask] = where_false.lengths
    sizes = lengths * field.unit_bytes
    offsets = offsets_of(sizes)
    buffer = np.empty(offsets[-1], np.uint8)
    for chosen, values in ((mask, where_true), (~mask, where_false)):
        copy_runs(values.buffer, values.starts, buffer, offsets[:-1][chosen], sizes[chosen])
    return Values(buffer, offsets[:-1], lengths)
