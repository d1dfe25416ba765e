"""An epoch from a MinIO server on loopback, with 30 ms added to each request, against plain parallel GETs."""

import contextlib
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.fetching.epochs import batching_for, in_turns, print_rates, read_epoch, shards_of

_DELAY_SECONDS = 0.03
THREADS = 16
_GET_BYTES = 8 << 20  # as the AWS command line has it
BUCKET = "benchmark"


@contextlib.contextmanager
def _server(command, **options):
    """Starts `command(port)`, and gives the port once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with subprocess.Popen(list(map(str, command(port))), stdout=subprocess.DEVNULL, **options) as process:
        try:
            while not _listens(port):
                if process.poll() is not None:
                    raise SystemExit(f"{process.args[0]} did not start.")
                time.sleep(0.1)
            yield port
        finally:
            process.kill()


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def _minio(user, password):
    """Gives two endpoints: its own, and the delayed one."""
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password}
    settings |= {
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }  # it asks no other host, and opens no other port
    proxy = Path(__file__).with_name("delay_proxy.py")
    with tempfile.TemporaryDirectory() as folder:
        start = [
            "minio",
            "server",
            f"{folder}/data",
            "--quiet",
            "--certs-dir",
            f"{folder}/certs",
            "--address",
        ]
        with (
            _server(lambda port: [*start, f"127.0.0.1:{port}"], env=os.environ | settings) as direct,
            _server(lambda port: [sys.executable, proxy, port, direct, _DELAY_SECONDS]) as delayed,
        ):
            yield f"http://127.0.0.1:{direct}", f"http://127.0.0.1:{delayed}"


def _client(endpoint):
    import boto3
    from botocore.config import Config

    config = Config(
        max_pool_connections=THREADS,
        response_checksum_validation="when_required",
        retries={"max_attempts": 8},
    )
    return boto3.Session().client("s3", endpoint_url=endpoint, config=config)


def parallel_gets(client, dataset):
    """Fetches every shard, and does nothing with the bytes."""

    def get(key, start):
        span = f"bytes={start}-{start + _GET_BYTES - 1}"
        return len(client.get_object(Bucket=BUCKET, Key=key, Range=span)["Body"].read())

    sizes = {f"{dataset.name}/{shard.name}": shard.stat().st_size for shard in shards_of(dataset)}
    requests = [(key, start) for key, size in sizes.items() for start in range(0, size, _GET_BYTES)]
    with ThreadPoolExecutor(THREADS) as pool:
        assert sum(pool.map(get, *zip(*requests))) == sum(sizes.values())


def is_available():
    return bool(shutil.which("minio")) and hasattr(os, "splice")


@contextlib.contextmanager
def delayed_bucket():
    """Makes `s3://` mean the delayed server. Gives a client that is not delayed, and one that is."""
    user, password = "benchmark", secrets.token_hex()
    with _minio(user, password) as (direct, delayed):
        settings = {"AWS_ACCESS_KEY_ID": user, "AWS_SECRET_ACCESS_KEY": password, "AWS_SESSION_TOKEN": ""}
        settings |= {
            "AWS_ENDPOINT_URL": delayed,
            "AWS_ENDPOINT_URL_S3": delayed,
            "AWS_DEFAULT_REGION": "us-east-1",
        }
        with mock.patch.dict(os.environ, settings):
            uploader = _client(direct)
            uploader.create_bucket(Bucket=BUCKET)
            yield uploader, _client(delayed)


def measure(datasets, turns):
    with delayed_bucket() as (uploader, downloader):
        for name, dataset in datasets.items():
            for file in dataset.iterdir():
                uploader.upload_file(file, BUCKET, f"{dataset.name}/{file.name}")
            _compare(name, dataset, downloader, turns)


def _compare(name, dataset, client, turns):
    url = f"s3://{BUCKET}/{dataset.name}"
    contestants = {
        f"{THREADS} parallel GETs": partial(parallel_gets, client, dataset),
        "numpy_batches": partial(read_epoch, url, batching_for(name, dataset)),
    }
    in_turns(contestants, 1)  # makes the clients and their connections
    size = sum(shard.stat().st_size for shard in shards_of(dataset))
    print_rates(f"{name}, S3", size, in_turns(contestants, turns))
