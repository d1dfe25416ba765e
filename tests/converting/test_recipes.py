"""The recipes of docs/writing.md, as they stand there, give the values that their files hold."""

import re

import numpy as np
import pyarrow.parquet
import pytest

import datapipe
from tests.converting.stand_ins import write_stand_ins
from tests.support import ROOT, assert_rows_equal, column, ids_of


@pytest.fixture
def run_recipe(tmp_path, monkeypatch):
    write_stand_ins(tmp_path)
    monkeypatch.chdir(tmp_path)

    def run(heading):
        page = (ROOT / "docs/writing.md").read_text()
        code = re.search(rf"### {heading}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
        exec(code, {"datapipe": datapipe, "np": np})

    return run


def test_numpy(run_recipe):
    run_recipe("NumPy")
    for folder in ("images", "images-from-npz"):
        images = datapipe.open_records(folder).column("image")
        np.testing.assert_array_equal(images, np.load("images.npy"), strict=True)


def test_parquet(run_recipe):
    run_recipe("Parquet")
    records, table = datapipe.open_records("from-parquet"), pyarrow.parquet.read_table("reads.parquet")
    assert [field.describe() for field in records.schema] == ["DNA [*]", "uint8 [*]", "int32"]
    assert_rows_equal(
        column(records, "sequence"), [ids_of(s.encode()) for s in table["sequence"].to_pylist()]
    )
    for name in ("quality", "label"):
        assert_rows_equal(column(records, name), table[name].to_pylist())


def test_pod5(run_recipe):
    pod5 = pytest.importorskip("pod5")
    run_recipe("POD5")
    with pod5.Reader("reads.pod5") as reader:
        expected = {str(read.read_id).encode(): read.signal_pa for read in reader.reads()}
    records = datapipe.open_records("from-pod5")
    assert column(records, "read_id") == list(expected)
    assert_rows_equal([(r["signal"] + r["offset"]) * r["scale"] for r in records], list(expected.values()))
