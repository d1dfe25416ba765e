"""Where windows lie, whether they are stored or cut from a series when they are read. A window has these parts:

| margin | crop |       target span       | crop | margin |     its input
         |             length                    |
       | margin |       target span       | margin |            its targets, in bins
                start                     end

A window belongs to the stretch that holds its whole input. On a genome the input may pass a chromosome's ends.
"""

from collections.abc import Sequence
from dataclasses import InitVar, dataclass

import numpy as np

from datapipe._core.base_ids import complement
from datapipe._core.checks import check_int
from datapipe._core.ragged import ranks_in_runs, round_up
from datapipe.errors import UsageError
from datapipe.format.assembly import Assembly
from datapipe.format.bed import Bed
from datapipe.format.schema import Field
from datapipe.format.series import Layout

WINDOW = np.dtype(
    [("row", "<i8"), ("start", "<i8"), ("chromosome", "<i4"), ("split", "<i2"), ("strand", "<i2")]
)
"""One window: its row in the source, the start of its target span, its chromosome and split by number, and its
strand as 1, -1 or 0 for none."""
TILES = np.dtype([("series", "<i8"), ("start", "<i8"), ("count", "<i8")])
"""Windows that follow each other at one stride. `start` is that of the first one's target span."""
CHROM = Field("chrom", "text", "uint8", (None,))
SERIES, START, END = (Field(name, "array", "int64", ()) for name in ("series", "start", "end"))
STRAND = Field("strand", "array", "int8", ())
NO_SPLIT = -1
LEAST_GAP = 10
_FAR = 1 << 60


