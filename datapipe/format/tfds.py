"""The metadata with which TensorFlow Datasets reads a dataset's shards in place."""

import json
import posixpath
import re
from typing import Any

from datapipe.errors import UsageError
from datapipe.format.manifest import TFDS_FILES, TFDS_MARK, read_manifest
from datapipe.format.schema import Field
from datapipe.storage import join, store_for

_CLASSES = "tensorflow_datasets.core.features"


def _tensor(dtype: str, shape: tuple[int | None, ...], encoding: str) -> dict[str, Any]:
    dimensions = [str(size or -1) for size in shape]
    return {
        "pythonClassName": f"{_CLASSES}.tensor_feature.Tensor",
        "tensor": {"dtype": dtype, "encoding": encoding, "shape": {"dimensions": dimensions}},
    }


def _feature(field: Field) -> dict[str, Any]:
    if field.kind == "text":
        return {"pythonClassName": f"{_CLASSES}.text_feature.Text", "text": {}}
    if field.dtype in ("uint32", "complex64", "complex128"):
        raise UsageError(
            f"TFDS cannot decode {field.dtype}, which {field.name} is. Convert it with another dtype, or not at all."
        )
    return _tensor(field.dtype, field.shape, "bytes")


def export_tfds(folder: str) -> list[str]:
    """Writes two small files into a dataset's folder, and returns their paths."""
    manifest, store = read_manifest(folder), store_for(folder)
    info_path, features_path = paths = [join(folder, name) for name in TFDS_FILES]
    ours = store.stat(info_path) and TFDS_MARK.encode() in store.read(info_path)
    if not ours and (taken := [path for path in paths if store.stat(path)]):
        raise UsageError(f"{taken[0]} already exists, and datapipe did not write it. Move it away.")
    for name in manifest.splits:
        if name == "all" or "." in name:
            raise UsageError(
                f"TFDS cannot have a split named {name}. Convert the dataset with another split name."
            )
    features = {field.name: _feature(field) for field in manifest.schema} | {
        "record_id": _tensor("int64", (), "none")
    }
    info = {
        "name": "datapipe_" + re.sub(r"[^a-z0-9]+", "_", posixpath.basename(folder).lower()).strip("_"),
        "version": "1.0.0",
        "description": f"{TFDS_MARK} DNA is stored as ids: 1 A, 2 C, 3 G, 4 T, 5 N.",
        "fileFormat": "tfrecord",
        "splits": [
            {
                "name": name,
                "numBytes": str(split.size),
                "shardLengths": [str(shard.records) for shard in split.shards],
                "filepathTemplate": "{SPLIT}-{SHARD_X_OF_Y}.{FILEFORMAT}",
            }
            for name, split in manifest.splits.items()
        ],
    }
    described = {
        "pythonClassName": f"{_CLASSES}.features_dict.FeaturesDict",
        "featuresDict": {"features": features},
    }
    for path, content in ((info_path, info), (features_path, described)):
        store.write(path, json.dumps(content, indent=1).encode() + b"\n")
    return paths
