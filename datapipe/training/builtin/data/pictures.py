"""Samples as one picture."""

import numpy as np

from datapipe.training.builtin.data.data_spec import SEQUENCE, DataSpec
from datapipe.training.layers.layout_layers import ImageGrid

# Padding, A, C, G, T and N, in the colours of sequence logos.
_BASE_COLOURS = np.array(
    [[1, 1, 1], [0.06, 0.59, 0.28], [0.15, 0.36, 0.6], [0.97, 0.7, 0.17], [0.84, 0.16, 0.22], [0.5, 0.5, 0.5]]
)


def picture(samples: np.ndarray, spec: DataSpec, columns: int | None = None) -> np.ndarray:
    """`float32 [height, width, 1 or 3]` from 0 to 1: a grid of images, or one line for each other record."""
    if spec.dna:
        return _BASE_COLOURS[samples.astype(int)].astype(np.float32)
    unit = (samples.astype(np.float32) - spec.low) / ((spec.high - spec.low) or 1)
    unit = np.clip(np.nan_to_num(unit), 0, 1)
    if spec.image_shape is None:
        if spec.layout == SEQUENCE:
            unit = unit.reshape(*unit.shape[:2], -1).mean(-1)
        return unit.reshape(len(unit), -1, 1)
    images = np.moveaxis(unit, 1, -1) if spec.channels_first else unit.reshape(-1, *spec.image_shape)
    shown = images[..., :3] if images.shape[-1] in (3, 4) else images.mean(-1, keepdims=True)
    return ImageGrid(columns, fill=0.5, dtype="float32")(shown).numpy()
