"""Writes samples and scores to files, which appear whole or not at all."""

import io
import os
from collections.abc import Mapping
from typing import IO

import h5py
import numpy as np

from datapipe import dna
from datapipe._core.extras import require
from datapipe._version import VERSION
from datapipe.errors import UsageError
from datapipe.storage import locate, store_for
from datapipe.training.builtin.data.data_spec import DataSpec
from datapipe.training.builtin.data.pictures import picture

ARRAY_FORMATS = {".npz": "npz", ".h5": "hdf5", ".hdf5": "hdf5"}
SAMPLE_FORMATS = ARRAY_FORMATS | {".fa": "fasta", ".fasta": "fasta", ".png": "png"}
_SMALLEST_SIDE = 512
_MOST_COLUMNS = 32

Arrays = Mapping[str, np.ndarray]


def check_output(path: str, formats: Mapping[str, str], spec: DataSpec) -> str:
    """Returns the format that the file's name asks for. Call it before the work that fills the file."""
    kind = formats.get(os.path.splitext(path)[1].lower())
    if kind is None:
        raise UsageError(f"{path}: cannot tell the format. End the name with {', '.join(formats)}.")
    if kind == "fasta" and not spec.dna:
        raise UsageError(f"{path}: FASTA holds DNA, and {spec.field} is not DNA. Write .h5, .npz or .png.")
    if kind == "hdf5" and h5py.is_hdf5(locate(path)):
        with h5py.File(locate(path)) as file:
            # Sources are HDF5 files too, and often lie in the same folder.
            if "written_by" not in file.attrs or not {"samples", "score"} & set(file):
                raise UsageError(
                    f"{path} holds other data, which would be lost. Name another file, or delete it."
                )
    return kind


def write_results(path: str, kind: str, arrays: Arrays, spec: DataSpec) -> None:
    """`kind` is from `check_output`, and `arrays` from `Run.sample` or `Run.score`."""
    target = locate(path)
    with store_for(target).create(target) as file:
        if kind == "npz":
            np.savez(file, **arrays)  # type: ignore[arg-type]
        elif kind == "hdf5":
            _write_hdf5(file, arrays)
        elif kind == "fasta":
            _write_fasta(file, arrays)
        else:
            _write_png(file, arrays, spec)


def _write_hdf5(file: IO[bytes], arrays: Arrays) -> None:
    # HDF5 reads back what it writes, which a store's file does not allow.
    content = io.BytesIO()
    with h5py.File(content, "w") as hdf5:
        hdf5.attrs["written_by"] = f"datapipe {VERSION}"
        hdf5.update(arrays)
    file.write(content.getbuffer())


def _write_fasta(file: IO[bytes], drawn: Arrays) -> None:
    for number, (ids, length) in enumerate(zip(drawn["samples"], drawn["lengths"])):
        header = f">sample_{number}"
        if "labels" in drawn:
            header += f" label={drawn['labels'][number]}"
        if "conditions" in drawn:
            header += f" condition={','.join(map(str, drawn['conditions'][number].ravel()))}"
        file.write(f"{header}\n{dna.decode(ids[:length])}\n".encode())


def _write_png(file: IO[bytes], drawn: Arrays, spec: DataSpec) -> None:
    columns = None
    if "labels" in drawn and 1 < len(spec.classes) <= _MOST_COLUMNS:
        # With a column for each class, the samples of one class stand below each other.
        in_turn = np.array_equal(drawn["labels"], np.resize(spec.classes, len(drawn["labels"])))
        columns = min(len(spec.classes), len(drawn["labels"])) if in_turn else None
    pixels = np.round(picture(drawn["samples"], spec, columns) * 255).astype(np.uint8)
    zoom = max(_SMALLEST_SIDE // max(pixels.shape[:2]), 1)
    pixels = pixels.repeat(zoom, 0).repeat(zoom, 1)
    image = require("PIL.Image", "train").fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    image.save(file, "PNG")
