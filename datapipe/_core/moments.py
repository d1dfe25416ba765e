"""What statistics are made from, in a form in which those of several sets of values can be joined.

Each set keeps its own mean and its squared deviations from that, which stays exact far from zero.
"""

import math

import numpy as np

MOMENTS = np.dtype(
    [("count", "<i8"), ("non_finite", "<i8"), *((name, "<f8") for name in ("mean", "squares", "min", "max"))]
)
"""`count` is of the finite values that are not padding, which the last four describe."""

_CHUNK_VALUES = 1 << 18  # as float64, they stay in the processor's cache
_CHUNK_ROWS = 256  # the squares of so many bytes add up exactly in float32
_FOLDED_WIDTH = 2048


def no_moments(channels: int) -> np.ndarray:
    return np.full(channels, np.array((0, 0, 0, 0, np.inf, -np.inf), MOMENTS))


def real_values(shape: tuple[int, ...], sizes: np.ndarray) -> np.ndarray:
    """A mask of what is not padding, given `[rows, axes]`: the true sizes of each row's last axes."""
    real = np.ones(shape, bool)
    grids: tuple[np.ndarray, ...] = np.indices(shape[-sizes.shape[1] :], sparse=True)
    for axis, places in enumerate(grids):
        real &= places < sizes[:, axis].reshape(-1, *[1] * (len(shape) - 1))
    return real


class Sums:
    """Adds up rows of this shape, for each of their cells.

    NumPy's loops pay only along many neighbouring values. So narrow rows are laid side by side, and each column of
    that has sums of its own. They are of the distances from the column's first finite values.
    """

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        cells = math.prod(shape)
        width = max(_FOLDED_WIDTH // cells, 1) * cells
        self._count, self._non_finite = np.zeros((2, width), np.int64)
        self._origin, self._sum, self._squares = np.zeros((3, width))
        self._min, self._max = np.full(width, np.inf), np.full(width, -np.inf)

    def add(self, values: np.ndarray, real: np.ndarray | None = None) -> None:
        """Takes any number of rows, always of one dtype. `real` is false on padding."""
        width = len(self._count)
        values, real = values.reshape(-1), None if real is None else real.reshape(-1)
        whole = len(values) - len(values) % width
        for span, shape in ((slice(whole), (-1, width)), (slice(whole, None), (1, -1))):
            table = values[span].reshape(shape)
            step = _CHUNK_VALUES // min(max(len(table), 1), _CHUNK_ROWS)
            for top in range(0, len(table), _CHUNK_ROWS):
                for left in range(0, table.shape[1], step):
                    chunk = slice(top, top + _CHUNK_ROWS), slice(left, min(left + step, table.shape[1]))
                    mask = None if real is None else real[span].reshape(shape)[chunk]
                    self._add_chunk(chunk[1], table[chunk], mask)

    def _add_chunk(self, columns: slice, values: np.ndarray, real: np.ndarray | None) -> None:
        is_fine = values.itemsize > 2  # coarser numbers add up well enough from 0
        numbers: np.ndarray = values.astype(np.float32 if values.itemsize == 1 else np.float64)
        if values.dtype == np.float16:  # which NumPy compares one by one
            values = numbers
        low, high = values.min(axis=0), values.max(axis=0)
        count, left_out = len(values), None
        if real is not None or not (np.isfinite(low).all() and np.isfinite(high).all()):
            left_out = ~np.isfinite(numbers)
            self._non_finite[columns] += left_out.sum(axis=0)
            if real is not None:
                left_out |= ~real
            count -= left_out.sum(axis=0)
            np.putmask(numbers, left_out, np.nan)
            low, high = np.fmin.reduce(numbers), np.fmax.reduce(numbers)
            np.putmask(numbers, left_out, 0)
        with np.errstate(over="ignore", invalid="ignore"):  # near the end of float64 the spread is infinite
            if is_fine:
                if not self._count[columns].all():
                    first_mean = numbers.sum(axis=0) / np.maximum(count, 1)
                    np.copyto(self._origin[columns], first_mean, where=self._count[columns] == 0)
                numbers -= self._origin[columns]
                if left_out is not None:
                    np.putmask(numbers, left_out, 0)
            self._sum[columns] += numbers.sum(axis=0)
            self._squares[columns] += np.einsum("ij,ij->j", numbers, numbers)
        self._count[columns] += count
        np.fmin(self._min[columns], low, out=self._min[columns])
        np.fmax(self._max[columns], high, out=self._max[columns])

    def moments(self, axis: int = -1) -> np.ndarray:
        """For each channel. `axis` counts from the end of the shape, and without any there is one channel."""
        cells = np.zeros(len(self._count), MOMENTS)
        cells["count"], cells["non_finite"] = self._count, self._non_finite
        cells["min"], cells["max"] = self._min, self._max
        with np.errstate(over="ignore", invalid="ignore"):
            shift = self._sum / np.maximum(self._count, 1)
            cells["mean"] = self._origin + shift
            cells["squares"] = np.maximum(self._squares - shift * self._sum, 0)
        shape = self._shape or (1,)
        return joined(np.moveaxis(cells.reshape(-1, *shape), axis, -1).reshape(-1, shape[axis]))


def joined(sets: np.ndarray) -> np.ndarray:
    """From `[sets, channels]` to `[channels]`."""
    moments = np.zeros(sets.shape[1], MOMENTS)
    counts, means = sets["count"], sets["mean"]
    moments["count"], moments["non_finite"] = counts.sum(axis=0), sets["non_finite"].sum(axis=0)
    moments["min"], moments["max"] = sets["min"].min(axis=0), sets["max"].max(axis=0)
    with np.errstate(over="ignore", invalid="ignore"):
        mean = (means * counts).sum(axis=0) / np.maximum(moments["count"], 1)
        # Rounding must not give a constant channel a spread, by which `Normalize` would divide.
        is_constant = moments["min"] == moments["max"]
        squares = (sets["squares"] + counts * np.square(means - mean)).sum(axis=0)
    moments["mean"] = np.where(is_constant, moments["min"], mean)
    moments["squares"] = np.where(is_constant, 0, np.where(np.isnan(squares), np.inf, squares))
    return moments
