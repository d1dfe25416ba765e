import contextlib
import http.client
import http.server
import re
import subprocess
import sys
import threading
import time
import urllib.request
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import h5py
import numpy as np
import pytest

import datapipe
from tests.support import contents, free_port, listens, running, serving, wait_until


class Request(NamedTuple):
    method: str
    path: str
    headers: http.client.HTTPMessage
    size: int


@dataclass
class Emulator:
    """An object store behind a proxy that notes every download, and can fail requests."""

    url: str = ""
    downloads: list = field(default_factory=list)  # (request path, bytes)
    requests: list = field(default_factory=list)
    intercept: Callable | None = None  # given a request, it may answer (status, body) in the store's place
    # Of each kind of request, the next that arrives fails: "before" or "after" the store has carried it out.
    failing: str = ""
    failed: set = field(default_factory=set)
    lock: threading.Lock = field(default_factory=threading.Lock)

    def fetched(self, part):
        bucket = self.url.partition("://")[2]
        return [size for path, size in self.downloads if bucket in path and part in path]

    def fail(self, when):
        self.failing = when
        self.failed.clear()

    def fails_now(self, request):
        path, _, query = request.path.partition("?")
        words = frozenset(re.findall(r"(?:^|&)([^=&]+)", query)), "x-amz-copy-source" in request.headers
        kind = request.command, "rewriteTo" in path, *words
        first = bool(self.failing) and kind not in self.failed
        self.failed.add(kind)
        return first


def proxy(port, emulator):
    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"  # boto3 waits a second for each "100 Continue" that does not come

        def forward(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            request = Request(self.command, self.path, self.headers, len(body))
            emulator.requests.append(request)
            answer = emulator.intercept and emulator.intercept(request)
            if answer:
                return self.answer(answer[0], [("Content-Length", len(answer[1]))], answer[1])
            with emulator.lock:
                fails = emulator.fails_now(self)
                if fails and emulator.failing == "before":
                    return self.send_error(503)
                with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
                    headers = {key: value for key, value in self.headers.items() if key != "Expect"}
                    connection.request(self.command, self.path, body, headers)
                    response = connection.getresponse()
                    data = response.read()
            if fails:
                return self.send_error(503)
            if self.command == "GET" and ("alt=media" in self.path or "?" not in self.path):
                emulator.downloads.append((self.path, len(data)))
            self.answer(response.status, response.getheaders(), data)

        def answer(self, status, headers, data):
            self.send_response_only(status)
            for header in (*headers, ("Connection", "close")):
                self.send_header(*header)
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(data)

        do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward

        def log_message(self, *_):
            pass

    return Handler


@contextlib.contextmanager
def emulated(*command):
    port, emulator = free_port(), Emulator()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with running([sys.executable, "-m", *(word.format(port) for word in command)], **quiet):
        wait_until(lambda: listens(port))
        with serving(proxy(port, emulator)) as address:
            yield emulator, f"http://127.0.0.1:{address}"


@pytest.fixture(scope="session")
def gcs_server():
    with emulated(
        "gcp_storage_emulator", "start", "--host=127.0.0.1", "--port={}", "--in-memory", "-q"
    ) as server:
        yield server


@pytest.fixture(scope="session")
def s3_server():
    with emulated("moto.server", "-H", "127.0.0.1", "-p", "{}") as server:
        yield server


def fresh(emulator, url):
    emulator.url = url
    emulator.fail("")
    emulator.downloads.clear()
    emulator.requests.clear()
    emulator.intercept = None
    return emulator


@pytest.fixture
def gs(gcs_server, monkeypatch):
    (emulator, endpoint), bucket = gcs_server, uuid.uuid4().hex
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", endpoint)
    fresh(emulator, f"gs://{bucket}")
    body, kind = f'{{"name": "{bucket}"}}'.encode(), {"Content-Type": "application/json"}
    urllib.request.urlopen(
        urllib.request.Request(f"{endpoint}/storage/v1/b?project=test", body, kind)
    ).close()
    return emulator


@pytest.fixture
def s3(s3_server, monkeypatch):
    (emulator, endpoint), bucket = s3_server, uuid.uuid4().hex
    for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
        monkeypatch.setenv(name, "anonymous")
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    fresh(emulator, f"s3://{bucket}")
    urllib.request.urlopen(urllib.request.Request(f"{endpoint}/{bucket}", method="PUT")).close()
    return emulator


@pytest.fixture(params=["gs", "s3"])
def cloud(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def no_backoff(monkeypatch):
    sleep = time.sleep
    monkeypatch.setattr(time, "sleep", lambda seconds: sleep(min(seconds, 0.01)))


@pytest.fixture(scope="session")
def slow_job(tmp_path_factory):
    """The arguments of a conversion with several tasks, and its unbroken result."""
    folder = tmp_path_factory.mktemp("slow")
    with h5py.File(folder / "groups.h5", "w") as file:
        for number in range(1500):
            file[f"read_{number}"] = np.arange(number % 500 * 5 + 1)
    datapipe.convert(
        folder / "groups.h5", folder / "unbroken", ["x=read_*"], num_shards=6, workers=1, quiet=True
    )
    return ["gen", folder / "groups.h5", "-f", "x=read_*", "--num-shards", "6"], contents(folder / "unbroken")
