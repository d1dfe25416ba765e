"""The tracks of a dataset: listing them, reading a value for each base, and checking that they fit the genome."""

import contextlib
import io
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass, replace
from typing import Any, Protocol

import h5py
import numpy as np

from datapipe._core.checks import did_you_mean
from datapipe._core.extras import require
from datapipe._core.notices import counted, notify, some
from datapipe.errors import DataError, UsageError
from datapipe.format.assembly import Assembly, Locus
from datapipe.format.bed import Intervals, is_bedgraph, read_bed
from datapipe.format.genomes import TableRow, is_heading, parse_table, strand_pairs_of
from datapipe.sources.hdf5.access import is_hdf5, open_hdf5
from datapipe.sources.hdf5.conventions import calibration_of
from datapipe.sources.hdf5.readable import MissingValues, check_readable, load_filters
from datapipe.sources.values import BadRecord, Calibration
from datapipe.storage import is_remote, join, locate, store_for
from datapipe.storage.streams import WatchedFile, open_decompressed, text_blocks, text_lines

STATISTICS = ("sum", "mean", "max", "median", "peak", "sum_sqrt", "mean_sqrt", "sum_exp75")
_MAX_BIGWIG_BASES = 2**31 - 1  # pybigtools gives no values beyond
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


@dataclass(frozen=True)
class Track:
    """One channel of the targets. The fields are the columns of Baskerville's table.

    Attributes:
        strand_pair: the channel that holds the other strand, or this one.
        sum_stat: how the bases of a bin become one value.
        clip_soft: values above it are compressed by a square root.
        clip: the bound on both signs.
        format: bigWig, BED or HDF5. `with_formats` sets it from the file's content.
    """

    identifier: str
    file: str
    strand_pair: int
    sum_stat: str = "sum"
    scale: float = 1.0
    clip_soft: float | None = None
    clip: float | None = None
    description: str = ""
    format: str = "bigWig"


def _stem(path: str) -> str:
    """Without the ending of the format, and of a compressor."""
    return posixpath.splitext(re.sub(r"\.(gz|bgz|bz2|xz|zst)$", "", path, flags=re.IGNORECASE))[0]


def tracks_of_files(paths: Sequence[str]) -> list[Track]:
    """Unstranded tracks of summed coverage, each named after its file."""
    stems = [_stem(path) for path in paths]
    repeats = Counter(posixpath.basename(stem) for stem in stems)
    shared_folder = _shared_folder(paths)
    tracks = []
    for channel, (path, stem) in enumerate(zip(paths, stems)):
        name = posixpath.basename(stem)
        if repeats[name] > 1:
            name = path.removeprefix(shared_folder)
        tracks.append(Track(name, path, channel))
    return tracks


def _shared_folder(paths: Sequence[str]) -> str:
    """With its last slash. `commonpath` would spoil the two slashes of a URL."""
    folder = paths[0].split("/")[:-1] if paths else []
    while folder and not all(path.startswith("/".join(folder) + "/") for path in paths):
        folder.pop()
    return "/".join(folder) + "/"


def table_names_pairs(path: str) -> bool:
    return any(row.text("strand_pair") for row in parse_table(path, text_lines(path)))


def tracks_of_table(path: str, directory: str) -> list[Track]:
    """The rows of a table. Its files are relative to `directory`, or else to the table."""
    rows = parse_table(path, text_lines(path))
    for column in ("file", "sum_stat"):
        if not any(column in row.cells for row in rows):
            raise DataError(
                f"{path} has no column {column}; it has {', '.join(filter(None, rows[0].cells))}. A table of "
                "tracks needs the columns file and sum_stat, with tabs between them."
            )
    folders = list(dict.fromkeys([directory, posixpath.dirname(path)]))
    files = store_for(path).map(lambda row: _find_file(row, folders), rows)
    return [_track_of(row, file, pair) for row, file, pair in zip(rows, files, strand_pairs_of(rows))]


