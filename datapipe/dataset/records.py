"""`Records`: random access to a split, and views of it."""

import functools
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from datapipe._core.ragged import Ragged
from datapipe.dataset import views
from datapipe.dataset.cutting import windows_of
from datapipe.dataset.frames import Values
from datapipe.dataset.joining import joined, joined_with_arrays
from datapipe.dataset.record_set import RecordSet
from datapipe.dataset.split import StoredSplit
from datapipe.dataset.statistics import Statistics, statistics_of
from datapipe.errors import UsageError
from datapipe.format.manifest import read_manifest
from datapipe.format.schema import Field, Schema
from datapipe.format.series import pieces_are_no_records
from datapipe.storage import locate

# Iterating fetches about this much at a time.
_FETCH_BYTES = 4 << 20
_MOST_FETCHED_RECORDS = 1024


def text_column(rows: Sequence[bytes]) -> np.ndarray:
    """An object array. Equal values share one object."""
    decode = functools.cache(lambda row: Text(row, errors="surrogateescape"))
    return np.fromiter(map(decode, rows), object, len(rows))


class Text(str):
    """A `str` that also equals the stored bytes, which `bytes(text)` gives back even if they are not UTF-8.

    Users write "chr8", and batches hold b"chr8". With either plain type, `column != value` would be true of every
    record for the other, in silence.
    """

    __slots__ = ()
    __hash__ = str.__hash__  # for ASCII, it is also that of the bytes

    def __bytes__(self) -> bytes:
        return self.encode(errors="surrogateescape")

    def __eq__(self, other: object) -> bool:
        return bytes(self) == other if isinstance(other, bytes) else str.__eq__(self, other)

    def __ne__(self, other: object) -> bool:
        return bytes(self) != other if isinstance(other, bytes) else str.__ne__(self, other)


def open_records(path: str | os.PathLike[str], split: str | Sequence[str] = "train") -> "Records":
    """Opens a split of a dataset, and reads its index. Records are read only when you ask for them.

    Args:
        path: the dataset's folder: local, `gs://` or `s3://`.
        split: the name of the split, or a list of names. A list gives those splits one after another, and its
            batches have a `dataset_id`: each record's split, by its place in the list.

    Example:
        records = datapipe.open_records("reads")
        print(len(records), records.lengths.max(), records[0]["sequence"])
    """
    if not isinstance(path, str | os.PathLike):
        remedy = "To read several datasets together, pass datapipe.mix([first, second])."
        if not isinstance(path, list | tuple):
            remedy = "To make a dataset of values in memory, use datapipe.write."
        if isinstance(path, Records):
            remedy = "These records are open already: use them as they are."
        raise UsageError(
            f"A dataset is named by the path of one folder, and this is of type {type(path).__name__}. {remedy}"
        )
    folder = locate(path)
    manifest = read_manifest(folder)
    if isinstance(split, str):
        return Records(RecordSet((StoredSplit(folder, split, manifest),)))
    names = list(split) if isinstance(split, Sequence | np.ndarray) else []
    if not names or not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise UsageError(
            f"split must be a name, or a list of different names, not {split!r}. "
            f"The splits are {', '.join(manifest.splits)}."
        )
    return Records(views.mixed([RecordSet((StoredSplit(folder, str(name), manifest),)) for name in names]))


def mix(parts: "Sequence[PathOrRecords]", shares: ArrayLike | None = None) -> "Records":
    """A view of several datasets or views as one. Its batches add `dataset_id`, each record's place in `parts`.

    Rows of different parts share batches if the fields that are read have the same shapes. Otherwise each batch
    is of one part. The fields that are read must have the same names and dtypes in all parts.

    Args:
        parts: records or views. A path stands for its `train` split.
        shares: for each part, its share of an epoch's records; only their ratios matter. An epoch is as large as
            the parts together, so small parts repeat and large ones come in turn. By default each part comes
            as it is.

    Example:
        both = datapipe.mix([datapipe.open_records("human"), datapipe.open_records("mouse")], shares=[0.7, 0.3])
    """
    if not isinstance(parts, list | tuple) or not parts:
        raise UsageError(f"mix takes a list of one or more records, as in mix([a, b]), not {parts!r}.")
    opened = [part if isinstance(part, Records) else open_records(part) for part in parts]
    return Records(views.mixed([record_set_of(records) for records in opened], shares))


