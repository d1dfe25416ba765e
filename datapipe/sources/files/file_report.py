"""What `datapipe inspect` reports of a source file: what it holds, and the command that converts it."""

from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from datapipe._core.terminal import shell_command
from datapipe.errors import DataError, UsageError
from datapipe.sources import paths
from datapipe.sources.autodetect.choice import Ambiguous, choose, choose_among
from datapipe.sources.autodetect.contents import Entry, survey
from datapipe.sources.autodetect.readings import Reading
from datapipe.sources.fastx import fastx_reader
from datapipe.sources.file_formats import format_of
from datapipe.sources.hdf5.access import open_hdf5
from datapipe.sources.hdf5.trial import try_fields
from datapipe.sources.hdf5.types import is_opaque

_MOST_NOTES = 20


def inspect_source(path: str, shown_path: str) -> dict[str, Any]:
    """`ambiguous` says why `command` is doubtful, if it is. `readings` has it and the other plausible ones."""
    file_format = format_of(path)
    command = paths.gen_command([shown_path], "dataset")
    entries: list[Entry] = []
    notes: list[str] = []
    doubt = None
    try:
        if file_format == "HDF5":
            with open_hdf5(path) as file:
                found = survey(file, path)
                entries, notes = found.entries, found.remarks
                readings = [choose_among(file, path, found, [], command, several_files=False)]
                readings, doubt = _tried(file, path, readings[0])
        else:
            notes = fastx_reader.first_lines(path)
            readings = [choose(path, [], command)]
            doubt = fastx_reader.doubt_about(path)
    except Ambiguous as error:
        readings, doubt = error.readings, error.reason
    if not readings or not readings[0].fields:
        readings, doubt = [], doubt or "it has no records"
    commands = [shell_command([*command, *reading.flags()]) for reading in readings]
    return {
        "path": path,
        "format": file_format,
        "entries": [_entry(entry) for entry in entries],
        "ambiguous": doubt,
        "notes": list(dict.fromkeys([*notes[:_MOST_NOTES], *(readings[0].notes() if readings else ())])),
        "readings": [{"gives": reading.result, "command": line} for reading, line in zip(readings, commands)],
        "command": commands[0] if commands else shell_command([*command, "-f", "NAME=PATH"]),
    }


def _tried(file: h5py.File, path: str, reading: Reading) -> tuple[list[Reading], str | None]:
    """The reading with what it gives, and why it fails if it does."""
    if not reading.fields:
        return [], None
    try:
        return [replace(reading, result=try_fields(file, path, reading.fields, reading.splits))], None
    except (DataError, UsageError) as error:
        return [reading], str(error).removeprefix(f"{path}: ").rstrip(".")


def _entry(entry: Entry) -> dict[str, Any]:
    return {
        "path": entry.pattern,
        "attribute": entry.attribute is not None,
        "type": _type(entry.dtype),
        "shape": list(entry.shape),
        "members": entry.members,
        "storage": entry.storage,
    }


def _type(dtype: np.dtype) -> str:
    if dtype.shape:
        return f"{_type(dtype.base)}{list(dtype.shape)}"
    if h5py.check_string_dtype(dtype):
        return "text"
    if h5py.check_ref_dtype(dtype):
        return "reference"
    element = h5py.check_vlen_dtype(dtype)
    if element is not None:
        return f"variable-length {_type(np.dtype(element))}"
    if dtype.names:
        return "table of " + ", ".join(f"{name} {_type(dtype[name])}" for name in dtype.names)
    if is_opaque(dtype):
        return "bytes"
    return "enum" if h5py.check_enum_dtype(dtype) else dtype.name
