"""Reading rows in order, so that each chunk is decompressed about once, and a sparse matrix across its stored order."""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import deflate
import h5py
import numpy as np

from datapipe._core.ragged import offsets_of, round_up
from datapipe.sources.file_reader import FileLimits
from datapipe.sources.hdf5 import conventions
from datapipe.sources.hdf5.readable import check_readable, filters_of
from datapipe.sources.values import BadRecord
from datapipe.storage import is_remote, open_binary

_GZIP, _SHUFFLE = h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE
_SCANNED_AT_ONCE = 1 << 22


class RowReader:
    """Reads ranges along one axis of a dataset or an array, and moves that axis to the front.

    Attributes:
        band_rows: the rows that share their compressed chunks, or as many of them as memory allows.
        band_bytes: their decompressed size; 0 if nothing is compressed.
        passes: how often each chunk must be decompressed.
    """

    def __init__(self, data: Any, path: str, axis: int, limits: FileLimits) -> None:
        self.data, self._path, self._axis = data, path, axis
        self.count = data.shape[axis]
        self.row_shape = data.shape[:axis] + data.shape[axis + 1 :]
        self.row_bytes = math.prod(self.row_shape) * data.dtype.itemsize
        self._chunks = getattr(data, "chunks", None)
        self._filters = filters_of(data) if self._chunks else []
        self._has_readable_chunks = bool(self._chunks) and self._can_read_chunks()
        self.band_rows, self.band_bytes, self.passes = 1, 0, 1
        self._direct = False
        # Variable-length values lie outside the chunks, so a band of them has no bound on its size.
        if self._chunks and self._filters and not data.dtype.hasobject:
            chunk_bytes = math.prod(self._chunks) * data.dtype.itemsize
            rows = min(self._chunks[axis], max(self.count, 1))
            self.passes = max(-(-rows * self.row_bytes // max(limits.band_bytes, chunk_bytes)), 1)
            self.hold(-(-rows // self.passes))
            is_large = chunk_bytes >= limits.direct_chunk_bytes
            self._direct = self._has_readable_chunks and is_large and _is_stored_as_numpy_would(data)
        self._held_from, self._held = 0, np.empty(0)

    def _can_read_chunks(self) -> bool:
        """Whether chunks can be taken from the file and decoded here."""
        codes = {code for code, *_ in self._filters}
        # HDF5 may leave the chunks at the edges unfiltered. With gzip that shows, and with shuffle alone it does not.
        if codes not in (set(), {_GZIP}, {_GZIP, _SHUFFLE}):
            return False
        # Where no chunk was ever written, h5py asks for a chunk's size and allocates whatever it finds.
        return self.data.id.get_space_status() != h5py.h5d.SPACE_STATUS_NOT_ALLOCATED

    def hold(self, rows: int) -> None:
        """Reads in bands of so many rows."""
        self.band_rows, self.band_bytes = rows, rows * self.row_bytes

    def read(self, start: int, stop: int, limit: int | None = None) -> np.ndarray:
        """Rows from `start` to `stop`. The rest of their last band, up to `limit`, is kept for the next call."""
        first, end = self._held_from, self._held_from + len(self._held)
        if first <= start < stop <= end:
            return self._held[start - first : stop - first]
        ahead = min(round_up(stop, self.band_rows), self.count if limit is None else limit)
        resume = end if first <= start < end else start
        kept = self._held[start - first :].copy() if resume > start else None
        self._held = np.empty(0)  # so that two bands are never in memory
        self._held_from, self._held = resume, self._fetch(resume, max(ahead, stop))
        wanted = self._held[: stop - resume]
        return wanted if kept is None else np.concatenate([kept, wanted], dtype=wanted.dtype)

    def _fetch(self, start: int, stop: int) -> np.ndarray:
        block = self._inflate_rows(start, stop) if self._direct and stop > start else None
        if block is None:
            try:
                block = self.data[(slice(None),) * self._axis + (slice(start, stop),)]
            except ValueError as error:
                block = self._around_empty_runs(start, stop, error)
        return np.moveaxis(block, self._axis, 0)

    def _around_empty_runs(self, start: int, stop: int, error: ValueError) -> np.ndarray:
        """h5py cannot read an empty run of compound values or of characters."""
        lengths = self.run_lengths(start, stop)
        if lengths is None or lengths.all():
            raise OSError(str(error)) from error
        block = np.empty(stop - start, self.data.dtype)
        for row, length in enumerate(lengths.tolist()):
            block[row] = self.data[start + row] if length else np.empty(0, h5py.check_vlen_dtype(block.dtype))
        return block

    def _inflate_rows(self, start: int, stop: int) -> np.ndarray | None:
        """libdeflate is several times as fast as the zlib inside HDF5."""
        assert self._chunks
        spans = [(0, size) for size in self.data.shape]
        spans[self._axis] = (start, stop)
        block = np.empty([high - low for low, high in spans], self.data.dtype)
        grid = [range(low // size * size, high, size) for (low, high), size in zip(spans, self._chunks)]
        for corner in itertools.product(*grid):
            chunk = self._chunk(corner, block.itemsize)
            if chunk is None:
                return None
            inside, target = [], []
            for at, size, (low, high) in zip(corner, self._chunks, spans):
                begin, end = max(at, low), min(at + size, high)
                inside.append(slice(begin - at, end - at))
                target.append(slice(begin - low, end - low))
            block[tuple(target)] = chunk.view(block.dtype).reshape(self._chunks)[tuple(inside)]
        return block

    def _chunk(self, corner: tuple[int, ...], item_bytes: int) -> np.ndarray | None:
        """A chunk's bytes. None leaves it to HDF5, which knows fill values and explains damage."""
        size = math.prod(self._chunks or ()) * item_bytes
        try:
            skipped, data = self.data.id.read_direct_chunk(corner)
            for number, (code, _, parameters, _) in reversed(list(enumerate(self._filters))):
                if skipped >> number & 1:
                    continue
                if code == _GZIP:
                    data = deflate.zlib_decompress(data, size)
                elif parameters[0] > 1:
                    data = _unshuffle(np.frombuffer(data, np.uint8), parameters[0])
        except (OSError, RuntimeError, ValueError, IndexError, deflate.DeflateError):
            return None
        return np.frombuffer(data, np.uint8) if len(data) == size else None

    def run_lengths(self, start: int, stop: int) -> np.ndarray | None:
        """The lengths of variable-length rows, without reading them; None where the storage hides them.

        h5py has no call for this, and without it nothing would bound a slab's memory. In place of each row, a
        dataset holds its length in 4 bytes, an address, and an index in 4 bytes.
        """
        data = self.data
        if not isinstance(data, h5py.Dataset) or data.ndim != 1 or h5py.check_vlen_dtype(data.dtype) is None:
            return None
        width = 4 + data.file.id.get_create_plist().get_sizes()[0] + 4
        if self._chunks and self._has_readable_chunks:
            rows = self._chunks[0]
            chunks = [self._chunk((at,), width) for at in range(start // rows * rows, stop, rows)]
            if any(chunk is None for chunk in chunks):
                return None
            raw = b"".join(chunk.data for chunk in chunks if chunk is not None)[start % rows * width :]
        elif not self._chunks and data.id.get_storage_size() and data.id.get_offset() is not None:
            # Without storage, the offset is that of the byte before the end of a user block.
            try:
                with open_binary(self._path if is_remote(self._path) else data.file.filename) as file:
                    file.seek(data.id.get_offset() + start * width)
                    raw = file.read((stop - start) * width)
            except OSError:  # HDF5's own reading tells a failing store from a damaged file
                return None
        else:
            return None
        if len(raw) < (stop - start) * width:
            return None
        return np.ndarray(stop - start, "<u4", raw, strides=(width,)).astype(np.int64)


def _is_stored_as_numpy_would(data: h5py.Dataset) -> bool:
    return data.dtype.kind in "biuf" and data.id.get_type() == h5py.h5t.py_create(data.dtype, logical=True)


def _unshuffle(data: np.ndarray, item_bytes: int) -> np.ndarray:
    planes = data.reshape(item_bytes, -1)
    items = np.empty(planes.shape[::-1], np.uint8)
    for byte, plane in enumerate(planes):
        items[:, byte] = plane
    return items.reshape(-1)


class TransposedValues:
    """`data` or `indices` as the other sparse layout would hold it. Each slice scans all indices once.

    Attributes:
        offsets: where each record begins among these values.
    """

    def __init__(self, values: h5py.Dataset, pointers: h5py.Dataset, path: str) -> None:
        self._values, self._pointers = values, pointers[()].astype(np.int64)
        self._indices = pointers.parent.get("indices")
        self.shape, self.dtype = values.shape, values.dtype
        sizes = list(conventions.matrix_shape(pointers.parent))
        is_sound = self._pointers[0] == 0 and (np.diff(self._pointers) >= 0).all()
        if (
            not is_sound
            or getattr(self._indices, "shape", None) != values.shape
            or len(pointers) - 1 not in sizes
        ):
            raise BadRecord("it is not part of a sparse matrix with indices and a shape", "Leave out axis")
        check_readable(self._indices, path)
        sizes.remove(len(pointers) - 1)
        if values == self._indices and len(pointers) - 2 > np.iinfo(values.dtype).max:
            self.dtype = np.dtype(np.int64)
        counts = np.zeros(sizes[0], np.int64)
        for _, indices in self._scan():
            if indices.min() < 0 or indices.max() >= len(counts):
                raise BadRecord(f"it has indices outside its {len(counts):,} records", "Mend the file")
            counts += np.bincount(indices.astype(np.int64), minlength=len(counts))
        self.offsets = offsets_of(counts)

    def _scan(self) -> Iterator[tuple[int, np.ndarray]]:
        for start in range(0, len(self._indices), _SCANNED_AT_ONCE):
            yield start, self._indices[start : start + _SCANNED_AT_ONCE]

    def __getitem__(self, selection: tuple[slice]) -> np.ndarray:
        start, stop = selection[0].start, selection[0].stop
        first = int(self.offsets.searchsorted(start, side="right")) - 1
        end = int(self.offsets.searchsorted(stop))
        records, values = [np.zeros(0, self._indices.dtype)], [np.zeros(0, self.dtype)]
        for at, indices in self._scan():
            chosen = np.flatnonzero((indices >= first) & (indices < end))
            records.append(indices[chosen])
            if self._values == self._indices:
                # Across the stored order, a value's index is the run that it was stored in.
                values.append((self._pointers.searchsorted(at + chosen, side="right") - 1).astype(self.dtype))
            else:
                values.append(self._values[at : at + len(indices)][chosen])
        ordered = np.concatenate(values)[np.argsort(np.concatenate(records), kind="stable")]
        return ordered[start - self.offsets[first] : stop - self.offsets[first]]
