"""The rule by which a worker puts any record into its split, knowing no other record.

For a holdout, every record has a 64-bit draw, made from the seed and its place or its group. Each held-out
split takes the draws up to a limit.
"""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np

from datapipe.sources.slab import Slab
from datapipe.sources.splits.group_keys import draws_for_groups, draws_for_records, group_keys

_UNDECIDED = -1


@dataclass(frozen=True)
class SplitRule:
    """Divides slabs in three steps: by `split_by`, then by `split_of_group`, then by `limits`.

    Attributes:
        splits: all splits of the dataset, in order.
        parent: the split that assigned and held-out records are taken from.
        split_by: the field whose value names the split, with `split_of_value` for each of its keys.
        group_by: the field whose equal values stay together. `split_of_group` has the groups that are placed
            already, by assignment or by an earlier part of the dataset.
        seed: of the draws.
        limits: the highest draw of each held-out split, rising.
        summary: sentences about the result, for the user.
    """

    splits: list[str]
    parent: str
    split_by: str | None = None
    split_of_value: Mapping[bytes, str] = field(default_factory=dict)
    group_by: str | None = None
    split_of_group: Mapping[bytes, str] = field(default_factory=dict)
    seed: int = 0
    limits: Mapping[str, int] = field(default_factory=dict)
    summary: list[str] = field(default_factory=list)

    def divide(self, slab: Slab) -> Iterator[Slab]:
        """The slab's records by split. Each piece has the whole slab's notes."""
        if not len(slab) or not (self.split_by or self.split_of_group or self.limits):
            yield slab
            return
        numbers = self._split_numbers(slab)
        for number in np.unique(numbers).tolist():
            yield slab.select(numbers == number).in_split(self.splits[number])

    def _split_numbers(self, slab: Slab) -> np.ndarray:
        """Each record's place in `splits`."""
        if self.split_by:
            numbers = self._look_up(group_keys(slab.columns[self.split_by]), self.split_of_value)
            numbers[numbers == _UNDECIDED] = self.splits.index(self.parent)
        else:
            numbers = np.full(len(slab), self.splits.index(slab.split))
        in_parent = numbers == self.splits.index(self.parent)
        if not in_parent.any():
            return numbers
        if self.group_by:
            keys = group_keys(slab.columns[self.group_by])
            placed = self._look_up(keys, self.split_of_group)
            moved = np.where(placed == _UNDECIDED, self._drawn(draws_for_groups(keys, self.seed)), placed)
        else:
            moved = self._drawn(draws_for_records(slab.origins(), self.seed))
        return np.where(in_parent, moved, numbers)

    def _look_up(self, keys: list[bytes], split_of: Mapping[bytes, str]) -> np.ndarray:
        number_of = {split: number for number, split in enumerate(self.splits)}
        return np.array([number_of[split_of[key]] if key in split_of else _UNDECIDED for key in keys])

    def _drawn(self, draws: np.ndarray) -> np.ndarray:
        numbers = np.array([self.splits.index(split) for split in (*self.limits, self.parent)])
        return numbers[np.array(list(self.limits.values()), np.uint64).searchsorted(draws)]

    def to_json(self) -> dict[str, Any]:
        data = asdict(self)
        for name in ("split_of_value", "split_of_group"):
            data[name] = {key.hex(): split for key, split in data[name].items()}
        data["limits"] = list(self.limits.items())  # their order matters
        return data

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> "SplitRule":
        values = dict(data)
        for name in ("split_of_value", "split_of_group"):
            values[name] = {bytes.fromhex(key): split for key, split in data[name].items()}
        values["limits"] = dict(data["limits"])
        return cls(**values)
