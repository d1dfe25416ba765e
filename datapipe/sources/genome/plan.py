"""Everything that is settled before a genome's job starts, for a new dataset or for an append."""

import os
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from datapipe._core.notices import counted, notify
from datapipe.dataset.overlaps import Places, count_overlaps, has_coordinates
from datapipe.dataset.split import StoredSplit
from datapipe.errors import DataError, UsageError
from datapipe.format.assembly import Assembly, Locus
from datapipe.format.bed import Intervals, read_bed
from datapipe.format.genomes import (
    are_divided_alike,
    genome_settings,
    is_same_genome,
    landmarks_of,
    lookalike_strands,
    stretches_to_json,
)
from datapipe.format.manifest import Manifest
from datapipe.format.schema import MAX_RECORD_BYTES
from datapipe.sources import paths
from datapipe.sources.genome.binning import under_scaling
from datapipe.sources.genome.fasta import scan_fasta
from datapipe.sources.genome.options import GenomeOptions
from datapipe.sources.genome.splits import TRAIN, SplitScheme
from datapipe.sources.genome.tracks import (
    TABLE,
    Track,
    TrackChromosomes,
    check_signs_of_pairs,
    kind_of,
    table_names_pairs,
    tracks_of_files,
    tracks_of_table,
    with_formats,
)
from datapipe.sources.genome.windows import (
    WindowPlan,
    in_stretches,
    plan_centred,
    plan_tiled,
    report_named_splits,
    without_unmappable,
)
from datapipe.sources.source import Stamp, stamp_of
from datapipe.sources.splits.options import check_as_in_dataset
from datapipe.storage import is_remote, store_for

_REMEDY = "Use the dataset's setting, or give these windows a dataset of their own."
_FLAGS_OF_VALUES = {"decimals": "--decimals", "unmappable_clip": "--unmappable-clip"}
_COLUMNS_OF_VALUES = ("sum_stat", "scale", "clip_soft", "clip")


@dataclass(frozen=True)
class GenomeFiles:
    """What the files show, wherever the windows lie.

    Attributes:
        gaps: the runs of N.
        stretches: of the splits.
        lookalikes: two tracks that look like two strands, if nothing says whether they are.
        stamps: the size and version of every file, from before it was read.
        facts: what the manifest keeps of the genome and its splits, for `format.genomes`.
    """

    assembly: Assembly
    gaps: list[Locus]
    stretches: np.ndarray
    tracks: list[Track]
    chromosomes: TrackChromosomes
    lookalikes: tuple[str, str] | None
    stamps: dict[str, Stamp]
    facts: dict[str, Any]


@dataclass(frozen=True)
class GenomePlan:
    """The outcome of the checks."""

    files: GenomeFiles
    windows: WindowPlan


def open_genome(options: GenomeOptions, least_gap: int) -> GenomeFiles:
    """Opens the genome and the tracks, and raises for whatever can be known to be wrong with them."""
    files = [
        path for path in (options.fasta, options.intervals, options.blacklist, options.unmappable) if path
    ]
    for path in files:
        _check_is_one_file(path)
    tracks, lookalikes = _list_tracks(options)
    _check_record_size(options, len(tracks))
    files = list(dict.fromkeys([*files, *(track.file for track in tracks)]))
    stamps = dict(zip(files, store_for(files[-1]).map(stamp_of, files)))
    tracks = with_formats(tracks)

    assembly, gaps = scan_fasta(options.fasta, least_gap)
    stretches = options.splits.divide(assembly)
    chromosomes = TrackChromosomes(tracks, assembly, options.missing_as_zero)
    check_signs_of_pairs(tracks, assembly)
    facts: dict[str, Any] = {"landmarks": landmarks_of(assembly.names, assembly.lengths, assembly.checksums)}
    if not options.splits.by_name:
        facts["held_out"] = _held_out(stretches, options.splits.names, assembly)
    return GenomeFiles(assembly, gaps, stretches, tracks, chromosomes, lookalikes, stamps, facts)


