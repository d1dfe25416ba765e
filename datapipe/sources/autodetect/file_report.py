"""A report on what a source file holds, with the command that converts it."""

import shlex
from typing import Any

import h5py
import numpy as np

from datapipe.sources import paths
from datapipe.sources.autodetect.choice import Ambiguous, Choice, choose_among
from datapipe.sources.autodetect.contents import Entry, survey
from datapipe.sources.fastx import fastx_reader as fastx
from datapipe.sources.hdf5.access import open_hdf5


def inspect_source(path: str, shown_path: str) -> dict[str, Any]:
    kind = paths.format_of(path)
    report: dict[str, Any] = {"path": path, "format": kind, "entries": [], "ambiguous": None}
    choice: Choice | None
    if kind == "HDF5":
        with open_hdf5(path) as file:
            found = survey(file, path)
            report["entries"] = [_entry(entry) for entry in found.entries]
            try:
                choice = choose_among(file, path, found, [])
            except Ambiguous as doubt:
                choice, report["ambiguous"] = doubt.guess, doubt.reason
        report["notes"] = list(choice.explain())[1:] if choice else found.remarks
    else:
        choice = Choice(fastx.default_fields(path))
        first = next(fastx.records_of(path)).parts
        report["notes"] = [
            f"First {part}: {rows[0][:60].decode(errors='replace')}" for part, rows in first.items()
        ]
    words = ["datapipe-gen", shown_path, "-o", "dataset"]
    for flag, values in (
        (("-f", choice.fields), ("--split", choice.splits)) if choice else [("-f", ["NAME=PATH"])]
    ):
        words += [word for value in values for word in (flag, value)]
    return report | {"command": shlex.join(words)}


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
    if (element := h5py.check_vlen_dtype(dtype)) is not None:
        return f"variable-length {_type(np.dtype(element))}"
    if dtype.names:
        return "table of " + ", ".join(f"{name} {_type(dtype[name])}" for name in dtype.names)
    return "enum" if h5py.check_enum_dtype(dtype) else dtype.name
