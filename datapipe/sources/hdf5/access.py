"""Opening HDF5 files and finding objects in them, with errors that tell damage from a failure that may pass."""

import contextlib
import errno
import os
import posixpath
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import h5py

from datapipe._core.checks import did_you_mean
from datapipe.errors import DataError
from datapipe.storage import is_remote
from datapipe.storage.streams import WatchedFile

SIGNATURE = b"\x89HDF\r\n\x1a\n"
READ_ERRORS = (OSError, RuntimeError, KeyError)  # what h5py makes of the library's failures
DEEPEST = 32  # how many groups down a search goes
_CACHE_BYTES = 16 << 20
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, 524)  # the last is Lustre's and NFS's ENOTSUPP
_BAD_ADDRESS = (errno.EINVAL, errno.EOVERFLOW)  # the system's answers to an address from a damaged file


def is_hdf5(file: IO[bytes], within: int = 1 << 62) -> bool:
    """HDF5 may follow a user block of 512 bytes times a power of two, which is looked for up to `within` bytes."""
    last = min(file.seek(0, os.SEEK_END), within)
    for start in [0, *(1 << power for power in range(9, last.bit_length()))]:
        file.seek(start)
        if file.read(len(SIGNATURE)) == SIGNATURE:
            return True
    return False


class DamagedFile(DataError):
    """Part of a file cannot be read. Unlike something that is missing, it is never left out or skipped."""


@contextlib.contextmanager
def open_hdf5(path: str) -> Iterator[h5py.File]:
    """Raises DataError if the file is at fault, and OSError if its disk or store is."""
    if not is_remote(path):
        with _opened(path, path) as file:
            yield file
        return
    with WatchedFile(path) as remote:
        try:
            with _opened(remote, path) as file:
                yield file
        except Exception:
            remote.raise_failure()
            raise
        remote.raise_failure()  # h5py may have taken it for a missing object


@contextlib.contextmanager
def _opened(target: str | WatchedFile, path: str) -> Iterator[h5py.File]:
    try:
        file = h5py.File(target, "r", rdcc_nbytes=_CACHE_BYTES)
    except OSError as error:
        raise _why_closed(path, error) from error
    with file:
        try:
            yield file
        except READ_ERRORS as error:
            raise read_failure(path, "its structure", error) from error


def _why_closed(path: str, error: OSError) -> Exception:
    """HDF5 tells some causes only in its message."""
    text = str(error)
    if error.errno in _NO_LOCKS:
        return DataError(
            f"{path} lies on a file system that has no locks, which HDF5 asks for. If nothing is writing to the "
            "file, set HDF5_USE_FILE_LOCKING=FALSE."
        )
    if error.errno == errno.EAGAIN or "unable to lock" in text:
        return DataError(
            f"{path} is locked: another program has it open for writing. Close that program; or, if nothing is "
            "writing to the file, set HDF5_USE_FILE_LOCKING=FALSE."
        )
    if "already open for" in text:
        return DataError(
            f"{path} is being written, or its writer crashed. Wait for the writer, or clear the mark: "
            "h5clear -s FILE."
        )
    if "truncated file" in text:
        return DamagedFile(
            f"{path} is cut short: it is smaller than its header says. Copy or download it again."
        )
    return read_failure(path, "its header", error)


def read_failure(path: str, what: str, error: Exception) -> Exception:
    """The error to raise for one of `READ_ERRORS`."""
    # h5py passes the system's error on only in an OSError. In the others it is part of HDF5's message.
    stated = re.search(r"errno = ([0-9]+)", str(error))
    number = getattr(error, "errno", None) or (int(stated[1]) if stated else 0)
    if number and number not in _BAD_ADDRESS:
        return OSError(number, os.strerror(number), getattr(error, "filename", None) or path)
    if "no write intent" in str(error):
        return DataError(
            f"{path}: {what} cannot be read: HDF5 can fill in variable-length values that were never written only "
            "while it writes to the file. Write the missing values, or leave the field out."
        )
    return DamagedFile(
        f"{path}: {what} cannot be read ({error}). The file seems damaged: copy or write it again."
    )


def names_in(container: Any) -> Iterator[str]:
    """Of a group or of attributes. h5py gives a name that is not UTF-8 as bytes."""
    return (name if isinstance(name, str) else name.decode(errors="surrogateescape") for name in container)


def stored(name: str) -> bytes:
    return name.encode(errors="surrogateescape")


def _link_in(group: Any, name: str) -> Any:
    """h5py raises a UnicodeError when its message would quote an odd name."""
    try:
        return group.get(stored(name), getlink=True) if isinstance(group, h5py.Group) else None
    except UnicodeError:
        return None


def _walk(file: h5py.File, path: str, name: str) -> tuple[Any, Any]:
    """The object at `name` or None, and the last link on the way there."""
    node, link = file, None
    for part in filter(None, name.split("/")):
        group, link = node, _link_in(node, part)
        if isinstance(link, h5py.ExternalLink) and is_remote(path):
            # Through a file object, HDF5 would follow an external link into the same file.
            raise DataError(f"{path}: /{name} lies in {link.filename}. Copy both files to a local folder.")
        try:
            node = group[stored(part)] if isinstance(group, h5py.Group) else None
        except (KeyError, RuntimeError, UnicodeError) as error:
            if isinstance(link, h5py.HardLink):
                raise read_failure(path, f"/{name}", error) from error
            node = None
        if node is None:
            break
    return node, link


def lookup(file: h5py.File, path: str, name: str) -> Any:
    """The object at `name`, or None if there is none or a link leads nowhere."""
    if not is_remote(path):
        with contextlib.suppress(KeyError, RuntimeError, UnicodeError):
            return file[stored(name or "/")]
    return _walk(file, path, name)[0]


def find(file: h5py.File, path: str, name: str) -> Any:
    """Like `lookup`, but explains what is missing."""
    found = lookup(file, path, name)
    if found is not None:
        return found
    _, link = _walk(file, path, name)
    if isinstance(link, h5py.SoftLink | h5py.ExternalLink):
        target = f"{link.filename}:{link.path}" if isinstance(link, h5py.ExternalLink) else link.path
        raise DataError(f"{path}: /{name} is a link to {target}, which cannot be opened. Restore its target.")
    names = list(islice(_all_names(file, path), 5000))
    same_end = [other for other in names if posixpath.basename(other) == posixpath.basename(name)]
    hint = f" Did you mean {same_end[0]}?" if same_end else did_you_mean(name, names)
    raise DataError(f"{path} has no /{name}.{hint} `datapipe inspect` shows what it holds.")


def _all_names(file: h5py.File, path: str) -> Iterator[str]:
    """Breadth first, along hard links."""
    queue = [""]
    for prefix in queue:
        group = lookup(file, path, prefix)
        for name in islice(names_in(group), 1000):
            yield prefix + name
            is_hard = isinstance(_link_in(group, name), h5py.HardLink)
            if (
                is_hard
                and prefix.count("/") < DEEPEST
                and isinstance(lookup(file, path, prefix + name), h5py.Group)
            ):
                queue.append(f"{prefix}{name}/")
