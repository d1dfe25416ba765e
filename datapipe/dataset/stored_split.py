"""One split of a dataset on disk or in an object store, opened for the readers."""

import json
from functools import cached_property
from typing import Any

import numpy as np

from datapipe._core.hashing import derive
from datapipe.dataset.fetch.fetcher import Fetcher
from datapipe.errors import DataError
from datapipe.format.framing import Framing
from datapipe.format.index import shared_index
from datapipe.format.manifest import read_manifest


class StoredSplit:
    """A split's manifest entry, its index, and the fetcher of its records.

    Attributes:
        files: the shards and the index, as the manifest lists them.
    """

    def __init__(self, folder: str, name: str) -> None:
        self.folder = folder
        self.name = name
        self.manifest = read_manifest(folder)
        self.schema = self.manifest.schema
        self.files = self.manifest.split(name)
        self.framing = Framing(self.schema)
        self.index = shared_index(folder, self.files, self.framing)
        self.fetcher = Fetcher(folder, self.files, self.framing, self.index)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (self.folder, self.name, self.fingerprint)

    def __len__(self) -> int:
        return self.files.records

    @property
    def lengths(self) -> np.ndarray:
        return self.index.lengths

    def lengths_of(self, field: str) -> np.ndarray:
        return self.index.lengths_of(field)

    @property
    def fingerprint(self) -> str:
        checksums = [file.crc32c for file in (self.files.index, *self.files.shards)]
        return f"{derive(*checksums):016x}"

    @cached_property
    def _sources(self) -> list[dict[str, Any]]:
        return json.loads(self.manifest.sources.read(self.folder))

    def source(self, record_id: int) -> dict[str, Any]:
        """The file and row that a record came from, and its group if it has one."""
        entry = self.index.rows[self.index.positions[record_id]]
        source = self._sources[entry["file"]]
        origin = {"file": source["path"], "row": int(entry["row"])}
        if source["groups"]:
            origin["group"] = source["groups"][entry["row"]]
        return origin


def _reopen(folder: str, name: str, fingerprint: str) -> StoredSplit:
    stored = StoredSplit(folder, name)
    if stored.fingerprint != fingerprint:
        raise DataError(
            f"The split {name} of {folder} has changed since it was opened, so its ids and batches would differ. "
            "Open it again, and make new readers from it."
        )
    return stored
