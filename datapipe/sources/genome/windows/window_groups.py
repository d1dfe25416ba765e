"""Reading many windows of equal width, each base once where they overlap."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from datapipe.sources.genome.coordinates.fasta import Locus

# Small enough for the processor's cache, and large enough that the calls of NumPy cost little.
_GROUP_BASES = 1 << 18
_MAX_OVERLAP = 8


@dataclass(frozen=True)
class WindowGroup:
    """Neighbouring windows, and the loci that hold them. Laid end to end, those have `size` bases.

    Attributes:
        members: each window's place among those that were grouped.
        offsets: where each window starts in the loci.
    """

    members: np.ndarray
    offsets: np.ndarray
    loci: list[Locus]
    size: int
    width: int

    def parts_of(self, bases: np.ndarray) -> Iterator[tuple[Locus, np.ndarray]]:
        """Each locus, with its part of an array of `size` values."""
        offset = 0
        for locus in self.loci:
            stop = offset + locus.end - locus.start
            yield locus, bases[offset:stop]
            offset = stop

    def windows_of(self, bases: np.ndarray) -> np.ndarray:
        """`[windows, width]` from an array of `size` values."""
        if self.size == len(self.members) * self.width:
            return bases.reshape(-1, self.width)
        return sliding_window_view(bases, self.width)[self.offsets]


def group_windows(chromosomes: np.ndarray, starts: np.ndarray, width: int) -> list[WindowGroup]:
    """Sorts windows along the genome, and cuts them into groups."""
    most_bases = max(_GROUP_BASES, 2 * width - 1)
    groups = []
    members: list[int] = []
    offsets: list[int] = []
    loci: list[Locus] = []
    size = 0
    order = np.lexsort((starts, chromosomes))
    for member, chromosome, start in zip(order.tolist(), chromosomes[order].tolist(), starts[order].tolist()):
        joins = bool(loci) and loci[-1].chromosome == chromosome and start <= loci[-1].end
        added = start + width - loci[-1].end if joins else width
        if size + added > most_bases or len(members) * width >= _MAX_OVERLAP * most_bases:
            groups.append(WindowGroup(np.array(members), np.array(offsets), loci, size, width))
            members, offsets, loci = [], [], []
            size, added, joins = 0, width, False
        first_base = loci.pop().start if joins else start
        loci.append(Locus(chromosome, first_base, start + width))
        size += added
        members.append(member)
        offsets.append(size - width)
    if members:
        groups.append(WindowGroup(np.array(members), np.array(offsets), loci, size, width))
    return groups
