"""Datasets made straight from the parts of `datapipe.format`, so that a test can choose every stored byte."""

import json

import numpy as np

from datapipe._core.ragged import Ragged, offsets_of
from datapipe.format import index
from datapipe.format.compression import compress_columns
from datapipe.format.framing import Framing, crc32c
from datapipe.format.manifest import MANIFEST, Split, read_manifest
from datapipe.format.parts import NextPart, append_part
from datapipe.format.stored_file import StoredFile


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
    splits = {split: Split(count, stored_index, tuple(files))}
    (folder / MANIFEST).write_bytes(append_part(old, schema, splits, sources, None, counts, {}).encode())
    return folder


def fetcher_of(folder, split="train"):
    from datapipe.dataset.fetch.fetcher import Fetcher

    manifest = read_manifest(str(folder))
    return Fetcher.open(str(folder), manifest.split(split), manifest.schema)
