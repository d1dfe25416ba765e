"""Where windows lie, and how they are divided into splits."""

import itertools
import json

import numpy as np
import pytest

import datapipe
from datapipe import dna
from datapipe.sources.genome.coordinates.fasta import Locus
from datapipe.sources.genome.windows.shape import WindowShape
from datapipe.sources.genome.windows.split_scheme import UNDECIDED, SplitScheme
from datapipe.sources.genome.windows.tiling import tile
from tests.genome.files import bases_at, write_bed, write_bigwig, write_table
from tests.support import write_h5


def places(records):
    return [(record["chrom"].decode(), int(record["start"])) for record in records]


def bases_of(records):
    return {
        (record["chrom"], position)
        for record in records
        for position in range(record["start"], record["end"])
    }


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


@pytest.mark.parametrize("seed", range(30))
def test_splits_share_no_target_base_and_lose_none(seed):
    random = np.random.default_rng(seed)
    span, margin = int(random.integers(5, 60)), int(random.choice([0, 3, 40]))
    stride = int(random.choice([span, random.integers(1, span + 1)]))
    shape = WindowShape(span + 8, crop=4, margin=margin)
    contigs = [Locus(number, 17, int(random.integers(20, 4000))) for number in range(5)]
    scheme = (
        SplitScheme(folds=3, seed=seed) if seed % 2 else SplitScheme(holdout={"a": 0.1, "b": 0.3}, seed=seed)
    )

    def bases(windows, reach):
        starts = 10_000 * windows["chromosome"] + windows["start"]
        return set(np.unique(starts[:, None] + np.arange(-reach, span + reach)).tolist())

    whole = tile(contigs, shape, stride, SplitScheme(), np.zeros(5, int))
    windows = tile(contigs, shape, stride, scheme, np.full(5, UNDECIDED))
    parts = [bases(windows[windows["split"] == split], margin) for split in range(3)]
    assert all(first.isdisjoint(second) for first, second in itertools.combinations(parts, 2))
    assert set.union(*parts) == bases(whole, margin)
    shares = [len(part) / sum(map(len, parts)) for part in parts]
    np.testing.assert_allclose(shares, list(scheme.shares.values()), atol=0.05)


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


def test_a_holdout_keeps_overlapping_intervals_together_or_warns(make, genome, tmp_path):
    pairs = [
        ["chr2", start + shift, start + shift + 1] for start in range(100, 4900, 120) for shift in (0, 49)
    ]
    flags = ["--length", 50, "--holdout", "valid=0.25", "--intervals", write_bed(tmp_path / "w.bed", pairs)]
    made = make(genome.fasta, *flags)
    assert len(made.records("valid")) == 20
    assert bases_of(made.records("valid")).isdisjoint(bases_of(made.records()))
    write_bed(tmp_path / "w.bed", [["chr2", start, start + 1] for start in range(100, 4100, 20)])
    made = make(genome.fasta, *flags)
    assert len(made.records("valid")) == 50
    assert "Warning: the inputs of" in made.printed


def test_a_random_holdout_of_overlapping_windows_from_any_source_gets_a_warning(cli, tmp_path):
    starts = np.arange(0, 2000, 50)
    for width, warns in ((51, True), (50, False)):
        columns = {"chrom": ["chr1"] * len(starts), "start": starts, "end": starts + width}
        source = write_h5(tmp_path / "windows.h5", columns)
        fields = [f"--field={name}={name}" for name in columns]
        status, printed = cli(
            "gen", source, "-o", tmp_path / "out", "--overwrite", *fields, "--holdout", "valid=0.2"
        )
        assert status == 0
        assert ("40 windows of train overlap" in printed) == warns


def test_a_plain_reverse_complement_and_jitter_keep_targets_on_their_bases(make, genome, tmp_path):
    """The tracks mark A on each strand, so every batch can be checked against its own sequence."""
    letters = {name: np.array(list(bases)) for name, bases in genome.chromosomes.items()}
    rows = []
    for letter, pair in (("A", 1), ("T", 0)):
        track = write_bigwig(
            tmp_path / f"{letter}.bw", {name: 1.0 * (bases == letter) for name, bases in letters.items()}
        )
        rows.append({"file": track, "sum_stat": "sum", "strand_pair": pair})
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
