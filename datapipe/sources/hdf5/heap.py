"""Variable-length rows, taken straight from the file's global heap.

HDF5 allocates and copies such rows one by one, which takes several times as long as all else that is done with a
short read. On disk, a dataset holds only a reference for each row: its length, the address of a *collection*,
and its index there. A collection is a header and then its objects, back to back:

    "GCOL" version size | index . . size bytes, padded to 8 | index . . size bytes, padded to 8 | ...

Whatever is not exactly like that gives None, and is left to HDF5.
"""

import io
import struct

import numpy as np

from datapipe._core.ragged import Ragged, copy_runs, offsets_of, round_up

_COLLECTION = struct.Struct("<5s3xQ")  # the signature with the version, and the size
_SIGNATURE = b"GCOL\x01"
_OBJECT = struct.Struct("<H6xQ")  # the index and the size
_ALIGNMENT = 8
_SPARE_BYTES = 2 << 20  # of collections that hold mostly other rows


def reference_dtype(address_bytes: int) -> np.dtype:
    """`read_rows` takes only files with the usual addresses of 8 bytes."""
    address = "<u8" if address_bytes == 8 else f"V{address_bytes}"
    return np.dtype([("length", "<u4"), ("address", address), ("index", "<u4")])


def read_rows(file: io.BufferedReader, base: int, references: np.ndarray, item_bytes: int) -> Ragged | None:
    """The bytes of each row. Addresses count from `base`, and lengths in items of `item_bytes`."""
    sizes = references["length"].astype(np.int64) * item_bytes
    filled = np.flatnonzero(sizes)
    if not len(filled):
        return None
    rows = filled[np.lexsort((references["index"][filled], references["address"][filled]))]
    addresses, collections = np.unique(references["address"][rows], return_inverse=True)
    most_bytes = 4 * (int(sizes.sum()) + _OBJECT.size * len(rows)) + _SPARE_BYTES
    loaded = _read_collections(file, [base + address for address in addresses.tolist()], most_bytes)
    if loaded is None:
        return None
    places = _find_objects(loaded, collections, references["index"][rows].astype(np.int64), sizes[rows])
    if places is None:
        return None
    offsets = offsets_of(sizes)
    values = np.empty(offsets[-1], np.uint8)
    copy_runs(loaded.values, places + _OBJECT.size, values, offsets[rows], sizes[rows])
    return Ragged(values, offsets)


def _read_collections(file: io.BufferedReader, starts: list[int], most_bytes: int) -> Ragged | None:
    """The bytes of each collection, unless together they are too many."""
    file_size = file.seek(0, io.SEEK_END)
    sizes = []
    for start in starts:
        if start + _COLLECTION.size > file_size:
            return None
        file.seek(start)
        signature, size = _COLLECTION.unpack(file.read(_COLLECTION.size))
        if signature != _SIGNATURE or size % _ALIGNMENT or start + size > file_size:
            return None
        sizes.append(size)
    if sum(sizes) > most_bytes:
        return None
    loaded = Ragged(np.empty(sum(sizes), np.uint8), offsets_of(np.array(sizes)))
    for start, target in zip(starts, loaded.rows()):
        file.seek(start)
        if file.readinto(target.data) != len(target):
            return None
    return loaded


def _find_objects(
    loaded: Ragged, collections: np.ndarray, indexes: np.ndarray, sizes: np.ndarray
) -> np.ndarray | None:
    """Where each object begins in `loaded`. They are given in the order of their collections and indexes.

    An object nearly always lies right behind the one with the index before. So only the first of each run of
    indexes is searched for, and the others are checked to be where that puts them.
    """
    begins_run = np.ones(len(indexes), bool)
    begins_run[1:] = (np.diff(collections) != 0) | (np.diff(indexes) != 1)
    firsts = np.flatnonzero(begins_run)
    first_places = []
    searched, place_of = -1, {}
    for collection, index in zip(collections[firsts].tolist(), indexes[firsts].tolist()):
        start, stop = loaded.offsets[collection : collection + 2].tolist()
        if index > 1 and collection != searched:
            searched, place_of = collection, _list_objects(loaded.values.data, start, stop)
        first_places.append(place_of.get(index, stop) if index > 1 else start + _COLLECTION.size)
    steps = offsets_of(_OBJECT.size + round_up(sizes, _ALIGNMENT))[:-1]
    places = steps + (np.array(first_places) - steps[firsts])[np.cumsum(begins_run) - 1]
    if (places + _OBJECT.size + sizes > loaded.offsets[collections + 1]).any():
        return None
    stated_indexes = loaded.values.view("<u2")[places // 2]
    stated_sizes = loaded.values.view("<i8")[places // 8 + 1]
    is_sound = indexes.all() and (stated_indexes == indexes).all() and (stated_sizes == sizes).all()
    return places if is_sound else None


def _list_objects(data: memoryview, start: int, stop: int) -> dict[int, int]:
    """The place of each object of the collection between `start` and `stop`, by its index."""
    places = {}
    place = start + _COLLECTION.size
    while place + _OBJECT.size <= stop:
        index, size = _OBJECT.unpack_from(data, place)
        if index == 0:  # the free space at the end
            break
        places[index] = place
        place += _OBJECT.size + round_up(size, _ALIGNMENT)
    return places
