"""Bases that windows of different splits share, in any dataset with the fields `chrom`, `start` and `end`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from datapipe.dataset.overlaps import (
    Overlaps,
    Places,
    Spans,
    count_overlaps,
    has_coordinates,
)
from datapipe.dataset.split import StoredSplit
from datapipe.errors import UsageError
from datapipe.format.genomes import GenomeSettings, genome_settings, is_same_genome
from datapipe.format.manifest import Manifest
from datapipe.format.series import Layout, read_layout

OTHER_SPLITS = "all others"


@dataclass(frozen=True)
class Leakage:
    """How many of the `windows` of `split` overlap one of `other`, which is a split or `OTHER_SPLITS`."""

    split: str
    other: str
    windows: int
    overlaps: Overlaps


def find_leakage(datasets: Mapping[str, Manifest]) -> list[Leakage]:
    """For each split against each other one and, if there are several, against all of them.

    The splits of one name in the datasets, which are given by their folders, count as one.
    """
    for folder, manifest in datasets.items():
        if not manifest.is_series and not has_coordinates(manifest.schema):
            raise UsageError(
                f"--leakage needs each record's place in the fields chrom, start and end, and {folder} has "
                f"{', '.join(manifest.schema.names)}. Convert it with these fields, or with datapipe genome."
            )
    places = Places()
    spans = defaultdict(list)
    for (folder, manifest), genome in zip(datasets.items(), _genome_numbers(list(datasets.values()))):
        layout = read_layout(folder, manifest) if manifest.is_series else None
        for split in manifest.splits:
            if layout:
                spans[split].append(_stretches_of(folder, layout, split, places, genome))
            else:
                spans[split].append(places.of_split(StoredSplit(folder, split, manifest), genome=genome))
    return list(_compare({split: Spans.joined(parts) for split, parts in spans.items()}))


def _stretches_of(folder: str, layout: Layout, split: str, places: Places, genome: int) -> Spans:
    """Windows may lie anywhere in a stretch, so each counts as one. Only chromosomes are shared between datasets."""
    names = (
        layout.names if layout.is_genome else [f"{folder} {number}" for number in range(len(layout.names))]
    )
    stretches = layout.with_windows(split)
    return Spans.of(
        places.numbers_of(names, genome)[stretches["series"]], stretches["start"], stretches["end"], 0
    )


def _genome_numbers(datasets: list[Manifest]) -> list[int]:
    """Equal for the datasets of one genome. Unless all say which genome they are of, they count as of one."""
    genomes: list[GenomeSettings] = [
        settings for dataset in datasets for settings in genome_settings(dataset)[:1]
    ]
    if sum("landmarks" in genome for genome in genomes) < len(datasets):
        return [0] * len(datasets)
    return [[is_same_genome(genome, other) for other in genomes].index(True) for genome in genomes]


def _compare(spans: dict[str, Spans]) -> Iterator[Leakage]:
    for split, windows in spans.items():
        others = {other: spans[other] for other in spans if other != split}
        if len(others) > 1:
            others[OTHER_SPLITS] = Spans.joined(list(others.values()))
        for other, other_windows in others.items():
            yield Leakage(split, other, len(windows), count_overlaps(windows, other_windows))
