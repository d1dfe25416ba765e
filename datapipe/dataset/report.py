"""A report on what a dataset holds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from datapipe import dna
from datapipe._core import typed_json
from datapipe.dataset.field_summary import FieldSummary, summarize
from datapipe.dataset.record_set import RecordSet
from datapipe.dataset.records import Records
from datapipe.dataset.stored_split import StoredSplit
from datapipe.format.manifest import read_manifest
from datapipe.format.schema import Field

SAMPLED_BYTES = 256 << 20
_SHOWN = 60


@dataclass(frozen=True)
class SplitSummary:
    """One split's records, how many of them were read, and what those hold."""

    records: Records
    records_read: int
    fields: dict[str, FieldSummary]


class DatasetReport:
    """Reads a dataset: all of it, or about `SAMPLED_BYTES`, as the same share of each split."""

    def __init__(self, folder: str, read_all: bool = False) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        parts = [StoredSplit(folder, name, self.manifest) for name in self.manifest.splits]
        plain_bytes = sum(part.index.plain_bytes for part in parts)
        share = 1 if read_all else min(SAMPLED_BYTES / plain_bytes, 1)
        self.splits = {
            part.name: SplitSummary(Records(RecordSet((part,))), *summarize(part, share)) for part in parts
        }
        for field in self.manifest.schema.names:
            # A small split may have each class once, so one split's look counts for all.
            summaries = [split.fields[field] for split in self.splits.values()]
            if not any(summary.looks_like_classes for summary in summaries):
                for summary in summaries:
                    summary.forget_classes()

    def to_json(self) -> dict[str, Any]:
        manifest = self.manifest
        return {
            "path": self.folder,
            "format_version": manifest.version,
            "splits": {name: self._split_json(name) for name in self.splits},
            "record": self._first_record(),
            "fields": {field.name: field.describe() for field in manifest.schema},
            "schema": manifest.schema.to_json(),
            "counts": manifest.counts,
            "made": typed_json.to_plain(manifest.parts[0].made),
        }

    def _split_json(self, name: str) -> dict[str, Any]:
        files, split = self.manifest.splits[name], self.splits[name]
        variable = self.manifest.schema.variable_fields
        return {
            "records": len(split.records),
            "shards": len(files.shards),
            "bytes": files.size,
            "lengths": {
                field.name: _length_marks(split.records.lengths_of(field.name)) for field in variable
            },
            "records_read": split.records_read,
            "values": {field: summary.to_json() for field, summary in split.fields.items()},
        }

    def _first_record(self) -> dict[str, Any]:
        name, split = next(iter(self.splits.items()))
        first = split.records[0]
        values = {field.name: _shown(field, first[field.name]) for field in self.manifest.schema}
        return {"split": name, "id": 0, "source": split.records.source(0), "values": values}


def _length_marks(lengths: np.ndarray) -> dict[str, int]:
    marks = np.percentile(lengths, [0, 50, 99, 100], method="lower").tolist()
    return dict(zip(("min", "median", "p99", "max"), marks)) | {"total": int(lengths.sum(dtype=np.int64))}


def _shown(field: Field, value: Any) -> str:
    if field.kind == "text":
        text = value[: 4 * _SHOWN + 4].decode(errors="replace")
    elif field.kind == "dna":
        text = dna.decode(value[: _SHOWN + 1])
    elif field.alphabet:
        text = "".join(f"-{field.alphabet}"[letter] for letter in value[: _SHOWN + 1].tolist())
    else:
        text = " ".join(map(str, np.ravel(value)[:_SHOWN]))
    return text if len(text) <= _SHOWN else text[:_SHOWN] + "..."
