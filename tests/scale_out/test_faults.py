import contextlib
import errno
import functools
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
from datapipe import DatapipeError
from datapipe.beam_jobs import ptransforms as transforms
from datapipe.beam_jobs.stages import shards
from datapipe.storage.local import LocalStore
from tests.support import DATAPIPE, column, contents, finished_tasks, running, wait_until, write_h5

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
        ("command", signal.SIGINT, 130, "run the same command again"),
        ("worker", signal.SIGKILL, 1, "was killed by SIGKILL"),
        ("runner", signal.SIGKILL, 1, "run the same command again"),
    ],
)
def test_a_broken_job_leaves_no_manifest_and_no_process_and_resumes(
    slow_job, tmp_path, cli, victim, how, status, message
):
    arguments, expected = [*slow_job[0], "-o", tmp_path], slow_job[1]
    with running([*DATAPIPE, *arguments, "--workers", "2"], **PIPES) as job:
        wait_until(lambda: finished_tasks(tmp_path))
        family = psutil.Process(job.pid).children(recursive=True)
        assert len(family) == 3
        os.kill({"command": job, "runner": family[0], "worker": family[-1]}[victim].pid, how)
        text = job.communicate(timeout=60)[0]
    assert job.returncode == status
    assert message in text
    assert "Traceback" not in text
    wait_until(lambda: all(map(is_gone, family)), 10)
    with pytest.raises(datapipe.DataError, match="has not finished"):
        datapipe.open_records(tmp_path)
    assert "Resuming" in cli(*arguments, "--workers", "1")[1]
    assert contents(tmp_path) == expected


@pytest.mark.slow
def test_a_second_job_on_one_folder_is_turned_away(slow_job, tmp_path, cli):
    with running([*DATAPIPE, *slow_job[0], "-o", tmp_path], **PIPES) as first:
        wait_until(lambda: (tmp_path / ".datapipe-staging").exists())
        status, text = cli(
            "gen", write_h5(tmp_path.parent / "other.h5", {"y": [1]}), "-o", tmp_path, "--overwrite"
        )
        assert (status, "Another job" in text) == (1, True)
        assert first.wait(120) == 0
    assert contents(tmp_path) == slow_job[1]


@pytest.mark.slow
def test_a_file_that_cannot_grow_says_to_free_space(slow_job, tmp_path, cli):
    command = [*map(str, [*DATAPIPE, *slow_job[0], "-o", tmp_path, "--workers", "2"])]
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2_000_000,) * 2)  # noqa: E731
    done = subprocess.run(command, text=True, preexec_fn=limit, **PIPES)
    assert (done.returncode, "Free some disk space" in done.stdout) == (1, True), done.stdout
    assert finished_tasks(tmp_path)
    assert cli(*slow_job[0], "-o", tmp_path, "--workers", "1")[0] == 0
    assert contents(tmp_path) == slow_job[1]


@pytest.fixture
def disk(monkeypatch):
    """`disk(n)` lets n more changes to files succeed and fails all later ones, as a crash would."""
    left = [float("inf")]

    def failing(method):
        def change(self, path, *arguments):
            left[0] -= 1
            if left[0] < 0:
                raise OSError(errno.ENOSPC, "No space left on device", path)
            return method(self, path, *arguments)

        return change

    for name in ("create", "move", "delete", "delete_tree"):
        monkeypatch.setattr(LocalStore, name, failing(getattr(LocalStore, name)))
    return lambda changes=float("inf"): left.__setitem__(0, changes)


def gen(source, output, **options):
    return datapipe.convert(source, output, ["y=y"], **{"quiet": True, "num_shards": 2} | options)


@pytest.mark.slow
def test_wherever_an_overwrite_stops_a_reader_gets_old_new_or_nothing_and_a_rerun_finishes(tmp_path, disk):
    old, new = (write_h5(tmp_path / f"{n}.h5", {"y": np.arange(n, n + 9)}) for n in (0, 100))
    gen(old, tmp_path / "old", num_shards=3)
    gen(new, tmp_path / "new")
    (tmp_path / "old/notes.txt").write_text("mine")
    states = []
    for changes in itertools.count():
        out = shutil.copytree(tmp_path / "old", tmp_path / f"out{changes}")
        disk(changes)
        with contextlib.suppress(DatapipeError):
            gen(new, out, overwrite=True)
            break
        disk()
        states.append(
            column(datapipe.open_records(out), "y")[0] if (out / "manifest.json").exists() else None
        )
        gen(new, out, overwrite=True)
        assert contents(out) == contents(tmp_path / "new") | {"notes.txt": b"mine"}
    assert [state for state, _ in itertools.groupby(states)] == [0, None, 100]


@pytest.fixture
def interrupted(tmp_path, monkeypatch):
    """A job that has read its source and written no shard."""
    source = write_h5(tmp_path / "a.h5", {"y": np.arange(9)})
    with monkeypatch.context() as patch, pytest.raises(DatapipeError, match="A worker failed"):
        patch.setattr(transforms, "count_shards", None)
        gen(source, tmp_path / "out")
    return source, tmp_path / "out"


def test_a_rerun_does_not_read_again_what_was_finished(interrupted, monkeypatch):
    monkeypatch.setattr("datapipe.beam_jobs.stages.spill.read_slabs", None)
    assert gen(*interrupted)["written"] == 9


@pytest.mark.parametrize("change", ["input", "seed"])
def test_changed_inputs_or_settings_are_never_mixed_in(interrupted, tmp_path, capsys, change):
    source, out = interrupted
    options = {"seed": 1} if change == "seed" else {}
    if change == "input":
        write_h5(source, {"y": -np.arange(9)})
    gen(source, out, quiet=False, **options)
    assert "Discarding" in capsys.readouterr().out
    gen(source, tmp_path / "fresh", **options)
    assert contents(out) == contents(tmp_path / "fresh")


