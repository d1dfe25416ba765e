import tracemalloc

import h5py
import numpy as np
import pytest

import datapipe
from datapipe import Buckets, Field, Packing, UsageError
from datapipe.transforms import Kmers
from tests.reading.small_datasets import stored, stored_arrays
from tests.support import assert_rows_equal

BUCKETS = Buckets([8, 16, 32], [16, 8, 4])


def both_kinds(batch):
    return {"label": batch["label"][..., None] + np.arange(5), "particles": 2 * batch["particles"] + 1}


@pytest.mark.parametrize("window", [None, 1])
@pytest.mark.parametrize(
    "batching", [7, BUCKETS, Buckets([8, 32], [16, 8], top_up=True), Packing(64, 4, gap=2)]
)
def test_results_come_in_the_records_order_without_filler_or_padding(jets, batching, window):
    columns = jets[1]["train"]
    results = datapipe.predict(
        both_kinds,
        datapipe.open_records(jets[0]),
        batching=batching,
        shuffle_window=window,
        per_position=["particles"],
    )
    np.testing.assert_array_equal(results["label"], columns["label"][:, None] + np.arange(5), strict=True)
    assert_rows_equal(results["particles"], [2 * particles + 1 for particles in columns["particles"]])


def test_a_view_gives_each_of_its_records_once_in_its_own_order(jets):
    train, test = (datapipe.open_records(jets[0], split) for split in ("train", "test"))
    view = datapipe.mix([test.select([9, 2, 5]).weighted([0, 3, 0.1]), train.select([2, 0])])
    weights = datapipe.predict(lambda batch: batch["w"], view, batching=BUCKETS)
    assert weights.tolist() == [*jets[1]["test"]["w"][[9, 2, 5]], *jets[1]["train"]["w"][[2, 0]]]


@pytest.mark.parametrize(
    "batching",
    [
        Buckets([4, 8], [16, 8], too_long="split"),
        Buckets([4, 12], [16, 8], max_length=8, too_long="split"),
        Packing(8, 16, too_long="split"),
    ],
)
def test_the_windows_of_long_records_are_joined_again(jets, batching):
    def function(batch):
        return {"charge": batch["charge"], "start": batch["record_offset"]}

    results, charges = datapipe.predict(function, jets[0], batching=batching), jets[1]["train"]["charge"]
    assert_rows_equal(results["charge"], charges)
    assert_rows_equal(results["start"], [range(0, len(charge), 8) for charge in charges])


def test_results_for_bins_tokens_and_other_lengths_are_cut_to_those(reads):
    path, values = reads
    buckets = Buckets([64, 200], [64, 32])

    def function(batch):
        return {"pooled": batch["per_base"][:, ::8], "binned": batch["binned"], "own": batch["own"]}

    results = datapipe.predict(function, path, batching=buckets)
    assert_rows_equal(results["pooled"], [row[::8] for row in values["per_base"]])
    for name in ("binned", "own"):
        assert_rows_equal(results[name], values[name])
    tokens = datapipe.predict(
        lambda batch: batch["x"], path, batching=64, transforms=[Kmers(3)], per_position=True
    )
    assert_rows_equal(tokens, [datapipe.dna.KmerEncoder(3).encode(text) for text in values["x"]])


@pytest.mark.parametrize("classes", [8, 10, 32])
def test_as_many_classes_as_a_bucket_has_positions_are_not_taken_for_positions(jets, classes):
    scores = datapipe.predict(lambda batch: np.ones((len(batch["w"]), classes)), jets[0], batching=BUCKETS)
    assert scores.shape == (90, classes)


def test_records_of_one_size_and_empty_ones_keep_their_place(tmp_path):
    images = np.arange(5 * 6.0).reshape(5, 2, 3)
    stored_arrays(tmp_path / "images", image=images)
    found = datapipe.predict(lambda batch: batch["image"], tmp_path / "images", batching=2)
    np.testing.assert_array_equal(found, images, strict=True)
    rows = [np.arange(length) for length in (0, 3, 0, 2, 0)]
    stored(tmp_path / "rows", [Field("x", "array", "int64", (None,))], {"x": rows})
    for batching in (2, Packing(8, 1)):
        assert_rows_equal(
            datapipe.predict(
                lambda batch: batch["x"], tmp_path / "rows", batching=batching, per_position=True
            ),
            rows,
        )


def test_a_file_has_the_results_beside_each_records_origin(reads, tmp_path):
    path, values = reads
    chosen = np.random.default_rng(0).permutation(600)[:200]
    view = datapipe.open_records(path).select(chosen)

    def function(batch):
        return {key: batch[key] for key in ("y", "per_base", "name")}

    buckets = Buckets([64, 200], [32, 16])
    datapipe.predict(
        function, view, batching=buckets, fields=["y", "per_base", "name"], out=tmp_path / "p.h5"
    )
    with h5py.File(tmp_path / "p.h5") as file:
        assert file["record_id"][:].tolist() == file["source_row"][:].tolist() == chosen.tolist()
        assert set(file["source_file"].asstr()[:]) == {str(path.with_name("reads.h5"))}
        assert file["y"][:].tolist() == values["y"][chosen].tolist()
        assert file["name"][:].tolist() == [values["name"][row] for row in chosen]
        rows = np.split(file["per_base"][:], file["per_base_offsets"][1:-1])
    assert_rows_equal(rows, [values["per_base"][row] for row in chosen])


def test_a_large_result_goes_to_the_file_without_being_held(jets, tmp_path):
    def embed(batch):
        return np.repeat(batch["w"][:, None], 100_000, axis=1)

    tracemalloc.start()
    datapipe.predict(embed, jets[0], batching=2, out=tmp_path / "p.h5")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    with h5py.File(tmp_path / "p.h5") as file:
        assert file["prediction"][:, -1].tolist() == jets[1]["train"]["w"].tolist()
        assert peak < file["prediction"].nbytes / 4


