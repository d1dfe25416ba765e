"""Choosing the fields and the splits when the user names none: the one evident reading, or else a question."""

import contextlib
from dataclasses import replace

import h5py

from datapipe._core.terminal import shell_command
from datapipe.errors import DataError, UsageError
from datapipe.sources.autodetect.candidates import Way
from datapipe.sources.autodetect.contents import Survey, survey
from datapipe.sources.autodetect.folding import Fold
from datapipe.sources.autodetect.readings import Reading, read_as
from datapipe.sources.fastx import fastx_reader
from datapipe.sources.file_formats import format_of
from datapipe.sources.hdf5.access import open_hdf5
from datapipe.sources.hdf5.trial import try_fields

_COMPARED_FILES, _SHOWN_READINGS = 4, 3
_OTHER_READINGS = {
    Fold.EVIDENT: (Way.UNCUT, Way.BLOCKS, Way.PADDED, Way.WHOLE),
    Fold.NUMBERED: (Way.FIRST_AXIS, Way.BLOCKS, Way.PADDED),
    Fold.ALL: (Way.FIRST_AXIS, Way.BLOCKS, Way.PADDED),
    Fold.DEEP: (Way.FIRST_AXIS, Way.PADDED),
}


class Ambiguous(DataError):
    """No reading is evident. Each of `readings` has been tried and works, and the likeliest is first."""

    def __init__(self, path: str, reason: str, readings: list[Reading], command: list[str]) -> None:
        lines = [f"{path}: the choice of fields is ambiguous: {reason}."]
        for reading in readings:
            lines += [f"To read it as {reading.result}:", f"  {shell_command([*command, *reading.flags()])}"]
        lines.append("Name the fields with -f; `datapipe inspect` shows what there is.")
        super().__init__("\n".join(lines) if readings else " ".join(lines))
        self.reason, self.readings = reason, readings


def choose_for_files(files: list[str], splits: list[str], command: list[str]) -> Reading:
    """From the first file that has records. A few others must hold nothing more. `command` is for messages."""
    readings = ((path, choose(path, splits, command, len(files) > 1)) for path in files)
    first, reading = next(((path, found) for path, found in readings if found.fields), ("", None))
    if reading is None:
        raise DataError(
            f"{files[0]} has no records: its datasets are empty, if it has any. Name attributes with -f."
        )
    others = files[files.index(first) + 1 :]
    for other in others[:: max(len(others) // _COMPARED_FILES, 1)]:
        places = {spec.place for spec in choose(other, splits, command, True).fields}
        extra = places - {spec.place for spec in reading.fields}
        if extra:
            raise DataError(f"{other} has {min(extra)}, which {first} lacks. Name the fields with -f.")
    return reading


def choose(path: str, splits: list[str], command: list[str], several_files: bool = False) -> Reading:
    """The evident reading, which has no fields if the file has no rows. Raises Ambiguous if there is none."""
    if format_of(path) == "HDF5":
        with open_hdf5(path) as file:
            return choose_among(file, path, survey(file, path), splits, command, several_files)
    options, doubt = fastx_reader.usual_fields(path)
    readings = [Reading(fields, hints=hints, result=what) for what, fields, hints in options]
    if doubt:
        raise Ambiguous(path, doubt, readings, command)
    return readings[0] if readings else Reading()


def choose_among(
    file: h5py.File, path: str, found: Survey, splits: list[str], command: list[str], several_files: bool
) -> Reading:
    usual = [read_as(Way.FIRST_AXIS, file, path, found, splits, several_files)]
    shapes = [entry.shape for entry in found.entries if not entry.attribute]
    seems_empty = not shapes or any(shape[:1] == (0,) for shape in shapes)
    if seems_empty and not usual[0].fields and not found.remarks:
        return Reading()
    if usual[0].doubts or found.matlab:
        turned = read_as(Way.LAST_AXIS, file, path, found, splits, several_files)
        usual.insert(0 if found.matlab else 1, turned)  # MATLAB transposes all that it stores
    sure = [reading for reading in (usual if found.matlab else usual[:1]) if not reading.doubts]
    if sure and sure[0].fields == sure[-1].fields:
        return sure[0]
    reason = "records may lie along the last axis (axis=-1), or the first" if sure else usual[0].doubts[0]
    readings = usual
    for mode, ways in _OTHER_READINGS.items():
        refolded = found if mode is Fold.EVIDENT else survey(file, path, mode)
        for way in ways:
            with contextlib.suppress(DataError):
                reading = read_as(way, file, path, refolded, splits, several_files)
                if way is not Way.WHOLE or several_files or not reading.doubts:
                    readings.append(reading)
    total = sum(entry.size for entry in found.entries if not (entry.attribute or entry.aside))
    readings = [reading for reading in readings if reading.fields and (splits or 10 * reading.size >= total)]
    raise Ambiguous(path, reason, _best_that_work(file, path, readings), command)


def _best_that_work(file: h5py.File, path: str, readings: list[Reading]) -> list[Reading]:
    """Those that take nearly all the data come first, and of them the likely ones."""
    most = max((reading.size for reading in readings), default=0)
    ranked = sorted(readings, key=lambda reading: (reading.size < 0.9 * most, not reading.is_likely))
    working: list[Reading] = []
    for number, reading in enumerate(ranked):
        is_new = all(reading.fields != other.fields for other in ranked[:number])
        if is_new and 2 * reading.size >= most and len(working) < _SHOWN_READINGS:
            with contextlib.suppress(DataError, UsageError):
                result = try_fields(file, path, reading.fields, reading.splits)
                working.append(replace(reading, result=result))
    return working
