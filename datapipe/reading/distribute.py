"""`distribute`: input for a `tf.distribute` strategy."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from datapipe.batching import shapes_of
from datapipe.dataset.records import PathOrRecords
from datapipe.errors import UsageError
from datapipe.reading.stream.pipeline import stream
from datapipe.reading.tf.load import load
from datapipe.reading.tf.loops import taken_ahead_by
from datapipe.reading.tf.shapes import BucketShape, Folding, bucket_shapes_of, remember_shapes
from datapipe.reading.tf.tensors import Nest, in_pieces, map_batches, tf, without_text

# A strategy holds so many batches ready on their way to the devices.
_STEPS_AHEAD = 2


def distribute(
    strategy: tf.distribute.Strategy,
    path: PathOrRecords,
    split: str | Sequence[str] = "train",
    *,
    reader: str = "auto",
    fold: bool = False,
    **options: Any,
) -> tf.distribute.DistributedDataset:
    """A distributed dataset in which every replica gets the same static shape at each step.

    Replica `r` of `R` gets the `r`-th of `R` equal runs of rows of each global batch. Each loop goes on to the
    next epoch, and the result has the attributes `steps_per_epoch` and `set_epoch(n)`. Text is left out under
    `TPUStrategy` and when folding, with a warning.

    Args:
        strategy: it decides which host this is, and how many replicas share a batch.
        path: the dataset's folder, or records from `open_records`. A view needs the reader "load".
        split: the split to read from that folder, or a list of splits.
        reader: "load", "stream", or "auto", which streams if the strategy's workers run no Python.
        fold: give all buckets one shape, as `TPUStrategy` wants. The result's `folding` then unfolds them.
        **options: those of `load`, except the host. With `label`, bools become uint8 and text is left out,
            because Keras sums its first batch over the replicas.

    Example:
        strategy = tf.distribute.MirroredStrategy()
        buckets = datapipe.Buckets.fit(records, batch_multiple=strategy.num_replicas_in_sync)
        for batch in datapipe.distribute(strategy, "reads", batching=buckets):
            strategy.run(train_step, (batch,))
    """
    read = _choose_reader(reader, strategy)
    _check_options(options, strategy.num_replicas_in_sync)
    on_tpu = _is_tpu(strategy)
    if fold or (on_tpu and not options.get("label")):
        prepare = _without_text_features
    elif options.get("label"):
        prepare = _summable
    else:
        prepare = None
    inputs = _HostInputs(
        functools.partial(read, path, split, **options),
        prepare,
        fold,
        0 if _is_default(strategy) else _STEPS_AHEAD,
    )
    distributed = strategy.distribute_datasets_from_function(inputs.for_host)
    distributed.steps_per_epoch, distributed.set_epoch = inputs.steps_per_epoch, inputs.set_epoch
    if fold:
        distributed.folding = inputs.folding
    remember_shapes(distributed, inputs.replica_shapes)
    return distributed


class _HostInputs:
    """Makes the dataset of each host that the strategy asks for, and keeps what all of them have in common."""

    def __init__(
        self,
        read: Callable[..., tf.data.Dataset],
        prepare: Callable[[Nest], Nest] | None,
        fold: bool,
        steps_ahead: int,
    ) -> None:
        self._steps_ahead = steps_ahead
        self._read = read
        self._prepare = prepare
        self._fold = fold
        self._sources: list[tf.data.Dataset] = []
        self.steps_per_epoch: int | None = None
        self.folding: Folding | None = None

    def for_host(self, context: tf.distribute.InputContext) -> tf.data.Dataset:
        hosts = context.num_input_pipelines
        self._pieces = context.num_replicas_in_sync // hosts
        with taken_ahead_by(self._steps_ahead):
            dataset = self._read(host_index=context.input_pipeline_id, host_count=hosts)
        self._sources.append(dataset)
        self.steps_per_epoch = dataset.steps_per_epoch
        if self._prepare:
            dataset = map_batches(dataset, self._prepare)
        if self._fold:
            self.folding = Folding([bucket.specs for bucket in self._host_shapes()])
            dataset = map_batches(dataset, functools.partial(self.folding.fold, pieces=self._pieces))
        settings = tf.data.Options()
        # Parallel maps would take more batches ahead. And the reader sets its own parallelism: on a busy machine,
        # closing an iterator can wait a minute for the tuner.
        settings.experimental_optimization.map_parallelization = settings.autotune.enabled = False
        return in_pieces(dataset, self._pieces).with_options(settings)

    def set_epoch(self, epoch: int) -> None:
        for dataset in self._sources:
            dataset.set_epoch(epoch)

    def _host_shapes(self) -> list[BucketShape]:
        buckets = bucket_shapes_of(self._sources[-1]) or []
        return [bucket.mapped(self._prepare) if self._prepare else bucket for bucket in buckets]

    def replica_shapes(self) -> list[BucketShape]:
        buckets = self._host_shapes()
        if self.folding is not None:
            buckets = [buckets[-1].mapped(functools.partial(self.folding.fold, pieces=self._pieces))]
        return [bucket.piece(self._pieces) for bucket in buckets]


def _choose_reader(reader: str, strategy: tf.distribute.Strategy) -> Callable[..., tf.data.Dataset]:
    if reader not in ("auto", "load", "stream"):
        raise UsageError(f"reader must be auto, load or stream, not {reader!r}.")
    if reader == "stream" or (reader == "auto" and _is_remote(strategy)):
        return stream
    return load


def _check_options(options: dict[str, Any], replicas: int) -> None:
    if "host_index" in options or "host_count" in options:
        raise UsageError("The strategy decides host_index and host_count. Leave them out.")
    if "batching" not in options:
        raise UsageError("distribute needs batching: Buckets, Packing or a global batch size.")
    sizes = list(shapes_of(options["batching"]).batch_sizes)
    if any(size % replicas for size in sizes):
        raise UsageError(
            f"The batch sizes {sizes} cannot be divided among {replicas} replicas. Fit buckets with "
            f"batch_multiple={replicas}, or choose such sizes."
        )


def _without_text_features(batch: Nest) -> Nest:
    if isinstance(batch, tuple):
        return (without_text(batch[0]), *batch[1:])
    return without_text(batch)


def _summable(batch: tuple[dict[str, tf.Tensor], Nest, Nest]) -> Nest:
    """Keras sums its first batch over the replicas, which fails for bools and strings."""

    def as_number(tensor: tf.Tensor) -> tf.Tensor:
        return tf.cast(tensor, tf.uint8) if tensor.dtype == tf.bool else tensor

    features, labels, weights = batch
    numeric = {key: tensor for key, tensor in features.items() if tensor.dtype != tf.string}
    return tf.nest.map_structure(as_number, (numeric, labels, weights))


def _is_tpu(strategy: tf.distribute.Strategy) -> bool:
    return isinstance(strategy, tf.distribute.TPUStrategy | tf.distribute.experimental.TPUStrategy)


def _is_default(strategy: tf.distribute.Strategy) -> bool:
    return strategy is tf.distribute.get_strategy() and not tf.distribute.has_strategy()


def _is_remote(strategy: tf.distribute.Strategy) -> bool:
    if isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return False  # each worker runs the user's program
    if _is_default(strategy):
        return False  # it has no devices to ask for
    jobs = {tf.DeviceSpec.from_string(device).job for device in strategy.extended.worker_devices}
    return bool(jobs - {None, "localhost"})
