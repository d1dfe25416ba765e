"""`Batches[step]`: the batch of any step, read by the index. Each framework's reader is an adapter of it."""

import functools
from collections import defaultdict
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from datapipe._core.notices import warn
from datapipe._core.processes import core_count
from datapipe._core.ragged import ranks_in_runs
from datapipe._core.shared_memory import SharedMemory
from datapipe.dataset.part import Part
from datapipe.dataset.record_set import RecordSet, batch_layout, check_joinable, fields_without_strand
from datapipe.dataset.records import Records, record_set_of
from datapipe.errors import UsageError
from datapipe.planning.plan import PLAN_VERSION
from datapipe.reading.collate import Collated
from datapipe.reading.labels import features_of_first_row
from datapipe.reading.options import ReadOptions
from datapipe.reading.planned import Fetched, PlannedReader
from datapipe.reading.postprocess import KnownStatistics, Postprocessor, possible_folds, stacked
from datapipe.reading.spec import ArraySpec
from datapipe.storage import is_remote

# Beyond this many, threads mostly wait for the GIL.
_MOST_THREADS = 8
# Small batches are read many at a time, since NumPy and tf.data both have a high cost for each call.
_GROUP_BYTES = 12 << 20
_MOST_GROUP_STEPS = 128
_REMOTE_WINDOW = 4


class StepGroup(NamedTuple):
    """Steps of one epoch that are laid out. Local records are read and checked only when their steps are finished.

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
