"""Mixtures and lists of splits."""

from collections import Counter

import numpy as np
import pytest

import datapipe
from datapipe import Field, UsageError
from datapipe.transforms import Normalize
from tests.reading.small_datasets import stored as stored_as
from tests.support import as_numpy, assert_batches_equal


def keys_in(batches):
    return [
        (int(dataset), int(row))
        for batch in batches
        for dataset, row in zip(batch["dataset_id"], batch["record_id"])
        if row >= 0
    ]


@pytest.fixture
def species(stored):
    """Equal inputs, and targets of 5 and of 3 tracks."""
    human = stored("human", x=np.arange(90.0), y=np.arange(90 * 5, dtype=np.float32).reshape(90, 5))
    mouse = stored("mouse", x=-np.arange(30.0), y=-np.arange(30 * 3, dtype=np.float32).reshape(30, 3))
    return human, mouse


def test_a_list_of_splits_gives_each_record_once_with_its_split(stored, tmp_path):
    for fold in range(3):
        stored("dataset", split=f"fold{fold}", x=np.arange(5 + fold) + 100 * fold)
    records = datapipe.open_records(tmp_path / "dataset", ["fold2", "fold0"])
    assert records.column("x").tolist() == [*range(200, 207), *range(5)]
    assert records.column("dataset_id").tolist() == [0] * 7 + [1] * 5
    (batch,) = datapipe.numpy_batches(tmp_path / "dataset", ["fold2", "fold0"], batching=16, shuffle=False)
    np.testing.assert_array_equal(batch["dataset_id"], np.int32([0] * 7 + [1] * 5 + [-1] * 4), strict=True)
    assert batch["record_id"][:12].tolist() == [*range(7), *range(5)]


def test_shares_are_of_the_records_of_every_epoch(species):
    batches = datapipe.numpy_batches(datapipe.mix(species, shares=[1, 3]), batching=8, fields=["x"])
    for epoch in range(3):
        assert Counter(dataset for dataset, _ in keys_in(batches.epoch(epoch))) == {0: 30, 1: 90}


def test_the_dataset_id_of_a_nested_mixture_is_the_outer_place(species):
    human, mouse = species
    view = datapipe.mix([mouse.select([4]), datapipe.mix([human.select([7]), mouse.select([9])])])
    (batch,) = datapipe.numpy_batches(view, batching=3, fields=["x"], shuffle=False)
    assert (batch["dataset_id"].tolist(), batch["x"].tolist()) == ([0, 1, 1], [-4, 7, -9])


@pytest.mark.parametrize("window", [None, 1])
def test_parts_of_different_shapes_take_turns_and_share_batches_where_the_shapes_agree(species, window):
    view = datapipe.mix(species)
    batches = list(datapipe.numpy_batches(view, batching=10, shuffle_window=window))
    assert sorted(keys_in(batches)) == [(0, row) for row in range(90)] + [(1, row) for row in range(30)]
    for batch in batches:
        (dataset,) = set(batch["dataset_id"])
        tracks, sign = [(5, 1), (3, -1)][dataset]
        assert batch["y"].tolist() == (sign * (batch["record_id"][:, None] * tracks + range(tracks))).tolist()
    assert [sum(batch["dataset_id"][0] for batch in batches[i : i + 4]) for i in (0, 4, 8)] == [1, 1, 1]
    shared = datapipe.numpy_batches(view, batching=40, fields=["x"], shuffle_window=window)
    assert all(set(batch["dataset_id"]) == {0, 1} for batch in shared)


def test_each_host_gets_the_mixture_under_a_shuffle_window(jets):
    view = datapipe.mix(jets[0], shares=[1, 1])
    for host in range(2):
        batches = datapipe.numpy_batches(view, batching=32, shuffle_window=1, host_index=host, host_count=2)
        shares = [batch["dataset_id"][batch["row_mask"]].mean() for batch in batches]
        assert 0.35 < np.mean(shares) < 0.65


def test_parts_with_other_strand_pairs_do_not_share_a_batch(stored):
    parts = [
        stored(name, options={"y": {"strand_pairs": pairs}}, y=np.ones((4, 2, 2)))
        for name, pairs in (("stranded", (1, 0)), ("unstranded", (0, 1)))
    ]
    assert [set(b["dataset_id"]) for b in datapipe.numpy_batches(datapipe.mix(parts), batching=4)] == [
        {0},
        {1},
    ]


def test_each_part_is_normalized_by_its_own_statistics(species):
    batches = datapipe.numpy_batches(datapipe.mix(species), batching=90, transforms=[Normalize("y")])
    for batch in batches:
        np.testing.assert_allclose(batch["y"][batch["row_mask"]].std(axis=0), 1, rtol=1e-4)


