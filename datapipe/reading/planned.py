"""From the steps of a plan to their records: which pieces each step has, and the fetches that bring their values."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from datapipe._core.notices import warn
from datapipe._core.ragged import group_by, round_up
from datapipe._core.shared_memory import SharedMemory
from datapipe.dataset.blocks import BlockOrder, BlockReader, Host
from datapipe.dataset.frames import Fetch, Values, Window
from datapipe.dataset.part import merged
from datapipe.dataset.record_set import RecordSet
from datapipe.planning import computed
from datapipe.planning.computed import ComputedPlan
from datapipe.planning.lanes import Lanes, why_hosts_share_lanes
from datapipe.planning.pieces import Pieces, crop_starts
from datapipe.planning.plan import Plan, PlannedSteps
from datapipe.planning.shapes import Shapes
from datapipe.reading.collate import PlacedPieces, unpadded
from datapipe.reading.options import ReadOptions
from datapipe.reading.spec import BatchSpec, check_losses

_BOOKKEEPING_BYTES = 256


class Fetched(NamedTuple):
    """Some steps, as `Collated` takes them."""

    buckets: list[int]
    pieces: PlacedPieces
    records: dict[str, Any]
    fetch: Fetch | None


class PlannedReader:
    """Reads one host's batches, before transforms. Steps count from the start of their epoch.

    Attributes:
        step_bytes: about how much it reads for a step.
        held_bytes: about how much of that counts towards a group, with the numbers kept for each record. Bytes that are
            fetched later count a quarter, since a cold disk still reads them ahead.
    """

    def __init__(self, records: RecordSet, options: ReadOptions, memory: SharedMemory) -> None:
        self._records = records
        self._options = options
        spec = BatchSpec.of(records.schema, options, int(records.lengths.max()))
        pieces = spec.pieces_of(records)
        self._plan, self._lanes = self._make_plan(pieces, spec)
        self.steps_per_epoch = self._plan.steps_per_epoch
        self.spec = spec.measured(records, pieces, self._plan.slots)
        check_losses(pieces, self._plan.quotas)
        self._names = [field.name for field in self.spec.read]
        self._dataset_ids = np.array(records.dataset_ids or [0] * len(records.parts))
        self._block_readers = [] if self._lanes is None else self._open_blocks(self._lanes, memory)
        self._block_orders: dict[int, list[BlockOrder]] = {}
        self._cuts = bool(pieces.long_records) and spec.shapes.too_long != "drop"
        is_plain = len(records.used_parts) == 1 and self._lanes is None and not self._cuts
        self._read_later = records.used_parts[0].later_reader(self._names) if is_plain else None
        count = records.epoch_size / options.host_count / self.steps_per_epoch
        self.step_bytes = int(count * max(part.record_bytes for part in records.used_parts))
        self.held_bytes = int(count * _BOOKKEEPING_BYTES) + self.step_bytes // (4 if self._read_later else 1)

    def _make_plan(self, pieces: Pieces, spec: BatchSpec) -> tuple[Plan | ComputedPlan, Lanes | None]:
        records, options, shapes = self._records, self._options, spec.shapes
        is_uniform = len(shapes.batch_sizes) == 1 and not shapes.packed and not pieces.long_records
        is_whole = records.rows is None and records.weights is None
        has_few_parts = options.window is None or len(records.parts) == 1
        if is_uniform and is_whole and has_few_parts and len(records) >= computed.LEAST_RECORDS:
            lanes = self._make_lanes(shapes, None, None)
            return ComputedPlan(
                pieces,
                shapes,
                lanes,
                records.parts[0].ids_at,
                shuffle=options.shuffle,
                seed=options.seed,
                drop_remainder=options.drop_remainder,
            ), lanes
        lanes = self._choose_lanes(pieces, spec)
        plan = Plan(
            pieces,
            shapes,
            weights=records.weights,
            lanes=lanes,
            shuffle=options.shuffle,
            seed=options.seed,
            drop_remainder=options.drop_remainder,
        )
        return plan, lanes

    def _choose_lanes(self, pieces: Pieces, spec: BatchSpec) -> Lanes | None:
        records, options = self._records, self._options
        if options.window is None:
            return None
        # Lanes of equally many records keep their rows, and so fetch no block twice. The others lose no row.
        loads = None
        if records.is_view or pieces.splits_records or spec.shapes.top_up or options.drop_remainder:
            loads = pieces.per_record()
        if records.weights is not None:
            loads = pieces.per_record() * records.weights.times
        return self._make_lanes(spec.shapes, records.stored_positions(), loads)

    def _make_lanes(
        self, shapes: Shapes, positions: np.ndarray | None, loads: np.ndarray | None
    ) -> Lanes | None:
        options = self._options
        if options.window is None:
            return None
        parts = [part.layout for part in self._records.parts]
        lanes = Lanes(parts, positions, shapes.batch_sizes, options.window, loads)
        if lanes.count % options.host_count:
            warn(why_hosts_share_lanes(parts, shapes.batch_sizes, options.host_count))
        return lanes

    def _open_blocks(self, lanes: Lanes, memory: SharedMemory) -> list[BlockReader]:
        hosts = self._options.host_count
        own_lanes = round_up(lanes.count, hosts) // hosts
        return [
            part.by_blocks(edges, lane_of_block, Host(self._options.host_index, own_lanes * window, memory))
            for part, edges, lane_of_block, window in zip(
                self._records.parts, lanes.edges, lanes.lanes_by_part, lanes.windows
            )
        ]

    def _planned(self, epoch: int, steps: np.ndarray) -> PlannedSteps:
        return self._plan.steps(epoch, steps, self._options.host_index, self._options.host_count)

    def buckets(self, epoch: int, steps: np.ndarray) -> np.ndarray:
        return self._plan.buckets(epoch, steps)

    def indices(self, epoch: int, step: int) -> np.ndarray:
        """Shaped like the step's `record_id`: each record's index among the reader's, and -1 on filler."""
        ((table,),) = self._planned(epoch, np.array([step])).tables.values()
        real = table >= 0
        table[real] = self._plan.pieces.records(self._plan.visits.piece(table[real]))
        return table

    def read(self, epoch: int, steps: np.ndarray, workers: int = 1) -> Fetched:
        """It fetches once from each part. `workers` is how many take turns at the steps, this one included."""
        buckets, tables = self._planned(epoch, steps)
        unread = {bucket: iter(table) for bucket, table in tables.items()}
        orders = None
        if self._lanes is not None:
            progress = steps.min() / self.steps_per_epoch, (steps.max() + 1) / self.steps_per_epoch
            of_epoch = self._block_order(self._lanes, epoch)
            orders = [order._replace(progress=progress, workers=workers) for order in of_epoch]
        return self._read_rows(epoch, buckets, [next(unread[bucket]) for bucket in buckets], orders)

    def read_any_row(self, epoch: int, step: int) -> Fetched | None:
        """One batch with one row of that step, on whichever host it is. None if the step has none."""
        ((bucket, (rows,)),) = self._plan.steps(epoch, np.array([step])).tables.items()
        real = np.flatnonzero(rows.reshape(len(rows), -1)[:, 0] >= 0)
        if not len(real):
            return None
        table = np.full((self.spec.rows[bucket], *rows.shape[1:]), -1)
        table[0] = rows[real[0]]
        return self._read_rows(epoch, [bucket], [table], orders=None)

    def _read_rows(
        self, epoch: int, buckets: list[int], tables: list[np.ndarray], orders: list[BlockOrder] | None
    ) -> Fetched:
        """With `orders` the records come from their blocks, and without them one by one."""
        cells = np.concatenate(tables, axis=None)
        places = np.flatnonzero(cells >= 0)
        parts, pieces = self._locate(epoch, cells.take(places), places)
        if self._read_later:
            values, fetch = self._read_later(pieces.record_ids)
            return Fetched(buckets, pieces, unpadded(self.spec, pieces, values), fetch)
        return Fetched(buckets, pieces, unpadded(self.spec, pieces, self._fetch(parts, pieces, orders)), None)

    def _locate(self, epoch: int, visits: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, PlacedPieces]:
        """The part that each visit is read from, and its piece."""
        pieces = self._plan.pieces
        chosen = self._plan.visits.piece(visits)
        indices = pieces.records(chosen)
        parts, ids = self._records.locate(indices)
        repeats = self._plan.visits.repeat(visits) * len(self._records.parts) + parts
        lengths = pieces.lengths[:, chosen].T.astype(np.int64)
        if pieces.mode == "crop":
            excess = pieces.record_lengths[0, indices] - lengths[:, 0]
            (alignment,) = self.spec.shapes.alignments
            starts = crop_starts(ids, excess, epoch, self._options.seed, alignment, repeats)
        else:
            starts = pieces.starts(chosen)
        return parts, PlacedPieces(
            places=places,
            record_ids=ids,
            dataset_ids=self._dataset_ids[parts],
            repeats=repeats,
            starts=starts,
            lengths=lengths,
        )

    def _fetch(
        self, parts: np.ndarray, pieces: PlacedPieces, orders: list[BlockOrder] | None
    ) -> dict[str, Values]:
        windows = self._windows(pieces)
        if len(self._records.used_parts) == 1 or not len(parts):
            part = int(self._records.part_sizes.argmax())
            return self._fetch_part(part, pieces.record_ids, windows, orders)
        members, fetched = [], []
        for part, places in enumerate(group_by(parts, len(self._records.parts))):
            if len(places):
                part_windows = {name: window.part(places) for name, window in windows.items()}
                members.append(places)
                fetched.append(self._fetch_part(part, pieces.record_ids[places], part_windows, orders))
        return merged(members, fetched)

    def _windows(self, pieces: PlacedPieces) -> dict[str, Window]:
        """The rows that the pieces cover of each field that is cut."""
        spec = self.spec
        if not self._cuts:
            return {}
        return {
            field.name: Window(
                first=pieces.starts // field.bin,
                count=round_up(pieces.lengths[:, spec.planned_place(field)], field.bin) // field.bin,
                limit=spec.limit_of(field) // field.bin,
            )
            for field in spec.read
            if spec.is_aligned(field)
        }

    def _fetch_part(
        self, part: int, ids: np.ndarray, windows: Mapping[str, Window], orders: list[BlockOrder] | None
    ) -> dict[str, Values]:
        if orders is None:
            return self._records.parts[part].read(ids, self._names, windows)
        return self._block_readers[part](ids, self._names, windows, orders[part])

    def _block_order(self, lanes: Lanes, epoch: int) -> list[BlockOrder]:
        """How this host goes through each part's blocks in an epoch."""
        known = self._block_orders
        if epoch not in known:
            turns, reads = self._plan.block_use(epoch, self._options.host_index, self._options.host_count)
            orders = [BlockOrder(epoch, *pair) for pair in zip(lanes.by_part(turns), lanes.by_part(reads))]
            # A new dict, which other threads see whole. Those that run ahead straddle two epochs at most.
            known = {number: kept for number, kept in known.items() if abs(number - epoch) == 1}
            known[epoch] = orders
            self._block_orders = known
        return known[epoch]
