"""What the real services do and the emulators do not: refusing, billing, throttling and renaming."""

import http.server
import json
import os
import threading
import time
import tomllib

import pytest
from packaging.requirements import Requirement

import datapipe
from datapipe.storage import store_for
from datapipe.storage.store import CONNECTIONS
from tests.support import ROOT, serving

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    """Google's client otherwise asks about each bucket in the background, and these tests count requests."""
    monkeypatch.setenv("DISABLE_GCS_PYTHON_CLIENT_OTEL_BUCKET_METADATA", "true")


def gcs_error(status, message):
    return status, json.dumps({"error": {"code": status, "message": message}}).encode()


def s3_error(status, code):
    return status, f"<Error><Code>{code}</Code><Message>{code}</Message></Error>".encode()


def fill(cloud, *names):
    store = store_for(cloud.url)
    for name in names:
        store.write(f"{cloud.url}/{name}", name.encode())
    cloud.requests.clear()
    return store


def use_every_request(url):
    store = store_for(url)
    store.write(f"{url}/d/small", b"abc")
    store.write(f"{url}/d/large", bytes(9 << 20))
    assert store.write_if(f"{url}/d/lease", b"1", None)
    store.delete_if(f"{url}/d/lease", store.stat(f"{url}/d/lease").version)
    store.move(f"{url}/d/small", f"{url}/d/a")
    store.move(f"{url}/d/large", f"{url}/d/b")
    assert (store.names(f"{url}/d"), store.read(f"{url}/d/a", 1, 1)) == (["a", "b"], b"b")
    store.delete_tree(f"{url}/d")


def test_one_request_lists_the_files_below_a_prefix_with_their_sizes(cloud):
    store = fill(cloud, "raw/top.h5", "raw/a/one.h5", "raw/a/b/two #é.h5", "rawer.h5")
    files = store.files(f"{cloud.url}/raw/")
    assert len(cloud.requests) == 1
    assert files == {
        f"{cloud.url}/{name}": store.stat(f"{cloud.url}/{name}")
        for name in ("raw/top.h5", "raw/a/one.h5", "raw/a/b/two #é.h5")
    }
    assert list(store.files(f"{cloud.url}/ra", recursive=False)) == [f"{cloud.url}/rawer.h5"]
    assert store.names(cloud.url) == ["raw", "rawer.h5"]


def test_the_marker_of_a_folder_is_no_file(s3):
    store = fill(s3, "raw/", "raw/a/", "raw/a/one.h5")
    assert list(store.files(f"{s3.url}/raw/")) == [f"{s3.url}/raw/a/one.h5"]
    assert store.names(f"{s3.url}/raw") == ["a"]


@pytest.mark.parametrize("place", ["local", "s3"])
def test_only_the_version_that_was_seen_is_deleted(request, tmp_path, place):
    path = f"{tmp_path if place == 'local' else request.getfixturevalue(place).url}/manifest.json"
    store = store_for(path)
    store.write(path, b"old")
    old = store.stat(path).version
    time.sleep(0.02)  # a file's time moves in ticks
    store.write(path, b"new")
    store.delete_if(path, old)
    assert store.read(path) == b"new"
    for version in [store.stat(path).version] * 2:
        store.delete_if(path, version)
    assert store.stat(path) is None


def test_gcs_is_told_which_version_to_delete(gs):
    store = fill(gs, "a")
    gs.intercept = lambda request: "ifGenerationMatch=7" in request.path and gcs_error(412, "Not met")
    store.delete_if(f"{gs.url}/a", "7")
    assert store.read(f"{gs.url}/a") == b"a"


def test_moving_what_is_not_there_says_so(cloud):
    with pytest.raises(FileNotFoundError, match=f"{cloud.url}/a does not exist"):
        store_for(cloud.url).move(f"{cloud.url}/a", f"{cloud.url}/b")


