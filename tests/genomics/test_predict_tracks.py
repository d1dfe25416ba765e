"""`genomics.predict_tracks`, with pyBigWig as the reader of both the sources and the results."""

import gzip
import os
import resource
import signal
import tracemalloc

import numpy as np
import pyBigWig
import pytest

from datapipe import DataError, UsageError, genomics
from datapipe.genomics import bigwigs, tracks
from datapipe.transforms import OneHot, ReverseComplement
from tests.genome.files import random_bases, write_bed, write_bigwig, write_fasta, write_table

BIN = 8


def its_targets(batch):
    return batch["targets"]


def bases_of(path, name):
    with pyBigWig.open(str(path)) as file:
        return file.values(name, 0, file.chroms(name), numpy=True).astype(np.float64)


def binned(bases, width=BIN, pool=np.add):
    """For each base, the mean of its bin, or what `pool` makes of the bin."""
    starts = np.arange(0, len(bases), width)
    sizes = np.diff(starts, append=len(bases))
    values = pool.reduceat(np.nan_to_num(bases).astype(np.float64), starts)
    return np.repeat(values / sizes if pool is np.add else values, sizes)


@pytest.fixture
def paired(genome, convert, tmp_path):
    rows = [{"file": path, "sum_stat": "mean", "strand_pair": 1 - n} for n, path in enumerate(genome.bigwigs)]
    return convert(genome.fasta, "--tracks", write_table(tmp_path / "targets.txt", rows), "--bin", BIN)


@pytest.mark.parametrize("scaling", ["exact", "baskerville", "borzoi"])
def test_targets_come_back_in_the_units_of_their_source(genome, convert, tmp_path, monkeypatch, scaling):
    monkeypatch.setattr(tracks, "_ROUND_BYTES", 40_000)
    monkeypatch.setattr(bigwigs, "_BINS_AT_ONCE", 300)
    statistics = [
        "sum",
        "mean",
        "max",
        "sum_sqrt",
        "mean_sqrt",
        "sum" if scaling == "borzoi" else "sum_exp75",
    ]
    rows = [
        {"identifier": n, "file": genome.bigwigs[n % 2], "sum_stat": name, "scale": 0.3, "clip_soft": 2}
        | {"strand_pair": n ^ 1}
        for n, name in enumerate(statistics)
    ]
    table = write_table(tmp_path / "targets.txt", rows)
    folder = convert(genome.fasta, "--tracks", table, "--bin", BIN, "--scaling", scaling, "--folds", 3)
    fit = genomics.predict_tracks(its_targets, folder, tmp_path / "out", length=250, crop=25, batching=5)
    assert sorted(os.listdir(tmp_path / "out")) == [f"{n}.bw" for n in range(6)]
    tolerance = 1e-5 if scaling == "exact" else 6e-3
    for n, statistic in enumerate(statistics):
        for name, bases in genome.coverage[n % 2].items():
            expected = binned(bases, pool=np.maximum if statistic == "max" else np.add)
            np.testing.assert_allclose(bases_of(fit["files"][str(n)], name), expected, tolerance, tolerance)
    assert list(fit["fold2"]["pearson"].values()) == pytest.approx([1] * 6)


def test_strands_are_turned_back_swapped_and_averaged(genome, paired, tmp_path):
    def model(batch):
        """The share of A in each bin for the first track, and twice that of C for its partner."""
        return batch["sequence"][:, 3:-3].reshape(4, -1, BIN, 4).mean(axis=2)[..., :2] * [1, 2]

    bases = np.array(list(genome.chromosomes["chr2"]))
    a, c, g, t = (binned(bases == letter) for letter in "ACGT")
    for both_strands, expected in ((False, (a, 2 * c)), (True, ((a + 2 * g) / 2, (2 * c + t) / 2))):
        options = {"batching": 4, "both_strands": both_strands, "transforms": [OneHot()]}
        fit = genomics.predict_tracks(model, paired, tmp_path / "out", 406, 3, ["chr2"], **options)
        for path, values in zip(fit["files"].values(), expected):
            np.testing.assert_allclose(bases_of(path, "chr2"), values, 1e-6)
            with pyBigWig.open(path) as file:
                assert file.chroms() == {"chr2": 5003}


def test_correlations_are_of_measured_bins_and_of_each_split(genome, convert, tmp_path):
    values = {name: genome.coverage[1][name] + 1000 for name in ("chr1", "chr2")}
    flags = ["--tracks", write_bigwig(tmp_path / "track.bw", values), "--assign", "test=chr2"]
    folder = convert(genome.fasta, *flags)

    def model(batch):
        return np.nan_to_num(batch["targets"][..., 0]) + 5 * batch["sequence"]

    fit = genomics.predict_tracks(model, folder, tmp_path / "out", length=700, both_strands=False)
    predicted = {name: bases_of(tmp_path / "out/track.bw", name) for name in genome.chromosomes}
    assert predicted["chrM"].tolist() == [5 + 5 * "ACGT".index(base) for base in genome.chromosomes["chrM"]]
    train = np.delete([predicted["chr1"], values["chr1"]], np.s_[3000:3500], axis=1)  # without the run of N
    test = np.array([predicted["chr2"], values["chr2"]])
    for found, pairs in ((fit["train"], train), (fit["test"], test), (fit, np.hstack([train, test]))):
        assert found["pearson"] == {"track": pytest.approx(np.corrcoef(pairs)[0, 1], abs=1e-9)}
        assert found["bins"] == pairs.shape[1]
    constant = genomics.predict_tracks(lambda batch: np.full((8, 700), 0.1), folder, tmp_path / "out", 700)
    assert np.isnan(constant["pearson"]["track"])


