"""A stand-in for the Dataflow service, and the worker that runs what was staged for it."""

import http.server
import json
import sys
from dataclasses import dataclass, field


@dataclass
class MockJob:
    """`request` is the JSON with which the job was submitted."""

    request: dict
    state: str = "RUNNING"
    messages: list = field(default_factory=list)

    @property
    def options(self):
        return self.request["environment"]["sdkPipelineOptions"]["options"]

    def log(self, importance, text):
        self.messages.append({"messageText": text, "messageImportance": f"JOB_MESSAGE_{importance}"})


class Service:
    """Keeps the submitted jobs. `on_poll(job)` may change a job, or give the status with which to refuse."""

    def __init__(self):
        self.jobs = []
        self.on_poll = lambda job: None
        self.cancel_status = 200
        self.flags = []

    def handler(self):
        service = self

        class Handler(http.server.BaseHTTPRequestHandler):
            def do_POST(self):
                service.jobs.append(MockJob(self.body()))
                self.answer({"id": f"job-{len(service.jobs)}", "currentState": "JOB_STATE_RUNNING"})

            def do_GET(self):
                job = self.job()
                if "/messages" in self.path:
                    return self.answer({"jobMessages": job.messages})
                status = service.on_poll(job) or 200
                self.answer({"currentState": f"JOB_STATE_{job.state}"}, status)

            def do_PUT(self):
                if self.body() and service.cancel_status == 200:
                    self.job().state = "CANCELLED"
                self.answer({}, service.cancel_status)

            def job(self):
                name = self.path.partition("?")[0].partition("/jobs/job-")[2].partition("/")[0]
                return service.jobs[int(name) - 1]

            def body(self):
                return json.loads(self.rfile.read(int(self.headers["Content-Length"])))

            def answer(self, body, status=200):
                if status != 200:
                    body = {"error": {"code": status, "message": "Quota exceeded"}}
                self.send_response_only(status)
                self.end_headers()
                self.wfile.write(json.dumps(body).encode())

        return Handler


def run_graph(serialized):
    """Runs a staged graph in this process, and gives Beam's result."""
    from apache_beam.options.pipeline_options import PipelineOptions
    from apache_beam.portability import python_urns
    from apache_beam.portability.api import beam_runner_api_pb2
    from apache_beam.runners.portability.fn_api_runner import FnApiRunner

    pipeline = beam_runner_api_pb2.Pipeline.FromString(serialized)
    for environment in pipeline.components.environments.values():
        environment.urn, environment.payload = python_urns.EMBEDDED_PYTHON, b""
        del environment.dependencies[:]
    return FnApiRunner().run_via_runner_api(pipeline, PipelineOptions([]))


if __name__ == "__main__":
    run_graph(sys.stdin.buffer.read())
