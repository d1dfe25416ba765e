"""The options that say where records lie, and those that change their values."""

import h5py
import numpy as np
import pytest

import datapipe
from datapipe import DataError, UsageError, dna
from datapipe.sources.syntax import parse_field
from tests.sources.direct import read
from tests.support import assert_rows_equal, column, convert

RANDOM = np.random.default_rng(0)


def test_each_row_of_each_block_is_a_record_and_the_rest_is_repeated(write, tiny_steps):
    blocks = {2: RANDOM.random((70, 3, 2)), 10: RANDOM.random((45, 5, 2)), 3: np.zeros((0, 4, 2))}
    items = {f"m{n}/xyz": xyz for n, xyz in blocks.items()}
    items |= {f"m{n}/z": np.arange(xyz.shape[1]) for n, xyz in blocks.items()}
    items |= {f"m{n}@charge": n for n in blocks} | {"weight": np.arange(115)}
    records = read(write(items), "x=m*/xyz,rows", "z=m*/z,follows=x", "q=m*@charge", "w=weight")
    assert_rows_equal(column(records, "x"), [*blocks[2], *blocks[10]])
    assert_rows_equal(column(records, "z"), [range(3)] * 70 + [range(5)] * 45)
    assert (column(records, "q"), column(records, "w")) == ([2] * 70 + [10] * 45, list(range(115)))
    assert records.schema["x"].shape == (None, 2)


def test_blocks_of_unequal_rows_are_refused(write):
    source = write({"X0": np.ones((3, 2)), "X1": np.ones((2, 2)), "Y0": np.ones(3), "Y1": np.ones(3)})
    with pytest.raises(DataError, match="/X1 has 2, /Y1 has 3"):
        read(source, "x=X*,rows", "y=Y*,rows")


def test_a_bad_row_is_named_within_its_block(write):
    source = write({"b0": [1, 2], "b1": [3, 300]})
    with pytest.raises(DataError, match=r"row 3 \(row 1 of b1\): 300 does not fit uint8"):
        read(source, "x=b*,rows,dtype=uint8")


def test_a_whole_file_is_one_record(write):
    images = [RANDOM.random((height, 4)) for height in (3, 5)]
    sources = [write({"image": image, "y": n}, f"{n}.h5") for n, image in enumerate(images)]
    records = read(sources, "x=image,whole", "y=y")
    assert_rows_equal(column(records, "x"), images)
    assert column(records, "y") == [0, 1]


@pytest.mark.parametrize("lengths", ["n", "table[:,1]", "row"])
def test_lengths_cut_values_that_lie_back_to_back(write, tiny_steps, lengths):
    counts = np.array([150, 0, 250, 200])
    values = RANDOM.random((600, 2))
    source = write(
        {"x": values, "n": counts, "table": np.stack([counts + 1, counts], 1), "row": counts[None] * 1.0}
    )
    assert_rows_equal(column(read(source, f"x=x,lengths={lengths}"), "x"), np.split(values, [150, 150, 400]))


def test_lengths_cut_the_padding_off_rows(write):
    source = write({"x": np.array([[1, 2, -1], [3, -1, -1], [4, 5, 6]]), "n": [2, 1, 3], "long": [2, 4, 1]})
    assert_rows_equal(column(read(source, "x=x,lengths=n"), "x"), [[1, 2], [3], [4, 5, 6]])
    with pytest.raises(DataError, match="lengths in /long add up to 7"):
        read(source, "x=x,lengths=long")


@pytest.mark.parametrize("lengths", [[4, -1], [1.5, 1.5]])
def test_lengths_must_be_counts(write, lengths):
    with pytest.raises(DataError, match="cannot be cut by /n"):
        read(write({"x": np.ones(3), "n": lengths}), "x=x,lengths=n")


def test_padding_gives_files_one_size_and_keeps_the_true_ones(write):
    stacks = [RANDOM.random((2, *shape)) + 1 for shape in ((2, 3, 4), (3, 3, 2))]
    sources = [write({"k": stack}, f"{n}.h5") for n, stack in enumerate(stacks)]
    with pytest.raises(DataError, match="-f k=k,pad=3x3x4"):
        read(sources, "k=k")
    records = read(sources, "k=k,pad=3x3x4")
    for record, image in zip(records, [*stacks[0], *stacks[1]], strict=True):
        assert record["k_shape"].tolist() == list(image.shape)
        np.testing.assert_array_equal(record["k"][tuple(map(slice, image.shape))], image)
        assert (record["k"].shape, np.count_nonzero(record["k"])) == ((3, 3, 4), image.size)


