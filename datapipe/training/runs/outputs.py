"""What a trained model writes: files of samples and scores, and a SavedModel that needs no datapipe or Keras."""

import io
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO

import h5py
import numpy as np
import tensorflow as tf

from datapipe import dna
from datapipe._core.extras import require
from datapipe._version import VERSION
from datapipe.errors import UsageError
from datapipe.storage import join, locate, store_for
from datapipe.training.data.spec import DataSpec, picture
from datapipe.training.models.model import Model, SampleDrawer

ARRAY_FORMATS = {".npz": "npz", ".h5": "hdf5", ".hdf5": "hdf5"}
SAMPLE_FORMATS = ARRAY_FORMATS | {".fa": "fasta", ".fasta": "fasta", ".png": "png"}
_SMALLEST_SIDE = 512
_MOST_COLUMNS = 32
Arrays = Mapping[str, np.ndarray]
_GRAPH = "saved_model.pb"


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


def write_saved_model(model: Model, folder: str) -> list[str]:
    """Returns the files. `Run.export` describes the functions."""
    store = store_for(folder)
    names = store.names(folder)
    if (names and _GRAPH not in names) or Path(folder).is_file():
        raise UsageError(f"{folder} exists and is no SavedModel. Name a new or an empty folder with -o.")
    module = _module_of(model)
    signatures = {"serving_default": module.sample, "sample_given": module.sample_given}
    with tempfile.TemporaryDirectory() as scratch:
        tf.saved_model.save(module, scratch, signatures)
        files = [file.relative_to(scratch).as_posix() for file in Path(scratch).rglob("*") if file.is_file()]
        # The graph goes first and comes last, so that it is never found beside other weights than its own.
        store.delete(join(folder, _GRAPH))
        for name in sorted(files, key=lambda name: name == _GRAPH):
            store.write(join(folder, name), Path(scratch, name).read_bytes())
    return sorted(join(folder, name) for name in files)


def _module_of(model: Model) -> tf.Module:
    spec, drawer = model.spec, SampleDrawer(model)
    input_specs = {}
    if spec.label is not None:
        input_specs["labels"] = tf.TensorSpec([None], tf.int64, "labels")
    if spec.condition is not None:
        input_specs["conditions"] = tf.TensorSpec([None, *spec.condition.shape], tf.float32, "conditions")
    if spec.has_lengths:
        input_specs["lengths"] = tf.TensorSpec([None], tf.int32, "lengths")
    seed_spec = tf.TensorSpec([], tf.int64, "seed")

    def draw(numbers: tf.Tensor, seed: tf.Tensor, inputs: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return {"samples": drawer.draw(numbers, seed, inputs), **inputs}

    traced_draw = tf.function(
        draw, input_signature=[tf.TensorSpec([None], tf.int32), seed_spec, input_specs], autograph=False
    )

    def sample(count: tf.Tensor, seed: tf.Tensor = 0) -> dict[str, tf.Tensor]:
        numbers = tf.range(count)
        return traced_draw(numbers, seed, drawer.complete(numbers, seed, {}))

    def sample_given(
        numbers: tf.Tensor, seed: tf.Tensor, inputs: dict[str, tf.Tensor]
    ) -> dict[str, tf.Tensor]:
        checks = []
        if spec.label is not None:
            known = tf.reduce_any(inputs["labels"][:, None] == tf.constant(spec.classes, tf.int64), 1)
            checks.append(tf.debugging.Assert(tf.reduce_all(known), [f"The classes are {spec.classes}."]))
        with tf.control_dependencies(checks):
            return traced_draw(numbers, seed, inputs)

    module = tf.Module()
    module.weights = [weight.value for weight in model.generator.weights]
    module.sample = tf.function(
        sample, input_signature=[tf.TensorSpec([], tf.int32, "count"), seed_spec], autograph=False
    )
    module.sample_given = tf.function(
        sample_given,
        input_signature=[tf.TensorSpec([None], tf.int32, "numbers"), seed_spec, input_specs],
        autograph=False,
    )
    return module
