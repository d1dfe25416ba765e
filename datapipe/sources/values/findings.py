"""What converting has to say about the records of one field."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Problem:
    """Why a record is bad, and the way out. Both are sentences without their full stop.

    `is_rare` is false where most records may be alike, so that skipping them would be harmful advice.
    """

    reason: str
    remedy: str
    is_rare: bool = True


class Unsuitable(Exception):
    """A type or shape cannot give the field. Whoever catches this knows the place, which `reason` follows."""

    def __init__(self, reason: str, remedy: str, is_rare: bool = True) -> None:
        super().__init__(f"{reason}. {remedy}")
        self.reason, self.remedy, self.is_rare = reason, remedy, is_rare


@dataclass
class Findings:
    """What was found in one field of some neighbouring records, which are numbered from 0.

    Attributes:
        bad: the first problem of each bad record.
        changes: for each kind of deliberate change, how many there were in each record.
        untrimmed: each record's length before `trim`.
        unpadded: the sizes of each record's last axes before `pad`, as int32 `[records, axes]`.
    """

    bad: dict[int, Problem] = field(default_factory=dict)
    changes: dict[str, np.ndarray] = field(default_factory=dict)
    untrimmed: np.ndarray | None = None
    unpadded: np.ndarray | None = None

    def reject(self, record: int, reason: str, remedy: str, is_rare: bool = True) -> None:
        self.bad.setdefault(record, Problem(reason, remedy, is_rare))

    def count(self, what: str, changed: np.ndarray, offsets: np.ndarray) -> None:
        """Notes a kind of change, given a flat mask of the changed values and where the records begin in it."""
        if changed.any():
            self.changes[what] = count_in_each(changed, offsets)

    def add(self, single: "Findings", records: range, total: int) -> None:
        """Takes what was found in a single value as found in each of `records`, of `total` in all."""
        where = slice(records.start, records.stop)
        if single.bad:
            self.bad.update(dict.fromkeys(records, single.bad[0]))
        for what, counts in single.changes.items():
            self.changes.setdefault(what, np.zeros(total, np.int64))[where] = counts[0]
        if single.untrimmed is not None:
            if self.untrimmed is None:
                self.untrimmed = np.zeros(total, np.int64)
            self.untrimmed[where] = single.untrimmed[0]
        if single.unpadded is not None:
            if self.unpadded is None:
                self.unpadded = np.zeros((total, single.unpadded.shape[1]), np.int32)
            self.unpadded[where] = single.unpadded[0]


def first_in_each(wrong: np.ndarray, offsets: np.ndarray) -> list[tuple[int, int, int]]:
    """`(record, position, flat index)` of the first true value in each record of a flat mask."""
    places = np.flatnonzero(wrong)
    records, firsts = np.unique(offsets.searchsorted(places, side="right") - 1, return_index=True)
    places = places[firsts]
    return list(zip(records.tolist(), (places - offsets[records]).tolist(), places.tolist()))


def count_in_each(mask: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """The true values in each record of a flat mask."""
    return np.diff(np.flatnonzero(mask).searchsorted(offsets))
