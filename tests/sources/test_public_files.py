"""The right values are those published with the files."""

import gzip

import h5py
import numpy as np
import pytest

import datapipe
from datapipe import dna
from tests.support import assert_rows_equal, column


@pytest.fixture
def public(shared, tmp_path):
    def convert(name, *fields, split="train"):
        summary = datapipe.convert(shared(name), tmp_path / "out", fields, overwrite=True, quiet=True)
        return datapipe.open_records(tmp_path / "out", split), summary

    return convert


def best_positions(records):
    lengths = np.array(datapipe.Buckets.fit(records.lengths, top_up=False).lengths)
    return lengths[np.searchsorted(lengths, records.lengths)].sum()


@pytest.mark.slow
def test_nanopore_reads_come_back_in_8_shapes(tf, public, shared, tmp_path):
    records, _ = public("nanopore_reads.h5")
    with h5py.File(shared("nanopore_reads.h5")) as file:
        expected = list(zip(file["sequence"].asstr(), file["mean_quality"]))
    found, shapes, positions = {}, set(), 0
    for batch in datapipe.load(
        tmp_path / "out", batching=datapipe.Buckets.fit(records.lengths, top_up=False)
    ).as_numpy_iterator():
        real = batch["row_mask"]
        found.update(
            zip(
                batch["record_id"][real],
                zip(dna.decode(batch["sequence"][real]), batch["mean_quality"][real]),
            )
        )
        shapes.add(batch["sequence"].shape)
        positions += batch["sequence"][real].size
    assert [found[row] for row in range(4000)] == expected
    assert (len(shapes), positions, records.lengths.sum()) == (8, 2_151_736, 1_798_723)


def test_nanopore_fastq(public, shared):
    records, _ = public("nanopore_short_reads.fq.gz")
    lines = gzip.decompress(shared("nanopore_short_reads.fq.gz").read_bytes()).splitlines()
    assert [dna.decode(ids).encode() for ids in column(records, "sequence")] == lines[1::4]
    assert [b"@" + name for name in column(records, "name")] == lines[::4]
    assert [(scores + 33).tobytes() for scores in column(records, "quality")] == lines[3::4]
    assert (len(records), best_positions(records)) == (4000, 2_151_736)


def test_helixer(public, shared):
    records, _ = public("helixer_mini.h5", "x=data/X,dna=CATG,trim", "y=data/y,follows=x")
    bases = np.concatenate(column(records, "x"))
    assert (len(records), len(bases), (bases == 5).sum()) == (30, 524_194, 626)
    assert dna.decode(records[0]["x"]).startswith("CCCTAAACCCTAAA")
    with h5py.File(shared("helixer_mini.h5")) as file:
        assert_rows_equal(column(records, "y"), [y[:n] for y, n in zip(file["data/y"], records.lengths)])


def test_eugene(public):
    records, _ = public(
        "eugene_random1000.h5sd", "s=seqs,dna", "a=ohe_seqs,dna=ACGT", "b=ohe_rev_seqs,dna=ACGT"
    )
    assert len(records) == 1000
    assert_rows_equal(column(records, "a"), column(records, "s"))
    assert_rows_equal(column(records, "b"), [5 - ids[::-1] for ids in column(records, "s")])


def test_basenji(public):
    records, _ = public("basenji_rfx6.h5", "x=seqs_1hot,dna=ACGT")
    assert np.bincount(records[0]["x"]).tolist() == [0, 82_879, 47_515, 47_743, 84_007]


@pytest.mark.parametrize(("split", "count"), [("train", 1437), ("test", 360)])
def test_digits(public, shared, split, count):
    records, _ = public("digits.h5", split=split)
    assert len(records) == count
    with h5py.File(shared("digits.h5")) as file:
        for name in ("image", "label"):
            np.testing.assert_array_equal(np.stack(column(records, name)), file[split][name][:], strict=True)


def test_kipoi(public, shared):
    records, _ = public("kipoi_tal1_grads.hdf5")
    with h5py.File(shared("kipoi_tal1_grads.hdf5")) as file:
        assert_rows_equal(column(records, "grads"), file["grads"][:20])
        assert column(records, "chr") == file["metadata/ranges/chr"][:].tolist()
    with pytest.raises(datapipe.DataError, match="neither one-hot nor N"):
        public("kipoi_tal1_grads.hdf5", "g=grads,dna=ACGT")


@pytest.mark.parametrize("name", ["nanopore_multi_gzip.fast5", "nanopore_multi_vbz.fast5"])
def test_fast5(public, name):
    records, _ = public(name)
    signal = np.concatenate(column(records, "Signal"))
    assert (len(records), len(signal), signal.sum(dtype=np.int64)) == (10, 1_548_931, 586_316_216)
    assert [f"read_{read.decode()}" for read in column(records, "read_id")] == [
        records.source(i)["group"] for i in range(10)
    ]


def test_tenx(public):
    records, _ = public("tenx_v3_matrix.h5")
    values = np.concatenate(column(records, "data"))
    assert (len(records), len(values), values.sum()) == (1107, 23_866, 41_549)
    assert records.schema.names == ["barcodes", "data", "indices"]


def test_pytables_vlarray(public):
    records, _ = public("pytables_vlarray.h5")
    assert_rows_equal(column(records, "vlarray1"), [[5, 6], [5, 6, 7], [5, 6, 9, 8]])


def test_big_endian_compound(public, shared):
    records, _ = public("bigendian_compound.h5")
    assert records[0]["d_name"][0].tolist() == list(range(10))
    with h5py.File(shared("bigendian_compound.h5")) as file:
        table = file["CompoundChunked"][:]
    for name in table.dtype.names:
        assert_rows_equal(column(records, name), table[name])


def test_mirbase(public):
    records, summary = public("mirbase_hairpin.fa.gz")
    bases = np.concatenate(column(records, "sequence"))
    assert (len(records), len(bases), (bases == 5).sum()) == (28_645, 2_949_871, 255 + 76)
    assert summary["changes"] == {"sequence": {"ambiguity codes stored as N": 76}}
    assert best_positions(records) == 3_427_928


def test_softmasked_genome(public, shared):
    records, _ = public("genome_softmasked.fa")
    assert records.lengths.tolist() == [1_111_570]
    assert (
        dna.decode(records[0]["sequence"])
        == "".join(shared("genome_softmasked.fa").read_text().split("\n")[1:]).upper()
    )
