"""`Batches[step]`: the batch of any step, read by the index. Each framework's reader is an adapter of it."""

import functools
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from datapipe._core.notices import warn
from datapipe._core.processes import core_count
from datapipe._core.ragged import group_by, ranks_in_runs, round_up
from datapipe._core.shared_memory import SharedMemory
from datapipe.dataset.blocks import BlockOrder, BlockReader, Host
from datapipe.dataset.frames import Fetch, Values, Window
from datapipe.dataset.part import Part, merged
from datapipe.dataset.record_set import RecordSet, batch_layout, check_joinable, fields_without_strand
from datapipe.dataset.records import Records, record_set_of
from datapipe.errors import UsageError
from datapipe.planning import computed
from datapipe.planning.computed import ComputedPlan
from datapipe.planning.lanes import Lanes, why_hosts_share_lanes
from datapipe.planning.pieces import Pieces, crop_starts
from datapipe.planning.plan import PLAN_VERSION, Plan, PlannedSteps
from datapipe.planning.shapes import Shapes
from datapipe.reading.collate import Collated, PlacedPieces, unpadded
from datapipe.reading.labels import features_of_first_row
from datapipe.reading.options import ReadOptions
from datapipe.reading.postprocess import KnownStatistics, Postprocessor, possible_folds, stacked
from datapipe.reading.spec import ArraySpec, BatchSpec, check_losses
from datapipe.storage import is_remote

# Beyond this many, threads mostly wait for the GIL.
_MOST_THREADS = 8
# Small batches are read many at a time, since NumPy and tf.data both have a high cost for each call.
_GROUP_BYTES = 12 << 20
_MOST_GROUP_STEPS = 128
_BOOKKEEPING_BYTES = 256
_REMOTE_WINDOW = 4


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


class StepGroup(NamedTuple):
    """Steps of one epoch that have been read and checked.

    Attributes:
        readers: the reader of each step, as its place in `Batches.specs`.
        collated: the steps of each of those.
    """

    epoch: int
    steps: range
    readers: list[int]
    collated: dict[int, Collated]


