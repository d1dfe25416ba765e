"""The loader that `torch_batches` gives."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from datapipe._core.checks import check_int
from datapipe._core.hashing import derive
from datapipe._core.notices import warn
from datapipe.dataset.records import Records
from datapipe.errors import UsageError
from datapipe.planning.plan import PLAN_VERSION
from datapipe.reading.batches import Batches
from datapipe.reading.foreign_loaders import SharedLoops, check_loaders, check_uneven_ranks, prefetch_factor
from datapipe.reading.loops import Epoch, ReadAhead, batch_of_step
from datapipe.reading.options import ReadOptions

# PyTorch sends each tensor through a shared file of its own. Up to this size, the pipe is quicker.
_LARGEST_PIPED_BYTES = 64 << 10


@dataclass
class _Progress:
    """The step that one loop needs next."""

    step: int
    is_open: bool = True


@dataclass
class _Share:
    """The steps of the loop that a worker serves, and the one that it gives next."""

    steps: range
    step: int


class _EpochSetter(NamedTuple):
    batches: "TorchBatches"
    options: ReadOptions

    def set_epoch(self, epoch: int) -> None:
        """Without shuffling it does nothing, so that evaluations stay alike."""
        if self.options.epochs != 1:
            raise UsageError(
                f"The trainer counts the epochs itself, and could not resume a loop of epochs={self.options.epochs} "
                "exactly. Leave out epochs, and give the trainer its most epochs or steps."
            )
        if self.options.shuffle:
            self.batches.set_epoch(epoch)


class _NoDatasetError(UsageError, AttributeError):
    """Libraries that only ask whether a loader has a dataset take this for no."""


class TorchBatches(IterableDataset):
    """What `torch_batches` gives: a loader, which is also a dataset for a `DataLoader` with `batch_size=None`.

    Attributes:
        steps_per_epoch: the number of batches in every epoch, on every rank.
    """

    batch_sampler = None  # Lightning expects this of any loader that has a sampler

    def __init__(
        self,
        records: Records,
        options: ReadOptions,
        host: tuple[int | None, int | None],
        workers: int,
        pin_memory: bool,
    ) -> None:
        self._options = options
        self._host = host
        self._workers = check_int("workers", workers, 0)
        self._pin_memory = pin_memory
        index, count = _find_host(*host) or (0, 1)
        self._batches = Batches(records, replace(options, epochs=None, host_index=index, host_count=count))
        self.steps_per_epoch = self._batches.steps_per_epoch
        self._shared = SharedLoops(self.steps_per_epoch, options)
        self._named_epoch: int | None = None
        self._progress: _Progress | None = None
        # The rest serves in the workers of someone else's loader.
        self._prefetch_factor: int | None = None
        self._loops_begun = 0
        self._share: _Share | None = None
        self._restored_share: _Share | None = None

    @property
    def _loops(self) -> SharedLoops:
        self._shared.own()
        return self._shared

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker has neither its loader's stack nor `torch.distributed`, and takes along what they tell."""
        self._check_loaders()
        if _find_host(*self._host):
            self._batches_of_rank()
        return self.__dict__ | {"_prefetch_factor": prefetch_factor()}

    def __repr__(self) -> str:
        options = self._batches.spec.options
        return (
            f"<{self.steps_per_epoch:,} batches an epoch for rank {options.host_index} of {options.host_count}, "
            f"of {self._batches.records!r}>"
        )

    def __len__(self) -> int:
        """That of a whole loop, also if the next one is resumed: Lightning asks only once."""
        return self._loops.whole_length()

    def __getitem__(self, step: int) -> Any:
        return _as_tensors(batch_of_step(self._batches_of_rank(), step))

    @property
    def sampler(self) -> "_EpochSetter":
        """Where Lightning names each epoch."""
        return _EpochSetter(self, self._options)

    @property
    def dataset(self) -> NoReturn:
        """Accelerate asks for this to make a loader of its own, which would start at another epoch."""
        raise _NoDatasetError(
            "torch_batches has no dataset to make another loader of. To resume, use its load_state_dict in place of "
            "skip_first_batches; with Transformers' Trainer, as docs/guides/transformers.md shows."
        )

    def epoch(self, number: int) -> Epoch:
        """The batches of one epoch. It changes neither the state nor what the next loop gives.

        Args:
            number: the epoch, from 0.
        """
        return Epoch.of(self._batches, number, self._read)

    def set_epoch(self, epoch: int) -> None:
        """Makes the next `for` loop give that epoch. Later ones go on from there, an epoch each.

        After `load_state_dict` or with `start_step`, the steps that were already done are left out.

        Args:
            epoch: from 0.
        """
        check_loaders(self, knows_epoch=True)
        self._loops.set_epoch(epoch)
        self._loops.is_with_workers = False
        self._named_epoch, self._progress = int(epoch), None

    def state_dict(self) -> dict[str, Any]:
        """Where the training loop is, in plain values for a checkpoint. It is the same on all ranks.

        `step` counts the batches, from step 0 of epoch 0, up to the last that the loop has got. `epoch` is the one
        to resume in: that of the next batch, or after its last batch the one that `set_epoch` named.
        """
        if get_worker_info() is not None:  # torchdata's StatefulDataLoader saves each worker by itself
            share = self._join_loop()
            place = {"step": share.step, "start": share.steps.start, "stop": share.steps.stop}
            return place | self._batches.identity()
        if self._loops.is_with_workers:
            raise UsageError(
                "A DataLoader's workers read ahead, and it does not say how far the loop has come. Loop over "
                "torch_batches(..., workers=N) itself, whose state is exact."
            )
        step = self._loops.done if self._progress is None else self._progress.step
        epoch = step // self.steps_per_epoch - self._ends_named_epoch(step)
        return {"step": step, "epoch": epoch} | self._batches.identity()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next `for` loop go on where `state_dict` was called, with any number of workers and ranks.

        If an upgrade has changed the order since, the epoch that was under way begins again, and a warning says so.

        Args:
            state: from `state_dict` of a reader with the same records, batching and seed.
        """
        step = self._step_in(state)
        loops = self._loops
        if get_worker_info() is not None:
            self._restored_share = _Share(range(state["start"], state["stop"]), step)
            loops.go_past(self._restored_share.steps, step)
            return
        loops.resume(step)
        if self._ends_named_epoch(step):
            loops.set_epoch(step // self.steps_per_epoch - 1)
        loops.is_with_workers, self._progress = False, None

    def _ends_named_epoch(self, step: int) -> bool:
        return self._named_epoch is not None and step == (self._named_epoch + 1) * self.steps_per_epoch

    def _step_in(self, state: Mapping[str, Any]) -> int:
        """The step of this plan at which a state resumes."""
        if not isinstance(state, Mapping) or not state.keys() >= {"step", "records", "steps_per_epoch"}:
            raise UsageError(f"This is not what state_dict of torch_batches gives: {state!r}.")
        step = check_int("The state's step", state["step"], 0)
        identity = self._batches.identity()
        is_same_plan = state.get("plan") == PLAN_VERSION
        for key in identity if is_same_plan else ("records", "seed"):
            if state.get(key) != identity[key]:
                raise UsageError(
                    f"The state was saved with {key}={state.get(key)!r}, and this reader has {identity[key]!r}, so "
                    "its batches would differ. Use the same records, batching and seed, or leave the state out and "
                    "call set_epoch."
                )
        if is_same_plan:
            return step
        if get_worker_info() is not None:
            raise UsageError(
                "The loader's state was saved under another version of datapipe's plan, whose order may differ. "
                "Leave it out, and call set_epoch."
            )
        epoch, within = divmod(step, state["steps_per_epoch"])
        if within:
            warn(
                f"The state was saved under another version of datapipe's plan, whose order may differ. Epoch {epoch} "
                f"begins again, so the records of its first {within:,} steps come a second time."
            )
        return epoch * self.steps_per_epoch

    def _check_loaders(self) -> None:
        check_loaders(self, knows_epoch=self._named_epoch is not None)

    def _batches_of_rank(self) -> Batches:
        """The reader may have been made before its process became a rank."""
        options = self._batches.spec.options
        host = _find_host(*self._host)
        if host in (None, (0, 1)) and options.host_count > 1:
            return self._batches  # in a spawned worker
        if host is None:
            raise UsageError(
                f"WORLD_SIZE is {os.environ['WORLD_SIZE']!r} and torch.distributed is not initialized, so every rank "
                "would read all records. Call init_process_group first, or pass host_index and host_count."
            )
        if host != (options.host_index, options.host_count):
            self._batches = self._batches.on_host(*host)
        return self._batches

    def __iter__(self) -> Iterator[Any]:
        self._check_loaders()
        if get_worker_info() is None:
            return self._loop()
        self._loops_begun += 1
        self._share, self._restored_share = self._restored_share, None
        return self._loop_in_worker(self._prefetch_factor or prefetch_factor())

    def _loop(self) -> Iterator[Any]:
        """A generator, which begins at its first batch: Lightning makes it before it names the epoch."""
        loops, earlier = self._loops, self._progress
        steps = loops.coming
        loops.is_with_workers = False
        progress = _Progress(steps.start)
        batches, is_look = self._read(steps), bool(steps)
        if steps and (earlier is None or not earlier.is_open):
            self._progress = progress
        try:
            for batch in batches:
                progress.step += 1
                progress.is_open = not is_look and progress.step < steps.stop
                yield batch
                if is_look and loops.coming == steps:
                    self._progress = progress
                is_look = False
                loops.note(steps, progress.step)
            loops.note(steps, steps.stop)
        finally:
            progress.is_open = False
            if is_look and self._progress is progress:
                self._progress = earlier

    def _read(self, steps: range) -> Iterator[Any]:
        batches = self._batches_of_rank()
        if batches.spec.options.host_count > 1 and not self._options.static_shapes:
            check_uneven_ranks()
        if not self._workers and not self._pin_memory:
            return map(_as_tensors, ReadAhead(batches, steps))
        # A generator of its own leaves PyTorch's global one, and so the model's dropout, as it was.
        seed = derive(batches.spec.options.seed, batches.spec.options.host_index, steps.start) >> 1
        loader = DataLoader(
            _Steps(batches, steps),
            batch_size=None,
            num_workers=self._workers,
            collate_fn=_as_tensors if self._pin_memory else _large_as_tensors,
            pin_memory=self._pin_memory,
            generator=torch.Generator().manual_seed(seed),
        )
        return map(_as_tensors, loader)

    def _join_loop(self) -> _Share:
        if self._share is None:
            worker = get_worker_info()
            # All workers of one loop have one base seed, and persistent ones keep it for many loops.
            steps = self._loops.join(worker.id, derive(worker.seed - worker.id, self._loops_begun) >> 1)
            self._share = _Share(steps, steps.start + worker.id)
        return self._share

    def _loop_in_worker(self, prefetch_factor: int) -> Iterator[Any]:
        """Worker `w` of `n` reads every `n`-th step. The loader asks for one when its loop takes one `ahead` before."""
        batches, loops, share = self._batches_of_rank(), self._loops, self._join_loop()
        steps, workers = share.steps, get_worker_info().num_workers
        ahead = prefetch_factor * workers
        # Here a look at one batch asks as much of the workers as a whole loop does.
        if len(steps) + workers - 1 <= ahead:
            options = batches.spec.options
            if options.shuffle and options.host_count > 1 and self._named_epoch is None:
                raise UsageError(
                    f"The DataLoader reads all {len(steps)} batches of this loop ahead, so the ranks cannot agree on "
                    "which loops count. Call set_epoch before each, or loop over torch_batches(..., workers=N) itself."
                )
            loops.note(steps, steps.stop)
        for batch in ReadAhead(batches, range(share.step, steps.stop, workers)):
            loops.is_with_workers = True
            share.step += workers
            yield _as_tensors(batch)
            loops.note(steps, share.step - ahead)


class _Steps(IterableDataset):
    """Some steps as NumPy arrays, of which each worker gives every n-th."""

    def __init__(self, batches: Batches, steps: range) -> None:
        self._batches, self._steps = batches, steps

    def __iter__(self) -> Iterator[Any]:
        worker = get_worker_info()
        steps = self._steps if worker is None else self._steps[worker.id :: worker.num_workers]
        return ReadAhead(self._batches, steps)


def _find_host(rank: int | None, world_size: int | None) -> tuple[int, int] | None:
    """Completes what the user gave. None in a rank that has not joined the others yet."""
    if rank is not None and world_size is not None:
        return rank, world_size
    if world_size == 1:
        return 0, 1
    found_rank, found_size = 0, 1
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        found_rank, found_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    elif os.environ.get("WORLD_SIZE", "1") != "1":
        return None
    return found_rank if rank is None else rank, found_size if world_size is None else world_size


def _as_tensors(batch: Any) -> Any:
    """The batch with a tensor for each array of numbers, without copying."""
    return _map_leaves(_as_tensor, batch)


def _large_as_tensors(batch: Any) -> Any:
    """To go from a worker to the main process."""
    return _map_leaves(
        lambda x: _as_tensor(x) if getattr(x, "nbytes", 0) > _LARGEST_PIPED_BYTES else x, batch
    )


def _map_leaves(function: Callable[[Any], Any], value: Any) -> Any:
    if type(value) is dict:
        return {key: _map_leaves(function, item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(_map_leaves(function, item) for item in value)
    return function(value)


def _as_tensor(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
        # A transform may have left a reversed or read-only view, which PyTorch cannot take.
        return torch.from_numpy(np.require(value, requirements=["C_CONTIGUOUS", "WRITEABLE"]))
    return value
