"""The tracks of a dataset, from a table of targets or from a list of files."""

import math
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from datapipe._core.checks import did_you_mean
from datapipe.errors import DataError
from datapipe.format.targets_table import TableRow, parse_table, strand_pairs_of
from datapipe.sources.text import text_lines
from datapipe.storage import is_remote, join, locate, store_for

STATISTICS = ("sum", "mean", "max", "median", "peak", "sum_sqrt", "mean_sqrt", "sum_exp75")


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
