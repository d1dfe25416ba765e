"""Whether a dataset's values can be read: its filters, the other files that hold them, and whether all are there.

For a value that no file holds, HDF5 gives zero or the dataset's fill value, without a word.
"""

import contextlib
import importlib
import math
import os
import re
from typing import Any

import h5py
import numpy as np

from datapipe.errors import DataError
from datapipe.sources.hdf5 import conventions
from datapipe.sources.hdf5.access import find, open_hdf5
from datapipe.storage import is_remote

_VBZ, _LZO = 32020, 305
_REMEDIES = {
    _VBZ: "Run: pip install vbz-h5py-plugin",
    _LZO: "Rewrite the file with PyTables: ptrepack --complib zlib --complevel 1 OLD NEW",
}
_MOST_VIRTUAL_LEVELS = 16

_Slab = tuple[tuple[int, ...], ...]
"""The start, count, stride and block of a hyperslab, each with a number for each axis."""


class MissingValues(DataError):
    """Part of a dataset was never given values. `reason` follows the dataset's name."""

    def __init__(self, place: str, reason: str = "") -> None:
        super().__init__(
            f"{place} {reason}. Write the missing values, or cut the dataset to those that it has."
        )
        self.place, self.reason = place, reason

    def __reduce__(self) -> tuple[Any, ...]:
        return MissingValues, (self.place, self.reason)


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


def check_readable(dataset: h5py.Dataset, path: str, *, fill: bool = False) -> set[str]:
    """Raises DataError unless all of a dataset's values can be read, and returns the other files that hold them.

    It loads the filters that the dataset needs. A file that is missing or too short is always refused. Parts that
    were never given values raise MissingValues, unless they read as missing: as NaN, or as a declared fill value.

    Args:
        dataset: of any layout.
        path: its file, as the user named it.
        fill: accepts those parts. That is also quicker, since the chunks need not be counted.
    """
    if is_remote(path):
        sources = dataset.virtual_sources() if dataset.is_virtual else []
        if dataset.external or any(source.file_name != "." for source in sources):
            raise DataError(f"{path}: {dataset.name} lies in other files. Copy them all to a local folder.")
    check = _Check(fill)
    check.add(dataset, path, 0)
    return check.files - {path}


class _Check:
    """Goes through a dataset and, if it is virtual, through each of its sources once."""

    def __init__(self, fill: bool) -> None:
        self.files: set[str] = set()
        self._fill = fill
        self._shapes: dict[tuple[str, str], tuple[int, ...]] = {}

    def add(self, dataset: h5py.Dataset, path: str, level: int) -> None:
        load_filters(dataset, path)
        if not is_remote(path):
            path = os.path.abspath(os.fsdecode(h5py.h5f.get_name(dataset.id)))  # dataset.file is slow
            self.files.add(path)
        gap = None
        if dataset.is_virtual:
            gap = None if self._is_mapped_whole(dataset, path, level) else "have no source"
        elif dataset.external:
            self.files |= _external_files(dataset, path)
        elif not self._fill and _is_partly_unwritten(dataset):
            gap = "were never written"
        if gap and not self._fill and not _fill_reads_as_missing(dataset):
            raise MissingValues(f"{path}: {dataset.name}", f"has parts that {gap}, which HDF5 would fill in")

    def _is_mapped_whole(self, dataset: h5py.Dataset, path: str, level: int) -> bool:
        """Raises for a source that is missing or too short. With `fill`, gaps do not count."""
        if level > _MOST_VIRTUAL_LEVELS:
            raise DataError(
                f"{path}: the virtual dataset {dataset.name} leads in a circle, or through more than "
                f"{_MOST_VIRTUAL_LEVELS} others. Map it to the datasets that hold the values."
            )
        mapped: list[_Slab] = []
        is_whole = True
        for source in dataset.virtual_sources():
            target = _slabs(source.vspace, dataset.shape)
            mapped += target
            wanted, found = _count(target, dataset.shape), 0
            is_series = "%b" in (source.file_name + source.dset_name).replace("%%", "")
            number = 0
            while found < wanted and (is_series or not number):
                name, inner = (_spelled(text, number) for text in (source.file_name, source.dset_name))
                shape = self._source_shape(dataset, path, name, inner, level)
                found += _count(_slabs(source.src_space, shape), shape)
                number += 1
            # An unlimited mapping ends where its source does, and the longest of them sizes the dataset.
            if found < wanted and not _is_unlimited(source.vspace):
                raise DataError(
                    f"{path}: the virtual dataset {dataset.name} needs {wanted:,} values of {inner} in "
                    f"{path if name == '.' else name}, which has {found:,} of them. Restore that file, or map "
                    "only what it holds."
                )
            is_whole &= found >= wanted
        return self._fill or (is_whole and _cover(mapped, dataset.shape))

    def _source_shape(
        self, dataset: h5py.Dataset, path: str, name: str, inner: str, level: int
    ) -> tuple[int, ...]:
        other = path if name == "." else next(filter(os.path.isfile, _places_to_look(path, name)), None)
        if other is None:
            raise DataError(
                f"{path}: the virtual dataset {dataset.name} needs {name}, which is missing. Restore it."
            )
        if (other, inner) not in self._shapes:
            with contextlib.nullcontext(dataset.file) if name == "." else open_hdf5(other) as file:
                source = find(file, other, inner.strip("/"))
                if not isinstance(source, h5py.Dataset) or source.shape is None:
                    raise DataError(
                        f"{path}: the virtual dataset {dataset.name} needs {inner} in {other}, which holds no "
                        "values. Restore that file."
                    )
                self.add(source, other, level + 1)
                self._shapes[other, inner] = source.shape
        return self._shapes[other, inner]


