"""`records.windows` and `records.join` on genomes that are stored as series."""

import gzip

import numpy as np
import pyBigWig
import pytest

import datapipe
from datapipe import DataError, UsageError, dna
from datapipe.transforms import Jitter, Normalize, ReverseComplement
from tests.format.handmade import assert_records_equal
from tests.genome.files import bases_at, cut, write_bed, write_bigwig, write_fasta, write_table
from tests.support import ids_of

pytestmark = pytest.mark.usefixtures("without_beam")

BIN = 4


@pytest.fixture
def convert(cli, tmp_path):
    def run(name, fasta, *flags):
        status, printed = cli("genome", fasta, "-o", tmp_path / name, "--workers", 1, *flags)
        assert status == 0, printed
        return tmp_path / name

    return run


@pytest.fixture
def paired(genome, tmp_path):
    """The flags for both tracks, as the two strands of one."""
    rows = [{"file": path, "sum_stat": "sum", "strand_pair": 1 - n} for n, path in enumerate(genome.bigwigs)]
    return ["--tracks", write_table(tmp_path / "targets.txt", rows), "--bin", BIN]


def sums_at(genome, name, start, end):
    bases = np.nan_to_num([cut(coverage[name], start, end, 0) for coverage in genome.coverage])
    return bases.reshape(2, -1, BIN).sum(axis=2).T


def test_jitter_flips_and_strands_give_what_the_files_have(genome, convert, paired, tmp_path):
    random = np.random.default_rng(0)
    folder = convert("genome", genome.fasta, *paired, "--holdout", "valid=0.3")
    rows = [
        (name, start, start + 1, ".", 0, random.choice(list("+-.")))
        for name, bases in genome.chromosomes.items()
        for start in (0, len(bases) - 1, *random.integers(len(bases), size=25))
    ]
    bed = write_bed(tmp_path / "peaks.bed", rows)
    records = datapipe.open_records(folder, ["train", "valid"])
    peaks = records.windows(406, crop=3, margin=8, intervals=bed)
    assert {(peaks.column("start") < 0).any(), (peaks.column("strand") < 0).any()} == {True}
    for number, window in enumerate(peaks):
        name, start, *_ = rows[peaks.source(number)["row"]]
        assert window["chrom"].decode() == name and abs(window["start"] + 200 - start) <= BIN // 2

    for view in (peaks, records.windows(406, 96, crop=3, margin=8)):
        for batch in datapipe.numpy_batches(view, batching=16, transforms=[Jitter(), ReverseComplement()]):
            for row in np.flatnonzero(batch["row_mask"]):
                sign = -1 if "strand" in batch and batch["strand"][row] < 0 else 1
                name = batch["chrom"][row].decode()
                start = batch["start"][row] + sign * (batch["record_offset"][row] - 8)
                sequence = ids_of(bases_at(genome.chromosomes[name], start - 3, start + 403).encode())
                targets = sums_at(genome, name, start, start + 400)
                if batch["record_flipped"][row] != (sign < 0):
                    sequence, targets = np.array([0, 4, 3, 2, 1, 5])[sequence][::-1], targets[::-1, ::-1]
                np.testing.assert_array_equal(batch["sequence"][row], sequence)
                np.testing.assert_allclose(batch["targets"][row], targets, rtol=1e-5)


def test_tracks_that_are_joined_equal_those_converted_together(genome, convert, tmp_path):
    flags = ["--bin", BIN, "--assign", "valid=chr2"]
    first, second = (
        datapipe.open_records(convert(path.stem, genome.fasta, "--tracks", path, *flags), "valid")
        for path in genome.bigwigs
    )
    both = datapipe.open_records(convert("both", genome.fasta, "--tracks", *genome.bigwigs, *flags), "valid")
    expected, options = both.windows(400, 300), {"batching": 4, "transforms": [Normalize("targets")]}
    for view in (
        first.join(second).windows(400, 300),
        first.windows(400, 300).join(second.windows(400, 300)),
    ):
        assert view.schema == expected.schema
        assert_records_equal(view, list(expected))
        ours, theirs = (datapipe.numpy_batches(records, **options)[0] for records in (view, expected))
        np.testing.assert_allclose(ours["targets"], theirs["targets"], atol=1e-5)

    changed = genome.chromosomes | {"chr2": genome.chromosomes["chr2"][:-1] + "N"}
    fasta, tracks = write_fasta(tmp_path / "other.fa", changed), ["--tracks", genome.bigwigs[1]]
    for other, message in (
        (convert("base", fasta, *tracks, *flags), "sequence differs .* first in chr2"),
        (convert("bin", genome.fasta, *tracks, "--bin", 8, *flags[2:]), "bins of 4, and the second of 8"),
        (convert("split", genome.fasta, *tracks, *flags[:3], "valid=chrM"), "hold different steps"),
        (tmp_path / "both", "have the tracks gaps"),
    ):
        with pytest.raises(UsageError, match=message):
            first.join(datapipe.open_records(other, "valid"))


