"""Which windows of a genome touch each other, and whether a mixture trains where it holds out."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from datapipe._core.ragged import Ragged
from datapipe.dataset.part import Part
from datapipe.dataset.record_set import RecordSet
from datapipe.dataset.split import StoredSplit
from datapipe.errors import UsageError
from datapipe.format.genomes import (
    Stretch,
    are_divided_alike,
    bare_name,
    genome_settings,
    held_out_stretches,
    is_same_genome,
)
from datapipe.format.manifest import Manifest
from datapipe.format.schema import Schema

PLACE_FIELDS = ("chrom", "start", "end")
_CHROMOSOME_DISTANCE = 1 << 42  # far enough apart that no flank reaches the next


@dataclass(frozen=True)
class Spans:
    """Where windows lie. Each array is `[windows, 2]`, of starts and ends on one axis for all chromosomes."""

    targets: np.ndarray
    inputs: np.ndarray

    @classmethod
    def of(
        cls, chromosomes: np.ndarray, starts: np.ndarray, ends: np.ndarray, crop: np.ndarray | int
    ) -> "Spans":
        """From numbered chromosomes, the targets' spans, and how far the inputs reach beyond each end."""
        offsets = chromosomes.astype(np.int64) * _CHROMOSOME_DISTANCE
        starts, ends = starts + offsets, ends + offsets
        return cls(np.stack([starts, ends], axis=1), np.stack([starts - crop, ends + crop], axis=1))

    @classmethod
    def joined(cls, parts: Sequence["Spans"]) -> "Spans":
        targets = np.concatenate([part.targets for part in parts])
        return cls(targets, np.concatenate([part.inputs for part in parts]))

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, chosen: np.ndarray) -> "Spans":
        return Spans(self.targets[chosen], self.inputs[chosen])


def has_coordinates(schema: Schema) -> bool:
    if not all(name in schema for name in PLACE_FIELDS):
        return False
    chromosome, *ends = (schema[name] for name in PLACE_FIELDS)
    are_positions = all(not end.shape and np.dtype(end.dtype).kind in "iu" for end in ends)
    return are_positions and (chromosome.kind == "text" or not chromosome.shape)


