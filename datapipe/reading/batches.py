"""The batch of any step, read by the index. `numpy_batches` and `load` only differ in who asks for it."""

import os
import warnings
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from datapipe.dataset.fetch.block_fetcher import BlockFetcher
from datapipe.dataset.records import open_records
from datapipe.planning.lanes import Lanes
from datapipe.planning.long_records import crop_starts
from datapipe.planning.plan import Plan, shapes_of
from datapipe.reading.collate import Assembler
from datapipe.reading.spec import BatchSpec, ReadOptions
from datapipe.storage import is_remote

# Large records are copied and checked outside the GIL, so a second thread helps. With small ones it hinders.
_PARALLEL_RECORD_BYTES = 16 << 10
# Small batches are read many at a time, since NumPy and tf.data both have a high cost for each call.
_GROUP_BYTES, _MOST_GROUP_STEPS = 12 << 20, 64


class Group(NamedTuple):
    """Consecutive steps of one epoch: the bucket of each, and each bucket's batches stacked in order."""

    epoch: int
    buckets: list[int]
    stacks: dict[int, dict[str, np.ndarray]]


class PlannedReader:
    """
    Attributes:
        steps: those that the request asks for, or None if they have no end.
        groups: the numbers of the groups that hold those steps.
        threads: how many groups are best read at once.
    """

    def __init__(self, path: str | os.PathLike[str], split: str, request: ReadOptions) -> None:
        self._records = records = open_records(path, split)
        self.form = form = BatchSpec.of(records, request)
        lanes = self._choose_lanes()
        self.plan = plan = Plan(
            records.lengths,
            form.batching,
            shuffle=request.shuffle,
            seed=request.seed,
            drop_remainder=request.drop_remainder,
            alignment=form.alignment,
            lanes=lanes,
            positions=records._index.positions,
        )
        form.slots = plan.slots
        form.measure(records, plan.pieces, plan.members)
        form.report_starved(plan.items, plan.batches)
        self.steps = request.steps(plan.steps_per_epoch)
        self._assembler = Assembler(form, records._framing)
        self._fetcher = records._fetcher
        large = records._split.size > _PARALLEL_RECORD_BYTES * len(records)
        self.threads = min(os.cpu_count() or 1, 4) if large else 1
        if lanes:
            reads = np.bincount(plan.blocks, minlength=len(lanes.lane_of_block))
            self._fetcher, self.threads = BlockFetcher(self._fetcher, lanes, reads, request.host_count), 1
        # What is read counts, as well as what it is padded to.
        read = records._split.size // request.host_count // plan.steps_per_epoch
        padded = sum(spec.nbytes for bucket in range(len(form.rows)) for spec in form.arrays(bucket).values())
        size = max(read, padded // len(form.rows), 1)
        by_request = is_remote(records._folder) and not lanes
        self._group_steps = 1 if by_request else min(max(_GROUP_BYTES // size, 1), _MOST_GROUP_STEPS)
        self._groups_per_epoch = -(-plan.steps_per_epoch // self._group_steps)
        epoch, step = divmod(request.start_step, plan.steps_per_epoch)
        end = 2**62 if request.epochs is None else request.epochs * self._groups_per_epoch
        self.groups = range(epoch * self._groups_per_epoch + step // self._group_steps, end)

    def __reduce__(self) -> tuple[Any, ...]:
        return PlannedReader, (self._records._folder, self._records._name, self.form.options)

    def _choose_lanes(self) -> Lanes | None:
        request, split, folder = self.form.options, self._records._split, self._records._folder
        if request.shuffle_window is None:
            if is_remote(folder):
                warnings.warn(
                    f"{folder} is read with one request for every record, which is slow and costly. "
                    "Pass shuffle_window, such as shuffle_window=4.",
                    stacklevel=4,
                )
            return None
        sizes = [rows for rows, _ in shapes_of(self.form.batching)]
        lanes = Lanes([shard.records for shard in split.shards], split.size, sizes, request.shuffle_window)
        if lanes.count % request.host_count:
            warnings.warn(
                f"These batch sizes give {lanes.count} lanes, which {request.host_count} hosts cannot share "
                "evenly, so some blocks are fetched by several hosts. Use batch sizes that are powers of two.",
                stacklevel=4,
            )
        return lanes

    def read(self, number: int) -> Group:
        """One of `groups`, before transforms. Safe in several threads."""
        request, per_epoch = self.form.options, self.plan.steps_per_epoch
        epoch, within = divmod(number, self._groups_per_epoch)
        first = epoch * per_epoch + within * self._group_steps
        steps = range(max(first, request.start_step), min(first + self._group_steps, (epoch + 1) * per_epoch))
        planned = [self.plan.step(step, request.host_index, request.host_count) for step in steps]
        tables = defaultdict(list)
        for bucket, table in planned:
            tables[bucket].append(table)
        stacked = {bucket: np.stack(own) for bucket, own in tables.items()}
        places = [np.flatnonzero(table >= 0) for table in stacked.values()]
        chosen = np.concatenate([table.take(own) for table, own in zip(stacked.values(), places)])
        ids, starts, lengths = self._pieces(chosen, epoch)
        frames, stacks, end = self._fetcher.fetch(ids), {}, 0
        for (bucket, table), own in zip(stacked.items(), places):
            part = slice(end, end := end + len(own))
            stacks[bucket] = self._assembler.assemble(
                bucket, len(table), own, ids[part], starts[part], lengths[part], frames.part(part)
            )
        return Group(epoch, [bucket for bucket, _ in planned], stacks)

    def _pieces(self, chosen: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The record of each piece, and its start and length in it."""
        form, pieces = self.form, self.plan.pieces
        ids, starts = pieces.records(chosen), pieces.starts(chosen)
        lengths = pieces.lengths.take(chosen).astype(np.int64)
        if pieces.mode == "crop":
            excess = self._records.lengths[ids] - lengths
            starts = crop_starts(ids, excess, epoch, form.options.seed, form.alignment)
        return ids, starts, lengths
