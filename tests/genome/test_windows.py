"""Where windows lie, and how they are divided into splits."""

import json

import numpy as np
import pytest

import datapipe
from datapipe import dna
from tests.genome.files import bases_at, write_bed, write_bigwig, write_table
from tests.support import write_h5


def places(records):
    return [(record["chrom"].decode(), int(record["start"])) for record in records]


def leakage(cli, path):
    status, printed = cli("verify", path, "--leakage", "--json")
    assert status == 0, printed
    counts = ("overlapping_targets", "targets_inside_inputs", "overlapping_inputs")
    rows = json.loads(printed)["leakage"]
    return {(row["split"], row["other"]): [row[name] for name in counts] for row in rows}


def test_tiles_meet_and_avoid_runs_of_n_and_chromosomes_go_to_their_splits(make, genome):
    made = make(genome.fasta, "--length", 1200, "--crop", 100, "--assign", "test=chr2")
    assert made.records().schema.names == ["sequence", "chrom", "start", "end"]
    assert places(made.records()) == [("chr1", start) for start in (0, 1000, 2000, 3500, 4500, 5500, 6500)]
    assert places(made.records("test")) == [("chr2", start) for start in range(0, 5000, 1000)]
    assert "cover 12,000 of 13,921 bases; 500 are in runs of N" in made.printed


def test_folds_of_overlapping_tiles_leak_nothing_and_follow_the_seed(make, cli, genome):
    flags = ["--length", 100, "--stride", 30, "--folds", 3, "--assign", "test=chrM"]
    made = make(genome.fasta, *flags)
    splits = made.splits()
    assert list(splits) == ["fold0", "fold1", "fold2", "test"]
    assert "nothing leaks" in made.printed
    assert not any(map(any, leakage(cli, made.path).values()))
    assert places(make(genome.fasta, *flags, "--seed", 1).records("fold0")) != places(splits["fold0"])


def test_windows_are_centred_on_summits_or_middles_in_the_order_of_the_file(make, genome, tmp_path):
    peak = ["p", 0, ".", 1.5, 2.5, 3.5]
    rows = [
        ["chr2", 4900, 5003, *peak, 100],
        ["chr1", 100, 301, *peak, -1],
        ["chr2", 4900, 5003, *peak, 0],
        ["chrM", 3, 4],
        ["chr1", 500, 600, "gene", 0, "+", 500, 600, 0, 1, 100, 0],
    ]
    bed = write_bed(tmp_path / "peaks.bed", rows)
    made = make(genome.fasta, "--length", 51, "--crop", 5, "--intervals", bed, "--assign", "test=chrM")
    train = made.records()
    assert places(train) == [("chr2", 4980), ("chr1", 180), ("chr2", 4880), ("chr1", 530)]
    assert dna.decode(train[0]["sequence"]) == genome.chromosomes["chr2"][4975:] + "N" * 23
    assert dna.decode(made.records("test")[0]["sequence"]) == bases_at(genome.chromosomes["chrM"], -22, 29)
    assert train.source(3) == {"file": str(bed), "row": 4}


def test_the_fourth_column_names_splits_and_leakage_counts_three_kinds(make, cli, genome, tmp_path):
    starts = {"train": [1000, 2000], "test": [1099, 1100, 1149, 1150, 1199, 1200], "valid": [1950]}
    rows = [["chr2", start, start + 100, split] for split in starts for start in starts[split]]
    bed = write_bed(tmp_path / "w.bed", [*rows, ["chr1", 1000, 1100, "test"]])
    made = make(genome.fasta, "--length", 200, "--crop", 50, "--intervals", bed, "--split-by", "name")
    assert places(made.records("valid")) == [("chr2", 1950)]
    counts = leakage(cli, made.path)
    assert counts["test", "train"] == [1, 3, 5]
    assert counts["test", "valid"] == [0, 0, 0]
    assert counts["train", "all others"] == [2, 2, 2]
    assert "inputs of 8 windows overlap those of another split; so do the targets of 4." in made.printed


def test_leakage_counts_the_margins_that_jitter_shows(make, cli, genome, tmp_path):
    bed = write_bed(
        tmp_path / "w.bed", [["chr2", 0, 100, "a"], ["chr2", 119, 219, "b"], ["chr2", 239, 339, "c"]]
    )
    counts = leakage(
        cli,
        make(genome.fasta, "--length", 100, "--margin", 10, "--intervals", bed, "--split-by", "name").path,
    )
    assert (counts["a", "b"], counts["b", "c"]) == ([1, 1, 1], [0, 0, 0])