def test_a_failure_leaves_the_earlier_file_as_it_was(jets, tmp_path):
    (tmp_path / "p.h5").write_text("earlier")
    results = iter([np.ones(8)] * 3)
    with pytest.raises(UsageError, match="gave NoneType"):
        datapipe.predict(lambda batch: next(results, None), jets[0], batching=8, out=tmp_path / "p.h5")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"p.h5": "earlier"}


def test_the_source_is_never_overwritten(reads):
    with pytest.raises(UsageError, match="is a source of these records"):
        datapipe.predict(lambda batch: batch["y"], reads[0], batching=64, out=reads[0].with_name("reads.h5"))


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (lambda batch: batch["w"].mean(), {}, "a value of one shape for each record"),
        (lambda batch: batch["w"][batch["row_mask"]], {}, "was due"),
        (lambda batch: (batch["w"], batch["w"]), {}, "a dict of such arrays"),
        (lambda batch: {"record_id": batch["w"]}, {"out": "p.h5"}, "under another key"),
        (both_kinds, {"out": "missing/p.h5"}, "a folder that exists"),
        (both_kinds, {"out": "s3://bucket/p.h5"}, "Name a local file"),
        (both_kinds, {"batching": Buckets([8], [8], too_long="drop")}, "would leave them out"),
        (both_kinds, {"batching": Packing(8, 8, too_long="crop")}, "cut them at random"),
    ],
)
def test_what_would_give_wrong_results_is_refused(jets, tmp_path, monkeypatch, function, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(UsageError, match=message):
        datapipe.predict(function, jets[0], **{"batching": BUCKETS} | options)


@pytest.mark.parametrize(
    ("batching", "width"), [(BUCKETS, 8), (Buckets([32], [4]), 32), (Packing(32, 4, slots=32), 32)]
)
def test_a_result_that_may_be_as_wide_as_a_padded_field_by_chance_must_be_named(tmp_path, batching, width):
    fields = [Field(name, "array", "int8", (None,)) for name in ("x", "tags")]
    folder = stored(tmp_path, fields, {"x": [np.ones(n) for n in (8, 16, 32)], "tags": [np.ones(5)] * 3})

    def function(batch):
        lengths = batch["x_length"]
        return lengths if lengths.ndim == 2 else lengths[:, None].repeat(width, axis=1)

    with pytest.raises(UsageError, match="pass per_position=False"):
        datapipe.predict(function, folder, batching=batching)
    found = datapipe.predict(function, folder, batching=batching, per_position=False)
    assert found.reshape(3, -1)[:, -1].tolist() == [8, 16, 32]


def test_a_second_bucket_or_a_packed_row_shows_which_results_have_positions(jets):
    for batching in (BUCKETS, Packing(64, 4)):
        results = datapipe.predict(both_kinds, jets[0], batching=batching)
        assert results["label"].shape == (90, 5)
        assert_rows_equal(results["particles"], [2 * row + 1 for row in jets[1]["train"]["particles"]])


def test_per_position_cuts_a_pooled_result_of_one_shape_and_chooses_between_equal_fields(tmp_path):
    fields = [Field(name, "array", "int64", (None,)) for name in ("x", "y")]
    folder = stored(tmp_path, fields, {"x": [np.arange(8), np.arange(3)], "y": [np.arange(2), np.arange(8)]})

    def predict(per_position):
        results = datapipe.predict(
            lambda b: {"half": b["y"][:, ::2]}, folder, batching=2, per_position=per_position
        )
        return [row.tolist() for row in results["half"]]

    with pytest.raises(UsageError, match="both x and y"):
        predict(True)
    with pytest.raises(UsageError, match="per_position names 'hafl'"):
        predict(["hafl"])
    assert predict({"half": "y"}) == [[0], [0, 2, 4, 6]]


@pytest.mark.parametrize(
    ("key", "out"), [("T cell/CD4", "out.h5"), ("a\0b", "out.h5"), (".", "out.h5"), ("y", "out.bw")]
)
def test_a_key_or_a_file_name_that_would_mislead_is_refused(jets, tmp_path, key, out):
    with pytest.raises(UsageError, match="HDF5"):
        datapipe.predict(lambda batch: {key: batch["w"]}, jets[0], batching=16, out=tmp_path / out)
    assert not list(tmp_path.iterdir())


def test_the_file_has_the_coordinates_of_its_records(tmp_path):
    fields = [Field("chrom", "text", "uint8", (None,)), Field("start", "array", "int64", ())]
    records = datapipe.open_records(
        stored(tmp_path / "d", fields, {"chrom": [b"chr1", b"chrX"], "start": [5, 9]})
    )
    datapipe.predict(
        lambda batch: batch["start"] * 2, records.select([1, 0]), batching=2, out=tmp_path / "out.h5"
    )
    with h5py.File(tmp_path / "out.h5") as file:
        assert list(zip(file["chrom"], file["start"], file["prediction"])) == [
            (b"chrX", 9, 18),
            (b"chr1", 5, 10),
        ]


def test_results_along_bins_that_differ_between_parts_are_refused(tmp_path):
    parts = [
        stored(
            tmp_path / str(size),
            [
                Field("x", "array", "int8", (None,)),
                Field("y", "array", "int8", (None,), follows="x", bin=size),
            ],
            {"x": [np.ones(16)], "y": [np.ones(16 // size)]},
        )
        for size in (2, 4)
    ]
    with pytest.raises(UsageError, match="bins differ"):
        datapipe.predict(
            lambda batch: batch["y"], datapipe.mix(parts), batching=Packing(8, 2, too_long="split")
        )
