"""What `datapipe inspect` shows of a dataset: its splits, and the values of each field."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from datapipe import dna
from datapipe._core import typed_json
from datapipe._core.base_ids import BASES
from datapipe._core.moments import Sums
from datapipe._core.ragged import Ragged
from datapipe.dataset.frames import Values
from datapipe.dataset.record_set import RecordSet
from datapipe.dataset.records import Records
from datapipe.dataset.split import StoredSplit
from datapipe.dataset.statistics import as_statistics, values_and_mask
from datapipe.format.manifest import read_manifest
from datapipe.format.schema import Field, Schema

_MOST_CLASSES = 4096  # of a field with one value for each record
_FEW_CLASSES = 20
_LONGEST_CLASS_NAME = 200
_MOST_CHANNELS = 8
_SAMPLED_VALUES = 200_000
_SAMPLED_RUNS = 64
_COUNTED_AT_ONCE = 1 << 20
SAMPLED_BYTES = 256 << 20
_SHOWN = 60


def summarize(part: StoredSplit, share: float) -> tuple[int, dict[str, "FieldSummary"]]:
    """Reads about this share of the records. Gives how many those are, and the summary of each field."""
    ids = _sampled_ids(part, share)
    summaries = {field.name: FieldSummary(field, part.schema, len(ids)) for field in part.schema}
    for places, fetched in part.scan(part.schema.names, ids):
        for summary in summaries.values():
            summary.add(fetched, len(places))
    return len(ids), summaries


def _sampled_ids(part: StoredSplit, share: float) -> np.ndarray:
    """Runs of neighbours on disk, which cost few requests, spread evenly in case the shards are not shuffled."""
    count = math.ceil(share * len(part))
    runs = np.array_split(part.index.rows["id"], min(_SAMPLED_RUNS, count))
    return np.concatenate([run[: math.ceil(share * len(run))] for run in runs]).astype(np.int64)


class FieldSummary:
    """Of one field, without padding.

    Attributes:
        channels: the size of the last axis if it is small enough to show each channel by itself, or else 1.
    """

    def __init__(self, field: Field, schema: Schema, records: int) -> None:
        self.field = field
        self._schema = schema
        self._records = records
        self._letters = BASES if field.kind == "dna" else field.alphabet
        self._has_range = field.kind == "array" and not field.alphabet
        last_axis = field.unit_shape[-1] if field.unit_shape else 1
        # The last axis of a plain matrix is as likely an image's columns.
        is_matrix = len(field.shape) == 2 and not (field.variable or field.follows or field.tracks)
        self.channels = last_axis if last_axis <= _MOST_CHANNELS and not is_matrix else 1
        self._sums = Sums(())
        self._channel_sums = Sums((self.channels,))
        self._nan = self._zeros = self._count = 0
        self._samples: list[np.ndarray] = []
        self._random = np.random.default_rng(0)
        self._is_by_record = field.kind == "text" or not field.shape
        is_row_of_ids = len(field.shape) == 1 and np.dtype(field.dtype).kind in "biu"
        self._classes: Counter[Any] | None = Counter() if self._is_by_record or is_row_of_ids else None

    def add(self, fetched: Mapping[str, Values], records: int) -> None:
        """Takes in the values of some records."""
        if self.field.kind == "text":
            self._add_texts(fetched[self.field.name])
            return
        values, real = values_and_mask(self.field, self._schema, fetched)
        if values.dtype.kind == "c":
            values = np.abs(values)
        rows = values.reshape(-1, self.channels)
        if self._has_range and self.channels > 1:
            self._channel_sums.add(values, real)
        if real is not None:
            values = values[real]
            rows = rows[real.reshape(rows.shape).all(axis=1)]
        self._count += values.size
        for start in range(0, values.size, _COUNTED_AT_ONCE):
            self._add_classes(values.reshape(-1)[start : start + _COUNTED_AT_ONCE])
        if self._has_range:
            self._sums.add(values)
            self._nan += int(np.isnan(values).sum())
            self._zeros += values.size - int(np.count_nonzero(values))
            wanted = math.ceil(_SAMPLED_VALUES * records / self._records / self.channels)
            self._samples.append(
                rows if len(rows) <= wanted else rows[self._random.integers(0, len(rows), wanted)]
            )

    def _add_texts(self, values: Values) -> None:
        self._count += len(values.lengths)
        if self._classes is None or values.lengths.max(initial=0) > _LONGEST_CLASS_NAME:
            self._classes = None
            return
        column = values.to_column(self.field)
        assert isinstance(column, Ragged)
        self._classes.update(column.byte_rows())
        self._give_up_on_many_classes()

    def _add_classes(self, values: np.ndarray) -> None:
        if self._classes is None:
            return
        if values.dtype == np.uint8:
            counts = np.bincount(values)
            distinct, counts = np.flatnonzero(counts), counts[counts > 0]
        else:
            distinct, counts = np.unique(values[np.isfinite(values)], return_counts=True)
        self._classes.update(dict(zip(distinct[: _MOST_CLASSES + 1].tolist(), counts.tolist())))
        self._give_up_on_many_classes()

    def _give_up_on_many_classes(self) -> None:
        many_are_usual = self._is_by_record and not self._is_float
        most = _MOST_CLASSES if many_are_usual or self._letters or self.field.enum else _FEW_CLASSES
        if self._classes is not None and len(self._classes) > most:
            self._classes = None

    @property
    def _is_float(self) -> bool:
        return np.dtype(self.field.dtype).kind in "fc"

    @property
    def looks_like_classes(self) -> bool:
        if not self._classes:
            return False
        values_repeat = 2 * len(self._classes) <= self._count
        is_whole_number = self.field.kind == "array" and not self._is_float
        return (
            values_repeat or bool(self._letters) or (is_whole_number and len(self._classes) <= _FEW_CLASSES)
        )

    @property
    def classes(self) -> dict[str, int] | None:
        """How often each value occurs, in the values' order. None if they are too many, or no classes."""
        if not self._classes:
            return None
        return {self.class_name(value): count for value, count in sorted(self._classes.items())}

    def forget_classes(self) -> None:
        self._classes = None

    def class_name(self, value: Any) -> str:
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")
        if self._letters and 0 < value <= len(self._letters):
            return self._letters[value - 1]
        names = [name for name, member in self.field.enum or () if member == value]
        return names[0] if names else str(np.dtype(self.field.dtype).type(value))

    @property
    def sample(self) -> np.ndarray | None:
        """Values for a histogram, `[count, channels]`: all, or a random choice. None for letters and text."""
        return np.concatenate(self._samples).astype(np.float64) if self._samples else None

    def to_json(self) -> dict[str, Any]:
        """The range is that of the finite values, and of complex ones that of their absolute values."""
        summary: dict[str, Any] = {"count": self._count}
        if self._has_range:
            found = as_statistics(self._sums.moments().reshape(()))
            summary |= self._range(found.min, found.max, found.mean, found.std)
            summary |= {
                "zeros": int(self._zeros),
                "nan": self._nan,
                "infinite": int(found.non_finite) - self._nan,
            }
        if self._has_range and self.channels > 1:
            found = as_statistics(self._channel_sums.moments())
            summary["channels"] = list(map(self._range, found.min, found.max, found.mean, found.std))
            for channel, track in zip(summary["channels"], self.field.tracks or ()):
                channel["track"] = track
        if self.classes is not None:
            summary["classes"] = self.classes
        return summary

    def _range(self, least: Any, most: Any, mean: Any, std: Any) -> dict[str, float | None]:
        if np.isnan(least):
            return dict.fromkeys(("min", "max", "mean", "std"))
        number = float if self._is_float else int
        return {"min": number(least), "max": number(most), "mean": float(mean), "std": float(std)}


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
        self.layout = parts[0].series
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
        lengths = {field.name: split.records.lengths_of(field.name) for field in variable}
        of_series = {}
        if self.layout:  # how long the pieces are says nothing of the data
            stretches = self.layout.stretches_of(name)
            lengths = {"stretches": stretches["end"] - stretches["start"]}
            of_series = {
                "series": len(np.unique(stretches["series"])),
                "steps": int(lengths["stretches"].sum()),
            }
        return {
            **of_series,
            "records": len(split.records),
            "shards": len(files.shards),
            "bytes": files.size,
            "lengths": {key: _length_marks(values) for key, values in lengths.items()},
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
