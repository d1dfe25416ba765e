"""Beam's real DataflowRunner and Google's client, against the storage emulator and a mock of the service."""

import _thread
import io
import json
import os
import subprocess
import zipfile
from importlib import metadata

import h5py
import numpy as np
import pytest
from packaging import markers

from datapipe import DataError, DatapipeError, UsageError
from datapipe.beam_jobs.job import Limits, RunOptions
from datapipe.beam_jobs.runners.remote import build_wheel
from datapipe.storage import store_for
from tests.converting.jobs import run_job, values_in
from tests.environments import clean_environment
from tests.scale_out import dataflow_mock
from tests.scale_out.test_object_stores import download, records_only, upload
from tests.support import DATAPIPE, contents, convert, serving, write_h5

pytestmark = pytest.mark.slow


@pytest.fixture
def service():
    service = dataflow_mock.Service()
    with serving(service.handler()) as port:
        service.flags = [
            "--project=p",
            "--region=r",
            "--no_auth",
            f"--dataflow_endpoint=http://localhost:{port}",
        ]
        yield service


@pytest.fixture
def submit(gs, service, tmp_path):
    """Converts the numbers to 100 into `out`, on the mock."""
    source = upload(write_h5(tmp_path / "a.h5", {"y": np.arange(100)}), f"{gs.url}/a.h5")

    def submit(*flags, **options):
        running = RunOptions("dataflow", workers=7, beam_options=[*service.flags, *flags])
        return run_job(
            source, f"{gs.url}/out", running=running, limits=Limits(patience_seconds=0.5), **options
        )

    return submit


def staged(job, suffix):
    folder = job.options["staging_location"]
    (name,) = [name for name in store_for(folder).names(folder) if name.endswith(suffix)]
    return name, store_for(folder).read(f"{folder}/{name}")


def finish(job):
    """Does the job's work, and gives Beam's result."""
    result = dataflow_mock.run_graph(staged(job, "pipeline.pb")[1])
    job.state = "DONE"
    return result


def test_the_staged_package_runs_the_staged_graph_in_a_clean_environment(gs, service, tmp_path):
    source = write_h5(tmp_path / "a.h5", {"y": np.arange(1000)})
    convert(source, "y=y", num_shards=3)
    needs = []

    def work_elsewhere(job):
        name, wheel = staged(job, ".whl")
        (tmp_path / name).write_bytes(wheel)
        with zipfile.ZipFile(io.BytesIO(wheel)) as archive:
            (path,) = [path for path in archive.namelist() if path.endswith("METADATA")]
            needs.extend(archive.read(path).decode().splitlines())
        programs = clean_environment(
            tmp_path / "worker", tmp_path / name, also=["google-cloud-storage", "boto3"]
        )
        command = [programs / "python", "-I", dataflow_mock.__file__]
        done = subprocess.run(command, input=staged(job, "pipeline.pb")[1], capture_output=True)
        job.log("ERROR", done.stderr.decode())
        job.state = "FAILED" if done.returncode else "DONE"

    service.on_poll = lambda job: job.state == "RUNNING" and work_elsewhere(job)
    arguments = [upload(source, f"{gs.url}/a.h5"), "-o", f"{gs.url}/out", "-f", "y=y", "--num-shards=3"]
    command = [*DATAPIPE, "gen", *arguments, "--runner=dataflow", *service.flags]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "job-1 is submitted" in done.stdout) == (0, True), done.stderr
    assert records_only(download(f"{gs.url}/out")) == records_only(contents(tmp_path / "dataset"))
    for name in ("h5py", "numpy", "apache-beam"):
        assert f"Requires-Dist: {name}=={metadata.version(name)}" in needs
    assert not any("tensorflow" in line for line in needs)


def test_workers_get_pybigtools_on_a_python_where_only_an_extra_brings_it(tmp_path, monkeypatch):
    newer = markers.default_environment() | {"python_version": "3.14", "python_full_version": "3.14.0"}
    monkeypatch.setattr(markers, "default_environment", lambda: dict(newer))
    with zipfile.ZipFile(build_wheel(tmp_path)) as wheel:
        (path,) = [path for path in wheel.namelist() if path.endswith("METADATA")]
        needs = wheel.read(path).decode().splitlines()
    for name in ("pybigtools", "google-cloud-storage", "boto3", "apache-beam"):
        assert needs.count(f"Requires-Dist: {name}=={metadata.version(name)}") == 1


