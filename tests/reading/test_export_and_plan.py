import json
import shutil

import numpy as np
import pytest

import datapipe
from tests.support import convert, ids_of, write_h5


@pytest.mark.slow
def test_tfds_reads_the_exported_shards_in_place(tf, reads, tmp_path, cli):
    import tensorflow_datasets as tfds

    path, values = shutil.copytree(reads[0], tmp_path / "reads"), reads[1]
    assert cli("export", path, "--to", "tfds")[0] == cli("verify", path)[0] == 0
    builder = tfds.builder_from_directory(path)
    records = {
        int(record["record_id"]): record for record in tfds.as_numpy(builder.as_dataset(split="train"))
    }
    assert sorted(records) == list(range(600))
    for row, record in records.items():
        for name, rows in values.items():
            np.testing.assert_array_equal(record[name], ids_of(rows[row]) if name == "x" else rows[row])
    assert len(list(builder.as_dataset(split="train[:50%]"))) == 300


@pytest.mark.slow
def test_tfds_keeps_dtypes_and_shapes_and_an_overwrite_removes_its_files(tf, tmp_path, cli):
    import tensorflow_datasets as tfds

    arrays = {
        name: np.arange(1, 13).reshape(2, 3, 2).astype(name)
        for name in ("bool", "float16", "uint16", "uint64", "float64")
    }
    source = write_h5(tmp_path / "a.h5", arrays)
    convert(source, *(f"{name}={name}" for name in arrays), "varying=float16,trim", shuffle=False)
    assert cli("export", tmp_path / "dataset", "--to", "tfds")[0] == 0
    first = next(
        iter(tfds.as_numpy(tfds.builder_from_directory(tmp_path / "dataset").as_dataset(split="train")))
    )
    for name, array in (arrays | {"varying": arrays["float16"]}).items():
        np.testing.assert_array_equal(first[name], array[0], strict=True)
    convert(source, "b=bool,dtype=uint32")
    assert not (tmp_path / "dataset/features.json").exists()
    assert "cannot decode uint32" in cli("export", tmp_path / "dataset", "--to", "tfds")[1]


def test_plan_reports_what_the_reader_then_gives(reads, cli, tmp_path):
    flags = ["--preset", "gpu", "--replicas", "2", "--tokens-per-batch", "4000", "--max-shapes", "3"]
    report = json.loads(cli("plan", reads[0], *flags, "--json", "--plot", tmp_path / "plan.png")[1])
    buckets = datapipe.Buckets.fit(datapipe.open_records(reads[0]).lengths, **report["fit"])
    batches = list(datapipe.numpy_batches(reads[0], batching=buckets))
    total, real_rows = sum(b["x"].size for b in batches), sum(b["x"][b["row_mask"]].size for b in batches)
    fitted = report["fitted"]
    assert {(shape["batch_size"], shape["length"]) for shape in fitted["shapes"]} == {
        b["x"].shape for b in batches
    }
    assert all(size % 16 == 0 for size in buckets.batch_sizes)
    assert fitted["steps_per_epoch"] == len(batches)
    assert fitted["padding"] == pytest.approx(1 - sum(map(len, reads[1]["x"])) / real_rows)
    assert fitted["filler"] == pytest.approx(1 - real_rows / total)
    assert (
        report["packing"]["padding"]
        < report["geometric"]["padding"]
        < fitted["padding"]
        < report["one_shape"]["padding"]
    )
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")
    assert "dropped" in cli("plan", reads[0], "--max-length", "100", "--too-long", "drop")[1]
