"""What the marks of well-known producers say about a dataset: AnnData, MATLAB, NetCDF, pandas and others.

Some producers keep pickles in attributes. Those are never decoded.
"""

import posixpath
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import h5py
import numpy as np

from datapipe.sources.values.findings import Unsuitable

_PHYSICAL = {  # each with the value at which it changes nothing
    "scale_factor": 1,
    "add_offset": 0,
    "slope": 1,
    "intercept": 0,
    "conversion": 1,
    "_FillValue": np.nan,
    "missing_value": np.nan,
    "valid_range": None,
    "_Unsigned": None,
}
_MOST_CATEGORIES = 4096


class Layout(NamedTuple):
    """A group whose members are the columns of one table, however alike their names are.

    Attributes:
        asides: expressions for the members that are not per record, each with the reason.
        transposed: an expression for the members whose records lie along the last axis.
    """

    asides: dict[str, str]
    transposed: str | None = None


_NAMES = "the names of the codes beside it"
_CATEGORICAL = Layout({"categories": _NAMES})
_ANNDATA = Layout(
    {
        r"(raw[/.])?var(m|p|map)?": "it describes the variables (genes)",
        "obsp": "it relates pairs of records",
        "uns": "it describes the whole file",
        "obs/__categories": _NAMES,
    }
)
_LOOM = Layout(
    {
        "row_(attrs|graphs|edges)": "it describes the genes",
        "col_(graphs|edges)": "it relates pairs of records",
    },
    "matrix|layers",
)
_TENX = Layout({"features|genes|gene_names": "it describes the genes", "shape": "it describes the matrix"})
_PANDAS = Layout(
    {
        r"axis0\w*|block\d+_items\w*": "the names of the columns",
        r"meta|(axis1|index)_level\d+": _NAMES,
    }
)


def text_of(node: Any, attribute: str) -> str:
    """An attribute that is one string, or else the empty string."""
    value = attribute in node.attrs and node.attrs[attribute]
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else ""


def layout_of(group: h5py.Group) -> Layout | None:
    if "pandas_type" in group.attrs:
        return _PANDAS
    if "codes" in group and "categories" in group:
        return _CATEGORICAL
    if "col_attrs" in group and "matrix" in group:
        return _LOOM
    if "barcodes" in group and "indptr" in group:
        return _TENX
    if "obs" in group and (var := group.get("var")) is not None:
        columns = (
            var.id.get_type().get_class() == h5py.h5t.COMPOUND if isinstance(var, h5py.Dataset) else False
        )
        if columns or "_index" in var.attrs:
            return _ANNDATA
    return None


def is_hidden(group: h5py.Group) -> bool:
    """Whether a group is its producer's own machinery: MATLAB's cells, or PyTables' indexes and undo logs."""
    name = posixpath.basename(group.name) if isinstance(group.name, str) else ""
    return name in ("#refs#", "#subsystem#") or (name.startswith(("_i_", "_p_")) and "CLASS" in group.attrs)


def is_stored_by_column(group: h5py.Group) -> bool:
    return (text_of(group, "encoding-type") or text_of(group, "h5sparse_format")).startswith("csc")


def check_type(dataset: h5py.Dataset) -> None:
    """Raises Unsuitable for what is not values, though it may look like numbers."""
    try:
        dtype = dataset.dtype
    except (TypeError, ValueError) as error:
        raise Unsuitable(f"has a type that h5py cannot read ({error}). Save it as plain numbers") from None
    # The type is asked first because this runs for each record in a group, and attributes are slower.
    if dtype.hasobject and text_of(dataset, "PSEUDOATOM") == "object":
        raise Unsuitable(
            "holds pickled Python objects, which are never loaded. Save them as numbers or text; in pandas, "
            'with format="table", data_columns=True'
        )
    if dtype.kind == "u" and "MATLAB_object_decode" in dataset.attrs:
        raise Unsuitable(
            f"is a MATLAB object ({text_of(dataset, 'MATLAB_class')}), which is not supported. Save it as a "
            "numeric or char array"
        )
    if dtype == np.uint64 and "MATLAB_empty" in dataset.attrs:
        raise Unsuitable("is an empty MATLAB array. Leave it out")


def why_aside(dataset: h5py.Dataset) -> str | None:
    """Why a dataset is not per record, whatever its length."""
    attributes, kind = dataset.attrs, text_of(dataset, "MATLAB_class")
    if kind and (dataset.size == 1 or "MATLAB_empty" in attributes):
        return "not one for each record"
    if kind == "char" and dataset.shape[1:] == (1,):
        return "a single string"
    # A dimension scale, as NetCDF has them, is per record only if it labels a first axis.
    if "not a netCDF variable" in text_of(dataset, "NAME") or (
        "REFERENCE_LIST" in attributes and all(axis for _, axis in attributes["REFERENCE_LIST"])
    ):
        return "it describes an axis"
    return None