@pytest.mark.slow
def test_load_gives_the_batches_of_a_view_and_stream_names_the_way_out(tf, species):
    view = datapipe.mix(species, shares=[1, 1])
    options = {"batching": 16, "epochs": 2}
    assert_batches_equal(
        as_numpy(datapipe.load(view, **options)), list(datapipe.numpy_batches(view, **options))
    )
    with pytest.raises(UsageError, match=r"datapipe\.write"):
        datapipe.stream(view, **options)


def test_fields_that_cannot_be_joined_are_refused_with_the_cause(stored):
    first = stored("first", x=np.arange(4.0), y=np.arange(4), extra=np.arange(4))
    second = stored("second", x=np.arange(4.0), y=np.arange(4.0))
    view = datapipe.mix([first, second])
    assert len(datapipe.numpy_batches(view, batching=4, fields=["x"])) == 2
    with pytest.raises(UsageError, match=r"y is int64 in .*first.*but float64 in .*second.*fields=\['x'\]"):
        datapipe.numpy_batches(view, batching=4, fields=["x"], label="y")
    with pytest.raises(UsageError, match=r"has a field extra, and .*second \(train\) has none"):
        view.column("extra")
    with pytest.raises(UsageError, match="length field"):
        datapipe.mix([first, stored("ragged", x=[np.ones(2), np.ones(3)])])
    with pytest.raises(UsageError, match="cannot be joined"):
        datapipe.mix([first, stored("other", z=np.ones(3))])
    with pytest.raises(UsageError, match="have a field dataset_id"):
        datapipe.numpy_batches(datapipe.mix([stored("clash", dataset_id=np.ones(3))]), batching=4)


def test_a_column_of_different_shapes_is_refused_until_one_part_is_selected(species):
    view = datapipe.mix(species)
    with pytest.raises(UsageError, match=r"\[3\] in one part and \[5\] in another"):
        view.column("y")
    assert view.select(view.column("dataset_id") == 1).column("y").shape == (30, 3)


def test_an_error_names_the_part_that_it_is_about(species, stored):
    with pytest.raises(UsageError, match=r"In \S*mouse \(train\).*no bucket fills"):
        datapipe.numpy_batches(datapipe.mix(species), batching=32, drop_remainder=True)
    parts = [stored(name, x=[np.ones(2), np.ones(n)]) for name, n in (("short", 3), ("long", 9))]
    with pytest.raises(UsageError, match=r"record 1 of \S*long \(train\) has 9"):
        datapipe.numpy_batches(datapipe.mix(parts), batching=datapipe.Buckets([4], [2]))


def mixture_of_tracks(folder, *options):
    """Of parts whose two channels hold the part's number."""
    parts = []
    for number, given in enumerate(options):
        field = Field("y", "array", "float32", (2,), **given)
        parts.append(stored_as(folder / str(number), [field], {"y": np.full((6, 2), number)}))
    return datapipe.mix(parts)


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"tracks": ("b", "a")}, "channel 0 of y is the track a in .*, but b in"),
        (
            {"tracks": ("a", "b"), "scaling": ("sum", "sqrt")},
            "track b of y is scaled as 'sum' in .*, but as 'sqrt'",
        ),
    ],
)
def test_the_same_tracks_in_another_order_or_other_units_are_refused(tmp_path, other, cause):
    with pytest.raises(UsageError, match=cause):
        mixture_of_tracks(
            tmp_path, {"tracks": ("c", "d")}, {"tracks": ("a", "b"), "scaling": ("sum",) * 2}, other
        )


def test_parts_with_other_tracks_share_no_batch(tmp_path):
    both = mixture_of_tracks(tmp_path, {"tracks": ("a", "b")}, {"tracks": ("c", "d")})
    assert sorted(np.unique(batch["y"]).tolist() for batch in datapipe.numpy_batches(both, batching=6)) == [
        [0],
        [1],
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ([{"time_dtype": "datetime64[s]"}, {"time_dtype": "datetime64[ms]"}], r"\[s\].*but.*\[ms\]"),
        ([{}, {"enum": (("a", 0), ("b", 1))}, {"enum": (("b", 0), ("a", 1))}], "a=0.*but.*b=0"),
    ],
)
def test_numbers_that_stand_for_other_times_or_classes_are_refused(tmp_path, options, cause):
    parts = [
        stored_as(tmp_path / str(number), [Field("y", "array", "int64", (), **given)], {"y": np.arange(2)})
        for number, given in enumerate(options)
    ]
    with pytest.raises(UsageError, match=cause):
        datapipe.mix(parts)
