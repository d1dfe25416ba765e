"""Fields that were converted with `pad=`, and so have padding inside their stored values."""

from collections.abc import Mapping

import numpy as np

from datapipe._core.ragged import Ragged
from datapipe.dataset.fetch.values import Values
from datapipe.format.schema import Field, Schema


def values_and_mask(
    field: Field, schema: Schema, fetched: Mapping[str, Values]
) -> tuple[np.ndarray, np.ndarray | None]:
    """Some records' values of a field, end to end, and which of them are not padding; None if all are real."""
    column = fetched[field.name].to_column(field)
    values = column.values if isinstance(column, Ragged) else column
    true_sizes = schema.sizes_of(field)
    if true_sizes is None:
        return values, None
    sizes_by_record = np.asarray(fetched[true_sizes.name].to_column(true_sizes))
    sizes = np.repeat(sizes_by_record, fetched[field.name].lengths, axis=0)
    real = np.ones(values.shape, bool)
    grids: tuple[np.ndarray, ...] = np.indices(values.shape[-sizes.shape[1] :], sparse=True)
    for axis, places in enumerate(grids):
        real &= places < sizes[:, axis].reshape(-1, *[1] * (values.ndim - 1))
    return values, real
