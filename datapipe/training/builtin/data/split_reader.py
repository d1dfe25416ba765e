"""Reads the real rows of a split once, for the survey and for scoring, and checks what a model takes from them."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NoReturn

import numpy as np

from datapipe.dataset.records import Records, record_set_of
from datapipe.errors import DataError
from datapipe.reading.adapters.numpy_batches import numpy_batches
from datapipe.reading.batches import window_for_store
from datapipe.training.builtin.data.batch_sizes import reading_batches

Rows = Mapping[str, np.ndarray]


def place_of(records: Records) -> str:
    """The dataset and the split, for messages."""
    part = record_set_of(records).parts[0]
    return f"{part.folder}: {part.name}"


def read_rows(records: Records, fields: Sequence[str], max_length: int | None) -> Iterator[Rows]:
    """Every record once, in a fixed random order and without filler rows.

    The first of `fields` is the one that is learnt. Beyond `max_length` it comes as several windows.
    """
    batching = reading_batches(records, fields[0], max_length)
    window = window_for_store(records)
    for batch in numpy_batches(records, batching=batching, fields=fields, shuffle_window=window):
        if batch["row_mask"].any():
            yield {key: value[batch["row_mask"]] for key, value in batch.items()}


def lengths_in(rows: Rows, field: str) -> np.ndarray:
    """The size of the field's first axis in each row, without padding."""
    if f"{field}_length" in rows:
        return rows[f"{field}_length"]
    return np.full(len(rows[field]), rows[field].shape[1], np.int32)


def class_values(rows: Rows, label: str, place: str) -> np.ndarray:
    """`int64 [rows]`: each label as a number, or as the place of the 1 in a one-hot vector."""
    values = rows[label].reshape(len(rows[label]), -1)
    remedy = f"For real numbers, pass --condition {label} in place of --label."
    if values.shape[1] > 1:
        one_hot = ((values == 0) | (values == 1)).all(1) & ((values == 1).sum(1) == 1)
        if not one_hot.all():
            refuse(rows, ~one_hot, place, f"{label} is not a one-hot vector, so it names no class. {remedy}")
        return values.argmax(1)
    check_finite(rows, label, place)
    whole = values[:, 0] == np.round(values[:, 0].astype(np.float64))
    if not whole.all():
        refuse(rows, ~whole, place, f"{label} is not a whole number, so it names no class. {remedy}")
    return values[:, 0].astype(np.int64)


def check_finite(rows: Rows, field: str, place: str) -> None:
    """What float32 cannot hold would be infinite in the model, so it is refused too."""
    values = rows[field].reshape(len(rows[field]), -1)
    finite = np.abs(values.astype(np.float64)).max(1, initial=0) <= np.finfo(np.float32).max
    if not finite.all():
        refuse(
            rows,
            ~finite,
            place,
            f"{field} holds a non-finite value (NaN or infinite). Leave such records out, as with "
            "datapipe.write(records.select(mask), folder), or choose another field.",
        )


def refuse(rows: Rows, bad: np.ndarray, place: str, message: str) -> NoReturn:
    raise DataError(f"{place} record {rows['record_id'][bad].min()}: {message}")
