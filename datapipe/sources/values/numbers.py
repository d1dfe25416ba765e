"""Converting numbers: to another dtype, and from packed to physical values."""

import math
from dataclasses import dataclass, replace

import numpy as np

from datapipe._core.ragged import Ragged
from datapipe.sources.values.findings import Findings, first_in_each


@dataclass(frozen=True)
class Calibration:
    """How stored numbers give physical ones: `value * scale + offset`, or NaN for one of `fill_values`.

    With `unsigned`, signed integers stand for the unsigned ones that have the same bits.
    """

    scale: float = 1.0
    offset: float = 0.0
    fill_values: tuple[float, ...] = ()
    unsigned: bool = False

    def _unsigned(self, values: np.ndarray) -> np.ndarray:
        return values.view(f"u{values.itemsize}") if self.unsigned and values.dtype.kind == "i" else values

    def is_missing(self, values: np.ndarray) -> np.ndarray:
        missing = np.zeros(values.shape, bool)
        with np.errstate(over="ignore"):
            for fill in self.fill_values:
                # A float32 dataset may have its fill value as a float64, which it cannot equal.
                stored = values.dtype.type(fill) if values.dtype.kind == "f" else fill
                missing |= values == stored
                if self.unsigned:
                    missing |= self._unsigned(values) == stored
        return missing

    def apply(self, values: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            physical = self._unsigned(values).astype(np.float64) * self.scale + self.offset
            physical[self.is_missing(values)] = np.nan
            return physical.astype(physical_dtype(values.dtype))


def physical_dtype(stored: np.dtype) -> np.dtype:
    """float32 if it can tell all stored values apart, or else float64."""
    return np.promote_types(stored, np.float32)


def cast(runs: Ragged, dtype: str, findings: Findings, *, rounding: bool = True) -> Ragged:
    """Converts numbers, rejecting records that overflow or lose an integer. Floats may be rounded."""
    values, target = runs.values, np.dtype(dtype)
    if values.dtype == target:
        return runs
    with np.errstate(all="ignore"):
        result = values.astype(target)
        if values.dtype.kind in "fc" and target.kind in "fc":
            changed = np.isinf(result) if rounding else result != values
            wrong = changed & np.isfinite(values)
        elif values.dtype.kind == "b":
            wrong = np.zeros(values.shape, bool)
        else:
            back = result.real.astype(values.dtype)
            wrong = (back != values) | ~_within(values, target) | ~_within(result.real, values.dtype)
    if wrong.any():
        unit = math.prod(values.shape[1:])
        for record, _, at in first_in_each(wrong.reshape(-1), runs.offsets * unit):
            findings.reject(record, f"{values.flat[at]} does not fit {dtype}", "Give a wider dtype")
    return replace(runs, values=result)


def _within(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Whether values lie in an integer type's range. A cast from outside it may wrap and still come back."""
    if dtype.kind not in "iu" or values.dtype.kind == "b":
        return np.ones(values.shape, bool)
    limits = np.iinfo(dtype)
    if values.dtype.kind == "f":
        wide = values.astype(np.promote_types(values.dtype, np.float64))
        return (wide >= float(limits.min)) & (wide < float(limits.max + 1))
    source, number = np.iinfo(values.dtype), values.dtype.type
    return (values >= number(max(limits.min, source.min))) & (values <= number(min(limits.max, source.max)))
