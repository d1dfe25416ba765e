"""How weights play out over many epochs."""

import hashlib

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Packing
from datapipe.transforms import ReverseComplement, Shift
from tests.support import real_ids

BUCKETS = Buckets([6, 14, 64], [16, 8, 4])


def counts_by_epoch(view, epochs, size=240, **options):
    """`[epochs, stored ids]`."""
    batches = datapipe.numpy_batches(view, fields=["label"], **{"batching": BUCKETS, **options})
    return np.array([np.bincount(real_ids(batches.epoch(n)), minlength=size) for n in range(epochs)])


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(
    "options", [{}, {"shuffle": False}, {"batching": Packing(64, 4), "shuffle_window": 1}]
)
def test_records_of_one_weight_take_exact_turns(jets, options, dtype):
    tenths = np.random.default_rng(0).choice([1, 3, 10, 25], 240)
    counts = counts_by_epoch(
        datapipe.open_records(jets[0][0]).weighted((tenths / 10).astype(dtype)), 13, **options
    )
    assert counts[:10].sum(axis=0).tolist() == counts[3:].sum(axis=0).tolist() == tenths.tolist()


def test_weights_that_all_differ_hold_on_average(jets):
    times = np.random.default_rng(0).uniform(0, 3, 240)
    counts = counts_by_epoch(datapipe.open_records(jets[0][0]).weighted(times), 50, batching=512)
    assert np.abs(counts.sum(axis=0) - 50 * times).max() < 3
    assert np.abs(counts.sum(axis=1) - times.sum()).max() < 1


def test_weights_add_no_step_that_the_records_do_not_need(jets):
    records = datapipe.open_records(jets[0][0])
    assert len(datapipe.numpy_batches(records.weighted(0.1), batching=12)) == 2
    assert len(datapipe.numpy_batches(records.weighted(2.5), batching=100)) == 6


@pytest.mark.parametrize("field", ["label", "run"])
@pytest.mark.parametrize("batching", [BUCKETS, Packing(64, 4)])
def test_balanced_classes_are_equal_in_every_epoch_of_the_same_size(jets, field, batching):
    labels = np.array([values[field] for values in jets[1][0]])
    classes = np.unique(labels)
    for counts in counts_by_epoch(datapipe.open_records(jets[0][0]).balanced(field), 5, batching=batching):
        assert [counts[labels == label].sum() for label in classes] == [240 // len(classes)] * len(classes)


def test_hundreds_of_small_classes_are_balanced_without_much_filler(stored):
    labels = np.repeat(np.arange(200), np.arange(200) % 9 + 1)
    view = stored("classes", label=labels).balanced("label")
    assert len(datapipe.numpy_batches(view, batching=10)) == -(-len(labels) // 10)
    for counts in counts_by_epoch(view, 3, len(labels), batching=10):
        assert np.abs(np.bincount(labels, counts) - len(labels) / 200).max() < 1


def test_a_rare_long_record_leaves_no_step_empty_while_it_waits_its_turn(stored):
    records = stored("rare", x=[np.ones(n, np.int8) for n in [4] * 40 + [300]]).weighted([1] * 40 + [0.25])
    batches = datapipe.numpy_batches(records, batching=Buckets([4, 16], [8, 2], too_long="split"), epochs=8)
    assert all(batch["row_mask"].any() for batch in batches)
    assert real_ids(batches).count(40) == 2 * 19


def test_a_record_of_weight_zero_is_never_too_long(stored):
    records = stored("long", x=[np.ones(n, np.int8) for n in (3, 500, 4, 600)])
    batches = datapipe.numpy_batches(records.weighted([1, 0, 1, 0]), batching=Buckets([4], [2]))
    assert sorted(real_ids(batches)) == [0, 2]
    with pytest.raises(datapipe.UsageError, match="record 3 has 600"):
        datapipe.numpy_batches(records.weighted([1, 0, 1, 1]), batching=Buckets([4], [2]))


@pytest.mark.filterwarnings("ignore:.*are cropped")
def test_each_repeat_and_each_part_gets_its_own_crop(stored):
    records = stored("ramp", x=[np.arange(5000, dtype=np.int16)])
    view = datapipe.mix([records.weighted(3), records.weighted(3)])
    (batch,) = datapipe.numpy_batches(view, batching=Buckets([8], [6], too_long="crop"))
    assert len(set(batch["record_offset"])) == 6
    assert batch["x"][:, 0].tolist() == batch["record_offset"].tolist()


def test_each_repeat_gets_its_own_augmentation_and_the_first_that_of_the_plain_record(reads):
    records = datapipe.open_records(reads[0])
    longest = records.lengths.argmax()
    options = {"fields": ["x"], "transforms": [ReverseComplement(), Shift(20)], "shuffle": False}
    (plain,) = datapipe.numpy_batches(records, batching=600, **options)
    (repeated,) = datapipe.numpy_batches(records.select([longest]).weighted(8), batching=8, **options)
    assert repeated.keys() == plain.keys()
    assert len({row.tobytes() for row in repeated["x"]}) > 5
    np.testing.assert_array_equal(repeated["x"][0], plain["x"][longest])


@pytest.mark.parametrize(
    ("options", "digest"),
    [
        ({"batching": Buckets([4, 8, 12], [8, 4, 4], top_up=True)}, "a5859c4f266a"),
        ({"batching": Packing(8, 4, too_long="split"), "shuffle_window": 1}, "7fe74f4664fd"),
    ],
)
def test_the_order_of_a_view_never_changes(stored, options, digest):
    """Checkpoints resume on it. The digests were taken when views were added; the inputs are not random."""
    numbers = np.arange(90)
    records = stored("pinned", x=[np.ones(n * n % 11 + 1, np.int8) for n in numbers], label=numbers % 7 // 3)
    view = datapipe.mix([records.balanced("label"), records.weighted(numbers / 47)], shares=[2, 1])
    batches = datapipe.numpy_batches(view, seed=3, **options).epoch(5)
    text = str([(batch["record_id"].tolist(), batch["dataset_id"].tolist()) for batch in batches])
    assert hashlib.sha256(text.encode()).hexdigest()[:12] == digest
