"""Windows at a fixed stride along the contigs.

For a holdout or folds, contigs are cut into blocks, and the blocks are drawn into splits. Neighbouring blocks of
one split are joined again, and each such region is tiled on its own. So no target reaches across the border
of two splits, and the splits together cover every base that is covered without them.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from datapipe.errors import UsageError
from datapipe.sources.genome.coordinates.fasta import Locus
from datapipe.sources.genome.windows.shape import WINDOW, WindowShape
from datapipe.sources.genome.windows.split_scheme import BLOCKS_PER_SPLIT, UNDECIDED, SplitScheme

MAX_WINDOWS = 100_000_000
# Longer blocks have fewer borders, and shorter ones sample the genome more evenly.
_LONGEST_BLOCK = 1 << 20
_LONGEST_BLOCK_IN_WINDOWS = 8


@dataclass
class _Region:
    chromosome: int
    start: int
    end: int
    split: int


def least_gap(shape: WindowShape) -> int:
    """The shortest run of N that targets avoid: a hundredth of their span, and at least 10."""
    return max(shape.span // 100, 10)


def tile(
    contigs: Sequence[Locus], shape: WindowShape, stride: int, scheme: SplitScheme, assigned: np.ndarray
) -> np.ndarray:
    """The windows, along the genome. `assigned` has the number of each chromosome's split, or UNDECIDED."""
    regions = []
    for chromosome, start, end in contigs:
        if end - start >= shape.span:
            covered_end = end - (end - start - shape.span) % stride
            regions.append(_Region(chromosome, start, covered_end, int(assigned[chromosome])))
    count = sum((region.end - region.start - shape.span) // stride + 1 for region in regions)
    if count > MAX_WINDOWS:
        raise UsageError(
            f"A stride of {stride:,} gives {count:,} windows, above the limit of {MAX_WINDOWS:,}. Use a greater "
            "--stride, with --margin for shifts."
        )
    if regions and len(scheme.shares) > 1:
        regions = _divide(regions, shape, stride, scheme)
    starts = [_starts_in(region, shape, stride) for region in regions]
    counts = [len(in_region) for in_region in starts]
    windows = np.empty(sum(counts), WINDOW)
    if regions:
        windows["row"] = np.arange(len(windows))
        windows["start"] = np.concatenate(starts)
        windows["chromosome"] = np.repeat([region.chromosome for region in regions], counts)
        windows["split"] = np.repeat([region.split for region in regions], counts)
    return windows


def _divide(contigs: list[_Region], shape: WindowShape, stride: int, scheme: SplitScheme) -> list[_Region]:
    bases = sum(contig.end - contig.start for contig in contigs if contig.split == UNDECIDED)
    wanted = int(bases * min(scheme.shares.values()) / BLOCKS_PER_SPLIT)
    longest = max(_LONGEST_BLOCK, _LONGEST_BLOCK_IN_WINDOWS * shape.length)
    block_size = -(-max(min(wanted, longest), shape.stored_span) // stride) * stride
    blocks_by_contig = [_blocks_of(contig, block_size, shape) for contig in contigs]
    undecided = [block for blocks in blocks_by_contig for block in blocks if block.split == UNDECIDED]
    splits = scheme.draw(np.array([block.end - block.start for block in undecided]))
    for block, split in zip(undecided, splits.tolist()):
        block.split = split
    return [region for blocks in blocks_by_contig for region in _join(blocks, shape.margin)]


def _blocks_of(contig: _Region, size: int, shape: WindowShape) -> list[_Region]:
    """What is too short for a window at the end stays with the last block."""
    if contig.split != UNDECIDED:
        return [contig]
    cuts = range(contig.start + size, contig.end - shape.span - shape.margin + 1, size)
    edges = itertools.pairwise([contig.start, *cuts, contig.end])
    return [_Region(contig.chromosome, start, end, UNDECIDED) for start, end in edges]


def _join(blocks: list[_Region], margin: int) -> list[_Region]:
    """Joins a contig's neighbouring blocks of one split. At a border, each side leaves room for its margin."""
    regions = [blocks[0]]
    for block in blocks[1:]:
        if block.split == regions[-1].split:
            regions[-1].end = block.end
        else:
            regions[-1].end -= margin
            block.start += margin
            regions.append(block)
    return regions


def _starts_in(region: _Region, shape: WindowShape, stride: int) -> np.ndarray:
    """If the stride does not come out even at a border, a last window ends there, so that no base is lost."""
    last = region.end - shape.span
    starts = np.arange(region.start, last + 1, stride)
    if stride <= shape.span and starts[-1] != last:
        return np.append(starts, last)
    return starts
