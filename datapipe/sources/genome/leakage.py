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
        if not has_coordinates(manifest.schema):
            raise UsageError(
                f"--leakage needs each record's place in the fields chrom, start and end, and {folder} has "
                f"{', '.join(manifest.schema.names)}. Convert it with these fields, or with datapipe genome."
            )
    places = Places()
    spans = defaultdict(list)
    for (folder, manifest), genome in zip(datasets.items(), _genome_numbers(list(datasets.values()))):
        for split in manifest.splits:
            spans[split].append(places.of_split(StoredSplit(folder, split, manifest), genome=genome))
    return list(_compare({split: Spans.joined(parts) for split, parts in spans.items()}))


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
