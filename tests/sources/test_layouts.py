import ctypes
import pickle

import h5py
import hdf5plugin
import numpy as np
import pytest

import datapipe
from datapipe import DataError, dna
from datapipe.sources.file_reader import FileLimits
from datapipe.sources.files import opening
from datapipe.sources.hdf5 import chunks
from tests.sources.direct import read
from tests.support import assert_rows_equal, column, convert, ids_of, write_h5

DONT_FILTER_PARTIAL_CHUNKS = 2
DTYPES = ["?", "i1", "<u2", ">i2", ">u4", "<i8", ">u8", "<f2", ">f4", "<f8", "<c8"]
FILTERS = [
    {},
    {"compression": "gzip"},
    {"compression": "gzip", "shuffle": True},
    {"compression": "lzf", "fletcher32": True},
    hdf5plugin.Zstd(),
    hdf5plugin.Blosc(),
]


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source.h5"


def add_random_field(file, name, count, random):
    """Writes one field in a random layout. Returns its path with options, and its records."""
    dtype = np.dtype(random.choice(DTYPES))
    inner = tuple(random.integers(1, 5, random.integers(0, 3)))
    form = random.choice(["rows", "axis", "vlen", "offsets", "column", "groups", "attribute", "text"])

    def values(*shape):
        return random.integers(0, 2 if dtype.kind == "b" else 100, shape).astype(dtype)

    def create(data):
        chunk = tuple(int(random.integers(1, size + 1)) for size in data.shape)
        file.create_dataset(name, data=data, chunks=chunk, **FILTERS[random.integers(len(FILTERS))])

    lengths = np.append(random.integers(0, 30, count - 1), 31)
    rows, runs = values(count, *inner), [values(length, *inner) for length in lengths]
    if form in ("rows", "axis"):
        axis = random.integers(len(inner) + 1) if form == "axis" else 0
        create(np.moveaxis(rows, 0, axis))
        return f"{name},axis={axis}", rows
    if form == "vlen" and dtype.kind != "b":
        runs = [values(length) for length in lengths]
        dataset = file.create_dataset(
            name, (count,), h5py.vlen_dtype(dtype), chunks=(7,) if count > 7 else None
        )
        for row, run in enumerate(runs):
            if len(run):
                dataset[row] = run
        return name, runs
    if form == "offsets":
        create(np.concatenate(runs, dtype=dtype))
        file[f"{name}_at"] = np.cumsum([0, *lengths])
        return f"{name},offsets={name}_at", runs
    if form == "column":
        table = np.zeros(count, [("other", "S3"), ("outer", [("wanted", dtype, inner)])])
        table["outer"]["wanted"] = rows
        create(table)
        return f"{name},column=outer.wanted", rows
    if form == "text":
        text = [("é" * length).encode() for length in lengths]
        file[name] = np.array(text, h5py.string_dtype() if random.random() < 0.5 else "S62")
        return name, text
    for row in range(count):
        if form == "attribute":
            file.require_group(f"g{row}").attrs[name] = rows[row]
        else:
            file[f"g{row}/{name}"] = runs[row]
    return (f"g*@{name}", rows) if form == "attribute" else (f"g*/{name}", runs)


@pytest.mark.parametrize("seed", range(40))
def test_generated_layouts_round_trip(source, seed, tiny_steps):
    random = np.random.default_rng(seed)
    count = int(random.integers(1, 60))
    with h5py.File(source, "w", userblock_size=int(random.choice([0, 1024]))) as file:
        fields = {f"f{number}": add_random_field(file, f"f{number}", count, random) for number in range(4)}
    texts = [f"{name}={path}" for name, (path, _) in fields.items()]
    records = read(source, *texts) if seed % 10 else convert(source, *texts, num_shards=3)
    for name, (_, expected) in fields.items():
        assert_rows_equal(column(records, name), expected)
        if not isinstance(expected[0], bytes):
            assert records[0][name].dtype.name == expected[0].dtype.name


@pytest.mark.parametrize("dtype", ["?", "i1", "<f2", ">f4", "<i8"])
@pytest.mark.parametrize("layout", ["last", "first", "basset", "flat", "matlab"])
def test_one_hots_in_any_layout_give_their_bases(source, dtype, layout):
    text = [b"ACGTNAT", b"NNGGCAT", b"TTTTTTN"]
    hot = np.array([[[letter == base for base in b"GTAC"] for letter in row] for row in text], dtype)
    data, options = {
        "last": (hot, ""),
        "first": (hot.swapaxes(1, 2), ""),
        "basset": (hot.swapaxes(1, 2)[:, :, None], ""),
        "flat": (hot.reshape(3, -1), ",shape=-1x4"),
        "matlab": (np.moveaxis(hot, 0, -1), ",axis=-1"),
    }[layout]
    records = read(write_h5(source, {"x": data}), f"x=x,dna=GTAC{options}")
    assert_rows_equal(column(records, "x"), list(map(ids_of, text)))
    assert records.schema["x"].base_order == "GTAC"


