"""What conversion has to say about the records of one field."""

from dataclasses import dataclass, field

import numpy as np


class Unsuitable(Exception):
    """A source's type or shape cannot give the field. Whoever catches it knows the place."""


@dataclass
class Findings:
    """
    Attributes:
        bad: the reason and the remedy for each bad record, by its number in the slab.
        changes: for each kind of deliberate change, how many there were in each record.
        untrimmed: each record's length before `trim`.
    """

    bad: dict[int, str] = field(default_factory=dict)
    changes: dict[str, np.ndarray] = field(default_factory=dict)
    untrimmed: np.ndarray | None = None

    def reject(self, record: int, reason: str) -> None:
        self.bad.setdefault(record, reason)


def first_in_each(wrong: np.ndarray, offsets: np.ndarray) -> list[tuple[int, int, int]]:
    """`(record, position, flat index)` of the first true value in each record of a flat mask."""
    places = np.flatnonzero(wrong)
    records, firsts = np.unique(offsets.searchsorted(places, side="right") - 1, return_index=True)
    places = places[firsts]
    return list(zip(records.tolist(), (places - offsets[records]).tolist(), places.tolist()))


def count_in_each(mask: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The true values in each record of a flat mask."""
    return np.diff(np.flatnonzero(mask).searchsorted(offsets))
