"""Writing Basenji's TFRecords and folders without TensorFlow."""

import json
import struct
import zlib

import numpy as np
from fastcrc.crc32 import iscsi as crc32c

from tests.genome.files import write_bed, write_table

COUNTS = {"train": [2] * 10 + [1], "test": [3]}  # the records of each shard


def _delimited(number, data):
    """A protobuf field that holds bytes or a message."""
    size, head = len(data), bytes([number << 3 | 2])
    while size > 127:
        head += bytes([size & 127 | 128])
        size >>= 7
    return head + bytes([size]) + data


def _masked_checksum(data):
    checksum = crc32c(data)
    return struct.pack("<I", ((checksum >> 15 | checksum << 17) + 0xA282EAD8) & 0xFFFFFFFF)


def framed(message):
    length = struct.pack("<Q", len(message))
    return length + _masked_checksum(length) + message + _masked_checksum(message)


def tfrecord_of(features):
    """One framed `tf.train.Example` of bytes and arrays of float32, made without TensorFlow."""
    entries = []
    for name, value in features.items():
        feature = _delimited(1 if isinstance(value, bytes) else 2, _delimited(1, bytes(value)))
        entries.append(_delimited(1, _delimited(1, name.encode()) + _delimited(2, feature)))
    return framed(_delimited(1, b"".join(entries)))


def write_basenji_folder(folder, one_hot=False):
    """Gives each split's codes, targets and starts. An older folder has one-hots, and whole inputs in its BED."""
    random = np.random.default_rng(0)
    (folder / "tfrecords").mkdir(parents=True)
    statistics = {"num_targets": 3, "seq_length": 64, "pool_width": 8, "crop_bp": 16, "target_length": 4}
    (folder / "statistics.json").write_text(json.dumps(statistics | {"seq_1hot": not one_hot}))
    tracks = [{"identifier": name, "strand_pair": pair} for name, pair in (("a+", 1), ("a-", 0), ("b", 2))]
    write_table(folder / "targets.txt", tracks)
    written, lines = {}, []
    for split, counts in COUNTS.items():
        codes = random.integers(0, 5, (sum(counts), 64), np.uint8)
        targets = random.random((sum(counts), 4, 3)).astype(np.float16)
        starts = 100 + 40 * random.permutation(sum(counts))
        stored = np.eye(5, 4, dtype=np.uint8)[codes] if one_hot else codes
        records = [
            tfrecord_of({"sequence": s.tobytes(), "target": t.tobytes()}) for s, t in zip(stored, targets)
        ]
        for number, (count, end) in enumerate(zip(counts, np.cumsum(counts))):
            shard = folder / "tfrecords" / f"{split}-{number}.tfr"
            shard.write_bytes(zlib.compress(b"".join(records[end - count : end])))
        flank = 16 if one_hot else 0
        lines += [[f"chr_{split}", start - flank, start + 32 + flank, split] for start in starts]
        written[split] = codes, targets, starts
    write_bed(folder / "sequences.bed", [*lines, ["chr9", 0, 32, "valid"]])
    return written
