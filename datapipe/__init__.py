"""From HDF5 to an accelerator: convert with Beam, then read planned, static-shape batches.

Names load on first use, so that importing the package imports neither TensorFlow nor Beam.
"""

import importlib
from typing import TYPE_CHECKING, Any

from datapipe._version import VERSION as __version__
from datapipe.errors import DataError, DatapipeError, UsageError

if TYPE_CHECKING:
    from datapipe import batching, dna, tpu_padding, transforms
    from datapipe.batching import Buckets, Packing
    from datapipe.beam_jobs.convert import convert
    from datapipe.inputs.distributed import distribute
    from datapipe.inputs.estimator import make_input_fn
    from datapipe.inputs.features import Feature
    from datapipe.inputs.loading import load
    from datapipe.inputs.numpy_reader import numpy_batches
    from datapipe.inputs.streaming import stream
    from datapipe.records.access import open_records

__all__ = [
    "Buckets",
    "DataError",
    "DatapipeError",
    "Feature",
    "Packing",
    "UsageError",
    "__version__",
    "batching",
    "convert",
    "distribute",
    "dna",
    "load",
    "make_input_fn",
    "numpy_batches",
    "open_records",
    "stream",
    "tpu_padding",
    "transforms",
]

_HOMES = {
    "Buckets": "batching",
    "Feature": "inputs.features",
    "Packing": "batching",
    "convert": "beam_jobs.convert",
    "distribute": "inputs.distributed",
    "load": "inputs.loading",
    "make_input_fn": "inputs.estimator",
    "numpy_batches": "inputs.numpy_reader",
    "open_records": "records.access",
    "stream": "inputs.streaming",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"datapipe.{_HOMES[name]}"), name)
    if name in __all__ or name in ("beam_jobs", "training"):
        return importlib.import_module(f"datapipe.{name}")
    raise AttributeError(f"module 'datapipe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
