"""Chooses from the data how each column is made into well-behaved real numbers. `preprocessor` applies that.

A column is one value of a vector, or one channel of a sequence or an image.
"""

import collections
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from datapipe.errors import UsageError

PLAIN = "none"
POSITIVE = "positive"
BOUNDED = "bounded"
HEAVY_TAILED = "heavy-tailed"
SPARSE = "sparse"
SIGNED_SPARSE = "signed-sparse"
CONSTANT = "constant"
CHOICES = ("auto", PLAIN, POSITIVE, BOUNDED, HEAVY_TAILED, SPARSE)

# An end of the range is a bound if its outermost values lie within this share of the interquartile range.
_EDGE_VALUES, _EDGE_WIDTH, _FEWEST_FOR_EDGES = 10, 0.1, 200
# The central 99.8% of a normal distribution span 4.6 interquartile ranges.
_HEAVY_SPAN = 8.0
_MAX_GRID_POINTS = 1 << 20


@dataclass(frozen=True)
class Column:
    """An invertible map of one column's values `x`, followed by a standardisation.

    | kind | map |
    |---|---|
    | none | `x - origin` |
    | heavy-tailed | `asinh((x - origin) / scale)` |
    | positive | `log((x - origin) / scale)` |
    | bounded | `log(x - low + scale) - log(high - x + scale)` |
    | sparse | `log1p((x - low) / scale)`, then from `knots` to `scores`; zeros are spread below the first |
    | signed-sparse | `asinh(x / scale)` with a gap opened at 0, over which zeros are spread |
    | constant | noise |

    Attributes:
        low: The smallest value that a sample may have, apart from a sparse column's zeros. None for no limit.
        high: The largest.
        step: The spacing of the values, if they lie on a grid as whole numbers do, or else 0.
        grid_point: A point of that grid.
        mean: Of the mapped values.
        deviation: Their standard deviation.
        correlation: In a sequence, that of each mapped value with the one before it.
        knots: Of a sparse column: rising values of its logarithm, between which the density is about even.
        scores: For each knot, the point that as much of a normal distribution lies below as of the column.
    """

    kind: str
    low: float | None = None
    high: float | None = None
    origin: float = 0.0
    scale: float = 1.0
    step: float = 0.0
    grid_point: float = 0.0
    mean: float = 0.0
    deviation: float = 1.0
    correlation: float = 0.0
    knots: list[float] = field(default_factory=lambda: [0.0])
    scores: list[float] = field(default_factory=lambda: [0.0])


def choose_columns(
    values: np.ndarray, field: str, choice: str = "auto", bounds: Sequence[float] | None = None
) -> list[Column]:
    """A map for each column of `values`, `[positions, columns]`, which is still to be standardised.

    Args:
        values: In their stored dtype.
        field: Their name, for messages.
        choice: One of `CHOICES`.
        bounds: Limits that the user knows all values to keep.
    """
    _check_choice(values, field, choice, bounds)
    step, grid_point = 1.0, 0.0
    if values.dtype.kind == "f":
        step, grid_point = (0.0, 0.0) if choice == PLAIN else _grid_of(values)
    # A detector's threshold is the same for all cells, and most of them have too few hits to show it.
    smallest = float(values.min(where=values > 0, initial=values.max()))
    columns = []
    for place in range(values.shape[1]):
        ordered = np.sort(values[:, place]).astype(np.float64)
        column = _column(ordered, choice, bounds, smallest, step)
        if column.kind != CONSTANT:
            column = replace(column, step=step, grid_point=grid_point)
        columns.append(column)
    return columns


def describe_columns(columns: Sequence[Column]) -> str:
    """Words such as "38 sparse, 2 positive"."""
    counts = collections.Counter("plain" if column.kind == PLAIN else column.kind for column in columns)
    words = [f"{count:,} {kind}" for kind, count in counts.most_common()]
    step = max(column.step for column in columns)
    if step:
        words.append(f"in steps of {step:.6g}")
    return ", ".join(words)


def _check_choice(values: np.ndarray, field: str, choice: str, bounds: Sequence[float] | None) -> None:
    low, high = float(values.min()), float(values.max())
    if bounds and choice not in ("auto", BOUNDED):
        raise UsageError(f"--bounds does not go with --preprocess {choice}. Leave one of them out.")
    if choice == POSITIVE and low <= 0:
        remedy = SPARSE if low == 0 else "auto"
        raise UsageError(f"{field} holds {low:g}, which is not positive. Use --preprocess {remedy}.")
    if bounds and (np.float32(low) < np.float32(bounds[0]) or np.float32(high) > np.float32(bounds[1])):
        raise UsageError(
            f"{field} runs from {low:g} to {high:g}, beyond --bounds {bounds[0]:g} {bounds[1]:g}. Widen them."
        )


