"""The metadata with which TensorFlow Datasets reads a dataset's shards in place."""

import json
import posixpath
import re
from typing import Any

from datapipe.errors import UsageError
from datapipe.format.manifest import TFDS_FILES, TFDS_MARK, Split, read_manifest
from datapipe.format.schema import Field
from datapipe.format.series import pieces_are_no_records
from datapipe.storage import join, store_for

_CLASSES = "tensorflow_datasets.core.features"


def _tensor(dtype: str, shape: tuple[int | None, ...], encoding: str) -> dict[str, Any]:
    dimensions = [str(size or -1) for size in shape]
    return {
        "pythonClassName": f"{_CLASSES}.tensor_feature.Tensor",
        "tensor": {"dtype": dtype, "encoding": encoding, "shape": {"dimensions": dimensions}},
    }


def _feature(field: Field) -> dict[str, Any]:
    if field.kind == "text" and not field.compressed:  # TFDS can inflate only arrays, so such text is uint8
        return {"pythonClassName": f"{_CLASSES}.text_feature.Text", "text": {}}
    if field.dtype in ("uint32", "complex64", "complex128"):
        raise UsageError(
            f"TFDS cannot decode {field.dtype}, which {field.name} is. Convert it with another dtype, or not at all."
        )
    return _tensor(field.dtype, field.shape, "zlib" if field.compressed else "bytes")


def _split_info(name: str, split: Split) -> dict[str, Any]:
    if name == "all" or "." in name:
        raise UsageError(
            f"TFDS cannot have a split named {name}. Convert the dataset with another split name."
        )
    shard = "{SHARD_X_OF_Y}"
    if len(split.indexes) > 1:
        shard = f"{{SHARD_INDEX}}-of-{split.first_shard_count:05}"
    return {
        "name": name,
        "numBytes": str(split.size),
        "shardLengths": [str(shard.records) for shard in split.shards],
        "filepathTemplate": f"{{SPLIT}}-{shard}.{{FILEFORMAT}}",
    }


def is_exported(folder: str) -> bool:
    """Whether the folder holds TFDS metadata that datapipe wrote."""
    store = store_for(folder)
    path = join(folder, TFDS_FILES[0])
    return store.stat(path) is not None and TFDS_MARK.encode() in store.read(path)


def export_tfds(folder: str) -> list[str]:
    """Writes two small files into a dataset's folder, and returns their paths."""
    manifest = read_manifest(folder)
    if manifest.is_series:
        raise pieces_are_no_records(folder, next(iter(manifest.splits)))
    store = store_for(folder)
    paths = [join(folder, name) for name in TFDS_FILES]
    if not is_exported(folder):
        for path in paths:
            if store.stat(path):
                raise UsageError(f"{path} already exists, and datapipe did not write it. Move it away.")
    info = {
        "name": "datapipe_" + re.sub(r"[^a-z0-9]+", "_", posixpath.basename(folder).lower()).strip("_"),
        "version": "1.0.0",
        "description": f"{TFDS_MARK} DNA is stored as ids: 1 A, 2 C, 3 G, 4 T, 5 N.",
        "fileFormat": "tfrecord",
        "splits": [_split_info(name, split) for name, split in manifest.splits.items()],
    }
    features = {field.name: _feature(field) for field in manifest.schema}
    features["record_id"] = _tensor("int64", (), "none")
    features_dict = {
        "pythonClassName": f"{_CLASSES}.features_dict.FeaturesDict",
        "featuresDict": {"features": features},
    }
    for path, content in zip(paths, (info, features_dict)):
        store.write(path, json.dumps(content, indent=1).encode() + b"\n")
    return paths


def refresh_tfds(folder: str) -> None:
    """Brings an earlier export up to date. One that cannot be is removed, or TFDS would miss records."""
    if not is_exported(folder):
        return
    try:
        export_tfds(folder)
    except UsageError:
        for name in reversed(TFDS_FILES):
            store_for(folder).delete(join(folder, name))
