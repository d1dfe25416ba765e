"""The values of the targets, against the formulas written out in plain NumPy."""

import gzip
import itertools
import json

import numpy as np
import pytest

from datapipe import dna
from tests.genome.files import bases_at, coverage_at, cut, write_bed, write_bigwig, write_table
from tests.support import write_h5

STATISTICS = {
    "baskerville": {
        "sum": lambda x: x.sum(axis=1),
        "mean": lambda x: x.mean(axis=1),
        "avg": lambda x: x.mean(axis=1),
        "max": lambda x: x.max(axis=1),
        "median": lambda x: np.median(x, axis=1),
        "sum_sqrt": lambda x: np.sqrt(1 + x.sum(axis=1)) - 1,
        "mean_sqrt": lambda x: np.sqrt(1 + x.mean(axis=1)) - 1,
        "sum_exp75": lambda x: (1 + x.sum(axis=1)) ** 0.75 - 1,
        "peak": lambda x: np.minimum(1, np.sqrt(4 * x.mean(axis=1))),
    },
    "borzoi": {
        "sum": lambda x: x.sum(axis=1),
        "sum_sqrt": lambda x: x.sum(axis=1) ** 0.75,
        "avg_sqrt": lambda x: x.mean(axis=1) ** 0.75,
        "peak": lambda x: np.minimum(1, np.sqrt(4 * x.mean(axis=1))),
    },
}


BASKERVILLE = ["--scaling", "baskerville"]


def sums(bases, width):
    return np.nan_to_num(bases).reshape(-1, width).sum(axis=1).astype(np.float16)


@pytest.mark.parametrize("scaling", STATISTICS)
def test_every_statistic_is_scaled_and_clipped_by_its_formula(make, genome, tmp_path, scaling):
    formulas = STATISTICS[scaling]
    settings = {"file": genome.bigwigs[0], "scale": 0.8734908657, "clip_soft": 9, "clip": 20}
    table = write_table(
        tmp_path / "t.txt", [{"identifier": name, "sum_stat": name, **settings} for name in formulas]
    )
    made = make(
        genome.fasta, "--length", 1000, "--crop", 20, "--bin", 24, "--tracks", table, "--scaling", scaling
    )
    assert len(made.records()) == 12
    for record in made.records():
        bases = coverage_at(genome.coverage[0][record["chrom"].decode()], record["start"], record["end"])
        bases = np.nan_to_num(bases).reshape(-1, 24)
        for channel, formula in enumerate(formulas.values()):
            if scaling == "baskerville":
                x = formula(bases * 0.873491)
                x = np.where(x > 9, 8 + np.sqrt(np.abs(x - 9 + 1)), x).clip(-20, 20)
            else:
                x = formula(bases)
                x = np.where(x > 9, 9 + np.sqrt(np.abs(x - 9)), x).clip(-20, 20) * 0.873491
            np.testing.assert_array_equal(record["targets"][:, channel], x.astype(np.float16))
    kept = json.loads((made.path / "manifest.json").read_text())["parts"][0]["made"]["source"]["options"]
    assert (kept["scaling"], kept["track_settings"][0]["scale"]) == (scaling, 0.873491)


def test_overlapping_windows_with_margins_have_real_flanks_and_n_beyond_the_ends(make, genome):
    flags = ["--length", 300, "--crop", 50, "--bin", 10, "--margin", 30, "--stride", 77, *BASKERVILLE]
    records = make(genome.fasta, *flags, "--tracks", *genome.bigwigs).records()
    targets = records.schema["targets"]
    assert (targets.shape, targets.crop, targets.margin, targets.tracks) == (
        (26, 2),
        50,
        30,
        ("gaps", "full"),
    )
    assert targets.compressed or records.schema["sequence"].compressed
    assert dna.decode(records[0]["sequence"]).startswith("N" * 80)
    for record in records:
        name, start, end = record["chrom"].decode(), record["start"], record["end"]
        assert end - start == 200
        assert dna.decode(record["sequence"]) == bases_at(genome.chromosomes[name], start - 80, end + 80)
        for channel, coverage in enumerate(genome.coverage):
            expected = sums(coverage_at(coverage[name], start - 30, end + 30), 10)
            np.testing.assert_array_equal(record["targets"][:, channel], expected)


