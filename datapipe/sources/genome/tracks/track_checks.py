"""Opening every track before the job: what kind of file it is, and whether it fits the genome and its partner."""

import io
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import replace

import numpy as np

from datapipe.errors import DataError, UsageError
from datapipe.format.targets_table import is_heading
from datapipe.sources.file_formats import is_hdf5
from datapipe.sources.genome.coordinates.assembly import Assembly, list_names
from datapipe.sources.genome.coordinates.bed import is_bedgraph, read_bed
from datapipe.sources.genome.coordinates.fasta import Locus
from datapipe.sources.genome.tracks.coverage import (
    BigWigCoverage,
    Hdf5Coverage,
    open_bigwig,
    open_hdf5_track,
)
from datapipe.sources.genome.tracks.track_list import Track
from datapipe.sources.text import open_decompressed, text_blocks
from datapipe.sources.watched_file import WatchedFile
from datapipe.sources.wording import counted
from datapipe.storage import store_for

TABLE = "table"
_BIGWIG = (b"\x26\xfc\x8f\x88", b"\x88\x8f\xfc\x26")
_NO_TRACKS = {
    _BIGWIG: "is a compressed bigWig. Unpack it first.",
    (b"\x89HDF",): "is compressed HDF5. Unpack it first.",
    (b"\xeb\xf2\x89\x87", b"\x87\x89\xf2\xeb"): "is a bigBed file. Convert it with bigBedToBed first.",
    (b"BAM\x01", b"CRAM", b"@HD\t", b"@SQ\t"): "holds aligned reads. Convert it with bamCoverage first.",
    (b"version https://git-lfs",): "is a Git LFS pointer. Run git lfs pull.",
}
_HEAD_BYTES = 1 << 16
_BASES_AT_ONCE = 1 << 18
_BASES_THAT_SHOW_A_SIGN = 100_000


def kind_of(path: str) -> str:
    """bigWig, HDF5, BED or TABLE, by the file's content."""
    with io.BufferedReader(WatchedFile(path)) as file:
        if file.read(4) in _BIGWIG:
            return "bigWig"
        if is_hdf5(file):
            return "HDF5"
    with open_decompressed(path) as unpacked:
        head = unpacked.read(32)
    if not head:
        raise DataError(f"{path} is empty. Copy it again, or leave it out.")
    for starts, text in _NO_TRACKS.items():
        if head.startswith(starts):
            raise DataError(f"{path} {text}")
    with closing(text_blocks(path, _HEAD_BYTES)) as blocks:
        text = next(blocks).decode(errors="replace")
    lines = [line for line in text.split("\n") if line.strip(" \t,;") and not line.lstrip().startswith("#")]
    if any(line.startswith(("fixedStep", "variableStep")) for line in lines):
        raise DataError(f"{path} is a wiggle file. Convert it with wigToBigWig first.")
    if "\0" in text or text.lstrip().startswith("<"):
        raise DataError(
            f"{path} is cut short, damaged or not a bigWig, BED or HDF5 track: it begins with {head[:24]!r}. "
            "Copy or download it again."
        )
    return TABLE if any(map(is_heading, lines[:5])) else "BED"


def with_formats(tracks: Sequence[Track]) -> list[Track]:
    """The tracks, each with the format of its file. What needs no genome is refused here, which takes seconds."""
    files = list(dict.fromkeys(track.file for track in tracks))
    formats = dict(zip(files, store_for(files[0]).map(_format_of, files))) if files else {}
    return [replace(track, format=formats[track.file]) for track in tracks]


def _format_of(path: str) -> str:
    kind = kind_of(path)
    if kind == TABLE:
        raise UsageError(f"{path} is a table of tracks. --tracks takes one table, or only files of tracks.")
    if kind == "BED" and is_bedgraph(path):
        raise DataError(
            f"{path} has a number for each interval, as bedGraph has. Convert it with bedGraphToBigWig to use "
            "these values. For 1 inside the intervals, keep only three columns: cut -f 1-3."
        )
    if kind == "bigWig":
        with open_bigwig(path, Assembly("", (), ())):
            pass
    return kind


def open_track(track: Track, assembly: Assembly) -> AbstractContextManager[BigWigCoverage | Hdf5Coverage]:
    """For a bigWig or HDF5 track."""
    return (open_bigwig if track.format == "bigWig" else open_hdf5_track)(track.file, assembly)


