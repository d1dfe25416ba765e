"""`negatives`: windows away from the peaks that have the peaks' GC content."""

import math
import numbers
from collections.abc import Sequence

import numpy as np

from datapipe._core.base_ids import BASES, N
from datapipe._core.checks import check_int
from datapipe._core.hashing import derive, permutation, scramble
from datapipe._core.notices import counted, warn
from datapipe._core.ragged import offsets_of, ranks_in_runs, round_up
from datapipe.dataset.part import Part
from datapipe.dataset.records import Records, record_set_of
from datapipe.dataset.windows import Sites, Windows, windows_in
from datapipe.errors import DataError, UsageError
from datapipe.format.windows import centre_windows, contigs_of, place_windows, tile

_C = BASES.index("C") + 1  # and G is the next id
_CLASSES = 200
_MOST_N = 0.1
_GOOD_MATCH = 0.01
# Candidates begin at each of these fractions of the length in turn, until they give a close match.
_STRIDES = (2, 4, 8)
_CLOSE_MATCH = _GOOD_MATCH / 2
# More candidates than this are sampled, so that a few peaks do not cost a pass over a large genome.
_CANDIDATES_PER_NEGATIVE = 50
_FEWEST_SAMPLED = 1 << 16


def negatives(peaks: Records, ratio: float = 1, seed: int = 0) -> Records:
    """A view of background windows that have the shape, the split and the GC content of `peaks`.

    No base of a negative, with its flanks and margins, lies in a peak or in a peak's window. That holds for every line
    of the peaks' file, also for those of other splits or that `select` has dropped. Negatives lie on the chromosomes
    that have peaks, are at most a tenth N, and may overlap each other. The `repr` says how well they match, and a
    warning comes if the mean GC is off by more than 0.01. Too few candidates raise `DataError`.

    Args:
        peaks: a view from `windows` on a genome, or a selection or mixture of such. Weights are ignored.
        ratio: how many negatives there are for each peak. It may be a fraction.
        seed: chooses among the candidates of equal GC content.

    Example:
        peaks = datapipe.open_records("genome").windows(2114, crop=557, margin=128, intervals="peaks.narrowPeak")
        train = datapipe.mix([peaks, genomics.negatives(peaks).weighted(0.1)])
    """
    if not isinstance(peaks, Records):
        raise UsageError(
            f"negatives takes a view of peaks, and not a {type(peaks).__name__}. Pass "
            "datapipe.open_records(folder).windows(length, intervals=path)."
        )
    if not isinstance(ratio, numbers.Real) or isinstance(ratio, bool) or not 0 < ratio < math.inf:
        raise UsageError(f"ratio must be a number above 0, not {ratio!r}.")
    seed = check_int("seed", seed, 0)
    records = record_set_of(peaks)
    members = [(_windows_of(part), np.sort(ids)) for part, _, ids in records.by_part()]
    parts: list[Windows] = []
    for windows, ids in members:
        spans = [_peak_spans(*member) for member in members if member[0].folder == windows.folder]
        taken = [part for part in parts if part.folder == windows.folder]
        count = max(round(ratio * len(ids)), 1)
        parts.append(_match(windows, ids, np.concatenate(spans), taken, count, derive(seed, windows.name)))
    return Records(records.with_parts(parts))


def _windows_of(part: Part) -> Windows:
    windows = windows_in(part)
    if windows is None or not windows.steps.layout.is_genome:
        raise UsageError(
            f"negatives needs windows that are cut from a whole genome, which the records of {part} are not. Convert "
            "with datapipe genome and without --length, and pass open_records(folder).windows(length, intervals=path)."
        )
    if windows.steps.records.rows is not None:
        raise UsageError(
            "These peaks are cut from a selection of a genome's pieces, and negatives come from the whole split. Cut "
            "the windows first, and select among those."
        )
    if any(part.schema[field.name].shape != field.shape for field in windows.schema):
        raise UsageError(
            "Tracks were joined to these windows, and the negatives would lack them. Join the genomes first, and then "
            "cut the windows: first.join(second).windows(...)."
        )
    return windows


def _peak_spans(windows: Windows, ids: np.ndarray) -> np.ndarray:
    """`[spans, 3]`: the chromosome, start and end of these windows' inputs, and of every peak of their file."""
    layout, shape = windows.steps.layout, windows.shape

    def inputs(chromosomes: np.ndarray, starts: np.ndarray) -> np.ndarray:
        return np.stack([chromosomes, starts - shape.flank, starts + shape.span + shape.flank], axis=1)

    spans = [inputs(*windows.sites.at(ids))]
    if (bed := windows.sites.bed) is not None:
        placed = place_windows(layout, centre_windows(bed, layout.assembly(windows.folder), shape), shape)
        spans.append(inputs(placed["chromosome"], placed["start"]))
        spans.append(np.stack([placed["chromosome"], bed.starts, bed.ends], axis=1))
    return np.concatenate(spans)


def _free_ranges(windows: Windows, spans: np.ndarray) -> np.ndarray:
    """`[ranges, 3]`: what these spans leave of the split, on the chromosomes that have one.

    Any other chromosome was left out when the peaks were called or filtered, as chrM often is, so it may be full of
    signal.
    """
    layout = windows.steps.layout
    stretches = layout.stretches
    is_closed = stretches["split"] != layout.splits.index(windows.name)
    is_closed |= ~np.isin(stretches["series"], spans[:, 0])
    is_closed |= np.isin(stretches["series"], [*layout.unmeasured, *layout.unplaced, *layout.untiled])
    closed = np.stack([stretches[key][is_closed] for key in ("series", "start", "end")], axis=1)
    # With starts and ends sorted apart, `contigs_of` finds the room between spans that overlap too.
    return contigs_of(layout.lengths, np.concatenate([spans, closed]).tolist(), 0)


