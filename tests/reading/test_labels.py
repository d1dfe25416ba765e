"""`label=` and `weight=`."""

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Field, Packing, UsageError
from datapipe.transforms import Kmers, MaskTokens, NextToken, OneHot, PadValues
from tests.reading.small_datasets import along_records, stored, stored_arrays, stored_images
from tests.support import as_numpy

BUCKETS = Buckets([10, 30], [16, 8])


def triples(batches):
    """Of batches whose labels are dicts."""
    return [as_numpy(parts) for parts in batches]


@pytest.mark.parametrize("batching", [BUCKETS, Packing(64, 4, gap=1)])
def test_several_labels_each_get_a_weight_of_their_shape(reader, jets, batching):
    path, columns = jets[0], jets[1]["train"]
    totals = {"label": 0, "charge": 0}
    for features, labels, weights in triples(reader(path, batching=batching, label=list(totals), weight="w")):
        assert not features.keys() & {"label", "charge", "w"}
        for name in totals:
            assert (weights[name].shape, weights[name].dtype) == (labels[name].shape, np.float32)
            totals[name] += weights[name].sum()
        real = features["record_id"] >= 0
        assert weights["label"][real].tolist() == columns["w"][features["record_id"][real]].tolist()
        by_position = features | {"charge": labels["charge"], "weight": weights["charge"]}
        for row, charge, weight in along_records(by_position, "particles", "charge", "weight"):
            assert charge.tolist() == columns["charge"][row].tolist()
            assert (weight == columns["w"][row]).all()
    lengths = [len(charge) for charge in columns["charge"]]
    assert totals == pytest.approx({"label": columns["w"].sum(), "charge": columns["w"] @ lengths}, rel=1e-5)


@pytest.mark.parametrize("batching", [BUCKETS, Packing(64, 4)])
def test_a_weight_can_be_by_position(jets, batching):
    for features, _, weight in datapipe.numpy_batches(
        jets[0], batching=batching, label="charge", weight="trust"
    ):
        for row, found in along_records(features | {"weight": weight}, "particles", "weight"):
            assert found.tolist() == jets[1]["train"]["trust"][row].tolist()


@pytest.mark.parametrize(
    ("shape", "weight_shape"), [((), (4,)), ((5,), (4,)), ((4, 2), (4, 4)), ((3, 5, 2), (4, 3, 5))]
)
def test_the_weight_of_a_fixed_size_label_has_all_its_axes_but_the_last(
    either_reader, tmp_path, shape, weight_shape
):
    stored_arrays(tmp_path, x=np.zeros(3), y=np.ones((3, *shape), np.float32))
    ((_, _, weight),) = either_reader(tmp_path, batching=4, label="y")
    assert weight.shape == weight_shape
    assert np.all(weight[:3]) and not np.any(weight[3])


def test_a_row_that_a_transform_masks_has_no_weight(either_reader, jets):
    def only_even(batch):
        return batch | {"row_mask": batch["row_mask"] & (batch["record_id"] % 2 == 0)}

    batches = either_reader(jets[0], batching=100, label=["label", "charge"], transforms=[only_even])
    ((features, _, weights),) = triples(batches)
    is_even = features["record_id"] % 2 == 0
    assert weights["label"].tolist() == is_even.tolist()
    assert weights["charge"].sum(axis=1).tolist() == (features["particles_length"] * is_even).tolist()


def test_labels_and_weights_can_be_made_by_a_transform(reader, jets):
    def add(batch):
        return batch | {
            "twice": batch["label"] * 2,
            "first": batch["particles"][..., 0],
            "half": batch["w"] / 2,
        }

    batches = reader(jets[0], batching=BUCKETS, label=["twice", "first"], weight="half", transforms=[add])
    for features, labels, weights in triples(batches):
        real = np.arange(labels["first"].shape[1]) < features["particles_length"][:, None]
        halves = features["w"] / 2 * features["row_mask"]
        assert labels["twice"].tolist() == (features["label"] * 2 * features["row_mask"]).tolist()
        np.testing.assert_array_equal(weights["twice"], halves)
        np.testing.assert_array_equal(weights["first"], real * halves[:, None])


