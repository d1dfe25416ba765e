"""What all three readers promise."""

import itertools
import subprocess
import sys
import warnings
from collections import Counter

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Field, Packing, UsageError
from tests.reading.small_datasets import stored
from tests.support import (
    as_numpy,
    assert_batches_equal,
    assert_matches_source,
    pieces_in,
    real_ids,
)

BUCKETS = Buckets([24, 64, 200], [24, 12, 6])
BATCHINGS = {"buckets": BUCKETS, "packing": Packing(256, 6, gap=3), "size": 36}


@pytest.mark.parametrize("window", [None, 2])
@pytest.mark.parametrize("batching", BATCHINGS)
def test_hosts_agree_on_every_shape_and_see_each_record_once_per_epoch(
    either_reader, reads, batching, window
):
    path, values = reads
    options = {"batching": BATCHINGS[batching], "shuffle_window": window, "epochs": 2, "host_count": 3}
    datasets = [either_reader(path, host_index=host, **options) for host in range(3)]
    hosts = [as_numpy(dataset) for dataset in datasets]
    shapes = [[{key: value.shape for key, value in batch.items()} for batch in host] for host in hosts]
    assert shapes[0] == shapes[1] == shapes[2]
    assert len(shapes[0]) == len(datasets[0])
    assert len({str(shape) for shape in shapes[0]}) == (3 if batching == "buckets" else 1)
    half = len(hosts[0]) // 2
    first, second = (
        real_ids([b for host in hosts for b in host[part]]) for part in (slice(half), slice(half, None))
    )
    assert sorted(first) == sorted(second) == list(range(600))
    assert first != second
    assert_matches_source(hosts[1], values)


@pytest.mark.parametrize("batching", BATCHINGS)
def test_a_resumed_reader_goes_on_with_the_same_batches(either_reader, reads, batching):
    options = {"batching": BATCHINGS[batching], "seed": 3}
    whole = as_numpy(either_reader(reads[0], epochs=3, **options))
    start = len(whole) // 2
    resumed = either_reader(reads[0], epochs=None, start_step=start, **options)
    assert_batches_equal(as_numpy(itertools.islice(resumed, len(whole) - start)), whole[start:])


def test_the_batch_has_the_documented_keys_and_dtypes(reader, reads):
    batch = as_numpy(reader(reads[0], batching=700, fields=["x", "y", "name"], shuffle=False))[0]
    assert {key: value.dtype.name for key, value in batch.items()} == {
        "x": "uint8",
        "x_length": "int32",
        "y": "int64",
        "name": "object",
        "name_length": "int32",
        "record_id": "int64",
        "row_mask": "bool",
    }
    assert batch["x"].shape == (700, max(map(len, reads[1]["x"])))
    assert batch["record_id"][600:].tolist() == [-1] * 100


