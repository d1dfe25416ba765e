"""`manifest.json`: written last, it says that a dataset is complete and which parts and files it consists of.

Each append adds a part, and changes no file but the manifest. A part's shards continue their split's numbering and keep
its first count: after `train-00001-of-00002` comes `train-00002-of-00002`. TensorFlow Datasets can only read shards
whose names follow one pattern.
"""

import dataclasses
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

import numpy as np

from datapipe._core import typed_json
from datapipe._core.checks import did_you_mean
from datapipe.errors import DataError, UsageError
from datapipe.format.framing import crc32c
from datapipe.format.schema import MAX_RECORD_BYTES, Field, Schema, check_name
from datapipe.storage import join, store_for
from datapipe.storage.store import REQUEST_BYTES

REMEDY = "Copy the dataset again or convert it anew; `datapipe verify` lists all that is damaged."
_READ_BYTES = 16 << 20
FORMAT_VERSION = 3  # the one that this release writes, and the newest that it reads
MANIFEST = "manifest.json"
SOURCES = "sources.json"
SKIPPED = "skipped.jsonl"
SERIES = "series.json"
TFDS_FILES = ("dataset_info.json", "features.json")
TFDS_MARK = "Exported by datapipe."
STAGING = ".datapipe-staging"
MAX_RECORDS = 2**32 - 1
MAX_SHARDS = 99_999
SHARD_NAME = re.compile(r"(.+)-\d{5}-of-\d{5}\.tfrecord")
INDEX_NAME = re.compile(r"(.+)\.index(?:\.\d+)?\.npy")
_EXTRACT_NAME = re.compile(r"(.+)\.extract(?:\.\d+)?\.bin")
_OTHER_NAME = re.compile(r"manifest\.json|(sources|series)(\.\d+)?\.json|skipped(\.\d+)?\.jsonl")
_MAX_MANIFEST_BYTES = 256 << 20


class DamageError(DataError):
    """A stored file is not what the manifest says. `problem` is the message without its remedy."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem

    def __str__(self) -> str:
        return f"{self.problem}. {REMEDY}"


@dataclass(frozen=True)
class StoredFile:
    """A file's name in its folder, its bytes, their checksum, and how many records or entries it holds."""

    name: str
    size: int
    crc32c: int
    records: int

    def __post_init__(self) -> None:
        if not all(type(value) is int and value >= 0 for value in (self.size, self.crc32c, self.records)):
            raise ValueError(f"the entry of {self.name} is not made of whole numbers")

    def find_damage(self, folder: str, *, thorough: bool = True) -> str | None:
        """What is wrong with the file, if anything. Unless `thorough`, only its size is looked at."""
        path = join(folder, self.name)
        stat = store_for(path).stat(path)
        if stat is None:
            return f"{path} is missing"
        if stat.size != self.size:
            state = "truncated" if stat.size < self.size else "too long"
            return f"{path} is {state}: it has {stat.size:,} bytes, not {self.size:,}"
        if thorough and checksum_of(path, self.size) != self.crc32c:
            return altered(path)
        return None

    def check_size(self, folder: str) -> None:
        """Raises if the file is missing or of another size."""
        problem = self.find_damage(folder, thorough=False)
        if problem:
            raise DamageError(problem)

    def read(self, folder: str) -> bytes:
        """The whole file, checked."""
        self.check_size(folder)
        path = join(folder, self.name)
        data = read_present(path, 0, self.size)
        if crc32c(data) != self.crc32c:
            raise DamageError(altered(path))
        return data

    def read_array(self, folder: str, part: range | None = None, checksum: int | None = None) -> np.ndarray:
        """The bytes of a large file, or of a part with its own checksum. A store gets several requests at once."""
        self.check_size(folder)
        path, part = join(folder, self.name), range(self.size) if part is None else part
        store, data = store_for(path), np.zeros(len(part), np.uint8)
        try:
            store.map(
                lambda at: store.read_into(path, part.start + at, data[at : at + REQUEST_BYTES]),
                range(0, len(data), REQUEST_BYTES),
            )
        except FileNotFoundError:
            raise vanished(path) from None
        if crc32c(data.data) != (self.crc32c if checksum is None else checksum):
            raise DamageError(altered(path))
        return data


