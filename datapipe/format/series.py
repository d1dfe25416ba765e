"""Series as they are stored: `series.json`, and from it which record holds which steps.

A series is cut into *stretches*, each of one split, and a stretch into *pieces*, which are the stored records. The
pieces of a stretch have consecutive ids, and all but the last have the same number of steps. So only the stretches are
listed, and the place of any step is computed.
"""

import json
from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from datapipe._core import typed_json
from datapipe._core.ragged import Ragged, offsets_of, ranks_in_runs, round_up
from datapipe.errors import UsageError
from datapipe.format.assembly import Assembly
from datapipe.format.framing import Framing
from datapipe.format.index import row_dtype
from datapipe.format.manifest import DamageError, Manifest
from datapipe.format.schema import Schema
from datapipe.storage import join

STRETCH = np.dtype([("series", "<i8"), ("start", "<i8"), ("end", "<i8"), ("split", "<i8")])
"""The steps from `start` to `end` of a series, and their split. Series and splits go by number."""

# A record is read whole, so small pieces make windows cheap. These keep what they cost in space and memory low.
_LEAST_PIECE_BYTES = 4096
_LEAST_BYTES_FOR_A_STREAM = 8192  # beginning to inflate one takes as long as inflating a few KB
_LEAST_TIMES_THE_FRAME = 20
_MOST_PIECES = 1 << 21
_MOST_GROWN_BYTES = 4 << 20


