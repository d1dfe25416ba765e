"""`datapipe train`, and wrong calls of it and of the commands that use a run."""

import json
import shutil
from unittest.mock import ANY

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import datapipe
from benchmarks.quality_data import planted_motif
from datapipe.cli import main
from datapipe.storage import store_for
from datapipe.training import load_run
from datapipe.training.data.survey import check_max_length, reading_batches, survey, training_batches
from datapipe.training.runs import model_options
from datapipe.training.runs.config import RunConfig
from datapipe.training.runs.setup import RunRequest, new_config
from tests.scale_out.conftest import gcs_server, gs  # noqa: F401
from tests.support import write_h5
from tests.training.datasets import stored_splits
from tests.training.formulas import normal
from tests.training.test_preprocessing import autoregressive
from tests.training.test_stored_runs import STORED
from tests.training.toys import untraced

TINY = "--width 2 --no-xla --quiet"


def command(words, status=0):
    assert main(str(words).split()) == status


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    def split(count, seed):
        return {
            "image": 100 + 10 * normal(count, 6, 5, seed=seed),
            "bases": planted_motif(count, seed),
            "kind": np.resize([9, -2, 4], count),
            "hot": np.eye(5, dtype=np.uint8)[np.resize([0, 1, 3], count)],
            "ratio": normal(count),
            "name": [b"record"] * count,
            "times": 10**12 + np.arange(count),
            "holes": np.where(np.arange(count)[:, None] == 5, np.nan, normal(count, 2)),
        }

    return stored_splits(
        tmp_path_factory.mktemp("data"), {"train": split(40, 0), "test": split(9, 1), "few": split(3, 2)}
    )


@pytest.fixture(scope="module")
def acgan(data, tf, tmp_path_factory):
    run = tmp_path_factory.mktemp("acgan")
    with untraced():
        command(f"train acgan {data} -o {run} --field image --label kind --steps 3 --batch-size 8 {TINY}")
    return run


@pytest.mark.slow
def test_samples_have_the_datas_units_and_labels(acgan, tmp_path):
    command(f"sample {acgan} -n 7 -o {tmp_path}/a.npz")
    command(f"sample {acgan} -n 3 -o {tmp_path}/b.npz --label 4")
    command(f"sample {acgan} -n 7 -o {tmp_path}/c.npz --seed 1")
    first, fours, other = (np.load(tmp_path / f"{name}.npz") for name in "abc")
    assert (first["samples"].shape, first["samples"].dtype) == ((7, 6, 5), np.float32)
    assert 60 < first["samples"].min() < first["samples"].max() < 140
    assert first["labels"].tolist() == [-2, 4, 9, -2, 4, 9, -2]
    assert_allclose(fours["samples"][1], first["samples"][1], rtol=1e-6)
    assert not np.array_equal(other["samples"], first["samples"])

    command(f"sample {acgan} -n 6 -o {tmp_path}/grid.png")
    width, height = Image.open(tmp_path / "grid.png").size
    assert width / height == (3 * 6 - 1) / (2 * 7 - 1)


@pytest.mark.slow
def test_tensorboard_gets_every_loss_histograms_and_a_grid(tf, acgan):
    (events,) = (acgan / "tensorboard").iterdir()
    kinds = {
        value.tag: value.metadata.plugin_data.plugin_name
        for event in tf.compat.v1.train.summary_iterator(str(events))
        for value in event.summary.value
    }
    for tag in ("discriminator", "generator", "class_of_real", "class_of_fake"):
        assert kinds[f"loss/{tag}"] == "scalars"
    assert (kinds["speed/input_wait"], kinds["samples"]) == ("scalars", "images")
    assert kinds["generator/000_kernel"] == kinds["discriminator/000_kernel"] == "histograms"


