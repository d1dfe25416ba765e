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
    from datapipe.dataset.records import open_records
    from datapipe.reading.adapters.numpy_batches import numpy_batches
    from datapipe.reading.tf_data.distribute import distribute
    from datapipe.reading.tf_data.estimator import make_input_fn
    from datapipe.reading.tf_data.load import load
    from datapipe.reading.tf_data.stream.features import Feature
    from datapipe.reading.tf_data.stream.pipeline import stream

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
    "Feature": "reading.tf_data.stream.features",
    "Packing": "batching",
    "convert": "beam_jobs.convert",
    "distribute": "reading.tf_data.distribute",
    "load": "reading.tf_data.load",
    "make_input_fn": "reading.tf_data.estimator",
    "numpy_batches": "reading.adapters.numpy_batches",
    "open_records": "dataset.records",
    "stream": "reading.tf_data.stream.pipeline",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"datapipe.{_HOMES[name]}"), name)
    if name in __all__ or name in ("beam_jobs", "training"):
        return importlib.import_module(f"datapipe.{name}")
    raise AttributeError(f"module 'datapipe' has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
