"""`make_input_fn`: input for `Estimator` and `TPUEstimator` (TensorFlow 2.15, the last that has them)."""

from __future__ import annotations

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from datapipe._core.hashing import derive
from datapipe._core.notices import warn
from datapipe.batching import shapes_of
from datapipe.dataset.records import PathOrRecords, Records, as_records, record_set_of
from datapipe.errors import UsageError
from datapipe.reading.batches import Batches
from datapipe.reading.options import Batching, Label, ReadOptions
from datapipe.reading.stream.pipeline import stream_with
from datapipe.reading.stream.stored import StreamPlan
from datapipe.reading.tf.load import load_with
from datapipe.reading.tf.shapes import Folding, bucket_shapes_of
from datapipe.reading.tf.tensors import Nest, in_pieces, map_batches, tf, to_infeed_dtypes

_PER_HOST_V2 = 3  # of tpu.InputPipelineConfig: each of a host's replicas takes a batch of its own
_ONE_PASS = {"shuffle": False, "epochs": 1, "start_step": 0, "drop_remainder": False}


def make_input_fn(
    path: PathOrRecords,
    split: str | Sequence[str] = "train",
    *,
    label: Label = None,
    batching: Batching | None = None,
    tpu: bool | None = None,
    **options: Any,
) -> InputFn:
    """An `input_fn` that reads the same records in every mode, as `(features, labels)` or as features alone.

    Training shuffles and repeats, going on from the checkpoint's global step. Evaluation and prediction make
    one exact pass; mask with `features["row_mask"]`.

    Args:
        path: the dataset's folder, or records or a view from `open_records`. A real TPU cannot read a view.
        split: the split to read from that folder, or a list of splits.
        label: the field to give as the labels. A list of names gives a dict.
        batching: by default one shape, of `params["batch_size"]` rows.
        tpu: read with `stream`, in one static shape of infeed dtypes. Several buckets are then folded into
            `params["batch_size"]` pieces; see `InputFn.folding`. By default this is done under `TPUEstimator`.
            A call with nothing but `params` is taken for one from there, with a warning.
        **options: those of `load`. `transforms` apply in every mode. With `weight="w"`, `features["w"]` is the
            weight that `load` gives, to serve as an estimator's `weight_column`.

    Example:
        estimator.train(datapipe.make_input_fn("reads", label="quality", batching=32), steps=1000)
    """
    allowed = {field.name for field in dataclasses.fields(ReadOptions)} - {
        "host_index",
        "host_count",
        "static_shapes",
        "gives_weights",
    }
    unknown = sorted(options.keys() - allowed)
    if unknown:
        raise UsageError(f"make_input_fn takes no {', '.join(unknown)}; see datapipe.load for its options.")
    return InputFn(path, split, batching, tpu, {"label": label, **options})


class _Place(NamedTuple):
    """Which of the hosts calls, and how many consecutive batches one step takes from it."""

    host: int
    hosts: int
    batches: int


