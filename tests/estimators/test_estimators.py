"""Against the real estimators, which end with TensorFlow 2.15. `make test` runs these in that environment."""

import collections
import contextlib
import inspect
import json
import types

import numpy as np
import pytest

import datapipe
from datapipe import Buckets
from tests.support import as_numpy, assert_batches_equal, convert, real_ids, write_h5

pytest.importorskip(
    "tensorflow_estimator", reason="estimators need TensorFlow 2.15: run `make test-estimators`"
)

BUCKETS = Buckets([24, 64, 200], [24, 16, 8])
TWO_LENGTHS = Buckets({"x": [64, 64, 200], "own": [4, 24, 56]}, [24, 16, 8])
FIELDS = ["x", "per_base"]
INFEED = {"bool", "int8", "uint8", "int32", "uint32", "int64", "bfloat16", "float32", "complex64"}


def summed_loss(tf, table, features, labels):
    mask = tf.cast(features["row_mask"], tf.float32)
    logits = tf.reduce_mean(tf.one_hot(features["x"], 6) @ table, axis=1)
    return tf.reduce_sum(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits) * mask)


def training(tf, loss):
    return tf.compat.v1.train.GradientDescentOptimizer(0.01).minimize(
        loss, tf.compat.v1.train.get_global_step()
    )


def test_an_estimator_trains_on_evaluates_and_predicts_each_record_once(tf, reads, tmp_path):
    path, values = reads
    seen = []

    def model_fn(features, labels, mode):
        table = tf.compat.v1.get_variable("table", [6, 3])
        if mode == "infer":
            return tf.estimator.EstimatorSpec(mode, {key: features[key] for key in ("record_id", "row_mask")})

        class Recorder(tf.estimator.SessionRunHook):
            def before_run(self, _):
                return tf.estimator.SessionRunArgs(features["record_id"])

            def after_run(self, _, run):
                seen.append(run.results.tolist())

        loss = summed_loss(tf, table, features, labels)
        metrics = {"label": tf.compat.v1.metrics.mean(labels, features["row_mask"])}
        return tf.estimator.EstimatorSpec(
            mode, None, loss, training(tf, loss), metrics, training_hooks=[Recorder()]
        )

    for _ in range(2):
        input_fn = datapipe.make_input_fn(path, label="y", batching=BUCKETS)
        input_fn()  # a look at the data changes nothing
        estimator = tf.estimator.Estimator(model_fn, tmp_path)
        estimator.train(input_fn, steps=25)
    planned = datapipe.numpy_batches(path, batching=BUCKETS, epochs=2)
    assert seen == [batch["record_id"].tolist() for batch in planned][:50]
    assert estimator.evaluate(input_fn)["label"] == pytest.approx(values["y"].mean())
    assert sorted(row["record_id"] for row in estimator.predict(input_fn) if row["row_mask"]) == list(
        range(600)
    )


def tpu_config(tf, folder):
    tpu = tf.compat.v1.estimator.tpu
    return tpu.RunConfig(
        model_dir=str(folder), tf_random_seed=0, tpu_config=tpu.TPUConfig(iterations_per_loop=2)
    )


@pytest.mark.parametrize("batching", [None, TWO_LENGTHS], ids=["one shape", "folded buckets of two lengths"])
def test_a_tpu_estimator_gets_one_static_shape_without_python(tf, reads, tmp_path, batching):
    path, values = reads
    input_fn = datapipe.make_input_fn(path, label="y", batching=batching, fields=[*FIELDS, "own"])

    def model_fn(features, labels, mode, params):
        for tensor in (*features.values(), labels):
            assert tensor.shape.is_fully_defined()
            assert (tensor.shape[0], tensor.dtype.name in INFEED) == (params["batch_size"], True)
        assert "PyFunc" not in str(tf.compat.v1.get_default_graph().as_graph_def())
        table = tf.compat.v1.get_variable("table", [6, 3], use_resource=True)

        def step(batch):
            bases = tf.cast(tf.math.count_nonzero(batch[0]["x"]), tf.float32)
            return summed_loss(tf, table, *batch), bases

        loss, bases = input_fn.folding.run(step, (features, labels)) if batching else step((features, labels))
        metrics = (lambda bases: {"bases": tf.compat.v1.metrics.mean(bases)}, [bases[None]])
        return tf.compat.v1.estimator.tpu.TPUEstimatorSpec(
            mode, loss=loss, train_op=training(tf, loss), eval_metrics=metrics
        )

    estimator = tf.compat.v1.estimator.tpu.TPUEstimator(
        model_fn, config=tpu_config(tf, tmp_path), use_tpu=False, train_batch_size=8, eval_batch_size=8
    )
    steps = input_fn.evaluation_steps(8)
    before = estimator.train(input_fn, steps=1).evaluate(input_fn, steps=steps)
    after = estimator.train(input_fn, steps=80).evaluate(input_fn, steps=steps)
    assert after["bases"] * steps == pytest.approx(sum(map(len, values["x"])))
    assert (after["global_step"], after["loss"] < before["loss"]) == (81, True)


