"""Shapes that depend on the records: slots, cropped followers, and where a fit cuts."""

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Field, Packing, UsageError
from tests.reading.small_datasets import stored
from tests.support import real_ids

SIGNAL = Field("x", "array", "int8", (None,))


def of_lengths(folder, lengths, split="train"):
    return stored(folder, [SIGNAL], {"x": [np.ones(n, np.int8) for n in lengths]}, split)


def test_fixed_slots_give_all_splits_one_shape_and_lose_no_record(tmp_path):
    for split, lengths in (("train", [1] * 40 + [9] * 5), ("valid", [16] * 3)):
        of_lengths(tmp_path, lengths, split)
        batches = list(datapipe.numpy_batches(tmp_path, split, batching=Packing(32, 2, slots=6)))
        assert {batch["record_id"].shape for batch in batches} == {(2, 6)}
        assert sorted(real_ids(batches)) == list(range(len(lengths)))


def test_packed_positions_and_segments_are_zero_on_gaps_and_filler(tmp_path):
    folder = of_lengths(tmp_path, [3, 0, 2, 8])
    (batch,) = datapipe.numpy_batches(folder, batching=Packing(8, 3, gap=1), shuffle=False)
    assert batch["record_id"].tolist() == [[3, -1, -1], [0, 2, 1], [-1, -1, -1]]
    assert batch["segment_ids"].tolist() == [[1] * 8, [1, 1, 1, 0, 2, 2, 0, 0], [0] * 8]
    assert batch["positions"].tolist() == [list(range(8)), [0, 1, 2, 0, 0, 1, 0, 0], [0] * 8]


@pytest.fixture
def cropped(tmp_path):
    """Targets in bins of 2 that leave 3 positions at each end."""
    targets = Field("y", "array", "int64", (None,), follows="x", bin=2, crop=3)
    columns = {"x": [np.ones(n, np.int8) for n in (16, 10, 4)], "y": [np.arange(1, n + 1) for n in (5, 2, 0)]}
    return stored(tmp_path, [SIGNAL, targets], columns)


def test_a_cropped_follower_is_padded_to_the_span_that_it_covers(cropped):
    batches = datapipe.numpy_batches(cropped, batching=Buckets([4, 16], [1, 2]), shuffle=False)
    assert [batch["y"].tolist() for batch in batches] == [[[1, 2, 3, 4, 5], [1, 2, 0, 0, 0]], [[0]]]


@pytest.mark.parametrize("batching", [Packing(16, 2), Buckets([8], [2], too_long="split")])
def test_a_cropped_follower_is_not_packed_or_cut(cropped, batching):
    with pytest.raises(UsageError, match="y leaves 3 positions uncovered"):
        datapipe.numpy_batches(cropped, batching=batching)
    assert sum(b["x"].sum() for b in datapipe.numpy_batches(cropped, batching=batching, fields=["x"])) == 30


def test_records_that_would_be_cut_below_the_asked_max_length_are_refused(tmp_path):
    folder = of_lengths(tmp_path, [100, 3000])
    with pytest.raises(
        datapipe.UsageError, match=r"longer than the last bucket, 200.*given max_length=4096.*Fit on"
    ):
        datapipe.numpy_batches(folder, batching=Buckets.fit([100, 200], max_length=4096, too_long="crop"))
    with pytest.warns(UserWarning, match=r"leaves out 2,800 positions\.$"):
        datapipe.numpy_batches(folder, batching=Buckets.fit([100, 3000], max_length=200, too_long="crop"))