def read_present(path: str, start: int = 0, size: int | None = None) -> bytes:
    """Reads a file that was there a moment ago."""
    try:
        return store_for(path).read(path, start, size)
    except FileNotFoundError:
        raise vanished(path) from None


def vanished(path: str) -> DataError:
    return DataError(
        f"{path} has just vanished: it is being replaced or removed. Try again once that has ended."
    )


def altered(path: str) -> str:
    return f"{path} is altered: its checksum is not the manifest's"


def checksum_of(path: str, size: int) -> int:
    """The CRC-32C of a file's first `size` bytes."""
    checksum = 0
    for start in range(0, size, _READ_BYTES):
        checksum = crc32c(read_present(path, start, min(_READ_BYTES, size - start)), checksum)
    return checksum


def shard_name(split: str, number: int, count: int) -> str:
    return f"{split}-{number:05}-of-{count:05}.tfrecord"


def index_name(split: str, part: int = 0) -> str:
    return name_in_part(f"{split}.index.npy", part)


def extract_name(split: str, part: int) -> str:
    return name_in_part(f"{split}.extract.bin", part)


def name_in_part(name: str, part: int) -> str:
    """`sources.json` for the first part, then `sources.1.json`, and so on."""
    stem, _, extension = name.rpartition(".")
    return f"{stem}.{part}.{extension}" if part else name


def is_dataset_file(name: str) -> bool:
    """Whether a dataset may have a file of this name."""
    return any(pattern.fullmatch(name) for pattern in (SHARD_NAME, INDEX_NAME, _EXTRACT_NAME, _OTHER_NAME))


@dataclass(frozen=True)
class Section:
    """Some bytes of an extract: the moments of a field along `axis`, or without an axis a copy of the field."""

    field: str
    axis: int | None
    size: int
    crc32c: int


@dataclass(frozen=True)
class Extract:
    """The file that `format.extract` describes, for the records of the split's index of this number."""

    index: int
    file: StoredFile
    sections: tuple[Section, ...]


@dataclass(frozen=True)
class Split:
    """The files of a split. Each index describes the shards that come after those of the index before it."""

    records: int
    indexes: tuple[StoredFile, ...]
    shards: tuple[StoredFile, ...]
    extracts: tuple[Extract, ...] = ()

    @property
    def size(self) -> int:
        """The bytes of its shards."""
        return sum(shard.size for shard in self.shards)

    @property
    def first_shard_count(self) -> int:
        """How many shards it had before anything was appended. All their names end in this number."""
        ends = accumulate(shard.records for shard in self.shards)
        return sum(end <= self.indexes[0].records for end in ends)

    def check(self, name: str) -> None:
        """Raises ValueError unless the files have the names and counts that a split of this name must have."""
        counts = [shard.records for shard in self.shards]
        adds_up = (
            type(self.records) is int
            and 0 < min(counts) <= sum(counts) == self.records <= MAX_RECORDS
            and sum(index.records for index in self.indexes) == self.records
        )
        if not adds_up:
            raise ValueError(f"the record counts of {name} do not add up")
        count = self.first_shard_count
        expected = [shard_name(name, number, count) for number in range(len(self.shards))]
        expected += [index_name(name, part) for part in range(len(self.indexes))]
        if [file.name for file in (*self.shards, *self.indexes)] != expected:
            raise ValueError(f"it lists the wrong files for {name}")
        for extract in self.extracts:
            sizes = [section.size for section in extract.sections]
            fits = (
                min(sizes) >= 0
                and sum(sizes) == extract.file.size
                and extract.index in range(len(self.indexes))
            )
            if not fits or extract.file.name != extract_name(name, extract.index):
                raise ValueError(f"it lists the wrong extracts for {name}")


