"""The HDF5 file of `predict(out=...)`."""

import contextlib
import os
import secrets
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

from datapipe.dataset.records import Records, record_set_of
from datapipe.errors import UsageError
from datapipe.reading.prediction.placement import Placement
from datapipe.storage import is_remote

_SOURCES_AT_ONCE = 1 << 16
_COORDINATES = ("chrom", "start", "end", "strand")
_OTHER_FORMATS = (
    *(".bw", ".bigwig", ".wig", ".bed", ".bedgraph", ".bg", ".vcf", ".fa", ".fasta"),
    *(".npy", ".npz", ".pt", ".pkl", ".zarr", ".parquet", ".csv", ".tsv", ".txt", ".json", ".jsonl", ".gz"),
)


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
            "save the arrays yourself."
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
        """Copies the fields that say where in a genome each record lies, unless a result has taken the name."""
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
