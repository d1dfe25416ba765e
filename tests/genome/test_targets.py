"""The values of the targets, against the formulas written out in plain NumPy."""

import gzip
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
    kept = json.loads((made.path / "manifest.json").read_text())["made"]["source"]["options"]
    assert (kept["scaling"], kept["track_settings"][0]["scale"]) == (scaling, 0.873491)


def test_overlapping_windows_with_margins_have_real_flanks_and_n_beyond_the_ends(make, genome):
    flags = ["--length", 300, "--crop", 50, "--bin", 10, "--margin", 30, "--stride", 77]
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
    flags = ["--length", 200, "--bin", 4, "--intervals", bed, "--blacklist", blacklist]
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
    flags = ["--length", 200, "--bin", 20, "--intervals", bed, "--tracks", genome.bigwigs[1]]
    made = make(genome.fasta, *flags, "--unmappable", regions, "--unmappable-clip", 0, "--decimals", 0)
    (record,) = made.records()
    assert "Left out 1 of 2 windows" in made.printed
    expected = sums(coverage_at(genome.coverage[1]["chr2"], 200, 400), 20)
    expected[1:5] = expected.min()
    np.testing.assert_array_equal(record["targets"][:, 0], expected.round())


def test_saturated_values_are_counted_and_negative_ones_are_kept(make, genome, tmp_path):
    values = np.zeros(901, np.float32)
    values[:20], values[20:30], values[30], values[40:50] = 7000, -7000, 131072, -76
    track = write_bigwig(tmp_path / "high.bw", {"chrM": values})
    table = write_table(tmp_path / "t.txt", [{"file": track, "sum_stat": name} for name in ("sum", "mean")])
    made = make(genome.fasta, "--length", 900, "--bin", 10, "--tracks", table)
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
    assert "minus.bw has negative or infinite values at chrM:100" in printed
    remedy = write_table(tmp_path / "t.txt", [{"file": track, "sum_stat": "sum_sqrt", "scale": -1}])
    assert cli(*arguments, remedy)[0] == 0


def test_windows_on_a_chromosome_that_a_track_lacks_get_zeros_and_a_warning(make, genome, tmp_path):
    track = write_bigwig(tmp_path / "part.bw", {"chr2": np.ones(5003)})
    made = make(genome.fasta, "--length", 900, "--tracks", track, "--assign", "test=chrM")
    assert {record["chrom"] for record in made.records()} == {b"chr2"}
    assert not made.records("test")[0]["targets"].any()
    assert "No track has chr1" in made.printed
    assert "a track lacks the chromosome of 1 window," in made.printed
