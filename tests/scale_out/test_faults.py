"""Jobs that are killed, interrupted, repeated or let down by their disk."""

import contextlib
import errno
import itertools
import os
import resource
import shutil
import signal
import subprocess

import h5py
import numpy as np
import psutil
import pytest

import datapipe
from datapipe import DataError, DatapipeError
from datapipe.beam_jobs.job import Limits, RunOptions
from datapipe.beam_jobs.lock import LOCK
from datapipe.sources.source import Source
from datapipe.storage import store_for
from datapipe.storage.store import LocalStore
from tests.converting.jobs import around, disk_that_fails_after, run_job, stop_before, values_in
from tests.support import DATAPIPE, contents, finished_tasks, running, wait_until, write_h5

PIPES = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}


def is_gone(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.slow
@pytest.mark.parametrize(
    ("victim", "how", "status", "message"),
    [
        ("command", signal.SIGKILL, -9, ""),
        ("command", signal.SIGINT, 130, "Interrupted. Finished work is kept"),
        ("workers", signal.SIGKILL, 1, "was killed by SIGKILL. If memory ran out, use fewer --workers"),
    ],
    ids=["killed", "interrupted", "workers killed"],
)
def test_a_broken_job_leaves_no_manifest_and_no_process_and_resumes(
    slow_job, tmp_path, cli, victim, how, status, message
):
    arguments, expected = [*slow_job[0], "-o", tmp_path], slow_job[1]
    with running([*DATAPIPE, *arguments, "--workers", "2"], **PIPES) as job:
        wait_until(lambda: finished_tasks(tmp_path))
        workers = psutil.Process(job.pid).children(recursive=True)
        assert len(workers) == 2
        for process in workers if victim == "workers" else [job]:
            os.kill(process.pid, how)
        text = job.communicate(timeout=60)[0]
    assert (job.returncode, message in text, "Traceback" in text) == (status, True, False), text
    wait_until(lambda: all(map(is_gone, workers)), 10)
    with pytest.raises(DataError, match="has not finished"):
        datapipe.open_records(tmp_path)
    assert "Resuming" in cli(*arguments, "--workers", "1")[1]
    assert contents(tmp_path) == expected


@pytest.fixture
def source(tmp_path, monkeypatch):
    """The numbers to 1000, as a source of several tasks."""
    monkeypatch.setattr(Source, "task_bytes", 30_000)
    return write_h5(tmp_path / "a.h5", {"y": np.arange(1000)})


def test_a_second_job_on_one_folder_is_turned_away(source, tmp_path):
    def intrude(step, job, number):
        with pytest.raises(DatapipeError, match="Another job"):
            datapipe.write({"y": [1]}, job.output, overwrite=True)
        return step(job, number)

    run_job(source, tmp_path / "out", stages=around("Commit", intrude))
    assert values_in(tmp_path / "out") == list(range(1000))


def test_a_job_that_has_lost_its_lock_commits_nothing(source, tmp_path):
    def lose_lock(step, job, number):
        step(job, number)
        (tmp_path / "out" / LOCK).unlink()

    with pytest.raises(DatapipeError, match="lost its lock"):
        run_job(source, tmp_path / "out", stages=around("WriteShards", lose_lock))
    assert not (tmp_path / "out/manifest.json").exists()


def test_a_file_that_cannot_grow_says_to_free_space(source, tmp_path):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)

    def limited(step, job, number):
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
        try:
            return step(job, number)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, before)

    with pytest.raises(DatapipeError, match=r"Free some disk space.*run the same command again"):
        run_job(source, tmp_path / "out", stages=around("WriteShards", limited))
    assert finished_tasks(tmp_path / "out")
    assert run_job(source, tmp_path / "out")["written"] == 1000


@pytest.mark.parametrize("number", [errno.EACCES, errno.EROFS])
def test_a_read_only_folder_is_not_told_to_try_again(source, tmp_path, monkeypatch, cli, number):
    def refuse(path, **_):  # permissions do not bind root, as whom tests often run
        raise OSError(number, os.strerror(number), path)

    monkeypatch.setattr(os, "makedirs", refuse)
    status, text = cli("gen", source, "-o", tmp_path / "out", "-f", "y=y", "--quiet")
    remedy = "Change the permissions, or name a place that you may use."
    assert (status, text) == (1, f"error: {tmp_path}/out: {os.strerror(number)}. {remedy}\n")


