"""One split of a dataset on disk or in an object store, opened for the readers."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from datapipe._core.hashing import derive
from datapipe._core.ragged import copy_runs, offsets_of, stable_order
from datapipe.dataset.blocks import BlockFetcher, BlockReader, Host
from datapipe.dataset.extracts import ExtractReader
from datapipe.dataset.frames import Fetch, FrameReader, LaterReader, Values, Window
from datapipe.dataset.long_records import LongRecordReader
from datapipe.dataset.part import Part, cut
from datapipe.dataset.ranges import LocalReader, RangeReader, RemoteReader
from datapipe.errors import DataError
from datapipe.format.framing import Framing
from datapipe.format.index import shared_index
from datapipe.format.manifest import MANIFEST, Manifest, SourceEntry, read_manifest, read_sources
from datapipe.format.schema import Field
from datapipe.format.series import Layout, read_layout
from datapipe.planning.lanes import StoredPart
from datapipe.storage import Stat, is_remote, join, store_for


class StoredSplit(Part):
    """Reads a split's records by id, and checks all that it reads.

    It can be used in several threads and after a fork. An unpickled copy has the same records, also if others have
    been appended meanwhile.

    Attributes:
        files: the shards and the index, as the manifest lists them.
    """

    is_view = False

    def __init__(self, folder: str, name: str, manifest: Manifest | None = None) -> None:
        manifest = manifest or read_manifest(folder)
        super().__init__(manifest.schema, folder, name, manifest)
        self.files = self.manifest.split(name)
        self.holds_pieces = self.manifest.is_series
        self.framing = Framing(self.schema)
        self.index = shared_index(folder, self.files, self.framing)
        self.reader = (
            RemoteReader(folder, self.files) if is_remote(folder) else LocalReader(folder, self.files)
        )
        self.frames = FrameReader(folder, self.files, self.framing, self.index)
        self._long = LongRecordReader(self.frames)
        self._extracts = ExtractReader(self.frames)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.folder, self.name, self.manifest)

    def __len__(self) -> int:
        return self.files.records

    @cached_property
    def lengths(self) -> np.ndarray:
        return self.index.lengths

    def lengths_of(self, name: str) -> np.ndarray:
        return self.index.lengths_of(name)

    @property
    def record_bytes(self) -> int:
        """The mean size of a record, without compression."""
        size = self.index.plain_bytes if self.framing.compressed_fields else self.files.size
        return size // len(self)

    @property
    def is_shuffled(self) -> bool:
        """Whether converting has put the records in random order."""
        return all(part.made.shuffle for part in self.manifest.parts)

    @property
    def positions(self) -> np.ndarray:
        return self.index.positions

    def ids_at(self, positions: np.ndarray) -> np.ndarray:
        return np.asarray(self.index.rows["id"][positions], np.int64)

    @property
    def layout(self) -> StoredPart:
        return StoredPart(
            [shard.records for shard in self.files.shards], self.files.size, is_shuffled=self.is_shuffled
        )

    def by_blocks(self, edges: np.ndarray, lane_of_block: np.ndarray, host: Host) -> BlockReader:
        return BlockFetcher(self, edges, lane_of_block, host).read

    @property
    def fingerprint(self) -> str:
        checksums = [file.crc32c for file in (*self.files.indexes, *self.files.shards)]
        return f"{derive(*checksums):016x}"

    @cached_property
    def series(self) -> Layout | None:
        return read_layout(self.folder, self.manifest) if self.holds_pieces else None

    @cached_property
    def _sources(self) -> list[SourceEntry]:
        return read_sources(self.folder, self.manifest)

    def source(self, record_id: int) -> dict[str, Any]:
        """The file and row that a record came from, and its group if it has one."""
        entry = self.index.rows[self.index.positions[record_id]]
        source, row = self._sources[entry["file"]], int(entry["row"])
        origin: dict[str, Any] = {"file": source.path, "row": row}
        if source.groups:
            origin["group"] = source.groups[row]
        return origin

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
        fields = [self.schema[name] for name in names]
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

    def later_reader(self, names: Sequence[str]) -> LaterReader | None:
        fields, reader = [self.schema[name] for name in names], self.reader
        if not isinstance(reader, LocalReader) or any(field.compressed for field in fields):
            return None

        def read(ids: np.ndarray) -> tuple[dict[str, Values], Fetch]:
            frames, fetch = self.frames.read_later(self.index.positions.take(ids), reader)
            return self.frames.values(frames, fields), fetch

        return read

    def _read_whole(
        self, ids: np.ndarray, fields: Sequence[Field], windows: Mapping[str, Window], reader: RangeReader
    ) -> dict[str, Values]:
        frames = self.frames.read(self.index.positions.take(ids), reader)
        return cut(self.schema, self.frames.values(frames, fields), windows)

    def scan(
        self, names: Sequence[str], ids: np.ndarray | None = None
    ) -> Iterator[tuple[np.ndarray, dict[str, Values]]]:
        """Goes through records in stored order, a few megabytes at a time, which is the fastest way to see many.

        Fields that have a copy in the extracts come from there, all at once.

        Args:
            names: of the fields.
            ids: of the records; by default, all.

        Yields:
            the places in `ids` of some records, and their values.
        """
        fields = [self.schema[name] for name in names]
        if ids is None:
            places = self.index.rows["id"]
            positions: np.ndarray = np.arange(len(places))
        else:
            positions = self.index.positions.take(ids)
            places = stable_order(positions)
            positions = positions.take(places)
        for run, copies in self._extracts.copies(positions, fields):
            if copies is not None:
                yield places[run].astype(np.int64), copies
                continue
            for chunk in self.frames.chunks(positions[run], fields):
                frames = self.frames.read(positions[run][chunk], self.reader)
                yield places[run][chunk].astype(np.int64), self.frames.values(frames, fields)

    def known_moments(self, ids: np.ndarray, name: str, axis: int) -> tuple[list[np.ndarray], np.ndarray]:
        return self._extracts.moments(ids, self.schema[name], axis)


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


@lru_cache(maxsize=4)
def _manifest_with(folder: str, stat: Stat | None) -> Manifest:
    """Cached, since the splits of one folder are unpickled one by one."""
    return read_manifest(folder)


def _reopen(folder: str, name: str, manifest: Manifest) -> StoredSplit:
    then = manifest.split(name)
    path = join(folder, MANIFEST)
    now = _manifest_with(folder, store_for(path).stat(path)).splits.get(name)
    if now is None or now.indexes[0] != then.indexes[0] or now.shards[: len(then.shards)] != then.shards:
        raise DataError(
            f"The split {name} of {folder} has changed since it was opened, so its ids and batches would differ. "
            "Open it again, and make new readers from it."
        )
    return StoredSplit(folder, name, manifest)
