"""Recognising an input that a dataset already holds: by its path, or wherever it lies by its records."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from datapipe._core.hashing import digest
from datapipe._core.threads import parallel_map
from datapipe.errors import UsageError
from datapipe.format.manifest import Manifest, read_sources
from datapipe.sources.registry import made_by
from datapipe.sources.source import Source
from datapipe.sources.syntax import parse_field
from datapipe.sources.verify_source import StoredRows
from datapipe.storage import is_remote, store_for

_MARKS = "input_marks"
_MARKED_BYTES = 1 << 14
_FILES_AT_ONCE = 16
_REMEDY = "Adding it would repeat its records. Leave it out, or convert all inputs anew with --overwrite."


@dataclass(frozen=True)
class _FileUse:
    """A file as one split reads it. `made` has the settings of that conversion, and `number` is as in an index."""

    number: int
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


def marks_of(source: Source) -> dict[str, Any]:
    """The entry of a manifest's `made` by which an append suspects a file of being one of these inputs."""
    return {_MARKS: _marks([file.path for file in source.inputs])} if made_by(source) else {}


def refuse_known_inputs(folder: str, manifest: Manifest, source: Source, made: Mapping[str, Any]) -> None:
    """`made` has the new part's settings, with its `marks_of`."""
    if _MARKS not in made:  # its records come from no file
        return
    known_by_path, known_by_mark = defaultdict(list), defaultdict(list)
    for use, mark in _uses_in(folder, manifest):
        known_by_path[_real(use.path)].append(use)
        known_by_mark[mark].append(use)
    suspects = set()
    for number, (file, mark) in enumerate(zip(source.inputs, made[_MARKS])):
        use = _FileUse(number, file.path, file.split, made)
        if any(map(use.overlaps, known_by_path[_real(use.path)])):
            raise UsageError(f"{use.path} is already in {folder}. {_REMEDY}")
        if mark:
            suspects |= {
                (number, known.number, known.path) for known in filter(use.overlaps, known_by_mark[mark])
            }
    if suspects and (copies := _copies(folder, manifest, source, suspects)):
        number, _, original = copies[0]
        path = source.inputs[number].path
        raise UsageError(f"{path} is a copy of {original}, which is already in {folder}. {_REMEDY}")


_Suspect = tuple[int, int, str]
"""The number of a new input, and the number and the path of a known one that it resembles."""


def _copies(folder: str, manifest: Manifest, source: Source, suspects: set[_Suspect]) -> list[_Suspect]:
    """Those whose new input has records, and only such as the dataset has from the known one."""
    stored, matching = StoredRows(folder, manifest), set()
    for task in range(source.task_count):
        for slab in filter(len, source.read(task, skip_bad_records=True)):
            for suspect in [suspect for suspect in suspects if suspect[0] == slab.file_number]:
                at = stored.find(suspect[1], slab.rows)
                if at.min() < 0 or stored.differ(slab, at).any():
                    suspects = suspects - {suspect}
                else:
                    matching.add(suspect)
            if not suspects:
                return []
    return sorted(suspects & matching)


def _uses_in(folder: str, manifest: Manifest) -> Iterator[tuple[_FileUse, str | None]]:
    """With their marks. A part of format 1 or 2 has none, so its files give them if they are still there."""
    entries = read_sources(folder, manifest)
    for part in manifest.parts:
        own = entries[part.first_file : part.first_file + part.sources.records]
        inputs = part.made.get("inputs") or [(entry.path or "", None) for entry in own]
        marks = part.made.get(_MARKS) or _marks([path for path, _ in inputs])
        for number, ((path, split), mark) in enumerate(zip(inputs, marks), part.first_file):
            if path:
                yield _FileUse(number, path, split, part.made), mark


def _real(path: str) -> str:
    return path if is_remote(path) else os.path.realpath(path)


def _marks(paths: list[str]) -> list[str | None]:
    """A hash of each file's size and its first and last bytes, or None if it cannot be read."""

    def mark(path: str) -> str | None:
        try:
            store = store_for(path)
            stat = store.stat(path)
            if stat is None:
                return None
            first = store.read(path, 0, _MARKED_BYTES)
            last = store.read(path, max(stat.size - _MARKED_BYTES, 0), _MARKED_BYTES)
        except (OSError, UsageError):  # it lies in a cloud that is out of this user's reach
            return None
        return f"{digest(stat.size.to_bytes(8) + first + last):016x}"

    return parallel_map(mark, paths, _FILES_AT_ONCE)