@pytest.mark.slow
@untraced()
def test_run_resumes_with_its_stored_options_and_refuses_others(data, tmp_path, capsys):
    run = shutil.copytree(STORED / "flow", tmp_path / "run")
    start = f"train flow {STORED}/dataset -o {run} --field pixels --no-xla"
    command(f"{start} --steps 2")
    assert "already reached" in capsys.readouterr().out
    command(f"{start} --width 3", 2)
    assert "trained with --width 1, not with --width 3" in capsys.readouterr().err
    command(f"{start} --label y", 2)
    assert "trained without --label, not with --label y" in capsys.readouterr().err
    other = stored_splits(tmp_path, {"train": {"pixels": normal(4, 2, 2)}})
    command(start.replace(f"{STORED}/dataset", str(other)), 1)
    assert "is not the data" in capsys.readouterr().err

    command(f"{start} --steps 22 --learning-rate 1e-12")
    assert "step 22/22" in capsys.readouterr().err
    assert json.loads((run / "run.json").read_text())["options"]["learning_rate"] == 1e-12
    before, after = (np.load(run / f"checkpoints/step-000000{step}.npz") for step in (20, 22))
    for name in (name for name in before if name.startswith("generator")):
        assert_allclose(after[name], before[name], atol=1e-9)

    (run / "run.json").write_text("{")
    command(
        f"train flow {data} -o {run} --field ratio --steps 1 --depth 1 --coupling affine --overwrite {TINY}"
    )
    assert load_run(run).step == 1


@pytest.mark.slow
def test_two_replicas_on_buckets_give_the_run_of_one(data, tmp_path):
    for replicas in (1, 2):
        command(
            f"train wgan {data} -o {tmp_path}/{replicas} --field bases --label hot --steps 4 --depth 1 "
            f"--max-shapes 2 --discriminator-steps 2 --generator-steps 2 --joint "
            f"--replicas {replicas} {TINY}"
        )
    one, two = (np.load(tmp_path / f"{replicas}/checkpoints/step-00000004.npz") for replicas in (1, 2))
    # The last two biases of the critic cancel in its loss, so Adam moves them by rounding errors alone.
    for name in [name for name in one if name.startswith("generator")] + ["discriminator/0"]:
        assert_allclose(two[name], one[name], atol=1e-5, err_msg=name)

    command(f"sample {tmp_path}/2 -n 20 -o {tmp_path}/samples.fa")
    lines = (tmp_path / "samples.fa").read_text().splitlines()
    assert lines[4:8:2] == [">sample_2 label=3", ">sample_3 label=0"]
    assert set("".join(lines[1::2])) == set("ACGT")
    assert {len(line) for line in lines[1::2]} <= set(datapipe.open_records(data).lengths.tolist())


@pytest.mark.slow
@untraced()
def test_evaluation_counts_every_base_once_however_records_are_cut(data, tmp_path, capsys):
    # With so low a rate the flow stays the identity, which scores the training bases' composition.
    command(
        f"train flow {data} -o {tmp_path} --field bases --steps 1 --depth 1 --max-length 30 --max-shapes 1 "
        f"--learning-rate 1e-12 {TINY}"
    )
    capsys.readouterr()
    command(f"evaluate {tmp_path} --split test --json")
    train, test = "".join(planted_motif(40, 0)), "".join(planted_motif(9, 1))
    expected = -np.mean([np.log2(train.count(base) / len(train)) for base in test])
    assert json.loads(capsys.readouterr().out) == {
        "model": "flow",
        "step": 1,
        "split": "test",
        "records": 9,
        "bits_per_dim": pytest.approx(expected, abs=1e-4),
        "classifier_auc": ANY,
    }


@pytest.mark.slow
def test_validation_draws_a_curve_stops_early_and_names_the_best_step(tf, tmp_path, capsys):
    # The held-out values lie between the two modes that are learnt, so each step makes them less likely.
    modes = np.resize(np.float32([-3, 3]), 64)
    splits = {"train": {"x": modes + 0.1 * normal(64)}, "valid": {"x": 0.5 * normal(30)}}
    data, run = stored_splits(tmp_path, splits), tmp_path / "run"
    words = f"train flow {data} -o {run} --field x --preprocess none --depth 1 --width 2 --no-xla --steps 500"
    command(f"{words} --learning-rate 0.02 --checkpoint-every 5 --validate valid --patience 2")
    printed = capsys.readouterr()
    assert "Training flow on the CPU." in printed.err
    assert "\n  x  plain\n" in printed.err
    (events,) = (run / "tensorboard").iterdir()
    curve = {
        event.step: float(tf.make_ndarray(value.tensor))
        for event in tf.compat.v1.train.summary_iterator(str(events))
        for value in event.summary.value
        if value.tag == "validation/bits_per_dim"
    }
    best = min(curve, key=curve.get)
    assert list(curve) == list(range(5, best + 11, 5))
    assert f"Step {best} validated best" in printed.out
    report = load_run(run).evaluate("valid")
    assert (report["step"], report["bits_per_dim"]) == (best, pytest.approx(curve[best], rel=1e-5))


