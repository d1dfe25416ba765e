import itertools

import numpy as np
import pytest

from datapipe import DataError, UsageError, dna
from datapipe._core.ragged import Ragged


def test_letters_become_the_documented_ids():
    assert dna.encode("ACGTNacgtnUuRy").tolist() == [1, 2, 3, 4, 5, 1, 2, 3, 4, 5, 4, 4, 5, 5]
    assert dna.encode(["AC", b"", "TTG"]).tolist() == [[1, 2, 0], [0, 0, 0], [4, 4, 3]]
    assert dna.decode([[1, 2, 0], [5, 4, 3]]) == ["AC", "NTG"]
    assert dna.decode(dna.encode("")) == ""


@pytest.mark.parametrize(("text", "message"), [("ACE", "'E' at position 2"), ("Aé", "'é' at position 1")])
def test_a_letter_that_is_no_base_is_named(text, message):
    with pytest.raises(DataError, match=message):
        dna.encode(text)


def test_one_hot_follows_the_given_order():
    ids = dna.encode(["ACGTN", ""])
    assert dna.one_hot(ids, "CATG")[0].tolist() == [
        [0, 1, 0, 0],
        [1, 0, 0, 0],
        [0, 0, 0, 1],
        [0, 0, 1, 0],
        [0] * 4,
    ]
    assert dna.one_hot(ids, n_value=0.25)[:, 4].tolist() == [[0.25] * 4, [0] * 4]
    with pytest.raises(UsageError, match="not a base order"):
        dna.one_hot(ids, "AACG")


@pytest.mark.parametrize("function", [dna.decode, dna.one_hot, dna.reverse_complement])
@pytest.mark.parametrize("wrong", [[-2], [6], np.eye(4), "ACG"])
def test_what_is_not_ids_is_refused(function, wrong):
    with pytest.raises((DataError, UsageError), match=r"[Ii]ds"):
        function(wrong)


def test_reverse_complement_keeps_padding_on_the_right():
    assert (
        dna.reverse_complement(dna.encode(["AACGN", "GT"])).tolist() == dna.encode(["NCGTT", "AC"]).tolist()
    )
    assert dna.decode(dna.reverse_complement(dna.encode("AAC"))) == "GTT"


@pytest.mark.slow
def test_all_of_it_works_inside_tf_data(tf):
    def step(text):
        ids = dna.encode(text)
        return ids, dna.decode(dna.reverse_complement(ids)), dna.one_hot(ids, "TGCA")

    texts = ["AACGn", "", "guR"]
    ids, other_strand, one_hot = next(iter(tf.data.Dataset.from_tensors(texts).map(step)))
    np.testing.assert_array_equal(ids, dna.encode(texts), strict=True)
    assert other_strand.numpy().tolist() == [b"NCGTT", b"", b"NAC"]
    np.testing.assert_array_equal(one_hot, dna.one_hot(ids.numpy(), "TGCA"))
    with pytest.raises(tf.errors.InvalidArgumentError, match="not a base"):
        dna.encode(tf.constant("AXC"))


@pytest.mark.parametrize(
    ("k", "size", "ids"),
    [(1, 7, [2, 3, 4, 6, 5]), (2, 32, [4, 19, 20]), (3, 157, [12, 145]), (4, 782, [52, 470])],
)
def test_kmers_have_the_ids_of_tensor2tensor(k, size, ids):
    encoder = dna.KmerEncoder(k)
    assert (encoder.vocab_size, encoder.encode("ACGTN").tolist()) == (size, ids)
    assert encoder.decode([*ids, 1, 0]) == "ACGTN"
    assert dna.KmerEncoder(2, ",").encode("ACG,TN").tolist() == [5, 15, 2, 31]


@pytest.mark.parametrize("delimiter", [None, ",", "E", "|"])
@pytest.mark.parametrize("k", [1, 2, 3])
def test_every_kmer_has_its_place_in_the_sorted_vocabulary(k, delimiter):
    words = ["".join(word) for size in range(1, k + 1) for word in itertools.product("ACGTN", repeat=size)]
    vocabulary = sorted(words + [delimiter] * bool(delimiter), key=lambda word: word.ljust(k, "0"))
    encoder = dna.KmerEncoder(k, delimiter)
    assert [encoder.encode(word).tolist() for word in vocabulary] == [[2 + i] for i in range(len(vocabulary))]
    assert [encoder.decode([token]) for token in range(2, encoder.vocab_size)] == vocabulary


@pytest.mark.parametrize("seed", range(8))
def test_ragged_rows_of_any_size_are_copied_whole(seed):
    random = np.random.default_rng(seed)
    rows = [random.bytes(int(2 ** random.uniform(0, 2 * seed + 1)) - 1) for _ in range(200)]
    order = random.integers(0, 200, 300)
    assert Ragged.of_bytes(rows)[order].byte_rows() == [rows[row] for row in order]