@pytest.mark.parametrize(
    "position", [[1, 1, 0, 0], [2, 0, 0, 0], [0.5, 0.5, 0, 0], [1, np.nan, 0, 0], [-1, 0, 0, 0], [1] * 4]
)
@pytest.mark.parametrize("dtype", ["i1", "f4"])
def test_what_is_neither_one_hot_nor_n_is_a_bad_record(source, position, dtype):
    hot = np.eye(4, dtype="f4")[np.zeros((3, 6), int)]
    hot[1, 2] = position
    data = hot if dtype == "f4" else np.ceil(np.nan_to_num(hot, nan=7)).astype(dtype)
    with pytest.raises(DataError, match=r"source.h5: /x row 1: .* at position 2 is neither one-hot nor N"):
        read(write_h5(source, {"x": data}), "x=x,dna=ACGT")


def test_trim_cuts_only_trailing_zeros_and_followers_with_them(source):
    hot = dna.one_hot(dna.encode(["ANCGTACG", "AC", "", "NNNG"]))
    hot[1, 2] = 0.25
    bins = np.arange(1, 17).reshape(4, 4)
    fields = ["b=b,follows=x,bin=2", "x=x,dna=ACGT,trim", "t=t,trim"]
    records = read(
        write_h5(source, {"x": hot, "b": bins, "t": [[0, 1, 0], [0, 0, 0], [1, 2, 3], [4, 0, 0]]}), *fields
    )
    assert [dna.decode(ids) for ids in column(records, "x")] == ["ANCGTACG", "ACN", "", "NNNG"]
    assert_rows_equal(column(records, "b"), [[1, 2, 3, 4], [5, 6], [], [13, 14]])
    assert_rows_equal(column(records, "t"), [[0, 1], [], [1, 2, 3], [4]])
    assert records.schema.length_field == "x"


@pytest.mark.parametrize("trim", ["", ",trim"])
def test_a_follower_with_a_forgotten_bin_is_refused(source, trim):
    write_h5(source, {"x": dna.one_hot(dna.encode(["AC", "ACGTACGT"])), "y": np.ones((2, 4))})
    with pytest.raises(DataError, match=r"not one (row )?for every"):
        read(source, f"x=x,dna=ACGT{trim}", "y=y,follows=x")


def test_letters_in_arrays_are_dna(source):
    letters = np.array([list("ACGT"), list("ggnu")], "S1")
    write_h5(
        source, {"s": letters, "u": letters.view("u1").astype("u2"), "flat": letters.ravel(), "at": [0, 3, 8]}
    )
    records = read(source, "s=s,dna", "u=u,dna", "flat=flat,offsets=at,dna")
    assert {name: dna.decode(ids) for name, ids in records[1].items()} == {
        "s": "GGNT",
        "u": "GGNT",
        "flat": "TGGNT",
    }


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        (np.array([1, 256]), "uint8"),
        (np.array([1, -1], "i1"), "uint8"),
        (np.array([1, 2**63], "u8"), "int64"),
        (np.array([1, 2049]), "float16"),
        (np.array([1, 2**63 - 1]), "float64"),
        (np.array([1, 1.5]), "int32"),
        (np.array([1, np.nan]), "int32"),
        (np.array([1, 2.0**63]), "int64"),
        (np.array([1, 70000.0]), "float16"),
        (np.array([1, 2]), "bool"),
    ],
)
def test_a_conversion_that_overflows_or_loses_an_integer_is_a_bad_record(source, values, dtype):
    write_h5(source, {"x": values})
    with pytest.raises(DataError, match=f"row 1: .* does not fit {dtype}"):
        read(source, f"x=x,dtype={dtype}")
    records = read(source, f"x=x,dtype={dtype}", skip_bad_records=True)
    assert (len(records), records[0]["x"], records[0]["x"].dtype) == (1, 1, dtype)


def test_shape_and_dtype_reshape_and_round(source):
    data = np.array([[0.1, np.inf, np.nan, 4]])
    records = read(
        write_h5(source, {"x": data, "v": [np.arange(6)]}), "x=x,shape=2x2x1,dtype=float16", "v=v,shape=-1x3"
    )
    np.testing.assert_array_equal(records[0]["x"], data.astype("f2").reshape(2, 2, 1), strict=True)
    assert records[0]["v"].tolist() == [[0, 1, 2], [3, 4, 5]]