def test_each_field_has_its_own_length_in_each_bucket(either_reader, reads):
    path, values = reads
    for batch in as_numpy(either_reader(path, batching=BUCKETS)):
        length = batch["x"].shape[1]
        shorter = ([0, *BUCKETS.lengths])[BUCKETS.lengths.index(length)]
        longest = max(len(own) for own, x in zip(values["own"], values["x"]) if shorter < len(x) <= length)
        assert (batch["own"].shape[1], batch["binned"].shape[1]) == (-(-longest // 8) * 8, length // 4)


def test_packed_records_keep_their_gap(either_reader, reads):
    for batch in as_numpy(either_reader(reads[0], batching=Packing(256, 4, gap=7), fields=["x"])):
        for row in batch["segment_ids"]:
            columns = np.flatnonzero(row)
            assert (np.diff(columns)[np.diff(row[columns]) != 0] > 7).all()


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("mode", ["drop", "truncate", "crop", "split"])
def test_long_records_are_cut_as_asked_and_the_loss_is_reported(either_reader, reads, mode, packed):
    path, values = reads
    batching = Packing(48, 16, too_long=mode) if packed else Buckets([24, 48], [32, 16], too_long=mode)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        batches = as_numpy(either_reader(path, batching=batching, epochs=2))
    assert_matches_source(batches, values)
    lengths = np.array([len(x) for x in values["x"]])
    kept = {"drop": lengths * (lengths <= 48), "split": lengths}.get(mode, lengths.clip(max=48))
    seen, starts = np.zeros(600, int), Counter()
    for piece in (piece for batch in batches for piece in pieces_in(batch)):
        seen[piece["record_id"]] += len(piece["x"])
        starts[piece["record_id"], piece["start"]] += 1
    assert seen.tolist() == (2 * kept).tolist()
    assert set(starts.values()) == ({1, 2} if mode == "crop" else {2})
    reports = [str(warning.message) for warning in caught if "longer than" in str(warning.message)]
    assert [f"{(lengths - kept).sum():,} positions" in report for report in reports] == [True] * (
        mode != "split"
    )


def test_values_keep_their_dtype(reader, tmp_path):
    fields, columns = [], {}
    for dtype in ("bool", "int8", "uint16", "uint32", "uint64", "float16", "float64", "complex128"):
        for name, shape in ((dtype, (3, 2)), (f"variable_{dtype}", (None, 2))):
            fields.append(Field(name, "array", dtype, shape))
            columns[name] = (np.arange(24).reshape(4, 3, 2) % 5).astype(dtype)
    (batch,) = as_numpy(reader(stored(tmp_path, fields, columns), batching=4, shuffle=False))
    for name, values in columns.items():
        np.testing.assert_array_equal(batch[name][np.argsort(batch["record_id"])], values, strict=True)


@pytest.mark.parametrize("width", [3, 3000])
def test_records_of_one_size_come_back_in_full_and_in_partial_batches(either_reader, tmp_path, width):
    x = np.arange(50 * width, dtype=np.int32).reshape(50, width)
    fields = [Field("x", "array", "int32", (width,)), Field("y", "array", "int32", ())]
    stored(tmp_path / "dataset", fields, {"x": x, "y": -x[:, 0]}, shards=2)
    for size in (10, 16):
        for batch in as_numpy(either_reader(tmp_path / "dataset", batching=size)):
            expected = x[batch["record_id"]] * batch["row_mask"][:, None]
            assert (batch["x"].tolist(), batch["y"].tolist()) == (
                expected.tolist(),
                (-expected[:, 0]).tolist(),
            )


def test_more_hosts_than_records_get_filler(either_reader, tmp_path):
    stored(tmp_path / "dataset", [Field("v", "array", "float64", (None,))], {"v": [np.zeros(0), np.ones(2)]})
    for batching in (4, Packing(8, 4)):
        hosts = [
            as_numpy(either_reader(tmp_path / "dataset", batching=batching, host_index=h, host_count=4))
            for h in range(4)
        ]
        assert [len(host) for host in hosts] == [1] * 4
        assert sorted(real_ids([host[0] for host in hosts])) == [0, 1]


def test_the_remainder_can_be_dropped(either_reader, reads):
    batches = as_numpy(either_reader(reads[0], batching=64, drop_remainder=True))
    assert (len(batches), len(set(real_ids(batches)))) == (9, 576)


def test_dropping_the_remainder_of_a_bucket_that_never_fills_a_batch_is_refused(either_reader, reads):
    long = sum(len(x) > 100 for x in reads[1]["x"])
    with pytest.raises(datapipe.UsageError, match=f"{long} records would never come"):
        either_reader(reads[0], batching=Buckets([100, 200], [50, 100]), drop_remainder=True)


@pytest.mark.slow
def test_a_program_ends_while_load_is_reading_ahead(reads):
    program = (
        "import sys, datapipe; packing = datapipe.Packing(256, 256);"
        "batches = iter(datapipe.load(sys.argv[1], batching=packing, epochs=None)); next(batches)"
    )
    assert subprocess.run([sys.executable, "-c", program, reads[0]], timeout=90).returncode == 0


def test_a_label_comes_with_weights(reader, reads):
    def real_positions(features):
        return (np.asarray(features["x"]) > 0) & np.asarray(features["row_mask"])[:, None]

    for label, expected in (("y", lambda features: features["row_mask"]), ("per_base", real_positions)):
        (features, _, weight), *_ = reader(reads[0], batching=700, fields=["x"], label=label)
        assert label not in features
        np.testing.assert_array_equal(weight, np.asarray(expected(features), np.float32), strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batching": Buckets([64], [8])}, "set too_long"),
        ({"batching": 10, "host_count": 4}, "batch_multiple=4"),
        ({"batching": 8, "host_index": 1}, "below host_count"),
        ({"batching": 8, "fields": ["nam"]}, "Did you mean name"),
        ({"batching": 8, "split": "valid"}, "The splits are train"),
        ({"batching": 8, "start_step": 76}, "Raise epochs"),
        ({"batching": 800, "drop_remainder": True}, "smaller batches"),
        ({"batching": Packing(250, 2)}, "multiple of 4"),
        ({"batching": "8"}, "batching"),
    ],
)
def test_a_wrong_call_is_refused_at_once(reader, reads, options, message):
    with pytest.raises(UsageError, match=message):
        reader(reads[0], **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("batching", "window"), [("buckets", None), ("buckets", 1), ("packing", 1), ("size", None)]
)
def test_load_on_any_hosts_gives_the_global_batches_of_numpy_batches(tf, reads, batching, window):
    options = {
        "batching": BATCHINGS[batching],
        "shuffle_window": window,
        "seed": 1,
        "epochs": 2,
        "start_step": 3,
    }
    hosts = [as_numpy(datapipe.load(reads[0], host_index=host, host_count=2, **options)) for host in range(2)]
    joined = [{key: np.concatenate([a[key], b[key]]) for key in a} for a, b in zip(*hosts)]
    assert_batches_equal(joined, list(datapipe.numpy_batches(reads[0], **options)))


def test_records_behave_as_a_sequence(reads):
    records = datapipe.open_records(reads[0])
    assert records[-1]["name"] == records[np.int64(599)]["name"] == reads[1]["name"][599]
    assert records.lengths_of("own").tolist() == [len(own) for own in reads[1]["own"]]
    with pytest.raises(IndexError):
        records[600]
