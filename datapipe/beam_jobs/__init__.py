"""Conversion as a Beam pipeline, and its two ends for use in a pipeline of your own.

pipeline | ReadHDF5("reads.h5", ["s=sequence,dna"]) | beam.Map(your_step) | WriteDataset("out")
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from datapipe.beam_jobs.ptransforms import ReadHDF5, Slab, WriteDataset

__all__ = ["ReadHDF5", "Slab", "WriteDataset"]


def __getattr__(name: str) -> Any:
    # Importing Beam takes seconds, and a large conversion needs it only in another process.
    if name in __all__:
        return getattr(importlib.import_module("datapipe.beam_jobs.ptransforms"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
