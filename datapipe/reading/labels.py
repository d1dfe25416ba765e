"""The last steps of every reader, on arrays or tensors: transforms, and setting the label apart."""

from typing import Any

from datapipe._core.arrays import backend_of
from datapipe._core.hashing import derive
from datapipe.errors import UsageError
from datapipe.reading.spec import BatchSpec
from datapipe.transforms import _Transform
from datapipe.transforms.positions import Positions


def finish(batch: dict[str, Any], spec: BatchSpec, epoch: Any) -> Any:
    """A dict, or with a label `(features, label, weight)` as Keras takes them."""
    options = spec.options
    for number, transform in enumerate(options.transforms):
        if isinstance(transform, _Transform):
            batch = batch | transform._apply(batch, spec, epoch, derive(options.seed, "transform", number))
            continue
        if not callable(transform) or not isinstance(batch := transform(dict(batch)), dict):
            raise UsageError(
                f"{transform!r} is no transform. Use those of datapipe.transforms, or a function that takes a "
                "batch's dict and returns a dict."
            )
    if options.label is None:
        return batch
    field = spec.schema[options.label]
    per_position = field.variable and field.kind != "text"
    real = Positions(batch, field, spec).real if per_position else batch["record_id"] >= 0
    features = {key: value for key, value in batch.items() if key != field.name}
    return features, batch[field.name], backend_of(real).cast(real, "float32")
