"""`ReverseComplement`, `Shift`, `Jitter`, `OneHot`, `Kmers` and `PadValues`."""

import warnings
from collections import Counter

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Field, Packing, UsageError, dna
from datapipe.transforms import Jitter, Kmers, OneHot, PadValues, ReverseComplement, Shift
from tests.reading.small_datasets import stored
from tests.support import as_numpy, ids_of, pieces_in

BUCKETS = Buckets([64, 200], [32, 16])
COMPLEMENT = bytes.maketrans(b"ACGT", b"TGCA")
PARTNER = np.array([0, 4, 3, 2, 1, 5], np.uint8)
FLIP = ReverseComplement(keep=["own"])


def by_record(batches):
    return {int(piece["record_id"]): piece for batch in as_numpy(batches) for piece in pieces_in(batch)}


@pytest.mark.parametrize("batching", [BUCKETS, Packing(256, 8, gap=1)])
def test_the_other_strand_reverses_aligned_fields_and_nothing_else(either_reader, reads, batching):
    path, values = reads
    turned = 0
    for row, piece in by_record(either_reader(path, batching=batching, transforms=[FLIP])).items():
        text, step = values["x"][row], 1 if (piece["per_base"] == values["per_base"][row]).all() else -1
        turned += step < 0
        assert piece["x"].tolist() == ids_of(text if step > 0 else text[::-1].translate(COMPLEMENT)).tolist()
        for name, order in (("per_base", step), ("binned", step), ("own", 1)):
            assert piece[name].tolist() == values[name][row][::order].tolist()
    assert 250 < turned < 350


@pytest.mark.parametrize("batching", [BUCKETS, Packing(256, 8)])
def test_a_shift_moves_bases_within_the_record_and_leaves_bins(either_reader, reads, batching):
    path, values = reads

    def moved(array, shift, filler):
        return np.pad(array, 2, constant_values=filler)[2 - shift :][: len(array)].tolist()

    shifts = set()
    for row, piece in by_record(
        either_reader(path, batching=batching, transforms=[Shift(2, keep="own")])
    ).items():
        (shift,) = [
            s for s in range(-2, 3) if moved(values["per_base"][row], s, 0) == piece["per_base"].tolist()
        ]
        assert piece["x"].tolist() == moved(ids_of(values["x"][row]), shift, 5)
        assert piece["binned"].tolist() == values["binned"][row].tolist()
        shifts.add(shift)
    assert shifts == {-2, -1, 0, 1, 2}


def test_draws_depend_on_seed_epoch_and_record_alone(either_reader, reads):
    def drawn(read, batching, epoch, seed=0):
        steps = len(read(reads[0], batching=batching))
        options = {"epochs": epoch + 1, "start_step": epoch * steps, "seed": seed}
        pieces = by_record(
            read(reads[0], batching=batching, transforms=[FLIP, Shift(3, keep="own")], **options)
        )
        return [pieces[row]["x"].tolist() for row in range(600)]

    expected = drawn(datapipe.numpy_batches, 50, 1)
    assert drawn(either_reader, Packing(256, 8), 1) == expected
    assert drawn(datapipe.numpy_batches, 50, 0) != expected != drawn(datapipe.numpy_batches, 50, 1, seed=1)


def test_stranded_tracks_are_swapped(either_reader, tmp_path):
    targets = np.arange(6.0).reshape(1, 2, 3)
    fields = [
        Field("x", "dna", "uint8", (4,)),
        Field("y", "array", "float64", (2, 3), follows="x", bin=2),
        Field("z", "array", "int64", (2,)),
    ]
    stored(tmp_path / "dataset", fields, {"x": dna.encode(["AACG"]), "y": targets, "z": [[1, 2]]})
    turn = ReverseComplement(probability=1, strand_pairs={"y": [1, 0, 2], "z": [1, 0]})
    (batch,) = as_numpy(either_reader(tmp_path / "dataset", batching=2, transforms=[turn]))
    assert dna.decode(batch["x"]) == ["CGTT", ""]
    assert (batch["y"][0].tolist(), batch["z"][0].tolist()) == ([[4, 3, 5], [1, 0, 2]], [2, 1])


