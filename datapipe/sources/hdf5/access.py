"""Opening HDF5 files and finding datasets in them, with errors that say what to do."""

import contextlib
import errno
import importlib
import math
import os
import posixpath
from collections.abc import Iterator
from itertools import islice
from typing import Any

import h5py

from datapipe._core.checks import did_you_mean
from datapipe.errors import DataError
from datapipe.sources.hdf5 import conventions
from datapipe.storage import is_remote, store_for
from datapipe.storage.remote_file import BlockFile

_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_VBZ, _LZO = 32020, 305
_REMEDIES = {
    _VBZ: "Run: pip install vbz-h5py-plugin",
    _LZO: "Rewrite the file with PyTables: ptrepack --complib zlib --complevel 1 OLD NEW",
}
READ_ERRORS = (OSError, RuntimeError, KeyError)  # what h5py makes of the library's failures


def is_hdf5(path: str, size: int) -> bool:
    """The signature stands at byte 0 or after a user block of 512 bytes times a power of two."""
    at = 0
    while at < size:
        if store_for(path).read(path, at, len(_SIGNATURE)) == _SIGNATURE:
            return True
        at = max(512, at * 2)
    return False


@contextlib.contextmanager
def open_hdf5(path: str) -> Iterator[h5py.File]:
    try:
        file = h5py.File(BlockFile(path) if is_remote(path) else path, "r", rdcc_nbytes=16 << 20)
    except OSError as error:
        raise DataError(f"{path} {_why_closed(error)}") from error
    with file:
        try:
            yield file
        except READ_ERRORS as error:
            raise damaged(path, "its structure", error) from error


def _why_closed(error: OSError) -> str:
    text = str(error)
    if error.errno in (errno.EAGAIN, errno.ENOLCK, errno.ENOSYS) or "unable to lock" in text:
        return (
            "is locked: another program has it open for writing. Close that program; or, if nothing is "
            "writing to the file, set HDF5_USE_FILE_LOCKING=FALSE."
        )
    if "already open for" in text:
        return "is being written, or its writer crashed. Wait for the writer, or clear the mark: h5clear -s FILE."
    if "truncated file" in text:
        return "is cut short: it is smaller than its header says. Copy or download it again."
    return f"cannot be opened as HDF5: {text}. Check the file, or copy it again."


def damaged(path: str, what: str, error: Exception) -> Exception:
    if isinstance(error, OSError) and is_remote(path) and path in str(error):
        return OSError(str(error))  # the store's own failure, which a rerun may get past
    return DataError(
        f"{path}: {what} cannot be read ({error}). The file seems damaged: copy or write it again."
    )


def names_in(container: Any) -> Iterator[str]:
    """Of a group or of attributes. h5py gives a name that is not UTF-8 as bytes."""
    return (name if isinstance(name, str) else name.decode(errors="surrogateescape") for name in container)


