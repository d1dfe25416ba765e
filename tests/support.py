"""What several test files need: making sources, and looking at batches."""

import contextlib
import http.server
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import h5py
import numpy as np

import datapipe

ROOT = Path(__file__).resolve().parents[1]
DATAPIPE = [sys.executable, "-m", "datapipe"]


def write_h5(path, datasets, **options):
    """Lists of bytes become text, and lists of arrays variable-length datasets."""
    with h5py.File(path, "w") as file:
        for name, values in datasets.items():
            if isinstance(values, list) and isinstance(values[0], bytes | str):
                file.create_dataset(name, data=values, dtype=h5py.string_dtype(), **options)
            elif isinstance(values, list) and isinstance(values[0], np.ndarray):
                dataset = file.create_dataset(
                    name, (len(values),), h5py.vlen_dtype(values[0].dtype), **options
                )
                for row, value in enumerate(values):
                    dataset[row] = value
            else:
                file.create_dataset(name, data=values, **options if np.ndim(values) else {})
    return path


def random_reads(count, seed=0):
    random = np.random.default_rng(seed)
    lengths = (random.lognormal(np.log(8), 0.7, count).clip(1, 50).astype(int) * 4).tolist()
    return {
        "x": [random.choice(list(b"ACGTN"), n).astype(np.uint8).tobytes() for n in lengths],
        "y": random.integers(0, 3, count),
        "per_base": [random.integers(1, 100, n).astype(np.int16) for n in lengths],
        "binned": [random.random(n // 4).astype(np.float32) + 1 for n in lengths],
        "own": [random.integers(1, 9, random.integers(2, n // 4 + 3)).astype(np.int32) for n in lengths],
        "name": [f"read {row} é".encode() for row in range(count)],
    }


def ids_of(text):
    return np.array(["-ACGTN".index(letter) for letter in text.decode().upper().replace("U", "T")], np.uint8)


def convert(source, *fields, split="train", **options):
    """Converts into a folder beside the source, and opens the result."""
    first = Path(source[0] if isinstance(source, list) else source)
    output = first.with_name("dataset")
    datapipe.convert(source, output, list(fields), quiet=True, overwrite=True, **options)
    return datapipe.open_records(output, split)


def column(records, name):
    return [record[name] for record in records]


def assert_rows_equal(actual, expected):
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected):
        np.testing.assert_array_equal(got, wanted)


def contents(folder):
    return {path.name: path.read_bytes() if path.is_file() else None for path in Path(folder).iterdir()}


def as_numpy(batches):
    return [{key: np.asarray(value) for key, value in batch.items()} for batch in batches]


def real_ids(batches):
    ids = np.concatenate([np.asarray(batch["record_id"]).ravel() for batch in batches])
    return ids[ids >= 0].tolist()


def assert_batches_equal(actual, expected):
    assert len(actual) == len(expected)
    for got, wanted in zip(actual, expected):
        assert got.keys() == wanted.keys()
        for key in wanted:
            np.testing.assert_array_equal(got[key], wanted[key], key, strict=True)


def pieces_in(batch):
    """Each record or window in a padded or packed batch of `random_reads`. Asserts that all else is zero."""
    packed = "segment_ids" in batch
    rest = {name: batch[name].copy() for name in ("x", "per_base", "binned", "own", "y")}
    for place in map(tuple, np.argwhere(batch["record_id"] >= 0)):
        piece = {key: batch[key][place] for key in ("record_id", "y", "name")}
        piece["start"] = batch["record_offset"][place] if "record_offset" in batch else 0
        at = 0
        if packed:
            columns = np.flatnonzero(batch["segment_ids"][place[0]] == place[1] + 1)
            at = columns[0]
            assert (columns - at).tolist() == batch["positions"][place[0], columns].tolist()
            assert len(columns) == batch["x_length"][place]
        for name, step in (("x", 1), ("per_base", 1), ("binned", 4), ("own", 0)):
            length = batch[f"{name}_length"][place]
            where = (place[0], slice(at // step, at // step + length)) if step else (*place, slice(length))
            piece[name], rest[name][where] = batch[name][where], 0
        rest["y"][place] = 0
        yield piece
    assert not any(values.any() for values in rest.values())
    assert batch["row_mask"].tolist() == (batch["record_id"].reshape(len(batch["x"]), -1)[:, 0] >= 0).tolist()


def assert_matches_source(batches, values):
    for batch in batches:
        for piece in pieces_in(batch):
            row, start, length = piece["record_id"], piece["start"], len(piece["x"])
            np.testing.assert_array_equal(piece["x"], ids_of(values["x"][row][start : start + length]))
            np.testing.assert_array_equal(piece["per_base"], values["per_base"][row][start : start + length])
            np.testing.assert_array_equal(
                piece["binned"], values["binned"][row][start // 4 : (start + length) // 4]
            )
            np.testing.assert_array_equal(piece["own"], values["own"][row])
            assert (piece["y"], piece["name"]) == (values["y"][row], values["name"][row])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def running(command, **options):
    """A process that is killed, if need be, when the block ends."""
    with subprocess.Popen([str(word) for word in command], text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition did not come about"
        time.sleep(0.005)
    return result


def listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextlib.contextmanager
def serving(handler):
    """An HTTP server on loopback; gives its port."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


def finished_tasks(output):
    return {
        path: path.stat().st_mtime_ns for path in Path(output).glob(".datapipe-staging/*/scratch/done/task-*")
    }