def test_gcs_renames_within_a_bucket_and_leaves_no_deleted_copy(gs):
    store = fill(gs, "a")
    gs.intercept = lambda request: (200, b'{"name": "d/b"}')
    store.move(f"{gs.url}/a", f"{gs.url}/d/b")
    (request,) = gs.requests
    assert (request.method, "/o/a/moveTo/o/d%2Fb" in request.path) == ("POST", True)
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["gcp"]
    (client,) = [need for need in map(Requirement, extra) if need.name == "google-cloud-storage"]
    assert "3.6.0" not in client.specifier  # the last that sends the target's name unquoted


def test_a_slow_upload_to_gcs_goes_in_chunks_and_repeats_only_the_one_that_timed_out(
    gs, monkeypatch, no_backoff
):
    monkeypatch.setattr("datapipe.storage.gcs._UPLOAD_TIMEOUT_SECONDS", 3)
    data = os.urandom(20 << 20)
    repeated = threading.Event()

    def stall_the_second_chunk(request):
        chunks = [sent for sent in gs.requests if sent.method == "PUT"]
        if len(chunks) == 3:
            repeated.set()
        if len(chunks) == 2:
            assert repeated.wait(60)
            return gcs_error(408, "Too late")

    gs.intercept = stall_the_second_chunk
    store_for(gs.url).write(f"{gs.url}/shard", data)
    assert [request.size >> 20 for request in gs.requests if request.method == "PUT"] == [8, 8, 8, 4]
    assert store_for(gs.url).read(f"{gs.url}/shard") == data


def test_a_requester_pays_bucket_of_gcs_needs_a_billing_project(gs, monkeypatch):
    refusal = gcs_error(400, "Bucket is a requester pays bucket but no user project provided.")

    def charge(request):
        continues_upload = "upload_id" in request.path
        return not continues_upload and "userProject=my-lab" not in request.path and refusal

    gs.intercept = charge
    store = store_for(gs.url)
    for request in (store.stat, store.read, store.names):
        with pytest.raises(OSError, match=r"requester pays.*Set DATAPIPE_BILLING_PROJECT"):
            request(f"{gs.url}/a")
    monkeypatch.setenv("DATAPIPE_BILLING_PROJECT", "my-lab")
    use_every_request(gs.url)


def test_a_requester_pays_bucket_of_s3_needs_consent(s3, monkeypatch):
    s3.intercept = lambda request: (
        "x-amz-request-payer" not in request.headers and s3_error(403, "AccessDenied")
    )
    with pytest.raises(OSError, match="set DATAPIPE_S3_REQUESTER_PAYS=1"):
        store_for(s3.url).stat(f"{s3.url}/a")
    monkeypatch.setenv("DATAPIPE_S3_REQUESTER_PAYS", "1")
    use_every_request(s3.url)


@pytest.fixture
def fast_clock(monkeypatch):
    """Pauses take no time, and the clock says that they did."""
    paused = []
    monotonic = time.monotonic
    monkeypatch.setattr(time, "sleep", paused.append)
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(paused))
    return paused


def test_a_bucket_that_throttles_is_given_a_quarter_of_an_hour(cloud, fast_clock):
    store = store_for(cloud.url)
    throttled = gcs_error(429, "Slow down") if cloud.url.startswith("gs") else s3_error(503, "SlowDown")
    for request in (lambda: store.write(f"{cloud.url}/a", b"a"), lambda: store.read(f"{cloud.url}/a")):
        fast_clock.clear()
        cloud.intercept = lambda request: sum(fast_clock) < 300 and throttled
        result = request()
    assert result == b"a"
    cloud.intercept = lambda request: throttled
    with pytest.raises(OSError, match="use fewer workers"):
        store.read(f"{cloud.url}/a")
    assert 300 + 800 < sum(fast_clock) < 300 + 1400


def test_s3_throttles_a_head_without_saying_why(s3, fast_clock):
    store = fill(s3, "abc")
    s3.intercept = lambda request: sum(fast_clock) < 300 and (503, b"")
    assert store.stat(f"{s3.url}/abc").size == 3
    assert sum(fast_clock) >= 300