@pytest.mark.parametrize(
    "batching", [BUCKETS, Buckets([10], [8], too_long="truncate"), Packing(30, 4, slots=30)]
)
@pytest.mark.filterwarnings("ignore:.*truncated")
def test_a_made_label_that_may_be_as_wide_as_a_padded_field_by_chance_needs_its_mask(jets, batching):
    def add(batch):
        labels = batch["label"]
        return batch | {"made": labels if labels.ndim == 2 else np.eye(10)[labels]}

    def add_mask(batch):
        return batch | {"made_mask": batch["record_id"] >= 0}

    with pytest.raises(UsageError, match='add "made_mask"'):
        list(datapipe.numpy_batches(jets[0], batching=batching, label="made", transforms=[add]))
    batches = datapipe.numpy_batches(jets[0], batching=batching, label="made", transforms=[add, add_mask])
    assert sum(weight.sum() for _, _, weight in batches) == 90


@pytest.mark.parametrize("batching", [100, Packing(64, 40)])
def test_filler_beside_a_label_repeats_a_real_row_and_stays_marked(reader, jets, batching):
    steps = [PadValues({"charge": -1})]
    ((features, labels, weights),) = triples(
        reader(jets[0], batching=batching, label=["charge"], transforms=steps)
    )
    filler = ~features["row_mask"]
    assert filler.any() and (features["record_id"][filler] == -1).all()
    assert (labels["charge"][filler] == -1).all() and not weights["charge"][filler].any()
    for key in features.keys() - {"record_id", "row_mask", "charge_length"}:
        assert (features[key][filler] == features[key][0]).all(), key


def test_a_host_with_no_record_has_no_empty_row_beside_a_label(reader, tmp_path):
    fields = [Field("x", "array", "float32", (None,)), Field("y", "array", "int64", ())]
    folder = stored(tmp_path, fields, {"x": [np.ones(3, np.float32)], "y": [1]})
    hosts = [
        triples(reader(folder, batching=4, label=["y"], host_index=host, host_count=2)) for host in (0, 1)
    ]
    assert sorted(weights["y"].sum() for ((_, _, weights),) in hosts) == [0, 1]
    for ((features, _, _),) in hosts:
        assert features["x_length"].tolist() == [3, 3] and features["x"].all()


@pytest.mark.parametrize("too_long", ["split", "crop", "truncate"])
def test_a_label_that_would_stay_whole_beside_a_cut_record_is_refused(either_reader, reads, too_long):
    with pytest.raises(UsageError, match="the label own has a length of its own"):
        either_reader(reads[0], batching=Buckets([32], [8], too_long=too_long), label="own")


def test_an_n_in_a_label_has_no_weight(either_reader, reads):
    ((_, label, weight),) = either_reader(reads[0], batching=600, fields=["y"], label="x")
    np.testing.assert_array_equal(weight, np.isin(label, [1, 2, 3, 4]))


@pytest.mark.parametrize("transform", [NextToken(), MaskTokens()])
def test_the_weight_of_token_labels_is_their_mask(either_reader, reads, transform):
    options = {"batching": Packing(256, 128), "fields": ["x"], "label": "labels"}
    for features, labels, weight in either_reader(reads[0], transforms=[transform, OneHot()], **options):
        assert labels.shape == (128, 256)
        np.testing.assert_array_equal(weight, np.asarray(features["label_mask"], np.float32), strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "lable"}, "Did you mean label"),
        ({"label": "made", "transforms": [dict]}, "label= needs 'made'"),
        ({"label": []}, "list of such names"),
        ({"weight": "w"}, "Pass label too"),
        ({"label": "label", "weight": "name"}, "not among the batch's arrays"),
        ({"label": "label", "weight": "trust"}, "does not fit the label"),
    ],
)
def test_a_label_or_weight_that_cannot_work_is_refused(jets, options, message):
    with pytest.raises(UsageError, match=message):
        next(datapipe.numpy_batches(jets[0], batching=8, **options))


def test_the_part_of_a_mixture_can_be_the_label(jets):
    both = datapipe.open_records(jets[0], ["train", "test"])
    ((_, label, weight),) = datapipe.numpy_batches(
        both, batching=120, fields=["w", "dataset_id"], label="dataset_id"
    )
    assert np.bincount(label[weight > 0]).tolist() == [90, 25]


@pytest.mark.parametrize("label_shape", [(), (1,), (3,)])
def test_weights_stored_as_a_column_of_one_fit_the_loss(tmp_path, label_shape):
    folder = stored_arrays(tmp_path, y=np.ones((3, *label_shape)), w=np.float32([[2], [0], [4]]))
    _, _, weight = datapipe.numpy_batches(folder, batching=4, label="y", weight="w", shuffle=False)[0]
    assert weight.tolist() == [2, 0, 4, 0]
    records = datapipe.open_records(folder)
    for view, ids in [
        (records.select(records.column("w") > 1), [0, 2]),
        (records.weighted(records.column("w")), [0, 0, 2, 2, 2, 2]),
    ]:
        assert datapipe.numpy_batches(view, batching=len(ids), shuffle=False)[0]["record_id"].tolist() == ids


