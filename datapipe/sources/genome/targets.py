"""What a task reads: its windows and their bases from the job's scratch folder, and their targets.

Tracks are taken one at a time, so that thousands of them need no more open files or memory than one does.
"""

import contextlib
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from datapipe._core.base_ids import N
from datapipe.errors import DataError, DatapipeError
from datapipe.format.assembly import Assembly, Locus
from datapipe.format.bed import Intervals, read_bed
from datapipe.format.windows import WINDOW
from datapipe.sources.genome.binning import Formula, WindowGroup, bin_values, group_windows
from datapipe.sources.genome.fasta import copy_base_ids
from datapipe.sources.genome.options import GenomeOptions
from datapipe.sources.genome.tracks import BedCoverage, Coverage, Track, open_track
from datapipe.sources.source import Stamp, check_unchanged
from datapipe.storage import join, store_for

_BLACKLIST_WIDENING = 20
_LEAST_BINS_FOR_MEDIAN = 8
_TRACKS_AT_ONCE = 64
_INTERLEAVED_BINS = 2048


@dataclass(frozen=True)
class GenomeScratch:
    """The genome's base ids, its windows, and each BED file as sorted intervals."""

    folder: str
    assembly: Assembly

    def _path(self, name: str) -> str:
        return join(self.folder, f"genome-{name}")

    def write_bases(self) -> None:
        with store_for(self.folder).create(self._path("bases")) as file:
            copy_base_ids(self.assembly.path, file)

    def write_windows(self, windows: np.ndarray) -> None:
        with store_for(self.folder).create(self._path("windows")) as file:
            file.write(windows.view(np.uint8).data)

    def write_intervals(self, name: str, bed_path: str, widen: int = 0) -> None:
        Intervals.of_bed(read_bed(bed_path), self.assembly, widen).save(self._path(name))

    def intervals(self, name: str) -> Intervals:
        return Intervals.load(self._path(name), self.assembly)

    def windows(self, rows: range) -> np.ndarray:
        windows = np.empty(len(rows), WINDOW)
        self._read_into("windows", rows.start * WINDOW.itemsize, windows.view(np.uint8))
        return windows

    def bases(self, chromosomes: np.ndarray, starts: np.ndarray, length: int) -> np.ndarray:
        """uint8 `[windows, length]`, with N beyond a chromosome's ends."""
        sequences = np.empty((len(starts), length), np.uint8)
        for group in group_windows(chromosomes, starts, length):
            bases = np.full(group.size, N, np.uint8)
            store_for(self.folder).map(self._fill, group.parts_of(bases))
            sequences[group.members] = group.windows_of(bases)
        return sequences

    def _fill(self, part: tuple[Locus, np.ndarray]) -> None:
        locus, bases = part
        start, end = max(locus.start, 0), min(locus.end, self.assembly.lengths[locus.chromosome])
        if start < end:
            position = int(self.assembly.offsets[locus.chromosome]) + start
            self._read_into("bases", position, bases[start - locus.start : end - locus.start])

    def _read_into(self, name: str, start: int, target: np.ndarray) -> None:
        path = self._path(name)
        if store_for(path).read_into(path, start, target) < len(target):
            raise DatapipeError(f"The job's temporary file {path} is cut short. Run the command again.")


def prepare_regions(options: GenomeOptions, tracks: Sequence[Track], scratch: GenomeScratch) -> None:
    """Writes the BED files that `TargetReader` needs."""
    if options.blacklist:
        scratch.write_intervals("blacklist", options.blacklist, _BLACKLIST_WIDENING)
    if options.unmappable and options.unmappable_clip is not None:
        scratch.write_intervals("unmappable", options.unmappable)
    for channel, track in enumerate(tracks):
        if track.format == "BED":
            scratch.write_intervals(f"track-{channel}", track.file)


