"""A genome's splits belong to the genome: all its datasets, appends and mixtures agree on them."""

import json
from dataclasses import replace

import numpy as np
import pytest

import datapipe
from datapipe.format.assembly import Assembly
from datapipe.format.manifest import read_manifest
from datapipe.format.schema import Schema
from datapipe.format.windows import NO_SPLIT, splits_holding
from datapipe.sources.genome.splits import SplitScheme
from tests.genome.files import random_bases, write_bed, write_fasta

SHAPE = ["--length", 100, "--crop", 20, "--margin", 10]
HUMAN = {"chr1": 248_956_422, "chr8": 145_138_636, "chr21": 46_709_983, "chrM": 16_569}


def assembly_of(lengths):
    return Assembly("g.fa", tuple(lengths), tuple(lengths.values()))


def named_stretches(scheme, lengths):
    return sorted((list(lengths)[row[0]], *row[1:]) for row in scheme.divide(assembly_of(lengths)).tolist())


@pytest.mark.parametrize("seed", range(20))
def test_stretches_give_each_base_one_split_and_each_split_its_share(seed):
    random = np.random.default_rng(seed)
    lengths = {f"c{number}": int(10 ** random.uniform(1, 5.7)) for number in range(random.integers(1, 12))}
    assembly = assembly_of(lengths)
    scheme = (
        SplitScheme(folds=3, seed=seed) if seed % 2 else SplitScheme(holdout={"a": 0.1, "b": 0.3}, seed=seed)
    )
    stretches = scheme.divide(assembly)
    bases = [np.full(length, NO_SPLIT) for length in lengths.values()]
    for chromosome, start, end, split in stretches.tolist():
        assert (bases[chromosome][start:end] == NO_SPLIT).all()
        bases[chromosome][start:end] = split
    wanted = sum(lengths.values()) * np.array(list(scheme.shares.values()))
    np.testing.assert_allclose(np.bincount(np.concatenate(bases)), wanted, atol=len(lengths) + 1)

    near = random.choice(stretches, 300)
    starts = np.where(random.random(300) < 0.5, near["start"], near["end"]) + random.integers(-8, 1, 300)
    found = splits_holding(stretches, assembly.offsets, near["series"], starts, starts + 9)
    for chromosome, start, split in zip(near["series"], starts, found):
        inside = set(bases[chromosome][max(start, 0) : start + 9].tolist())
        if inside:
            assert split == (inside.pop() if len(inside) == 1 else NO_SPLIT)


def test_long_chromosomes_are_divided_alike_whatever_else_the_file_has_and_however_it_spells_them():
    scheme = SplitScheme(holdout={"valid": 0.05, "test": 0.1})
    stretches = [stretch for stretch in named_stretches(scheme, HUMAN) if stretch[0] != "chrM"]
    other = {"KI270302.1": 2274, "21": HUMAN["chr21"], "8": HUMAN["chr8"], "1": HUMAN["chr1"]}
    assert [(f"chr{name}", *rest) for name, *rest in named_stretches(scheme, other)[:12]] == stretches
    assert named_stretches(SplitScheme(holdout=scheme.holdout, seed=1), HUMAN)[:12] != stretches


def test_the_draw_stays_as_stored_datasets_have_it():
    stretches = named_stretches(SplitScheme(holdout={"test": 0.1}), HUMAN)
    assert [stretch[:3] for stretch in stretches if stretch[3] == 1] == [
        ("chr1", 176969493, 201865135),
        ("chr21", 12089446, 16760444),
        ("chr8", 18527542, 33041406),
        ("chrM", 3882, 5539),
    ]


def test_a_contig_goes_with_its_chromosome_or_is_left_out_if_that_is_divided(make, refusal, tmp_path):
    random = np.random.default_rng(0)
    chr8 = random_bases(random, 2000)
    copies = dict.fromkeys(
        ["chr8_KI270821v1_alt", "chr8_KZ208915v1_fix", "CHR_HSCHR8_1_CTG1"], chr8[500:1500]
    )
    fasta = write_fasta(tmp_path / "g.fa", {**copies, "chr1": random_bases(random, 2000), "chr8": chr8})
    made = make(fasta, "--length", 100, "--assign", "test=chr8")
    assert (set(made.records().column("chrom")), len(made.records("test"))) == ({b"chr1"}, 50)
    made = make(fasta, "--length", 100, "--assign", "test=chr1", "--folds", 2)
    assert set(made.records(["fold0", "fold1"]).column("chrom")) == {b"chr8"}
    assert "Left out 30 windows on chr8_KI270821v1_alt" in made.printed
    assert "belongs to chr8" in refusal(
        fasta, "--length", 100, "--assign", "test=chr8_KI270821v1_alt", status=2
    )


@pytest.fixture
def convert(cli, genome, tmp_path):
    """Makes or adds to the dataset of this name."""

    def run(name, *flags, fasta=genome.fasta, status=0):
        found, printed = cli("genome", fasta, "-o", tmp_path / name, "--workers", 1, *flags)
        assert found == status, printed
        return printed

    return run


