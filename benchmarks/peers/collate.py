"""Padding and augmentation for the peers, by the fastest plain loop that we know."""

import numpy as np

from benchmarks.readers import MAX_SHIFT

_N = b"\x05"
_COMPLEMENT = bytes.maketrans(b"\x01\x02\x03\x04", b"\x04\x03\x02\x01")
_ONE_HOT = np.eye(6, 4, -1, np.float32).view("V16").ravel()
_random = np.random.default_rng(0)


def padded(rows, width):
    data = bytearray().join([row.ljust(width, b"\0") for row in rows])
    return np.frombuffer(data, np.uint8).reshape(len(rows), width)


def augmented(rows, width):
    """Flips half of the rows, shifts each, and makes them one-hot."""
    flips = _random.integers(0, 2, len(rows)).tolist()
    shifts = _random.integers(-MAX_SHIFT, MAX_SHIFT + 1, len(rows)).tolist()
    changed = []
    for row, flip, shift in zip(rows, flips, shifts):
        if flip:
            row = row.translate(_COMPLEMENT)[::-1]
        if shift > 0:
            row = _N * shift + row[:-shift]
        elif shift < 0:
            row = row[-shift:] + _N * -shift
        changed.append(row)
    return _ONE_HOT.take(padded(changed, width)).view(np.float32).reshape(len(rows), width, 4)


def collate(job, rows, width):
    """`rows` are the base ids of each record, as bytes."""
    return augmented(rows, width) if job.augmented else padded(rows, width)


def targets(job, values):
    """From the bytes of each record's target."""
    flat = np.frombuffer(bytearray().join(values), job.workload.target_dtype)
    return flat.reshape(-1, *job.workload.target_shape)
