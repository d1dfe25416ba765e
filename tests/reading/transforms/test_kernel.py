"""The kernel against TensorFlow's version of the transforms, and against runs that lie outside their arrays."""

import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Field, Packing
from datapipe._core.runs import Runs
from datapipe.reading.readers import batches_behind
from datapipe.transforms import OneHot, PadValues, ReverseComplement, Shift
from tests.reading.small_datasets import stored
from tests.support import as_numpy, assert_batches_equal

BATCHINGS = [
    Buckets([8, 32, 96], [16, 8, 5]),
    Buckets([16], [9], too_long="split"),
    Buckets([8, 24], [7, 6], too_long="crop"),
    Packing(128, 3, gap=2),
    Packing(32, 4, too_long="split"),
]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    """Positions of 1, 2, 3, 4, 8, 16 and 24 bytes. One record is empty."""
    random = np.random.default_rng(0)
    along = {
        "quality": ("uint8", (), {}),
        "signal": ("int16", (), {}),
        "flags": ("bool", (3,), {"strand_pairs": (2, 1, 0)}),
        "level": ("float32", (), {}),
        "bins": ("float16", (4,), {"bin": 4, "strand_pairs": (1, 0, 3, 2)}),
        "wave": ("complex64", (2,), {}),
        "maps": ("int32", (2, 3), {"strand_pairs": (0, 2, 1)}),
    }
    fields = [Field("x", "dna", "uint8", (None,)), Field("y", "array", "float64", (2,), strand_pairs=(1, 0))]
    lengths = [0, 96, *4 * random.integers(1, 24, 28)]
    columns = {"x": [random.integers(1, 6, n, np.uint8) for n in lengths], "y": random.random((30, 2))}
    for name, (dtype, shape, options) in along.items():
        fields.append(Field(name, "array", dtype, (None, *shape), follows="x", **options))
        rows = [n // options.get("bin", 1) for n in lengths]
        columns[name] = [random.integers(0, 4, (n, *shape)).astype(dtype) for n in rows]
    return stored(tmp_path_factory.mktemp("kernel"), fields, columns)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*records longer than")
@pytest.mark.parametrize("seed", range(20))
def test_any_list_of_transforms_gives_what_tensorflow_gives(tf, records, seed):
    random = np.random.default_rng(seed)
    choices = [
        ReverseComplement(),
        ReverseComplement(),
        Shift(2),
        Shift(20),
        PadValues({"x": 5, "level": -1}),
        dict,
    ]
    steps = [choices[number] for number in random.integers(0, len(choices), 4)]
    order, dtype = random.choice(["ACGT", "TNGCA"]), random.choice(["float32", "float16", "uint8", "float64"])
    steps += [OneHot(order=str(order), dtype=str(dtype))] * (seed % 3 > 0)
    options = {"batching": BATCHINGS[seed % len(BATCHINGS)], "seed": seed}
    reader = datapipe.numpy_batches(records, transforms=steps, **options)
    in_tensorflow = batches_behind(reader).postprocessors[0]
    plain = list(datapipe.numpy_batches(records, **options))[-4:]
    expected = as_numpy(in_tensorflow(tf.nest.map_structure(tf.constant, batch), 0) for batch in plain)
    assert_batches_equal(list(reader)[-4:], expected)


@pytest.mark.parametrize(
    ("starts", "lengths", "targets"),
    [
        ([0, 7], [2, 4], [0, 4]),
        ([-1, 2], [2, 2], [0, 4]),
        ([0, 2], [2, -2], [0, 4]),
        ([0, 2], [2, 2], [0, 7]),
        ([0, 2], [5, 2], [0, 4]),
        ([0, 2], [2, 2], [-1, 4]),
    ],
)
def test_a_run_outside_its_source_or_its_place_raises(starts, lengths, targets):
    runs = Runs.of(np.ones(10, np.uint8), np.array(starts), np.array(lengths), (None,), np.dtype(np.uint8))
    with pytest.raises(IndexError, match="outside"):
        runs.padded(slice(None), np.array(targets), range(8))


def test_a_mask_moves_with_its_field_after_a_transform_has_cut_the_field(records):
    def cut(batch):
        return batch | {key: batch[key][:, :4] for key in ("x", "level")}

    steps = [Shift(2), cut]
    options = {"batching": 30, "fields": ["x", "level"]}
    (before,) = datapipe.numpy_batches(records, transforms=steps, **options)
    (after,) = datapipe.numpy_batches(
        records, transforms=[*steps, ReverseComplement(probability=1)], **options
    )
    assert after["level_is_real"][:, :4].tolist() == before["level_is_real"][:, 3::-1].tolist()
