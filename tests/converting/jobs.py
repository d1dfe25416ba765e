"""Running a conversion with other stages or limits, and breaking it at a chosen point."""

import contextlib
import errno
import os
from dataclasses import replace

import pytest

import datapipe
from datapipe.beam_jobs.conversion import Conversion
from datapipe.beam_jobs.job import RunOptions, WriteOptions
from datapipe.beam_jobs.stages import STAGES
from datapipe.sources.files.opening import open_files
from datapipe.storage.store import LocalStore

IN_PROCESS = RunOptions(workers=1, quiet=True)


def run_job(
    inputs,
    output,
    fields=("y=y",),
    *,
    running=IN_PROCESS,
    stages=STAGES,
    limits=None,
    **options,
):
    """Like `datapipe.convert`."""
    conversion = Conversion(output, WriteOptions.among(options), running, stages=stages, limits=limits)
    return conversion.run(lambda: open_files(inputs, fields, None))


def around(name, wrapper, stages=STAGES):
    """The stages, with `wrapper(step, job, number)` called in place of each step of the named one."""

    def wrapped(stage):
        return replace(stage, step=lambda job, number: wrapper(stage.step, job, number))

    return [wrapped(stage) if stage.name == name else stage for stage in stages]


def stop_before(name, inputs, output, *arguments, **options):
    """Runs a job until the named stage, whose first step fails. Gives the job."""
    jobs = []

    def fail(_step, job, _number):
        jobs.append(job)
        raise OSError("stopped")

    with pytest.raises(datapipe.DatapipeError, match="stopped"):
        run_job(inputs, output, *arguments, stages=around(name, fail), **options)
    return jobs[0]


@contextlib.contextmanager
def disk_that_fails_after(changes):
    """Lets so many changes to files succeed and fails all later ones, as a crash would."""

    def failing(method):
        def change(store, path, *arguments):
            nonlocal changes
            if method.__name__ == "create" or os.path.exists(path):
                changes -= 1
            if changes < 0:
                raise OSError(errno.ENOSPC, "No space left on device", path)
            return method(store, path, *arguments)

        return change

    with pytest.MonkeyPatch.context() as patch:
        for name in ("create", "move", "delete", "delete_if", "delete_tree"):
            patch.setattr(LocalStore, name, failing(getattr(LocalStore, name)))
        yield


def values_in(folder, split="train", field="y"):
    return datapipe.open_records(folder, split).column(field).tolist()
