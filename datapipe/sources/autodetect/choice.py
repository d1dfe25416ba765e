"""Choosing the fields and the splits when the user names none: the one evident reading, or the plausible ones."""

import contextlib
from typing import NamedTuple

import h5py

from datapipe.errors import DataError
from datapipe.sources.autodetect.candidates import Way
from datapipe.sources.autodetect.contents import Survey, survey
from datapipe.sources.autodetect.folding import Fold
from datapipe.sources.autodetect.readings import Reading, read_as
from datapipe.sources.fastx import fastx_reader
from datapipe.sources.file_formats import format_of
from datapipe.sources.hdf5.access import open_hdf5

_COMPARED_FILES = 4
_OTHER_READINGS = {
    Fold.EVIDENT: (Way.UNCUT, Way.BLOCKS, Way.PADDED, Way.WHOLE),
    Fold.NUMBERED: (Way.FIRST_AXIS, Way.BLOCKS, Way.PADDED),
    Fold.ALL: (Way.FIRST_AXIS, Way.BLOCKS, Way.PADDED),
    Fold.DEEP: (Way.FIRST_AXIS, Way.PADDED),
}


class Choice(NamedTuple):
    """The readings of a file, likeliest first. Without a `doubt` there is one, or none if the file has no rows."""

    path: str
    readings: list[Reading]
    doubt: str | None = None


def choose_for_files(files: list[str], splits: list[str]) -> Choice:
    """From the first file that has records. A few others must hold nothing more."""
    choices = (choose(path, splits, len(files) > 1) for path in files)
    first = next((choice for choice in choices if choice.readings or choice.doubt), None)
    if first is None:
        raise DataError(
            f"{files[0]} has no records: its datasets are empty, if it has any. Name attributes with -f."
        )
    others = [] if first.doubt else files[files.index(first.path) + 1 :]
    for path in others[:: max(len(others) // _COMPARED_FILES, 1)]:
        other = choose(path, splits, True)
        if other.doubt:
            return other
        places = {spec.place for reading in other.readings for spec in reading.fields}
        extra = places - {spec.place for spec in first.readings[0].fields}
        if extra:
            raise DataError(f"{path} has {min(extra)}, which {first.path} lacks. Name the fields with -f.")
    return first


def choose(path: str, splits: list[str], several_files: bool = False) -> Choice:
    if format_of(path) == "HDF5":
        with open_hdf5(path) as file:
            return choose_among(file, path, survey(file, path), splits, several_files)
    options, doubt = fastx_reader.usual_fields(path)
    return Choice(path, [Reading(fields, hints=hints, result=what) for what, fields, hints in options], doubt)


def choose_among(file: h5py.File, path: str, found: Survey, splits: list[str], several_files: bool) -> Choice:
    usual = [read_as(Way.FIRST_AXIS, file, path, found, splits, several_files)]
    shapes = [entry.shape for entry in found.entries if not entry.attribute]
    seems_empty = not shapes or any(shape[:1] == (0,) for shape in shapes)
    if seems_empty and not usual[0].fields and not found.remarks:
        return Choice(path, [])
    if usual[0].doubts or found.matlab:
        turned = read_as(Way.LAST_AXIS, file, path, found, splits, several_files)
        usual.insert(0 if found.matlab else 1, turned)  # MATLAB transposes all that it stores
    sure = [reading for reading in (usual if found.matlab else usual[:1]) if not reading.doubts]
    if sure and sure[0].fields == sure[-1].fields:
        return Choice(path, sure[:1])
    doubt = "records may lie along the last axis (axis=-1), or the first" if sure else usual[0].doubts[0]
    readings = usual
    for mode, ways in _OTHER_READINGS.items():
        refolded = found if mode is Fold.EVIDENT else survey(file, path, mode)
        for way in ways:
            with contextlib.suppress(DataError):
                reading = read_as(way, file, path, refolded, splits, several_files)
                is_new = all(reading.fields != other.fields for other in readings)
                if is_new and (way is not Way.WHOLE or several_files or not reading.doubts):
                    readings.append(reading)
    # Those that take nearly all the data come first, and of them the least doubtful.
    most = max(reading.size for reading in readings)
    total = 0 if splits else sum(e.size for e in found.entries if not (e.attribute or e.aside))
    readings = [
        reading for reading in readings if reading.fields and reading.size >= max(most / 2, total / 10)
    ]
    readings.sort(key=lambda reading: (reading.size < 0.9 * most, reading.doubt_count))
    return Choice(path, readings, doubt)
