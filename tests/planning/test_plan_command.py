"""`datapipe plan`, against what the reader then gives."""

import json
import re

import numpy as np
import pytest

import datapipe
from datapipe import Field
from tests.reading.small_datasets import stored, stored_arrays


def of_lengths(folder, lengths):
    return stored(
        folder, [Field("x", "array", "int8", (None,))], {"x": [np.ones(n, np.int8) for n in lengths]}
    )


def pasted(printed, folder):
    """The batches that the report's last line leads to."""
    names = {"datapipe": datapipe, "records": datapipe.open_records(folder)}
    exec(printed.splitlines()[-1], names)
    return list(names.get("batches") or datapipe.numpy_batches(folder, batching=names["buckets"]))


def real_share(batches):
    return sum(np.count_nonzero(b["x"]) for b in batches) / sum(b["x"].size for b in batches)


def test_plan_reports_what_the_reader_then_gives(reads, cli, tmp_path):
    flags = ["--preset", "gpu", "--replicas", 2, "--tokens-per-batch", 4000, "--max-shapes", 3, "--by", "x"]
    report = json.loads(cli("plan", reads[0], *flags, "--json", "--plot", tmp_path / "plan.png")[1])
    buckets = datapipe.Buckets.fit(datapipe.open_records(reads[0]), **report["fit"])
    batches = list(datapipe.numpy_batches(reads[0], batching=buckets))
    total, real_rows = sum(b["x"].size for b in batches), sum(b["x"][b["row_mask"]].size for b in batches)
    fitted = report["fitted"]
    assert {(shape["batch_size"], shape["length"]) for shape in fitted["shapes"]} == {
        b["x"].shape for b in batches
    }
    assert all(size % 16 == 0 for size in buckets.batch_sizes)
    assert fitted["steps_per_epoch"] == len(batches)
    assert fitted["fields"]["x"]["padding"] == pytest.approx(1 - sum(map(len, reads[1]["x"])) / real_rows)
    assert fitted["fields"]["x"]["filler"] == pytest.approx(1 - real_rows / total)
    assert (
        report["packing"]["padding"]
        < report["geometric"]["padding"]
        < fitted["padding"]
        < report["one_shape"]["padding"]
    )
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "flags", [[], ["--quadratic-length", "500"], ["--max-length", "900", "--too-long", "split"]]
)
def test_the_line_to_paste_gives_the_real_share_that_is_printed(cli, tmp_path, flags):
    folder = of_lengths(tmp_path / "d", np.random.default_rng(0).lognormal(5.5, 0.8, 700).astype(int))
    report = json.loads(cli("plan", folder, *flags, "--json")[1])
    printed = cli("plan", folder, *flags)[1]
    batches = pasted(printed, folder)
    assert report["recommended"]["top_up"]
    assert re.search(rf"fitted buckets .* {real_share(batches):.1%}", printed)
    assert real_share(batches) == pytest.approx(report["topped_up"]["useful"])
    assert real_share(batches) > report["fitted"]["useful"]
    assert len(batches) == report["topped_up"]["steps_per_epoch"]


@pytest.mark.slow
def test_two_lengths_are_drawn_and_every_field_has_its_real_share(reads, cli, tmp_path):
    printed = cli("plan", reads[0], "--max-shapes", 3, "--plot", tmp_path / "plan.svg")[1]
    batches = pasted(printed, reads[0])
    assert len({(b["x"].shape, b["own"].shape) for b in batches}) == 3
    for name in ("x", "binned", "own"):
        share = sum(map(len, reads[1][name])) / sum(len(b[name]) * b[name].shape[1] for b in batches)
        assert re.search(rf"^{name} +{share:.1%}", printed, re.MULTILINE)
    assert "length of own" in (tmp_path / "plan.svg").read_text()


def test_the_advice_for_a_few_short_records_is_not_mostly_filler(cli, tmp_path):
    folder = of_lengths(tmp_path / "d", range(20, 60))
    printed = cli("plan", folder)[1]
    assert "The dataset is small" in printed
    assert real_share(pasted(printed, folder)) > 0.6
    assert "Use a lower --tokens-per-batch" in cli("plan", folder, "--tokens-per-batch", 65536)[1]
    assert "Use fewer replicas" in cli("plan", folder, "--preset", "gpu", "--replicas", 32)[1]


def test_what_cutting_loses_is_counted(cli, tmp_path):
    printed = cli("plan", of_lengths(tmp_path / "d", [5, 30, 40]), "--max-length", 16, "--too-long", "drop")[
        1
    ]
    assert "2 records longer than 8 are dropped: each epoch leaves out 70 positions" in printed


def test_images_have_no_padding_and_get_a_batch_size(cli, tmp_path):
    folder = stored_arrays(tmp_path / "d", x=np.ones((300, 5, 5, 1), np.uint8), label=np.arange(300))
    printed = cli("plan", folder, "--replicas", 3, "--plot", tmp_path / "plan.png")[1]
    assert "no padding" in printed
    assert "uint8 [12, 5, 5, 1]" in printed
    assert [batch["x"].shape for batch in pasted(printed, folder)] == [(12, 5, 5, 1)] * 25
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    fitted = json.loads(cli("plan", folder, "--json")[1])["fitted"]
    assert (fitted["padding"], fitted["steps_per_epoch"]) == (0, 19)
    assert fitted["filler"] == pytest.approx(4 / 304)


def test_fixed_size_dna_is_not_rounded_up_to_a_tile(cli, tmp_path):
    folder = stored(tmp_path / "d", [Field("x", "dna", "uint8", (101,))], {"x": np.ones((64, 101), np.uint8)})
    report = json.loads(cli("plan", folder, "--preset", "tpu", "--tokens-per-batch", 1700, "--json")[1])
    assert report["fitted"]["shapes"] == [
        {"length": 101, "batch_size": 16, "rows": 64, "steps": 4, "padding": 0}
    ]
    assert (list(report), report["batch_size"]) == (["records", "batch_size", "fitted"], 16)


def test_text_is_said_to_be_unpadded(cli, tmp_path):
    folder = stored(tmp_path / "d", [Field("x", "text", "uint8", (None,))], {"x": [b"MKV", b"MK"]})
    printed = cli("plan", folder)[1]
    assert "Text comes as bytes" in printed
    assert sorted(batch["x"][0] for batch in pasted(printed, folder)) == [b"MK", b"MKV"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--replicas", 0], "--replicas must be"),
        (["--tokens-per-batch", -1], "--tokens-per-batch must be"),
        (["--max-length", 4, "--too-long", "crop"], "none can be cut"),
        (["--plot", "plan.xyz"], "Name a .png"),
    ],
)
def test_a_wrong_flag_is_named(cli, tmp_path, flags, cause):
    status, printed = cli("plan", stored_arrays(tmp_path / "d", x=np.ones((9, 9))), *flags)
    assert status != 0
    assert cause in printed
