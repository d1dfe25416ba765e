"""`datapipe inspect DIR`."""

import json
import os
import re
from xml.dom import minidom

import numpy as np
import pytest

import datapipe
from datapipe import Field
from datapipe.dataset import summary
from tests.reading.small_datasets import stored, stored_arrays, stored_images
from tests.support import ROOT


@pytest.fixture
def values(cli):
    def of(folder, *flags, split="train"):
        status, text = cli("inspect", folder, "--json", *flags)
        assert status == 0
        return json.loads(text, parse_constant=pytest.fail)["splits"][split]["values"]

    return of


@pytest.fixture
def odd(tmp_path):
    """Fields of many kinds, with what could trip a report or a picture."""
    fields = [
        Field("x", "array", "float32", (None,)),
        Field("lost", "array", "float16", (2,)),
        Field("huge", "array", "float64", ()),
        Field("wave", "array", "complex64", (3, 2, 2, 2)),
        Field("photo", "array", "uint8", (3, 9, 9)),
        Field("kind", "array", "int8", (), enum=(("quark", 1), ("gluon", 2))),
        Field("flag", "array", "bool", ()),
        Field("protein", "array", "uint8", (None,), alphabet="MKV"),
        Field("site", "text", "uint8", (None,)),
    ]
    columns = {
        "x": [np.float32(row) for row in ([], [1, np.nan, 0], [np.inf, -np.inf, 5], [np.nan] * 2)],
        "lost": np.full((4, 2), np.nan),
        "huge": [-1e150, 1e150, 0.5, 1],
        "wave": np.full((4, 3, 2, 2, 2), 3 + 4j),
        "photo": np.full((4, 3, 9, 9), 7),
        "kind": [2, 2, 1, 2],
        "flag": [True, False, True, True],
        "protein": [np.uint8(row) for row in ([1, 2], [], [3, 3, 1], [1])],
        "site": [b"$\\frac$ \x1b[2J\xff"] * 3 + [b"b"],
    }
    return stored(tmp_path / "odd", fields, columns)


def test_ranges_leave_out_and_count_what_is_not_finite(values, odd):
    found = values(odd)
    assert found["x"] == {
        "count": 8,
        "min": 0,
        "max": 5,
        "mean": 2,
        "std": pytest.approx(np.std([1, 0, 5])),
        "zeros": 1,
        "nan": 3,
        "infinite": 2,
    }
    assert (found["lost"]["min"], found["lost"]["nan"], found["wave"]["max"]) == (None, 8, 5)


def test_classes_are_counted_by_their_names(values, odd, cli):
    found = values(odd)
    assert found["kind"]["classes"] == {"quark": 1, "gluon": 3}
    assert found["flag"]["classes"] == {"False": 1, "True": 3}
    assert found["protein"]["classes"] == {"M": 3, "K": 1, "V": 2}
    assert sorted(found["site"]["classes"].values()) == [1, 3]
    assert "classes" not in found["huge"]
    text = cli("inspect", odd)[1]
    assert re.search(r"gluon +3 +75.0%", text) and "\x1b" not in text


def test_each_split_and_each_channel_has_its_own_figures(values, jets):
    for split, columns in jets[1].items():
        found, particles = values(jets[0], split=split), np.concatenate(columns["particles"])
        assert [channel["max"] for channel in found["particles"]["channels"]] == particles.max(
            axis=0
        ).tolist()
        assert list(found["label"]["classes"].values()) == np.bincount(columns["label"]).tolist()
        assert "classes" not in found["name"] and "classes" not in found["w"]


def test_the_padding_of_images_of_several_sizes_is_left_out(values, tmp_path):
    stored_images(tmp_path, np.int16([[[4, 2], [0, 0]]]), [[1, 2]])
    assert values(tmp_path)["image"].items() >= {"count": 2, "min": 2, "mean": 3}.items()


def test_of_many_classes_the_commonest_and_the_rarest_are_printed(cli, tmp_path):
    stored_arrays(tmp_path, label=np.repeat(np.arange(100, 140), np.arange(1, 41)))
    stored_arrays(tmp_path, "test", label=np.arange(100, 140))
    text = cli("inspect", tmp_path)[1]
    assert re.search(r"\n139 +40 +4.9% +1 +2.5%(?s:.*)\(16 more\)(?s:.*)\n100 +1 ", text)


def test_a_large_dataset_is_sampled_evenly_and_says_so(values, cli, tmp_path, monkeypatch):
    stored_arrays(tmp_path, label=np.arange(1280) // 640)
    monkeypatch.setattr(summary, "SAMPLED_BYTES", 20_000)
    counts = values(tmp_path)["label"]["classes"]
    assert counts["0"] == counts["1"] < 640
    assert f"those of {2 * counts['0']} of the 1,280 records. --all reads" in cli("inspect", tmp_path)[1]
    assert values(tmp_path, "--all")["label"]["classes"] == {"0": 640, "1": 640}


def test_a_dataset_shows_its_own_format(cli, odd):
    assert "of format 1" in cli("inspect", ROOT / "tests/format/format-1")[1]
    assert "of format 3" in cli("inspect", odd)[1]


@pytest.mark.slow
def test_the_picture_has_histograms_and_records_of_any_field(cli, odd, windows, tmp_path):
    import matplotlib

    for folder, titles in (
        (odd, ["length of x", "x (3 NaN) (2 infinite)", "gluon", "photo of train 3, kind gluon", "$\\frac$"]),
        (windows[0], ["targets, channel 2", "x of train 59", "the first 48 of 48"]),
    ):
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            status, text = cli("inspect", folder, "--plot", tmp_path / "a.svg")
        assert status == 0 and "arning" not in text
        picture = (tmp_path / "a.svg").read_text()
        assert [title for title in titles if title not in picture] == []


@pytest.mark.slow
def test_odd_names_are_escaped_in_a_picture_and_in_the_report_of_an_export(cli, tmp_path):
    folder = tmp_path / "a\x1b[31mb"
    datapipe.write({"kind": ["a\ufffeb", "c"] * 4}, folder, quiet=True)
    status, text = cli("export", folder, "--to", "tfds")
    assert (status, "\x1b" in text) == (0, False)
    latin = folder.rename(tmp_path / os.fsdecode(b"caf\xe9"))
    assert cli("inspect", latin, "--json", "--plot", tmp_path / "a.svg")[0] == 0
    assert "a\\ufffeb" in minidom.parse(str(tmp_path / "a.svg")).toxml()


def test_a_source_file_cannot_be_drawn(cli, tmp_path):
    (tmp_path / "a.fa").write_text(">a\nACGT\n")
    status, text = cli("inspect", tmp_path / "a.fa", "--plot", tmp_path / "a.png")
    assert status == 2 and "Convert it first" in text
