"""Datasets made straight from the parts of `datapipe.format`, so that a test can choose every stored byte."""

import json
from dataclasses import replace

import numpy as np

from datapipe._core.ragged import Ragged, offsets_of
from datapipe.format import index
from datapipe.format.framing import Framing, compress_columns, crc32c
from datapipe.format.manifest import (
    MANIFEST,
    Made,
    NextPart,
    Part,
    Split,
    StoredFile,
    append_part,
    read_manifest,
)
from datapipe.format.schema import Field, Schema

MIXED = Schema.of(
    [
        Field("x", "dna", "uint8", (None,)),
        Field("track", "array", "float16", (None, 2), follows="x", bin=4),
        Field("image", "array", "int16", (3, 5)),
        Field("y", "array", "int64", ()),
        Field("name", "text", "uint8", (None,)),
    ]
)


def mixed_records(count, seed=0, longest=100):
    """Records of `MIXED`. The first is empty, and the last is the longest."""
    random = np.random.default_rng(seed)
    bins = [0, *random.integers(1, longest // 4, count - 2), longest // 4]
    return [
        {
            "x": random.integers(1, 6, 4 * length, np.uint8),
            "track": random.integers(1, 9, (length, 2)).astype(np.float16),
            "image": random.integers(0, 3, (3, 5), np.int16),
            "y": random.integers(1000),
            "name": b"read " * (number % 4),
        }
        for number, length in enumerate(bins)
    ]


def compressed(schema, *names):
    return Schema.of([replace(field, compressed=field.name in names) for field in schema])


def assert_records_equal(actual, expected):
    actual = list(actual)
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected):
        for name, value in wanted.items():
            np.testing.assert_array_equal(got[name], value, name)


def flip(path, at):
    """Changes one bit in place, so that open readers see it."""
    with open(path, "r+b") as file:
        file.seek(at, 0 if at >= 0 else 2)
        byte = file.read(1)[0]
        file.seek(-1, 1)
        file.write(bytes([byte ^ 16]))


def columns_of(schema, records):
    columns = {}
    for field in schema:
        values = [record[field.name] for record in records]
        if field.kind == "text":
            columns[field.name] = Ragged.of_bytes(values)
        elif field.variable:
            columns[field.name] = Ragged.of_arrays(values)
        else:
            columns[field.name] = np.array(values, field.dtype)
    return columns


def _store(folder, name, data, records):
    (folder / name).write_bytes(data)
    return StoredFile(name, len(data), crc32c(data), records)


def write_part(folder, schema, records, split="train", shards=1, forge=None):
    """Makes a dataset of dicts, or appends them. `forge` may change each shard's stored columns."""
    folder.mkdir(exist_ok=True)
    old = read_manifest(str(folder)) if (folder / MANIFEST).exists() else None
    part, framing = NextPart.after(old), Framing(schema)
    files, table = [], b""
    for number, places in enumerate(np.array_split(np.arange(len(records))[::-1], shards)):
        columns = compress_columns(schema, columns_of(schema, [records[place] for place in places]))
        if forge:
            forge(columns)
        rows = np.zeros(len(places), index.row_dtype(schema))
        rows["id"], rows["file"], rows["row"] = places + part.first_id(split), part.first_file, places
        rows["lengths"] = framing.lengths(columns)
        offsets = offsets_of(framing.sizes(rows["lengths"]))
        frames = np.empty(offsets[-1], np.uint8)
        framing.write(columns, frames, offsets[:-1])
        rows["offset"], rows["checksum"] = offsets[:-1], framing.seal(frames, offsets, rows["id"])
        files.append(_store(folder, part.shard_name(split, number, shards), frames.tobytes(), len(places)))
        table += rows.tobytes()
    count = len(records)
    stored_index = _store(folder, part.index_name(split), index.header(schema, count) + table, count)
    listed = json.dumps([{"path": f"source-{part.number}", "groups": []}]).encode()
    sources = _store(folder, part.sources_name, listed, 1)
    counts = {"read": count, "written": count, "skipped": 0, "changes": {}}
    splits = {split: Split(count, (stored_index,), tuple(files))}
    manifest = append_part(old, schema, counts, splits, Part(sources, None, Made(), part.first_file))
    (folder / MANIFEST).write_bytes(manifest.encode())
    return folder
