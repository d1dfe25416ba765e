import numpy as np
import pytest

import datapipe
from datapipe import Buckets, UsageError

BUCKETS = Buckets([24, 64, 200], [24, 12, 4])


@pytest.fixture
def padding(tf):
    return datapipe.tpu_padding


def test_pad_to_shape_is_static_and_never_cuts(tf, padding):
    pad = tf.function(
        lambda x: padding.pad_to_shape(x, [3, 2]), input_signature=[tf.TensorSpec([None, None])]
    )
    assert pad.get_concrete_function().structured_outputs.shape == [3, 2]
    assert pad([[1.0], [2.0]]).numpy().tolist() == [[1, 0], [2, 0], [0, 0]]
    assert padding.pad_to_shape([["a"]], [None, 2]).numpy().tolist() == [[b"a", b""]]
    assert padding.pad_to_shape([1], [2], value=-1).numpy().tolist() == [1, -1]
    with pytest.raises(tf.errors.InvalidArgumentError, match="does not fit"):
        pad(tf.ones([4, 1]))
    with pytest.raises(UsageError, match="does not fit"):
        padding.pad_to_shape(np.ones(4), [3])


def test_pad_to_batch_multiple_adds_and_extends_the_mask(tf, padding):
    once = padding.pad_to_batch_multiple(
        {"x": np.ones((3, 2)), "record_id": np.arange(3), "in": {"b": [True] * 3}}, 2
    )
    twice = next(
        iter(tf.data.Dataset.from_tensors(once).map(lambda batch: padding.pad_to_batch_multiple(batch, 3)))
    )
    assert twice["row_mask"].numpy().tolist() == twice["in"]["b"].numpy().tolist() == [True] * 3 + [False] * 3
    assert (twice["record_id"].numpy().tolist(), twice["x"].numpy().sum()) == ([0, 1, 2, -1, -1, -1], 6)
    uneven = (
        tf.data.Dataset.range(5)
        .batch(3)
        .map(lambda x: padding.pad_to_batch_multiple({"x": x}, 4)["row_mask"])
    )
    assert [mask.numpy().tolist() for mask in uneven] == [[1, 1, 1, 0], [1, 1, 0, 0]]
    assert padding.position_mask([1, 0], 2).numpy().tolist() == [[True, False], [False, False]]


def test_infeed_dtypes_widen_silently_and_narrow_loudly(tf, padding):
    values = {name: np.ones(1, name) for name in ("uint8", "int16", "float16", "uint64", "float64")}
    with pytest.warns(UserWarning) as caught:
        cast = padding.to_infeed_dtypes({**values, "name": tf.constant(["a"])})
    assert [value.dtype.name for value in cast.values()] == ["uint8", "int32", "float32", "int64", "float32"]
    assert len(caught) == 2
    with pytest.raises(tf.errors.InvalidArgumentError):
        padding.to_infeed_dtypes(np.array([2**63], "u8"))


def loss_and_gradient(tf, table):
    def step(batch):
        with tf.GradientTape() as tape:
            pooled = tf.reduce_mean(tf.one_hot(batch["x"], 6) @ table, axis=1)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["y"], pooled)
            loss = tf.reduce_sum(losses * tf.cast(batch["row_mask"], tf.float32))
        return loss, tape.gradient(loss, table)

    return step


def test_an_xla_step_compiles_once_per_bucket(tf, reads):
    step = tf.function(loss_and_gradient(tf, tf.Variable(tf.ones([6, 3]))), jit_compile=True)
    for batch in datapipe.load(reads[0], batching=BUCKETS, fields=["x", "y"], epochs=2):
        step(batch)
    assert step.experimental_get_tracing_count() == 3


@pytest.mark.parametrize("pieces", [1, 4])
def test_folded_batches_give_the_same_loss_and_gradients_in_one_program(tf, padding, reads, pieces):
    dataset = datapipe.load(reads[0], batching=BUCKETS, fields=["x", "y", "own"])
    folding = padding.Folding.of(dataset)
    folded = dataset.map(lambda batch: folding.fold(batch, pieces))
    assert all(
        spec.shape.is_fully_defined() and spec.shape[0] == pieces for spec in folded.element_spec.values()
    )
    step = loss_and_gradient(tf, tf.Variable(np.random.default_rng(0).random((6, 3), np.float32)))
    program = tf.function(lambda batch: folding.run(step, batch), jit_compile=True)
    for plain, one in zip(dataset, folded):
        parts = [program({key: value[i : i + 1] for key, value in one.items()}) for i in range(pieces)]
        for got, wanted in zip(zip(*parts), step(plain)):
            np.testing.assert_allclose(sum(got), wanted, rtol=1e-4, atol=1e-5)
    assert program.experimental_get_tracing_count() == 1


def test_keras_fits_and_gives_filler_no_weight(tf, reads):
    import keras

    path, values = reads
    x = keras.Input((None,), dtype="uint8", name="x")
    pooled = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(6, 4, mask_zero=True)(x))
    model = keras.Model({"x": x}, keras.layers.Dense(1)(keras.ops.nan_to_num(pooled)))
    model.compile("adam", "mse", weighted_metrics=["mae"])
    dataset = datapipe.load(path, batching=BUCKETS, label="y")
    model.fit(dataset.take(3), verbose=0)
    predictions = model({"x": datapipe.dna.encode(values["x"])}).numpy()[:, 0]
    expected = np.abs(predictions - values["y"]).mean()
    assert model.evaluate(dataset, verbose=0, return_dict=True)["mae"] == pytest.approx(expected, rel=1e-4)
