"""What belongs together stays in one split, and a holdout keeps its share, also over appends."""

import itertools

import numpy as np
import pytest

import datapipe
from datapipe import DataError, UsageError
from tests.support import column, write_h5

pytestmark = pytest.mark.usefixtures("without_beam")


def add(records, folder, **options):
    return datapipe.write(records, folder, append=True, quiet=True, **options)


def sizes_of(summary):
    return {split: found["records"] for split, found in summary["splits"].items()}


def values_by_split(folder, splits, field):
    return {split: column(datapipe.open_records(folder, split), field) for split in splits}


@pytest.mark.parametrize("dtype", ["int16", "int32", "float64", "complex64"])
@pytest.mark.parametrize("inner", [(), (3,)])
def test_values_of_variable_length_and_any_width_are_groups(tmp_path, dtype, inner):
    groups = [np.full((1 + number % 4, *inner), number, dtype) for number in range(40)]
    for rows in ([*groups, *groups[::2]], groups[::-1]):
        add({"g": rows}, tmp_path, group_by="g", holdout="valid=0.25")
    train, valid = (
        {row.flat[0] for row in rows} for rows in values_by_split(tmp_path, ["train", "valid"], "g").values()
    )
    assert (len(train & valid), len(train | valid)) == (0, 40)
    assert 7 <= len(valid) <= 13


def test_both_zeros_are_one_group_and_so_is_every_nan(tmp_path):
    with pytest.raises(DataError, match="only 2 values of g"):
        add({"g": [0.0, -0.0, np.nan, -np.nan]}, tmp_path, group_by="g", holdout="a=0.3,b=0.3")


@pytest.mark.parametrize("group_size", [None, 1, 3])
def test_a_holdout_keeps_its_share_over_many_small_appends(tmp_path, group_size):
    shares, start = {"valid": 0.02, "test": 0.1}, 0
    for count in (60, *[1, 3, 6] * 9):
        groups = np.arange(start, start + count) // (group_size or 1)  # some are added to by the next append
        sizes = sizes_of(add({"g": groups}, tmp_path, holdout=shares, group_by=group_size and "g"))
        start += count
        for split, share in shares.items():
            assert abs(sizes[split] - share * start) <= (group_size or 1) + 1
    stored = [set(values) for values in values_by_split(tmp_path, sizes, "g").values()]
    assert sum(map(len, stored)) == len(set().union(*stored))


def test_an_append_without_training_records_holds_none_out_of_another_split(tmp_path):
    add({"k": ["train"] * 10 + ["test"]}, tmp_path, split_by="k", holdout="valid=0.5")
    assert sizes_of(add({"k": ["test"] * 4}, tmp_path, holdout="valid=0.5")) == {
        "train": 5,
        "test": 5,
        "valid": 5,
    }


def test_an_append_of_records_that_are_marked_as_held_out_does_not_join_the_training_ones(tmp_path):
    add({"k": ["train"] * 2}, tmp_path)
    with pytest.raises(DataError, match="--split-by k"):
        add({"k": ["test"]}, tmp_path)
    assert sizes_of(add({"k": ["test"]}, tmp_path, split_by="k")) == {"train": 2, "test": 1}


def test_an_append_that_would_part_a_group_or_finds_it_parted_is_refused(tmp_path):
    add({"g": [1, 2], "h": [0, 1], "k": ["train"] * 2}, tmp_path / "a", group_by="g", assign="test=2")
    with pytest.raises(UsageError, match="--group-by is g in the dataset, and h here"):
        add({"g": [2], "h": [0], "k": ["train"]}, tmp_path / "a", group_by="h", holdout="valid=0.5")
    with pytest.raises(DataError, match="The g 1 is in both train and test"):
        add({"g": [1], "h": [0], "k": ["test"]}, tmp_path / "a", split_by="k")
    add({"g": [7] * 4}, tmp_path / "b", holdout="valid=0.5")
    with pytest.raises(DataError, match=r"The g 7 .* is in both train and valid"):
        add({"g": [7]}, tmp_path / "b", group_by="g", holdout="valid=0.5")


def fastq(path, names):
    path.write_text("".join(f"@{name}\nACGT\n+\n!!!!\n" for name in names))
    return path


def fragments_by_split(folder):
    names = values_by_split(folder, ["train", "valid"], "name")
    return [sorted(name.split()[0].partition(b"/")[0] for name in own) for own in names.values()]


@pytest.mark.parametrize("name", ["f{n}/{mate}", "f{n} {mate}:N:0"])
@pytest.mark.parametrize(
    "layout",
    [
        "two files",
        "interleaved",
        "joined",
        "trimmed apart",
        "appended",
        "appended backwards",
        "too many to count",
    ],
)
def test_mates_stay_in_one_split(tmp_path, monkeypatch, name, layout):
    first, second = ([name.format(n=n, mate=mate) for n in range(200)] for mate in (1, 2))
    out, options = tmp_path / "out", {"holdout": "valid=0.25", "quiet": True}
    inputs = [fastq(tmp_path / "R1.fq", first), fastq(tmp_path / "R2.fq", second)]
    if layout == "interleaved":
        inputs = [fastq(tmp_path / "both.fq", itertools.chain(*zip(first, second)))]
    if layout == "joined":
        inputs = [fastq(tmp_path / "both.fq", first + second)]
    if layout == "appended backwards":
        fastq(inputs[1], second[::-1])
    if layout == "trimmed apart":
        fastq(inputs[1], second[5:] + second[:5])
    if layout == "too many to count":
        monkeypatch.setattr("datapipe.sources.splits.planner._COUNTED_TEXT_BYTES", 0)
    if layout.startswith("appended"):
        datapipe.convert(inputs[0], out, **options)
        inputs.pop(0).unlink()
        options = {"append": True, "quiet": True}
    datapipe.convert(inputs, out, **options)
    train, valid = fragments_by_split(out)
    assert (len(train) + len(valid), set(train) & set(valid)) == (400, set())
    assert len(valid) == pytest.approx(100, abs=30 if layout == "too many to count" else 0)


