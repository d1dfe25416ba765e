"""Synthetic files for the pages on views: jets and calls, whose records are runs of rows, and a time series."""

import numpy as np

from tests.support import write_h5


def write_stand_ins(folder):
    random = np.random.default_rng(0)
    _jets(folder / "jets.h5", random)
    _calls(folder / "birds.h5", random, count=300, species=6)
    _calls(folder / "frogs.h5", random, count=60, species=3)
    _hours(folder / "ETTh1.csv", random)


def _offsets(lengths):
    return np.concatenate([[0], np.cumsum(lengths)])


def _jets(path, random):
    labels = random.choice(3, 2000, p=[0.85, 0.12, 0.03])
    counts = random.poisson(12 + 8 * labels) + 1
    jets = {
        "particles": random.normal([5, 0, 0], [2, 0.4, 0.4], (counts.sum(), 3)).astype(np.float32),
        "offsets": _offsets(counts),
        "label": labels,
        "pt": (15 + random.exponential(40, len(labels))).astype(np.float32),
        "event": np.arange(len(labels)) // 2,
    }
    write_h5(path, jets)


def _calls(path, random, count, species):
    frames = random.lognormal(np.log(60), 0.6, count).clip(8, 400).astype(int)
    labels = random.integers(0, species, count)
    calls = {
        "spectrogram": random.normal(-40, 10, (frames.sum(), 16)).astype(np.float32),
        "offsets": _offsets(frames),
        "label": labels,
        "species": np.eye(species, dtype=np.float32)[labels],
    }
    write_h5(path, calls)


def _hours(path, random):
    dates = np.datetime64("2016-07-01T00:00:00") + np.arange(2400) * np.timedelta64(1, "h")
    values = np.sin(np.arange(2400) * np.pi / 12)[:, None] + random.normal(size=(2400, 7))
    lines = [",".join(map(str, [date, *row])) for date, row in zip(dates, values.round(3))]
    path.write_text("\n".join(["date,HUFL,HULL,MUFL,MULL,LUFL,LULL,OT", *lines]))
