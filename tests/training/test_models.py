"""The built-in models on batches in memory."""

import contextlib
import itertools
import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from datapipe.training import Noise, Schedule, Trainer
from datapipe.training.models import couplings
from datapipe.training.models.acgan import Doubling, Halving, as_on_accelerator
from datapipe.training.models.couplings import CouplingStack
from datapipe.training.models.flow import Bases, Levels, Numbers
from datapipe.training.noise import activate
from tests.training.datasets import model_of, spec_of
from tests.training.formulas import convolve, convolve_transposed, normal, randomize
from tests.training.toys import untraced

pytestmark = pytest.mark.slow

RNG = np.random.default_rng
DNA = spec_of([None], high=5, counts=[30, 20, 20, 29, 1])
SIGNAL = spec_of([None, 2], "float32")
WALK = normal(500, 2).cumsum(0)


def noise(rows):
    return Noise([0], np.arange(rows))


def reads(tf, lengths, padded):
    ids = RNG(0).integers(1, 6, (len(lengths), 64))[:, :padded] * (np.arange(padded) < np.c_[lengths])
    return {"x": tf.constant(ids, tf.uint8), "row_mask": tf.constant(np.array(lengths) > 0)}


def signals(tf, lengths, padded):
    values = (
        WALK[: 64 * len(lengths)].reshape(-1, 64, 2)[:, :padded]
        * (np.arange(padded) < np.c_[lengths])[..., None]
    )
    batch = {"x": values, "x_length": np.int32(lengths), "row_mask": np.array(lengths) > 0}
    return {key: tf.constant(value) for key, value in batch.items()}


def images(tf, count=6, shape=(8, 8, 1)):
    values = {"x": RNG(0).integers(0, 17, (count, *shape), np.uint8), "y": np.resize([3, 7], count)}
    return {key: tf.constant(value) for key, value in (values | {"row_mask": np.ones(count, bool)}).items()}


SHAPES = {
    "scalar": ([1], 0),
    "vector": ([5], 0),
    "longer vector": ([11], 0),
    "small image": ([3, 2, 2], 0),
    "large odd image": ([9, 11, 3], 0),
    "masked sequence": ([None, 2], 5),
}


@pytest.mark.parametrize(
    ("kind", "record"),
    [
        *itertools.product(["affine", "spline"], SHAPES),
        ("autoregressive", "scalar"),
        ("autoregressive", "vector"),
    ],
)
def test_flow_inverts_and_its_log_determinant_is_the_jacobians(tf, kind, record):
    shape, length = SHAPES[record]
    x, classes = normal(1, *[size or 8 for size in shape]), tf.constant([[0.0, 1.0]])
    real = tf.sequence_mask([length], 8) if length else None
    x[:, length or 99 :] = 0
    stack = CouplingStack(shape, kind, depth=4, width=2, dropout=0.5, scale_by_context=kind == "spline")
    stack(tf.constant(x), classes, real=real)
    randomize(stack, 0.5 if kind == "affine" else 0.2)
    stack.deviation.assign(np.exp(0.3 * normal(*stack.deviation.shape)))
    stack.mean.assign(normal(*stack.mean.shape))

    z, log_determinant = stack(tf.constant(x), classes, real=real)
    assert_allclose(stack.invert(z, classes, real), x, atol=2e-4)
    # One copy of the record for each row of the Jacobian.
    size = 2 * length or x.size
    copies = tf.constant(x.repeat(size, 0))
    with tf.GradientTape() as tape:
        tape.watch(copies)
        flat = tf.reshape(stack(copies, tf.repeat(classes, size, 0), real=real)[0], [size, -1])
        diagonal = tf.linalg.diag_part(flat)
    jacobian = tape.gradient(diagonal, copies).numpy().reshape(size, -1)[:, :size].astype(np.float64)
    assert abs(float(log_determinant[0])) > 0.05
    assert_allclose(log_determinant[0], np.linalg.slogdet(jacobian)[1], atol=2e-3)


def test_a_spline_rises_everywhere_and_inverts_even_at_its_steepest(tf):
    x = tf.constant(np.linspace(-6, 6, 1201, dtype=np.float32)[:, None].repeat(8, 1))
    parameters = np.tile(3 * normal(couplings.PARAMETER_COUNTS["spline"], 1, 8), [1, len(x), 1])
    parameters[:2] = 0
    y, log_slopes = couplings.map_forward(x, tf.constant(parameters))
    assert (np.diff(y, axis=0) > -1e-6).all()
    assert_array_equal(y[np.abs(x) >= 4], x[np.abs(x) >= 4])
    # Where the spline is flat, float32 cannot hold what `x` was.
    assert (
        np.abs(couplings.map_inverse(y, tf.constant(parameters)) - x) < 1e-4 + 4e-6 * np.exp(-log_slopes)
    ).all()