def test_a_passing_read_error_blames_no_file_and_discards_no_work(source, tmp_path, monkeypatch):
    out, opening = tmp_path / "out", h5py.File

    def open_or_fail(*arguments, **options):
        if len(finished_tasks(out)) == 3:
            raise OSError(errno.EIO, "Input/output error")
        return opening(*arguments, **options)

    with monkeypatch.context() as patch, pytest.raises(DatapipeError, match="Input/output error") as caught:
        patch.setattr(h5py, "File", open_or_fail)
        run_job(source, out)
    assert not isinstance(caught.value, DataError)
    assert "run the same command again" in str(caught.value)
    finished = finished_tasks(out)
    stop_before("LayOut", source, out)
    assert len(finished_tasks(out)) > len(finished) == 3
    assert finished.items() <= finished_tasks(out).items()


@pytest.mark.slow
def test_a_refused_request_blames_no_file_and_discards_no_work(s3, source, tmp_path):
    out, urls = tmp_path / "out", [f"{s3.url}/{number}.h5" for number in range(2)]
    for url in urls:
        store_for(url).write(url, source.read_bytes())
    s3.intercept = lambda _request: (403, b"") if len(finished_tasks(out)) >= 3 else None
    with pytest.raises(DatapipeError, match=r"credentials.*run the same command again") as caught:
        run_job(urls, out)
    assert not isinstance(caught.value, DataError)
    assert len(finished_tasks(out)) == 3
    s3.intercept = None
    assert run_job(urls, out)["written"] == 2000


def test_a_bad_record_keeps_finished_work_until_the_next_run(tmp_path, monkeypatch, cli):
    monkeypatch.setattr(Source, "task_bytes", 3000)
    source = write_h5(tmp_path / "a.h5", {"s": [b"ACGT"] * 99 + [b"!"]})
    command = ["gen", source, "-o", tmp_path / "out", "-f", "s=s,dna"]
    status, text = cli(*command)
    assert (status, "The work so far is kept in" in text, "to resume" in text) == (1, True, False)
    assert finished_tasks(tmp_path / "out")
    assert cli(*command, "--skip-bad-records")[0] == 0
    assert not list((tmp_path / "out").glob(".*"))


@pytest.mark.slow
def test_wherever_an_overwrite_stops_a_reader_gets_old_new_or_nothing_and_a_rerun_finishes(
    tmp_path, without_beam
):
    old, new = (write_h5(tmp_path / f"{n}.h5", {"y": np.arange(n, n + 9)}) for n in (0, 100))
    run_job(old, tmp_path / "old", num_shards=3)
    run_job(new, tmp_path / "new", num_shards=2)
    (tmp_path / "old/notes.txt").write_text("mine")
    states = []
    for changes in itertools.count():
        out = shutil.copytree(tmp_path / "old", tmp_path / f"out{changes}")
        with disk_that_fails_after(changes), contextlib.suppress(DatapipeError):
            run_job(new, out, num_shards=2, overwrite=True)
            break
        states.append(values_in(out)[0] if (out / "manifest.json").exists() else None)
        run_job(new, out, num_shards=2, overwrite=True)
        assert contents(out) == contents(tmp_path / "new") | {"notes.txt": b"mine"}
    assert [state for state, _ in itertools.groupby(states)] == [0, None, 100]


def test_a_rerun_does_again_nothing_that_was_finished(source, tmp_path):
    stop_before("Commit", source, tmp_path / "out", num_shards=2)
    work = []

    def noting(step, *where):
        work.append(step(*where))

    run_job(
        source, tmp_path / "out", num_shards=2, stages=around("Spill", noting, around("WriteShards", noting))
    )
    assert work == [None] * (5 + 2)
    assert values_in(tmp_path / "out") == list(range(1000))


