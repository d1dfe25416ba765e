"""The exact choice of bucket lengths."""

import numpy as np

from datapipe._core.ragged import offsets_of


def fewest_positions(lengths: np.ndarray, counts: np.ndarray, shapes: int) -> list[int]:
    """The at most `shapes` of the rising `lengths` that hold `counts` records of each in fewest positions."""
    if shapes >= len(lengths):
        return [int(length) for length in lengths]
    # Entry j of each array is about the j shortest lengths.
    width = np.concatenate([[0], lengths])
    records = offsets_of(counts)
    cost = records * width
    choices = []
    for _ in range(shapes - 1):
        cost, choice = _add_bucket(cost, records, width)
        choices.append(choice)
    ends = [len(lengths)]
    for choice in reversed(choices):
        ends.append(int(choice[ends[-1]]))
    return sorted({int(width[end]) for end in ends if end})


def _add_bucket(cost: np.ndarray, records: np.ndarray, width: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For every j, the i < j that minimises `cost[i] + (records[j] - records[i]) * width[j]`.

    The best i never falls as j rises, so solving the middle j of a range halves the search for the rest.
    All ranges of one depth are solved together, in O(n) array operations.
    """
    last = len(cost) - 1
    best_cost = np.zeros_like(cost)
    best = np.zeros(len(cost), np.int32)
    low, high, first_i, last_i = (np.array([value]) for value in (1, last, 0, last - 1))
    while len(low):
        middle = (low + high) // 2
        spans = np.minimum(last_i, middle - 1) - first_i + 1
        starts = offsets_of(spans)[:-1]
        i = np.arange(spans.sum()) + np.repeat(first_i - starts, spans)
        j = np.repeat(middle, spans)
        totals = cost[i] + (records[j] - records[i]) * width[j]
        best_cost[middle] = np.minimum.reduceat(totals, starts)
        best[middle] = chosen = np.minimum.reduceat(np.where(totals == best_cost[j], i, last), starts)
        halves = np.hstack([[low, middle - 1, first_i, chosen], [middle + 1, high, chosen, last_i]])
        low, high, first_i, last_i = halves[:, halves[0] <= halves[1]]
    return best_cost, best
