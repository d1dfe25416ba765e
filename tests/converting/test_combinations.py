"""Field types, groups, holdouts, appends, compression, views and `verify --source` together, against plain lists."""

from collections import Counter, defaultdict
from dataclasses import dataclass

import h5py
import numpy as np
import pytest

import datapipe
from datapipe.format.schema import DTYPES
from tests.support import ids_of

KINDS = ("number", "matrix", "run", "rows", "text", "dna")
SHARES = {"valid": 0.2, "test": 0.1}
GROUPS = 24


@dataclass
class Column:
    name: str
    kind: str
    dtype: str

    def value(self, number):
        """Distinct for each number below `GROUPS`, unless it is a lone bool. Runs begin alike, and compress well."""
        if self.kind in ("text", "dna"):
            return b"ACGT" * 30 * (number % 3) + b"T" + b"G" * number
        if self.kind == "number":
            return np.array(number).astype(self.dtype)[()]
        length = 8 if self.kind == "matrix" else 8 + number % 3 * 60
        values = np.zeros((length,) if self.kind == "run" else (length, 3), self.dtype)
        values.reshape(-1)[-5:] = [number >> bit & 1 for bit in range(5)]
        return values

    def stored(self, value):
        return plain(ids_of(value).astype(np.uint8) if self.kind == "dna" else value)


def plain(value):
    return value if isinstance(value, bytes) else (value.dtype.name, value.shape, value.tobytes())


def read(folder):
    """The records of each split in the order of their ids, as tuples of plain values by name."""
    splits = [split for split in ("train", *SHARES) if (folder / f"{split}.index.npy").exists()]
    return {
        split: [
            tuple(sorted((name, plain(value)) for name, value in record.items()))
            for record in datapipe.open_records(folder, split)
        ]
        for split in splits
    }


def assert_no_group_is_parted(splits, field):
    homes = defaultdict(set)
    for split, records in splits.items():
        for record in records:
            homes[dict(record)[field]].add(split)
    assert {len(own) for own in homes.values()} == {1}


def add(random, route, columns, records, folder, source, **options):
    columns = [columns[number] for number in random.permutation(len(columns))]
    options |= {"append": True, "quiet": True, "shuffle": random.random() < 0.7}
    options |= {"num_shards": int(random.integers(1, 4)), "seed": int(random.integers(9))}
    if route == "hdf5":
        with h5py.File(source, "w") as file:
            for number, record in enumerate(records):
                file.create_group(f"r{number}").update(record)
        fields = [f"{c.name}=r*/{c.name}" + (",dna" if c.kind == "dna" else "") for c in columns]
        return datapipe.convert(source, folder, fields, **options)
    if route == "columns":
        records = {c.name: [record[c.name] for record in records] for c in columns}
        records |= {c.name: np.stack(records[c.name]) for c in columns if c.kind in ("number", "matrix")}
    return datapipe.write(records, folder, dna=[c.name for c in columns if c.kind == "dna"], **options)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(18))
def test_every_record_is_stored_once_and_unchanged_with_its_group(tmp_path, cli, without_beam, seed):
    random, out = np.random.default_rng(seed), tmp_path / "out"
    route = ("hdf5", "dicts", "columns")[seed // len(KINDS) % 3]
    group = Column("group", KINDS[seed % len(KINDS)], random.choice(DTYPES[1:]))
    others = [
        Column(f"f{n}", random.choice(KINDS), random.choice(DTYPES)) for n in range(random.integers(1, 4))
    ]
    columns = [Column("key", "number", "int64"), group, *others]
    group_by = "group" if random.random() < 0.8 else None
    options = {"holdout": SHARES, "group_by": group_by}

    expected, splits, sizes = [], {}, [GROUPS, *random.integers(1, 12, random.integers(1, 4))]
    for part, size in enumerate(sizes):
        records = []
        for row in range(size):
            # The first part has every length, and half of the groups.
            numbers = random.integers(GROUPS, size=len(columns)) if part else [row // 2] * len(columns)
            record = {c.name: c.value(int(n)) for c, n in zip(columns, numbers)}
            records.append(record | {"key": np.int64(len(expected) + row)})
        expected += [tuple(sorted((c.name, c.stored(record[c.name])) for c in columns)) for record in records]
        first = {"compress": random.random() < 0.6} if not part else {}
        add(random, route, columns, records, out, tmp_path / f"{part}.h5", **options, **first)
        options["group_by"] = group_by if random.random() < 0.5 else None  # an append takes it over
        before, splits = splits, read(out)
        assert Counter(record for own in splits.values() for record in own) == Counter(expected)
        for split, own in splits.items():
            assert own == [record for record in expected if record in own]
            assert own[: len(before.get(split, ()))] == before.get(split, [])
    if group_by:
        assert_no_group_is_parted(splits, "group")
    else:
        assert all(abs(len(splits[split]) - share * len(expected)) <= 1 for split, share in SHARES.items())

    assert cli("verify", out, *(["--source"] if route == "hdf5" else []))[0] == 0
    if route == "hdf5":
        part, field = random.integers(len(sizes)), random.choice(columns[1:])
        row = random.integers(sizes[part])
        with h5py.File(tmp_path / f"{part}.h5", "r+") as file:
            value = file[f"r{row}/{field.name}"]
            value[()] = (
                b"C" + value[()][1:]
                if field.kind in ("text", "dna")
                else np.asarray(value[()] == 0, value.dtype)
            )
        status, text = cli("verify", out, "--source")
        assert (status, text.count("differs"), f"/{part}.h5 row {row} differs" in text) == (1, 1, True), text

    # A view of two splits, in another order and with repeats, is divided anew.
    both, listed = datapipe.open_records(out, ["valid", "train"]), splits["valid"] + splits["train"]
    chosen = random.permutation(len(listed))[2:]
    times = random.integers(1, 4, len(chosen))
    view = both.select(chosen).weighted(times)
    datapipe.write(
        view, tmp_path / "view", holdout="valid=0.3", group_by="group", compress=seed % 2, quiet=True
    )
    rewritten = read(tmp_path / "view")
    repeated = [listed[place] for place in np.repeat(chosen, times)]
    assert Counter(rewritten["train"] + rewritten["valid"]) == Counter(repeated)
    assert rewritten["train"] == [record for record in repeated if record in rewritten["train"]]
    assert_no_group_is_parted(rewritten, "group")
