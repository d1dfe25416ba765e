"""The files that the launcher prepares in the job's scratch folder, so that a task reads only its own part."""

from dataclasses import dataclass

import numpy as np

from datapipe._core.base_ids import N
from datapipe.errors import DatapipeError
from datapipe.sources.genome.coordinates.assembly import Assembly
from datapipe.sources.genome.coordinates.bed import read_bed
from datapipe.sources.genome.coordinates.fasta import Locus, copy_base_ids
from datapipe.sources.genome.coordinates.intervals import Intervals
from datapipe.sources.genome.windows.shape import WINDOW
from datapipe.sources.genome.windows.window_groups import group_windows
from datapipe.storage import join, store_for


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
