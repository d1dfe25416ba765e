import keras
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from datapipe import UsageError
from datapipe.training import layers
from tests.training import formulas as f
from tests.training.formulas import normal

SEQUENCES, IMAGES = (3, 6, 4), (3, 6, 4, 4)
ranks = pytest.mark.parametrize("shape", [SEQUENCES, IMAGES], ids=["1d", "2d"])


def close(actual, expected):
    assert_allclose(actual, expected, atol=3e-5, rtol=1e-4)


def randomized(layer, *args, **kwargs):
    layer(*args, **kwargs)
    f.randomize(layer)
    return layer


ACTIVATIONS = {
    "ConcatReLU": lambda x: np.concatenate([f.relu(x), f.relu(-x)], -1),
    "ConcatELU": f.concat_elu,
    "SinCos": lambda x: np.concatenate([np.sin(x), np.cos(x)], -1),
    "LeakyReLUSquare": lambda x: np.concatenate([np.maximum(x, 0.2 * x), np.minimum(abs(x), x**2)], -1),
    "MaskedReLU": lambda x: f.relu(x[..., :2]) * f.sigmoid(x[..., 2:]),
    "Maxout": lambda x: x.reshape(*x.shape[:-1], 2, 2).max(-1),
}


@ranks
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activation_follows_its_formula(name, shape):
    x = 2 * normal(*shape)
    close(getattr(layers, name)()(x), ACTIVATIONS[name](x))


@pytest.mark.parametrize(("pieces", "expected"), [(1, 0), (2, np.pi**-0.5), (3, 1.5 * np.pi**-0.5)])
def test_offset_maxout_subtracts_the_expected_maximum(pieces, expected):
    x = normal(5, 6)
    close(layers.Maxout(pieces, offset=True)(x), x.reshape(5, -1, pieces).max(-1) - expected)


def test_offset_maxout_centres_normal_input():
    assert abs(np.mean(layers.Maxout(16, offset=True)(normal(20_000, 16)))) < 0.02


@pytest.mark.parametrize("per_channel", [False, True])
def test_decayer_follows_its_formula_and_decays(per_channel):
    x = 3 * normal(*SEQUENCES)
    layer = randomized(layers.Decayer(per_channel), x)
    s, d, r = layer.scale.numpy(), layer.decay.numpy(), f.relu(x)
    assert s.shape == ((4,) if per_channel else ())
    close(layer(x), s * r / (1 + abs(d) * r**2))
    assert np.abs(layer(np.full((1, 1, 4), 1e6, np.float32))).max() < 1e-3


@ranks
def test_condition_is_joined_at_every_position(shape):
    x, condition = normal(*shape), normal(3, 2, seed=1)
    tiled = np.broadcast_to(condition.reshape(3, *[1] * (len(shape) - 2), 2), (*shape[:-1], 2))
    assert_array_equal(layers.JoinCondition()(x, condition), np.concatenate([x, tiled], -1))


