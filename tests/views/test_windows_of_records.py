"""`records.windows` on ordinary variable-length records, against plain slicing."""

import pickle

import numpy as np
import pytest

import datapipe
from datapipe import Field, Schema, UsageError
from datapipe.dataset import long_records, steps
from tests.format.handmade import MIXED, assert_records_equal, compressed, mixed_records, write_part


def sliced(records, ids, length, stride, crop, margin):
    flank, span = crop + margin, length - 2 * crop
    for number in ids:
        record = records[number]
        for start in range(-(-flank // 4) * 4, len(record["x"]) - span - flank + 1, stride):
            end = start + span
            yield record | {
                "x": record["x"][start - flank : end + flank],
                "track": record["track"][(start - margin) // 4 : (end + margin) // 4],
                "series": number,
                "start": start,
                "end": end,
            }


@pytest.mark.parametrize("seed", range(12))
def test_windows_are_slices_of_their_records_and_carry_the_other_fields(tmp_path, monkeypatch, seed):
    random = np.random.default_rng(seed)
    if seed % 3:  # few records are kept, and the longer ones are read in part
        monkeypatch.setattr(steps, "KEPT_BYTES", 1500)
        monkeypatch.setattr(steps, "_LONG_BYTES", 300)
        monkeypatch.setattr(long_records, "_LONG_BYTES", 400)
        monkeypatch.setattr(long_records, "_KEPT_VALUE_BYTES", 100)
    values = mixed_records(30, seed, longest=400)
    schema = compressed(MIXED, "track", "name") if seed % 2 else MIXED
    records, ids = datapipe.open_records(write_part(tmp_path / "d", schema, values, shards=3)), range(30)
    if seed % 4 == 0:
        ids = np.sort(random.permutation(30)[:20])
        records = records.select(ids)
    crop, margin, stride = random.integers(6), 4 * random.integers(3), 4 * random.integers(1, 12)
    length = 4 * random.integers(1, 12) + 2 * crop
    view = pickle.loads(pickle.dumps(records.windows(length, stride, crop, margin)))
    expected = list(sliced(values, ids, length, stride, crop, margin))

    assert_records_equal(view, expected)
    assert view.source(-1) == {"file": "source-0", "row": expected[-1]["series"]}
    short = len(ids) - len({window["series"] for window in expected})
    assert (f"({short} series" in repr(view)) == bool(short)
    seen = []
    for batch in datapipe.numpy_batches(view, batching=8, shuffle_window=[None, 2][seed % 5 < 2]):
        for row in np.flatnonzero(batch["row_mask"]):
            seen.append(batch["record_id"][row])
            for name, value in expected[seen[-1]].items():
                if margin and name in ("x", "track"):  # without Jitter, batches have the middle
                    value = value[margin // MIXED[name].bin : -margin // MIXED[name].bin]
                np.testing.assert_array_equal(batch[name][row], value, name)
    assert sorted(seen) == list(range(len(expected)))


def test_records_that_have_no_clear_windows_are_refused_with_the_cause(stored, tmp_path):
    rows = [np.arange(5), np.arange(9)]
    cropped = Schema.of(
        [Field("x", "array", "int64", (None,)), Field("y", "array", "int64", (None,), follows="x", crop=1)]
    )
    write_part(tmp_path / "cropped", cropped, [{"x": row, "y": row[1:-1]} for row in rows])
    for records, message in (
        (stored("fixed", x=np.zeros((3, 9))), "all fields of .* are of fixed size"),
        (stored("alike", x=rows, y=rows), "Convert it with follows=x"),
        (stored("start", x=rows, start=np.arange(2)), "have a field start"),
        (stored("weighted", x=rows).weighted(2), "Take the windows first"),
        (stored("short", x=[row[:3] for row in rows]), "needs 4 steps, and the longest stretch .* has 3"),
        (datapipe.open_records(tmp_path / "cropped"), "pass crop= to windows"),
    ):
        with pytest.raises(UsageError, match=message):
            records.windows(4)