def _column(
    ordered: np.ndarray, choice: str, bounds: Sequence[float] | None, smallest: float, step: float
) -> Column:
    least, most = float(ordered[0]), float(ordered[-1])
    if least == most:
        return Column(CONSTANT, least, most, scale=abs(least) or abs(smallest) or 1.0)
    median, spread = float(np.median(ordered)), _spread(ordered)
    if choice in (PLAIN, HEAVY_TAILED):
        return Column(choice, origin=median, scale=spread)
    if choice == POSITIVE:
        return _positive(ordered, step)
    if choice == BOUNDED:
        return _bounded(*(bounds or (least, most)))

    low, high = bounds or _bounds_of(ordered)
    zeros = np.mean(ordered == 0)
    # On a grid, zero is a value like the others unless it stands out.
    often_zero = zeros > (0.2 if step else 0.01) or (least == 0 and not step)
    if choice == SPARSE or often_zero:
        scale = float(np.quantile(np.abs(ordered[ordered != 0]), 0.1))
        if least >= 0:
            return Column(SPARSE, smallest, high, scale=scale)
        return Column(SIGNED_SPARSE, low, high, scale=scale)
    if low is not None and high is not None:
        return _bounded(low, high)
    if least > 0 and np.quantile(ordered, 0.01) < median / 4:
        return _positive(ordered, step)
    if low is None and least >= 0:
        # So far from zero a logarithm would not help, but samples must still not be negative.
        return _unbounded(ordered, low=_positive(ordered, step).low, high=high)
    if low is not None:
        return Column(POSITIVE, low, origin=low - max(spread / 100, step), scale=spread)
    return _unbounded(ordered, low, high)


def _positive(ordered: np.ndarray, step: float) -> Column:
    least, median = float(ordered[0]), float(np.median(ordered))
    if step:
        low = least % step or min(step, least)
        return Column(POSITIVE, low, origin=min(low - step, 0.0), scale=median)
    return Column(POSITIVE, max(least / 1000, float(np.finfo(np.float32).tiny)), scale=median)


def _bounded(low: float, high: float) -> Column:
    return Column(BOUNDED, low, high, scale=(high - low) * 1e-4)


def _unbounded(ordered: np.ndarray, low: float | None, high: float | None) -> Column:
    first, median, last = np.quantile(ordered, [0.001, 0.5, 0.999]).tolist()
    spread = _spread(ordered)
    return Column(HEAVY_TAILED if last - first > _HEAVY_SPAN * spread else PLAIN, low, high, median, spread)


def _spread(ordered: np.ndarray) -> float:
    """The interquartile range, or the standard deviation where most values are equal."""
    first, third = np.quantile(ordered, [0.25, 0.75])
    return float(third - first or ordered.std())


def _bounds_of(ordered: np.ndarray) -> tuple[float | None, float | None]:
    """The limits that the values keep: those of a share or a cosine, or ends that they crowd against."""
    least, most = float(ordered[0]), float(ordered[-1])
    if least >= -1 and 0.9 < most <= 1 and (least >= 0 or least < -0.9):
        return (0.0 if least >= 0 else -1.0), 1.0
    if len(ordered) < _FEWEST_FOR_EDGES:
        return None, None
    width = _EDGE_WIDTH * _spread(ordered)
    low = least if ordered[_EDGE_VALUES] - least < width else None
    high = most if most - ordered[-1 - _EDGE_VALUES] < width else None
    return low, high


def _grid_of(values: np.ndarray) -> tuple[float, float]:
    """The step and a point of the grid that floats lie on, as scaled counts do, or zeros.

    A density on a grid has no bound, and samples between its points would be easy to tell from real values.
    """
    distinct = np.unique(values).astype(np.float64)
    if not 1 < len(distinct) <= values.size // 4:
        return 0.0, 0.0
    gaps = np.diff(distinct)
    steps = np.round(gaps / gaps[gaps < 1.5 * gaps.min()].mean()).sum()
    step = (distinct[-1] - distinct[0]) / steps
    places = (distinct - distinct[0]) / step
    if steps > _MAX_GRID_POINTS or np.abs(places - np.round(places)).max() > 0.01:
        return 0.0, 0.0
    return float(step), float(distinct[np.abs(distinct).argmin()])
