"""A genome, its intervals and its tracks as a source of records."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np

from datapipe._core.base_ids import N
from datapipe._core.notices import notify
from datapipe._core.ragged import Column, Ragged
from datapipe._core.typed_json import NOT_STORED
from datapipe.errors import UsageError
from datapipe.format.assembly import Assembly
from datapipe.format.manifest import read_manifest
from datapipe.format.schema import Field, Schema
from datapipe.format.windows import CHROM, END, START, STRAND, turned
from datapipe.sources.genome.binning import Formula
from datapipe.sources.genome.options import GenomeOptions
from datapipe.sources.genome.plan import (
    GenomePlan,
    as_in_dataset,
    check_no_leak,
    check_same_scaling,
    plan_genome,
)
from datapipe.sources.genome.splits import SplitScheme
from datapipe.sources.genome.targets import GenomeScratch, TargetReader, prepare_regions
from datapipe.sources.genome.tracks import Track
from datapipe.sources.genome.windows import check_filled
from datapipe.sources.series import by_split
from datapipe.sources.slab import SkippedRecord, Slab, SlabNotes
from datapipe.sources.source import Input, Source, Stamp, check_unchanged

COORDINATES = (CHROM, START, END)
# A task opens every track once, so it should not be small; and it holds its records, so it must not be large.
_MAX_TASK_BYTES = 64 << 20
_MAX_TASK_WINDOWS = 1 << 16
_MIN_TASK_VALUES = 1 << 22
_MIN_TASK_VALUES_PER_TRACK = 1 << 21
_MAX_TASK_VALUES = 1 << 31
_WANTED_TASKS = 32
_Changes = dict[tuple[str, str], int]


def coordinate_columns(chromosomes: Sequence[str], starts: np.ndarray, span: int) -> dict[str, Column]:
    """The values of `COORDINATES`, for targets that cover `span` bases from each start."""
    starts = np.ascontiguousarray(starts, np.int64)
    return {
        "chrom": Ragged.of_bytes([name.encode() for name in chromosomes]),
        "start": starts,
        "end": starts + span,
    }


def value_fields(genome: GenomeOptions, tracks: Sequence[Track], pairs_are_known: bool) -> list[Field]:
    """The sequence, and the targets if there are tracks."""
    shape = genome.shape
    fields = [Field("sequence", "dna", "uint8", (shape.stored_length,), margin=shape.margin)]
    if tracks:
        targets = Field(
            "targets",
            "array",
            genome.dtype_name,
            (shape.stored_bins, len(tracks)),
            follows="sequence",
            bin=shape.bin,
            crop=shape.crop,
            margin=shape.margin,
            tracks=tuple(track.identifier for track in tracks),
            strand_pairs=tuple(track.strand_pair for track in tracks) if pairs_are_known else None,
            scaling=tuple(Formula(track, genome.scaling_name, shape.bin).describe() for track in tracks),
        )
        fields.append(targets)
    return [replace(field, compressed=genome.compress) for field in fields]


def as_n(bases: np.ndarray) -> _Changes:
    """Turns the ambiguity codes among these base ids into N."""
    if bases.max() <= N:
        return {}
    count = int(np.count_nonzero(bases > N))
    np.minimum(bases, N, out=bases)
    return {("sequence", "ambiguity codes stored as N"): count}


@dataclass(frozen=True, eq=False)
class GenomeSource(Source):
    """The records' rows are the lines of the intervals, or the numbers of the tiled windows.

    Attributes:
        pairs_are_known: false if tracks look like two strands, and nothing says whether they are.
        facts: as in `GenomeFiles`.
        split_names: what the windows' split numbers stand for. `filled_splits` are those that have windows.
        skipped: the intervals that are not on the genome.
        windows: known only where the source was opened. Workers read theirs from `folder`.
    """

    kind: ClassVar[str] = "genome"

    genome: GenomeOptions
    assembly: Assembly
    tracks: Sequence[Track]
    pairs_are_known: bool
    facts: Mapping[str, Any]
    window_count: int
    split_names: Sequence[str]
    filled_splits: Sequence[str]
    skipped: Sequence[SkippedRecord]
    stamps: Mapping[str, Stamp]
    folder: str | None = None
    windows: np.ndarray | None = field(default=None, repr=False, metadata=NOT_STORED)

    @classmethod
    def open(cls, options: GenomeOptions, add_to: str | None = None) -> Self:
        """Opens every file, and raises for whatever can be known to be wrong.

        Args:
            options: what to make.
            add_to: the folder of the dataset that the windows will join, if there is one.
        """
        if add_to is None:
            plan = plan_genome(options)
            check_filled(plan.windows, options, each_split=True)
            if len(plan.windows.filled_splits) > 1 and not options.splits.by_name:
                notify(
                    "No window shares a base with another split, so nothing leaks by position. That holds across "
                    f"all datasets made from this genome with {options.splits.flags}."
                )
            return cls._of_plan(plan, options)
        dataset = read_manifest(add_to)
        if dataset.is_series:
            raise UsageError(
                f"{add_to} holds series, so windows cannot be added to it. Cut them with records.windows."
            )
        options = as_in_dataset(options, dataset)
        plan = plan_genome(options)
        check_filled(plan.windows, options, each_split=False)
        check_same_scaling(plan.files.tracks, dataset)
        check_no_leak(plan, options, add_to, dataset)
        return cls._of_plan(plan, options)

    @classmethod
    def _of_plan(cls, plan: GenomePlan, options: GenomeOptions) -> Self:
        splits = plan.windows.filled_splits
        skipped = [replace(record, split=splits[0]) for record in plan.windows.skipped]
        return cls(
            genome=options,
            assembly=plan.files.assembly,
            tracks=plan.files.tracks,
            pairs_are_known=not plan.files.lookalikes,
            facts=plan.files.facts,
            window_count=len(plan.windows.windows),
            split_names=plan.windows.splits,
            filled_splits=splits,
            skipped=skipped,
            stamps=plan.files.stamps,
            windows=plan.windows.windows,
        )

    @cached_property
    def schema(self) -> Schema:  # type: ignore[override]
        stored = value_fields(self.genome, self.tracks, self.pairs_are_known)
        return Schema.of([*stored, *COORDINATES, *([STRAND] if self.genome.stranded else [])])

    @property
    def _path(self) -> str:
        return self.genome.intervals or self.genome.fasta

    @property
    def _record_bytes(self) -> int:
        return self.genome.shape.record_bytes(len(self.tracks), self.genome.dtype_name)

    @property
    def _values_per_window(self) -> int:
        """A measure of the work, which goes by the bases that are read and not by the bins that are stored."""
        shape = self.genome.shape
        return shape.stored_length + shape.stored_span * len(self.tracks)

    @cached_property
    def inputs(self) -> Sequence[Input]:  # type: ignore[override]
        return [Input(self._path, self.splits[0], self.window_count, self.window_count * self._record_bytes)]

    @property
    def splits(self) -> list[str]:
        return list(self.filled_splits)

    @property
    def worker_paths(self) -> list[str]:
        """The genome and all BED files reach the workers through `prepare`."""
        return [track.file for track in self.tracks if track.format != "BED"]

    @property
    def size(self) -> int:
        return self.window_count * max(self._values_per_window, self._record_bytes)

    @cached_property
    def _task_windows(self) -> int:
        least = max(_MIN_TASK_VALUES, _MIN_TASK_VALUES_PER_TRACK * len(self.tracks))
        values = min(max(self.size // _WANTED_TASKS, least), _MAX_TASK_VALUES)
        fitting = min(
            values // self._values_per_window, _MAX_TASK_BYTES // self._record_bytes, _MAX_TASK_WINDOWS
        )
        return max(fitting, 1)

    @property
    def task_count(self) -> int:
        return -(-self.window_count // self._task_windows)

    def prepare(self, folder: str) -> Self:
        scratch = GenomeScratch(folder, self.assembly)
        scratch.write_bases()
        if self.windows is not None:
            scratch.write_windows(self.windows)
        prepare_regions(self.genome, self.tracks, scratch)
        read_later = set(self.worker_paths)
        check_unchanged({path: stamp for path, stamp in self.stamps.items() if path not in read_later})
        return replace(self, folder=folder, windows=None)

    def read(self, task: int, skip_bad_records: bool = False) -> Iterator[Slab]:
        assert self.folder is not None, "a source is prepared before it is read"
        scratch = GenomeScratch(self.folder, self.assembly)
        first = task * self._task_windows
        windows = scratch.windows(range(first, min(first + self._task_windows, self.window_count)))
        columns, changes = self._read_columns(windows, scratch)
        notes = SlabNotes(skipped=tuple(self.skipped) if task == 0 else (), changes=changes)
        slab = Slab.from_columns(self.schema, columns, file=self._path, rows=windows["row"], notes=notes)
        return by_split(slab, windows["split"], self.split_names)

    def _read_columns(
        self, windows: np.ndarray, scratch: GenomeScratch
    ) -> tuple[dict[str, Column], _Changes]:
        """The values of the windows, and how many were changed on purpose."""
        shape = self.genome.shape
        names = [self.assembly.names[number] for number in windows["chromosome"].tolist()]
        columns = coordinate_columns(names, windows["start"], shape.span)
        sequences = scratch.bases(windows["chromosome"], windows["start"] - shape.flank, shape.stored_length)
        values, changes = {"sequence": sequences}, as_n(sequences)
        if self.tracks:
            values["targets"], saturated = self._read_targets(windows, scratch)
            changes |= saturated
        on_minus = windows["strand"] < 0
        for name, array in values.items():
            array[on_minus] = turned(self.schema[name], array[on_minus])
            columns[name] = array
        if self.genome.stranded:
            columns["strand"] = windows["strand"].astype(STRAND.dtype)
        return columns, changes

    def _read_targets(self, windows: np.ndarray, scratch: GenomeScratch) -> tuple[np.ndarray, _Changes]:
        targets, saturated = TargetReader(windows, self.genome, self.tracks, self.stamps, scratch).read()
        return targets, {("targets", "values saturated at 65,504, the limit of float16"): saturated}

    def options(self) -> dict[str, Any]:
        """With each track's settings, which a user needs to undo the scaling."""
        return {**self.genome.to_json(), **self.facts, "track_settings": [asdict(t) for t in self.tracks]}

    @classmethod
    def reopen(cls, options: Mapping[str, Any]) -> Self:
        genome = GenomeOptions.from_json(options)
        if genome.splits.is_drawn and "held_out" not in options:
            if not genome.intervals:
                raise UsageError(
                    "This dataset's tiles were placed by format 2's draw of shares and folds, which cannot be "
                    "repeated. Leave out --source, or convert it anew."
                )
            genome = replace(genome, splits=SplitScheme())  # that draw left no interval out
        plan = plan_genome(genome)
        check_filled(plan.windows, genome, each_split=False)
        return cls._of_plan(plan, genome)
