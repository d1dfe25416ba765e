"""The shards of a Basenji folder, and the lines of `sequences.bed` that belong to each.

Records hold no coordinates. They follow their split's lines of `sequences.bed`, with shards in numeric order.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from datapipe.errors import DataError, UsageError
from datapipe.format.basenji import STATISTICS
from datapipe.format.schema import check_name
from datapipe.sources.basenji.shard_reader import examples_of
from datapipe.sources.genome.coordinates.assembly import list_names
from datapipe.sources.genome.coordinates.bed import Bed
from datapipe.sources.source import stamp_of
from datapipe.storage import is_remote, join, locate, store_for

SEQUENCES = "sequences.bed"
# Folders made for two species have the species' number in the middle.
_SHARD_NAME = re.compile(r"(?P<split>.+?)-(\d+-)?(?P<number>\d+)\.tfr")
# Up to here every shard is counted. Beyond, the first stands for all, and each is checked when it is read.
_COUNTED_BYTES = 64 << 20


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


def find_shards(folder: str, splits: Sequence[str]) -> dict[str, list[str]]:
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
            raise UsageError(f"{folder} has no records of {split}. Choose among {list_names(numbered)}.")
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


def place_shards(paths: dict[str, list[str]], bed: Bed) -> list[BasenjiShard]:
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
            raise count_mismatch(f"The {len(counts):,} shards of {split} hold", sum(counts), bed.path, lines)
        first = 0
        for path, count in zip(split_paths, counts):
            shards.append(BasenjiShard(path, split, first, count))
            first += count
    return shards


def _count(path: str) -> int:
    return sum(1 for _ in examples_of(path))


def count_mismatch(subject: str, records: int, bed_path: str, lines: int) -> DataError:
    return DataError(
        f"{subject} {records:,} records, and {bed_path} has {lines:,} lines for them, so their coordinates are "
        f"unknown. Copy any missing shards, or move {SEQUENCES} away to import the records without coordinates."
    )
