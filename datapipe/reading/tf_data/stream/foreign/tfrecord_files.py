"""Finding other people's TFRecord files, and taking a first look at them."""

import os
import zlib
from typing import NamedTuple

from datapipe.errors import DataError, UsageError
from datapipe.format.framing import is_frame_header
from datapipe.format.genomes import STATISTICS
from datapipe.format.manifest import MANIFEST
from datapipe.reading.tf_data.tensors import tf
from datapipe.storage import join, locate, store_for

_HEADER_BYTES = 12
_BLOCK_BYTES = 1 << 16


class TFRecordFile(NamedTuple):
    """`compression` is TensorFlow's name for it: "", "GZIP" or "ZLIB"."""

    path: str
    compression: str


def is_foreign(path: str | os.PathLike[str], schema: object) -> bool:
    """Whether there is a schema, or a Basenji folder, which needs none."""
    if schema is not None:
        return True
    folder = locate(path)
    store = store_for(folder)
    if store.stat(join(folder, MANIFEST)):
        return False
    if os.path.isfile(folder) or "*" in folder:
        raise UsageError(
            f"{folder} is not a dataset's folder. To read other people's TFRecords, pass a schema."
        )
    return bool(store.stat(join(folder, STATISTICS)))


def find_files(path: str, split: str) -> list[TFRecordFile]:
    """`path` is a file, a glob, or a folder with files that are named for their split."""
    return [TFRecordFile(file, _compression_of(file)) for file in _matches(path, split)]


def _matches(path: str, split: str) -> list[str]:
    patterns = [path]
    if tf.io.gfile.isdir(path):
        patterns = [join(path, "tfrecords", f"{split}[-_.]*"), join(path, f"{split}[-_.]*")]
    elif tf.io.gfile.exists(path):
        return [path]
    for pattern in patterns:
        files = [file for file in tf.io.gfile.glob(pattern) if not file.endswith((".json", ".npy"))]
        if files:
            return sorted(files, key=lambda file: (len(file), file))  # 2 comes before 10
    raise DataError(f"No file matches {' or '.join(patterns)}. Name a TFRecord file, a glob or their folder.")


def _compression_of(path: str) -> str:
    with tf.io.gfile.GFile(path, "rb") as file:
        head = file.read(_HEADER_BYTES)
    if not head or is_frame_header(head):
        return ""
    if head.startswith(b"\x1f\x8b"):
        return "GZIP"
    is_deflate = head[0] & 15 == 8
    if is_deflate and int.from_bytes(head[:2], "big") % 31 == 0:
        return "ZLIB"
    raise DataError(f"{path} is not a TFRecord file, plain or compressed. Narrow the pattern.")


def first_example(files: list[TFRecordFile]) -> bytes:
    """Read in Python, since this may run while a graph is being built."""
    for file in files:
        example = _first_example_of(file)
        if example is not None:
            return example
    raise DataError(f"{files[0].path} and the files with it hold no records. Check the pattern.")


def _first_example_of(file: TFRecordFile) -> bytes | None:
    inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # which takes both headers
    data = bytearray()
    with tf.io.gfile.GFile(file.path, "rb") as opened:

        def read_to(size: int) -> bool:
            while len(data) < size and (block := opened.read(_BLOCK_BYTES)):
                data.extend(inflater.decompress(block) if file.compression else block)
            return len(data) >= size

        try:
            if read_to(_HEADER_BYTES) and is_frame_header(bytes(data[:_HEADER_BYTES])):
                end = _HEADER_BYTES + int.from_bytes(data[:8], "little")
                if read_to(end):
                    return bytes(data[_HEADER_BYTES:end])
        except zlib.error as error:
            raise DataError(f"{file.path} cannot be inflated ({error}). Copy it again.") from None
    if data:
        raise DataError(
            f"{file.path} is cut short, or is not a TFRecord file. Copy it again, or narrow the pattern."
        )
    return None