def test_grid_lays_images_out_row_by_row():
    images = normal(5, 2, 3, 1)
    expected = np.full((5, 11, 1), 9, np.float32)
    for number, image in enumerate(images):
        top, left = 3 * (number // 3), 4 * (number % 3)
        expected[top : top + 2, left : left + 3] = image
    assert_array_equal(layers.ImageGrid(fill=9)(images), expected)
    assert_array_equal(layers.ImageGrid(columns=1, gap=0)(images[:, 0]), images[:, 0])


def test_weight_normed_dense_follows_its_formula():
    x = normal(*SEQUENCES)
    layer = randomized(layers.WeightNormDense(5), x)
    close(layer(x), f.weight_normed(layer, x) + layer.bias.numpy())


@ranks
@pytest.mark.parametrize("stride", [1, 2])
def test_weight_normed_convolutions_follow_their_formulas(shape, stride):
    x = normal(*shape)
    layer = randomized(layers.WeightNormConv(5, 3, stride), x)
    close(layer(x), f.weight_normed(layer, x, stride) + layer.bias.numpy())
    layer = randomized(layers.WeightNormConvTranspose(5, 3, stride), x)
    close(layer(x), f.convolve_transposed(x, f.normed_kernel(layer, -2), stride) + layer.bias.numpy())


@ranks
def test_data_sets_each_layer_to_zero_mean_and_its_scale_once(shape):
    stack = [
        layers.WeightNormConv(5, init_scale=2),
        layers.WeightNormConvTranspose(3, strides=2, init_scale=0.5),
        layers.WeightNormDense(2, init_scale=0.1),
    ]
    x = 7 + 3 * normal(*shape)
    model = keras.Sequential([keras.Input(shape[1:]), *stack])
    layers.initialize_from_data(model, x)
    layers.initialize_from_data(model, 5 * x)
    for layer in stack:
        x = layer(x).numpy()
        channels = x.reshape(-1, x.shape[-1])
        close(channels.mean(0), 0)
        close(channels.std(0), layer.init_scale)


def test_initialisation_leaves_a_frozen_layer_alone():
    layer, x = layers.WeightNormDense(2, trainable=False), 5 + normal(8, 3)
    assert_array_equal(layer(x), layers.initialize_from_data(layer, x))


def test_initialisation_leaves_padding_out():
    x, mask = normal(*SEQUENCES), np.arange(6) < np.array([[6], [2], [4]])
    x[~mask] = 1e3
    real = layers.initialize_from_data(layers.WeightNormConv(5), x, mask=mask).numpy()[mask]
    close(real.mean(0), 0)
    close(real.std(0), 1)


@ranks
def test_batch_norm_uses_real_positions_only(shape):
    x, mask = 5 + normal(*shape), normal(*shape[:-1], seed=1) > 0
    layer = randomized(layers.MaskedBatchNorm(momentum=0.75), x)
    x[~mask] = np.nan
    gamma, beta, real = layer.gamma.numpy(), layer.beta.numpy(), x[mask]
    result = layer(x, mask=mask, training=True).numpy()
    close(result[mask], (real - real.mean(0)) / np.sqrt(real.var(0) + 1e-3) * gamma + beta)
    assert not result[~mask].any()

    layer(x, mask=np.zeros_like(mask), training=True)
    mean, variance = 0.25 * real.mean(0), 0.75 + 0.25 * real.var(0)
    close(layer(x, mask=mask).numpy()[mask], (real - mean) / np.sqrt(variance + 1e-3) * gamma + beta)


def test_masked_batch_norm_spans_replicas(tf, two):
    x, mask = normal(4, 6, 3), np.arange(6) < np.array([[6], [5], [1], [0]])
    x[2:] += 10
    with two.scope():
        layer = layers.MaskedBatchNorm()
        layer.build(x.shape)
    halves = two.experimental_distribute_values_from_function(
        lambda context: [tf.split(whole, 2)[context.replica_id_in_sync_group] for whole in (x, mask)]
    )
    run = tf.function(lambda: two.run(lambda x, mask: layer(x, mask=mask, training=True), args=halves))
    real = x[mask]
    close(two.gather(run(), 0).numpy()[mask], (real - real.mean(0)) / np.sqrt(real.var(0) + 1e-3))
    close(layer.moving_mean.numpy(), 0.1 * real.mean(0))


def test_dropout_differs_between_replicas_and_calls_and_keeps_the_mean(tf, two):
    with two.scope():
        layer = layers.ReplicaDropout(0.25, seed=1)
    run = tf.function(lambda: two.run(lambda: layer(tf.ones([50, 200]), training=True)))
    first, second, third, _ = (part.numpy() for _ in "ab" for part in two.experimental_local_results(run()))
    close(np.unique(first), [0, 4 / 3])
    assert abs(first.mean() - 1) < 0.02
    for other in (second, third):
        assert abs((first == other).mean() - (0.25**2 + 0.75**2)) < 0.02
    assert_array_equal(layer(first), first)


@ranks
@pytest.mark.parametrize("resample", [None, "down", "up"])
@pytest.mark.parametrize("norm", [None, "batch", "layer"])
def test_residual_block_follows_its_formula(shape, resample, norm):
    x = normal(*shape)
    block = randomized(layers.ResidualBlock(5, resample=resample, norm=norm, residual_scale=0.3), x)
    spatial = range(1, x.ndim - 1)

    def prepared(x, place):
        if norm:
            axes = (-1,) if norm == "layer" else (0, *spatial)
            x = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-3)
            x = x * block.norms[place].gamma.numpy() + block.norms[place].beta.numpy()
        return f.relu(x)

    def convolved(layer, x):
        return f.convolve(x, layer.kernel.numpy()) + layer.bias.numpy()

    direct, hidden = x, prepared(x, 0)
    for axis in spatial if resample == "up" else ():
        direct, hidden = direct.repeat(2, axis), hidden.repeat(2, axis)
    hidden = convolved(block.second, prepared(convolved(block.first, hidden), 1))
    expected = convolved(block.shortcut, direct) + 0.3 * hidden
    for axis in spatial if resample == "down" else ():
        expected = (np.delete(expected, np.s_[::2], axis) + np.delete(expected, np.s_[1::2], axis)) / 2
    close(block(x, training=True), expected)
    assert block.compute_output_shape(shape) == expected.shape


@pytest.mark.parametrize("shape", [(3, 4), SEQUENCES, IMAGES], ids=["vectors", "1d", "2d"])
def test_gated_block_follows_its_formula(shape):
    x, extras = (
        normal(*shape),
        {"auxiliary": normal(*shape[:-1], 3, seed=1), "condition": normal(3, 2, seed=2)},
    )
    block = randomized(layers.GatedResidualBlock(dropout=0.5), x, **extras)

    def through(layer, x):
        return f.weight_normed(layer, f.concat_elu(x)) + layer.bias.numpy()

    hidden = through(
        block.second, through(block.first, x) + through(block.from_auxiliary, extras["auxiliary"])
    )
    hidden += (extras["condition"] @ block.from_condition.numpy()).reshape(3, *[1] * (x.ndim - 2), 8)
    expected = x + hidden[..., :4] * f.sigmoid(hidden[..., 4:])
    close(block(x, **extras), expected)
    assert not np.allclose(block(x, **extras, training=True), expected, atol=1e-3)


