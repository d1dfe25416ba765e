"""Real files, against the results of Baskerville's and ChromBPNet's own code."""

import hashlib
import json
import zlib

import numpy as np
import pytest

import datapipe
from datapipe.dataset.overlaps import Overlaps, Spans, count_overlaps
from datapipe.format.bed import read_bed

pytestmark = pytest.mark.slow
SPLITS = ["train", "valid", "test"]


@pytest.fixture
def public(shared, monkeypatch):
    monkeypatch.chdir(shared("genome"))
    return shared("genome")


def like_baskerville(make, *flags):
    sizes = ["--length", 16384, "--crop", 2048, "--bin", 32, "--split-by", "name"]
    files = [
        "--tracks",
        "expected/baskerville_new/targets.txt",
        "--intervals",
        "expected/baskerville_new/sequences.bed",
    ]
    return make("yeast_R64.fa.gz", *sizes, *files, *flags).records(SPLITS)


def expected_targets(folder, records):
    """After checking that the sequences are equal."""
    summary = json.loads((folder / "summary.json").read_text())
    digest = hashlib.sha256(records.column("sequence") - np.uint8(1)).hexdigest()
    assert digest == summary["sequence_sha256_uint8_A0_C1_G2_T3_N4"]
    (targets,) = np.load(folder / "targets.npz").values()
    return targets


def test_every_value_equals_baskervilles(make, public):
    records = like_baskerville(make, "--scaling", "baskerville")
    expected = expected_targets(public / "expected/baskerville_new", records)
    np.testing.assert_array_equal(records.column("targets"), expected)


def test_the_old_transform_differs_only_where_baskerville_ignores_the_blacklist(make, public):
    peaks = "yeast_Scc1.narrowPeak"
    regions = [
        "--blacklist",
        peaks,
        "--unmappable",
        peaks,
        "--unmappable-share",
        0.3,
        "--unmappable-clip",
        0.5,
    ]
    records = like_baskerville(make, "--scaling", "borzoi", "--decimals", 2, *regions)
    differs = records.column("targets") != expected_targets(public / "expected/baskerville_old", records)
    intervals = [line.split()[:3] for line in (public / peaks).read_text().splitlines()]
    begins_inside = [
        any(
            name.encode() == chrom and int(low) - 20 < start < int(high) + 20 for name, low, high in intervals
        )
        for chrom, start in zip(records.column("chrom"), records.column("start"))
    ]
    assert differs.any(axis=(1, 2)).tolist() == begins_inside
    assert differs.sum() == 791


def test_summit_windows_equal_chrombpnets(make, public):
    flags = ["--length", 2114, "--crop", 557, "--tracks", "yeast_Scc1.bw", "--assign", "test=II,IV,XVI"]
    records = make("yeast_R64.fa.gz", *flags, "--intervals", "yeast_Scc1.narrowPeak").records("test")
    expected = np.load("expected/chrombpnet_peaks.npz")
    np.testing.assert_array_equal(records.column("sequence") - 1, expected["bases"])
    np.testing.assert_array_equal(records.column("targets")[..., 0], expected["profile"])


def test_a_track_with_gaps_and_sums_beyond_float16_equals_baskervilles(make, public, tmp_path):
    fasta = tmp_path / "chr17.fa"
    fasta.write_bytes(b">chr17\n" + b"A" * 83_257_441)
    flags = ["--length", 4096, "--bin", 32, "--intervals", "expected/gaps_sum.bed"]
    made = make(fasta, *flags, "--tracks", "hg38_chr17.bigWig", "--scaling", "baskerville")
    fasta.unlink()
    np.testing.assert_array_equal(made.records().column("targets")[..., 0], np.load("expected/gaps_sum.npy"))
    assert "44 values saturated" in made.printed


def test_borzois_test_fold_has_its_known_leakage(public):
    bed = read_bed("borzoi_sequences_human.bed.gz", with_names=True)
    spans = Spans.of(bed.chromosomes.codes, bed.starts, bed.ends, 163_840)
    training = np.concatenate([bed.names.rows_of(f"fold{number}") for number in (0, 1, 2, 5, 6, 7)])
    assert count_overlaps(spans[bed.names.rows_of("fold3")], spans[training]) == Overlaps(0, 115, 229)


def test_a_baskerville_dataset_is_imported(cli, public, tmp_path):
    assert cli("gen", "tiny_hg38", "-o", tmp_path / "out", "--workers", 1)[0] == 0
    records = datapipe.open_records(tmp_path / "out", "test")
    lines = [line.split() for line in (public / "tiny_hg38/sequences.bed").read_text().splitlines()]
    assert records.column("start").tolist() == [int(line[1]) for line in lines if line[3] == "test"]
    stored = zlib.decompress((public / "tiny_hg38/tfrecords/test-2.tfr").read_bytes())
    assert records[9]["targets"].tobytes() in stored
    assert (records[9]["sequence"] - 1).tobytes() in stored
    assert records.schema["targets"].tracks[:2] == ("CNhs10752+", "CNhs10752-")
