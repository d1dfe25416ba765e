"""The rule by which a worker puts any record into its split, knowing no other record.

Every record has a 64-bit draw, made from the seed and its place or its group. Each held-out split takes the draws
below a limit. A group is the records that have equal values of one field, and its key is that value's stored bytes.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from datapipe import dna
from datapipe._core.hashing import derive, digest, scramble
from datapipe._core.ragged import Column, Ragged
from datapipe.format.schema import Field
from datapipe.sources.fastx.parsers import fragment_of
from datapipe.sources.slab import Slab
from datapipe.sources.splits.options import SplitOptions
from datapipe.sources.syntax import natural_key

_MOST_LISTED = 30


def group_keys(column: Column) -> list[bytes]:
    """The key of each record. Numbers that are equal have one key, and so has every NaN."""
    if not len(column):
        return []
    if not isinstance(column, Ragged):
        column = Ragged.of_matrix(column.reshape(len(column), -1))
    values = column.values
    if values.dtype.kind in "fc":
        values = np.where(
            np.isnan(values), values.dtype.type(np.nan), values + values.dtype.type(0)
        )  # no -0.0
    return Ragged(values, column.offsets).byte_rows()


def group_name(field: Field, key: bytes) -> str:
    """The value as a user would write it. A category has its name."""
    if field.kind == "text":
        return key.decode(errors="surrogateescape")
    values = np.frombuffer(key, field.dtype)
    if field.kind == "dna":
        return str(dna.decode(values))
    if field.alphabet:
        return "".join(field.alphabet[letter - 1] for letter in values.tolist())
    categories = {code: name for name, code in field.enum or ()}
    return " ".join(categories.get(value) or _number(value) for value in values)


def _number(value: np.generic) -> str:
    return str(value).removesuffix(".0")  # MATLAB and pandas keep whole numbers as floats


def listed(names: Iterable[str]) -> str:
    """Names in natural order, or the first of many."""
    ordered = sorted(names, key=natural_key)
    text = ", ".join(ordered[:_MOST_LISTED])
    if len(ordered) > _MOST_LISTED:
        text += f" and {len(ordered) - _MOST_LISTED:,} more"
    return text


def draws_for_records(origins: np.ndarray, seed: int) -> np.ndarray:
    """A uniform uint64 for each place in the inputs."""
    return scramble(origins, derive(seed, "holdout"))


def draws_for_groups(keys: Sequence[bytes], seed: int) -> np.ndarray:
    """A uniform uint64 for each key, which depends on nothing but the key and the seed."""
    digests = {key: digest(key) for key in set(keys)}
    return draws_for_records(np.array([digests[key] for key in keys], np.uint64), seed)


@dataclass(frozen=True)
class SplitRule:
    """Divides slabs in three steps: by `split_by`, then by `placed`, then by `limits`.

    Attributes:
        splits: all splits of the dataset, in order.
        parent: the split that assigned and held-out records are taken from.
        options: those that it follows: the user's, and what an append takes over from the dataset.
        split_by: the field whose value names the split, with `split_of_value` for each of its keys.
        group_by: the field whose equal values have one draw. With `by_fragment` it holds the names of reads, and
            mates have one draw.
        draws_from: in place of a field, the draw that records have from each of these origins on, rising.
        seed: of the draws.
        placed: the split of each draw that is assigned, or that an earlier part of the dataset has.
        limits: the first draw that each held-out split does not take, rising.
        owed: how many records each held-out split still lacks of its share. The next append makes up for them.
        summary: sentences about the result, for the user.
    """

    splits: list[str]
    parent: str
    options: SplitOptions
    split_by: str | None = None
    split_of_value: Mapping[bytes, str] = field(default_factory=dict)
    group_by: str | None = None
    by_fragment: bool = False
    draws_from: Mapping[int, int] = field(default_factory=dict)
    seed: int = 0
    placed: Mapping[int, str] = field(default_factory=dict)
    limits: Mapping[str, int] = field(default_factory=dict)
    owed: Mapping[str, float] = field(default_factory=dict)
    summary: list[str] = field(default_factory=list)

    def saying(self, *lines: str) -> "SplitRule":
        return replace(self, summary=[*self.summary, *lines])

    def with_draws(self, origins: np.ndarray, draws: np.ndarray) -> "SplitRule":
        """Gives each of the parent's records its draw."""
        order = np.argsort(origins)
        origins, draws = origins[order], draws[order]
        changes = np.flatnonzero(np.append(True, draws[1:] != draws[:-1]))
        return replace(self, draws_from=dict(zip(origins[changes].tolist(), draws[changes].tolist())))

    def with_fewest_placed(self) -> "SplitRule":
        """Without the placed draws that the limits put into the same split. Every worker reads the rule."""
        drawn = replace(self, placed={}).numbers_for(np.array(list(self.placed), np.uint64)).tolist()
        pairs = zip(self.placed.items(), drawn)
        return replace(self, placed={draw: split for (draw, split), at in pairs if self.splits[at] != split})

    def divide(self, slab: Slab) -> Iterator[Slab]:
        """The slab's records by split. Each piece has the whole slab's notes."""
        if not len(slab) or not (self.split_by or self.placed or self.limits):
            yield slab
            return
        if self.split_by:
            number_of = {key: self.splits.index(split) for key, split in self.split_of_value.items()}
            numbers = np.array([number_of[key] for key in group_keys(slab.columns[self.split_by])])
        else:
            numbers = np.full(len(slab), self.splits.index(slab.split))
        in_parent = numbers == self.splits.index(self.parent)
        if in_parent.any() and (self.placed or self.limits):
            numbers = np.where(in_parent, self.numbers_for(self.draws_of(slab)), numbers)
        for number in np.unique(numbers).tolist():
            yield slab.select(numbers == number).in_split(self.splits[number])

    def keys_of(self, column: Column) -> list[bytes]:
        """The group of each value of the field `group_by`."""
        keys = group_keys(column)
        return list(map(fragment_of, keys)) if self.by_fragment else keys

    def draws_of(self, slab: Slab) -> np.ndarray:
        if self.group_by:
            return draws_for_groups(self.keys_of(slab.columns[self.group_by]), self.seed)
        if self.draws_from:
            origins, draws = self._draws_from
            return draws[origins.searchsorted(slab.origins(), side="right") - 1]
        return draws_for_records(slab.origins(), self.seed)

    @cached_property
    def _draws_from(self) -> np.ndarray:
        return np.array([list(self.draws_from), list(self.draws_from.values())], np.uint64)

    def numbers_for(self, draws: np.ndarray) -> np.ndarray:
        """The place in `splits` of the parent's records with these draws."""
        choices = np.array([self.splits.index(split) for split in (*self.limits, self.parent)])
        numbers = choices[np.array(list(self.limits.values()), np.uint64).searchsorted(draws, side="right")]
        if self.placed:
            for at, draw in enumerate(draws.tolist()):
                if draw in self.placed:
                    numbers[at] = self.splits.index(self.placed[draw])
        return numbers
