"""`datapipe train`, `sample` and `evaluate`."""

import json
import shutil

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import datapipe
from benchmarks.quality_data import dataset_of, planted_motif
from datapipe.cli import main
from datapipe.training import load_run
from datapipe.training.builtin import model_options
from datapipe.training.builtin.data.batch_sizes import reading_batches, training_batches
from datapipe.training.builtin.data.data_survey import survey
from datapipe.training.builtin.runs.run_config import RunConfig
from tests.support import write_h5
from tests.training.formulas import normal
from tests.training.test_stored_runs import STORED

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
            "times": 10**12 + np.arange(count),
            "holes": np.where(np.arange(count)[:, None] == 5, np.nan, normal(count, 2)),
        }

    return dataset_of(
        tmp_path_factory.mktemp("data"), {"train": split(40, 0), "test": split(9, 1), "few": split(3, 2)}
    )


@pytest.fixture(scope="module")
def acgan(data, tf, tmp_path_factory):
    run = tmp_path_factory.mktemp("acgan")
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
def test_run_resumes_with_its_stored_options_and_refuses_others(data, tmp_path, capsys):
    run = shutil.copytree(STORED / "flow", tmp_path / "run")
    start = f"train flow {STORED}/dataset -o {run} --field pixels --no-xla"
    command(f"{start} --steps 2")
    assert "already reached" in capsys.readouterr().out
    command(f"{start} --width 3", 2)
    assert "trained with --width 1, not with --width 3" in capsys.readouterr().err
    command(f"{start} --label y", 2)
    assert "trained without --label, not with --label y" in capsys.readouterr().err
    other = dataset_of(tmp_path, {"train": {"pixels": normal(4, 2, 2)}})
    command(start.replace(f"{STORED}/dataset", str(other)), 1)
    assert "is not the data" in capsys.readouterr().err

    command(f"{start} --steps 22 --learning-rate 1e-12")
    assert "step 22/22" in capsys.readouterr().err
    assert json.loads((run / "run.json").read_text())["options"]["learning_rate"] == 1e-12
    before, after = (np.load(run / f"checkpoints/step-000000{step}.npz") for step in (20, 22))
    for name in (name for name in before if name.startswith("generator")):
        assert_allclose(after[name], before[name], atol=1e-9)

    (run / "run.json").write_text("{")
    command(f"train flow {data} -o {run} --field ratio --steps 1 --depth 1 --overwrite {TINY}")
    assert load_run(run).step == 1


@pytest.mark.slow
def test_two_replicas_on_buckets_give_the_run_of_one(data, tmp_path):
    for replicas in (1, 2):
        command(
            f"train wgan {data} -o {tmp_path}/{replicas} --field bases --label hot --steps 4 --depth 1 "
            f"--max-shapes 2 --discriminator-steps 2 --joint --replicas {replicas} {TINY}"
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
    }


@pytest.mark.parametrize(("replicas", "substeps"), [(1, 1), (2, 4), (3, 2), (8, 6)])
def test_batches_are_multiples_of_replicas_times_substeps(data, replicas, substeps):
    records, options = datapipe.open_records(data), model_options.with_defaults("flow", {})
    sizes = [training_batches(records, "image", options, replicas, substeps)]
    sizes += training_batches(records, "bases", options, replicas, substeps).batch_sizes
    assert len(sizes) > 3
    assert not np.any(np.array(sizes) % (replicas * substeps))


@pytest.mark.parametrize("count", [4, 9, 20, 40])
def test_few_records_still_reach_the_generators_substep(tmp_path, count):
    data = dataset_of(tmp_path, {"train": {"x": ["ACGT" * 2 * (number + 1) for number in range(count)]}})
    batching = training_batches(
        datapipe.open_records(data), "x", model_options.with_defaults("wgan", {}), 1, 4
    )
    masks = [batch["row_mask"] for batch in datapipe.numpy_batches(data, batching=batching)]
    assert sum(mask[3::4].any() for mask in masks) > len(masks) / 2


def test_buckets_of_real_reads_have_under_a_quarter_of_the_positions_of_one_shape(shared, tmp_path):
    datapipe.convert(shared("nanopore_reads.h5"), tmp_path / "reads", ["x=sequence,dna"], quiet=True)

    def positions(**options):
        options = model_options.with_defaults("wgan", options)
        batching = training_batches(datapipe.open_records(tmp_path / "reads"), "x", options, 1, 4)
        return sum(batch["x"].size for batch in datapipe.numpy_batches(tmp_path / "reads", batching=batching))

    assert 4 * positions() < positions(max_shapes=1)


def test_fixed_length_dna_has_one_shape_and_is_never_cut(tmp_path):
    source = write_h5(tmp_path / "windows.h5", {"x": np.eye(4, dtype=np.uint8)[np.zeros((9, 50), int)]})
    datapipe.convert(source, tmp_path / "windows", ["x=x,dna=ACGT"], quiet=True)
    records, cutting = datapipe.open_records(tmp_path / "windows"), {"max_length": 20}
    assert training_batches(records, "x", model_options.with_defaults("flow", {}), 1, 1).lengths == [50]
    with pytest.raises(datapipe.UsageError, match="cuts variable-length DNA"):
        training_batches(records, "x", model_options.with_defaults("flow", cutting), 1, 1)
    # A run that was trained on windows can still score such records.
    assert reading_batches(records, "x", cutting).lengths == [50]


def test_survey_finds_the_range_and_the_classes(data):
    subject, examples = survey(str(data), "train", "image", "kind", model_options.with_defaults("acgan", {}))
    images = 100 + 10 * normal(40, 6, 5)
    assert (subject.low, subject.high, subject.classes) == (images.min(), images.max(), [-2, 4, 9])
    assert_array_equal(np.sort(examples, None), np.sort(images, None))


@pytest.mark.parametrize(
    ("words", "status", "message"),
    [
        ("train acgan DATA -o NEW --field imag --label kind", 2, "Did you mean image?"),
        ("train acgan DATA -o NEW --field image", 2, "such as hot or kind or times."),
        ("train acgan DATA -o NEW --field bases --label kind", 2, "acgan learns images"),
        ("train acgan DATA -o NEW --field image --label bases", 2, "cannot label image"),
        ("train acgan DATA -o NEW --field image --label ratio", 1, "ratio is not a whole number"),
        ("train acgan DATA -o NEW --field image --label holes", 1, "holes is not a one-hot vector"),
        ("train acgan DATA -o NEW --field image --label kind --pixel-range 3 1", 2, "the lower first"),
        ("train acgan DATA -o NEW --field image --label kind --batch-size 1", 2, "Raise --batch-size"),
        ("train acgan DATA -o NEW --field image --label kind --split few", 1, "too few records, 3"),
        ("train wgan DATA -o NEW --field bases --split few", 1, "too few records, 3"),
        ("train flow DATA -o NEW --field image --max-length 8", 2, "--max-length is for DNA"),
        ("train wgan DATA -o NEW --field image", 2, "wgan learns DNA"),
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
    ("text", "message"), [('{"format": 3, "written_by": "9"}', "Upgrade datapipe"), ("{", "is damaged")]
)
def test_later_or_damaged_description_is_refused(tmp_path, capsys, text, message):
    (tmp_path / "run.json").write_text(text)
    command(f"evaluate {tmp_path}", 1)
    assert message in capsys.readouterr().err
