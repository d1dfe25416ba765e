"""All windows of a dataset, each in its split."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from datapipe.errors import DataError
from datapipe.sources.genome.coordinates.assembly import Assembly, list_names
from datapipe.sources.genome.coordinates.bed import read_bed
from datapipe.sources.genome.coordinates.fasta import Locus
from datapipe.sources.genome.coordinates.intervals import Intervals
from datapipe.sources.genome.genome_options import GenomeOptions
from datapipe.sources.genome.windows.centred import (
    BadInterval,
    centre_windows,
    draw_splits,
    find_bad_intervals,
    split_names_of,
)
from datapipe.sources.genome.windows.overlaps import Spans, count_overlaps, count_self_overlaps
from datapipe.sources.genome.windows.split_scheme import TRAIN
from datapipe.sources.genome.windows.tiling import least_gap, tile
from datapipe.sources.wording import counted


@dataclass(frozen=True)
class WindowPlan:
    """The windows in source order, the names that their split numbers stand for, and the intervals left out."""

    windows: np.ndarray
    splits: list[str]
    bad_intervals: Sequence[BadInterval] = ()


def plan_centred(
    path: str, options: GenomeOptions, assembly: Assembly, say: Callable[[str], None]
) -> WindowPlan:
    """A window for each interval of the file `path`."""
    scheme = options.splits
    bed = read_bed(path, with_names=scheme.by_name, with_summits=True)
    if not len(bed):
        raise DataError(f"{path} has no intervals. Check the file, or tile the genome with --stride.")
    bad = find_bad_intervals(bed, assembly, options.skip_bad_records)
    windows = np.delete(centre_windows(bed, assembly, options.shape), [interval.row for interval in bad])
    on_summits = np.count_nonzero(bed.summits[windows["row"]] >= 0)
    if on_summits:
        say(
            f"Centred {on_summits:,} of {counted(len(windows), 'window')} on a summit, from the tenth column."
        )
    if scheme.by_name:
        windows["split"] = bed.names.codes[windows["row"]]
        return WindowPlan(windows, split_names_of(bed), bad)
    windows["split"] = scheme.splits_of_chromosomes(assembly)[windows["chromosome"]]
    if len(scheme.shares) > 1:
        draw_splits(windows, options.shape, scheme)
    return WindowPlan(windows, scheme.names, bad)


def plan_tiled(
    contigs: Sequence[Locus],
    has_tracks: np.ndarray,
    options: GenomeOptions,
    assembly: Assembly,
    say: Callable[[str], None],
) -> WindowPlan:
    """Windows along the contigs. `has_tracks` tells for each chromosome whether any track has it."""
    scheme, shape = options.splits, options.shape
    assigned = scheme.splits_of_chromosomes(assembly)
    named = {name for names in scheme.assign.values() for name in names}
    left_out = [name for name, has in zip(assembly.names, has_tracks) if not has and name not in named]
    if left_out:
        say(
            f"No track has {list_names(left_out)}, so no windows lie there. To tile one, name it in --assign."
        )
    unwanted = {assembly.numbers[name] for name in left_out}
    contigs = [contig for contig in contigs if contig.chromosome not in unwanted]
    stride = options.stride or shape.span
    windows = tile(contigs, shape, stride, scheme, assigned)
    if not len(windows):
        longest = max((contig.end - contig.start for contig in contigs), default=0)
        raise DataError(
            f"No window fits into {assembly.path}: the targets span {shape.span:,} bases, and the longest "
            f"stretch without a run of {least_gap(shape)} N has {longest:,}. Use a smaller --length."
        )
    total = sum(length for number, length in enumerate(assembly.lengths) if number not in unwanted)
    in_gaps = total - sum(contig.end - contig.start for contig in contigs)
    say(
        f"Tiled {counted(len(windows), 'window')} at a stride of {stride:,}. Their targets cover "
        f"{_covered_bases(windows, shape.span, assembly):,} of {total:,} bases; {in_gaps:,} are in runs of N."
    )
    return WindowPlan(windows, scheme.names)


def _covered_bases(windows: np.ndarray, span: int, assembly: Assembly) -> int:
    positions = assembly.offsets[windows["chromosome"]] + windows["start"]
    return span + int(np.minimum(np.diff(positions), span).sum())


def without_unmappable(
    plan: WindowPlan, regions: Intervals, options: GenomeOptions, say: Callable[[str], None]
) -> WindowPlan:
    """Leaves out the windows that have too many unmappable bins."""
    shape, windows = options.shape, plan.windows
    keep = np.empty(len(windows), bool)
    for window, (chromosome, start) in enumerate(zip(windows["chromosome"], windows["start"])):
        marked = regions.bins(chromosome, start, start + shape.span, shape.bin)
        keep[window] = np.count_nonzero(marked) / len(marked) < options.unmappable_share
    say(
        f"Left out {np.count_nonzero(~keep):,} of {counted(len(windows), 'window')}, in which at least "
        f"{100 * options.unmappable_share:g}% of the bins are unmappable."
    )
    return replace(plan, windows=windows[keep])


def warn_of_leaks(plan: WindowPlan, options: GenomeOptions, say: Callable[[str], None]) -> None:
    """Says whether windows that overlap have landed in different splits."""
    shape, windows = options.shape, plan.windows
    starts = windows["start"] - shape.margin
    spans = Spans.of(windows["chromosome"], starts, starts + shape.stored_span, shape.crop)
    if not count_self_overlaps(spans):
        return
    targets = inputs = 0
    for split in range(len(plan.splits)):
        overlaps = count_overlaps(spans[windows["split"] == split], spans[windows["split"] != split])
        targets += overlaps.overlapping_targets
        inputs += overlaps.overlapping_inputs
    if inputs:
        of_targets = f"so do the targets of {targets:,}" if targets else "no targets do"
        say(
            f"Warning: the inputs of {counted(inputs, 'window')} overlap those of another split; "
            f"{of_targets}. datapipe verify --leakage counts this for each split, and whole chromosomes "
            "(--assign) avoid it."
        )
    elif not options.splits.by_name:
        say("Windows overlap, so they were held out in whole blocks, and nothing leaks between the splits.")


def filled_splits(plan: WindowPlan, options: GenomeOptions) -> list[str]:
    """The splits that have windows. Raises if one that was asked for has none."""
    counts = dict(zip(plan.splits, np.bincount(plan.windows["split"], minlength=len(plan.splits))))
    for name, count in counts.items():
        is_leftover = name == TRAIN and name not in options.splits.assign and len(plan.windows) > 0
        if not count and not is_leftover:
            chromosomes = options.splits.assign.get(name)
            where = f" on {list_names(chromosomes)}" if chromosomes else ""
            raise DataError(
                f"The split {name} would be empty: {options.intervals or options.fasta} gives no usable "
                f"window{where}. Give the split other chromosomes or a greater share, or use shorter windows."
            )
    return [name for name, count in counts.items() if count]