def test_images_of_several_sizes_are_told_to_pad_and_never_to_skip(write):
    source = write({f"img{n}": np.ones((2 + n, 5 - n, 3)) for n in range(3)})
    with pytest.raises(DataError, match="pad=4x5x3") as error:
        read(source, "x=img*")
    assert "skip" not in str(error.value)
    assert_rows_equal(column(read(source, "x=img*,pad=4x5x3"), "x_shape"), [[2, 5, 3], [3, 4, 3], [4, 3, 3]])
    with pytest.raises(DataError, match="beyond the padded size"):
        read(source, "x=img*,pad=3x5x3")


def test_physical_values_use_the_packing_of_each_file(write):
    stored = np.array([[100, -32767], [0, 1]], "i2")
    sources = [
        write(
            {"t": stored, "t@scale_factor": scale, "t@add_offset": offset, "t@_FillValue": np.int16(-32767)},
            name,
        )
        for name, scale, offset in (("jan.nc", 0.5, 270.0), ("jul.nc", 0.25, 295.0))
    ]
    expected = np.array([[320, np.nan], [270, 270.5], [320, np.nan], [295, 295.25]], "f4")
    np.testing.assert_array_equal(np.stack(column(read(sources, "t=t,physical"), "t")), expected, strict=True)
    carried = read(sources, "t=t", "scale=t@scale_factor", "offset=t@add_offset")
    assert column(carried, "scale") == [0.5, 0.5, 0.25, 0.25]


def test_signed_bytes_that_stand_for_unsigned_ones_are_physical_as_unsigned(write):
    source = write({"t": np.array([-2, -1, 3], "i1"), "t@_Unsigned": "true", "t@_FillValue": np.int8(-1)})
    np.testing.assert_array_equal(column(read(source, "t=t,physical"), "t"), [254, np.nan, 3])


def test_packed_bits_are_unpacked(write):
    text = ["ACGTNACGTTA", "TTTTNNGCAAC"]
    hot, targets = dna.one_hot(dna.encode(text)), RANDOM.integers(0, 2, (2, 11))
    hot[hot.sum(axis=2) == 0] = 0.25  # Selene's N, which is packed as four ones
    packed = {"s": np.packbits(hot > 0, axis=1), "s_length": 11, "y": np.packbits(targets, axis=1)}
    records = read(write(packed), "s=s,bits=11,dna=ACGT", "y=y,bits=11")
    assert [dna.decode(ids) for ids in column(records, "s")] == text
    assert_rows_equal(column(records, "y"), targets)
    with pytest.raises(DataError, match="-f s=s,dna=ACGT,bits=11"):
        read(write(packed), "s=s,dna=ACGT")


def test_protein_and_other_alphabets_are_ids_from_one(write):
    source = write({"p": [b"ACDy", b"WBZ*"], "ss": [b"HHEC", b"CCQE"]})
    records = read(source, "p=p,protein")
    assert_rows_equal(column(records, "p"), [[1, 2, 3, 20], [19, 21, 21, 21]])
    assert records.changes == {("p", "other letters stored as X"): 2, ("p", "gaps and stops stored as X"): 1}
    with pytest.raises(DataError, match="row 1: 'Q' at position 2 is not in the alphabet HEC"):
        read(source, "s=ss,alphabet=HEC")
    assert_rows_equal(column(read(source, "s=ss,alphabet=HECQ"), "s"), [[1, 1, 2, 3], [3, 3, 4, 2]])


def test_protein_is_bucketed_and_packed(tmp_path):
    (tmp_path / "p.fa").write_text("".join(f">p{n}\n{'MKVLE' * n}\n" for n in range(1, 9)))
    records = convert(tmp_path / "p.fa", "p=sequence,protein")
    assert records.lengths.tolist() == list(range(5, 45, 5))
    for batching in (datapipe.Buckets.fit(records.lengths), datapipe.Packing(64, 2)):
        batches = datapipe.numpy_batches(records, batching=batching)
        assert sum(np.count_nonzero(batch["p"]) for batch in batches) == 180


