"""Windows of series, as a part whose records are computed from where they lie."""

import os
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from datapipe._core.hashing import derive, digest
from datapipe._core.ragged import Ragged, offsets_of, ranks_in_runs
from datapipe._core.threads import ForkSafeLock, TaskQueue
from datapipe.dataset.blocks import BlockOrder, BlockReader, Host
from datapipe.dataset.frames import Values, Window
from datapipe.dataset.part import Part, cut, values_of
from datapipe.dataset.record_set import RecordSet
from datapipe.dataset.steps import Steps
from datapipe.errors import UsageError
from datapipe.format.bed import Bed
from datapipe.format.schema import MAX_RECORD_BYTES, Field, Schema
from datapipe.format.windows import CHROM, END, SERIES, START, STRAND, TILES, WindowShape, turned
from datapipe.planning.lanes import StoredPart

_SHARD_BYTES = 64 << 20  # the steps that count as one shard, for `shuffle_window`
_HELD_WINDOWS = 3  # room for the blocks in use, for the next ones, and for lanes that lag


@dataclass(frozen=True, eq=False)
class Sites:
    """Where windows lie. A window's id counts through the tiles.

    Attributes:
        tiles: `TILES`, none of them empty.
        strands: int8 for each window: 1, -1 or 0 for none. None if the windows have no such field.
        bed, rows: the file that lists the windows, if one does, and each one's row in it.
    """

    tiles: np.ndarray
    stride: int = 1
    strands: np.ndarray | None = None
    bed: Bed | None = None
    rows: np.ndarray | None = None

    @classmethod
    def listed(cls, series: np.ndarray, starts: np.ndarray, strands: np.ndarray | None = None) -> "Sites":
        """A window for each series' number and start of a target span."""
        tiles = np.ones(len(series), TILES)
        tiles["series"], tiles["start"] = series, starts
        return cls(tiles, strands=None if strands is None else np.asarray(strands, np.int8))

    @cached_property
    def first_ids(self) -> np.ndarray:
        """Of each tile, and then the number of windows."""
        return offsets_of(self.tiles["count"])

    @cached_property
    def fingerprint(self) -> int:
        strands = b"" if self.strands is None else self.strands.tobytes()
        return derive(digest(self.tiles.tobytes()), self.stride, digest(strands))

    def __len__(self) -> int:
        return int(self.first_ids[-1])

    def tile_of(self, ids: np.ndarray) -> np.ndarray:
        return self.first_ids.searchsorted(ids, side="right") - 1

    def at(self, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The series of these windows, and the starts of their target spans."""
        tiles = self.tile_of(ids)
        starts = self.tiles["start"][tiles] + (ids - self.first_ids[tiles]) * self.stride
        return self.tiles["series"][tiles], starts


class Windows(Part):
    """Windows of one shape.

    Args:
        steps: must hold every step of the windows that is within its series.
        note: what was left out, for the `repr`.
    """

    def __init__(self, steps: Steps, shape: WindowShape, sites: Sites, note: str = "") -> None:
        self.steps, self.shape, self.sites, self.note = steps, shape, sites, note
        self._base = base = steps.records.used_parts[0]
        self.is_excerpt = base.is_excerpt or steps.records.rows is not None
        fields = [self._field_of(field) for field in steps.schema]
        places = [CHROM if steps.layout.is_genome else SERIES, START, END]
        places += [] if sites.strands is None else [STRAND]
        for field in places:
            if field.name in steps.schema:
                raise UsageError(
                    f"The records of {base} have a field {field.name}, and windows have one of their own. Convert "
                    "it under another name."
                )
        super().__init__(Schema.of([*fields, *places]), base.folder, base.name, base.manifest)
        if self.record_bytes > MAX_RECORD_BYTES:
            raise UsageError(
                f"A window of length={shape.length} has {self.record_bytes:,} bytes, above the limit of "
                f"{MAX_RECORD_BYTES:,} for a record. Use a smaller length."
            )
        if sites.strands is not None and (sites.strands < 0).any():
            self._check_can_turn()

    def __reduce__(self) -> tuple[Any, ...]:
        return Windows, (self.steps, self.shape, self.sites, self.note)

    def _field_of(self, field: Field) -> Field:
        if not self.steps.has_steps(field):
            return field
        crop = self.shape.crop if field.follows else 0
        rows = (self.shape.stored_length - 2 * crop) // field.bin
        return replace(field, shape=(rows, *field.unit_shape), crop=crop, margin=self.shape.margin)

    def _check_can_turn(self) -> None:
        for field in self.schema:
            if field.tracks and field.strand_pairs is None:
                raise UsageError(
                    f"Some windows are on the minus strand, and {self._base} does not say which tracks of "
                    f"{field.name} are strand pairs, to be swapped there. Convert it with a table of tracks that has "
                    "the column strand_pair, or give intervals without strands, as from cut -f 1-3."
                )

    def __str__(self) -> str:
        return f"the windows of {self._base}"

    def describe(self) -> str:
        return (
            f"windows of {self.shape.length:,} from {self._base.describe()}{self.note and f' ({self.note})'}"
        )

    def __len__(self) -> int:
        return len(self.sites)

    @cached_property
    def fingerprint(self) -> str:
        return f"{derive(self.steps.records.fingerprint, str(self.shape), self.sites.fingerprint):016x}"

    @property
    def folders(self) -> list[str]:
        return self._base.folders

    def folders_of(self, name: str) -> list[str]:
        return self._base.folders_of(name) if name in self.steps.schema else []

    def source(self, record_id: int) -> dict[str, Any]:
        """The line of the intervals; or the record that it was cut from; or the row of its `start` in its file."""
        if self.sites.bed is not None and self.sites.rows is not None:
            return {"file": self.sites.bed.path, "row": int(self.sites.rows[record_id])}
        series, starts = self.sites.at(np.array([record_id]))
        (part,), (piece,) = self.steps.records.locate(self.steps.index_at(series, starts))
        origin = self.steps.records.parts[part].source(piece)
        if not self._base.holds_pieces:
            return origin
        return origin | {"row": int(starts[0]), "series": self.steps.layout.names[series[0]]}

    def read(
        self, ids: np.ndarray, names: Sequence[str], windows: Mapping[str, Window] | None = None
    ) -> dict[str, Values]:
        shape = self.shape
        series, starts = self.sites.at(ids)
        stored = [name for name in names if name in self.steps.schema]
        first = starts - shape.flank
        found = (
            self.steps.read(series, first, first + shape.stored_length, stored, shape.crop) if stored else {}
        )
        on_minus = np.flatnonzero(self.sites.strands[ids] < 0) if self.sites.strands is not None else ids[:0]
        for name in names:
            field = self.schema[name]
            if name not in found:
                found[name] = values_of(self._place(name, ids, series, starts))
            elif self.steps.has_steps(self.steps.schema[name]):
                rows = found[name].buffer.view(field.dtype).reshape(len(ids), *field.unit_shape)
                if len(on_minus):
                    rows[on_minus] = turned(field, rows[on_minus])
                found[name] = values_of(rows)
        return cut(self.schema, {name: found[name] for name in names}, windows)

    def _place(
        self, name: str, ids: np.ndarray, series: np.ndarray, starts: np.ndarray
    ) -> np.ndarray | Ragged:
        if name == "chrom":
            return self.steps.layout.name_column[series]
        if name == "strand" and self.sites.strands is not None:
            return self.sites.strands[ids]
        return {"series": series, "start": starts, "end": starts + self.shape.span}[name]

    # For `shuffle_window`, the windows count as stored in the order of their first steps.

    @cached_property
    def _order(self) -> "_Order":
        series, starts = self.sites.tiles["series"], self.sites.tiles["start"]
        return _Order(self.sites, np.lexsort((starts, self.steps.position_at(series, starts))))

    @property
    def positions(self) -> np.ndarray:
        positions = np.repeat(self._order.shifts.astype(np.int32), self.sites.tiles["count"])
        positions += np.arange(len(self), dtype=np.int32)
        return positions

    def ids_at(self, positions: np.ndarray) -> np.ndarray:
        order = self._order
        return np.asarray(
            positions - order.shifts[order.tiles[order.starts.searchsorted(positions, "right") - 1]]
        )

    @cached_property
    def _spanned_bytes(self) -> int:
        """About how many bytes the steps of all windows have, if each is counted once."""
        stride = min(self.sites.stride, self.shape.stored_length)
        steps = (len(self) - len(self.sites.tiles)) * stride + len(
            self.sites.tiles
        ) * self.shape.stored_length
        return max(int(min(steps, self.steps.step_count) * self.steps.step_bytes), 1)

    @property
    def layout(self) -> StoredPart:
        shards = min(-(-self._spanned_bytes // _SHARD_BYTES), len(self))
        edges = np.arange(shards + 1) * len(self) // shards
        overlap = int(self.shape.stored_length * self.steps.step_bytes * len(self) / self._spanned_bytes)
        return StoredPart(np.diff(edges).tolist(), self._spanned_bytes, max(overlap - 1, 0))

    def by_blocks(self, edges: np.ndarray, lane_of_block: np.ndarray, host: Host) -> BlockReader:
        block_bytes = (
            self._spanned_bytes / (len(edges) - 1) + self.shape.stored_length * self.steps.step_bytes
        )
        self.steps.keep_at_least(int(_HELD_WINDOWS * host.blocks_in_use * block_bytes))
        return _Blocks(self, self._order, edges, lane_of_block).read


def share_steps(records: RecordSet) -> bool:
    """Whether these are windows of series, cut or stored, of which two have a step in common."""
    if not all(field.name in records.schema for field in (SERIES, START, END)):
        return False
    inputs = defaultdict(list)
    for part, _, ids in records.by_part():
        if any(replace(part.schema[field.name], compressed=False) != field for field in (SERIES, START, END)):
            return False
        windows = windows_in(part)
        flank = windows.shape.flank if windows else max(field.crop + field.margin for field in part.schema)
        series, starts, ends = (np.asarray(part.column(ids, field.name)) for field in (SERIES, START, END))
        inputs[part.folder, part.name].append([series, starts - flank, ends + flank])
    for found in inputs.values():
        spans = np.hstack(found)
        series, starts, ends = spans[:, np.lexsort(spans[::-1])]
        if ((series[1:] == series[:-1]) & (starts[1:] < ends[:-1])).any():
            return True
    return False


def windows_in(part: Part) -> Windows | None:
    """The windows that a part is, or that it adds fields to."""
    return part.main if isinstance(part.main, Windows) else None


class _Order:
    """The windows as they are stored.

    Attributes:
        tiles: their numbers, in stored order.
        starts: the stored position at which each of those begins, and then the number of windows.
        shifts: for each tile, its windows' positions less their ids.
    """

    def __init__(self, sites: Sites, tiles: np.ndarray) -> None:
        self.tiles = tiles
        self.starts = offsets_of(sites.tiles["count"][tiles])
        self.shifts = np.empty(len(tiles), np.int64)
        self.shifts[tiles] = self.starts[:-1] - sites.first_ids[tiles]


class _Blocks:
    """Loads the steps of whole blocks of windows: those that a read needs, and in the background the next ones.

    Args:
        edges, lane_of_block: as for `BlockFetcher`.
    """

    def __init__(self, part: Windows, stored: _Order, edges: np.ndarray, lane_of_block: np.ndarray) -> None:
        self._part = part
        self._edges = edges
        self._lane_of_block = lane_of_block
        self._stored = stored
        self._lock = ForkSafeLock()
        self._reset()

    def _reset(self) -> None:
        self._process = os.getpid()
        self._queue = TaskQueue(1)
        self._loaded: dict[int, np.ndarray] = {}  # by epoch

    def read(
        self, ids: np.ndarray, names: Sequence[str], windows: Mapping[str, Window] | None, order: BlockOrder
    ) -> dict[str, Values]:
        stored = [name for name in names if name in self._part.steps.schema]
        if stored and len(ids):
            positions = ids + self._stored.shifts[self._part.sites.tile_of(ids)]
            needed = np.unique(self._edges.searchsorted(positions, side="right") - 1)
            is_loaded = self._progress(needed, order)
            if len(new := needed[~is_loaded[needed]]):
                self._load(new, stored)
                is_loaded[new] = True  # only now, so that other threads wait for them and fetch no scraps
                # If this fails, the read that needs the steps asks again, and raises.
                self._queue.submit(self._load, self._upcoming(new, is_loaded, order), stored)
        return self._part.read(ids, names, windows)

    def _progress(self, needed: np.ndarray, order: BlockOrder) -> np.ndarray:
        """For each block, whether a read of this pass has loaded it."""
        with self._lock:
            if self._process != os.getpid():
                self._reset()  # the thread that was loading is not in this process
            if order.epoch not in self._loaded:
                # Readers that run ahead straddle two epochs at most.
                self._loaded = {
                    epoch: kept for epoch, kept in self._loaded.items() if epoch == order.epoch - 1
                }
            is_loaded = self._loaded.setdefault(order.epoch, np.zeros(len(order.turns), bool))
            if order.turns[needed].max() < order.turns[is_loaded].max(initial=0) - 1:
                is_loaded[:] = False  # the same epoch is read again, as for validation
            return is_loaded

    def _upcoming(self, new: np.ndarray, is_loaded: np.ndarray, order: BlockOrder) -> np.ndarray:
        """The other blocks of the same lanes' present and next window."""
        turn_of_lane = np.full(self._lane_of_block.max() + 1, -2)
        np.maximum.at(turn_of_lane, self._lane_of_block[new], order.turns[new])
        ahead = order.turns - turn_of_lane[self._lane_of_block]
        return np.flatnonzero(~is_loaded & (order.reads > 0) & (ahead >= 0) & (ahead <= 1))

    def _load(self, blocks: np.ndarray, names: Sequence[str]) -> None:
        lows, highs, starts = self._edges[blocks], self._edges[blocks + 1], self._stored.starts
        firsts = starts.searchsorted(lows, side="right") - 1
        counts = starts.searchsorted(highs) - firsts
        ranks = np.repeat(firsts, counts) + ranks_in_runs(counts)
        tiles = self._part.sites.tiles[self._stored.tiles[ranks]]
        stride, shape = self._part.sites.stride, self._part.shape
        first = np.maximum(np.repeat(lows, counts) - starts[ranks], 0)
        last = np.minimum(np.repeat(highs, counts) - starts[ranks], tiles["count"]) - 1
        inputs = tiles["start"] - shape.flank
        ends = inputs + last * stride + shape.stored_length
        self._part.steps.load(tiles["series"], inputs + first * stride, ends, names)
