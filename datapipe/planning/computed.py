"""The plan of very many records of one shape, which is computed for each step and never listed."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from datapipe._core.hashing import derive, shuffled
from datapipe._core.ragged import offsets_of
from datapipe.planning.lanes import Lanes
from datapipe.planning.pieces import Pieces
from datapipe.planning.plan import PlannedSteps
from datapipe.planning.rows import Visits
from datapipe.planning.shapes import RowCounts, Shapes, quotas_for

LEAST_RECORDS = 1 << 22
"""Fewer are listed in a moment, and then cost less in each step."""


class _Route(NamedTuple):
    """How an epoch goes through the records. A *place* counts through the lanes, and in each through its turns.

    Attributes:
        blocks: in the order of their places.
        block_starts, turn_starts: the place at which each of those blocks, and each turn of each lane, begins.
    """

    turns: np.ndarray
    blocks: np.ndarray
    block_starts: np.ndarray
    turn_starts: np.ndarray


class ComputedPlan:
    """A `Plan` for records that come once each, whole, and in the only bucket.

    Args:
        lanes: of one part, and not even.
        ids_at: gives the record at each of that part's stored positions.
    """

    slots = None

    def __init__(
        self,
        pieces: Pieces,
        shapes: Shapes,
        lanes: Lanes | None,
        ids_at: Callable[[np.ndarray], np.ndarray],
        *,
        shuffle: bool,
        seed: int,
        drop_remainder: bool,
    ) -> None:
        self.pieces = pieces
        self.visits = Visits(pieces, None)
        (self._batch_size,) = shapes.batch_sizes
        self._lanes, self._ids_at = lanes, ids_at
        self._shuffle, self._seed = shuffle, seed
        # Without lanes, all records are one block of one lane.
        self._edges = np.array([0, len(pieces)]) if lanes is None else lanes.edges[0]
        self._lane_of_block = np.zeros(1, np.int64) if lanes is None else lanes.lanes_by_part[0]
        self._lane_sizes = (
            np.array([len(pieces)]) if lanes is None else lanes.rows_per_lane(np.diff(self._edges))
        )
        self._lane_starts = offsets_of(self._lane_sizes)
        counts = self._lane_sizes[:, None]
        self.quotas = quotas_for(RowCounts(counts, counts), shapes, drop_remainder)
        self.steps_per_epoch = int(self.quotas.batches.sum())
        self._route = functools.lru_cache(maxsize=2)(self._find_route)

    def _key(self, epoch: int) -> int | None:
        return derive(self._seed, epoch) if self._shuffle else None

    def _find_route(self, epoch: int) -> _Route:
        turns = np.zeros(1, np.int64) if self._lanes is None else self._lanes.turns(self._key(epoch))
        turn_of_all = self._lane_of_block * (turns.max() + 1) + turns
        blocks = np.argsort(turn_of_all, kind="stable")
        starts = offsets_of(np.diff(self._edges)[blocks])
        changes = np.flatnonzero(np.diff(turn_of_all[blocks], prepend=-1, append=-1))
        return _Route(turns, blocks, starts, starts[changes])

    def _rows_of_host(self, host_index: int, host_count: int) -> tuple[np.ndarray, np.ndarray]:
        """The lane of each row of a host's batch, and which of that lane's rows it is."""
        rows = self._batch_size // host_count
        return np.divmod(host_index * rows + np.arange(rows), self._batch_size // len(self._lane_sizes))

    def steps(self, epoch: int, steps: np.ndarray, host_index: int = 0, host_count: int = 1) -> PlannedSteps:
        """As `Plan.steps`."""
        lanes, rows = self._rows_of_host(host_index, host_count)
        in_lane = steps.astype(np.int64)[:, None] * (self._batch_size // len(self._lane_sizes)) + rows
        is_real = in_lane < self._lane_sizes[lanes]
        places = (self._lane_starts[lanes] + in_lane)[is_real]
        route, key = self._route(epoch), self._key(epoch)
        if key is not None:
            turns = route.turn_starts.searchsorted(places, side="right") - 1
            firsts = route.turn_starts[turns]
            places = firsts + shuffled(places - firsts, route.turn_starts[turns + 1] - firsts, key, turns)
        if self._lanes is not None:
            ranks = route.block_starts.searchsorted(places, side="right") - 1
            places = self._ids_at(self._edges[route.blocks[ranks]] + places - route.block_starts[ranks])
        table = np.full(in_lane.shape, -1)
        table[is_real] = places
        return PlannedSteps([0] * len(steps), {0: table})

    def buckets(self, epoch: int, steps: np.ndarray) -> np.ndarray:
        return np.zeros_like(steps)

    def block_use(self, epoch: int, host_index: int, host_count: int) -> tuple[np.ndarray, np.ndarray]:
        """As `Plan.block_use`. A host takes fewer pieces than it says if it shares a lane, or drops a remainder."""
        lanes, _ = self._rows_of_host(host_index, host_count)
        return self._route(epoch).turns, np.diff(self._edges) * np.isin(self._lane_of_block, lanes)