def test_a_table_mixes_formats_finds_its_files_and_pairs_strands_by_label(
    make, genome, tmp_path, monkeypatch
):
    (tmp_path / "table").mkdir()
    per_base = {
        name: np.arange(len(bases), dtype=np.float16) % 7 for name, bases in genome.chromosomes.items()
    }
    write_h5(tmp_path / "table" / "beside.w5", per_base)
    (tmp_path / "here.bed.gz").write_bytes(gzip.compress(b"chr2 5 18\nchr2 15 31\nchr2 4990 5100\n"))
    table = tmp_path / "table" / "targets.txt"
    table.write_text(
        "\tidentifier\tfile\tsum_stat\tstrand_pair\n"
        "40\tcage+\tbeside.w5\tsum\t41\n7\tpeaks\there.bed.gz\tsum\t7\n"
        f"41\tcage-\t{genome.bigwigs[1]}\tsum\t40\n"
    )
    monkeypatch.chdir(tmp_path)
    bed = write_bed(tmp_path / "w.bed", [["chr2", 0, 40], ["chr2", 4980, 5020]])
    records = make(genome.fasta, "--length", 40, "--bin", 10, "--tracks", table, "--intervals", bed).records()
    assert records.schema["targets"].tracks == ("cage+", "peaks", "cage-")
    assert records.schema["targets"].strand_pairs == (2, 1, 0)
    assert [record["targets"][:, 1].tolist() for record in records] == [[5, 10, 10, 1], [0, 10, 3, 0]]
    assert records[1]["targets"][:, 0].tolist() == sums(cut(per_base["chr2"], 4980, 5020, 0), 10).tolist()


def test_a_blacklist_limits_values_to_the_median_also_if_it_begins_before_the_window(make, genome, tmp_path):
    blacklist = write_bed(tmp_path / "black.bed", [["chr2", 900, 1050], ["chr2", 1210, 1300], ["chr9", 1, 2]])
    bed = write_bed(tmp_path / "w.bed", [["chr2", 1000, 1200], ["chr2", 2000, 2200]])
    flags = ["--length", 200, "--bin", 4, "--intervals", bed, "--blacklist", blacklist, *BASKERVILLE]
    touched, untouched = make(genome.fasta, *flags, "--tracks", *genome.bigwigs).records()
    for channel, coverage in enumerate(genome.coverage):
        bases = coverage_at(coverage["chr2"], 1000, 1200)
        baseline = np.nan_to_num(np.median(bases))
        assert (baseline > 0) == (channel == 1)
        bases[:70], bases[190:] = bases[:70].clip(0, baseline), bases[190:].clip(0, baseline)
        np.testing.assert_array_equal(touched["targets"][:, channel], sums(bases, 4))
        expected = sums(coverage_at(coverage["chr2"], 2000, 2200), 4)
        np.testing.assert_array_equal(untouched["targets"][:, channel], expected)


def test_unmappable_bins_drop_a_window_or_are_limited_and_values_are_rounded(make, genome, tmp_path):
    bed = write_bed(tmp_path / "w.bed", [["chr2", 0, 200], ["chr2", 200, 400]])
    # Five bins of the first window. In the second, a single base of bins 0 and 5 does not mark them.
    regions = write_bed(tmp_path / "u.bed", [["chr2", 0, 82], ["chr2", 219, 301]])
    flags = ["--length", 200, "--bin", 20, "--intervals", bed, "--tracks", genome.bigwigs[1], *BASKERVILLE]
    made = make(genome.fasta, *flags, "--unmappable", regions, "--unmappable-clip", 0, "--decimals", 0)
    (record,) = made.records()
    assert "Left out 1 of 2 windows" in made.printed
    expected = sums(coverage_at(genome.coverage[1]["chr2"], 200, 400), 20)
    expected[1:5] = expected.min()
    np.testing.assert_array_equal(record["targets"][:, 0], expected.round())