def test_strands_that_were_converted_apart_are_not_flipped_as_unstranded(genome, convert, tmp_path):
    first, second = (
        datapipe.open_records(
            convert(name, genome.fasta, "--tracks", write_bigwig(tmp_path / f"{name}.bw", values))
        )
        for name, values in zip(("rna.fwd", "rna.rev"), genome.coverage)
    )
    both = first.join(second)
    with pytest.raises(UsageError, match="strand_pairs"):
        datapipe.numpy_batches(both.windows(400), batching=2, transforms=[ReverseComplement()])[0]
    with pytest.raises(UsageError, match="which tracks of targets are strand pairs"):
        both.windows(400, intervals=write_bed(tmp_path / "genes.bed", [("chr2", 900, 901, ".", 0, "-")]))


def test_stored_windows_take_further_tracks_too(genome, convert):
    first, second, both = (
        datapipe.open_records(convert(str(n), genome.fasta, "--length", 400, "--tracks", *paths))
        for n, paths in enumerate([genome.bigwigs[:1], genome.bigwigs[1:], genome.bigwigs])
    )
    assert_records_equal(first.join(second), list(both))


def test_a_chromosome_that_a_joined_track_lacks_has_no_windows(genome, convert, tmp_path):
    partial = write_bigwig(tmp_path / "partial.bw", {"chr2": genome.coverage[1]["chr2"]})
    first, second = (
        datapipe.open_records(convert(path.stem, genome.fasta, "--tracks", path))
        for path in (genome.bigwigs[0], partial)
    )
    view = first.join(second).windows(400)
    assert set(view.column("chrom")) == {"chr2"} and "a track lacks 2 chromosomes" in repr(view)


def test_intervals_that_do_not_suit_the_genome_are_refused_with_the_cause(genome, convert, tmp_path):
    records = datapipe.open_records(convert("genome", genome.fasta, "--assign", "valid=chr2"), "valid")
    for row, error, message in (
        (("2", 10, 20), DataError, "spells chr2"),
        (("chr2", 9000, 9001), DataError, "line 1: chr2:9000-9001 lies beyond the end"),
        (("chr1", 10, 20), UsageError, "1 lie in other splits"),
    ):
        with pytest.raises(error, match=message):
            records.windows(100, intervals=write_bed(tmp_path / "peaks.bed", [row]))


def test_of_several_splits_some_may_have_no_interval(genome, convert, tmp_path):
    folder = convert("genome", genome.fasta, "--assign", "valid=chr2")
    bed = write_bed(tmp_path / "peaks.bed", [("chr2", 900, 901)])
    view = datapipe.open_records(folder, ["train", "valid"]).windows(100, intervals=bed)
    (batch,) = datapipe.numpy_batches(view, batching=1)
    assert dna.decode(batch["sequence"]) == [bases_at(genome.chromosomes["chr2"], 850, 950)]
    assert batch["dataset_id"].tolist() == [1]


@pytest.mark.slow
@pytest.mark.parametrize("intervals", [None, "yeast_TSSs.bed"])
def test_windows_of_yeast_equal_the_stored_ones_and_the_values_of_pybigwig(
    shared, convert, tmp_path, intervals
):
    files = [shared(f"genome/yeast_{name}.bw") for name in ("RNA.fwd", "RNA.rev", "Scc1")]
    rows = [{"file": path, "sum_stat": "sum", "strand_pair": pair} for path, pair in zip(files, (1, 0, 2))]
    fasta, width = shared("genome/yeast_R64.fa.gz"), 1 if intervals else 32
    flags = [
        "--tracks",
        write_table(tmp_path / "targets.txt", rows),
        "--bin",
        width,
        "--holdout",
        "valid=0.2",
    ]
    sizes = {"length": 1200, "crop": 88, "margin": 64}
    sizes |= {"intervals": shared(f"genome/{intervals}")} if intervals else {"stride": 2048}
    series = convert("series", fasta, *flags)
    stored = convert("stored", fasta, *flags, *(f"--{name}={value}" for name, value in sizes.items()))
    for split in ("train", "valid"):
        view, records = (
            datapipe.open_records(series, split).windows(**sizes),
            datapipe.open_records(stored, split),
        )
        assert view.schema == records.schema
        for name in records.schema.names:
            np.testing.assert_array_equal(view.column(name), records.column(name), name)

    entries = (entry.split("\n", 1) for entry in gzip.decompress(fasta.read_bytes()).decode().split(">")[1:])
    chromosomes = {header.split()[0]: bases.replace("\n", "") for header, bases in entries}
    tracks = [pyBigWig.open(str(path)) for path in files]
    for window in view.select(range(0, len(view), 7)):
        name, start, end = window["chrom"].decode(), window["start"] - 64, window["end"] + 64
        bases = np.nan_to_num([track.values(name, start, end) for track in tracks])
        sequence = dna.encode(chromosomes[name][start - 88 : end + 88])
        targets = bases.reshape(3, -1, width).sum(axis=2).T
        if window.get("strand") == -1:
            sequence, targets = 5 - sequence[::-1], targets[::-1, [1, 0, 2]]
        np.testing.assert_array_equal(window["sequence"], sequence)
        np.testing.assert_allclose(window["targets"], targets, rtol=1e-5)
