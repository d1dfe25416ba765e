"""The list of the windows to store, tiled or centred on intervals, and what is said of those left out."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from datapipe._core.notices import counted, notify, some
from datapipe.dataset.overlaps import Spans, count_overlaps
from datapipe.errors import DataError, UsageError
from datapipe.format.assembly import Assembly, Locus
from datapipe.format.bed import Bed, Intervals, read_bed
from datapipe.format.schema import check_name
from datapipe.format.windows import (
    NO_SPLIT,
    WINDOW,
    WindowShape,
    centre_windows,
    contigs_of,
    intervals_off_genome,
    splits_holding,
    tile,
)
from datapipe.sources.genome.options import GenomeOptions
from datapipe.sources.genome.splits import MAX_SPLITS, TRAIN
from datapipe.sources.genome.tracks import TrackChromosomes
from datapipe.sources.slab import SkippedRecord

_MAX_WINDOWS = 100_000_000
_WINDOWS_AT_ONCE = 1 << 20


def _find_bad_intervals(bed: Bed, assembly: Assembly, skip: bool) -> list[SkippedRecord]:
    """Raises at the first, unless they are to be skipped."""
    reasons = intervals_off_genome(bed, assembly)
    if reasons and not skip:
        row = min(reasons)
        raise DataError(
            f"{bed.place(row)}: {reasons[row]}. Use the genome that the intervals were made for, or pass "
            f"--skip-bad-records to leave out the {len(reasons):,} of {len(bed):,} that are not on this one."
        )
    return [
        SkippedRecord(bed.path, TRAIN, row, "chrom", reason, line=int(bed.lines[row]))
        for row, reason in reasons.items()
    ]


def _split_names_of(bed: Bed) -> list[str]:
    """The names in the fourth column, which must be fit for splits."""
    names = bed.names.words
    if len(names) > MAX_SPLITS:
        raise DataError(
            f"The fourth column of {bed.path} has {len(names):,} different names ({some(names)}), above "
            f"the limit of {MAX_SPLITS} splits. Put each line's split there, or use --assign or --holdout."
        )
    for code, name in enumerate(names):
        try:
            check_name("split", name)
        except UsageError as error:
            place = bed.place(int(np.argmax(bed.names.codes == code)))
            raise DataError(
                f"{place}: --split-by name takes the split from the fourth column, and {error}"
            ) from None
    return names


def _listed(tiles: np.ndarray, stride: int) -> np.ndarray:
    """The windows along the genome, in no split yet."""
    total = int(tiles["count"].sum())
    if total > _MAX_WINDOWS:
        raise UsageError(
            f"A stride of {stride:,} gives {total:,} windows, above the limit of {_MAX_WINDOWS:,}. Use a "
            "greater --stride, with --margin for shifts; or leave out --length, and cut the windows when reading."
        )
    windows = np.zeros(total, WINDOW)
    windows["row"] = np.arange(total)
    first = 0
    for chromosome, start, count in tiles.tolist():
        in_contig = windows[first : first + count]
        in_contig["chromosome"] = chromosome
        in_contig["start"] = start + stride * np.arange(count)
        first += count
    return windows


@dataclass(frozen=True)
class WindowPlan:
    """The windows in source order, the names that their split numbers stand for, and the intervals off the genome."""

    windows: np.ndarray
    splits: list[str]
    skipped: Sequence[SkippedRecord] = ()

    @property
    def filled_splits(self) -> list[str]:
        counts = np.bincount(self.windows["split"], minlength=len(self.splits))
        return [name for name, count in zip(self.splits, counts) if count]

    def spans(self, shape: WindowShape) -> Spans:
        """Margins count as targets, since Jitter shows them to the model."""
        starts = self.windows["start"] - shape.margin
        return Spans.of(self.windows["chromosome"], starts, starts + shape.stored_span, shape.crop)


def plan_centred(
    path: str,
    tracks: TrackChromosomes,
    options: GenomeOptions,
    assembly: Assembly,
) -> WindowPlan:
    """A window for each interval of the file `path`."""
    scheme = options.splits
    bed = read_bed(path, with_names=scheme.by_name, with_summits=True, with_strands=options.stranded)
    if not len(bed):
        raise DataError(f"{path} has no intervals. Check the file, or tile the genome with --stride.")
    bad = _find_bad_intervals(bed, assembly, options.skip_bad_records)
    windows = np.delete(centre_windows(bed, assembly, options.shape), [interval.row for interval in bad])
    counts = np.bincount(windows["chromosome"], minlength=len(assembly.names))
    tracks.report_missing(counts, options.missing_as_zero)
    if not options.missing_as_zero:
        windows = windows[tracks.in_all[windows["chromosome"]]]
    on_summits = np.count_nonzero(bed.summits[windows["row"]] >= 0)
    if on_summits:
        notify(
            f"Centred {on_summits:,} of {counted(len(windows), 'window')} on a summit, from the tenth column."
        )
    on_minus = np.count_nonzero(windows["strand"] < 0)
    if on_minus:
        notify(
            f"Reverse-complemented {on_minus:,} of {counted(len(windows), 'window')}, for their minus strand in "
            "the sixth column. --ignore-strand stores all forward."
        )
    if scheme.by_name:
        windows["split"] = bed.names.codes[windows["row"]]
        return WindowPlan(windows, _split_names_of(bed), bad)
    return WindowPlan(windows, scheme.names, bad)


def plan_tiled(
    gaps: Sequence[Locus],
    tracks: TrackChromosomes,
    options: GenomeOptions,
    assembly: Assembly,
) -> WindowPlan:
    """Windows along the contigs between the gaps."""
    scheme, shape = options.splits, options.shape
    stride = options.stride or shape.span
    chromosomes, starts, ends = contigs_of(assembly.lengths, gaps, shape.least_gap).T
    tiles = tile(chromosomes, starts, ends, shape.span, stride)
    counts = np.bincount(chromosomes, tiles["count"], len(assembly.names)).astype(np.int64)
    if not counts.any():
        longest = (ends - starts).max(initial=0)
        raise DataError(
            f"No window fits into {assembly.path}: the targets span {shape.span:,} bases, and the longest "
            f"stretch without a run of {shape.least_gap} N has {longest:,}. Use a smaller --length."
        )
    wanted = tracks.tiled(scheme.assign)
    if options.missing_as_zero:
        tracks.report_missing(counts * wanted, True)
    tracks.report_missing(counts * ~wanted, False)
    windows = _listed(tiles[wanted[chromosomes]], stride)
    if len(windows):
        total = int(np.array(assembly.lengths)[wanted].sum())
        in_gaps = total - int((ends - starts)[wanted[chromosomes]].sum())
        notify(
            f"Tiled {counted(len(windows), 'window')} at a stride of {stride:,}. Their targets cover "
            f"{_covered_bases(windows, shape.span, assembly):,} of {total:,} bases; {in_gaps:,} are in runs of N."
        )
    return WindowPlan(windows, scheme.names)


def _covered_bases(windows: np.ndarray, span: int, assembly: Assembly) -> int:
    positions = assembly.offsets[windows["chromosome"]] + windows["start"]
    return span + int(np.minimum(np.diff(positions), span).sum())


def in_stretches(
    plan: WindowPlan,
    stretches: np.ndarray,
    shape: WindowShape,
    assembly: Assembly,
) -> WindowPlan:
    """Gives each window the split of the stretch that holds all of its input, and leaves out the others."""
    windows = plan.windows
    for first in range(0, len(windows), _WINDOWS_AT_ONCE):
        part = windows[first : first + _WINDOWS_AT_ONCE]
        starts = part["start"] - shape.flank
        ends = starts + shape.stored_length
        part["split"] = splits_holding(stretches, assembly.offsets, part["chromosome"], starts, ends)
    left_out = windows["chromosome"][windows["split"] == NO_SPLIT]
    if not len(left_out):
        return plan
    unplaced = left_out[~np.isin(left_out, stretches["series"])]
    if len(unplaced):
        names = some(assembly.names[number] for number in np.unique(unplaced))
        notify(
            f"Left out {counted(len(unplaced), 'window')} on {names}. Such a contig belongs to a chromosome that "
            "is divided among the splits, and its place there is unknown."
        )
    if len(left_out) > len(unplaced):
        notify(
            f"Left out {len(left_out) - len(unplaced):,} of {counted(len(windows), 'window')}, whose inputs "
            "reach across the border of two splits."
        )
    return replace(plan, windows=windows[windows["split"] != NO_SPLIT])


def without_unmappable(plan: WindowPlan, regions: Intervals, options: GenomeOptions) -> WindowPlan:
    """Leaves out the windows that have too many unmappable bins."""
    shape, windows = options.shape, plan.windows
    keep = np.empty(len(windows), bool)
    for window, (chromosome, start) in enumerate(zip(windows["chromosome"], windows["start"])):
        marked = regions.bins(chromosome, start, start + shape.span, shape.bin)
        keep[window] = np.count_nonzero(marked) / len(marked) < options.unmappable_share
    notify(
        f"Left out {np.count_nonzero(~keep):,} of {counted(len(windows), 'window')}, in which at least "
        f"{100 * options.unmappable_share:g}% of the bins are unmappable."
    )
    return replace(plan, windows=windows[keep])


def report_named_splits(plan: WindowPlan, shape: WindowShape) -> None:
    """Splits that a file names are kept as they are, so their windows may overlap."""
    spans, splits = plan.spans(shape), plan.windows["split"]
    targets = inputs = 0
    for split in range(len(plan.splits)):
        overlaps = count_overlaps(spans[splits == split], spans[splits != split])
        targets += overlaps.overlapping_targets
        inputs += overlaps.overlapping_inputs
    if inputs:
        of_targets = f"so do the targets of {targets:,}" if targets else "no targets do"
        notify(
            f"Warning: in the splits that the file names, the inputs of {counted(inputs, 'window')} overlap those "
            f"of another split; {of_targets}. datapipe verify --leakage counts this for each split."
        )


def check_filled(plan: WindowPlan, options: GenomeOptions, each_split: bool) -> None:
    """Raises if there is no window or, with `each_split`, if a split that was asked for has none."""
    scheme, path = options.splits, options.intervals or options.fasta
    if not len(plan.windows):
        raise DataError(
            f"Every window of {path} is left out, since a track lacks its chromosome, or it is unmappable or "
            "crosses the border of two splits. Use shorter windows, other tracks, or --missing-as-zero."
        )
    if not each_split:
        return
    filled = plan.filled_splits
    for name in plan.splits:
        is_leftover = name == TRAIN and name not in scheme.assign and not scheme.is_drawn
        if name in filled or is_leftover:
            continue
        if name in scheme.assign:
            where = f"on {some(scheme.assign[name])}"
            remedy = "Give it chromosomes that every track has and that hold a window"
        elif scheme.by_name:
            where, remedy = "of this name", "Remove its lines, or use tracks that have its chromosomes"
        else:
            where = "that lies whole in the split's share of the genome"
            remedy = "Give it a greater share, use shorter windows, or name its chromosomes with --assign"
        raise DataError(f"The split {name} would be empty: {path} gives no usable window {where}. {remedy}.")
