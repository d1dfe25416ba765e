"""Whether a dataset's values can be read: its filters, and the other files that hold them."""

import contextlib
import importlib
import math
import os
from typing import Any

import h5py

from datapipe.errors import DataError
from datapipe.sources.hdf5 import conventions
from datapipe.sources.hdf5.access import find, open_hdf5
from datapipe.storage import is_remote

_VBZ, _LZO = 32020, 305
_REMEDIES = {
    _VBZ: "Run: pip install vbz-h5py-plugin",
    _LZO: "Rewrite the file with PyTables: ptrepack --complib zlib --complevel 1 OLD NEW",
}


def filters_of(dataset: h5py.Dataset) -> list[tuple[int, int, tuple[int, ...], bytes]]:
    """`(id, flags, parameters, name)` in the order in which they were applied."""
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(i) for i in range(properties.get_nfilters())]


def describe_storage(dataset: h5py.Dataset) -> str:
    """Its chunks and filters in a few words, or nothing if it has none."""
    if not dataset.chunks:
        return ""
    names = [
        name.decode(errors="replace").partition(" ")[0] or str(code) for code, *_, name in filters_of(dataset)
    ]
    return " ".join(["chunks", "x".join(map(str, dataset.chunks)), *names])


def load_filters(dataset: h5py.Dataset, path: str) -> None:
    for code, _, _, name in filters_of(dataset):
        if not h5py.h5z.filter_avail(code):
            with contextlib.suppress(ImportError):
                importlib.import_module("vbz_h5py_plugin" if code == _VBZ else "hdf5plugin")
        if not h5py.h5z.filter_avail(code):
            remedy = _REMEDIES.get(code, "Put its plugin on HDF5_PLUGIN_PATH")
            raise DataError(
                f"{path}: {dataset.name} needs the HDF5 filter {code} ({name.decode(errors='replace')[:40]}), "
                f"which neither h5py nor hdf5plugin has. {remedy}."
            )


def check_readable(dataset: h5py.Dataset, path: str) -> set[str]:
    """Raises unless a dataset's values can be read, and returns the other files that hold them."""
    conventions.check_type(dataset)
    load_filters(dataset, path)
    sources = dataset.virtual_sources() if dataset.is_virtual else []
    if is_remote(path):
        if dataset.external or any(source.file_name != "." for source in sources):
            raise DataError(f"{path}: {dataset.name} lies in other files. Copy them all to a local folder.")
        return set()
    home = os.path.abspath(os.fsdecode(h5py.h5f.get_name(dataset.id)))  # dataset.file is slow
    linked = {home, *(os.path.abspath(name) for name, _, _ in dataset.external or ())}
    for name, inner in {(source.file_name, source.dset_name) for source in sources}:
        linked |= _check_virtual_source(dataset, home, name, inner)
    return linked - {path}


def _check_virtual_source(dataset: h5py.Dataset, home: str, name: str, inner: str) -> set[str]:
    """HDF5 reads a source that is missing as fill values, without a word."""
    if "%b" in name + inner:
        return set()  # a numbered series, which ends where its files do
    other = home if name == "." else next(filter(os.path.isfile, _places_to_look(home, name)), None)
    if other is None:
        raise DataError(
            f"{home}: the virtual dataset {dataset.name} needs {name}, which is missing. Restore it."
        )
    other = os.path.abspath(other)
    with open_hdf5(other) as file:
        return {other} | check_readable(find(file, other, inner.strip("/")), other)


def _places_to_look(home: str, name: str) -> list[str]:
    """Where HDF5 looks for a virtual dataset's source, in its order."""
    folder = os.path.dirname(home)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(os.pathsep)
    folders = [*filter(None, prefixes), folder, ""]
    if os.path.isabs(name):
        return [name, *(os.path.join(folder, os.path.basename(name)) for folder in folders)]
    return [os.path.join(folder, name) for folder in folders]


def gaps_in(dataset: h5py.Dataset, place: str) -> list[str]:
    """Notices about values that the file does not hold."""
    if dataset.is_virtual:
        if sum(map(_mapped_values, dataset.virtual_sources())) < dataset.size:
            return [f"Parts of the virtual dataset {place} have no source, and read as its fill value."]
    elif dataset.size and _is_partly_unwritten(dataset):
        return [f"Parts of {place} were never written, and read as its fill value."]
    return []


def _mapped_values(source: Any) -> float:
    try:
        return source.vspace.get_select_npoints()
    except RuntimeError:
        return math.inf  # an unlimited mapping


def _is_partly_unwritten(dataset: h5py.Dataset) -> bool:
    if dataset.id.get_space_status() == h5py.h5d.SPACE_STATUS_ALLOCATED:
        return False
    if dataset.chunks is None:
        return True
    wanted = math.prod(-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks))
    return dataset.id.get_num_chunks() < wanted
