"""From the inputs that a user names to files, and what kind each is."""

import fnmatch
import glob
import os
import posixpath
from collections.abc import Sequence

from datapipe._core.checks import did_you_mean
from datapipe.errors import DataError, UsageError
from datapipe.sources.fastx import fastx_reader as fastx
from datapipe.sources.hdf5.access import is_hdf5
from datapipe.sources.syntax import natural_key
from datapipe.storage import is_remote, join, locate, store_for

_LOOKALIKES = {
    b"MATLAB 5": "It is a MATLAB file of before 7.3: save it with -v7.3.",
    b"CDF": "It is classic NetCDF: convert it with nccopy -k nc4.",
    b"version https://git-lfs": "It is a Git LFS pointer: run git lfs pull.",
    b"\x1f\x8b": "It is gzipped: if it holds HDF5, unpack it first.",
    b"PK": "It is a zip archive: unpack it first.",
    b"<": "It looks like a web page: download it again.",
}


Inputs = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def as_list(value: Inputs | None) -> list[str]:
    """One name or several, as a list."""
    if value is None:
        return []
    items = [value] if isinstance(value, str | os.PathLike) else value
    return [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]


def expand(patterns: Sequence[str]) -> list[str]:
    """Files in the order given, each glob's in natural order. A file's own name wins over a glob."""
    paths = [path for pattern in patterns for path in _matches(locate(pattern))]
    seen: set[str] = set()
    for path in paths:
        if (real := path if is_remote(path) else os.path.realpath(path)) in seen:
            raise UsageError(
                f"{path} is among the inputs twice, which would repeat its records. Name it once."
            )
        seen.add(real)
    return paths


def _matches(pattern: str) -> list[str]:
    store = store_for(pattern)
    if not is_remote(pattern) and os.path.isdir(pattern):
        raise DataError(f"{pattern} is a folder. Name the files in it, such as '{pattern}/*.h5'.")
    if store.stat(pattern):
        return [pattern]
    if not glob.has_magic(pattern):
        folder, name = posixpath.split(pattern)
        raise DataError(
            f"{pattern} does not exist.{did_you_mean(name, store.names(folder)) or ' Check the path.'}"
        )
    paths = _glob_remote(pattern) if is_remote(pattern) else glob.glob(pattern, recursive=True)
    paths = [path for path in paths if not os.path.isdir(path)]
    if not paths:
        raise DataError(f"No file matches {pattern}. Check the pattern.")
    return sorted(paths, key=natural_key)


def _glob_remote(pattern: str) -> list[str]:
    store = store_for(pattern)
    scheme, _, rest = pattern.partition("://")
    bucket, *parts = rest.split("/")
    paths = [f"{scheme}://{bucket}"]
    for part in parts:
        paths = [
            join(path, name)
            for path in paths
            for name in (fnmatch.filter(store.names(path), part) if glob.has_magic(part) else [part])
        ]
    return [path for path, stat in zip(paths, store.map(store.stat, paths)) if stat]


def format_of(path: str) -> str:
    """HDF5, FASTA or FASTQ, by content and never by name."""
    store = store_for(path)
    stat = store.stat(path)
    if not is_remote(path) and not os.path.isfile(path):
        raise DataError(f"{path} is not a regular file, and workers open inputs by name. Save it to a file.")
    if not stat or not stat.size:
        raise DataError(f"{path} is empty, so it has no records. Copy it again, or leave it out.")
    if is_hdf5(path, stat.size):
        return "HDF5"
    if kind := fastx.format_of(path):
        return kind
    head = store.read(path, 0, 32)
    hint = next((text for magic, text in _LOOKALIKES.items() if head.startswith(magic)), None)
    raise DataError(
        f"{path} is not HDF5, FASTA or FASTQ: it begins with {head[:24]!r}. "
        + (hint or "A FASTA file begins with '>', and a FASTQ file with '@'.")
    )