def peaks(path, seed):
    starts = np.random.default_rng(seed).integers(0, 5000, 150)
    return write_bed(path, [[("chr1", "chr2")[n % 2], start, start + 1] for n, start in enumerate(starts)])


def input_bases(*folders):
    """The bases that each split's windows of `SHAPE` show to a model."""
    bases = {}
    for folder in folders:
        for split in read_manifest(str(folder)).splits:
            for record in datapipe.open_records(folder, split):
                shown = range(record["start"] - 30, record["end"] + 30)
                bases.setdefault(split, set()).update((record["chrom"], position) for position in shown)
    return bases


def are_apart(bases):
    return sum(map(len, bases.values())) == len(set.union(*bases.values()))


@pytest.mark.parametrize("splits", ["--holdout test=0.2,valid=0.1 --seed 3", "--folds 3 --assign test=chrM"])
def test_tiles_intervals_and_appends_of_one_genome_share_no_base_between_splits(
    convert, cli, tmp_path, splits
):
    printed = convert("tiles", *SHAPE, "--stride", 25, *splits.split())
    folders = [tmp_path / "tiles", tmp_path / "peaks"]
    first = write_bed(tmp_path / "a.bed", [["chrM", 400, 401]])
    first.write_text(first.read_text() + peaks(tmp_path / "more.bed", 0).read_text())
    convert("peaks", *SHAPE, "--intervals", first, *splits.split())
    assert "As in the dataset" in convert(
        "peaks", *SHAPE, "--intervals", peaks(tmp_path / "b.bed", 1), "--append"
    )
    convert("peaks", *SHAPE, "--intervals", write_bed(tmp_path / "c.bed", [["chrM", 9, 10]]), "--append")
    bases = input_bases(*folders)
    assert len(bases) == (4 if "folds" in splits else 3)
    assert are_apart(bases)
    assert "nothing leaks" in printed
    kept = sum(split.records for split in read_manifest(str(folders[0])).splits.values())
    assert f"Left out {529 - kept} of 529 windows, whose inputs reach across" in printed
    status, printed = cli("verify", *folders, "--leakage", "--source")
    assert status == 0
    assert "No window shares a base" in printed
    both = datapipe.mix([datapipe.open_records(folder, next(iter(bases))) for folder in folders])
    assert set(next(iter(datapipe.numpy_batches(both, batching=len(both))))["dataset_id"]) == {0, 1}


def test_an_append_cannot_move_a_place_to_another_split(convert, tmp_path):
    convert("drawn", *SHAPE, "--intervals", peaks(tmp_path / "a.bed", 0), "--holdout", "test=0.2")
    more = [*SHAPE, "--append", "--intervals", peaks(tmp_path / "b.bed", 1)]
    assert "made with --holdout test=0.2 --seed 0" in convert(
        "drawn", *more, "--holdout", "test=0.5", status=2
    )
    convert("drawn", *more, "--holdout", "test=0.2", "--seed", 5)
    assert are_apart(input_bases(tmp_path / "drawn"))

    named = write_bed(tmp_path / "named.bed", [["chr1", 100, 160, "train"], ["chr2", 0, 5000, "test"]])
    convert("named", *SHAPE, "--intervals", named, "--split-by", "name")
    near = write_bed(tmp_path / "near.bed", [["chr2", 2600, 2601]])
    printed = convert("named", *SHAPE, "--append", "--intervals", near, status=1)
    assert "1 new window of other splits would overlap the dataset's split test" in printed
    assert "nothing leaks" not in printed


def test_leakage_is_counted_across_datasets_of_one_genome(convert, cli, genome, tmp_path):
    other = {name: bases[::-1] for name, bases in genome.chromosomes.items()}
    convert("a", "--length", 1000, "--assign", "test=chr2")
    convert("b", "--length", 1000)
    convert("c", "--length", 1000, fasta=write_fasta(tmp_path / "other.fa", other))
    for name, overlapping in (("b", 5), ("c", 0)):
        status, printed = cli("verify", tmp_path / "a", tmp_path / name, "--leakage", "--json")
        rows = {row["split"]: row for row in json.loads(printed)["leakage"]}
        assert (status, rows["test"]["windows"], rows["test"]["overlapping_targets"]) == (0, 5, overlapping)