def test_mates_that_cannot_be_kept_together_stop_the_job_with_a_remedy_that_works(tmp_path):
    inputs = [fastq(tmp_path / f"R{mate}.fq", [f"f{n}/{mate}" for n in range(40)]) for mate in (1, 2)]
    out, options = tmp_path / "out", {"holdout": "valid=0.25", "quiet": True}
    with pytest.raises(DataError, match=r"f0/1 and f0/2 are mates.* -f s=sequence -f fragment=fragment$"):
        datapipe.convert(inputs, out, ["s=sequence"], **options)
    with pytest.raises(DataError, match="grouping by sequence would"):
        datapipe.convert(inputs, out, group_by="sequence", **options)
    datapipe.convert(inputs, out, ["s=sequence", "fragment=fragment"], **options)
    assert len(set(column(datapipe.open_records(out, "valid"), "fragment"))) == 10
    datapipe.convert(inputs[0], out, ["s=sequence"], overwrite=True, **options)
    with pytest.raises(DataError, match="are mates"):
        datapipe.convert(inputs[1], out, append=True, quiet=True)


@pytest.mark.parametrize(("name", "fragments"), [("SRR9.{n}.{mate} {n}", 10), ("SRR{n}.{mate}", 20)])
def test_the_sequence_read_archives_third_number_is_the_mates(tmp_path, name, fragments):
    inputs = [
        fastq(tmp_path / f"{mate}.fq", [name.format(n=n, mate=mate) for n in range(40)]) for mate in (1, 2)
    ]
    datapipe.convert(inputs, tmp_path / "out", ["f=fragment"], holdout="valid=0.25", quiet=True)
    held = column(datapipe.open_records(tmp_path / "out", "valid"), "f")
    assert (len(held), len(set(held))) == (20, fragments)


def test_the_summary_names_two_mates(cli, tmp_path):
    reads = fastq(tmp_path / "a.fq", [f"f{n}/{mate}" for n in range(20) for mate in (1, 2)])
    printed = cli("gen", reads, "-o", tmp_path / "out", "--holdout", "valid=0.25")[1]
    assert "Mates, such as f0/1 and f0/2, stay in one split." in printed.splitlines()


def test_reads_that_begin_with_their_samples_name_are_no_mates(tmp_path):
    reads = fastq(tmp_path / "a.fq", [f"sample read{n}" for n in range(40)])
    summary = datapipe.convert(reads, tmp_path / "out", ["s=sequence"], holdout="valid=0.25", quiet=True)
    assert sizes_of(summary) == {"train": 30, "valid": 10}


def windows(chroms, starts, **others):
    """Targets of 10 bases, in inputs of 20."""
    starts = np.array(starts)
    return {"chrom": chroms, "start": starts, "end": starts + 10, "s": ["A" * 20] * len(starts), **others}


def bases_by_split(folder):
    return [
        {
            (r["chrom"], base)
            for r in datapipe.open_records(folder, split)
            for base in range(r["start"] - 5, r["end"] + 5)
        }
        for split in ("train", "valid")
    ]


def test_windows_that_overlap_stay_in_one_split_also_when_they_are_appended(tmp_path):
    random = np.random.default_rng(0)
    chroms, starts = random.choice(["chr1", "chr2"], 200), random.integers(5, 3000, 200)
    sizes = sizes_of(add(windows(chroms, starts), tmp_path, dna="s", holdout="valid=0.2"))
    assert sizes["valid"] == pytest.approx(40, abs=4)
    assert sizes_of(add(windows(chroms, starts), tmp_path)) == {split: 2 * n for split, n in sizes.items()}
    train, valid = bases_by_split(tmp_path)
    assert not train & valid


def test_windows_that_cannot_be_kept_apart_stop_the_job(tmp_path):
    options = {"dna": "s", "holdout": "valid=0.5"}
    with pytest.raises(DataError, match="only 1 chains of overlapping windows"):
        add(windows(["chr1"] * 4, [10, 29, 48, 67]), tmp_path / "out", **options)
    with pytest.raises(DataError, match="Grouping by donor puts windows that overlap"):
        add(windows(["chr1"] * 2, [10, 29], donor=[1, 2]), tmp_path / "out", group_by="donor", **options)
    add(windows(["chr1"] * 2, [10, 30], donor=[1, 2]), tmp_path / "donors", group_by="donor", **options)
    add(windows(["chr1"] * 2, [10, 30]), tmp_path / "out", **options)
    with pytest.raises(DataError, match="is in both train and valid"):
        add(windows(["chr1"], [20]), tmp_path / "out")


def test_windows_of_an_hdf5_file_are_kept_together_too(tmp_path):
    starts = np.arange(60) // 3 * 100 + np.arange(60) % 3
    source = write_h5(tmp_path / "a.h5", {"chrom": [b"chr1"] * 60, "start": starts, "end": starts + 10})
    datapipe.convert(source, tmp_path / "out", holdout="valid=0.25", quiet=True)
    valid = datapipe.open_records(tmp_path / "out", "valid").column("start")
    assert np.unique(valid // 100, return_counts=True)[1].tolist() == [3] * 5