class InputFn:
    """Call it as an estimator does, with any of `mode`, `params`, `config` and `input_context`."""

    def __init__(
        self,
        path: PathOrRecords,
        split: str | Sequence[str],
        batching: Batching | None,
        tpu: bool | None,
        options: dict[str, Any],
    ) -> None:
        self._path = path
        self._split = split
        self._batching = batching
        self._tpu = tpu
        self._options = options
        self._training_calls: Counter[int] = Counter()
        self._folding: Folding | None = None

    def __repr__(self) -> str:
        source = repr(self._path) if isinstance(self._path, Records) else f"{self._path} ({self._split})"
        return f"<input_fn of {source}>"

    @property
    def folding(self) -> Folding:
        """For `model_fn`, to unfold buckets: `input_fn.folding.run(step, (features, labels))`."""
        if self._folding is None:
            raise UsageError(
                "Nothing is folded until TPUEstimator has called this input_fn with several buckets."
            )
        return self._folding

    def evaluation_steps(self, batch_size: int | None = None, host_count: int = 1) -> int:
        """The steps that cover the split once, as `TPUEstimator.evaluate` wants to be told.

        Args:
            batch_size: the global `eval_batch_size`; needed if `batching` was not given.
            host_count: how often `input_fn` is called for one evaluation; it matters to buckets and packing.
        """
        keywords: dict[str, Any] = {**self._options, **_ONE_PASS, "host_count": host_count}
        options = ReadOptions(self._batching or _batch_size(batch_size), **keywords)
        records = as_records(self._path, self._split)
        if self._tpu is False or self._is_view():
            return Batches(records, options).steps_per_epoch
        return StreamPlan(records, options).steps_per_epoch

    def __call__(
        self,
        mode: str | None = None,
        params: Mapping[str, Any] | None = None,
        config: tf.estimator.RunConfig | None = None,
        input_context: tf.distribute.InputContext | None = None,
    ) -> tf.data.Dataset:
        if mode not in (None, "train", "eval", "infer"):
            raise UsageError(
                f"mode must be one of tf.estimator.ModeKeys (train, eval or infer), not {mode!r}."
            )
        params = params or {}
        place = _place(params, config, input_context)
        on_real_tpu = "context" in params
        # On a TPU the estimator has divided the global size already. Under a strategy nobody has.
        shares = place.hosts * place.batches if on_real_tpu else 1
        batching = self._batching or _batch_size(params.get("batch_size")) * shares
        for_tpu = self._is_for_tpu(params, config, input_context)
        sizes = list(shapes_of(batching).batch_sizes)
        folds = for_tpu and len(sizes) > 1
        if folds or on_real_tpu:
            _check_tpu_sizes(sizes, params.get("batch_size", 1) * shares, folds)

        # TPUEstimator(use_tpu=False) runs the pipeline in this process, where Python can read a view.
        streams = for_tpu and (self._tpu or on_real_tpu or not self._is_view())
        options = self._training(place, config) if mode in (None, "train") else self._options | _ONE_PASS
        keywords = {**options, "host_index": place.host, "host_count": place.hosts}
        read_options = ReadOptions(batching, gives_weights=options.get("weight") is not None, **keywords)
        source = (stream_with if streams else load_with)(self._path, self._split, read_options)
        as_pair = functools.partial(self._as_pair, for_tpu=for_tpu)
        dataset = map_batches(source, as_pair)
        if folds:
            self._folding = Folding([shape.mapped(as_pair).specs for shape in bucket_shapes_of(source) or []])
            pieces = params.get("batch_size", 1) * place.batches
            dataset = map_batches(dataset, functools.partial(self._folding.fold, pieces=pieces))
        return in_pieces(dataset, place.batches)

    def _is_view(self) -> bool:
        if isinstance(self._path, Records):
            return record_set_of(self._path).is_view
        return not isinstance(self._split, str)

    def _is_for_tpu(self, params: Mapping[str, Any], config: object, input_context: object) -> bool:
        if self._tpu is not None:
            return self._tpu
        if "context" in params or hasattr(config, "tpu_config"):
            return True
        if config is None and input_context is None and self._batching is None:
            warn(
                "input_fn got a batch size in params and no config, so it takes its caller for TPUEstimator: it "
                "streams, in infeed dtypes and without text. Pass tpu=True or tpu=False to make_input_fn."
            )
            return True
        return False

    def _as_pair(self, batch: Nest, for_tpu: bool) -> Nest:
        """Estimators take no third part, and find weights among the features."""
        if isinstance(batch, tuple):
            features, labels, weights = batch
            weight_key = self._options.get("weight")
            if weight_key is not None:
                features = {**features, weight_key: weights}
            batch = (features, labels)
        return to_infeed_dtypes(batch) if for_tpu else batch

    def _training(self, place: _Place, config: object) -> dict[str, Any]:
        options: dict[str, Any] = {"epochs": None, "start_step": 0, "seed": 0, **self._options}
        folder = getattr(config, "model_dir", None)
        if not folder:
            # With no step to go on from, a later call gets another order.
            options["seed"] += self._training_calls[place.host]
            self._training_calls[place.host] += 1
        elif options["epochs"] is None:
            options["start_step"] += _global_step(folder)
        else:
            options["seed"] += _global_step(folder)  # each call gives its epochs whole, in a new order
        worker = getattr(config, "global_id_in_cluster", None)
        if worker and place.hosts == 1:
            options["seed"] = derive(options["seed"], worker)  # asynchronous workers each take whole batches
        return options


def _global_step(folder: str) -> int:
    checkpoint = tf.train.latest_checkpoint(folder)
    return int(tf.train.load_variable(checkpoint, "global_step")) if checkpoint else 0


def _batch_size(size: int | None) -> int:
    if size is None:
        raise UsageError(
            'Give make_input_fn a batching, or a batch size as params["batch_size"] or batch_size.'
        )
    return size


def _check_tpu_sizes(sizes: list[int], wanted: int, folds: bool) -> None:
    suits = all(size % wanted == 0 for size in sizes) if folds else sizes == [wanted]
    if not suits:
        raise UsageError(
            f"TPUEstimator's batch size is {wanted}, and batching has {sizes}. It must equal a single size; "
            "several buckets are folded into that many pieces, so set it to their batch_multiple."
        )


def _place(
    params: Mapping[str, Any], config: object, input_context: tf.distribute.InputContext | None
) -> _Place:
    context = params.get("context")
    if context is not None:
        if not hasattr(context, "current_input_fn_deployment"):
            return _Place(context.current_host, context.num_hosts, 1)
        _, call, calls, replicas = context.current_input_fn_deployment()
        style = getattr(getattr(config, "tpu_config", None), "per_host_input_for_training", None)
        return _Place(call, calls, replicas if style == _PER_HOST_V2 else 1)
    if input_context is not None:
        hosts = input_context.num_input_pipelines
        replicas = max(input_context.num_replicas_in_sync // hosts, 1)
        return _Place(input_context.input_pipeline_id, hosts, replicas)
    return _Place(0, 1, 1)
