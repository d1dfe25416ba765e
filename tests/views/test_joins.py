"""`records.join`, against the values that were written."""

import pickle
import shutil

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Field, UsageError
from datapipe.transforms import Normalize
from tests.format.test_fetching import bucket  # noqa: F401
from tests.support import assert_batches_equal, real_ids

pytestmark = pytest.mark.usefixtures("without_beam")


def rows_of(batches):
    for batch in batches:
        for row in np.flatnonzero(batch["row_mask"]):
            yield {key: values[row] for key, values in batch.items()}


@pytest.mark.parametrize("seed", range(12))
def test_any_two_views_are_joined_place_by_place(jets, stored, seed):
    random = np.random.default_rng(seed)
    folders, values = jets
    left, entries = datapipe.open_records(folders[0]), [(0, i) for i in range(240)]
    if seed % 2:
        left, entries = datapipe.mix(folders), entries + [(1, i) for i in range(70)]
    if seed % 3:
        chosen = random.permutation(len(left))[:150]
        left, entries = left.select(chosen), [entries[i] for i in chosen]
    times = random.integers(0, 3, len(left)) if seed % 4 == 0 else np.ones(len(left), int)
    left = left.weighted(times) if seed % 4 == 0 else left
    scores = [random.normal(size=(random.integers(1, 5), 2)) for _ in range(400)]
    right = datapipe.mix([stored("a", score=scores[:100]), stored("b", score=scores[100:])])
    places = random.permutation(400)[: len(left)]
    right = right.select(places) if seed < 8 else {"score": [scores[place] for place in places]}
    view = pickle.loads(pickle.dumps(left.join(right)))

    assert view.column("record_id").tolist() == [record_id for _, record_id in entries]
    for got, place in zip(view.column("score"), places, strict=True):
        np.testing.assert_array_equal(got, scores[place])
    options = {
        "batching": Buckets([16, 64], [8, 4]),
        "shuffle_window": [None, 2][seed % 5 < 2],
        "host_count": 2,
    }
    seen = []
    for host in range(2):
        for row in rows_of(datapipe.numpy_batches(view, host_index=host, **options)):
            dataset, record_id = row.get("dataset_id", 0), row["record_id"]
            seen.append(entries.index((dataset, record_id)))
            np.testing.assert_array_equal(row["score"][: row["score_length"]], scores[places[seen[-1]]])
            particles = row["particles"][: row["particles_length"]]
            np.testing.assert_array_equal(particles, values[dataset][record_id]["particles"])
    assert np.bincount(seen, minlength=len(left)).tolist() == times.tolist()


def test_a_join_keeps_the_order_of_batches_and_takes_numbers_times_and_text(jets):
    records = datapipe.open_records(jets[0][0])
    scores, names = np.arange(240, dtype=">f4"), [f"jet {n}" for n in range(240)]
    view = records.join({"score": scores, "name": names, "day": np.arange(240).astype("datetime64[D]")})
    fingerprint = view.fingerprint
    scores[:] = 0
    assert (view[7]["score"], view[7]["name"], view[7]["day"]) == (7, b"jet 7", 7)
    assert view.schema["day"].time_dtype == "datetime64[D]"
    assert view.source(7) == records.source(7)
    assert fingerprint != records.join({"score": scores, "name": names}).fingerprint
    assert real_ids(datapipe.numpy_batches(view, batching=16)) == real_ids(
        datapipe.numpy_batches(records, batching=16)
    )


@pytest.mark.parametrize("window", [None, 2])
def test_only_the_datasets_of_the_named_fields_are_read(stored, tmp_path, window):
    view = stored("a", x=np.arange(50)).join(stored("b", y=-np.arange(50)))
    for name, field, sign in (("a", "y", -1), ("b", "x", 1)):
        shutil.move(tmp_path / name, tmp_path / "away")
        (batch,) = datapipe.numpy_batches(view, batching=50, fields=[field], shuffle_window=window)
        assert batch[field].tolist() == (sign * batch["record_id"]).tolist()
        shutil.move(tmp_path / "away", tmp_path / name)


@pytest.mark.parametrize("seed", [0, 1], ids=["in one order", "in two orders"])
def test_both_datasets_on_a_store_are_fetched_once_and_in_few_requests(bucket, tmp_path, seed):  # noqa: F811
    x = np.arange(2000)
    datapipe.write({"x": x}, tmp_path / "a", num_shards=2, shuffle=bool(seed), quiet=True)
    datapipe.write({"y": -x}, tmp_path / "b", num_shards=3, shuffle=False, quiet=True)
    view = datapipe.open_records(f"s3://{tmp_path}/a").join(datapipe.open_records(f"s3://{tmp_path}/b"))
    bucket.reads.clear()
    rows = list(rows_of(datapipe.numpy_batches(view, batching=4, shuffle_window=2)))
    assert sorted((row["x"], -row["y"]) for row in rows) == list(zip(x, x))
    assert bucket.bytes_read <= sum(shard.stat().st_size for shard in tmp_path.glob("*/*.tfrecord"))
    assert len(bucket.reads) < 20


