"""`torch_batches` inside someone else's loader: which loaders would spoil its batches, and how workers count loops.

A loader tells its dataset nothing. But it starts the dataset, or the workers that get it, from its own `__iter__`,
so its public settings can be read from the stack.
"""

import inspect
import os
import weakref
from collections.abc import Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, default_collate, get_worker_info

from datapipe.errors import UsageError
from datapipe.reading.loops import Loops
from datapipe.reading.options import ReadOptions

_MOST_WORKERS = 256
_USUAL_PREFETCH_FACTOR = 2


def _looping_frames(function: str = "__iter__") -> Iterator[FrameType]:
    """The calls of that name that led here. A forked worker has those of its parent."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == function:
            yield frame
        frame = frame.f_back


def _loaders() -> list[DataLoader]:
    owners = (frame.f_locals.get("self") for frame in _looping_frames())
    return [owner for owner in owners if isinstance(owner, DataLoader)]


def prefetch_factor() -> int:
    """Of the loader whose workers are being started."""
    return next(
        (loader.prefetch_factor for loader in _loaders() if loader.num_workers), _USUAL_PREFETCH_FACTOR
    )


def check_loaders(dataset: object, knows_epoch: bool) -> None:
    """Refuses the loaders that would lose, repeat or stack batches."""
    of_accelerate = [f for f in _looping_frames() if f.f_globals.get("__name__") == "accelerate.data_loader"]
    kinds = {type(frame.f_locals.get("self")).__name__ for frame in of_accelerate}
    if kinds and not (kinds == {"SkipDataLoader"} and knows_epoch):
        raise UsageError(
            "Accelerate would divide or skip these batches, which are each rank's share already, and so lose "
            "records. Loop over torch_batches itself, which needs no DataLoader and no prepare, and resume it with "
            "load_state_dict. With Transformers' Trainer, return it from get_train_dataloader, as "
            "docs/guides/transformers.md shows."
        )
    for loader in _loaders():
        is_unwrapped = loader.batch_size == 1 and loader.collate_fn is not default_collate
        if loader.dataset is dataset and loader.batch_size is not None and not is_unwrapped:
            raise UsageError(
                f"A DataLoader with batch_size={loader.batch_size} would stack these batches along a new axis. "
                "Loop over torch_batches itself, which takes workers= and pin_memory=, or pass batch_size=None."
            )


def check_uneven_ranks() -> None:
    """For ranks whose last batches differ in size. Transformers' own evaluation would hang or fail on them."""
    if any(
        frame.f_globals.get("__name__") == "transformers.trainer"
        for frame in _looping_frames("evaluation_loop")
    ):
        raise UsageError(
            "The Trainer's own evaluation needs equally many rows on all ranks, and would count any filler. Replace "
            "its evaluate, as docs/guides/transformers.md shows."
        )


class SharedLoops(Loops):
    """The loops of one process and of its loaders' workers, in shared memory.

    Any other process or copy, such as a rank that is forked or spawned with the reader, must call `own` first.
    """

    def __init__(self, steps_per_epoch: int, options: ReadOptions) -> None:
        super().__init__(steps_per_epoch, options)
        self._size = len(self.numbers)
        self._memory = torch.zeros(self._size + 1 + 4 * _MOST_WORKERS, dtype=torch.int64)
        self._memory[: self._size] = torch.from_numpy(self.numbers)
        self._owner: int | None = None
        self.own()

    def own(self) -> None:
        """Gives this process memory of its own, unless it is a worker."""
        if self._owner != os.getpid() and get_worker_info() is None:
            self._memory, self._owner = self._memory.clone().share_memory_(), os.getpid()
            self._view_memory()

    def _view_memory(self) -> None:
        self.numbers, self._flag, rows = np.split(self._memory.numpy(), [self._size, self._size + 1])
        self._joined = rows.reshape(_MOST_WORKERS, 4)
        _all_loops.add(self)

    def __getstate__(self) -> dict[str, Any]:
        self.own()
        return self.__dict__

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _owner=None)
        self._view_memory()

    @property
    def is_with_workers(self) -> bool:
        """Whether workers have given the latest batches, so that nobody knows how many of them were used."""
        return bool(self._flag[0])

    @is_with_workers.setter
    def is_with_workers(self, value: bool) -> None:
        self._flag[0] = value

    def join(self, worker: int, loop_id: int) -> range:
        """The steps of a worker's loop: those that another worker has taken for it, which may have counted since.

        A program that seeds PyTorch before each loop gives all loops one id, so each worker counts its turns with it.
        """
        if worker >= _MOST_WORKERS:
            raise UsageError(
                f"torch_batches serves up to {_MOST_WORKERS} workers of a DataLoader. Use fewer."
            )
        own = self._joined[worker]
        turn = own[1] + 1 if own[0] == loop_id else 1
        steps = self.coming
        same = self._joined[(self._joined[:, :2] == (loop_id, turn)).all(axis=1)]
        if len(same):
            steps = range(*same[0, 2:])
        own[2:] = steps.start, steps.stop  # before the id, by which others find them
        own[:2] = loop_id, turn
        return steps


def _own_all() -> None:
    for loops in list(_all_loops):
        loops.own()


_all_loops: weakref.WeakSet[SharedLoops] = weakref.WeakSet()
os.register_at_fork(before=_own_all)
