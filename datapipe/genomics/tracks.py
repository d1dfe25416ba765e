"""`predict_tracks`: a model's predictions over whole chromosomes, as bigWigs, and how well they fit."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from datapipe._core.checks import check_int
from datapipe._core.notices import printable, some
from datapipe.dataset.record_set import RecordSet
from datapipe.dataset.records import Records
from datapipe.dataset.steps import Steps
from datapipe.dataset.windows import Sites, Windows
from datapipe.errors import DataError, UsageError
from datapipe.format.assembly import Assembly
from datapipe.format.schema import Field
from datapipe.format.series import Layout
from datapipe.format.windows import WindowShape, splits_holding, tile, turned
from datapipe.genomics.bigwigs import file_name, writing_bigwigs
from datapipe.genomics.genome import Path, open_genome
from datapipe.genomics.units import Units, units_of
from datapipe.reading.options import ReadOptions, Transforms
from datapipe.reading.predict import predict
from datapipe.storage import join, locate
from datapipe.transforms import Kmers, OneHot, ReverseComplement
from datapipe.transforms.base import Batch, BuiltIn

_ROUND_BYTES = 4 << 20  # of the windows that are predicted together, unless one batch is larger
_KEYS = ("pearson", "bins", "clipped", "files")


def predict_tracks(
    function: Callable[[Batch], Any],
    folder: Path | Sequence[Path],
    out: Path,
    length: int,
    crop: int = 0,
    chroms: Sequence[str] | None = None,
    batching: int = 8,
    both_strands: bool = True,
    *,
    transforms: Transforms = (),
) -> dict[str, Any]:
    """Calls `function` on windows that cover whole chromosomes, and writes `<track>.bw` for each track.

    The scaling is undone, so a file is in the units of the track's source: each bin has its mean for a base, or its
    maximum or median if the track was pooled so. The files appear, or replace earlier ones, once all are whole.

    Args:
        function: takes a batch's dict of NumPy arrays, as for `predict`. It returns an array or a tensor like the
            batch's `targets`: `[rows, bins, tracks]`, in the same scaling.
        folder: a genome that was converted without `--length`; or a list of such, whose tracks are joined.
        out: the folder for the files: local, `gs://` or `s3://`.
        length: the bases that the model takes.
        crop: the bases at each end for which it predicts nothing.
        chroms: the names of the chromosomes. By default all, also those that a track lacks.
        batching: the windows in a batch.
        both_strands: also predict each window's other strand, turn that result back, swap its strand pairs, and take
            the mean of the two.
        transforms: those that encode the DNA, such as `[OneHot()]`.

    Returns:
        A dict in which `pearson` has each track's correlation with the stored targets, over the `bins` that were
        measured, and `clipped` says in how many of those a target stands at a bound that cannot be undone. These
        include the bins that the model was trained on. Under the name of each split is a dict of the same three for
        its bins alone. `files` has each track's path.

    Example:
        fit = genomics.predict_tracks(model.predict_on_batch, "genome", "out", 2114, 557, transforms=[OneHot()])
        print(fit["test"]["pearson"])
    """
    folders = list(folder) if isinstance(folder, list | tuple) and folder else [folder]
    steps = open_genome(folders, keeps=False)  # type: ignore[arg-type]
    layout, base = steps.layout, steps.records.parts[0]
    targets = _targets_of(steps, both_strands)
    tracks = targets.tracks or ()
    units = [unit for path in base.folders for unit in units_of(path)]
    shape = WindowShape(length, crop, layout.bin, as_flags=False)
    options = ReadOptions(check_int("batching", batching), transforms=transforms)
    _check_transforms(options.transforms)
    numbers = _chromosomes(layout.assembly(base.folder), chroms)
    out, names = locate(out), list(map(file_name, tracks))
    files = {track: join(out, name) for track, name in zip(tracks, names)}
    _check_spares_sources(list(files.values()), units)

    scores = _Scores(layout, tracks, units)
    lengths = {layout.names[number]: layout.lengths[number] for number in numbers}
    with writing_bigwigs(out, names, lengths, layout.bin) as bigwigs:
        for windows in _rounds(steps, shape, numbers, batching):
            view = Records(RecordSet((windows,)))
            predicted = _predict(function, view, batching, options.transforms)
            if both_strands:
                other = _predict(
                    function, view, batching, [ReverseComplement(probability=1), *options.transforms]
                )
                predicted = (predicted + turned(targets, other)) / 2
            bins = _Bins.of(windows, predicted, view.column("targets"))
            for track, unit in enumerate(units):
                with np.errstate(over="ignore", invalid="ignore"):
                    values = unit.undo(bins.predicted[:, track], layout.bin, bins.sizes).astype(np.float32)
                _check_finite(values, bins, track, tracks[track], layout)
                bigwigs.add(track, values)
            scores.add(bins)
    return scores.results() | {"files": files}


def _targets_of(steps: Steps, both_strands: bool) -> Field:
    folder = steps.records.parts[0].folder
    if "targets" not in steps.schema:
        raise UsageError(
            f"{folder} has no tracks, which give the files their names and units. Convert with --tracks."
        )
    if both_strands and steps.schema["targets"].strand_pairs is None:
        raise UsageError(
            f"Some tracks of {folder} look like two strands, and it does not say whether they are, so the strands "
            "cannot be averaged. Convert it with a table of tracks that has the column strand_pair, or pass "
            "both_strands=False."
        )
    for split in set(steps.layout.splits) & set(_KEYS):
        raise UsageError(
            f"The split {split} has the name of a result. Convert {folder} with another name for it."
        )
    return steps.schema["targets"]


def _check_transforms(transforms: Transforms) -> None:
    for transform in transforms:
        if isinstance(transform, BuiltIn) and not isinstance(transform, OneHot | Kmers):
            raise UsageError(
                f"With {type(transform).__name__}, the results would not have the places or the units of the stored "
                "targets. Pass only the transforms that encode the DNA, and undo any other in your function."
            )


def _chromosomes(assembly: Assembly, chroms: Sequence[str] | None) -> np.ndarray:
    """Their numbers, in the order of their names, which is the usual one in a bigWig."""
    names = (
        assembly.names if chroms is None else [chroms] if isinstance(chroms, str) else list(map(str, chroms))
    )
    for name in names:
        if name not in assembly.numbers:
            spelling = assembly.spelling_of(name)
            remedy = f"It spells it {spelling}." if spelling else f"It has {some(assembly.names)}."
            raise UsageError(printable(f"chroms names {name!r}, which is not in {assembly.path}. {remedy}"))
    numbers = [
        assembly.numbers[name] for name in sorted(set(names)) if assembly.lengths[assembly.numbers[name]]
    ]
    if not numbers:
        raise UsageError("chroms names no chromosome that has bases. Leave it out to predict all.")
    return np.array(numbers)


def _check_spares_sources(paths: Sequence[str], units: Sequence[Units]) -> None:
    sources = {os.path.realpath(locate(unit.file)) for unit in units}
    for path in paths:
        if os.path.realpath(path) in sources:
            raise UsageError(
                f"{path} is the source of a track, and would be lost. Name another folder as out."
            )


def _rounds(steps: Steps, shape: WindowShape, numbers: np.ndarray, batching: int) -> Iterator[Windows]:
    """Windows whose target spans cover these chromosomes, a few whole batches at a time."""
    ends = np.array(steps.layout.lengths)[numbers] + shape.span - 1
    sites = Sites(tile(numbers, np.zeros_like(numbers), ends, shape.span, shape.span), shape.span)
    window_bytes = Windows(steps, shape, sites).record_bytes
    count = max(_ROUND_BYTES // window_bytes // batching, 1) * batching
    steps.keep_at_least(4 * count * window_bytes)  # each round is read up to three times
    for first in range(0, len(sites), count):
        yield Windows(steps, shape, Sites.listed(*sites.at(np.arange(first, min(first + count, len(sites))))))


def _predict(
    function: Callable[[Batch], Any], view: Records, batching: int, transforms: Transforms
) -> np.ndarray:
    """float32 `[windows, bins, tracks]`."""
    targets = view.schema["targets"]
    bins, tracks = targets.unit_shape
    result = predict(function, view, batching=batching, transforms=transforms, per_position=False)
    if isinstance(result, dict):
        raise UsageError(
            f"The function returned a dict of {some(map(str, result))}. Return only the tracks' array."
        )
    if result.shape[1:] not in [(bins, tracks), *([(bins,)] if tracks == 1 else [])]:
        raise UsageError(
            f"The function returned {list(result.shape[1:])} for each window, and the targets are [{bins}, {tracks}]: "
            f"bins of {targets.bin}, and tracks. Pass the model's length and crop, and put the tracks on the last axis."
        )
    return result.astype(np.float32, copy=False).reshape(-1, bins, tracks)


class _Bins(NamedTuple):
    """Bins within their chromosomes. `sizes` counts their bases, and the values are `[bins, tracks]`."""

    chromosomes: np.ndarray
    starts: np.ndarray
    sizes: np.ndarray
    predicted: np.ndarray
    stored: np.ndarray

    @classmethod
    def of(cls, windows: Windows, predicted: np.ndarray, stored: np.ndarray) -> "_Bins":
        tiles, shape, offsets = windows.sites.tiles, windows.shape, windows.steps.layout.offsets
        chromosomes = np.broadcast_to(tiles["series"][:, None], stored.shape[:2])
        starts = tiles["start"][:, None] + np.arange(0, shape.span, shape.bin)
        sizes = np.minimum(offsets[chromosomes + 1] - offsets[chromosomes] - starts, shape.bin)
        inside = sizes > 0
        return cls(*(array[inside] for array in (chromosomes, starts, sizes, predicted, stored)))


def _check_finite(values: np.ndarray, bins: _Bins, track: int, name: str, layout: Layout) -> None:
    """NaN may stand only where the targets have it too."""
    predicted = bins.predicted[:, track]
    is_without_data = np.isnan(predicted) & np.isnan(bins.stored[:, track])
    is_wrong = ~(np.isfinite(values) & np.isfinite(predicted)) & ~is_without_data
    if is_wrong.any():
        at = is_wrong.argmax()
        raise DataError(
            printable(
                f"The function gave {predicted[at]:g} for {name} at {layout.names[bins.chromosomes[at]]}:"
                f"{bins.starts[at]}, which is no finite value in a bigWig. Check the model, also on windows with N."
            )
        )


class _Scores:
    """How well the predictions fit: in all measured bins, and in those of each split."""

    def __init__(self, layout: Layout, tracks: Sequence[str], units: Sequence[Units]) -> None:
        self._layout, self._tracks, self._units = layout, tracks, units
        self._all = _Correlation(len(tracks))
        self._by_split: dict[int, _Correlation] = {}
        gaps = np.array(layout.gaps, np.int64).reshape(-1, 3)
        self._gap_starts = layout.offsets[gaps[:, 0]] + gaps[:, 1]
        self._gap_ends = np.append(0, layout.offsets[gaps[:, 0]] + gaps[:, 2])

    def add(self, bins: _Bins) -> None:
        """A bin in a run of N was not measured, and one that two splits share counts for neither."""
        layout = self._layout
        places = layout.offsets[bins.chromosomes] + bins.starts
        is_measured = (
            places + bins.sizes > self._gap_ends[self._gap_starts.searchsorted(places, side="right")]
        )
        is_measured &= ~np.isin(bins.chromosomes, [*layout.unmeasured, *layout.untiled, *layout.unplaced])
        ends = bins.starts + bins.sizes
        splits = splits_holding(layout.stretches, layout.offsets, bins.chromosomes, bins.starts, ends)
        is_clipped = np.stack(
            [unit.is_clipped(values) for unit, values in zip(self._units, bins.stored.T)], axis=1
        )
        for split in np.unique(splits[is_measured]).tolist():
            chosen = is_measured & (splits == split)
            values = bins.predicted[chosen], bins.stored[chosen], is_clipped[chosen]
            self._all.add(*values)
            if split >= 0:
                self._by_split.setdefault(split, _Correlation(len(self._tracks))).add(*values)

    def results(self) -> dict[str, Any]:
        splits = {
            self._layout.splits[n]: self._by_split[n].results(self._tracks) for n in sorted(self._by_split)
        }
        return self._all.results(self._tracks) | splits


class _Correlation:
    """Pearson's r of each track, from sums. These count from the first bin's values, so that nothing cancels."""

    def __init__(self, tracks: int) -> None:
        self._count = 0
        self._origins = np.zeros((2, tracks))
        self._sums = np.zeros((5, tracks))
        self._clipped = np.zeros(tracks, np.int64)

    def add(self, predicted: np.ndarray, stored: np.ndarray, is_clipped: np.ndarray) -> None:
        if not self._count:
            self._origins[:] = predicted[0], stored[0]
        x, y = predicted - self._origins[0], stored - self._origins[1]
        products = [np.einsum("bt,bt->t", *pair) for pair in ((x, x), (y, y), (x, y))]
        self._sums += [x.sum(axis=0), y.sum(axis=0), *products]
        self._count += len(x)
        self._clipped += is_clipped.sum(axis=0)

    def results(self, tracks: Sequence[str]) -> dict[str, Any]:
        """r is NaN without bins, or if either side is constant."""
        with np.errstate(invalid="ignore", divide="ignore"):
            x, y, xx, yy, xy = self._sums / self._count
            pearson = ((xy - x * y) / np.sqrt((xx - x * x) * (yy - y * y))).clip(-1, 1)
        return {
            "pearson": dict(zip(tracks, pearson.tolist())),
            "bins": self._count,
            "clipped": dict(zip(tracks, self._clipped.tolist())),
        }
