"""Counts that a conversion's summary gives and its manifest does not keep: NaN and infinity."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from datapipe._core.ragged import Ragged
from datapipe.sources.slab import Slab, values_of
from datapipe.sources.wording import counted

_FLOAT16_EXPONENT = np.uint16(0x7C00)


@dataclass(frozen=True)
class NonFinite:
    """How many values of a field are NaN and how many infinite, and the first record that has either."""

    nan: int
    infinite: int
    file_number: int
    file: str
    row: int

    def __add__(self, other: "NonFinite") -> "NonFinite":
        first = min(self, other, key=lambda found: (found.file_number, found.row))
        nan, infinite = self.nan + other.nan, self.infinite + other.infinite
        return NonFinite(nan, infinite, first.file_number, first.file, first.row)


@dataclass(frozen=True)
class Tally:
    """The counts of some slabs, by field. Tallies add up in any order."""

    non_finite: Mapping[str, NonFinite] = field(default_factory=dict)

    @classmethod
    def of(cls, slab: Slab) -> "Tally":
        names = [name for name, column in slab.columns.items() if not _is_finite(values_of(column))]
        return cls({name: _count(slab, name) for name in names})

    def __add__(self, other: "Tally") -> "Tally":
        total = dict(self.non_finite)
        for name, found in other.non_finite.items():
            total[name] = total[name] + found if name in total else found
        return Tally(total)

    def lines(self) -> list[str]:
        """A sentence for each field that has something to report."""
        return [
            f"{name} has {found.nan:,} NaN and {counted(found.infinite, 'infinite value')}, stored "
            f"as such. The first is in {found.file} row {found.row}."
            for name, found in sorted(self.non_finite.items())
        ]


def _is_finite(values: np.ndarray) -> bool:
    if values.dtype == np.float16:
        # NumPy tests float16 one value at a time. Only NaN and infinity have every bit of the exponent set.
        return bool((values.view(np.uint16) & _FLOAT16_EXPONENT).max(initial=0) != _FLOAT16_EXPONENT)
    return values.dtype.kind not in "fc" or bool(np.isfinite(values).all())


def _count(slab: Slab, name: str) -> NonFinite:
    column = slab.columns[name]
    values = values_of(column)
    odd = ~np.isfinite(values)
    first = int(odd.reshape(len(values), -1).any(axis=1).argmax())
    if isinstance(column, Ragged):
        first = int(column.offsets.searchsorted(first, side="right")) - 1
    nan = int(np.isnan(values).sum())
    return NonFinite(nan, int(odd.sum()) - nan, slab.file_number, slab.file, int(slab.rows[first]))
