"""`Records.windows`: which windows some records have, and the reasons why they may have none."""

import math
import os
from dataclasses import replace

import numpy as np

from datapipe._core.checks import check_int
from datapipe._core.notices import counted, some
from datapipe.dataset.overlaps import check_held_out
from datapipe.dataset.part import Part
from datapipe.dataset.record_set import RecordSet
from datapipe.dataset.steps import Steps
from datapipe.dataset.views import MOST_EPOCH_RECORDS
from datapipe.dataset.windows import Sites, Windows
from datapipe.errors import DataError, UsageError
from datapipe.format.bed import read_bed
from datapipe.format.series import Layout
from datapipe.format.windows import (
    NO_SPLIT,
    WindowShape,
    centre_windows,
    intervals_off_genome,
    place_windows,
    tiles_of_split,
)
from datapipe.storage import locate, store_for

_BEYOND_ANY_SERIES = 1 << 50  # greater sizes would overflow


def windows_of(
    records: RecordSet,
    length: int,
    stride: int | None,
    crop: int,
    margin: int,
    intervals: str | os.PathLike[str] | None,
) -> RecordSet:
    """The windows of each part, one part after another."""
    if records.weights is not None:
        raise UsageError(
            "These records have weights, which say nothing certain of their windows. Take the windows first, and "
            "then weigh, balance or mix those."
        )
    if intervals is not None and stride is not None:
        raise UsageError("intervals places the windows, and stride tiles the series. Use one of them.")
    if not isinstance(intervals, str | os.PathLike | None):
        raise UsageError(
            f"intervals takes the path of a BED or narrowPeak file, and not a {type(intervals).__name__}. Save the "
            "intervals with tabs between the chromosome, the start and the end."
        )
    parts = []
    for part, _, ids in records.by_part():
        steps, layout = _steps_of(part, ids)
        shape = WindowShape(length, crop, layout.bin, margin, as_flags=False)
        if intervals is None:
            sites, note = _tiled(part, layout, shape, stride)
        else:
            sites, note = _centred(part, layout, shape, locate(intervals))
        parts.append(Windows(steps, shape, sites, note))
    for empty in parts:
        # Of several splits of a dataset, such as folds, some may have no interval.
        if not any(len(part) for part in parts if part.folder == empty.folder):
            raise UsageError(
                f"No interval of {intervals} has its window in {empty.steps.records.parts[0]}: {empty.note}. Open "
                "another split, or use a smaller length."
            )
    count = sum(map(len, parts))
    if count > MOST_EPOCH_RECORDS:
        raise UsageError(
            f"These are {count:,} windows, above the limit of {MOST_EPOCH_RECORDS:,} for an epoch. Use a greater "
            "stride, with margin= and Jitter for the shifts between."
        )
    windows = records.with_parts(parts)
    check_held_out([windows])  # the pieces of a mixture had no places to check
    return windows


def _steps_of(part: Part, ids: np.ndarray) -> tuple[Steps, Layout]:
    """The steps of these records, and a layout whose stretches are only what they hold of the part's split."""
    ids = np.sort(ids)
    records = RecordSet((part,), None if len(ids) == len(part) else ids)
    layout = part.series
    if layout is None:
        _check_can_be_cut(part)
        layout = _layout_of_records(part, ids)
        return Steps(records, layout, layout.stretches), layout
    pieces = layout.pieces(part.name)[ids]
    chosen = (
        layout
        if records.rows is None
        else replace(layout, stretch_rows=_stretches_of(layout, part.name, ids))
    )
    return Steps(records, layout, pieces), chosen


def _check_can_be_cut(part: Part) -> None:
    leader = part.schema.length_field
    if leader is None:
        raise UsageError(
            f"Windows are cut from series or from records of variable length, and all fields of {part} are of fixed "
            "size. If its records are steps, convert with --series or series=True. If each is a series, write them "
            "with length_field=."
        )
    for field in part.schema.variable_fields:
        if field.follows == leader and field.crop:
            raise UsageError(
                f"{field.name} leaves {field.crop:,} positions uncovered at each end of its record, so it cannot be "
                "cut. Convert it without a crop, and pass crop= to windows."
            )
        is_own = field.kind != "text" and field.name != leader and not field.follows
        if is_own and np.array_equal(part.lengths_of(field.name), part.lengths):
            raise UsageError(
                f"{field.name} is as long as {leader} in every record of {part}, but is not stored as aligned with "
                f"it, so it is unclear whether to cut it. Convert it with follows={leader}."
            )


def _layout_of_records(part: Part, ids: np.ndarray) -> Layout:
    """Each record is a series of one piece, whose number is its id."""
    lengths = part.lengths
    rows = np.zeros((len(ids), 4), np.int64)
    rows[:, 0], rows[:, 2] = ids, lengths[ids]
    bin = math.lcm(*(field.bin for field in part.schema if field.follows == part.schema.length_field))
    # Arrays stand in for the lists, which would take long to make for millions of records.
    return Layout(bin << 31, bin, (), lengths, [part.name], rows)  # type: ignore[arg-type]


