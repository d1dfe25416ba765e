"""From HDF5 to an accelerator: convert with Beam, then read planned, static-shape batches.

`convert` writes a dataset, `open_records` opens it, and `Buckets.fit` chooses its shapes. Then `numpy_batches`,
`torch_batches`, `keras_batches` or `load` (for `tf.data`) gives the batches.

Names load on first use, so that importing the package imports no framework and not Beam.
"""

from typing import TYPE_CHECKING, Any

from datapipe._core.extras import load_name
from datapipe._version import VERSION as __version__
from datapipe.errors import DataError, DatapipeError, UsageError

if TYPE_CHECKING:
    from datapipe import batching, dna, genomics, tpu_padding, transforms
    from datapipe.batching import Buckets, Packing
    from datapipe.beam_jobs.api import convert, write
    from datapipe.dataset.records import Records, mix, open_records
    from datapipe.format.schema import Field, Schema
    from datapipe.reading.distribute import distribute
    from datapipe.reading.estimator import make_input_fn
    from datapipe.reading.predict import predict
    from datapipe.reading.readers import NumpyBatches, keras_batches, numpy_batches, torch_batches
    from datapipe.reading.stream.foreign import Feature
    from datapipe.reading.stream.pipeline import stream
    from datapipe.reading.tf.load import load

__all__ = [
    "Buckets",
    "DataError",
    "DatapipeError",
    "Feature",
    "Field",
    "NumpyBatches",
    "Packing",
    "Records",
    "Schema",
    "UsageError",
    "__version__",
    "batching",
    "convert",
    "distribute",
    "dna",
    "genomics",
    "keras_batches",
    "load",
    "make_input_fn",
    "mix",
    "numpy_batches",
    "open_records",
    "predict",
    "stream",
    "torch_batches",
    "tpu_padding",
    "transforms",
    "write",
]

_HOMES = {
    "Buckets": "batching",
    "Feature": "reading.stream.foreign",
    "Field": "format.schema",
    "NumpyBatches": "reading.readers",
    "Packing": "batching",
    "Records": "dataset.records",
    "Schema": "format.schema",
    "batching": None,
    "beam_jobs": None,
    "convert": "beam_jobs.api",
    "distribute": "reading.distribute",
    "dna": None,
    "genomics": None,
    "keras_batches": "reading.readers",
    "load": "reading.tf.load",
    "make_input_fn": "reading.estimator",
    "mix": "dataset.records",
    "numpy_batches": "reading.readers",
    "open_records": "dataset.records",
    "predict": "reading.predict",
    "stream": "reading.stream.pipeline",
    "torch_batches": "reading.readers",
    "tpu_padding": None,
    "training": None,
    "transforms": None,
    "write": "beam_jobs.api",
}


def __getattr__(name: str) -> Any:
    return load_name(__name__, _HOMES, name)


def __dir__() -> list[str]:
    return list(__all__)