def test_partial_bins_are_never_reversed_out_of_line(tmp_path):
    fields = [
        Field("x", "dna", "uint8", (None,)),
        Field("y", "array", "float64", (None,), follows="x", bin=2),
    ]
    stored(tmp_path / "dataset", fields, {"x": [dna.encode("ACG")], "y": [np.ones(2)]})
    with pytest.raises(UsageError, match="whole bins"):
        list(datapipe.numpy_batches(tmp_path / "dataset", batching=1, transforms=[ReverseComplement()]))


def test_kmers_one_hots_pad_values_and_own_functions(either_reader, reads):
    path, values = reads
    encoder = dna.KmerEncoder(3)
    steps = [
        PadValues({"x": 5}),
        Kmers(3),
        PadValues({"own": -1, "y": -7}),
        lambda batch: {**batch, "twice": batch["y"] * 2},
    ]
    (batch,) = as_numpy(either_reader(path, batching=601, transforms=steps))
    (hot,) = as_numpy(either_reader(path, batching=601, transforms=[OneHot(order="TGCA", dtype="float16")]))
    assert (batch["x"].shape, batch["y"][-1], batch["twice"][-1]) == ((601, 67), -7, -14)
    for at, row in enumerate(batch["record_id"][:600]):
        assert batch["x"][at, : batch["x_length"][at]].tolist() == encoder.encode(values["x"][row]).tolist()
        assert not batch["x"][at, batch["x_length"][at] :].any()
        assert (batch["own"][at] == -1).sum() == batch["own"].shape[1] - len(values["own"][row])
        assert hot["x"][at].sum(axis=0).tolist() == [values["x"][row].count(base) for base in b"TGCA"]


@pytest.mark.slow
def test_transforms_keep_a_single_shape_static(tf, reads):
    steps = [FLIP, Shift(1, keep="own"), Kmers(4), PadValues({"x": 1})]
    for read in (datapipe.load, datapipe.stream):
        spec = read(reads[0], batching=Buckets([200], [8]), transforms=steps).element_spec
        assert spec["x"] == tf.TensorSpec([8, 50], tf.int32)
        assert all(part.shape.is_fully_defined() for part in spec.values())


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([OneHot(), Shift(1, keep="own")], "before OneHot"),
        ([PadValues({"x": -1})], "not a value of uint8"),
        ([len], "no transform"),
        ([OneHot], r"Write OneHot\(\)"),
        ([Jitter()], "stored with a margin"),
        ([ReverseComplement(keep=["onw"])], "Did you mean own"),
        ([lambda batch: {"x": batch["x"]}, Shift(1, keep="own")], "needs 'record_id'"),
    ],
)
def test_a_transform_that_cannot_apply_says_why(reads, steps, message):
    with pytest.raises(UsageError, match=message):
        next(datapipe.numpy_batches(reads[0], batching=8, transforms=steps))


def rows_of(batches, *keys):
    for batch in as_numpy(batches):
        yield from zip(*(batch[key][batch["row_mask"]] for key in ("record_id", *keys)))


def test_the_plain_call_reverses_cropped_targets_and_swaps_the_stored_pairs(either_reader, windows):
    path, columns = windows
    turned = 0
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "ReverseComplement")
        batches = either_reader(path, batching=16, transforms=[ReverseComplement()])
    for row, x, targets in rows_of(batches, "x", "targets"):
        wanted_x, wanted_targets = columns["x"][row, 8:40], columns["targets"][row, 2:6]
        if (x != wanted_x).any():
            wanted_x, wanted_targets = PARTNER[wanted_x[::-1]], wanted_targets[::-1, [1, 0, 2]]
            turned += 1
        assert (x.tolist(), targets.tolist()) == (wanted_x.tolist(), wanted_targets.tolist())
    assert 15 < turned < 45


