"""What a manifest says about a genome: which one it is, and which stretches of it are held out."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from datapipe.format.manifest import Manifest

Stretch = tuple[str, int, int]
"""A chromosome's name, a start and an end."""

GenomeSettings = Mapping[str, Any]
"""The options that `datapipe genome` stored for one part of a dataset."""

_MARKED_CHROMOSOMES = 32


def bare_name(name: str) -> str:
    """The same for the usual spellings of one chromosome: `chr1`, `Chr01` and `1`, or `chrM` and `MT`."""
    bare = re.sub(r"^(chromosome|chrom|chr)?[_-]?0*", "", name.lower())
    return "m" if bare in ("mt", "mito") else bare


def genome_settings(dataset: Manifest) -> list[GenomeSettings]:
    """Of each part that was made from a genome."""
    sources = [part.made.get("source", {}) for part in dataset.parts]
    return [source["options"] for source in sources if source.get("kind") == "genome"]


def landmarks_of(
    names: Sequence[str], lengths: Sequence[int], checksums: Sequence[int]
) -> dict[str, list[int]]:
    """The length and the checksum of the longest chromosomes, by which a genome is known under any file name."""
    longest = sorted(zip(lengths, names, checksums), reverse=True)[:_MARKED_CHROMOSOMES]
    return {name: [length, checksum] for length, name, checksum in longest}


def is_same_genome(first: GenomeSettings, second: GenomeSettings) -> bool:
    """Copies of one assembly may differ in their scaffolds, their spelling, and what is masked in places.

    Format 2 has no landmarks, so there only the path tells.
    """
    if "landmarks" not in first or "landmarks" not in second:
        return bool(first["fasta"] == second["fasta"])
    ours, theirs = ({bare_name(name): mark for name, mark in s["landmarks"].items()} for s in (first, second))
    common = ours.keys() & theirs.keys()
    same_lengths = all(ours[name][0] == theirs[name][0] for name in common)
    return same_lengths and any(ours[name] == theirs[name] for name in common)


def are_divided_alike(first: GenomeSettings, second: GenomeSettings) -> bool:
    """Whether the settings of two parts show that no place of their genome is in two splits."""
    if "windows_checksum" in first:
        return bool(first["windows_checksum"] == second.get("windows_checksum"))
    stretches = held_out_stretches(first)
    return stretches is not None and stretches == held_out_stretches(second)


def stretches_to_json(stretches: Iterable[Stretch]) -> list[str]:
    return [f"{name}:{start}-{end}" for name, start, end in stretches]


def held_out_stretches(settings: GenomeSettings) -> dict[str, list[Stretch]] | None:
    """The stretches of each split but train, or None if only the windows tell where the splits lie."""
    if "held_out" in settings:
        return {split: list(map(_stretch_of, texts)) for split, texts in settings["held_out"].items()}
    # Format 2 has only the options, and drew its shares by the windows.
    scheme = settings["splits"]
    if scheme["by_name"] or scheme["holdout"] or scheme["folds"]:
        return None
    assigned = {split: names for split, names in scheme["assign"].items() if split != "train"}
    return {split: [(name, 0, 1 << 40) for name in sorted(names)] for split, names in assigned.items()}


def _stretch_of(text: str) -> Stretch:
    name, _, span = text.rpartition(":")
    start, end = span.split("-")
    return name, int(start), int(end)
