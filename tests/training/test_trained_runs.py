"""`sample`, `score`, `evaluate` and `export`, on stored runs: a flow of showers and a wgan of signals."""

import json
import shutil
import subprocess
import sys

import h5py
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import datapipe
from datapipe.training import load_run
from tests.support import write_h5
from tests.training.datasets import stored_splits
from tests.training.test_stored_runs import STORED

pytestmark = pytest.mark.slow

DATASET = STORED / "dataset-2"
SHOWERS, SIGNAL = STORED / "flow-showers", STORED / "wgan-signal"


@pytest.fixture(scope="module")
def showers(tf):
    return load_run(SHOWERS)


@pytest.fixture(scope="module")
def signal(tf):
    return load_run(SIGNAL)


def column(name):
    return datapipe.open_records(DATASET, "test").column(name)


def read_h5(path):
    with h5py.File(path) as file:
        return {name: values[:] for name, values in file.items()}


def test_samples_like_a_split_have_its_labels_conditions_and_lengths(cli, tmp_path):
    for suffix in ("h5", "npz"):
        assert (
            cli("sample", SIGNAL, "--like", "test", "--dataset", DATASET, "-o", tmp_path / f"like.{suffix}")[
                0
            ]
            == 0
        )
    drawn = read_h5(tmp_path / "like.h5")
    np.testing.assert_equal(drawn, dict(np.load(tmp_path / "like.npz")))
    assert_array_equal(drawn["labels"], column("y"))
    assert_array_equal(drawn["conditions"], column("energy"))
    assert drawn["lengths"].tolist() == [len(record) for record in column("signal")]
    assert_array_equal(drawn["samples"] != 0, np.arange(drawn["lengths"].max()) < drawn["lengths"][:, None])


def test_samples_keep_the_support_of_the_data(showers):
    samples = showers.sample(2000)["samples"]
    cells = datapipe.open_records(DATASET).column("cells")
    assert samples.dtype == cells.dtype
    assert samples[samples != 0].min() >= cells[cells != 0].min()
    assert np.mean(samples == 0) == pytest.approx(np.mean(cells == 0), abs=0.1)


def test_conditions_are_given_or_those_of_training_records_of_the_class(showers):
    records, drawn = datapipe.open_records(DATASET), showers.sample(50)
    known = set(zip(records.column("y").tolist(), records.column("energy").tolist()))
    assert set(zip(drawn["labels"].tolist(), drawn["conditions"].tolist())) <= known
    assert_array_equal(showers.sample(50, condition=drawn["conditions"])["samples"], drawn["samples"])
    low, high = (showers.sample(50, condition=energy)["samples"].sum() for energy in (2, 80))
    assert high > 2 * low
    with pytest.raises(datapipe.UsageError, match=r"has 1 value.*2 were given"):
        showers.sample(3, condition=[1, 2])


def test_a_sample_depends_neither_on_the_count_nor_on_its_neighbours_lengths(signal):
    few, many = signal.sample(2)["samples"], signal.sample(40)["samples"]
    assert_allclose(many[:2, : few.shape[1]], few, rtol=1e-5)


@pytest.mark.parametrize(("fixture", "field"), [("showers", "cells"), ("signal", "signal")])
def test_a_score_belongs_to_its_record_wherever_that_stands(request, tmp_path, fixture, field):
    run, places = request.getfixturevalue(fixture), [17, 3, 3, 8]
    scores = run.score("test", path=DATASET)["score"]
    some = {name: column(name)[places] for name in (field, "y", "energy")}
    if field == "signal":
        # An empty record, and a long one that changes the buckets of the others.
        some = {name: np.concatenate([values, values[:2]]) for name, values in some.items()}
        some[field] = [*some[field][:4], np.zeros(0, np.float32), np.tile(some[field][0], 20)]
    found = run.score("test", path=stored_splits(tmp_path, {"test": some}, shards=2))["score"]
    assert_allclose(found[:4], scores[places], rtol=1e-4, atol=1e-6)
    assert np.isnan(found).tolist() == [False] * 4 + [True, False] * (field == "signal")
    assert len(set(scores)) == len(scores)


