"""The batch of any step, read by the index. `numpy_batches` and `load` only differ in who asks for it."""

import os
import warnings
from typing import Any

import numpy as np

from datapipe.inputs.assembling import Assembler
from datapipe.inputs.form import BatchForm, Request
from datapipe.inputs.windows import BlockFetcher
from datapipe.planning.cutting import crop_starts
from datapipe.planning.lanes import Lanes
from datapipe.planning.plan import Plan, shapes_of
from datapipe.records.access import open_records
from datapipe.storage import is_remote

# Large records are copied and checked outside the GIL, so a second thread helps. With small ones it hinders.
_PARALLEL_RECORD_BYTES = 16 << 10


class PlannedReader:
    """
    Attributes:
        steps: those that the request asks for, or None if they have no end.
        threads: how many batches are best read at once.
    """

    def __init__(self, path: str | os.PathLike[str], split: str, request: Request) -> None:
        self._records = records = open_records(path, split)
        self.form = form = BatchForm.of(records, request)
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
            self._fetcher, self.threads = BlockFetcher(records, lanes, reads, request.host_count), 1

    def __reduce__(self) -> tuple[Any, ...]:
        return PlannedReader, (self._records._folder, self._records._name, self.form.request)

    def _choose_lanes(self) -> Lanes | None:
        request, split, folder = self.form.request, self._records._split, self._records._folder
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

    def epoch(self, step: int) -> int:
        return step // self.plan.steps_per_epoch

    def batch(self, step: int) -> dict[str, np.ndarray]:
        """Before transforms. Safe in several threads."""
        form, request, pieces = self.form, self.form.request, self.plan.pieces
        bucket, table = self.plan.step(step, request.host_index, request.host_count)
        table = table.reshape(-1)
        places = (table >= 0).nonzero()[0]
        chosen = table[places]
        ids, starts = pieces.records(chosen), pieces.starts(chosen)
        lengths = pieces.lengths.take(chosen).astype(np.int64)
        if pieces.mode == "crop":
            excess = self._records.lengths[ids] - lengths
            starts = crop_starts(ids, excess, self.epoch(step), request.seed, form.alignment)
        return self._assembler.assemble(bucket, places, ids, starts, lengths, self._fetcher.fetch(ids))
