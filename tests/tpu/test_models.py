"""The whole step of each built-in model (gradients, updates and averaging) as one program for a TPU."""

import contextlib
import json

import numpy as np
import pytest

from benchmarks import quality_data
from datapipe import training
from datapipe.cli import main
from datapipe.tpu.compiler import Compiler
from tests.tpu.fake_tpu import fake_tpu_strategy
from tests.training.datasets import stored_splits
from tests.training.formulas import normal

pytest.importorskip("keras", minversion="3")

# One for each class of network. Two substeps of the critic make the loop on the device.
MODELS = {
    "acgan": "acgan --field image --label kind --condition energy --batch-size 8",
    "wgan of dna": "wgan --field bases --label kind --max-shapes 1 --discriminator-steps 2 --depth 1",
    "wgan of images": "wgan --field image --batch-size 8 --discriminator-steps 1 --joint --depth 1",
    "wgan of vectors": "wgan --field x --condition energy --batch-size 8 --discriminator-steps 1 --joint --depth 1",
    "flow of dna": "flow --field bases --max-shapes 1 --depth 1",
    "flow of vectors": "flow --field x --condition energy --batch-size 8 --depth 1",
    "flow of a table": "flow --field table --batch-size 8 --depth 1",
    "wgan of signals": "wgan --field signal --discriminator-steps 1 --joint --depth 1",
    "flow of signals": "flow --field signal --depth 1",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    columns = {
        "bases": quality_data.planted_motif(32, seed=0),
        "signal": [normal(length, seed=length).cumsum() for length in range(9, 41)],
        "image": normal(32, 8, 8),
        "table": np.c_[normal(32), np.arange(32) % 2],
        "kind": np.arange(32) % 2,
        "name": [b"text, which no TPU takes"] * 32,
    }
    return stored_splits(
        tmp_path_factory.mktemp("data"), {"train": columns | quality_data.showers(32, seed=0)}
    )


@pytest.fixture(scope="module")
def running():
    """The compilers that have been started, by name, and what stops them."""
    with contextlib.ExitStack() as stack:
        yield {}, stack


@pytest.fixture
def one_process(compiler, running, monkeypatch):
    """All programs go to one compiler, as starting that takes longer than most of them."""
    started, stack = running
    if compiler not in started:
        started[compiler] = stack.enter_context(Compiler("v5e"))
    monkeypatch.setattr(Compiler, "__enter__", lambda self: vars(self).update(vars(started[compiler])))
    monkeypatch.setattr(Compiler, "__exit__", lambda *_: None)


def dry_run(cli, data, words, *more):
    model, *flags = words.split()
    return cli("train", model, data, "--width", 2, "--dry-run", "v5e", *flags, *more)


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_the_whole_step_compiles_and_fits(tf, one_process, cli, data, tmp_path, name, precision):
    status, printed = dry_run(
        cli, data, MODELS[name], "--precision", precision, "--json", "-o", tmp_path / "run"
    )
    assert status == 0, printed
    report = json.loads(printed)
    (program,) = report["programs"]
    assert report["fits"]
    assert 0 < program["memory_bytes"] < 1 << 28
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["acgan", "wgan of dna", "flow of dna"])
def test_under_tpu_strategy_a_step_is_one_replicated_program(tf, data, tmp_path, monkeypatch, name):
    """`train` runs until the first step is traced, for which this TensorFlow has no kernels."""
    strategy, graphs = fake_tpu_strategy(), []
    run = strategy.run

    def recorded(*arguments, **keywords):
        graphs.append(tf.compat.v1.get_default_graph())
        return run(*arguments, **keywords)

    monkeypatch.setattr(strategy, "run", recorded)
    monkeypatch.setattr(training, "make_strategy", lambda *_, **__: strategy)
    model, *flags = MODELS[name].split()
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"No OpKernel .* 'TPUReplicatedInput'"):
        main(["train", model, str(data), "-o", str(tmp_path), "--tpu", "local", "--width", "2", *flags])

    (graph,) = graphs
    definition = graph.as_graph_def()
    nodes = [*definition.node, *(node for part in definition.library.function for node in part.node_def)]
    (program,) = [node for node in nodes if node.op == "TPUReplicateMetadata"]
    assert program.attr["num_replicas"].i == 2
    assert not program.attr["padding_map"].list.s, "a shape is not static"
    ops = {node.op for node in nodes}
    assert "CrossReplicaSum" in ops
    assert ("While" in ops) == (name == "wgan of dna")
    assert not ops & {"If", "StatelessIf", "Case", "Switch", "EagerPyFunc", "CollectiveReduceV2"}
    inside = [op for op in graph.get_operations() if "_tpu_replicate" in op.node_def.attr]
    assert not {tensor.dtype for op in inside for tensor in op.inputs} & {tf.string, tf.float64}
    assigned = {op.inputs[0].op.type for op in graph.get_operations() if op.type == "AssignVariableOp"}
    assert assigned == {"TPUReplicatedInput"}, "a variable is not mirrored on the cores"


def test_a_step_that_does_not_fit_names_a_flag_that_does(tf, stand_in, cli, data, monkeypatch):
    words = "flow --field x --coupling affine --preprocess none --dropout 0 --depth 1"
    needed = json.loads(dry_run(cli, data, words, "--batch-size", 4, "--json")[1])["programs"][0][
        "memory_bytes"
    ]
    monkeypatch.setenv("STAND_IN_MEMORY", str(needed - 1))
    status, printed = dry_run(cli, data, words, "--batch-size", 4)
    assert status == 1
    flag = printed.split(" is too large. ")[1].removesuffix(" would fit.\n")
    assert dry_run(cli, data, f"{words} {flag}")[0] == 0
