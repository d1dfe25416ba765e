"""Datasets with a chosen schema that take no conversion to make, and ways to look at their batches."""

import numpy as np

from datapipe import Field, Schema
from tests.format.handmade import write_part


def stored(folder, fields, columns, split="train", shards=1):
    records = [dict(zip(columns, values)) for values in zip(*columns.values())]
    return write_part(folder, Schema.of(fields), records, split, shards)


def stored_arrays(folder, split="train", **columns):
    """Of fixed-size fields, each with the dtype and shape of its column."""
    fields = [Field(name, "array", values.dtype.name, values.shape[1:]) for name, values in columns.items()]
    return stored(folder, fields, columns, split)


def stored_images(folder, images, sizes):
    """Images that were padded to one size, and their true sizes."""
    fields = [
        Field("image", "array", images.dtype.name, images.shape[1:], sizes="size"),
        Field("size", "array", "int32", np.shape(sizes)[1:]),
    ]
    return stored(folder, fields, {"image": images, "size": sizes})


def along_records(batch, length_field, *keys):
    """For each record of a padded or packed batch: its id, and its positions of these keys."""
    for place in map(tuple, np.argwhere(batch["record_id"] >= 0)):
        if "segment_ids" in batch:
            columns = batch["segment_ids"][place[0]] == place[1] + 1
        else:
            columns = slice(batch[f"{length_field}_length"][place])
        yield int(batch["record_id"][place]), *(batch[key][place[0], columns] for key in keys)