def test_dataset_id_as_a_label_is_a_class_on_filler_too(tmp_path):
    folder = stored_arrays(tmp_path, x=np.ones(1))
    batches = datapipe.numpy_batches(
        datapipe.mix([folder] * 2), batching=3, label="dataset_id", shuffle=False
    )
    _, label, weight = batches[0]
    assert (label.tolist(), weight.tolist()) == ([0, 1, 0], [1, 1, 0])


@pytest.mark.parametrize(
    ("transform", "expected"),
    [
        (Kmers(4), [1, 0]),  # the token of AAAA is the id of N
        (OneHot(n_value=0.25), [1, 1, 1, 1, 1, 0, 1, 1]),
        (OneHot(order="NACGT"), [1, 1, 1, 1, 1, 0, 1, 1]),
    ],
)
def test_an_n_has_no_weight_as_a_k_mer_or_a_one_hot_row(either_reader, tmp_path, transform, expected):
    stored(tmp_path, [Field("x", "dna", "uint8", (8,))], {"x": np.uint8([[1, 1, 1, 1, 2, 5, 3, 4]])})
    ((_, _, weight),) = either_reader(tmp_path, batching=1, label="x", transforms=[transform], shuffle=False)
    np.testing.assert_array_equal(weight, [expected])


def test_stored_padding_has_no_weight_if_fields_leaves_out_the_sizes(tmp_path):
    stored_images(tmp_path, np.ones((1, 2, 2, 1), np.float32), np.int32([[1, 2, 1]]))
    ((_, _, weight),) = datapipe.numpy_batches(tmp_path, batching=1, fields=[], label="image")
    assert weight.tolist() == [[[1, 1], [0, 0]]]
    with pytest.raises(UsageError, match="cannot be found without size"):
        next(
            datapipe.numpy_batches(
                tmp_path, batching=1, fields=["image"], transforms=[PadValues({"image": -1})]
            )
        )


def test_a_record_s_weight_reaches_its_tokens_with_as_many_slots_as_positions(tmp_path):
    fields = [Field("x", "dna", "uint8", (None,)), Field("w", "array", "float32", ())]
    stored(tmp_path, fields, {"x": [np.uint8([1, 2, 3, 4])], "w": np.float32([7])})
    options = {"batching": Packing(4, 1, slots=4), "weight": "w"}
    ((_, _, weight),) = datapipe.numpy_batches(tmp_path, label="labels", transforms=[NextToken()], **options)
    assert weight.tolist() == [[7, 7, 7, 0]]

    def add_label(batch):
        return batch | {"y": batch["x"], "y_mask": batch["x"] > 0}

    with pytest.raises(UsageError, match="another number of slots"):
        next(datapipe.numpy_batches(tmp_path, label="y", transforms=[add_label], **options))


def test_stored_padding_is_found_in_packed_batches(either_reader, tmp_path):
    fields = [
        Field("x", "array", "int32", (None, 2), sizes="size"),
        Field("y", "array", "int32", (2, 2), sizes="y_size"),
        Field("size", "array", "int32", (1,)),
        Field("y_size", "array", "int32", (2,)),
    ]
    columns = {
        "x": [np.int32([[1, 0]] * 3), np.int32([[1, 1]] * 2)],
        "y": np.int32([[[1, 1], [0, 0]], [[1, 1], [1, 1]]]),
        "size": np.int32([[1], [2]]),
        "y_size": np.int32([[1, 2], [2, 2]]),
    }
    stored(tmp_path, fields, columns)
    options = {"batching": Packing(8, 1, slots=3), "transforms": [PadValues({"x": 9})], "shuffle": False}
    ((features, label, weight),) = either_reader(tmp_path, label="y", **options)
    assert np.isin(features["x"], [1, 9]).all() and np.sum(np.equal(features["x"], 1)) == 7
    np.testing.assert_array_equal(weight, label)


def test_the_padding_of_a_map_of_classes_has_no_weight(tmp_path):
    folder = stored_images(tmp_path, np.ones((1, 2, 3), np.uint8), [[1, 2]])
    ((_, _, weight),) = datapipe.numpy_batches(folder, batching=1, label="image")
    assert weight.tolist() == [[[1, 1, 0], [0, 0, 0]]]
