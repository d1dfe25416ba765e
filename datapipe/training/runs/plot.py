"""The picture of `datapipe evaluate --plot`: real records against generated ones."""

import math
import os
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure, SubFigure
from matplotlib.ticker import LogLocator

from datapipe.errors import UsageError
from datapipe.storage import locate, store_for
from datapipe.training.data.grids import has_levels
from datapipe.training.data.spec import SEQUENCE, DataSpec, picture
from datapipe.training.runs.evaluation import Pairs, kmer_shares, totals_of
from datapipe.training.runs.quantities import Quantity, columns_of, telling_pairs

_FORMATS = (".png", ".svg", ".pdf")
_STYLES: dict[str, dict[str, Any]] = {
    "real": {"color": "#3b78b0", "label": "real"},
    "generated": {"color": "#d9661f", "label": "generated", "linestyle": "--"},
}
_BINS, _CONDITION_BINS = 50, 10
_IMAGES, _SIGNALS, _STRIPS, _SHOWN_POSITIONS = 32, 4, 40, 400
_SHOWN_COLUMNS, _SHOWN_PAIRS, _SHOWN_POINTS, _SHOWN_LEVELS = 48, 6, 2500, 24
# The figure's width, and the height of a row of small panels, in inches.
_WIDTH, _ROW_HEIGHT, _PANELS_IN_ROW = 15, 2.3, 6

Sides = dict[str, Sequence[np.ndarray]]


def plot_format(path: str | os.PathLike[str]) -> str:
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _FORMATS:
        raise UsageError(
            f"{path}: cannot tell the format of the plot. End the name with {', '.join(_FORMATS)}."
        )
    return suffix[1:]


def write_comparison(
    path: str | os.PathLike[str],
    pairs: Pairs,
    derived: Sequence[Quantity],
    verdicts: np.ndarray | None,
    title: str,
) -> None:
    """Draws the derived quantities, and then a table's columns and their pairs, or an overview of other records.

    `verdicts` are from `classifier_verdicts`.
    """
    sections = _sections(pairs, derived, verdicts)
    heights = [_ROW_HEIGHT * section.rows + 0.4 for section in sections]
    figure = Figure(figsize=(_WIDTH, sum(heights) + 0.4), layout="constrained")
    figure.suptitle(title, fontsize="x-large", parse_math=False)
    parts = figure.subfigures(len(sections), squeeze=False, height_ratios=heights)[:, 0]
    for part, section in zip(parts, sections):
        part.suptitle(section.heading, x=0.005, horizontalalignment="left", fontweight="bold")
        section.draw(part)
    figure.axes[0].legend(frameon=False)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    target = locate(path)
    with store_for(target).create(target) as file:
        figure.savefig(file, format=plot_format(path), dpi=100)


class _Section(NamedTuple):
    heading: str
    rows: float
    draw: Callable[[SubFigure], None]


def _sections(pairs: Pairs, derived: Sequence[Quantity], verdicts: np.ndarray | None) -> list[_Section]:
    spec, sections = pairs.spec, []
    if derived:
        sections.append(_quantities_section("Derived quantities", derived, in_row=3))
    if not spec.is_table:
        return [*sections, _Section("Records", 3.3, lambda part: _draw_overview(part, pairs, examples=True))]
    columns = columns_of(pairs)
    shown = columns[:_SHOWN_COLUMNS]
    if spec.context_size or len(shown) < len(columns):
        sections.append(_Section("Records", 1.4, lambda part: _draw_overview(part, pairs, examples=False)))
    heading = "Each column" if len(shown) == len(columns) else f"{len(shown)} of the {len(columns):,} columns"
    sections.append(_quantities_section(f"{heading}, worst first", shown, _PANELS_IN_ROW))
    if verdicts is not None and len(shown) > 1:
        telling = telling_pairs(shown, verdicts, _SHOWN_PAIRS)
        heading = "The pairs that the classifier found most telling: real above, generated below"
        sections.append(_Section(heading, 2, lambda part: _draw_pairs(part, telling)))
    return sections


