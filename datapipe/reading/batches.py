"""`Batches[step]`: the batch of any step, read by the index. Each framework's reader is an adapter of it."""

import math
import os
from collections import defaultdict
from typing import Any, NamedTuple

import numpy as np

from datapipe._core.notices import warn
from datapipe.dataset.fetch.block_fetcher import BlockFetcher
from datapipe.dataset.records import Records, stored_split_of
from datapipe.planning.lanes import Lanes
from datapipe.planning.long_records import crop_starts
from datapipe.planning.plan import Plan, shapes_of
from datapipe.reading.collate import Collator
from datapipe.reading.labels import finish
from datapipe.reading.options import ReadOptions
from datapipe.reading.spec import BatchRules, BatchSpec, warn_of_losses
from datapipe.storage import is_remote

# Large records are copied and checked outside the GIL, so more threads help. With small ones they hinder.
_PARALLEL_RECORD_BYTES = 16 << 10
_MOST_THREADS = 4
# Small batches are read many at a time, since NumPy and tf.data both have a high cost for each call.
_GROUP_BYTES = 12 << 20
_MOST_GROUP_STEPS = 64


class StepGroup(NamedTuple):
    """Steps of one epoch before transforms: the bucket of each, and each bucket's batches stacked in order."""

    epoch: int
    buckets: list[int]
    stacks: dict[int, dict[str, np.ndarray]]


class Batches:
    """One host's batches of some records. It can be pickled, and used in several threads and after a fork.

    Attributes:
        steps: those that the options ask for, or None if they have no end.
        group_steps: how many steps are best read in one call.
        threads: how many such calls are best made at once.
    """

    def __init__(self, records: Records, options: ReadOptions) -> None:
        self.records = records
        self._stored = stored = stored_split_of(records)
        rules = BatchRules.of(stored, options)
        lanes = self._choose_lanes(rules)
        self._plan = plan = Plan(
            stored.lengths,
            rules.batching,
            shuffle=options.shuffle,
            seed=options.seed,
            drop_remainder=options.drop_remainder,
            alignment=rules.alignment,
            lanes=lanes,
            positions=stored.index.positions,
        )
        self.spec = BatchSpec.measure(rules, stored, plan.pieces, plan.members, plan.slots)
        warn_of_losses(plan.pieces, plan.items, plan.batches)
        self.steps_per_epoch = plan.steps_per_epoch
        self.steps = options.steps(plan.steps_per_epoch)
        self._collator = Collator(self.spec, stored.framing)
        self._fetcher = stored.fetcher
        self.threads = 1
        if lanes:
            reads = np.bincount(plan.blocks, minlength=len(lanes.lane_of_block))
            self._fetcher = BlockFetcher(stored.fetcher, lanes, reads, options.host_count)
        elif stored.files.size > _PARALLEL_RECORD_BYTES * len(stored):
            self.threads = min(os.cpu_count() or 1, _MOST_THREADS)
        self.group_steps = self._choose_group_steps()

    def __reduce__(self) -> tuple[Any, ...]:
        return Batches, (self.records, self.spec.options)

    def _choose_lanes(self, rules: BatchRules) -> Lanes | None:
        options, stored = rules.options, self._stored
        if options.shuffle_window is None:
            if is_remote(stored.folder):
                warn(
                    f"{stored.folder} is read with one request for every record, which is slow and costly. "
                    "Pass shuffle_window, such as shuffle_window=4."
                )
            return None
        shard_records = [shard.records for shard in stored.files.shards]
        sizes = [rows for rows, _ in shapes_of(rules.batching)]
        lanes = Lanes(shard_records, stored.files.size, sizes, options.shuffle_window)
        if lanes.count % options.host_count:
            warn(
                f"These batch sizes give {lanes.count} lanes, which {options.host_count} hosts cannot share "
                "evenly, so some blocks are fetched by several hosts. Use batch sizes that are powers of two."
            )
        return lanes

    def _choose_group_steps(self) -> int:
        spec = self.spec
        if is_remote(self._stored.folder) and spec.options.shuffle_window is None:
            return 1  # each record costs a request, so nothing is read before it is needed
        read_bytes = self._stored.files.size // spec.options.host_count // self.steps_per_epoch
        buckets = range(len(spec.rows))
        padded_bytes = sum(array.nbytes for bucket in buckets for array in spec.arrays(bucket).values())
        step_bytes = max(read_bytes, padded_bytes // len(buckets), 1)
        return min(max(_GROUP_BYTES // step_bytes, 1), _MOST_GROUP_STEPS)

    def __getitem__(self, step: int) -> Any:
        """The batch of a step, counted from step 0 of epoch 0."""
        return self.read(range(step, step + 1))[0]

    def read(self, steps: range) -> list[Any]:
        """The batches of some steps of one epoch, with their transforms and labels."""
        group = self.read_group(steps)
        taken = dict.fromkeys(group.stacks, 0)
        batches = []
        for bucket in group.buckets:
            batch = {key: stack[taken[bucket]] for key, stack in group.stacks[bucket].items()}
            taken[bucket] += 1
            batches.append(finish(batch, self.spec, group.epoch))
        return batches

    def group_of(self, step: int) -> int:
        """The number of the group that holds a step. Groups have `group_steps` steps, and end with their epoch."""
        epoch, within = divmod(step, self.steps_per_epoch)
        return epoch * self._groups_per_epoch + within // self.group_steps

    def steps_of(self, group: int) -> range:
        epoch, within = divmod(group, self._groups_per_epoch)
        first = epoch * self.steps_per_epoch + within * self.group_steps
        return range(first, min(first + self.group_steps, (epoch + 1) * self.steps_per_epoch))

    @property
    def _groups_per_epoch(self) -> int:
        return math.ceil(self.steps_per_epoch / self.group_steps)

    def read_group(self, steps: range) -> StepGroup:
        """Some steps of one epoch, in one fetch."""
        options = self.spec.options
        epoch = steps.start // self.steps_per_epoch
        buckets = []
        tables = defaultdict(list)
        for step in steps:
            bucket, table = self._plan.step(step, options.host_index, options.host_count)
            buckets.append(bucket)
            tables[bucket].append(table)
        stacked = {bucket: np.stack(tables[bucket]) for bucket in tables}
        places = {bucket: np.flatnonzero(table >= 0) for bucket, table in stacked.items()}
        pieces = np.concatenate([table.take(places[bucket]) for bucket, table in stacked.items()])
        ids, starts, lengths = self._locate(pieces, epoch)
        frames = self._fetcher.fetch(ids)
        stacks = {}
        first = 0
        for bucket, table in stacked.items():
            part = slice(first, first + len(places[bucket]))
            stacks[bucket] = self._collator.collate(
                bucket, len(table), places[bucket], ids[part], starts[part], lengths[part], frames.part(part)
            )
            first = part.stop
        return StepGroup(epoch, buckets, stacks)

    def _locate(self, chosen: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The record of each piece, and its start and length in it."""
        pieces = self._plan.pieces
        ids, starts = pieces.records(chosen), pieces.starts(chosen)
        lengths = pieces.lengths.take(chosen).astype(np.int64)
        if pieces.mode == "crop":
            excess = self._stored.lengths[ids] - lengths
            starts = crop_starts(ids, excess, epoch, self.spec.options.seed, self.spec.alignment)
        return ids, starts, lengths
