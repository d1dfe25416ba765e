"""Everything that is settled before a job starts: the files, the fields, the schema and the tasks."""

import os
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

from datapipe.errors import DataError, UsageError
from datapipe.format.framing import Framing
from datapipe.format.manifest import MAX_RECORDS
from datapipe.format.schema import MAX_RECORD_BYTES, Field, Schema, check_name
from datapipe.planning.long_records import round_up
from datapipe.sources import paths
from datapipe.sources.autodetect.choice import choose
from datapipe.sources.fastx import fastx_reader as fastx
from datapipe.sources.file_reader import Description, FileReader, too_large
from datapipe.sources.files.known_layouts import apply_preset
from datapipe.sources.hdf5 import hdf5_reader as hdf5
from datapipe.sources.syntax import FieldSpec, parse_field
from datapipe.storage import store_for

SOURCES: dict[str, FileReader] = {"HDF5": hdf5, "FASTA": fastx, "FASTQ": fastx}
_COMPARED_FILES = 4
_RECORD_OVERHEAD = 128  # bytes of framing, and of the shuffle's keys and offsets

Inputs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Span = tuple[int, int, int | None]
"""A file's number, and the rows from start to stop; None is to its end."""


@dataclass(frozen=True)
class SourceFile:
    """One file as one split reads it. `stamps` has the size and version of every file that holds its data."""

    path: str
    split: str
    format: str
    count: int | None
    size: int
    chunk_rows: int
    least_rows: int
    stamps: dict[str, list[Any]]

    @property
    def weight(self) -> int:
        """The bytes that converting it takes in memory."""
        return self.size + _RECORD_OVERHEAD * (self.count or 0)

    def check_unchanged(self) -> None:
        for path, stamp in self.stamps.items():
            if stamp_of(path) != stamp:
                raise DataError(f"{path} changed or vanished during the conversion. Run the command again.")


def stamp_of(path: str) -> list[Any]:
    return list(store_for(path).stat(path) or ())


