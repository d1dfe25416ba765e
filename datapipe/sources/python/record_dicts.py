"""Whatever `datapipe.write` takes, as one dict for each record."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from datapipe.errors import DataError, UsageError
from datapipe.sources.source import SLAB_BYTES

_MOST_ROWS_AT_ONCE = 4096
_FORMS = "Give an iterable of dicts, a dict that has an array for each field, or records from open_records."


def as_dicts(records: object) -> Iterable[Mapping[str, Any]]:
    """Raises at once for what can hold no records."""
    if isinstance(records, str | bytes | os.PathLike):
        raise UsageError(f"write takes records, and not a path. For files, use datapipe.convert. {_FORMS}")
    if isinstance(records, Mapping):
        _check_columns(records)
        return (dict(zip(records, values)) for values in zip(*map(_rows_of, records.values())))
    if not isinstance(records, Iterable) and not hasattr(records, "__getitem__"):
        raise UsageError(f"A {type(records).__name__} holds no records. {_FORMS}")
    return iter(records)  # type: ignore[call-overload]


def _check_columns(columns: Mapping[str, Any]) -> None:
    counts = {}
    for name, values in columns.items():
        is_column = hasattr(values, "__getitem__") and not isinstance(values, str | bytes | Mapping)
        if not is_column or getattr(values, "ndim", 1) == 0:
            raise UsageError(
                f"{name} is a {type(values).__name__}, and not an array or a list with a value for each record. "
                "To write a single record, put its dict in a list."
            )
        counts[name] = len(values)
    if len(set(counts.values())) > 1:
        listed = ", ".join(f"{name} has {count:,}" for name, count in counts.items())
        raise DataError(
            f"The arrays differ in their number of records: {listed}. Give each one value for a record."
        )


def _rows_of(values: Any) -> Iterator[Any]:
    """In slices, since an array on disk is slow to read row by row."""
    if not len(values):
        return
    first = next(iter(values[:1]))
    rows = min(max(SLAB_BYTES // max(getattr(first, "nbytes", 1), 1), 1), _MOST_ROWS_AT_ONCE)
    for start in range(0, len(values), rows):
        yield from values[start : start + rows]