def test_a_follower_may_cover_only_the_middle(write):
    source = write({"s": np.ones((2, 16)), "y": np.ones((2, 2)), "v": [np.ones(n) for n in (12, 16)]})
    with pytest.raises(DataError, match="write crop=4"):
        read(source, "s=s", "y=y,follows=s,bin=4")
    assert read(source, "s=s", "y=y,follows=s,bin=4,crop=4").schema["y"].crop == 4
    assert [len(y) for y in column(read(source, "v=v", "y=y,follows=v,bin=4,crop=4"), "y")] == [1, 2]


def test_matlab_cells_give_vectors_and_strings(tmp_path):
    with h5py.File(tmp_path / "cells.mat", "w", userblock_size=512) as file:
        values = [np.arange(5.0)[:, None], np.arange(3.0)[None], np.zeros(2, "u8")]
        values += [np.array([list(map(ord, word))], "u2").T for word in ("one", "twö", "x")]
        cells = [file.create_dataset(f"#refs#/{n}", data=value) for n, value in enumerate(values)]
        cells[2].attrs["MATLAB_empty"] = 1
        for cell in cells[3:]:
            cell.attrs["MATLAB_class"] = np.bytes_("char")
        for name, own in (("signals", cells[:3]), ("names", cells[3:])):
            file.create_dataset(name, data=[[cell.ref] for cell in own], dtype=h5py.ref_dtype)
    records = read(tmp_path / "cells.mat")
    assert_rows_equal(column(records, "signals"), [range(5), range(3), []])
    assert column(records, "names") == [b"one", "twö".encode(), b"x"]


def test_opaque_bytes_keep_their_trailing_zeros(write):
    images = [b"\xff\xd8\0jpeg\0\0", b"\0png"]
    assert (
        column(read(write({f"img_{n}": np.void(image) for n, image in enumerate(images)}), "x=img_*"), "x")
        == images
    )


def test_two_stars_reach_keys_that_hold_a_slash(write):
    source = write({"a": [1], "b/2-50": [2], "b/60-90": [3], "c/d/e": [4]})
    assert_rows_equal(column(read(source, "x=**"), "x"), [[1], [2], [3], [4]])
    with pytest.raises(DataError, match=r"write \*\* if keys hold a slash"):
        read(source, "x=*")


def test_groups_are_paired_with_rows_by_a_list_of_their_names(write):
    names = sorted(f"s{n}" for n in range(12))  # h5py's order, in which s10 comes before s2
    items = {f"samples/{name}": [int(name[1:])] for name in names}
    records = read(
        write(items | {"names": names, "y": [int(name[1:]) for name in names]}), "x=samples/*", "y=y"
    )
    assert [int(x[0]) for x in column(records, "x")] == column(records, "y")


def test_a_matrix_stored_by_column_is_read_by_row_in_bands(write, tiny_steps):
    matrix = RANDOM.integers(1, 9, (90, 30)) * (RANDOM.random((90, 30)) < 0.3)
    genes, cells = np.nonzero(matrix.T)
    starts = np.searchsorted(genes, np.arange(31))
    source = write(
        {"X/data": matrix[cells, genes], "X/indices": cells, "X/indptr": starts, "X@shape": [90, 30]}
    )
    records = read(source, "v=X/data,offsets=X/indptr,axis=1", "g=X/indices,offsets=X/indptr,axis=1")
    assert_rows_equal(column(records, "g"), [np.flatnonzero(row) for row in matrix])
    assert_rows_equal(column(records, "v"), [row[row > 0] for row in matrix])


@pytest.mark.parametrize(
    "text",
    [
        r"x=a\,b/*@c,column=d\,e,rows,axis=1,bits=4,shape=-1x4,dna=ACGT,trim",
        "x=a,lengths=b[:,2],physical,dtype=float16,pad=2x3,follows=s,bin=2,crop=4",
        r"x=a,whole,alphabet=A\,B",
    ],
)
def test_a_field_is_written_as_it_is_parsed(text):
    assert parse_field(text).render() == text


@pytest.mark.parametrize(
    "options",
    ["rows,whole", "dna,protein", "crop=2", "pad=0", "bits=0", "alphabet=AA", "offsets=a,lengths=b"],
)
def test_options_that_cannot_hold_together_are_refused(options):
    with pytest.raises(UsageError, match="In the field"):
        parse_field(f"x=x,{options}")
