"""`predict`: a function's results for every record, back in the records' order, in arrays or in a file."""

import contextlib
import itertools
import os
import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from datapipe.batching import planned_lengths, shapes_for
from datapipe.dataset.records import PathOrRecords, Records, as_records, record_set_of
from datapipe.errors import UsageError
from datapipe.planning.pieces import Pieces
from datapipe.reading.batches import Batches, window_for_store
from datapipe.reading.labels import fields_without_text
from datapipe.reading.loops import ReadAhead
from datapipe.reading.options import Batching, ReadOptions, Transforms, Window
from datapipe.reading.placement import PerPosition, Placement, StepResults, choose_placements
from datapipe.storage import is_remote
from datapipe.transforms.base import Batch

_SOURCES_AT_ONCE = 1 << 16
_COORDINATES = ("chrom", "series", "start", "end", "strand", "position")
_OTHER_FORMATS = (
    *(".bw", ".bigwig", ".wig", ".bed", ".bedgraph", ".bg", ".vcf", ".fa", ".fasta"),
    *(".npy", ".npz", ".pt", ".pkl", ".zarr", ".parquet", ".csv", ".tsv", ".txt", ".json", ".jsonl", ".gz"),
)
_DEFAULT_NAME = "prediction"


@contextlib.contextmanager
def prediction_file(out: str | os.PathLike[str], records: Records) -> Iterator["PredictionFile"]:
    """A file that has the records' origins. It appears at `out` only if the block ends without an error."""
    if is_remote(os.fspath(out)):
        raise UsageError(f"{out}: HDF5 cannot be written to an object store. Name a local file, and copy it.")
    path = Path(out).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"{out} cannot be written. Name a file in a folder that exists.")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise UsageError(
            f"predict writes HDF5, and {out} is named as another format. End the name in .h5, or leave out out= and "
            "save the arrays yourself. For bigWigs, use datapipe.genomics.predict_tracks."
        )
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.partial")
    try:
        with h5py.File(partial, "w") as file:
            output = PredictionFile(file)
            sources = output.write_origins(records)
            if path.exists() and any(os.path.exists(source) and path.samefile(source) for source in sources):
                raise UsageError(f"{out} is a source of these records, and would be lost. Name another file.")
            yield output
            output.write_coordinates(records)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


class PredictionFile:
    def __init__(self, file: h5py.File) -> None:
        self._file = file

    def write_origins(self, records: Records) -> set[str]:
        """Writes each record's id, file, row and any group. Returns the files."""
        self._file["record_id"] = records.column("record_id")
        if record_set_of(records).dataset_ids is not None:
            self._file["dataset_id"] = records.column("dataset_id")
        files = set()
        for start in range(0, len(records), _SOURCES_AT_ONCE):
            indices = range(start, min(start + _SOURCES_AT_ONCE, len(records)))
            origins = [records.source(index) for index in indices]
            part = slice(indices.start, indices.stop)
            rows = self._file.require_dataset("source_row", (len(records),), np.int64)
            rows[part] = [origin["row"] for origin in origins]
            for key in ("file", "group"):
                if any(key in origin for origin in origins):
                    texts = self._file.require_dataset(f"source_{key}", (len(records),), h5py.string_dtype())
                    texts[part] = np.array([os.fsencode(origin.get(key, "")) for origin in origins], object)
            files |= {origin["file"] for origin in origins}
        return files

    def write_coordinates(self, records: Records) -> None:
        """Copies the fields that say where in a genome or series each record lies, unless a result has the name."""
        for field in records.schema:
            if (
                field.name in _COORDINATES
                and field.name not in self._file
                and (field.kind == "text" or not field.shape)
            ):
                column = records.column(field.name)
                if field.kind == "text":
                    column = np.array([bytes(text) for text in column], h5py.string_dtype())
                self._file[field.name] = column

    def create(self, name: str, placement: Placement) -> h5py.Dataset:
        """The empty dataset of one result."""
        names = [name] if placement.offsets is None else [name, f"{name}_offsets"]
        if not isinstance(name, str) or name in ("", ".") or "/" in name or not name.isprintable():
            raise UsageError(
                f"A result cannot be stored as {name!r}: HDF5 needs a printable name without '/'. Return it under "
                "another key."
            )
        if any(key in self._file for key in names):
            raise UsageError(
                f"A result cannot be stored as {name!r}: the file has {', '.join(self._file)} already. Return it "
                "under another key."
            )
        if placement.offsets is not None:
            self._file[f"{name}_offsets"] = placement.offsets
        dtype = h5py.string_dtype() if placement.dtype == object else placement.dtype
        return self._file.create_dataset(name, placement.shape, dtype)