def _track_of(row: TableRow, file: str, strand_pair: int) -> Track:
    statistic = row.statistic
    if statistic not in STATISTICS:
        raise DataError(
            f"{row.place}: {row.text('sum_stat')!r} is no sum_stat.{did_you_mean(statistic, STATISTICS)} "
            f"Use one of {', '.join(STATISTICS)}."
        )
    scale, clip_soft, clip = (_setting(row, column) for column in ("scale", "clip_soft", "clip"))
    if clip is not None and clip <= 0:
        raise DataError(
            f"{row.place}: a clip of {clip:g} would leave no values. Give a bound above 0, or none."
        )
    return Track(
        identifier=row.text("identifier") or posixpath.basename(_stem(file)),
        file=file,
        strand_pair=strand_pair,
        sum_stat=statistic,
        scale=1.0 if scale is None else scale,
        clip_soft=clip_soft,
        clip=clip,
        description=row.text("description"),
    )


def _setting(row: TableRow, column: str) -> float | None:
    number = row.number(column)
    if number is None or (number == math.inf and column != "scale"):
        return None
    if not math.isfinite(number):
        raise DataError(f"{row.place}: the {column} cannot be {number}. Write it like 0.3 or 384.")
    return number


def _find_file(row: TableRow, folders: list[str]) -> str:
    name = row.text("file")
    if not name:
        raise DataError(f"{row.place} names no file. Fill in the cell, or remove the line.")
    candidates = [name]
    if not is_remote(name) and not name.startswith(("/", "~")):
        candidates = [_inside(folder, name) for folder in folders]
    for path in map(locate, candidates):
        if store_for(path).stat(path):
            return path
    raise DataError(
        f"{row.place}: the file {name} does not exist (looked for {' and '.join(candidates)}). Correct the "
        "path: it is relative to the working directory, or else to the table."
    )


def _inside(folder: str, name: str) -> str:
    """Object stores do not resolve `.` and `..` themselves."""
    scheme, mark, rest = join(folder, name).rpartition("://")
    return scheme + mark + posixpath.normpath(rest)


class Coverage(Protocol):
    """An open track."""

    def read(self, locus: Locus, values: np.ndarray) -> None:
        """Fills a float64 array with the locus's values. Bases without data, and past either end, are NaN."""


def _within(locus: Locus, length: int, values: np.ndarray) -> tuple[int, int, np.ndarray]:
    """The part of a locus that a chromosome of this length has, and its part of `values`. The rest becomes NaN."""
    start, end = max(locus.start, 0), min(locus.end, length)
    if end - start < len(values):
        values.fill(np.nan)
    return start, end, values[start - locus.start : end - locus.start]


class BigWigCoverage:
    def __init__(self, reader: Any, path: str, assembly: Assembly) -> None:
        self._reader = reader
        self._names = assembly.names
        self.lengths: dict[str, int] = reader.chroms()
        for name, length in self.lengths.items():
            if length > _MAX_BIGWIG_BASES:
                raise DataError(
                    f"{name} has {length:,} bases in {path}, above the limit of {_MAX_BIGWIG_BASES:,} for a "
                    "bigWig's chromosome. Cut it into parts in the genome and the track, or use a track in HDF5."
                )

    def read(self, locus: Locus, values: np.ndarray) -> None:
        name = self._names[locus.chromosome]
        start, end, inside = _within(locus, self.lengths.get(name, 0), values)
        if start < end:
            self._reader.values(name, start, end, fillna=None, arr=inside)


