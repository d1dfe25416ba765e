"""The whole step of each built-in model (gradients, updates and averaging) as one program for a TPU."""

import json

import numpy as np
import pytest

from benchmarks import quality_data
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
    "wgan of signals": "wgan --field signal --discriminator-steps 1 --joint --depth 1",
    "flow of signals": "flow --field signal --depth 1",
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    columns = {
        "bases": quality_data.planted_motif(32, seed=0),
        "signal": [normal(length, seed=length).cumsum() for length in range(9, 41)],
        "image": normal(32, 8, 8),
        "kind": np.arange(32) % 2,
        "name": [b"text, which no TPU takes"] * 32,
    }
    return stored_splits(
        tmp_path_factory.mktemp("data"), {"train": columns | quality_data.showers(32, seed=0)}
    )


def dry_run(cli, data, words, *more):
    model, *flags = words.split()
    return cli("train", model, data, "--width", 2, "--dry-run", "v5e", *flags, *more)


@pytest.mark.parametrize("precision", ["float32", "mixed_bfloat16"])
@pytest.mark.parametrize("name", MODELS)
def test_the_whole_step_compiles_and_fits(tf, compiler, cli, data, tmp_path, name, precision):
    status, printed = dry_run(
        cli, data, MODELS[name], "--precision", precision, "--json", "-o", tmp_path / "run"
    )
    assert status == 0, printed
    report = json.loads(printed)
    (program,) = report["programs"]
    assert report["fits"]
    assert 0 < program["memory_bytes"] < 1 << 28
    assert not (tmp_path / "run").exists()


def test_a_step_that_does_not_fit_names_a_flag_that_does(tf, stand_in, cli, data, monkeypatch):
    words = "flow --field x --coupling affine --preprocess none --dropout 0 --depth 1"
    needed = json.loads(dry_run(cli, data, words, "--batch-size", 32, "--json")[1])["programs"][0][
        "memory_bytes"
    ]
    monkeypatch.setenv("STAND_IN_MEMORY", str(needed - 1))
    status, printed = dry_run(cli, data, words, "--batch-size", 32)
    assert status == 1
    flag = printed.split(" is too large. ")[1].removesuffix(" would fit.\n")
    assert dry_run(cli, data, f"{words} {flag}")[0] == 0