def test_large_values_saturate_only_as_in_baskerville_and_negative_ones_are_kept(make, cli, genome, tmp_path):
    values = np.zeros(901, np.float32)
    values[:20], values[20:30], values[30], values[40:50] = 7000, -7000, 131072, -76
    track = write_bigwig(tmp_path / "high.bw", {"chrM": values})
    table = write_table(tmp_path / "t.txt", [{"file": track, "sum_stat": name} for name in ("sum", "mean")])
    flags = [genome.fasta, "--length", 900, "--bin", 10, "--tracks", table]
    assert make(*flags).records()[0]["targets"][:5, 0].tolist() == [70000, 70000, -70000, 131072, -760]
    status, printed = cli("genome", *flags, "-o", tmp_path / "half", "--dtype", "float16")
    assert status == 1
    assert "gives 70000 at chrM:0, and float16 holds at most 65504" in printed
    made = make(*flags, *BASKERVILLE)
    (record,) = made.records()
    assert record["targets"][:5].T.tolist() == [
        [65504, 65504, -65504, 65504, -760],
        [7000, 7000, -7000, 13104, -76],
    ]
    assert "4 values saturated" in made.printed


def test_the_root_of_negative_coverage_is_refused_with_its_place(cli, genome, tmp_path):
    track = write_bigwig(tmp_path / "minus.bw", {"chrM": np.where(np.arange(901) < 100, 0.0, -3.0)})
    arguments = ["genome", genome.fasta, "-o", tmp_path / "out", "--length", 900, "--bin", 10, "--tracks"]
    status, printed = cli(
        *arguments, write_table(tmp_path / "t.txt", [{"file": track, "sum_stat": "sum_sqrt"}])
    )
    assert status == 1
    assert "minus.bw has negative values at chrM:100" in printed
    remedy = write_table(tmp_path / "t.txt", [{"file": track, "sum_stat": "sum_sqrt", "scale": -1}])
    assert cli(*arguments, remedy)[0] == 0


def test_the_default_rounds_nothing_on_the_way(make, genome, tmp_path):
    formulas = STATISTICS["baskerville"]
    settings = {"file": genome.bigwigs[0], "scale": 0.8734908657, "clip_soft": 9, "clip": 20}
    table = write_table(
        tmp_path / "t.txt", [{"identifier": name, "sum_stat": name, **settings} for name in formulas]
    )
    flags = [genome.fasta, "--length", 960, "--bin", 24, "--tracks", table]
    records = list(make(*flags).records())
    for record in records:
        bases = genome.coverage[0][record["chrom"].decode()][record["start"] : record["end"]]
        bases = np.nan_to_num(bases.astype(np.float64)).reshape(-1, 24) * 0.8734908657
        x = np.stack([formula(bases) for formula in formulas.values()], axis=1)
        x = np.where(x > 9, 8 + np.sqrt(np.abs(x - 9 + 1)), x).clip(-20, 20)
        np.testing.assert_array_equal(record["targets"], x.astype(np.float32), strict=True)
    halved = make(*flags, "--dtype", "float16").records()[0]["targets"]
    np.testing.assert_array_equal(halved, records[0]["targets"].astype(np.float16), strict=True)


def test_counts_are_kept_whole_also_if_they_were_divided_by_the_depth(make, genome, tmp_path):
    counts = np.resize([0.0, 1, 2, 2049, 40_010], 901)
    rows = [
        {
            "file": write_bigwig(tmp_path / f"{depth}.bw", {"chrM": counts / depth}),
            "sum_stat": "sum",
            "scale": depth,
        }
        for depth in (1, 10**8)
    ]
    (record,) = make(
        genome.fasta, "--length", 901, "--tracks", write_table(tmp_path / "t.txt", rows)
    ).records()
    np.testing.assert_array_equal(record["targets"][:, 0], counts)
    np.testing.assert_allclose(record["targets"][:, 1], counts, rtol=2e-7)