@pytest.mark.parametrize("style", ["PER_HOST_V1", "PER_HOST_V2"])
@pytest.mark.parametrize("batching", [None, BUCKETS], ids=["one shape", "folded buckets"])
def test_pod_hosts_follow_the_context(tf, reads, batching, style):
    """No TPU is at hand, so the real TPUContext stands on a description of two hosts with two cores each."""
    from tensorflow_estimator.python.estimator.tpu.tpu_context import TPUContext

    tpu = tf.compat.v1.estimator.tpu
    modes = ("is_input_sharded_per_core", "is_input_broadcast_with_iterators", "is_replica_across_hosts")
    pod = types.SimpleNamespace(
        num_hosts=2, num_of_replicas_per_host=2, **dict.fromkeys(modes, lambda: False)
    )
    config = tpu.RunConfig(
        tpu_config=tpu.TPUConfig(per_host_input_for_training=getattr(tpu.InputPipelineConfig, style))
    )
    size, per_step = (4, 1) if style == "PER_HOST_V1" else (2, 2)
    input_fn = datapipe.make_input_fn(reads[0], batching=batching, fields=FIELDS)
    hosts = [
        as_numpy(
            input_fn(
                "eval", {"batch_size": size, "context": TPUContext(pod, None, host, host_id=host)}, config
            )
        )
        for host in range(2)
    ]
    assert len(hosts[0]) == len(hosts[1]) == per_step * input_fn.evaluation_steps(8, host_count=2)
    assert {len(batch["x"]) for batch in hosts[0] + hosts[1]} == {size}
    ids = [row for batch in hosts[0] + hosts[1] for row in batch["record_id"][batch["row_mask"]]]
    assert sorted(ids) == list(range(600))


def test_an_input_context_and_a_second_call_change_the_batches(tf, reads):
    input_fn = datapipe.make_input_fn(reads[0], batching=BUCKETS)
    assert real_ids(input_fn().take(2)) != real_ids(input_fn().take(2))
    hosts = [
        as_numpy(input_fn("eval", input_context=tf.distribute.InputContext(2, host, 4))) for host in range(2)
    ]
    assert sorted(real_ids(hosts[0] + hosts[1])) == list(range(600))
    assert [b["x"].shape for b in hosts[0][::2]] == [b["x"].shape for b in hosts[1][1::2]]


def test_asynchronous_workers_read_different_batches(tf, reads, monkeypatch):
    firsts = set()
    for task in ({"type": "chief", "index": 0}, {"type": "worker", "index": 0}):
        cluster = {"chief": ["localhost:1"], "worker": ["localhost:2"], "ps": ["localhost:3"]}
        monkeypatch.setenv("TF_CONFIG", json.dumps({"cluster": cluster, "task": task}))
        dataset = datapipe.make_input_fn(reads[0], batching=8)("train", config=tf.estimator.RunConfig())
        firsts.add(tuple(real_ids(dataset.take(1))))
    assert len(firsts) == 2


def test_a_tpu_batch_size_that_the_batching_cannot_give_is_refused(tf, reads):
    params = {"batch_size": 32, "context": types.SimpleNamespace(current_host=0, num_hosts=2)}
    for batching in (16, BUCKETS):
        with pytest.raises(datapipe.UsageError, match="batch size is 64"):
            datapipe.make_input_fn(reads[0], batching=batching)("train", params)


def test_tf_gan_trains_with_substeps(tf, tmp_path, monkeypatch):
    Arguments = collections.namedtuple("Arguments", "args varargs keywords defaults")
    monkeypatch.setattr(
        inspect, "getargspec", lambda f: Arguments(*inspect.getfullargspec(f)[:4]), raising=False
    )
    import tensorflow_gan as tfgan

    convert(
        write_h5(
            tmp_path / "points.h5", {"point": np.random.default_rng(0).normal(3, 1, (100, 2)).astype("f4")}
        ),
        "point=point",
    )
    points = datapipe.make_input_fn(tmp_path / "dataset", label="point", drop_remainder=True)
    sizes = []

    def input_fn(params, config):
        sizes.append(params["batch_size"])
        return points("train", params, config).map(lambda _, real: (tf.random.normal(real.shape), real))

    dense, adam = tf.compat.v1.layers.dense, tf.compat.v1.train.AdamOptimizer
    estimator = tfgan.estimator.TPUGANEstimator(
        generator_fn=lambda noise: dense(noise, 2, name="out"),
        discriminator_fn=lambda data, _: dense(data, 1),
        generator_loss_fn=tfgan.losses.modified_generator_loss,
        discriminator_loss_fn=tfgan.losses.modified_discriminator_loss,
        generator_optimizer=adam(0.05),
        discriminator_optimizer=adam(0.05),
        gan_train_steps=tfgan.GANTrainSteps(1, 2),
        train_batch_size=8,
        use_tpu=False,
        config=tpu_config(tf, tmp_path / "run"),
    )
    estimator.train(input_fn, steps=40)
    assert (sizes, estimator.get_variable_value("global_step")) == ([24], 40)
    assert estimator.get_variable_value("Generator/out/bias").mean() > 0.3  # from 0, towards the data


