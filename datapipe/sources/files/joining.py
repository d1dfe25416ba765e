"""Joining files into one source: they must have the same types, and their numbers must mean the same."""

import itertools
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from datapipe.errors import DataError
from datapipe.format.framing import Framing
from datapipe.format.manifest import MAX_RECORDS
from datapipe.format.schema import MAX_RECORD_BYTES, Field, Schema
from datapipe.sources.file_reader import PACKING, UNITS, FileInfo, FileOptions, Legend
from datapipe.sources.files.describing import describe_files
from datapipe.sources.files.own_splits import OwnSplits
from datapipe.sources.files.source_file import SourceFile
from datapipe.sources.slab import too_large
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.values.common_field import Mismatch, common_field
from datapipe.sources.wording import field_flags

_MOST_BYTES = 1 << 50
_MOST_NOTICES = 30


class Joined(NamedTuple):
    """`specs` have `physical` where the files call for it. `legends` are brief, one for each field and topic."""

    specs: list[FieldSpec]
    schema: Schema
    files: list[SourceFile]
    legends: list[Legend]
    notices: list[str]


class _LegendCheck:
    """Compares what each file's numbers stand for with the dataset's legends, or the first file that said."""

    def __init__(self, specs: Sequence[FieldSpec], of_dataset: Sequence[Legend]) -> None:
        self._specs = {spec.name: spec for spec in specs}
        self._of_dataset = {(legend.field, legend.topic): legend for legend in of_dataset}
        self._first: dict[tuple[str, str], tuple[str, Legend]] = {}

    @property
    def legends(self) -> list[Legend]:
        return [legend.brief() for _, legend in self._first.values()]

    def add(self, path: str, info: FileInfo) -> None:
        for dataset, legend in info.legends:
            key, place, spec = (legend.field, legend.topic), f"{path} {dataset}", self._specs[legend.field]
            if legend.topic == UNITS and spec.raw:
                continue  # one unit has many spellings, so the user can vouch for them
            first_place, first = self._first.setdefault(key, (place, legend))
            if legend.entries != first.entries:
                mended = {PACKING: [replace(spec, raw=False, physical=True, as_typed=None)], UNITS: []}
                message = f"{_difference(first_place, first, place, legend)} {legend.remedy}."
                raise Mismatch(message, spec.name, mended.get(legend.topic, [spec]))
            stored = self._of_dataset.get(key)
            if first is legend and stored and stored.entries != legend.brief().entries:
                remedy = legend.remedy
                if legend.topic == PACKING and stored.entries:
                    raw = field_flags(replace(spec, raw=True, physical=False).render())
                    remedy = (
                        "The dataset holds the numbers as they were stored. Convert all inputs anew, or, if the "
                        f"new files have the same attributes, give all fields with -f and this one as {raw}"
                    )
                raise DataError(f"{_difference('the dataset', stored, place, legend.brief())} {remedy}.")


def _difference(first_place: str, first: Legend, place: str, legend: Legend) -> str:
    pairs = enumerate(itertools.zip_longest(first.entries, legend.entries, fillvalue="nothing"))
    number, (ours, theirs) = next((n, pair) for n, pair in pairs if pair[0] != pair[1])
    position = f"At position {number:,}, the" if len(first.entries) > 1 else "The"
    return (
        f"The values of {legend.field} mean different things in {first_place} and {place}: their "
        f"{legend.topic} differ. {position} first has {ours} and the second {theirs}."
    )


def join_files(
    inputs: Sequence[tuple[str, str]],
    specs: Sequence[FieldSpec],
    options: FileOptions,
    *,
    own_splits: OwnSplits | None = None,
    length_field: str | None = None,
    of_dataset: Sequence[Legend] = (),
) -> Joined:
    """Opens each `(path, split)`, and raises for whatever can be known to be wrong.

    If any file calls for `physical`, all are opened again with it, since it decides a field's type.
    """
    files: list[SourceFile] = []
    legends = _LegendCheck(specs, of_dataset)
    types: dict[str, dict[Field, str]] = {spec.name: {} for spec in specs}
    notices: dict[str, None] = {}
    packed: dict[str, tuple[str, ...]] = {}
    for described in describe_files(inputs, specs, options):
        file, info = described.file, described.info
        files.append(file)
        packed = info.packed | packed
        if own_splits:
            own_splits.add(described)
        if file.runs == []:
            notices[f"{file.path} has no records for the split {file.split}."] = None
        elif not packed:
            legends.add(file.path, info)
            for name, field in info.fields.items():
                types[name].setdefault(field, f"{file.path} ({file.split})")
            notices.update(dict.fromkeys(info.notices))
    if packed:
        joined = join_files(
            inputs,
            [spec.with_option("physical") if spec.name in packed else spec for spec in specs],
            options,
            own_splits=own_splits,
            length_field=length_field,
            of_dataset=of_dataset,
        )
        joined.notices[:0] = [
            f"{name} is decoded by its attributes {', '.join(attributes)}. The option raw keeps the stored numbers."
            for name, attributes in packed.items()
        ]
        return joined
    for split in dict.fromkeys(split for _, split in inputs):
        _check_amount(split, [file for file in files if file.split == split])
    said = [*notices, *(own_splits.finish() if own_splits else ())]
    if len(said) > _MOST_NOTICES:
        said[_MOST_NOTICES:] = [f"{len(said) - _MOST_NOTICES:,} more such notices are not shown."]
    fields = [common_field(spec, [(at, field) for field, at in types[spec.name].items()]) for spec in specs]
    return Joined(
        list(specs), _schema(specs, fields, length_field, files[0].path), files, legends.legends, said
    )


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