class TargetReader:
    """Makes the targets of one task's windows."""

    def __init__(
        self,
        windows: np.ndarray,
        options: GenomeOptions,
        tracks: Sequence[Track],
        stamps: Mapping[str, Stamp],
        scratch: GenomeScratch,
    ) -> None:
        self._options, self._shape = options, options.shape
        self._is_exact = options.scaling_name == "exact"
        self._limit = float(np.finfo(options.dtype_name if self._is_exact else "float16").max)
        self._tracks, self._stamps, self._scratch = tracks, stamps, scratch
        self._chromosomes = windows["chromosome"]
        self._starts = windows["start"] - self._shape.margin
        self._groups = group_windows(self._chromosomes, self._starts, self._shape.stored_span)
        self._blacklisted = self._find_blacklisted() if options.blacklist else {}
        self._unmappable = self._find_unmappable() if options.unmappable_clip is not None else {}

    def read(self) -> tuple[np.ndarray, int]:
        """`[windows, bins, tracks]` along the forward strand, and how many values saturated."""
        count, bins = len(self._starts), self._shape.stored_bins
        targets = np.empty((count, bins, len(self._tracks)), self._options.dtype_name)
        saturated = 0
        for first in range(0, len(self._tracks), _TRACKS_AT_ONCE):
            channels = range(first, min(first + _TRACKS_AT_ONCE, len(self._tracks)))
            # A store with latency reads several tracks side by side.
            results = store_for(self._tracks[first].file).map(self._read_track, channels)
            saturated += sum(beyond for _, beyond in results)
            _interleave([values for values, _ in results], targets[:, :, channels.start : channels.stop])
        return targets, saturated

    def _locus(self, window: int) -> Locus:
        start = int(self._starts[window])
        return Locus(int(self._chromosomes[window]), start, start + self._shape.stored_span)

    def _find_blacklisted(self) -> dict[int, np.ndarray]:
        """A mask of bases for each window that the blacklist touches."""
        blacklist = self._scratch.intervals("blacklist")
        loci = map(self._locus, range(len(self._starts)))
        return {
            window: blacklist.bases(*locus) for window, locus in enumerate(loci) if blacklist.within(*locus)
        }

    def _find_unmappable(self) -> dict[int, np.ndarray]:
        """A mask of bins for each window that has unmappable ones."""
        regions = self._scratch.intervals("unmappable")
        masks = (regions.bins(*self._locus(window), self._shape.bin) for window in range(len(self._starts)))
        return {window: mask for window, mask in enumerate(masks) if mask.any()}

    def _open(self, channel: int) -> AbstractContextManager[Coverage]:
        track = self._tracks[channel]
        if track.format == "BED":
            return contextlib.nullcontext(BedCoverage(self._scratch.intervals(f"track-{channel}")))
        return open_track(track, self._scratch.assembly)

    def _read_track(self, channel: int) -> tuple[np.ndarray, int]:
        """`[windows, bins]`, and how many values saturated."""
        track, shape = self._tracks[channel], self._shape
        formula = Formula(track, self._options.scaling_name, shape.bin)
        result = np.empty(
            (len(self._starts), shape.stored_bins), np.float32 if self._is_exact else np.float16
        )
        saturated = 0
        buffer = np.empty(max(group.size for group in self._groups))
        with self._open(channel) as coverage, np.errstate(invalid="ignore", over="ignore"):
            for group in self._groups:
                as_read = buffer[: group.size]
                for locus, part in group.parts_of(as_read):
                    coverage.read(locus, part)
                values = bin_values(as_read, group, formula)
                for place, window in enumerate(group.members.tolist()):
                    if window in self._blacklisted:
                        bases = as_read[group.offsets[place] :][: group.width]
                        values[place] = self._with_blacklist(bases, self._blacklisted[window], formula)
                if not np.abs(values).max() <= self._limit:
                    self._check_numbers(track, group, as_read, values)
                    saturated += int(np.count_nonzero(np.abs(values) > self._limit))
                    values = values.clip(-self._limit, self._limit)
                result[group.members] = values
        if track.format != "BED":
            check_unchanged({track.file: self._stamps[track.file]})
        return self._finish(result), saturated

    def _with_blacklist(self, as_read: np.ndarray, mask: np.ndarray, formula: Formula) -> np.ndarray:
        """Limits blacklisted bases to the window's median. As in Baskerville, one base without data makes it 0."""
        shape = self._shape
        bases = formula.clean(as_read)
        middle = slice(shape.margin, shape.margin + shape.span)
        baseline = 0.0
        if shape.span >= _LEAST_BINS_FOR_MEDIAN * shape.bin and not np.isnan(as_read[middle]).any():
            baseline = abs(float(np.median(bases[middle])))
        bases[mask] = bases[mask].clip(-baseline, baseline)
        return formula.of_bases(bases.reshape(-1, shape.bin))

    def _check_numbers(
        self, track: Track, group: WindowGroup, as_read: np.ndarray, values: np.ndarray
    ) -> None:
        """Raises for a bin that cannot be stored. Baskerville's scalings let large ones saturate."""
        is_wrong = ~(np.abs(values) <= self._limit) if self._is_exact else np.isnan(values)
        if not is_wrong.any():
            return
        place, bin_number = np.argwhere(is_wrong)[0]
        window, offset = group.members[place], bin_number * self._shape.bin
        name = self._scratch.assembly.names[self._chromosomes[window]]
        where = f"{name}:{self._starts[window] + offset}"
        if np.isinf(as_read[group.offsets[place] + offset :][: self._shape.bin]).any():
            raise DataError(
                f"{track.file} has infinite values at {where}, so that bin is no number. Make the track again "
                "without them, as with a pseudocount for a log ratio, or name these places in --blacklist."
            )
        if np.isnan(values[place, bin_number]):
            raise DataError(
                f"{track.file} has negative values at {where}, of which the sum_stat {track.sum_stat} is no "
                "number. For a minus strand stored below zero, give the track a negative scale, with --scaling "
                "exact or baskerville. For a signed track, use sum or mean."
            )
        wider = "use --dtype float32, or " if self._options.dtype_name == "float16" else ""
        raise DataError(
            f"{track.file} gives {values[place, bin_number]:g} at {where}, and {self._options.dtype_name} holds "
            f"at most {self._limit:g}. To keep it, {wider}give the track a smaller scale or a clip in a table."
        )

    def _finish(self, values: np.ndarray) -> np.ndarray:
        """Limits the unmappable bins of `[windows, bins]`, and rounds."""
        options = self._options
        wider = np.float64 if self._is_exact else np.float32
        for window, marked in self._unmappable.items():
            row = values[window]
            limit = np.quantile(row[self._shape.middle_bins].astype(wider), options.unmappable_clip or 0.0)
            row[marked] = np.minimum(row[marked], values.dtype.type(limit))
        if options.decimals is not None:
            return values.astype(wider).round(options.decimals).astype(values.dtype)
        return values


def _interleave(tracks: Sequence[np.ndarray], targets: np.ndarray) -> None:
    """Fills `[windows, bins, tracks]` from each track's `[windows, bins]`, in pieces that stay in the cache."""
    step = max(_INTERLEAVED_BINS // targets.shape[1], 1)
    for first in range(0, len(targets), step):
        piece = np.stack([values[first : first + step] for values in tracks])
        targets[first : first + step] = piece.transpose(1, 2, 0)
