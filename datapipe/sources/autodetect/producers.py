"""What the marks of well-known producers say about which datasets are per record, and along which axis."""

import posixpath
import re
from typing import Any

import h5py
import numpy as np

from datapipe.sources.hdf5.conventions import name_of, text_of

_NAMES = "the names of the codes beside it"
_GENES = "it describes the genes"
_PAIRS = "it relates pairs of records"
_ANNDATA = {r"(raw[/.])?var(m|p|map)?": _GENES, "obsp": _PAIRS, "uns": "it describes the whole file"}


class Tables:
    """The groups whose members are the columns of one table, however alike their names are."""

    def __init__(self) -> None:
        # Each group's pattern and a slash, with expressions for its members that are not per record and for
        # those whose records lie along the last axis.
        self._found: list[tuple[str, dict[str, str], str]] = []

    def add(self, pattern: str, group: h5py.Group) -> None:
        """Notes a group, if it has the marks of such a table."""
        var = group.get("var") if "obs" in group else None
        is_compound = isinstance(var, h5py.Dataset) and var.id.get_type().get_class() == h5py.h5t.COMPOUND
        transposed = ""
        if "pandas_type" in group.attrs:
            asides = {
                r"axis0\w*|block\d+_items\w*": "the names of the columns",
                r"meta|(axis1|index)_level\d+": _NAMES,
            }
        elif is_variable(group):
            asides, transposed = {"type": "the type of the value beside it"}, "value"
        elif "codes" in group and "categories" in group:
            asides = {"categories": _NAMES}
        elif "col_attrs" in group and "matrix" in group:  # loom
            asides, transposed = (
                {"row_(attrs|graphs|edges)": _GENES, "col_(graphs|edges)": _PAIRS},
                "matrix|layers",
            )
        elif "barcodes" in group and "indptr" in group:  # 10x Genomics
            asides = {"features|genes|gene_names": _GENES, "shape": "it describes the matrix"}
        elif var is not None and (is_compound or "_index" in var.attrs):
            asides = _ANNDATA | {"obs/__categories": _NAMES}
        else:
            return
        self._found.append((f"{pattern}/".lstrip("/"), asides, transposed))

    def holds(self, pattern: str) -> bool:
        return any(f"{pattern}/".startswith(home) for home, _, _ in self._found)

    def why_aside(self, pattern: str) -> str | None:
        found = ((home, *aside) for home, asides, _ in self._found for aside in asides.items())
        return next((reason for home, members, reason in found if _is_under(pattern, home, members)), None)

    def is_transposed(self, pattern: str) -> bool:
        return any(members and _is_under(pattern, home, members) for home, _, members in self._found)


def _is_under(pattern: str, home: str, members: str) -> bool:
    return pattern.startswith(home) and bool(re.match(f"({members})($|/)", pattern.removeprefix(home)))


def is_variable(group: h5py.Group) -> bool:
    """Whether a group is one of Octave's variables, and so a field whatever its name."""
    return "OCTAVE_NEW_FORMAT" in group.attrs


def is_hidden(group: h5py.Group) -> bool:
    """Whether a group is its producer's own machinery: MATLAB's cells, or PyTables' indexes and undo logs."""
    name = posixpath.basename(name_of(group))
    return name in ("#refs#", "#subsystem#") or (name.startswith(("_i_", "_p_")) and "CLASS" in group.attrs)


def why_aside(dataset: h5py.Dataset) -> str | None:
    """Why a dataset is not per record, whatever its length."""
    attributes, kind = dataset.attrs, text_of(dataset, "MATLAB_class")
    if kind and (dataset.size == 1 or "MATLAB_empty" in attributes):
        return "not one for each record"
    if kind == "char" and dataset.shape[1:] == (1,):
        return "a single string"
    # A dimension scale, as NetCDF has them, is per record only if it labels a first axis.
    labels_others = "REFERENCE_LIST" in attributes and all(axis for _, axis in attributes["REFERENCE_LIST"])
    return (
        "it describes an axis"
        if labels_others or "not a netCDF variable" in text_of(dataset, "NAME")
        else None
    )


def record_axis(dataset: h5py.Dataset) -> int | None:
    """The axis along which PyTables appends, the long one of a MATLAB vector, or NetCDF's first."""
    if "DIMENSION_LIST" in dataset.attrs:
        return 0
    if "MATLAB_class" in dataset.attrs and dataset.ndim == 2 and 1 in dataset.shape:
        return int(np.argmax(dataset.shape))
    axis = dataset.attrs.get("EXTDIM")
    return int(axis) if isinstance(axis, np.integer) and 0 < axis < dataset.ndim else None


def dimensions(dataset: h5py.Dataset) -> tuple[Any, ...]:
    """What identifies the dimension scale of each axis, or () unless each has exactly one."""
    if "REFERENCE_LIST" in dataset.attrs and dataset.ndim == 1:
        return (dataset.id,)
    try:
        return tuple(dataset.file[reference].id for (reference,) in dataset.attrs["DIMENSION_LIST"])
    except (KeyError, OSError, TypeError, ValueError):
        return ()  # also where a copy left the references dangling
