"""One split of a dataset on disk or in an object store, opened for the readers."""

from functools import cached_property, lru_cache
from typing import Any

import numpy as np

from datapipe._core.hashing import derive
from datapipe.dataset.fetch.fetcher import Fetcher
from datapipe.errors import DataError
from datapipe.format.manifest import MANIFEST, Manifest, SourceEntry, read_manifest, read_sources
from datapipe.storage import Stat, join, store_for


class StoredSplit:
    """A split's manifest entry, its index, and the fetcher of its records.

    An unpickled copy has the same records, also if others have been appended meanwhile.

    Attributes:
        files: the shards and the index, as the manifest lists them.
    """

    def __init__(self, folder: str, name: str, manifest: Manifest | None = None) -> None:
        self.folder = folder
        self.name = name
        self.manifest = manifest or read_manifest(folder)
        self.schema = self.manifest.schema
        self.files = self.manifest.split(name)
        self.fetcher = Fetcher.open(folder, self.files, self.schema)
        self.framing = self.fetcher.framing
        self.index = self.fetcher.index

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.folder, self.name, self.manifest)

    def __str__(self) -> str:
        return f"{self.folder} ({self.name})"

    def __len__(self) -> int:
        return self.files.records

    @property
    def lengths(self) -> np.ndarray:
        return self.index.lengths

    def lengths_of(self, field: str) -> np.ndarray:
        return self.index.lengths_of(field)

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
    def fingerprint(self) -> str:
        checksums = [file.crc32c for file in (*self.files.indexes, *self.files.shards)]
        return f"{derive(*checksums):016x}"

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
