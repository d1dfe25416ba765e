"""A whole genome as a source of series. Its pieces are read like tiled windows, and cut where their stretch ends."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from datapipe._core.notices import counted, notify, some
from datapipe.errors import DataError, UsageError
from datapipe.format.assembly import Assembly
from datapipe.format.schema import Schema
from datapipe.format.series import Layout, steps_in_piece
from datapipe.format.windows import LEAST_GAP, WINDOW, WindowShape
from datapipe.sources.genome.options import GenomeOptions
from datapipe.sources.genome.plan import GenomeFiles, open_genome, report_lookalikes
from datapipe.sources.genome.source import GenomeSource, as_n, value_fields
from datapipe.sources.genome.splits import TRAIN
from datapipe.sources.genome.targets import GenomeScratch
from datapipe.sources.genome.tracks import Track
from datapipe.sources.series import ONE_GENOME, piece_schema, place_of_piece, slabs_of_pieces
from datapipe.sources.slab import Slab, SlabNotes


@dataclass(frozen=True, eq=False)
class GenomeSeries(GenomeSource):
    """Each chromosome is a series. A record's row is the number of its piece, and `genome.shape` is that of a piece."""

    kind: ClassVar[str] = "genome series"
    layout: Layout = field(kw_only=True)

    @classmethod
    def open(cls, options: GenomeOptions, add_to: str | None = None) -> Self:
        """Of the options' shape, only the bin counts."""
        if add_to is not None:
            raise UsageError(f"A whole genome cannot be added to {add_to}. {ONE_GENOME}")
        files = open_genome(options, LEAST_GAP)
        assembly, bin = files.assembly, options.shape.bin
        schema = _schema_of(options, files.tracks, not files.lookalikes)
        layout = _lay_out(files, options, steps_in_piece(schema, bin, int(assembly.offsets[-1])))
        _check_filled(layout, options)
        report_lookalikes(files.lookalikes, is_turned=False)
        return cls(
            genome=replace(options, shape=WindowShape(layout.piece, bin=bin)),
            assembly=assembly,
            tracks=files.tracks,
            pairs_are_known=not files.lookalikes,
            facts=files.facts,
            window_count=int(layout.piece_counts.sum()),
            split_names=layout.splits,
            filled_splits=list(layout.steps_by_split()),
            skipped=(),
            stamps=files.stamps,
            layout=layout,
        )

    @classmethod
    def reopen(cls, options: Mapping[str, Any]) -> Self:
        return cls.open(GenomeOptions.from_json(options))

    @cached_property
    def schema(self) -> Schema:  # type: ignore[override]
        return _schema_of(self.genome, self.tracks, self.pairs_are_known)

    @cached_property
    def _pieces(self) -> np.ndarray:
        return self.layout.pieces()

    def read(self, task: int, skip_bad_records: bool = False) -> Iterator[Slab]:
        assert self.folder is not None, "a source is prepared before it is read"
        scratch, shape = GenomeScratch(self.folder, self.assembly), self.genome.shape
        first = task * self._task_windows
        pieces = self._pieces[first : first + self._task_windows]
        steps = (pieces["end"] - pieces["start"])[:, None]
        bases = scratch.bases(pieces["series"], pieces["start"], shape.length)
        values = {"sequence": bases[np.arange(shape.length) < steps]}
        changes = as_n(values["sequence"])
        if self.tracks:
            targets = np.full(
                (len(pieces), shape.stored_bins, len(self.tracks)), np.nan, self.genome.dtype_name
            )
            measured = ~np.isin(pieces["series"], self.layout.unmeasured)
            if measured.any():
                windows = np.zeros(np.count_nonzero(measured), WINDOW)
                windows["chromosome"] = pieces["series"][measured]
                windows["start"] = pieces["start"][measured]
                targets[measured], saturated = self._read_targets(windows, scratch)
                changes |= saturated
            values["targets"] = targets[np.arange(0, shape.length, shape.bin) < steps]
        notes = SlabNotes(first, changes=changes)
        return slabs_of_pieces(self.schema, self.split_names, pieces, values, self.genome.fasta, 0, notes)

    def place_of(self, file_number: int, row: int) -> str:
        return place_of_piece(self.layout, self._pieces[row])


def _schema_of(options: GenomeOptions, tracks: Sequence[Track], pairs_are_known: bool) -> Schema:
    fields = value_fields(options, tracks, pairs_are_known)
    return piece_schema([replace(stored, shape=(None, *stored.shape[1:])) for stored in fields])


def _lay_out(files: GenomeFiles, options: GenomeOptions, piece: int) -> Layout:
    """Every chromosome is stored, so that any place can be read. Some are marked as having no windows."""
    assembly, tracks, lengths = files.assembly, files.chromosomes, np.array(files.assembly.lengths)
    unplaced = np.setdiff1d(np.flatnonzero(lengths), files.stretches["series"]).tolist()
    rows = files.stretches[files.stretches["start"] < files.stretches["end"]].tolist()
    rows = sorted([*rows, *((number, 0, assembly.lengths[number], 0) for number in unplaced)])
    if unplaced:
        notify(
            f"{_names(assembly, unplaced)} will have no windows. Such a contig belongs to a chromosome that is "
            "divided among the splits, and its place there is unknown."
        )
    is_tiled = tracks.tiled(options.splits.assign)
    lacked = np.flatnonzero(~is_tiled & (lengths > 0)).tolist()
    if options.missing_as_zero:
        tracks.report_missing(lengths, are_kept=True, noun="base")
        if lacked:
            notify(
                f"No track has {_names(assembly, lacked)}, so windows are not tiled there. --assign changes that."
            )
    elif lacked:
        notify(
            f"A track lacks {_names(assembly, lacked)} ({some(tracks.files_lacking(~is_tiled))}), so their "
            f"{counted(int(lengths[lacked].sum()), 'base')} are stored without targets, and will have no windows. "
            "--missing-as-zero gives them windows."
        )
    return Layout(
        piece,
        options.shape.bin,
        assembly.names,
        assembly.lengths,
        options.splits.names,
        rows,
        is_genome=True,
        gaps=files.gaps,
        unmeasured=[] if options.missing_as_zero else lacked,
        unplaced=unplaced,
        untiled=lacked if options.missing_as_zero else [],
    )


def _names(assembly: Assembly, numbers: list[int]) -> str:
    return some(assembly.names[number] for number in numbers)


def _check_filled(layout: Layout, options: GenomeOptions) -> None:
    """Raises if a split that was asked for can have no window."""
    scheme = options.splits
    filled = [name for name in layout.splits if len(layout.with_windows(name))]
    if not filled:
        raise DataError(
            f"No chromosome of {options.fasta} is in every track. Use other tracks, or --missing-as-zero."
        )
    for name in layout.splits:
        is_leftover = name == TRAIN and name not in scheme.assign and not scheme.is_drawn
        if name in filled or is_leftover:
            continue
        remedy = (
            "Give it others"
            if name in scheme.assign
            else "Give it a greater share, or chromosomes with --assign"
        )
        raise DataError(
            f"The split {name} would be empty: it has no chromosome that every track has. {remedy}."
        )
