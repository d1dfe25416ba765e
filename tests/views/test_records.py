"""Columns, statistics, pickling, and what a wrong call is told."""

import pickle

import numpy as np
import pytest

import benchmarks.views
import datapipe
from datapipe import DataError, Field, Schema, UsageError, mix
from datapipe._core.ragged import Ragged
from datapipe.format.framing import Streams
from datapipe.format.manifest import Manifest
from tests.format.handmade import write_part
from tests.reading.small_datasets import stored_arrays, stored_images


def test_statistics_are_of_each_channel_of_a_views_own_records(jets):
    view = mix(jets[0]).select(range(200, 300)).weighted(np.arange(100))
    values = np.concatenate([jet["particles"] for jet in (jets[1][0] + jets[1][1])[200:300]]).astype(float)
    found = view.statistics("particles")
    for name in ("mean", "std", "min", "max"):
        np.testing.assert_allclose(getattr(found, name), getattr(values, name)(axis=0), rtol=1e-10)
    assert found.non_finite.tolist() == [0, 0, 0]
    assert view.statistics("tags").max == 8


def test_statistics_count_what_is_not_finite_and_stay_exact_far_from_zero(stored):
    x = np.random.default_rng(0).normal(1e9, 1, (3, 70_000, 3))
    x[0, 0, 0], x[2, 5, 0], x[..., 2] = np.nan, -np.inf, np.nan
    found = stored("far", x=x).statistics("x")
    finite = x[..., 0][np.isfinite(x[..., 0])]
    assert found.non_finite.tolist() == [2, 0, 210_000]
    np.testing.assert_allclose(found.std, [finite.std(), x[..., 1].std(), np.nan], rtol=1e-6)
    np.testing.assert_equal(found.min, [finite.min(), x[..., 1].min(), np.nan])


def test_statistics_leave_out_the_padding_of_images_of_several_sizes(tmp_path):
    images = np.zeros((2, 4, 4, 1), np.uint8)
    images[0, :2, :3], images[1, :3, :2] = 10, 30
    found = datapipe.open_records(stored_images(tmp_path, images, [[2, 3, 1], [3, 2, 1]])).statistics("image")
    assert (found.mean.tolist(), found.std.tolist(), found.min.tolist()) == ([20], [10], [10])


def test_the_fingerprint_tells_views_apart(jets):
    records = datapipe.open_records(jets[0][0])
    views = [records, records.select([1, 2]), records.select([2, 1]), records.weighted(2), mix([records])]
    assert len({view.fingerprint for view in views}) == 5
    assert records.select([1, 2]).fingerprint == views[1].fingerprint


def test_a_pickled_view_outlives_an_append_and_refuses_a_rewritten_dataset(stored, tmp_path):
    pickled = pickle.dumps(stored("growing", x=np.arange(3)).weighted(2))
    assert len(stored("growing", x=np.arange(3, 5))) == 5
    assert pickle.loads(pickled).column("x").tolist() == [0, 1, 2]
    (tmp_path / "growing/manifest.json").unlink()
    stored("growing", x=np.arange(7, 10))
    with pytest.raises(DataError, match="has changed since it was opened"):
        pickle.loads(pickled)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda r: r.weighted([1] * 69 + [-1]), "index 69 is negative"),
        (lambda r: r.weighted([np.nan] * 70), "index 0 is NaN"),
        (lambda r: r.weighted(np.inf), "infinite"),
        (lambda r: r.weighted([1, 2]), r"shape \[2\], and there are 70"),
        (lambda r: r.weighted(np.zeros(70)), "nothing is left"),
        (lambda r: r.weighted(0.001), "not a probability"),
        (lambda r: r.weighted(1e12), "the limit is"),
        (lambda r: r.weighted("pt"), "must be a number"),
        (lambda r: r.weighted([0] + [1] * 69).select([0]), "nothing is left"),
        (lambda r: r.select(np.ones(69, bool)), r"mask has the shape \[69\]"),
        (lambda r: r.select(r.column("run") == "run9"), "none of the 70"),
        (lambda r: r.select([]), "empty"),
        (lambda r: r.select([70]), "no record 70"),
        (lambda r: r.select([-1]), "no record -1"),
        (lambda r: r.select([0, 1, 1, 0, 1]), "weighted.*mask"),
        (lambda r: r.select({1, 2}), "takes no set"),
        (lambda r: r.weighted({0: 2}), "takes no dict"),
        (lambda r: datapipe.open_records(r), "open already"),
        (lambda r: datapipe.numpy_batches(np.ones(3), batching=4), "datapipe.write"),
        (lambda r: r.select([0.5]), "whole numbers or a mask"),
        (lambda r: r.select([[0], [1, 2]]), "flat list"),
        (lambda r: r.balanced("pt"), "np.digitize"),
        (lambda r: r.balanced("tags"), "one class for each record"),
        (lambda r: r.balanced("lable"), "Did you mean label"),
        (lambda r: r.statistics("run"), "real numbers"),
        (lambda r: mix([r, r], shares=[1]), "one share for each of the 2"),
        (lambda r: mix([r, r], shares=[1, -1]), "negative"),
        (lambda r: mix([r, r], shares=[0, 0]), "nothing is left"),
        (lambda r: mix(r), r"mix\(\[a, b\]\)"),
        (lambda r: mix([]), "one or more"),
        (lambda r: r[:5], "records.select"),
        (lambda r: r[np.array([1, 2])], "records.select"),
        (lambda r: r["pt"], r'records.column\("pt"\)'),
        (lambda r: datapipe.numpy_batches([r, r], batching=4), "datapipe.mix"),
        (lambda r: datapipe.numpy_batches(r, "valid", batching=4), "already open"),
    ],
)
def test_a_wrong_call_is_told_the_cause(jets, call, cause):
    with pytest.raises(UsageError, match=cause):
        call(datapipe.open_records(jets[0][1]))