@dataclass(frozen=True)
class WindowShape:
    """All sizes are in steps or bases. `as_flags` says whether errors name flags, or keywords and a given bin."""

    length: int
    crop: int = 0
    bin: int = 1
    margin: int = 0
    as_flags: InitVar[bool] = True

    def __post_init__(self, as_flags: bool) -> None:
        for name, minimum in (("length", 1), ("bin", 1), ("crop", 0), ("margin", 0)):
            value = check_int(f"--{name}" if as_flags else name, getattr(self, name), minimum)
            object.__setattr__(self, name, value)
        length, crop, margin = (f"--{n} " if as_flags else f"{n}=" for n in ("length", "crop", "margin"))
        if self.span < 1:
            raise UsageError(
                f"{crop}{self.crop} at each end leaves nothing of {length}{self.length}. Use a smaller crop "
                "or a greater length."
            )
        if self.span % self.bin:
            lengths = " or ".join(str(span + 2 * self.crop) for span in self._nearest_multiples(self.span))
            unit, other_way = ("bases", ", or another --bin") if as_flags else ("steps", "")
            raise UsageError(
                f"{length}{self.length} less twice {crop}{self.crop} is {self.span:,} {unit}, which bins of "
                f"{self.bin} do not divide. Use {length}{lengths}{other_way}."
            )
        if self.margin % self.bin:
            margins = " or ".join(map(str, self._nearest_multiples(self.margin)))
            raise UsageError(
                f"{margin}{self.margin} is not a whole number of bins of {self.bin}, and targets shift by whole "
                f"bins. Use {margin}{margins}."
            )

    def _nearest_multiples(self, size: int) -> list[int]:
        below = size - size % self.bin
        return [multiple for multiple in (below, below + self.bin) if multiple]

    @property
    def span(self) -> int:
        """The steps that the targets cover, without the margins."""
        return self.length - 2 * self.crop

    @property
    def flank(self) -> int:
        """How far the input reaches beyond each end of the target span."""
        return self.crop + self.margin

    @property
    def stored_span(self) -> int:
        return self.span + 2 * self.margin

    @property
    def stored_length(self) -> int:
        return self.length + 2 * self.margin

    @property
    def stored_bins(self) -> int:
        return self.stored_span // self.bin

    @property
    def middle_bins(self) -> slice:
        """The stored bins that are not margin."""
        return slice(self.margin // self.bin, (self.margin + self.span) // self.bin)

    @property
    def least_gap(self) -> int:
        """The shortest run of N that tiled targets avoid: a hundredth of their span, and at least 10."""
        return max(self.span // 100, LEAST_GAP)

    def record_bytes(self, track_count: int, dtype: str) -> int:
        """Of the sequence and the targets, uncompressed."""
        return self.stored_length + np.dtype(dtype).itemsize * self.stored_bins * track_count


def _reach(stretches: np.ndarray, offsets: np.ndarray, is_genome: bool) -> tuple[np.ndarray, np.ndarray]:
    """The steps between which the inputs of each stretch's windows must lie."""
    starts, ends = stretches["start"], stretches["end"]
    if not is_genome:
        return starts, ends
    lengths = np.diff(offsets)[stretches["series"]]
    return np.where(starts == 0, -_FAR, starts), np.where(ends == lengths, _FAR, ends)


def splits_holding(
    stretches: np.ndarray,
    offsets: np.ndarray,
    series: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    is_genome: bool = True,
) -> np.ndarray:
    """For each input from `starts` to `ends`, the split of the stretch that holds all of it, or NO_SPLIT.

    `offsets` are where the series begin if they are laid end to end, as in a `Layout` or an `Assembly`.
    """
    positions = offsets[stretches["series"]] + stretches["start"]
    inside = (offsets[series] + starts).clip(offsets[series], offsets[series + 1] - 1)
    found = positions.searchsorted(inside, side="right") - 1
    lows, highs = _reach(stretches, offsets, is_genome)
    holds = (stretches["series"][found] == series) & (lows[found] <= starts) & (ends <= highs[found])
    return np.where(holds, stretches["split"][found], NO_SPLIT)


def contigs_of(lengths: Sequence[int], gaps: Sequence[tuple[int, int, int]], least_gap: int) -> np.ndarray:
    """`[contigs, 3]`: the chromosome, start and end of what lies between the gaps that are long enough, in order."""
    runs = np.array(gaps, np.int64).reshape(-1, 3)
    runs = runs[runs[:, 2] - runs[:, 1] >= least_gap]
    numbers = np.concatenate([np.arange(len(lengths)), runs[:, 0]])
    starts = np.concatenate([np.zeros(len(lengths), np.int64), runs[:, 2]])
    ends = np.concatenate([np.array(lengths, np.int64), runs[:, 1]])
    by_start, by_end = np.lexsort((starts, numbers)), np.lexsort((ends, numbers))
    contigs = np.stack([numbers[by_start], starts[by_start], ends[by_end]], axis=1)
    return contigs[contigs[:, 1] < contigs[:, 2]]


def tile(series: np.ndarray, starts: np.ndarray, ends: np.ndarray, span: int, stride: int) -> np.ndarray:
    """`TILES` for each range: as many target spans as fit, from its start on. A count may be 0."""
    tiles = np.empty(len(series), TILES)
    tiles["series"], tiles["start"] = series, starts
    tiles["count"] = np.maximum((ends - starts - span) // stride + 1, 0)
    return tiles


def tiles_of_split(layout: Layout, split: str, shape: WindowShape, stride: int) -> np.ndarray:
    """The `TILES` of a split, in the order of the series, none of them empty. `stride` is whole bins.

    A genome is tiled from the start of each contig, whatever its splits, and keeps the windows that a stretch holds.
    Any other series is tiled from the start of each stretch.
    """
    stretches = layout.with_windows(split)
    stretches = stretches[~np.isin(stretches["series"], layout.untiled)]
    lows, highs = _reach(stretches, layout.offsets, layout.is_genome)
    series, lows, highs = stretches["series"], lows + shape.flank, highs - shape.flank
    if layout.is_genome:
        contigs = contigs_of(layout.lengths, layout.gaps, shape.least_gap)
        which, contigs = _touching(stretches, contigs, layout.offsets)
        series, firsts = series[which], round_up(contigs[:, 1], shape.bin)
        starts = firsts + round_up(np.maximum(lows[which] - firsts, 0), stride)
        ends = np.minimum(highs[which], contigs[:, 2])
    else:
        starts, ends = round_up(lows, shape.bin), highs
    tiles = tile(series, starts, ends, shape.span, stride)
    return tiles[tiles["count"] > 0]


def _touching(
    stretches: np.ndarray, contigs: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Each pair of a stretch and a contig that share a base: the stretch's place, and the contig."""
    of_stretches, of_contigs = offsets[stretches["series"]], offsets[contigs[:, 0]]
    firsts = (of_contigs + contigs[:, 2]).searchsorted(of_stretches + stretches["start"], side="right")
    counts = (of_contigs + contigs[:, 1]).searchsorted(of_stretches + stretches["end"]) - firsts
    which = np.repeat(np.arange(len(stretches)), counts)
    return which, contigs[firsts[which] + ranks_in_runs(counts)]


def intervals_off_genome(bed: Bed, assembly: Assembly) -> dict[int, str]:
    """The rows that are not on the genome, each with the reason. A chromosome that is spelled differently raises."""
    unknown = bed.chromosome_numbers(assembly) < 0
    reasons = {}
    for row in np.union1d(np.flatnonzero(unknown), bed.past_the_end(assembly)).tolist():
        if unknown[row]:
            reasons[row] = f"the chromosome {bed.chromosomes[row]} is not in {assembly.path}"
        else:
            beyond = bed.describe_past_the_end(row, assembly)
            reasons[row] = f"{beyond}, so the file seems to be of another assembly"
    return reasons


def centre_windows(bed: Bed, assembly: Assembly, shape: WindowShape) -> np.ndarray:
    """A `WINDOW` for each row, in no split yet. An odd span has its extra base on the right."""
    middles = (bed.ends - bed.starts) // 2
    centres = bed.starts + np.where(bed.summits >= 0, bed.summits, middles)
    windows = np.zeros(len(bed), WINDOW)
    windows["row"] = np.arange(len(bed))
    windows["start"] = centres - shape.span // 2
    windows["chromosome"] = bed.chromosome_numbers(assembly)
    windows["strand"] = bed.strands
    return windows


def place_windows(layout: Layout, windows: np.ndarray, shape: WindowShape) -> np.ndarray:
    """A copy of these `WINDOW`s, each moved to the nearest whole bin and given its split in `layout`, or NO_SPLIT."""
    placed = windows.copy()
    series = placed["chromosome"]
    placed["start"] = (placed["start"] + shape.bin // 2) // shape.bin * shape.bin
    starts = placed["start"] - shape.flank
    placed["split"] = splits_holding(
        layout.stretches, layout.offsets, series, starts, starts + shape.stored_length, layout.is_genome
    )
    placed["split"][np.isin(series, [*layout.unmeasured, *layout.unplaced])] = NO_SPLIT
    return placed


def turned(field: Field, values: np.ndarray) -> np.ndarray:
    """`[windows, rows, ...]` as the other strand has them: reversed, and complemented or with pairs swapped."""
    values = values[:, ::-1]
    if field.kind == "dna":
        return complement(values)
    return values[..., list(field.strand_pairs)] if field.strand_pairs else values
