"""Batches of records that have several lengths: in buckets, packed, and as graphs."""

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, DataError, Field, Packing, UsageError
from datapipe.reading.batches import Batches
from datapipe.reading.options import ReadOptions
from datapipe.transforms import MaskTokens, NextToken, OneHot, PadValues, ReverseComplement, Shift
from tests.reading.small_datasets import stored
from tests.support import as_numpy

BUCKETS = Buckets({"source": [16, 32, 16, 32], "target": [16, 16, 32, 32]}, [8, 4, 4, 4])
PACKING = Packing({"source": 64, "target": 64}, 2, gap=1)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Tokens, DNA of another length and a value for every two of its bases, in `train` and `valid`."""
    random = np.random.default_rng(0)
    fields = [
        Field("source", "array", "int32", (None,)),
        Field("target", "dna", "uint8", (None,)),
        Field("binned", "array", "float32", (None,), follows="target", bin=2),
        Field("w", "array", "float32", ()),
    ]
    folder = tmp_path_factory.mktemp("pairs")
    for split, count, longest in (("valid", 12, 10), ("train", 60, 16)):
        sources, bins = random.integers(0, 2 * longest, count), random.integers(0, longest, count)
        columns = {
            "source": [random.integers(1, 99, n, np.int32) for n in sources],
            "target": [random.integers(1, 5, 2 * n, np.uint8) for n in bins],
            "binned": [random.random(n, np.float32) + 1 for n in bins],
            "w": random.random(count, np.float32) + 1,
        }
        stored(folder, fields, columns, split, shards=2)
    return folder, columns


def by_record(batches, key, along, step=1):
    """Each record's values of a key that runs along a field. All else in the array must be 0."""
    found = {}
    for batch in batches:
        rest = np.array(batch[key])
        segments = batch.get(f"{along}_segment_ids", batch.get("segment_ids"))
        for row, *slot in np.argwhere(batch["record_id"] >= 0).tolist():
            length = batch[f"{along}_length"][row, *slot] // step
            columns = segments[row, ::step] == slot[0] + 1 if slot else slice(length)
            record = int(batch["record_id"][row, *slot])
            assert record not in found
            found[record] = batch[key][row, columns].tolist()
            rest[row, columns] = 0
        assert not rest.any()
    return [found[record] for record in sorted(found)]


def lists(values):
    return [value.tolist() for value in values]


@pytest.mark.parametrize("batching", [BUCKETS, PACKING], ids=["buckets", "packing"])
def test_every_field_of_every_record_comes_once_over_two_hosts(pairs, either_reader, batching):
    folder, columns = pairs
    hosts = [as_numpy(either_reader(folder, batching=batching, host_index=h, host_count=2)) for h in range(2)]
    shapes = [[(b["source"].shape, b["target"].shape) for b in batches] for batches in hosts]
    assert shapes[0] == shapes[1]
    assert len(set(shapes[0])) == (4 if batching is BUCKETS else 1)
    batches = hosts[0] + hosts[1]
    for key, along, step in (("source", "source", 1), ("target", "target", 1), ("binned", "target", 2)):
        assert by_record(batches, key, along, step) == lists(columns[key])
    if batching is PACKING:
        for key, along in (("positions", "source"), ("target_positions", "target")):
            assert by_record(batches, key, along) == [list(range(len(value))) for value in columns[along]]


@pytest.mark.filterwarnings("ignore:.*records")
@pytest.mark.parametrize("too_long", ["drop", "truncate"])
def test_long_records_are_dropped_or_truncated_by_any_field(pairs, either_reader, too_long):
    folder, columns = pairs
    batching = Packing({"target": 20, "source": 24}, 4, too_long=too_long)
    kept = [len(s) <= 24 and len(t) <= 20 for s, t in zip(columns["source"], columns["target"])]
    batches = as_numpy(either_reader(folder, batching=batching))
    for key, along, step, limit in (("source", "source", 1, 24), ("binned", "target", 2, 10)):
        expected = [v[:limit] for v, is_kept in zip(columns[key], kept) if is_kept or too_long == "truncate"]
        assert by_record(batches, key, along, step) == lists(expected)


@pytest.mark.parametrize("of_records", [True, False])
def test_all_splits_share_the_shapes_of_one_fit(pairs, of_records):
    records = datapipe.open_records(pairs[0], ["train", "valid"])
    buckets = Buckets.fit(records if of_records else records.lengths, 3, 128)
    batches = [
        b for split in ("train", "valid") for b in datapipe.numpy_batches(pairs[0], split, batching=buckets)
    ]
    assert len({(b["source"].shape, b["target"].shape) for b in batches}) == 3


