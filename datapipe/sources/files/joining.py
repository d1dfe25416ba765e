"""Joining files into one source: they must have the same types, and their numbers must mean the same."""

import itertools
import posixpath
import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from datapipe.errors import DataError
from datapipe.format.framing import Framing
from datapipe.format.manifest import MAX_RECORDS
from datapipe.format.schema import MAX_RECORD_BYTES, Field, Schema
from datapipe.sources.file_reader import FileInfo, FileOptions, Legend
from datapipe.sources.files.describing import describe_files
from datapipe.sources.files.source_file import SourceFile
from datapipe.sources.slab import too_large
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.values.common_field import Mismatch, common_field

_MOST_BYTES = 1 << 50
_MOST_NOTICES = 30


class LegendCheck:
    """Compares what each file's numbers stand for with the first file that said."""

    def __init__(self) -> None:
        self._first: dict[tuple[str, str], tuple[str, Legend]] = {}
        self.warnings: dict[str, str] = {}  # the first of each field
        self._settled: set[tuple[str, str]] = set()

    def settle(self) -> None:
        """Says that the files so far are those of the dataset that the next are appended to."""
        self._settled = set(self._first)

    @property
    def unchecked(self) -> list[str]:
        """The topics on which the new files could not be compared with the dataset."""
        stated = [key for key, (_, legend) in self._first.items() if legend.entries and legend.must_agree]
        return sorted({topic for field, topic in stated if (field, topic) not in self._settled})

    def add(self, path: str, info: FileInfo) -> None:
        for dataset, legend in info.legends:
            place = f"{path} {dataset}"
            first_place, first = self._first.setdefault((legend.field, legend.topic), (place, legend))
            if legend.entries == first.entries:
                continue
            pairs = enumerate(itertools.zip_longest(first.entries, legend.entries, fillvalue="nothing"))
            number, (ours, theirs) = next((n, pair) for n, pair in pairs if pair[0] != pair[1])
            position = f"At position {number:,}, the" if len(first.entries) > 1 else "The"
            message = (
                f"The values of {legend.field} mean different things in {first_place} and {place}: their "
                f"{legend.topic} differ. {position} first has {ours} and the second {theirs}. {legend.remedy}."
            )
            if legend.is_packing:
                raise Mismatch(message, legend.field, physical=True)
            if legend.must_agree:
                raise DataError(message)
            self.warnings.setdefault(legend.field, f"Warning: {message}")


def join_files(
    inputs: Sequence[tuple[str, str]],
    specs: Sequence[FieldSpec],
    options: FileOptions,
    say: Callable[[str], None],
    length_field: str | None = None,
    legends: LegendCheck | None = None,
    progress: Callable[[str], None] | None = None,
) -> tuple[Schema, list[SourceFile]]:
    """Opens each `(path, split)`, and raises for whatever can be known to be wrong. Notices go to `say`."""
    files: list[SourceFile] = []
    legends = legends or LegendCheck()
    types: dict[str, dict[Field, str]] = {spec.name: {} for spec in specs}
    notices: dict[str, None] = {}
    for described in describe_files(inputs, specs, options, progress):
        file, info = described.file, described.info
        files.append(file)
        if file.runs == []:
            notices[f"{file.path} has no records for the split {file.split}."] = None
            continue
        legends.add(file.path, info)
        for name, field in info.fields.items():
            types[name].setdefault(field, f"{file.path} ({file.split})")
        notices.update(dict.fromkeys(info.notices))
    for split in dict.fromkeys(split for _, split in inputs):
        of_split = [file for file in files if file.split == split]
        _check_amount(split, of_split)
        if _names_suggest_splits(of_split):
            say(f"All inputs go into the split {split}. To keep them apart, write {{split}} in their names.")
    fields = [common_field(spec, [(at, field) for field, at in types[spec.name].items()]) for spec in specs]
    schema = _schema(specs, fields, length_field, files[0].path)
    for notice in [*legends.warnings.values(), *itertools.islice(notices, _MOST_NOTICES)]:
        say(notice)
    if len(notices) > _MOST_NOTICES:
        say(f"{len(notices) - _MOST_NOTICES:,} more such notices are not shown.")
    return schema, files


def _check_amount(split: str, files: list[SourceFile]) -> None:
    if all(file.runs == [] for file in files):
        raise DataError(
            f"{files[0].path} has no records for the split {split}. Check the fields and the file."
        )
    count, size = sum(file.count or 0 for file in files), sum(file.size for file in files)
    if count > MAX_RECORDS:
        raise DataError(
            f"{split} has {count:,} records, above the limit of {MAX_RECORDS:,}. Make several splits."
        )
    if size > _MOST_BYTES:
        largest = max(files, key=lambda file: file.size)
        raise DataError(
            f"{split} would have {size:,} bytes, above the limit of {_MOST_BYTES:,} for a split. Check the "
            f"shapes that {largest.path} declares, with `datapipe inspect`."
        )


def _names_suggest_splits(files: list[SourceFile]) -> bool:
    names = " ".join(posixpath.basename(file.path).lower() for file in files)
    words = set(re.findall("train|valid|test", names))
    return len(files) > 1 and "train" in words and len(words) > 1


def _schema(specs: Sequence[FieldSpec], fields: list[Field], length_field: str | None, path: str) -> Schema:
    unaligned, stored = Schema.of(fields), []
    for spec, field in zip(specs, fields):
        stored.append(_aligned(spec, field, unaligned[spec.follows], path) if spec.follows else field)
        if spec.pad:
            stored.append(Field(spec.shape_field, "array", "int32", (len(spec.pad),)))
    schema = Schema.of(stored, length_field)
    size = Framing(schema).empty_size
    if size > MAX_RECORD_BYTES:
        raise DataError(f"{path}: every record is too large: {too_large(size)}.")
    return schema


def _aligned(spec: FieldSpec, field: Field, leader: Field, path: str) -> Field:
    follower = replace(field, follows=leader.name, bin=spec.bin, crop=spec.crop)
    if not field.shape or not leader.shape:
        return follower  # which the schema refuses
    if leader.variable:
        return replace(follower, shape=(None, *field.shape[1:]))
    positions, rows = leader.unit_shape[0], field.shape[0]
    covered = positions - 2 * spec.crop
    if rows == -(-covered // spec.bin):
        return follower
    remedy = "Correct bin, or leave out follows"
    uncovered = positions - (rows or 0) * spec.bin
    if rows and uncovered > 0 and uncovered % 2 == 0:
        remedy += f". If it covers only the middle, write crop={uncovered // 2}"
    raise DataError(
        f"{path}: {spec.place} is {field.describe()}, which is not one row for every {spec.bin} of the "
        f"{covered:,} {'middle ' if spec.crop else ''}positions of {leader.name}. {remedy}."
    )
