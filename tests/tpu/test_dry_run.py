"""`dry_run`, with the real TPU compiler where it is installed, and with a stand-in everywhere."""

import functools
import importlib.util
import os
import re

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, DatapipeError, UsageError
from datapipe.tpu import compiler as compiler_module
from datapipe.tpu.compiler import Compiler, Program
from datapipe.tpu.dry_run import lower_jax, lower_tensorflow
from datapipe.tpu_padding import Folding, dry_run
from datapipe.transforms import OneHot

BUCKETS = Buckets([24, 64, 200], [64, 32, 16])
GIB = 1 << 30


@pytest.fixture
def jax():
    import jax

    return jax


def gradient_of(tf, table, batch):
    with tf.GradientTape() as tape:
        logits = tf.reduce_mean(tf.one_hot(batch["x"], 6) @ table, axis=1)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(batch["y"], logits)
        loss = tf.reduce_sum(losses * tf.cast(batch["row_mask"], tf.float32))
    return tape.gradient(loss, table)


def test_a_tensorflow_step_compiles_for_every_bucket_and_runs_nothing(tf, compiler, reads):
    table = tf.Variable(tf.ones([6, 3]))
    large = tf.Variable(tf.zeros([1000, 1000]))

    def step(batch):
        assert "name" not in batch
        table.assign_sub(gradient_of(tf, table, batch))
        large.assign_add(tf.ones_like(large))

    environment = dict(os.environ)
    reports = dry_run(step, datapipe.load(reads[0], batching=BUCKETS))
    assert [report["shape"] for report in reports] == [(64, 24), (32, 64), (16, 200)]
    for report in reports:
        assert report["fits"] and report["tokens_per_batch"] is None and report["compile_seconds"] > 0
        assert 4_000_000 < report["memory_bytes"] < 20_000_000 < report["chip_memory_bytes"]
    assert (table.numpy() == 1).all() and not large.numpy().any()
    assert dict(os.environ) == environment


def test_a_folded_step_with_a_sum_over_four_chips_is_one_program(tf, compiler, reads):
    table = tf.Variable(tf.ones([6, 3]))
    dataset = datapipe.stream(reads[0], batching=BUCKETS, fields=["x", "y"])
    folding = Folding.of(dataset)

    def step(folded):
        gradient = folding.run(functools.partial(gradient_of, tf, table), folded)
        group = {"group_size": 4, "group_key": 1, "instance_key": 1, "communication_hint": "nccl"}
        total = tf.raw_ops.CollectiveReduceV2(
            input=gradient, ordering_token=[], merge_op="Add", final_op="Id", **group
        )
        table.assign_sub(total)

    folded = dataset.map(lambda batch: folding.fold(batch, 4))
    (report,) = dry_run(step, folded, replicas=4)
    assert (report["shape"], report["fits"]) == ((1,), True)
    text = lower_tensorflow(step, folded.element_spec).stablehlo
    assert (text.count("stablehlo.all_reduce"), text.count("stablehlo.case")) == (1, 1)


def test_distributed_datasets_give_one_replicas_share(tf, stand_in, reads):
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    options = {"batching": BUCKETS, "fields": ["x"]}
    reports = dry_run(lambda batch: batch["x"] + 1, datapipe.distribute(strategy, reads[0], **options))
    assert [report["shape"] for report in reports] == [(32, 24), (16, 64), (8, 200)]
    folded = datapipe.distribute(strategy, reads[0], fold=True, **options)
    (report,) = dry_run(lambda batch: folded.folding.run(lambda b: tf.reduce_max(b["x"]), batch), folded)
    assert report["fits"]


def test_a_jax_step_gets_the_transformed_batch_and_its_parameters_count(jax, compiler, reads):
    shapes = []

    def step(weights, batch):
        features, label, weight = batch
        shapes.append((features["x"].shape, label.shape, weight.shape))
        return weights - jax.grad(lambda w: ((features["x"] @ w).sum((1, 2)) * weight).sum())(weights)

    batches = datapipe.numpy_batches(reads[0], batching=16, label="y", transforms=[OneHot()])
    weights = jax.ShapeDtypeStruct((4, 1 << 16), "float32")
    (report,) = dry_run(functools.partial(step, weights), batches, "v6e", replicas=2)
    longest = max(map(len, reads[1]["x"]))
    assert shapes == [((8, longest, 4), (8,), (8,))]
    assert report["fits"] and report["memory_bytes"] > 2 * 4 * 4 * (1 << 16)


def test_a_sharded_jax_step_needs_a_quarter_on_each_of_four_chips(jax, compiler, reads):
    mesh = jax.sharding.AbstractMesh((4,), ("data",))
    sharding = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("data"))
    batches = datapipe.numpy_batches(reads[0], batching=32, fields=["y"])
    step = jax.jit(lambda weights, batch: (weights * batch["y"].sum()).sum())
    needs = []
    for placed in (None, sharding):
        weights = jax.ShapeDtypeStruct((4096, 4096), "float32", sharding=placed)
        needs.append(dry_run(functools.partial(step, weights), batches)[0]["memory_bytes"])
    assert needs[1] == pytest.approx(needs[0] / 4, rel=0.1)


