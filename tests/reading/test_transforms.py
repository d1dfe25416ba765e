import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Packing, UsageError, dna
from datapipe.transforms import Kmers, OneHot, PadValues, ReverseComplement, Shift
from tests.support import as_numpy, convert, ids_of, pieces_in, write_h5

BUCKETS = Buckets([64, 200], [32, 16])
COMPLEMENT = bytes.maketrans(b"ACGT", b"TGCA")


def by_record(batches):
    return {int(piece["record_id"]): piece for batch in as_numpy(batches) for piece in pieces_in(batch)}


@pytest.mark.parametrize("batching", [BUCKETS, Packing(256, 8, gap=1)])
def test_the_other_strand_reverses_aligned_fields_and_nothing_else(reader, reads, batching):
    path, values = reads
    turned = 0
    for row, piece in by_record(reader(path, batching=batching, transforms=[ReverseComplement()])).items():
        text, step = values["x"][row], 1 if (piece["per_base"] == values["per_base"][row]).all() else -1
        turned += step < 0
        assert piece["x"].tolist() == ids_of(text if step > 0 else text[::-1].translate(COMPLEMENT)).tolist()
        for name, order in (("per_base", step), ("binned", step), ("own", 1)):
            assert piece[name].tolist() == values[name][row][::order].tolist()
    assert 250 < turned < 350


@pytest.mark.parametrize("batching", [BUCKETS, Packing(256, 8)])
def test_a_shift_moves_bases_within_the_record_and_leaves_bins(reader, reads, batching):
    path, values = reads

    def moved(array, shift, filler):
        return np.pad(array, 2, constant_values=filler)[2 - shift :][: len(array)].tolist()

    shifts = set()
    for row, piece in by_record(reader(path, batching=batching, transforms=[Shift(2)])).items():
        (shift,) = [
            s for s in range(-2, 3) if moved(values["per_base"][row], s, 0) == piece["per_base"].tolist()
        ]
        assert piece["x"].tolist() == moved(ids_of(values["x"][row]), shift, 5)
        assert piece["binned"].tolist() == values["binned"][row].tolist()
        shifts.add(shift)
    assert shifts == {-2, -1, 0, 1, 2}


def test_draws_depend_on_seed_epoch_and_record_alone(reader, reads):
    def drawn(read, batching, epoch, seed=0):
        steps = len(read(reads[0], batching=batching))
        options = {"epochs": epoch + 1, "start_step": epoch * steps, "seed": seed}
        pieces = by_record(
            read(reads[0], batching=batching, transforms=[ReverseComplement(), Shift(3)], **options)
        )
        return [pieces[row]["x"].tolist() for row in range(600)]

    expected = drawn(datapipe.numpy_batches, 50, 1)
    assert drawn(reader, Packing(256, 8), 1) == expected
    assert drawn(datapipe.numpy_batches, 50, 0) != expected != drawn(datapipe.numpy_batches, 50, 1, seed=1)


def test_stranded_tracks_are_swapped(reader, tmp_path):
    targets = np.arange(6.0).reshape(1, 2, 3)
    source = write_h5(
        tmp_path / "s.h5", {"x": dna.one_hot(dna.encode(["AACG"])), "y": targets, "z": [[1, 2]]}
    )
    convert(source, "x=x,dna=ACGT", "y=y,follows=x,bin=2", "z=z")
    turn = ReverseComplement(probability=1, strand_pairs={"y": [1, 0, 2], "z": [1, 0]})
    (batch,) = as_numpy(reader(tmp_path / "dataset", batching=2, transforms=[turn]))
    assert dna.decode(batch["x"]) == ["CGTT", ""]
    assert (batch["y"][0].tolist(), batch["z"][0].tolist()) == ([[4, 3, 5], [1, 0, 2]], [2, 1])


def test_partial_bins_are_never_reversed_out_of_line(tmp_path):
    convert(write_h5(tmp_path / "s.h5", {"x": [b"ACG"], "y": [np.ones(2)]}), "x=x,dna", "y=y,follows=x,bin=2")
    with pytest.raises(UsageError, match="whole bins"):
        list(datapipe.numpy_batches(tmp_path / "dataset", batching=1, transforms=[ReverseComplement()]))


def test_kmers_one_hots_pad_values_and_own_functions(reader, reads):
    path, values = reads
    encoder = dna.KmerEncoder(3)
    steps = [
        PadValues({"x": 5}),
        Kmers(3),
        PadValues({"own": -1, "y": -7}),
        lambda batch: {**batch, "twice": batch["y"] * 2},
    ]
    (batch,) = as_numpy(reader(path, batching=601, transforms=steps))
    (hot,) = as_numpy(reader(path, batching=601, transforms=[OneHot(order="TGCA", dtype="float16")]))
    assert (batch["x"].shape, batch["y"][-1], batch["twice"][-1]) == ((601, 67), -7, -14)
    for at, row in enumerate(batch["record_id"][:600]):
        assert batch["x"][at, : batch["x_length"][at]].tolist() == encoder.encode(values["x"][row]).tolist()
        assert not batch["x"][at, batch["x_length"][at] :].any()
        assert (batch["own"][at] == -1).sum() == batch["own"].shape[1] - len(values["own"][row])
        assert hot["x"][at].sum(axis=0).tolist() == [values["x"][row].count(base) for base in b"TGCA"]


def test_transforms_keep_a_single_shape_static(tf, reads):
    steps = [ReverseComplement(), Shift(1), Kmers(4), PadValues({"x": 1})]
    for read in (datapipe.load, datapipe.stream):
        spec = read(reads[0], batching=Buckets([200], [8]), transforms=steps).element_spec
        assert spec["x"] == tf.TensorSpec([8, 50], tf.int32)
        assert all(part.shape.is_fully_defined() for part in spec.values())


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ([OneHot(), Shift(1)], "before OneHot"),
        ([PadValues({"x": -1})], "not a value of uint8"),
        ([len], "no transform"),
    ],
)
def test_a_transform_that_cannot_apply_says_why(reads, steps, message):
    with pytest.raises(UsageError, match=message):
        next(datapipe.numpy_batches(reads[0], batching=8, transforms=steps))