@pytest.mark.slow
@untraced()
def test_a_remote_dataset_is_read_in_blocks_and_its_run_resumes_on_the_same_batches(gs, tmp_path):  # noqa: F811
    data = stored_splits(tmp_path, {"train": {"x": normal(3000, 2), "y": np.arange(3000) % 2}}, shards=8)
    for file in data.iterdir():
        store_for(gs.url).write(f"{gs.url}/data/{file.name}", file.read_bytes())
    words = (
        f"--field x --label y --coupling affine --dropout 0 --depth 1 --steps 4 --checkpoint-every 2 {TINY}"
    )
    command(f"train flow {gs.url}/data -o {tmp_path}/run {words}")
    command(f"score {tmp_path}/run --split train -o {tmp_path}/scores.npz")
    assert len(gs.fetched(".tfrecord")) < 400

    last = tmp_path / "run/checkpoints/step-00000004.npz"
    unbroken = dict(np.load(last))
    last.unlink()
    command(f"train flow {data} -o {tmp_path}/run {words}")
    np.testing.assert_equal(dict(np.load(last)), unbroken)


@pytest.mark.parametrize(
    ("name", "values", "expected"),
    [
        ("flow", normal(40, 3), {"layout": "vector", "coupling": "autoregressive"}),
        ("flow", normal(40, 6, 7), {"layout": "vector", "coupling": "spline"}),
        ("flow", (normal(40, 6, 5) > 0).astype(np.uint8), {"layout": "image", "coupling": "affine"}),
        ("flow", autoregressive(40, 64), {"layout": "sequence", "coupling": "spline"}),
        ("flow", list(autoregressive(8, 5000).astype(np.int16)), {"max_length": 1024, "coupling": "spline"}),
        ("wgan", normal(40, 6, 5), {"layout": "image", "noise_size": 32, "direct_noise": 0}),
        ("wgan", normal(40, 6, 5).clip(0), {"layout": "image", "direct_noise": 1}),
        ("wgan", normal(40, 9, 8).clip(0), {"layout": "image", "direct_noise": 0}),
        ("wgan", (normal(40, 6, 5) > 0).astype(np.uint8), {"layout": "image", "direct_noise": 0}),
        ("wgan", list(normal(40, 6, 5)), {"layout": "sequence", "max_length": None, "noise_size": 8}),
    ],
)
def test_defaults_suit_the_data_and_are_stored_whole(tmp_path, name, values, expected):
    data = str(stored_splits(tmp_path, {"train": {"x": values}}))
    config, _ = new_config(
        RunRequest(name, data, "train", "x", None, None, {}), datapipe.open_records(data), 1
    )
    assert {option: config.options[option] for option in expected} == expected
    config.write(str(tmp_path / "run"))
    assert RunConfig.read(str(tmp_path / "run")) == config


@pytest.mark.parametrize(("replicas", "substeps"), [(1, 1), (2, 4), (3, 2), (8, 6)])
def test_batches_are_multiples_of_replicas_times_substeps(data, replicas, substeps):
    records, options = datapipe.open_records(data), model_options.with_defaults("flow", {})
    sizes = [training_batches(records, "image", options, replicas, substeps, 64)]
    sizes += training_batches(records, "bases", options, replicas, substeps, 64).batch_sizes
    assert len(sizes) > 3
    assert not np.any(np.array(sizes) % (replicas * substeps))


@pytest.mark.parametrize("count", [4, 9, 20, 40])
def test_few_records_still_reach_the_generators_substep(tmp_path, count):
    data = stored_splits(tmp_path, {"train": {"x": ["ACGT" * 2 * (number + 1) for number in range(count)]}})
    batching = training_batches(
        datapipe.open_records(data), "x", model_options.with_defaults("wgan", {}), 1, 4, 64
    )
    masks = [batch["row_mask"] for batch in datapipe.numpy_batches(data, batching=batching)]
    assert sum(mask[3::4].any() for mask in masks) > len(masks) / 2


