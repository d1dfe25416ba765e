"""Writes samples as NumPy arrays, FASTA or a picture."""

import os
from collections.abc import Mapping
from typing import IO, TYPE_CHECKING, Any

import numpy as np

from datapipe import dna
from datapipe._core.extras import require
from datapipe.errors import UsageError
from datapipe.storage import locate, store_for
from datapipe.training.builtin.data.data_spec import DataSpec

if TYPE_CHECKING:
    from datapipe.training.builtin.runs.trained_run import Run

_FORMATS = {".npz": "npz", ".fa": "fasta", ".fasta": "fasta", ".png": "png"}
_SMALLEST_SIDE = 512


def format_of(path: str) -> str:
    """The format that a file's name asks for."""
    suffix = os.path.splitext(path)[1].lower()
    if suffix not in _FORMATS:
        raise UsageError(f"{path}: cannot tell the format. End the name with {', '.join(_FORMATS)}.")
    return _FORMATS[suffix]


def write_samples(
    run: "Run", path: str, count: int, seed: int, label: int | None, length: int | None
) -> None:
    """Draws samples into a file, which appears whole or not at all."""
    subject, kind = run._subject, format_of(path)
    if kind == "fasta" and not subject.dna:
        raise UsageError(f"{path}: FASTA holds DNA, and {subject.field} is not DNA. Write .npz or .png.")
    drawn: dict[str, Any] = run.sample(count, seed=seed, label=label, length=length)
    target = locate(path)
    with store_for(target).create(target) as file:
        if kind == "npz":
            np.savez(file, **drawn)
        elif kind == "fasta":
            _write_fasta(file, drawn)
        else:
            # With a column for each class, the samples of one class stand below each other.
            by_class = label is None and 1 < len(subject.classes) <= 32
            _write_png(
                file, drawn["samples"], subject, min(len(subject.classes), count) if by_class else None
            )


def _write_fasta(file: IO[bytes], drawn: Mapping[str, np.ndarray]) -> None:
    for number, (ids, length) in enumerate(zip(drawn["samples"], drawn["lengths"])):
        note = f" label={drawn['labels'][number]}" if "labels" in drawn else ""
        file.write(f">sample_{number}{note}\n{dna.decode(ids[:length])}\n".encode())


def _write_png(file: IO[bytes], samples: np.ndarray, subject: DataSpec, columns: int | None) -> None:
    from datapipe.training.builtin.data.pictures import picture

    pixels = np.round(picture(samples, subject, columns) * 255).astype(np.uint8)
    zoom = max(_SMALLEST_SIDE // max(pixels.shape[:2]), 1)
    pixels = pixels.repeat(zoom, 0).repeat(zoom, 1)
    require("PIL.Image", "train").fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels).save(
        file, "PNG"
    )
