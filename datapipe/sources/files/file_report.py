"""What `datapipe inspect` reports of a source file: what it holds, and the command that converts it."""

from dataclasses import replace
from typing import Any

import h5py
import numpy as np

from datapipe._core.terminal import shell_command
from datapipe.errors import DataError, UsageError
from datapipe.sources import paths
from datapipe.sources.autodetect.choice import Choice, choose, choose_among
from datapipe.sources.autodetect.contents import Entry, survey
from datapipe.sources.autodetect.readings import Reading
from datapipe.sources.fastx import fastx_reader
from datapipe.sources.file_formats import format_of
from datapipe.sources.files.named_inputs import NamedInputs
from datapipe.sources.files.suggestions import that_work, tried
from datapipe.sources.hdf5.access import open_hdf5
from datapipe.sources.hdf5.types import is_opaque

_MOST_NOTES = 20


def inspect_source(pattern: str) -> dict[str, Any]:
    """Of a file, or the first that a glob matches.

    `ambiguous` says why `command` is doubtful, if it is. `readings` has it and the other plausible ones.
    """
    given, command = NamedInputs([pattern], []), paths.gen_command([pattern], "dataset")
    path, several_files = given.first_files[0], len(given.first_files) > 1
    file_format = format_of(path)
    entries: list[Entry] = []
    if file_format == "HDF5":
        with open_hdf5(path) as file:
            found = survey(file, path)
            entries, notes = found.entries, found.remarks
            choice = choose_among(file, path, found, [], several_files)
        readings, doubt = _tried(choice, given)
    else:
        notes, choice = fastx_reader.first_lines(path), choose(path, [])
        readings, doubt = choice.readings, choice.doubt
        offsets = fastx_reader.doubtful_offsets(path)
        if offsets:
            doubt = "its qualities look like Phred+64, as Illumina wrote them before 2011"
            readings = [
                replace(readings[0], result=f"Phred+{offset}", options=["--quality-offset", str(offset)])
                for offset in offsets
            ]
    if not readings:
        doubt = doubt or "it has no records"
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


def _tried(choice: Choice, given: NamedInputs) -> tuple[list[Reading], str | None]:
    """The readings with what they give, and the doubt. An evident reading that fails is kept, with the cause."""
    if choice.doubt:
        return that_work(choice.readings, given), choice.doubt
    try:
        return [tried(reading, given) for reading in choice.readings], None
    except (DataError, UsageError) as error:
        return choice.readings, str(error).removeprefix(f"{choice.path}: ").rstrip(".")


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
