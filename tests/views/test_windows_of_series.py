"""`records.windows` on stored series, against plain slicing."""

import pickle
import time

import h5py
import numpy as np
import pytest

import datapipe
from datapipe import Field, UsageError
from datapipe._core.threads import parallel_map
from datapipe.dataset import steps, windows
from datapipe.planning import lanes
from datapipe.transforms import Jitter, Normalize
from tests.format.handmade import assert_records_equal, flip
from tests.format.test_fetching import bucket  # noqa: F401
from tests.support import assert_batches_equal, real_ids

pytestmark = pytest.mark.usefixtures("without_beam")

BIN = 4
LENGTHS = (4000, 48, 2480)  # a quarter of each is whole bins


def random_series(lengths, seed=0):
    random = np.random.default_rng(seed)
    return [
        {"x": random.normal(5, 2, (length, 6)).astype(np.float32), "y": random.integers(0, 99, length // BIN)}
        for length in lengths
    ]


def write(folder, tables, **options):
    fields = [Field("y", "array", "int64", (None,), follows="x", bin=BIN)] if "y" in tables[0] else ()
    datapipe.write(tables, folder, series=True, fields=fields, workers=1, quiet=True, **options)
    return folder


@pytest.fixture(scope="module")
def series(tmp_path_factory):
    """The values, and two datasets of them whose last quarters are held out. The second is compressed."""
    folder, tables = tmp_path_factory.mktemp("series"), random_series(LENGTHS)
    options = {"holdout": {"valid": 0.25}, "num_shards": 3}
    return tables, [
        write(folder / "a", tables, **options),
        write(folder / "b", tables, compress=True, **options),
    ]


def sliced(tables, split, length, stride, crop=0, margin=0):
    flank, span = crop + margin, length - 2 * crop
    for number, table in enumerate(tables):
        total = len(table["x"])
        low, high = (0, total * 3 // 4) if split == "train" else (total * 3 // 4, total)
        for start in range(-(-(low + flank) // BIN) * BIN, high - span - flank + 1, stride):
            x = table["x"][start - flank : start + span + flank]
            y = table["y"][(start - margin) // BIN : (start + span + margin) // BIN]
            yield {"x": x, "y": y, "series": number, "start": start, "end": start + span}


@pytest.mark.parametrize("seed", range(16))
def test_every_window_comes_once_and_equals_its_slice_on_any_hosts_and_after_resuming(
    series, monkeypatch, seed
):
    random = np.random.default_rng(seed)
    tables, folders = series
    if seed % 3:
        monkeypatch.setattr(steps, "KEPT_BYTES", 20_000)
        monkeypatch.setattr(steps, "_LOCAL_FETCH_BYTES", 15_000)
        monkeypatch.setattr(lanes, "_SMALLEST_BLOCK_BYTES", 1)
        monkeypatch.setattr(windows, "_SHARD_BYTES", 10_000)
    split, crop, margin = ["train", "valid"][seed // 8], random.integers(9), BIN * random.integers(1, 4)
    length, stride = BIN * random.integers(11, 110) + 2 * crop, BIN * random.integers(1, 30)
    view = datapipe.open_records(folders[seed % 2], split).windows(length, stride, crop, margin)
    expected = list(sliced(tables, split, length, stride, crop, margin))
    assert_records_equal(view, expected)
    assert "1 series is too short" in repr(view)

    options = {
        "batching": 8,
        "transforms": [Jitter()],
        "shuffle_window": [None, 2][seed % 4 // 2],
        "seed": seed,
    }
    whole = list(datapipe.numpy_batches(view, **options))
    assert sorted(real_ids(whole)) == list(range(len(expected)))
    for batch in whole:
        for row in np.flatnonzero(batch["row_mask"]):
            table, start = tables[batch["series"][row]], batch["start"][row]
            assert start == expected[batch["record_id"][row]]["start"]
            start += batch["record_offset"][row] - margin
            np.testing.assert_array_equal(batch["x"][row], table["x"][start - crop :][:length])
            np.testing.assert_array_equal(
                batch["y"][row], table["y"][start // BIN :][: (length - 2 * crop) // BIN]
            )
    copy, step = pickle.loads(pickle.dumps(view)), random.integers(len(whole))
    for host in range(2):
        resumed = datapipe.numpy_batches(copy, host_index=host, host_count=2, start_step=step, **options)
        shares = [{key: values[4 * host :][:4] for key, values in batch.items()} for batch in whole[step:]]
        assert_batches_equal(resumed, shares)


def test_windows_are_selected_weighed_and_mixed_like_any_records(series):
    tables, folders = series
    expected = [list(sliced(tables, split, 64, 64)) for split in ("train", "valid")]
    both = datapipe.open_records(folders[0], ["train", "valid"]).windows(64)
    assert_records_equal(both, expected[0] + expected[1])
    assert both.column("dataset_id").tolist() == [0] * len(expected[0]) + [1] * len(expected[1])
    view = both.select(both.column("series") == 2).weighted(2)
    starts = [
        start
        for batch in datapipe.numpy_batches(view, batching=4, shuffle_window=2)
        for start in batch["start"][batch["row_mask"]]
    ]
    assert sorted(starts) == sorted(2 * [w["start"] for w in expected[0] + expected[1] if w["series"] == 2])
    assert (
        len(
            {
                both.fingerprint,
                *(datapipe.open_records(folders[0]).windows(64, n).fingerprint for n in (8, 64)),
            }
        )
        == 3
    )


def test_windows_of_some_pieces_stay_within_them(series):
    tables, folders = series
    records = datapipe.open_records(folders[0])
    edges = np.cumsum([0, *records.lengths])
    view = records.select([1, 2, 4]).windows(32, 4)
    starts = [*range(edges[1], edges[3] - 31, 4), *range(edges[4], edges[5] - 31, 4)]
    assert_records_equal(
        view, [{"start": start, "x": tables[0]["x"][start : start + 32]} for start in starts]
    )
    with pytest.raises(UsageError, match="may hold records that this view holds out"):
        datapipe.numpy_batches(view, batching=4, transforms=[Normalize("x")])


def test_normalize_counts_each_step_of_the_training_split_once(series):
    tables, folders = series
    train = np.concatenate([table["x"][: len(table["x"]) * 3 // 4] for table in tables]).astype(float)
    view = datapipe.open_records(folders[1], "valid").windows(64, 4)
    batch = datapipe.numpy_batches(view, batching=2, shuffle=False, transforms=[Normalize("x")])[0]
    expected = (tables[0]["x"][3004:3068] - train.mean(axis=0)) / train.std(axis=0)
    np.testing.assert_allclose(batch["x"][1], expected, atol=1e-5)


def test_normalize_knows_the_steps_of_a_window_that_has_more_channels(series):
    tables, folders = series
    train = np.concatenate([table["x"][: len(table["x"]) * 3 // 4] for table in tables]).astype(float)
    view = datapipe.open_records(folders[0]).windows(4)
    batch = datapipe.numpy_batches(view, batching=1, shuffle=False, transforms=[Normalize("x")])[0]
    np.testing.assert_allclose(batch["x"][0], (train[:4] - train.mean(axis=0)) / train.std(axis=0), atol=1e-5)


def test_jitter_moves_joined_windows_together_if_only_one_side_has_bins(series, tmp_path):
    tables, folders = series
    other = write(tmp_path / "other", [{"z": table["x"][:, 0]} for table in tables], holdout={"valid": 0.25})
    first, second = (datapipe.open_records(folder).windows(64, margin=8) for folder in (folders[0], other))
    both = first.select(range(20, 0, -1)).join(second.select(range(20, 0, -1)).join({"n": range(20)}))
    batch = datapipe.numpy_batches(both, batching=20, transforms=[Jitter()])[0]
    np.testing.assert_array_equal(batch["z"], batch["x"][..., 0])
    with pytest.raises(UsageError, match="same margin"):
        first.select([0]).join(datapipe.open_records(other).windows(64, 8).select([1]))


def test_jitter_does_not_leave_behind_a_joined_array_that_may_lie_along_the_windows(series):
    view = datapipe.open_records(series[1][0]).windows(64, margin=8)
    teacher = view.column("y")[:, 2:-2]
    view = view.join({"teacher": teacher})
    with pytest.raises(UsageError, match=r"keep=\['teacher'\]"):
        datapipe.numpy_batches(view, batching=4, transforms=[Jitter()])
    batch = datapipe.numpy_batches(view, batching=4, shuffle=False, transforms=[Jitter(keep="teacher")])[0]
    np.testing.assert_array_equal(batch["teacher"], teacher[:4])


def test_normalize_gives_a_series_of_single_numbers_one_mean(tmp_path):
    x = np.arange(100.0)
    view = datapipe.open_records(write(tmp_path / "series", [{"x": x}])).windows(10, margin=2)
    batch = datapipe.numpy_batches(view, batching=1, shuffle=False, transforms=[Normalize("x")])[0]
    np.testing.assert_allclose(batch["x"][0], (x[2:12] - x.mean()) / x.std())


def test_predictions_come_in_the_windows_order_with_their_places(series, tmp_path):
    tables, folders = series
    view, expected = datapipe.open_records(folders[0]).windows(128), list(sliced(tables, "train", 128, 128))
    datapipe.predict(lambda batch: batch["y"].sum(axis=1), view, batching=5, out=tmp_path / "out.h5")
    with h5py.File(tmp_path / "out.h5") as file:
        assert file["prediction"][:].tolist() == [window["y"].sum() for window in expected]
        for name, key in (("series", "series"), ("start", "start"), ("source_row", "start")):
            assert file[name][:].tolist() == [window[key] for window in expected]


def test_windows_can_be_stored_but_not_held_out_from_those_that_they_overlap(series, tmp_path):
    tables, folders = series
    view = datapipe.open_records(folders[0], "valid").windows(72, 32, crop=4, margin=8)
    datapipe.write(view, tmp_path / "stored", quiet=True)
    stored = datapipe.open_records(tmp_path / "stored")
    assert stored.schema == view.schema
    assert_records_equal(stored, list(sliced(tables, "valid", 72, 32, 4, 8)))
    records = datapipe.open_records(folders[0], "valid")
    two_strides = datapipe.mix([records.windows(72), records.windows(72, 80)])
    for overlapping in (view, stored, two_strides, records.windows(72, crop=4)):
        with pytest.raises(UsageError, match="overlap"):
            datapipe.write(overlapping, tmp_path / "leak", holdout={"test": 0.5}, quiet=True)
    apart = view.select(np.flatnonzero(view.column("series") == 0)[::3])
    assert datapipe.write(apart, tmp_path / "apart", holdout={"test": 0.5}, quiet=True)["written"] == len(
        apart
    )


def test_intervals_name_their_series(series, tmp_path):
    tables, folders = series
    (tmp_path / "events.bed").write_text(
        "2\t1000\t1040\n0\t3500\t3501\n0\t2990\t3010\n0\t500\t501\n0\t3\t4\n"
    )
    view = datapipe.open_records(folders[0]).windows(40, intervals=tmp_path / "events.bed")
    assert_records_equal(view, [{"x": tables[2]["x"][1000:1040]}, {"x": tables[0]["x"][480:520]}])
    assert view.source(1) == {"file": str(tmp_path / "events.bed"), "row": 3}
    assert "2 that no stretch of one split holds" in repr(view)


@pytest.mark.parametrize("crop", [0, 8])
def test_series_are_joined_step_by_step_before_or_after_they_are_cut(series, tmp_path, crop):
    tables, folders = series
    more = [{"z": np.arange(len(table["x"]), dtype=np.int16), "y": table["y"]} for table in tables]
    fields = [Field("y", "array", "int64", (None,), follows="z", bin=BIN)]
    options = {"series": True, "fields": fields, "holdout": {"valid": 0.25}, "quiet": True}
    datapipe.write(more, tmp_path / "more", **options)
    left, right = (datapipe.open_records(folder, "valid") for folder in (folders[1], tmp_path / "more"))
    assert len(left) != len(right)
    expected = list(sliced(tables, "valid", 200, 28, crop))
    before = left.join(right).windows(200, 28, crop)
    assert_records_equal(before, [w | {"z": np.arange(w["start"], w["end"])} for w in expected])
    after = pickle.loads(pickle.dumps(left.windows(200, 28, crop).join(right.windows(200, 28, crop))))
    assert_records_equal(after, [w | {"z": np.arange(w["start"] - crop, w["end"] + crop)} for w in expected])

    more[2]["y"] = np.append(more[2]["y"][:-1], -1)
    datapipe.write(more, tmp_path / "other", **options)
    datapipe.write(more[::-1], tmp_path / "reversed", **options)
    for other, message in (
        (datapipe.open_records(tmp_path / "other", "valid"), r"y differs .* first in 2 from [\d,]+ to 2,480"),
        (datapipe.open_records(tmp_path / "more"), "the splits hold different steps"),
        (datapipe.open_records(tmp_path / "reversed", "valid"), "4,000 steps in the first, and 2,480"),
        (right.windows(8), "only some hold series"),
        ({"z": range(len(left))}, "Take its windows"),
    ):
        with pytest.raises(UsageError, match=message):
            left.join(other)


def test_windows_that_cannot_be_are_refused_with_the_cause(series, monkeypatch):
    records = datapipe.open_records(series[1][0], "valid")
    for options, message in (
        ({"length": 1004}, "needs 1,004 steps, and the longest stretch of the split has 1,000"),
        ({"length": 1000, "margin": 4}, "needs 1,008 steps, with its margins"),
        ({"length": 10**30}, "No window fits"),
        ({"length": 10}, "bins of 4 do not divide. Use length=8 or 12"),
        ({"length": 8, "stride": 6}, "Use stride=4 or 8"),
        ({"length": 8, "margin": 2}, "Use margin=4"),
        ({"length": 8, "crop": 4}, "leaves nothing"),
        ({"length": 8.0}, "length must be a whole number"),
        ({"length": 8, "stride": 0}, "stride must be a whole number"),
        ({"length": 8, "stride": 4, "intervals": "x.bed"}, "Use one of them"),
        ({"length": 8, "intervals": [("0", 1, 2)]}, "takes the path"),
    ):
        with pytest.raises(UsageError, match=message):
            records.windows(**options)


def test_damage_is_reported_and_never_cut_into_a_window(tmp_path):
    folder = write(tmp_path / "series", random_series([2000]))
    flip(next(folder.glob("*.tfrecord")), 20_000)
    with pytest.raises(datapipe.DataError, match="fails its checksum"):
        list(datapipe.numpy_batches(datapipe.open_records(folder).windows(64), batching=4, shuffle_window=2))


@pytest.mark.parametrize(("kept", "hosts"), [(1 << 30, 1), (1, 1), (1, 2)])
def test_a_store_gives_each_byte_about_once_an_epoch(bucket, tmp_path, monkeypatch, kept, hosts):  # noqa: F811
    monkeypatch.setattr(steps, "KEPT_BYTES", kept)
    monkeypatch.setattr(lanes, "_SMALLEST_BLOCK_BYTES", 100_000)
    monkeypatch.setattr(windows, "_SHARD_BYTES", 200_000)
    x = np.arange(1_000_000)
    folder = write(tmp_path / "series", [{"x": x}], num_shards=3)
    size = sum(shard.stat().st_size for shard in folder.glob("*.tfrecord"))
    monkeypatch.setattr("datapipe.reading.batches._GROUP_BYTES", 100_000)
    starts = []
    for host in range(hosts):
        view = datapipe.open_records(f"s3://{folder}").windows(512, 128)
        for batch in datapipe.numpy_batches(view, batching=2, host_index=host, host_count=hosts):
            assert (batch["x"][:, -1] == batch["start"] + 511)[batch["row_mask"]].all()
            starts += batch["start"][batch["row_mask"]].tolist()
    assert sorted(starts) == list(range(0, len(x) - 511, 128))
    assert 0.99 * size < bucket.bytes_read < 1.2 * size
    assert len(bucket.reads) < 150


def test_threads_that_need_the_same_blocks_fetch_them_once(bucket, tmp_path, monkeypatch):  # noqa: F811
    folder = write(tmp_path / "series", [{"x": np.arange(100_000)}])
    load = steps.Steps.load
    monkeypatch.setattr(steps.Steps, "load", lambda *arguments: (time.sleep(0.05), load(*arguments)))
    batches = datapipe.numpy_batches(datapipe.open_records(f"s3://{folder}").windows(64), batching=64)
    parallel_map(batches.__getitem__, range(4), threads=4)
    assert bucket.bytes_read < 1.2 * sum(shard.stat().st_size for shard in folder.glob("*.tfrecord"))