def widening_step(jax, channels):
    """Its result has so many float32 values for each position."""
    return lambda batch: batch["x"][..., None] * jax.numpy.arange(channels, dtype="float32")


def test_a_bucket_that_is_too_large_is_named_with_a_budget_that_fits(jax, compiler, reads):
    lengths = datapipe.open_records(reads[0]).lengths
    step = widening_step(jax, 1 << 21)  # 8 MiB for each position, so a v5e has room for 2,016
    batches = datapipe.numpy_batches(reads[0], batching=Buckets([24, 200], [64, 64]), host_count=2)
    with pytest.warns(UserWarning, match=r"15.75 GiB, and the bucket 32 x 200 needs 5\d.\d\d GiB") as caught:
        small, large = dry_run(step, batches)
    assert (small["fits"], large["fits"]) == (True, False)
    assert large["memory_bytes"] == pytest.approx(50 * GIB, rel=0.05)
    tokens = int(re.search(r"tokens_per_batch=(\d+) would fit", str(caught[0].message))[1])
    assert tokens == large["tokens_per_batch"] == 2 * 8 * 200
    refitted = Buckets.fit(lengths, max_shapes=2, tokens_per_batch=tokens, batch_multiple=2)
    reports = dry_run(step, datapipe.numpy_batches(reads[0], batching=refitted, host_count=2))
    assert all(report["fits"] for report in reports)


@pytest.mark.parametrize(
    ("channels", "advice"), [(1 << 22, "A batch size of 5 would fit"), (1 << 25, "Not even one row fits")]
)
def test_the_advice_suits_one_shape_and_a_model_that_never_fits(jax, stand_in, reads, channels, advice):
    batches = datapipe.numpy_batches(reads[0], batching=Buckets([200], [16]))
    with pytest.warns(UserWarning, match=advice):
        dry_run(widening_step(jax, channels), batches)


def test_wrong_calls_are_refused_with_the_cause(tf, stand_in, reads):
    dataset = datapipe.load(reads[0], batching=BUCKETS)
    for arguments, keywords, message in [
        ((len, dataset, "v5"), {}, "The TPUs are v4, v5e, v5p, v6e"),
        ((dataset, len), {}, "step must be a function"),
        ((len, reads[0]), {}, "must come from load"),
        ((len, dataset.map(lambda batch: batch)), {}, "needs static shapes"),
        ((len, dataset), {"replicas": 3}, "batch_multiple=3"),
        ((len, datapipe.load(reads[0], batching=8, label="name")), {}, "text outside its features"),
    ]:
        with pytest.raises(UsageError, match=message):
            dry_run(*arguments, **keywords)


def test_a_refused_program_and_a_dead_compiler_are_reported(stand_in, monkeypatch, tmp_path):
    with Compiler("v4") as compiler, pytest.raises(DatapipeError, match="v4 refuses the step"):
        compiler.compile(Program("no program"))
    (tmp_path / "dies.py").write_text("raise SystemExit('no room')")
    monkeypatch.setattr(compiler_module, "_SCRIPT", tmp_path / "dies.py")
    with Compiler("v4") as compiler, pytest.raises(DatapipeError, match=r"(?s)status 1.*no room"):
        compiler.compile(Program("x" * (1 << 20)))


def test_without_libtpu_the_extra_is_named(reads, monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ImportError, match=r"needs libtpu.*\[tpu-compiler\]"):
        dry_run(len, datapipe.numpy_batches(reads[0], batching=8))


@pytest.mark.parametrize("tpu", compiler_module.CHIPS)
def test_the_real_compiler_allows_each_chip_the_stated_memory(jax, libtpu, reads, tpu):
    batches = datapipe.numpy_batches(reads[0], batching=Buckets([256], [8]), fields=["x"])
    channels = compiler_module.CHIPS[tpu].memory_bytes // (8 * 256 * 4)
    assert dry_run(widening_step(jax, int(0.97 * channels)), batches, tpu)[0]["fits"]
    with pytest.warns(UserWarning, match="would fit"):
        assert not dry_run(widening_step(jax, int(1.03 * channels)), batches, tpu)[0]["fits"]


def test_the_tpu_preset_wastes_no_memory_in_the_real_compilers_layout(jax, libtpu):
    def share_used(rows, length):
        with Compiler("v5e") as compiler:
            program = lower_jax(lambda x: x + 1, np.zeros((rows, length), np.uint8))
            return 2 * rows * length / compiler.compile(program).memory_bytes

    assert share_used(2001 * 8, 5 * 128) > 0.97
    assert share_used(2001 * 8, 5 * 128) >= share_used(2001 * 8 + 1, 4 * 128 + 1)
