"""Inputs in a store. The store is a small server of the test's own, which speaks just enough of S3."""

import http.server
import io
import time
import urllib.parse
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from datapipe import DataError, storage
from datapipe.sources import paths
from datapipe.sources.files.opening import open_files
from tests.sources.direct import read
from tests.support import column, serving

pytest.importorskip("boto3")


@pytest.fixture
def bucket(monkeypatch):
    """`objects` by key. A GET for which `refuses(first byte)` is true gets a 403."""
    state = SimpleNamespace(
        objects={}, refuses=lambda first: False, delay=0, flying=[], most_flying=0, count=0
    )

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.flying.append(self)
            state.most_flying, state.count = max(state.most_flying, len(state.flying)), state.count + 1
            time.sleep(state.delay)
            state.flying.pop()
            url = urllib.parse.urlparse(self.path)
            if url.query:
                return self.answer(200, self.listing(dict(urllib.parse.parse_qsl(url.query))))
            data = state.objects.get(url.path.removeprefix("/bucket/"))
            if data is None:
                return self.answer(404, b"")
            first, last = map(int, self.headers.get("Range", f"bytes=0-{len(data)}")[6:].split("-"))
            if self.command == "GET" and state.refuses(first):
                return self.answer(403, b"")
            return self.answer(200, data[first : last + 1])

        do_HEAD = do_GET

        def listing(self, query):
            prefix = query.get("prefix", "")
            keys = [key for key in state.objects if key.startswith(prefix)]
            keys = [key for key in keys if "delimiter" not in query or "/" not in key.removeprefix(prefix)]
            entries = "".join(
                f"<Contents><Key>{k}</Key><Size>1</Size><ETag>1</ETag></Contents>" for k in keys
            )
            return f"<ListBucketResult>{entries}</ListBucketResult>".encode()

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", f'"{time_made}"')
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *_):
            pass

    time_made = time.time_ns()  # so that no block of an earlier test's object is taken from the cache
    with serving(Handler) as port:
        monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_DEFAULT_REGION"):
            monkeypatch.setenv(name, "test")
        yield state


def hdf5_bytes(**datasets):
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file.update(datasets)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("raw/**/*.h5", ["raw/a/b/two.h5", "raw/a/one.h5", "raw/top.h5"]),
        ("raw/**.h5", ["raw/a/b/two.h5", "raw/a/one.h5", "raw/top.h5"]),
        ("raw/*.h5", ["raw/top.h5"]),
        ("raw/*/[!t]??.h5", ["raw/a/one.h5"]),
        ("raw/a/._*", ["raw/a/._one.h5"]),
    ],
)
def test_a_glob_matches_as_on_a_disk(bucket, pattern, expected):
    keys = ["top.h5", "a/one.h5", "a/._one.h5", "a/b/two.h5", ".old/three.h5", "notes.txt"]
    bucket.objects = {f"raw/{key}": b"1" for key in keys} | {"rawer/x.h5": b"1"}
    assert paths.expand([f"s3://bucket/{pattern}"]) == [f"s3://bucket/{key}" for key in expected]


def test_files_are_checked_side_by_side_with_few_requests(bucket):
    bucket.objects = {f"{n}.h5": hdf5_bytes(x=[n]) for n in range(16)}
    bucket.delay = 0.03
    source = open_files("s3://bucket/*.h5", "x=x", None)
    assert bucket.most_flying > 1
    assert bucket.count <= 2 * 16 + 4
    assert [file.count for file in source.inputs] == [1] * 16
    with pytest.raises(DataError, match=r"s3://bucket/16\.h5 does not exist"):
        open_files([f"s3://bucket/{n}.h5" for n in range(17)], "x=x", None)


def test_small_files_are_fetched_side_by_side_and_a_change_meanwhile_is_noticed(bucket):
    bucket.objects = {f"{n}.h5": hdf5_bytes(x=[n]) for n in range(16)}
    source = open_files("s3://bucket/*.h5", "x=x", None)
    storage._cache.clear()  # as in a worker
    bucket.delay, bucket.count, bucket.most_flying = 0.03, 0, 0
    slabs = source.read(0)
    assert [next(slabs).columns["x"].item() for _ in range(16)] == list(range(16))
    assert bucket.count == 16
    assert bucket.most_flying > 1
    bucket.objects["3.h5"] = hdf5_bytes(x=[1, 2, 3])
    with pytest.raises(DataError, match=r"3\.h5 changed or vanished"):
        next(slabs)


@pytest.mark.parametrize("first_refused", [0, 1], ids=["at once", "later"])
@pytest.mark.parametrize("name", ["a.h5", "a.fa"])
def test_a_refused_request_is_never_blamed_on_the_file(bucket, name, first_refused):
    fasta = b"".join(b">%d\n%s\n" % (n, b"ACGT" * 1000) for n in range(100))
    bucket.objects = {"a.h5": hdf5_bytes(name=np.ones((100, 500))), "a.fa": fasta}
    bucket.refuses = lambda first: first >= first_refused
    with pytest.raises(OSError, match=f"s3://bucket/{name}") as error:
        read(f"s3://bucket/{name}", "x=name")
    assert not isinstance(error.value, DataError)
    bucket.refuses = lambda first: False
    assert len(column(read(f"s3://bucket/{name}", "x=name"), "x")) == 100
