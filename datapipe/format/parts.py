"""Adding records to a dataset as a new part. No file of an earlier part changes; only the manifest does.

A part's shards continue their split's numbering and keep its first count: after `train-00001-of-00002` comes
`train-00002-of-00002`. TensorFlow Datasets can only read shards whose names follow one pattern.
"""

from dataclasses import asdict, dataclass, field, replace
from typing import Any

from datapipe.errors import UsageError
from datapipe.format.manifest import (
    MAX_RECORDS,
    MAX_SHARDS,
    SKIPPED,
    SOURCES,
    Manifest,
    Part,
    Split,
    index_name,
    name_in_part,
    shard_name,
)
from datapipe.format.schema import Field, Schema
from datapipe.format.stored_file import StoredFile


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

    def index_name(self, split: str) -> str:
        return index_name(split, self._end(split).indexes)

    @property
    def sources_name(self) -> str:
        return name_in_part(SOURCES, self.number)

    @property
    def skipped_name(self) -> str:
        return name_in_part(SKIPPED, self.number)

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> "NextPart":
        ends = {name: _SplitEnd(**end) for name, end in data["ends"].items()}
        return cls(data["number"], data["first_file"], ends)


def as_stored(new: Field, stored: Field) -> Field:
    """A field of new records as a dataset would keep it. They can join the dataset if that equals `stored`."""
    # How a value was stored in its source, or is stored here, does not change what it means.
    new = replace(new, compressed=stored.compressed, base_order=stored.base_order)
    if stored.scaling is None:  # format 2 has none, and takes tracks for unstranded where that is in doubt
        new = replace(new, scaling=None, strand_pairs=new.strand_pairs or stored.strand_pairs)
    if new.shape and stored.shape and (new.variable or stored.variable):
        # The new values may happen to have one length, or be too few to show it. Each is checked as it is stored.
        new = replace(new, shape=(stored.shape[0], *new.shape[1:]))
    return new


def append_part(
    old: Manifest | None,
    schema: Schema,
    splits: dict[str, Split],
    sources: StoredFile,
    skipped: StoredFile | None,
    counts: dict[str, Any],
    made: dict[str, Any],
) -> Manifest:
    """The manifest of a dataset with one more part, whose files are named as `NextPart.after(old)` says.

    Args:
        old: the dataset so far, or None if there is none.
        schema, splits, sources, skipped, counts, made: as in `Manifest`, for the new records alone.
    """
    if old is None:
        return Manifest(schema, splits, sources, skipped, counts, made)
    if schema != old.schema:
        raise UsageError("The new records' fields differ from the dataset's. Convert both in the same way.")
    joined = dict(old.splits)
    for name, split in splits.items():
        joined[name] = _joined(joined[name], split) if name in joined else split
    part = Part(sources, skipped, made, NextPart.after(old).first_file)
    return replace(old, splits=joined, counts=_summed(old.counts, counts), appended=(*old.appended, part))


def _joined(old: Split, new: Split) -> Split:
    return Split(
        records=old.records + new.records,
        index=old.index,
        shards=old.shards + new.shards,
        appended_indexes=old.appended_indexes + new.indexes,
    )


def _summed(old: dict[str, Any], new: dict[str, Any]) -> dict[str, Any]:
    """Adds up nested counts."""
    total = dict(old)
    for key, value in new.items():
        if isinstance(value, dict):
            total[key] = _summed(old.get(key, {}), value)
        else:
            total[key] = old.get(key, 0) + value
    return total
