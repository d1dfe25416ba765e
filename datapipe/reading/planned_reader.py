"""The plan, the spec and the fetching of records whose rows can share batches."""

from collections.abc import Mapping, Sequence

import numpy as np

from datapipe._core.notices import warn
from datapipe._core.ragged import group_by, round_up
from datapipe.dataset.fetch.blocks import BlockFetcher, BlockOrder
from datapipe.dataset.fetch.values import Values, Window
from datapipe.dataset.record_set import RecordSet
from datapipe.planning.lanes import Lanes, StoredPart, why_hosts_share_lanes
from datapipe.planning.long_records import Pieces, crop_starts
from datapipe.planning.plan import Plan, PlannedSteps
from datapipe.reading.collate import Collator, PlacedPieces
from datapipe.reading.options import ReadOptions
from datapipe.reading.spec import BatchRules, BatchSpec, check_losses


class PlannedReader:
    """Reads one host's batches, before transforms. Steps count from the start of their epoch.

    Attributes:
        step_bytes: about how much it reads for a step.
    """

    def __init__(self, records: RecordSet, options: ReadOptions) -> None:
        self._records = records
        self._options = options
        rules = BatchRules.of(records, options)
        shapes = rules.shapes
        pieces = Pieces(records.lengths, shapes.limit, shapes.too_long, records.name_of)
        self._lanes = self._choose_lanes(pieces, rules)
        self._plan = Plan(
            pieces,
            shapes,
            weights=records.weights,
            lanes=self._lanes,
            shuffle=options.shuffle,
            seed=options.seed,
            drop_remainder=options.drop_remainder,
            alignment=rules.alignment,
        )
        self.steps_per_epoch = self._plan.steps_per_epoch
        self.spec = BatchSpec.measure(rules, records, pieces, self._plan.slots)
        check_losses(pieces, self._plan.quotas, shapes)
        self._collator = Collator(self.spec)
        self._names = [field.name for field in self.spec.fields]
        self._dataset_ids = np.array(records.dataset_ids or [0])
        self._block_fetchers = [] if self._lanes is None else self._open_blocks(self._lanes)
        self._block_orders: dict[int, list[BlockOrder]] = {}
        record_bytes = max(part.record_bytes for part in records.used_parts)
        self.step_bytes = int(record_bytes * records.epoch_size) // options.host_count // self.steps_per_epoch

    def _choose_lanes(self, pieces: Pieces, rules: BatchRules) -> Lanes | None:
        records, options = self._records, self._options
        if options.window is None:
            return None
        parts = [
            StoredPart([s.records for s in part.files.shards], part.files.size) for part in records.parts
        ]
        # Lanes of equally many records keep their rows, and so fetch no block twice. The others lose no row.
        loads = None
        if records.is_view or pieces.splits_records or rules.shapes.top_up or options.drop_remainder:
            loads = pieces.per_record()
        if records.weights is not None:
            loads = pieces.per_record() * records.weights.times
        lanes = Lanes(parts, records.stored_positions(), rules.shapes.batch_sizes, options.window, loads)
        if lanes.count % options.host_count:
            warn(why_hosts_share_lanes(parts, rules.shapes.batch_sizes, options.host_count))
        return lanes

    def _open_blocks(self, lanes: Lanes) -> list[BlockFetcher]:
        hosts = self._options.host_count
        blocks_in_use = round_up(lanes.count, hosts) // hosts * lanes.window
        return [
            BlockFetcher(part.fetcher, edges, lane_of_block, blocks_in_use)
            for part, edges, lane_of_block in zip(self._records.parts, lanes.edges, lanes.lanes_by_part)
        ]

    def _planned(self, epoch: int, steps: np.ndarray) -> PlannedSteps:
        return self._plan.steps(epoch, steps, self._options.host_index, self._options.host_count)

    def bucket_of(self, epoch: int, step: int) -> int:
        return self._planned(epoch, np.array([step])).buckets[0]

    def indices(self, epoch: int, step: int) -> np.ndarray:
        """Shaped like the step's `record_id`: each record's index among the reader's, and -1 on filler."""
        ((table,),) = self._planned(epoch, np.array([step])).tables.values()
        real = table >= 0
        table[real] = self._plan.pieces.records(self._plan.visits.piece(table[real]))
        return table

    def read(self, epoch: int, steps: np.ndarray) -> tuple[list[int], dict[int, dict[str, np.ndarray]]]:
        """The bucket of each step, and each bucket's batches stacked in order. It fetches once from each part."""
        buckets, tables = self._planned(epoch, steps)
        return buckets, self._read_tables(epoch, tables, self._lanes)

    def read_any_row(self, epoch: int, step: int) -> dict[str, np.ndarray] | None:
        """A stack of one batch with one row of that step, on whichever host it is. None if the step has none."""
        ((bucket, (rows,)),) = self._plan.steps(epoch, np.array([step])).tables.items()
        real = np.flatnonzero(rows.reshape(len(rows), -1)[:, 0] >= 0)
        if not len(real):
            return None
        table = np.full((1, self.spec.rows[bucket], *rows.shape[1:]), -1)
        table[0, 0] = rows[real[0]]
        return self._read_tables(epoch, {bucket: table}, lanes=None)[bucket]

    def _read_tables(
        self, epoch: int, tables: dict[int, np.ndarray], lanes: Lanes | None
    ) -> dict[int, dict[str, np.ndarray]]:
        """With `lanes` the records come from their blocks, and without them one by one."""
        places = [np.flatnonzero(table >= 0) for table in tables.values()]
        visits = np.concatenate([table.take(real) for table, real in zip(tables.values(), places)])
        parts, pieces = self._locate(epoch, visits, np.concatenate(places))
        values = self._fetch(epoch, parts, pieces, lanes)
        stacks = {}
        first = 0
        for (bucket, table), real in zip(tables.items(), places):
            span = slice(first, first + len(real))
            in_bucket = {name: found.part(span) for name, found in values.items()}
            stacks[bucket] = self._collator.collate(bucket, len(table), pieces.part(span), in_bucket)
            first = span.stop
        return stacks

    def _locate(self, epoch: int, visits: np.ndarray, places: np.ndarray) -> tuple[np.ndarray, PlacedPieces]:
        """The part that each visit is read from, and its piece."""
        pieces = self._plan.pieces
        chosen = self._plan.visits.piece(visits)
        indices = pieces.records(chosen)
        parts, ids = self._records.locate(indices)
        repeats = self._plan.visits.repeat(visits) * len(self._records.parts) + parts
        lengths = pieces.lengths.take(chosen).astype(np.int64)
        if pieces.mode == "crop":
            excess = pieces.record_lengths[indices] - lengths
            starts = crop_starts(ids, excess, epoch, self._options.seed, self.spec.alignment, repeats)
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
        self, epoch: int, parts: np.ndarray, pieces: PlacedPieces, lanes: Lanes | None
    ) -> dict[str, Values]:
        windows = self._windows(pieces)
        if len(self._records.used_parts) == 1 or not len(parts):
            part = int(self._records.part_sizes.argmax())
            return self._fetch_part(epoch, part, pieces.record_ids, windows, lanes)
        members, fetched = [], []
        for part, places in enumerate(group_by(parts, len(self._records.parts))):
            if len(places):
                part_windows = {name: window.part(places) for name, window in windows.items()}
                members.append(places)
                fetched.append(self._fetch_part(epoch, part, pieces.record_ids[places], part_windows, lanes))
        return _merge(members, fetched)

    def _windows(self, pieces: PlacedPieces) -> dict[str, Window]:
        """The rows that the pieces cover of each field that is cut."""
        spec = self.spec
        if not self._plan.pieces.long_records or spec.shapes.too_long == "drop":
            return {}
        return {
            field.name: Window(
                first=pieces.starts // field.bin,
                count=round_up(pieces.lengths, field.bin) // field.bin,
                limit=spec.limit // field.bin,
            )
            for field in spec.fields
            if spec.is_aligned(field)
        }

    def _fetch_part(
        self, epoch: int, part: int, ids: np.ndarray, windows: Mapping[str, Window], lanes: Lanes | None
    ) -> dict[str, Values]:
        if lanes is None:
            return self._records.parts[part].fetcher.read(ids, self._names, windows)
        order = self._block_order(lanes, epoch)[part]
        return self._block_fetchers[part].read(ids, self._names, windows, order)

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


def _merge(members: Sequence[np.ndarray], fetched: Sequence[dict[str, Values]]) -> dict[str, Values]:
    """The values of several parts as one, given the places that each part's records have in the result."""
    places = np.concatenate(members)
    buffers = {id(values.buffer): values.buffer for part in fetched for values in part.values()}
    offsets = dict(zip(buffers, np.cumsum([0, *map(len, buffers.values())]).tolist()))
    buffer = np.concatenate([np.zeros(0, np.uint8), *buffers.values()])
    merged = {}
    for name in fetched[0]:
        starts, lengths = np.empty((2, len(places)), np.int64)
        starts[places] = np.concatenate(
            [part[name].starts + offsets[id(part[name].buffer)] for part in fetched]
        )
        lengths[places] = np.concatenate([part[name].lengths for part in fetched])
        merged[name] = Values(buffer, starts, lengths)
    return merged