@dataclass(frozen=True)
class SourceOptions:
    """A kind of source, and the options with which it gives the same records again."""

    kind: str
    options: dict[str, Any]


@dataclass(frozen=True)
class Made:
    """The settings of one conversion. They hold no time and no runner, so equal jobs give equal bytes.

    Attributes:
        datapipe: the release.
        holdout_owed: how many records each held-out split lacks of its share.
        source: None if the records came from a program or a pipeline of the user's own.
        input_marks: a hash of each input's size and ends, by which an append recognises it.

    The others are keywords of `datapipe.convert`.
    """

    datapipe: str = ""
    num_shards: int | None = None
    seed: int = 0
    shuffle: bool = True
    holdout: dict[str, float] = field(default_factory=dict)
    group_by: str | None = None
    assign: dict[str, tuple[str, ...]] = field(default_factory=dict)
    split_by: str | None = None
    holdout_owed: dict[str, float] = field(default_factory=dict)
    source: SourceOptions | None = None
    input_marks: list[str | None] = field(default_factory=list)


@dataclass(frozen=True)
class Part:
    """Where the records of one conversion came from. A dataset has one part, and one more for each append.

    Attributes:
        sources: the list of its source files.
        skipped: the list of its skipped records, if there were any.
        made: its settings.
        first_file: the number by which indexes know its first source file.
        series: the list of its series, if its records are their pieces.
    """

    sources: StoredFile
    skipped: StoredFile | None
    made: Made
    first_file: int
    series: StoredFile | None = None


@dataclass(frozen=True)
class Manifest:
    """What a dataset consists of.

    Attributes:
        splits: with the records of all parts.
        counts: records read, written and skipped, and by field whatever else conversion changed, in all parts.
        version: of the file that it was read from. It is always written in the newest.
    """

    schema: Schema
    counts: dict[str, Any]
    splits: dict[str, Split]
    parts: tuple[Part, ...]
    version: int = field(default=FORMAT_VERSION, metadata=typed_json.NOT_STORED)

    def __post_init__(self) -> None:
        # Names are derived, never trusted: a manifest cannot point outside its folder.
        if not self.splits or not self.parts:
            raise ValueError("it lists no splits or no parts")
        if max(field.unit_bytes for field in self.schema) > MAX_RECORD_BYTES:
            raise ValueError("a field is larger than any record can be")
        files = 0
        for number, part in enumerate(self.parts):
            if part.sources.name != name_in_part(SOURCES, number) or part.first_file != files:
                raise ValueError("it lists the wrong files")
            if part.skipped and part.skipped.name != name_in_part(SKIPPED, number):
                raise ValueError("it lists the wrong files")
            if (part.series and part.series.name) != (
                name_in_part(SERIES, number) if self.is_series else None
            ):
                raise ValueError("it lists the wrong files")
            files += part.sources.records
        for name, split in self.splits.items():
            check_name("split", name)
            split.check(name)

    @property
    def is_series(self) -> bool:
        """Whether the records are pieces of series, which `format.series` describes."""
        return self.parts[0].series is not None

    def files(self) -> Iterator[StoredFile]:
        """All files but the manifest itself."""
        for split in self.splits.values():
            yield from split.shards
            yield from split.indexes
            yield from (extract.file for extract in split.extracts)
        yield from self.lists()

    def lists(self) -> Iterator[StoredFile]:
        """The files that list sources, skipped records and series."""
        for part in self.parts:
            yield part.sources
            if part.skipped:
                yield part.skipped
            if part.series:
                yield part.series

    def source_options(self, kind: str) -> list[dict[str, Any]]:
        """Of each part whose source is of this kind."""
        sources = [part.made.source for part in self.parts]
        return [source.options for source in sources if source and source.kind == kind]

    def split(self, name: str) -> Split:
        if name not in self.splits:
            raise UsageError(
                f"There is no split {name!r}.{did_you_mean(str(name), self.splits)} "
                f"The splits are {', '.join(self.splits)}."
            )
        return self.splits[name]

    def encode(self) -> bytes:
        body = {"format": "datapipe", "format_version": FORMAT_VERSION, **typed_json.to_plain(self)}
        return (json.dumps({**body, "checksum": _checksum(body)}, indent=1) + "\n").encode()

    @classmethod
    def decode(cls, data: bytes, path: str) -> "Manifest":
        """The reverse of `encode`. `path` is for messages."""
        try:
            body = json.loads(data)
            version = body["format_version"]
            if version > FORMAT_VERSION:
                raise DataError(
                    f"{path} has format version {version}, which is newer than version {FORMAT_VERSION} that "
                    "this datapipe reads. Upgrade datapipe."
                )
            if body.pop("checksum") != _checksum(body):
                raise ValueError("its checksum does not match")
            if version < 3:
                _upgrade(body)
            stored = {key: body[key] for key in ("schema", "counts", "splits", "parts")}
            manifest = typed_json.from_plain(cls, stored)
            return manifest if version == FORMAT_VERSION else replace(manifest, version=version)
        except DataError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise DataError(f"{path} is damaged or not datapipe's: {cause}. {REMEDY}") from error


