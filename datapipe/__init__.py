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
    from datapipe import batching, dna, tpu_padding, transforms
    from datapipe.batching import Buckets, Packing
    from datapipe.beam_jobs.api import convert, write
    from datapipe.dataset.records import Records, mix, open_records
    from datapipe.format.schema import Field, Schema
    from datapipe.reading.adapters.keras_batches import keras_batches
    from datapipe.reading.adapters.numpy_batches import NumpyBatches, numpy_batches
    from datapipe.reading.adapters.torch_batches import torch_batches
    from datapipe.reading.prediction.predict import predict
    from datapipe.reading.tf_data.distribute import distribute
    from datapipe.reading.tf_data.estimator import make_input_fn
    from datapipe.reading.tf_data.load import load
    from datapipe.reading.tf_data.stream.foreign.feature import Feature
    from datapipe.reading.tf_data.stream.pipeline import stream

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
    "Feature": "reading.tf_data.stream.foreign.feature",
    "Field": "format.schema",
    "NumpyBatches": "reading.adapters.numpy_batches",
    "Packing": "batching",
    "Records": "dataset.records",
    "Schema": "format.schema",
    "batching": None,
    "beam_jobs": None,
    "convert": "beam_jobs.api",
    "distribute": "reading.tf_data.distribute",
    "dna": None,
    "keras_batches": "reading.adapters.keras_batches",
    "load": "reading.tf_data.load",
    "make_input_fn": "reading.tf_data.estimator",
    "mix": "dataset.records",
    "numpy_batches": "reading.adapters.numpy_batches",
    "open_records": "dataset.records",
    "predict": "reading.prediction.predict",
    "stream": "reading.tf_data.stream.pipeline",
    "torch_batches": "reading.adapters.torch_batches",
    "tpu_padding": None,
    "training": None,
    "transforms": None,
    "write": "beam_jobs.api",
}


def __getattr__(name: str) -> Any:
    return load_name(__name__, _HOMES, name)


def __dir__() -> list[str]:
    return list(__all__)
