"""Fields with a wildcard and `rows`: each match is a block, and each of its rows a record."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import h5py
import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.errors import DataError
from datapipe.format.schema import Field
from datapipe.sources.file_reader import FileInfo, FileLimits
from datapipe.sources.hdf5.access import lookup
from datapipe.sources.hdf5.object_fields import OPENING_BYTES
from datapipe.sources.hdf5.row_fields import RowField, SharedReaders
from datapipe.sources.hdf5.wildcards import Matches
from datapipe.sources.path_patterns import Key, fill
from datapipe.sources.syntax import FieldSpec
from datapipe.sources.values.common_field import common_field


@dataclass(frozen=True)
class Blocks:
    """The blocks of one file.

    Attributes:
        matches: one for each block.
        starts: the first record of each, and then the number of records.
        examples: the numbers of some blocks that between them have every type of row that occurs.
    """

    matches: Matches
    starts: np.ndarray
    examples: list[int]

    @classmethod
    def count_rows(
        cls, file: h5py.File, path: str, specs: Sequence[FieldSpec], matches: Matches, limits: FileLimits
    ) -> "Blocks":
        """`specs` are the fields with `rows`. They must agree on every block's records."""
        counts = []
        example_of: dict[Hashable, int] = {}
        for number, key in enumerate(matches.keys):
            count_of = {}
            for spec in specs:
                count, row_type = _count_and_type(file, path, spec, key, limits)
                count_of[f"/{fill(spec.path, key)}"] = count
                if count:
                    example_of.setdefault((spec.name, row_type), number)
            check_counts(path, count_of)
            counts.append(count)
        return cls(matches, offsets_of(np.array(counts, np.int64)), list(example_of.values()))

    def describe(
        self, file: h5py.File, path: str, specs: Sequence[FieldSpec], limits: FileLimits, info: FileInfo
    ) -> None:
        """Every type of row has a say in the fields. The sizes and notices are those of a sample."""
        in_rows = [spec for spec in specs if spec.rows and spec.wildcards]
        counts = np.diff(self.starts)
        filled = np.flatnonzero(counts).tolist() or [0]
        opened = sorted({*filled[:: max(len(filled) // limits.sampled_groups, 1)], *self.examples})
        types: dict[str, dict[Field, str]] = {spec.name: {} for spec in in_rows}
        size_before = info.size
        for number in opened:
            for field in open_block(file, path, in_rows, self.matches, number, limits):
                field.describe(info, specs)
                info.least_rows = max(info.least_rows, field.reader.band_rows)
                types[field.spec.name].setdefault(info.fields[field.spec.name], f"{path} {field.place}")
        row_bytes = (info.size - size_before) / max(int(counts[opened].sum()), 1)
        info.size = (
            size_before + int(row_bytes * self.starts[-1]) + OPENING_BYTES * len(filled) * len(in_rows)
        )
        for spec in in_rows:
            info.fields[spec.name] = common_field(
                spec, [(at, found) for found, at in types[spec.name].items()]
            )


def _count_and_type(
    file: h5py.File, path: str, spec: FieldSpec, key: Key, limits: FileLimits
) -> tuple[int, Hashable]:
    """Of one block's rows. A file may have many thousand blocks, so a plain dataset is only asked for its shape."""
    data = None if spec.attribute or spec.cut_by else lookup(file, path, fill(spec.path, key))
    shape = data.shape if isinstance(data, h5py.Dataset) else None
    if data is not None and shape and -len(shape) <= spec.axis < len(shape):
        axis = spec.axis % len(shape)
        return shape[axis], (data.id.get_type().encode(), shape[:axis] + shape[axis + 1 :])
    field = RowField(file, path, spec, limits, {}, key)
    return field.count, field.field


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
