"""Numbers that stand for others are decoded unasked, or the job stops and names the choice."""

import numpy as np
import pytest

import datapipe
from datapipe import DataError
from datapipe.format.manifest import SourceOptions
from datapipe.sources.file_reader import FileLimits
from datapipe.sources.files import opening
from datapipe.sources.registry import reopen_source
from tests.sources.direct import read
from tests.support import column

STORED = np.array([4, -1, 0], "i2")
NAN = np.nan


def marked(values, name="x", **attributes):
    return {name: values} | {f"{name}@{key}": value for key, value in attributes.items()}


@pytest.mark.parametrize(
    ("attributes", "expected"),
    [
        (
            {"scale_factor": 0.5, "add_offset": 10.0, "_FillValue": np.int16(-1)},
            np.array([12, NAN, 10], "f4"),
        ),
        ({"missing_value": [4, 0]}, np.array([NAN, -1, NAN], "f4")),
        ({"_Unsigned": "true"}, np.array([4, 65535, 0], "f4")),
        ({"conversion": 0.25, "offset": 1.0, "unit": "volts"}, np.array([2, 0.75, 1], "f4")),
        ({"scale_factor": 1.0, "add_offset": 0.0}, STORED),
        ({"_FillValue": np.int16(-999), "valid_range": np.array([-1, 4], "i2")}, STORED),
        ({"offset": 7, "conversion": "none", "slope": "steep"}, STORED),
        ({"offset": 7}, STORED),
    ],
)
@pytest.mark.parametrize("fields", [["x=x", "y=y"], []])
def test_attributes_are_applied_where_they_change_a_value(write, attributes, expected, fields):
    source = write(marked(STORED, **attributes) | {"y": np.ones((3, 2))})
    records = read(source, *fields)
    np.testing.assert_array_equal(np.array(column(records, "x")), expected, strict=True)
    assert ("is decoded" in records.said) == (expected is not STORED)
    np.testing.assert_array_equal(np.array(column(read(source, "x=x,raw"), "x")), STORED, strict=True)


def test_one_packed_file_among_plain_ones_gives_all_one_type(write):
    sources = [write(marked(STORED), "a.h5"), write(marked(STORED, scale_factor=2), "b.h5")]
    assert column(read(sources, "x=x"), "x") == [4, -1, 0, 8, -2, 0]


@pytest.mark.parametrize("field", ["x=g*/x", "x=g*/x,rows"])
def test_each_group_is_decoded_by_its_own_attributes_even_outside_the_sample(write, monkeypatch, field):
    source = write(marked(STORED, "g0/x") | marked(STORED, "g1/x", scale_factor=2))
    assert np.ravel(column(read(source, field), "x")).tolist() == [4, -1, 0, 8, -2, 0]
    monkeypatch.setattr(opening, "LIMITS", FileLimits(sampled_groups=1))
    with pytest.raises(DataError, match=r"scale_factor, unlike the first records.*physical"):
        read(source, field)


def test_the_choice_decodes_groups_and_takes_no_scale_for_a_field(write):
    source = write(marked(STORED, "g0/x", scale_factor=3) | marked(STORED[:2], "g1/x", scale_factor=2))
    assert [{name: x.tolist() for name, x in record.items()} for record in read(source)] == [
        {"x": [12, -3, 0]},
        {"x": [8, -2]},
    ]


def test_a_field_whose_scale_is_stored_beside_it_is_not_scaled_twice(write):
    records = read(write(marked(STORED, scale_factor=0.5)), "x=x", "scale=x@scale_factor")
    assert [record["x"] * record["scale"] for record in records] == [2, -0.5, 0]


@pytest.mark.parametrize(
    ("items", "field", "message", "way_out"),
    [
        (marked(STORED, valid_min=0), "x=x", "holds -1, beyond its valid range", ["x=x,physical"]),
        (marked([2**60 + 1, -1], _FillValue=-1), "x=x", "would be rounded", ["x=x,physical"]),
        (marked(STORED[None], _FillValue=0), "x=x,trim", "fill values", ["x=x,trim,physical"]),
        (marked(STORED, slope=2, intercept=1), "x=x", "or only describe them", ["x=x,physical"]),
        (marked(STORED, scale_factor="0.5"), "x=x", "not one scale", []),
        ({"x": np.ones((4, 2), "u1"), "x_length": 12}, "x=x", "as packed bits", ["x=x,bits=12"]),
        (
            {"g/values": STORED, "g/mask": [False, False, True], "g@encoding-type": "nullable-integer"},
            "x=g/values",
            "the mask beside it",
            ["x_missing=g/mask", "x=g/values"],
        ),
    ],
)
def test_numbers_with_two_meanings_stop_the_job_and_each_way_out_works(write, items, field, message, way_out):
    source = write(items)
    with pytest.raises(DataError, match=message) as error:
        read(source, field)
    for fields in filter(None, [way_out, [f"{field},raw"]]):
        assert f"-f {fields[0]}" in str(error.value)
        assert read(source, *fields)


def test_appends_are_decoded_by_their_own_attributes_and_never_mixed_with_raw_numbers(write, tmp_path, cli):
    first, second = (write(marked(STORED, scale_factor=scale), f"{scale}.nc") for scale in (2, 3))
    datapipe.convert(first, tmp_path / "out", "x=x", quiet=True)
    with pytest.raises(DataError, match="packing attributes differ"):
        datapipe.convert(second, tmp_path / "out", "x=x,raw,dtype=float32", append=True, quiet=True)
    datapipe.convert(second, tmp_path / "out", append=True, quiet=True)
    assert column(datapipe.open_records(tmp_path / "out"), "x") == [8, -2, 0, 12, -3, 0]
    assert cli("verify", tmp_path / "out", "--source")[0] == 0


def test_a_dataset_of_an_earlier_format_stays_raw(write):
    first, second = (write(marked(STORED.astype("f4"), scale_factor=2), name) for name in ("a.nc", "b.nc"))
    made = {"inputs": [[first, "train"]], "fields": ["x=x"]}
    assert next(reopen_source(SourceOptions("files", made)).read(0))["x"].tolist() == [4, -1, 0]
    with pytest.raises(DataError, match=r"holds the numbers as they were stored.*-f x=x,raw"):
        read(second, "x=x", earlier=[made])
    assert column(read(second, "x=x,raw", earlier=[made]), "x") == [4, -1, 0]
