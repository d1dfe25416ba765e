"""Trying fields on a file before they are suggested."""

from collections.abc import Sequence

import h5py

from datapipe.errors import DataError
from datapipe.format.schema import Field, Schema
from datapipe.sources.file_reader import FileLimits, RawRecords
from datapipe.sources.hdf5.hdf5_reader import FileFields
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.values.common_field import common_field

_TRIED_RECORDS, _MOST_SHOWN_FIELDS = 64, 5


def try_fields(file: h5py.File, path: str, specs: Sequence[FieldSpec], splits: Sequence[str]) -> str:
    """Says what these fields give, after reading a few records of each split. Raises if those do not convert."""
    counts = []
    types: dict[str, list[tuple[str, Field]]] = {spec.name: [] for spec in specs}
    for split in splits or ["train"]:
        fields = FileFields(file, path, [spec.in_split(split) for spec in specs], FileLimits())
        info = fields.describe()
        count = info.count or 0
        first = next(
            fields.read(Schema.of(list(info.fields.values())), range(min(count, _TRIED_RECORDS))), None
        )
        if first:
            _check(path, first)
        if splits and info.marked_runs:
            count = sum(stop - start for start, stop in info.marked_runs.get(split, []))
        counts.append(f"{count:,} {split}" if splits else f"{count:,}")
        for name, field in info.fields.items():
            types[name].append((split, field))
    shown = [f"{spec.name} {common_field(spec, types[spec.name]).describe()}" for spec in specs]
    if len(shown) > _MOST_SHOWN_FIELDS + 1:
        shown[_MOST_SHOWN_FIELDS:] = [f"{len(shown) - _MOST_SHOWN_FIELDS:,} more fields"]
    return f"{' and '.join(counts)} {'record' if counts == ['1'] else 'records'} of {'; '.join(shown)}"


def _check(path: str, records: RawRecords) -> None:
    for name, findings in records.findings.items():
        if findings.bad:
            row = min(findings.bad)
            problem = findings.bad[row]
            raise DataError(f"{path}: field {name}, row {row}: {problem.reason}. {problem.remedy}.")
