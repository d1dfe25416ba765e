"""`stream`: batches from TensorFlow ops alone."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from datapipe.reading.options import Batching, ReadOptions, Transforms
from datapipe.reading.tf_data.stream.features import Feature
from datapipe.reading.tf_data.stream.foreign import ForeignRounds, is_foreign
from datapipe.reading.tf_data.stream.items import Items, batch_items
from datapipe.reading.tf_data.stream.rounds import StoredRounds
from datapipe.reading.tf_data.tensors import cardinality, counter, described, finished, no_autograph, tf


def stream(
    path: str | os.PathLike[str],
    split: str = "train",
    *,
    batching: Batching,
    fields: Sequence[str] | None = None,
    label: str | None = None,
    transforms: Transforms = (),
    shuffle: bool = True,
    shuffle_window: int | None = None,
    seed: int = 0,
    epochs: int | None = 1,
    start_step: int = 0,
    drop_remainder: bool = False,
    host_index: int = 0,
    host_count: int = 1,
    schema: Mapping[str, Feature] | str | os.PathLike[str] | None = None,
) -> Any:
    """Batches of the form of `load`, with no Python in the pipeline: for TPU workers and the tf.data service.

    Each record comes once per epoch, and all hosts get the same shapes and step count. Unlike in `load`,
    records mix only within `shuffle_window` shards (1 by default), the batches depend on `host_count`, and
    `start_step` reads through the earlier part of its epoch.

    Args:
        schema: reads other people's TFRecords, at a file, a glob or a folder: a `Feature` for each name, or
            the path of Basenji's `statistics.json`. Basenji's own folders need none.
    """
    options = ReadOptions(
        batching=batching,
        fields=fields,
        label=label,
        transforms=transforms,
        shuffle=shuffle,
        shuffle_window=shuffle_window,
        seed=seed,
        epochs=epochs,
        start_step=start_step,
        drop_remainder=drop_remainder,
        host_index=host_index,
        host_count=host_count,
    )
    source: StoredRounds | ForeignRounds
    if is_foreign(path, schema):
        source = ForeignRounds(path, split, options, schema)
        first_epoch, skipped = 0, start_step
    else:
        source = StoredRounds(path, split, options)
        source.check()
        first_epoch, skipped = divmod(start_step, source.steps_per_epoch)

    def epoch_of_items(epoch: Any) -> Any:
        return batch_items(source.rounds(epoch), source.form, epoch)

    def decode(items: Items, bucket: Any, epoch: Any) -> Any:
        return finished(source.decoder.decode(items, bucket, epoch), source.host_form, epoch)

    dataset = counter(first_epoch, epochs).flat_map(no_autograph(epoch_of_items)).skip(skipped)
    dataset = dataset.map(no_autograph(decode), num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
    if isinstance(source, StoredRounds):
        dataset = dataset.apply(cardinality(options.steps(source.steps_per_epoch)))
    return described(dataset.prefetch(tf.data.AUTOTUNE), source.host_form, source.steps_per_epoch)
