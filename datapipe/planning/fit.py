"""The choice of bucket lengths and batch sizes. The searches give indices into rising candidate lengths."""

from collections.abc import Callable

import numpy as np

from datapipe._core.ragged import offsets_of, round_up
from datapipe.planning.shapes import topped_up_batches

USUAL_TOKENS = 65536
NOTABLE_FILLER = 0.25


def cheapest_buckets(row_costs: np.ndarray, counts: np.ndarray, most_buckets: int) -> list[int]:
    """Exactly the buckets in which the records' rows cost least.

    Args:
        row_costs: what one row of each candidate length costs, rising.
        counts: how many records have each candidate as the shortest that holds them.
    """
    if most_buckets >= len(counts):
        return list(range(len(counts)))
    # Entry j of each array is about the j shortest candidates.
    row_cost = np.concatenate([[0], row_costs])
    records = offsets_of(counts)
    cost = records * row_cost
    choices = []
    for _ in range(most_buckets - 1):
        cost, choice = _add_bucket(cost, records, row_cost)
        choices.append(choice)
    ends = [len(counts)]
    for choice in reversed(choices):
        ends.append(int(choice[ends[-1]]))
    return sorted({end - 1 for end in ends if end})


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


def refit_for_top_up(
    buckets: list[int], row_costs: np.ndarray, counts: np.ndarray, batch_sizes: np.ndarray
) -> list[int]:
    """Moves one boundary at a time to where the topped-up batches cost least, until none moves.

    It is a local search, so the result is no worse than `buckets`, and need not be the best. A bucket whose
    records all move up into longer ones is left out.

    Args:
        batch_sizes: the batch size that each candidate would have.
    """
    records = np.cumsum(counts)

    def batches_of(trials: np.ndarray) -> np.ndarray:
        return topped_up_batches(np.diff(records[trials], axis=0, prepend=0), batch_sizes[trials])

    def costs_of(trials: np.ndarray) -> np.ndarray:
        """Of each column of `[buckets, trials]`."""
        return (batches_of(trials) * batch_sizes[trials] * row_costs[trials]).sum(axis=0)

    best = np.array(buckets)
    best_cost = costs_of(best[:, None])[0]
    moved = True
    while moved:
        moved = False
        for bucket in range(len(best) - 1):
            places = np.arange(best[bucket - 1] + 1 if bucket else 0, best[bucket + 1])
            trials = np.repeat(best[:, None], len(places), axis=1)
            trials[bucket] = places
            costs = costs_of(trials)
            if costs.min() < best_cost:
                best, best_cost = trials[:, costs.argmin()], costs.min()
                moved = True
    return list(best[batches_of(best) > 0].tolist())


def filler_share(
    buckets: list[int], lengths: np.ndarray, counts: np.ndarray, batch_sizes: np.ndarray, top_up: bool
) -> float:
    """The share of an epoch's positions that is in filler rows."""
    rows, sizes = np.diff(np.cumsum(counts)[buckets], prepend=0), batch_sizes[buckets]
    if top_up:
        room = topped_up_batches(rows, sizes) * sizes
        rows = np.diff(np.minimum(np.cumsum(room[::-1]), rows.sum()), prepend=0)[::-1]
    else:
        room = round_up(rows, sizes)
    return float(1 - rows @ lengths[buckets] / (room @ lengths[buckets]))


def least_tokens(length: int, rows: int, quadratic_length: int | None) -> int:
    """What so many rows of this length cost."""
    positions = rows * length
    if quadratic_length is None:
        return positions
    return positions + round_up(positions * length, quadratic_length) // quadratic_length


def tokens_for_few_records(usual: int, least: int, filler_at: Callable[[int], float]) -> int:
    """Batches are halved for as long as the records would leave much of an epoch empty."""
    tokens = max(usual, least)
    while tokens > least and filler_at(tokens) > NOTABLE_FILLER:
        tokens = max(tokens // 2, least)
    return tokens