def plan_genome(options: GenomeOptions) -> GenomePlan:
    """Opens every file, and places the windows."""
    files = open_genome(options, options.shape.least_gap)
    assembly, chromosomes = files.assembly, files.chromosomes
    if options.blacklist:
        _read_regions(options.blacklist, assembly, options.skip_bad_records)
    if options.intervals:
        windows = plan_centred(options.intervals, chromosomes, options, assembly)
    else:
        windows = plan_tiled(files.gaps, chromosomes, options, assembly)
    if options.unmappable:
        regions = _read_regions(options.unmappable, assembly, options.skip_bad_records)
        windows = without_unmappable(windows, regions, options)

    if options.splits.by_name:
        report_named_splits(windows, options.shape)
        checksum = zlib.crc32(windows.windows.view(np.uint8).data)
        files.facts["windows_checksum"] = zlib.crc32(" ".join(windows.splits).encode(), checksum)
    else:
        windows = in_stretches(windows, files.stretches, options.shape, assembly)
    report_lookalikes(files.lookalikes, is_turned=bool((windows.windows["strand"] < 0).any()))
    return GenomePlan(files, windows)


def _held_out(stretches: np.ndarray, splits: list[str], assembly: Assembly) -> dict[str, list[str]]:
    held_out = {}
    for number, split in enumerate(splits):
        if split != TRAIN:
            rows = stretches[stretches["split"] == number].tolist()
            held_out[split] = stretches_to_json(
                sorted((assembly.names[row[0]], row[1], row[2]) for row in rows)
            )
    return held_out


def report_lookalikes(names: tuple[str, str] | None, is_turned: bool) -> None:
    """Whether the two are a pair matters only where a window is turned."""
    if names is None:
        return
    doubt = f"{names[0]} and {names[1]} look like two strands, and nothing says whether they are"
    remedy = "List the tracks in a table whose strand_pair column names each one's partner, or its own row"
    if is_turned:
        raise UsageError(
            f"{doubt}, which decides whether windows on the minus strand swap them. {remedy}; or pass "
            "--ignore-strand."
        )
    notify(f"{doubt}, so ReverseComplement will ask for strand_pairs. {remedy}.")


def _check_is_one_file(path: str) -> None:
    if paths.expand([path]) != [path]:
        raise UsageError(
            f"{path} is a pattern, and one file is needed. Join the files with cat, and name the result."
        )
    _check_is_regular(path)


def _check_is_regular(path: str) -> None:
    if not is_remote(path) and not os.path.isfile(path):
        raise DataError(f"{path} is not a regular file, and it is read more than once. Save it to a file.")


def _list_tracks(options: GenomeOptions) -> tuple[list[Track], tuple[str, str] | None]:
    """The tracks, and two of them that may be a strand pair of which nothing was said."""
    files = paths.expand(options.tracks)
    for path in files:
        _check_is_regular(path)
    is_table = len(files) == 1 and kind_of(files[0]) == TABLE
    tracks = tracks_of_table(files[0], options.directory) if is_table else tracks_of_files(files)
    is_settled = options.pairs_are_settled or (is_table and table_names_pairs(files[0]))
    lookalikes = None if is_settled else lookalike_strands([track.identifier for track in tracks])
    return [under_scaling(track, options.scaling_name) for track in tracks], lookalikes


def _check_record_size(options: GenomeOptions, track_count: int) -> None:
    size = options.shape.record_bytes(track_count, options.dtype_name)
    if size > MAX_RECORD_BYTES:
        raise UsageError(
            f"A window with {options.shape.stored_bins:,} bins of {track_count:,} tracks has {size:,} bytes, above "
            f"the limit of {MAX_RECORD_BYTES:,} for a record. Use a greater --bin or --crop, or a smaller --length."
        )


def _read_regions(path: str, assembly: Assembly, skip: bool) -> Intervals:
    """A list for the whole genome may be used with a part of it, but not with another assembly.

    Two assemblies' chromosomes have nearly the same length, so a list that reaches twice as far is for the whole.
    """
    bed = read_bed(path)
    if not len(bed):
        raise DataError(f"{path} has no intervals. Check the file, or leave its option out.")
    beyond = bed.past_the_end(assembly)
    numbers = bed.chromosome_numbers(assembly)[beyond]
    is_far = bed.starts[beyond] > 2 * np.array(assembly.lengths)[numbers]
    suspects = beyond[~np.isin(numbers, numbers[is_far])]
    if len(suspects) and not skip:
        raise DataError(
            f"{bed.place(suspects[0])}: {bed.describe_past_the_end(suspects[0], assembly)}, so the file seems to "
            "be of another assembly. Use the list for this genome, or pass --skip-bad-records if it is that."
        )
    if len(beyond):
        notify(
            f"{len(beyond):,} intervals of {path} lie beyond the end of their chromosome, and have no effect."
        )
    return Intervals.of_bed(bed, assembly)


