"""What all sources of series share: the fields of a piece, the division into stretches, and the cutting into pieces."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from datapipe._core.checks import did_you_mean
from datapipe._core.hashing import derive
from datapipe._core.notices import counted, some
from datapipe._core.ragged import Ragged, offsets_of
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import MAX_RECORD_BYTES, Field, Schema
from datapipe.format.series import Layout, steps_in_piece
from datapipe.sources.slab import Slab, SlabNotes
from datapipe.sources.split_words import parent_of

GROUP = "series"
"""The one value of `--group-by` that series take."""
ONE_GENOME = "Give further tracks their own dataset, with the same --bin and splits, and use records.join."
_NAMES_OF_WINDOWS = ("series", "chrom", "start", "end", "strand")


class Series(NamedTuple):
    """A series as a source finds it, before any holdout."""

    name: str
    length: int
    split: str


def piece_schema(fields: Sequence[Field], length_field: str | None = None) -> Schema:
    """From fields whose first axis counts steps or bins. One leads, and all others follow it."""
    for given in fields:
        if given.name in _NAMES_OF_WINDOWS:
            raise UsageError(
                f"Windows have a field {given.name} of their own, so a series cannot. Give it another name."
            )
        if given.crop or given.margin:
            raise UsageError(
                f"{given.name} has a crop or a margin, and a series is stored whole. Pass them to records.windows."
            )
    unbinned = [given for given in fields if given.bin == 1]
    named = [
        length_field,
        *(given.follows for given in fields),
        *(f.name for f in unbinned if f.kind == "dna"),
    ]
    leader = next(filter(None, [*named, *(given.name for given in unbinned)]), "")
    if leader not in [given.name for given in unbinned]:
        raise UsageError(
            f"The other fields of a series follow {leader or 'one'}, which must be a field with a row for each step. "
            f"The fields are {', '.join(given.name for given in fields)}."
        )
    return Schema(tuple(replace(f, follows=None if f.name == leader else leader) for f in fields), leader)


def check_rows(place: str, schema: Schema, rows: Mapping[str, int]) -> int:
    """The steps of the series `place`, given the rows that each field has of it. Raises unless they agree."""
    steps = rows[str(schema.length_field)]
    for follower in schema:
        wanted = -(-steps // follower.bin)
        if rows[follower.name] != wanted:
            bins = f", which make {wanted:,} bins of {follower.bin}" if follower.bin > 1 else ""
            raise DataError(
                f"{place}: {follower.name} has {counted(rows[follower.name], 'row')}, and {schema.length_field} has "
                f"{counted(steps, 'step')}{bins}. Cut them to the same steps, or give a field of a lower rate its "
                "follows and bin."
            )
    return steps


@dataclass(frozen=True)
class Division:
    """How series are divided among splits.

    Attributes:
        holdout: the share of each held-out split. They take the last steps of each series, in this order.
        assign: the names of the series that form each split.
        is_whole: whether a holdout takes whole series, in a seeded order.
    """

    holdout: Mapping[str, float] = field(default_factory=dict)
    assign: Mapping[str, Sequence[str]] = field(default_factory=dict)
    is_whole: bool = False
    seed: int = 0

    def lay_out(self, found: Sequence[Series], schema: Schema, earlier: Layout | None = None) -> Layout:
        """The layout of a part. `earlier` is that of the dataset which it joins."""
        bin = math.lcm(*(stored.bin for stored in schema))
        lengths = [series.length for series in found]
        if not any(lengths):
            raise DataError("There are no steps to write. Check the inputs and the fields.")
        piece = earlier.piece if earlier else steps_in_piece(schema, bin, sum(lengths))
        size = sum(piece // stored.bin * stored.unit_bytes for stored in schema)
        if size > MAX_RECORD_BYTES:
            raise DataError(
                f"A record of {counted(piece, 'step')} would have {size:,} bytes, above the limit of "
                f"{MAX_RECORD_BYTES:,}. Store fewer fields, or smaller parts of them."
            )
        given = list(dict.fromkeys(series.split for series in found))
        parent = parent_of(given)
        for name in (*self.assign, *self.holdout):
            if name in given and (name != parent or name in self.holdout):
                raise UsageError(f"There is a split {name} already. Give the held-out steps another name.")
        splits = list(dict.fromkeys([*given, *self.assign, *self.holdout]))
        whole = self._whole_series(found, parent)
        rows = []
        for number, series in enumerate(found):
            ends = {whole.get(number, series.split): series.length}
            if series.split == parent and not self.is_whole:
                ends = self._ends(series.length, parent, bin)
            for start, (split, end) in zip([0, *ends.values()], ends.items()):
                if start < end:
                    rows.append((number, start, end, splits.index(split)))
        names = _distinct([series.name for series in found], earlier.names if earlier else ())
        layout = Layout(piece, bin, names, lengths, splits, rows)
        empty = [split for split in splits if split not in layout.steps_by_split()]
        if empty and not earlier:
            remedy = "Hold out fewer series" if self.is_whole else "Change the shares"
            raise DataError(
                f"The split {empty[0]} would be empty: there {'are' if found[1:] else 'is'} {len(found):,} series, "
                f"of at most {counted(max(lengths), 'step')}. {remedy}, or add data."
            )
        return layout

    def _ends(self, length: int, parent: str, bin: int) -> dict[str, int]:
        """Where each split's stretch of one series ends."""
        shares = list(self.holdout.values())
        ends = [length - round(length * sum(shares[number:])) for number in range(len(shares))]
        on_bins = [min(round(end / bin) * bin, length) for end in ends]
        return dict(zip([parent, *self.holdout], [*on_bins, length]))

    def _whole_series(self, found: Sequence[Series], parent: str) -> dict[int, str]:
        """The split of each series that is assigned or drawn."""
        free = [number for number, series in enumerate(found) if series.split == parent and series.length]
        split_of_name = {name: split for split, names in self.assign.items() for name in names}
        known = {found[number].name: None for number in free}
        for name in split_of_name:
            if name not in known:
                raise DataError(
                    f"No series of {parent} is named {name}.{did_you_mean(name, known)} The names are {some(known)}."
                )
        placed = {n: split_of_name[found[n].name] for n in free if found[n].name in split_of_name}
        if not self.is_whole:
            return placed
        free = sorted(set(free) - placed.keys(), key=lambda n: (derive(self.seed, found[n].name), n))
        reached = offsets_of(np.array([found[number].length for number in free], np.int64))
        first, share = 0, 0.0
        for place, split in enumerate(self.holdout):
            share += self.holdout[split]
            nearest = int(np.abs(reached - share * reached[-1]).argmin())
            # Each split gets a series, if that leaves one for each of the others.
            end = max(min(max(nearest, first + 1), len(free) - len(self.holdout) + place), first)
            placed |= dict.fromkeys(free[first:end], split)
            first = end
        return placed

    def describe(self) -> list[str]:
        """Sentences for the summary."""
        if not self.holdout:
            return []
        if self.is_whole:
            return ["The holdout takes whole series. It depends on the seed, and on their names and lengths."]
        order = f", in the order {', '.join(self.holdout)}" if len(self.holdout) > 1 else ""
        return [f"The holdout takes the last steps of each series{order}."]


