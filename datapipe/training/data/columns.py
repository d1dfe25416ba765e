"""Chooses from the data how each column is made into well-behaved real numbers. `preprocessor` applies that.

A column is one value of a vector, or one channel of a sequence or an image.
"""

import collections
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from datapipe._core.checks import did_you_mean
from datapipe._core.notices import printable
from datapipe.errors import UsageError
from datapipe.training.data.grids import Grid, grid_of, has_levels

PLAIN = "none"
POSITIVE = "positive"
BOUNDED = "bounded"
HEAVY_TAILED = "heavy-tailed"
SPARSE = "sparse"
SIGNED_SPARSE = "signed-sparse"
CONSTANT = "constant"
LEVELS = "levels"
CHOICES = ("auto", PLAIN, POSITIVE, BOUNDED, HEAVY_TAILED, SPARSE)
TREATMENTS = (
    f"levels; or one of {', '.join(CHOICES)} and bounded:LOW:HIGH; or one of whole, grid:STEP and continuous; or "
    "one of each, with a comma between"
)

# An end of the range is a bound if its outermost values lie within this share of the interquartile range.
_EDGE_VALUES, _EDGE_WIDTH, _FEWEST_FOR_EDGES = 10, 0.1, 200
# The central 99.8% of a normal distribution span 4.6 interquartile ranges, and its standard deviation is 0.74.
_HEAVY_SPAN, _HEAVY_DEVIATION = 8.0, 1.5
_FEWEST_FOR_THRESHOLD = 30
_MOST_ASKED_LEVELS = 256
_MOST_LISTED_COLUMNS, _MOST_LISTED_LEVELS, _MOST_LISTED_RUNS = 32, 8, 12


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
    | levels | each level is spread over the stretch of a normal distribution that has its share |

    Attributes:
        low: The smallest value that a sample may have, apart from a sparse column's zeros. None for no limit.
        high: The largest.
        step: The spacing of the values, if they lie on a grid as whole numbers do, or else 0.
        grid_point: A point of that grid.
        mean: Of the mapped values.
        deviation: Their standard deviation.
        correlation: In a sequence, that of each mapped value with the one before it.
        knots: Rising values of the map, between which it is stretched evenly.
        scores: For each knot, the point that as much of a normal distribution lies below as of the column.
        levels: All the values of a column of levels, rising.
        shares: How much of the column each level is.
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
    levels: list[float] = field(default_factory=list)
    shares: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Treatment:
    """What the user asks for a column.

    Attributes:
        kind: One of `CHOICES`, or "levels".
        bounds: Limits that all values are known to keep.
        step: Of the grid, 0 for none, or None to take it from the data.
        point: A point of that grid, or None to take it from the data.
        option: The flag that asked for it, for messages.
    """

    kind: str = "auto"
    bounds: Sequence[float] | None = None
    step: float | None = None
    point: float | None = None
    option: str = "--preprocess"

    @classmethod
    def parse(cls, name: str, text: str) -> "Treatment":
        """From the words of `--column`, such as "positive,whole" or "bounded:0:1"."""
        option = f"--column {name}={text}"
        found: list[dict[str, Any]] = []
        for part in text.split(","):
            word, *rest = part.strip().split(":")
            try:
                numbers = [float(number) for number in rest]
            except ValueError:
                numbers = [math.nan]
            if word in (*CHOICES, LEVELS) and not numbers:
                found.append({"kind": word})
            elif word == BOUNDED and len(numbers) == 2 and -math.inf < numbers[0] < numbers[1] < math.inf:
                found.append({"kind": word, "bounds": numbers})
            elif word == "whole" and not numbers:
                found.append({"step": 1.0, "point": 0.0})
            elif word == "continuous" and not numbers:
                found.append({"step": 0.0})
            elif word == "grid" and len(numbers) == 1 and 0 < numbers[0] < math.inf:
                found.append({"step": numbers[0]})
            else:
                raise UsageError(f"{option}: {part!r} is no treatment. Use {TREATMENTS}.")
        keywords = {key: value for part in found for key, value in part.items()}
        if len(keywords) < sum(map(len, found)) or (keywords.get("kind") == LEVELS and len(found) > 1):
            raise UsageError(f"{option}: these do not go together. Use {TREATMENTS}.")
        return cls(**keywords, option=option)


