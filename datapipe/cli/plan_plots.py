"""The pictures of `datapipe plan --plot`."""

import itertools
from dataclasses import replace

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, NullFormatter, PercentFormatter, StrMethodFormatter

from datapipe._core.hashing import permutation
from datapipe._core.ragged import round_up
from datapipe.batching import Buckets, Packing, planned_lengths, shapes_for
from datapipe.cli.plan_costs import Cost, FitOptions
from datapipe.cli.plots import save_figure
from datapipe.dataset.records import Records, record_set_of
from datapipe.planning.pieces import Pieces
from datapipe.planning.shapes import Shapes

_BLUE, _ORANGE, _GREY = "#3b78b0", "#d9661f", "#666666"
_SHAPE_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16)
_MOST_POINTS = 20_000
# Lengths are drawn on a log scale if the longest is this many times the median.
_LONG_TAIL = 10


def draw_buckets(
    path: str, records: Records, options: FitOptions, buckets: Buckets | Packing, packing: Cost | None
) -> None:
    """The lengths with the buckets over them, and the waste against the number of shapes."""
    shapes = shapes_for(records.schema, buckets)
    lengths = planned_lengths(record_set_of(records), shapes.fields)
    pieces = Pieces(lengths, shapes)
    pairs = itertools.combinations(range(len(lengths)), 2)
    pair = next((list(pair) for pair in pairs if not np.array_equal(*lengths[list(pair)])), None)
    figure = Figure(figsize=(10, 3.6 if pair is None else 4.4), layout="constrained")
    left, right = figure.subplots(1, 2, width_ratios=[3, 2])
    if pair is None:
        _draw_lengths(left, lengths[0], list(shapes.lengths[0]))
    else:
        _draw_pairs(left, lengths, shapes, pair)
    _draw_waste(right, records, options, pieces.lengths.sum(axis=1, dtype=np.int64), packing)
    save_figure(figure, path)


def draw_fixed_size(path: str, records: int, batch_size: int, multiple: int) -> None:
    """Records of fixed size waste only the filler rows of an epoch's last batch."""
    figure = Figure(figsize=(6, 3.6), layout="constrained")
    axes = figure.subplots()
    sizes = np.unique(round_up(np.linspace(1, 4 * batch_size, 200).astype(int), multiple))
    axes.plot(sizes, 1 - records / round_up(records, sizes), ".", color=_BLUE)
    filler = 1 - records / round_up(records, batch_size)
    axes.plot(batch_size, filler, "o", color=_ORANGE, markersize=8, label=f"batching={batch_size}")
    axes.legend(frameon=False, loc="upper left")
    axes.set(xlabel="batch size")
    axes.set_title(f"Filler rows in an epoch of {records:,} fixed-size records", loc="left")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    save_figure(figure, path)


def _draw_lengths(axes: Axes, lengths: np.ndarray, boundaries: list[int]) -> None:
    shortest = max(int(lengths.min()), 1)
    longest = max(int(lengths.max()), boundaries[-1])
    edges = np.unique(np.geomspace(shortest, longest + 1, 80).round()) - 0.5
    axes.hist(np.maximum(lengths, 1), edges.tolist(), color=_BLUE)
    axes.vlines(boundaries, 0, 1, transform=axes.get_xaxis_transform(), color=_ORANGE, linewidth=1)
    axes.set(xscale="log", xlabel="length, with each bucket's boundary", ylabel="records")
    axes.set_title(f"{len(lengths):,} records in {len(boundaries)} buckets", loc="left")
    axes.set_xticks(boundaries, [f"{length:,}" for length in boundaries], rotation=60)
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))


def _draw_pairs(axes: Axes, lengths: np.ndarray, shapes: Shapes, pair: list[int]) -> None:
    """Records as points in the colour of their bucket, and each bucket as the corner of what it holds."""
    records, count = lengths.shape[1], len(shapes.batch_sizes)
    sample = lengths[:, permutation(records, 0)[:_MOST_POINTS]]
    points = np.maximum(sample[pair], 1)
    colors = np.array(
        [matplotlib.colormaps["tab10"](bucket % 10) for bucket in range(count)] + [(0, 0, 0, 1)]
    )
    area = float(np.clip(12_000 / len(points[0]), 2, 16))
    axes.scatter(
        points[0], points[1], area, colors[shapes.bucket_of(sample)], alpha=0.5, linewidths=0, rasterized=True
    )
    corners = np.array(shapes.lengths)[pair]
    for (x, y), color in zip(corners.T.tolist(), colors):
        axes.plot([0, x, x], [y, y, 0], color=color, linewidth=0.8)
        axes.plot(x, y, "o", color=color, markeredgecolor="black", markersize=6)
    for axis, set_scale, set_limits, field, values, ends in zip(
        (axes.xaxis, axes.yaxis),
        (axes.set_xscale, axes.set_yscale),
        (axes.set_xlim, axes.set_ylim),
        pair,
        points,
        corners,
    ):
        longest = max(values.max(), ends.max())
        if longest > _LONG_TAIL * np.median(values):
            set_scale("log")
            set_limits(values.min() / 1.2, longest * 1.2)
            axis.set_minor_formatter(NullFormatter())
        else:
            set_limits(0, longest * 1.04)
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
        axis.set_label_text(f"length of {shapes.fields[field]}")
    shown = f", by two of {len(lengths)} lengths" if len(lengths) > 2 else ""
    axes.set_title(f"{records:,} records in {count} buckets{shown}", loc="left")


def _draw_waste(
    axes: Axes, records: Records, options: FitOptions, real: np.ndarray, packing: Cost | None
) -> None:
    """`real` are the positions of each planned field."""
    counts = sorted({*_SHAPE_COUNTS, options.max_shapes})
    fitters = [replace(options, max_shapes=count).search(records).fitter for count in counts]
    for label, color, top_up, text_offset in (
        ("fitted buckets", _ORANGE, True, -15),
        ("with top_up=False", _BLUE, False, 8),
    ):
        waste = [1 - np.mean(real / f.fit(options.tokens_per_batch, top_up).positions) for f in fitters]
        axes.plot(counts, waste, "o-", color=color, markersize=3, label=label)
        chosen = (options.max_shapes, waste[counts.index(options.max_shapes)])
        axes.plot(*chosen, "o", color=color, markersize=7)
        axes.annotate(
            f"{chosen[1]:.0%}",
            chosen,
            xytext=(0, text_offset),
            textcoords="offset points",
            color=color,
            ha="center",
        )
    if packing is not None:
        axes.axhline(1 - packing.useful, color=_GREY, linestyle="--", linewidth=1, label="packing")
    axes.legend(frameon=False, loc="upper right")
    axes.set(xlabel="shapes (one XLA compilation each)", ylim=(-0.02, 1))
    axes.xaxis.set_major_locator(MaxNLocator(9, integer=True))
    axes.set_title("Positions that are padding or filler", loc="left")
    if len(real) > 1:
        axes.set(ylabel="mean of the fields")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