@pytest.mark.parametrize("split", [[], ["train", "train"], [1], None])
def test_a_wrong_list_of_splits_is_told_the_splits(jets, split):
    with pytest.raises(UsageError, match="The splits are train"):
        datapipe.open_records(jets[0][0], split)


def test_a_column_is_read_without_inflating_the_large_field(tmp_path):
    """The images' streams are sound as bytes and nonsense as zlib, so any attempt to inflate them fails."""

    def spoil(columns):
        columns["image"] = Streams(Ragged.of_bytes([b"no zlib"] * 3), columns["image"].lengths)

    schema = Schema.of(
        [Field("image", "array", "uint8", (64, 64), compressed=True), Field("y", "array", "int8", ())]
    )
    write_part(tmp_path, schema, [{"image": np.zeros((64, 64)), "y": y} for y in (0, 0, 1)], forge=spoil)
    records = datapipe.open_records(tmp_path)
    assert records.balanced("y").column("y").tolist() == [0, 0, 1]
    with pytest.raises(DataError, match="damaged"):
        records.column("image")


@pytest.mark.slow
def test_the_benchmark_of_views_runs(capsys):
    benchmarks.views.main(["--quick"])
    assert capsys.readouterr().out.count(" GB |") == 24


def test_select_takes_what_numpy_gives(jets):
    records = datapipe.open_records(jets[0][1])
    mask = np.arange(70) % 30 == 1
    for chosen in (
        mask,
        mask.tolist(),
        np.where(mask),
        np.uint64([1, 31, 61]),
        range(1, 70, 30),
        (1, 31, 61),
    ):
        assert records.select(chosen).column("record_id").tolist() == [1, 31, 61]


def test_probabilities_given_as_weights_are_refused(jets):
    with pytest.raises(datapipe.UsageError, match=r"one of these 240 records.*not a probability"):
        datapipe.open_records(jets[0][0]).weighted(np.full(240, 1 / 240))


@pytest.mark.parametrize("spell", [str, str.encode])
def test_a_column_of_text_can_be_compared_with_str_and_with_bytes(tmp_path, spell):
    values = [b"chr1", b"chr8", "é".encode(), b"\xff\0", b"chr8"]
    schema = Schema.of([Field("chrom", "text", "uint8", (None,))])
    column = datapipe.open_records(write_part(tmp_path, schema, [{"chrom": v} for v in values])).column(
        "chrom"
    )
    assert (column != spell("chr8")).tolist() == [True, False, True, True, False]
    assert (column == spell("é")).tolist() == [False, False, True, False, False]
    assert np.isin(column, [spell("chr1"), spell("é")]).tolist() == [True, False, True, False, False]
    assert [value in {spell("chr8")} for value in column] == [False, True, False, False, True]
    assert (column == column[1]).sum() == np.isin(column, [column[1]]).sum() == 2
    assert list(map(bytes, pickle.loads(pickle.dumps(column)))) == values


def test_unpickling_many_splits_reads_their_manifest_once(tmp_path, monkeypatch):
    names = list("abcde")
    for name in names:
        stored_arrays(tmp_path, name, x=np.zeros(1))
    pickled, reads = pickle.dumps(datapipe.open_records(tmp_path, names)), []
    decode = Manifest.decode
    monkeypatch.setattr(Manifest, "decode", lambda *arguments: reads.append(1) or decode(*arguments))
    assert (len(pickle.loads(pickled)), len(reads)) == (5, 1)
