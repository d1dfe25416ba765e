"""A format needs only a reader, which this module is for .npy, and its entry in `READERS`."""

import sys

import numpy as np

from datapipe.sources.fields import RawType, apply_options, field_for
from datapipe.sources.file_reader import Choice, FileInfo, Item, RawRecords, Reading
from datapipe.sources.files.formats import READERS
from datapipe.sources.syntax import FieldSpec
from tests.sources.direct import read as read_records


def sniff(path, file, within):
    file.seek(0)
    return "NumPy" if file.read(6) == b"\x93NUMPY" else None


def suggest(path, splits, several_files, options):
    array = np.load(path)
    item = Item("array", array.dtype.name, array.shape, array.nbytes)
    return Choice(path, [Reading([FieldSpec("x", "array")])], items=[item])


def listed_splits(path):
    return [], []


def describe(path, specs, options):
    array = np.load(path)
    raw = RawType(array.dtype, array.shape[1:])
    return FileInfo(len(array), array.nbytes, {spec.name: field_for(spec, raw) for spec in specs})


def read(path, specs, schema, runs, options):
    array = np.load(path)
    raw = RawType(array.dtype, array.shape[1:])
    for rows in runs:
        records = RawRecords.blank(rows.start, len(rows), specs)
        for spec in specs:
            records.columns[spec.name] = apply_options(spec, raw, array[rows], records.findings[spec.name])
        yield records


def test_a_new_format_gets_suggestions_field_options_and_bad_records(tmp_path, monkeypatch, cli):
    monkeypatch.setitem(READERS, "NumPy", sys.modules[__name__])
    path = tmp_path / "a.npy"
    np.save(path, np.array([[1, 2], [300, 4], [5, 6]], np.int32))
    assert "For 3 records of x int32 [2]" in cli("inspect", path)[1]
    assert [record["x"].tolist() for record in read_records(path)] == [[1, 2], [300, 4], [5, 6]]
    narrow = read_records(path, "x=array,dtype=uint8", skip_bad_records=True)
    assert [record["x"].tolist() for record in narrow] == [[1, 2], [5, 6]]
    assert [(bad.row, bad.reason) for bad in narrow.skipped] == [(1, "300 does not fit uint8")]