def choose_columns(
    values: np.ndarray,
    field: str,
    choice: str = "auto",
    bounds: Sequence[float] | None = None,
    overrides: Mapping[str, str] | None = None,
    names: Sequence[str] | None = None,
) -> list[Column]:
    """A map for each column of `values`, `[positions, columns]`, which is still to be standardised.

    Args:
        values: In their stored dtype.
        field: Their name, for messages.
        choice: One of `CHOICES`.
        bounds: Limits that the user knows all values to keep.
        overrides: The words of `--column`, by a column's name or number. They replace `choice` and `bounds`.
        names: Of the columns, if they have any.
    """
    if bounds and choice not in ("auto", BOUNDED):
        raise UsageError(f"--bounds does not go with --preprocess {choice}. Leave one of them out.")
    treatments = [Treatment(choice, bounds, 0.0 if choice == PLAIN else None)] * values.shape[1]
    for name, text in (overrides or {}).items():
        treatments[_place_of(name, names, len(treatments), field)] = Treatment.parse(name, text)
    # Many cells of a detector have too few hits to show the threshold and the grid that all of them share.
    smallest = float(values.min(where=values > 0, initial=values.max()))
    common_grid = grid_of(np.unique(values))
    columns = []
    for name, treatment, own in zip(column_names(field, names, len(treatments)), treatments, values.T):
        _check_treatment(own, name, treatment)
        columns.append(_column(np.sort(own), name, treatment, smallest, common_grid))
    return columns


def column_names(field: str, names: Sequence[str] | None, count: int) -> list[str]:
    """What messages and plots call each column."""
    if names:
        return [printable(name) for name in names]
    return [field] if count == 1 else [f"{field}[{place}]" for place in range(count)]


def describe_columns(columns: Sequence[Column], names: Sequence[str]) -> list[str]:
    """A line for each column; or, if there are many, for each treatment with the numbers of its columns."""
    if len(columns) <= _MOST_LISTED_COLUMNS:
        width = max(map(len, names))
        return [f"{name:{width}}  {_words(column) + _limits(column)}" for name, column in zip(names, columns)]
    places = collections.defaultdict(list)
    for place, column in enumerate(columns):
        places[_words(column)].append(place)
    return [f"{len(own):,} {words}: {_runs(own)}" for words, own in places.items()]


def _words(column: Column) -> str:
    kind = "plain" if column.kind == PLAIN else column.kind
    if column.step == 1 and column.grid_point.is_integer():
        return f"{kind}, whole numbers"
    return f"{kind}, on a grid of {column.step:.6g}" if column.step else kind


def _limits(column: Column) -> str:
    if column.kind == CONSTANT:
        return f" {column.low:g}"
    if column.kind == LEVELS and len(column.levels) <= _MOST_LISTED_LEVELS:
        return " " + ", ".join(f"{level:.7g}" for level in column.levels)
    words = f", {len(column.levels)} of them" if column.kind == LEVELS else ""
    limits = [
        f"{word} {limit:g}"
        for word, limit in (("from", column.low), ("up to", column.high))
        if limit is not None
    ]
    return f"{words}, {'0 or ' * (column.kind == SPARSE)}{' '.join(limits)}" if limits else words


def _runs(places: list[int]) -> str:
    """Words such as "0-3, 7"."""
    runs = np.split(places, np.flatnonzero(np.diff(places) > 1) + 1)
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs[:_MOST_LISTED_RUNS]]
    return ", ".join(words) + " and more" * (len(runs) > _MOST_LISTED_RUNS)


def _place_of(name: str, names: Sequence[str] | None, count: int, field: str) -> int:
    """A column goes by its number, and by what `describe_columns` calls it."""
    known = list(names or column_names(field, None, count))
    if name in known:
        return known.index(name)
    if name.isdecimal() and int(name) < count:
        return int(name)
    raise UsageError(
        f"--column {name}: {field} has no such column.{did_you_mean(name, names or [])} Give "
        f"{'a name of one, or ' if names else ''}a number from 0 to {count - 1}."
    )