def stored(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def _child(group: Any, name: str) -> Any:
    """None if there is none. h5py raises a UnicodeError when its message would quote an odd name."""
    try:
        return group[stored(name)] if isinstance(group, h5py.Group) else None
    except (KeyError, RuntimeError, UnicodeError):
        return None


def link_in(group: Any, name: str) -> Any:
    try:
        return group.get(stored(name), getlink=True) if isinstance(group, h5py.Group) else None
    except UnicodeError:
        return None


def lookup(file: h5py.File, path: str, name: str) -> Any:
    """The object at `name`, or None if there is none or a link leads nowhere."""
    if not is_remote(path):
        return _child(file, name or "/")
    node = file
    for part in filter(None, name.split("/")):
        # Through a file object, HDF5 would follow an external link into the same file.
        if isinstance(link := link_in(node, part), h5py.ExternalLink):
            raise DataError(f"{path}: /{name} lies in {link.filename}. Copy both files to a local folder.")
        node = _child(node, part)
    return node


def find(file: h5py.File, path: str, name: str) -> Any:
    """Like `lookup`, but explains what is missing."""
    if (found := lookup(file, path, name)) is not None:
        return found
    node, child = file, posixpath.basename(name)
    for part in name.split("/"):
        link, node = link_in(node, part), _child(node, part)
        if node is None:
            break
    if isinstance(link, h5py.SoftLink | h5py.ExternalLink):
        target = f"{getattr(link, 'filename', '')}:{link.path}".lstrip(":")
        raise DataError(f"{path}: /{name} is a link to {target}, which cannot be opened. Restore its target.")
    names = list(islice(_paths(file), 5000))
    same_end = [other for other in names if posixpath.basename(other) == child]
    hint = f" Did you mean {same_end[0]}?" if same_end else did_you_mean(name, names)
    raise DataError(f"{path} has no /{name}.{hint} `datapipe inspect` shows what it holds.")


def _paths(file: h5py.File) -> Iterator[str]:
    """Breadth first, along hard links."""
    queue = [""]
    for prefix in queue:
        group = _child(file, prefix or "/")
        for name in islice(names_in(group), 1000):
            yield prefix + name
            if isinstance(link_in(group, name), h5py.HardLink) and isinstance(
                _child(group, name), h5py.Group
            ):
                queue.append(f"{prefix}{name}/")


def filters_of(dataset: h5py.Dataset) -> list[tuple[int, int, tuple[int, ...], bytes]]:
    """`(id, flags, parameters, name)` in the order in which they were applied."""
    properties = dataset.id.get_create_plist()
    return [properties.get_filter(i) for i in range(properties.get_nfilters())]


def load_filters(dataset: h5py.Dataset, path: str) -> None:
    for code, _, _, name in filters_of(dataset):
        package = "vbz_h5py_plugin" if code == _VBZ else "hdf5plugin"
        if not h5py.h5z.filter_avail(code):
            with contextlib.suppress(ImportError):
                importlib.import_module(package)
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
    if is_remote(path):
        if dataset.external or (
            dataset.is_virtual and any(s.file_name != "." for s in dataset.virtual_sources())
        ):
            raise DataError(f"{path}: {dataset.name} lies in other files. Copy them all to a local folder.")
        return set()
    home = os.path.abspath(os.fsdecode(h5py.h5f.get_name(dataset.id)))  # dataset.file is slow
    linked = {home, *(os.path.abspath(name) for name, _, _ in dataset.external or ())}
    if dataset.is_virtual:
        for name, inner in {(source.file_name, source.dset_name) for source in dataset.virtual_sources()}:
            linked |= _check_virtual_source(dataset, home, name, inner)
    return linked - {path}


def _check_virtual_source(dataset: h5py.Dataset, home: str, name: str, inner: str) -> set[str]:
    """HDF5 reads a source that is missing as fill values, without a word."""
    if "%b" in name + inner:
        return set()  # a numbered series, which ends where its files do
    folder = os.path.dirname(home)
    prefixes = os.environ.get("HDF5_VDS_PREFIX", "").replace("${ORIGIN}", folder).split(os.pathsep)
    relative = os.path.basename(name) if os.path.isabs(name) else name
    places = [name] * os.path.isabs(name) + [
        os.path.join(p, relative) for p in (*filter(None, prefixes), folder, "")
    ]
    other = home if name == "." else next(filter(os.path.isfile, places), None)
    if other is None:
        raise DataError(
            f"{home}: the virtual dataset {dataset.name} needs {name}, which is missing. Restore it."
        )
    other = os.path.abspath(other)
    with open_hdf5(other) as file:
        return {other} | check_readable(find(file, other, inner.strip("/")), other)


def notices_for(dataset: h5py.Dataset, place: str) -> list[str]:
    """What a user should know before taking the stored values at face value."""
    notices = [f"{place} {meaning}." for meaning in conventions.meanings(dataset)]
    if dataset.is_virtual and sum(map(_mapped, dataset.virtual_sources())) < dataset.size:
        notices.append(f"Parts of the virtual dataset {place} have no source, and read as its fill value.")
    unwritten = dataset.id.get_space_status() != h5py.h5d.SPACE_STATUS_ALLOCATED
    if dataset.size and not dataset.is_virtual and unwritten and _lacks_chunks(dataset):
        notices.append(f"Parts of {place} were never written, and read as its fill value.")
    return notices


def _mapped(source: Any) -> float:
    try:
        return source.vspace.get_select_npoints()
    except RuntimeError:
        return math.inf  # an unlimited mapping


def _lacks_chunks(dataset: h5py.Dataset) -> bool:
    wanted = 1
    for size, chunk in zip(dataset.shape, dataset.chunks or ()):
        wanted *= -(-size // chunk)
    return dataset.chunks is None or dataset.id.get_num_chunks() < wanted
