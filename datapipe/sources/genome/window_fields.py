"""The fields of a dataset of windows, whether it is made from a genome or imported."""

from collections.abc import Sequence

import numpy as np

from datapipe._core.ragged import Column, Ragged
from datapipe.format.schema import Field

COORDINATES = (
    Field("chrom", "text", "uint8", (None,)),
    Field("start", "array", "int64", ()),
    Field("end", "array", "int64", ()),
)
STRAND = Field("strand", "array", "int8", ())


def coordinate_columns(chromosomes: Sequence[str], starts: np.ndarray, span: int) -> dict[str, Column]:
    """The values of `COORDINATES`, for targets that cover `span` bases from each start."""
    starts = np.ascontiguousarray(starts, np.int64)
    return {
        "chrom": Ragged.of_bytes([name.encode() for name in chromosomes]),
        "start": starts,
        "end": starts + span,
    }