def test_buckets_by_another_field_cut_that_one(pairs):
    folder, columns = pairs
    records = datapipe.open_records(folder)
    buckets = Buckets.fit(records, 2, 64, max_length=8, too_long="split", by="target")
    found = datapipe.predict(
        lambda b: b["target"], records, batching=buckets, fields=["target"], per_position=True
    )
    assert lists(found) == lists(columns["target"])


def test_a_saved_position_is_told_apart_by_every_length(pairs):
    def identity(length):
        options = ReadOptions(Packing({"source": 64, "target": length}, 64))
        return Batches(datapipe.open_records(pairs[0]), options).identity()

    assert identity(64) == identity(64) != identity(66)


def test_transforms_give_a_further_packed_field_what_they_give_it_in_buckets(pairs, either_reader):
    transforms = [ReverseComplement(keep="source"), Shift(2), MaskTokens(0.3, "target"), OneHot()]
    padded = list(datapipe.numpy_batches(pairs[0], batching=BUCKETS, transforms=transforms))
    packed = as_numpy(either_reader(pairs[0], batching=PACKING, transforms=transforms))
    for key, step in (("target", 1), ("binned", 2), ("labels", 1), ("label_mask", 1)):
        assert by_record(packed, key, "target", step) == by_record(padded, key, "target", step)


def test_a_transform_outside_a_reader_finds_the_segments_of_its_field(pairs):
    folder, columns = pairs
    schema, turn = datapipe.open_records(folder).schema, ReverseComplement(probability=1, keep="source")
    batches = list(datapipe.numpy_batches(folder, batching=PACKING))
    turned = [turn(batch, schema) for batch in batches]
    assert by_record(turned, "binned", "target", 2) == [value[::-1].tolist() for value in columns["binned"]]
    filled = PadValues({"target": 9})(batches[0])
    assert ((filled["target"] == 9) == (filled["target_segment_ids"] == 0)).all()


@pytest.mark.parametrize(
    ("label", "transforms", "last"), [("target", [], [1]), ("labels", [NextToken("target")], [0])]
)
def test_a_records_weight_lies_on_the_positions_of_its_label(pairs, label, transforms, last):
    folder, columns = pairs
    reader = datapipe.numpy_batches(folder, batching=PACKING, label=label, weight="w", transforms=transforms)
    batches = [features | {"weight": weight} for features, _, weight in reader]
    expected = [
        w * np.array([1] * (len(t) - 1) + last)[: len(t)] for w, t in zip(columns["w"], columns["target"])
    ]
    assert by_record(batches, "weight", "target") == lists(expected)


@pytest.mark.parametrize("batching", [BUCKETS, PACKING], ids=["buckets", "packing"])
def test_what_runs_along_one_of_two_lengths_is_not_guessed(pairs, batching):
    def copy(batch):
        return batch | {"y": batch["target"]}

    with pytest.raises(UsageError, match=r'as long as both source and target.*"y_mask"'):
        list(datapipe.numpy_batches(pairs[0], batching=batching, label="y", transforms=[copy]))
    with pytest.raises(UsageError, match="weight source has other lengths than the label target"):
        list(datapipe.numpy_batches(pairs[0], batching=batching, label="target", weight="source"))


@pytest.mark.parametrize("batching", [BUCKETS, PACKING], ids=["buckets", "packing"])
def test_predict_cuts_each_result_by_its_own_field(pairs, batching):
    folder, columns = pairs
    along = {name: name for name in ("source", "target", "binned")}
    found = datapipe.predict(
        lambda b: {k: b[k] for k in (*along, "w")}, folder, batching=batching, per_position=along
    )
    assert {key: lists(values) for key, values in found.items()} == {k: lists(v) for k, v in columns.items()}
    with pytest.raises(UsageError, match="as long as both source and target"):
        datapipe.predict(lambda b: b["target"], folder, batching=PACKING)


def test_predict_does_not_take_a_pooled_result_for_the_field_that_is_as_long(pairs):
    folder, columns = pairs
    options = {"batching": Buckets({"source": [64], "target": [32]}, [8]), "fields": ["source", "target"]}

    def pooled(batch):
        return {"y": batch["source"][:, ::2]}

    with pytest.raises(UsageError, match="as long as both target and source in bins of 2"):
        datapipe.predict(pooled, folder, per_position=True, **options)
    found = datapipe.predict(pooled, folder, per_position={"y": "source"}, **options)
    assert lists(found["y"]) == [value[::2].tolist() for value in columns["source"]]