@pytest.mark.parametrize("coupling", ["affine", "spline", "autoregressive"])
def test_flows_density_integrates_to_one_in_the_datas_own_units(tf, coupling):
    examples = normal(500, 2) * [30, 0.1] + [1000, 0]
    flow = model_of("flow", spec_of([2], "float32"), examples, coupling=coupling)
    randomize(flow.generator, 0.2)
    flow.prepare(examples)
    first, second = np.linspace(400, 1600, 200), np.linspace(-2, 2, 200)
    grid = np.stack(np.meshgrid(first, second), -1).reshape(-1, 2)
    batch = {"x": tf.constant(grid), "row_mask": tf.ones(len(grid), tf.bool)}
    density = 2.0 ** (-2 * flow.metrics(batch, noise(len(grid)))["bits_per_dim"].numpy())
    assert_allclose(density.sum() * np.diff(first)[0] * np.diff(second)[0], 1, atol=0.01)


@pytest.mark.parametrize(
    ("spec", "values"),
    [(spec_of([1], low=3, high=6), range(-20, 30)), (DNA, range(1, 6))],
    ids=["levels, in and out of range", "bases"],
)
def test_flows_probabilities_of_whole_values_sum_to_one(tf, spec, values):
    flow = model_of("flow", spec, depth=1)
    randomize(flow.generator)
    x = np.repeat(values, 4000)[:, None]
    bits = flow.metrics({"x": tf.constant(x), "row_mask": tf.ones(len(x), tf.bool)}, noise(len(x)))
    # The mean over the dequantising noise of a value's density is its probability.
    assert_allclose(np.sum(2.0 ** -bits["bits_per_dim"].numpy()) / 4000, 1, atol=0.04)


def test_dequantised_values_decode_to_themselves():
    bases = RNG(0).integers(1, 6, (50, 20))
    for coder in (Bases([5, 1, 9, 3, 2]), Levels(1, 5), Numbers(True)):
        assert_array_equal(coder.decode(coder.encode(bases, noise(50))[0]), bases)


def test_flow_that_does_nothing_scores_the_base_composition(tf):
    batch = reads(tf, [12, 7], 16)
    shares = np.array([1, *DNA.base_counts]) / 100
    expected = [-np.log2(shares[row[row > 0]]).mean() for row in batch["x"].numpy()]
    assert_allclose(model_of("flow", DNA).metrics(batch, noise(2))["bits_per_dim"], expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["wgan", "flow"])
@pytest.mark.parametrize("batch_of", [reads, signals])
def test_a_records_losses_and_score_do_not_depend_on_its_bucket(tf, name, batch_of):
    model = model_of(name, DNA) if batch_of is reads else model_of(name, SIGNAL, WALK)
    for network in filter(None, (model.generator, model.discriminator)):
        randomize(network)

    def losses(lengths, padded):
        with activate(source := noise(len(lengths))):
            batch = batch_of(tf, lengths, padded)
            return {**model.losses(batch, source, "joint"), "score": model.typicality(batch, source)}

    short, long = losses([16, 3], 16), losses([16, 3, 0, 40], 40)
    for loss, values in short.items():
        assert_allclose(long[loss][:2], values, rtol=1e-4, atol=1e-5, err_msg=loss)
        assert np.isfinite(long[loss]).all()


def test_wgans_fakes_have_the_real_rows_lengths_and_look_like_bases(tf):
    model, batch, shown = model_of("wgan", DNA), reads(tf, [9, 0, 16], 16), []
    critic = model.discriminator
    model.discriminator = lambda letters, *rest: shown.append(letters.numpy()) or critic(letters, *rest)
    model.losses(batch, noise(3), "generator")
    (fakes,) = shown
    assert_allclose(fakes.sum(-1), batch["x"].numpy() > 0, atol=1e-6)
    assert_allclose(fakes.max(-1), batch["x"].numpy() > 0, atol=1e-6)


def test_wgans_penalty_is_that_of_the_critics_slope_at_any_length(tf):
    model, real = model_of("wgan", DNA), tf.sequence_mask([2, 16], 16)
    slope = np.float32([1, 2, 0, 2, 0])
    model.discriminator = lambda letters, classes, real: (
        (letters @ slope[:, None]) * tf.cast(real, "float32")[..., None]
    )
    assert_allclose(model.penalty(tf.constant(normal(2, 16, 5)), None, real), [(3 - 1) ** 2] * 2, rtol=1e-6)


@pytest.mark.parametrize("size", [(1, 1), (4, 6), (5, 7)])
@pytest.mark.parametrize("accelerator", [False, True])
def test_acgans_convolutions_follow_their_formulas(size, accelerator):
    x = normal(2, *size, 3)
    for layer, formula in ((Halving(2), convolve), (Doubling(2), convolve_transposed)):
        layer.build(x.shape)
        randomize(layer)
        with as_on_accelerator() if accelerator else contextlib.nullcontext():
            assert_allclose(layer(x), formula(x, layer.kernel.numpy(), 2) + layer.bias.numpy(), atol=1e-5)


