"""What the marks of well-known producers say about a dataset's values: AnnData, MATLAB, NetCDF and others.

Some producers keep pickles in attributes. Those are never decoded.
"""

import math
import posixpath
import re
from collections.abc import Iterator
from typing import Any

import h5py
import numpy as np

from datapipe.sources.values import BadRecord, Calibration

_SCALES = ("scale_factor", "slope", "conversion")
_OFFSETS = ("add_offset", "intercept", "offset")
_FILLS = ("_FillValue", "missing_value")
CF_ATTRIBUTES = ("scale_factor", "add_offset", *_FILLS, "_Unsigned")
PACKING_ATTRIBUTES = (*CF_ATTRIBUTES, "slope", "intercept", "conversion")


def text_of(node: Any, attribute: str) -> str:
    """An attribute that is one string, or else the empty string."""
    value = attribute in node.attrs and node.attrs[attribute]  # faster than `get` where there is none
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if isinstance(value, str) else ""


def texts(values: np.ndarray) -> tuple[str, ...]:
    return tuple(
        v.decode(errors="replace") if isinstance(v, bytes) else str(v) for v in values.ravel().tolist()
    )


def name_of(node: Any) -> str:
    """An object's path, or the empty string if that is not UTF-8."""
    return node.name if isinstance(node.name, str) else ""


def is_stored_by_column(group: h5py.Group) -> bool:
    return (text_of(group, "encoding-type") or text_of(group, "h5sparse_format")).startswith("csc")


def matrix_shape(group: h5py.Group) -> tuple[int, ...]:
    """The shape that a sparse matrix states, or () if it states none."""
    stated = group.get("shape")
    if isinstance(stated, h5py.Dataset) and stated.shape == (2,):
        return tuple(stated[()].tolist())
    return tuple(np.ravel(group.attrs.get("shape", group.attrs.get("h5sparse_shape", ())))[:2].tolist())


def is_empty_matlab_array(dataset: h5py.Dataset) -> bool:
    """Such a dataset holds the array's shape."""
    return dataset.dtype == np.uint64 and "MATLAB_empty" in dataset.attrs


def check_type(dataset: h5py.Dataset) -> None:
    """Raises BadRecord for what is not values, though it may look like numbers."""
    try:
        dtype = dataset.dtype
    except (TypeError, ValueError) as error:
        raise BadRecord(
            f"it has a type that h5py cannot read ({error})", "Save it as plain numbers"
        ) from None
    # The type is asked first because this runs for each record in a group, and attributes are slower.
    if dtype.hasobject and text_of(dataset, "PSEUDOATOM") == "object":
        raise BadRecord(
            "it holds pickled Python objects, which are never loaded",
            'Save them as numbers or text; in pandas, with format="table", data_columns=True',
        )
    if dtype.kind == "u" and "MATLAB_object_decode" in dataset.attrs:
        raise BadRecord(
            f"it is a MATLAB object ({text_of(dataset, 'MATLAB_class')}), which is not supported",
            "Save it as a numeric or char array",
        )
    if is_empty_matlab_array(dataset):
        raise BadRecord("it is an empty MATLAB array", "Leave it out")


def packing_of(dataset: h5py.Dataset) -> dict[str, tuple[Any, ...]]:
    """The values of those attributes that make a dataset's stored numbers differ from its physical ones."""
    attributes = dataset.attrs
    if not len(attributes):
        return {}
    neutral = dict.fromkeys(_SCALES, 1.0) | dict.fromkeys(_OFFSETS, 0.0) | dict.fromkeys(_FILLS, np.nan)
    if "conversion" not in attributes or text_of(dataset, "conversion"):
        del neutral["offset"]  # only NWB means this by so common a word
    packing: dict[str, tuple[Any, ...]] = {}
    for name in neutral.keys() & set(attributes):
        value = np.ravel(attributes[name])
        if value.dtype.kind not in "iuf":
            if name in CF_ATTRIBUTES:  # the others are ordinary words too
                packing[name] = texts(value)
        elif not np.array_equal(value, [neutral[name]], equal_nan=True):
            packing[name] = tuple(value.tolist())
    if text_of(dataset, "_Unsigned").lower() == "true":
        packing["_Unsigned"] = ("true",)
    return dict(sorted(packing.items()))


def fill_values_of(dataset: h5py.Dataset) -> list[Any]:
    """The values that a dataset's attributes declare to be missing ones."""
    packing = packing_of(dataset)
    return [value for name in _FILLS for value in packing.get(name, ())]


def calibration_of(dataset: h5py.Dataset) -> Calibration:
    packing = packing_of(dataset)
    unsigned = packing.pop("_Unsigned", None) is not None
    scales = [value for name in _SCALES for value in packing.get(name, ())]
    offsets = [value for name in _OFFSETS for value in packing.get(name, ())]
    fills = fill_values_of(dataset)
    if (
        len(scales) > 1
        or len(offsets) > 1
        or any(isinstance(value, str) for value in scales + offsets + fills)
    ):
        raise BadRecord(
            f"it has the attributes {', '.join(packing)}, which are not one scale, one offset and fill values",
            "Keep the stored numbers with the option raw, and apply them in a transform",
        )
    return Calibration(scales[0] if scales else 1.0, offsets[0] if offsets else 0.0, tuple(fills), unsigned)