@pytest.mark.slow
def test_buckets_of_real_reads_have_under_a_quarter_of_the_positions_of_one_shape(shared, tmp_path):
    datapipe.convert(shared("nanopore_reads.h5"), tmp_path / "reads", ["x=sequence,dna"], quiet=True)

    def positions(**options):
        options = model_options.with_defaults("wgan", options)
        batching = training_batches(datapipe.open_records(tmp_path / "reads"), "x", options, 1, 4, 64)
        return sum(batch["x"].size for batch in datapipe.numpy_batches(tmp_path / "reads", batching=batching))

    assert 4 * positions() < positions(max_shapes=1)


def test_fixed_length_dna_has_one_shape_and_is_never_cut(tmp_path):
    source = write_h5(tmp_path / "windows.h5", {"x": np.eye(4, dtype=np.uint8)[np.zeros((9, 50), int)]})
    datapipe.convert(source, tmp_path / "windows", ["x=x,dna=ACGT"], quiet=True)
    records = datapipe.open_records(tmp_path / "windows")
    assert training_batches(records, "x", model_options.with_defaults("flow", {}), 1, 1, 64).lengths == [50]
    with pytest.raises(datapipe.UsageError, match="cuts variable-length records"):
        check_max_length(records, "x", 20)
    # A run that was trained on windows can still score such records.
    assert reading_batches(records, "x", 20).lengths == [50]