def test_clipped_bins_are_counted_and_impossible_values_are_bounded(genome, convert, tmp_path):
    below = write_bigwig(tmp_path / "below.bw", {name: -bases for name, bases in genome.coverage[1].items()})
    peaks = write_bed(tmp_path / "peaks.bed", [("chrM", 7, 24)])
    rows = [
        {"identifier": "clip", "file": below, "sum_stat": "mean_sqrt", "scale": -1, "clip": 2},
        {"identifier": "peak", "file": peaks, "sum_stat": "peak", "scale": 1, "clip": 9},
    ]
    folder = convert(genome.fasta, "--tracks", write_table(tmp_path / "targets.txt", rows), "--bin", BIN)
    fit = genomics.predict_tracks(its_targets, folder, tmp_path, length=80, chroms="chrM")
    means = binned(genome.coverage[1]["chrM"])[:896]
    np.testing.assert_allclose(bases_of(tmp_path / "clip.bw", "chrM")[:896], -means.clip(max=8), 1e-5)
    assert bases_of(tmp_path / "peak.bw", "chrM")[:32:BIN] == pytest.approx([1 / 8, 1 / 4, 1 / 4, 0])
    sums = np.add.reduceat(genome.coverage[1]["chrM"], np.arange(0, 901, BIN))
    assert fit["clipped"] == {"clip": np.count_nonzero(sums >= 8 * BIN), "peak": 2}

    genomics.predict_tracks(lambda batch: batch["targets"] - 50, folder, tmp_path, length=80, chroms="chrM")
    assert bases_of(tmp_path / "clip.bw", "chrM")[0] == 1 and not bases_of(tmp_path / "peak.bw", "chrM").any()


def test_tracks_of_several_datasets_are_joined_and_their_names_stay_text(genome, convert, tmp_path):
    names = {"../up": "%2E.%2Fup.bw", "CAGE:a b+ 5%\x1b": "CAGE:a b+ 5%25%1B.bw"}
    folders = []
    for n, name in enumerate(names):
        rows = [{"identifier": name, "file": genome.bigwigs[n], "sum_stat": ("sum", "mean_sqrt")[n]}]
        table = write_table(tmp_path / "targets.txt", rows)
        folders.append(convert(genome.fasta, "--tracks", table, "--bin", BIN, "--folds", 2, name=str(n)))
    fit = genomics.predict_tracks(its_targets, folders, tmp_path / "out", length=800)
    assert fit["files"] == {name: str(tmp_path / "out" / file) for name, file in names.items()}
    for path, coverage in zip(fit["files"].values(), genome.coverage):
        np.testing.assert_allclose(bases_of(path, "chr1"), binned(coverage["chr1"]), 1e-5, 1e-5)


def test_a_run_that_fails_leaves_the_earlier_files_and_nothing_else(paired, tmp_path, monkeypatch):
    out = tmp_path / "out"
    genomics.predict_tracks(its_targets, paired, out, length=800, chroms=["chrM"])
    before = {path: path.read_bytes() for path in out.iterdir()}

    def diverged(batch):
        return np.where(batch["start"][:, None, None] == 1600, np.nan, batch["targets"])

    with pytest.raises(DataError, match="gave nan for gaps at chr1:1600"):
        genomics.predict_tracks(diverged, paired, out, length=800)

    # Files may grow as large as a track's bins, and no larger, as on a disk that fills up.
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, limits[1]))
    try:
        with pytest.raises(OSError, match=r"gaps\.bw could not be written whole"):
            genomics.predict_tracks(its_targets, paired, out, length=800)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)

    def interrupted(self, track):
        yield "chr1", np.array([0]), np.array([8]), np.array([1.0])
        raise KeyboardInterrupt

    monkeypatch.setattr(bigwigs.BigWigs, "_runs", interrupted)
    with pytest.raises(KeyboardInterrupt):
        genomics.predict_tracks(its_targets, paired, out, length=800)
    assert {path: path.read_bytes() for path in out.iterdir()} == before


