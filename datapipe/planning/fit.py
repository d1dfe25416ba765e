"""The choice of bucket lengths and batch sizes.

The lengths that buckets may have make a grid, with an axis for each planned field. A bucket is a *corner* of it, and
holds the records of all the cells that it is at or beyond on every axis.

The search begins with exactly the best buckets that each hold the one before. If the records' own lengths rise
together like that, as one length does, no other buckets are better. Otherwise it goes on to move one bucket at a time
to its best place, from several seeded starts.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from datapipe._core.checks import check_int
from datapipe._core.hashing import derive
from datapipe._core.ragged import offsets_of, round_up
from datapipe.errors import UsageError
from datapipe.planning.top_up import Kinds

USUAL_TOKENS = 65536
NOTABLE_FILLER = 0.25

# With fewer batches in a bucket than this, topping up adds much padding. Each further length multiplies the number.
_FEW_BATCHES = 3
_MOST_HALVINGS = 3
_MOST_CELLS = 8192  # of a grid with several axes
_MOST_STARTS = 64
_WORK_OF_STARTS = 1 << 22  # in cells times the square of the buckets
_SMALLEST_WORK = 4096  # a smaller grid is no faster
# One bucket holds the longest value of every field, and so most records of other splits, unless that costs more.
_COST_OF_HOLDING_ALL = 1.005
# With several lengths, a bucket may hold none of the records that are left, and keep a partial batch of its own.
_COST_OF_PARTIAL_BATCH = 1.05
_NOISE = 1e-12

_Move = Callable[[np.ndarray, int], np.ndarray]
_Total = Callable[[np.ndarray], float]


class Fit(NamedTuple):
    """Buckets, with the cheapest first.

    Attributes:
        lengths: `[fields, buckets]`.
        filler: the share of an epoch's positions that is in filler rows.
        positions: of each field in an epoch, with padding and filler.
    """

    lengths: np.ndarray
    batch_sizes: np.ndarray
    filler: float
    positions: np.ndarray


class Fitter:
    """Finds the buckets in which records of these lengths have the fewest positions.

    Each field's positions count relative to its real ones.

    Args:
        lengths: `[fields, records]`.
        times: how often each record comes in an epoch, or None for once.
        multiple: of bucket lengths.
        quadratic_length: as in `Buckets.fit`.
        batch_multiple: of batch sizes.
    """

    def __init__(
        self,
        lengths: np.ndarray,
        times: np.ndarray | None,
        most_buckets: int,
        multiple: int,
        quadratic_length: int | None,
        batch_multiple: int,
    ) -> None:
        self._quadratic_length = quadratic_length
        self._batch_multiple = batch_multiple
        # Fields that are equally long in every record share an axis.
        firsts = [
            next(first for first in range(field + 1) if np.array_equal(lengths[first], lengths[field]))
            for field in range(len(lengths))
        ]
        kept, kept_of_field, copies = np.unique(firsts, return_inverse=True, return_counts=True)
        by_axis = [lengths[field] for field in kept]
        points, counts = _distinct(by_axis) if times is None else (np.array(by_axis, np.int64), times)
        rounded = round_up(np.maximum(points, 1), multiple)
        levels = _levels(rounded, counts)

        def row_cost(lengths: np.ndarray) -> np.ndarray:
            return lengths + lengths * (lengths / (quadratic_length or math.inf))

        weights = copies / np.maximum((row_cost(points) * counts).sum(axis=1), 1)
        # A length with one level needs no axis, and NumPy allows only 32.
        axes = [field for field, of_field in enumerate(levels) if len(of_field) > 1] or [0]
        shape = tuple(len(levels[field]) for field in axes)
        cells = np.ravel_multi_index([levels[field].searchsorted(rounded[field]) for field in axes], shape)
        self._counts = np.bincount(cells, counts, math.prod(shape)).reshape(shape)
        self._cells = np.argwhere(self._counts)
        grids = [np.full(shape, of_field[0]) for of_field in levels]
        for field, places in zip(axes, np.indices(shape)):
            grids[field] = levels[field][places]
        self._lengths = [grids[first] for first in kept_of_field]
        self._costs = np.sum(
            [row_cost(grid) * share for grid, share in zip(grids, weights / weights[0])], axis=0
        )
        self._longest = np.max(grids, axis=0)
        self._holds_all = True
        self._starts = 0
        self._corners = self._search(most_buckets)

    @property
    def least_tokens(self) -> int:
        """What the smallest batch of the longest bucket costs."""
        return _least_tokens(int(self._longest.max()), self._batch_multiple, self._quadratic_length)

    def tokens_within(self, usual: int, top_up: bool) -> int:
        """The usual positions of a batch, halved while the records are too few for batches of that size."""
        least = self.least_tokens
        tokens, rows = max(usual, least), self._rows(self._corners)
        for _ in range(_MOST_HALVINGS):
            batches = rows / self._batch_sizes(self._longest[tuple(self._corners.T)], tokens)
            if len(rows) > 1 and batches.mean() < _FEW_BATCHES**self._counts.ndim:
                tokens = max(tokens // 2, least)
        while tokens > least and self.fit(tokens, top_up).filler > NOTABLE_FILLER:
            tokens = max(tokens // 2, least)
        return tokens

    def _batch_sizes(self, lengths: np.ndarray, tokens: int) -> np.ndarray:
        return batch_sizes_within(tokens, lengths, self._batch_multiple, self._quadratic_length)

    def fit(self, tokens: int, top_up: bool) -> Fit:
        """For batches in which no field has more than so many positions."""
        sizes = self._batch_sizes(self._longest, tokens)
        corners = self._refit_for_top_up(sizes) if top_up else self._corners
        batch_sizes, costs = sizes[tuple(corners.T)], self._cost_of(corners)
        rows = self._topped_up_rows(corners, sizes) if top_up else np.ceil(self._rows(corners))
        room = round_up(rows, batch_sizes)
        filler = float(1 - (rows * costs).sum() / (room * costs).sum())
        lengths = np.array([grid[tuple(corners.T)] for grid in self._lengths])
        return Fit(lengths[:, rows > 0], batch_sizes[rows > 0], filler, (lengths * room).sum(axis=1))

    def _cost_of(self, corners: np.ndarray) -> np.ndarray:
        return np.asarray(self._costs[tuple(corners.T)])

    def _by_cost(self, corners: np.ndarray) -> np.ndarray:
        return corners[np.lexsort([*corners.T, self._cost_of(corners)])]

    def _buckets_of_cells(self, corners: np.ndarray) -> np.ndarray:
        """The first bucket that holds each cell of the grid, or the number of buckets if none does."""
        buckets = np.full(self._counts.shape, len(corners))
        for bucket, corner in reversed(list(enumerate(corners.tolist()))):
            buckets[tuple(slice(place + 1) for place in corner)] = bucket
        return buckets

    def _rows(self, corners: np.ndarray) -> np.ndarray:
        """The records in each bucket."""
        buckets = self._buckets_of_cells(corners)
        return np.bincount(buckets.ravel(), self._counts.ravel(), len(corners) + 1)[:-1]

    def _total(self, corners: np.ndarray) -> float:
        return float((self._rows(corners) * self._cost_of(corners)).sum())

    def _search(self, most_buckets: int) -> np.ndarray:
        """The corners, `[buckets, axes]`, by cost."""
        cells = self._by_cost(self._cells)
        chain = np.maximum.accumulate(cells)
        chosen = _cheapest_of_chain(self._cost_of(chain), self._counts[tuple(cells.T)], most_buckets)
        if np.array_equal(chain, cells) or most_buckets == 1:
            return chain[chosen]
        work = len(chosen) ** 2 * max(self._counts.size, _SMALLEST_WORK)
        self._starts = min(_WORK_OF_STARTS // work, _MOST_STARTS)
        holding_all = self._improved(chain[chosen], self._moved, self._total)
        self._holds_all = False
        free = cells if len(cells) <= most_buckets else self._improved(holding_all, self._moved, self._total)
        self._holds_all = self._total(holding_all) <= _COST_OF_HOLDING_ALL * self._total(free)
        corners = holding_all if self._holds_all else free
        return corners[self._rows(corners) > 0]

    def _improved(self, corners: np.ndarray, moved: _Move, total_of: _Total) -> np.ndarray:
        """The best that the buckets settle into, also after one has been thrown to a seeded place."""
        best, least = _settled(corners, moved, total_of)
        count = len(corners)
        for start in range(self._starts if count > 1 else 0):
            first, second, *cells = (derive(start, turn) for turn in range(4))
            others = np.delete(np.delete(best, first % count, axis=0), second % (count - 1), axis=0)
            thrown = self._cells[[cell % len(self._cells) for cell in cells]].max(axis=0)
            trial = self._completed(self._by_cost(np.vstack([others, thrown])))
            trial, total = _settled(trial, moved, total_of)
            if total < least * (1 - _NOISE):
                best, least = trial, total
        return best

    def _moved(self, corners: np.ndarray, bucket: int) -> np.ndarray:
        """With one bucket at its best place."""
        return self._completed(np.delete(corners, bucket, axis=0))

    def _completed(self, corners: np.ndarray) -> np.ndarray:
        """These buckets, and the best one to add."""
        places, held = self._places_to_add(corners)
        costs = self._cost_of(places)
        savings = np.maximum(self._cost_of(corners)[:, None] - costs, 0)
        change = held[-1] * costs - (held[:-1] * savings).sum(axis=0)
        return self._by_cost(np.vstack([corners, places[change.argmin()]]))

    def _places_to_add(self, corners: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where one more bucket holds all that these do not, and how many records of each it then holds.

        The latter is `[buckets + 1, places]`, and ends with the records that are in none of these buckets.
        """
        buckets = self._buckets_of_cells(corners)
        is_unheld = buckets[tuple(self._cells.T)] == len(corners)
        least = self._cells[is_unheld].max(axis=0, initial=0)
        if self._holds_all and buckets.flat[-1] == len(corners):
            least = np.array(buckets.shape) - 1
        held = np.zeros((len(corners) + 1, *buckets.shape))
        np.put_along_axis(held, buckets[None], self._counts, axis=0)
        for axis, place in enumerate(least.tolist(), 1):
            held = held.cumsum(axis)[(*[slice(None)] * axis, slice(place, None))]
        places = np.indices(held.shape[1:]).reshape(len(least), -1).T + least
        return places, held.reshape(len(held), -1)

    def _topped_up_rows(self, corners: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """The records in each bucket after topping up, given the batch size of each place in the grid."""
        kinds = Kinds(corners.T, self._cells.T)
        counts = np.bincount(kinds.of_record, self._counts[tuple(self._cells.T)], len(kinds))
        moves = kinds.moves(np.ceil(counts).astype(np.int64), sizes[tuple(corners.T)])
        return np.asarray(moves.rows.sum(axis=1))

    def _refit_for_top_up(self, sizes: np.ndarray) -> np.ndarray:
        """Moves one bucket at a time to where the topped-up batches cost least, until none moves.

        It is a local search, so the result is no worse than the start, and need not be the best.
        """

        def total_of(corners: np.ndarray) -> float:
            rows = self._topped_up_rows(corners, sizes)
            room = round_up(rows, sizes[tuple(corners.T)])
            further_partial = max(int(np.count_nonzero(room > rows)) - 1, 0)
            return float((room * self._cost_of(corners)).sum() * _COST_OF_PARTIAL_BATCH**further_partial)

        return self._improved(self._corners, functools.partial(self._moved_for_top_up, sizes=sizes), total_of)

    def _moved_for_top_up(self, corners: np.ndarray, bucket: int, sizes: np.ndarray) -> np.ndarray:
        """With one bucket at its best place between its neighbours in cost, if each could take from all cheaper."""
        others = np.delete(corners, bucket, axis=0)
        places, held = self._places_to_add(others)
        costs, other_costs = self._cost_of(places), self._cost_of(others)
        cheaper, dearer = np.array([0, *other_costs, math.inf])[bucket : bucket + 2]
        is_between = (cheaper <= costs) & (costs <= dearer)
        places, taken = places[is_between], held[bucket:, is_between]
        own_rows = self._rows(others)
        rows = [*own_rows[:bucket], taken.sum(axis=0), *(own_rows[bucket:, None] - taken[:-1])]
        trials = [*others[:bucket], places, *others[bucket:]]
        totals, spare = np.zeros(len(places)), np.zeros(len(places))
        for at, needed in zip(trials[::-1], rows[::-1]):
            room = round_up(np.maximum(np.rint(needed - spare), 0), sizes[tuple(at.T)])
            spare += room - needed
            totals += room * self._cost_of(at)
        return self._by_cost(np.vstack([others, places[totals.argmin()]]))


def _settled(corners: np.ndarray, moved: _Move, total_of: _Total) -> tuple[np.ndarray, float]:
    """Moves each bucket in turn, until no move lowers the total."""
    least, bucket, unmoved = total_of(corners), 0, 0
    while unmoved < len(corners):
        trial = moved(corners, bucket)
        total = least if np.array_equal(trial, corners) else total_of(trial)
        unmoved += 1
        if total < least * (1 - _NOISE):
            corners, least, unmoved = trial, total, 0
        bucket = (bucket + 1) % len(corners)
    return corners, least


def _distinct(by_axis: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Columns of lengths, with how many records have each. They repeat only if too many are possible to number."""
    spans = [int(lengths.max()) + 1 for lengths in by_axis]
    if math.prod(spans) >= 2**63:
        return np.array(by_axis, np.int64), np.ones(len(by_axis[0]))
    numbers = by_axis[0]
    for lengths, span in zip(by_axis[1:], spans[1:]):
        numbers = numbers.astype(np.int64) * span + lengths
    numbers, counts = np.unique(numbers, return_counts=True)
    return np.array(np.unravel_index(numbers.astype(np.int64), spans)), counts


def _levels(lengths: np.ndarray, counts: np.ndarray) -> list[np.ndarray]:
    """The rising lengths on each axis of the grid: all that records have, unless several axes would make too many."""
    histograms = [np.unique(of_axis, return_inverse=True) for of_axis in lengths]
    levels = [distinct for distinct, _ in histograms]
    cells = _MOST_CELLS if len(levels) > 1 else math.inf
    for done, axis in enumerate(np.argsort([len(distinct) for distinct in levels], kind="stable")):
        distinct, places = histograms[axis]
        most = cells ** (1 / (len(levels) - done))
        if len(distinct) > most:
            # Rounding up costs least if the levels are as dense as the square root of the records' density.
            reach = np.cumsum(
                np.sqrt(np.bincount(places, counts) * np.diff(distinct, append=distinct[-1] + 1))
            )
            marks = np.linspace(0, reach[-1], int(most) + 1)[1:]
            levels[axis] = np.unique(distinct[reach.searchsorted(marks)])
        cells /= len(levels[axis])
    return levels


def _cheapest_of_chain(row_costs: np.ndarray, counts: np.ndarray, most_buckets: int) -> list[int]:
    """Exactly the buckets in which the records' rows cost least, among candidates that each hold the one before.

    Args:
        row_costs: what one row of each candidate costs.
        counts: how many records have each candidate as the first that holds them.
    """
    if most_buckets >= len(counts):
        return list(range(len(counts)))
    # Entry j of each array is about the j first candidates.
    row_cost = np.concatenate([[0], row_costs])
    records = np.concatenate([[0], np.cumsum(counts)])
    cost = records * row_cost
    choices = []
    for _ in range(most_buckets - 1):
        cost, choice = _add_bucket(cost, records, row_cost)
        choices.append(choice)
    ends = [len(counts)]
    for choice in reversed(choices):
        ends.append(int(choice[ends[-1]]))
    return [max(end - 1, 0) for end in reversed(ends)]


def _add_bucket(cost: np.ndarray, records: np.ndarray, row_cost: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For every j, the least `cost[i] + (records[j] - records[i]) * row_cost[j]` of any i < j, and that i.

    The best i never falls as j rises, so solving the middle j of a range halves the search for the rest.
    All ranges of one depth are solved together, in O(n) array operations.
    """
    last = len(cost) - 1
    best_cost = np.zeros_like(cost)
    best = np.zeros(len(cost), np.int32)
    # Each range has the j from `low` to `high`, whose best i lie from `first_i` to `last_i`.
    low, high = np.array([1]), np.array([last])
    first_i, last_i = np.array([0]), np.array([last - 1])
    while len(low):
        middle = (low + high) // 2
        spans = np.minimum(last_i, middle - 1) - first_i + 1
        starts = offsets_of(spans)[:-1]
        i = np.arange(spans.sum()) + np.repeat(first_i - starts, spans)
        j = np.repeat(middle, spans)
        totals = cost[i] + (records[j] - records[i]) * row_cost[j]
        best_cost[middle] = np.minimum.reduceat(totals, starts)
        chosen = np.minimum.reduceat(np.where(totals == best_cost[j], i, last), starts)
        best[middle] = chosen
        halves = np.hstack([[low, middle - 1, first_i, chosen], [middle + 1, high, chosen, last_i]])
        low, high, first_i, last_i = halves[:, halves[0] <= halves[1]]
    return best_cost, best


def batch_sizes_within(
    tokens: int, lengths: np.ndarray, multiple: int, quadratic: int | None = None
) -> np.ndarray:
    """The most rows of each length, in multiples, that stay within so many positions."""
    tokens = check_int("tokens_per_batch", tokens)
    multiple = check_int("batch_multiple", multiple)
    longest = int(lengths.max())
    needed = _least_tokens(longest, multiple, quadratic)
    if tokens < needed:
        counted = "" if quadratic is None else f" with quadratic_length={quadratic}"
        raise UsageError(
            f"The smallest batch of the longest bucket, {multiple} x {longest:,}{counted}, exceeds "
            f"tokens_per_batch={tokens}. Raise tokens_per_batch to {needed}, lower batch_multiple, or cut "
            "long records with max_length and too_long."
        )
    # Costs are counted in 1 / quadratic of a position, so that they are whole numbers, of any size.
    exact = lengths.astype(object)
    rows = tokens // exact if quadratic is None else tokens * quadratic // (exact * (quadratic + exact))
    return np.asarray(rows // multiple * multiple, np.int64)


def _least_tokens(length: int, rows: int, quadratic_length: int | None) -> int:
    """What so many rows of this length cost."""
    positions = rows * length
    if quadratic_length is None:
        return positions
    return positions + round_up(positions * length, quadratic_length) // quadratic_length
