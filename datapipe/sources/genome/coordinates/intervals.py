"""A set of intervals in which those that touch a window are found by bisection."""

import numpy as np

from datapipe.sources.genome.coordinates.assembly import Assembly
from datapipe.sources.genome.coordinates.bed import Bed
from datapipe.storage import store_for


class Intervals:
    """Intervals of a genome, which may overlap. `edges` has a row of start and end for each, by start."""

    def __init__(self, assembly: Assembly, edges: np.ndarray) -> None:
        self._assembly = assembly
        self._edges = edges
        self._starts = np.ascontiguousarray(edges[:, 0])
        self._furthest_end = np.maximum.accumulate(edges[:, 1])

    @classmethod
    def of_bed(cls, bed: Bed, assembly: Assembly, widen: int = 0) -> "Intervals":
        """The parts of a file's intervals that lie on the genome, after adding `widen` bases to each side."""
        numbers = bed.chromosome_numbers(assembly)
        known = numbers >= 0
        numbers = numbers[known, None]
        edges = np.stack([bed.starts[known] - widen, bed.ends[known] + widen], axis=1)
        edges = edges.clip(0, np.array(assembly.lengths)[numbers]) + assembly.offsets[numbers]
        edges = edges[edges[:, 0] < edges[:, 1]]
        return cls(assembly, edges[np.argsort(edges[:, 0], kind="stable")])

    @classmethod
    def load(cls, path: str, assembly: Assembly) -> "Intervals":
        return cls(assembly, np.frombuffer(store_for(path).read(path), "<i8").reshape(-1, 2))

    def save(self, path: str) -> None:
        store_for(path).write(path, self._edges.astype("<i8").tobytes())

    def within(self, chromosome: int, start: int, end: int) -> list[list[int]]:
        """The start and end of each interval's part in this locus, counted from `start`."""
        offset = int(self._assembly.offsets[chromosome])
        low = offset + max(start, 0)
        high = offset + min(end, self._assembly.lengths[chromosome])
        first = self._furthest_end.searchsorted(low, side="right")
        last = self._starts.searchsorted(high)
        if first >= last or low >= high:
            return []
        edges = self._edges[first:last]
        return (edges[edges[:, 1] > low].clip(low, high) - (offset + start)).tolist()

    def bases(self, chromosome: int, start: int, end: int) -> np.ndarray:
        """For each base of the locus, whether an interval holds it."""
        inside = np.zeros(end - start, bool)
        for low, high in self.within(chromosome, start, end):
            inside[low:high] = True
        return inside

    def bins(self, chromosome: int, start: int, end: int, width: int) -> np.ndarray:
        """For each bin of the locus, whether an interval marks it, by Baskerville's rule.

        An interval marks every bin that it touches, but for a first or last bin of which it reaches less
        than a tenth.
        """
        marked = np.zeros((end - start) // width, bool)
        for low, high in self.within(chromosome, start, end):
            first, stop = low // width, -(-high // width)
            if (first + 1) * width - low < 0.1 * width:
                first += 1
            if high - (stop - 1) * width < 0.1 * width:
                stop -= 1
            marked[first:stop] = True
        return marked