def test_acgans_losses_come_from_logits_with_smoothing(tf):
    model = model_of("acgan", spec_of([8, 8, 1], classes=[3, 7]), label_smoothing=0.2)
    # Far beyond where a probability would round to 0 or 1.
    model.discriminator = lambda x, condition, **_: (tf.fill([12], -200.0), tf.tile([[300.0, 0.0]], [12, 1]))
    losses = model.losses(images(tf), noise(6), "joint")
    assert_allclose(losses["discriminator"], 0.8 * 200)
    assert_allclose(losses["generator"], 200)
    assert_allclose(losses["class_of_real"], np.resize([0.1 * 300, 0.9 * 300], 6), rtol=1e-6)


def shown_to_discriminator(tf, **options):
    model, shown = model_of("acgan", spec_of([8, 8, 1], classes=[3, 7]), **options), []
    network = model.discriminator
    model.discriminator = lambda x, *others, **rest: shown.append(x.numpy()) or network(x, *others, **rest)
    model.losses(images(tf, 200), noise(200), "discriminator")
    return shown[0][:200].reshape(200, -1)


def test_pixel_range_comes_from_the_data_or_the_option(tf):
    pixels = images(tf, 200)["x"].numpy().reshape(200, -1)
    assert_allclose(shown_to_discriminator(tf), pixels / 8 - 1)
    assert_allclose(shown_to_discriminator(tf, pixel_range=[0, 32]), pixels / 16 - 1)


def test_jitter_shifts_and_stretches_each_image_within_its_limits(tf):
    plain, jittered = shown_to_discriminator(tf), shown_to_discriminator(tf, brightness=0.1, contrast=0.3)
    shifts, stretches = (jittered - plain).mean(1) / 2, jittered.std(1) / plain.std(1)
    assert_allclose(
        [shifts.min(), shifts.max(), stretches.min(), stretches.max()], [-0.1, 0.1, 0.7, 1.3], atol=0.02
    )


@pytest.mark.parametrize(("kind", "deviation"), [("normal", 1), ("uniform", 1 / math.sqrt(3))])
def test_noise_is_normal_or_uniform(kind, deviation):
    values = model_of("wgan", DNA, noise=kind).latent(noise(100), [100]).numpy()
    assert_allclose([values.mean(), values.std()], [0, deviation], atol=0.03)


@pytest.mark.parametrize("shape", [[5, 9], [28, 28, 3], [3, 6, 10]])
@pytest.mark.parametrize("name", ["acgan", "wgan"])
def test_a_gan_is_sized_from_the_schema_and_its_grid_keeps_its_noise(tf, name, shape):
    model = model_of(name, spec_of(shape, "float32", -3, 5, classes=[3, 7]))
    samples = model.sample(noise(2), tf.eye(2), None).numpy()
    assert samples.shape == (2, *shape)
    assert -3 <= samples.min() < samples.max() <= 5
    assert_array_equal(model.preview(), model.preview())


@pytest.mark.parametrize(
    ("name", "shape"),
    [("flow", [6]), ("wgan", [6]), ("wgan", [2, 3]), ("acgan", [2, 3]), ("acgan", [2, 3, 5])],
    ids=["flow", "wgan", "wgan of images", "acgan", "acgan with channels first"],
)
def test_samples_keep_each_values_zeros_bounds_and_levels(tf, name, shape):
    rng = RNG(0)
    hits = (0.5 + rng.lognormal(size=500)) * (rng.random(500) < 0.4)
    table = np.c_[hits, rng.beta(2, 2, 500), rng.choice([-1, 1], 500), rng.poisson(6, 500), normal(500, 28)]
    examples = table[:, : math.prod(shape)].reshape(-1, *shape).astype(np.float32)
    # Without direct noise, an untrained generator's samples would hardly vary.
    options = {} if name == "flow" else {"direct_noise": 1.0}
    model = model_of(name, spec_of(shape, "float32", classes=[3, 7]), examples, **options)
    samples = model.sample(noise(400), tf.tile(tf.eye(2), [200, 1]), tf.ones(400, tf.bool)).numpy()
    hit, share, charge, count = samples.reshape(400, -1).T[:4]
    assert 0.3 < np.mean(hit == 0) < 0.9
    assert hit[hit != 0].min() >= 0.5
    assert 0 <= share.min() < share.max() <= 1
    assert set(charge) == {-1, 1}
    assert_array_equal(count, np.abs(count.round()))


