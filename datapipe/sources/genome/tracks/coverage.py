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
from datapipe.sources.watched_file import WatchedFile


class Coverage(Protocol):
    """An open track."""

    def read(self, locus: Locus, values: np.ndarray) -> None:
        """Fills a float64 array with the locus's values. Bases without data, and past either end, are NaN."""


class BigWigCoverage:
    def __init__(self, reader: Any, path: str, assembly: Assembly) -> None:
        if not reader.is_bigwig:
            raise DataError(f"{path} is a bigBed file, and not a bigWig. Convert it with bigBedToBed.")
        self._reader = reader
        self._names = assembly.names
        self.lengths: dict[str, int] = reader.chroms()

    def read(self, locus: Locus, values: np.ndarray) -> None:
        name = self._names[locus.chromosome]
        if name in self.lengths:
            self._reader.values(name, locus.start, locus.end, fillna=None, oob=np.nan, arr=values)
        else:
            values.fill(np.nan)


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

    def read(self, locus: Locus, values: np.ndarray) -> None:
        values.fill(np.nan)
        array = self._file.get(self._assembly.names[locus.chromosome])
        if array is None:
            return
        start, end = max(locus.start, 0), min(locus.end, len(array))
        if start < end:
            values[start - locus.start : end - locus.start] = array[start:end]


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
                "download it again; if it is gzipped, unpack it."
            ) from None


@contextlib.contextmanager
def open_hdf5_track(path: str, assembly: Assembly) -> Iterator[Hdf5Coverage]:
    with open_hdf5(path) as file:
        yield Hdf5Coverage(file, path, assembly)