class Hdf5Coverage:
    """One array for each chromosome, with a value for each base."""

    def __init__(self, file: h5py.File, path: str, assembly: Assembly) -> None:
        self._file, self._path, self._assembly = file, path, assembly

    @property
    def lengths(self) -> dict[str, int]:
        lengths = {
            name: len(array)
            for name, array in self._file.items()
            if isinstance(array, h5py.Dataset) and array.ndim == 1 and array.dtype.kind in "biuf"
        }
        wrong = [name for name in self._file if name in self._assembly.numbers and name not in lengths]
        if wrong or not lengths:
            what = f"{wrong[0]} is not" if wrong else "nothing is"
            raise DataError(
                f"In {self._path}, {what} an array with a number for each base. A track in HDF5 has one for each "
                "chromosome, under the chromosome's name: write the file so, or use a bigWig."
            )
        return lengths

    def check_values(self, missing_as_zero: bool) -> None:
        """Raises if HDF5 would fill in a number for values that no file holds, unless that is a zero and wanted."""
        for name in sorted(self._assembly.numbers.keys() & set(self._file)):
            array = self._file[name]
            fills_zeros = array.fillvalue == 0
            try:
                check_readable(array, self._path, fill=missing_as_zero and fills_zeros)
            except MissingValues as error:
                if fills_zeros:
                    raise DataError(f"{error} If they have no coverage, pass --missing-as-zero.") from None
                raise

    def read(self, locus: Locus, values: np.ndarray) -> None:
        array = self._file.get(self._assembly.names[locus.chromosome])
        start, end, inside = _within(locus, 0 if array is None else len(array), values)
        if start < end:
            load_filters(array, self._path)
            inside[:] = self._calibration(array).apply(array[start:end]) if array.attrs else array[start:end]

    def _calibration(self, array: h5py.Dataset) -> Calibration:
        try:
            return calibration_of(array)
        except BadRecord as error:
            error.remedy = "Write the track without them"
            raise error.at(f"{self._path}: {array.name}") from None


class BedCoverage:
    """1 inside an interval, and 0 outside."""

    def __init__(self, intervals: Intervals) -> None:
        self._intervals = intervals

    def read(self, locus: Locus, values: np.ndarray) -> None:
        values[:] = self._intervals.bases(*locus)


@contextlib.contextmanager
def open_bigwig(path: str, assembly: Assembly) -> Iterator[BigWigCoverage]:
    pybigtools = require("pybigtools", "bigwig")
    with WatchedFile(path) as file:
        try:
            yield BigWigCoverage(pybigtools.open(file), path, assembly)
        except BaseException as error:
            file.raise_failure()
            # A damaged block makes the library panic, with an exception that cannot be imported.
            if not isinstance(error, pybigtools.BBIReadError) and type(error).__name__ != "PanicException":
                raise
            raise DataError(
                f"{path} is cut short, damaged or not a bigWig, or has no values at all ({error}). Copy or "
                "download it again."
            ) from None


@contextlib.contextmanager
def open_hdf5_track(path: str, assembly: Assembly) -> Iterator[Hdf5Coverage]:
    with open_hdf5(path) as file:
        yield Hdf5Coverage(file, path, assembly)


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

    def tiled(self, assigned: Mapping[str, Sequence[str]]) -> np.ndarray:
        """A bool for each chromosome: whether windows are tiled on it. `assigned` has those of `--assign`."""
        if not self._missing_as_zero:
            return self.in_all
        named = {name for names in assigned.values() for name in names}
        return self.in_any | [name in named for name in self._assembly.names]

    def files_lacking(self, chromosomes: np.ndarray) -> list[str]:
        """The tracks that lack any of the chromosomes in this mask."""
        return [
            file
            for listed, listing_files in self._files_by_chromosomes.items()
            if (chromosomes & ~self._unpack(listed)).any()
            for file in listing_files
        ]

    def report_missing(self, windows: np.ndarray, are_kept: bool, noun: str = "window") -> None:
        """Says what becomes of the windows whose chromosome a track lacks. `windows` counts them by chromosome."""
        lacked = ~self.in_all & (windows > 0)
        if not lacked.any():
            return
        files = self.files_lacking(lacked)
        names = some(self._assembly.names[number] for number in np.flatnonzero(lacked))
        which = f"{counted(windows[lacked].sum(), noun)} on {names}, which a track lacks ({some(files)})"
        if are_kept:
            notify(f"Zeros stand in for what was not measured in {which}.")
        else:
            flags = "--assign" if self._missing_as_zero else "--missing-as-zero"
            notify(f"Left out {which}. {flags} keeps such windows.")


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
            if name not in listed:
                continue
            for start in range(0, length, _BASES_AT_ONCE):
                values = np.empty(min(length - start, _BASES_AT_ONCE))
                coverage.read(Locus(number, start, start + len(values)), values)
                values *= track.scale
                if (values > 0).any():
                    return 1
                negative += int(np.count_nonzero(values < 0))
                if negative >= _BASES_THAT_SHOW_A_SIGN:
                    return -1
    return -1 if negative else 0
