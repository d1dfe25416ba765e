"""Recognising an input that a dataset already holds: by its path, or by its bytes if the original is still there."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from datapipe._core.threads import parallel_map
from datapipe.errors import UsageError
from datapipe.format.manifest import Manifest, read_sources
from datapipe.format.stored_file import checksum_of
from datapipe.sources.registry import made_by
from datapipe.sources.source import Source
from datapipe.sources.syntax import parse_field
from datapipe.storage import is_remote, store_for

_COMPARED_BYTES = 1 << 16
_FILES_AT_ONCE = 16
_REMEDY = "Adding it would repeat its records. Leave it out, or convert all inputs anew with --overwrite."


@dataclass(frozen=True)
class _FileUse:
    """A file as one split reads it. `made` has the settings of that conversion."""

    path: str
    split: str | None
    made: Mapping[str, Any]

    def places(self) -> set[str]:
        return {parse_field(text).in_split(str(self.split)).place for text in self.made["fields"]}

    def overlaps(self, other: "_FileUse") -> bool:
        """Whether the two would read the same records, if they were of one file. A file may hold several splits."""
        if self.split == other.split or "fields" not in self.made or "fields" not in other.made:
            return True
        if self.made.get("marked_splits") and other.made.get("marked_splits"):
            return False
        return not self.places().isdisjoint(other.places())


def refuse_known_inputs(folder: str, manifest: Manifest, source: Source) -> None:
    made = made_by(source)
    if not made:  # its records come from no file
        return
    known = list(_uses_in(folder, manifest))
    new = [_FileUse(file.path, file.split, made) for file in source.inputs]
    known_by_path = defaultdict(list)
    for use in known:
        known_by_path[_real(use.path)].append(use)
    for use in new:
        if any(map(use.overlaps, known_by_path[_real(use.path)])):
            raise UsageError(f"{use.path} is already in {folder}. {_REMEDY}")
    known_by_ends = defaultdict(list)
    for use, ends in zip(known, _sizes_and_ends(known)):
        known_by_ends[ends].append(use)
    for use, ends in zip(new, _sizes_and_ends(new)):
        if ends is None:
            continue
        size = ends[0]
        for original in filter(use.overlaps, known_by_ends[ends]):
            if checksum_of(use.path, size) == checksum_of(original.path, size):
                raise UsageError(
                    f"{use.path} is a copy of {original.path}, which is already in {folder}. {_REMEDY}"
                )


def _uses_in(folder: str, manifest: Manifest) -> Iterator[_FileUse]:
    entries = read_sources(folder, manifest)
    for part in manifest.parts:
        if "inputs" in part.made:
            yield from (_FileUse(path, split, part.made) for path, split in part.made["inputs"])
            continue
        for entry in entries[part.first_file : part.first_file + part.sources.records]:
            if entry.path:
                yield _FileUse(entry.path, None, part.made)


def _real(path: str) -> str:
    return path if is_remote(path) else os.path.realpath(path)


def _sizes_and_ends(uses: list[_FileUse]) -> list[tuple[int, int] | None]:
    """Each file's size and a hash of its first and last bytes, or None if it cannot be read."""

    def look_at(path: str) -> tuple[int, int] | None:
        try:
            store = store_for(path)
            stat = store.stat(path)
            if stat is None:
                return None
            first = store.read(path, 0, _COMPARED_BYTES)
            last = store.read(path, max(stat.size - _COMPARED_BYTES, 0), _COMPARED_BYTES)
        except (OSError, UsageError):  # it lies in a cloud that is out of this user's reach
            return None
        return stat.size, hash(first + last)

    return parallel_map(look_at, [use.path for use in uses], _FILES_AT_ONCE)