@pytest.mark.parametrize("name", ["manifest.json", "train.index.npy", "train-00000-of-00001.tfrecord"])
def test_a_file_that_an_overwrite_removes_between_two_requests_is_explained(s3, name):
    datapipe.write({"y": [1, 2]}, f"{s3.url}/out", quiet=True)
    s3.intercept = lambda request: (
        request.method == "GET" and request.path.endswith(name) and s3_error(404, "NoSuchKey")
    )
    with pytest.raises(datapipe.DataError, match=name):
        datapipe.open_records(f"{s3.url}/out")[0]


@pytest.fixture
def gs_with_login(gs, monkeypatch):
    """The emulator, reached by a client that looks for credentials."""
    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", os.environ["STORAGE_EMULATOR_HOST"])
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    monkeypatch.setenv("DATAPIPE_BILLING_PROJECT", gs.url[5:])  # so that the test has a client of its own
    return gs


@pytest.mark.parametrize("content", [None, "{}", "not JSON"])
def test_a_bad_key_file_is_named(gs_with_login, tmp_path, monkeypatch, cli, content):
    if content:
        (tmp_path / "key.json").write_text(content)
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "key.json"))
    status, text = cli("verify", f"{gs_with_login.url}/dataset")
    assert (status, f"GOOGLE_APPLICATION_CREDENTIALS names {tmp_path}/key.json" in text) == (1, True)


def test_an_anonymous_client_says_so_and_looks_for_credentials_again(gs_with_login, monkeypatch):
    import google.auth
    from google.oauth2.credentials import Credentials

    found = []

    def find_credentials(**_):
        if not found:
            raise google.auth.exceptions.DefaultCredentialsError("None were found.")
        return found[0], None

    gs = gs_with_login
    monkeypatch.delenv("GOOGLE_APPLICATION_CREDENTIALS", raising=False)
    monkeypatch.setattr(google.auth, "default", find_credentials)
    store = fill(gs, "a")
    gs.intercept = lambda request: request.headers["Authorization"] != "Bearer t" and gcs_error(401, "Who?")
    with pytest.raises(OSError, match="No credentials were found, so the request was anonymous"):
        store.read(f"{gs.url}/a")
    found.append(Credentials("t"))
    assert store.read(f"{gs.url}/a") == b"a"
    gs.intercept = lambda request: gcs_error(401, "Expired")
    with pytest.raises(OSError, match="expired or were revoked"):
        store.stat(f"{gs.url}/a")


def test_bad_aws_credentials_are_named(s3, monkeypatch):
    s3.intercept = lambda request: s3_error(400, "ExpiredToken")
    with pytest.raises(OSError, match=r"ExpiredToken.*credentials are wrong or have expired"):
        store_for(s3.url).read(f"{s3.url}/a")
    monkeypatch.setenv("AWS_PROFILE", "mistyped")
    with pytest.raises(OSError, match=r"AWS settings or credentials cannot be used: .*\(mistyped\)"):
        store_for(s3.url)


@pytest.mark.parametrize(
    ("scheme", "variable"), [("gs", "STORAGE_EMULATOR_HOST"), ("s3", "AWS_ENDPOINT_URL")]
)
def test_rounds_of_parallel_reads_keep_their_connections(monkeypatch, scheme, variable):
    connections = set()
    whole_round = threading.Barrier(CONNECTIONS)

    class Handler(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.server.socket.listen(CONNECTIONS)
            connections.add(self.client_address)
            whole_round.wait(60)
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\na")

    with serving(Handler) as port:
        monkeypatch.setenv(variable, f"http://127.0.0.1:{port}")
        for name in ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"):
            monkeypatch.setenv(name, "anonymous")
        paths = [f"{scheme}://bucket/a"] * CONNECTIONS
        store = store_for(paths[0])
        for _ in range(3):
            assert store.map(store.read, paths) == [b"a"] * CONNECTIONS
    assert len(connections) == CONNECTIONS
