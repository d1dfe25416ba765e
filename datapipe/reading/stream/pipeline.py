"""`stream`: batches from TensorFlow ops alone."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from datapipe.dataset.part import Part
from datapipe.dataset.records import PathOrRecords, Records, as_records
from datapipe.errors import UsageError
from datapipe.reading.options import Batching, Label, ReadOptions, Transforms, Window
from datapipe.reading.postprocess import Postprocessor
from datapipe.reading.stream.foreign import Feature, ForeignRounds, is_foreign
from datapipe.reading.stream.rounds import Dealer, Items, RoundSource
from datapipe.reading.stream.stored import StoredRounds, StreamPlan
from datapipe.reading.tf.loops import looping
from datapipe.reading.tf.shapes import BucketShape, declare_shapes, remember_shapes
from datapipe.reading.tf.tensors import Nest, no_autograph, tf


def stream(
    path: PathOrRecords,
    split: str | Sequence[str] = "train",
    *,
    batching: Batching,
    fields: Sequence[str] | None = None,
    label: Label = None,
    weight: str | None = None,
    transforms: Transforms = (),
    shuffle: bool = True,
    shuffle_window: Window = "auto",
    seed: int = 0,
    epochs: int | None = 1,
    start_step: int = 0,
    drop_remainder: bool = False,
    host_index: int = 0,
    host_count: int = 1,
    schema: Mapping[str, Feature] | str | os.PathLike[str] | None = None,
) -> tf.data.Dataset:
    """Batches of the form of `load`, with no Python in the pipeline: for TPU workers and the tf.data service.

    Each record comes once per epoch, and all hosts get the same shapes and step count. Shards are read front
    to back, so it cannot read a view; store one with `datapipe.write` first. Each loop goes on to the next epoch.
    The dataset has the attributes `set_epoch(n)` and `steps_per_epoch`, which is None for other people's TFRecords.

    Args:
        path: the dataset's folder (local or `gs://`), which every worker must be able to read.
        split: the split to read from that folder.
        batching: `Buckets`, `Packing`, or a batch size for one shape that fits the longest record.
        fields: the names of the fields to read; by default all.
        label: a field to set apart, or a list of them. Each batch is then `(features, label, weight)`.
        weight: a field that multiplies the weight: one number for each record, or for each position of the label.
        transforms: from `datapipe.transforms`, or functions from a dict of tensors to a dict. Applied in order.
        shuffle: whether each epoch has an order of its own. If not, records come in stored order.
        shuffle_window: how many shards' records are mixed and held in memory at a time. "auto" and None stand
            for 1.
        seed: fixes the order, the crops and the draws of random transforms.
        epochs: how many epochs a loop covers; the first loop counts them from step 0. None has no end.
        start_step: the first step. The earlier part of its epoch is read again, but not decoded.
        drop_remainder: leave out each bucket's last, partial batch instead of completing it with filler rows.
        host_index: which of the hosts this is.
        host_count: how many hosts share each batch. Unlike in `load`, the batches depend on it.
        schema: reads other people's TFRecords, at a file, a glob or a folder: a `Feature` for each name, or
            the path of Basenji's `statistics.json`. Basenji's own folders need none.

    Example:
        dataset = datapipe.stream("gs://bucket/reads", batching=buckets, epochs=None, shuffle_window=4)
    """
    return stream_with(path, split, ReadOptions.of(locals()), schema)


def stream_with(
    path: PathOrRecords,
    split: str | Sequence[str],
    options: ReadOptions,
    schema: Mapping[str, Feature] | str | os.PathLike[str] | None = None,
) -> tf.data.Dataset:
    if isinstance(path, Records):
        if schema is not None:
            raise UsageError("Open records have a schema of their own. Leave out schema, or pass a path.")
    elif isinstance(split, str) and is_foreign(path, schema):
        return _batches(ForeignRounds(path, split, options, schema), parts=[], steps_per_epoch=None)
    elif schema is not None:
        raise UsageError(f"stream reads one split, not {split!r}. Give a glob that matches the files of all.")
    plan = StreamPlan(as_records(path, split), options)
    return _batches(StoredRounds(plan), [[plan.split]], plan.steps_per_epoch)


def _batches(source: RoundSource, parts: list[list[Part]], steps_per_epoch: int | None) -> tf.data.Dataset:
    spec, options = source.spec, source.spec.options
    postprocess = Postprocessor(spec, parts)
    buckets = [BucketShape.of(spec, bucket, spec.arrays(bucket)) for bucket in range(len(spec.rows))]
    dealer = Dealer(source)

    def final_batch(items: Items, bucket: tf.Tensor, epoch: tf.Tensor) -> Nest:
        return postprocess(declare_shapes(source.decode(items, bucket), buckets), epoch)

    def epochs(first: tf.Tensor, stop: tf.Tensor, skipped: tf.Tensor) -> tf.data.Dataset:
        steps = tf.data.Dataset.range(first, stop).flat_map(no_autograph(dealer.steps)).skip(skipped)
        batches = steps.map(
            no_autograph(final_batch), num_parallel_calls=tf.data.AUTOTUNE, deterministic=True
        )
        return batches.prefetch(tf.data.AUTOTUNE)

    dataset = looping(epochs, options, steps_per_epoch)
    remember_shapes(dataset, lambda: [shape.mapped(lambda batch: postprocess(batch, 0)) for shape in buckets])
    return dataset
