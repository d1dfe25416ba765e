"""The picture of `datapipe inspect --plot`, and what all pictures share."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from datapipe._core.base_ids import BASES
from datapipe._core.notices import printable
from datapipe.dataset.summary import DatasetReport, FieldSummary, SplitSummary
from datapipe.errors import UsageError
from datapipe.format.schema import Field

_COLUMNS = 4
_MOST_HISTOGRAMS = 16
_MOST_RECORD_ROWS = 5
_MOST_SPLITS = 4
_MOST_BARS = 30
_MOST_LINES = 8
_MOST_POINTS = 2000
_BINS = 50
_LETTERS_IN_LINE, _LETTER_LINES = 24, 6
# A histogram counts on a log scale if one bin holds this share of the values.
_DOMINANT_SHARE = 0.6
_BASE_COLORS = ListedColormap(["white", "#8fd19e", "#8fb8e6", "#f5d07a", "#f09a94", "#cccccc"])
# Names come from users' files, where a dollar sign begins no formula.
_STYLE = {"text.parse_math": False, "font.size": 8, "axes.titlesize": 9, "axes.titlelocation": "left"}


def drawable(text: str) -> str:
    """Users' text with escapes in place of what a font or an SVG file cannot hold, such as bytes that are no UTF-8."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in printable(text))


def save_figure(figure: Figure, path: str) -> None:
    """In the format that the file's name ends with."""
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    try:
        figure.savefig(path, dpi=110)
    except ValueError as error:
        raise UsageError(f"{path}: {error}. Name a .png, .svg or .pdf file.") from error


def draw_dataset(path: str, report: DatasetReport) -> None:
    splits = dict(list(report.splits.items())[:_MOST_SPLITS])
    first_name, first = next(iter(splits.items()))
    histograms = _histograms(splits)
    shown = [field for field in first.records.schema if field.shape and field.kind != "text"]
    left_out = len(histograms) > _MOST_HISTOGRAMS or len(shown) > _MOST_RECORD_ROWS
    histograms, shown = histograms[:_MOST_HISTOGRAMS], shown[:_MOST_RECORD_ROWS]
    histogram_rows = math.ceil(len(histograms) / _COLUMNS)
    rows = histogram_rows + len(shown)
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure(figsize=(3 * _COLUMNS, 2.2 * rows + 0.5), layout="constrained")
        grid = figure.subplots(rows, _COLUMNS, squeeze=False)
        for axes, draw_histogram in zip(grid.flat, histograms):
            draw_histogram(axes)
        for axes in grid.flat[len(histograms) : histogram_rows * _COLUMNS]:
            axes.set_axis_off()
        if shown:
            _draw_records(grid[histogram_rows:], shown, first_name, first)
        sizes = ", ".join(f"{len(split.records):,} records in {name}" for name, split in splits.items())
        note = "; only the first fields are drawn" if left_out else ""
        figure.suptitle(drawable(f"{report.folder}: {sizes}{note}"), x=0.005, ha="left", fontsize=10)
        if len(splits) > 1:
            lines = [grid[0, 0].plot([], [], color=f"C{number}")[0] for number in range(len(splits))]
            figure.legend(lines, list(splits), loc="outside upper right", ncols=len(splits), frameon=False)
        save_figure(figure, path)


def _histograms(splits: dict[str, SplitSummary]) -> list[Callable[[Axes], None]]:
    """For each panel, a function that draws it. Each split has a colour."""
    panels: list[Callable[[Axes], None]] = []
    for name, first in next(iter(splits.values())).fields.items():
        field, summaries = first.field, [split.fields[name] for split in splits.values()]
        if field.variable and not field.follows and not (field.kind == "text" and first.classes):
            lengths = [split.records.lengths_of(name) for split in splits.values()]
            panels.append(functools.partial(_draw_values, f"length of {name}", lengths))
        if first.classes:
            panels.append(functools.partial(_draw_classes, summaries))
        elif first.sample is not None:
            samples = [sample for summary in summaries if (sample := summary.sample) is not None]
            for channel in range(first.channels):
                title = _title(summaries, channel)
                panels.append(
                    functools.partial(_draw_values, title, [values[:, channel] for values in samples])
                )
    return panels


def _title(summaries: list[FieldSummary], channel: int) -> str:
    field = summaries[0].field
    title = field.name
    if summaries[0].channels > 1:
        title += f", {field.tracks[channel][:24]}" if field.tracks else f", channel {channel}"
    if channel == 0:
        found = [summary.to_json() for summary in summaries]
        for key, word in (("nan", "NaN"), ("infinite", "infinite")):
            count = sum(of_split.get(key, 0) for of_split in found)
            title += f" ({count:,} {word})" if count else ""
    return drawable(title)


def _draw_values(title: str, by_split: list[np.ndarray], axes: Axes) -> None:
    by_split = [values[np.isfinite(values)].astype(np.float64).clip(-1e300, 1e300) for values in by_split]
    axes.set_title(title)
    everything = np.concatenate(by_split)
    if not len(everything):
        return
    edges, largest = _bin_edges(everything), 0.0
    for number, values in enumerate(by_split):
        shares = np.histogram(values, edges)[0] / max(len(values), 1)
        axes.stairs(shares, edges, color=f"C{number}", fill=number == 0, alpha=0.6 if number == 0 else 1)
        largest = max(largest, shares.max())
    if largest > _DOMINANT_SHARE:
        axes.set_yscale("log")
    axes.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")
    axes.yaxis.set_minor_formatter("")
    axes.xaxis.set_major_locator(MaxNLocator(5))


