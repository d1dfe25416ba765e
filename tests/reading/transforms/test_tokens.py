"""`MaskTokens` and `NextToken`."""

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Field, Packing, UsageError
from datapipe.transforms import Kmers, MaskTokens, NextToken, OneHot, PadValues, Shift
from tests.reading.small_datasets import along_records, stored, stored_arrays
from tests.support import as_numpy, ids_of

BATCHINGS = [Buckets([64, 200], [64, 32]), Packing(256, 16)]


@pytest.mark.parametrize("batching", BATCHINGS)
def test_the_next_token_is_never_of_another_record(either_reader, reads, batching):
    path, values = reads
    labelled = 0
    for batch in as_numpy(either_reader(path, batching=batching, fields=["x"], transforms=[NextToken()])):
        assert (batch["labels"].dtype, batch["label_mask"].dtype) == (np.int32, bool)
        assert not batch["labels"][~batch["label_mask"]].any()
        labelled += batch["label_mask"].sum()
        for row, x, labels, mask in along_records(batch, "x", "x", "labels", "label_mask"):
            ids = ids_of(values["x"][row]).tolist()
            following = [0 if base == 5 else base for base in ids[1:]] + [0]
            assert (x.tolist(), labels.tolist()) == (ids, following)
            assert mask.tolist() == [base > 0 for base in following]
    assert labelled == sum(len(text[1:].replace(b"N", b"")) for text in values["x"])


@pytest.mark.parametrize("delimiter", [None, "|"])
def test_a_kmer_with_an_n_is_no_label(either_reader, reads, delimiter):
    encoder = datapipe.dna.KmerEncoder(3, delimiter)
    steps = [Kmers(encoder), MaskTokens(1)]
    batch = as_numpy(either_reader(reads[0], batching=600, fields=["x"], transforms=steps))[0]
    for row, mask in along_records(batch, "x", "label_mask"):
        text = reads[1]["x"][row]
        assert mask.tolist() == [b"N" not in text[start : start + 3] for start in range(0, len(text), 3)]


@pytest.mark.parametrize("batching", BATCHINGS)
def test_a_share_of_the_tokens_is_hidden_alike_in_any_batch(either_reader, reads, batching):
    path, values = reads
    options = {"fields": ["x"], "transforms": [MaskTokens(0.15)]}
    (whole,) = datapipe.numpy_batches(path, batching=600, **options)
    expected = dict(along_records(whole, "x", "label_mask"))
    hidden = 0
    for batch in as_numpy(either_reader(path, batching=batching, **options)):
        hidden += batch["label_mask"].sum()
        for row, x, labels, mask in along_records(batch, "x", "x", "labels", "label_mask"):
            ids = ids_of(values["x"][row])
            assert (labels.tolist(), x.tolist()) == (ids.tolist(), np.where(mask, 6, ids).tolist())
            assert mask.tolist() == expected[row].tolist() and not mask[ids == 5].any()
    assert hidden == sum(mask.sum() for mask in expected.values())
    assert hidden / sum(len(text.replace(b"N", b"")) for text in values["x"]) == pytest.approx(0.15, abs=0.01)


def test_hidden_positions_are_independent_of_each_other_and_of_other_epochs(tmp_path):
    stored(tmp_path, [Field("x", "dna", "uint8", (500,))], {"x": np.ones((200, 500), np.uint8)})
    batches = datapipe.numpy_batches(
        tmp_path, batching=200, transforms=[MaskTokens(0.5)], shuffle=False, epochs=2
    )
    first, second = (batch["label_mask"] for batch in batches)
    for other in (second, np.roll(first, 1, axis=0), *(np.roll(first, lag, axis=1) for lag in (1, 2, 16))):
        assert (first == other).mean() == pytest.approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("field", "tokens", "before", "mask_id"),
    [
        (Field("x", "array", "uint8", (None,), alphabet="XYZ"), [1, 2, 2], [], 4),
        (Field("x", "array", "int16", (None,)), [7, 900, 0], [], 901),
        (Field("x", "array", "uint8", (None,)), [7, 255, 3], [], 256),
        (Field("x", "dna", "uint8", (None,)), [1, 2, 3, 4, 1, 2], [Kmers(2)], 32),
    ],
)
def test_the_mask_is_the_first_id_that_is_no_token(tmp_path, field, tokens, before, mask_id):
    stored(tmp_path, [field], {"x": [np.array(tokens, field.dtype)]})
    (batch,) = datapipe.numpy_batches(tmp_path, batching=2, transforms=[*before, MaskTokens(1)])
    assert batch["x"].tolist() == [[mask_id] * 3, [0] * 3]


def test_hidden_bases_are_zero_when_one_hot_and_labels_can_be_padded_for_pytorch(reads):
    steps = [MaskTokens(0.5), OneHot(n_value=0.25), PadValues({"labels": -100})]
    batch = next(datapipe.numpy_batches(reads[0], batching=8, fields=["x"], transforms=steps))
    real = np.arange(batch["x"].shape[1]) < batch["x_length"][:, None]
    np.testing.assert_array_equal(batch["x"].sum(axis=-1), real & ~batch["label_mask"])
    np.testing.assert_array_equal(batch["labels"] == -100, ~batch["label_mask"])


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([NextToken(), Shift(1)], "before MaskTokens and NextToken"),
        ([NextToken(), Kmers(2)], "before MaskTokens and NextToken"),
        ([NextToken(), MaskTokens()], "Use one of them"),
        ([OneHot(), NextToken()], "before OneHot"),
        ([MaskTokens(field="binned")], "row of integers"),
    ],
)
def test_an_order_that_would_give_wrong_labels_is_refused(reads, steps, message):
    with pytest.raises(UsageError, match=message):
        next(datapipe.numpy_batches(reads[0], batching=8, transforms=steps))


def test_the_mask_id_of_a_mixture_is_no_token_of_any_part(tmp_path):
    parts = [stored_arrays(tmp_path / str(size), x=np.arange(size)[None]) for size in (5, 9)]
    for records in (datapipe.mix(parts), datapipe.mix([datapipe.mix(parts)])):
        batches = datapipe.numpy_batches(records, batching=1, transforms=[MaskTokens(1)])
        assert [set(batch["x"].flat) for batch in batches] == [{9}, {9}]


@pytest.mark.parametrize("transform", [NextToken("y"), MaskTokens(1, "y", mask_id=9)])
@pytest.mark.parametrize("is_shifted", [True, False])
def test_zeros_of_a_shift_or_of_stored_padding_are_no_labels(either_reader, tmp_path, transform, is_shifted):
    fields = [
        Field("x", "dna", "uint8", (6,)),
        Field("y", "array", "int32", (6,), **({"follows": "x"} if is_shifted else {"sizes": "size"})),
        Field("size", "array", "int32", (1,)),
    ]
    y = np.int32([1, 2, 3, 4, 5, 6] if is_shifted else [1, 2, 3, 0, 0, 0])
    stored(tmp_path, fields, {"x": np.ones((20, 6), np.uint8), "y": [y] * 20, "size": np.int32([[3]] * 20)})
    steps = [Shift(3), transform] if is_shifted else [transform]
    (batch,) = as_numpy(either_reader(tmp_path, batching=20, transforms=steps, shuffle=False))
    np.testing.assert_array_equal(batch["label_mask"], batch["labels"] > 0)
