"""Fields with a wildcard and `rows`: each match is a block, and each of its rows a record."""

from collections.abc import Sequence
from dataclasses import dataclass

import h5py
import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.errors import DataError
from datapipe.format.schema import Field
from datapipe.sources.file_reader import FileInfo, FileLimits
from datapipe.sources.hdf5.object_fields import OPENING_BYTES
from datapipe.sources.hdf5.row_fields import RowField, SharedReaders
from datapipe.sources.hdf5.wildcards import Matches
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.values.common_field import common_field


@dataclass(frozen=True)
class Blocks:
    """The blocks of one file. `starts` has the first record of each, and then the number of records."""

    matches: Matches
    starts: np.ndarray

    @classmethod
    def count_rows(
        cls, file: h5py.File, path: str, specs: Sequence[FieldSpec], matches: Matches, limits: FileLimits
    ) -> "Blocks":
        """`specs` are the fields with `rows`. They must agree on every block's records."""
        counts = []
        for number in range(len(matches.keys)):
            fields = open_block(file, path, specs, matches, number, limits)
            check_counts(path, {field.place: field.count for field in fields})
            counts.append(fields[0].count)
        return cls(matches, offsets_of(np.array(counts, np.int64)))

    def describe(
        self, file: h5py.File, path: str, specs: Sequence[FieldSpec], limits: FileLimits, info: FileInfo
    ) -> None:
        """Every block has a say in the types, and a sample of them gives the notices."""
        in_rows = [spec for spec in specs if spec.rows and spec.wildcards]
        filled = np.flatnonzero(np.diff(self.starts)).tolist() or [0]
        sample = set(filled[:: max(len(filled) // limits.sampled_groups, 1)])
        types: dict[str, dict[Field, str]] = {spec.name: {} for spec in in_rows}
        for number in filled:
            for field in open_block(file, path, in_rows, self.matches, number, limits):
                if number in sample:
                    field.describe(info, specs)
                else:
                    info.size += field.reader.count * field.mean_row_bytes
                info.size += OPENING_BYTES
                info.least_rows = max(info.least_rows, field.reader.band_rows)
                types[field.spec.name].setdefault(field.field, f"{path} {field.place}")
        for spec in in_rows:
            info.fields[spec.name] = common_field(
                spec, [(place, found) for found, place in types[spec.name].items()]
            )


def open_block(
    file: h5py.File, path: str, specs: Sequence[FieldSpec], matches: Matches, number: int, limits: FileLimits
) -> list[RowField]:
    readers: SharedReaders = {}
    return [RowField(file, path, spec, limits, readers, matches.keys[number]) for spec in specs]


def check_counts(path: str, counts: dict[str, int]) -> None:
    if len(set(counts.values())) > 1:
        raise DataError(
            f"{path}: the fields have different numbers of records: "
            + ", ".join(f"{place} has {count:,}" for place, count in counts.items())
            + ". Leave out what is not per record, or add axis=-1 where records lie along the last axis. If each "
            "file is one record, add whole to every field."
        )