def test_a_mixture_that_would_train_on_a_parts_held_out_stretches_is_refused(convert, genome, tmp_path):
    bed = write_bed(tmp_path / "a.bed", [["chr1", 100, 200], ["chr2", 4900, 5000]])
    convert("peaks", "--length", 100, "--intervals", bed, "--assign", "test=chr2")
    respelled = {name.removeprefix("chr"): bases for name, bases in genome.chromosomes.items()}
    convert("tiles", "--length", 100, "--stride", 1000, fasta=write_fasta(tmp_path / "copy.fa", respelled))
    with pytest.raises(
        datapipe.UsageError, match=r"5 of the 14 windows of .*tiles \(train\) .* holds out as test"
    ):
        datapipe.mix([tmp_path / "peaks", tmp_path / "tiles"])
    tiles = datapipe.open_records(tmp_path / "tiles")
    assert len(datapipe.mix([tmp_path / "peaks", tiles.select(tiles.column("chrom") != b"2")])) == 10
    assert len(datapipe.mix([datapipe.open_records(tmp_path / "peaks", ["train", "test"]), tiles])) == 16

    other = {name: bases[::-1] for name, bases in genome.chromosomes.items()}
    convert("species", "--length", 100, "--stride", 1000, fasta=write_fasta(tmp_path / "other.fa", other))
    assert len(datapipe.mix([tmp_path / "peaks", tmp_path / "species"])) > 10


def test_a_mixture_is_checked_against_other_seeds_and_against_splits_that_a_file_names(convert, tmp_path):
    for seed in (0, 1):
        convert(f"seed{seed}", "--length", 100, "--folds", 2, "--seed", seed)
    with pytest.raises(datapipe.UsageError, match="holds out as fold1"):
        datapipe.mix([datapipe.open_records(tmp_path / f"seed{seed}", "fold0") for seed in (0, 1)])

    for name, start in (("first", 500), ("beside", 1100), ("inside", 1099)):
        rows = [["chr1", start, start + 100, "train"], ["chr1", 1000, 1100, "test"]]
        bed = write_bed(tmp_path / f"{name}.bed", rows if name == "first" else rows[:1])
        convert(name, "--length", 200, "--crop", 50, "--intervals", bed, "--split-by", "name")
    assert len(datapipe.mix([tmp_path / "first", tmp_path / "beside"])) == 2
    with pytest.raises(datapipe.UsageError, match="holds out as test"):
        datapipe.mix([tmp_path / "first", tmp_path / "inside"])


def as_format_2(folder, **splits):
    """Takes from a manifest what that format lacked. `splits` replace the options that divided it."""
    manifest = read_manifest(str(folder))
    options = manifest.parts[0].made.source.options
    for key in (
        "stranded",
        "dtype",
        "missing_as_zero",
        "pairs_are_settled",
        "landmarks",
        "windows_checksum",
        "held_out",
    ):
        options.pop(key, None)
    options["splits"].update(splits)
    schema = Schema.of([replace(field, scaling=None) for field in manifest.schema])
    (folder / "manifest.json").write_bytes(replace(manifest, schema=schema).encode())


def test_a_dataset_of_format_2_takes_appends_made_in_its_way(convert, cli, genome, tmp_path):
    flags = ["--length", 100, "--tracks", genome.bigwigs[1], "--intervals"]
    first = write_bed(tmp_path / "a.bed", [[name, 100, 200, "g", 0, "-"] for name in ("chr1", "chr2")])
    convert("old", *flags, first, "--assign", "test=chr2", "--scaling", "baskerville", "--ignore-strand")
    as_format_2(tmp_path / "old")
    convert("old", *flags, write_bed(tmp_path / "b.bed", [["chr2", 300, 400, "g", 0, "-"]]), "--append")
    added = datapipe.open_records(tmp_path / "old", "test")[1]
    np.testing.assert_array_equal(
        added["targets"][:, 0], genome.coverage[1]["chr2"][300:400].astype(np.float16)
    )
    status, printed = cli("verify", tmp_path / "old", "--source")
    assert status == 0, printed
    convert("all", *flags[:-1], "--scaling", "baskerville")
    with pytest.raises(datapipe.UsageError, match="holds out as test"):
        datapipe.mix([tmp_path / "old", tmp_path / "all"])


def test_shares_of_format_2_are_known_only_by_their_windows(convert, cli, tmp_path):
    rows = [
        ["chr1", start, start + 60, ("train", "test")[start % 400 // 200]] for start in range(0, 3000, 200)
    ]
    convert(
        "old",
        *SHAPE,
        "--intervals",
        write_bed(tmp_path / "a.bed", rows),
        "--split-by",
        "name",
        "--ignore-strand",
    )
    as_format_2(tmp_path / "old", by_name=False, holdout={"test": 0.5})
    assert cli("verify", tmp_path / "old", "--source")[0] == 0
    more = ["--append", "--intervals", peaks(tmp_path / "b.bed", 0)]
    assert "would overlap the dataset's split" in convert("old", *SHAPE, *more, status=1)
    convert("new", *SHAPE, "--holdout", "test=0.5")
    with pytest.raises(datapipe.UsageError, match="holds out as test"):
        datapipe.mix([tmp_path / "old", tmp_path / "new"])
    as_format_2(tmp_path / "new")
    assert "cannot be repeated" in cli("verify", tmp_path / "new", "--source")[1]
