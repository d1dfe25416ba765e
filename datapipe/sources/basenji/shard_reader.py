"""The Examples of a zlib-compressed TFRecord file, one at a time."""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

from datapipe.errors import DataError
from datapipe.format.framing import is_frame_header
from datapipe.format.schema import MAX_RECORD_BYTES
from datapipe.storage.remote_file import open_binary

_HEADER, _TRAILER = 12, 4
_READ_BYTES = 1 << 18
_INFLATED_BYTES = 4 << 20
_ZLIB_OR_GZIP = zlib.MAX_WBITS | 32
_DELIMITED = 2
_FLOAT_LIST = 2


class StoredValue(NamedTuple):
    """A feature's first bytes value, or the bytes of its list of float32."""

    data: memoryview
    is_floats: bool


def _damaged(path: str, cause: object) -> DataError:
    return DataError(
        f"{path} is cut short, damaged or not one of Basenji's compressed TFRecord files ({cause}). Copy or "
        "download it again."
    )


def _inflate(path: str) -> Iterator[bytes]:
    """zlib checks all bytes at the end of the stream, so the records' own checksums add nothing."""
    inflater = zlib.decompressobj(_ZLIB_OR_GZIP)
    with open_binary(path) as file:
        while not inflater.eof:
            packed = inflater.unconsumed_tail or file.read(_READ_BYTES)
            try:
                block = inflater.decompress(packed, _INFLATED_BYTES)
            except zlib.error as error:
                raise _damaged(path, error) from None
            if not packed and not block:
                raise _damaged(path, "its stream does not end")
            yield block
        if inflater.unused_data or file.read(1):
            raise _damaged(path, "more bytes follow its stream")


def examples_of(path: str) -> Iterator[bytes]:
    """Each serialised Example. A file's damage may show only after its last."""
    held = bytearray()
    for block in _inflate(path):
        held += block
        while len(held) >= _HEADER:
            size = int.from_bytes(held[:8], "little")
            if not is_frame_header(bytes(held[:_HEADER])) or size > MAX_RECORD_BYTES:
                raise _damaged(path, "a record has a wrong header")
            if len(held) < _HEADER + size + _TRAILER:
                break
            yield bytes(held[_HEADER : _HEADER + size])
            del held[: _HEADER + size + _TRAILER]
    if held:
        raise _damaged(path, "it ends inside a record")


def features_of(example: bytes, path: str) -> dict[str, StoredValue]:
    """Takes apart `Example { features { entry { name, feature { list { value } } } } }`."""
    features = {}
    try:
        for _, entries in _message_fields(memoryview(example)):
            for _, entry in _message_fields(entries):
                parts = dict(_message_fields(entry))
                for list_kind, values in _message_fields(parts[2]):
                    data = next((value for _, value in _message_fields(values)), memoryview(b""))
                    features[str(parts[1], "utf-8")] = StoredValue(data, list_kind == _FLOAT_LIST)
    except (IndexError, KeyError, ValueError):
        raise _damaged(path, "a record is not a tf.train.Example") from None
    return features


def _message_fields(message: memoryview) -> Iterator[tuple[int, memoryview]]:
    """The number and the bytes of each field. In an Example every field has its length in front."""
    at = 0
    while at < len(message):
        tag, at = _varint(message, at)
        size, at = _varint(message, at)
        if tag & 7 != _DELIMITED or at + size > len(message):
            raise ValueError
        yield tag >> 3, message[at : at + size]
        at += size


def _varint(message: memoryview, at: int) -> tuple[int, int]:
    """The number at `at`, and the place after it."""
    value = shift = 0
    while message[at] >= 128:
        value |= (message[at] & 127) << shift
        shift += 7
        at += 1
    return value | message[at] << shift, at + 1
