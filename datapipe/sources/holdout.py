"""Seeded splits for files that have none.

Every record has a 64-bit lot, drawn from the seed and its place or its group. A held-out split takes the lots
up to a limit, so that a worker can assign any record knowing only the limits.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from datapipe._core.hashing import derive, digest, scramble
from datapipe._core.ragged import Ragged, bytes_of
from datapipe.errors import DataError, UsageError
from datapipe.format.schema import check_name
from datapipe.sources.catalog import Catalog, as_list
from datapipe.sources.reading import read_slabs
from datapipe.sources.slab import Slab

# Up to here the lots are counted first, so that shares are exact. Beyond, chance is as good.
_COUNTED_RECORDS = 1 << 22
_COUNTED_TEXT_BYTES = 16 << 20


def origins(file: int, rows: np.ndarray) -> np.ndarray:
    """One number for each place in the sources."""
    return rows.astype(np.uint64) | np.uint64(file << 32)


@dataclass(frozen=True)
class Holdout:
    """Divides the split `parent`. `limits` has the highest lot of each held-out split, rising."""

    parent: str
    seed: int
    group_by: str | None
    limits: dict[str, int]

    def lots(self, slab: Slab) -> np.ndarray:
        if self.group_by is None:
            return scramble(origins(slab.file_number, slab.rows), derive(self.seed, "holdout"))
        column = slab.columns[self.group_by]
        if not isinstance(column, Ragged):
            column = Ragged.of_matrix(bytes_of(column).reshape(len(slab), -1))
        groups = column.byte_rows()
        digests = {group: digest(group) for group in set(groups)}
        return scramble(
            np.array([digests[group] for group in groups], np.uint64), derive(self.seed, "holdout")
        )

    def divide(self, slab: Slab) -> Iterator[Slab]:
        if slab.split != self.parent or not len(slab):
            yield slab
            return
        which = np.array(list(self.limits.values()), np.uint64).searchsorted(self.lots(slab))
        for number, split in enumerate([*self.limits, self.parent]):
            yield slab.select(which == number).in_split(split)


def parse_shares(
    holdout: Mapping[str, float] | str | Sequence[str] | None, group_by: str | None
) -> dict[str, float]:
    """From a mapping, or from texts such as `valid=0.05`."""
    if isinstance(holdout, Mapping):
        pairs: list[Any] = list(holdout.items())
    else:
        pairs = [part.split("=") for text in as_list(holdout) for part in text.split(",")]
    try:
        shares = {name: float(share) for name, share in pairs}
    except (TypeError, ValueError):
        raise UsageError(f"Write a holdout as NAME=SHARE, such as valid=0.05, not {holdout!r}.") from None
    for name in shares:
        check_name("split", name)
    if len(shares) < len(pairs) or not (
        all(share > 0 for share in shares.values()) and sum(shares.values()) < 1
    ):
        raise UsageError(
            "Held-out splits need distinct names, and shares above 0 that add up to less than 1."
        )
    if group_by and not shares:
        raise UsageError("--group-by needs --holdout, such as --holdout valid=0.05.")
    return shares


def plan_holdout(catalog: Catalog, shares: Mapping[str, float], group_by: str | None, seed: int) -> Holdout:
    parent = "train" if "train" in catalog.splits else catalog.splits[0]
    for name in shares:
        if name in catalog.splits:
            raise UsageError(f"There is a split {name} already. Give the held-out records another name.")
    if group_by is not None:
        group_by = catalog.schema[group_by].name
    ends = np.cumsum(list(shares.values()))
    lots = _count_lots(catalog, Holdout(parent, seed, group_by, {}))
    if lots is None:
        return Holdout(parent, seed, None, {name: int(end * 2**64) for name, end in zip(shares, ends)})
    distinct, counts = lots
    if len(distinct) <= len(shares):
        raise DataError(
            f"{parent} has only {len(distinct)} {f'values of {group_by}' if group_by else 'records'}, too few "
            f"for {len(shares) + 1} splits. Hold out fewer splits{', or group by another field' * bool(group_by)}."
        )
    reached = np.cumsum(counts) / counts.sum()
    limits, last = {}, -1
    for number, (name, end) in enumerate(zip(shares, ends)):
        # As near the share as whole groups come, leaving at least one for every split.
        last = int(
            np.clip(np.abs(reached - end).argmin(), last + 1, len(distinct) - 1 - len(shares) + number)
        )
        limits[name] = int(distinct[last])
    return Holdout(parent, seed, group_by, limits)


def _count_lots(catalog: Catalog, holdout: Holdout) -> tuple[np.ndarray, np.ndarray] | None:
    """The distinct lots and the records that have each, or None if there are too many to matter."""
    files = {number: file for number, file in enumerate(catalog.files) if file.split == holdout.parent}
    if holdout.group_by is None:
        text_bytes = sum(file.size for file in files.values() if file.count is None)
        if (
            sum(file.count or 0 for file in files.values()) > _COUNTED_RECORDS
            or text_bytes > _COUNTED_TEXT_BYTES
        ):
            return None
    found = [(np.zeros(0, np.uint64), np.zeros(0, np.int64))]
    needed = catalog.only(holdout.group_by or catalog.schema.names[0])
    for number, file in files.items():
        if holdout.group_by is None and file.count is not None:
            lots = scramble(origins(number, np.arange(file.count)), derive(holdout.seed, "holdout"))
            found.append((lots, np.ones(len(lots), np.int64)))
            continue
        slabs = read_slabs(needed, (number, 0, file.count), skip_bad_records=True)
        found += (np.unique(holdout.lots(slab), return_counts=True) for slab in slabs if len(slab))
    distinct, which = np.unique(np.concatenate([lots for lots, _ in found]), return_inverse=True)
    return distinct, np.bincount(which, np.concatenate([counts for _, counts in found]))