def _distinct(names: Sequence[str], taken: Sequence[str]) -> list[str]:
    """A name that an earlier series has gets its series' number, as in `signal#3`."""
    seen, distinct = set(taken), []
    for number, name in enumerate(names, len(taken)):
        while name in seen:
            name = f"{name}#{number}"
        seen.add(name)
        distinct.append(name)
    return distinct


def slabs_of_pieces(
    schema: Schema,
    splits: Sequence[str],
    pieces: np.ndarray,
    values: Mapping[str, np.ndarray],
    file: str,
    file_number: int,
    notes: SlabNotes,
) -> Iterator[Slab]:
    """Cuts values into consecutive pieces, of which the first is the row `notes.first_row` of its file.

    Args:
        schema: of a piece.
        splits: the names that the pieces' split numbers stand for.
        pieces: some of `Layout.pieces()`.
        values: for each field, the rows of all these pieces, end to end.
        file, file_number, notes: as in a `Slab`.
    """
    steps = pieces["end"] - pieces["start"]
    columns = {f.name: Ragged(values[f.name], offsets_of(-(-steps // f.bin))) for f in schema}
    slab = Slab.from_columns(
        schema, columns, file=file, file_number=file_number, first_row=notes.first_row, notes=notes
    )
    return by_split(slab, pieces["split"], splits)


def by_split(slab: Slab, numbers: np.ndarray, splits: Sequence[str]) -> Iterator[Slab]:
    """A slab for each split, given each record's by number. They come in the order of their first rows."""
    notes = slab.notes
    for split in dict.fromkeys(numbers.tolist()):
        chosen = numbers == split
        part = slab if chosen.all() else slab.select(chosen)
        yield replace(part, split=splits[split], notes=replace(notes, first_row=int(part.rows[0])))
        notes = SlabNotes()


def place_of_piece(layout: Layout, piece: np.void) -> str:
    """For messages."""
    return f"steps {piece['start']:,} to {piece['end'] - 1:,} of the series {layout.names[piece['series']]}"