def test_a_large_image_has_a_treatment_for_each_channel(tf):
    examples = np.stack([normal(20, 17, 16) > 0, normal(20, 17, 16).clip(0)], -1).astype(np.float32)
    model = model_of("wgan", spec_of([17, 16, 2], "float32"), examples)
    assert [column.kind for column in model.spec.columns] == ["levels", "sparse"]
    samples = model.sample(noise(8), tf.zeros([8, 0]), None).numpy()
    assert set(samples[..., 0].ravel()) <= {0, 1}
    assert samples[..., 1].min() == 0


@pytest.mark.parametrize(
    "labels", [[7, 3], [[7.0], [3.0]], np.eye(8, dtype=bool)[[7, 3]]], ids=["numbers", "a column", "one-hot"]
)
def test_every_form_of_label_names_the_same_classes(tf, labels):
    model = model_of("flow", spec_of([2], classes=[3, 7]), depth=1)
    assert_array_equal(
        model.context_of({"y": tf.constant(labels), "row_mask": tf.ones(2, tf.bool)}), [[0, 1], [1, 0]]
    )


@pytest.mark.parametrize(
    ("name", "shape"),
    [("acgan", [4, 4]), ("wgan", [4, 4]), ("wgan", [3]), ("wgan", [None]), ("flow", [3]), ("flow", [None])],
)
def test_a_condition_reaches_the_samples_and_the_scores(tf, name, shape):
    x = normal(6, *[size or 8 for size in shape])
    spec = spec_of(shape, "float32", -3, 3, classes=[3, 7], conditions=normal(10, 2))
    model = model_of(
        name, spec, x.ravel() if shape == [None] else x, **({"depth": 1} if name != "acgan" else {})
    )
    for network in filter(None, (model.generator, model.discriminator)):
        randomize(network, 0.2)
    results = []
    for conditions in (normal(6, 2), normal(6, 2, seed=1)):
        batch = {
            "x": x,
            "x_length": np.full(6, 8),
            "y": np.full(6, 3),
            "c": conditions,
            "row_mask": np.ones(6, bool),
        }
        batch = {key: tf.constant(value) for key, value in batch.items()}
        samples = model.sample(noise(6), model.context_of(batch), model.real_of(batch))
        assert samples.shape == x.shape
        results.append((samples.numpy().reshape(6, -1), model.typicality(batch, noise(6)).numpy()))
    assert (results[0][0] != results[1][0]).any(1).all()
    assert (results[0][1] != results[1][1]).all()


def test_channels_first_images_are_turned_for_the_networks_and_back():
    flow, records = model_of("flow", spec_of([3, 5, 6], "float32")), normal(2, 3, 5, 6)
    assert_array_equal(flow.from_records(records), np.moveaxis(records, 1, -1))
    assert_array_equal(flow.to_records(flow.from_records(records)), records)


@untraced()
def test_classes_are_learnt_by_both_networks_in_the_generators_substep_only(tf):
    def changed(schedule):
        trainer = Trainer(model_of("acgan", spec_of([8, 8, 1], classes=[3, 7])), schedule, xla=False)
        networks = trainer.objective.generator, trainer.objective.discriminator
        before = [network.get_weights() for network in networks]
        trainer.step(images(tf))
        class_head = networks[1].heads.kernel.numpy()[:, 1:] != before[1][-2][:, 1:]
        return (networks[0].get_weights()[0] != before[0][0]).any(), class_head.any()

    assert changed(Schedule(1, 0)) == (False, False)
    assert changed(Schedule(0, 1)) == (True, True)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("acgan", "images"),
        ("wgan", "images"),
        ("wgan", "dna"),
        ("flow", "dna"),
        ("flow", "signals"),
        ("flow", "vectors"),
    ],
)
def test_mixed_precision_keeps_weights_and_losses_in_float32_and_stays_close(tf, name, data):
    spec, examples, batch = {
        "images": (spec_of([8, 8, 1], classes=[3, 7]), None, images(tf, 16)),
        "dna": (DNA, None, reads(tf, [16, 9, 0, 12], 16)),
        "signals": (SIGNAL, WALK, signals(tf, [16, 9, 0, 12], 16)),
        "vectors": (
            spec_of([2], "float32"),
            WALK,
            {"x": tf.constant(WALK), "row_mask": tf.ones(500, tf.bool)},
        ),
    }[data]
    expected = model_of(name, spec, examples).losses(batch, noise(len(batch["x"])), "joint")
    for precision in ("bfloat16", "float16"):
        mixed = model_of(name, spec, examples, precision=f"mixed_{precision}")
        assert mixed.generator.compute_dtype == precision
        assert {weight.dtype for weight in mixed.generator.weights} == {"float32"}
        for loss, values in mixed.losses(batch, noise(len(batch["x"])), "joint").items():
            assert values.dtype == tf.float32
            assert_allclose(
                np.mean(values), np.mean(expected[loss]), rtol=0.05, atol=0.05, err_msg=f"{precision} {loss}"
            )