def predict(
    function: Callable[[Batch], Any],
    records: PathOrRecords,
    split: str | Sequence[str] = "train",
    *,
    batching: Batching,
    out: str | os.PathLike[str] | None = None,
    fields: Sequence[str] | None = None,
    transforms: Transforms = (),
    shuffle_window: Window = "auto",
    per_position: PerPosition = None,
) -> Any:
    """Calls `function` on every batch, and gives its results in the records' order, without filler or padding.

    A result with a value for each record becomes an array `[records, ...]`. One with a value for each
    position, or for each bin of them, becomes a list of arrays, each as long as its record. With
    `too_long="split"` the windows of such a result are joined again, and any other result has a row for each of
    a record's windows.

    Args:
        function: takes a batch's dict of NumPy arrays. It returns an array or tensor of any framework that has the
            batch's rows, or a dict of these.
        records: from `open_records`, a view, or a dataset's folder. Each record comes once, whatever its weight.
        split: the split to read, if `records` is a folder.
        batching: `Buckets`, `Packing`, or a batch size for one shape that fits the longest record.
        out: a local HDF5 file to write the results to, a batch at a time. It is replaced once all are written.
            Each result is a dataset under its key, or under `prediction`; a list is stored end to end, with
            `<name>_offsets`. Beside them are `record_id`, `source_file` and `source_row`, and any of the fields
            `chrom`, `series`, `start`, `end`, `strand` and `position`.
        fields: the names of the fields to read. By default all but text, which devices cannot hold.
        transforms: as for `numpy_batches`. Positions are given as the function returns them, even if a transform
            has reversed them.
        shuffle_window: read about this many shards at a time in large blocks, for object stores and slow disks.
            "auto" is 4 for `gs://` and `s3://`, and otherwise None.
        per_position: which results have positions along their second axis: True, False, or the keys of those that
            do. It is needed where that axis is as long as a padded field and no second bucket shows why. If several
            fields or their bins are that long, a dict gives the field for each key.

    Returns:
        An array, a list of arrays, or a dict of these if `function` returns a dict. None with `out`.

    Example:
        records = datapipe.open_records("digits", "test")
        scores = datapipe.predict(model.predict_on_batch, records, batching=256)
    """
    if not callable(function):
        raise UsageError(f"predict takes a function of a batch first, not {function!r}.")
    records = Records(record_set_of(as_records(records, split)).unweighted())
    _check_nothing_is_left_out(records, batching)
    options = ReadOptions(
        batching=batching,
        fields=fields_without_text(records.schema) if fields is None else fields,
        transforms=transforms,
        shuffle=False,
        shuffle_window=window_for_store(records) if shuffle_window == "auto" else shuffle_window,
    )
    batches = Batches(records, options)
    if out is not None:
        with prediction_file(out, records) as output:
            _fill(function, batches, per_position, output.create)
        return None
    arrays: dict[str, Any] = {}

    def create(name: str, placement: Placement) -> np.ndarray:
        array = np.empty(placement.shape, placement.dtype)
        arrays[name] = array if placement.offsets is None else np.split(array, placement.offsets[1:-1])
        return array

    is_dict = _fill(function, batches, per_position, create)
    return arrays if is_dict else arrays[_DEFAULT_NAME]


def _check_nothing_is_left_out(records: Records, batching: Batching) -> None:
    if getattr(batching, "too_long", None) not in ("drop", "crop"):
        return
    shapes = shapes_for(records.schema, batching)
    pieces = Pieces(planned_lengths(record_set_of(records), shapes.fields), shapes)
    if pieces.long_records:
        modes = '"split" or "truncate"' if len(shapes.fields) == 1 else '"truncate"'
        raise UsageError(
            f"{pieces.long_records:,} records are {pieces.too_long()}, and too_long={shapes.too_long!r} would leave "
            f"them out or cut them at random. Predict with too_long={modes}, or on a view without them."
        )


def _fill(
    function: Callable[[Batch], Any],
    batches: Batches,
    per_position: PerPosition,
    create: Callable[[str, Placement], Any],
) -> bool:
    """Writes every result into the array that `create` gives for it. Returns whether results come as a dict."""
    early = _telling_steps(batches)
    results = _results(function, batches, early)
    samples = list(itertools.islice(results, len(early)))
    placements = choose_placements(samples, batches, per_position)
    targets = {name: create(name, placement) for name, placement in placements.items()}
    for step in itertools.chain(samples, results):
        for name, placement in placements.items():
            placement.write(step, targets[name])
    return samples[0].is_dict


def _telling_steps(batches: Batches) -> set[int]:
    """Steps in which each padded field is at its shortest and its longest. They show what a result follows."""
    step_of_bucket: dict[int, int] = {}
    for step in range(batches.steps_per_epoch):
        step_of_bucket.setdefault(batches.bucket_of(step), step)
    sizes = []
    for number in step_of_bucket:
        spec, bucket = batches.buckets[number]
        sizes.append([spec.lengths[bucket], *(widths[bucket] for widths in spec.widths.values())])
    steps = list(step_of_bucket.values())
    return {steps[row] for row in (*np.argmin(sizes, axis=0), *np.argmax(sizes, axis=0))}


def _results(function: Callable[[Batch], Any], batches: Batches, early: set[int]) -> Iterator[StepResults]:
    """Of every step, with the `early` ones first. Only those few are read out of order, and fetch blocks twice."""
    in_order = enumerate(ReadAhead(batches, range(batches.steps_per_epoch)))
    early_batches = ((step, batches[step]) for step in sorted(early))
    other_batches = ((step, batch) for step, batch in in_order if step not in early)
    names = None
    for step, batch in itertools.chain(early_batches, other_batches):
        result = function(dict(batch))
        is_dict = isinstance(result, Mapping)
        named = result if is_dict else {_DEFAULT_NAME: result}
        names = names or set(named)
        if set(named) != names or not names:
            raise UsageError(
                f"The function returned the keys {list(named)} for one batch. It must return the same keys, and "
                "at least one, for all."
            )
        arrays = {name: _as_array(name, values) for name, values in named.items()}
        yield StepResults(arrays, is_dict, batch, batches.indices(step), batches.bucket_of(step))


def _as_array(name: str, values: Any) -> np.ndarray:
    if not hasattr(values, "shape"):
        raise UsageError(
            f"The function gave {type(values).__name__} as {name}. It must return an array with a row for each of "
            "the batch's rows, or for several results a dict of such arrays."
        )
    if hasattr(values, "detach"):  # of PyTorch, which may be on a device or have a gradient
        values = values.detach().cpu()
        if str(values.dtype) == "torch.bfloat16":
            values = values.float()
    array = np.asarray(values).copy()  # the function may write its next result into the same memory
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array
