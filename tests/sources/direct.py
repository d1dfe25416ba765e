"""Reading files as a conversion's workers do, without a job around them."""

import json
from collections import Counter
from types import SimpleNamespace

import h5py

from datapipe._core.notices import reporting
from datapipe.sources.files.opening import open_files
from datapipe.sources.registry import decode_source, encode_source
from datapipe.sources.splits.options import SplitOptions
from datapipe.sources.splits.planner import plan_splits
from tests.support import write_h5

_DIVIDING = ("holdout", "group_by", "assign", "split_by")


class ReadRecords(list):
    """The records of one split as dicts, with `schema`, `said`, `skipped`, `changes` and all `splits`."""


def read(inputs, *fields, split="train", splits=None, skip_bad_records=False, seed=0, **options):
    said = []
    dividing = SplitOptions.parse(**{key: options.pop(key) for key in _DIVIDING if key in options})
    with reporting(said.append):
        opened = open_files(inputs, fields, splits, **options)
        source = decode_source(json.loads(json.dumps(encode_source(opened))))
        rule = plan_splits(source, dividing, seed)
    found = SimpleNamespace(splits={name: [] for name in rule.splits}, skipped=[], changes=Counter())
    for task in range(source.task_count):
        for slab in source.read(task, skip_bad_records):
            slab.check()
            found.skipped += slab.notes.skipped
            found.changes.update(slab.notes.changes)
            for piece in rule.divide(slab):
                columns = [piece[name] for name in source.schema.names]
                found.splits[piece.split] += [dict(zip(source.schema.names, row)) for row in zip(*columns)]
    records = ReadRecords(found.splits.get(split, []))
    vars(records).update(vars(found), schema=source.schema, said="\n".join([*said, *rule.summary]))
    records.fields = [str(spec) for spec in source.specs]
    return records


def write_marked(path, items):
    """Like `write_h5`, but keys with an @ are attributes."""
    write_h5(path, {key: value for key, value in items.items() if "@" not in key})
    with h5py.File(path, "a") as file:
        for key in (key for key in items if "@" in key):
            owner, attribute = key.split("@")
            file[owner].attrs[attribute] = items[key]
    return str(path)
