"""Finds out whether a column's values are discrete: whole numbers, points of a grid, or a few levels.

A density on such values has no bound, and samples between them would be easy to tell from real ones.
"""

import math
from typing import NamedTuple

import numpy as np

_MOST_STEPS = 1 << 20
# How far from a point a value may lie, in steps.
_TOLERANCE = 0.01
# Fewer values can lie on a grid by chance. That so many whole numbers are all even, say, has a chance of 1 in 1,000.
_FEWEST_POINTS = 11
_MOST_LEVELS, _MOST_SHORT_COUNT = 64, 8
# A value that is found so often is no accident.
_OFTEN = 5


class Grid(NamedTuple):
    """The values `point + n * step` for all whole `n`."""

    step: float
    point: float

    @classmethod
    def through(cls, distinct: np.ndarray, step: float, point: float | None = None) -> "Grid | None":
        """The grid of this step that holds all the values, if there is one. It goes through 0 if it can."""
        values = distinct.astype(np.float64)
        allowed = _TOLERANCE + min(_resolution(distinct) / step, 0.1)
        for start in [0.0, float(values[np.abs(values).argmin()])] if point is None else [point]:
            places = (values - start) / step
            if np.abs(places - np.round(places)).max() <= allowed:
                return cls(step, start)
        return None

    def at_or_above(self, limit: float) -> float:
        """The first point from `limit` on. A limit that is a point but for rounding gives that point."""
        allowed = _TOLERANCE + min(_resolution(np.array([limit], np.float32)) / self.step, 0.1)
        place = math.ceil((limit - self.point) / self.step - allowed)
        return self.point + (place / (1 / self.step) if self.step < 1 else place * self.step)

    def at_or_below(self, limit: float) -> float:
        return 0.0 - Grid(self.step, -self.point).at_or_above(-limit)

    def first_positive(self) -> float:
        return self.at_or_above(2 * _TOLERANCE * self.step)


def grid_of(distinct: np.ndarray) -> Grid | None:
    """The coarsest grid that the values, which rise and are in their stored dtype, are seen to lie on."""
    values = distinct.astype(np.float64)
    # Very large floats are all whole.
    if distinct.dtype.kind != "f" or ((values == values.round()).all() and _resolution(distinct) <= 1):
        if len(values) < _FEWEST_POINTS:
            return Grid(1.0, 0.0)
        return Grid.through(distinct, float(np.gcd.reduce(np.diff(values).astype(np.uint64))) or 1.0)
    if len(values) < _FEWEST_POINTS:
        return None
    gaps = np.diff(values)
    step = gaps.min()
    if step < 8 * _resolution(distinct) or gaps.sum() > _MOST_STEPS * step:
        return None
    # Each estimate is good enough to count the steps in longer gaps, which give a better one.
    for most in (1.5, 4.5, 32, 1024, math.inf):
        short = gaps[gaps < most * step]
        step = short.sum() / np.round(short / step).sum()
    # Values that were rounded to some decimals get just those.
    decimal = float(f"{step:.3g}")
    return Grid.through(distinct, decimal if math.isclose(decimal, step, rel_tol=1e-5) else float(step))


def has_levels(distinct: np.ndarray, counts: np.ndarray, grid: Grid | None) -> bool:
    """Whether new records will hold the same few values, as with a charge or a particle's code, and no others."""
    if len(distinct) > _MOST_LEVELS or len(np.unique(distinct.astype(np.float32))) < len(distinct):
        return False
    # The share of values that are found once is about that of new values to come. Without the commonest, which may
    # be the zero of a cell that is seldom hit, that must be small.
    if np.sum(counts == 1) > 0.1 * (counts.sum() - counts.max()):
        return False
    return grid is None or not _is_count(distinct, counts, grid)


def _is_count(distinct: np.ndarray, counts: np.ndarray, grid: Grid) -> bool:
    """Whether the values fill a stretch of the grid, and peter out at an end of it."""
    gaps = np.round(np.diff(distinct.astype(np.float64)) / grid.step)
    skips = (gaps > 1) & (np.minimum(counts[1:], counts[:-1]) >= _OFTEN)
    return len(distinct) > _MOST_SHORT_COUNT and not skips.any() and min(counts[0], counts[-1]) < _OFTEN


def _resolution(distinct: np.ndarray) -> float:
    """The spacing of their dtype at the largest of the values."""
    return float(np.spacing(np.abs(distinct).max())) if distinct.dtype.kind == "f" else 0.0
