"""Conversion as a Beam pipeline, and its two ends for use in a pipeline of your own.

pipeline | ReadHDF5("reads.h5", ["s=sequence,dna"]) | beam.Map(your_step) | WriteDataset("out")
"""

from typing import TYPE_CHECKING, Any

from datapipe._core.extras import load_name

if TYPE_CHECKING:
    from datapipe.beam_jobs.ptransforms import ReadHDF5, Slab, WriteDataset

__all__ = ["ReadHDF5", "Slab", "WriteDataset"]


def __getattr__(name: str) -> Any:
    return load_name(__name__, dict.fromkeys(__all__, "ptransforms"), name)