def test_groups_are_joined_by_name_in_natural_order(source):
    with h5py.File(source, "w") as file:
        for number in (10, 2, 1):
            file[f"inputs/x{number}"], file[f"labels/y{number}"] = np.full(number, number), number
        file["rows"] = [1, 2, 10]
        file["labels/y3"] = 3
    with pytest.raises(DataError, match=r"group inputs/x3\): it is missing"):
        read(source, "x=inputs/x*", "y=labels/y*")
    records = convert(source, "x=inputs/x*", "y=labels/y*", skip_bad_records=True)
    assert [(r["x"].tolist(), r["y"]) for r in records] == [([n] * n, n) for n in (1, 2, 10)]
    assert records.source(2) == {"file": str(source), "row": 3, "group": "inputs/x10"}
    assert [(len(r["x"]), r["y"]) for r in read(source, "x=inputs/x*", "y=rows")] == [
        (1, 1),
        (2, 2),
        (10, 10),
    ]


def test_rows_are_not_paired_with_groups_whose_order_is_in_doubt(source):
    with h5py.File(source, "w") as file:
        groups = file.create_group("g", track_order=True)
        groups["zebra"], groups["ant"], file["legs"] = b"zebra", b"ant", [4, 6]
    with pytest.raises(DataError, match="nothing says which row of /legs"):
        read(source, "animal=g/*", "legs=legs")
    with h5py.File(source, "a") as file:
        file["names"] = ["zebra", "ant"]
    assert read(source, "animal=g/*", "legs=legs")[0] == {"animal": b"zebra", "legs": 4}


def test_an_outer_group_gives_its_attribute_to_all_records_in_it(source):
    with h5py.File(source, "w") as file:
        for patient, scans in ((1, 2), (2, 1)):
            file.create_group(f"p{patient}").attrs["age"] = 30 + patient
            for scan in range(scans):
                file[f"p{patient}/scan{scan}/image"] = np.full((2, 2), scan)
    records = read(source, "image=p*/scan*/image", "age=p*@age")
    assert [(r["image"][0, 0], r["age"]) for r in records] == [(0, 31), (1, 31), (0, 32)]
    assert records.schema["image"].shape == (2, 2)


def test_groups_that_differ_in_type_are_never_narrowed_silently(source, monkeypatch):
    with h5py.File(source, "w") as file:
        for name, value in (("0", 1), ("1", 2.0), ("2", 2.5)):
            file.create_group(name).attrs["y"] = value
        file.create_group("metadata")
    assert column(read(source, "y=*@y"), "y") == [1, 2, 2.5]
    monkeypatch.setattr(opening, "LIMITS", FileLimits(sampled_groups=1))
    with pytest.raises(DataError, match=r"2\.5 does not fit int64"):
        read(source, "y=*@y")


def test_an_empty_record_does_not_decide_the_type(source):
    records = read(write_h5(source, {"g0": np.zeros(0), "g1": np.ones((3, 2), "i2")}), "x=g*")
    assert [(x.shape, x.dtype.name) for x in column(records, "x")] == [((0, 2), "int16"), ((3, 2), "int16")]


def test_runs_of_table_rows_may_be_empty(source):
    row = np.dtype([("a", "i4"), ("b", "f4")])
    with h5py.File(source, "w") as file:
        file.create_dataset("v", (2,), h5py.vlen_dtype(row))[1] = np.array([(1, 2), (3, 4)], row)
    assert_rows_equal(column(read(source, "a=v,column=a"), "a"), [[], [1, 3]])


def test_one_hots_in_groups_may_have_their_channels_first(source):
    write_h5(
        source, {f"r{len(text)}": dna.one_hot(dna.encode(text)).T for text in ("ACGTT", "GG", "TTTACGA")}
    )
    assert [dna.decode(ids) for ids in column(read(source, "x=r*,dna=ACGT"), "x")] == [
        "GG",
        "ACGTT",
        "TTTACGA",
    ]


def test_odd_names_can_be_escaped(source):
    write_h5(source, {"a,b@c*{split}=é": [1, 2]})
    assert column(read(source, r"x=a\,b\@c\*\{split}=é"), "x") == [1, 2]


def test_enums_keep_their_names_and_must_agree_between_files(tmp_path):
    def write(name, members):
        return write_h5(tmp_path / name, {"y": np.array([1, 0], h5py.enum_dtype(members, "i1"))})

    first = write("a.h5", {"exon": 0, "intron": 1})
    assert read(first, "y=y").schema["y"].enum == (("exon", 0), ("intron", 1))
    with pytest.raises(DataError, match=r"a\.h5.*b\.h5.*only one has exon=0"):
        read([first, write("b.h5", {"exon": 1, "intron": 0})], "y=y")


