"""A report on what a dataset holds."""

from typing import Any

import numpy as np

from datapipe import dna
from datapipe.dataset.records import open_records
from datapipe.format.manifest import FORMAT_VERSION, read_manifest
from datapipe.format.schema import Field

_SHOWN = 60


def inspect_dataset(folder: str) -> dict[str, Any]:
    manifest = read_manifest(folder)
    report: dict[str, Any] = {"path": folder, "format_version": FORMAT_VERSION, "splits": {}}
    for name, split in manifest.splits.items():
        records = open_records(folder, name)
        lengths = {
            field.name: _statistics(records.lengths_of(field.name))
            for field in records.schema.variable_fields
        }
        report["splits"][name] = {
            "records": len(records),
            "shards": len(split.shards),
            "bytes": split.size,
            "lengths": lengths,
        }
        if "record" not in report:
            first = records[0]
            values = {field.name: _shown(field, first[field.name]) for field in records.schema}
            report["record"] = {"split": name, "id": 0, "source": records.source(0), "values": values}
    descriptions = {field.name: field.describe() for field in manifest.schema}
    return report | {
        "fields": descriptions,
        "schema": manifest.schema._to_json(),
        "counts": manifest.counts,
        "made": manifest.made,
    }


def _statistics(lengths: np.ndarray) -> dict[str, int]:
    marks = np.percentile(lengths, [0, 50, 99, 100], method="lower").tolist()
    return dict(zip(("min", "median", "p99", "max"), marks)) | {"total": int(lengths.sum(dtype=np.int64))}


def _shown(field: Field, value: Any) -> str:
    if field.kind == "array":
        flat = np.ravel(value)
        text = " ".join(map(str, flat[:_SHOWN]))
    else:
        text = dna.decode(value[: _SHOWN + 1]) if field.kind == "dna" else value.decode(errors="replace")
    return text if len(text) <= _SHOWN else text[:_SHOWN] + "..."
