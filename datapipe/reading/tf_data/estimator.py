"""`make_input_fn`: input for `Estimator` and `TPUEstimator` (TensorFlow 2.15, the last that has them)."""

import os
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

from datapipe._core.hashing import derive
from datapipe.batching import Buckets, Packing, shapes_of
from datapipe.dataset.records import as_records
from datapipe.errors import UsageError
from datapipe.reading.batches import Batches
from datapipe.reading.options import Batching, ReadOptions
from datapipe.reading.tf_data.distribute import in_pieces, whole_batch
from datapipe.reading.tf_data.load import load
from datapipe.reading.tf_data.stream.pipeline import stream
from datapipe.reading.tf_data.stream.rounds import StoredRounds
from datapipe.reading.tf_data.tensors import no_autograph, tf, traced_specs
from datapipe.tpu_padding import Folding, to_infeed_dtypes

_PER_HOST_V2 = 3  # of tpu.InputPipelineConfig: each of a host's replicas takes a batch of its own


def make_input_fn(
    path: str | os.PathLike[str],
    split: str = "train",
    *,
    label: str | None = None,
    batching: Batching | None = None,
    tpu: bool | None = None,
    **options: Any,
) -> "InputFn":
    """An `input_fn` that reads `split` in every mode, as `(features, labels)` or, without `label`, features.

    Training shuffles and repeats, going on from the checkpoint's global step. Evaluation and prediction make
    one exact pass; mask with `features["row_mask"]`.

    Args:
        batching: by default one shape, of `params["batch_size"]` rows.
        tpu: read with `stream`, in one static shape of infeed dtypes; several buckets are then folded into
            `params["batch_size"]` pieces, see `InputFn.folding`. By default, so under `TPUEstimator`.
        **options: those of `load`. `transforms` apply in every mode.
    """
    if unknown := options.keys() - ReadOptions.__dataclass_fields__.keys() | options.keys() & {
        "host_index",
        "host_count",
    }:
        raise UsageError(
            f"make_input_fn takes no {', '.join(sorted(unknown))}; see datapipe.load for its options."
        )
    return InputFn(path, split, batching, tpu, {"label": label, **options})


class _Place(NamedTuple):
    host: int
    hosts: int
    batches: int  # how many consecutive batches one step takes from this host


class InputFn:
    """Call it as an estimator does, with any of `mode`, `params`, `config` and `input_context`."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        split: str,
        batching: Batching | None,
        tpu: bool | None,
        options: dict[str, Any],
    ) -> None:
        self._path, self._split, self._batching, self._tpu, self._options = (
            path,
            split,
            batching,
            tpu,
            options,
        )
        self._training_calls: Counter[int] = Counter()
        self._folding: Folding | None = None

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
        options: dict[str, Any] = self._options | self._one_pass() | {"host_count": host_count}
        request = ReadOptions(self._batching or _batch_size(batch_size), **options)
        if self._tpu is False:
            return Batches(as_records(self._path, self._split), request).steps_per_epoch
        return StoredRounds(self._path, self._split, request).steps_per_epoch

    @staticmethod
    def _one_pass() -> dict[str, Any]:
        return {"shuffle": False, "epochs": 1, "start_step": 0, "drop_remainder": False}

    def __call__(
        self,
        mode: str | None = None,
        params: Mapping[str, Any] | None = None,
        config: Any = None,
        input_context: Any = None,
    ) -> Any:
        if mode not in (None, "train", "eval", "infer"):
            raise UsageError(
                f"mode must be one of tf.estimator.ModeKeys (train, eval or infer), not {mode!r}."
            )
        params = params or {}
        place = _place(params, config, input_context)
        tpu = self._tpu
        if tpu is None:
            sized_by_params = config is None and input_context is None and self._batching is None
            tpu = "context" in params or hasattr(config, "tpu_config") or sized_by_params
        # TPUEstimator has divided the global size already; under a strategy nobody has.
        shares = place.hosts * place.batches if "context" in params else 1
        batching = self._batching or _batch_size(params.get("batch_size")) * shares
        sizes = (
            list(shapes_of(batching).batch_sizes) if isinstance(batching, Buckets | Packing) else [batching]
        )
        folds = tpu and len(sizes) > 1
        wanted = params.get("batch_size", 1) * shares
        if any(size % wanted for size in sizes) if folds else "context" in params and sizes != [wanted]:
            raise UsageError(
                f"TPUEstimator's batch size is {wanted}, and batching has {sizes}. It must equal a single size; "
                "several buckets are folded into that many pieces, so set it to their batch_multiple."
            )
        training = mode in (None, "train")
        options = (
            self._training(place.host, config, alone=place.hosts == 1)
            if training
            else self._options | self._one_pass()
        )
        dataset = (stream if tpu else load)(
            self._path,
            self._split,
            batching=batching,
            host_index=place.host,
            host_count=place.hosts,
            **options,
        )

        def for_estimator(*batch: Any) -> Any:
            pair = whole_batch(batch[:2])
            return to_infeed_dtypes(pair) if tpu else pair

        if not folds:
            return in_pieces(dataset.map(no_autograph(for_estimator)), place.batches)
        specs = [traced_specs(for_estimator, spec) for spec in dataset._datapipe_bucket_specs()]
        self._folding = folding = Folding(specs)
        pieces = params.get("batch_size", 1) * place.batches
        return in_pieces(
            dataset.map(no_autograph(lambda *batch: folding.fold(for_estimator(*batch), pieces))),
            place.batches,
        )

    def _training(self, host: int, config: Any, alone: bool) -> dict[str, Any]:
        options: dict[str, Any] = {"epochs": None, "start_step": 0, "seed": 0, **self._options}
        if folder := getattr(config, "model_dir", None):
            checkpoint = tf.train.latest_checkpoint(folder)
            step = int(tf.train.load_variable(checkpoint, "global_step")) if checkpoint else 0
            options["start_step" if options["epochs"] is None else "seed"] += step
        else:
            # With no step to go on from, a later call gets another order.
            options["seed"] += self._training_calls[host]
            self._training_calls[host] += 1
        if alone and (worker := getattr(config, "global_id_in_cluster", None)):
            options["seed"] = derive(options["seed"], worker)  # asynchronous workers each take whole batches
        return options


def _batch_size(size: int | None) -> int:
    if size is None:
        raise UsageError(
            'Give make_input_fn a batching, or a batch size as params["batch_size"] or batch_size.'
        )
    return size


def _place(params: Mapping[str, Any], config: Any, input_context: Any) -> _Place:
    if (context := params.get("context")) is not None:
        if not hasattr(context, "current_input_fn_deployment"):
            return _Place(context.current_host, context.num_hosts, 1)
        _, call, calls, replicas = context.current_input_fn_deployment()
        style = getattr(getattr(config, "tpu_config", None), "per_host_input_for_training", None)
        return _Place(call, calls, replicas if style == _PER_HOST_V2 else 1)
    if input_context is not None:
        hosts = input_context.num_input_pipelines
        return _Place(
            input_context.input_pipeline_id, hosts, max(input_context.num_replicas_in_sync // hosts, 1)
        )
    return _Place(0, 1, 1)