def _spelled(name: str, number: int) -> str:
    """In a source's name, `%b` is its number in a series, and `%%` is a percent sign."""
    return re.sub("%[b%]", lambda found: "%" if found[0] == "%%" else str(number), name)


def _places_to_look(home: str, name: str) -> list[str]:
    """Where HDF5 looks for a virtual dataset's source, in its order."""
    folder = os.path.dirname(home)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(os.pathsep)
    folders = [*filter(None, prefixes), folder, ""]
    if os.path.isabs(name):
        return [name, *(os.path.join(folder, os.path.basename(name)) for folder in folders)]
    return [os.path.join(folder, name) for folder in folders]


def _is_unlimited(space: h5py.h5s.SpaceID) -> bool:
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or not space.is_regular_hyperslab():
        return False
    return any(h5py.h5s.UNLIMITED in sizes for sizes in space.get_regular_hyperslab())


def _slabs(space: h5py.h5s.SpaceID, shape: tuple[int, ...]) -> list[_Slab]:
    """A selection in a dataset of this shape. What is unlimited ends at the dataset's end, or just past it."""
    ones = (1,) * len(shape)
    if space.get_select_type() == h5py.h5s.SEL_ALL:
        return [((0,) * len(shape), ones, ones, shape)]
    if space.get_select_type() != h5py.h5s.SEL_HYPERSLABS or space.get_simple_extent_ndims() != len(shape):
        return []
    if not space.is_regular_hyperslab():
        corners = space.get_select_hyper_blocklist()
        return [(tuple(low.tolist()), ones, ones, tuple((high - low + 1).tolist())) for low, high in corners]
    start, stride, count, block = space.get_regular_hyperslab()
    room = [max(size - first, 0) for size, first in zip(shape, start)]
    count = tuple(min(most, -(-left // step)) for most, left, step in zip(count, room, stride))
    return [(start, count, stride, tuple(map(min, block, room)))]


def _count(slabs: list[_Slab], shape: tuple[int, ...]) -> int:
    """How many values of these slabs, which do not overlap, lie inside a dataset of this shape."""
    total = 0
    for slab in slabs:
        sizes = []
        for size, start, count, stride, block in zip(shape, *slab):
            last = start + (count - 1) * stride
            sizes.append((count - 1) * block + min(block, max(size - last, 0)) if count else 0)
        total += math.prod(sizes)
    return total


def _cover(slabs: list[_Slab], shape: tuple[int, ...]) -> bool:
    """Whether these slabs, which may overlap, hold every value of a dataset of this shape."""
    if not shape:
        return bool(slabs)
    left = h5py.h5s.create_simple(shape)
    for slab in sorted(slabs):  # in this order, what is left stays simple
        left.select_hyperslab(*slab, op=h5py.h5s.SELECT_NOTB)
    return not left.get_select_npoints()


def _external_files(dataset: h5py.Dataset, path: str) -> set[str]:
    """The plain files that hold a dataset's bytes. HDF5 reads zeros past their ends."""
    prefix = os.fsdecode(dataset.id.get_access_plist().get_efile_prefix())
    files, left = set(), dataset.size * dataset.id.get_type().get_size()
    for name, offset, size in dataset.external:
        used = min(size, left)
        if not used:
            continue
        file, beside = os.path.abspath(os.path.join(prefix, name)), os.path.join(os.path.dirname(path), name)
        is_there = os.path.isfile(file)
        if not prefix and os.path.isfile(beside) and not (is_there and os.path.samefile(file, beside)):
            raise DataError(
                f"{path}: {dataset.name} lies in {name} beside it, but HDF5 looks for that in the current folder. "
                "Run the command with HDF5_EXTFILE_PREFIX='${ORIGIN}' before it."
            )
        if not is_there:
            raise DataError(f"{path}: {dataset.name} lies in {file}, which is missing. Restore it.")
        if os.path.getsize(file) < offset + used:
            raise DataError(
                f"{path}: {dataset.name} lies in {file}, which is cut short: it has {os.path.getsize(file):,} of "
                f"{offset + used:,} bytes. Copy or write it again."
            )
        files.add(file)
        left -= used
    return files


def _is_partly_unwritten(dataset: h5py.Dataset) -> bool:
    """HDF5 knows this only of whole chunks, and of a whole dataset that has none."""
    if dataset.id.get_space_status() == h5py.h5d.SPACE_STATUS_ALLOCATED or not dataset.size:
        return False
    if dataset.chunks is None:
        return True
    wanted = math.prod(-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks))
    return dataset.id.get_num_chunks() < wanted


def _fill_reads_as_missing(dataset: h5py.Dataset) -> bool:
    if dataset.dtype.kind not in "iuf":
        return False
    properties = dataset.id.get_create_plist()
    if properties.get_fill_time() == h5py.h5d.FILL_TIME_NEVER:
        return False  # HDF5 then leaves the reader's memory as it was
    return bool(np.isnan(dataset.fillvalue)) or dataset.fillvalue in conventions.fill_values_of(dataset)