def test_jitter_moves_sequence_and_targets_together_by_whole_bins(either_reader, windows):
    path, columns = windows
    steps = [Jitter(), ReverseComplement(probability=1)]
    batches = either_reader(path, batching=16, transforms=steps, epochs=5)
    offsets = Counter()
    for row, x, targets, offset in rows_of(batches, "x", "targets", "record_offset"):
        assert x.tolist() == PARTNER[columns["x"][row, offset : offset + 32][::-1]].tolist()
        assert targets.tolist() == columns["targets"][row, offset // 4 :][:4][::-1, [1, 0, 2]].tolist()
        offsets[offset] += 1
    assert sorted(offsets) == [0, 4, 8, 12, 16]
    assert min(offsets.values()) > 35


def test_jitter_cuts_one_hots_too(windows):
    path, columns = windows
    batches = datapipe.numpy_batches(path, batching=16, transforms=[OneHot(), Jitter()])
    for row, x, offset in rows_of(batches, "x", "record_offset"):
        assert x.tolist() == (columns["x"][row, offset : offset + 32, None] == [1, 2, 3, 4]).tolist()


def test_jitter_draws_the_same_window_whichever_fields_are_read(windows):
    both, one = (
        next(datapipe.numpy_batches(windows[0], batching=60, transforms=[Jitter()], fields=fields))
        for fields in (None, ["x"])
    )
    np.testing.assert_array_equal(both["x"], one["x"])


def test_a_field_with_positions_must_be_reversed_or_kept(tmp_path):
    fields = [Field("x", "dna", "uint8", (8,)), Field("y", "array", "int64", (2, 2))]
    stored(tmp_path, fields, {"x": dna.encode(["AACGTTAC"]), "y": [[[1, 2], [3, 4]]]})

    def targets(**options):
        turn = ReverseComplement(probability=1, **options)
        return next(datapipe.numpy_batches(tmp_path, batching=1, transforms=[turn]))["y"][0].tolist()

    with pytest.raises(UsageError, match="cannot tell what to do with y"):
        targets()
    assert targets(reverse=["y"]) == [[3, 4], [1, 2]]
    assert targets(reverse=["y"], strand_pairs={"y": [1, 0]}) == [[4, 3], [2, 1]]
    assert targets(keep=["y"]) == [[1, 2], [3, 4]]


def test_a_field_is_not_taken_for_the_length_of_fixed_dna_by_its_name(tmp_path):
    fields = [Field("x", "dna", "uint8", (4,)), Field("x_length", "array", "int32", ())]
    stored(tmp_path, fields, {"x": dna.encode(["AACG"]), "x_length": [2]})
    (batch,) = datapipe.numpy_batches(tmp_path, batching=1, transforms=[ReverseComplement(probability=1)])
    assert dna.decode(batch["x"]) == ["CGTT"]


@pytest.mark.parametrize("steps", [[ReverseComplement(), Jitter()], [Jitter(), *[ReverseComplement()] * 2]])
def test_the_offset_and_the_flip_say_where_a_window_is_from_in_any_order(either_reader, windows, steps):
    folder, columns = windows
    (batch,) = as_numpy(either_reader(folder, batching=64, transforms=steps))
    assert 15 < batch["record_flipped"].sum() < 45 and not batch["record_flipped"][60:].any()
    for x, row, offset, flipped in zip(
        *(batch[key][:60] for key in ("x", "record_id", "record_offset", "record_flipped"))
    ):
        window = columns["x"][row, offset : offset + 32]
        assert x.tolist() == (PARTNER[window[::-1]] if flipped else window).tolist()


@pytest.mark.parametrize("batching", [BUCKETS, Packing(256, 8, gap=1)])
def test_what_shifts_fill_in_has_no_weight(either_reader, reads, batching):
    """Every stored value of per_base is above 0."""
    options = {"batching": batching, "fields": ["x"], "label": "per_base"}
    weighed = 0
    for _, label, weight in either_reader(reads[0], transforms=[Shift(3), FLIP, Shift(2)], **options):
        np.testing.assert_array_equal(weight, np.asarray(label) > 0)
        weighed += np.sum(weight)
    assert 0.8 < weighed / sum(map(len, reads[1]["x"])) < 0.99


def test_each_part_of_a_mixture_swaps_its_own_pairs(tmp_path):
    for name, pairs in (("a", (1, 0, 2)), ("b", (0, 2, 1))):
        fields = [
            Field("x", "dna", "uint8", (2,)),
            Field("y", "array", "int64", (1, 3), follows="x", bin=2, strand_pairs=pairs),
        ]
        stored(tmp_path / name, fields, {"x": [[1, 2]], "y": [[[10, 11, 12]]]})
    both = datapipe.mix([tmp_path / "a", tmp_path / "b"])
    batches = datapipe.numpy_batches(both, batching=2, transforms=[ReverseComplement(probability=1)])
    found = {part: y[0].tolist() for _, part, y in rows_of(batches, "dataset_id", "y")}
    assert found == {0: [11, 10, 12], 1: [10, 12, 11]}


@pytest.mark.parametrize("width", [1, 7, 8, 9, 4095, 4097, 70001])
def test_rows_of_any_width_are_flipped_shifted_and_made_one_hot(tmp_path, width):
    random = np.random.default_rng(width)
    rows = [random.integers(1, 6, length, np.uint8) for length in (width, width // 2, 0, width, width - 1)]
    stored(tmp_path, [Field("x", "dna", "uint8", (None,))], {"x": rows})
    steps = [ReverseComplement(probability=1), Shift(2), OneHot(n_value=0.25)]
    table = np.vstack([np.zeros(4), np.eye(4), np.full(4, 0.25)])
    for row, hot in rows_of(datapipe.numpy_batches(tmp_path, batching=3, transforms=steps), "x"):
        length, flanked = len(rows[row]), np.pad(PARTNER[rows[row][::-1]], 2, constant_values=5)
        assert any((table[flanked[start : start + length]] == hot[:length]).all() for start in range(5))
        assert not hot[length:].any()


def test_a_transform_can_be_called_on_a_batch(reads):
    records = datapipe.open_records(reads[0])
    plain = next(datapipe.numpy_batches(records, batching=50, seed=7))
    before = plain["x"].copy()
    listed = next(datapipe.numpy_batches(records, batching=50, seed=7, transforms=[FLIP]))
    called = FLIP(plain, records.schema, epoch=0, seed=7)
    for key in listed:
        np.testing.assert_array_equal(called[key], listed[key])
    np.testing.assert_array_equal(plain["x"], before)
    np.testing.assert_array_equal(OneHot()(plain)["x"], dna.one_hot(before))
    with pytest.raises(UsageError, match="call it with epoch="):
        FLIP(plain, records.schema)
    with pytest.raises(UsageError, match="records' schema"):
        Shift(1)(plain, epoch=0)


@pytest.mark.parametrize("shape", [(None,), (8,)])
def test_shift_asks_what_to_do_with_a_label_that_was_stored_without_follows(tmp_path, shape):
    x = np.tile(np.uint8([1, 2, 3, 4]), (20, 2))
    stored(
        tmp_path, [Field("x", "dna", "uint8", shape), Field("y", "array", "uint8", shape)], {"x": x, "y": x}
    )

    def read(**options):
        return next(datapipe.numpy_batches(tmp_path, batching=20, transforms=[Shift(3, **options)]))

    with pytest.raises(UsageError, match=r"move=\['y'\].*keep=\['y'\]"):
        read()
    moved = read(move="y")
    assert (moved["x"] == 5).any()
    np.testing.assert_array_equal(moved["y"], moved["x"] % 5)
    np.testing.assert_array_equal(moved["y_is_real"], moved["x"] != 5)
    np.testing.assert_array_equal(read(keep="y")["y"], x)


def test_a_shift_asks_of_no_field_whose_lengths_show_that_it_has_no_value_for_each_base(reads):
    for row, piece in by_record(
        datapipe.numpy_batches(reads[0], batching=600, transforms=[Shift(3)])
    ).items():
        assert piece["own"].tolist() == reads[1]["own"][row].tolist()