class Records:
    """The records of a split, in the order of their ids; or a *view*, which is made from such records.

    `open_records` and `mix` give them, and any reader but `stream` takes them in place of a path. A view copies
    no data. It counts its own records from 0, while `record_id` in its batches stays the stored id.

    `records[i]` is a dict of NumPy values: arrays unpadded, DNA as uint8 base ids and text as bytes.

    Example:
        records = datapipe.open_records("reads")
        good = records.select(records.column("mean_quality") > 10).balanced("label")
        batches = datapipe.numpy_batches(good, batching=32)
    """

    def __init__(self, record_set: RecordSet) -> None:
        self._set = record_set

    def __repr__(self) -> str:
        places = " + ".join(part.describe() for part in self._set.used_parts)
        text = f"{len(self):,} records of {', '.join(self.schema.names)} in {places}"
        if self._set.weights is not None:
            text += f"; {self._set.epoch_size:,.0f} an epoch"
        return f"<a view of {text}>" if self._set.is_view else f"<{text}>"

    @property
    def schema(self) -> Schema:
        """The fields of each record. Of a mixture: those that all parts have, as the first part has them."""
        return self._set.schema

    @property
    def lengths(self) -> np.ndarray:
        """int32 for each record, of the length field. Without one: the size of the first DNA field, or 1."""
        return self._set.lengths

    def lengths_of(self, field: str) -> np.ndarray:
        """The size of a field's first axis in each record, as int32.

        Args:
            field: the name of any field.
        """
        return self._set.lengths_of(field)

    @property
    def fingerprint(self) -> str:
        """A short text that changes whenever the stored records do, or a view's choice or weights."""
        return self._set.fingerprint

    def source(self, index: int) -> dict[str, Any]:
        """Where a record came from: its `file`, its `row` there from 0, and its `group` if it has one.

        Args:
            index: the record's place among these records.
        """
        parts, ids = self._set.locate(self._checked(index))
        return self._set.parts[parts[0]].source(ids[0])

    def column(self, field: str) -> np.ndarray:
        """One field of all records: `[records, *shape]`. No other field is decoded.

        A variable-length field gives an object array of arrays. Text gives an object array of `str`, which also
        equal their stored bytes: `column("chrom") != "chr8"` works, and so does `b"chr8"`.

        Args:
            field: the name of any field, or "record_id", or in a mixture "dataset_id".
        """
        if field == "record_id":
            return self._set.locate()[1].copy()
        if field == "dataset_id" and self._set.dataset_ids is not None and field not in self.schema:
            return np.array(self._set.dataset_ids, np.int32)[self._set.locate()[0]]
        column = self._set.column(field)
        if not isinstance(column, Ragged):
            return column
        if self.schema[field].kind == "text":
            return text_column(column.byte_rows())
        return np.fromiter(column.rows(), object, len(column))

    def statistics(self, field: str, axis: int = -1) -> Statistics:
        """The `mean`, `std`, `min`, `max` and `non_finite` count of a field, for each channel, without padding.

        Each record counts once. A field without an axis of fixed size gives single numbers.

        Args:
            field: the name of a field of real numbers.
            axis: that of the channels, counted within one record: 0 for `[channels, height, width]`.
        """
        return statistics_of(self._set, field, axis)

    def select(self, ids_or_mask: ArrayLike) -> "Records":
        """A view of some of these records. Each comes once in an epoch, or as often as it already does.

        Args:
            ids_or_mask: their places among these records, in the order wanted and without repeats; or a bool for
                each record.
        """
        return Records(views.selected(self._set, ids_or_mask))

    def weighted(self, times: ArrayLike) -> "Records":
        """A view in which record `i` comes `times[i]` times in an epoch, on average.

        A record of weight 2.5 comes two or three times in each epoch, and records of weight 0.1 all come in
        turn, once in ten epochs. Each repeat gets its own augmentation, and all epochs have equally many steps.

        Args:
            times: a number of at least 0 for each record, or one for all. It multiplies any earlier weights.
        """
        return Records(views.weighted(self._set, times))

    def balanced(self, field: str) -> "Records":
        """A view that is weighted so that all classes come equally often, and an epoch keeps its size.

        Args:
            field: the name of a field that holds each record's class: a whole number, a bool or text.
        """
        if field in self.schema and self.schema[field].variable and self.schema[field].kind != "text":
            raise UsageError(
                f"{field} is {self.schema[field].describe()}, and balanced needs one class for each record. "
                f'Work out weights from records.column("{field}"), and pass them to weighted.'
            )
        return Records(views.balanced(self._set, field, self.column(field)))

    def windows(
        self,
        length: int,
        stride: int | None = None,
        crop: int = 0,
        margin: int = 0,
        intervals: str | os.PathLike[str] | None = None,
    ) -> "Records":
        """A view of the windows of series, of a genome, or of variable-length records. They are cut when read.

        Every window lies whole within its split. It has `start` and `end` of its target span, and the number of its
        `series`, or of a genome `chrom`. A series that is too short gives none, and the `repr` counts those.

        Args:
            length: the steps of a window.
            stride: the steps from each window to the next. By default the target span, so that the targets meet.
            crop: the steps at each end that only the length field has. The rest is the *target span*, which the
                fields that follow it cover.
            margin: further steps at each end of every field, for `transforms.Jitter`.
            intervals: a BED or narrowPeak file. Each interval of this split gets a window on its summit or middle.
                On a genome these have a `strand`, and are turned if it is minus.

        Example:
            hours = datapipe.open_records("weather").windows(192, stride=1)
            peaks = datapipe.open_records("genome").windows(2114, crop=557, margin=128, intervals="peaks.bed")
        """
        return Records(windows_of(self._set, length, stride, crop, margin, intervals))

    def join(self, other: "Records | Mapping[str, ArrayLike]") -> "Records":
        """A view of these records with further fields. A reader reads only the datasets whose fields it needs.

        Two `targets` of one genome are joined along their tracks. Any other field that both have must be equal, which
        is checked now. Two datasets of series are joined step by step.

        Args:
            other: as many records, in the same order; or a dict with an array or a list for each new field.

        Example:
            scored = records.join({"score": datapipe.predict(model, records, batching=256)})
        """
        if isinstance(other, Records):
            return Records(joined(self._set, other._set))
        if not isinstance(other, Mapping):
            raise UsageError(
                f"join takes records or a dict of arrays, and not a {type(other).__name__}. Pass "
                'datapipe.open_records(folder, split), {"name": array}, or dict(table) for a DataFrame.'
            )
        return Records(joined_with_arrays(self._set, other))

    def __len__(self) -> int:
        return len(self._set)

    def __getitem__(self, index: int) -> dict[str, Any]:
        return self._read(self._checked(index))[0]

    def __iter__(self) -> Iterator[dict[str, Any]]:
        record_bytes = max(part.record_bytes for part in self._set.used_parts)
        count = min(max(_FETCH_BYTES // record_bytes, 1), _MOST_FETCHED_RECORDS)
        for start in range(0, len(self), count):
            yield from self._read(np.arange(start, min(start + count, len(self))))

    def _checked(self, index: int) -> np.ndarray:
        """The index from 0, in an array."""
        if isinstance(index, str):
            raise UsageError(
                f'records[i] gives one record. For a field of all, use records.column("{index}").'
            )
        try:
            number = operator.index(index)
        except TypeError:
            raise UsageError(
                f"records[i] gives one record, and takes no {type(index).__name__}. For several, use "
                "records.select(ids_or_mask), as in records.select(range(5))."
            ) from None
        if not -len(self) <= number < len(self):
            holder = "this view" if self._set.is_view else self._set.parts[0].name
            raise IndexError(f"There is no record {number}: {holder} has {len(self):,}.")
        return np.array([number % len(self)])

    def _read(self, indices: np.ndarray) -> list[dict[str, Any]]:
        records: list[dict[str, Any]] = [{} for _ in indices]
        for part, places, ids in self._set.by_part(indices):
            for name, values in part.read(ids, part.schema.names).items():
                for place, value in zip(places.tolist(), _each_value(part.schema[name], values)):
                    records[place][name] = value
        return records


def _each_value(field: Field, values: Values) -> Iterator[Any]:
    """Copies, so that a record that is kept does not hold on to its neighbours."""
    shape = (-1, *field.unit_shape) if field.variable else field.unit_shape
    for start, rows in zip(values.starts.tolist(), values.lengths.tolist()):
        raw = values.buffer[start : start + rows * field.unit_bytes]
        yield raw.tobytes() if field.kind == "text" else raw.copy().view(field.dtype).reshape(shape)[()]


PathOrRecords = str | os.PathLike[str] | Records


def as_records(path: PathOrRecords, split: str | Sequence[str]) -> Records:
    """What is to be read in batches, from a dataset's path and a split, or from records that are already open."""
    records = path if isinstance(path, Records) else open_records(path, split)
    for part in record_set_of(records).used_parts:
        if part.holds_pieces:
            raise pieces_are_no_records(part.folder, part.name)
    if not isinstance(path, Records):
        return records
    asked = [split] if isinstance(split, str) else list(split)
    if asked not in (["train"], [part.name for part in record_set_of(path).parts]):
        raise UsageError(
            f"split={split!r} was given with records that are already open: {path!r}. Leave it out, or pass "
            f"datapipe.open_records(folder, {split!r})."
        )
    return path


def record_set_of(records: Records) -> RecordSet:
    """What the readers need of records, and users do not."""
    return records._set


def stored_split_of(records: Records) -> StoredSplit:
    """For `stream`, which reads whole shards and so cannot follow a view."""
    split = records._set.parts[0]
    if records._set.is_view or not isinstance(split, StoredSplit):
        raise UsageError(
            "stream reads one whole stored split, and not a view or a list of splits. Use load, or store the view "
            "as a dataset with datapipe.write(view, folder) and stream that."
        )
    return split