def test_survey_finds_the_range_the_classes_and_their_conditions(data):
    spec, examples = survey(datapipe.open_records(data), "image", "kind", "ratio", None)
    images = 100 + 10 * normal(40, 6, 5)
    assert (spec.low, spec.high, spec.classes) == (images.min(), images.max(), [-2, 4, 9])
    assert_array_equal(np.sort(examples.values, None), np.sort(images, None))
    assert spec.condition.example_counts == [13, 13, 14]
    assert sorted(spec.condition.examples[:13]) == np.sort(normal(40)[1::3])[:, None].tolist()


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("train acgan DATA -o NEW --field imag --label kind", 2, "Did you mean image?"),
        ("train acgan DATA -o NEW --field image", 2, "such as kind or hot or times."),
        ("train acgan DATA -o NEW --field bases --label kind", 2, "Train wgan or flow"),
        ("train acgan DATA -o NEW --field ratio --label kind", 2, "Train wgan or flow"),
        ("train acgan DATA -o NEW --field image", 2, "For images alone, train wgan or flow"),
        ("train acgan DATA -o NEW --field image --label bases", 2, "cannot label image"),
        (
            "train acgan DATA -o NEW --field image --label ratio",
            1,
            "pass --condition ratio in place of --label",
        ),
        ("train acgan DATA -o NEW --field image --label holes", 1, "holes is not a one-hot vector"),
        ("train acgan DATA -o NEW --field image --label kind --pixel-range 3 1", 2, "the lower first"),
        ("train acgan DATA -o NEW --field image --label kind --batch-size 1", 2, "Raise --batch-size"),
        ("train acgan DATA -o NEW --field image --label kind --split few", 1, "too few records, 3"),
        ("train wgan DATA -o NEW --field bases --split few", 1, "too few records, 3"),
        ("train flow DATA -o NEW --field image --max-length 8", 2, "--max-length is for DNA"),
        ("train wgan DATA -o NEW --field name", 2, "learn DNA or real numbers, and name is text"),
        ("train wgan DATA -o NEW --field image --landmarks 2", 2, "image is seen as an image"),
        ("train wgan DATA -o NEW --field bases --preprocess sparse", 2, "is for numbers"),
        ("train wgan DATA -o NEW --field bases --direct-noise 1", 2, "is for numbers"),
        ("train wgan DATA -o NEW --field image --pixel-range 0 1 --column 0=none", 2, "does not scale"),
        ("train flow DATA -o NEW --field bases --coupling autoregressive", 2, "is for vectors"),
        ("train flow DATA -o NEW --field ratio --column levels", 2, "as in --column 3=levels"),
        ("train flow DATA -o NEW --field ratio --column 1=levels", 2, "ratio has no such column"),
        ("train flow DATA -o NEW --field ratio --layout image", 2, "so it is no image"),
        ("train flow DATA -o NEW --field ratio --preprocess positive", 2, "which is not positive"),
        ("train flow DATA -o NEW --field ratio --condition bases", 2, "cannot be the condition"),
        ("train flow DATA -o NEW --field ratio --condition ratio", 2, "cannot be the condition"),
        ("train flow DATA -o NEW --field ratio --condition holes", 1, "record 5: holes holds a non-finite"),
        ("train flow DATA -o NEW --field ratio --patience 3", 2, "Pass --validate"),
        ("train flow DATA -o NEW --field ratio --validate train", 2, "cannot show overfitting"),
        ("train flow DATA -o NEW --field ratio --validate tset", 2, "Did you mean test?"),
        ("train flow DATA --field ratio", 2, "with -o"),
        ("train flow DATA --field ratio --dry-run v9", 2, "There is no TPU 'v9'"),
        ("train wgan DATA -o NEW --field bases --dropout 0.1", 2, "is for flow, not wgan"),
        ("train flow DATA -o NEW --field holes", 1, "record 5: holes holds a non-finite value"),
        ("train flow DATA -o NEW --field times", 1, "float32 can hardly tell apart"),
        ("train flow DATA -o NEW --field image --steps 0", 2, "at least 1"),
        ("train flow DATA -o NEW --field image --learning-rate nan", 2, "above 0 and finite"),
        ("train flow DATA -o NEW --field image --replicas 2 --batch-size 5", 2, "among 2 replicas"),
        ("train flow DATA -o DATA --field image --overwrite", 2, "is no training run"),
        ("sample DATA -o NEW.npz", 1, "is no training run"),
        ("sample FLOW -o NEW.txt", 2, "End the name with"),
        ("sample FLOW -o NEW.fa", 2, "FASTA holds DNA"),
        ("sample FLOW -o NEW.npz -n 0", 2, "at least 1"),
        ("sample FLOW -o NEW.npz --label 77", 2, "no class 77"),
        ("sample FLOW -o NEW.npz --condition 3", 2, "without a condition"),
        ("sample FLOW -o NEW.npz --length 3", 2, "take no length"),
        ("sample FLOW -o NEW.npz --like test -n 3", 2, "Leave those out"),
        ("score FLOW -o NEW.png", 2, "End the name with .npz, .h5"),
        ("evaluate FLOW --plot NEW.txt", 2, "End the name with .png"),
        ("evaluate FLOW --derived mass", 2, "as in physics.py:mass"),
        ("export FLOW --to savedmodel", 2, "with -o"),
        ("export FLOW --to savedmodel -o DATA", 2, "is no SavedModel"),
        ("evaluate FLOW --dataset DATA", 2, "There is no field"),
        ("evaluate FLOW", 1, "Pass --dataset"),
    ],
)
def test_wrong_call_is_explained_and_writes_nothing(data, tmp_path, capsys, words, status, message):
    for name, path in (("DATA", data), ("NEW", tmp_path / "new"), ("FLOW", STORED / "flow")):
        words = words.replace(f" {name}", f" {path}")
    command(words, status)
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("flag", ["", "--overwrite"])
def test_another_tools_run_folder_is_left_alone(data, tmp_path, flag):
    (tmp_path / "run.json").write_text('{"status": "done"}')
    (tmp_path / "checkpoints").mkdir()
    command(f"train flow {data} -o {tmp_path} --field image {flag}", 2)
    assert (tmp_path / "checkpoints").exists()
    assert "done" in (tmp_path / "run.json").read_text()


def test_a_new_default_changes_no_old_run(monkeypatch):
    monkeypatch.setitem(model_options.OPTIONS["max_length"].defaults, "wgan", 5)
    assert RunConfig.read(str(STORED / "wgan")).options["max_length"] is None


@pytest.mark.parametrize(
    ("text", "message"), [('{"format": 4, "written_by": "9"}', "Upgrade datapipe"), ("{", "is damaged")]
)
def test_later_or_damaged_description_is_refused(tmp_path, capsys, text, message):
    (tmp_path / "run.json").write_text(text)
    command(f"evaluate {tmp_path}", 1)
    assert message in capsys.readouterr().err