@dataclass(frozen=True)
class Layout:
    """The series of a dataset, or of one part. A series' *number* is its place in `names`.

    Attributes:
        piece: the steps of every record but the last of a stretch. It is a multiple of `bin`.
        bin: the fewest steps that are whole rows of every field.
        names, lengths: of each series.
        splits: the names that the stretches' split numbers stand for.
        stretch_rows: the `STRETCH`es, by series and then by start. They cover each step once.
        is_genome: whether the series are chromosomes. Only then are the lists below used.
        gaps: the chromosome, start and end of each run of at least 10 N, in order.
        unmeasured: the chromosomes that a track lacks. Their targets are NaN, and they have no windows.
        unplaced: the contigs that belong to no split. They are stored in the first, and have no windows.
        untiled: the chromosomes that no track has, with zeros for targets. They have windows only on intervals.
    """

    piece: int
    bin: int
    names: Sequence[str]
    lengths: Sequence[int]
    splits: Sequence[str]
    stretch_rows: Sequence[tuple[int, int, int, int]]
    is_genome: bool = False
    gaps: Sequence[tuple[int, int, int]] = ()
    unmeasured: Sequence[int] = ()
    unplaced: Sequence[int] = ()
    untiled: Sequence[int] = ()

    @cached_property
    def stretches(self) -> np.ndarray:
        return np.array(self.stretch_rows, np.int64).reshape(-1, 4).view(STRETCH).reshape(-1)

    @cached_property
    def offsets(self) -> np.ndarray:
        """Where each series begins if all are laid end to end, and then the sum of their lengths."""
        return offsets_of(np.array(self.lengths, np.int64))

    @cached_property
    def name_column(self) -> Ragged:
        """The names as text, to index with series' numbers."""
        return Ragged.of_bytes([name.encode() for name in self.names])

    def assembly(self, path: str) -> Assembly:
        """The series as chromosomes, to look up the names in a file. `path` is for messages."""
        return Assembly(path, tuple(self.names), tuple(self.lengths))

    @cached_property
    def origins(self) -> np.ndarray:
        """The first step that is stored for each stretch. A bin that two stretches share is stored with both."""
        return self.stretches["start"] // self.bin * self.bin

    @cached_property
    def stored_ends(self) -> np.ndarray:
        """The step at which the records of each stretch end."""
        lengths = np.diff(self.offsets)[self.stretches["series"]]
        return np.minimum(round_up(self.stretches["end"], self.bin), lengths)

    @cached_property
    def piece_counts(self) -> np.ndarray:
        """Of each stretch."""
        return -(-(self.stored_ends - self.origins) // self.piece)

    def stretches_of(self, split: str) -> np.ndarray:
        return self.stretches[self.stretches["split"] == self.splits.index(split)]

    def pieces(self, split: str | None = None) -> np.ndarray:
        """A `STRETCH` for each record: of one split by id, or of all splits in the order of the series."""
        chosen = np.arange(len(self.stretches))
        if split is not None:
            chosen = chosen[self.stretches["split"] == self.splits.index(split)]
        stretches = np.repeat(chosen, self.piece_counts[chosen])
        pieces = self.stretches[stretches]
        pieces["start"] = self.origins[stretches] + self.piece * ranks_in_runs(self.piece_counts[chosen])
        pieces["end"] = np.minimum(pieces["start"] + self.piece, self.stored_ends[stretches])
        return pieces

    def with_windows(self, split: str) -> np.ndarray:
        """The stretches of a split in which windows may lie."""
        stretches = self.stretches_of(split)
        return stretches[~np.isin(stretches["series"], [*self.unmeasured, *self.unplaced])]

    def steps_by_split(self) -> dict[str, int]:
        """Of the splits that have any."""
        sizes = self.stretches["end"] - self.stretches["start"]
        steps = {name: int(sizes[self.stretches["split"] == n].sum()) for n, name in enumerate(self.splits)}
        return {name: count for name, count in steps.items() if count}

    def encode(self) -> bytes:
        return typed_json.encode(self) + b"\n"


def steps_in_piece(schema: Schema, bin: int, total_steps: int) -> int:
    """A power of two times `bin`, for a new dataset whose records have this schema."""
    step_bytes = sum(field.unit_bytes / field.bin for field in schema)
    frame = Framing(schema).empty_size + row_dtype(schema).itemsize
    for_few_pieces = min(total_steps * step_bytes / _MOST_PIECES, _MOST_GROWN_BYTES)
    for_streams = _LEAST_BYTES_FOR_A_STREAM * sum(field.compressed for field in schema)
    least = max(_LEAST_PIECE_BYTES, _LEAST_TIMES_THE_FRAME * frame, for_few_pieces, for_streams)
    steps = bin
    while steps * step_bytes < least:
        steps *= 2
    return steps


def pieces_are_no_records(folder: str, split: str) -> UsageError:
    """For whatever would take each stored record for an example."""
    return UsageError(
        f"{folder} holds series, and its records are only the pieces in which they are stored. Cut windows from them: "
        f"datapipe.open_records({folder!r}, {split!r}).windows(length). Readers take that view in place of the path. "
        "For stream and for commands, store it first with datapipe.write(view, folder)."
    )


def read_layout(folder: str, manifest: Manifest) -> Layout:
    """The series of all parts. The dataset must be one of series."""
    files = [part.series for part in manifest.parts if part.series]
    try:
        layout = _joined([_decode(file.read(folder)) for file in files])
        _check(layout, manifest)
    except DamageError:
        raise
    except (ValueError, TypeError, LookupError, ZeroDivisionError, OverflowError) as error:
        raise DamageError(
            f"{join(folder, files[-1].name)} does not describe this dataset's records"
        ) from error
    return layout


def _decode(data: bytes) -> Layout:
    """Not by `typed_json`, which would take seconds over a million rows."""
    stored = json.loads(data)
    return Layout(**{field.name: stored[field.name] for field in fields(Layout)})


def _joined(parts: list[Layout]) -> Layout:
    """A genome has one part."""
    first = parts[0]
    if len(parts) == 1:
        return first
    splits = list(dict.fromkeys(split for part in parts for split in part.splits))
    names: list[str] = []
    lengths: list[int] = []
    rows = []
    for part in parts:
        if (part.piece, part.bin, part.is_genome) != (first.piece, first.bin, False):
            raise ValueError("the parts differ")
        numbers = [splits.index(split) for split in part.splits]
        rows += [(series + len(names), start, end, numbers[n]) for series, start, end, n in part.stretch_rows]
        names += part.names
        lengths += part.lengths
    return Layout(first.piece, first.bin, names, lengths, splits, rows)


def _check(layout: Layout, manifest: Manifest) -> None:
    """Raises ValueError unless the stretches cover the series, and their pieces are the splits' records."""
    stretches, offsets = layout.stretches, layout.offsets
    starts, ends = (offsets[stretches["series"]] + stretches[edge] for edge in ("start", "end"))
    is_covered = np.array_equal(np.append(starts, offsets[-1]), np.append(0, ends)) and (starts < ends).all()
    is_inside = (stretches["start"] >= 0).all() and (ends <= offsets[stretches["series"] + 1]).all()
    counts = np.bincount(stretches["split"], layout.piece_counts).tolist()
    records = {layout.splits[split]: count for split, count in enumerate(counts) if count}
    has_all_records = records == {name: split.records for name, split in manifest.splits.items()}
    is_whole = len(layout.names) == len(layout.lengths) and layout.piece % layout.bin == 0
    if not (is_covered and is_inside and has_all_records and is_whole):
        raise ValueError("it does not add up")
