"""`blocks.BlockFetcher` for callers that still take frames."""

import numpy as np

from datapipe.dataset.fetch import blocks
from datapipe.dataset.fetch.fetcher import Fetcher, Frames
from datapipe.planning.lanes import Lanes


class BlockFetcher:
    def __init__(self, plain: Fetcher, lanes: Lanes, reads: np.ndarray, host_count: int) -> None:
        self._plain = plain
        in_use = -(-lanes.count // host_count) * lanes.window
        self._blocks = blocks.BlockFetcher(plain, lanes.edges, lanes.lane_of_block, in_use)

    def fetch(self, ids: np.ndarray) -> Frames:
        return self._plain.fetch(ids, self._blocks.reader_for(ids, blocks.BlockOrder(0)))