def _match(
    peaks: Windows, ids: np.ndarray, spans: np.ndarray, taken: Sequence[Windows], count: int, key: int
) -> Windows:
    """`count` negatives for the peaks with these ids, none of which is among `taken`."""
    shape = peaks.shape
    free = _free_ranges(peaks, spans)
    of_peaks = np.sort(_content(peaks, ids)[0])
    best = None
    for stride in dict.fromkeys(round_up(max(shape.length // n, 1), shape.bin) for n in _STRIDES):
        chromosomes, starts, gc = _candidates(peaks, free, taken, stride, count, key)
        if len(gc) < count:
            continue
        wanted = of_peaks[(2 * np.arange(count) + 1) * len(ids) // (2 * count)]
        chosen = _choose(gc, wanted, key)
        distance = np.abs(np.sort(gc[chosen]) - wanted).mean()
        if best is None or distance < best[0]:
            best = distance, chromosomes[chosen], starts[chosen], gc[chosen].mean()
        if distance <= _CLOSE_MATCH:
            break
    if best is None:
        raise DataError(
            f"There are only {counted(len(gc), 'candidate')} for the {counted(count, 'negative')} of {peaks}. A "
            f"candidate needs {shape.stored_length:,} bases of that split, on a chromosome with peaks and clear of "
            f"them and their windows, and one begins every {stride:,}. Use a smaller ratio, length or margin."
        )
    distance, chromosomes, starts, mean = best
    note = (
        f"negatives with a mean GC of {mean:.3f} for the peaks' {of_peaks.mean():.3f}, each {distance:.3f} from its "
        "peak's on average"
    )
    if abs(mean - of_peaks.mean()) > _GOOD_MATCH:
        warn(
            f"The split has too few windows like the peaks: {peaks} get {note}. A model can tell them apart by GC "
            "alone. A smaller ratio, length or margin leaves more choice."
        )
    strands = None if peaks.sites.strands is None else np.zeros(count, np.int8)
    return Windows(peaks.steps, shape, Sites.listed(chromosomes, starts, strands), note)


def _candidates(
    peaks: Windows, free: np.ndarray, taken: Sequence[Windows], stride: int, count: int, key: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The chromosome, the start and the GC content of windows in the free ranges, in the order of the genome."""
    shape, offsets = peaks.shape, peaks.steps.layout.offsets
    firsts = round_up(free[:, 1] + shape.flank, shape.bin)
    tiles = tile(free[:, 0], firsts, free[:, 2] - shape.flank, shape.span, stride)
    sites = Sites(tiles[tiles["count"] > 0], stride)
    size = min(len(sites), max(_CANDIDATES_PER_NEGATIVE * count, _FEWEST_SAMPLED))
    edges = np.linspace(0, len(sites), size + 1).round().astype(np.int64)
    ids = edges[:-1] + (scramble(edges[:-1], key) >> np.uint64(1)).astype(np.int64) % np.diff(edges)
    gc, unknown = _content(Windows(peaks.steps, shape, sites), ids)
    chromosomes, starts = sites.at(ids)
    is_fit = unknown <= _MOST_N
    for part in taken:
        tiles = part.sites.tiles
        is_fit &= ~np.isin(offsets[chromosomes] + starts, offsets[tiles["series"]] + tiles["start"])
    return chromosomes[is_fit], starts[is_fit], gc[is_fit]


def _content(windows: Windows, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each window: the share of G and C among its known bases, and the share of N in it with its margins.

    A model sees the margins only through `Jitter`, so GC is the mean of that with and without them.
    """
    shape = windows.shape
    gc, unknown = np.zeros((2, len(ids)))
    for places, found in windows.scan(["sequence"], ids):
        bases = found["sequence"].buffer.reshape(-1, shape.stored_length)
        gc[places], unknown[places] = _shares(bases)
        if shape.margin:
            gc[places] = (gc[places] + _shares(bases[:, shape.margin : -shape.margin])[0]) / 2
    return gc, unknown


def _shares(bases: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Of each row: that of G and C among the known bases, and that of N."""
    strong = (bases - np.uint8(_C) < 2).sum(axis=1, dtype=np.uint32)
    unknown = (bases == N).sum(axis=1, dtype=np.uint32)
    return strong / np.maximum(bases.shape[1] - unknown, 1), unknown / bases.shape[1]


def _choose(gc: np.ndarray, wanted: np.ndarray, key: int) -> np.ndarray:
    """The rising places of as many candidates as are wanted: each from its class of GC, or the nearest with room."""
    classes, wanted_classes = ((values * _CLASSES).round().astype(np.int64) for values in (gc, wanted))
    sizes, lacking = (np.bincount(values, minlength=_CLASSES + 1) for values in (classes, wanted_classes))
    room = sizes.copy()
    for shift in sorted(range(-_CLASSES, _CLASSES + 1), key=abs):
        asking = slice(max(-shift, 0), len(room) - max(shift, 0))
        giving = slice(max(shift, 0), len(room) - max(-shift, 0))
        given = np.minimum(lacking[asking], room[giving])
        lacking[asking] -= given
        room[giving] -= given
    shuffled = permutation(len(gc), derive(key, "order"))
    by_class = shuffled[np.argsort(classes[shuffled], kind="stable")]
    counts = sizes - room
    return np.sort(by_class[np.repeat(offsets_of(sizes)[:-1], counts) + ranks_in_runs(counts)])
