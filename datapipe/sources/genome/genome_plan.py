"""Everything that is settled before a genome's job starts, with the quickest checks first."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from datapipe.errors import DataError, UsageError
from datapipe.format.schema import MAX_RECORD_BYTES
from datapipe.sources import paths
from datapipe.sources.genome.coordinates.assembly import Assembly
from datapipe.sources.genome.coordinates.bed import read_bed
from datapipe.sources.genome.coordinates.fasta import scan_fasta
from datapipe.sources.genome.coordinates.intervals import Intervals
from datapipe.sources.genome.genome_options import GenomeOptions
from datapipe.sources.genome.tracks.scaling import check_scaling
from datapipe.sources.genome.tracks.track_checks import TrackChromosomes, warn_of_unpaired_strands
from datapipe.sources.genome.tracks.track_list import Track, is_table, tracks_of_files, tracks_of_table
from datapipe.sources.genome.window_plan import (
    WindowPlan,
    plan_centred,
    plan_tiled,
    warn_of_leaks,
    without_unmappable,
)
from datapipe.sources.genome.windows.tiling import least_gap
from datapipe.sources.source import Stamp, stamp_of
from datapipe.storage import is_remote, store_for


@dataclass(frozen=True)
class GenomePlan:
    """`stamps` has the size and version of every file, from before it was read."""

    assembly: Assembly
    tracks: list[Track]
    windows: WindowPlan
    stamps: dict[str, Stamp]


def plan_genome(options: GenomeOptions, say: Callable[[str], None]) -> GenomePlan:
    """Opens every file, and raises for whatever can be known to be wrong. Notices go to `say`."""
    files = [
        path for path in (options.fasta, options.intervals, options.blacklist, options.unmappable) if path
    ]
    for path in files:
        _check_is_one_file(path)
    tracks = _list_tracks(options)
    _check_record_size(options, len(tracks))
    files = list(dict.fromkeys([*files, *(track.file for track in tracks)]))
    stamps = dict(zip(files, store_for(files[-1]).map(stamp_of, files)))

    assembly, contigs = scan_fasta(options.fasta, least_gap(options.shape))
    chromosomes = TrackChromosomes(tracks, assembly)
    if options.blacklist:
        _read_regions(options.blacklist, assembly, say)
    if options.intervals:
        windows = plan_centred(options.intervals, options, assembly, say)
    else:
        windows = plan_tiled(contigs, chromosomes.in_any_track(), options, assembly, say)
    if options.unmappable:
        windows = without_unmappable(windows, _read_regions(options.unmappable, assembly, say), options, say)

    if len(options.splits.shares) > 1 or options.splits.by_name:
        warn_of_leaks(windows, options, say)
    chromosomes.warn_of_missing(windows.windows["chromosome"], say)
    warn_of_unpaired_strands(tracks, say)
    return GenomePlan(assembly, tracks, windows, stamps)


def _check_is_one_file(path: str) -> None:
    if paths.expand([path]) != [path]:
        raise UsageError(
            f"{path} is a pattern, and one file is needed. Join the files with cat, and name the result."
        )
    _check_is_regular(path)


def _check_is_regular(path: str) -> None:
    if not is_remote(path) and not os.path.isfile(path):
        raise DataError(f"{path} is not a regular file, and it is read more than once. Save it to a file.")


def _list_tracks(options: GenomeOptions) -> list[Track]:
    files = paths.expand(options.tracks)
    for path in files:
        _check_is_regular(path)
    if len(files) == 1 and is_table(files[0]):
        tracks = tracks_of_table(files[0], options.directory)
    else:
        tracks = tracks_of_files(files)
    for track in tracks:
        check_scaling(track, options.scaling)
    return tracks


def _check_record_size(options: GenomeOptions, track_count: int) -> None:
    size = options.shape.record_bytes(track_count)
    if size > MAX_RECORD_BYTES:
        raise UsageError(
            f"A window with {options.shape.stored_bins:,} bins of {track_count:,} tracks has {size:,} bytes, above "
            f"the limit of {MAX_RECORD_BYTES:,} for a record. Use a greater --bin or --crop, or a smaller --length."
        )


def _read_regions(path: str, assembly: Assembly, say: Callable[[str], None]) -> Intervals:
    """A list for the whole genome may be used with a part of it, so what lies outside is no error."""
    bed = read_bed(path)
    beyond = bed.past_the_end(assembly)
    if len(beyond):
        say(
            f"Warning: {bed.place(beyond[0])}: {bed.describe_past_the_end(beyond[0], assembly)}. {len(beyond):,} "
            "of its intervals lie beyond an end, and have no effect. Check that it is of this assembly."
        )
    if not len(bed):
        say(f"Warning: {path} has no intervals.")
    return Intervals.of_bed(bed, assembly)
