"""The dataset that `torch_batches` gives."""

import secrets
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from datapipe._core.checks import check_int
from datapipe._core.hashing import derive
from datapipe._core.notices import warn
from datapipe.errors import UsageError
from datapipe.reading.adapters.read_ahead import NO_END, ReadAhead
from datapipe.reading.adapters.torch_progress import Progress, Ticket, with_ticket
from datapipe.reading.adapters.torch_tensors import as_tensors
from datapipe.reading.batches import Batches


class _SharedNumber:
    """An attribute of `_Passes` that lies in its shared memory."""

    def __init__(self, place: int) -> None:
        self._place = place

    def __get__(self, passes: "_Passes", owner: type) -> int:
        return int(passes.memory[self._place])

    def __set__(self, passes: "_Passes", value: int) -> None:
        passes.memory[self._place] = value


class _Passes:
    """The steps of the coming `for` loops, or *passes*. Persistent workers see what the main process changes here.

    Attributes:
        resume_step: where passes begin until one of them has been read to its end.
        finished_by: the id of that pass, or 0.
        first_step: where later passes begin.
        progress_key: for the tickets of the batches.
    """

    resume_step = _SharedNumber(0)
    first_step = _SharedNumber(1)
    stop = _SharedNumber(2)
    finished_by = _SharedNumber(3)
    progress_key = _SharedNumber(4)
    workers_have_read = _SharedNumber(5)

    def __init__(self) -> None:
        self.memory = torch.zeros(6, dtype=torch.int64).share_memory_()

    def steps(self, pass_id: int = 0) -> range:
        """A worker may start after another has finished the same pass, so it gives the pass's id."""
        resumes = self.finished_by in (0, pass_id)
        return range(self.resume_step if resumes else self.first_step, self.stop)

    def finish(self, pass_id: int) -> None:
        self.finished_by = self.finished_by or pass_id


