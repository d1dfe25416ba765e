"""Opening a track's file, and reading one value for each base from it."""

import contextlib
from collections.abc import Iterator
from typing import Any, Protocol

import h5py
import numpy as np

from datapipe._core.extras import require
from datapipe.errors import DataError
from datapipe.sources.genome.coordinates.assembly import Assembly
from datapipe.sources.genome.coordinates.fasta import Locus
from datapipe.sources.genome.coordinates.intervals import Intervals
from datapipe.sources.hdf5.access import open_hdf5
from datapipe.sources.hdf5.conventions import calibration_of
from datapipe.sources.hdf5.readable import MissingValues, check_readable, load_filters
from datapipe.sources.values.findings import Unsuitable
from datapipe.sources.values.numbers import Calibration
from datapipe.sources.watched_file import WatchedFile

_MAX_BIGWIG_BASES = 2**31 - 1  # pybigtools gives no values beyond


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
        except Unsuitable as error:
            raise DataError(
                f"{self._path}: {array.name} {error.reason}. Write the track without them."
            ) from None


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
