"""The picture of `datapipe evaluate --plot`: real records against generated ones."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from datapipe.errors import UsageError
from datapipe.storage import locate, store_for
from datapipe.training.data.spec import SEQUENCE, DataSpec, picture
from datapipe.training.runs.evaluation import Pairs, kmer_shares, totals_of

_FORMATS = (".png", ".svg", ".pdf")
_STYLES: dict[str, dict[str, Any]] = {
    "real": {"color": "#3b78b0", "label": "real"},
    "generated": {"color": "#d9661f", "label": "generated", "linestyle": "--"},
}
_BINS, _CONDITION_BINS = 50, 10
_IMAGES, _SIGNALS, _STRIPS, _SHOWN_POSITIONS = 32, 4, 40, 400

Sides = dict[str, Sequence[np.ndarray]]


def plot_format(path: str | os.PathLike[str]) -> str:
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _FORMATS:
        raise UsageError(
            f"{path}: cannot tell the format of the plot. End the name with {', '.join(_FORMATS)}."
        )
    return suffix[1:]


def write_comparison(path: str | os.PathLike[str], pairs: Pairs, title: str) -> None:
    """Above: values, totals, and totals against the condition. Below: a profile, and examples of each."""
    spec = pairs.spec
    sides: Sides = {"real": pairs.real, "generated": pairs.generated}
    figure = Figure(figsize=(14, 8), layout="constrained")
    figure.suptitle(title, parse_math=False)
    (values, totals, trend), (profile, *examples) = figure.subplots(2, 3)
    _draw_values(values, sides, spec)
    by_side = {side: totals_of(records, spec) for side, records in sides.items()}
    _draw_histograms(totals, by_side)
    totals.set(title=f"The {_total_name(spec)} of each record", xlabel=_total_name(spec))
    _draw_trend(trend, by_side, pairs)
    _draw_profile(profile, sides, spec)
    for axes, (side, records) in zip(examples, sides.items()):
        _draw_examples(axes, records, pairs.real, spec, _STYLES[side]["color"])
        axes.set_title(f"{side.capitalize()} examples")
    values.legend(frameon=False)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    target = locate(path)
    with store_for(target).create(target) as file:
        figure.savefig(file, format=plot_format(path), dpi=100)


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
    if high < 1000 * low:
        axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter("")


def _draw_histograms(axes: Axes, by_side: dict[str, np.ndarray]) -> None:
    both = np.concatenate(list(by_side.values())).astype(np.float64)
    if _spans_decades(by_side["real"]) and both.min() >= 0:
        low, high = np.quantile(both[both > 0], [0.0002, 1])
        edges = np.geomspace(low, high, _BINS + 1)
        _use_log_scale(axes, low, high)
    elif np.ptp(both) < 2 * _BINS and (both == both.round()).all():
        edges = np.arange(both.min() - 0.5, both.max() + 1)
    else:
        low, high = np.quantile(both, [0.0002, 0.9998])
        edges = np.histogram_bin_edges(both, _BINS, (low, high))
    for side, values in by_side.items():
        axes.stairs(np.histogram(values, edges)[0] / len(values), edges, linewidth=1.5, **_STYLES[side])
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
    elif spec.image_shape is not None:
        grid = picture(np.array(records[:_IMAGES]), spec, columns=8)
        axes.imshow(
            grid[..., 0] if grid.shape[2] == 1 else grid, "gray", vmin=0, vmax=1, interpolation="nearest"
        )
        axes.set_axis_off()
    else:
        _draw_vectors(axes, records, np.array(real, np.float64).reshape(len(real), -1), colour)


def _first_channel(record: np.ndarray) -> np.ndarray:
    return record.reshape(len(record), -1)[:_SHOWN_POSITIONS, 0].astype(np.float64)


def _draw_vectors(axes: Axes, records: Sequence[np.ndarray], real: np.ndarray, colour: str) -> None:
    vectors = np.array(records, np.float64).reshape(len(records), -1)
    if vectors.shape[1] in (2, 3):
        axes.scatter(vectors[:2000, 0], vectors[:2000, 1], s=2, color=colour)
        # Unseen, these give both sides the same limits.
        axes.scatter(*real[:2000, :2].T, alpha=0)
        axes.set(xlabel="first value", ylabel="second value")
        return
    logarithmic = _spans_decades(real)
    low, high = np.quantile(real[real > 0] if logarithmic else real, [0.01, 0.999])
    norm = "log" if logarithmic else "linear"
    shown = axes.imshow(
        vectors[:_STRIPS], norm=norm, vmin=low, vmax=high, aspect="auto", interpolation="nearest"
    )
    axes.figure.colorbar(shown, ax=axes)
    axes.set(xlabel="place in the record", ylabel="record")
