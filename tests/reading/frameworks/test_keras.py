import os
import subprocess
import sys

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Field
from tests.reading.frameworks import keras_checks
from tests.reading.small_datasets import stored, stored_arrays
from tests.support import ROOT, assert_batches_equal, real_ids

pytestmark = pytest.mark.slow


@pytest.fixture
def keras(tf):
    return pytest.importorskip("keras", "3")


def test_fit_evaluate_and_predict_on_tensorflow(keras, jets):
    keras_checks.check_all(keras, jets[0])


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_fit_evaluate_and_predict_on_another_backend(jets, backend):
    pytest.importorskip(backend)
    command = [sys.executable, "-m", keras_checks.__name__, jets[0]]
    environment = os.environ | {"KERAS_BACKEND": backend, "JAX_PLATFORMS": "cpu"}
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.stdout == f"{backend}\n", done.stderr[-3000:]


def test_the_batches_are_those_of_numpy_batches_without_text(keras, jets):
    batches = datapipe.keras_batches(jets[0], batching=16, seed=2, static_shapes=True)
    plain = datapipe.numpy_batches(
        jets[0], batching=16, seed=2, fields=["particles", "charge", "trust", "label", "w"]
    )
    for epoch in range(2):
        assert_batches_equal([batches[index] for index in range(len(batches))], list(plain.epoch(epoch)))
        batches.on_epoch_end()


def test_the_first_two_batches_show_tensorflow_that_lengths_vary(keras, tmp_path):
    stored(
        tmp_path, [Field("x", "array", "int64", (None,))], {"x": [np.ones(n, int) for n in [2] * 40 + [9]]}
    )
    for seed in range(8):
        batches = list(datapipe.keras_batches(tmp_path, batching=Buckets([2, 9], [4, 4]), seed=seed))
        assert {batch["x"].shape[1] for batch in batches[:2]} == {2, 9}
        assert sorted(row for batch in batches for row in batch["record_id"] if row >= 0) == list(range(41))


def test_the_loss_of_bins_and_tracks_is_right_when_a_batch_has_as_many_rows_as_bins(keras, tmp_path):
    x, y = np.random.default_rng(0).random((2, 3, 4, 2), np.float32)
    stored_arrays(tmp_path, x=x, y=y)
    inputs = keras.Input((4, 2), name="x")
    model = keras.Model({"x": inputs}, keras.layers.Identity()(inputs))
    model.compile(loss=keras.losses.MeanSquaredError("mean_with_sample_weight"))
    loss = model.evaluate(datapipe.keras_batches(tmp_path, batching=4, label="y"), verbose=0)
    assert loss == pytest.approx(np.mean((x - y) ** 2), rel=1e-5)


def test_the_indices_that_fit_shuffles_get_the_batches_in_their_order(keras, jets):
    batches = datapipe.keras_batches(jets[0], batching=16, shuffle_window=1)
    batches[4]
    batches.on_epoch_begin()
    found = [batches[index]["record_id"].tolist() for index in (3, 5, 0, 4, 2, 1)]
    planned = datapipe.numpy_batches(jets[0], batching=16, shuffle_window=1)
    assert found == [real_ids([batch]) for batch in planned]


@pytest.mark.parametrize(("name", "value"), [("workers", 2), ("use_multiprocessing", True)])
def test_workers_that_would_repeat_an_epoch_are_refused(keras, jets, name, value):
    with pytest.raises(datapipe.UsageError, match="reads ahead by itself"):
        setattr(datapipe.keras_batches(jets[0], batching=16), name, value)


def test_a_keras_that_mixes_up_the_inputs_is_refused(keras, jets, monkeypatch):
    monkeypatch.setattr(keras, "__version__", "3.15.1")
    with pytest.raises(datapipe.UsageError, match=r"Upgrade to Keras 3\.16"):
        datapipe.keras_batches(jets[0], batching=16)


@pytest.mark.parametrize("reader", ["load", "keras_batches"])
def test_masked_pooling_trains_beside_filler_and_on_a_new_epoch_each_time(keras, jets, reader):
    particles = keras.Input((None, 3), name="particles")
    pooled = keras.layers.GlobalAveragePooling1D()(keras.layers.Masking()(particles))
    model = keras.Model({"particles": particles}, keras.layers.Dense(1)(pooled))
    model.compile(keras.optimizers.SGD(1e-5), "mse")
    options = {"batching": 64, "fields": ["particles"], "label": "w"}
    batches = (
        datapipe.load(jets[0], **options)
        if reader == "load"
        else datapipe.keras_batches(jets[0], static_shapes=True, **options)
    )
    assert np.isfinite(model.fit(batches, epochs=2, verbose=0).history["loss"]).all()
    third = next(iter(datapipe.numpy_batches(jets[0], **options).epoch(2)))
    assert np.asarray(next(iter(batches))[1]).tolist() == third[1].tolist()
