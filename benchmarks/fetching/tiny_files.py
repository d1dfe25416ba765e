"""`datapipe-gen` on many tiny HDF5 files of the delayed S3 server, against only downloading them."""

import io
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

import h5py
import numpy as np

import datapipe
from benchmarks.fetching.epochs import in_turns
from benchmarks.fetching.object_store import BUCKET, THREADS, delayed_bucket
from benchmarks.processes import ratio

_ROWS = 10


def tiny_file(number):
    buffer = io.BytesIO()
    with h5py.File(buffer, "w") as file:
        file["x"] = np.random.default_rng(number).random((_ROWS, 16), np.float32)
        file["y"] = np.full(_ROWS, number)
    return buffer.getvalue()


def download(client, keys):
    with ThreadPoolExecutor(THREADS) as pool:
        assert all(pool.map(lambda key: client.get_object(Bucket=BUCKET, Key=key)["Body"].read(), keys))


def convert(files):
    with tempfile.TemporaryDirectory() as folder:
        command = ["gen", f"s3://{BUCKET}/tiny/*.h5", "-o", folder, "-f", "x=x", "-f", "y=y", "--quiet"]
        subprocess.run([sys.executable, "-m", "datapipe", *command], check=True)
        assert datapipe.open_records(folder).column("y").tolist() == np.arange(files).repeat(_ROWS).tolist()


def measure(files, turns):
    keys = [f"tiny/{number}.h5" for number in range(files)]
    with delayed_bucket() as (uploader, downloader):
        for number, key in enumerate(keys):
            uploader.put_object(Bucket=BUCKET, Key=key, Body=tiny_file(number))
        contestants = {
            f"{THREADS} parallel GETs": partial(download, downloader, keys),
            "datapipe-gen": partial(convert, files),
        }
        seconds = {name: [wall for wall, _ in times] for name, times in in_turns(contestants, turns).items()}
    print(f"\n| {files:,} tiny files, S3 | seconds | times as long as the first |\n|---|--:|---|")
    for name, own in seconds.items():
        print(f"| {name} | {median(own):.1f} | {ratio(own, next(iter(seconds.values())))} |", flush=True)