def test_a_change_in_any_linked_file_is_noticed(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "all.h5", "w") as file:
        for number in range(40):
            file[f"g{number}"] = h5py.ExternalLink(
                write_h5(tmp_path / f"{number}.h5", {"y": number}).name, "/"
            )
    job = functools.partial(datapipe.convert, tmp_path / "all.h5", tmp_path / "out", ["y=g*/y"], quiet=True)
    with monkeypatch.context() as patch, pytest.raises(DatapipeError):
        patch.setattr(transforms, "count_shards", None)
        job()
    write_h5(tmp_path / "1.h5", {"y": -7})
    with pytest.raises(DatapipeError, match=r"1\.h5 has changed"):
        job()
    job()
    assert datapipe.open_records(tmp_path / "out")[1]["y"] == -7


def test_ctrl_c_without_workers_is_no_failure(tmp_path, monkeypatch, cli):
    monkeypatch.setattr(transforms, "count_shards", lambda _: signal.raise_signal(signal.SIGINT))
    status, text = cli("gen", write_h5(tmp_path / "a.h5", {"y": [1]}), "-o", tmp_path / "out")
    assert (status, "Interrupted" in text) == (130, True)


@pytest.mark.parametrize("at", [5, -3])
def test_a_damaged_working_file_is_never_blessed_with_new_checksums(interrupted, at):
    (run,) = interrupted[1].glob(".datapipe-staging/*/scratch/runs/*")
    data = bytearray(run.read_bytes())
    data[at] ^= 1
    run.write_bytes(data)
    with pytest.raises(DatapipeError, match="start over"):
        gen(*interrupted)
    gen(*interrupted)
    assert column(datapipe.open_records(interrupted[1]), "y") == list(range(9))


@pytest.mark.parametrize(("shuffle", "most_runs"), [(True, 1024), (True, 4), (False, 1024)])
def test_spills_shrink_as_shards_are_written_and_a_rerun_misses_nothing(
    tmp_path, monkeypatch, shuffle, most_runs
):
    source, out = write_h5(tmp_path / "a.h5", {"y": np.arange(400_000).reshape(400, -1)}), tmp_path / "out"
    options = {"num_shards": 4, "shuffle": shuffle}
    gen(source, tmp_path / "unbroken", **options)
    monkeypatch.setattr("datapipe.sources.source.Source.task_bytes", 400_000)
    monkeypatch.setattr("datapipe.beam_jobs.stages.layout._MOST_LOCAL_RUNS", most_runs)
    free, shares = shards.free_after_shard, []

    def free_and_crash(*arguments):
        free(*arguments)
        raise OSError("crash")

    monkeypatch.setattr(shards, "free_after_shard", free_and_crash)
    for _ in range(4):
        with pytest.raises(DatapipeError, match="crash"):
            gen(source, out, **options)
        shares.append(sum(run.stat().st_size for run in out.glob(".*/*/scratch/runs/*")) / 3_200_000)
    assert np.diff(shares) == pytest.approx([-0.25] * 3, abs=0.02)
    assert shares[-1] < 0.2  # their directories
    gen(source, out, **options)
    assert contents(out) == contents(tmp_path / "unbroken")


def test_every_step_may_run_twice(tmp_path, monkeypatch):
    source = write_h5(tmp_path / "a.h5", {"y": np.arange(9)})
    gen(source, tmp_path / "once")

    def twice(step):
        return lambda work, *rest: step(work := list(work), *rest) * 0 + step(work, *rest)

    monkeypatch.setattr("datapipe.beam_jobs.stages.spill.exists", lambda _: False)
    monkeypatch.setattr(shards, "exists", lambda _: False)
    monkeypatch.setattr("datapipe.beam_jobs.convert.replace", lambda job, **_: job)  # as on a cluster
    spill, commit, deal = transforms.spill_tasks, transforms.commit, transforms._deal
    monkeypatch.setattr(transforms, "spill_tasks", lambda *task: [*spill(*task), *spill(*task)])
    monkeypatch.setattr(transforms, "lay_out", twice(transforms.lay_out))
    monkeypatch.setattr(transforms, "_deal", lambda *count: deal(*count) * 2)
    monkeypatch.setattr(
        transforms, "commit", lambda job: [commit(job), list(spill(range(1), job)), commit(job)]
    )
    gen(source, tmp_path / "twice")
    assert contents(tmp_path / "twice") == contents(tmp_path / "once")


def test_an_existing_dataset_and_files_of_others_are_safe(tmp_path, cli):
    source, out = write_h5(tmp_path / "a.h5", {"y": [1, 2], "s": [b"A", b"!"]}), tmp_path / "out"
    gen(source, out)
    before = contents(out)
    assert "--overwrite" in cli("gen", source, "-o", out)[1]
    assert cli("gen", source, "-o", out, "-f", "s=s,dna", "--overwrite")[0] == 1
    assert contents(out) == before
    (out / "manifest.json").write_text("{")
    assert cli("gen", source, "-o", out, "--overwrite")[0] == 0
    assert len(list(out.glob("*.tfrecord"))) == 1
    for name in ("manifest.json", "train-00000-of-00001.tfrecord"):
        (theirs := tmp_path / name.replace(".", "_")).mkdir()
        (theirs / name).write_text("{}")
        assert cli("gen", source, "-o", theirs, "--overwrite")[0] == 2
        assert contents(theirs) == {name: b"{}"}
