"""Each gets one message, the right status, no traceback and no manifest."""

import errno
import re
import subprocess
import sys

import h5py
import numpy as np
import pytest

from datapipe import DataError, open_records
from datapipe.sources.file_reader import FileLimits
from datapipe.sources.files import opening
from datapipe.sources.hdf5.chunks import RowReader
from datapipe.storage.streams import MAX_LINE_BYTES, text_lines
from tests.sources.direct import read
from tests.support import column, write_h5


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    datasets = {
        "data/labels": np.arange(3),
        "four": np.arange(4),
        "s": [b"AC", b"AEC", b"T"],
        "hot": np.eye(4)[None],
    }
    write_h5("a.h5", datasets | {"none": np.zeros((0, 2)), "scalar": 1, "down": [0, 3, 2, 4], "bad": [b"J"]})
    write_h5("b.h5", {"data/labels": np.arange(3.0)})
    (tmp_path / "cut.h5").write_bytes((tmp_path / "a.h5").read_bytes()[:-100])
    (tmp_path / "page.h5").write_text("<html>")
    with h5py.File("odd.h5", "w") as file:
        file.create_dataset("huge", (2, 2**31), "u1", chunks=(1, 1024))
        file.create_dataset("filtered", (2,), "i4", compression=31999, allow_unknown_filter=True)
    return tmp_path


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        ("aa.h5", 1, r"aa\.h5 does not exist\. Did you mean a\.h5"),
        ("z*.h5", 1, "No file matches"),
        (".", 1, "is a folder"),
        ("cut.h5", 1, r"cut\.h5 is cut short"),
        ("page.h5", 1, "is not HDF5.*web page"),
        ("a.h5 -f y=data/lables", 1, "has no /data/lables. Did you mean data/labels"),
        ("a.h5 -f y=labels", 1, "Did you mean data/labels"),
        ("a.h5 -f y=data", 1, "is a group"),
        ("a.h5 -f y=scalar", 1, "single value"),
        ("a.h5 -f y=read_*/x", 1, r"nothing matches /read_\*"),
        ("a.h5 -f y=data/labels -f f=four", 1, "/data/labels has 3, /four has 4"),
        ("a.h5 -f s=s,dna", 1, r"a\.h5: /s row 1: 'E' at position 1 is not a base.*--skip-bad-records"),
        ("a.h5 -f s=hot,dna", 1, "order is never guessed"),
        ("a.h5 -f s=four,dna=ACGT", 1, "not one-hots"),
        ("a.h5 -f x=none", 1, "no records"),
        ("a.h5 -f s=bad,dna --skip-bad-records", 1, "no records to write.*'J'"),
        ("a.h5 -f x=four,offsets=down", 1, "/down row 1: the offsets go from 3 to 2"),
        ("a.h5 -f x=four,offsets=data/labels", 1, "end at the number of values"),
        ("a.h5 -f x=hot,shape=3x5", 1, "do not fill"),
        ("a.h5 b.h5 -f y=data/labels", 1, r"y is int64 in .*a\.h5.* but float64 in .*b\.h5"),
        ("odd.h5 -f x=huge", 1, "limit of 1,073,741,824"),
        ("odd.h5 -f x=filtered", 1, "filter 31999.*hdf5plugin"),
        ("a.h5 -f y=scalar --holdout v=2", 2, "less than 1"),
        ("a.h5 -f s=bad --holdout v=0.1", 1, "too few"),
        ("a.h5 a.h5 -f f=four", 2, "twice"),
        ("a.h5 -f four", 2, "NAME=PATH"),
        ("a.h5 -f f=four,folows=x", 2, "Did you mean follows"),
        ("a.h5 -f f=hot,dna=ACGG", 2, "not a base order"),
        ("a.h5 -f f=four -f f=four", 2, "Two fields"),
        ("a.h5 -f record_id=four", 2, "key record_id"),
        ("a.h5 -f s=s -f s_length=data/labels", 2, "key s_length"),
        ("a.h5 -f f=four --split a --split b", 2, "same records"),
        ("a.h5 -f f=four --split ../up", 2, "cannot name a split"),
        ("a.h5 -f f=four --num-shard 2", 2, "Did you mean --num-shards"),
        ("a.h5 -f f=four --num_shards=2", 2, "Did you mean --num-shards"),
        ("a.h5 -f f=four --num-shards 0", 2, "at least 1"),
        ("a.h5 -f f=four --runner nowhere", 2, "no runner"),
        ("a.h5 -f f=four --runner dataflow --project p", 2, "needs --region"),
        ("a.h5 -f f=four --runner dataflow --project p --region r", 2, "must be gs://"),
    ],
)
def test_bad_input_gets_one_clear_message(folder, cli, command, status, message):
    found, text = cli("gen", *command.split(), "-o", "out", "--quiet")
    assert (found, len(text.splitlines())) == (status, 1), text
    assert re.search(message, text), text
    assert not list(folder.glob("out/[!.]*"))


