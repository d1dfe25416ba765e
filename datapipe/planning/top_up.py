"""Topping up: each bucket fills its last batch with records of cheaper buckets, in place of filler rows.

With several lengths a bucket does not hold every record of the cheaper ones. So records are sorted into *kinds*, by
the buckets that hold them, and it is numbers of each kind that move. With one length, the kinds are the buckets.
"""

from typing import NamedTuple

import numpy as np

from datapipe._core.ragged import round_up
from datapipe.planning.shapes import Quotas, check_some_batch


class Moves(NamedTuple):
    """The batches of each bucket, and the rows that it takes of each kind: `[buckets, kinds]`."""

    batches: np.ndarray
    rows: np.ndarray


class Kinds:
    """The kinds of records of these lengths.

    Args:
        bucket_lengths: `[fields, buckets]`, with the cheapest bucket first.
        lengths: `[fields, records]`. Some bucket holds each record.

    Attributes:
        of_record: the kind of each record.
        holds: `[buckets, kinds]`: whether the bucket holds such records.
        buckets: the cheapest bucket that holds each kind.
    """

    def __init__(self, bucket_lengths: np.ndarray, lengths: np.ndarray) -> None:
        kinds, holds = _by_one_length(bucket_lengths[0], lengths[0])
        for of_buckets, of_records in zip(bucket_lengths[1:], lengths[1:]):
            ranks, holds_rank = _by_one_length(of_buckets, of_records)
            pairs = kinds.astype(np.int64) * holds_rank.shape[1] + ranks
            found = np.flatnonzero(np.bincount(pairs))
            earlier, rank = np.divmod(found, holds_rank.shape[1])
            holds, numbers = np.unique(holds[:, earlier] & holds_rank[:, rank], axis=1, return_inverse=True)
            kind_of_pair = np.zeros(found[-1] + 1, np.min_scalar_type(holds.shape[1]))
            kind_of_pair[found] = numbers.reshape(-1)
            kinds = kind_of_pair[pairs]
        self.of_record = kinds
        self.holds = holds
        self.buckets = holds.argmax(axis=0)
        # Records of the dearest bucket gain least padding by a move. Those that fit many buckets are kept for later.
        self._order = np.lexsort([holds.sum(axis=0), -self.buckets])

    def __len__(self) -> int:
        return len(self.buckets)

    def moves(self, rows: np.ndarray, batch_sizes: np.ndarray, batches: np.ndarray | None = None) -> Moves:
        """From the dearest bucket down, each takes its own rows that are left, and then others to fill its batches.

        With fewer rows of any kind, no more of any kind are left for a later bucket. So batches that are enough for
        the most rows are enough for any, and those that the fewest fill are always full.

        Args:
            rows: how many there are of each kind.
            batches: of each bucket. By default as few as its own rows need.
        """
        left = rows.copy()
        moves = Moves(np.zeros(len(batch_sizes), np.int64), np.zeros(self.holds.shape, np.int64))
        for bucket, size in reversed(list(enumerate(batch_sizes.tolist()))):
            own = int(left[self.buckets == bucket].sum())
            moves.batches[bucket] = round_up(own, size) // size if batches is None else batches[bucket]
            wanted = max(moves.batches[bucket] * size, own)
            kinds = self._order[self.holds[bucket, self._order]]
            moves.rows[bucket, kinds] = np.diff(np.minimum(np.cumsum(left[kinds]), wanted), prepend=0)
            left -= moves.rows[bucket]
        return moves

    def quotas(
        self, fewest: np.ndarray, most: np.ndarray, batch_sizes: np.ndarray, drop_remainder: bool
    ) -> Quotas:
        """For epochs that have from `fewest` to `most` rows of each kind."""
        batches = self.moves(most, batch_sizes).batches
        if not drop_remainder:
            return Quotas(batches)
        while True:
            full = self.moves(fewest, batch_sizes, batches).rows.sum(axis=1) // batch_sizes
            partial = np.flatnonzero(full < batches)
            if not len(partial):
                break
            batches[partial[-1]] = full[partial[-1]]
        coming = self.moves(most, batch_sizes, batches).rows[batches > 0].any(axis=0)
        return Quotas(check_some_batch(batches), int(most[~coming].sum()))


def _by_one_length(of_buckets: np.ndarray, of_records: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How many of the buckets' distinct lengths each record is above, and which buckets hold each such number."""
    levels = np.unique(of_buckets)
    ranks = np.zeros(len(of_records), np.min_scalar_type(len(levels)))
    for level in levels[:-1].tolist():  # for so few, many times faster than a binary search
        ranks += of_records > level
    return ranks, of_buckets[:, None] >= levels
