"""Splits that a file lists itself: as rows in a table (Fuel), or as names of groups (robomimic)."""

import posixpath
from collections.abc import Sequence

import h5py
import numpy as np

from datapipe.sources import split_words
from datapipe.sources.hdf5 import conventions
from datapipe.sources.hdf5.readable import check_readable
from datapipe.sources.syntax import FieldSpec, unescape

_TABLE_COLUMNS = {"split", "source", "start", "stop"}

Runs = list[tuple[int, int]]
"""Rows as `(start, stop)`, rising."""


def _table(file: h5py.File) -> np.ndarray | None:
    if "split" in file.attrs and set(file.attrs.get_id("split").dtype.names or ()) >= _TABLE_COLUMNS:
        return file.attrs["split"].reshape(-1)
    return None


def _name_lists(file: h5py.File) -> dict[str, h5py.Dataset]:
    mask = file.get("mask")
    if not isinstance(mask, h5py.Group) or not isinstance(file.get("data"), h5py.Group):
        return {}
    lists = {name: node for name, node in mask.items() if isinstance(node, h5py.Dataset) and node.ndim == 1}
    return {name: node for name, node in lists.items() if h5py.check_string_dtype(node.dtype)}


def split_names(file: h5py.File) -> list[str]:
    table = _table(file)
    if table is not None:
        return list(dict.fromkeys(conventions.texts(table["split"])))
    return list(_name_lists(file))


def usual_names(file: h5py.File) -> list[str]:
    """The splits to take unasked. Only the usual words count of lists of names, which may be overlapping subsets.

    The same holds for a table with one split, such as `all`, which divides nothing.
    """
    names = split_names(file)
    if _table(file) is not None and len(names) > 1:
        return names
    return [name for word in split_words.WORDS for name in names if name.lower() == word]


def is_list(file: h5py.File, spec: FieldSpec) -> bool:
    """Whether a field would read the lists themselves."""
    return spec.path.startswith("mask/") and bool(_name_lists(file))


def rows_in_table(file: h5py.File, specs: Sequence[FieldSpec]) -> dict[str, Runs]:
    """The rows of each split that has the same rows of all these fields."""
    table = _table(file)
    if table is None:
        return {}
    sources = {unescape(spec.path) for spec in specs}
    found: dict[str, list[Runs]] = {}
    for entry in table:
        split, source = conventions.texts(np.array([entry["split"], entry["source"]]))
        if source not in sources:
            continue
        columns = entry.dtype.names
        if "available" in columns and not entry["available"]:
            runs: Runs = []
        elif "indices" in columns and entry["indices"]:
            runs = runs_of(np.unique(file[entry["indices"]][()]))
        else:
            runs = [(int(entry["start"]), int(entry["stop"]))]
        found.setdefault(split, []).append(runs)
    wanted = max(map(len, found.values()), default=0)
    return {split: each[0] for split, each in found.items() if each[0] and each.count(each[0]) == wanted}


def rows_in_lists(file: h5py.File, path: str, groups: Sequence[str], starts: np.ndarray) -> dict[str, Runs]:
    """The rows of each split, where each of `groups` gives those from one of `starts` to the next."""
    owners = [posixpath.relpath(f"/{group}", "/data").partition("/")[0] for group in groups]
    found = {}
    for split, dataset in _name_lists(file).items():
        check_readable(dataset, path)
        members = set(conventions.texts(dataset[()]))
        listed = runs_of(np.flatnonzero([owner in members for owner in owners]))
        if listed:
            found[split] = [(int(starts[first]), int(starts[end])) for first, end in listed]
    return found


def runs_of(rows: np.ndarray) -> Runs:
    """Of rising rows."""
    pieces = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
    return [(int(piece[0]), int(piece[-1]) + 1) for piece in pieces if len(piece)]
