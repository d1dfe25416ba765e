"""`genomics.negatives`, checked base by base."""

import numpy as np
import pytest

import datapipe
from datapipe import DataError, UsageError, dna, genomics
from datapipe.transforms import Jitter, ReverseComplement
from tests.genome.files import bases_at, write_bed, write_bigwig, write_fasta

LENGTH = 40_000


def gc_of(view, cut=0):
    return np.isin(view.column("sequence")[:, cut : -cut or None], dna.encode("GC")).mean(axis=1)


def inputs_of(view, flank):
    return list(zip(view.column("chrom"), view.column("start") - flank, view.column("end") + flank))


def assert_apart(spans, others):
    for name, start, end in spans:
        assert not [other for other in others if other[0] == name and other[1] < end and start < other[2]]


@pytest.fixture
def made(convert, tmp_path):
    """GC rises and falls along each chromosome, and the peaks lie where it is high. One track lacks chr4."""
    random = np.random.default_rng(0)
    gc = 0.45 + 0.2 * np.sin(np.arange(LENGTH) / 500)
    chromosomes = {}
    for name in ("chr1", "chr2", "chr3", "chr4"):
        letters = np.array(list("ATGC"))[2 * (random.random(LENGTH) < gc) + random.integers(2, size=LENGTH)]
        letters[20_000:23_000] = "N"
        letters[20_000:23_000:9] = "G"  # so that these are no gap
        chromosomes[name] = "".join(letters)
    starts = np.flatnonzero(gc[:19_000] > 0.55)
    rows = [
        (name, start, start + random.choice([20, 20, 20, 900]), ".", 0, random.choice(list("+-")))
        for name in ("chr1", "chr2", "chr4")
        for start in random.choice(starts, 25)
    ]
    values = {name: np.arange(LENGTH, dtype=np.float32) // 100 for name in ("chr1", "chr2", "chr3")}
    flags = ["--tracks", write_bigwig(tmp_path / "track.bw", values), "--bin", 4, "--folds", 2]
    folder = convert(write_fasta(tmp_path / "genome.fa", chromosomes), *flags)
    return folder, chromosomes, rows, write_bed(tmp_path / "peaks.bed", rows)


def peaks_of(made, split):
    return datapipe.open_records(made[0], split).windows(140, crop=20, margin=12, intervals=made[3])


def test_negatives_match_gc_in_their_split_and_touch_no_peak_of_any_split(made):
    folder, chromosomes, rows, _ = made
    every_peak = inputs_of(peaks_of(made, ["fold0", "fold1"]), 32)
    for split, other in (("fold0", "fold1"), ("fold1", "fold0")):
        peaks = peaks_of(made, split)
        peaks = peaks.select(np.arange(0, len(peaks), 2))
        negatives = genomics.negatives(peaks, ratio=3)
        assert len(negatives) == 3 * len(peaks) and negatives.schema == peaks.schema
        ours, theirs = (np.sort(gc_of(view) + gc_of(view, 12)) / 2 for view in (negatives, peaks))
        assert np.abs(ours - theirs.repeat(3)).mean() < 0.01
        assert f"GC of {ours.mean():.3f} for the peaks' {theirs.mean():.3f}" in repr(negatives)

        inputs = inputs_of(negatives, 32)
        assert len(set(inputs)) == len(inputs) and {name for name, _, _ in inputs} <= {"chr1", "chr2"}
        assert_apart(inputs, [*rows, *every_peak])
        assert_apart(inputs, inputs_of(datapipe.open_records(folder, other).windows(4), 0))
        for window, (name, start, end) in zip(negatives, inputs):
            bases = bases_at(chromosomes[name], start, end)
            assert dna.decode(window["sequence"]) == bases and bases.count("N") <= 16
            assert window["targets"].sum() == (np.arange(start + 20, end - 20) // 100).sum()


def test_the_seed_and_the_ratio_choose_the_negatives(made):
    peaks = peaks_of(made, ["fold0", "fold1"])
    made[3].unlink()  # the peaks are those that were read
    first, again, other = (genomics.negatives(peaks, seed=seed) for seed in (0, 0, 1))
    assert first.fingerprint == again.fingerprint
    assert len(set(inputs_of(first, 0)) & set(inputs_of(other, 0))) < 0.8 * len(first)
    assert np.array_equal(first.column("dataset_id"), peaks.column("dataset_id"))
    assert abs(len(genomics.negatives(peaks, ratio=0.25)) - len(peaks) / 4) <= 1
    twice = genomics.negatives(datapipe.mix([peaks, peaks]))
    assert len(set(inputs_of(twice, 0))) == 2 * len(peaks)


def test_peaks_and_negatives_share_batches(made):
    peaks = peaks_of(made, "fold0")
    both = datapipe.mix([peaks, genomics.negatives(peaks, ratio=2).weighted(0.5)])
    transforms = [Jitter(), ReverseComplement()]
    (batch,) = datapipe.numpy_batches(both, batching=2 * len(peaks), transforms=transforms)
    assert np.bincount(batch["dataset_id"]).tolist() == [len(peaks)] * 2
    assert batch["sequence"].shape[1] == 140 and not batch["strand"][batch["dataset_id"] == 1].any()


def test_too_few_candidates_stop_with_the_count_and_a_poor_match_is_told(convert, tmp_path):
    folder = convert(write_fasta(tmp_path / "genome.fa", {"chr1": "GC" * 40 + "AT" * 80}))
    peaks = datapipe.open_records(folder).windows(80).select([0])
    with pytest.raises(DataError, match=r"only 9 candidates for the 10 negatives"):
        genomics.negatives(peaks, ratio=10)
    with pytest.warns(UserWarning, match=r"mean GC of 0\.000 for the peaks' 1\.000"):
        assert genomics.negatives(peaks, ratio=9).column("start").tolist() == list(range(80, 161, 10))
    with pytest.raises(DataError, match="only 0 candidates"):
        genomics.negatives(datapipe.open_records(folder).windows(80))


def test_what_cannot_have_negatives_is_refused(made, convert, tmp_path):
    pieces, peaks = datapipe.open_records(made[0], "fold0"), peaks_of(made, "fold0")
    more = convert(tmp_path / "genome.fa", "--tracks", made[3], "--bin", 4, "--folds", 2, name="more")
    more = peaks_of((more, *made[1:]), "fold0")
    more = more.select(np.asarray(more.column("chrom") != "chr4"))
    for given, ratio, cause in [
        (made[0], 1, "takes a view of peaks"),
        (pieces, 1, "needs windows that are cut from a whole genome"),
        (pieces.select([0, 1]).windows(8), 1, "select among those"),
        (peaks.join(more), 1, "Join the genomes first"),
        (peaks, 0, "above 0"),
        (peaks, float("nan"), "above 0"),
    ]:
        with pytest.raises(UsageError, match=cause):
            genomics.negatives(given, ratio)


@pytest.mark.slow
def test_on_the_yeast_peaks(shared, convert):
    bed = shared("genome/yeast_Scc1.narrowPeak")
    rows = [
        (name, int(start), int(end)) for name, start, end, *_ in map(str.split, bed.read_text().splitlines())
    ]
    tracks = ["--tracks", shared("genome/yeast_Scc1.bw"), "--bin", 4]
    folder = convert(shared("genome/yeast_R64.fa.gz"), *tracks, "--assign", "test=XVI")
    for split in ("train", "test"):
        for length, crop, margin in ((2114, 557, 0), (1000, 0, 500)):
            peaks = datapipe.open_records(folder, split).windows(length, None, crop, margin, bed)
            negatives = genomics.negatives(peaks)
            assert len(negatives) == len(peaks) > 100
            for cut in {0, margin}:
                assert abs(gc_of(negatives, cut).mean() - gc_of(peaks, cut).mean()) < 0.01
            assert_apart(inputs_of(negatives, crop + margin), rows)