def test_the_schema_tells_the_same_units_from_others(make, genome, tmp_path):
    settings = [("sum", 1, ""), ("sum", 0.3, ""), ("mean", 0.3, ""), ("sum", 0.3, 9), ("sum_sqrt", 1, "")]
    rows = [
        {"identifier": number, "file": genome.bigwigs[1], "sum_stat": statistic, "scale": scale, "clip": clip}
        for number, (statistic, scale, clip) in enumerate(settings)
    ]
    flags = [genome.fasta, "--length", 900, "--bin", 10, "--tracks", write_table(tmp_path / "t.txt", rows)]
    found = {}
    for scaling in ("exact", "baskerville", "borzoi"):
        records = make(*flags, "--scaling", scaling).records()
        found[scaling] = list(zip(records.schema["targets"].scaling, records.column("targets").T))
    channels = [channel for tracks in found.values() for channel in tracks]
    for (text, values), (other_text, other_values) in itertools.combinations(channels, 2):
        assert (text == other_text) == np.allclose(values, other_values, rtol=0.01), (text, other_text)


@pytest.mark.parametrize("values", [[np.inf, 1], [np.inf, -np.inf]])
def test_infinite_values_are_refused_with_a_remedy_that_works(cli, genome, tmp_path, values):
    track = write_bigwig(tmp_path / "ratio.bw", {"chrM": np.concatenate([np.ones(34), values, np.ones(865)])})
    arguments = [
        "genome",
        genome.fasta,
        "-o",
        tmp_path / "out",
        "--length",
        900,
        "--bin",
        10,
        "--tracks",
        track,
    ]
    status, printed = cli(*arguments)
    assert status == 1
    assert "ratio.bw has infinite values at chrM:30" in printed
    assert cli(*arguments, "--blacklist", write_bed(tmp_path / "b.bed", [["chrM", 30, 40]]))[0] == 0


@pytest.mark.parametrize("write", [write_bigwig, write_h5])
def test_a_minus_strand_below_zero_is_refused_until_it_is_scaled_up(make, refusal, genome, tmp_path, write):
    for name, values in (("up", [0, 2.0]), ("down", [0, -3.0]), ("signed", [-1.0, 1.0])):
        write(tmp_path / name, {"chrM": np.resize(values, 901)})

    def flags(second, scale):
        rows = [("up", 1, 1), (second, scale, 0)]
        rows = [{"file": file, "sum_stat": "sum", "scale": s, "strand_pair": pair} for file, s, pair in rows]
        return [
            genome.fasta,
            "--length",
            900,
            "--bin",
            900,
            "--tracks",
            write_table(tmp_path / "t.txt", rows),
        ]

    assert "lies below zero" in refusal(*flags("down", 1))
    assert make(*flags("down", -1)).records()[0]["targets"].tolist() == [[900, 1350]]
    assert make(*flags("signed", 1)).records()[0]["targets"].tolist() == [[900, 0]]


@pytest.mark.parametrize("placing", ["tiled", "intervals"])
def test_windows_on_a_chromosome_that_a_track_lacks_are_left_out_unless_zeros_are_wanted(
    make, refusal, genome, tmp_path, placing
):
    track = write_bigwig(tmp_path / "part.bw", {"chr2": np.ones(5003)})
    bed = write_bed(tmp_path / "w.bed", [[name, 0, 900] for name in ("chrM", "chr2")])
    flags = [genome.fasta, "--length", 900, "--tracks", genome.bigwigs[1], track]
    flags += ["--intervals", bed] if placing == "intervals" else []
    made = make(*flags)
    assert set(made.records().column("chrom")) == {b"chr2"}
    assert (
        "Left out 1 window on chrM" if placing == "intervals" else "Left out 9 windows on chr1, chrM"
    ) in made.printed
    assert "test would be empty" in refusal(*flags, "--assign", "test=chrM")
    (record,) = make(*flags, "--assign", "test=chrM", "--missing-as-zero").records("test")
    assert record["targets"].any(axis=0).tolist() == [True, False]
