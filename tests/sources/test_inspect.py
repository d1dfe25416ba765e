"""What `datapipe inspect` prints."""

import json
import shlex

import h5py
import numpy as np

import datapipe
from tests.support import write_h5


def test_inspect_says_when_its_command_would_fail(write, cli):
    source = write({f"g{n}/x": [1] for n in range(4)} | {f"g{n}/y": [1] for n in range(3)})
    assert "Check the command below: field y, row 3: it is missing" in cli("inspect", source)[1]


def test_inspect_keeps_odd_names_as_text(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "-a.fa").write_bytes(b">read\x1b[2J\nACGT\n")
    write_h5("a.h5", {"x\x1b[2J": [1, 2], "skipped\x1b[2J": 1})
    fasta, hdf5 = cli("inspect", "--", "-a.fa")[1], cli("inspect", "a.h5")[1]
    assert "\x1b" not in fasta + hdf5
    assert fasta.splitlines()[-1].startswith("datapipe-gen ./-a.fa ")
    assert hdf5.splitlines()[-1].endswith(r"$'x_2J=x\x1b[2J'")


def test_inspect_folds_groups_survives_loops_and_ends_with_a_command_that_works(tmp_path, cli, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with h5py.File("my reads.h5", "w") as file:
        for number in range(300):
            file[f"read_{number}/signal"] = np.arange(number + 1)
            file[f"read_{number}"].attrs["label"] = number
        file["loop/hard"], file["loop/soft"], file["loop/self"] = (
            file,
            h5py.SoftLink("/loop"),
            h5py.SoftLink("/loop/self"),
        )
    status, text = cli("inspect", "my reads.h5")
    assert status == 0
    assert "read_*/signal" in text
    assert "read_7" not in text
    program, *arguments = shlex.split(text.splitlines()[-1])
    assert (program, cli("gen", *arguments)[0]) == ("datapipe-gen", 0)
    assert [(len(r["signal"]), r["label"]) for r in datapipe.open_records("dataset")] == [
        (n + 1, n) for n in range(300)
    ]


def test_inspect_reads_no_data_of_a_huge_file(tmp_path, cli):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("x", (10**10, 1000, 4), "u1", chunks=(64, 1000, 4))
    report = json.loads(cli("inspect", tmp_path / "huge.h5", "--json")[1])
    assert [(entry["path"], entry["shape"]) for entry in report["entries"]] == [("x", [10**10, 1000, 4])]


def test_inspect_shows_a_dataset(reads, cli):
    path, values = reads
    report = json.loads(cli("inspect", path, "--json")[1])
    assert report["splits"]["train"]["lengths"]["x"]["max"] == max(map(len, values["x"]))
    assert values["x"][0].decode()[:60] in cli("inspect", path)[1]
