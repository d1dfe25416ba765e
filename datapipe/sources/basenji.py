"""A Basenji or Baskerville folder as a source, with the fields of `datapipe genome`. It needs no TensorFlow.

Records hold no coordinates. They follow their split's lines of `sequences.bed`, with shards in numeric order.
"""

import functools
import itertools
import re
import zlib
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format
from google.protobuf.message import DecodeError

from datapipe import dna
from datapipe._core.base_ids import N
from datapipe._core.notices import notify, some
from datapipe._core.ragged import Column, Ragged
from datapipe.errors import DataError, UsageError
from datapipe.format.bed import Bed, read_bed
from datapipe.format.framing import is_frame_header
from datapipe.format.genomes import STATISTICS, TARGETS, BasenjiLayout, read_statistics, with_tracks
from datapipe.format.schema import MAX_RECORD_BYTES, Field, Schema, check_name
from datapipe.sources.genome.source import COORDINATES, coordinate_columns
from datapipe.sources.slab import Slab
from datapipe.sources.source import SLAB_BYTES, Input, Source, Stamp, check_unchanged, stamp_of
from datapipe.sources.values import Findings, decode_one_hot, without_full_positions
from datapipe.storage import is_remote, join, locate, open_binary, store_for

_HEADER, _TRAILER = 12, 4
_READ_BYTES = 1 << 18
_INFLATED_BYTES = 4 << 20
_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32
SEQUENCES = "sequences.bed"
# Folders made for two species have the species' number in the middle.
_SHARD_NAME = re.compile(r"(?P<split>.+?)-(\d+-)?(?P<number>\d+)\.tfr")
# Up to here every shard is counted. Beyond, the first stands for all, and each is checked when it is read.
_COUNTED_BYTES = 64 << 20
_FEATURE_OF_FIELD = {"sequence": "sequence", "targets": "target", "umap": "umap"}
_ID_OF_CODE = dna.encode("ACGTN")
_USUAL_SHARD_RECORDS = 256
# What is needed of tf.train.Example. Its floats are packed, and so can be taken as bytes.
_EXAMPLE_PROTO = """
    name: "example.proto"
    message_type {name: "Example" field {name: "features" number: 1 type_name: "Features"}}
    message_type {
        name: "Features"
        field {name: "entries" number: 1 type_name: "Entry" label: LABEL_REPEATED}
    }
    message_type {
        name: "Entry"
        field {name: "name" number: 1 type: TYPE_BYTES}
        field {name: "feature" number: 2 type_name: "Feature"}
    }
    message_type {
        name: "Feature"
        field {name: "bytes_list" number: 1 type_name: "List"}
        field {name: "float_list" number: 2 type_name: "List"}
    }
    message_type {name: "List" field {name: "values" number: 1 type: TYPE_BYTES label: LABEL_REPEATED}}
"""


class _StoredValue(NamedTuple):
    """A feature's bytes, which may be those of a list of float32."""

    data: bytes
    is_floats: bool


def _damaged(path: str, cause: object) -> DataError:
    return DataError(
        f"{path} is cut short, damaged or not one of Basenji's compressed TFRecord files ({cause}). Copy or "
        "download it again."
    )


def _inflate(path: str) -> Iterator[bytes]:
    """zlib checks all bytes at the end of the stream, so the records' own checksums add nothing."""
    inflater = zlib.decompressobj(_ZLIB_OR_GZIP)
    with open_binary(path) as file:
        while not inflater.eof:
            packed = inflater.unconsumed_tail or file.read(_READ_BYTES)
            try:
                block = inflater.decompress(packed, _INFLATED_BYTES)
            except zlib.error as error:
                raise _damaged(path, error) from None
            if not packed and not block:
                raise _damaged(path, "its stream does not end")
            yield block
        if inflater.unused_data or file.read(1):
            raise _damaged(path, "more bytes follow its stream")


def _examples_of(path: str) -> Iterator[bytes]:
    """Each serialised Example. A file's damage may show only after its last."""
    held = bytearray()
    for block in _inflate(path):
        held += block
        while len(held) >= _HEADER:
            size = int.from_bytes(held[:8], "little")
            if not is_frame_header(bytes(held[:_HEADER])) or size > MAX_RECORD_BYTES:
                raise _damaged(path, "a record has a wrong header")
            if len(held) < _HEADER + size + _TRAILER:
                break
            yield bytes(held[_HEADER : _HEADER + size])
            del held[: _HEADER + size + _TRAILER]
    if held:
        raise _damaged(path, "it ends inside a record")


