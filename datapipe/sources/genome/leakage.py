"""Bases that windows of different splits share, in any dataset with the fields `chrom`, `start` and `end`."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from datapipe.dataset.records import open_records
from datapipe.errors import UsageError
from datapipe.format.manifest import Manifest
from datapipe.format.schema import Schema
from datapipe.sources.genome.windows.overlaps import Overlaps, Spans, count_overlaps, count_self_overlaps
from datapipe.sources.source import Source

OTHER_SPLITS = "all others"
_NAMES = ("chrom", "start", "end")


@dataclass(frozen=True)
class Leakage:
    """How many of the `windows` of `split` overlap one of `other`, which is a split or `OTHER_SPLITS`."""

    split: str
    other: str
    windows: int
    overlaps: Overlaps


def has_coordinates(schema: Schema) -> bool:
    if not all(name in schema for name in _NAMES):
        return False
    chromosome, *ends = (schema[name] for name in _NAMES)
    are_positions = all(not end.shape and np.dtype(end.dtype).kind in "iu" for end in ends)
    return are_positions and (chromosome.kind == "text" or not chromosome.shape)


def find_leakage(folder: str, manifest: Manifest) -> list[Leakage]:
    """For each split against each other one and, if there are several, against all of them."""
    if not has_coordinates(manifest.schema):
        raise UsageError(
            f"--leakage needs each record's place in the fields chrom, start and end, and {folder} has "
            f"{', '.join(manifest.schema.names)}. Convert it with these fields, or with datapipe genome."
        )
    numbers: dict[object, int] = {}
    spans = {}
    for split in manifest.splits:
        records = open_records(folder, split)
        spans[split] = _spans_of(manifest.schema, numbers, *(records.column(name) for name in _NAMES))
    return list(_compare(spans))


def _compare(spans: dict[str, Spans]) -> Iterator[Leakage]:
    for split, windows in spans.items():
        others = {other: spans[other] for other in spans if other != split}
        if len(others) > 1:
            others[OTHER_SPLITS] = Spans.joined(list(others.values()))
        for other, other_windows in others.items():
            yield Leakage(split, other, len(windows), count_overlaps(windows, other_windows))


def overlap_warnings(source: Source, split: str, group_by: str | None) -> list[str]:
    """A warning if a holdout would draw from windows of `split` that overlap."""
    if group_by == "chrom" or not has_coordinates(source.schema):
        return []
    coordinates = source.only(_NAMES)
    numbers: dict[object, int] = {}
    parts = [
        _spans_of(source.schema, numbers, *(slab[name] for name in _NAMES))
        for task in range(coordinates.task_count)
        for slab in coordinates.read(task, skip_bad_records=True)
        if slab.split == split and len(slab)
    ]
    count = count_self_overlaps(Spans.joined(parts)) if parts else 0
    if not count:
        return []
    return [
        f"Warning: {count:,} windows of {split} overlap another, so a random holdout leaks bases between the "
        "splits. Hold out whole chromosomes with --group-by chrom. datapipe verify --leakage counts the overlaps."
    ]


def _spans_of(
    schema: Schema,
    numbers: dict[object, int],
    chromosomes: Iterable[object],
    starts: np.ndarray,
    ends: np.ndarray,
) -> Spans:
    """`numbers` gains each new chromosome. Margins count, since Jitter shows them to the model."""
    starts, ends = starts.astype(np.int64), ends.astype(np.int64)
    numbered = np.array([numbers.setdefault(name, len(numbers)) for name in chromosomes], np.int64)
    sequence = next((field for field in schema if field.kind == "dna" and not field.variable), None)
    if sequence is None:
        return Spans.of(numbered, starts, ends, 0)
    starts, ends = starts - sequence.margin, ends + sequence.margin
    crops = np.maximum(sequence.unit_shape[0] - (ends - starts), 0) // 2
    return Spans.of(numbered, starts, ends, crops)
