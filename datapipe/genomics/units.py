"""From a track's stored values back to those of its source. `sources/genome/binning.py` has the way there."""

from dataclasses import dataclass

import numpy as np

from datapipe.format.genomes import genome_settings
from datapipe.format.manifest import read_manifest

_FLOAT16_MAX = 65504.0
_ROUNDING = 2.0**-10  # of a bound that was stored as float16


@dataclass(frozen=True)
class Units:
    """How one track was made from its `file`. `scaling` is that of `--scaling`, and the rest is the table's."""

    file: str
    scaling: str
    sum_stat: str
    scale: float
    clip_soft: float | None
    clip: float | None

    def undo(self, stored: np.ndarray, bin: int, bases: np.ndarray) -> np.ndarray:
        """The mean over each bin's `bases`, which are `bin` but at a chromosome's end; or its maximum or median.

        A model may give what the scaling never does, such as a negative root. That counts as the nearest value that it
        can give.
        """
        is_borzoi = self.scaling == "borzoi"
        pooling, _, power = self.sum_stat.partition("_")
        values = stored.astype(np.float64) / (self.scale if is_borzoi else 1)
        if self.clip_soft is not None:
            knee = self.clip_soft if is_borzoi else self.clip_soft - 1
            values = np.where(values > self.clip_soft, knee + (values - knee) ** 2, values)
        if pooling == "peak":
            values = values.clip(0, 1) ** 2 / 4
        elif power and is_borzoi:
            values = np.maximum(values, 0) ** (4 / 3)
        elif power:
            values = np.maximum(values + 1, 0) ** (2 if power == "sqrt" else 4 / 3) - 1
        if not is_borzoi:
            values /= self.scale
        if pooling in ("max", "median"):
            return values
        return values * (1 if pooling == "sum" else bin) / bases

    def is_clipped(self, stored: np.ndarray) -> np.ndarray:
        """Which values stand at a bound, so that the source may have had any greater one."""
        bound = np.inf if self.clip is None else self.clip
        if self.sum_stat == "peak":
            bound = min(bound, 1)
        if self.scaling == "borzoi":
            bound *= abs(self.scale)
        if self.scaling != "exact":
            bound = min(bound, _FLOAT16_MAX)
        return np.abs(stored) >= bound * (1 - _ROUNDING)


def units_of(folder: str) -> list[Units]:
    """Of each track of a genome's dataset."""
    (settings,) = genome_settings(read_manifest(folder))
    return [
        Units(t["file"], settings["scaling"], t["sum_stat"], t["scale"], t["clip_soft"], t["clip"])
        for t in settings["track_settings"]
    ]