def _quantities_section(heading: str, quantities: Sequence[Quantity], in_row: int) -> _Section:
    in_row = min(in_row, max(len(quantities), 3))
    rows = math.ceil(len(quantities) / in_row)

    def draw(part: SubFigure) -> None:
        for place, quantity in enumerate(quantities):
            _draw_quantity(part.add_subplot(rows, in_row, place + 1), quantity)

    return _Section(
        f"{heading}. D is the Kolmogorov-Smirnov distance", rows * (1.3 if in_row == 3 else 1), draw
    )


def _draw_quantity(axes: Axes, quantity: Quantity) -> None:
    by_side, lines = quantity.finite, [f"{quantity.name}: D = {quantity.distance:.3f}"]
    levels, counts = np.unique(by_side["real"], return_counts=True)
    if 0 < len(levels) <= _SHOWN_LEVELS and has_levels(levels, counts, None):
        _draw_levels(axes, by_side, levels)
    else:
        zeros = [np.mean(values == 0) for values in (quantity.real, quantity.generated)]
        if max(zeros) > 0.01 and not (levels == levels.round()).all():
            lines.append("zeros: {:.1%} real, {:.1%} gen.".format(*zeros))
            by_side = {side: values[values != 0] for side, values in by_side.items()}
        if all(map(len, by_side.values())):
            _draw_histograms(
                axes, by_side, cut=0.005, bins=min(_BINS, max(math.isqrt(len(by_side["real"])), 10))
            )
    missing = [np.mean(~np.isfinite(values)) for values in (quantity.real, quantity.generated)]
    if any(missing):
        lines.append("not finite: {:.1%} real, {:.1%} gen.".format(*missing))
    axes.set_title("\n".join(lines), fontsize=9, parse_math=False)
    axes.set_ylabel("")


def _draw_levels(axes: Axes, by_side: dict[str, np.ndarray], levels: np.ndarray) -> None:
    """The share of each level that the real records have, and of all other values."""
    places = np.arange(len(levels) + 1)
    for (side, values), offset in zip(by_side.items(), (-0.2, 0.2)):
        counts = [*(np.sum(values == level) for level in levels), np.sum(~np.isin(values, levels))]
        shares = np.divide(counts, max(len(values), 1))
        axes.bar(places + offset, shares, 0.4, color=_STYLES[side]["color"], label=side)
    labels = [*(f"{level:g}" for level in levels), "other"]
    axes.set_xticks(places, labels, rotation=90 * (len(levels) > 5), fontsize="small")


def _draw_pairs(part: SubFigure, telling: Sequence[tuple[Quantity, Quantity]]) -> None:
    grid = part.add_gridspec(2, _PANELS_IN_ROW)
    for place, pair in enumerate(telling):
        above = part.add_subplot(grid[0, place])
        below = part.add_subplot(grid[1, place], sharex=above, sharey=above)
        x, y = map(_points_of, pair)
        for axes, side in ((above, "real"), (below, "generated")):
            axes.scatter(
                x[side], y[side], 3, _STYLES[side]["color"], alpha=0.5, linewidths=0, rasterized=True
            )
            axes.set_xlabel(pair[0].name, parse_math=False)
            axes.set_ylabel(pair[1].name, parse_math=False)
        above.set(xlim=_view_of(x["real"]), ylim=_view_of(y["real"]))


def _points_of(column: Quantity) -> dict[str, np.ndarray]:
    """The first values. Those of a few levels are scattered, or they would all hide each other."""
    levels = np.unique(column.real)
    scatter = 0.3 * np.diff(levels).min() if 1 < len(levels) <= _SHOWN_LEVELS else 0.0
    offsets = np.random.default_rng(list(column.name.encode())).uniform(-scatter, scatter, len(column.real))
    return {
        "real": (column.real + offsets)[:_SHOWN_POINTS],
        "generated": (column.generated + offsets)[:_SHOWN_POINTS],
    }


def _view_of(values: np.ndarray) -> tuple[float, float]:
    low, high = np.quantile(values, [0.01, 0.99])
    margin = 0.1 * (high - low) or 1.0
    return low - margin, high + margin


