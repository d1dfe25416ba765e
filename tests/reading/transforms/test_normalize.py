import pickle

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Packing, UsageError
from datapipe.reading import postprocess
from datapipe.transforms import Normalize
from tests.reading.small_datasets import along_records, stored_arrays, stored_images
from tests.support import as_numpy, assert_batches_equal


def normalized(records, transform, split="train", **options):
    batches = datapipe.numpy_batches(
        records, split, batching=8, shuffle=False, transforms=[transform], **options
    )
    return next(batches)[transform.field]


@pytest.mark.parametrize("batching", [Buckets([10, 30], [8, 4]), Packing(64, 4, gap=1)])
def test_any_split_gets_the_training_splits_statistics_and_padding_stays_zero(either_reader, jets, batching):
    path, columns = jets
    training = np.concatenate(columns["train"]["particles"])
    values = 0
    for batch in as_numpy(
        either_reader(path, "test", batching=batching, transforms=[Normalize("particles")])
    ):
        assert batch["particles"].dtype == np.float32
        values += np.count_nonzero(batch["particles"])
        for row, particles in along_records(batch, "particles", "particles"):
            expected = (columns["test"]["particles"][row] - training.mean(axis=0)) / training.std(axis=0)
            np.testing.assert_allclose(particles, expected, rtol=1e-4, atol=1e-4)
    assert values == np.concatenate(columns["test"]["particles"]).size


def test_given_numbers_are_used_and_filler_rows_stay_zero(tmp_path):
    stored_arrays(tmp_path, image=np.full((3, 2, 2, 2), 10, np.uint8))
    images = normalized(tmp_path, Normalize("image", mean=[2, 20], std=4))
    assert (images[:3] == [2, -2.5]).all() and not images[3:].any()


def test_a_constant_channel_is_centred_and_nan_does_not_spread(tmp_path):
    stored_arrays(tmp_path, x=np.float32([[7, 1], [7, np.nan], [7, 3]]))
    np.testing.assert_array_equal(normalized(tmp_path, Normalize("x"))[:3], [[0, -1], [0, np.nan], [0, 1]])


def test_large_integers_keep_their_differences(tmp_path):
    stored_arrays(tmp_path, time=1_700_000_000_000 + np.array([0, 2]))
    np.testing.assert_array_equal(
        normalized(tmp_path, Normalize("time"))[:2], np.float32([-1, 1]), strict=True
    )


def test_the_padding_of_images_of_several_sizes_stays_zero(tmp_path):
    images = np.float32([[[1, 3], [0, 0]], [[3, 0], [1, 0]]])
    stored_images(tmp_path, images, [[1, 2], [2, 1]])
    found = normalized(tmp_path, Normalize("image", mean=2, std=1))
    assert found[:2].tolist() == [[[-1, 1], [0, 0]], [[1, 0], [-1, 0]]]


def test_a_field_is_not_taken_for_true_sizes_by_its_name(tmp_path):
    stored_arrays(tmp_path, image=np.full((2, 2, 2), 5, np.float32), image_shape=np.int32([[1, 2], [2, 1]]))
    assert (normalized(tmp_path, Normalize("image", mean=2, std=1))[:2] == 3).all()


def test_each_dataset_of_a_mixture_has_its_own_statistics(tmp_path):
    parts = [
        stored_arrays(tmp_path / name, x=np.float32(x)) for name, x in (("a", [1, 3]), ("b", [100, 300]))
    ]
    assert sorted(normalized(datapipe.mix(parts), Normalize("x"))) == [-1, -1, 0, 0, 0, 0, 1, 1]


def test_a_worker_does_not_read_the_field_again(jets, monkeypatch):
    batches = datapipe.numpy_batches(jets[0], batching=32, transforms=[Normalize("particles")])
    monkeypatch.delattr(postprocess, "_statistics")
    assert_batches_equal(list(pickle.loads(pickle.dumps(batches))), list(batches))


