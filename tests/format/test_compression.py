import zlib
from dataclasses import replace

import numpy as np
import pytest

import datapipe
from datapipe import DataError
from datapipe._core.ragged import Ragged
from datapipe.format import framing
from datapipe.format.framing import Streams
from datapipe.format.schema import Field, Schema
from tests.format.handmade import MIXED, columns_of, compressed, mixed_records, write_part
from tests.support import assert_batches_equal

RECORDS = mixed_records(40)


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """The same records, plain and compressed."""
    schemas = (MIXED, compressed(MIXED, "x", "track", "image", "name"))
    return [write_part(tmp_path_factory.mktemp("twin"), schema, RECORDS, shards=3) for schema in schemas]


@pytest.mark.parametrize("window", [None, 1])
@pytest.mark.parametrize(
    "batching",
    [
        7,
        datapipe.Packing(256, 2),
        datapipe.Buckets([16, 32], [4, 2], too_long="split"),
        datapipe.Buckets([32], [4], too_long="crop"),
    ],
    ids=["padded", "packed", "split", "cropped"],
)
@pytest.mark.filterwarnings("ignore:.*are cropped")
def test_compression_changes_no_batch(twins, batching, window):
    plain, packed = (
        list(datapipe.numpy_batches(path, batching=batching, shuffle_window=window)) for path in twins
    )
    assert_batches_equal(packed, plain)


@pytest.mark.slow
def test_each_value_is_a_zlib_stream_in_a_plain_example(tf, twins):
    seen = []
    for serialized in tf.data.TFRecordDataset(
        list(map(str, twins[1].glob("*.tfrecord")))
    ).as_numpy_iterator():
        features = tf.train.Example.FromString(serialized).features.feature
        seen += features["record_id"].int64_list.value
        record = RECORDS[seen[-1]]
        for name in ("x", "track", "image", "name"):
            assert zlib.decompress(features[name].bytes_list.value[0]) == bytes(record[name])
        assert features["y"].bytes_list.value == [record["y"].tobytes()]
        assert features["track_length"].int64_list.value == [len(record["track"])]
    assert sorted(seen) == list(range(40))


def test_only_the_fields_that_gain_are_compressed():
    random = np.random.default_rng(0)
    schema = Schema.of(
        [
            Field("noise", "array", "uint8", (2000,)),
            Field("zeros", "array", "uint8", (2000,)),
            Field("label", "array", "int64", ()),
            Field("empty", "array", "uint8", (None,)),
        ]
    )
    empty = np.zeros(0, np.uint8)
    records = [
        {"noise": random.integers(0, 256, 2000), "zeros": np.zeros(2000), "label": 0, "empty": empty}
        for _ in range(5)
    ]
    sample = columns_of(schema, records)
    assert [field.name for field in framing.choose_compressed(schema, sample) if field.compressed] == [
        "zeros"
    ]
    assert framing.compressed_share(schema, sample) == pytest.approx(0.53, abs=0.02)


def with_stream(folder, stream, rows=100):
    """A dataset with sound checksums whose record 1 says that `stream` holds `rows` bytes."""
    schema = Schema.of(
        [Field("x", "array", "uint8", (None,), compressed=True), Field("y", "array", "int8", ())]
    )

    def forge(columns):
        columns["x"] = Streams(Ragged.of_bytes([stream, zlib.compress(b"ab")]), np.array([rows, 2]))

    return write_part(folder, schema, [{"x": np.zeros(1, np.uint8), "y": y} for y in (5, 6)], forge=forge)


@pytest.mark.parametrize(
    ("stream", "rows"),
    [
        (zlib.compress(bytes(101)), 100),
        (zlib.compress(bytes(10_000_000)), 100),
        (zlib.compress(bytes(1)), 0),
        (zlib.compress(bytes(99)), 100),
        (zlib.compress(bytes(100))[:-1], 100),
        (zlib.compress(bytes(100))[:-1] + b"?", 100),
        (b"", 100),
    ],
    ids=["one more", "a bomb", "not empty", "one fewer", "cut", "wrong checksum", "no stream"],
)
def test_a_stream_that_is_not_of_its_stated_size_is_refused(tmp_path, cli, stream, rows):
    path = with_stream(tmp_path, stream, rows)
    problem = f"tfrecord is damaged: x of record 1 does not inflate to its stated {rows} bytes"
    for read in (
        lambda: datapipe.open_records(path)[1],
        lambda: list(datapipe.numpy_batches(path, batching=2)),
    ):
        with pytest.raises(DataError, match=problem):
            read()
    status, text = cli("verify", path)
    assert (status, problem in text) == (1, True)


def test_a_stated_size_above_the_limit_is_refused_before_anything_is_inflated(tmp_path):
    with pytest.raises(DataError, match="does not describe"):
        datapipe.open_records(with_stream(tmp_path, zlib.compress(b""), rows=2**31))


def test_a_column_inflates_no_other_field(tmp_path):
    assert datapipe.open_records(with_stream(tmp_path, b"not a stream")).column("y").tolist() == [5, 6]


def test_large_values_are_inflated_in_threads_into_their_own_places(tmp_path):
    field = Field("x", "array", "int32", (100_000,))
    records = [{"x": np.arange(100_000) // (number + 2)} for number in range(8)]
    path = write_part(tmp_path, Schema.of([replace(field, compressed=True)]), records)
    (batch,) = datapipe.numpy_batches(path, batching=8, shuffle=False)
    np.testing.assert_array_equal(batch["x"], [record["x"] for record in records])


@pytest.mark.slow
def test_baskervilles_records_take_little_more_room_than_in_its_own_shards(shared, tmp_path):
    folder = shared("genome/tiny_hg38")
    datapipe.convert(folder, tmp_path / "dataset", compress=True, quiet=True)
    theirs = sum(shard.stat().st_size for shard in folder.glob("tfrecords/*.tfr"))
    assert sum(shard.stat().st_size for shard in tmp_path.glob("dataset/*.tfrecord")) <= 1.1 * theirs
