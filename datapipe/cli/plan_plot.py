"""The picture of `datapipe plan --plot`."""

from dataclasses import replace

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter, StrMethodFormatter

from datapipe._core.ragged import round_up
from datapipe.batching import shapes_of
from datapipe.cli.figures import save_figure
from datapipe.cli.plan_costs import Cost, FitOptions
from datapipe.planning.long_records import Pieces
from datapipe.planning.quotas import RowCounts, quotas_for

_BLUE, _ORANGE, _GREY = "#3b78b0", "#d9661f", "#666666"
_MOST_SHAPES = 16


def draw_buckets(path: str, lengths: np.ndarray, options: FitOptions, recommended: Cost, packing: Cost) -> None:
    """The lengths with the buckets' boundaries, and the waste against the number of shapes."""
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    histogram, curves = figure.subplots(1, 2, width_ratios=[3, 2])
    _draw_lengths(histogram, lengths, [shape.length for shape in recommended.shapes])
    _draw_waste(curves, lengths, options, packing)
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


def _draw_waste(axes: Axes, lengths: np.ndarray, options: FitOptions, packing: Cost) -> None:
    counts = range(1, max(_MOST_SHAPES, options.max_shapes) + 1)
    for label, color, top_up, text_offset in (
        ("buckets", _BLUE, False, 8),
        ("top_up=True", _ORANGE, True, -15),
    ):
        waste = [_waste(lengths, replace(options, max_shapes=count, top_up=top_up)) for count in counts]
        axes.plot(counts, waste, "o-", color=color, markersize=3, label=label)
        chosen = (options.max_shapes, waste[options.max_shapes - 1])
        axes.plot(*chosen, "o", color=color, markersize=7)
        axes.annotate(
            f"{chosen[1]:.0%}",
            chosen,
            xytext=(0, text_offset),
            textcoords="offset points",
            color=color,
            ha="center",
        )
    axes.axhline(1 - packing.useful, color=_GREY, linestyle="--", linewidth=1, label="packing")
    axes.legend(frameon=False, loc="upper right")
    axes.set(
        xlabel="shapes (one XLA compilation each)", ylim=(-0.02, 1), xticks=counts[1 :: len(counts) // 8]
    )
    axes.set_title("Positions that are padding or filler", loc="left")
    axes.yaxis.set_major_formatter(PercentFormatter(1))


def _waste(lengths: np.ndarray, options: FitOptions) -> float:
    shapes = shapes_of(options.fit(lengths))
    pieces = Pieces(lengths, shapes.limit, shapes.too_long)
    rows = np.bincount(shapes.bucket_of(pieces.lengths), minlength=len(shapes.lengths))[None]
    batches = quotas_for(RowCounts(rows, rows), shapes, drop_remainder=False).batches
    return float(
        1 - pieces.lengths.sum(dtype=np.int64) / (batches * shapes.batch_sizes * shapes.lengths).sum()
    )
