import numpy as np
import pytest

import datapipe
from datapipe import Field, Schema
from tests.format.handmade import write_part

JET_SCHEMA = Schema.of(
    [
        Field("particles", "array", "float32", (None, 3)),
        Field("label", "array", "int64", ()),
        Field("pt", "array", "float32", ()),
        Field("tags", "array", "int16", (None,)),
        Field("run", "text", "uint8", (None,)),
    ]
)


def random_jets(count, seed):
    """No particle is all zeros, so that padding can be told from data."""
    random = np.random.default_rng(seed)
    return [
        {
            "particles": random.normal([50, 0, 3], [10, 1, 0.1], (length, 3)).astype(np.float32),
            "label": random.choice(3, p=[0.8, 0.15, 0.05]),
            "pt": np.float32(random.exponential(30)),
            "tags": random.integers(1, 9, random.integers(1, 30 if length < 6 else 4)).astype(np.int16),
            "run": b"run%d" % random.integers(4),
        }
        for length in random.lognormal(2.3, 0.7, count).clip(1, 64).astype(int)
    ]


@pytest.fixture(scope="session")
def jets(tmp_path_factory):
    """The folders of two datasets of jets, and the values in each: 240 in 4 shards, and 70 in 2."""
    folder = tmp_path_factory.mktemp("jets")
    values = [random_jets(240, 0), random_jets(70, 1)]
    write_part(folder / "a", JET_SCHEMA, values[0], shards=4)
    write_part(folder / "b", JET_SCHEMA, values[1], shards=2)
    return [folder / "a", folder / "b"], values


@pytest.fixture
def stored(tmp_path):
    """Stores columns as a dataset, and opens it. Lists are of variable length."""

    def store(name, split="train", options=None, **columns):
        fields = []
        for key, column in columns.items():
            first = np.asarray(column[0])
            shape = (None, *first.shape[1:]) if isinstance(column, list) else first.shape
            fields.append(Field(key, "array", first.dtype.name, shape, **(options or {}).get(key, {})))
        records = [dict(zip(columns, row)) for row in zip(*columns.values())]
        write_part(tmp_path / name, Schema.of(fields), records, split=split)
        return datapipe.open_records(tmp_path / name, split)

    return store
