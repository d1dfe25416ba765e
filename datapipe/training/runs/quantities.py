"""Real against generated records, one quantity at a time: a table's columns, their pairs, and what a user derives."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from datapipe.errors import UsageError
from datapipe.training.runs.evaluation import Pairs, classifier_auc

Derived = Callable[[Any], Any]
_PAIR_BINS = 12


@dataclass(frozen=True)
class Quantity:
    """A number for each real record, and one for each sample. Only a derived one may be NaN or infinite."""

    name: str
    real: np.ndarray
    generated: np.ndarray

    @property
    def finite(self) -> dict[str, np.ndarray]:
        return {side: x[np.isfinite(x)] for side, x in (("real", self.real), ("generated", self.generated))}

    @cached_property
    def distance(self) -> float:
        """Kolmogorov and Smirnov's: the largest difference between the two sides' shares below some value."""
        # NumPy sorts NaN last, so a side that has more of them is the further off.
        real, generated = np.sort(self.real), np.sort(self.generated)
        both = np.concatenate([real, generated])
        below = [np.searchsorted(side, both, "right") / len(side) for side in (real, generated)]
        return float(np.abs(below[0] - below[1]).max())

    def summary(self) -> dict[str, Any]:
        summary: dict[str, Any] = {"distance": self.distance}
        for side, values in self.finite.items():
            own: dict[str, Any] = {"median": None, "interquartile_range": None}
            if len(values):
                first, median, third = np.quantile(values, [0.25, 0.5, 0.75]).tolist()
                own = {"median": median, "interquartile_range": third - first}
            summary[side] = own | {"not_finite": len(self.real) - len(values)}
        return summary


def columns_of(pairs: Pairs) -> list[Quantity]:
    """Of a table, the worst first."""
    real, generated = (
        np.reshape(side, (len(pairs), -1)).T.astype(np.float64) for side in (pairs.real, pairs.generated)
    )
    columns = map(Quantity, pairs.spec.column_names(len(real)), real, generated)
    return sorted(columns, key=lambda column: -column.distance)


def derived_of(function: Derived, pairs: Pairs) -> list[Quantity]:
    """What the user's function gives for the real records and for the samples."""
    real, generated = (_derive(function, side, pairs) for side in (pairs.real, pairs.generated))
    if real.keys() != generated.keys():
        raise UsageError(
            f"The derived quantities are {list(real)} for the real records and {list(generated)} for the samples. "
            "Return the same ones for both."
        )
    return [Quantity(name, real[name], generated[name]) for name in real]


def _derive(function: Derived, records: Sequence[np.ndarray], pairs: Pairs) -> dict[str, np.ndarray]:
    # Copies, which the function may change, in a dtype in which its arithmetic does not wrap around.
    copies = [np.array(record, None if pairs.spec.dna else np.float64) for record in records]
    results = function(copies if pairs.spec.variable else np.array(copies))
    if not isinstance(results, Mapping):
        results = {getattr(function, "__name__", "derived"): results}
    quantities = {str(name): np.asarray(values) for name, values in results.items()}
    remedy = f"Return a dict that has, for each name, one number for each of the {len(records):,} records."
    if not quantities:
        raise UsageError(f"The function of derived quantities returned none. {remedy}")
    for name, values in quantities.items():
        if values.shape != (len(records),) or values.dtype.kind not in "biuf":
            raise UsageError(f"The derived quantity {name} is {values.dtype} {list(values.shape)}. {remedy}")
    return {name: values.astype(np.float64) for name, values in quantities.items()}


def auc_with(quantities: Sequence[Quantity], real: np.ndarray, generated: np.ndarray) -> float | None:
    """The classifier's, if it sees the quantities beside these features."""
    sides = ([real, *(q.real for q in quantities)], [generated, *(q.generated for q in quantities)])
    return classifier_auc(
        *(np.nan_to_num(np.column_stack(side), nan=-1e38, posinf=1e38, neginf=-1e38) for side in sides)
    )


def telling_pairs(
    columns: Sequence[Quantity], verdicts: np.ndarray, count: int
) -> list[tuple[Quantity, Quantity]]:
    """The pairs of columns that explain most of the classifier's verdicts, beyond what each does alone.

    Args:
        columns: Those to choose from.
        verdicts: From `classifier_verdicts`.
        count: The most pairs to return.
    """
    centred = verdicts - verdicts.mean()
    bins = []
    for column in columns:
        values = np.concatenate([column.real, column.generated])
        edges = np.unique(np.quantile(values, np.arange(1, _PAIR_BINS) / _PAIR_BINS, method="lower"))
        bins.append(np.searchsorted(edges, values))

    def explained(cells: np.ndarray) -> float:
        """The sum of squares that the cells' means explain, less what so many cells would by chance."""
        sizes = np.bincount(cells)
        sums = np.bincount(cells, centred)[sizes > 0]
        return float(np.sum(sums**2 / sizes[sizes > 0]) - (len(sums) - 1) * centred.var())

    alone = [explained(own) for own in bins]
    gains = {
        (i, j): explained(bins[i] * _PAIR_BINS + bins[j]) - alone[i] - alone[j]
        for i, j in itertools.combinations(range(len(columns)), 2)
    }
    return [(columns[i], columns[j]) for i, j in sorted(gains, key=lambda pair: -gains[pair])[:count]]
