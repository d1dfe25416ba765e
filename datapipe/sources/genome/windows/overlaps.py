"""Counting the windows of one split that share bases with another."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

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
        overlapping_targets=_count_touching(windows.targets, others.targets),
        targets_inside_inputs=_count_touching(windows.targets, others.inputs),
        overlapping_inputs=_count_touching(windows.inputs, others.inputs),
    )


def count_self_overlaps(windows: Spans) -> int:
    """How many of the windows have an input that overlaps another's."""
    starts, ends = windows.inputs[np.argsort(windows.inputs[:, 0])].T
    overlaps = np.zeros(len(windows), bool)
    overlaps[1:] = np.maximum.accumulate(ends)[:-1] > starts[1:]
    overlaps[:-1] |= ends[:-1] > starts[1:]
    return int(np.count_nonzero(overlaps))


def _count_touching(spans: np.ndarray, others: np.ndarray) -> int:
    """A span touches another if, of those that start before its end, the furthest reaches past its start."""
    others = others[np.argsort(others[:, 0])]
    furthest_end = np.concatenate([[np.iinfo(np.int64).min], np.maximum.accumulate(others[:, 1])])
    earlier = others[:, 0].searchsorted(spans[:, 1])
    return int(np.count_nonzero(furthest_end[earlier] > spans[:, 0]))