def test_calls_that_would_give_wrong_files_are_refused(genome, paired, convert, tmp_path):
    strands = [write_bigwig(tmp_path / f"rna.{end}.bw", genome.coverage[0]) for end in ("fwd", "rev")]
    unpaired = convert(genome.fasta, "--tracks", *strands, name="unpaired")
    for options, cause in [
        (
            {"function": lambda batch: batch["targets"].swapaxes(1, 2)},
            r"returned \[2, 100\] .* are \[100, 2\]",
        ),
        ({"function": lambda batch: {"a": batch["targets"]}}, "Return only the tracks' array"),
        ({"transforms": [ReverseComplement(), OneHot()]}, "With ReverseComplement"),
        ({"chroms": ["2"]}, "It spells it chr2"),
        ({"chroms": []}, "names no chromosome"),
        ({"length": 801}, "bins of 8 do not divide"),
        ({"folder": unpaired}, "both_strands=False"),
        ({"folder": unpaired, "both_strands": False, "out": tmp_path}, "is the source of a track"),
        ({"folder": convert(genome.fasta, name="bare")}, "has no tracks"),
        ({"out": strands[0]}, "is a file"),
    ]:
        arguments = {"function": its_targets, "folder": paired, "out": tmp_path / "out", "length": 800}
        with pytest.raises(UsageError, match=cause):
            genomics.predict_tracks(**arguments | options)
    assert not os.listdir(tmp_path / "out")


def test_a_track_without_any_value_is_not_taken_for_a_full_disk(genome, convert, tmp_path):
    partial = write_bigwig(tmp_path / "partial.bw", {"chr2": genome.coverage[1]["chr2"]})
    folder = convert(genome.fasta, "--tracks", partial)
    with pytest.raises(DataError, match=r"partial\.bw is NaN.* name others in chroms"):
        genomics.predict_tracks(its_targets, folder, tmp_path / "out", length=800, chroms=["chr1"])
    assert not os.listdir(tmp_path / "out")


def test_what_no_bigwig_can_hold_is_refused_before_any_work(tmp_path):
    for names, lengths, cause in [
        (["a.bw"], {str(n): 1 for n in range(65_536)}, "above the limit of 65,535"),
        (["a.bw"], {"chr1": 2**32}, "up to 4,294,967,295 bases"),
        (["a.bw", "a.bw"], {"chr1": 1}, "is also that of another track"),
        (["a" * 300], {"chr1": 1}, "is too long"),
    ]:
        with (
            pytest.raises(UsageError, match=cause),
            bigwigs.writing_bigwigs(str(tmp_path), names, lengths, 1),
        ):
            pytest.fail("it has begun")
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_memory_does_not_grow_with_the_genome(convert, tmp_path, monkeypatch):
    monkeypatch.setattr(tracks, "_ROUND_BYTES", 100_000)
    monkeypatch.setattr(bigwigs, "_BINS_AT_ONCE", 10_000)
    bases = random_bases(np.random.default_rng(0), 50_000)
    fasta = write_fasta(tmp_path / "genome.fa", {"short": bases, "long": bases * 8})
    folder = convert(fasta, "--tracks", write_bed(tmp_path / "peaks.bed", [("long", 0, 9)]))
    peaks = []
    for name in ("short", "short", "long"):  # the first run also loads the compiled loops
        tracemalloc.start()
        genomics.predict_tracks(
            its_targets, folder, tmp_path / "out", 1000, chroms=[name], both_strands=False
        )
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]


@pytest.mark.slow
@pytest.mark.parametrize("scaling", ["exact", "baskerville", "borzoi"])
def test_the_yeast_bigwigs_come_back(shared, convert, tmp_path, scaling):
    settings = {
        "RNA.fwd": "sum_sqrt",
        "RNA.rev": "sum_sqrt",
        "PolII": "mean_sqrt",
        "Scc1": "mean",
        "MNase": "sum",
    }
    rows = [
        {"identifier": name, "file": shared(f"genome/yeast_{name}.bw"), "sum_stat": statistic, "scale": 0.3}
        | {"clip_soft": 32, "strand_pair": pair}
        for (name, statistic), pair in zip(settings.items(), (1, 0, 2, 3, 4))
    ]
    flags = ["--tracks", write_table(tmp_path / "targets.txt", rows), "--bin", 32, "--scaling", scaling]
    names = ["I", "II", "IV", "XVI"]  # the tracks lack the first
    entries = gzip.decompress(shared("genome/yeast_R64.fa.gz").read_bytes()).decode().split(">")[1:]
    (tmp_path / "yeast.fa").write_text(
        "".join(f">{entry}" for entry in entries if entry.split(None, 1)[0] in names)
    )
    folder = convert(tmp_path / "yeast.fa", *flags, "--assign", "test=XVI")
    fit = genomics.predict_tracks(its_targets, folder, tmp_path / "out", 16384, 2048)
    tolerance = 1e-5 if scaling == "exact" else 6e-3
    for row in rows:
        path = fit["files"][row["identifier"]]
        for name in names[1:]:
            expected = binned(bases_of(row["file"], name), 32)
            assert np.allclose(bases_of(path, name), expected, tolerance, tolerance), (path, name)
    assert list(fit["test"]["pearson"].values()) == pytest.approx([1] * 5)