def stored_graphs(folder, wrong=None):
    """An atom's `pos` is its record and its number, so that an index shows what it points at."""
    random = np.random.default_rng(0)
    atoms = random.integers(1, 30, 50)
    fields = [
        Field("pos", "array", "int32", (None, 2)),
        Field("edges", "array", "uint8", (None, 2)),
        Field("parent", "array", "int64", (None,), follows="pos"),
        Field("root", "array", "int16", ()),
    ]
    columns = {
        "pos": [
            np.array([[record + 1, atom] for atom in range(n)], np.int32) for record, n in enumerate(atoms)
        ],
        "edges": [random.integers(0, n, (2 * (n - 1), 2), np.uint8) for n in atoms],
        "parent": [random.integers(0, n, n) for n in atoms],
        "root": random.integers(0, atoms).astype(np.int16),
    }
    if wrong is not None:
        columns["parent"][7][0] = atoms[7] if wrong == "end" else -1
    return stored(folder, fields, columns), columns


GRAPHS = Packing({"pos": 300, "edges": 640}, 2, indexes=dict.fromkeys(["edges", "parent", "root"], "pos"))


def test_indexes_point_at_their_own_atoms_and_padding_at_none(tmp_path, reader):
    folder, columns = stored_graphs(tmp_path)
    batches = as_numpy(reader(folder, batching=GRAPHS))
    for batch in batches:
        assert [batch[key].dtype for key in ("edges", "parent", "root")] == ["int32", "int64", "int16"]
        for key in GRAPHS.indexes:
            batch[key] = np.stack([atoms[indexes] for atoms, indexes in zip(batch["pos"], batch[key])])
        roots = [
            columns["pos"][i][columns["root"][i]].tolist() if i >= 0 else [0, 0]
            for i in batch["record_id"].flat
        ]
        assert batch["root"].reshape(-1, 2).tolist() == roots
    for key, along in (("edges", "edges"), ("parent", "pos")):
        assert by_record(batches, key, along) == [
            atoms[at].tolist() for atoms, at in zip(columns["pos"], columns[key])
        ]


def test_a_full_row_still_has_a_position_for_the_padding_of_indexes(tmp_path):
    fields = [Field("pos", "array", "int8", (None,)), Field("edges", "array", "int8", (None,))]
    stored(tmp_path, fields, {"pos": [np.ones(4, np.int8)] * 4, "edges": [np.array([3], np.int8)] * 4})
    packing = Packing({"pos": 16, "edges": 4}, 2, indexes={"edges": "pos"})
    (batch,) = datapipe.numpy_batches(tmp_path, batching=packing, shuffle=False)
    assert batch["edges"].tolist() == [[3, 7, 11, 15], [3, 15, 15, 15]]
    assert not batch["segment_ids"][:, 15].any()


@pytest.mark.parametrize(
    ("either_reader", "wrong"),
    [
        ("numpy_batches", "end"),
        ("numpy_batches", "negative"),
        pytest.param("stream", "end", marks=pytest.mark.slow),
    ],
    indirect=["either_reader"],
)
def test_an_index_outside_its_record_is_named(tmp_path, either_reader, wrong):
    folder, columns = stored_graphs(tmp_path, wrong)
    message = (
        f"record 7, parent holds the index {columns['parent'][7][0]}, and pos has {len(columns['pos'][7])}"
    )
    with pytest.raises(DataError if either_reader is datapipe.numpy_batches else Exception, match=message):
        list(either_reader(folder, batching=GRAPHS))


def test_bases_are_not_moved_from_under_their_indexes(pairs):
    packing = Packing({"target": 128, "source": 64}, 2, indexes={"source": "target"})
    with pytest.raises(UsageError, match="indexes that point at them would stay"):
        datapipe.numpy_batches(pairs[0], batching=packing, transforms=[ReverseComplement(keep="source")])


@pytest.mark.slow
def test_one_folded_shape_carries_the_buckets_of_two_lengths(tf, pairs):
    folder, columns = pairs
    dataset = datapipe.stream(folder, batching=BUCKETS, fields=["source", "target"])
    folding = datapipe.tpu_padding.Folding.of(dataset)

    def products(batch):
        source, target = (tf.reduce_sum(tf.cast(batch[key], tf.int32), 1) for key in ("source", "target"))
        return tf.reduce_sum(source * target)

    program = tf.function(lambda batch: folding.run(products, batch))
    total = sum(int(program(batch)) for batch in dataset.map(folding.fold))
    assert total == sum(int(s.sum()) * int(t.sum()) for s, t in zip(columns["source"], columns["target"]))
    assert program.experimental_get_tracing_count() == 1


@pytest.mark.slow
def test_other_peoples_records_are_bucketed_by_two_lengths(tf, pairs):
    folder, columns = pairs
    schema = {"source": datapipe.Feature("int32", [None]), "target": datapipe.Feature("uint8", [None])}
    batches = as_numpy(datapipe.stream(folder, batching=BUCKETS, schema=schema))
    assert len({(b["source"].shape, b["target"].shape) for b in batches}) == 4
    found = zip(by_record(batches, "source", "source"), by_record(batches, "target", "target"))
    assert sorted(found) == sorted(zip(lists(columns["source"]), lists(columns["target"])))