class TrackChromosomes:
    """Which chromosomes the tracks have. A BED track does not say, since it lists only those with intervals.

    Attributes:
        in_all, in_any: a bool for each chromosome. All are true if no track lists its chromosomes.
    """

    def __init__(self, tracks: Sequence[Track], assembly: Assembly, missing_as_zero: bool) -> None:
        self._assembly, self._missing_as_zero = assembly, missing_as_zero
        self._files_by_chromosomes: dict[bytes, list[str]] = {}
        distinct = list({track.file: track for track in tracks}.values())
        if distinct:
            for track, listed in zip(distinct, store_for(distinct[0].file).map(self._check, distinct)):
                if listed is not None:
                    self._files_by_chromosomes.setdefault(listed, []).append(track.file)
        self.in_all = np.ones(len(assembly.names), bool)
        self.in_any = np.full(len(assembly.names), not self._files_by_chromosomes)
        for listed in self._files_by_chromosomes:
            self.in_all &= self._unpack(listed)
            self.in_any |= self._unpack(listed)

    def _check(self, track: Track) -> bytes | None:
        """Gives a packed bit for each chromosome of the genome: whether the track lists it."""
        assembly = self._assembly
        if track.format == "BED":
            _check_bed(track.file, assembly)
            return None
        with open_track(track, assembly) as coverage:
            lengths = coverage.lengths
            assembly.check_names(track.file, lengths)
            assembly.check_lengths(track.file, lengths)
            if isinstance(coverage, Hdf5Coverage):
                coverage.check_values(self._missing_as_zero)
            listed = np.array([name in lengths for name in assembly.names])
            # A bigWig's index lies behind its values, so one read shows whether the file is cut short.
            coverage.read(Locus(int(listed.argmax()), 0, 1), np.empty(1))
        return np.packbits(listed).tobytes()

    def _unpack(self, listed: bytes) -> np.ndarray:
        return np.unpackbits(np.frombuffer(listed, np.uint8), count=len(self._assembly.names)).astype(bool)

    def report_missing(self, windows: np.ndarray, are_kept: bool, say: Callable[[str], None]) -> None:
        """Says what becomes of the windows whose chromosome a track lacks. `windows` counts them by chromosome."""
        lacked = ~self.in_all & (windows > 0)
        if not lacked.any():
            return
        files = [
            file
            for listed, listing_files in self._files_by_chromosomes.items()
            if (lacked & ~self._unpack(listed)).any()
            for file in listing_files
        ]
        names = list_names(self._assembly.names[number] for number in np.flatnonzero(lacked))
        which = f"{counted(windows[lacked].sum(), 'window')} on {names}, which a track lacks ({list_names(files)})"
        if are_kept:
            say(f"Zeros stand in for what was not measured in {which}.")
        else:
            flags = "--assign" if self._missing_as_zero else "--missing-as-zero"
            say(f"Left out {which}. {flags} keeps such windows.")


def _check_bed(path: str, assembly: Assembly) -> None:
    bed = read_bed(path)
    beyond = bed.past_the_end(assembly)
    if len(beyond):
        raise DataError(
            f"{bed.place(beyond[0])}: {bed.describe_past_the_end(beyond[0], assembly)}, so the two are of "
            "different assemblies. Use the genome that the track was made from, or remove such lines."
        )


def check_signs_of_pairs(tracks: Sequence[Track], assembly: Assembly) -> None:
    """Genome browsers draw the minus strand below zero, and many files store it so."""
    paired = [channel for channel, track in enumerate(tracks) if track.strand_pair != channel]
    if not paired:
        return
    found = store_for(tracks[paired[0]].file).map(lambda channel: _sign(tracks[channel], assembly), paired)
    signs = dict(zip(paired, found))
    for channel in paired:
        track, partner = tracks[channel], tracks[tracks[channel].strand_pair]
        if signs[channel] < 0 <= signs[track.strand_pair]:
            raise DataError(
                f"The track {track.identifier} ({track.file}) lies below zero, and its other strand "
                f"{partner.identifier} does not, so swapping the two would give each the wrong sign. Give it "
                f"the scale {-track.scale:g} in the table, with --scaling exact or baskerville."
            )


def _sign(track: Track, assembly: Assembly) -> int:
    """Of the track's first values after scaling: 1 if any is positive, or else -1 if any is negative."""
    if track.format == "BED":
        return int(np.sign(track.scale))
    negative = 0
    with open_track(track, assembly) as coverage:
        listed = coverage.lengths
        for number, (name, length) in enumerate(zip(assembly.names, assembly.lengths)):
            for start in range(0, length if name in listed else 0, _BASES_AT_ONCE):
                values = np.empty(min(length - start, _BASES_AT_ONCE))
                coverage.read(Locus(number, start, start + len(values)), values)
                values *= track.scale
                if (values > 0).any():
                    return 1
                negative += int(np.count_nonzero(values < 0))
                if negative >= _BASES_THAT_SHOW_A_SIGN:
                    return -1
    return -1 if negative else 0