def record_axis(dataset: h5py.Dataset) -> int | None:
    """The axis along which PyTables appends, the long one of a MATLAB vector, or NetCDF's first."""
    if "DIMENSION_LIST" in dataset.attrs:
        return 0
    if "MATLAB_class" in dataset.attrs and dataset.ndim == 2 and 1 in dataset.shape:
        return int(np.argmax(dataset.shape))
    axis = "EXTDIM" in dataset.attrs and dataset.attrs["EXTDIM"]
    return int(axis) if isinstance(axis, np.integer) and 0 < axis < dataset.ndim else None


def dimensions(dataset: h5py.Dataset) -> tuple[Any, ...]:
    """What identifies the dimension scale of each axis, or () unless each has exactly one."""
    if "REFERENCE_LIST" in dataset.attrs and dataset.ndim == 1:
        return (dataset.id,)
    try:
        return tuple(dataset.file[reference].id for (reference,) in dataset.attrs["DIMENSION_LIST"])
    except (KeyError, OSError, TypeError, ValueError):
        return ()  # also where a copy left the references dangling


def categories_of(dataset: h5py.Dataset) -> h5py.Dataset | None:
    """What the codes of an AnnData categorical stand for."""
    home, name = posixpath.split(dataset.name) if isinstance(dataset.name, str) else ("", "")
    if name == "codes" and text_of(dataset.parent, "encoding-type") == "categorical":
        names = dataset.parent.get("categories")
    else:
        names = dataset.file.get(f"{home}/__categories/{name}") if "categories" in dataset.attrs else None
    return names.get("values") if isinstance(names, h5py.Group) else names


def enum_of(categories: h5py.Dataset) -> tuple[tuple[str, int], ...] | None:
    if not 0 < len(categories) <= _MOST_CATEGORIES:
        return None
    return tuple((name, code) for code, name in enumerate(_texts(categories[:])))


def _texts(values: np.ndarray) -> list[str]:
    return [v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values.tolist()]


def meanings(dataset: h5py.Dataset) -> Iterator[str]:
    """Where stored values are not what their producer would give back. Each follows the dataset's path."""
    if physical := [name for name, neutral in _PHYSICAL.items() if _changes(dataset, name, neutral)]:
        yield (
            f"has the attributes {', '.join(physical)}: its stored values, which are kept as they are, may not "
            "be the physical ones"
        )
    if text_of(dataset, "MATLAB_class") == "char":
        yield "is a MATLAB char array, stored as its character codes"
    if text_of(dataset, "PSEUDOATOM") in ("vlstring", "vlunicode"):
        yield "holds PyTables strings, stored as their character codes"
    if not isinstance(dataset.name, str):
        return
    home, name = dataset.parent, posixpath.basename(dataset.name)
    # Multi-read and single-read FAST5 files keep the calibration in different places.
    if name == "Signal" and ("channel_id" in home.parent or "UniqueGlobalKey/channel_id" in dataset.file):
        yield "is in digitiser units; channel_id@offset, @range and @digitisation give pA"
    if is_stored_by_column(home):
        yield "is stored by column (CSC), so its runs are not the observations"
    if name == "values" and text_of(home, "encoding-type").startswith("nullable"):
        yield "is missing, whatever it holds, where the mask beside it is true"
    if (categories := categories_of(dataset)) is not None:
        yield f"holds positions in {categories.name}, and -1 where a value is missing"
    if bits := _packed_bits(dataset, home.get(f"{name}_length")):
        yield f"seems to hold {bits:,} positions as packed bits, as Selene writes them, which stay packed"
    if "pandas_type" in home.attrs and re.fullmatch(r"block\d+_values", name):
        columns = home.get(name.replace("values", "items"))
        if isinstance(columns, h5py.Dataset) and len(columns) <= 32:
            yield f"holds the columns {', '.join(_texts(columns[:]))}"


def _packed_bits(dataset: h5py.Dataset, length: Any) -> int:
    stated = isinstance(length, h5py.Dataset) and length.shape == () and length.dtype.kind in "iu"
    bits = int(length[()]) if stated and dataset.dtype == np.uint8 else 0
    return bits if bits > 1 and dataset.shape[1:2] == (-(-bits // 8),) else 0


def _changes(dataset: h5py.Dataset, name: str, neutral: float | None) -> bool:
    if name not in dataset.attrs:
        return False
    value = np.ravel(dataset.attrs[name])
    return (
        neutral is None
        or value.dtype.kind not in "iuf"
        or not np.array_equal(value, [neutral], equal_nan=True)
    )