@pytest.mark.parametrize(
    "words",
    [
        "a.h5 -f f=four c.h5 --job_name mine -o out",
        "--no_pipeline_type_check a.h5 -f f=four c.h5 -o out",
        "a.h5 -f f=four -o out -- c.h5",
    ],
)
def test_inputs_may_stand_between_flags_and_are_told_from_the_values_of_beams_flags(folder, cli, words):
    write_h5("c.h5", {"four": np.arange(4, 8)})
    status, text = cli("gen", *words.split())
    assert status == 0, text
    assert column(open_records("out"), "f") == list(range(8))


@pytest.mark.slow
def test_a_locked_file_names_the_way_through(folder, cli):
    hold = "import h5py; file = h5py.File('a.h5', 'a'); print(flush=True); input()"
    with subprocess.Popen(
        [sys.executable, "-c", hold], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as writer:
        writer.stdout.readline()
        status, text = cli("gen", "a.h5", "-o", "out", "-f", "f=four")
        writer.communicate(b"\n")
    assert status == 1
    assert "HDF5_USE_FILE_LOCKING=FALSE" in text


@pytest.mark.slow
def test_a_missing_vbz_plugin_is_named(shared, tmp_path):
    program = "import sys; sys.modules['vbz_h5py_plugin'] = None; from datapipe.cli import main_gen; exit(main_gen())"
    command = [sys.executable, "-c", program, shared("nanopore_multi_vbz.fast5"), "-o", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1
    assert "pip install vbz-h5py-plugin" in done.stderr


def test_a_damaged_chunk_stops_the_job_even_when_skipping(tmp_path):
    source = write_h5(tmp_path / "x.h5", {"x": np.arange(20_000)}, chunks=(10_000,), compression="gzip")
    with h5py.File(source) as file:
        at = file["x"].id.get_chunk_info(1).byte_offset + 50
    with open(source, "r+b") as file:
        file.seek(at)
        file.write(bytes(20))
    with pytest.raises(DataError, match=r"x\.h5: /x rows .* cannot be read"):
        read(source, "x=x", skip_bad_records=True)


@pytest.mark.parametrize("options", [{}, {"chunks": (2,), "compression": "gzip", "shuffle": True}])
def test_a_variable_length_record_above_the_limit_is_never_read(tmp_path, monkeypatch, options):
    source = write_h5(tmp_path / "x.h5", {"x": [np.ones(n) for n in (1, 5000, 2)]}, **options)
    monkeypatch.setattr(opening, "LIMITS", FileLimits(slab_bytes=500, record_bytes=1000))
    rows, read_rows = [], RowReader.read
    monkeypatch.setattr(
        RowReader, "read", lambda self, *span: rows.extend(range(*span[:2])) or read_rows(self, *span)
    )
    assert [len(x) for x in column(read(source, "x=x", skip_bad_records=True), "x")] == [1, 2]
    assert rows == [0, 2]


@pytest.mark.parametrize("fields", [["s=read_*/signal"], []])
def test_a_damaged_group_is_never_taken_for_a_missing_one(tmp_path, fields):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        file.update({f"read_{n}/signal": np.arange(n + 1) for n in range(100)})
        at = h5py.h5o.get_info(file["read_51"].id).addr
    with open(tmp_path / "a.h5", "r+b") as file:
        file.seek(at)
        file.write(bytes(64))
    with pytest.raises(DataError, match=r"/read_51.* seems damaged"):
        read(tmp_path / "a.h5", *fields, skip_bad_records=True)


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("h5py.File", OSError(errno.EIO, "Unable to open file")),
        ("h5py.Dataset.__getitem__", OSError(errno.EIO, "Can't read data")),
        (
            "h5py.Group.__getitem__",
            KeyError("Unable to open object (file read failed: errno = 5, error message)"),
        ),
    ],
)
def test_a_failing_disk_is_never_blamed_on_the_file(write, monkeypatch, target, error):
    source = opening.open_files(write({"x": [1]}), "x=x", None)
    monkeypatch.setattr(target, failing(error))
    with pytest.raises(OSError, match=r"Input/output error.*source\.h5"):
        list(source.read(0, skip_bad_records=True))


def test_a_file_system_without_locks_is_named_as_the_cause(write, monkeypatch):
    source = write({"x": [1]})
    monkeypatch.setattr(h5py, "File", failing(OSError(errno.ENOLCK, "unable to lock file, errno = 37")))
    with pytest.raises(DataError, match=r"has no locks.*HDF5_USE_FILE_LOCKING=FALSE"):
        read(source, "x=x")


def test_a_giant_line_of_a_table_is_refused(tmp_path):
    (tmp_path / "a.bed").write_bytes(b"short\n" + b"x" * (MAX_LINE_BYTES + 1) + b"\n")
    with pytest.raises(DataError, match=r"a\.bed line 2 is longer than the limit"):
        list(text_lines(str(tmp_path / "a.bed")))
