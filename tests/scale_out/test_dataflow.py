"""Beam's real DataflowRunner, against the storage emulator and a mock of the service."""

import http.server
import json
import subprocess

import h5py
import numpy as np
import pytest

from datapipe.storage import store_for
from tests.environments import clean_environment
from tests.scale_out.test_object_stores import download, records_only, upload
from tests.support import DATAPIPE, contents, convert, serving, write_h5

pytestmark = pytest.mark.slow

WORKER = """
import importlib.util, sys
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.portability import python_urns
from apache_beam.portability.api import beam_runner_api_pb2
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
assert importlib.util.find_spec("tensorflow") is None
pipeline = beam_runner_api_pb2.Pipeline.FromString(sys.stdin.buffer.read())
for environment in pipeline.components.environments.values():
    environment.urn, environment.payload = python_urns.EMBEDDED_PYTHON, b""
    del environment.dependencies[:]
FnApiRunner().run_via_runner_api(pipeline, PipelineOptions([]))
"""


def service(execute):
    """Runs a submitted job with `execute`, which gives the text of its failure, if any."""
    job = {"id": "job-42", "projectId": "p", "location": "r"}
    messages = []

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            failure = execute(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.answer(job | {"currentState": "JOB_STATE_RUNNING"})
            job["currentState"] = "JOB_STATE_FAILED" if failure else "JOB_STATE_DONE"
            error = {
                "messageText": failure,
                "messageImportance": "JOB_MESSAGE_ERROR",
                "time": "2026-01-01T00:00:00Z",
            }
            messages.extend([error] * bool(failure))

        def do_GET(self):
            self.answer({"jobMessages": messages} if "/messages" in self.path else job)

        def answer(self, body):
            self.send_response_only(200)
            self.end_headers()
            self.wfile.write(json.dumps(body).encode())

    return serving(Handler)


def submit(port, *arguments):
    flags = [
        "--runner=dataflow",
        "--project=p",
        "--region=r",
        "--no_auth",
        f"--dataflow_endpoint=http://localhost:{port}",
    ]
    return subprocess.run([*DATAPIPE, "gen", *arguments, *flags], capture_output=True, text=True, timeout=240)


def staged(request, suffix):
    folder = request["environment"]["sdkPipelineOptions"]["options"]["staging_location"]
    (name,) = [name for name in store_for(folder).names(folder) if name.endswith(suffix)]
    return name, store_for(folder).read(f"{folder}/{name}")


def test_the_staged_package_runs_the_staged_graph_in_a_clean_environment(gs, tmp_path):
    source = write_h5(tmp_path / "a.h5", {"y": np.arange(1000), "s": [b"AC"] * 999 + [b"A?"]})
    convert(source, "y=y", num_shards=3)

    def execute(request):
        if not (tmp_path / "worker").exists():
            name, wheel = staged(request, ".whl")
            (tmp_path / name).write_bytes(wheel)
            clean_environment(tmp_path / "worker", tmp_path / name, also=["google-cloud-storage"])
        command = [tmp_path / "worker/bin/python", "-c", WORKER]
        done = subprocess.run(
            command, input=staged(request, "pipeline.pb")[1], cwd=tmp_path, capture_output=True
        )
        return done.returncode and done.stderr.decode()

    url = upload(source, f"{gs.url}/a.h5")
    with service(execute) as port:
        done = submit(port, url, "-o", f"{gs.url}/out", "-f", "y=y", "--num-shards=3")
        assert (done.returncode, "job-42" in done.stdout) == (0, True), done.stderr
        assert records_only(download(f"{gs.url}/out")) == records_only(contents(tmp_path / "dataset"))
        failed = submit(port, url, "-o", f"{gs.url}/bad", "-f", "s=s,dna")
    assert (failed.returncode, "/s row 999: '?' at position 1" in failed.stderr) == (1, True), failed.stderr
    assert "Traceback" not in failed.stderr


def test_the_graph_stays_small_for_a_million_slabs(gs, tmp_path):
    with h5py.File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("x", (10**6, 2**20), "f4", chunks=(1, 2**20))
    sizes = []

    def measure(request):
        sizes.append(len(json.dumps(request)) + len(staged(request, "pipeline.pb")[1]))
        return "out of quota"

    with service(measure) as port:
        done = submit(
            port, upload(tmp_path / "huge.h5", f"{gs.url}/huge.h5"), "-o", f"{gs.url}/out", "-f", "x=x"
        )
    assert (done.returncode, "out of quota" in done.stderr) == (1, True), done.stderr
    assert sizes[0] < 200_000
