"""`manifest.json`: written last, it says that a dataset is complete and what it consists of."""

import json
import re
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from datapipe._core.checks import did_you_mean
from datapipe.errors import DataError, UsageError
from datapipe.format.framing import crc32c
from datapipe.format.schema import Schema, check_name, format_version_of
from datapipe.storage import join, store_for

FORMAT_VERSION = 2  # the newest that this release reads
MANIFEST = "manifest.json"
SOURCES = "sources.json"
SKIPPED = "skipped.jsonl"
TFDS_FILES = ("dataset_info.json", "features.json")
TFDS_MARK = "Exported by datapipe."
STAGING = ".datapipe-staging"
MAX_RECORDS = 2**32 - 1
MAX_SHARDS = 99_999
SHARD_NAME = re.compile(r"(.+)-\d{5}-of-\d{5}\.tfrecord")
REMEDY = "Copy the dataset again or convert it anew; `datapipe verify` lists all that is damaged."
_MAX_MANIFEST_BYTES = 256 << 20


def shard_name(split: str, number: int, count: int) -> str:
    return f"{split}-{number:05}-of-{count:05}.tfrecord"


def index_name(split: str) -> str:
    return f"{split}.index.npy"


@dataclass(frozen=True)
class StoredFile:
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
        store = store_for(path)
        stat = store.stat(path)
        if stat is None:
            return f"{path} is missing"
        if stat.size != self.size:
            state = "truncated" if stat.size < self.size else "too long"
            return f"{path} is {state}: it has {stat.size:,} bytes, not {self.size:,}"
        return self._altered(path) if thorough and checksum_of(path, self.size) != self.crc32c else None

    @staticmethod
    def _altered(path: str) -> str:
        return f"{path} is altered: its checksum is not the manifest's"

    def check_size(self, folder: str) -> None:
        if damage := self.find_damage(folder, thorough=False):
            raise DataError(f"{damage}. {REMEDY}")

    def read(self, folder: str) -> bytes:
        """The whole file, checked."""
        self.check_size(folder)
        path = join(folder, self.name)
        data = store_for(path).read(path, 0, self.size)
        if crc32c(data) != self.crc32c:
            raise DataError(f"{self._altered(path)}. {REMEDY}")
        return data


def checksum_of(path: str, size: int) -> int:
    checksum, step = 0, 16 << 20
    for start in range(0, size, step):
        checksum = crc32c(store_for(path).read(path, start, min(step, size - start)), checksum)
    return checksum


@dataclass(frozen=True)
class Split:
    records: int
    index: StoredFile
    shards: tuple[StoredFile, ...]

    @property
    def size(self) -> int:
        return sum(shard.size for shard in self.shards)


@dataclass(frozen=True)
class Manifest:
    """
    Attributes:
        counts: records read, written and skipped, and by field whatever else conversion changed.
        made: the settings of the conversion. They hold no time and no runner, so equal jobs give equal bytes.
    """

    schema: Schema
    splits: dict[str, Split]
    sources: StoredFile
    skipped: StoredFile | None
    counts: dict[str, Any]
    made: dict[str, Any]

    def __post_init__(self) -> None:
        # Names are derived, never trusted: a manifest cannot point outside its folder.
        if self.sources.name != SOURCES or (self.skipped and self.skipped.name != SKIPPED) or not self.splits:
            raise ValueError("it lists the wrong files")
        if not isinstance(self.counts, dict) or not isinstance(self.made, dict):
            raise ValueError("its counts or settings are not objects")
        for name, split in self.splits.items():
            check_name("split", name)
            expected = [shard_name(name, i, len(split.shards)) for i in range(len(split.shards))]
            if [shard.name for shard in split.shards] != expected or split.index.name != index_name(name):
                raise ValueError(f"it lists the wrong files for {name}")
            counts = [shard.records for shard in split.shards]
            if (
                type(split.records) is not int
                or not 0 < min(counts) <= sum(counts) == split.records <= MAX_RECORDS
            ):
                raise ValueError(f"the record counts of {name} do not add up")

    @property
    def version(self) -> int:
        """The format version of its file: the oldest that can hold the dataset."""
        return format_version_of(self.schema)

    def files(self) -> Iterator[StoredFile]:
        for split in self.splits.values():
            yield from (*split.shards, split.index)
        yield from filter(None, (self.sources, self.skipped))

    def split(self, name: str) -> Split:
        if name not in self.splits:
            raise UsageError(
                f"There is no split {name!r}.{did_you_mean(str(name), self.splits)} "
                f"The splits are {', '.join(self.splits)}."
            )
        return self.splits[name]

    def encode(self) -> bytes:
        body = {
            "format": "datapipe",
            "format_version": self.version,
            "schema": self.schema.to_json(),
            "counts": self.counts,
            "made": self.made,
            "splits": {name: asdict(split) for name, split in self.splits.items()},
            "sources": asdict(self.sources),
            "skipped": self.skipped and asdict(self.skipped),
        }
        return (json.dumps({**body, "checksum": _checksum(body)}, indent=1) + "\n").encode()

    @classmethod
    def decode(cls, data: bytes, path: str) -> "Manifest":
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
            splits = {
                name: Split(
                    split["records"],
                    StoredFile(**split["index"]),
                    tuple(StoredFile(**shard) for shard in split["shards"]),
                )
                for name, split in body["splits"].items()
            }
            skipped = None if body["skipped"] is None else StoredFile(**body["skipped"])
            schema = Schema.from_json(body["schema"])
            manifest = cls(
                schema, splits, StoredFile(**body["sources"]), skipped, body["counts"], body["made"]
            )
            if version != manifest.version:
                raise ValueError(f"it says version {version} and holds version {manifest.version}")
            return manifest
        except DataError:
            raise
        except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
            raise DataError(f"{path} is damaged or not datapipe's: {cause}. {REMEDY}") from error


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
    return Manifest.decode(store.read(path), path)