class Batches:
    """One host's batches of some records. It can be pickled, and used in several threads and after a fork.

    Parts of a mixture whose rows cannot share a batch are planned apart, and their steps take turns.

    Attributes:
        specs: one for each set of parts that share batches. All have the same keys, dtypes and ranks.
        spec: the first of them.
        postprocessors: one for each spec.
        buckets: every shape that a step can have, as a spec and one of its buckets.
        steps: those that the options ask for, or None if they have no end.
        step_bytes: about how much is read for a step.
        group_steps: how many steps are best read in one call.
        threads: how many such calls are best made at once.
    """

    def __init__(
        self,
        records: Records,
        options: ReadOptions,
        statistics: KnownStatistics | None = None,
        memory: SharedMemory | None = None,
    ) -> None:
        self.records = records
        self._statistics = statistics or {}
        self._memory = memory or SharedMemory()  # for the blocks that its copies in workers all need
        record_set = record_set_of(records)
        if options.fields is None and (fields := fields_without_strand(record_set.used_parts)):
            options = replace(options, fields=fields)
        if options.shuffle_window == "auto":
            # A window would take unshuffled records out of the order of their ids, and mix sorted ones too little.
            suits = options.shuffle and all(part.is_shuffled for part in record_set.used_parts)
            options = replace(options, shuffle_window=window_for_store(records) if suits else None)
        self._members = _sharing_batches(record_set, options)
        sets = [record_set if members is None else record_set.take(members) for members in self._members]
        self._readers = _open_readers(sets, options, self._memory)
        self.specs = [reader.spec for reader in self._readers]
        self.spec = self.specs[0]
        by_id, folds = _parts_by_id(sets), functools.partial(possible_folds, record_set)
        self.postprocessors = [Postprocessor(spec, by_id, self._statistics, folds) for spec in self.specs]
        self.buckets = [(spec, bucket) for spec in self.specs for bucket in range(len(spec.rows))]
        self._reader_of_step, self._step_in_reader = _take_turns([r.steps_per_epoch for r in self._readers])
        self.steps_per_epoch = len(self._reader_of_step)
        self.steps = options.steps(self.steps_per_epoch)

        self.threads = min(core_count(), _MOST_THREADS)
        self.step_bytes = max(reader.step_bytes for reader in self._readers)
        held_bytes = max(1, *(reader.held_bytes for reader in self._readers))
        self.group_steps = min(max(_GROUP_BYTES // held_bytes, 1), _MOST_GROUP_STEPS)
        remote = [folder for part in record_set.used_parts for folder in part.folders if is_remote(folder)]
        if remote and options.shuffle_window is None:
            warn(
                f"{remote[0]} is read with one request for every record, which is slow and costly. "
                "If they may come in about the order in which they are stored, pass shuffle_window=4."
            )
            self.threads = 1
            self.group_steps = 1  # so that nothing is requested long before it is needed

    def __reduce__(self) -> tuple[Any, ...]:
        return Batches, (self.records, self.spec.options, self._statistics, self._memory)

    def identity(self) -> dict[str, Any]:
        """All that the order depends on, in plain values for a saved position."""
        options, shapes = self.spec.options, self.spec.shapes
        return {
            "plan": PLAN_VERSION,
            "records": self.records.fingerprint,
            "lengths": {name: list(lengths) for name, lengths in zip(shapes.fields or [""], shapes.lengths)},
            "limits": list(shapes.limits),
            "batch_sizes": list(shapes.batch_sizes),
            **{name: getattr(shapes, name) for name in ("too_long", "top_up", "gap", "slots")},
            "steps_per_epoch": self.steps_per_epoch,
            "seed": options.seed,
            "shuffle": bool(options.shuffle),
            "shuffle_window": options.window,
        }

    def on_host(self, index: int, count: int) -> "Batches":
        """Another host's share of the same global batches."""
        options = replace(self.spec.options, host_index=index, host_count=count)
        return Batches(self.records, options, self._statistics, self._memory)

    @functools.cached_property
    def begun_arrays(self) -> list[dict[str, ArraySpec]]:
        """For each of `buckets`, the keys of a batch after the leading built-in transforms."""
        return [
            part.begun_arrays(bucket) for part in self.postprocessors for bucket in range(len(self.spec.rows))
        ]

    @functools.cached_property
    def batch_bytes(self) -> int:
        """Of the largest of those."""
        return max(sum(array.nbytes for array in arrays.values()) for arrays in self.begun_arrays)

    def __getitem__(self, step: int) -> Any:
        """The batch of a step, counted from step 0 of epoch 0."""
        return self.finish(self.read_group(range(step, step + 1)), 0, 1)[0]

    def finish(self, group: StepGroup, first: int, stop: int) -> list[Any]:
        """The batches of some consecutive ones of a group's steps, with all their transforms and labels."""
        readers, finished = group.readers[first:stop], {}
        for number in set(readers):
            begin = group.readers[:first].count(number)
            finished[number] = iter(
                self._finish(
                    number, group.collated[number], group.epoch, begin, begin + readers.count(number)
                )
            )
        batches = [next(finished[number]) for number in readers]
        if self.spec.options.labels:
            return list(map(self._with_real_features, batches, group.steps[first:stop]))
        return batches

    def _finish(self, number: int, collated: Collated, epoch: int, first: int, stop: int) -> list[Any]:
        batches_of = self.postprocessors[number].batches_of
        spans = collated.joined(first, stop)
        return [batch for _, count, rows in spans for batch in batches_of(rows, count, epoch)]

    def _collate(self, number: int, fetched: Fetched, epoch: int) -> Collated:
        records = self.postprocessors[number].before_padding(fetched.records, epoch)
        return Collated(self.specs[number], fetched.buckets, fetched.pieces, records, fetched.fetch)

    def _with_real_features(self, batch: Any, step: int) -> Any:
        """On a host that has only filler beside a label, the rows repeat the features of another host's record."""
        features, *labels_and_weights = batch
        if self.spec.options.host_count == 1 or features["record_id"].max() >= 0:
            return batch
        epoch, within = divmod(step, self.steps_per_epoch)
        number = self._reader_of_step[within]
        fetched = self._readers[number].read_any_row(epoch, self._step_in_reader[within])
        if fetched is None:
            return batch
        ((real_features, _, _),) = self._finish(number, self._collate(number, fetched, epoch), epoch, 0, 1)
        return features_of_first_row(features, real_features, self.spec.options), *labels_and_weights

    def read_group(self, steps: range) -> StepGroup:
        """Some steps of one epoch, which may have a stride, in as few fetches as can be."""
        epoch = steps.start // self.steps_per_epoch
        within = np.arange(steps.start, steps.stop, steps.step) - epoch * self.steps_per_epoch
        readers = self._reader_of_step[within]
        collated = {}
        for number in sorted(set(readers.tolist())):
            fetched = self._readers[number].read(
                epoch, self._step_in_reader[within[readers == number]], steps.step
            )
            collated[number] = self._collate(number, fetched, epoch)
        return StepGroup(epoch, steps, readers.tolist(), collated)

    def stacks(self, steps: range) -> tuple[np.ndarray, dict[int, dict[str, np.ndarray]]]:
        """For steps of one epoch: the place in `buckets` of each, and each bucket's batches after `begin`."""
        epoch, first = divmod(steps.start, self.steps_per_epoch)
        within = slice(first, first + len(steps))
        buckets, stacks = np.zeros(len(steps), np.int64), {}
        for number in set(self._reader_of_step[within].tolist()):
            reader, chosen = self._readers[number], self._reader_of_step[within] == number
            own_steps = self._step_in_reader[within][chosen]
            own_buckets, first_bucket = reader.buckets(epoch, own_steps), number * len(self.spec.rows)
            buckets[chosen] = first_bucket + own_buckets
            fetched = reader.read(epoch, own_steps[own_buckets.argsort(kind="stable")])
            for bucket, count, rows in self._collate(number, fetched, epoch).joined(0, len(own_steps)):
                stacks[first_bucket + bucket] = stacked(self.postprocessors[number].begin(rows, epoch), count)
        return buckets, stacks

    def bucket_of(self, step: int) -> int:
        """The place in `buckets` of a step's shape. It reads no record."""
        epoch, within = divmod(step, self.steps_per_epoch)
        number = int(self._reader_of_step[within])
        bucket = int(self._readers[number].buckets(epoch, self._step_in_reader[within]))
        return number * len(self.spec.rows) + bucket

    def indices(self, step: int) -> np.ndarray:
        """Shaped like the step's `record_id`: each record's place among `records`, and -1 on filler."""
        epoch, within = divmod(step, self.steps_per_epoch)
        number = self._reader_of_step[within]
        indices = self._readers[number].indices(epoch, self._step_in_reader[within])
        members = self._members[number]
        return indices if members is None else np.where(indices >= 0, members[indices], -1)


def window_for_store(records: Records) -> int | None:
    """The `shuffle_window` that reads remote records in large blocks, and not with a request for each."""
    folders = [folder for part in record_set_of(records).used_parts for folder in part.folders]
    return _REMOTE_WINDOW if any(map(is_remote, folders)) else None


def _sharing_batches(records: RecordSet, options: ReadOptions) -> list[np.ndarray | None]:
    """The indices of each set of records that can share batches, or None for all. Weight 0 leaves a record out."""
    coming = None
    if records.weights is not None and not records.weights.times.all():
        coming = np.flatnonzero(records.weights.times)
        records = records.take(coming)
    names = list(dict.fromkeys(name for part in records.used_parts for name in part.schema.names))
    if options.fields is not None:
        names = [name for name in names if name in (*options.fields, *options.set_apart)]
    check_joinable(records.used_parts, names)
    parts_by_layout = defaultdict(list)
    for number in np.flatnonzero(records.part_sizes).tolist():
        parts_by_layout[batch_layout(records.parts[number], names)].append(number)
    if len(parts_by_layout) == 1:
        return [coming]
    part_of_record, _ = records.locate()
    members = [np.flatnonzero(np.isin(part_of_record, parts)) for parts in parts_by_layout.values()]
    return [indices if coming is None else coming[indices] for indices in members]


def _open_readers(sets: list[RecordSet], options: ReadOptions, memory: SharedMemory) -> list[PlannedReader]:
    """An error that holds for some parts of a mixture alone says which."""
    readers = []
    for records in sets:
        try:
            readers.append(PlannedReader(records, options, memory))
        except UsageError as error:
            if len(sets) == 1:
                raise
            parts = " and ".join(map(str, records.used_parts))
            raise UsageError(
                f"In {parts}, whose rows share no batch with the other parts: {error}"
            ) from error
    return readers


def _parts_by_id(sets: list[RecordSet]) -> list[list[Part]]:
    """The parts of each `dataset_id`. An id that none of these records has gets one of another."""
    dataset_ids = sets[0].dataset_ids or (0,) * len(sets[0].parts)
    parts: list[list[Part]] = [[] for _ in range(max(dataset_ids) + 1)]
    for records in sets:
        for part in np.flatnonzero(records.part_sizes):
            parts[dataset_ids[part]].append(records.parts[part])
    return [of_id or sets[0].used_parts[:1] for of_id in parts]


def _take_turns(step_counts: list[int]) -> tuple[np.ndarray, np.ndarray]:
    """Spreads each reader's steps evenly over an epoch. Gives the reader of each step, and which of its steps."""
    if len(step_counts) == 1:
        return np.zeros(step_counts[0], np.uint8), np.arange(step_counts[0], dtype=np.int32)
    counts = np.array(step_counts)
    readers = np.repeat(np.arange(len(counts), dtype=np.min_scalar_type(len(counts))), counts)
    steps = ranks_in_runs(counts)
    order = np.argsort((steps + 0.5) / counts[readers], kind="stable")
    return readers[order], steps[order]
