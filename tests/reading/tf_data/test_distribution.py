import json
import os
import subprocess
import sys

import numpy as np
import pytest

import datapipe
from tests.support import ROOT, as_numpy, assert_batches_equal, free_port, running


@pytest.fixture
def workers(tf):
    from tests.reading.tf_data import workers

    return workers


def worker(*arguments, **environment):
    command = [sys.executable, "-m", "tests.reading.tf_data.workers", *map(str, arguments)]
    return running(command, cwd=ROOT, stdout=subprocess.PIPE, env=os.environ | environment)


def assert_exact_epochs(steps, values, epochs):
    assert all(len({tuple(shape) for shape in step["shapes"]}) == 1 for step in steps)
    ids = [row for step in steps for replica in step["ids"] for row in replica if row >= 0]
    assert sorted(ids) == sorted(list(range(600)) * epochs)
    total, count = np.sum([step["sums"] for step in steps], axis=0)
    assert total / count == pytest.approx(np.mean(values["y"] + 1))


@pytest.mark.parametrize("reader", ["load", "stream"])
def test_mirrored_replicas_share_each_shape(tf, workers, reads, reader):
    steps = workers.consume(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]), reads[0], reader=reader)
    assert {len(step["shapes"]) for step in steps} == {2}
    assert_exact_epochs(steps, reads[1], 1)


def test_the_default_strategy_works_too(tf, workers, reads):
    assert_exact_epochs(workers.consume(tf.distribute.get_strategy(), reads[0]), reads[1], 1)


def test_keras_fits_on_two_replicas(tf, workers, reads):
    import keras

    keras.utils.set_random_seed(0)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        x = keras.Input((None,), dtype="uint8", name="x")
        model = keras.Model({"x": x}, keras.layers.GlobalMaxPooling1D()(keras.layers.Embedding(6, 1)(x)))
        model.compile(keras.optimizers.SGD(0.02), "mse")
    dataset = datapipe.distribute(strategy, reads[0], batching=workers.BUCKETS, label="y", epochs=None)
    model.fit(dataset, epochs=2, steps_per_epoch=dataset.steps_per_epoch, verbose=0)
    # The labels are random, so all that can be learnt is their mean. The model starts near 0.
    predicted = model({"x": datapipe.dna.encode(reads[1]["x"])}).numpy().mean()
    assert predicted == pytest.approx(reads[1]["y"].mean(), abs=0.25)


def test_folded_input_has_one_shape_on_all_replicas(tf, workers, reads):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    dataset = datapipe.distribute(strategy, reads[0], batching=workers.BUCKETS, fields=["x"], fold=True)
    count = tf.function(
        lambda folded: dataset.folding.run(lambda b: tf.math.count_nonzero(b["x"]), folded), jit_compile=True
    )
    step = tf.function(lambda folded: strategy.reduce("SUM", strategy.run(count, (folded,)), axis=None))
    assert sum(int(step(folded)) for folded in dataset) == sum(map(len, reads[1]["x"]))
    assert step.experimental_get_tracing_count() == 1


def test_two_workers_go_through_the_end_of_an_epoch_and_one_resumes_from_them(tf, workers, reads):
    cluster = {"worker": [f"localhost:{free_port()}" for _ in range(2)]}
    configs = [
        json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}}) for index in range(2)
    ]
    with (
        worker("multi_worker", reads[0], 0, TF_CONFIG=configs[0]) as first,
        worker("multi_worker", reads[0], 0, TF_CONFIG=configs[1]) as second,
    ):
        hosts = [json.loads(process.communicate(timeout=240)[0]) for process in (first, second)]
    assert [step["sums"] for step in hosts[0]] == [step["sums"] for step in hosts[1]]
    steps = [{**a, "shapes": a["shapes"] + b["shapes"], "ids": a["ids"] + b["ids"]} for a, b in zip(*hosts)]
    assert_exact_epochs(steps, reads[1], 2)
    resumed = workers.consume(tf.distribute.OneDeviceStrategy("CPU:0"), reads[0], epochs=2, start_step=30)
    assert [step["ids"][0] for step in resumed] == [step["ids"][0] + step["ids"][1] for step in steps[30:]]


def test_workers_that_run_no_python_of_ours_get_a_stream(reads):
    address = f"localhost:{free_port()}"
    with worker("server", address), worker("remote_client", reads[0], address) as client:
        assert_exact_epochs(json.loads(client.communicate(timeout=240)[0]), reads[1], 1)


def test_stream_runs_on_a_data_service_worker(tf, workers, reads):
    service = tf.data.experimental.service
    dispatcher = service.DispatchServer()
    augment = [datapipe.transforms.ReverseComplement(keep="own")]
    with worker("data_service", dispatcher.target.partition("://")[2]):
        for batching in (workers.BUCKETS, datapipe.Packing(256, 4)):
            local = datapipe.stream(reads[0], batching=batching, transforms=augment)
            assert_batches_equal(
                as_numpy(local.apply(service.distribute("parallel_epochs", dispatcher.target))),
                as_numpy(local),
            )


def test_a_view_with_several_labels_and_a_weight_is_shared_among_replicas(tf, workers, reads):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    chosen = reads[1]["y"] > 0
    view = datapipe.open_records(reads[0]).select(chosen)
    options = {"batching": workers.BUCKETS, "label": ["per_base", "binned"], "weight": "y"}
    totals = np.zeros(2)
    for batch in datapipe.distribute(strategy, view, **options):
        for features, labels, weights in strategy.experimental_local_results(batch):
            assert "name" not in features and features["row_mask"].dtype == tf.uint8
            assert labels.keys() == {"per_base", "binned"}
            totals += [weights[name].numpy().sum() for name in ("per_base", "binned")]
    weighted_bases = np.array([len(x) for x in reads[1]["x"]]) @ reads[1]["y"]
    assert totals.tolist() == [weighted_bases, weighted_bases / 4]
    with pytest.raises(datapipe.UsageError, match=r"datapipe\.write"):
        datapipe.distribute(strategy, view, reader="stream", **options)


@pytest.mark.parametrize(
    ("on_tpu", "options"), [(True, {}), (False, {"fold": True}), (True, {"fold": True, "label": "y"})]
)
def test_text_is_kept_from_a_tpu_and_from_folded_batches(tf, workers, reads, on_tpu, options):
    from tests.tpu.fake_tpu import fake_tpu_strategy

    strategy = fake_tpu_strategy() if on_tpu else tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with pytest.warns(UserWarning, match="name is left out"):
        dataset = datapipe.distribute(strategy, reads[0], batching=workers.BUCKETS, **options)
    first, _ = strategy.experimental_local_results(next(iter(dataset)))
    assert tf.string not in {tensor.dtype for tensor in tf.nest.flatten(first)}