def test_a_job_has_counters_billing_settings_and_its_warnings_shown(gs, service, submit, capsys, monkeypatch):
    monkeypatch.setenv("DATAPIPE_BILLING_PROJECT", "payer")
    results = []

    def work(job):
        del os.environ["DATAPIPE_BILLING_PROJECT"]  # a worker has its own environment
        job.log("WARNING", "The quota of addresses is used up.")
        results.append(finish(job))

    service.on_poll = work
    size = submit("--num_workers=3")["splits"]["train"]["bytes"]
    (job,), (result,) = service.jobs, results
    assert (job.options["num_workers"], job.options["max_num_workers"]) == (3, 7)
    counters = {
        counter.key.metric.name: counter.committed for counter in result.metrics().query()["counters"]
    }
    assert counters == {
        "records_read": 100,
        "records_written": 100,
        "bytes_read": size,
        "bytes_written": size,
    }
    assert os.environ["DATAPIPE_BILLING_PROJECT"] == "payer"
    assert "Dataflow warns: The quota of addresses is used up." in capsys.readouterr().out


def test_a_bad_record_on_a_worker_comes_back_as_its_message(gs, service, tmp_path):
    def fail(job):
        with pytest.raises(Exception) as caught:
            finish(job)
        job.log("ERROR", f"Traceback (most recent call last):\n{caught.value}")
        job.log("ERROR", "Workflow failed. Causes: a work item has failed 4 times.")
        job.state = "FAILED"

    service.on_poll = fail
    source = upload(write_h5(tmp_path / "a.h5", {"y": [b"AC", b"A?"]}), f"{gs.url}/a.h5")
    with pytest.raises(DataError, match=r"^gs://.*row 1: '\?' at position 1.*--skip-bad-records.$"):
        run_job(
            source, f"{gs.url}/out", ["y=y,dna"], running=RunOptions("dataflow", beam_options=service.flags)
        )


def test_a_refused_poll_is_repeated(gs, service, submit):
    refusals = [429, 401]

    def refuse_then_finish(job):
        if refusals:
            return refusals.pop()
        finish(job)

    service.on_poll = refuse_then_finish
    assert submit()["written"] == 100


def test_a_job_that_is_out_of_sight_is_followed_again_and_never_doubled(gs, service, submit, capsys):
    service.on_poll = lambda job: 429
    with pytest.raises(
        DatapipeError, match=r"Lost sight of Dataflow job job-1.*gcloud dataflow jobs cancel job-1"
    ):
        submit()
    with pytest.raises(DatapipeError, match="does not say whether job job-1 still writes"):
        submit()
    service.on_poll = lambda job: None
    with pytest.raises(DatapipeError, match=r"Another job is writing.*job-1, with other inputs or settings"):
        submit(seed=1)
    polls = []

    def finish_soon(job):
        polls.append(job)
        if len(polls) == 3:
            finish(job)

    service.on_poll = finish_soon
    assert submit()["written"] == 100
    assert "job-1 is still running" in capsys.readouterr().out
    assert len(service.jobs) == 1
    assert values_in(f"{gs.url}/out") == list(range(100))


def test_a_job_that_ended_unwatched_is_only_reported(gs, service, submit):
    service.on_poll = lambda job: 403
    with pytest.raises(DatapipeError, match="Lost sight"):
        submit()
    finish(service.jobs[0])
    service.on_poll = lambda job: None
    assert submit()["written"] == 100
    assert len(service.jobs) == 1
    assert not [name for name in store_for(gs.url).names(f"{gs.url}/out") if name.startswith(".")]


def test_ctrl_c_cancels_the_job_or_says_that_it_could_not(service, submit):
    def interrupt_once(_job):
        service.on_poll = lambda job: None
        _thread.interrupt_main()

    service.on_poll = interrupt_once
    with pytest.raises(KeyboardInterrupt):
        submit()
    assert service.jobs[0].state == "CANCELLED"
    service.on_poll = lambda job: None if job is service.jobs[0] else interrupt_once(job)
    service.cancel_status = 403
    with pytest.raises(DatapipeError, match="job-2 could not be cancelled, and goes on"):
        submit()
    assert service.jobs[0].request["name"] == service.jobs[1].request["name"]


def test_the_graph_stays_small_for_a_million_slabs(gs, service, tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("y", (10**6, 2**20), "f4", chunks=(1, 2**20), fillvalue=float("nan"))[0] = 1

    def refuse(job):
        job.log("ERROR", "out of quota")
        job.state = "FAILED"

    service.on_poll = refuse
    source = upload(tmp_path / "huge.h5", f"{gs.url}/huge.h5")
    with pytest.raises(DatapipeError, match="out of quota"):
        run_job(source, f"{gs.url}/out", running=RunOptions("dataflow", beam_options=service.flags))
    (job,) = service.jobs
    assert len(json.dumps(job.request)) + len(staged(job, "pipeline.pb")[1]) < 200_000


def test_a_dry_run_and_a_local_input_submit_nothing(gs, service, submit, tmp_path):
    assert submit("--dry_run=True") == {"path": f"{gs.url}/out"}
    with pytest.raises(UsageError, match="cannot reach"):
        run_job(
            tmp_path / "a.h5", f"{gs.url}/out", running=RunOptions("dataflow", beam_options=service.flags)
        )
    assert not service.jobs