def test_a_holdout_is_refused_if_the_windows_of_any_source_all_overlap_by_a_base(cli, tmp_path):
    starts = np.arange(0, 2000, 50)
    for width, overlap in ((51, True), (50, False)):
        columns = {"chrom": ["chr1"] * len(starts), "start": starts, "end": starts + width}
        source = write_h5(tmp_path / "windows.h5", columns)
        fields = [f"--field={name}={name}" for name in columns]
        status, printed = cli(
            "gen", source, "-o", tmp_path / "out", "--overwrite", *fields, "--holdout", "valid=0.2"
        )
        assert (status, "chains of overlapping windows" in printed) == (int(overlap), overlap)


def test_a_plain_reverse_complement_and_jitter_keep_targets_on_their_bases(make, genome, tmp_path):
    files = stranded_tracks(genome, tmp_path)
    rows = [{"file": file, "sum_stat": "sum", "strand_pair": pair} for file, pair in zip(files, (1, 0))]
    flags = ["--length", 100, "--crop", 14, "--bin", 4, "--margin", 12]
    made = make(genome.fasta, *flags, "--tracks", write_table(tmp_path / "t.txt", rows))
    middles = {record["sequence"][12:-12].tobytes() for record in made.records()}
    transforms = datapipe.transforms
    for steps in (
        [],
        [transforms.ReverseComplement()],
        [transforms.Jitter(), transforms.ReverseComplement()],
    ):
        batch = next(iter(datapipe.numpy_batches(made.path, batching=64, transforms=steps)))
        covered = batch["sequence"][:, 14:-14].reshape(64, 18, 4)
        expected = np.stack([(covered == base).sum(axis=2) for base in dna.encode("AT")], axis=2)
        np.testing.assert_array_equal(batch["targets"], expected)
        assert all(row.tobytes() in middles for row in batch["sequence"]) == (not steps)


def stranded_tracks(genome, folder):
    """A pair that marks A on each strand, so that every window can be checked against its own sequence."""
    letters = {name: np.array(list(bases)) for name, bases in genome.chromosomes.items()}
    return [
        write_bigwig(
            folder / f"a.{strand}.bw", {name: 1.0 * (bases == letter) for name, bases in letters.items()}
        )
        for strand, letter in (("fwd", "A"), ("rev", "T"))
    ]


def test_a_window_on_the_minus_strand_is_stored_as_that_strand(make, cli, genome, tmp_path):
    files = stranded_tracks(genome, tmp_path)
    table = write_table(
        tmp_path / "t.txt",
        [{"file": file, "sum_stat": "sum", "strand_pair": pair} for file, pair in zip(files, (1, 0))],
    )
    bed = write_bed(tmp_path / "w.bed", [["chr2", 10, 30, "gene", 0, strand] for strand in "+-."])
    flags = ["--length", 40, "--crop", 10, "--bin", 4, "--margin", 8, "--tracks", table, "--intervals", bed]
    made = make(genome.fasta, *flags)
    plus, minus, none = records = made.records()
    forward = bases_at(genome.chromosomes["chr2"], -8, 48)
    assert dna.decode(plus["sequence"]) == dna.decode(none["sequence"]) == forward
    assert dna.decode(minus["sequence"]) == forward[::-1].translate(str.maketrans("ACGT", "TGCA"))
    assert records.column("strand").tolist() == [1, -1, 0]
    assert places(records) == [("chr2", 10)] * 3
    covered = records.column("sequence")[:, 10:-10].reshape(3, 9, 4, 1)
    np.testing.assert_array_equal(records.column("targets"), (covered == dna.encode("AT")).sum(axis=2))
    assert cli("verify", made.path, "--source")[0] == 0

    records = make(genome.fasta, *flags, "--ignore-strand").records()
    assert "strand" not in records.schema
    assert {dna.decode(ids) for ids in records.column("sequence")} == {forward}


def test_tracks_that_look_like_strands_are_never_turned_on_a_guess(make, refusal, genome, tmp_path):
    files = stranded_tracks(genome, tmp_path)
    bed = write_bed(tmp_path / "w.bed", [["chr2", 10, 30, "gene", 0, "-"]])
    doubt = "a.fwd and a.rev look like two strands"
    assert doubt in refusal(genome.fasta, "--length", 20, "--tracks", *files, "--intervals", bed, status=2)

    def turned(made, **options):
        turn = datapipe.transforms.ReverseComplement(probability=1, **options)
        return next(iter(datapipe.numpy_batches(made.path, batching=1, transforms=[turn])))

    made = make(genome.fasta, "--length", 900, "--tracks", *files)
    with pytest.raises(datapipe.UsageError, match=doubt):
        turned(made)
    batch = turned(made, strand_pairs={"targets": [1, 0]})
    np.testing.assert_array_equal(batch["targets"][..., 0], batch["sequence"] == dna.encode("A"))

    rows = [{"file": file, "sum_stat": "sum", "strand_pair": own} for own, file in enumerate(files)]
    batch = turned(make(genome.fasta, "--length", 900, "--tracks", write_table(tmp_path / "t.txt", rows)))
    np.testing.assert_array_equal(batch["targets"][..., 0], batch["sequence"] == dna.encode("T"))
