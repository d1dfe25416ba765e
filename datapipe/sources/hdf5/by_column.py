"""A sparse matrix read across its stored order, such as the rows of a CSC matrix, in bounded memory."""

from collections.abc import Iterator

import h5py
import numpy as np

from datapipe._core.ragged import offsets_of
from datapipe.sources.hdf5 import conventions
from datapipe.sources.hdf5.readable import check_readable
from datapipe.sources.values.findings import Unsuitable

_SCANNED_AT_ONCE = 1 << 22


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
            raise Unsuitable("is not part of a sparse matrix with indices and a shape", "Leave out axis")
        check_readable(self._indices, path)
        sizes.remove(len(pointers) - 1)
        if values == self._indices and len(pointers) - 2 > np.iinfo(values.dtype).max:
            self.dtype = np.dtype(np.int64)
        counts = np.zeros(sizes[0], np.int64)
        for _, indices in self._scan():
            if indices.min() < 0 or indices.max() >= len(counts):
                raise Unsuitable(f"has indices outside its {len(counts):,} records", "Mend the file")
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