def _check_treatment(values: np.ndarray, name: str, treatment: Treatment) -> None:
    low, high, bounds = float(values.min()), float(values.max()), treatment.bounds
    for_all = treatment.option == Treatment.option
    if treatment.kind == POSITIVE and low <= 0:
        remedy = f"{'--preprocess ' * for_all}{SPARSE if low == 0 else 'auto'}"
        raise UsageError(f"{name} holds {low:g}, which is not positive. Use {remedy}.")
    if bounds and (np.float32(low) < np.float32(bounds[0]) or np.float32(high) > np.float32(bounds[1])):
        option = f"--bounds {bounds[0]:g} {bounds[1]:g}" if for_all else treatment.option
        raise UsageError(f"{name} runs from {low:g} to {high:g}, beyond {option}. Widen the bounds.")
    if treatment.kind == LEVELS and len(np.unique(values)) > _MOST_ASKED_LEVELS:
        raise UsageError(
            f"{treatment.option}: {name} has {len(np.unique(values)):,} different values, and the most levels are "
            f"{_MOST_ASKED_LEVELS}. Use whole or grid:STEP."
        )


def _column(
    ordered: np.ndarray, name: str, treatment: Treatment, smallest: float, common_grid: Grid | None
) -> Column:
    distinct, counts = np.unique(ordered, return_counts=True)
    least, most = float(ordered[0]), float(ordered[-1])
    if least == most:
        return Column(CONSTANT, least, most, scale=abs(least) or abs(smallest) or 1.0)
    if treatment.step:
        grid = Grid.through(distinct, treatment.step, treatment.point)
        if grid is None:
            raise UsageError(f"{treatment.option}: not all values of {name} lie on that grid. Use auto.")
    elif treatment.step == 0:
        grid = Grid(1.0, 0.0) if ordered.dtype.kind != "f" else None
    else:
        grid = grid_of(distinct) or common_grid
    unasked = (treatment.kind, treatment.bounds, treatment.step) == ("auto", None, None)
    if treatment.kind == LEVELS or (unasked and has_levels(distinct, counts, grid)):
        levels, shares = distinct.astype(np.float64).tolist(), (counts / len(ordered)).tolist()
        return Column(LEVELS, least, most, scale=float(np.diff(levels).min()), levels=levels, shares=shares)

    hits = ordered[ordered > 0]
    if len(hits) >= _FEWEST_FOR_THRESHOLD:
        smallest = float(hits[0])
    if grid is not None:
        smallest = max(smallest, grid.first_positive())
    column = _mapped_column(ordered.astype(np.float64), treatment.kind, treatment.bounds, smallest, grid)
    if grid is None:
        return column
    low = None if column.low is None else grid.at_or_above(column.low)
    high = None if column.high is None else grid.at_or_below(column.high)
    return replace(column, low=low, high=high, step=grid.step, grid_point=grid.point)


def _mapped_column(
    ordered: np.ndarray, choice: str, bounds: Sequence[float] | None, smallest: float, grid: Grid | None
) -> Column:
    step = 0.0 if grid is None else grid.step
    least, most = float(ordered[0]), float(ordered[-1])
    median, spread = float(np.median(ordered)), _spread(ordered)
    if choice in (PLAIN, HEAVY_TAILED):
        return Column(choice, origin=median, scale=spread)
    if choice == POSITIVE:
        return _positive(ordered, grid)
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
        return _positive(ordered, grid)
    if low is None and least >= 0:
        # So far from zero a logarithm would not help, but samples must still not be negative.
        return _unbounded(ordered, low=_positive(ordered, grid).low, high=high)
    if low is not None:
        return Column(POSITIVE, low, origin=low - max(spread / 100, step), scale=spread)
    return _unbounded(ordered, low, high)


def _positive(ordered: np.ndarray, grid: Grid | None) -> Column:
    least, median = float(ordered[0]), float(np.median(ordered))
    if grid is not None:
        low = min(grid.first_positive(), least)
        return Column(POSITIVE, low, origin=min(low - grid.step, 0.0), scale=median)
    return Column(POSITIVE, max(least / 1000, float(np.finfo(np.float32).tiny)), scale=median)


def _bounded(low: float, high: float) -> Column:
    return Column(BOUNDED, low, high, scale=(high - low) * 1e-4)


def _unbounded(ordered: np.ndarray, low: float | None, high: float | None) -> Column:
    first, median, last = np.quantile(ordered, [0.001, 0.5, 0.999]).tolist()
    spread = _spread(ordered)
    # A few wild values would rule the standard deviation, and so squeeze all others together.
    heavy = last - first > _HEAVY_SPAN * spread or ordered.std() > _HEAVY_DEVIATION * spread
    return Column(HEAVY_TAILED if heavy else PLAIN, low, high, median, spread)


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
