"""A Basenji or Baskerville folder as a source, with the same fields as `datapipe genome` makes."""

import functools
import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from datapipe import dna
from datapipe._core.ragged import Column
from datapipe.errors import DataError
from datapipe.format.basenji import STATISTICS, TARGETS, BasenjiLayout, read_statistics, with_tracks
from datapipe.format.schema import Field, Schema
from datapipe.sources.basenji.basenji_folder import (
    SEQUENCES,
    BasenjiShard,
    count_mismatch,
    find_shards,
    place_shards,
)
from datapipe.sources.basenji.shard_reader import StoredValue, examples_of, features_of
from datapipe.sources.genome.coordinates.assembly import list_names
from datapipe.sources.genome.coordinates.bed import Bed, read_bed
from datapipe.sources.genome.window_fields import COORDINATES, coordinate_columns
from datapipe.sources.slab import Slab
from datapipe.sources.source import SLAB_BYTES, Input, Source, Stamp, check_unchanged, stamp_of
from datapipe.storage import join, store_for

_FEATURE_OF_FIELD = {"sequence": "sequence", "targets": "target", "umap": "umap"}
_ID_OF_CODE = dna.encode("ACGTN")
_USUAL_SHARD_RECORDS = 256


@dataclass(frozen=True)
class BasenjiSource(Source):
    """Each shard is an input and a task."""

    kind: ClassVar[str] = "basenji"

    folder: str
    schema: Schema
    shards: Sequence[BasenjiShard]
    span: int
    stamps: Mapping[str, Stamp]

    @classmethod
    def open(cls, folder: str, splits: Sequence[str], say: Callable[[str], None]) -> Self:
        """Takes `splits`, or else all. Raises for whatever can be known to be wrong. Notices go to `say`."""
        paths = find_shards(folder, splits)
        files = [join(folder, name) for name in (STATISTICS, TARGETS, SEQUENCES)]
        files += itertools.chain.from_iterable(paths.values())
        stamps = dict(zip(files, store_for(folder).map(stamp_of, files)))
        layout = read_statistics(join(folder, STATISTICS))
        span = layout.bins * layout.bin
        fields = _fields_of(layout, next(iter(paths.values()))[0], join(folder, STATISTICS))
        told = with_tracks(layout, join(folder, TARGETS))
        fields[1] = replace(
            fields[1], tracks=told.tracks, strand_pairs=told.strand_pairs, scaling=told.scaling
        )
        if not told.tracks:
            say(f"{folder} has no {TARGETS}, so the tracks have no names, and count as unstranded.")
        if stamps[join(folder, SEQUENCES)]:
            bed = read_bed(join(folder, SEQUENCES), with_names=True)
            _check_widths(bed, layout)
            shards = place_shards(paths, bed)
            absent = [split for split in bed.names.words if split and split not in paths]
            if absent and not splits:
                say(f"{bed.path} also lists {list_names(absent)}, of which the folder has no records.")
            fields += COORDINATES
        else:
            say(f"{folder} has no {SEQUENCES}, so the records have no coordinates.")
            shards = [BasenjiShard(path, split) for split in paths for path in paths[split]]
        return cls(folder, Schema.of(fields), shards, span, stamps)

    @property
    def _stored_fields(self) -> list[Field]:
        return [field for field in self.schema if field.name in _FEATURE_OF_FIELD]

    @property
    def _record_bytes(self) -> int:
        return sum(field.unit_bytes for field in self.schema)

    @functools.cached_property
    def inputs(self) -> Sequence[Input]:  # type: ignore[override]
        return [
            Input(
                shard.path,
                shard.split,
                shard.count,
                (shard.count or _USUAL_SHARD_RECORDS) * self._record_bytes,
            )
            for shard in self.shards
        ]

    @property
    def task_count(self) -> int:
        return len(self.shards)

    def only(self, names: Collection[str]) -> Self:
        """The coordinates are known without reading a shard."""
        if set(names) <= {field.name for field in COORDINATES} <= set(self.schema.names):
            return replace(self, schema=Schema.of(COORDINATES))
        return self

    @functools.cached_property
    def _bed(self) -> Bed:
        return read_bed(join(self.folder, SEQUENCES), with_names=True)

    def read(self, task: int, skip_bad_records: bool = False) -> Iterator[Slab]:
        shard = self.shards[task]
        first_row = 0
        for count, columns in self._read_shard(shard):
            if shard.count is not None:
                columns |= self._coordinates(shard, first_row, count)
            yield Slab.from_columns(
                self.schema,
                columns,
                split=shard.split,
                file=shard.path,
                file_number=task,
                first_row=first_row,
            )
            first_row += count
        read = (shard.path, join(self.folder, SEQUENCES))
        check_unchanged({path: self.stamps[path] for path in read})

    def _read_shard(self, shard: BasenjiShard) -> Iterator[tuple[int, dict[str, Column]]]:
        """A few MB of records at a time, with their number."""
        if not self._stored_fields:
            yield shard.count or 0, {}
            return
        examples = examples_of(shard.path)
        wanted = itertools.islice(enumerate(examples), shard.count)
        slab_records = max(SLAB_BYTES // self._record_bytes, 1)
        count = 0
        for _, numbered in itertools.groupby(wanted, key=lambda item: item[0] // slab_records):
            records = [self._decode(example, shard.path, row) for row, example in numbered]
            count += len(records)
            yield len(records), {name: np.stack([record[name] for record in records]) for name in records[0]}
        count += sum(1 for _ in examples)
        if shard.count is not None and count != shard.count:
            raise count_mismatch(f"{shard.path} holds", count, join(self.folder, SEQUENCES), shard.count)

    def _coordinates(self, shard: BasenjiShard, first_row: int, count: int) -> dict[str, Column]:
        """Older folders list the whole input, and newer ones the target span. Both have the same middle."""
        bed = self._bed
        rows = bed.names.rows_of(shard.split)[shard.first + first_row :][:count]
        starts = bed.starts[rows] + (bed.ends[rows] - bed.starts[rows] - self.span) // 2
        return coordinate_columns([bed.chromosomes[row] for row in rows], starts, self.span)

    def _decode(self, example: bytes, path: str, row: int) -> dict[str, np.ndarray]:
        features = features_of(example, path)
        return {
            field.name: _value_of(field, features, f"{path} record {row}") for field in self._stored_fields
        }

    def to_json(self) -> dict[str, Any]:
        return {
            "folder": self.folder,
            "schema": self.schema.to_json(),
            "shards": [asdict(shard) for shard in self.shards],
            "span": self.span,
            "stamps": dict(self.stamps),
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        shards = [BasenjiShard(**shard) for shard in data["shards"]]
        return cls(data["folder"], Schema.from_json(data["schema"]), shards, data["span"], data["stamps"])

    def options(self) -> dict[str, Any]:
        return {"folder": self.folder, "splits": self.splits}

    @classmethod
    def reopen(cls, options: Mapping[str, Any]) -> Self:
        return cls.open(options["folder"], options["splits"], lambda _: None)


def _fields_of(layout: BasenjiLayout, first_shard: str, statistics_path: str) -> list[Field]:
    """The first record shows how the targets are stored, and whether there is a mask of unmappable bins."""
    example = next(examples_of(first_shard), None)
    if example is None:
        raise DataError(f"{first_shard} has no records. Copy it again.")
    if layout.crop < 0 or layout.bins * layout.bin + 2 * layout.crop != layout.length:
        raise DataError(
            f"{statistics_path}: {layout.bins:,} bins of {layout.bin:,} bases do not lie in the middle of "
            f"{layout.length:,}. Only targets along the sequence can be imported: use datapipe.write for others."
        )
    features = features_of(example, first_shard)
    targets = Field(
        "targets",
        "array",
        "float32" if "target" in features and features["target"].is_floats else "float16",
        (layout.bins, layout.track_count),
        follows="sequence",
        bin=layout.bin,
        crop=layout.crop,
    )
    fields = [Field("sequence", "dna", "uint8", (layout.length,)), targets]
    if "umap" in features:
        fields.append(
            Field(
                "umap", "array", "bool", (layout.bins,), follows="sequence", bin=layout.bin, crop=layout.crop
            )
        )
    for field in fields:
        _value_of(field, features, f"{first_shard} record 0")
    return [replace(field, compressed=True) for field in fields]


def _check_widths(bed: Bed, layout: BasenjiLayout) -> None:
    widths = bed.ends - bed.starts
    wrong = np.flatnonzero(~np.isin(widths, [layout.bins * layout.bin, layout.length]))
    if len(wrong):
        raise DataError(
            f"{bed.place(wrong[0])} spans {widths[wrong[0]]:,} bases, and the records have {layout.length:,}, with "
            f"targets on {layout.bins * layout.bin:,}. Use the {SEQUENCES} that was written with them."
        )


def _value_of(field: Field, features: Mapping[str, StoredValue], place: str) -> np.ndarray:
    name = _FEATURE_OF_FIELD[field.name]
    if name not in features:
        raise DataError(
            f"{place} has no feature {name}; it has {', '.join(sorted(features))}. Import one dataset of "
            "Basenji's at a time, and other TFRecords with datapipe.write."
        )
    data = features[name].data
    if field.kind == "dna" and len(data) == 4 * field.unit_bytes:
        return _ids_of_one_hot(np.frombuffer(data, np.uint8).reshape(-1, 4), place)
    if len(data) != field.unit_bytes:
        raise DataError(
            f"{place}: {name} has {len(data):,} bytes, and {STATISTICS} gives it {field.unit_bytes:,}. Use the "
            f"{STATISTICS} that was written with the records."
        )
    values = np.frombuffer(data, field.dtype).reshape(field.unit_shape)
    if field.kind != "dna":
        return values
    if values.max() >= len(_ID_OF_CODE):
        raise DataError(
            f"{place}: the sequence has a base {values.max()}, which is not from 0 to 4. Copy it again."
        )
    return _ID_OF_CODE[values]


def _ids_of_one_hot(one_hot: np.ndarray, place: str) -> np.ndarray:
    """An N has no channel set, or all four where 0.25 was saved as a bool."""
    hot = np.count_nonzero(one_hot, axis=1)
    mixed = np.flatnonzero((hot == 2) | (hot == 3))
    if len(mixed):
        raise DataError(
            f"{place}: position {mixed[0]} of the sequence is neither one-hot nor N. Copy it again."
        )
    return _ID_OF_CODE[np.where(hot == 1, one_hot.argmax(axis=1), len(_ID_OF_CODE) - 1)]
