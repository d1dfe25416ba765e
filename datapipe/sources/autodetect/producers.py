"""What the marks of well-known producers say about which datasets are per record, and along which axis."""

import posixpath
from typing import Any, NamedTuple

import h5py
import numpy as np

from datapipe.sources.hdf5.conventions import name_of, text_of


class Layout(NamedTuple):
    """A group whose members are the columns of one table, however alike their names are.

    Attributes:
        asides: expressions for the members that are not per record, each with the reason.
        transposed: an expression for the members whose records lie along the last axis.
    """

    asides: dict[str, str]
    transposed: str | None = None


_NAMES, _GENES, _PAIRS = (
    "the names of the codes beside it",
    "it describes the genes",
    "it relates pairs of records",
)
_ANNDATA = {r"(raw[/.])?var(m|p|map)?": _GENES, "obsp": _PAIRS, "uns": "it describes the whole file"}


def layout_of(group: h5py.Group) -> Layout | None:
    if "pandas_type" in group.attrs:
        return Layout(
            {
                r"axis0\w*|block\d+_items\w*": "the names of the columns",
                r"meta|(axis1|index)_level\d+": _NAMES,
            }
        )
    if "codes" in group and "categories" in group:
        return Layout({"categories": _NAMES})
    if "col_attrs" in group and "matrix" in group:  # loom
        return Layout({"row_(attrs|graphs|edges)": _GENES, "col_(graphs|edges)": _PAIRS}, "matrix|layers")
    if "barcodes" in group and "indptr" in group:  # 10x Genomics
        return Layout({"features|genes|gene_names": _GENES, "shape": "it describes the matrix"})
    var = group.get("var") if "obs" in group else None
    is_table = isinstance(var, h5py.Dataset) and var.id.get_type().get_class() == h5py.h5t.COMPOUND
    if var is not None and (is_table or "_index" in var.attrs):
        return Layout(_ANNDATA | {"obs/__categories": _NAMES})
    return None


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