def _draw_overview(part: SubFigure, pairs: Pairs, examples: bool) -> None:
    """Values, totals, totals against the condition, a profile, and perhaps examples of each side."""
    spec = pairs.spec
    sides: Sides = {"real": pairs.real, "generated": pairs.generated}
    values, totals, trend, profile, *others = part.subplots(*((2, 3) if examples else (1, 4))).ravel()
    _draw_values(values, sides, spec)
    by_side = {side: totals_of(records, spec) for side, records in sides.items()}
    _draw_histograms(totals, by_side)
    totals.set(title=f"The {_total_name(spec)} of each record", xlabel=_total_name(spec))
    _draw_trend(trend, by_side, pairs)
    _draw_profile(profile, sides, spec)
    for axes, (side, records) in zip(others, sides.items()):
        _draw_examples(axes, records, pairs.real, spec, _STYLES[side]["color"])
        axes.set_title(f"{side.capitalize()} examples")


def _total_name(spec: DataSpec) -> str:
    return "share of G and C" if spec.dna else "mean" if spec.layout == SEQUENCE else "sum"


def _spans_decades(values: np.ndarray) -> bool:
    """Whether a logarithmic axis suits the values, apart from any zeros."""
    positive = values[values > 0]
    if values.min() < 0 or not len(positive):
        return False
    low, middle, high = np.quantile(positive, [0.02, 0.5, 0.98])
    return bool(high > 30 * low and high > 5 * middle)


def _use_log_scale(axes: Axes, low: float, high: float) -> None:
    """For the x axis. Over a decade or two, Matplotlib's own labels run into each other."""
    axes.set_xscale("log")
    if high < 100 * low:
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")


def _draw_histograms(
    axes: Axes, by_side: dict[str, np.ndarray], cut: float = 0.0002, bins: int = _BINS
) -> None:
    """The share `cut` of the values at each end counts in the outermost bin."""
    both = np.concatenate(list(by_side.values())).astype(np.float64)
    if _spans_decades(by_side["real"]) and both.min() >= 0:
        by_side = {side: values[values > 0] for side, values in by_side.items()}
        low, high = np.quantile(both[both > 0], [cut, 1 - cut])
        edges = np.geomspace(low, high, bins + 1)
        _use_log_scale(axes, low, high)
    elif np.ptp(both) < 2 * _BINS and (both == both.round()).all():
        edges = np.arange(both.min() - 0.5, both.max() + 1)
    else:
        edges = np.histogram_bin_edges(both, bins, tuple(np.quantile(both, [cut, 1 - cut])))
    for side, values in by_side.items():
        counts = np.histogram(np.clip(values.astype(np.float64), edges[0], edges[-1]), edges)[0]
        axes.stairs(counts / (len(both) / 2), edges, linewidth=1.5, **_STYLES[side])
    axes.set_ylabel("share")


def _draw_values(axes: Axes, sides: Sides, spec: DataSpec) -> None:
    by_side = {
        side: np.concatenate([np.ravel(record) for record in records]) for side, records in sides.items()
    }
    _draw_histograms(axes, by_side)
    axes.set(title="All values", xlabel=spec.field)
    if spec.dna:
        axes.set_xticks(range(1, 6), list("ACGTN"))
        return
    axes.set_yscale("log")
    real, generated = (np.mean(values == 0) for values in by_side.values())
    if real or generated:
        axes.set_title(f"All values. Zeros: {real:.1%} real, {generated:.1%} generated")


def _draw_trend(axes: Axes, totals: dict[str, np.ndarray], pairs: Pairs) -> None:
    """The median and the central 68% of the totals, in bins of the condition, the class or the length."""
    spec, name = pairs.spec, _total_name(pairs.spec)
    if spec.condition is not None:
        conditions = np.array(pairs.conditions, np.float64)
        place = _most_telling(conditions, totals["real"])
        x, x_name = (
            conditions[:, place],
            spec.condition.field + (f"[{place}]" if spec.condition.size > 1 else ""),
        )
    elif spec.label is not None:
        x, x_name = np.array(pairs.labels), spec.label
    elif spec.variable:
        x, x_name = np.array([len(record) for record in pairs.real]), "length"
    else:
        spreads = {"real": pairs.real, "generated": pairs.generated}
        _draw_histograms(
            axes, {side: np.array([np.std(r) for r in records]) for side, records in spreads.items()}
        )
        axes.set(title="The spread within each record", xlabel="standard deviation")
        return
    if spec.condition is not None and x.min() > 0 and _grow_alike(x, totals["real"]):
        totals, name = {side: values / x for side, values in totals.items()}, f"{name} / {x_name}"
    if spec.condition is not None and x.min() > 0 and _spans_decades(x):
        _use_log_scale(axes, x.min(), x.max())
    groups = _groups_of(x)
    middles = [np.median(x[group]) for group in groups]
    for side, values in totals.items():
        low, median, high = np.transpose([np.quantile(values[group], [0.16, 0.5, 0.84]) for group in groups])
        axes.plot(middles, median, marker="o", markersize=3, **_STYLES[side])
        axes.fill_between(middles, low, high, color=_STYLES[side]["color"], alpha=0.2, linewidth=0)
    axes.set(title=f"The {name}: median and central 68%", xlabel=x_name, ylabel=name)


