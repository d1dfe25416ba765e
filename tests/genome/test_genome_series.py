"""`datapipe genome` without `--length`, against the values that went into the files, and against stored windows."""

import numpy as np
import pytest

import datapipe
from datapipe import UsageError, dna
from datapipe.format.manifest import read_manifest
from datapipe.format.series import read_layout
from tests.genome.files import random_bases, write_bed, write_bigwig, write_fasta, write_table

pytestmark = pytest.mark.usefixtures("without_beam")


def layout_of(folder):
    return read_layout(str(folder), read_manifest(str(folder)))


def whole_chromosomes(folder):
    """The sequence and the targets of each, put together from the records of all splits."""
    layout = layout_of(folder)
    pieces = [
        (place, record)
        for split in layout.steps_by_split()
        for place, record in zip(
            layout.pieces(split).tolist(), datapipe.open_records(folder, split), strict=True
        )
    ]
    pieces.sort(key=lambda piece: piece[0])
    for number, name in enumerate(layout.names):
        bases, targets = "", []
        for (series, start, *_), record in pieces:
            if series == number:  # a bin that two stretches share is stored with both
                bases = bases[:start] + dna.decode(record["sequence"])
                targets[start // layout.bin :] = record.get("targets", ())
        yield name, bases, np.array(targets)


@pytest.mark.parametrize("bin", [1, 7])
def test_every_base_and_bin_is_stored_up_to_the_ends_whatever_the_splits(make, genome, cli, bin):
    made = make(genome.fasta, "--tracks", *genome.bigwigs, "--bin", bin, "--folds", 3)
    for name, bases, targets in whole_chromosomes(made.path):
        assert bases == genome.chromosomes[name]
        per_base = np.nan_to_num(np.stack([values[name] for values in genome.coverage], 1).astype(float))
        np.testing.assert_allclose(
            targets, np.add.reduceat(per_base, np.arange(0, len(bases), bin)), rtol=1e-6
        )
    assert layout_of(made.path).gaps == [[0, 3000, 3500]]
    status, printed = cli("verify", made.path, "--source", "--leakage")
    assert status == 0
    assert "No window shares a base" in printed


@pytest.mark.parametrize("seed", range(4))
def test_windows_equal_those_that_are_stored_with_the_same_options(cli, genome, tmp_path, seed):
    """The run of N ends on a whole bin, and with bins of 1 so does every interval."""
    random = np.random.default_rng(seed)
    bin = [1, 4, 10, 1][seed]
    crop, margin, span, stride = (
        int(random.integers(*limits)) for limits in [(0, 30), (0, 4), (5, 30), (3, 40)]
    )
    shape = {"length": span * bin + 2 * crop, "crop": crop, "margin": margin * bin, "stride": stride * bin}
    if seed == 3:
        starts = random.integers(0, 4990, 200)
        rows = [(f"chr{start % 2 + 1}", start, start + 9, "p", 0, "+-."[start % 3]) for start in starts]
        shape["intervals"] = write_bed(tmp_path / "peaks.bed", rows)
        del shape["stride"]
    table = [
        {"file": file, "sum_stat": "sum_sqrt", "strand_pair": 1 - n} for n, file in enumerate(genome.bigwigs)
    ]
    common = [genome.fasta, "--tracks", write_table(tmp_path / "t.txt", table), "--bin", bin, "--seed", seed]
    common += ["--holdout", "valid=0.4", "--assign", "test=chrM"] if seed < 3 else ["--folds", 2]
    common += ["--scaling", ["exact", "baskerville", "borzoi"][seed % 3], "--decimals", 2]
    assert cli("genome", *common, "-o", tmp_path / "series")[0] == 0
    assert (
        cli("genome", *common, "-o", tmp_path / "stored", *(f"--{k}={v}" for k, v in shape.items()))[0] == 0
    )
    for split in read_manifest(str(tmp_path / "stored")).splits:
        stored = datapipe.open_records(tmp_path / "stored", split)
        cut = datapipe.open_records(tmp_path / "series", split).windows(**shape)
        for name in stored.schema.names:
            np.testing.assert_array_equal(cut.column(name), stored.column(name))


def test_chromosomes_without_measurements_or_a_split_are_stored_and_get_no_windows(make, refusal, tmp_path):
    random = np.random.default_rng(0)
    chromosomes = {
        "chr1": random_bases(random, 900),
        "chr1_x_alt": "ACGT" * 25,
        "chr2": "G" * 100,
        "none": "",
    }
    fasta = write_fasta(tmp_path / "g.fa", chromosomes)
    track = write_bigwig(tmp_path / "t.bw", {"chr1": np.ones(900), "chr1_x_alt": np.ones(100)})
    made = make(fasta, "--tracks", track, "--holdout", "valid=0.3")
    assert "A track lacks chr2" in made.printed
    assert "chr1_x_alt will have no windows" in made.printed
    found = {name: (bases, targets) for name, bases, targets in whole_chromosomes(made.path)}
    assert {name: bases for name, (bases, _) in found.items()} == chromosomes
    assert np.isnan(found["chr2"][1]).all()
    assert set(made.records(["train", "valid"]).windows(10).column("chrom")) == {"chr1"}
    assert "The split test would be empty" in refusal(fasta, "--tracks", track, "--assign", "test=chr2")

    made = make(fasta, "--tracks", track, "--missing-as-zero", "--assign", "test=chr2")
    assert made.records("test").windows(10).column("targets").tolist() == [[[0]] * 10] * 10


@pytest.mark.parametrize(
    "flags", [["--crop", 5], ["--intervals", "a.bed"], ["--blacklist", "a.bed"], ["--unmappable-share", 0.1]]
)
def test_options_of_windows_need_a_length(refusal, genome, flags):
    assert f"{flags[0]} concerns windows" in refusal(genome.fasta, *flags, status=2)


def test_pieces_are_larger_where_each_must_be_inflated(cli, genome, tmp_path):
    for name, flags, piece in (("plain", ["--no-compress"], 1024), ("compressed", [], 4096)):
        assert (
            cli("genome", genome.fasta, "-o", tmp_path / name, "--tracks", genome.bigwigs[0], *flags)[0] == 0
        )
        assert layout_of(tmp_path / name).piece == piece  # at 5 bytes a base, the first with 4 KiB and 16 KiB


def test_nothing_is_appended_to_a_whole_genome(make, genome, cli):
    made = make(genome.fasta)
    assert "records.join" in cli("genome", genome.fasta, "-o", made.path, "--append")[1]
    assert "records.windows" in cli("genome", genome.fasta, "-o", made.path, "--append", "--length", 9)[1]
    with pytest.raises(UsageError, match="holds a whole genome"):
        datapipe.write({"sequence": "ACGT"}, made.path, append=True)


def test_windows_of_one_genome_are_not_mixed_across_its_held_out_parts(cli, genome, tmp_path):
    for name in ("chr1", "chr2"):
        assert cli("genome", genome.fasta, "-o", tmp_path / name, "--assign", f"test={name}")[0] == 0
    first, second = (datapipe.open_records(tmp_path / name) for name in ("chr1", "chr2"))
    with pytest.raises(UsageError, match="would leak"):
        datapipe.mix([first.windows(100), second.windows(100)])
    with pytest.raises(UsageError, match="would leak"):
        datapipe.mix([first, second]).windows(100)
    assert "at least one base" in cli("verify", tmp_path / "chr1", tmp_path / "chr2", "--leakage")[1]
