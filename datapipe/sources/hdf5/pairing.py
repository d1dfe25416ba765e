"""Which group goes with which row, where some fields lie in groups and others in rows."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from itertools import islice

import h5py

from datapipe.errors import DataError
from datapipe.sources.hdf5 import access
from datapipe.sources.hdf5.readable import load_filters
from datapipe.sources.hdf5.wildcards import Matches
from datapipe.sources.path_patterns import unescape
from datapipe.sources.syntax import FieldSpec
from datapipe.storage import is_remote

_MOST_NEIGHBOURS = 200


def pair_with_rows(
    file: h5py.File, path: str, rows: Sequence[FieldSpec], matches: Matches
) -> tuple[Matches, str]:
    """The matches in the order of the rows, and a notice that says how it was found.

    A list beside the rows that holds exactly the groups' names gives the order. Otherwise it is the natural one,
    if numbers or the file's own order speak for that.
    """
    names = [matches.name(number) for number in range(len(matches.keys))]
    spellings = [
        names,
        [f"/{name}" for name in names],
        [posixpath.basename(name) for name in names],
        ["/".join(key) for key in matches.keys],
    ]
    for place, listed in _lists_of_text(file, path, rows, len(names)):
        for spelled in spellings:
            key_of = dict(zip(spelled, matches.keys))
            if len(key_of) == len(listed) and key_of.keys() == set(listed):
                notice = f"Rows of {rows[0].place} are paired with groups by their names in {place}."
                return matches._replace(keys=[key_of[name] for name in listed]), notice
    if not matches.is_file_order and len({re.sub("[0-9]+", "0", name) for name in names}) > 1:
        raise DataError(
            f"{path}: nothing says which row of {rows[0].place} goes with which of /{matches.stem}: they are not "
            "numbered, and the file lists them in another order than their names have. Save their names as a "
            "list of text beside the rows."
        )
    return (
        matches,
        f"Rows of {rows[0].place} are paired with groups in natural order: {', '.join(names[:3])}, ...",
    )


def _lists_of_text(
    file: h5py.File, path: str, rows: Sequence[FieldSpec], count: int
) -> Iterator[tuple[str, list[str]]]:
    """The datasets of the row fields and their neighbours, and their columns, that hold `count` strings."""
    names = [unescape(spec.path) for spec in rows]
    for home in dict.fromkeys(map(posixpath.dirname, list(names))):
        neighbours = islice(access.names_in(access.find(file, path, home)), _MOST_NEIGHBOURS)
        names += [posixpath.join(home, name) for name in neighbours]
    for name in dict.fromkeys(names):
        if is_remote(path) and isinstance(
            file.get(access.stored(name or "."), getlink=True), h5py.ExternalLink
        ):
            continue
        dataset = access.lookup(file, path, name)
        if not isinstance(dataset, h5py.Dataset) or dataset.shape != (count,):
            continue
        if dataset.id.get_type().get_class() not in (h5py.h5t.STRING, h5py.h5t.COMPOUND):
            continue
        load_filters(dataset, path)
        for column in dataset.dtype.names or [None]:
            if h5py.check_string_dtype(dataset.dtype[column] if column else dataset.dtype):
                values = dataset[column] if column else dataset[()]
                yield f"/{name}", [value.decode(errors="surrogateescape") for value in values.tolist()]