def _bin_edges(values: np.ndarray) -> np.ndarray:
    """Whole numbers get bins of a whole width, or some bins would hold more of them than others."""
    least, most = values.min(), values.max()
    if max(-least, most) < 2**50 and (values == np.round(values)).all():
        width = math.ceil((most - least + 1) / _BINS)
        return np.arange(least - 0.5, most + width, width)
    margin = 0 if most > least else abs(most) / 100
    return np.linspace(least - margin, most + margin, _BINS + 1)


def _draw_classes(summaries: list[FieldSummary], axes: Axes) -> None:
    by_split = [summary.classes or {} for summary in summaries]
    names = list(dict.fromkeys(name for classes in by_split for name in classes))
    title = _title(summaries, 0) if summaries[0].channels == 1 else summaries[0].field.name
    if len(names) > _MOST_BARS:
        title += f": the commonest of {len(names):,}"
        names = sorted(names, key=lambda name: -by_split[0].get(name, 0))[:_MOST_BARS]
    width = 0.8 / len(by_split)
    for number, classes in enumerate(by_split):
        shares = np.array([classes.get(name, 0) for name in names]) / max(sum(classes.values()), 1)
        axes.bar(np.arange(len(names)) + (number + 0.5) * width - 0.4, shares, width, color=f"C{number}")
    labels = [drawable(name[:16]) for name in names]
    axes.set_xticks(range(len(names)), labels, rotation=90 if sum(map(len, labels)) > 30 else 0)
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.set_title(title)


def _draw_records(grid: np.ndarray, fields: list[Field], split_name: str, split: SplitSummary) -> None:
    """A column for each record, from the first to the last, and a row for each field."""
    ids = np.unique(np.linspace(0, len(split.records) - 1, _COLUMNS).astype(int)).tolist()
    labels = [summary for summary in split.fields.values() if summary.classes and not summary.field.shape]
    for column, record_id in enumerate(ids):
        record = split.records[record_id]
        heading = [f"{split_name} {record_id:,}"]
        heading += [
            f"{label.field.name} {label.class_name(record[label.field.name])}" for label in labels[:1]
        ]
        for axes, field in zip(grid[:, column], fields):
            _draw_value(axes, field, record[field.name])
            axes.set_title(drawable(f"{field.name} of {', '.join(heading)}"))
    for axes in grid[:, len(ids) :].flat:
        axes.set_axis_off()


def _draw_value(axes: Axes, field: Field, value: np.ndarray) -> None:
    if field.kind == "dna" or field.alphabet:
        _draw_letters(axes, field, value)
        return
    value = (np.abs(value) if value.dtype.kind == "c" else value).astype(np.float64)
    value[~np.isfinite(value)] = np.nan
    has_positions = field.variable or field.follows is not None
    if not value.size or np.isnan(value).all():
        axes.text(0.5, 0.5, "no finite value", ha="center", transform=axes.transAxes)
    elif value.ndim == 1 or (value.ndim == 2 and has_positions and value.shape[1] <= _MOST_LINES):
        step = math.ceil(len(value) / _MOST_POINTS)
        axes.plot(
            np.arange(0, len(value), step), value[::step], ".-" if len(value) < 60 else "-", linewidth=0.7
        )
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        if value.ndim == 2 and value.shape[1] > 1:
            names = field.tracks or range(value.shape[1])
            axes.legend([drawable(str(name)[:24]) for name in names], fontsize=6, framealpha=0.5)
    elif value.ndim == 2 and has_positions:
        _draw_image(axes, value.T, origin="lower", aspect="auto")
    else:
        image = _as_image(value)
        is_narrow = max(image.shape[:2]) > 3 * min(image.shape[:2])
        _draw_image(axes, image, aspect="auto" if is_narrow else "equal")


def _as_image(value: np.ndarray) -> np.ndarray:
    """Three channels, first or last, are colours. Otherwise, the middle slice along the shortest axes."""
    while value.ndim > 2:
        shortest = int(np.argmin(value.shape))
        if value.ndim == 3 and value.shape[shortest] == 3:
            colours = np.moveaxis(value, shortest, -1) - np.nanmin(value)
            return np.nan_to_num(colours / (np.nanmax(colours) or 1))
        value = value.take(value.shape[shortest] // 2, axis=shortest)
    return value


def _draw_image(axes: Axes, image: np.ndarray, **options: Any) -> None:
    axes.imshow(image, **options)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True))


def _draw_letters(axes: Axes, field: Field, ids: np.ndarray) -> None:
    """The first lines of a sequence. Bases lie on their usual colours."""
    grid = np.zeros((_LETTER_LINES, _LETTERS_IN_LINE), np.uint8)
    grid.flat[: len(ids)] = ids[: grid.size]
    axes.imshow(grid * (field.kind == "dna"), _BASE_COLORS, vmin=0, vmax=5, aspect="auto")
    letters = field.alphabet or BASES
    for line, column in np.argwhere(grid):
        axes.text(
            column,
            line,
            drawable(letters[grid[line, column] - 1]),
            ha="center",
            va="center",
            family="monospace",
        )
    axes.set(xticks=[], yticks=[], xlabel=f"the first {min(len(ids), grid.size)} of {len(ids):,}")
    axes.spines[:].set_visible(False)
