"""The layouts and marks that other libraries write, rebuilt with h5py."""

import json
import pickle

import h5py
import numpy as np
import pytest

from datapipe import DataError
from datapipe._core.notices import reporting
from datapipe.sources.file_reader import FileOptions
from datapipe.sources.files.opening import open_files
from datapipe.sources.hdf5.reader import suggest
from tests.sources.direct import read
from tests.support import assert_rows_equal, column

SQUARE = np.arange(16.0).reshape(4, 4)  # so that counts cannot tell the axes apart
FOUR = np.arange(4)
NAMES = [b"a", b"b", b"c", b"d"]


def notices(source, *fields):
    with reporting() as said:
        open_files(source, fields, None)
    return "\n".join(said)


def chosen(path):
    choice = suggest(path, [], False, FileOptions())
    assert choice.doubt is None
    return [str(spec) for spec in choice.readings[0].fields]


def sparse(home):
    return {
        f"{home}/data": np.ones(6),
        f"{home}/indices": np.arange(6) % 4,
        f"{home}/indptr": [0, 1, 1, 4, 6],
    }


def categorical(home, names, codes):
    return {f"{home}/categories": names, f"{home}/codes": codes, f"{home}@encoding-type": "categorical"}


def matlab(**arrays):
    """From arrays as MATLAB shows them."""
    kinds = {name: "char" if array.dtype == np.uint16 else "double" for name, array in arrays.items()}
    return {name: array.T for name, array in arrays.items()} | {
        f"{name}@MATLAB_class": np.bytes_(kind) for name, kind in kinds.items()
    }