def _most_telling(conditions: np.ndarray, totals: np.ndarray) -> int:
    """The place of the value of the condition that the totals follow most closely."""
    covariances = np.abs((totals - totals.mean()) @ (conditions - conditions.mean(0)))
    return int(np.argmax(covariances / np.maximum(conditions.std(0), 1e-300)))


def _grow_alike(x: np.ndarray, totals: np.ndarray) -> bool:
    """Whether the totals vary less, for their size, once they are divided by `x`."""
    ratios = totals / x
    return bool(
        totals.min() >= 0 and totals.any() and ratios.std() / ratios.mean() < totals.std() / totals.mean() / 2
    )


def _groups_of(x: np.ndarray) -> list[np.ndarray]:
    """Indices: of each value if there are few, or else of equal shares in rising order."""
    distinct = np.unique(x)
    if len(distinct) <= 2 * _CONDITION_BINS:
        return [np.flatnonzero(x == value) for value in distinct]
    return np.array_split(np.argsort(x), _CONDITION_BINS)


def _draw_profile(axes: Axes, sides: Sides, spec: DataSpec) -> None:
    for side, records in sides.items():
        if spec.dna:
            axes.plot(np.mean([kmer_shares(record, 3) for record in records], 0), **_STYLES[side])
            axes.set(title="The share of each 3-mer", xlabel="3-mer, from AAA to TTT")
        elif spec.layout == SEQUENCE:
            lags = 2 ** np.arange(8)
            lags = lags[lags < max(map(len, records))]
            axes.plot(
                lags, [_mean_change(records, lag) for lag in lags.tolist()], marker="o", **_STYLES[side]
            )
            axes.set(title="The mean change over a distance", xlabel="positions", xscale="log")
        else:
            axes.plot(np.mean(records, 0, np.float64).ravel(), marker=".", markersize=3, **_STYLES[side])
            axes.set(title="The mean of each value", xlabel="place in the record")


def _mean_change(records: Sequence[np.ndarray], lag: int) -> float:
    changes = [np.abs(record[lag:].astype(np.float64) - record[:-lag]).ravel() for record in records]
    return float(np.concatenate(changes).mean())


def _draw_examples(
    axes: Axes, records: Sequence[np.ndarray], real: Sequence[np.ndarray], spec: DataSpec, colour: str
) -> None:
    """The first records, on a scale that `real` sets, so that both sides have the same."""
    if spec.dna:
        length = min(max(map(len, records[:_STRIPS])), _SHOWN_POSITIONS // 4)
        strips = [np.pad(record[:length], (0, max(length - len(record), 0))) for record in records[:_STRIPS]]
        axes.imshow(picture(np.array(strips), spec), aspect="auto", interpolation="nearest")
        axes.set(xlabel="position", ylabel="record")
    elif spec.layout == SEQUENCE:
        gap = 5 * np.mean([np.std(_first_channel(record)) for record in real[:_STRIPS]])
        for number, record in enumerate(records[:_SIGNALS]):
            axes.plot(_first_channel(record) + number * gap, color=colour, linewidth=0.7)
        axes.set(xlabel="position", ylabel=f"{spec.field}, each raised by {gap:.3g}")
    else:
        grid = picture(np.array(records[:_IMAGES]), spec, columns=8)
        axes.imshow(
            grid[..., 0] if grid.shape[2] == 1 else grid, "gray", vmin=0, vmax=1, interpolation="nearest"
        )
        axes.set_axis_off()


def _first_channel(record: np.ndarray) -> np.ndarray:
    return record.reshape(len(record), -1)[:_SHOWN_POSITIONS, 0].astype(np.float64)
