"""Where the windows of a genome lie, and counting those that share bases with others."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from datapipe._core.ragged import Ragged
from datapipe.dataset.stored_split import StoredSplit
from datapipe.format.genomes import Stretch, bare_name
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

    def of_split(self, split: StoredSplit, ids: np.ndarray | None = None, genome: int = 0) -> Spans:
        """Of some stored records, by default of all, in no particular order. It reads them once."""
        parts = []
        for _, values in split.fetcher.scan(PLACE_FIELDS, ids):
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