def _upgrade(body: dict[str, Any]) -> None:
    """Brings a manifest of version 1 or 2 to today's form. Those keep the first part apart from the others."""
    first = {"sources": body["sources"], "skipped": body["skipped"], "made": body["made"], "first_file": 0}
    body["parts"] = [first, *body.get("appended", ())]
    for split in body["splits"].values():
        split["indexes"] = [split.pop("index"), *split.pop("appended_indexes", ())]

    # Only the settings say which fields were padded. `pad=` put the sizes of `x` in `x_shape`.
    padded = {text.partition("=")[0] for text in body["made"].get("fields", ()) if ",pad=" in text}
    entries = {entry["name"]: entry for entry in body["schema"]["fields"]}
    for name in padded & entries.keys():
        if f"{name}_shape" in entries:
            entries[name]["sizes"] = f"{name}_shape"

    # The options of HDF5, FASTA and FASTQ files lie among the other settings.
    settings = {setting.name for setting in dataclasses.fields(Made)}
    for part in body["parts"]:
        made = part["made"]
        options = {key: made.pop(key) for key in list(made) if key not in settings}
        if "inputs" in options:
            made["source"] = {"kind": "files", "options": options}


def _checksum(body: dict[str, Any]) -> int:
    return crc32c(json.dumps(body, sort_keys=True, separators=(",", ":")).encode())


def read_manifest(folder: str) -> Manifest:
    path = join(folder, MANIFEST)
    store = store_for(path)
    stat = store.stat(path)
    if stat is None:
        if STAGING in store.names(folder):
            raise DataError(
                f"{folder} has no {MANIFEST}: its conversion has not finished. If none is running, run the "
                "same datapipe-gen command again."
            )
        raise DataError(
            f"{folder} is not a dataset: there is no {path}. Name a folder that datapipe-gen wrote."
        )
    if stat.size > _MAX_MANIFEST_BYTES:
        raise DataError(f"{path} is damaged: no manifest has {stat.size:,} bytes. {REMEDY}")
    return Manifest.decode(read_present(path), path)


class SourceEntry(NamedTuple):
    """A source file's path and, where its records are groups, their names by row."""

    path: str | None
    groups: list[str | None]


def read_sources(folder: str, manifest: Manifest) -> list[SourceEntry]:
    """The source files of all parts, by the numbers that the indexes use."""
    entries = [entry for part in manifest.parts for entry in json.loads(part.sources.read(folder))]
    return [SourceEntry(entry["path"], entry["groups"]) for entry in entries]


@dataclass(frozen=True)
class _SplitEnd:
    """How far a split has come."""

    records: int = 0
    shards: int = 0
    first_shard_count: int = 0
    indexes: int = 0