class Places:
    """Puts the windows of any datasets on one axis. The usual spellings of a chromosome are one chromosome."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, str], int] = {}

    def numbers_of(self, chromosomes: Iterable[object], genome: int = 0) -> np.ndarray:
        """A number for each name. `genome` tells apart the chromosomes of different genomes."""
        names = list(chromosomes)
        numbers = {}
        for name in set(names):
            text = name.decode(errors="surrogateescape") if isinstance(name, bytes) else str(name)
            numbers[name] = self._numbers.setdefault((genome, bare_name(text)), len(self._numbers))
        return np.array([numbers[name] for name in names], np.int64)

    def of_columns(
        self,
        schema: Schema,
        chromosomes: Iterable[object],
        starts: np.ndarray,
        ends: np.ndarray,
        genome: int = 0,
    ) -> Spans:
        """From the values of `PLACE_FIELDS`. Margins count, since Jitter shows them to the model."""
        numbers, starts, ends = (
            self.numbers_of(chromosomes, genome),
            starts.astype(np.int64),
            ends.astype(np.int64),
        )
        sequence = next((field for field in schema if field.kind == "dna" and not field.variable), None)
        if sequence is None:
            return Spans.of(numbers, starts, ends, 0)
        starts, ends = starts - sequence.margin, ends + sequence.margin
        crops = np.maximum(sequence.unit_shape[0] - (ends - starts), 0) // 2
        return Spans.of(numbers, starts, ends, crops)

    def of_split(self, split: Part, ids: np.ndarray | None = None, genome: int = 0) -> Spans:
        """Of some stored records, by default of all, in no particular order. It reads them once."""
        parts = []
        for _, values in split.scan(PLACE_FIELDS, ids):
            names, starts, ends = (values[name].to_column(split.schema[name]) for name in PLACE_FIELDS)
            assert isinstance(starts, np.ndarray) and isinstance(ends, np.ndarray)
            chromosomes = names.byte_rows() if isinstance(names, Ragged) else names.tolist()
            parts.append(self.of_columns(split.schema, chromosomes, starts, ends, genome))
        return Spans.joined(parts)

    def of_stretches(self, stretches: Sequence[Stretch]) -> np.ndarray:
        """`[stretches, 2]`, like an array of `Spans`."""
        edges = np.array([stretch[1:] for stretch in stretches], np.int64).reshape(-1, 2)
        return edges + self.numbers_of(stretch[0] for stretch in stretches)[:, None] * _CHROMOSOME_DISTANCE


@dataclass(frozen=True)
class Overlaps:
    """Of one split's windows, how many share at least a base with a window of another.

    Attributes:
        overlapping_targets: its target with the other's target.
        targets_inside_inputs: its target with the other's input.
        overlapping_inputs: its input with the other's input.
    """

    overlapping_targets: int
    targets_inside_inputs: int
    overlapping_inputs: int


def count_overlaps(windows: Spans, others: Spans) -> Overlaps:
    return Overlaps(
        overlapping_targets=count_touching(windows.targets, others.targets),
        targets_inside_inputs=count_touching(windows.targets, others.inputs),
        overlapping_inputs=count_touching(windows.inputs, others.inputs),
    )


def count_touching(spans: np.ndarray, others: np.ndarray) -> int:
    """How many of `spans` share a base with one of `others`. Both are `[count, 2]`.

    A span does if, of those that start before its end, the furthest reaches past its start.
    """
    others = others[np.argsort(others[:, 0])]
    furthest_end = np.concatenate([[np.iinfo(np.int64).min], np.maximum.accumulate(others[:, 1])])
    earlier = others[:, 0].searchsorted(spans[:, 1])
    return int(np.count_nonzero(furthest_end[earlier] > spans[:, 0]))


def check_held_out(members: Sequence[RecordSet]) -> None:
    """Raises if a window of one dataset lies where another dataset of its genome holds out a split.

    A split is held out if it is not train, and the mixture does not read it. Windows may lie in a split of their
    own name. Records are read only where the manifests do not show that the datasets agree.
    """
    parts = [part for member in members for part in member.used_parts]
    datasets = {part.folder: part.manifest for part in parts if genome_settings(part.manifest)}
    for folder, other in permutations(datasets, 2):
        if not _may_disagree(datasets[folder], datasets[other]):
            continue
        read = {part.name for part in parts if part.folder == other}
        for member in members:
            for part, _, ids in member.by_part():
                if part.folder == folder and has_coordinates(part.schema):
                    _check_part(part, ids, other, datasets[other], {"train", part.name, *read})


def _may_disagree(first: Manifest, second: Manifest) -> bool:
    ours, theirs = genome_settings(first), genome_settings(second)
    pairs = [(one, other) for one in ours for other in theirs if is_same_genome(one, other)]
    return not all(are_divided_alike(*pair) for pair in pairs)


def _check_part(part: Part, ids: np.ndarray, folder: str, other: Manifest, allowed: set[str]) -> None:
    stretches = [held_out_stretches(settings) for settings in genome_settings(other)]
    splits = dict.fromkeys([*other.splits, *(split for known in stretches for split in known or ())])
    held_out = [split for split in splits if split not in allowed]
    if not held_out:
        return
    places = Places()
    windows = places.of_split(part, ids)
    for split in held_out:
        listed = [stretch for known in stretches if known for stretch in known.get(split, ())]
        count = count_touching(windows.inputs, places.of_stretches(listed))
        if not count and None in stretches and split in other.splits:
            # Splits that a file names may meet with their flanks, so there only the targets count.
            count = count_touching(
                windows.targets, places.of_split(StoredSplit(folder, split, other)).targets
            )
        if count:
            raise UsageError(
                f"{count:,} of the {len(ids):,} windows of {part} lie in the part of the genome that {folder} holds "
                f"out as {split}, so reading them together would leak that split. Make both datasets with the same "
                "--assign, --holdout or --folds, and --seed; or leave these windows out with select."
            )