def test_common_fields_must_be_equal_whatever_their_dtypes(stored):
    pt = np.array([1.5, np.nan, 3.0, 4.0], np.float32)
    runs = [np.arange(n) for n in (1, 2, 3, 2)]
    records = stored("a", pt=pt, runs=runs)
    view = records.join(stored("b", pt=pt.astype(np.float64), runs=runs, y=np.arange(4)))
    assert view.schema.names == ["pt", "runs", "y"]
    assert records.join({"record_id": range(4), "pt": pt, "y": range(4)}).schema.names == view.schema.names
    for other, message in (
        ({"pt": [1.5, np.nan, 3.0, 5.0]}, "pt differs between record 3 of .*/a"),
        ({"runs": [[0], [0, 1], [0, 1, 3], [0, 1]]}, "runs differs between record 2"),
        ({"runs": [[0], [0], [1, 0, 1, 2], [0, 1]]}, "runs differs between record 1"),
        ({"pt": ["a"] * 4}, "pt differs between record 0"),
        ({"record_id": [0, 1, 3, 2], "y": range(4)}, "record_id differs .* index 2"),
        (records.select([0, 1, 3, 2]), "pt differs between record 2 .* and record 3"),
    ):
        with pytest.raises(UsageError, match=message):
            records.join(other)


def test_what_cannot_be_joined_is_refused_with_the_cause(stored):
    records = stored("a", x=np.arange(4))
    for other, message in (
        (stored("b", y=np.arange(5)), "4 records in .*/a .*, and 5 in .*/b"),
        (stored("c", y=np.arange(4)).weighted(2), "weights of their own"),
        ({"y": range(3)}, "y has 3 values, and there are 4 records"),
        ({"y": 1}, "single value"),
        ({"y": [1, None, 2, 3]}, "such as None"),
        ({"y": [np.zeros((n, n)) for n in range(1, 5)]}, "differ in more than their length"),
        ({"y": np.ma.masked_equal(range(4), 2)}, "masked"),
        ({"row_mask": range(4)}, "key row_mask of their own"),
        ({}, "needs a field"),
        ("folder", "takes records or a dict"),
    ):
        with pytest.raises(UsageError, match=message):
            records.join(other)


def test_datasets_that_were_held_out_differently_are_refused(tmp_path):
    for name, field, seed in (("a", "x", 0), ("b", "y", 0), ("c", "y", 1)):
        datapipe.write(
            {field: np.arange(100)}, tmp_path / name, holdout={"valid": 0.2}, seed=seed, quiet=True
        )
    a, b, c = (datapipe.open_records(tmp_path / name, "valid") for name in "abc")
    np.testing.assert_array_equal(a.join(b).column("y"), a.column("x"))
    with pytest.raises(UsageError, match="same splits and seed"):
        a.join(c)


def test_normalize_takes_each_fields_statistics_from_its_own_training_split(stored):
    x, y = np.arange(10.0), np.arange(10.0) ** 2
    stored("a", x=x), stored("b", y=y)
    valid = stored("a", "valid", x=x[:4]).join(stored("b", "valid", y=y[:4]))
    transforms = [Normalize("x"), Normalize("y")]
    (batch,) = datapipe.numpy_batches(valid, batching=4, shuffle=False, transforms=transforms)
    np.testing.assert_allclose(batch["x"], (x[:4] - x.mean()) / x.std())
    np.testing.assert_allclose(batch["y"], (y[:4] - y.mean()) / y.std())
    for other in ({"z": y[:4]}, stored("c", z=y[:4])):
        with pytest.raises(UsageError, match="no training split has its statistics"):
            datapipe.numpy_batches(valid.join(other), batching=4, transforms=[Normalize("z")])


def test_a_joined_follower_is_cut_with_its_leader_and_the_join_can_be_stored(tmp_path):
    x = [np.arange(n) for n in (3, 40, 17)]
    datapipe.write([{"x": row} for row in x], tmp_path / "a", quiet=True)
    fields = [Field("y", "array", "int64", (None,), follows="x")]
    datapipe.write([{"x": row, "y": -row} for row in x], tmp_path / "b", fields=fields, quiet=True)
    view = datapipe.open_records(tmp_path / "a").join(datapipe.open_records(tmp_path / "b"))
    options = {"batching": Buckets([8], [4], too_long="split"), "shuffle": False}
    batches = list(datapipe.numpy_batches(view, **options))
    assert all((batch["y"] == -batch["x"]).all() for batch in batches)
    assert sum(batch["y"].sum() for batch in batches) == -sum(map(sum, x))
    datapipe.write(view, tmp_path / "c", quiet=True)
    assert_batches_equal(datapipe.numpy_batches(tmp_path / "c", **options), batches)
