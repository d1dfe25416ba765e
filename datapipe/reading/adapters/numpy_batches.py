"""`numpy_batches`: the batches of `load`, with neither TensorFlow nor Beam."""

import itertools
import os
from collections import deque
from collections.abc import Generator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from datapipe.reading.batches import PlannedReader
from datapipe.reading.labels import finish
from datapipe.reading.spec import Batching, ReadOptions, Transforms


def numpy_batches(
    path: str | os.PathLike[str],
    split: str = "train",
    *,
    batching: Batching,
    fields: Sequence[str] | None = None,
    label: str | None = None,
    transforms: Transforms = (),
    shuffle: bool = True,
    shuffle_window: int | None = None,
    seed: int = 0,
    epochs: int | None = 1,
    start_step: int = 0,
    drop_remainder: bool = False,
    host_index: int = 0,
    host_count: int = 1,
) -> "NumpyBatches":
    """The batches of `datapipe.load` as NumPy arrays, read ahead in the background. Text is arrays of bytes."""
    return NumpyBatches(PlannedReader(path, split, ReadOptions.of(locals())))


class NumpyBatches:
    """Each `for` loop starts again from `start_step`; `next` goes through the batches once."""

    def __init__(self, reader: PlannedReader) -> None:
        self._reader = reader
        self.steps_per_epoch = reader.plan.steps_per_epoch
        self._pass: Generator[Any, None, None] | None = None

    def __len__(self) -> int:
        if self._reader.steps is None:
            raise TypeError("With epochs=None the batches have no end, and so no length.")
        return len(self._reader.steps)

    def __iter__(self) -> Generator[Any, None, None]:
        return _read_ahead(self._reader)

    def __next__(self) -> Any:
        self._pass = self._pass or iter(self)
        return next(self._pass)


def _read_ahead(reader: PlannedReader) -> Generator[Any, None, None]:
    def read(number: int) -> list[Any]:
        epoch, buckets, stacks = reader.read(number)
        batches = {bucket: zip(*stack.values()) for bucket, stack in stacks.items()}
        return [finish(dict(zip(stacks[b], next(batches[b]))), reader.form, epoch) for b in buckets]

    groups = iter(reader.groups)
    pool = ThreadPoolExecutor(reader.threads, "datapipe-read")
    try:
        waiting = deque(pool.submit(read, number) for number in itertools.islice(groups, reader.threads + 1))
        while waiting:
            batches = waiting.popleft().result()
            waiting.extend(pool.submit(read, number) for number in itertools.islice(groups, 1))
            yield from batches
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
