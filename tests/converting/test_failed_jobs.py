"""A job that fails at any of its file operations leaves, after the next call, just the records that were asked for."""

import builtins
import contextlib
import errno
import itertools
import os
import re
import shutil
import tempfile
from pathlib import Path

import pytest

import datapipe
from datapipe import DatapipeError, UsageError
from datapipe.beam_jobs.lock import LOCK
from tests.converting.jobs import stop_before, values_in
from tests.support import contents, write_h5

OLD, NEW, OTHER = [1, 2, 3], [70, 80], [500]


class Killed(BaseException):
    pass


@contextlib.contextmanager
def failing(folder, number, fault):
    """Fails one operation on the files in a folder. After "killed" and "disk gone", all later ones fail too.

    Only "one error" begins at reads too. The other faults would leave there what they leave at the next change.
    """
    counter, hits = itertools.count(), []

    def guarded(function):
        is_counted = fault == "one error" or function.__name__ not in ("open", "listdir")

        def operation(path, *arguments, **options):
            is_down = hits and fault in ("killed", "disk gone")
            if str(path).startswith(str(folder)) and (is_down or (is_counted and next(counter) == number)):
                hits.append(path)
                if fault in ("killed", "interrupted"):
                    raise Killed if fault == "killed" else KeyboardInterrupt
                raise OSError(errno.EIO, "Input/output error", path)
            return function(path, *arguments, **options)

        return operation

    with pytest.MonkeyPatch.context() as patch:
        for name in ("replace", "remove", "listdir", "truncate"):
            patch.setattr(os, name, guarded(getattr(os, name)))
        patch.setattr(builtins, "open", guarded(open))
        yield hits


def seen_in(folder):
    return values_in(folder) if (folder / "manifest.json").exists() else None


@pytest.fixture
def tmp_path(tmp_path):
    """In memory where there is such a place. A disk takes milliseconds to remove each of the thousands of folders."""
    with tempfile.TemporaryDirectory(
        dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else tmp_path
    ) as folder:
        yield Path(folder)


@pytest.fixture
def store(request, tmp_path, without_beam):
    """Stores values by `write`, or by `convert` from a file of their own."""
    files = {values[0]: write_h5(tmp_path / f"{values[0]}.h5", {"y": values}) for values in (OLD, NEW, OTHER)}

    def call(values, folder, **options):
        if request.param == "write":
            return datapipe.write({"y": values}, folder, quiet=True, **options)
        return datapipe.convert(files[values[0]], folder, ["y=y"], quiet=True, **options)

    return call


@pytest.mark.slow
@pytest.mark.parametrize(
    ("store", "fault"),
    [
        *(("write", fault) for fault in ("one error", "disk gone", "interrupted", "killed")),
        *(("convert", fault) for fault in ("one error", "killed")),
    ],
    indirect=["store"],
)
@pytest.mark.parametrize("how", ["first", "append", "overwrite"])
def test_a_job_may_fail_at_each_file_operation(tmp_path, store, how, fault):
    start, out, copy = tmp_path / "start", tmp_path / "out", tmp_path / "copy"
    start.mkdir()
    before = None if how == "first" else OLD
    if before:
        store(OLD, start)
    options = {"overwrite": True} if how == "overwrite" else {"append": True}
    after = OLD + NEW if how == "append" else NEW
    states = set()
    for number in itertools.count():
        shutil.copytree(start, out)
        failed = True
        with (
            failing(out, number, fault) as hits,
            contextlib.suppress(DatapipeError, KeyboardInterrupt, Killed),
        ):
            store(NEW, out, **options)
            failed = False
        if not hits:
            break
        (out / LOCK).unlink(missing_ok=True)  # the kernel would have released it with the process
        seen, is_sealed = seen_in(out), any(out.glob(".*/*/seal.json"))
        assert seen in ([before, None, after] if how == "overwrite" else [before, after]), hits[0]
        assert failed or seen == after, hits[0]

        names = (re.sub("[0-9a-f]{16,}", "", str(path)) for path in out.rglob("*") if path.is_file())
        state = (failed, str(seen), *sorted(names))
        if state not in states:  # many faults leave the same
            states.add(state)
            shutil.copytree(out, copy)
            store(OTHER, copy, append=True)
            # An overwrite that has removed the old dataset can only be finished.
            assert values_in(copy) == (seen or (NEW if before else [])) + OTHER, hits[0]
            assert not list(copy.glob(".*")), hits[0]
            shutil.rmtree(copy)
            # Without its seal, a complete job has only to return.
            if failed and (seen != after or is_sealed or fault in ("one error", "disk gone")):
                with contextlib.suppress(UsageError) if seen == after else contextlib.nullcontext():
                    store(NEW, out, **options)
                assert values_in(out) == after, hits[0]
        shutil.rmtree(out)
    assert values_in(out) == after
    assert number > 25


@pytest.mark.parametrize("store", ["write"], indirect=True)
@pytest.mark.parametrize("options", [{}, {"append": True}, {"overwrite": True}])
def test_a_write_that_fails_at_the_manifest_leaves_the_folder_as_it_was(
    tmp_path, store, monkeypatch, options
):
    out = tmp_path / "out"
    out.mkdir()
    if options:
        store(OLD, out)
    before = contents(out)

    def refusing(function):
        def operation(*paths):
            if paths[-1] == f"{out}/manifest.json":
                raise OSError(errno.ENOSPC, "No space left on device")
            function(*paths)

        return operation

    monkeypatch.setattr(os, "replace", refusing(os.replace))
    monkeypatch.setattr(os, "remove", refusing(os.remove))
    with pytest.raises(DatapipeError, match="No space left"):
        store(NEW, out, **options)
    assert contents(out) == before


@pytest.mark.parametrize("store", ["write"], indirect=True)
def test_equal_records_are_added_again_after_a_call_that_returned(tmp_path, store, monkeypatch):
    def refuse(*_arguments, **_options):
        raise OSError(errno.EIO, "Input/output error")

    with monkeypatch.context() as patch:
        patch.setattr(shutil, "rmtree", refuse)
        assert "working files are left" in store(NEW, tmp_path / "out", append=True)["notes"][-1]
    store(NEW, tmp_path / "out", append=True)
    assert values_in(tmp_path / "out") == NEW + NEW


@pytest.mark.parametrize("store", ["convert"], indirect=True)
@pytest.mark.parametrize("trouble", ["no overwrite", "shard removed"])
def test_a_sealed_overwrite_costs_the_old_dataset_only_if_it_can_and_shall_replace_it(
    tmp_path, store, monkeypatch, trouble
):
    def refuse(_job):
        raise OSError("stopped")

    out = tmp_path / "out"
    store(OLD, out)
    with monkeypatch.context() as patch, pytest.raises(DatapipeError, match="stopped"):
        patch.setattr("datapipe.beam_jobs.stages.commit.swap", refuse)
        store(NEW, out, overwrite=True)
    if trouble == "no overwrite":
        with pytest.raises(UsageError, match="already exists"):
            store(NEW, out)
    else:
        next(out.glob(".*/*/*.tfrecord")).unlink()
        stop_before("Spill", tmp_path / "70.h5", out, overwrite=True)
    assert values_in(out) == OLD
