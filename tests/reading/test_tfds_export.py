import shutil

import numpy as np
import pytest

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