def test_without_a_training_split_the_numbers_must_be_given(tmp_path):
    for fold in ("fold0", "fold1"):
        stored_arrays(tmp_path, fold, x=np.float32([1, 3]))
    with pytest.raises(UsageError, match=r"no split named train.*Pass mean= and std="):
        normalized(tmp_path, Normalize("x"), "fold0")
    assert normalized(tmp_path, Normalize("x", mean=1, std=2), "fold0")[:2].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"field": "name"}, "not among the batch's arrays"),
        ({"field": "particle"}, "Did you mean particles"),
        ({"field": "particles", "mean": [0, 0], "std": 1}, "one for each channel"),
        ({"field": "particles", "mean": 0, "std": -1}, "not negative"),
        ({"field": "particles", "mean": np.nan, "std": 1}, "finite"),
    ],
)
def test_what_cannot_be_normalized_is_refused(jets, options, message):
    with pytest.raises(UsageError, match=message):
        normalized(jets[0], Normalize(**options))


def test_a_dataset_of_a_mixture_never_gets_the_statistics_of_another(tmp_path):
    a, b, wide = (
        stored_arrays(tmp_path / name, x=np.float32(x))
        for name, x in (
            ("a", [[1, 2], [3, 4]]),
            ("b", [[10, 20], [30, 40]]),
            ("wide", [[5, 6, 7], [7, 8, 9]]),
        )
    )
    options = {"batching": 2, "transforms": [Normalize("x")]}
    for batch in datapipe.numpy_batches(datapipe.mix([a, wide, b]), **options):
        assert (abs(batch["x"]) == 1).all()
    with pytest.raises(UsageError, match="List them all in one mix"):
        datapipe.numpy_batches(datapipe.mix([datapipe.mix([a, b]), wide]), **options)


def test_channels_that_may_come_first_must_be_named(either_reader, tmp_path):
    scales = np.array([3000, 10, 7])[:, None, None]
    stored_arrays(tmp_path, x=np.float32(np.random.default_rng(0).normal(5, 1, (8, 3, 5, 6)) * scales))
    with pytest.raises(UsageError, match="axis=0 to Normalize if it has 3 channels, or axis=-1 if it has 6"):
        either_reader(tmp_path, batching=8, transforms=[Normalize("x")])
    found = datapipe.open_records(tmp_path).statistics("x", axis=0)
    for step in (Normalize("x", axis=0), Normalize("x", mean=found.mean, std=found.std, axis=-3)):
        (batch,) = as_numpy(either_reader(tmp_path, batching=8, transforms=[step]))
        np.testing.assert_allclose(batch["x"].mean((0, 2, 3)), 0, atol=1e-5)
        np.testing.assert_allclose(batch["x"].std((0, 2, 3)), 1, rtol=1e-5)


def test_an_axis_that_cannot_hold_channels_is_refused(jets):
    for axis in (0, 2):
        with pytest.raises(UsageError, match="Name an axis of fixed size"):
            normalized(jets[0], Normalize("particles", axis=axis))


def test_a_fold_does_not_get_the_statistics_of_records_that_it_holds_out(tmp_path):
    for split, values in (("train", [1, 3]), ("a", [5]), ("b", [7])):
        stored_arrays(tmp_path, split, x=np.float32(values))
    train = datapipe.open_records(tmp_path)
    for view in (train.select([0]), train.weighted([1, 0]), datapipe.open_records(tmp_path, ["a", "b"])):
        with pytest.raises(UsageError, match="records that this view holds out"):
            normalized(view, Normalize("x"))
    halves = datapipe.mix([train.select([0]), train.select([1])])
    for view, first in (
        (train.weighted(2), -1),
        (halves, -1),
        (datapipe.open_records(tmp_path, "a").select([0]), 3),
    ):
        assert normalized(view, Normalize("x"))[0] == first


def test_stored_statistics_are_refused_for_values_that_a_transform_has_replaced(either_reader, jets):
    def doubled(batch):
        return batch | {"w": 2 * batch["w"]}

    with pytest.raises(UsageError, match="replaces w before Normalize"):
        list(either_reader(jets[0], batching=8, transforms=[doubled, Normalize("w")]))
    steps = [doubled, Normalize("label"), Normalize("w", mean=2, std=2)]
    (batch,) = either_reader(jets[0], batching=90, shuffle=False, transforms=steps)
    np.testing.assert_allclose(np.sort(batch["w"]), np.sort(jets[1]["train"]["w"]) - 1, atol=1e-6)