def test_score_writes_the_order_of_the_source_and_ranks_odd_records_last(cli, tmp_path):
    cells = column("cells")
    cells[[2, 11]] = 500
    source = write_h5(tmp_path / "new.h5", {"cells": cells, "y": column("y"), "energy": column("energy")})
    datapipe.convert(
        source, tmp_path / "new", ["cells=cells", "y=y", "energy=energy"], num_shards=3, quiet=True
    )
    words = ["score", SHOWERS, "--split", "train", "--dataset", tmp_path / "new", "-o"]
    for _ in range(2):
        assert cli(*words, tmp_path / "scores.h5")[0] == 0
    written = read_h5(tmp_path / "scores.h5")
    assert written["record_id"].tolist() == list(range(len(cells)))
    assert set(np.argsort(written["score"])[:2]) == {2, 11}

    status, printed = cli(*words, source)
    assert (status, "holds other data" in printed) == (2, True)
    assert_array_equal(read_h5(source)["cells"], cells)


@pytest.mark.parametrize(
    "words",
    [
        (SHOWERS, "--dataset", DATASET),
        (SIGNAL, "--dataset", DATASET),
        (STORED / "acgan", "--dataset", STORED / "dataset", "--split", "train"),
        (STORED / "wgan", "--dataset", STORED / "dataset", "--split", "train"),
    ],
    ids=["vectors", "signals", "images", "dna"],
)
def test_evaluate_reports_an_area_and_draws_both_sides(cli, tmp_path, words):
    status, printed = cli("evaluate", *words, "--json", "--plot", tmp_path / "plot.png")
    assert status == 0, printed
    assert 0.2 < json.loads(printed)["classifier_auc"] <= 1
    colours = {colour for _, colour in Image.open(tmp_path / "plot.png").convert("RGB").getcolors(1 << 24)}
    assert {(0x3B, 0x78, 0xB0), (0xD9, 0x66, 0x1F)} <= colours


def test_the_best_checkpoint_is_used_unless_the_last_is_asked_for(cli, tmp_path):
    run = shutil.copytree(SHOWERS, tmp_path / "run")
    newest = dict(np.load(run / "checkpoints" / "step-00000020.npz"))
    np.savez(run / "checkpoints" / "step-00000030.npz", **newest | {"step": 30})
    assert "at step 20" in cli("sample", run, "-n", 1, "-o", tmp_path / "a.npz")[1]
    assert "at step 30" in cli("sample", run, "-n", 1, "-o", tmp_path / "a.npz", "--last")[1]


WITHOUT_DATAPIPE = """
import sys
sys.modules["datapipe"] = sys.modules["keras"] = sys.modules["jax"] = None
import numpy as np, tensorflow as tf
for folder in sys.argv[1:]:
    model = tf.saved_model.load(folder)
    drawn = model.sample(5, 3)
    signed = model.signatures["serving_default"](count=tf.constant(5), seed=tf.constant(3, tf.int64))
    inputs = {name: values[3:] for name, values in drawn.items() if name != "samples"}
    given = model.sample_given([3, 4], 3, inputs)["samples"]
    np.savez(folder + ".npz", signed=signed["samples"], given=given, **drawn)
"""


def test_a_saved_model_gives_the_same_samples_without_datapipe(cli, tmp_path):
    names = ["flow-showers", "wgan-signal", "flow-dna", "acgan", "flow-table"]
    for name in names:
        assert cli("export", STORED / name, "--to", "savedmodel", "-o", tmp_path / name)[0] == 0
    subprocess.run([sys.executable, "-c", WITHOUT_DATAPIPE, *names], cwd=tmp_path, check=True)
    for name in names:
        found, expected = dict(np.load(tmp_path / f"{name}.npz")), load_run(STORED / name).sample(5, seed=3)
        given = found.pop("given")
        assert_allclose(given, expected["samples"][3:, : given.shape[1]], rtol=1e-4, atol=1e-5)
        assert_array_equal(found.pop("signed"), found["samples"])
        assert found.keys() == expected.keys()
        for key, values in expected.items():
            assert found[key].dtype == values.dtype
            assert_allclose(found[key], values, rtol=1e-4, atol=1e-5, err_msg=f"{name} {key}")