def test_a_graph_gives_the_batches_that_eager_execution_gives(tf, reads):
    """In a TensorFlow 1 graph, `==` on tensors means something else."""
    steps = [datapipe.transforms.ReverseComplement(keep="own"), datapipe.transforms.Shift(2, keep="own")]
    schema = {"x": datapipe.Feature("uint8", [None]), "y": datapipe.Feature("int64")}
    graphs = datapipe.Packing({"x": 512, "own": 128}, 2, indexes={"y": "x"})
    for options in (
        {"batching": graphs, "fields": ["x", "own", "y"]},
        {"batching": datapipe.Packing(64, 8, gap=2, too_long="crop"), "transforms": steps},
        {"batching": BUCKETS, "schema": schema, "shuffle_window": 2},
    ):
        eager = as_numpy(datapipe.stream(reads[0], **options).take(5))
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            iterator = tf.compat.v1.data.make_initializable_iterator(datapipe.stream(reads[0], **options))
            session.run(iterator.initializer)
            batch = iterator.get_next()
            assert_batches_equal([session.run(batch) for _ in eager], eager)


def test_a_canned_estimator_weighs_a_view_by_a_field(tf, reads, tmp_path):
    path, values = reads
    chosen = np.arange(600) % 3 == 0
    view = datapipe.open_records(path).select(chosen)

    def add_target(batch):
        return batch | {"target": tf.cast(batch["x_length"], tf.float32)}

    input_fn = datapipe.make_input_fn(
        view, label="target", weight="y", batching=BUCKETS, transforms=[add_target]
    )
    estimator = tf.estimator.LinearRegressor(
        [tf.feature_column.numeric_column("x_length")], tmp_path, weight_column="y"
    )
    results = estimator.train(input_fn, steps=2).evaluate(input_fn)
    lengths = np.array([len(x) for x in values["x"]])
    assert results["label/mean"] == pytest.approx(np.average(lengths[chosen], weights=values["y"][chosen]))


def test_a_view_with_several_labels_is_folded_for_a_tpu_estimator_but_not_sent_to_a_tpu(tf, reads, tmp_path):
    view = datapipe.open_records(reads[0]).select(np.arange(100))
    input_fn = datapipe.make_input_fn(view, label=["y", "per_base"], batching=BUCKETS, fields=["x"])
    batches = list(input_fn("eval", {"batch_size": 8}, tpu_config(tf, tmp_path)))
    assert len(batches) == input_fn.evaluation_steps()
    sums = [input_fn.folding.run(lambda pair: tf.reduce_sum(pair[1]["per_base"]), batch) for batch in batches]
    assert sum(sums) == sum(int(values.sum()) for values in reads[1]["per_base"][:100])
    params = {"batch_size": 8, "context": types.SimpleNamespace(current_host=0, num_hosts=1)}
    with pytest.raises(datapipe.UsageError, match=r"datapipe\.write"):
        input_fn("eval", params)


def test_a_call_with_params_alone_says_that_it_is_taken_for_a_tpu(tf, reads, recwarn):
    params = {"batch_size": 8}
    assert "name" in datapipe.make_input_fn(reads[0], tpu=False)(params=params).element_spec
    datapipe.make_input_fn(reads[0], tpu=True, fields=FIELDS)(params=params)
    assert not [warning for warning in recwarn if warning.category is UserWarning]
    with pytest.warns(UserWarning, match="Pass tpu=True or tpu=False"):
        datapipe.make_input_fn(reads[0], fields=FIELDS)(params=params)


def in_a_session(tf, make_dataset):
    batches = []
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        iterator = tf.compat.v1.data.make_initializable_iterator(make_dataset())
        session.run(iterator.initializer)
        batch = iterator.get_next()
        with contextlib.suppress(tf.errors.OutOfRangeError):
            while True:
                batches.append(session.run(batch))
    return batches


@pytest.mark.parametrize("too_long", ["error", "split"])
def test_a_graph_streams_compressed_and_appended_records_and_names_a_lost_shard(tf, tmp_path, too_long):
    random = np.random.default_rng(0)
    sequences = ["".join(random.choice(list("AACG"), length)) for length in random.integers(500, 900, 40)]
    for part in (sequences[:25], sequences[25:]):
        options = {"compress": True, "append": True, "num_shards": 2, "quiet": True}
        datapipe.write({"x": part}, tmp_path, dna=["x"], **options)
    assert datapipe.open_records(tmp_path).schema["x"].compressed
    batching = Buckets([256 if too_long == "split" else 900], [8], too_long=too_long)
    pieces = []
    for batch in in_a_session(tf, lambda: datapipe.stream(tmp_path, batching=batching)):
        starts = batch.get("record_offset", batch["x_length"] * 0)
        pieces += zip(batch["record_id"], starts, datapipe.dna.decode(batch["x"]))
    assert "".join(text for _, _, text in sorted(pieces)) == "".join(sequences)

    def lose_a_shard():
        dataset = datapipe.stream(tmp_path, batching=batching)
        (tmp_path / "train-00003-of-00002.tfrecord").unlink()
        return dataset

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"train-00003-of-00002\.tfrecord is damaged"):
        in_a_session(tf, lose_a_shard)