def as_in_dataset(options: GenomeOptions, dataset: Manifest) -> GenomeOptions:
    """Takes over the dataset's splits, scaling and handling of strands. Raises if others were asked for."""
    stranded = "strand" in dataset.schema
    if options.stranded and not stranded:
        notify("As in the dataset, all windows are stored on the forward strand.")
    if stranded and options.intervals and not options.stranded:
        raise UsageError(f"The dataset was made without --ignore-strand. {_REMEDY}")
    has_pairs = "targets" in dataset.schema and dataset.schema["targets"].strand_pairs is not None
    options = replace(options, stranded=stranded, pairs_are_settled=has_pairs)
    if not genome_settings(dataset):
        return options
    first = GenomeOptions.from_json(genome_settings(dataset)[0])
    _check_same("--scaling", first.scaling_name, options.scaling or first.scaling_name)
    _check_same("--dtype", first.dtype_name, options.dtype or first.dtype_name)
    for key, flag in _FLAGS_OF_VALUES.items():
        _check_same(flag, getattr(first, key), getattr(options, key))
    splits = _same_splits(options.splits, first.splits)
    return replace(options, splits=splits, scaling=first.scaling, dtype=first.dtype)


def _same_splits(asked: SplitScheme, stored: SplitScheme) -> SplitScheme:
    """The seed is not compared, since it is also that of the shuffle."""
    if asked.by_name or stored.by_name:
        return asked
    assigned = [{split: set(names) for split, names in s.assign.items()} for s in (asked, stored)]
    other_shares = asked.is_drawn and asked.shares != stored.shares
    if other_shares or (asked.assign and assigned[0] != assigned[1]):
        raise UsageError(
            f"The dataset was made with {stored.flags or 'no splits'}, and each part of the genome must stay in "
            f"its split. {_REMEDY}"
        )
    if asked.flags != stored.flags:
        notify(f"As in the dataset: {stored.flags}.")
    return stored


def check_same_scaling(tracks: Sequence[Track], dataset: Manifest) -> None:
    """Raises if the new targets would be on another scale than the dataset's."""
    for stored in genome_settings(dataset):
        for stored_track, track in zip(stored["track_settings"], tracks):
            for column in _COLUMNS_OF_VALUES:
                _check_same(
                    f"The {column} of {track.identifier}", stored_track[column], getattr(track, column)
                )


def _check_same(subject: str, stored: object, new: object) -> None:
    check_as_in_dataset(subject, stored, new, "all targets must be on one scale")


def check_no_leak(plan: GenomePlan, options: GenomeOptions, folder: str, dataset: Manifest) -> None:
    """Raises if a new window overlaps a stored one of another split, unless a file names the new ones' splits."""
    stored = genome_settings(dataset)
    new = options.to_json() | plan.files.facts
    is_divided_alike = len(stored) == len(dataset.parts) and all(
        is_same_genome(new, old) and are_divided_alike(new, old) for old in stored
    )
    if is_divided_alike or not has_coordinates(dataset.schema):
        return
    places = Places()
    windows = plan.windows.windows.copy()
    windows["chromosome"] = places.numbers_of(plan.files.assembly.names)[windows["chromosome"]]
    spans = replace(plan.windows, windows=windows).spans(options.shape)
    names = np.array(plan.windows.splits)
    for split in dataset.splits:
        others = spans[(names != split)[windows["split"]]]
        if not len(others):
            continue
        count = count_overlaps(
            others, places.of_split(StoredSplit(folder, split, dataset))
        ).overlapping_inputs
        leak = f"{counted(count, 'new window')} of other splits would overlap the dataset's split {split}"
        if count and options.splits.by_name:
            notify(f"Warning: in the splits that the file names, {leak}.")
        elif count:
            raise DataError(
                f"{leak}, since the dataset's splits were not divided as these are. Name each new window's split "
                "with --split-by name, or convert all windows anew with --overwrite."
            )