@functools.cache
def _example_class() -> Any:
    """In a pool of its own, so that it cannot clash with TensorFlow's."""
    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_EXAMPLE_PROTO, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("Example"))


def _features_of(example: bytes, path: str) -> dict[str, _StoredValue]:
    try:
        entries = _example_class().FromString(example).features.entries
    except DecodeError:
        raise _damaged(path, "a record is not a tf.train.Example") from None
    features = {}
    for entry in entries:
        is_floats = entry.feature.HasField("float_list")
        stored = entry.feature.float_list if is_floats else entry.feature.bytes_list
        features[entry.name.decode(errors="replace")] = _StoredValue(b"".join(stored.values), is_floats)
    return features


@dataclass(frozen=True)
class BasenjiShard:
    """`first` is its first record's place in its split. Without a `sequences.bed`, `count` is None."""

    path: str
    split: str
    first: int = 0
    count: int | None = None


def basenji_folder_among(inputs: Sequence[str], has_fields: bool) -> str | None:
    """The folder, if the inputs of a conversion are one that has a `statistics.json`."""
    if not inputs:
        return None
    folder = locate(inputs[0])
    store = store_for(folder)
    is_object = is_remote(folder) and store.stat(folder)
    if is_object or not store.stat(join(folder, STATISTICS)):
        return None
    if len(inputs) > 1:
        raise UsageError(
            f"{folder} is a Basenji folder, which is imported alone. Give each folder a dataset of its own; "
            "datapipe.mix reads several together."
        )
    if has_fields:
        raise UsageError(
            f"{folder} is a Basenji folder, whose fields are fixed. Leave out --field and --preset."
        )
    return folder


def _find_shards(folder: str, splits: Sequence[str]) -> dict[str, list[str]]:
    """The paths of the shards of each of `splits`, or else of every split, in order."""
    numbered: dict[str, list[tuple[int, str]]] = {}
    for place in (join(folder, "tfrecords"), folder):
        for match in filter(None, map(_SHARD_NAME.fullmatch, store_for(folder).names(place))):
            check_name("split", match["split"])
            numbered.setdefault(match["split"], []).append((int(match["number"]), join(place, match[0])))
        if numbered:
            break
    else:
        raise DataError(
            f"{folder} has a {STATISTICS}, but no files such as tfrecords/train-0.tfr. Copy them there."
        )
    for split in splits:
        if split not in numbered:
            raise UsageError(f"{folder} has no records of {split}. Choose among {some(numbered)}.")
    numbered = {split: numbered[split] for split in splits or numbered}
    for split, shards in numbered.items():
        shards.sort()
        for expected, (number, path) in enumerate(shards):
            if number > expected:
                raise DataError(f"Shard {expected} of {split} is missing before {path}. Copy it there.")
            if number < expected:
                raise DataError(
                    f"{path} is a second shard {number} of {split}. Keep each species in its own folder."
                )
    in_order = sorted(numbered, key=lambda split: (split != "train", split))
    return {split: [path for _, path in numbered[split]] for split in in_order}


def _place_shards(paths: dict[str, list[str]], bed: Bed) -> list[BasenjiShard]:
    """Gives each shard its lines of the BED file. Raises if the two do not have the same number of windows."""
    is_small = sum(int(stamp_of(path)[0]) for shards in paths.values() for path in shards) <= _COUNTED_BYTES
    usual_count = None if is_small else _count(max(paths.values(), key=len)[0])
    shards = []
    for split, split_paths in paths.items():
        lines = len(bed.names.rows_of(split))
        if usual_count is None:
            counts = [_count(path) for path in split_paths]
        else:
            counts = [usual_count] * (len(split_paths) - 1)
            counts.append(min(max(lines - sum(counts), 1), usual_count))
        if sum(counts) != lines:
            raise _count_mismatch(f"The {len(counts):,} shards of {split} hold", sum(counts), bed.path, lines)
        first = 0
        for path, count in zip(split_paths, counts):
            shards.append(BasenjiShard(path, split, first, count))
            first += count
    return shards


def _count(path: str) -> int:
    return sum(1 for _ in _examples_of(path))