def valid_range_of(dataset: h5py.Dataset) -> tuple[float, float]:
    """The least and the greatest stored number that means anything.

    CF gives the limits in the dataset's own type. Some packed files have them in physical units instead, and
    so in another type. Those are not taken.
    """
    limits = [-math.inf, math.inf]
    for name, places in (("valid_range", [0, 1]), ("valid_min", [0]), ("valid_max", [1])):
        values = np.ravel(dataset.attrs[name]) if name in dataset.attrs else np.empty(0)
        is_comparable = values.dtype.kind in "iuf" and (values.dtype.kind == "f") == (
            dataset.dtype.kind == "f"
        )
        if len(values) == len(places) and is_comparable and "_Unsigned" not in dataset.attrs:
            for place, value in zip(places, values.tolist()):
                limits[place] = value
    return limits[0], limits[1]


def mask_of(dataset: h5py.Dataset) -> h5py.Dataset | None:
    """Where the values of one of AnnData's nullable columns are missing."""
    if not name_of(dataset).endswith("/values") or not text_of(dataset.parent, "encoding-type").startswith(
        "nullable"
    ):
        return None
    mask = dataset.parent.get("mask")
    return mask if isinstance(mask, h5py.Dataset) else None


def categories_of(dataset: h5py.Dataset) -> h5py.Dataset | None:
    """What the codes of an AnnData categorical stand for."""
    home, name = posixpath.split(name_of(dataset))
    if name == "codes" and text_of(dataset.parent, "encoding-type") == "categorical":
        return _strings(dataset.parent.get("categories"))
    if "categories" in dataset.attrs:
        return _strings(dataset.file.get(f"{home}/__categories/{name}"))
    return None


def _strings(node: Any) -> h5py.Dataset | None:
    """AnnData keeps strings that may be missing in a group."""
    node = node.get("values") if isinstance(node, h5py.Group) else node
    return node if isinstance(node, h5py.Dataset) else None


def column_names_of(dataset: h5py.Dataset) -> tuple[str, Any] | None:
    """What a matrix's columns are, and their names as a dataset or one of its columns."""
    path, file = name_of(dataset), dataset.file
    anndata = re.fullmatch(r"(.*[/.])(?:X|layers/[^/]+)(?:/data|/indices)?", path)
    if anndata and f"{anndata[1]}var" in file:
        var = file[f"{anndata[1]}var"]
        if isinstance(var, h5py.Group):
            return "genes", _strings(var.get(text_of(var, "_index") or "_index"))
        return ("genes", var.fields(var.dtype.names[0])) if var.dtype.names else None
    home, name = posixpath.split(path)
    if name in ("data", "indices") and "barcodes" in dataset.parent:  # 10x Genomics
        return "genes", _strings(dataset.parent.get("features/id", dataset.parent.get("genes")))
    if (path == "/matrix" or home == "/layers") and isinstance(file.get("row_attrs"), h5py.Group):  # loom
        known = [name for name in ("Accession", "Gene", "var_names") if name in file["row_attrs"]]
        return "genes", _strings(file["row_attrs"].get(next(iter([*known, *file["row_attrs"]]), ".")))
    if re.fullmatch(r"block\d+_values", name) and "pandas_type" in dataset.parent.attrs:
        return "columns", _strings(dataset.parent.get(name.replace("values", "items")))
    return None


def remarks(dataset: h5py.Dataset) -> Iterator[str]:
    """What the stored values stand for, where their producer says. Each follows the dataset's path."""
    if text_of(dataset, "MATLAB_class") == "char":
        yield "is a MATLAB char array, stored as its character codes"
    if text_of(dataset, "PSEUDOATOM") in ("vlstring", "vlunicode"):
        yield "holds PyTables strings, stored as their character codes"
    if not name_of(dataset):
        return
    home, name = dataset.parent, posixpath.basename(dataset.name)
    # Multi-read and single-read FAST5 files keep the calibration in different places.
    if name == "Signal" and ("channel_id" in home.parent or "UniqueGlobalKey/channel_id" in dataset.file):
        yield "is in digitiser units; channel_id@offset, @range and @digitisation give pA"
    categories = categories_of(dataset)
    if categories is not None:
        yield f"holds positions in {categories.name}, and -1 where a value is missing"


def packed_bits(dataset: h5py.Dataset) -> int:
    """How many bits each run of bytes holds, if a length beside the dataset says so as Selene's does. Or else 0."""
    if dataset.dtype != np.uint8:
        return 0
    length = dataset.file.get(f"{name_of(dataset)}_length")
    is_stated = isinstance(length, h5py.Dataset) and length.shape == () and length.dtype.kind in "iu"
    if not is_stated:
        return 0
    bits = int(length[()])
    return bits if bits > 1 and dataset.shape[1:2] == (-(-bits // 8),) else 0