@pytest.mark.parametrize("change", ["input", "seed"])
def test_changed_inputs_or_settings_are_never_mixed_in(source, tmp_path, capsys, change):
    stop_before("WriteShards", source, tmp_path / "out")
    options = {"seed": 1} if change == "seed" else {}
    if change == "input":
        write_h5(source, {"y": -np.arange(1000)})
    run_job(source, tmp_path / "out", running=RunOptions(), **options)
    assert "Discarding" in capsys.readouterr().out
    run_job(source, tmp_path / "fresh", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_a_change_in_any_linked_file_is_noticed(tmp_path):
    with h5py.File(tmp_path / "all.h5", "w") as file:
        for number in range(40):
            linked = write_h5(tmp_path / f"{number}.h5", {"y": number})
            file[f"g{number}"] = h5py.ExternalLink(linked.name, "/")
    job = (tmp_path / "all.h5", tmp_path / "out", ["y=g*/y"])
    stop_before("WriteShards", *job)
    write_h5(tmp_path / "1.h5", {"y": -7})
    with pytest.raises(DatapipeError, match=r"1\.h5 has changed"):
        run_job(*job)
    run_job(*job)
    assert values_in(tmp_path / "out")[1] == -7


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGTERM])
def test_ctrl_c_or_a_schedulers_signal_is_no_failure(source, tmp_path, monkeypatch, cli, caplog, how):
    monkeypatch.setattr(LocalStore, "move", lambda *_: signal.raise_signal(how))
    status, text = cli("gen", source, "-o", tmp_path / "out", "-f", "y=y", "--quiet")
    assert (status, text) == (
        130,
        "Interrupted. Finished work is kept: run the same command again to resume.\n",
    )
    assert not caplog.records


@pytest.mark.parametrize(("name", "at"), [("runs", 5), ("runs", -3), ("notes", 0), ("done", 0)])
def test_a_damaged_working_file_is_never_blessed_with_new_checksums(source, tmp_path, name, at):
    stop_before("WriteShards", source, tmp_path / "out")
    path = min(tmp_path.glob(f"out/.datapipe-staging/*/scratch/{name}/*"))
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)
    with pytest.raises(DatapipeError, match="start over"):
        run_job(source, tmp_path / "out")
    run_job(source, tmp_path / "out")
    assert values_in(tmp_path / "out") == list(range(1000))


@pytest.mark.slow
@pytest.mark.parametrize(("shuffle", "most_runs"), [(True, 1024), (True, 4), (False, 1024)])
def test_spills_shrink_as_shards_are_written_and_a_rerun_misses_nothing(
    tmp_path, monkeypatch, shuffle, most_runs
):
    source, out = write_h5(tmp_path / "a.h5", {"y": np.arange(400_000).reshape(400, -1)}), tmp_path / "out"
    options = {"num_shards": 4, "shuffle": shuffle, "limits": Limits(most_runs=most_runs)}
    run_job(source, tmp_path / "unbroken", **options)
    monkeypatch.setattr(Source, "task_bytes", 400_000)

    def crash_after_new_shard(step, job, number):
        if step(job, number):
            raise OSError("crash")

    shares = []
    for _ in range(4):
        with pytest.raises(DatapipeError, match="crash"):
            run_job(source, out, stages=around("WriteShards", crash_after_new_shard), **options)
        shares.append(sum(run.stat().st_size for run in out.glob(".*/*/scratch/runs/*")) / 3_200_000)
    assert np.diff(shares) == pytest.approx([-0.25] * 3, abs=0.02)
    assert shares[-1] < 0.2  # their directories
    run_job(source, out, **options)
    assert contents(out) == contents(tmp_path / "unbroken")


def test_an_existing_dataset_and_files_of_others_are_safe(tmp_path, cli):
    source, out = write_h5(tmp_path / "a.h5", {"y": [1, 2], "s": [b"A", b"!"]}), tmp_path / "out"
    run_job(source, out, num_shards=2)
    before = contents(out)
    assert "--overwrite" in cli("gen", source, "-o", out)[1]
    assert cli("gen", source, "-o", out, "-f", "s=s,dna", "--overwrite")[0] == 1
    assert contents(out) == before
    (out / "manifest.json").write_text("{")
    assert cli("gen", source, "-o", out, "--overwrite")[0] == 0
    assert len(list(out.glob("*.tfrecord"))) == 1
    for name in ("manifest.json", "train-00000-of-00001.tfrecord"):
        theirs = tmp_path / name.replace(".", "_")
        theirs.mkdir()
        (theirs / name).write_text("{}")
        assert cli("gen", source, "-o", theirs, "--overwrite")[0] == 2
        assert contents(theirs) == {name: b"{}"}