@dataclass(frozen=True)
class NextPart:
    """The ids and file names with which a conversion goes on from a dataset. `NextPart()` starts a new one.

    Attributes:
        number: 0 for a new dataset.
        first_file: what to add to the numbers of the conversion's source files, in its indexes.
    """

    number: int = 0
    first_file: int = 0
    ends: dict[str, _SplitEnd] = field(default_factory=dict)

    @classmethod
    def after(cls, manifest: Manifest | None) -> "NextPart":
        if manifest is None:
            return cls()
        ends = {
            name: _SplitEnd(split.records, len(split.shards), split.first_shard_count, len(split.indexes))
            for name, split in manifest.splits.items()
        }
        return cls(len(manifest.parts), sum(part.sources.records for part in manifest.parts), ends)

    def _end(self, split: str) -> _SplitEnd:
        return self.ends.get(split, _SplitEnd())

    def first_id(self, split: str) -> int:
        return self._end(split).records

    def check_room(self, split: str, records: int, shards: int) -> None:
        """Raises if a split cannot take this many more records and shards."""
        end = self._end(split)
        if end.records + records > MAX_RECORDS or end.shards + shards > MAX_SHARDS:
            raise UsageError(
                f"{split} would have {end.records + records:,} records in {end.shards + shards:,} shards, and "
                f"the limits are {MAX_RECORDS:,} and {MAX_SHARDS:,}. Put the new records in another split."
            )

    def shard_name(self, split: str, number: int, count: int) -> str:
        """Of shard `number` among the `count` that this part adds to a split."""
        end = self._end(split)
        return shard_name(split, end.shards + number, end.first_shard_count or count)

    def index_number(self, split: str) -> int:
        return self._end(split).indexes

    def index_name(self, split: str) -> str:
        return index_name(split, self.index_number(split))

    @property
    def sources_name(self) -> str:
        return name_in_part(SOURCES, self.number)

    @property
    def skipped_name(self) -> str:
        return name_in_part(SKIPPED, self.number)

    @property
    def series_name(self) -> str:
        return name_in_part(SERIES, self.number)


def as_stored(new: Field, stored: Field) -> Field:
    """A field of new records as a dataset would keep it. They can join the dataset if that equals `stored`."""
    # How a value was stored in its source, or is stored here, does not change what it means.
    new = replace(new, compressed=stored.compressed, base_order=stored.base_order)
    if stored.scaling is None:  # format 2 has none, and takes tracks for unstranded where that is in doubt
        new = replace(new, scaling=None, strand_pairs=new.strand_pairs or stored.strand_pairs)
    if stored.tracks is None and all(name.isdigit() for name in new.tracks or ()):  # numbers are no names
        new = replace(new, tracks=None)
    if new.shape and stored.shape and (new.variable or stored.variable):
        # The new values may happen to have one length, or be too few to show it. Each is checked as it is stored.
        new = replace(new, shape=(stored.shape[0], *new.shape[1:]))
    return new


def append_part(
    old: Manifest | None, schema: Schema, counts: dict[str, Any], splits: dict[str, Split], part: Part
) -> Manifest:
    """The manifest of a dataset with one more part, whose files are named as `NextPart.after(old)` says.

    `old` is None for a new dataset. The other arguments are as in `Manifest`, for the new records alone.
    """
    if old is None:
        return Manifest(schema, counts, splits, (part,))
    if schema != old.schema:
        raise UsageError("The new records' fields differ from the dataset's. Convert both in the same way.")
    joined = dict(old.splits)
    for name, new in splits.items():
        before = joined.get(name, Split(0, (), ()))
        joined[name] = Split(
            before.records + new.records,
            before.indexes + new.indexes,
            before.shards + new.shards,
            before.extracts + new.extracts,
        )
    return Manifest(schema, _summed(old.counts, counts), joined, (*old.parts, part))


def _summed(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Adds up nested counts."""
    total = dict(old)
    for key, value in new.items():
        if isinstance(value, dict):
            total[key] = _summed(old.get(key, {}), value)
        else:
            total[key] = old.get(key, 0) + value
    return total