class TorchBatches(IterableDataset):
    """What `torch_batches` gives. Worker `w` of `n` reads every `n`-th step, and the loader asks them in turn.

    Attributes:
        steps_per_epoch: the number of batches in every epoch, on every rank.
    """

    def __init__(self, batches: Batches, epochs: int | None) -> None:
        self.steps_per_epoch = batches.steps_per_epoch
        self._batches = batches
        self._epochs = None if epochs is None else check_int("epochs, unless it is None,", epochs)
        self._epoch: int | None = None
        self._start_step = self._resume_step = batches.spec.options.start_step
        self._passes = _Passes()
        self._passes_begun = 0
        # torchdata's StatefulDataLoader saves and restores each worker by itself.
        self._step_in_worker: int | None = None
        self._restored_step_in_worker: int | None = None
        self._plan_passes()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A spawned worker stays tied to the main process. Any other copy stands alone."""
        self.__dict__.update(state)
        if not self._passes.memory.is_shared():
            self._passes = _Passes()
            self._plan_passes()

    def __repr__(self) -> str:
        options = self._batches.spec.options
        return (
            f"<{self.steps_per_epoch:,} batches an epoch for rank {options.host_index} of {options.host_count}, "
            f"of {self._batches.records!r}>"
        )

    def __len__(self) -> int:
        steps = self._passes.steps()
        if steps.stop == NO_END:
            raise TypeError("With epochs=None the batches have no end, and so no length.")
        return len(steps)

    def set_epoch(self, epoch: int) -> None:
        """Makes the following `for` loops give that epoch, which has an order and an augmentation of its own.

        After `load_state_dict` or with `start_step`, the steps that were already done are left out.

        Args:
            epoch: from 0.
        """
        self._epoch = check_int("The epoch", epoch, 0)
        if self._progress.next_step > self._passes.resume_step:
            self._resume_step = 0  # the resumed run is under way
        self._plan_passes()

    def state_dict(self) -> dict[str, Any]:
        """Where the training loop is, in plain values for a checkpoint. It is the same on all ranks.

        `step` counts the batches, from step 0 of epoch 0, up to the last that the loop has used. Those that
        workers have read ahead do not count. `epoch` is what `set_epoch` last got, or None.
        """
        if self._step_in_worker is not None:
            return {"step": self._step_in_worker, "epoch": self._epoch} | self._plan_identity()
        if get_worker_info() is None and self._passes.workers_have_read and not self._progress.has_arrivals:
            warn(
                "No batch of the workers has reached this process as it was made, so the state is that of the "
                "loop's start. If a collate_fn or another dataset rebuilds the batches, do that in transforms "
                "instead, or count the steps yourself and resume with start_step."
            )
        return {"step": self._progress.next_step, "epoch": self._epoch} | self._plan_identity()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next `for` loop go on where `state_dict` was called, with any number of workers and ranks.

        Args:
            state: from `state_dict` of a reader with the same records, batching and seed.
        """
        identity = self._plan_identity()
        if not isinstance(state, Mapping) or not state.keys() >= {"step", "epoch", *identity}:
            raise UsageError(f"This is not what state_dict of torch_batches gives: {state!r}.")
        for key, value in identity.items():
            if state[key] != value:
                raise UsageError(
                    f"The state was saved with {key}={state[key]!r}, and this reader has {value!r}, so its "
                    "batches would differ. Use the same records, batching and seed, or leave the state out and "
                    "call set_epoch."
                )
        step = check_int("The state's step", state["step"], 0)
        if get_worker_info() is None:
            self._epoch, self._resume_step = state["epoch"], step
            self._plan_passes()
        else:
            self._restored_step_in_worker = step

    def _plan_identity(self) -> dict[str, Any]:
        options, shapes = self._batches.spec.options, self._batches.spec.shapes
        return {
            "records": self._batches.records.fingerprint,
            "lengths": list(shapes.lengths),
            "batch_sizes": list(shapes.batch_sizes),
            "steps_per_epoch": self.steps_per_epoch,
            "seed": options.seed,
            "shuffle": bool(options.shuffle),
            "shuffle_window": options.shuffle_window and int(options.shuffle_window),
        }

    def _plan_passes(self) -> None:
        if self._epoch is not None:
            first = self._epoch * self.steps_per_epoch
            stop = first + self.steps_per_epoch
        elif self._epochs is None:
            first, stop = self._start_step, NO_END
        else:
            begun_epochs = -(-self._resume_step // self.steps_per_epoch)
            first, stop = self._start_step, max(self._epochs, begun_epochs) * self.steps_per_epoch
        passes = self._passes
        passes.first_step, passes.resume_step, passes.stop = first, max(first, self._resume_step), stop
        passes.finished_by = passes.workers_have_read = 0
        passes.progress_key = secrets.randbits(63)
        self._progress = Progress(passes.progress_key, passes.resume_step)

    def __iter__(self) -> Iterator[Any]:
        self._passes_begun += 1
        worker = get_worker_info()
        if worker is None:
            steps = self._passes.steps()
            self._progress.next_step = steps.start
            return self._read_here(steps, self._progress)
        # All workers of one loader iterator have one base seed, and persistent ones keep it for many passes.
        pass_id = derive(worker.seed - worker.id, self._passes_begun) >> 1
        steps = self._passes.steps(pass_id)
        share = steps[worker.id :: worker.num_workers]
        if self._restored_step_in_worker is not None:
            share = range(self._restored_step_in_worker, share.stop, share.step)
        self._step_in_worker, self._restored_step_in_worker = share.start, None
        return self._read_in_worker(
            share, Ticket(self._passes.progress_key, pass_id, steps.start, steps.start)
        )

    def _read_here(self, steps: range, progress: Progress) -> Iterator[Any]:
        for step, batch in zip(steps, ReadAhead(self._batches, steps)):
            progress.next_step = step + 1
            yield as_tensors(batch)
        if progress is self._progress:
            self._passes.finish(-1)

    def _read_in_worker(self, steps: range, ticket: Ticket) -> Iterator[Any]:
        passes = self._passes
        for step, batch in zip(steps, ReadAhead(self._batches, steps)):
            if step == steps.start and ticket.key == passes.progress_key:
                passes.workers_have_read = True
            self._step_in_worker = step + steps.step
            yield with_ticket(as_tensors(batch), ticket._replace(step=step))
        if ticket.key == passes.progress_key:
            passes.finish(ticket.pass_id)
