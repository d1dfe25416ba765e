"""Writing a bigWig for each track, from bins that come for all tracks at once.

The library writes one file in one call, so the bins wait on disk, in a file for each track.
"""

import contextlib
import errno
import itertools
import os
import re
import shutil
import tempfile
import urllib.parse
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from datapipe._core.extras import require
from datapipe.errors import DataError, UsageError
from datapipe.storage import is_remote, join, store_for

_BINS_AT_ONCE = 1 << 16
_MOST_BASES = 2**32 - 1
_MOST_CHROMOSOMES = 2**16 - 1  # with more, pybigtools writes a damaged list of them
_MAGIC = 0x888FFC26  # a whole file ends with it


def file_name(track: str) -> str:
    """`<track>.bw`, with `%2F` and the like for whatever would lead to another folder, hide the file or not print."""

    def escaped(match: re.Match[str]) -> str:
        letter = match[0]
        if letter.isprintable() and letter not in "/\\%":
            return letter
        return urllib.parse.quote(letter, safe="", errors="surrogatepass")

    return re.sub(r"^\.", "%2E", re.sub(r"[^\w]", escaped, track)) + ".bw"


class BigWigs:
    """Takes every bin of some chromosomes, in their order. Use it through `writing_bigwigs`."""

    def __init__(self, scratch: str, names: Sequence[str], lengths: Mapping[str, int], bin: int) -> None:
        self._pybigtools = require("pybigtools", "bigwig")
        self._scratch, self._lengths, self._bin = scratch, lengths, bin
        self.paths = [os.path.join(scratch, name) for name in names]
        for path in self.paths:  # now, and not after hours of predicting
            try:
                open(path, "x").close()
            except OSError as error:
                if error.errno not in (errno.EEXIST, errno.ENAMETOOLONG):
                    raise
                cause = "is also that of another track" if error.errno == errno.EEXIST else "is too long"
                raise UsageError(
                    f"The file name {os.path.basename(path)!r} {cause}. Convert the genome with another identifier "
                    "for that track."
                ) from None

    def _bins_path(self, track: int) -> str:
        return os.path.join(self._scratch, f"{track}.bins")

    def add(self, track: int, values: np.ndarray) -> None:
        """The next bins of a track, as float32. NaN is a bin without data."""
        with open(self._bins_path(track), "ab") as file:
            file.write(values.tobytes())

    def write(self, track: int) -> None:
        """pybigtools may only print what goes wrong, be it a full disk or an exception in what it iterates over."""
        path, covered, is_read, failure = self.paths[track], 0, False, None

        def intervals() -> Iterator[tuple[str, int, int, float]]:
            nonlocal covered, is_read, failure
            try:
                for name, starts, ends, values in self._runs(track):
                    covered += int((ends - starts).sum())
                    yield from zip(itertools.repeat(name), starts.tolist(), ends.tolist(), values.tolist())
                is_read = True
            except (Exception, KeyboardInterrupt) as error:
                failure = error

        try:
            self._pybigtools.open(path, "w").write(dict(self._lengths), intervals())
            is_whole = self._is_whole(path, covered)
        except BaseException as error:
            # The exception of a panic cannot be imported.
            if (
                not isinstance(error, self._pybigtools.BBIReadError)
                and type(error).__name__ != "PanicException"
            ):
                raise
            is_whole = False
        if failure is not None:
            raise failure
        if not covered and is_read:
            raise DataError(
                f"Every result for {os.path.basename(path)} is NaN, and a bigWig needs a value. A track's targets "
                "are NaN on the chromosomes that it lacks: name others in chroms."
            )
        if not is_whole:
            raise OSError(
                f"{os.path.basename(path)} could not be written whole in {self._scratch}. Check that this disk and "
                f"that of {tempfile.gettempdir()} have room."
            )
        os.remove(self._bins_path(track))

    def _runs(self, track: int) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
        """A chromosome, and the starts, ends and values of some runs of equal bins on it."""
        with open(self._bins_path(track), "rb") as file:
            for name, length in self._lengths.items():
                for start in range(0, length, _BINS_AT_ONCE * self._bin):
                    count = min(-(-(length - start) // self._bin), _BINS_AT_ONCE)
                    values = np.frombuffer(file.read(4 * count), np.float32, count)
                    firsts = np.flatnonzero(np.append(True, values[1:] != values[:-1]))
                    edges = np.minimum(start + np.append(firsts, count) * self._bin, length)
                    known = ~np.isnan(values[firsts])
                    yield name, edges[:-1][known], edges[1:][known], values[firsts][known]

    def _is_whole(self, path: str, covered: int) -> bool:
        with open(path, "rb") as file:
            file.seek(max(os.path.getsize(path) - 4, 0))
            if file.read() != np.uint32(_MAGIC).tobytes():
                return False
        with self._pybigtools.open(path) as written:
            return bool(written.info()["summary"]["basesCovered"] == covered)


@contextlib.contextmanager
def writing_bigwigs(
    folder: str, names: Sequence[str], lengths: Mapping[str, int], bin: int
) -> Iterator[BigWigs]:
    """The files appear in `folder` once the block has ended without an error, and all are whole."""
    if max(lengths.values()) > _MOST_BASES:
        raise UsageError(
            f"A bigWig holds chromosomes of up to {_MOST_BASES:,} bases. Name only such ones in chroms."
        )
    if len(lengths) > _MOST_CHROMOSOMES:
        raise UsageError(
            f"These are {len(lengths):,} chromosomes, above the limit of {_MOST_CHROMOSOMES:,} for a bigWig. Name "
            "fewer in chroms."
        )
    if not is_remote(folder):
        if os.path.isfile(folder):
            raise UsageError(f"{folder} is a file. out names the folder that gets a bigWig for each track.")
        os.makedirs(folder, exist_ok=True)
    with tempfile.TemporaryDirectory(
        prefix=".partial-", dir=None if is_remote(folder) else folder
    ) as scratch:
        files = BigWigs(scratch, names, lengths, bin)
        yield files
        for track in range(len(names)):
            files.write(track)
        for name, path in zip(names, files.paths):
            if not is_remote(folder):
                os.replace(path, join(folder, name))
                continue
            with open(path, "rb") as file, store_for(folder).create(join(folder, name)) as target:
                shutil.copyfileobj(file, target)