def _stretches_of(layout: Layout, split: str, ids: np.ndarray) -> list[tuple[int, int, int, int]]:
    """What the pieces with these rising ids hold of the split's stretches."""
    numbers = np.flatnonzero(layout.stretches["split"] == layout.splits.index(split))
    stretches = layout.stretches[np.repeat(numbers, layout.piece_counts[numbers])[ids]]
    pieces = layout.pieces(split)[ids]
    firsts = np.flatnonzero(np.append(True, (np.diff(ids) > 1) | (stretches[1:] != stretches[:-1])))
    held = stretches[firsts]
    held["start"] = np.maximum(held["start"], pieces["start"][firsts])
    held["end"] = np.minimum(held["end"], pieces["end"][np.append(firsts[1:], len(ids)) - 1])
    return list(held.tolist())


def _tiled(part: Part, layout: Layout, shape: WindowShape, stride: int | None) -> tuple[Sites, str]:
    stride = shape.span if stride is None else check_int("stride", stride)
    if stride % shape.bin:
        below = stride - stride % shape.bin
        strides = " or ".join(str(near) for near in (below, below + shape.bin) if near)
        raise UsageError(
            f"stride={stride} is not a whole number of bins of {shape.bin}, and windows start on whole bins. Use "
            f"stride={strides}."
        )
    stretches = layout.stretches_of(part.name)
    stretches = stretches[~np.isin(stretches["series"], layout.unplaced)]
    unmeasured = np.intersect1d(stretches["series"], [*layout.unmeasured, *layout.untiled]).astype(np.int64)
    stretches = stretches[~np.isin(stretches["series"], unmeasured)]
    if not len(stretches):
        names = some(layout.names[number] for number in unmeasured)
        raise UsageError(
            f"{part} has no windows: a track lacks each of its chromosomes, {names}. "
            "Give the split chromosomes that all tracks have, or convert with --missing-as-zero."
        )
    longest = int((stretches["end"] - stretches["start"]).max())
    stride = min(stride, _BEYOND_ANY_SERIES)
    can_fit = shape.stored_length < _BEYOND_ANY_SERIES
    if not can_fit or not len(tiles := tiles_of_split(layout, part.name, shape, stride)):
        rules = [f"its targets start on a whole bin of {shape.bin:,}"] if shape.bin > 1 else []
        rules += ["its targets avoid runs of N"] if layout.gaps else []
        raise UsageError(
            f"No window fits into {part}: a window needs {shape.stored_length:,} steps"
            f"{', with its margins' if shape.margin else ''}, and the longest stretch of the split has {longest:,}"
            f"{''.join(f'; {rule}' for rule in rules)}. Use a smaller length, or give the split more steps."
        )
    short = len(np.setdiff1d(stretches["series"], tiles["series"]))
    notes = [f"{short:,} series {'is' if short == 1 else 'are'} too short for a window"] if short else []
    notes += [f"a track lacks {counted(len(unmeasured), 'chromosome')}"] if len(unmeasured) else []
    return Sites(tiles, stride), ", ".join(notes)


def _centred(part: Part, layout: Layout, shape: WindowShape, path: str) -> tuple[Sites, str]:
    if not part.holds_pieces:
        raise UsageError(
            f"intervals lie on named series, and {part} holds plain records. Convert the genome with datapipe genome "
            "and without --length, or other data with --series."
        )
    if store_for(path).stat(path) is None:
        raise DataError(f"There is no file {path}. Give intervals the path of a BED or narrowPeak file.")
    bed = read_bed(path, with_summits=True, with_strands=layout.is_genome)
    if not len(bed):
        raise DataError(
            f"{path} has no intervals. Check the file, or leave out intervals to tile the series."
        )
    assembly = layout.assembly(part.folder)
    if bad := intervals_off_genome(bed, assembly):
        row, reason = next(iter(bad.items()))
        raise DataError(
            f"{bed.place(row)}: {reason}. Use the genome that the intervals were made for, or remove the "
            f"{len(bad):,} of {len(bed):,} that are not on this one."
        )
    centred = centre_windows(bed, assembly, shape)
    placed = place_windows(layout, centred, shape)
    windows = placed[placed["split"] == layout.splits.index(part.name)]
    whole = part.series or layout
    left_out = centred["chromosome"][place_windows(whole, centred, shape)["split"] == NO_SPLIT]
    unmeasured = np.count_nonzero(np.isin(left_out, layout.unmeasured))
    notes = [f"{unmeasured:,} on chromosomes that a track lacks"] if unmeasured else []
    if len(left_out) > unmeasured:
        notes.append(f"{len(left_out) - unmeasured:,} that no stretch of one split holds")
    note = f"of {counted(len(bed), 'interval')}, left out are {' and '.join(notes)}" if notes else ""
    if not len(windows):
        note = f"{len(bed) - len(left_out):,} lie in other splits{note and f'; {note}'}"
    strands = windows["strand"] if layout.is_genome else None
    sites = Sites.listed(windows["chromosome"], windows["start"], strands)
    return replace(sites, bed=bed, rows=windows["row"].copy()), note