MIXING = {
    "convolution": lambda: layers.WeightNormConv(4, 5),
    "transposed": lambda: layers.WeightNormConvTranspose(4, 4, 2),
    "gated": lambda: layers.GatedResidualBlock(5),
    "residual": lambda: layers.ResidualBlock(4, 5, norm="layer"),
    "down": lambda: layers.ResidualBlock(6, 5, "down", "batch"),
    "up": lambda: layers.ResidualBlock(6, 5, "up"),
}


@pytest.mark.parametrize("name", MIXING)
def test_padding_does_not_change_a_record(name):
    record = normal(1, 7, 4)
    layer = randomized(MIXING[name](), record)
    alone = layer(record, training=True).numpy()
    padded = np.concatenate([record, np.full((1, 9, 4), np.nan, np.float32)], 1)
    result = layer(padded, mask=np.arange(16)[None] < 7, training=True).numpy()
    close(result[:, : alone.shape[1]], alone)
    assert not result[:, alone.shape[1] :].any()


@pytest.mark.filterwarnings("error")
def test_masks_pass_through_our_convolutions_where_conv1d_drops_them():
    stack = [MIXING[name]() for name in ("convolution", "gated", "residual", "up", "down")]
    ids = keras.Input([None], dtype="int32")
    x = keras.layers.Embedding(6, 4, mask_zero=True)(ids)
    for layer in (*stack, keras.layers.GlobalAveragePooling1D()):
        x = layer(x)
    model = keras.Model(ids, x)
    f.randomize(model)
    close(model(np.array([[1, 2, 3, 4, 1, 0, 0, 0]])), model(np.array([[1, 2, 3, 4, 1]])))


EVERY_LAYER = {
    **{name: {} for name in ACTIVATIONS},
    "LeakyReLUSquare": {"negative_slope": 0.5},
    "Maxout": {"pieces": 4, "offset": True},
    "Decayer": {"per_channel": True},
    "GatedResidualBlock": {"kernel_size": 1, "dropout": 0.1},
    "ImageGrid": {"columns": 2, "gap": 2, "fill": 1.0},
    "JoinCondition": {},
    "MaskedBatchNorm": {"epsilon": 0.1, "synchronized": False},
    "ReplicaDropout": {"rate": 0.1, "seed": 3},
    "ResidualBlock": {"filters": 3, "resample": "down", "norm": "layer", "activation": "elu"},
    "WeightNormConv": {"filters": 3, "strides": 2},
    "WeightNormConvTranspose": {"filters": 3, "strides": 2},
    "WeightNormDense": {"units": 3, "init_scale": 0.1},
}
every_layer = pytest.mark.parametrize("name", [name for name in layers.__all__ if name[0].isupper()])


def model_of(name, dtype="float32"):
    x, condition = keras.Input(IMAGES[1:]), keras.Input([2])
    extras = {"condition": condition} if name in ("JoinCondition", "GatedResidualBlock") else {}
    layer = getattr(layers, name)(**EVERY_LAYER[name], dtype=dtype)
    model = keras.Model([x, condition], [layer(x, **extras), keras.layers.Identity()(condition)])
    f.randomize(model)
    return model


@every_layer
def test_layer_survives_saving_and_loading(name, tmp_path):
    model, inputs = model_of(name), [normal(*IMAGES), normal(3, 2)]
    model.save(tmp_path / "model.keras")
    assert_array_equal(keras.saving.load_model(tmp_path / "model.keras")(inputs)[0], model(inputs)[0])


@every_layer
def test_layer_is_safe_in_float16(tf, name):
    # Squares of these overflow float16.
    inputs = [(300 * normal(*IMAGES)).astype(np.float16).astype(np.float32), normal(3, 2)]
    model, training = model_of(name, "mixed_float16"), name == "MaskedBatchNorm"
    x = tf.constant(inputs[0])
    with tf.GradientTape() as tape:
        tape.watch(x)
        result = model([x, tf.constant(inputs[1])], training=training)[0]
        loss = tf.reduce_mean(tf.cast(result, tf.float32))
    assert result.dtype == tf.float16
    assert {weight.dtype for weight in model.weights} <= {"float32"}
    assert all(np.isfinite(gradient).all() for gradient in tape.gradient(loss, [x, *model.trainable_weights]))
    expected = model_of(name)(inputs, training=training)[0].numpy()
    assert_allclose(result, expected, atol=0.02 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: layers.Maxout(3)(normal(2, 4)), "multiple of 3"),
        (lambda: layers.ResidualBlock(4, resample="half"), "'down' or 'up'"),
        (lambda: layers.ResidualBlock(4, norm="group"), "'batch' or 'layer'"),
        (lambda: layers.WeightNormConv(4)(normal(2, 4)), "rows, length, channels"),
        (lambda: layers.ReplicaDropout(1.0), "below 1"),
    ],
)
def test_wrong_use_is_explained(make, words):
    with pytest.raises(UsageError, match=words):
        make()