ANNDATA = {"obs/_index": NAMES, "var/_index": NAMES, "var@_index": "_index"}
LAYOUTS = {
    "anndata": (
        ANNDATA | {"X": SQUARE, "varm/pc": np.ones((4, 99)), "raw/var/_index": NAMES, "uns/colors": NAMES},
        ["X=X", "index=obs/_index"],
    ),
    "anndata with a graph": (
        ANNDATA | sparse("X") | sparse("obsp/near") | {"obsp/near@encoding-type": "csc_matrix"},
        [
            "data=X/data,offsets=X/indptr",
            "indices=X/indices,offsets=X/indptr,follows=data",
            "index=obs/_index",
        ],
    ),
    "anndata with numbered columns": (
        ANNDATA | categorical("obs/leiden1", NAMES, FOUR) | categorical("obs/leiden2", NAMES, FOUR),
        ["index=obs/_index", "leiden1_codes=obs/leiden1/codes", "leiden2_codes=obs/leiden2/codes"],
    ),
    "anndata with many columns": (
        ANNDATA | {f"obs/s{n}": FOUR for n in range(40)},
        ["index=obs/_index", *sorted(f"s{n}=obs/s{n}" for n in range(40))],
    ),
    "no anndata": ({"obs": SQUARE, "var": FOUR}, ["obs=obs", "var=var"]),
    "loom": (
        {"matrix": SQUARE, "col_attrs/cell": NAMES, "row_attrs/gene": NAMES, "col_graphs/knn/a": np.ones(40)},
        ["cell=col_attrs/cell", "matrix=matrix,axis=-1"],
    ),
    "10x": (
        sparse("m") | {"m/barcodes": NAMES, "m/features/id": [b"gene"] * 99, "m/shape": [99, 4]},
        [
            "barcodes=m/barcodes",
            "data=m/data,offsets=m/indptr",
            "indices=m/indices,offsets=m/indptr,follows=data",
        ],
    ),
    "pandas fixed": (
        {"df/axis0": NAMES, "df/axis1": FOUR, "df/block0_items": NAMES, "df/block0_values": SQUARE}
        | {"df@pandas_type": "frame"},
        ["axis1=df/axis1", "block0_values=df/block0_values"],
    ),
    "pytables index": (
        {
            "table": np.zeros(4, [("a", "f4")]),
            "_i_table/a/sortedLR": np.zeros(999),
            "_i_table@CLASS": "TINDEX",
        },
        ["a=table,column=a"],
    ),
    "octave": (
        {
            f"v{n}/{part}": data
            for n in (1, 2)
            for part, data in (("type", "matrix"), ("value", np.ones((n, 9))))
        }
        | {f"v{n}@OCTAVE_NEW_FORMAT": 1 for n in (1, 2)},
        ["v1_value=v1/value,axis=-1", "v2_value=v2/value,axis=-1"],
    ),
    "pytables earray": ({"e": np.ones((3, 9, 2)), "e@EXTDIM": 1}, ["e=e,axis=1"]),
    "matlab row vector and string": (
        matlab(x=np.ones((9, 4)), y=np.ones((1, 9)), title=np.ones((1, 5), np.uint16)),
        ["x=x,axis=-1", "y=y"],
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_only_what_is_per_record_is_chosen(write, layout):
    items, expected = LAYOUTS[layout]
    assert sorted(chosen(write(items))) == sorted(expected)


def test_the_bookkeeping_of_tables_in_groups_is_no_field(write):
    items = {}
    for name in ("meter1", "meter2"):
        items[f"{name}/table"] = np.zeros(4, [("index", "i8"), ("power", "f4")])
        items |= {f"{name}@pandas_type": "frame_table", f"{name}/table@FIELD_0_NAME": "index"}
    by_row, by_table = suggest(write(items), [], False, FileOptions()).readings
    assert list(map(str, by_row.fields)) == [
        f"{name}=meter*/table,column={name},rows" for name in ("index", "power")
    ]
    assert [spec.name for spec in by_table.fields] == ["index", "power"]


def test_a_sparse_matrix_keeps_its_indices_aligned(write):
    records = read(write(ANNDATA | sparse("X")))
    assert_rows_equal(column(records, "indices"), [[0], [], [1, 2, 3], [0, 1]])
    assert records.schema["indices"].follows == "data"


def test_a_matrix_stored_by_column_gives_the_observations(write):
    marks = {"X@encoding-type": "csc_matrix", "X@shape": [4, 4], "X/data": np.arange(6.0)}
    records = read(write(ANNDATA | sparse("X") | marks))
    assert_rows_equal(column(records, "indices"), [[0, 3], [2, 3], [2], [2]])
    assert_rows_equal(column(records, "data"), [[0, 4], [1, 5], [2], [3]])


def test_categories_become_an_enum_and_must_agree_between_splits(write, tmp_path):
    train = write(categorical("kind", [b"B", b"T"], [1, 0, -1]), "train.h5")
    write(categorical("kind", [b"T"], [0]), "test.h5")
    records = read(train, "y=kind/codes")
    assert (column(records, "y"), records.schema["y"].enum) == ([1, 0, -1], (("B", 0), ("T", 1)))
    with pytest.raises(DataError, match=r"mean different things.*the first has B and the second T"):
        read(tmp_path / "{split}.h5", "y=kind/codes", splits=["train", "test"])


def test_netcdf_variables_are_paired_by_dimension_and_not_by_length(write):
    axes = {f"band{n}": "tyx" for n in range(9)} | {"land": "yx", "y_bounds": "yt"}
    source = write(
        {name: np.ones((4,) * len(own)) for name, own in axes.items()} | dict.fromkeys("tyx", FOUR)
    )
    with h5py.File(source, "a") as file:
        for name, own in axes.items():
            for axis, scale in enumerate(own):
                file[scale].make_scale(scale)
                file[name].dims[axis].attach_scale(file[scale])
    choice = suggest(source, [], False, FileOptions())
    assert "y_bounds lie along different dimensions" in choice.doubt
    assert list(map(str, choice.readings[0].fields)) == [*(f"band{n}=band{n}" for n in range(9)), "t=t"]


def test_matlab_cells_are_chosen_beside_their_labels(write):
    source = write(matlab(y=np.ones((4, 1))) | {"#refs#/a": np.ones(99)})
    with h5py.File(source, "a") as file:
        file.create_dataset("cells", data=[[file["#refs#/a"].ref] * 4], dtype=h5py.ref_dtype)
    assert chosen(source) == ["cells=cells", "y=y,axis=-1"]


@pytest.mark.parametrize("path", ["g0/x", "g*/x"])
@pytest.mark.parametrize(
    ("values", "mark", "message"),
    [
        ([np.frombuffer(pickle.dumps(["a"]), np.uint8)], ("PSEUDOATOM", "object"), "pickled"),
        (np.ones((1, 6), np.uint32), ("MATLAB_object_decode", 3), "MATLAB object"),
        (np.array([0, 3], np.uint64), ("MATLAB_empty", 1), "empty MATLAB array"),
    ],
)
def test_what_only_looks_like_numbers_is_refused(write, path, values, mark, message):
    with pytest.raises(DataError, match=message):
        notices(write({"g0/x": values, f"g0/x@{mark[0]}": mark[1]}), f"x={path}")


def test_types_that_h5py_cannot_read_are_named(write, cli):
    source = write({"g0/y": 1, "g1/y": 2})
    with h5py.File(source, "a") as file:
        space = h5py.h5s.create_simple((2,))
        for group in (file["g0"], file["g1"]):
            h5py.h5a.create(group.id, b"when", h5py.h5t.UNIX_D32LE, space)
            for name in (b"t0", b"t1"):
                h5py.h5d.create(group.id, name, h5py.h5t.UNIX_D32LE, space)
    assert "h5py cannot read" in cli("inspect", source)[1]
    for path in ("g0/t0", "g*/t0", "g*@when"):
        with pytest.raises(DataError, match="h5py cannot read"):
            notices(source, f"x={path}")


def test_an_attribute_that_is_sometimes_text_is_left_out(write):
    source = write({"g0/x": FOUR, "g1/x": FOUR, "g0@size": 1, "g1@size": "null"})
    assert chosen(source) == ["x=g*/x"]
    with pytest.raises(DataError, match="Leave the field out"):
        read(source, "size=g*@size")


def test_a_single_value_is_shared_by_the_groups_of_its_file(write):
    """As the calibration and the base calls of single-read FAST5 files."""
    sources = [
        write(
            {f"Read_{n}/Signal": FOUR for n in range(count)} | {"call": call, "/@offset": count},
            f"{count}.h5",
        )
        for count, call in ((1, "A"), (2, "CG"))
    ]
    records = read(sources, "offset=@offset", "s=Read_*/Signal", "call=call,dna")
    assert column(records, "offset") == [1, 2, 2]
    assert_rows_equal(column(records, "call"), [[1], [2, 3], [2, 3]])


def test_inspect_names_a_missing_filter(tmp_path, cli):
    with h5py.File(tmp_path / "lzo.h5", "w") as file:
        file.create_dataset("x", (4,), "u1", compression=305, allow_unknown_filter=True)
    assert "ptrepack" in json.loads(cli("inspect", tmp_path / "lzo.h5", "--json")[1])["notes"][0]


def test_the_columns_of_a_block_are_named(write):
    source = write({"g/block0_items": NAMES, "g/block0_values": np.ones((9, 4)), "g@pandas_type": "frame"})
    assert "columns a, b, c, d" in notices(source, "x=g/block0_values")
