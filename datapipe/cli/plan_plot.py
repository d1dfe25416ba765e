"""The picture of `datapipe plan --plot`."""

from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter, PercentFormatter, StrMethodFormatter

from datapipe.errors import UsageError
from datapipe.planning.costs import FitOptions
from datapipe.planning.plan import cut

_BLUE, _ORANGE, _GREY = "#3b78b0", "#d9661f", "#666666"


def draw(path: str, lengths: np.ndarray, options: FitOptions, costs: dict[str, dict[str, Any]]) -> None:
    figure = Figure(figsize=(10, 3.6), layout="constrained")
    histogram, curve = figure.subplots(1, 2, width_ratios=[3, 2])
    fitted = costs["fitted"]
    boundaries = [shape["length"] for shape in fitted["shapes"]]
    shortest, longest = max(int(lengths.min()), 1), max(int(lengths.max()), boundaries[-1])
    edges = np.unique(np.geomspace(shortest, longest + 1, 80).round()) - 0.5
    histogram.hist(np.maximum(lengths, 1), edges, color=_BLUE)
    histogram.vlines(boundaries, 0, 1, transform=histogram.get_xaxis_transform(), color=_ORANGE, linewidth=1)
    histogram.set(xscale="log", xlabel="length, with each bucket's boundary", ylabel="records")
    histogram.set_title(f"{len(lengths):,} records in {len(boundaries)} buckets", loc="left")
    histogram.set_xticks(boundaries, [f"{length:,}" for length in boundaries], rotation=60)
    histogram.xaxis.set_minor_formatter(NullFormatter())

    counts = range(1, max(16, len(boundaries)) + 1)
    curve.plot(
        counts, [_padding(lengths, options, count) for count in counts], "o-", color=_BLUE, markersize=4
    )
    point = (len(boundaries), fitted["padding"])
    curve.plot(*point, "o", color=_ORANGE, markersize=8)
    curve.annotate(
        f"{fitted['padding']:.0%}", point, xytext=(4, 9), textcoords="offset points", color=_ORANGE
    )
    curve.axhline(costs["packing"]["padding"], color=_GREY, linestyle="--", linewidth=1)
    curve.annotate(
        "packing", (1, costs["packing"]["padding"]), xytext=(0, 4), textcoords="offset points", color=_GREY
    )
    curve.set(xlabel="shapes (one XLA compilation each)", ylim=(-0.02, 1), xticks=counts[1::2])
    curve.set_title("Share of positions that is padding", loc="left")
    curve.yaxis.set_major_formatter(PercentFormatter(1))
    histogram.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    for axes in (histogram, curve):
        axes.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(path, dpi=110)
    except ValueError as error:
        raise UsageError(f"{path}: {error}. Name a .png, .svg or .pdf file.") from error


def _padding(lengths: np.ndarray, options: FitOptions, shapes: int) -> float:
    buckets = options.fit(lengths, max_shapes=shapes)
    distinct, counts = np.unique(cut(lengths, buckets).lengths, return_counts=True)
    padded = np.array(buckets.lengths)[np.searchsorted(buckets.lengths, distinct)]
    return float(1 - (distinct * counts).sum() / (padded * counts).sum())