@dataclass(frozen=True)
class Catalog:
    fields: list[str]
    schema: Schema
    files: list[SourceFile]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)

    @property
    def splits(self) -> list[str]:
        return list(dict.fromkeys(file.split for file in self.files))

    @cached_property
    def specs(self) -> list[FieldSpec]:
        return [parse_field(text) for text in self.fields]

    @cached_property
    def task_bytes(self) -> int:
        """Enough tasks for many cores; and for huge jobs larger ones, since the shuffle reads from each."""
        weight = sum(file.weight for file in self.files)
        return 128 << 20 if weight > 64 << 30 else min(max(weight // 32, 2 << 20), 32 << 20)

    @cached_property
    def tasks(self) -> list[list[Span]]:
        """Runs of rows of about equal size, in source order. They never depend on the workers."""
        target = self.task_bytes
        tasks: list[list[Span]] = []
        filled = target
        for number, file in enumerate(self.files):
            count = 1 if file.count is None else file.count
            rows = round_up(max(target * count // max(file.weight, 1), file.least_rows), file.chunk_rows)
            for start in range(0, count, rows):
                stop = min(start + rows, count)
                size = file.weight * (stop - start) // count
                if filled + size > target:
                    tasks.append([])
                    filled = 0
                tasks[-1].append((number, start, None if file.count is None else stop))
                filled += size
        return tasks

    def only(self, name: str) -> "Catalog":
        """Without the fields that are not needed to read one. Wildcards together decide what the rows are."""
        needed = {name, *(spec.name for spec in self.specs if spec.wildcards)}
        needed |= {self.schema[other].follows or other for other in needed}
        kept = [(text, field) for text, field in zip(self.fields, self.schema) if field.name in needed]
        return Catalog([text for text, _ in kept], Schema.of([field for _, field in kept]), self.files)

    def to_json(self) -> dict[str, Any]:
        return {
            "fields": self.fields,
            "schema": self.schema.to_json(),
            "files": list(map(asdict, self.files)),
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "Catalog":
        return cls(data["fields"], Schema.from_json(data["schema"]), [SourceFile(**f) for f in data["files"]])


def as_list(value: Any) -> list[str]:
    if value is None:
        return []
    items = [value] if isinstance(value, str | os.PathLike) else value
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]


def make_catalog(
    inputs: Inputs,
    fields: str | Sequence[str] | None,
    splits: str | Sequence[str] | None,
    say: Callable[[str], None],
    *,
    length_field: str | None = None,
    preset: str | None = None,
    base_order: str | None = None,
) -> Catalog:
    """Opens every input and raises for whatever can be known to be wrong. Notices go to `say`."""
    patterns, fields, splits = as_list(inputs), as_list(fields), as_list(splits)
    specs = [parse_field(text) for text in fields]
    for split in splits:
        check_name("split", split)
    if not patterns or len(set(splits)) < len(splits):
        raise UsageError("Name at least one input file, and each split only once.")
    if base_order and not preset:
        raise UsageError(f"--base-order belongs to --preset. In a field, write dna={base_order}.")
    by_name = ["{split}" in pattern for pattern in patterns]
    if preset or not fields:
        first, *others = paths.expand(
            [pattern.replace("{split}", (splits or ["train"])[0]) for pattern in patterns]
        )
        if preset:
            chosen, splits = apply_preset(preset, base_order, first, splits)
        else:
            asked = splits[:1] if all(by_name) else splits
            choice = choose(first, asked)
            for other in others[:: max(len(others) // _COMPARED_FILES, 1)]:
                if extra := _paths_of(choose(other, asked).fields) - _paths_of(choice.fields):
                    raise DataError(
                        f"{other} has {min(extra)}, which {first} lacks. Name the fields with -f."
                    )
            chosen, splits = choice.fields, splits or choice.splits
            for line in choice.explain():
                say(line)
        fields = chosen + fields
        specs = [parse_field(text) for text in fields]
    splits = splits or ["train"]
    if len(splits) > 1 and not all(by_name) and all(spec.in_split("") == spec for spec in specs):
        raise UsageError(
            f"The splits {', '.join(splits)} would hold the same records. Write {{split}} in the fields' paths "
            "or in every input's name, or divide the records with --holdout."
        )
    named = {
        split: paths.expand([pattern.replace("{split}", split) for pattern in patterns]) for split in splits
    }
    return catalog_of([(path, split) for split in splits for path in named[split]], fields, say, length_field)


def _paths_of(fields: list[str]) -> set[str]:
    return {parse_field(text).place for text in fields}


def catalog_of(
    inputs: Sequence[tuple[str, str]], fields: list[str], say: Callable[[str], None], length_field: str | None
) -> Catalog:
    """For these fields of these `(path, split)`."""
    specs = [parse_field(text) for text in fields]
    files, descriptions = [], []
    for path, split in inputs:
        kind = paths.format_of(path)
        about = SOURCES[kind].describe(path, [spec.in_split(split) for spec in specs])
        stamps = {name: stamp_of(name) for name in (path, *sorted(about.linked))}
        files.append(
            SourceFile(path, split, kind, about.count, about.size, about.chunk_rows, about.least_rows, stamps)
        )
        descriptions.append(about)
    catalog = Catalog(fields, _schema(specs, files, descriptions, length_field), files)
    for split in catalog.splits:
        _check_count(split, [file for file in files if file.split == split], say)
    for notice in dict.fromkeys(notice for about in descriptions for notice in about.notices):
        say(notice)
    return catalog


def _check_count(split: str, files: list[SourceFile], say: Callable[[str], None]) -> None:
    count = sum(1 if file.count is None else file.count for file in files)
    if not count:
        raise DataError(
            f"{files[0].path} has no records for the split {split}. Check the fields and the file."
        )
    if count > MAX_RECORDS:
        raise DataError(
            f"{split} has {count:,} records, above the limit of {MAX_RECORDS:,}. Make several splits."
        )
    words = {
        word for f in files for word in re.findall("train|valid|test", posixpath.basename(f.path).lower())
    }
    if "train" in words and len(words) > 1 and len(files) > 1:
        say(f"All inputs go into the split {split}. To keep them apart, write {{split}} in their names.")


def _schema(
    specs: list[FieldSpec], files: list[SourceFile], descriptions: list[Description], length_field: str | None
) -> Schema:
    fields = []
    for column, spec in enumerate(specs):
        found = [about.fields[column] for about in descriptions]
        if spec.wildcards and len({field.shape[:1] for field in found}) > 1:
            found = [
                replace(field, shape=(None, *field.shape[1:])) if field.shape else field for field in found
            ]
        for file, field in zip(files, found):
            if field.enum != found[0].enum:
                name, code = min(set(field.enum or ()) ^ set(found[0].enum or ()), key=lambda m: m[::-1])
                raise DataError(
                    f"The codes of {spec.name} mean different things in {files[0].path} ({files[0].split}) and "
                    f"{file.path} ({file.split}): only one has {name}={code}. Save both with the same "
                    "categories, leave the field out, or convert the files apart."
                )
            if field != found[0]:
                raise DataError(
                    f"{spec.name} is {found[0].describe()} in {files[0].path} ({files[0].split}) but "
                    f"{field.describe()} in {file.path} ({file.split}). Make them agree with dtype, shape or "
                    "trim, or convert the files apart."
                )
        fields.append(found[0])
    unaligned = Schema.of(fields)
    aligned = [_aligned(spec, field, unaligned, files[0].path) for spec, field in zip(specs, fields)]
    schema = Schema.of(aligned, length_field)
    if (size := Framing(schema).empty_size) > MAX_RECORD_BYTES:
        raise DataError(f"{files[0].path}: every record is too large: {too_large(size)}.")
    return schema


def _aligned(spec: FieldSpec, field: Field, schema: Schema, path: str) -> Field:
    if spec.follows is None:
        return field
    leader = schema[spec.follows]
    if leader.variable and field.shape:
        field = replace(field, shape=(None, *field.shape[1:]))
    elif leader.shape and field.shape and field.shape[0] != -(-(leader.shape[0] or 0) // spec.bin):
        raise DataError(
            f"{path}: {spec.place} is {field.describe()}, which is not one row for every {spec.bin} of the "
            f"{leader.shape[0]:,} positions of {leader.name}. Correct bin, or leave out follows."
        )
    return replace(field, follows=spec.follows, bin=spec.bin)
