"""From a source and the options to a job's plan, and what must hold for records to join a dataset."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from datapipe._core.hashing import digest
from datapipe._core.threads import parallel_map
from datapipe._version import VERSION
from datapipe.beam_jobs.job import DividedSource, JobPlan, WriteOptions
from datapipe.beam_jobs.stages.spill import compressed_where_it_gains
from datapipe.errors import DataError, UsageError
from datapipe.format.framing import crc32c
from datapipe.format.manifest import (
    MANIFEST,
    Made,
    Manifest,
    NextPart,
    as_stored,
    read_manifest,
    read_sources,
)
from datapipe.format.schema import Schema
from datapipe.sources.fields import why_different
from datapipe.sources.registry import encode_source, options_of
from datapipe.sources.source import Source
from datapipe.sources.splits.options import EarlierDataset
from datapipe.sources.splits.planner import plan_splits
from datapipe.sources.syntax import parse_field
from datapipe.sources.verify_source import StoredRows
from datapipe.storage import is_remote, join, store_for

_MARKED_BYTES = 1 << 14
_FILES_AT_ONCE = 16
_REMEDY = "Adding it would repeat its records. Leave it out, or convert all inputs anew with --overwrite."


def plan_for_slabs(options: WriteOptions) -> JobPlan:
    """For the slabs of a user's pipeline."""
    made = Made(VERSION, options.num_shards, options.seed, options.shuffle)
    return JobPlan(replace(options, overwrite=False), made)  # which is no reason to discard finished work


def plan_job(folder: str, base: Manifest | None, source: Source, options: WriteOptions) -> JobPlan:
    """For a prepared source. `base` is the dataset in `folder` that it is added to, if it is."""
    plan = plan_for_slabs(replace(options, shuffle=False) if source.layout else options)
    stored = options_of(source)
    marks = _marks([file.path for file in source.inputs]) if stored else []
    made = replace(plan.made, source=stored, input_marks=marks)
    if base:
        _check_addition(folder, base, source, options.compress)
        _refuse_known_inputs(folder, base, source, made)
        plan = replace(
            plan, schema=base.schema, next_part=NextPart.after(base), base_checksum=crc32c(base.encode())
        )
    elif options.compress and not any(field.compressed for field in source.schema):
        plan = replace(plan, schema=compressed_where_it_gains(source))
    else:
        plan = replace(plan, schema=source.schema)
    earlier = EarlierDataset(folder, base) if base else None
    rule = plan_splits(source, options.split_options, options.seed, earlier)
    made = replace(made, **asdict(rule.options), holdout_owed=dict(rule.owed))
    return replace(plan, made=made, divided=DividedSource(encode_source(source), rule))


def dataset_in(folder: str) -> Manifest | None:
    """The manifest of the dataset to add to, or None if the folder has none yet."""
    path = join(folder, MANIFEST)
    return read_manifest(folder) if store_for(path).stat(path) else None


def _check_addition(folder: str, manifest: Manifest, source: Source, compress: bool) -> None:
    """Raises unless the source's records can be stored like the dataset's."""
    if manifest.is_series != bool(source.layout):
        raise UsageError(other_kind(folder, manifest))
    _check_fields(folder, manifest.schema, source.schema)
    if compress and not any(field.compressed for field in manifest.schema):
        raise UsageError(
            f"No field of {folder} is compressed, and new records are stored like the old ones. Leave out "
            "--compress, or convert all inputs anew with it."
        )


def other_kind(folder: str, manifest: Manifest) -> str:
    """Why series cannot join separate records, or these join series."""
    held, new = ("series", "separate records") if manifest.is_series else ("separate records", "series")
    return f"{folder} holds {held}, so {new} cannot be added to it. Give them a dataset of their own."


def _check_fields(folder: str, stored: Schema, new: Schema) -> None:
    remedy = "Convert them with the dataset's fields, or into a dataset of their own."
    if set(stored.names) != set(new.names):
        raise DataError(
            f"{folder} has the fields {', '.join(stored.names)}, but the new records have "
            f"{', '.join(new.names)}. {remedy}"
        )
    for field in stored:
        if difference := why_different(field, folder, as_stored(new[field.name], field), "the new records"):
            raise DataError(f"{difference}. {remedy}")


@dataclass(frozen=True)
class _FileUse:
    """A file as one split reads it. `options` are those of its source, and `number` is as in an index."""

    number: int
    path: str
    split: str | None
    options: Mapping[str, Any]

    def places(self) -> set[str]:
        return {parse_field(text).in_split(str(self.split)).place for text in self.options["fields"]}

    def overlaps(self, other: "_FileUse") -> bool:
        """Whether the two would read the same records, if they were of one file. A file may hold several splits."""
        if self.split == other.split or "fields" not in self.options or "fields" not in other.options:
            return True
        if self.options.get("marked_splits") and other.options.get("marked_splits"):
            return False
        return not self.places().isdisjoint(other.places())


def _refuse_known_inputs(folder: str, manifest: Manifest, source: Source, made: Made) -> None:
    """`made` has the new part's settings."""
    if made.source is None:  # its records come from no file
        return
    known_by_path, known_by_mark = defaultdict(list), defaultdict(list)
    for use, mark in _uses_in(folder, manifest):
        known_by_path[_real(use.path)].append(use)
        known_by_mark[mark].append(use)
    suspects = set()
    for number, (file, mark) in enumerate(zip(source.inputs, made.input_marks)):
        use = _FileUse(number, file.path, file.split, made.source.options)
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
        options = part.made.source.options if part.made.source else {}
        inputs = options.get("inputs") or [(entry.path or "", None) for entry in own]
        marks = part.made.input_marks or _marks([path for path, _ in inputs])
        for number, ((path, split), mark) in enumerate(zip(inputs, marks), part.first_file):
            if path:
                yield _FileUse(number, path, split, options), mark


def _real(path: str) -> str:
    return path if is_remote(path) else os.path.realpath(path)


def _marks(paths: list[str]) -> list[str | None]:
    """A hash of each file's size and its first and last bytes, or None if it cannot be read."""

    def mark(path: str) -> str | None:
        try:
            store = store_for(path)
            first = last = store.read(path, 0, _MARKED_BYTES)
            size = len(first)
            if size == _MARKED_BYTES:
                stat = store.stat(path)
                if stat is None:
                    return None
                size, last = stat.size, store.read(path, max(stat.size - _MARKED_BYTES, 0), _MARKED_BYTES)
        except (OSError, UsageError):  # it is gone, or lies in a cloud that is out of this user's reach
            return None
        return f"{digest(size.to_bytes(8) + first + last):016x}"

    return parallel_map(mark, paths, _FILES_AT_ONCE)
