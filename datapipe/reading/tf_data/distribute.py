"""`distribute`: input for a `tf.distribute` strategy."""

import os
from numbers import Integral
from typing import Any

from datapipe.batching import Buckets, Packing, shapes_of
from datapipe.errors import UsageError
from datapipe.reading.tf_data.load import load
from datapipe.reading.tf_data.stream.pipeline import stream
from datapipe.reading.tf_data.tensors import no_autograph, tf
from datapipe.tpu_padding import Folding


def distribute(
    strategy: Any,
    path: str | os.PathLike[str],
    split: str = "train",
    *,
    reader: str = "auto",
    fold: bool = False,
    **options: Any,
) -> Any:
    """A distributed dataset in which every replica gets the same static shape at each step.

    Replica `r` of `R` gets the `r`-th of `R` equal runs of rows of each global batch.

    Args:
        reader: "load", "stream", or "auto", which streams if the strategy's workers run no Python.
        fold: give all buckets one shape, as `TPUStrategy` wants. The result's `folding` then unfolds them.
        **options: those of `load`, except the host, which the strategy knows. With `label`, for Keras,
            bools become uint8 and text is left out.
    """
    readers: dict[str, Any] = {
        "load": load,
        "stream": stream,
        "auto": stream if _is_remote(strategy) else load,
    }
    if reader not in readers or {"host_index", "host_count"} & options.keys():
        raise UsageError(
            "reader must be auto, load or stream, and the strategy decides host_index and host_count."
        )
    batching, replicas = options.get("batching"), strategy.num_replicas_in_sync
    sizes = list(shapes_of(batching).batch_sizes) if isinstance(batching, Buckets | Packing) else [batching]
    if any(isinstance(size, Integral) and size % replicas for size in sizes):
        raise UsageError(
            f"The batch sizes {sizes} cannot be divided among {replicas} replicas. Fit buckets with "
            f"batch_multiple={replicas}, or choose such sizes."
        )
    added: dict[str, Any] = {}

    def for_host(context: Any) -> Any:
        hosts = context.num_input_pipelines
        dataset = readers[reader](
            path, split, host_index=context.input_pipeline_id, host_count=hosts, **options
        )
        added["steps_per_epoch"] = dataset.steps_per_epoch
        if fold:
            added["folding"] = folding = Folding.of(dataset)
            dataset = dataset.map(
                no_autograph(lambda *batch: folding.fold(whole_batch(batch), replicas // hosts))
            )
        elif options.get("label"):
            dataset = dataset.map(no_autograph(_summable))
        return in_pieces(dataset, replicas // hosts)

    distributed = strategy.distribute_datasets_from_function(for_host)
    vars(distributed).update(added)
    return distributed


def _summable(features: dict[str, Any], label: Any, weight: Any) -> tuple[Any, ...]:
    """Keras sums its first batch over the replicas, which fails for bools and strings."""

    def number(tensor: Any) -> Any:
        return tf.cast(tensor, tf.uint8) if tensor.dtype == tf.bool else tensor

    return (
        {key: number(value) for key, value in features.items() if value.dtype != tf.string},
        number(label),
        weight,
    )


def whole_batch(arguments: tuple[Any, ...]) -> Any:
    """`Dataset.map` spreads a tuple over its function's arguments."""
    return arguments if len(arguments) > 1 else arguments[0]


def in_pieces(dataset: Any, pieces: int) -> Any:
    """Cuts each batch into consecutive batches. Strategies deal those to replicas, which must share a bucket."""
    if pieces == 1:
        return dataset

    def cut(tensor: Any) -> Any:
        shape = tf.shape(tensor)
        stacked = tf.reshape(tensor, tf.concat([[pieces, shape[0] // pieces], shape[1:]], 0))
        return tf.ensure_shape(
            stacked, [pieces, tensor.shape[0] and tensor.shape[0] // pieces, *tensor.shape[1:]]
        )

    return dataset.map(no_autograph(lambda *batch: tf.nest.map_structure(cut, whole_batch(batch)))).unbatch()


def _is_remote(strategy: Any) -> bool:
    if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return False  # each worker runs the user's program
    if strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy():
        return False  # the default strategy has no devices to ask for
    jobs = {tf.DeviceSpec.from_string(device).job for device in strategy.extended.worker_devices}
    return bool(jobs - {None, "localhost"})
