"""Windows at a fixed stride along the contigs."""

from collections.abc import Sequence

import numpy as np

from datapipe.errors import UsageError
from datapipe.sources.genome.coordinates.fasta import Locus
from datapipe.sources.genome.windows.shape import WINDOW, WindowShape

MAX_WINDOWS = 100_000_000


def least_gap(shape: WindowShape) -> int:
    """The shortest run of N that targets avoid: a hundredth of their span, and at least 10."""
    return max(shape.span // 100, 10)


def tiles_in(contig: Locus, span: int, stride: int) -> int:
    return max((contig.end - contig.start - span) // stride + 1, 0)


def tile(contigs: Sequence[Locus], span: int, stride: int) -> np.ndarray:
    """The windows along the genome, in no split yet."""
    counts = [tiles_in(contig, span, stride) for contig in contigs]
    if sum(counts) > MAX_WINDOWS:
        raise UsageError(
            f"A stride of {stride:,} gives {sum(counts):,} windows, above the limit of {MAX_WINDOWS:,}. Use a "
            "greater --stride, with --margin for shifts."
        )
    windows = np.zeros(sum(counts), WINDOW)
    windows["row"] = np.arange(len(windows))
    first = 0
    for contig, count in zip(contigs, counts):
        in_contig = windows[first : first + count]
        in_contig["chromosome"] = contig.chromosome
        in_contig["start"] = contig.start + stride * np.arange(count)
        first += count
    return windows
