"""The last steps of every reader, on arrays or tensors: the transforms, and setting labels apart."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from datapipe._core.arrays import Array
from datapipe._core.hashing import REPEAT_KEY
from datapipe.dataset.part import Part
from datapipe.dataset.record_set import RecordSet
from datapipe.dataset.records import open_records
from datapipe.dataset.statistics import Statistics, side_by_side
from datapipe.dataset.windows import windows_in
from datapipe.errors import UsageError
from datapipe.format.manifest import read_manifest
from datapipe.reading.labels import split_labels
from datapipe.reading.spec import ArraySpec, BatchSpec
from datapipe.transforms.base import Batch, ChannelStatistics, Setting, no_statistics
from datapipe.transforms.chain import Chain

_TRAINING_SPLIT = "train"

KnownStatistics: TypeAlias = dict[tuple[tuple[str, ...], str, int], ChannelStatistics]
"""By folders, field and axis. A pickled reader takes them along, so that each worker need not read the field again."""


class Postprocessor:
    """Turns collated batches into what the user gets. Making one checks the transforms and labels.

    The leading built-in transforms run on many batches at once: in `before_padding` those that the kernel does while
    it pads, and in `begin` the others. That takes the rows of several batches of one bucket as one batch.
    Each batch then goes through `complete`.

    Args:
        parts: those of each `dataset_id`, for the transforms that need their training statistics.
        folds: gives the `possible_folds` of the records.
        statistics: those that are known already. Any that it has to work out are added.

    Attributes:
        needs_completing: false if batches are final after `begin`.
    """

    def __init__(
        self,
        spec: BatchSpec,
        parts: Sequence[list[Part]] = (),
        statistics: KnownStatistics | None = None,
        folds: Callable[[], list[str]] = list,
    ) -> None:
        self._spec = spec
        self._options = options = spec.options
        if options.weight is not None and options.weight in self._spec.by_name:
            self._spec.array(options.weight)
        known = {} if statistics is None else statistics
        find = functools.partial(_training_statistics, parts, known) if parts else no_statistics
        has_windows = spec.shapes.too_long == "split"
        setting = Setting(self._spec, statistics=find, folds=folds, windowed=_windowed(parts))
        self._chain = Chain(options.transforms, setting, seed=options.seed, has_windows=has_windows)
        always = bool(options.labels) or REPEAT_KEY in spec.arrays(0)
        self.needs_completing = always or len(self._chain) > self._chain.rowwise_steps

    def __call__(self, batch: Batch, epoch: Array) -> Any:
        """A dict, or with a label `(features, label, weight)`."""
        return self._from_step(0, batch, epoch)

    def before_padding(self, records: Batch, epoch: int) -> Batch:
        """Takes what `collate.unpadded` gives."""
        return self._chain.run(records, epoch, 0, self._chain.unpadded_steps)

    def begin(self, joined: Batch, epoch: int) -> Batch:
        start, stop = self._chain.unpadded_steps, self._chain.rowwise_steps
        return self._chain.run(joined, epoch, start, stop) if start < stop else joined

    def batches_of(self, joined: Batch, count: int, epoch: int) -> list[Any]:
        """The final form of `count` batches, whose rows are as they were collated."""
        joined = self.begin(joined, epoch)
        batches = [joined]
        if count > 1:
            batches = [dict(zip(joined, arrays)) for arrays in zip(*stacked(joined, count).values())]
        if not self._options.static_shapes and not joined["row_mask"].all():
            batches = [_shortened(batch) for batch in batches]
        return [self.complete(batch, epoch) for batch in batches] if self.needs_completing else batches

    def begun_arrays(self, bucket: int) -> dict[str, ArraySpec]:
        """The keys of one batch after `begin`."""
        collated = self._spec.arrays(bucket)
        filler_row = {
            key: np.zeros((1, *shape[1:]), object if dtype == "string" else dtype)
            for key, (shape, dtype) in collated.items()
        }
        rows = collated["record_id"].shape[0]
        return {
            key: ArraySpec(
                (rows, *values.shape[1:]), "string" if values.dtype == object else values.dtype.name
            )
            for key, values in self._chain.run(filler_row, 0, 0, self._chain.rowwise_steps).items()
        }

    def complete(self, batch: Batch, epoch: Array) -> Any:
        """Does to one batch what `begin` has left."""
        return self._from_step(self._chain.rowwise_steps, batch, epoch)

    def _from_step(self, step: int, batch: Batch, epoch: Array) -> Any:
        batch = self._chain.run(batch, epoch, start=step)
        batch.pop(REPEAT_KEY, None)
        return split_labels(batch, self._spec, self._options) if self._options.labels else batch


def stacked(joined: Batch, count: int) -> Batch:
    """The rows of `count` batches, with a first axis that counts those."""
    return {
        key: values.reshape(count, len(values) // count, *values.shape[1:]) for key, values in joined.items()
    }


def _shortened(batch: Batch) -> Batch:
    """Without filler rows. A host with no record keeps one, since it must take its step like the others."""
    is_real = batch["row_mask"]
    if is_real.all():
        return batch
    rows = np.flatnonzero(is_real) if is_real.any() else [0]
    return {key: values[rows] for key, values in batch.items()}


def possible_folds(records: RecordSet) -> list[str]:
    """The datasets whose split `train` may hold records that are held out from these.

    That is so if these have only some of that split, or if they join other splits and leave that one out.
    """
    is_read: dict[tuple[str, str], np.ndarray] = {}  # for each record of a part that is of a training split
    other_splits: dict[str, set[str]] = defaultdict(set)
    for part, is_coming in zip(records.parts, records.masks()):
        if not is_coming.any():
            continue
        if part.name == _TRAINING_SPLIT or len(part.manifest.splits) == 1:
            key = (part.folder, part.fingerprint)
            is_read[key] = is_coming & (not part.is_excerpt) | is_read.get(key, False)
        else:
            other_splits[part.folder].add(part.name)
    trained_on = [folder for folder, _ in is_read]
    wholly_read = [folder for (folder, _), mask in is_read.items() if mask.all()]
    partly_read = [folder for folder in trained_on if folder not in wholly_read]
    return partly_read + [f for f, names in other_splits.items() if len(names) > 1 and f not in trained_on]


def _windowed(parts: Sequence[list[Part]]) -> frozenset[str]:
    all_steps = [windows.steps for windows in map(windows_in, itertools.chain(*parts)) if windows]
    return frozenset(field.name for steps in all_steps for field in steps.schema if steps.has_steps(field))


def _training_statistics(
    parts: Sequence[list[Part]], known: KnownStatistics, name: str, axis: int, remedy: str
) -> list[list[ChannelStatistics]]:
    for part in itertools.chain(*parts):
        if not part.folders_of(name):
            raise UsageError(
                f"{name} was joined to {part}, so no training split has its statistics. {remedy}"
            )
    by_id = [sorted({tuple(part.folders_of(name)) for part in of_id}) for of_id in parts]
    for folders in itertools.chain(*by_id):
        if (folders, name, axis) not in known:
            found = []
            for folder in folders:
                split = _training_split(folder, name, remedy)
                found.append(_statistics(folder, split, open_records(folder, split).fingerprint, name, axis))
            known[folders, name, axis] = side_by_side(found)
    return [[known[folders, name, axis] for folders in of_id] for of_id in by_id]


def _training_split(folder: str, name: str, remedy: str) -> str:
    splits = list(read_manifest(folder).splits)
    if _TRAINING_SPLIT in splits:
        return _TRAINING_SPLIT
    if len(splits) > 1:
        raise UsageError(
            f"{folder} has no split named {_TRAINING_SPLIT} to take the statistics of {name} from, only "
            f"{', '.join(splits)}. {remedy}"
        )
    return splits[0]


@functools.lru_cache(maxsize=64)
def _statistics(folder: str, split: str, fingerprint: str, name: str, axis: int) -> Statistics:
    """Cached, since a job makes several readers. The fingerprint keeps a rewritten dataset from matching."""
    return open_records(folder, split).statistics(name, axis)