def test_links_and_virtual_datasets_are_followed_and_must_lead_somewhere(tmp_path, source):
    other = write_h5(tmp_path / "other.h5", {"x": np.arange(4), "s": [b"AC", b"G", b"", b"T"]})
    with h5py.File(source, "w") as file:
        file["external"], file["soft"] = h5py.ExternalLink("other.h5", "/s"), h5py.SoftLink("/external")
        layout = h5py.VirtualLayout((4,), "i8")
        layout[:] = h5py.VirtualSource("other.h5", "x", (4,))
        file.create_virtual_dataset("virtual", layout)
    assert list(read(source, "s=soft", "v=virtual"))[1] == {"s": b"G", "v": 1}
    other.unlink()
    for field in ("v=virtual", "s=external"):
        with pytest.raises(DataError, match=r"other\.h5"):
            read(source, field)


def test_references_are_refused_by_name_and_pickles_never_loaded(source, cli, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "unpickled"), "w")

    with h5py.File(source, "w") as file:
        file["x"] = np.arange(99)
        file["x"].attrs["FLAVOR"] = np.bytes_(pickle.dumps(Trap(), 0))
        file.create_dataset("cell", data=[[file["x"].ref] * 2] * 2, dtype=h5py.ref_dtype)
    with pytest.raises(DataError, match="/cell holds object references"):
        read(source, "c=cell")
    assert cli("inspect", source)[0] == cli("gen", source, "-o", tmp_path / "out")[0] == 0
    assert not (tmp_path / "unpickled").exists()


def test_each_chunk_is_decompressed_about_once(source, monkeypatch):
    data = np.random.default_rng(0).integers(0, 255, (3000, 4000), np.uint8)
    with h5py.File(source, "w") as file:
        file.create_dataset("x", data=data, chunks=(1100, 1000), compression="gzip", compression_opts=1)
        file.create_dataset("y", data=data[:, :100], chunks=(700, 100), compression="gzip")
    inflated, inflate = [], chunks.deflate.zlib_decompress
    monkeypatch.setattr(
        chunks.deflate, "zlib_decompress", lambda data, size: inflated.append(size) or inflate(data, size)
    )
    np.testing.assert_array_equal(column(read(source, "x=x", "y=y"), "x"), data)
    assert 1 <= sum(inflated) / (12 * 1100 * 1000 + 5 * 700 * 100) < 1.05


def test_the_gene_expression_preset_aligns_bins_and_inverts_the_mask(source, cli, tmp_path):
    random = np.random.default_rng(0)
    codes, targets, unusable = (
        random.integers(0, 5, (3, 256)),
        random.random((3, 2, 5), "f4"),
        random.random((3, 2)) < 0.5,
    )
    parts = {"in": np.eye(5, 4, dtype=bool)[codes], "out": targets, "na": unusable}
    write_h5(
        source,
        {f"{split}_{part}": data for split in ("train", "valid", "test") for part, data in parts.items()},
    )
    command = ["gen", source, "-o", tmp_path / "out", "--preset", "gene-expression"]
    status, text = cli(*command)
    assert status == 2
    assert "--base-order" in text
    assert cli(*command, "--base-order", "ACTG")[0] == 0
    records = datapipe.open_records(tmp_path / "out", "valid")
    assert dna.decode(records[1]["sequence"]) == "".join("ACTGN"[code] for code in codes[1])
    assert_rows_equal(column(records, "targets"), targets)
    assert_rows_equal(column(records, "mask"), ~unusable)
    assert (records.schema["mask"].follows, records.schema["mask"].bin) == ("sequence", 128)


@pytest.mark.parametrize("dtype", ["f4", h5py.string_dtype()])
def test_a_compressed_dataset_with_no_chunk_written_reads_as_its_fill_value(source, dtype, tiny_steps):
    with h5py.File(source, "w") as file:
        file.create_dataset("x", (500,), dtype, chunks=(100,), compression="gzip")
    records = read(source, "x=x,fill")
    assert (len(records), any(column(records, "x"))) == (500, False)


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_edge_chunks_that_were_left_unfiltered_are_not_unshuffled(source, compression, tiny_steps):
    library = ctypes.CDLL(h5py.h5p.__file__)  # h5py has no call for this, but is linked with HDF5
    values = np.arange(1000, 1250, dtype="i4")
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((100,))
    assert library.H5Pset_chunk_opts(ctypes.c_int64(properties.id), DONT_FILTER_PARTIAL_CHUNKS) >= 0
    with h5py.File(source, "w", libver="latest") as file:
        properties.set_shuffle()
        if compression:
            properties.set_deflate(1)
        space = h5py.h5s.create_simple(values.shape)
        h5py.Dataset(h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_INT32, space, properties))[:] = values
    with h5py.File(source) as file:
        assert file["x"].id.read_direct_chunk((200,))[1][:200] == values[200:].tobytes()
    assert column(read(source, "x=x"), "x") == values.tolist()