def _count_mismatch(subject: str, records: int, bed_path: str, lines: int) -> DataError:
    return DataError(
        f"{subject} {records:,} records, and {bed_path} has {lines:,} lines for them, so their coordinates are "
        f"unknown. Copy any missing shards, or move {SEQUENCES} away to import the records without coordinates."
    )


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
    def open(cls, folder: str, splits: Sequence[str]) -> Self:
        """Takes `splits`, or else all. Raises for whatever can be known to be wrong."""
        paths = _find_shards(folder, splits)
        files = [join(folder, name) for name in (STATISTICS, TARGETS, SEQUENCES)]
        files += itertools.chain.from_iterable(paths.values())
        stamps = dict(zip(files, store_for(folder).map(stamp_of, files)))
        layout = read_statistics(join(folder, STATISTICS))
        span = layout.bins * layout.bin
        fields = _fields_of(layout, next(iter(paths.values()))[0], join(folder, STATISTICS))
        told = with_tracks(layout, join(folder, TARGETS))
        if not told.tracks:
            notify(f"{folder} has no {TARGETS}, so the tracks are numbered, and their strands are unknown.")
        tracks = told.tracks or tuple(map(str, range(layout.track_count)))
        fields[1] = replace(fields[1], tracks=tracks, strand_pairs=told.strand_pairs, scaling=told.scaling)
        if stamps[join(folder, SEQUENCES)]:
            bed = read_bed(join(folder, SEQUENCES), with_names=True)
            _check_widths(bed, layout)
            shards = _place_shards(paths, bed)
            absent = [split for split in bed.names.words if split and split not in paths]
            if absent and not splits:
                notify(f"{bed.path} also lists {some(absent)}, of which the folder has no records.")
            fields += COORDINATES
        else:
            notify(f"{folder} has no {SEQUENCES}, so the records have no coordinates.")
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
        examples = _examples_of(shard.path)
        wanted = itertools.islice(enumerate(examples), shard.count)
        slab_records = max(SLAB_BYTES // self._record_bytes, 1)
        count = 0
        for _, numbered in itertools.groupby(wanted, key=lambda item: item[0] // slab_records):
            records = [self._decode(example, shard.path, row) for row, example in numbered]
            count += len(records)
            yield len(records), {name: np.stack([record[name] for record in records]) for name in records[0]}
        count += sum(1 for _ in examples)
        if shard.count is not None and count != shard.count:
            raise _count_mismatch(f"{shard.path} holds", count, join(self.folder, SEQUENCES), shard.count)

    def _coordinates(self, shard: BasenjiShard, first_row: int, count: int) -> dict[str, Column]:
        """Older folders list the whole input, and newer ones the target span. Both have the same middle."""
        bed = self._bed
        rows = bed.names.rows_of(shard.split)[shard.first + first_row :][:count]
        starts = bed.starts[rows] + (bed.ends[rows] - bed.starts[rows] - self.span) // 2
        return coordinate_columns([bed.chromosomes[row] for row in rows], starts, self.span)

    def _decode(self, example: bytes, path: str, row: int) -> dict[str, np.ndarray]:
        features = _features_of(example, path)
        return {
            field.name: _value_of(field, features, f"{path} record {row}") for field in self._stored_fields
        }

    def options(self) -> dict[str, Any]:
        return {"folder": self.folder, "splits": self.splits}

    @classmethod
    def reopen(cls, options: Mapping[str, Any]) -> Self:
        return cls.open(options["folder"], options["splits"])


def _fields_of(layout: BasenjiLayout, first_shard: str, statistics_path: str) -> list[Field]:
    """The first record shows how the targets are stored, and whether there is a mask of unmappable bins."""
    example = next(_examples_of(first_shard), None)
    if example is None:
        raise DataError(f"{first_shard} has no records. Copy it again.")
    if layout.crop < 0 or layout.bins * layout.bin + 2 * layout.crop != layout.length:
        raise DataError(
            f"{statistics_path}: {layout.bins:,} bins of {layout.bin:,} bases do not lie in the middle of "
            f"{layout.length:,}. Only targets along the sequence can be imported: use datapipe.write for others."
        )
    features = _features_of(example, first_shard)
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


def _value_of(field: Field, features: Mapping[str, _StoredValue], place: str) -> np.ndarray:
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
    findings = Findings()
    bits = without_full_positions(Ragged.of_matrix(one_hot[None] != 0))
    ids = decode_one_hot(bits, "ACGT", findings).values
    if findings.bad:
        raise DataError(f"{place}: in the sequence, {findings.bad[0].reason}. Copy it again.")
    ids[ids == 0] = N
    return ids
